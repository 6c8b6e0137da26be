"""A fit or a posterior for every group of a table's rows, or every cell of a grid."""

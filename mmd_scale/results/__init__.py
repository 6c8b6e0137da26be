"""What users get back: a Fit, a DataTree, and pictures of them."""

"""Plain laws: those of one set of parameters for every row, which are fitted by the loss."""

"""From a formula, or a table of covariates, to a matrix of numbers."""

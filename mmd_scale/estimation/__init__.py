"""From settings and rows to the minimiser of the loss and its covariance."""

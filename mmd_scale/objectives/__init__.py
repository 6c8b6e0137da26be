"""The loss L(theta) for a model, a kernel and rows, and the MMD between two samples."""

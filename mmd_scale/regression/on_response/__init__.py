"""Regression with the kernel on the response's own scale."""

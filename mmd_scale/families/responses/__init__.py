"""The terms of the loss under a kernel on the response's own scale, for ten families."""

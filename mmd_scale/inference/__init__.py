"""Optimisers and samplers. They see a loss and a prior, never a model, a kernel or the rows."""

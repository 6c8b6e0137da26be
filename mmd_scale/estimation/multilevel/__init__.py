"""The estimate of a regression that has random effects, absorbed factors or smooths."""

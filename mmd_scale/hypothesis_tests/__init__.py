"""Distances, tests and comparisons of models."""

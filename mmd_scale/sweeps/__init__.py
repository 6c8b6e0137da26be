"""Simulation studies over the share of outliers, the rows and the seed, and their report."""

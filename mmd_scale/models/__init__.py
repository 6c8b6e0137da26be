"""Families, simulators, parameter transforms and priors."""

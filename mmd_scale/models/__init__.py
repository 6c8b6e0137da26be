"""The bases of all models, normal laws, users' own models, parameter transforms and priors."""

"""A family as the law of a response, whose location or scale follows each row's covariates."""

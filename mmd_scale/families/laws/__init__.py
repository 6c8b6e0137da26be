"""A family as the law of one column, whose parameters are the same in every row."""

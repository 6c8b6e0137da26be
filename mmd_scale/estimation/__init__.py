"""From settings and rows to an estimate, which minimises a loss or solves equations."""

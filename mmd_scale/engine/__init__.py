"""From settings to a problem, from a problem to an estimate, and from that to a posterior."""

"""What is to be fitted: the settings, the inputs, and the problem that they make."""

"""Readers of files. The entry point is ``source.opened``."""

"""Readers of files. ``source.opened`` is the way in."""

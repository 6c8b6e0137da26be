"""Configured jobs as plain functions: their TOML files, their runner, and many chains."""

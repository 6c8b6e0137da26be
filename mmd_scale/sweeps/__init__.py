"""Configured jobs as plain functions: sweeps, many chains and refits; and the report."""

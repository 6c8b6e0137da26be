"""The public functions. Import them from ``mmd_scale``."""

"""Kernels and their numba loops: arrays in, sums out."""

from mmd_scale.kernels.kernel import Kernel

__all__ = ["Kernel"]

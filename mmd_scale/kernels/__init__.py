"""Kernels and their numba loops: arrays in, sums out."""

from mmd_scale.kernels.catalogue import KERNELS, kernel_named
from mmd_scale.kernels.kernel import GAUSSIAN, Kernel

__all__ = ["GAUSSIAN", "KERNELS", "Kernel", "kernel_named"]

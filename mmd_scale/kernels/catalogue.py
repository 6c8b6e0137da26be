"""The kernels that users can name."""

from __future__ import annotations

from mmd_scale.kernels.cauchy import Cauchy
from mmd_scale.kernels.kernel import GAUSSIAN, Kernel
from mmd_scale.kernels.laplace import Laplace

KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (GAUSSIAN, Laplace(), Cauchy())}


def kernel_named(name: str) -> Kernel:
    """Return the kernel of this name, and refuse a name that is not in ``KERNELS``."""
    if not isinstance(name, str) or name not in KERNELS:
        raise ValueError(f"unknown kernel {name!r}; choose from {', '.join(KERNELS)}")
    return KERNELS[name]

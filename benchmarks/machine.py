"""The machine on which the other benchmarks run."""

import os
import platform
from pathlib import Path

import psutil
from llvmlite import binding
from printing import heading, row, run


def machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = f"{models[0] if models else platform.machine()} ({binding.get_host_cpu_name()})"
    gibibytes = round(psutil.virtual_memory().total / 2**30)
    heading("CPU", "logical cores", "memory, GiB", "Python")
    row(processor, os.cpu_count(), gibibytes, platform.python_version())


if __name__ == "__main__":
    run(machine)

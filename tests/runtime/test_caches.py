"""numba's cache on disk is a convenience, and never a condition."""

import os
import subprocess
import sys

SCRIPT = """
import resource, signal, sys
import numpy as np
from mmd_scale.data.bandwidth_loops import gap_quantile
if sys.argv[1] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(gap_quantile(np.array([0.0, 3.0]), 0.5))
"""


def compiled(folder, disk, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)} | environment
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT, disk], env=environment))


def test_a_full_disk_costs_only_a_compilation(tmp_path):
    assert compiled(tmp_path, "full") == 3


def test_two_cpus_share_no_file(tmp_path):
    assert compiled(tmp_path, "free") == compiled(tmp_path, "free", NUMBA_CPU_NAME="generic") == 3
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_a_compilation_is_announced_once_and_a_cached_loop_is_not(tmp_path):
    def said():
        command = [sys.executable, "-c", SCRIPT, "free"]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    assert said().count("compiling") == 1
    assert said() == ""

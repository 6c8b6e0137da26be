"""Real processes for the tests, each ended by its own id."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
COMMAND = [BIN / "mmd-scale"]
ON_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=400, **options
    )


@contextlib.contextmanager
def started(*command, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def dask_cluster(environment, protocol="tcp", workers=2):
    """Yield the address of a scheduler, and the process of its first worker."""
    port = free_port()
    address = f"{protocol}://127.0.0.1:{port}"
    scheduler = BIN / "dask", "scheduler", *ON_LOOPBACK, "--port", port, "--protocol", protocol
    worker = BIN / "dask", "worker", address, *ON_LOOPBACK, "--nthreads", 1, "--no-nanny"
    with started(*scheduler, env=environment), contextlib.ExitStack() as stack:
        until(lambda: listening(port))
        running = [stack.enter_context(started(*worker, env=environment)) for _ in range(workers)]
        yield address, running[0]


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def workers_of(process):
    return [p for p in process.children(recursive=True) if "--multiprocessing-fork" in p.cmdline()]

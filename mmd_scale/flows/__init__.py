"""The Prefect flows: ``sweep``, ``chains`` and ``refit``."""

import os

from mmd_scale.privacy import bypass_proxies, silence_telemetry

silence_telemetry()
bypass_proxies()
# Prefect's own temporary server may need far longer than its default to start on a busy machine.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")

from mmd_scale.flows.jobs import chains, refit, sweep  # noqa: E402

__all__ = ["chains", "refit", "sweep"]

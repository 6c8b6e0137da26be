"""Settings that keep Prefect from sending telemetry, and its local traffic from any proxy.

They must be in the environment before Prefect is imported, on workers too.
"""

from __future__ import annotations

import os

_SILENCE = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def silence_telemetry() -> None:
    """Turn off Prefect's telemetry in the environment. Whatever the user has set stays."""
    for name, value in _SILENCE.items():
        os.environ.setdefault(name, value)


def bypass_proxies() -> None:
    """Add the loopback to ``no_proxy``, since a proxy cannot reach a server that listens there."""
    given = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if given != "*":
        hosts = dict.fromkeys([*filter(None, given.split(",")), "127.0.0.1", "localhost"])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))

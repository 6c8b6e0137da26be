"""Prefect reports home unless it is told not to before it is imported, on workers too."""

from __future__ import annotations

import os

_SILENCE = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def silence_telemetry() -> None:
    """Whatever the user has set stays."""
    for name, value in _SILENCE.items():
        os.environ.setdefault(name, value)

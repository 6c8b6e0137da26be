"""Paths and fsspec URLs."""

from __future__ import annotations

import os
import re
from typing import Any

import fsspec

from mmd_scale.errors import require


def is_local(location: str) -> bool:
    return "://" not in location


def absolute(location: Any, folder: str = ".") -> str:
    """A location that means the same on a worker. A relative path starts from ``folder``."""
    text = os.fspath(location).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))
    if re.search(r"://[^/]*:[^/]*@|\?.*=", text):
        raise ValueError(
            "a URL with a password or a query is refused, as it would be logged and stored. "
            "Give credentials through the environment or fsspec's configuration"
        )
    return text.rstrip("/")


def filesystem(location: str) -> tuple[Any, str]:
    """The filesystem, which caches no listing, and the path within it."""
    if is_local(location):
        return fsspec.filesystem("file"), location
    if location.startswith("s3://"):
        require("s3fs", "s3")
    return fsspec.url_to_fs(location, use_listings_cache=False)


def exists(location: str) -> bool:
    system, path = filesystem(location)
    try:
        system.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except Exception as error:  # each back end has errors of its own
        raise OSError(f"cannot reach {location}: {error}") from None
    return True

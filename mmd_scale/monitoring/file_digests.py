"""Digests of a watched folder's files, by which a file is known wherever and whenever it is saved.

They are remembered beside the history, so that a file is read for its digest only once. Losing
that record costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping

from mmd_scale.data.fingerprints import fingerprint
from mmd_scale.files import listing
from mmd_scale.jobs.config import RefitJob
from mmd_scale.runtime import locations


def digests_of(job: RefitJob, store: str, keys: Mapping[str, str]) -> dict[str, str]:
    """Return a digest of each file's content and of how the job reads it.

    ``keys`` has a key for each file that changes whenever the file may have changed.
    """
    location = f"{store}.digests"
    remembered = {}
    system, path = locations.filesystem(location)
    with contextlib.suppress(OSError, ValueError):  # absent or damaged
        remembered = json.loads(system.cat_file(path))
    by_key = {key: remembered.get(key) or _digest(job, file) for file, key in keys.items()}
    locations.overwrite(location, json.dumps(by_key).encode())
    return {file: by_key[key] for file, key in keys.items()}


def _digest(job: RefitJob, file: str) -> str:
    system, path = locations.filesystem(file)
    with system.open(path, "rb") as stream:
        content = hashlib.file_digest(stream, "sha256").hexdigest()
    return fingerprint(content, job.data.reading, listing.partition_keys(file))

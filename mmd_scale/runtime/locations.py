"""Operations on locations, each of which is a local path or an fsspec URL."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
import psutil
from fsspec.implementations.local import LocalFileSystem

from mmd_scale.errors import require

# The name of a draft, which is a file that is still being written. It has a checksum of the
# writer's host, the writer's process id, and a random part.
_DRAFT = re.compile(r"\.(?:(\d+)-(\d+)-)?[0-9a-f]{32}\.partial")
_HOST = zlib.crc32(socket.gethostname().encode())
_STALE_SECONDS = 86_400  # a day, after which a draft counts as abandoned
# What may be a secret in a URL: user:password@, anything before an @ in http, or a ?key= query.
_SECRET = re.compile(r"://[^/]*:[^/]*@|(?i:https?)://[^/]*@|\?[^/]*=")


def is_local(location: str) -> bool:
    """Return whether a location is a path, and not a URL."""
    return "://" not in location


def absolute(location: Any, folder: str = ".") -> str:
    """Return a location that means the same on a worker. A relative path starts from ``folder``.

    A file:// URL becomes a path. A URL that holds credentials is refused.
    """
    text = os.fspath(location)
    if text.startswith(("file://", "local://")):
        text = re.sub("^localhost/", "/", text.partition("://")[2])
        text = text if os.path.exists(text) else unquote(text)
    if is_local(text):
        return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))
    refuse_secrets(text)
    if "::" in text.partition("://")[2].partition("/")[2]:
        raise ValueError(f"{text} is refused: in a URL, fsspec takes '::' for a chain of two")
    return text.rstrip("/")


def refuse_secrets(address: str) -> None:
    """Refuse an address that holds credentials, without repeating it."""
    if not is_local(address) and _SECRET.search(address):
        raise ValueError(
            "a URL with a password, a token or a query is refused, as it would be logged and "
            "stored. Give credentials through the environment or fsspec's configuration"
        )


def filesystem(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return a location's filesystem, which caches no listing, and the path within it."""
    if is_local(location):
        return fsspec.filesystem("file"), location
    if location.startswith("s3://"):
        require("s3fs", "s3")
    return fsspec.url_to_fs(location, use_listings_cache=False)


def exists(location: str) -> bool:
    """Return whether anything is at a location. Raise OSError if it cannot be reached."""
    system, path = filesystem(location)
    try:
        system.info(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = error.__cause__
        # fsspec raises FileNotFoundError for any failure of HTTP, so the cause must tell.
        if _is_http_error(cause) and getattr(cause, "status", None) != HTTPStatus.NOT_FOUND:
            raise OSError(f"cannot reach {location}: {cause}") from None
        return False
    except Exception as error:  # each back end has errors of its own
        raise OSError(f"cannot reach {location}: {error}") from None
    return True


def _is_http_error(error: BaseException | None) -> bool:
    return type(error).__module__.startswith("aiohttp")


@contextlib.contextmanager
def reaching(location: str) -> Iterator[None]:
    """Return a context in which a web server's failure is an OSError that names the location."""
    try:
        yield
    except Exception as error:
        if not _is_http_error(error):
            raise
        raise OSError(f"cannot reach {location}: {error}") from None


def create(location: str, content: bytes) -> bool:
    """Write a file unless there is one, and return whether it was written.

    Of two callers at the same moment, only one succeeds.
    """
    try:
        if is_local(location):
            with open(location, "xb") as file:
                file.write(content)
        else:
            system, path = filesystem(location)
            system.pipe_file(path, content, mode="create")
    except OSError as error:
        # S3 answers the loser of two writes at one moment with a conflict.
        if isinstance(error, FileExistsError) or "Conflict" in f"{error} {error.__cause__}":
            return False
        raise
    return True


def make_folder(location: str) -> None:
    """Create a local folder and its parents. Do nothing for a URL, which needs no folders."""
    if is_local(location):
        os.makedirs(location, exist_ok=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft's path, and then move the finished draft onto a local file.

    A kill leaves what was there before. The draft's name is hidden, so that no reader of a folder
    takes it for data, and if its writer has died, the next write to that folder removes it.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    _remove_stale_drafts(target.parent)
    draft = target.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_stale_drafts(folder: Path) -> None:
    """Remove a folder's drafts whose writer has died, or that are over a day old."""
    with contextlib.suppress(OSError):  # such as another user's draft
        for match in filter(None, map(_DRAFT.fullmatch, os.listdir(folder))):
            draft = folder / match[0]
            host, process = match.groups()
            writer_is_dead = host == str(_HOST) and not psutil.pid_exists(int(process))
            if not writer_is_dead and time.time() - draft.stat().st_mtime <= _STALE_SECONDS:
                continue
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()


def overwrite(location: str, content: bytes) -> None:
    """Write a file so that readers see the old content or the new, and never a part."""
    if is_local(location):
        with replacing(location) as draft:
            draft.write_bytes(content)
    else:
        system, path = filesystem(location)
        system.pipe_file(path, content)


def canonical(location: str) -> str:
    """Return the one name that all spellings of a location share, through links and protocols."""
    system, path = filesystem(location)
    while hasattr(system, "fs"):  # a cache around another filesystem
        system = system.fs
    if isinstance(system, LocalFileSystem):
        return os.path.realpath(path)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    return f"{protocol}://{path.strip('/')}"


def remove(location: str) -> None:
    """Remove one file, if it exists, by its exact name. fsspec's ``rm`` would expand patterns."""
    system, path = filesystem(location)
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)


def contents(folder: str) -> list[str]:
    """Return the relative paths of the files under a folder, without markers of folders."""
    system, path = filesystem(folder)
    names = (name[len(path) :].lstrip("/") for name in system.find(path))
    return [name for name in names if name and not name.endswith("/")]

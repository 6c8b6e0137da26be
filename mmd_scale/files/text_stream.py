"""A text file's lines: unpacked, decoded, and with those that hold no data left empty."""

from __future__ import annotations

import contextlib
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.utils import infer_compression

from mmd_scale.errors import abridged
from mmd_scale.files.text_layout import LONGEST_LINE, Layout
from mmd_scale.runtime import locations

_BLOCK = 2**18  # characters read at a time, few enough to stay in a cache
# Compressions by suffix, which are tried before fsspec's own guess.
_COMPRESSIONS = {"zst": "zstd", "zstd": "zstd", "gzip": "gzip"}


def compression_of(path: str) -> str | None:
    """Return the compression that a file's name implies, or None."""
    return _COMPRESSIONS.get(path.lower().rpartition(".")[2]) or infer_compression(path.lower())


@contextlib.contextmanager
def decoded(path: str, label: str, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Yield a file as a stream of text, decompressed, with every line ending as a line feed."""
    system, inner = locations.filesystem(path)
    compression = compression_of(path)
    encoding = encoding or "utf-8"
    try:
        for_fsspec = None if compression in ("zip", "zstd") else compression
        with system.open(inner, compression=for_fsspec) as stream:
            if compression == "zip":
                stream = _only_member(zipfile.ZipFile(stream), label)
            elif compression == "zstd":
                stream = pa.CompressedInputStream(stream, "zstd")
            yield io.TextIOWrapper(stream, encoding)
    except UnicodeError:
        raise ValueError(
            f"{label} is not {encoding} text: give its --encoding, such as cp1252 or utf-16"
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) or not compression:
            raise  # the fault of a disk, and not of the file
        raise ValueError(f"{label} is truncated or damaged: {error}") from None
    except LookupError as error:
        if isinstance(error, IndexError | KeyError):
            raise
        raise ValueError(f"--encoding {encoding!r} is not a known encoding of text") from None


def _only_member(archive: zipfile.ZipFile, label: str) -> Any:
    """Return the one visible file of a zip archive, opened. Refuse any other number of them."""
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX/|$)", n)]
    if len(names) != 1:
        shown = abridged(names, most=10)
        raise ValueError(
            f"{label} holds {len(names)} files ({shown}), and not one: unpack it, and give a "
            "file, the folder or a glob"
        )
    return archive.open(names[0])


def lines(text: io.TextIOWrapper, label: str) -> Iterator[str]:
    """Yield the lines of a stream, and refuse one that reaches ``LONGEST_LINE`` characters."""
    for line in iter(lambda: text.readline(LONGEST_LINE), ""):
        if len(line) >= LONGEST_LINE - 1:
            raise ValueError(f"{label} has a line over the limit of {LONGEST_LINE:,} characters")
        yield line


def tidied(text: io.TextIOWrapper, label: str, layout: Layout) -> Iterator[tuple[str, bool]]:
    """Yield blocks of the lines under the header, each with whether it had to be changed.

    A line that holds no data stays as an empty one, so that the others keep their numbers. Only
    a single column's comments are left out.
    """
    rest = lines(text, label)
    quoted = False  # whether the next line starts inside a quoted cell
    for _ in zip(range(layout.skip), rest, strict=False):
        pass
    # Only a line that starts with one of these bytes can need tidying.
    doubtful = np.zeros(256, bool)
    doubtful[[mark.encode()[0] for mark in ("#", " ", "\t", "\ufeff", layout.delimiter)]] = True
    for block in iter(lambda: text.read(_BLOCK), ""):
        block += next(rest, "")  # so that it ends with a whole line
        raw_bytes = np.frombuffer(block.encode(), np.uint8)
        first_bytes = raw_bytes[1:][raw_bytes[:-1] == ord("\n")]
        if not (layout.spaced or doubtful[raw_bytes[0]] or doubtful[first_bytes].any()):
            if layout.quote in block and block.count(layout.quote) % 2:
                quoted = not quoted
            yield block, False
            continue
        kept = []
        for line in block.split("\n"):
            tidy_line = line if quoted else layout.tidy(line)
            if tidy_line is None:
                continue
            kept.append(tidy_line)
            if tidy_line.count(layout.quote) % 2 and layout.may_span(line, quoted):
                quoted = not quoted
        tidy = "\n".join(kept)
        yield tidy, tidy != block

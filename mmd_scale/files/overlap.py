"""The check that no output replaces an input or lands inside one."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from mmd_scale.files import listing
from mmd_scale.runtime import locations


def check_apart(outputs: Mapping[str, Any], inputs: Iterable[Any]) -> None:
    """Refuse outputs that overlap an input or each other.

    ``outputs`` maps each option's name to its location. An input is a file, a folder, a glob or a
    URL. An output or an input that is None is ignored.
    """
    targets = {
        option: locations.canonical(locations.absolute(name))
        for option, name in outputs.items()
        if name is not None
    }
    if not targets:
        return
    for name in filter(None, inputs):
        location = locations.absolute(name)
        places = set(_places(location))
        for option, target in targets.items():
            if any(_is_within(place, target) for place in places):
                raise ValueError(f"{option} would overwrite the data, {name}: choose another name")
            if any(_is_within(target, place) for place in places) or _matches(target, location):
                raise ValueError(
                    f"{option} would land inside the data, {name}, where a later run could read "
                    f"it: write {outputs[option]} somewhere else"
                )
    for option, other in itertools.permutations(targets, 2):
        if _is_within(targets[option], targets[other]):
            raise ValueError(f"{option} and {other} overlap: give each a place of its own")


def _places(location: str) -> Iterator[str]:
    """Yield what a location stands for, and whatever the links under it lead to."""
    for match in [location] if locations.exists(location) else listing.matches(location):
        yield locations.canonical(match)
        if locations.is_local(match) and os.path.isdir(match) and not listing.is_store(match):
            paths = (os.path.join(match, name) for name in listing.walk(match))
            for path in paths:
                yield from map(os.path.realpath, (path, os.path.dirname(path)))


def _is_within(inner: str, outer: str) -> bool:
    """Return whether ``inner`` lies under ``outer``, or is the same file or folder."""
    on_disk = all(locations.is_local(path) and os.path.exists(path) for path in (inner, outer))
    return PurePosixPath(inner).is_relative_to(outer) or (
        on_disk and os.path.samefile(inner, outer)
    )


def _matches(target: str, location: str) -> bool:
    """Return whether a glob would match a new file, or one of the folders above it."""
    if locations.exists(location):
        return False
    folder, pattern = listing.split_glob(location)
    root = PurePosixPath(locations.canonical(folder))
    if not PurePosixPath(target).is_relative_to(root):
        return False
    relative = PurePosixPath(target).relative_to(root)
    names = map(str, [relative, *relative.parents[:-1]])
    return any(re.match(glob_translate(pattern), name) for name in names)

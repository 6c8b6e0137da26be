"""Copy benchmarks' tables into the manual: python benchmarks/publish.py OUTPUT.md ...

Each file holds what one benchmark printed. A printed table replaces the manual's table that has
the same heading. If anything is wrong with a file, none of its tables is copied.
"""

import contextlib
import fcntl
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from printing import FINISHED

MANUAL = Path(__file__).parent.parent / "docs"
PAGES = ("trust.md", "performance.md")
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
#: Such as a library's message, which would otherwise cut a table in two.
OTHER_TEXT = re.compile(r"^[^|\n].*\n", re.MULTILINE)


def heading_of(table: str) -> str:
    return table.partition("\n")[0]


def printed_tables(output: str) -> dict[str, str]:
    """Return the tables of a finished run by their headings, or raise ``ValueError``."""
    last_line = output.rstrip().rpartition("\n")[2]
    if not last_line.startswith(FINISHED):
        raise ValueError("the benchmark failed, is still running, or was given options")
    tables: dict[str, str] = {}
    for table in TABLE.findall(OTHER_TEXT.sub("", output)):
        heading = heading_of(table)
        if heading in tables:
            raise ValueError(f"two printed tables have the heading {heading}")
        if len({line.count("|") for line in table.splitlines()}) > 1:
            raise ValueError(f"the rows differ in length under the heading {heading}")
        tables[heading] = table
    return tables


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process publishes into a folder, and keep them out meanwhile."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def publish(output: str, manual: Path = MANUAL) -> None:
    """Write all the tables of a benchmark's output into the manual, or raise ``ValueError``."""
    tables = printed_tables(output)
    with locked(manual):
        pages = {manual / name: (manual / name).read_text("utf-8") for name in PAGES}
        headings = [heading_of(table) for text in pages.values() for table in TABLE.findall(text)]
        for heading in tables:
            matches = headings.count(heading)
            if matches != 1:
                raise ValueError(f"the manual has {matches} tables with the heading {heading}")
        for path, text in pages.items():
            renewed = TABLE.sub(lambda old: tables.get(heading_of(old[0]), old[0]), text)
            path.write_text(renewed, "utf-8")


def main(files: list[str]) -> None:
    refusals = []
    for file in files:
        try:
            publish(Path(file).read_text("utf-8"))
        except (OSError, ValueError) as error:
            refusals.append(f"{file} is not published: {error}")
    if refusals or not files:
        sys.exit("\n".join(refusals) or __doc__)


if __name__ == "__main__":
    main(sys.argv[1:])

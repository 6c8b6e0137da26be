"""Copy the tables that a benchmark printed, and that come on standard input, into the manual.

A printed table replaces the manual's table that has the same heading. Any other is ignored.
"""

import re
import sys
from pathlib import Path

MANUAL = Path(__file__).parent.parent / "docs"
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def heading(table: str) -> str:
    return table.partition("\n")[0]


def with_tables(page: str, printed: str) -> str:
    """Return a page in which the printed tables stand for those with their headings."""
    by_heading = {heading(table): table for table in TABLE.findall(printed)}
    return TABLE.sub(lambda old: by_heading.get(heading(old[0]), old[0]), page)


def main() -> None:
    printed = sys.stdin.read()
    for name in ("trust.md", "performance.md"):
        path = MANUAL / name
        path.write_text(with_tables(path.read_text("utf-8"), printed), "utf-8")


if __name__ == "__main__":
    main()

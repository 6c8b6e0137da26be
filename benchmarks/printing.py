"""A benchmark's command line, and the Markdown tables that it prints.

    python benchmarks/NAME.py [PART ...] [OPTION=VALUE ...]

A part is a function that prints whole tables, and an option is one of its arguments, such as
``sets=5``. The manual describes the defaults, so a run with options cannot be published.
"""

import inspect
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np

#: How the last line of a run starts, if the run had the default options and did not fail.
FINISHED = "Finished with the default options"


def run(*parts: Callable[..., None]) -> None:
    """Run the parts that the command line names, or else all of them."""
    by_name = {part.__name__: part for part in parts}
    names = [word for word in sys.argv[1:] if "=" not in word] or list(by_name)
    pairs = [word.split("=", 1) for word in sys.argv[1:] if "=" in word]
    options = {key: int(value) if value.isdigit() else value for key, value in pairs}
    if unknown := set(names) - set(by_name):
        sys.exit(f"There is no part {min(unknown)}. The parts are {', '.join(by_name)}.")
    accepted = {name: set(inspect.signature(by_name[name]).parameters) for name in names}
    if unknown := set(options).difference(*accepted.values()):
        sys.exit(f"No part that was chosen has the option {min(unknown)}.")

    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            by_name[name](**{key: options[key] for key in accepted[name] & set(options)})
    ending = "Finished a trial" if options else FINISHED
    print(f"\n{ending} in {time.perf_counter() - began:.0f} s.")


def heading(*names: str) -> None:
    """Start a table. The manual has one table with exactly these names."""
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)


def shown(cell: object) -> str:
    """Return a cell's text: a float has three digits, or is rounded to a whole number."""
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def span(values: np.ndarray, decimals: int) -> str:
    """Return the range of some values, such as "0.98 to 1.03", or their one value."""
    least, most = f"{np.min(values):.{decimals}f}", f"{np.max(values):.{decimals}f}"
    return least if least == most else f"{least} to {most}"


def power_of_ten(count: int) -> str:
    """Return a round count as "10⁸" or "5·10⁶"."""
    factor, exponent = f"{count:e}".split("e")
    power = "10" + str(int(exponent)).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return power if float(factor) == 1 else f"{float(factor):g}·{power}"

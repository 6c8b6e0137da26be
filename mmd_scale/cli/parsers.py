"""From the text that a flag was given to the value that the package takes."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

# A number as people write it. JSON has no .5, 2. or +1.
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _numbers(text: str, flag: str) -> Any:
    """Return what a text holds: a number, a list such as 1,2.5, or nested lists in brackets."""
    try:
        if text.lstrip().startswith("["):
            in_json = _NUMBER.sub(lambda number: repr(float(number[0])), text)
            return json.loads(in_json)
        values = [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag}: {text!r} is not a number or a list of numbers") from None
    return values if len(values) > 1 else values[0]


def bandwidth(text: str | None) -> Any:
    """Return None or the name of a rule as it is, and anything else as numbers."""
    return text if text is None or text.isalpha() else _numbers(text, "--bandwidth")


def truncated(text: str | None) -> list[str] | None:
    """Return the texts of the two ends in LOW,HIGH, or None if there is no text."""
    if text is None:
        return None
    ends = [end.strip() for end in text.split(",")]
    if len(ends) != 2:
        raise ValueError(f"--truncated takes LOW,HIGH, of which one may be empty, not {text!r}")
    return ends


def _pairs(given: list[str] | None, flag: str) -> dict[str, str]:
    """Return the value of each NAME=VALUE that was given to a flag, by name."""
    by_name = {}
    for each in given or ():
        name, equals, value = (part.strip() for part in each.partition("="))
        if not equals or name in by_name:
            raise ValueError(f"{flag} takes NAME=VALUE, once for each name, not {each!r}")
        by_name[name] = value
    return by_name


def fixed(given: list[str] | None) -> dict[str, Any]:
    """Return the value at which each parameter is held, or None for one that is freed."""
    return {
        name: None if value.lower() in ("free", "none") else _numbers(value, f"--fixed {name}")
        for name, value in _pairs(given, "--fixed").items()
    }


def _arguments(text: str, flag: str) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments in a text such as 3, scale=2: those by place, and those by name."""
    source = f"law({text})"
    try:
        call = ast.parse(source, mode="eval").body
    except SyntaxError:
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError(f"{flag}: {text!r} is not a list of arguments, such as 0,10 or 0,scale=10")

    def value(node: ast.expr) -> Any:
        return _numbers(ast.get_source_segment(source, node) or "", flag)

    by_place = [value(node) for node in call.args]
    by_name = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
    return by_place, by_name


def priors(given: list[str] | None) -> dict[str, Any]:
    """Return a frozen SciPy law for each NAME=LAW, such as loc=norm(0,10), by name."""
    from mmd_scale.families.catalogue import scipy_family

    laws = {}
    for name, text in _pairs(given, "--prior").items():
        family, _, rest = text.removesuffix(")").partition("(")
        by_place, by_name = _arguments(rest, f"--prior {name}")
        law = scipy_family(family.strip(), "prior", ())
        try:
            laws[name] = law(*by_place, **by_name)
        except TypeError:
            place_and_size = "loc" if hasattr(law, "pmf") else "loc, scale"
            signature = ", ".join(filter(None, [law.shapes, place_and_size]))
            raise ValueError(
                f"--prior {name}: {family} takes ({signature}), not ({rest})"
            ) from None
    return laws

"""A design as plain values that are fit for JSON, and back. Nothing in them is run as code."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data.packing import Packing
from mmd_scale.design import parsing
from mmd_scale.design.design import Design
from mmd_scale.design.encoding import check_size
from mmd_scale.design.expressions import Expression, Learnt
from mmd_scale.design.functions import is_listed
from mmd_scale.design.variables import Variable


def design_state(design: Design) -> dict[str, Any]:
    """Return the plain values from which ``restore_design`` makes a design again.

    For a formula, "uses", "transforms" and "factors" are pairs, for its left and its right side.
    """
    if not (design.encoder and design.response_encoder):
        variables = design.variables.items()
        levels = {name: each.levels and list(map(str, each.levels)) for name, each in variables}
        names = design.names and list(design.names)
        return {"levels": levels, "width": design.width, "names": names, "dates": [*design.dates]}
    sides = design.response_encoder, design.encoder
    return {
        "formula": design.formula,
        "dates": [*design.dates],
        "orders": {
            name: _for_json(order)
            for each in design.variables.values()
            for name, order in each.expression.orders.items()
        },
        "uses": [side.columns for side in sides],
        "columns": (["Intercept"] if design.intercept else []) + list(design.names or ()),
        "spans": design.packing.spans if design.packing else [],
        "transforms": [
            _for_json({k: v for each in side.variables.values() for k, v in each.learnt.items()})
            for side in sides
        ],
        "factors": [
            {k: ["categorical", _for_json(v.levels)] for k, v in side.variables.items() if v.levels}
            for side in sides
        ],
    }


def restore_design(state: Mapping[str, Any]) -> Design:
    """Return a saved design. Nothing of the caller's is at hand, so only listed functions run."""
    design = _restore_formula(state) if "formula" in state else _restore_covariates(state)
    return replace(design, dates=tuple(state.get("dates", ())))


def _restore_covariates(state: Mapping[str, Any]) -> Design:
    """Return the saved design of covariates that were an array or a table."""
    if not state["levels"]:
        return Design(width=state["width"], names=state["names"] and tuple(state["names"]))
    return Design.of_columns(
        {
            name: Variable(Expression.of_column(name, "covariates"), levels=levels)
            for name, levels in state["levels"].items()
        }
    )


def _restore_formula(state: Mapping[str, Any]) -> Design:
    """Return the saved design of a formula, by parsing it again with what it had learnt."""
    import pandas as pd

    parsed = parsing.parse_as_stored(state["formula"])
    columns = {name for side in state["uses"] for name in side}
    callers_values = [name for name in parsed.names if not (name in columns or is_listed(name))]
    if callers_values:
        raise ValueError(
            f"the saved formula uses {callers_values[0]!r}, which was no column and is not saved. "
            "Write its value into the formula, and fit again"
        )
    expressions = parsed.expressions(columns, {})
    check_size(parsed.terms, {text: each.least_width() for text, each in expressions.items()}, {})
    learnt = {k: v for side in state["transforms"] for k, v in _from_json(side).items()}
    levels = {
        text: _from_json(saved_levels)
        for side in state["factors"]
        for text, (_, saved_levels) in side.items()
    }
    orders = state.get("orders", {})
    variables = {
        text: Variable(_with_orders(each, orders), _learnt_by(each, learnt), levels.get(text))
        for text, each in expressions.items()
    }
    no_rows = pd.DataFrame({name: np.empty(0) for name in columns})
    design = Design.of_terms(state["formula"], parsed, variables, no_rows)
    names = tuple(state["columns"][1:] if design.intercept else state["columns"])
    spans = tuple(map(tuple, state["spans"]))
    if len(names) != design.width:
        raise ValueError("the saved fit is damaged: its formula does not give its columns")
    return replace(design, names=names, packing=Packing(len(names), spans) if spans else None)


def _with_orders(expression: Expression, orders: Mapping[str, Any]) -> Expression:
    """Return an expression with the saved orders of the columns that it ranks."""
    own_orders = {name: orders[name] for name in expression.ranked_columns if name in orders}
    return replace(expression, orders=own_orders)


def _learnt_by(expression: Expression, learnt: Learnt) -> Learnt:
    """Return the saved states of one expression's stateful calls, by each call's text."""
    states = {}
    for call in expression.learning_calls:
        text = ast.unparse(call)
        state = learnt.get(text, learnt.get(_version_1_spelling(call)))
        if state is None:
            raise ValueError(f"the saved fit lacks what {text} learnt: fit again")
        states[text] = state
    return states


def _version_1_spelling(call: ast.Call) -> str:
    """Return a call's text as version 1 of saved fits has it, with `a b` as a_b."""
    call = copy.deepcopy(call)
    for node in ast.walk(call):
        if isinstance(node, ast.Name) and node.id.startswith("`"):
            node.id = re.sub(r"^(?=\d)|\W", "_", node.id[1:-1])
    return ast.unparse(call)


def _for_json(value: Any) -> Any:
    """Return a value for JSON, which has no arrays, no times and no keys but text."""
    if isinstance(value, dict):
        return {"pairs": [[key, _for_json(each)] for key, each in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, bool | int | float | None) else str(value)


def _from_json(value: Any) -> Any:
    """Return the value that ``_for_json`` wrote for JSON."""
    if isinstance(value, list):
        return list(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        return {key: _from_json(each) for key, each in value["pairs"]}
    if "array" in value:
        return np.array(value["array"])
    import pandas as pd

    return pd.Timestamp(value["time"])  # which only fits of earlier versions hold

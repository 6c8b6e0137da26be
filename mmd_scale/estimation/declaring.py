"""From the user's settings to a model with a law for each row, and the rows that it reads."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.alignment import in_column_order
from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.data.rows import COUNT, WEIGHT
from mmd_scale.design import formulas, groupings, parsing
from mmd_scale.design.decoding import Decoder, first_rows
from mmd_scale.design.design import Design, response_column, table_of
from mmd_scale.design.formulas import Formula
from mmd_scale.design.groupings import Grouping
from mmd_scale.design.offsets import is_expression, parse_offset, with_constants
from mmd_scale.errors import nearest
from mmd_scale.estimation import responses
from mmd_scale.families.catalogue import ONLY_REGRESSIONS, as_fixed, family_for, specialised
from mmd_scale.families.classes import Mislabelled
from mmd_scale.families.family import Family
from mmd_scale.families.links import IDENTITY, LINKS, Link
from mmd_scale.models.conditional import Conditional
from mmd_scale.problems import absorbing
from mmd_scale.problems.inputs import ROW_METADATA, Inputs
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.conditional import probing
from mmd_scale.regression.conditional.model import regression_for
from mmd_scale.regression.model import Regression
from mmd_scale.regression.on_response.model import ResponseRegression
from mmd_scale.regression.scores_metric import WIDEST, Rung
from mmd_scale.regression.specification import (
    GIVEN,
    GIVEN_OPTIONS,
    HIGH,
    LOW,
    OFFSET,
    TRIALS,
    Specification,
)
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd


def declare_regression(
    data: Any, settings: Settings, alpha: float | None
) -> tuple[Inputs, Regression]:
    """Return the inputs and the model, in the user's units. No row has been checked yet."""
    if isinstance(settings.model, Conditional):
        return _declare_conditional(data, settings, alpha)
    settings = replace(settings, offset=_offset(data, settings))
    fixed = dict(as_fixed(settings.fixed))
    options = dict(vars(settings))
    plain = not settings.regression
    family = family_for(settings.model, fixed, plain)
    if settings.formula is not None and settings.covariates is not None:
        raise ValueError("give formula or covariates, not both")
    if family.takes_trials and "n" in fixed and options[TRIALS] is None:
        options[TRIALS] = fixed.pop("n")  # SciPy's name for them
    _check_options(family, settings, options[TRIALS] is not None)
    constants = _pop_constants(options)
    data, covariates, absorbed = absorbing.with_columns(data, settings)
    inputs = Inputs.of(data, covariates, options, keep_columns=settings.formula is not None)
    settings = replace(settings, absorb=absorbed)
    if settings.formula is not None:
        formula = responses.with_a_factor_on_the_left(settings.formula, inputs.data, family)
        settings = replace(settings, formula=formula)
    labels: Sequence[Any] = (
        responses.labels_of(inputs.data, family) if settings.formula is None else []
    )
    designs = _designs(inputs, settings, family, labels)
    may_omit_rows = settings.nan_policy == "omit" or inputs.option_columns((WEIGHT, COUNT))
    if designs and designs[""].labels:
        labels = designs[""].labels
    elif designs and labels and may_omit_rows:
        used = responses.in_complete_rows(labels, inputs.data, _beside_the_response(inputs))
        unused = tuple(label for label in labels if label not in used)
        designs[""] = replace(designs[""], unused_labels=unused)
        labels = used
    family = _family_for_the_response(family, labels, settings)
    if family.name == "multinomial":
        designs = _one_for_each_class(designs, family)
    for name, design in designs.items():
        earlier = (settings._earlier_designs or {}).get(name)
        if earlier:
            design.check_same_meaning(earlier, family.name == "ordinal")
        fixed |= _fixed_by_design(fixed, family, name, design)
    specification = _specification(inputs, settings, family, designs, constants)
    return inputs, _with_a_metric(specification, fixed, settings, alpha)


def _offset(data: Any, settings: Settings) -> Any:
    """Return the offset, with the constants of a text worked out."""
    if not isinstance(settings.offset, str):
        return settings.offset
    columns = [str(name) for each in (data, settings.covariates) for name in _column_names(each)]
    context = formulas.listed(settings.formula)[0].context if settings.formula else {}
    return with_constants(settings.offset, columns, context)


def _column_names(table: Any) -> list[Any]:
    """Return the names of the columns of a table or a dict, and none for anything else."""
    return list(getattr(as_pandas(table), "columns", ()))


def _fixed_by_design(
    fixed: Mapping[str, Any], family: Family, name: str, design: Design
) -> dict[str, Any]:
    """Return a parameter's fixed coefficients in its design's order, and 0 for a lacking intercept.

    The first parameter's ``name`` is "".
    """
    prefix = f"{name or family.parts[0].name}_" if name or family.name == "multinomial" else ""
    coef, intercept = f"{prefix}coef", f"{prefix}intercept"
    changes = {}
    if coef in fixed:
        changes[coef] = in_column_order(f"fixed[{coef!r}]", fixed[coef], design.names)
    # The cuts of an ordinal model take the place of its intercept.
    if not design.intercept or (family.name == "ordinal" and not name):
        if fixed.get(intercept, 0.0) is None:
            raise ValueError(f"the model has no {intercept} for None to free: take it out of fixed")
        if fixed.get(intercept, 0.0) != 0:
            raise ValueError("the formula has no intercept, and fixed gives one")
        changes[intercept] = 0.0
    return changes


def _specification(
    inputs: Inputs,
    settings: Settings,
    family: Family,
    designs: Mapping[str, Design],
    constants: Mapping[str, float],
) -> Specification:
    """Return the specification of a regression, with the factors of any effects.

    ``designs`` are by parameter, as from ``_designs``. ``constants`` are the options that are one
    number for all rows.
    """
    row_options = tuple(name for name in GIVEN if name in inputs.options)
    first_design = designs.get("")
    further_designs = {name: design for name, design in designs.items() if name}
    link = _link(family, settings.link)
    factors = _groupings(inputs, settings, first_design)
    if family.name == "multinomial" and (factors or (first_design and first_design.smooths)):
        raise ValueError("the multinomial model takes no random effects, absorb or smooth")
    if factors and first_design and dask.is_dask_collection(inputs.data):
        # Learning the factors' levels took a pass.
        first_design = replace(first_design, reads=first_design.reads + 1)
    zeros = "implied" if family.implies_zeros else settings.zeros
    return Specification(
        family, first_design, further_designs, link, zeros, row_options, constants, factors
    )


def _family_for_the_response(family: Family, labels: Sequence[Any], settings: Settings) -> Family:
    """Return the family for the response's labels, any wrong ones, and any known errors."""
    if labels and not family.categorical:
        raise ValueError(
            f"the response is a factor, which the {family.name} model cannot take: use "
            "'bernoulli', 'ordinal' or 'multinomial'"
        )
    # Bernoulli's ``requirement`` checks for 0 and 1, so it alone can do without labels.
    if family.categorical and not (labels or family.requirement):
        raise ValueError(f"the response of the {family.name} model must be one column as it stands")
    mislabelled = bool(settings.estimate_contamination)
    known_errors = settings.se is not None
    return specialised(family, labels, settings.link, mislabelled, known_errors)


def _one_for_each_class(designs: dict[str, Design], family: Family) -> dict[str, Design]:
    """Return the first design for every class of a multinomial model."""
    design = replace(designs[""], packing=None)
    return {"": design} | {part.name: design for part in family.parts[1:] if part.link == IDENTITY}


def _pop_constants(options: dict[str, Any]) -> dict[str, float]:
    """Return the options that are one number for all rows, and remove them from ``options``."""
    constant_options = [
        name for name in (OFFSET, TRIALS, LOW, HIGH) if isinstance(options[name], numbers.Real)
    ]
    return {name: float(options.pop(name)) for name in constant_options}


def _declare_conditional(
    data: Any, settings: Settings, alpha: float | None
) -> tuple[Inputs, Regression]:
    """Return the inputs and the model, where the model is the user's own function.

    The user's function is tried on the first rows. Columns that it does not use are not read.
    """
    for name in ("formula", OFFSET, TRIALS, "link", "zeros", "absorb", "se"):
        if getattr(settings, name) is not None:
            raise ValueError(
                f"{name} cannot go with a model that is your own function: give the response as "
                "data and the table as covariates, and let the function say the whole law"
            )
    if settings.covariates is None:
        raise ValueError("a model that is your own function needs covariates, which it takes")
    options = dict(vars(settings))
    constants = _pop_constants(options)
    inputs = Inputs.of(data, settings.covariates, options, keep_columns=False)
    covariates = as_pandas(inputs.covariates)
    definition, head = probing.first_call(settings.model, first_rows(covariates))
    if is_frame(head):
        used = probing.used_columns(definition, head)
        head = head[used]
        covariates = covariates[[name for name in covariates.columns if str(name) in used]]
    other_columns = [response_column(inputs.data), *inputs.option_columns((*GIVEN, *ROW_METADATA))]
    earlier = (settings._earlier_designs or {}).get("")
    design = replace(Design.of_covariates(covariates, other_columns, earlier), packing=None)
    function = probing.probed(definition, head, Decoder.of(design, head))
    _check_options(function.family, settings, function.family.takes_trials)
    row_options = tuple(name for name in GIVEN if name in inputs.options)
    specification = Specification(
        function.family, design, row_options=row_options, constants=constants, function=function
    )
    return inputs, _with_a_metric(specification, dict(as_fixed(settings.fixed)), settings, alpha)


def _check_options(family: Family, settings: Settings, has_trials: bool) -> None:
    """Refuse options that do not suit the family, or each other."""
    if family.takes_trials != has_trials:
        raise ValueError(
            f"the {family.name} model needs trials, a number or one for each row. For shares, "
            "fit each share times its trials, and for responses of 0 and 1 use 'bernoulli'"
            if family.takes_trials
            else f"trials is for the binom and betabinom models, not for {family.name}"
        )
    options = settings.on_scores_alone
    if family.categorical and options:
        raise ValueError(f"{options[0]} is impossible for responses that are {family.support}")
    if family.implies_zeros and options:
        raise ValueError(f"{options[0]} cannot go with the {family.name} model")
    if family.name in ONLY_REGRESSIONS and not settings.regression:
        raise ValueError(f"the {family.name} model needs covariates, or a formula such as 'y ~ 1'")
    if "zeros" in options and "truncated" in options:
        raise ValueError("zeros cannot go with truncated: fit the rows that are not 0 apart")


def _link(family: Family, name: str | None) -> Link | None:
    """Return the link that the user names, or None if the family's own is to be used."""
    if name is None or family.name == "ordinal":  # whose link is the family's own
        return None
    link = LINKS[name]
    natural = family.parts[0].link
    if link == natural:
        return None
    takes_other_links = family.central or family.name == "bernoulli"
    if not takes_other_links or (link.upper == 1 and natural.upper != 1):
        choices = "its own link" if not takes_other_links else "the links 'identity' and 'log'"
        raise ValueError(
            f"link={name!r} does not suit the {family.name} model, which takes {choices}"
        )
    return link


def _designs(
    inputs: Inputs, settings: Settings, family: Family, labels: Sequence[Any]
) -> dict[str, Design]:
    """Return each design by its parameter's name. That of the first has the name "".

    There are none without covariates or a formula. ``labels`` are the classes of a categorical
    response that has no formula.
    """
    other_columns: list[Columns] = inputs.option_columns((*GIVEN, *ROW_METADATA))
    earlier: Mapping[str, Design] = settings._earlier_designs or {}
    if settings.formula is None:
        if not settings.regression:
            return {}
        other_columns = [response_column(inputs.data, labels), *other_columns]
        other_columns += _gaps_in(inputs.covariates, absorbing.columns_of(settings.absorb))
        covariates = absorbing.without(inputs.covariates, settings.absorb)
        return {"": Design.of_covariates(covariates, other_columns, earlier.get(""))}
    columns = list(table_of(inputs.data, "data").columns)
    not_in_the_dot = _columns_of_options(settings, columns)
    first, *further = formulas.spelt_out(settings.formula, columns, not_in_the_dot)
    other_columns += _gaps_in(inputs.data, _names_in_all_terms(first, further, settings.absorb))
    ordered = family.name == "ordinal"
    designs = {"": Design.of_formula(first, inputs.data, other_columns, earlier.get(""), ordered)}
    names = [part.name for part in family.parts[1:]] + (["zero"] if settings.zeros else [])
    for text, context in further:
        name, right = formulas.parameter_of(text)
        if name not in names or name in designs:
            raise _no_such_parameter(name, names, family)
        formula = Formula(f"{first.text.partition('~')[0]}~{right}", context)
        if parsing.parse(formula.text).bars:
            raise ValueError(f"random effects are for the first formula, and not that of {name!r}")
        design = Design.of_formula(formula, inputs.data, other_columns, earlier.get(name), ordered)
        designs[name] = replace(design, packing=None)
    return designs


def _names_in_all_terms(first: Formula, further: Sequence[Formula], absorb: Any) -> list[str]:
    """Return the names that all the formulas, random terms and absorbed factors read.

    The list is empty for a single formula without either, whose own design sees all its columns.
    """
    bars = parsing.parse(first.text).bars
    if not (further or bars or absorb):
        return []
    sides = [formulas.parameter_of(each.text)[1] for each in further] + [bar.left for bar in bars]
    texts = [first.text, *(formulas.with_right_side(first.text, side) for side in sides)]
    names = [name for text in texts for name in parsing.parse(text).names]
    return names + [name for bar in bars for name in bar.columns] + absorbing.columns_of(absorb)


def _gaps_in(data: Any, names: Sequence[str]) -> list[Columns]:
    """Return one column that is NaN where any named column is missing, or none without ``names``.

    No design then learns its levels or means from a row that the fit leaves out.
    """
    if not names:
        return []
    table = table_of(data, "data")
    present = [name for name in table.columns if name in names]
    return [Columns("gaps", table[present], _nan_at_gaps, 1, ["gaps"])]


def _beside_the_response(inputs: Inputs) -> list[Columns]:
    """Return columns that have a NaN in each row that lacks a covariate or an option's value."""
    if is_frame(inputs.covariates):
        gaps = Columns("covariates", inputs.covariates, _nan_at_gaps, 1, ["gaps"])
    else:
        covariates = assembly.numbers("covariates", inputs.covariates)
        gaps = covariates._replace(encode=_nan_at_gaps, width=1)
    return [gaps, *inputs.option_columns((*GIVEN, *ROW_METADATA))]


def _nan_at_gaps(rows: Array | pd.DataFrame) -> Array:
    import pandas as pd

    return np.where(pd.DataFrame(rows, copy=False).isna().any(axis=1), np.nan, 0.0)[:, None]


def _groupings(inputs: Inputs, settings: Settings, design: Design | None) -> tuple[Grouping, ...]:
    """Return the factors of the first formula's random effects, and the absorbed ones."""
    text = design and design.formula
    bars = parsing.parse(text).bars if text else ()
    if not bars and not settings.absorb:
        return ()
    table = table_of(inputs.data if text else inputs.covariates, "data")

    def design_of(left: str) -> Design:
        term_text = formulas.with_right_side(str(text), left)
        context = formulas.listed(settings.formula)[0].context
        return Design.of_formula(Formula(term_text, context), table, ())

    return groupings.learn(bars, settings.absorb, table, design_of)


def _columns_of_options(settings: Settings, columns: Sequence[str]) -> list[str]:
    """Return the columns that options or ``absorb`` read, which a formula's dot leaves out."""
    given = (getattr(settings, name) for name in (*GIVEN_OPTIONS, *ROW_METADATA))
    names = [value for value in given if isinstance(value, str)]
    text = settings.offset
    if isinstance(text, str) and text not in columns and is_expression(text):
        names += parse_offset(text, columns).columns
    return names + absorbing.columns_of(settings.absorb)


def _no_such_parameter(name: str, names: Sequence[str], family: Family) -> ValueError:
    """Return the error for a further formula whose parameter is unknown or repeated."""
    if name in names:
        return ValueError(f"formula has two formulas for {name!r}: give one")
    hint = (", and 'zero' needs zeros=" if name == "zero" else "") or nearest(name, names)
    return ValueError(
        f"formula names the parameter {name!r}{hint}. Beside that of the first formula, the "
        f"{family.name} model has {', '.join(names) or 'none'}"
    )


def _with_a_metric(
    specification: Specification, fixed: dict[str, Any], settings: Settings, alpha: float | None
) -> Regression:
    """Return the model on normal scores, unless an option asks for the response's own scale.

    A given ``alpha`` asks for that scale too, unless the model needs normal scores. With effects or
    smooths and no ``metric``, a number in ``bandwidth`` is a width in the response's units, and the
    model stays on normal scores.
    """
    if settings.metric == "mahalanobis":
        raise ValueError("metric='mahalanobis' is for the mvnormal model")
    has_a_width = isinstance(settings.bandwidth, numbers.Real)
    if specification.multilevel_terms and has_a_width and not settings.metric:
        width = float(bandwidths.given(settings.bandwidth, 1)[0])  # type: ignore[index]
        model = _on_scores(specification, fixed, replace(settings, bandwidth="robust"))
        return model.changed(response_width=width)
    needing_response = settings.needing_the_response_metric()
    needing_scores = [*settings.on_scores_alone, *_needing_scores(specification)]
    if settings.metric == "response" or (not settings.metric and needing_response):
        if needing_scores:
            conflict = needing_response[0] if needing_response else f"metric={settings.metric!r}"
            raise ValueError(
                f"{needing_scores[0]} needs the metric of normal scores, and so cannot go with "
                f"{conflict}. With metric='scores', a number in bandwidth is the width of the "
                "Gaussian kernel in normal scores"
            )
    elif settings.metric or needing_scores or alpha is None:
        # A given alpha is for a loss in known units, and so keeps the response's metric.
        return _on_scores(specification, fixed, settings)
    return ResponseRegression(specification, fixed)


def _needing_scores(specification: Specification) -> list[str]:
    """Return what messages call each part of a model that only the metric of scores can fit."""
    family = specification.family
    parts = {
        "link": specification.link,
        "a further formula": specification.others,
        **dict.fromkeys(specification.multilevel_terms, True),
        f"the {family.name} model": family.name in ONLY_REGRESSIONS,
        "a share of wrong labels": isinstance(family, Mislabelled),
        "your own function": specification.function,
    }
    return [name for name, present in parts.items() if present]


def _on_scores(
    specification: Specification, fixed: dict[str, Any], settings: Settings
) -> Regression:
    """Return the regression on normal scores, with the whole ladder or the user's one width.

    For a law without covariates, a loc or a scale that the family does not estimate is entered in
    ``fixed``, in place.
    """
    width = settings.bandwidth
    defaults = {"loc": 0.0, "scale": 1.0}
    if settings.kernel != "gaussian":
        raise ValueError(f"metric='scores' takes the gaussian kernel, and not {settings.kernel!r}")
    if not specification.design:
        for name in defaults.keys() - {part.name for part in specification.family.parts}:
            if fixed.get(name, defaults[name]) != defaults[name]:
                raise ValueError(
                    f"on normal scores the {name} of the {specification.family.name} model stays "
                    f"{defaults[name]:g}: take it out of the data, and out of fixed"
                )
            if name == "loc" or not specification.family.discrete:
                fixed[name] = defaults[name]
    model = regression_for(specification, fixed).changed(keeps_tails=settings.tails == "keep")
    if isinstance(width, str) and width == "robust":
        return model
    is_number = isinstance(width, numbers.Real) and not isinstance(width, bool)
    if not (is_number and 1 <= float(width) < np.inf):
        raise ValueError(
            "with metric='scores', bandwidth is a width in normal scores, from 1 up, or "
            f"'robust', and not {width!r}"
        )
    return model.changed(ladder=(Rung(min(float(width), WIDEST)),))

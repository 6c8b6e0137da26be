"""From a response and covariates to checked rows, and their standard units."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import TINY, median, sorted_quantiles
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.examples import with_variation
from mmd_scale.data.rows import COUNT, Rows
from mmd_scale.errors import Refusal
from mmd_scale.families.classes import Ordinal
from mmd_scale.kernels import Kernel
from mmd_scale.models.units import Standardization, robust_sigma
from mmd_scale.notes import Note
from mmd_scale.regression import identification, thin_designs
from mmd_scale.regression.identification import Designer, Margins
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import check_responses
from mmd_scale.regression.rare_responses import RARE_ROWS, with_every_kind
from mmd_scale.regression.specification import Predictor
from mmd_scale.types import Array

# A spread is far too small if the upper quartile of the distances is this many times as large. A
# normal law has 1.15.
_FAR_TOO_SMALL = 10


def prepare(
    rows: Rows, model: Regression, kernel: Kernel, seed: int, allow_separation: bool
) -> tuple[Rows, Standardization]:
    """Return surveyed rows whose designs can be fitted, and their covariates' standard units.

    Covariates that separate the responses are refused, unless ``allow_separation`` is true or the
    model has a share of exact zeros.
    """
    rows = _checked(with_every_kind(_with_every_level(rows), model), model)
    units = standardization(rows, model, kernel, seed)
    for predictor, moving in zip(model.predictors, model.unpenalised, strict=True):
        if not (predictor.design and moving.any()):
            continue
        designer = functools.partial(_design, units, predictor.columns, moving)
        names = np.array(["the intercept", *_names(model, predictor)])[moving].tolist()
        rows = identification.independent(rows, designer, names)
        if allow_separation or model.specification.zeros or predictor is not model.predictors[0]:
            continue
        margins = _margins_of(model, designer)
        if margins:
            rows = identification.unseparated(rows, margins, names)
    return rows, units


def notes(rows: Rows, model: Regression) -> list[Note]:
    """Return what the design alone shows. Stacked groups with notes of their own are refused."""
    if model.metric == "scores":  # whose errors allow for few rows, in all or in a level
        return []
    few_rows = thin_designs.few_rows(rows, model)
    names = _names(model, model.predictors[0])
    rare = [] if few_rows else thin_designs.rare_levels(rows, model, names)
    if rows.stacked:
        has_rare_levels = np.isin(np.arange(len(rows.samples)), [k for k, _ in rare])
        if has_rare_levels.any():
            raise Refusal("some groups have rare levels", groups=has_rare_levels)
    return few_rows + [level_note for _, level_note in rare]


def _margins_of(model: Regression, designer: Designer) -> Margins | None:
    """Return the rows' margins, or None if the family is not checked for separation."""
    if isinstance(model.family, Ordinal):
        free_cuts = np.array([each[0] for each in model.moving[1:]])
        return functools.partial(_margins_from_cuts, model.family, free_cuts, designer)
    return functools.partial(_margins_from_ends, model, designer) if model.family.atoms else None


def _margins_from_ends(model: Regression, designer: Designer, x: Array) -> Array:
    """Return the margins of raw counts. One outside the support is an outlier, and has none."""
    y, trials = x[..., 0], None
    largest = max(model.family.atoms) or np.inf
    if model.family.takes_trials:
        rows = model.split(x)
        y, trials = rows.y, rows.trials
        largest = trials
    design = designer(x) * model.family.inside(y, trials)[..., None]
    return np.array([design * (y > 0)[..., None], -design * (y < largest)[..., None]])


def _margins_from_cuts(family: Ordinal, free_cuts: Array, designer: Designer, x: Array) -> Array:
    """Return the margins of raw ordered classes, in the coefficients and then the free cuts."""
    design = designer(x)
    under_the_cut = x[:, :1] == family.places[:-1]
    over_the_cut = x[:, :1] == family.places[1:]
    below, above = (
        np.c_[design, -1.0 * beside[:, free_cuts]] * beside.any(axis=1, keepdims=True)
        for beside in (over_the_cut, under_the_cut)
    )
    return np.array([below, -above])


def _with_every_level(rows: Rows) -> Rows:
    """Return the rows with a packed factor's rarer levels added to the subsample.

    They come from the pilot, which spares passes.
    """
    packing = rows.cleaner.packing
    if not packing or rows.pilot is None or rows.all_sampled:
        return rows
    x = packing.sparse(rows.pilot.x, np.zeros(packing.width), np.ones(packing.width)).tocsc()
    x.eliminate_zeros()
    row_counts = np.count_nonzero(rows.subsample[:, 1 : 1 + packing.width], axis=0)
    rare = np.flatnonzero(row_counts < RARE_ROWS)
    first_rows = (x.indices[x.indptr[k] : x.indptr[k + 1]][:RARE_ROWS] for k in rare)
    more = np.unique(np.concatenate([x.indices[:0], *first_rows]))
    return replace(rows, subsample=np.vstack([rows.subsample, packing.dense(rows.pilot.x[more])]))


def _names(model: Regression, predictor: Predictor) -> list[str]:
    """Return what messages call a predictor's covariates."""
    design = predictor.design
    suffix = f" of {predictor.coef}" if predictor is not model.predictors[0] else ""
    if not design or not design.names:
        return [f"column {k}" for k in range(len(predictor.labels))]
    return [f"{name!r}{suffix}" for name in design.names]


def _noise_is_known(rows: Rows, model: Regression) -> bool:
    """Return whether the errors need no spare row, as those of a plain table of counts do not."""
    y = rows.samples[..., 0]
    are_counts = all(model.family.unit_of(each) == 1 for each in y) and not (y % 1).any()
    unweighted_and_unclustered = set(rows.cleaner.row_metadata) <= {COUNT}
    on_scores = model.metric == "scores"
    return model.mean_sets_the_spread and on_scores and are_counts and unweighted_and_unclustered


def refuse_too_few(rows: Rows, model: Regression, exact: bool) -> None:
    """Refuse fewer rows than parameters, or as many if their errors would need one more.

    The errors of an ``exact`` fit need none.
    """
    parameter_count = sum(int(each.sum()) for each in model.unpenalised)
    saturated = rows.count == parameter_count
    if rows.count < parameter_count or (saturated and not (exact or _noise_is_known(rows, model))):
        raise identification.Redundant(
            f"too few rows: there are {rows.count}, and a regression needs more than its "
            f"{parameter_count} parameters",
            model.width - 1,
            "tiny",
            groups=True,
        )


def _checked(rows: Rows, model: Regression) -> Rows:
    """Return the rows, or refuse too few of them, a constant column or unfitting responses."""
    # Only its start can show that a line is exact, and so that checks the rows' number again.
    specification = model.specification
    is_a_line = not (specification.multilevel_terms or specification.function)
    refuse_too_few(rows, model, exact=is_a_line and model.metric == "scores" and model.continuous)
    rows = with_variation(rows)
    sample = rows.samples
    is_constant = (sample == sample[:, :1]).all(axis=1)
    if is_constant[:, 0].any():
        value = sample[is_constant[:, 0].argmax(), 0, 0]
        raise Refusal(
            f"data is constant: every response is {value:g}", "constant", is_constant[:, 0]
        )
    for predictor, moving in zip(model.predictors, model.unpenalised, strict=True):
        constant_covariates = is_constant[:, predictor.columns] & moving[1:]
        if moving[0] and constant_covariates.any():
            column = int(constant_covariates.any(axis=0).argmax())
            name = _names(model, predictor)[column]
            message = (
                f"the covariate {name} is constant, so it cannot be told from the intercept, which "
                "is always added. Leave it out"
            )
            if "]:" in name:  # an interaction with a factor
                message += (
                    ". If no row has that combination of levels, merge some levels, or join the "
                    "factors into one column"
                )
            raise identification.Redundant(
                message, column, "constant", constant_covariates.any(axis=1)
            )
    check_responses(model, model.split(rows.subsample))
    return rows


def standardization(rows: Rows, model: Regression, kernel: Kernel, seed: int) -> Standardization:
    """Return standard units with each covariate's centre and spread.

    Covariates are centred only if their coefficients are free, and the intercept, or all the cuts
    of ordered classes, can make up for it.
    """
    covariates = ..., slice(1, model.predictors[-1].columns.stop)
    x = rows.subsample[covariates]
    centred = np.concatenate([each[1:] & each[0] for each in model.moving])
    cuts = [model.moving[k] for k in model.family.cuts]
    if cuts and all(cut.tolist() == [True] for cut in cuts):  # each is free, and has no formula
        centred[: model.width] = model.moving[0][1:]
    packing = model.design.packing
    if packing:  # which keeps its zeros
        centred[: model.width] &= np.isin(np.arange(model.width), packing.plain)
    ones = np.ones((*x.shape[:-2], rows.d))
    centre, spread = 0 * ones, ones.copy()
    centre[covariates] = median(x, axis=-2) * centred
    spread[covariates] = _widths(x.mT, robust_sigma(x, centre[covariates]))
    if model.takes_a_unit:
        response_units = np.array([model.family.unit_of(each[:, 0]) for each in rows.samples])
        if rows.stacked and (response_units != 1).any():
            raise Refusal("some groups need a unit of their own", groups=response_units != 1)
        spread[..., 0] = response_units[0]
    return Standardization(centre, spread, ones, ones, kernel, rows.count, seed)


def _widths(columns: Array, sigma: Array) -> Array:
    """Return each column's robust spread ``sigma``, or a wider one where that is far too small.

    A spline's column is all but 0 in most rows. So where the upper quartile of a column's
    nonzero distances is far over ``sigma``, its width is half of that. Among so few rows, a higher
    quantile would often be that of a code.
    """
    gaps, count = bandwidths.bulk_distances(columns, np.abs(columns).max(axis=-1) + TINY)
    wide = sorted_quantiles(gaps, 0.75, (gaps == 0).sum(axis=-1), count)
    return np.where(wide > _FAR_TOO_SMALL * sigma, wide / 2, sigma)


def _design(units: Standardization, columns: slice, used: Array, rows: Array) -> Array:
    """Return the ``used`` columns of a predictor's standardised design, whose first is ones."""
    design = units.standardise(rows)[..., columns.start - 1 : columns.stop]
    design[..., 0] = 1.0
    return design[..., used]

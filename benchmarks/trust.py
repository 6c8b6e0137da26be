"""Random cases of known truth, in which a fit should be right or should warn.

The option ``first`` is the first seed. With ``file=NAME.csv``, that file gets a line for each case
and method, so that any can be looked into by its seed.
"""

import contextlib
import linecache
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import trust_levels
from printing import heading, row, run
from trust_cases import COMMON, Case, drawn

import mmd_scale as ms
from mmd_scale.families.catalogue import family_for
from mmd_scale.runtime.execution import serial

WRONG = 4.5  # standard errors
SAMPLED = 10  # one case in so many is sampled too
OUTCOMES = ("right", "unjudged", "warned", "refused", "wrong", "crashed")
#: The table's lines, and the groups of cases that each holds. Any other group is a regression.
KINDS = {
    "common laws": ("common", "counts", "mvnormal", "sensitivity"),
    "any SciPy law, or a mixture": ("any SciPy family", "summary", "mixture"),
    "clusters, time order or weights": ("clusters", "serial", "weights"),
    "levels and smooths": trust_levels.GROUPS,
    "curves and simulators": ("curves", "simulator"),
}


def by_fit(case: Case) -> dict[str, Any]:
    found = ms.fit(*case.arguments, **case.options)
    names = [
        name for name in case.truth if name not in ("loc", "scale") or np.any(found.stderr[name])
    ]
    table = found.sensitivity(case.x) if case.group == "sensitivity" else found.to_frame()
    table = table[~table.index.str.startswith("coef[s(")]
    if "sd" in names:
        table = pd.concat([table, (own := found.variance_components()).set_axis(["sd"] * len(own))])
    own = pd.concat([table[table.index.str.split("[").str[0] == name] for name in names])
    truth = np.concatenate([np.ravel(case.truth[name]) for name in names])
    gaps = own["estimate"].to_numpy() - truth
    # An error is half of the interval's side on which the truth lies.
    errors = (
        np.abs(np.where(gaps > 0, own["lower"], own["upper"]) - own["estimate"]).to_numpy() / 1.96
    )
    # A whole number that is certain has no error, and one that is nearly so is within a step.
    whole = np.array(
        [isinstance(found.params.get(k), int) for k in names for _ in np.ravel(case.truth[k])]
    )
    off = np.maximum(np.abs(gaps) - 0.5 * whole, 0) / np.maximum(errors, 1e-300)
    result = {
        "off": off.max(),
        "covered": (off[~whole] < 1.96).mean() if not whole.all() else np.nan,
    }
    if case.group == "regression" and case.outliers == "none" and not case.rounded:
        result |= predictions(case, found)
    if case.law and case.model in COMMON and case.outliers == "none" and not case.rounded:
        held = {f"f{k}": v for k, v in case.truth.items() if k not in names}
        with contextlib.suppress(ValueError):  # there is no MLE if a row is at an end of the law
            best = dict(zip(case.truth, case.law.dist.fit(case.x, **held), strict=True))
            theirs = np.array([best[k] - case.truth[k] for k in names])
            result["beside_mle"] = np.linalg.norm(gaps / errors) / np.linalg.norm(theirs / errors)
    return result


def predictions(case: Case, found: ms.Fit) -> dict[str, float]:
    """The shares of true means, and of new responses, that their intervals hold."""
    x, given = case.options["covariates"], {k: case.options.get(k) for k in ("offset", "trials")}
    eta = case.truth["intercept"] + x @ case.truth["coef"] + case.options.get("offset", 0)
    family = family_for(case.model, {})
    values = [family.parts[0].link.inverse(eta), *(case.truth[p.name] for p in family.parts[1:])]
    true = {
        "mean": family.mean(values, given["trials"]),
        "response": family.draw(np.random.default_rng(0), values, given["trials"]),
    }
    ends = {
        kind: found.predict(x, interval=kind, **given)
        for kind in true
        if kind == "mean" or not family.atoms
    }
    return {
        kind: ((own["lower"] <= true[kind]) & (true[kind] <= own["upper"])).mean()
        for kind, own in ends.items()
    }


def by_sample(case: Case) -> dict[str, Any]:
    posterior = ms.sample(*case.arguments, chains=2, draws=300, **case.options).posterior
    names = [name for name in case.truth if name in posterior]
    each = (posterior[k].values.reshape(600, -1)[:, : np.size(case.truth[k])] for k in names)
    draws = np.hstack(list(each)).astype(float)
    truth = np.concatenate([np.ravel(case.truth[k]) for k in names])
    whole = (draws == np.round(draws)).all(axis=0)
    low, middle, high = np.quantile(draws, [0.025, 0.5, 0.975], axis=0, method="weibull")
    error = np.where(truth > middle, high - middle, middle - low) / 1.96
    off = np.maximum(np.abs(truth - middle) - 0.5 * whole, 0) / np.maximum(error, 1e-300)
    return {"off": off.max(), "covered": (off[~whole] < 1.96).mean() if not whole.all() else np.nan}


def tried(seed: int, method: str = "fit") -> dict[str, Any]:
    case = drawn(seed)
    if method == "sample" and case.group == "sensitivity":  # a posterior does not allow for them
        case.outliers = "near"
    result = {"seed": seed, "method": method, "group": case.group, "model": case.model}
    result |= {"n": len(case.x), "outliers": case.outliers, "epsilon": case.epsilon}
    result |= {"rounded": case.rounded, "judged": case.judged, "detail": ""}
    began = time.process_time()
    with warnings.catch_warnings(record=True) as caught, serial():
        warnings.simplefilter("always")
        try:
            result |= (by_fit if method == "fit" else by_sample)(case)
            codes = [each.message.code for each in caught if each.category is ms.MMDWarning]
            wrong = case.judged and not result["off"] <= WRONG
            outcome = (
                "warned" if codes else "wrong" if wrong else "right" if case.judged else "unjudged"
            )
            result["detail"] = " ".join(map(str, codes))
        except Exception as error:
            # A refusal is raised by the package itself, with a message of its own.
            trace = error.__traceback__
            while trace.tb_next:
                trace = trace.tb_next
            ours = type(error).__module__.startswith(("builtins", "mmd_scale")) and isinstance(
                error, ValueError
            )
            ours &= "raise " in linecache.getline(
                trace.tb_frame.f_code.co_filename, trace.tb_lineno
            )
            ours &= "mmd_scale" in trace.tb_frame.f_code.co_filename
            outcome, result["detail"] = "refused" if ours else "crashed", repr(error)[:200]
    return result | {"outcome": outcome, "seconds": time.process_time() - began}


def outcome_row(name: str, results: pd.DataFrame) -> None:
    counts = [(results["outcome"] == outcome).sum() for outcome in OUTCOMES]
    unwarned = results["outcome"].isin(["right", "wrong"]) & (results["n"] >= 30)
    covered = 100 * results["covered"][unwarned]
    row(name, *counts, f"{covered.mean():.1f} ± {covered.sem():.1f}")


def report(results: pd.DataFrame) -> None:
    fits = results[results["method"] == "fit"]
    kind_of = {group: kind for kind, groups in KINDS.items() for group in groups}
    heading("cases", "right", "unjudged", "warned", "refused", "wrong", "crashed", "coverage")
    for kind, some in fits.groupby(fits["group"].map(kind_of).fillna("regressions")):
        outcome_row(kind, some)
    outcome_row("**all, by `fit`**", fits)
    outcome_row("**every tenth, by `sample`**", results[results["method"] == "sample"])

    heading("seed of a wrong or crashed case", "call", "model", "rows", "outliers", "gap")
    for case in results[results["outcome"].isin(["wrong", "crashed"])].itertuples():
        model = f"{case.group}, {case.model}"
        row(str(case.seed), f"`{case.method}`", model, case.n, case.outliers, case.off)

    answerable = fits[(fits["n"] >= 100) & fits["judged"] & ~fits["rounded"]]
    right = fits[(fits["outcome"] == "right") & (fits["n"] >= 30)]
    warned = (answerable["outcome"] == "warned").mean()
    heading("over the random cases", "figure")
    row("judged fits of 100 or more unrounded rows that warn", f"{warned:.1%}")
    row("coverage of a mean by `predict`", f"{right['mean'].mean():.1%}")
    row("coverage of a new response by `predict`", f"{right['response'].mean():.1%}")
    row("median error of clean common laws, over the MLE's", f"{fits['beside_mle'].median():.2f}")


def random_cases(cases: int = 600, first: int = 500_000, file: str | None = None) -> None:
    seeds = range(first, first + cases)
    fits = [tried(seed) for seed in seeds]
    posteriors = [tried(seed, "sample") for seed in seeds if seed % SAMPLED == 0]
    results = pd.DataFrame(fits + posteriors)
    for name in ("mean", "response", "beside_mle"):  # a short run may have no case with these
        results[name] = results.get(name, np.nan)
    if file:
        results.to_csv(file, index=False)
    report(results)


if __name__ == "__main__":
    run(random_cases)

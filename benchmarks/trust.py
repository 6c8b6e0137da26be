"""Right, or warned: python benchmarks/trust.py [CASES [FIRST_SEED [FILE.csv]]]

The file gets a line for each case and method, so that any can be looked into by its seed.
"""

import contextlib
import linecache
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from timing import heading, row
from trust_cases import COMMON, EVERY_MODEL_FROM, Case, drawn

import mmd_scale as ms
from mmd_scale.families.catalogue import family_for
from mmd_scale.runtime.execution import serial

WRONG, SLOW = 4.5, 5.0  # standard errors; seconds for up to 1,000 rows
SAMPLED = 10  # one case in so many is sampled too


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


def report(results: pd.DataFrame) -> None:
    outcomes = ["right", "unjudged", "warned", "refused", "wrong", "crashed"]
    heading("method", "group", "cases", *outcomes, "slow", "coverage, %")
    for method, own in results.groupby("method"):
        for group, cases in [*own.groupby("group"), ("all", own)]:
            unwarned = cases[cases["outcome"].isin(["right", "wrong"]) & (cases["n"] >= 30)][
                "covered"
            ]
            slow = ((cases["seconds"] > SLOW) & (cases["n"] <= 1000)).sum()
            counts = [(cases["outcome"] == outcome).sum() for outcome in outcomes]
            row(
                method,
                group,
                len(cases),
                *counts,
                slow,
                f"{100 * unwarned.mean():.1f} ± {100 * unwarned.sem():.1f}",
            )
    fits = results[results["method"] == "fit"]
    answerable = fits[(fits["n"] >= 100) & fits["judged"] & ~fits["rounded"]]
    warned = answerable["outcome"] == "warned"
    rare = answerable["group"].isin(["any SciPy family", "summary"])
    print(f"\nJudged fits of 100 or more unrounded rows that warn: {warned.mean():.1%}")
    print(f"The same, without the plain laws of any SciPy family: {warned[~rare].mean():.1%}")
    quiet = fits[(fits["outcome"] == "right") & (fits["n"] >= 30)]
    print(f"Intervals of a mean that hold it: {quiet['mean'].mean():.1%}")
    print(f"Intervals of a continuous response that hold it: {quiet['response'].mean():.1%}")
    print(f"Median error on clean rows, beside the MLE's: {fits['beside_mle'].median():.2f}")


def main(cases: int = 5000, first: int = EVERY_MODEL_FROM, file: str | None = None) -> None:
    seeds = range(int(first), int(first) + int(cases))
    jobs = [
        (seed, method)
        for seed in seeds
        for method in ("fit", "sample")[: 1 + (seed % SAMPLED == 0)]
    ]
    ms.fit(np.arange(3000.0), "gamma")  # compiles, before the workers are forked
    with ProcessPoolExecutor() as pool:
        results = pd.DataFrame(pool.map(tried, *zip(*jobs, strict=True), chunksize=5))
    if file:
        results.to_csv(file, index=False)
    report(results)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(*sys.argv[1:])

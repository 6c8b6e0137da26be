"""Everything that a result can say about itself: a code, a severity and the wording."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from mmd_scale.errors import warn


class Severity(IntEnum):
    """How much a note matters. A graver one has a larger value."""

    #: Worth knowing, and only printed with the result.
    REMARK = 0
    #: The answer or its intervals are doubtful. It raises an ``MMDWarning``.
    WARNING = 1
    #: A warning that the estimate may be no minimum, so the fit is not ``converged``.
    FAULT = 2


class Note(NamedTuple):
    """One thing that a result says: its ``code`` in ``CATALOGUE``, and the finished ``text``."""

    code: str
    severity: Severity
    text: str


_FAULTS = {
    "plateau": "the fit lies on a plateau of the loss: the model has almost no mass near the "
    "rows. Check the model, its fixed values or start, and the bandwidth",
    "flat": "the loss is flat in {names}: the fit has run to a bound or a plateau, or the data "
    "cannot tell its values apart. Fix it, or try another model or bandwidth",
    "not-converged": "the fit did not converge: {name} still moves, perhaps to a bound",
    "budget": "the fit did not converge within its budget of {budget:,} calls of the simulator. "
    "Give the Simulator a larger budget, narrower bounds or a start",
    "loose-integer": "the data hardly determines {names}, so standard errors are too small. "
    "Fix what is known, or use a simpler model",
}
_WARNINGS = {
    "few-rows": "{count} rows are few for {what}: intervals may be too narrow{more}",
    "rare-level": "the contrast of {names} rests on {rows}, so its interval is "
    "too narrow. Merge rare levels",
    "single-rows": "nearly every level of {name!r} has no more rows than effects, so their spread "
    "cannot be told from the rows' own noise. Read only the two together, or use a coarser factor",
    "few-events": "the estimate rests on a handful of rows, such as a rare count's events or a "
    "small component, so intervals may be too narrow. More rows, or fewer parameters, would help",
    "tied-rows": "{share:.0%} of the rows are {what}, which a continuous model cannot give. "
    "If that value is a limit, mark those rows with censored=; if it is a 0 of "
    "its own, give zeros='hurdle'; if it is a code, leave them out; and if the rows are counts, "
    "use a discrete model",
    "excess-zeros": "{share:.0%} of the rows are 0, and the fitted {model} laws give "
    "{expected:.0%}. Give zeros='inflated' or zeros='hurdle', or try a family with a longer tail",
    "uneven-weights": "the fit leaves out {rows:.0%} of the rows, which hold {weight:.0%} of the "
    "weight. If they are a stratum that was sampled at another rate, add a term for it",
    "coded-weights": "the weight {weight:.0f} looks like a code for a missing value, so its rows "
    "count with the mean of the weights. If it is real, multiply all the weights by 2",
    "rejected-rows": "the fit leaves out {share:.0%} of the rows with {where}. They are outliers, "
    "or have more noise than the others, or follow another relation, and the fit says little of "
    "them. If they are sound, {advice}",
    "long-tails": "the fitted {model} laws' 95% intervals hold only {share:.0%} of the rows, and "
    "many of the others are no far outliers. {advice}",
    "rounded": "the rows are rounded to steps of {step:.4g}, which biases the fitted spread by "
    "about a standard error or more. Use a discrete model, or give each row's interval with "
    "censored_to=",
    "overdispersed": "the counts are overdispersed: they vary more than the {model} model allows, "
    "and that spread is no contamination. Try {advice}",
    "leverage": "the outliers have unusual covariates too. In {model} regression, where the spread "
    "follows the mean, they then move the estimates by more than an error. Leave out the rows "
    "whose outlier_scores are near 1, and fit again",
    "remote-rows": "{share:.0%} of the rows lie far out in the covariates and hold the fit away "
    "from what the other rows say. If they are faulty, leave them out; if not, the relation bends, "
    "so transform that covariate or give it a spline",
    "not-quadratic": "the data determines {names} only weakly: two standard errors away, the loss "
    "is far from what its curvature predicts, so the intervals are unreliable. Fix a parameter, "
    "or use a simpler model",
    "numerical-error": "the model's quadrature is still off by {size:.1f} standard errors at its "
    "finest, which the errors include. A larger bandwidth needs fewer nodes",
    "misfit": "the fitted {model} law is not like the rows near it: their smoothed densities "
    "differ by {size:.0%}, which is more than chance. Look at plot_fit, and try another model",
    "bandwidth-dependent": "at half the bandwidth the estimate moves by more than its error: "
    "outliers lie close to the bulk, or the model has the wrong shape. Look at plot_fit",
    "bootstrap-few-rows": "with so few rows the bootstrap's intervals should be {widening:.2f} "
    "times as wide: use method='mcmc', which corrects them",
    "redundant-column": "{fault}. The coefficient of {name} is set to 0",
    "separation": "{fault}",
    "dependent-rows": "neighbouring rows look dependent, so the errors may be {factor:.1f} times "
    "too small or more. Give serial=True for rows in time order, or clusters= for rows in groups "
    "(--serial, --clusters). If the order means nothing, serial=False says so",
    "dependent-summary": "neighbouring rows looked dependent when they were summarized, so the "
    "errors may be {factor:.1f} times too small or more. A summary cannot allow for that: fit the "
    "rows with serial=True or clusters=. If the order means nothing, serial=False says so",
    "dependent-sample": "neighbouring rows of {name} look dependent, so the p-value may be far too "
    "small. Give serial=True (--serial) for rows in time order, or serial=False if the order "
    "means nothing",
    "unequal-gaps": "{first:.0%} of the first sample's rows have a gap and {second:.0%} of the "
    "second's, and leaving them out hides that. Give nan_policy='keep' (--nan-policy keep)",
    "dependent-folds": "the dependence lasts longer than the stretches of {rows:,} rows that the "
    "test takes as independent, so the p-value may be too small. Remove the trend or the season",
    "few-clusters": "the errors rest on the equal of {count:.0f} {what}, which is too few even for "
    "t intervals to be reliable. More, or more even, {what} would help",
    "within-cluster": "the clusters' sums say nothing of the errors of {names}, which are too "
    "small. That happens where a cluster has a coefficient of its own: cluster by another column",
    "long-memory": "the dependence lasts longer than the stretches of {rows:,} rows that serial "
    "takes as independent, so the errors are still too small. Model the trend or the season",
    "similar-levels": "the factor {name!r} has levels that differ only in case, spaces or "
    "spelling of a character: {levels}. They are fitted apart: if they are one, recode them",
    "unseen-levels": "{count:,} of the {total:,} rows have a level of {name!r} that the fit never "
    "saw, so their effect is taken as 0",
    "moved-centre": "the formula centres or scales {name!r}, whose mean and spread are set by far "
    "rows: the mean is {mean:.4g} and the median {median:.4g}. Predictions are right, but the "
    "coefficients are in those units. Give the numbers yourself, as in I(x - {median:.4g})",
    "groups": "{count:,} of {total:,} groups have no estimate or a doubtful one: {causes}. The "
    "variable 'note' has each group's reason",
    "absent-levels": "the group lacks some levels or classes, so {names} are NaN. If it lacks the "
    "first one, its other coefficients are contrasts with another",
    "lost-chunks": "the store is damaged: {count:,} finished cells have lost a chunk of {names}, "
    "and are shown as not done. The command that made a sweep or chains computes them again",
    "mixed-revisions": "{count:,} stored cells are from an earlier release, whose default "
    "bandwidth and errors follow other rules, so new cells differ from old ones. "
    "status/revision in the store records which are which",
    "uncalibrated": "alpha cannot be calibrated, as the rows' gradients or the loss's curvature "
    "are singular. It is set to n, so the intervals have no known coverage",
    "calibrated-at-one-minimum": "the loss has another minimum that fits almost as well. alpha is "
    "calibrated at the best one only, and no parameter is corrected on its own",
    "failed-calls": "{failed:,} of {calls:,} calls of the simulator failed, {near:,} of them near "
    "the estimate, and were left out. For example, {example}. Mend it, or narrow the bounds",
    "simulator-misfit": "the simulations at the estimate differ from the rows near them by "
    "{size:.0%}, which is more than chance. The model may be wrong, or the search may have ended "
    "at a false minimum: look at plot_fit, and try another seed or narrower bounds",
    "length-dependent": "the simulator's rows have another law when it is asked for {long:,} than "
    "for the {short:,} that the fit asks for, so the estimate is biased. Make it return rows from "
    "the law of the whole data, whatever n is",
    "unexplored": "{share:.0%} of the draws lie beyond the values that were simulated, where the "
    "posterior is an extrapolation. A prior that is far from the estimate, or a small alpha, does "
    "that",
    "poor-mixing": "the chains mix poorly: R-hat is {r_hat:.3f} and the bulk ESS {ess:.0f}. Take "
    "more draws, or give a narrower prior",
    "divergences": "{share:.1%} of the Hamiltonian trajectories diverged, so the chains may miss "
    "a narrow part of the posterior. Give a narrower prior, or use method='bootstrap'",
    "bootstrap-not-converged": "{share:.0%} of the bootstrap's draws did not converge",
    "vi-not-converged": "the variational optimiser did not converge: use method='mcmc'",
    "vi-poor": "the variational fit is poor (Pareto k is {k:.2f}): use method='mcmc'",
    "vi-modes": "the posterior has several modes, and q covers one: use method='mcmc'",
    "vi-tails": "q misses the posterior's mass far from its mode: use method='mcmc'",
}
_REMARKS = {
    "outside-support": "{share:.1%} of the responses are not {support}, and so lie outside the "
    "support of the {model} model: {count} in all{examples}{advice}",
    "unexplained": "the model leaves at least {share:.0%} of the rows unexplained. Outliers "
    "can inflate a scale or shift a rate, unless the contamination is estimated",
    "at-zero": "{name} is 0 as far as the data shows, so the fit is that without it",
    "few-levels": "{name!r} has {count} levels, which say little of their variance, and are too "
    "few for one to stand out as an outlier",
    "zero-variance": "the variance of the random {terms} of {name!r} is 0: its levels differ no "
    "more than their rows' noise explains",
    "outlying-levels": "{count:,} of the levels of {name!r} are outliers, and have no say in the "
    "fit: {labels}",
    "full-smooth": "{name} uses nearly all of its {count} degrees of freedom. A larger k may "
    "follow more detail",
    "drifted-files": "the fit leaves out {count:,} of the files, which have drifted: {names}. "
    "Give --accept-drift once to take them in",
    "many-effects": "the posterior leaves out the draws of the effects, since chains x draws x "
    "effects is over {most:,}. Take fewer draws to get them",
    "no-contamination": "the contamination is at its bound of 0: the data shows no far outliers",
    "calls": "the simulator was called {calls:,} times, and the errors include its noise",
    "rival-minimum": "another minimum fits almost as well, which the standard errors ignore",
}
#: Each note's severity and wording, by its code. ``note`` fills in the wording's fields.
CATALOGUE = {
    code: (severity, wording)
    for severity, table in zip(Severity, (_REMARKS, _WARNINGS, _FAULTS), strict=True)
    for code, wording in table.items()
}


def note(code: str, **facts: Any) -> Note:
    """Return the note that has a code, with the ``facts`` filled into its wording."""
    severity, wording = CATALOGUE[code]
    return Note(code, severity, wording.format(**facts))


def ranked(notes: Iterable[Note]) -> list[Note]:
    """Return the notes with the gravest first."""
    return sorted(notes, key=lambda each: -each.severity)


def doubts(notes: Iterable[Note]) -> list[Note]:
    """Return the notes that are warnings or faults, and not mere remarks."""
    return [each for each in notes if each.severity > Severity.REMARK]


def warn_of(notes: Iterable[Note]) -> None:
    """Issue an ``MMDWarning`` for each note that is more than a remark."""
    for each in doubts(notes):
        warn(each.text, each.code)


#: What a check yields: notes, each with the place of the group that it is about.
NotesByGroup = Iterator[tuple[int, Note]]

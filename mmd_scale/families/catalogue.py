"""The one list of families, and the way from the ``model`` argument to a law or a response."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.errors import Refusal
from mmd_scale.families import by_mean, classes
from mmd_scale.families.family import Family
from mmd_scale.families.laws.simple import NEWER_CLASSES, Dirac, GAndK
from mmd_scale.families.links import LINKS, LOGIT
from mmd_scale.families.tweedie import Tweedie
from mmd_scale.models.base import Law
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.custom import ScoreModel, Simulator
from mmd_scale.models.gaussian import MultivariateNormal, Normal, NormalMixture
from mmd_scale.models.simulated import Scored, Simulated


class FamilyRecord(NamedTuple):
    """A SciPy distribution, from which a plain law and a regression's family are both made.

    A ``model`` or a ``family`` takes the place of the one that would be made. It has a closed
    form, or parameters of its own. Without a ``distribution``, SciPy's of that name is used.
    """

    distribution: Any = None
    model: type[Law] | None = None
    family: Family | None = None


#: Any other name is looked up in ``scipy.stats``.
FAMILIES: dict[str, FamilyRecord] = {
    "normal": FamilyRecord(model=Normal, family=by_mean.Normal()),
    "mvnormal": FamilyRecord(model=MultivariateNormal),
    "normal_mixture": FamilyRecord(model=NormalMixture),
    "dirac": FamilyRecord(model=Dirac),
    "g_and_k": FamilyRecord(model=GAndK),
    "bernoulli": FamilyRecord(family=classes.Bernoulli()),
    "ordinal": FamilyRecord(family=classes.Ordinal()),
    "multinomial": FamilyRecord(family=classes.Multinomial()),
    "tweedie": FamilyRecord(family=Tweedie()),
    "poisson": FamilyRecord(family=by_mean.Poisson()),
    "gamma": FamilyRecord(family=by_mean.Gamma()),
    "expon": FamilyRecord(family=by_mean.Exponential()),
    "beta": FamilyRecord(family=by_mean.Beta()),
    "nbinom": FamilyRecord(family=by_mean.NegativeBinomial()),
    "binom": FamilyRecord(family=by_mean.Binomial()),
    "betabinom": FamilyRecord(family=by_mean.BetaBinomial()),
    "t": FamilyRecord(family=by_mean.Student()),
    "lognorm": FamilyRecord(family=by_mean.LogNormal()),
}
#: What other tools call some of them.
ALIASES = {
    alias: name
    for name, aliases in {
        "normal": "norm gaussian linear ols",
        "bernoulli": "logit binary",
        "binom": "binomial",
        "betabinom": "betabinomial beta_binomial",
        "nbinom": "negbin negbinomial negativebinomial negative_binomial nbinom2",
        "poisson": "quasipoisson",
        "expon": "exponential",
        "lognorm": "lognormal log_normal",
        "t": "student student_t studentt",
        "weibull_min": "weibull",
        "fisk": "loglogistic log_logistic",
        "gumbel_r": "gumbel",
        "genextreme": "gev",
        "invgauss": "inverse_gaussian inversegaussian",
        "ordinal": "ordered cumulative polr",
        "multinomial": "categorical mnlogit",
    }.items()
    for alias in aliases.split()
}
#: These have no law of SciPy's, and so need a formula or covariates.
ONLY_REGRESSIONS = ("ordinal", "multinomial", "tweedie")
# A regression of these is for the mean, and a law without covariates keeps SciPy's parameters.
_BY_MEAN_IN_REGRESSIONS = ("gamma", "beta", "nbinom", "binom", "betabinom")


def usual_name(model: Any) -> Any:
    """Return the usual name for a name in ``FAMILIES`` or ``ALIASES``, in upper or lower case.

    The name of a link, "probit" or "cloglog", is refused. Anything else stays as it is.
    """
    if not isinstance(model, str) or model in FAMILIES:
        return model
    word = re.sub(r"[ .-]", "_", model.strip().lower())
    if word in ("probit", "cloglog"):
        raise ValueError(f"{model!r} is a link: give the model 'bernoulli' with link={word!r}")
    return ALIASES.get(word, word if word in FAMILIES else model)


def specialised(
    family: Family, labels: Sequence[Any], link: str | None, mislabelled: bool, errors: bool
) -> Family:
    """Return the family with what only the data and the options can tell it, such as its classes.

    With ``errors``, each row has a known standard error, which only the normal family takes. A
    family of classes gets their ``labels``, an ordinal one the ``link`` of that name or the logit,
    and with ``mislabelled`` a share of wrong labels. Any other family is returned as it is.
    """
    if errors:
        if family.name != "normal":
            raise ValueError(f"se is for the normal model, and not for {family.name}")
        return by_mean.NormalWithErrors()
    if not isinstance(family, classes.Classes):
        return family
    if len(labels) == 1:
        raise Refusal(f"data is constant: every response is {labels[0]}", "constant")
    if len(labels) > classes.MOST_CLASSES:
        raise ValueError(
            f"the response has {len(labels):,} classes, and the limit is {classes.MOST_CLASSES}"
        )
    if isinstance(family, classes.Ordinal):
        if link in ("identity", "log"):
            raise ValueError(f"link={link!r} does not suit the ordinal model, which is for chances")
        labelled: classes.Classes = classes.Ordinal(labels, LINKS[link] if link else LOGIT)
    else:
        labelled = type(family)(labels)  # type: ignore[call-arg]
    return classes.Mislabelled(labelled) if mislabelled else labelled


def family_state(family: Family) -> dict[str, Any]:
    """Return, under "classes", the arguments from which ``specialised`` rebuilds a family.

    Any other family gives an empty dict.
    """
    if not isinstance(family, classes.Classes):
        return {}
    clean = getattr(family, "clean", family)
    labels = [_for_json(each) for each in clean.labels]
    link = clean.link.name if isinstance(clean, classes.Ordinal) else None
    return {"classes": {"labels": labels, "link": link, "mislabelled": clean is not family}}


def _for_json(label: float | str) -> float | str:
    """Return a label as a Python number or a string, which can be saved."""
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float) else str(label)


def resolve(model: Any, fixed: Any, d: int) -> Law:
    """Return the law without covariates that ``model`` names, for d columns in the user's units."""
    fixed = as_fixed(fixed)
    # "Normal" and "Uniform", so spelt, are SciPy's newer classes, which have other parameters.
    if isinstance(model, str) and model in NEWER_CLASSES:
        return NEWER_CLASSES[model](fixed, d)
    model = usual_name(model)
    if isinstance(model, Simulator):
        return (BlackBox if model.is_black_box else Simulated)(model, fixed, d)
    if isinstance(model, ScoreModel):
        return Scored(model, fixed, d)
    if isinstance(model, str) and model in ONLY_REGRESSIONS:
        raise ValueError(f"the {model} model needs covariates, or a formula such as 'y ~ 1'")
    entry = _entry_of(model)
    if entry.model:
        return entry.model(fixed, d)

    # These import scipy.stats, which is slow to load, and which the models above do without.
    from mmd_scale.families.from_scipy import ScipyFamily
    from mmd_scale.families.laws import modern
    from mmd_scale.families.laws.continuous import Continuous
    from mmd_scale.families.laws.discrete import Discrete

    if modern.is_modern(model):
        name = modern.classic_name(model)
        if name is None:
            return modern.law_of_class(model, fixed, d)
        return resolve(name, fixed, d)
    family = ScipyFamily(_distribution(model))
    return (Discrete if family.discrete else Continuous)(family, fixed, d)


def family_for(model: Any, fixed: Mapping[str, Any], plain: bool = False) -> Family:
    """Return the ``Family`` that ``model`` names, for a fit on normal scores.

    ``plain`` says that there are no covariates, so that SciPy's own parameters are kept.
    """
    model = usual_name(model)
    entry = _entry_of(model)
    if entry.family and not (plain and entry.family.name in _BY_MEAN_IN_REGRESSIONS):
        return entry.family
    if entry.model or isinstance(model, Simulator | ScoreModel | type):
        name = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
        raise ValueError(
            "with covariates, censoring, truncation, zeros or metric='scores', model must be one "
            f"of SciPy's families, not {name!r}"
        )

    from mmd_scale.families.from_scipy import ScipyFamily
    from mmd_scale.families.scipy_responses import as_response

    return as_response(ScipyFamily(_distribution(model)), fixed)


def _entry_of(model: Any) -> FamilyRecord:
    """Return the entry of a name, or of one of SciPy's own families. Others have an empty one."""
    if not isinstance(model, str):
        from scipy import stats

        name = str(getattr(model, "name", ""))
        model = name if getattr(stats, name, None) is model else ""
    return FAMILIES.get(ALIASES.get(model, model), FamilyRecord())


def _distribution(model: Any) -> Any:
    """Return the SciPy distribution that a ``model`` argument names or is, or refuse it."""
    from scipy import stats

    if isinstance(model, str):
        ours = tuple(name for name, each in FAMILIES.items() if each.model or each.distribution)
        ours += ONLY_REGRESSIONS
        return _entry_of(model).distribution or scipy_family(model, "model", ours)
    if isinstance(model, stats.rv_continuous | stats.rv_discrete):
        return model
    frozen = hasattr(model, "dist") or hasattr(model, "icdf")
    hint = "; pass the family itself, and its values as fixed" if frozen else ""
    raise TypeError(
        f"model must be a name, a univariate scipy.stats family, a Conditional, a Simulator or a "
        f"ScoreModel, not {type(model).__name__}{hint}"
    )


def as_fixed(fixed: Any) -> Mapping[str, Any]:
    """Return the ``fixed`` argument as a mapping, which is empty for None."""
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must be a dict such as {{'scale': 1.0}}, not {fixed!r}")
    return fixed or {}


def scipy_family(name: str, role: str, others: tuple[str, ...]) -> Any:
    """Return SciPy's univariate distribution of a name, or refuse it with a suggestion.

    For the message, ``role`` is the argument that held the name, such as "model", and ``others``
    are the names that it takes beside SciPy's.
    """
    from scipy import stats

    univariate = (stats.rv_continuous, stats.rv_discrete)
    known = {key: law for key, law in vars(stats).items() if isinstance(law, univariate)}
    if name not in known:
        aliases = ALIASES if role == "model" else ()
        close = difflib.get_close_matches(name.lower(), [*others, *known, *aliases], 1)
        suggestion = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(
            f"unknown {role} {name!r}{suggestion}; "
            f"choose from {', '.join(others)}, or a univariate scipy.stats family"
        )
    return known[name]

"""MMD regression as scikit-learn estimators."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy.special import softmax

from mmd_scale.data.convert import Labelled
from mmd_scale.errors import require
from mmd_scale.estimation.building import build_regression
from mmd_scale.families.catalogue import family_for, usual_name
from mmd_scale.notes import note, warn_of
from mmd_scale.problems.problem import Problem
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.identification import ExactFit, Redundant, Separated
from mmd_scale.results.fit import fit_problem
from mmd_scale.results.regressions import labelled_classes
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

# Rows that lie exactly on the curve are fitted with this relative noise: small, and not 0.
_LEAST_NOISE = 1e-3


def _seed(random_state: Any) -> int:
    """Return a seed from scikit-learn's ``random_state``, which may be a generator or None."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    return random_state or 0


def _weighted(x: Array, y: Array, sample_weight: Any) -> tuple[Array, Array, dict[str, Array]]:
    """Return x, y, and a dict with any weights as the option "counts" or "weights" of ``fit``.

    scikit-learn takes a whole weight for that many equal rows, which are ``counts`` here. If they
    add up to hardly more than the columns, the rows are sorted and repeated instead.
    """
    given = np.asarray(1 if sample_weight is None else sample_weight, float)
    if given.shape not in ((), y.shape):
        raise ValueError(f"sample_weight must have shape {y.shape}, not {given.shape}")
    weights = np.broadcast_to(given, y.shape)
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    all_integers = (weights == np.round(np.abs(weights))).all()
    if all_integers and weights.sum() <= x.shape[1] + 2:
        # Many answers fit so few rows, and the rows' order is not to choose among them.
        order = np.lexsort(x.T)
        rows = np.repeat(order, weights[order].astype(int))
        return x[rows], y[rows], {}
    if sample_weight is None:
        return x, y, {}
    return x, y, {"counts" if all_integers else "weights": weights}


def _check_classes(y: Array) -> None:
    """Refuse labels that are all the same."""
    if (y == y[0]).all():
        raise ValueError("y holds only one class")


def _problem(
    x: Array, y: Array, names: Any, fixed: dict[str, float], settings: dict[str, Any]
) -> tuple[Problem, list[int], bool]:
    """Return the regression's problem, the columns of x that it has, and whether classes separate.

    Where ``mmd_scale.fit`` would refuse a degenerate design, a pipeline needs an answer. So this
    warns and drops a redundant column or allows separation, and fixes the noise of exact rows.
    """
    kept, separated = list(range(x.shape[1])), False
    while True:
        covariates = Labelled(x[:, kept], tuple(names[k] for k in kept))
        try:
            attempt = Settings(fixed=fixed, covariates=covariates, **settings)
            return build_regression(y, attempt, None, separated), kept, separated
        except Redundant as fault:
            if len(kept) == 1:
                raise
            dropped = kept.pop(fault.column)
            warn_of([note("redundant-column", fault=fault, name=names[dropped])])
        except Separated as fault:
            warn_of([note("separation", fault=fault)])
            separated = True
        except ExactFit:
            noiseless = _noiseless(settings["model"], y)
            if not noiseless:
                raise
            fixed = fixed | noiseless


class _Linear(BaseEstimator):
    """What the regressor and the classifier share: the fit, and its linear predictor."""

    def _solve(
        self,
        x: Array,
        y: Array,
        fit_intercept: bool,
        sample_weight: Any,
        classes: int = 0,
        **settings: Any,
    ) -> tuple[Any, Array]:
        """Fit the model, and return its intercept and coefficients, by class if multinomial.

        The ``Fit`` is kept as ``result_``. For a classifier, y holds codes from 0 to one less than
        the number of ``classes``, and a multinomial class without weight has the intercept -inf.
        """
        # scikit-learn sets this attribute only where X had names.
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(x.shape[1])])
        x, y, weighting = _weighted(x, y, sample_weight)
        if classes and weighting:  # a class whose rows all lack weight is left out
            ((option, weights),) = weighting.items()
            x, y, weighting = x[weights > 0], y[weights > 0], {option: weights[weights > 0]}
        if classes:
            _check_classes(y)
        multinomial = settings["model"] == "multinomial"
        prefixes = [f"{k}_" for k in np.unique(y)[1:]] if multinomial else [""]
        fixed = {} if fit_intercept else {f"{prefix}intercept": 0.0 for prefix in prefixes}
        settings |= weighting | {"serial": False}
        with borrowed_settings():
            problem, kept, separated = _problem(x, y, names, fixed, settings)
            self.result_ = fit_problem(problem)
        if not separated:
            warn_of(self.result_._notes)
        params = self.result_.params
        if not multinomial:
            coef = np.zeros(x.shape[1])
            coef[kept] = params["coef"]
            return params["intercept"], coef
        intercepts, coefs = np.full(classes, -np.inf), np.zeros((classes, x.shape[1]))
        first, *others = np.unique(y).tolist()
        intercepts[first] = 0.0
        for k in others:
            intercepts[k], coefs[k, kept] = params[f"{k}_intercept"], params[f"{k}_coef"]
        return intercepts, coefs

    def _linear(self, X: Any) -> Array:
        """Return each row's linear predictor, or one for each class if there are over two."""
        check_is_fitted(self)
        coef = np.ravel(self.coef_) if np.size(self.intercept_) == 1 else self.coef_.T
        return validate_data(self, X, reset=False) @ coef + self.intercept_


def _noiseless(model: Any, y: Array) -> dict[str, float]:
    """Return the value of a family's spread that stands for no noise, by name, or {} if unknown."""
    family = family_for(model, {})
    if family.moves == "loc":
        return {"scale": _LEAST_NOISE * float(np.std(y))}
    # A gamma's shape and a beta's precision are about the inverse square of the relative noise.
    shape = (1 / _LEAST_NOISE) ** 2
    by_family = {
        "lognorm": {"s": _LEAST_NOISE},
        "gamma": {"a": shape},
        "beta": {"precision": shape},
    }
    return by_family.get(family.name, {})


class MMDRegressor(RegressorMixin, _Linear):
    """A generalised linear model, fitted by MMD.

    ``family`` is the ``model`` of ``mmd_scale.fit``, and ``random_state`` gives its ``seed``.
    Without ``fit_intercept`` the intercept is held at 0. The other arguments are the same there.

    ``result_`` is the ``Fit``, with standard errors. A redundant column gets a coefficient of 0.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1))
    >>> y = 2 * X[:, 0] + rng.normal(scale=0.1, size=500) + 1000 * (np.arange(500) < 50)
    >>> MMDRegressor().fit(X, y).coef_.round(1)
    array([2.])
    """

    def __init__(
        self,
        family: str = "normal",
        *,
        fit_intercept: bool = True,
        kernel: str = "gaussian",
        bandwidth: Any = "robust",
        estimate_contamination: bool | None = None,
        tails: str = "keep",
        random_state: Any = 0,
    ) -> None:
        self.family = family
        self.fit_intercept = fit_intercept
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.estimate_contamination = estimate_contamination
        self.tails = tails
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if usual_name(self.family) == "multinomial":
            raise ValueError("classes without an order have no mean: use MMDClassifier")
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        self.intercept_, self.coef_ = self._solve(
            X,
            y,
            self.fit_intercept,
            sample_weight,
            model=self.family,
            kernel=self.kernel,
            bandwidth=self.bandwidth,
            estimate_contamination=self.estimate_contamination,
            tails=self.tails,
            seed=_seed(self.random_state),
        )
        return self

    def predict(self, X: Any) -> Array:
        """Return each row's mean response. For classes, that is the mean of their labels."""
        eta = self._linear(X)
        classes = labelled_classes(self.result_._model)
        family, params = classes or family_for(self.family, {}), self.result_.params
        values = [family.parts[0].link.inverse(eta), *(params[p.name] for p in family.parts[1:])]
        if classes:
            return np.array(classes.labels, float) @ classes.true_chances(values)
        # With implied zeros, the family's own mean is that of the other responses.
        return values[0] if family.implies_zeros else family.mean(values, None)


class MMDClassifier(ClassifierMixin, _Linear):
    """Logistic regression for any number of classes, fitted by MMD. ``result_`` is the ``Fit``.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1))
    >>> y = np.where(2 * X[:, 0] + rng.logistic(size=500) > 0, "yes", "no")
    >>> MMDClassifier().fit(X, y).predict([[-3.0], [3.0]]).tolist()
    ['no', 'yes']
    """

    def __init__(self, *, fit_intercept: bool = True) -> None:
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        _check_classes(codes)
        classes = len(self.classes_)
        model = "bernoulli" if classes == 2 else "multinomial"
        intercept, coef = self._solve(
            X, codes, self.fit_intercept, sample_weight, classes, model=model
        )
        self.intercept_, self.coef_ = np.atleast_1d(intercept), np.atleast_2d(coef)
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the log odds of the second of two classes, or of each class against the first."""
        return self._linear(X)

    def predict_proba(self, X: Any) -> Array:
        """Return each row's chance of each class, in the order of ``classes_``."""
        odds = self._linear(X)
        return softmax(np.c_[0 * odds, odds] if odds.ndim == 1 else odds, axis=1)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

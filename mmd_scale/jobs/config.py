"""The TOML files of sweeps and of sampling jobs."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)
from __future__ import annotations

import os
import tomllib
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from mmd_scale.errors import nearest, one_of
from mmd_scale.files.columns import BY_ROW_OPTIONS, Request, row_metadata_of
from mmd_scale.files.overlap import check_apart
from mmd_scale.jobs.config_tables import (
    Censoring,
    Cluster,
    Count,
    Data,
    DesignColumn,
    FiniteGrid,
    Law,
    Outliers,
    Table,
)
from mmd_scale.kernels import kernel_named
from mmd_scale.posterior.methods import METHODS
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings, settings_from
from mmd_scale.results.verdict import DRIFT_LEVEL, MIN_EFFECT
from mmd_scale.runtime import locations

MOST_CELLS = 10_000_000  # a round limit on a sweep's epsilon x n x seeds
MOST_TABLE_ROWS = 10_000_000  # the limit on n in a regression's sweep: one worker holds them all
#: Epsilon is rounded to this many decimals, so that 0.1 + 0.2 and 0.3 give the same cells.
EPSILON_DIGITS = 12
# These three limits are beyond any likely job. They are there to catch a slip of the keyboard.
_MOST_DIMENSIONS = 2000  # columns of a sweep's rows
_MOST_ROWS = 10**10  # of a sweep's data set
_MOST_CHAINS = 1_000_000  # of a sampling job
_LEAST_DRIFT_LEVEL = 0.001  # the least p-value of a test with the default 999 permutations
_MOST_FAULTS = 5  # that one message lists
#: The estimators of a sweep that give no draws.
POINT_ESTIMATORS = ("mle", "median", "huber", "moments", "yatracos", "rho", "mmd", "mmd_serial")


def posterior_estimators() -> dict[str, str]:
    """Return a map from each posterior estimator's name in a sweep to its method of ``sample``."""
    return {"mmd_bayes" if name == "mcmc" else f"mmd_{name}": name for name in METHODS}


def _check_estimator(name: str) -> str:
    one_of("estimator", name, (*POINT_ESTIMATORS, "bayes", *posterior_estimators()))
    return name


def _make_paths_absolute(table: dict[str, Any], folder: str) -> None:
    """Rewrite the paths in a TOML file's table in place. A relative one starts from ``folder``."""
    for owner, key in ((table.get("data"), "path"), (table, "reference"), (table, "residuals")):
        if isinstance(owner, dict) and isinstance(owner.get(key), str):
            owner[key] = locations.absolute(owner[key], folder)


Estimator = Annotated[str, AfterValidator(_check_estimator)]
_TruncationLimit = Annotated[float, Field(allow_inf_nan=True)]


class Job(Table):
    """The keys that every kind of job shares: the model, the kernel, sampling and the cluster.

    All but ``cluster`` are the arguments of ``sample`` that have the same names.
    """

    model: str = "normal"
    fixed: dict[str, Any] = {}
    kernel: str = "gaussian"
    bandwidth: Any = "robust"
    metric: Literal["response", "scores", "mahalanobis"] | None = None
    estimate_contamination: bool | None = None
    tails: Literal["keep", "trim"] = "keep"
    summary: bool | None = None
    serial: bool | None = None
    prior: dict[str, Law] = {}
    alpha: Annotated[float, Field(gt=0)] | None = None
    approximation: Literal["full-rank", "mean-field"] = "full-rank"
    chains: Count = 4
    draws: Count = 1000
    cluster: Cluster = Cluster()

    @field_validator("kernel")
    @classmethod
    def _check_kernel(cls, name: str) -> str:
        return kernel_named(name).name

    @classmethod
    def load(cls, path: Any, out: str | None = None) -> Self:
        """Return the job in a TOML file. Refuse a store ``out`` that overlaps what it reads."""
        job = cls._read(path)
        data = getattr(job, "data", None)
        other_inputs = [getattr(job, key, None) for key in ("reference", "residuals")]
        check_apart({"--out": out}, [path, data and data.path, *other_inputs])
        return job

    @classmethod
    def _read(cls, path: Any) -> Self:
        """Return the validated job in a TOML file. A relative path in it starts from its folder."""
        location = locations.absolute(path)
        if not locations.exists(location):
            raise FileNotFoundError(f"{path}: no such file")
        system, inner = locations.filesystem(location)
        try:
            table = tomllib.loads(system.cat_file(inner).decode("utf-8-sig"))
            folder = os.path.dirname(location) if locations.is_local(location) else "."
            _make_paths_absolute(table, folder)
            return cls.model_validate(table)
        except ValidationError as error:
            # Unknown keys come first, since a misspelt key also shows up as a missing one.
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            phrases = map(cls._explain_fault, faults[:_MOST_FAULTS])
            raise ValueError(f"{path}: {'; '.join(phrases)}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def _explain_fault(cls, fault: Any) -> str:
        """Return one of Pydantic's validation errors as a phrase about a key of the file."""
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            tables: dict[Any, Any] = {"data": Data, "cluster": Cluster, "grid": FiniteGrid}
            owner = tables.get(fault["loc"][0], cls) if len(fault["loc"]) > 1 else cls
            return f"unknown key {key!r}{nearest(fault['loc'][-1], owner.model_fields)}"
        if fault["type"] == "missing":
            return f"the key {key!r} is missing"
        if fault["type"] in ("sequence_str", "is_instance_of"):
            return f"{key}: should be a valid list, not {fault['input']!r}"
        if fault["type"] == "value_error":
            return (f"{key}: " if key else "") + str(fault["ctx"]["error"])
        return f"{key}: {fault['msg'].replace('Input ', '')}, not {fault['input']!r}"

    @property
    def held(self) -> dict[str, Any]:
        """Return ``fixed`` as ``fit`` takes it. TOML has no None, so "free" stands for it."""
        return {name: None if value == "free" else value for name, value in self.fixed.items()}

    def settings(self, seed: int, source: Any = None) -> Settings:
        """Return the settings of a fit, with the covariates and options of ``source`` if given."""
        overrides = {
            "fixed": self.held,
            "nan_policy": "omit",
            "seed": seed,
            "truncated": None,
            "clusters": None,
        }
        settings = settings_from(Settings, dict(self) | overrides)
        if not source:
            return settings
        # Any offset(...) has left the formula by now, so the source's offset takes its place.
        return replace(settings, covariates=source.covariates, **source.options)

    @property
    def laws(self) -> dict[str, Any]:
        """Return the priors as frozen ``scipy.stats`` laws, by parameter name."""
        return {name: law.frozen_law() for name, law in self.prior.items()}

    def recorded(self) -> dict[str, Any]:
        """Return the keys that a store keeps: not the cluster, which may change or hold secrets."""
        return self.model_dump(mode="json", exclude={"cluster"}, exclude_none=True)


class Sweep(Job):
    """A contamination sweep, which runs each estimator for every epsilon, n and seed.

    ``epsilon`` lists the shares of outliers and ``n`` the numbers of rows, and ``seeds`` is the
    number of data sets for each pair. One data set with its results is a *cell*. ``truth`` has the
    true parameters by name, and without it they are the fit to all of ``data``.

    A law's simulated rows have ``dimension`` columns, and ``autocorrelation`` is the coefficient
    of an AR(1) series behind them. With a ``formula``, the covariates come from ``design`` or from
    ``data``.
    """

    truth: dict[str, Any] | None = None
    dimension: Annotated[int, Field(ge=1, le=_MOST_DIMENSIONS)] | None = None
    data: Data | None = None
    epsilon: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=1)]
    n: Annotated[list[Annotated[int, Field(ge=2, le=_MOST_ROWS)]], Field(min_length=1)]
    seeds: Count
    estimators: Annotated[list[Estimator], Field(min_length=1)] = [
        "mle",
        "median",
        "mmd",
        "mmd_bayes",
    ]
    outliers: Outliers | None = None
    grid: FiniteGrid | None = None
    autocorrelation: Annotated[float, Field(gt=-1, lt=1)] | None = None
    formula: str | list[str] | None = None
    design: dict[str, DesignColumn] | None = None
    censoring: Censoring | None = None
    link: str | None = None
    trials: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _choose_estimators(cls, table: Any) -> Any:
        """Return the table with a regression's default estimators, which leave out the median."""
        if isinstance(table, dict) and "formula" in table:
            return {"estimators": ["mle", "mmd", "mmd_bayes"]} | table
        return table

    def sampling(self, estimator: str) -> Sampling:
        """Return a posterior estimator's sampling settings, with only the options that it uses."""
        method = METHODS[posterior_estimators()[estimator]]
        given = {"prior": self.laws, "alpha": self.alpha, "approximation": self.approximation}
        options = {name: given[name] for name in method.options}
        return settings_from(
            Sampling, {"method": method.name, "chains": self.chains, "draws": self.draws} | options
        )

    @field_validator("n", mode="before")
    @classmethod
    def _convert_whole_floats(cls, values: Any) -> Any:
        """Return the list with its whole floats as integers, since 1e6 is a float in TOML."""
        if not isinstance(values, list):
            return values
        return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]

    @field_validator("epsilon", "n", "estimators")
    @classmethod
    def _check_distinct(cls, values: list[Any]) -> list[Any]:
        # Floats that differ only by rounding are one value, and adding 0.0 turns -0.0 into 0.0.
        values = [round(v, EPSILON_DIGITS) + 0.0 if isinstance(v, float) else v for v in values]
        if len(set(values)) < len(values):
            raise ValueError("a value is repeated")
        return values

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.data and (self.data.covariates or self.data.factors or self.dimension):
            raise ValueError(
                "a sweep of data takes no covariates, factors or dimension: give a formula"
            )
        if self.data and self.data.censored_cells:
            raise ValueError("a sweep takes no censored_cells: give a censoring table")
        if self.formula:
            self._check_regression()
        else:
            self._check_law()
        if self.outliers is None and max(self.epsilon) > 0:
            raise ValueError("an epsilon above 0 needs an outliers table")
        cells = len(self.epsilon) * len(self.n) * self.seeds
        if cells > MOST_CELLS:
            raise ValueError(
                f"epsilon x n x seeds is {cells:,} cells, and the limit is {MOST_CELLS:,}"
            )
        return self

    def _check_law(self) -> None:
        misplaced = [key for key in ("design", "censoring", "link", "trials") if getattr(self, key)]
        misplaced += [
            f"outliers.{k}" for k in ("where", "columns") if getattr(self.outliers, k, None)
        ]
        if self.metric == "scores":
            misplaced.append("metric = 'scores'")
        if misplaced:
            raise ValueError(f"in a sweep {misplaced[0]} needs a formula, which may be 'y ~ 1'")
        if (self.truth is None) == (self.data is None):
            raise ValueError("give either truth, or a data table whose fit is the truth")
        if self.data and self.autocorrelation:
            raise ValueError("autocorrelation needs a truth: rows drawn from a file have no order")

    def _check_regression(self) -> None:
        misplaced = [key for key in ("dimension", "grid", "autocorrelation") if getattr(self, key)]
        if misplaced:
            raise ValueError(f"{misplaced[0]} cannot go with a formula")
        if self.design and self.data:
            raise ValueError("give the covariates as a design table or as a data table, not both")
        if self.truth is None and self.data is None:
            raise ValueError("give truth, or a data table whose fit is the truth")
        if max(self.n) > MOST_TABLE_ROWS:
            raise ValueError(f"with a formula, n is at most {MOST_TABLE_ROWS:,}")


#: The keys that need the rows themselves, and cannot be served by a summary.
_ROW_KEYS = (
    *BY_ROW_OPTIONS,
    "clusters",
    "absorb",
    "truncated",
    "zeros",
    "formula",
    "link",
    "serial",
)


class DataJob(Job):
    """A job that samples one posterior of one data set.

    Its options with a value for each row, such as ``weights``, name columns of the data.
    """

    data: Data
    method: str = "mcmc"
    seed: Annotated[int, Field(ge=0)] = 0
    chains: Annotated[int, Field(ge=1, le=_MOST_CHAINS)] = 4
    weights: str | None = None
    counts: str | None = None
    clusters: str | list[str] | None = None
    absorb: str | list[str] | None = None
    formula: str | list[str] | None = None
    offset: str | None = None
    trials: str | Count | None = None
    link: str | None = None
    zeros: str | None = None
    censored: str | None = None
    censored_to: str | None = None
    event: str | None = None
    se: str | None = None
    #: TOML has no None, so an end that is open is "" or inf.
    truncated: Annotated[list[str | _TruncationLimit], Field(min_length=2, max_length=2)] | None = (
        None
    )

    @model_validator(mode="before")
    @classmethod
    def _lift_data_keys(cls, table: Any) -> Any:
        """Return the table with keys such as ``weights`` moved up from its data table.

        The user may write them in either place.
        """
        data = table.get("data") if isinstance(table, dict) else None
        if not isinstance(data, dict):
            return table
        lifted = {
            key: value for key, value in data.items() if key in _ROW_KEYS and key not in table
        }
        return table | lifted | {"data": {k: v for k, v in data.items() if k not in lifted}}

    @property
    def request(self) -> Request:
        """Return how to read the data, with the formula and the columns of row metadata."""
        row_metadata = row_metadata_of(dict(self))
        absorb = [self.absorb] if isinstance(self.absorb, str) else self.absorb or []
        return replace(
            self.data.request, row_metadata=row_metadata, formula=self.formula, absorb=absorb
        )

    @model_validator(mode="after")
    def _check_possible(self) -> Self:
        self.sampling(1)  # which refuses options that do not go together
        return self

    def sampling(self, chains: int) -> Sampling:
        """Return the job's sampling settings for a given number of chains."""
        return settings_from(Sampling, dict(self) | {"prior": self.laws, "chains": chains})


#: The keys that mean nothing without drift = true.
_DRIFT_KEYS = (
    "reference",
    "watch",
    "ignore",
    "residuals",
    "nan_policy",
    "drift_level",
    "min_effect",
)


class RefitJob(DataJob):
    """A job that appends the posterior of the data as it is now to a history.

    An ``incremental`` refit keeps a summary of each file, and reads only what has changed. It fits
    the last ``window`` files, or all. With ``drift`` it tests the new ones against the rest, or
    against a ``reference``. Without a ``posterior`` it does only that.

    ``watch`` names the columns to test, and ``ignore`` those to pass over. ``residuals`` is the
    path of a saved regression, whose residuals are tested too. ``nan_policy`` says whether the test
    keeps gaps as values or omits their rows. A difference is drift if its p-value is at most
    ``drift_level`` and its effect size is at least ``min_effect``.
    """

    incremental: bool = False
    window: Count | None = None
    posterior: bool = True
    drift: bool = False
    reference: str | None = None
    watch: list[str] | Literal["all"] | None = None
    ignore: list[str] = []
    residuals: str | None = None
    nan_policy: Literal["keep", "omit"] = "keep"
    drift_level: Annotated[float, Field(ge=_LEAST_DRIFT_LEVEL, lt=1)] = DRIFT_LEVEL
    min_effect: Annotated[float, Field(ge=0, le=1)] = MIN_EFFECT

    @model_validator(mode="after")
    def _check_drift(self) -> Self:
        given = self.model_fields_set
        drift_keys = [key for key in _DRIFT_KEYS if key in given]
        if drift_keys and not self.drift:
            raise ValueError(f"{drift_keys[0]} is for drift = true")
        if not (self.posterior or self.drift):
            raise ValueError("posterior = false leaves nothing to do without drift = true")
        for_the_test_too = {"data", "seed", "serial", "cluster"}
        fit_keys = given & (DataJob.model_fields.keys() - for_the_test_too)
        fit_keys |= {key for key in ("covariates", "censored_cells") if getattr(self.data, key)}
        if fit_keys and not self.posterior:
            raise ValueError(f"{min(fit_keys)} is for a fit, and there is posterior = false")
        return self

    @model_validator(mode="after")
    def _check_incremental(self) -> Self:
        if self.window and self.posterior and not self.incremental:
            raise ValueError("window needs incremental = true")
        needing_rows = [key for key in _ROW_KEYS if getattr(self, key)]
        if self.metric not in (None, "response"):
            needing_rows.append(f"metric = {self.metric!r}")
        needing_rows += [
            key for key in ("covariates", "factors", "censored_cells") if getattr(self.data, key)
        ]
        if self.summary is False:
            needing_rows.append("summary = false")
        if self.incremental and self.posterior and needing_rows:
            raise ValueError(
                f"{needing_rows[0]} needs the rows, and incremental keeps only summaries"
            )
        return self

    def recorded(self) -> dict[str, Any]:
        """Return the keys that a store keeps, less those that only a refit has.

        Those may change, since each entry of a history records its own files.
        """
        refit_keys = RefitJob.model_fields.keys() - DataJob.model_fields.keys()
        settings = {
            key: value for key, value in super().recorded().items() if key not in refit_keys
        }
        return settings if self.posterior else {"posterior": False}

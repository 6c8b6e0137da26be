"""Each flag that several commands share: its type, its help and any spelling of its own."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option


def _reading_flag(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, show_default=False, **more)


def _column_flag(help: str) -> Any:
    return Option(metavar="NAME", help=help, show_default=False)


File = Annotated[
    str, Argument(help="CSV, Parquet, .xlsx, .npy or zarr: a path, glob, folder or URL.")
]
Config = Annotated[str, Argument(help="A TOML file.")]
_STORE = Option(metavar="STORE", help="A zarr store: a path or a URL.")
Out = Annotated[str, _STORE]
OptionalOut = Annotated[str | None, _STORE]
Quantiles = Annotated[
    list[float] | None, Option(metavar="P", help="Also give this quantile. Repeatable.")
]
#: The number of a test's resamples, under the name that its command gives it.
Resamples = Annotated[int, Option(metavar="N", help="The least p-value is 1/(N+1).")]
Columns = Annotated[list[str] | None, Option(metavar="NAME", help="A column to use. Repeatable.")]
Covariates = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Regress on this column; text is a factor. Repeatable."),
]
Factors = Annotated[
    list[str] | None, Option(metavar="NAME", help="A covariate whose numbers are categories.")
]
Model = Annotated[str, Option(metavar="NAME", help="A built-in model or a scipy.stats family.")]
Fixed = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="Hold a parameter; NAME=free frees it. Repeatable."),
]
Kernel = Annotated[str, Option(help="gaussian, laplace or cauchy.")]
Bandwidth = Annotated[
    str, Option(metavar="G", help="A number, one for each column (1,2.5), robust or median.")
]
Contamination = Annotated[
    bool | None,
    Option(
        "--estimate-contamination/--no-estimate-contamination",
        help="Make the share of outliers a parameter; or make no room for them in a law.",
    ),
]
Tails = Annotated[
    str, Option(help="keep a regression's attached tails, or trim them to describe the bulk.")
]
Summary = Annotated[
    bool | None,
    Option(
        "--summary/--no-summary", help="Demand or forbid the one-pass summary.", show_default=False
    ),
]
Weights = Annotated[str | None, _column_flag("A column of sampling weights.")]
Counts = Annotated[str | None, _column_flag("A column of how many equal rows each stands for.")]
Clusters = Annotated[
    list[str] | None,
    _column_flag("A column of labels. Rows that share one may be dependent. Up to two."),
]
Absorb = Annotated[
    list[str] | None, _column_flag("A factor whose fixed effects are not listed. Repeatable.")
]
Serial = Annotated[
    bool | None,
    Option(
        "--serial/--no-serial",
        help="Whether neighbouring rows may be dependent.",
        show_default=False,
    ),
]
Formula = Annotated[
    list[str] | None,
    Option(
        metavar="'Y ~ X'",
        help="A regression, as 'y ~ s(x) + (1 | site)'. Again for another parameter: 'scale ~ x'.",
    ),
]
Metric = Annotated[
    str | None,
    Option(
        help="response, scores or mahalanobis. By default the model chooses.", show_default=False
    ),
]
Link = Annotated[
    str | None, Option(help="identity, log, logit, probit or cloglog.", show_default=False)
]
Zeros = Annotated[
    str | None, Option(help="hurdle or inflated: fit a share of exact zeros.", show_default=False)
]
Censored = Annotated[str | None, _column_flag("A column of left, right or none; true is right.")]
CensoredTo = Annotated[
    str | None, _column_flag("A column with the upper end of each row's interval.")
]
Event = Annotated[str | None, _column_flag("A column that is 1 or true where the event was seen.")]
Se = Annotated[
    str | None, _column_flag("A column of known standard errors, as in a meta-analysis.")
]
CensoredCells = Annotated[
    bool, _reading_flag("Read responses such as <0.5 and >90 as censored.", "--censored-cells")
]
Truncated = Annotated[
    str | None,
    Option(
        metavar="LOW,HIGH",
        help="No row outside could be seen. Each end is a number, a column or empty.",
        show_default=False,
    ),
]
Distances = Annotated[
    str | None, Option(metavar="FILE", help="Write each row's robust distance: .csv or .parquet.")
]
Offset = Annotated[
    str | None, _column_flag("A column, or such as 'log(exposure)', added to the predictor.")
]
Trials = Annotated[
    str | None, _column_flag("A column of trials, or one number, for binom and betabinom.")
]
Seed = Annotated[int, Option(help="For starts, simulations and draws.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Plot = Annotated[str | None, Option(metavar="FILE", help="Draw the result: .png, .svg or .pdf.")]
Scores = Annotated[
    str | None, Option(metavar="FILE", help="Write each row's outlier score: .csv or .parquet.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="A running Dask scheduler.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what the store holds, once the new result is whole.")
]

AllColumns = Annotated[bool, _reading_flag("Use every numeric column.", "--all-columns")]
Delimiter = Annotated[str | None, _reading_flag("One character, tab or space.")]
Decimal = Annotated[str, _reading_flag("The decimal mark: . or ,")]
Thousands = Annotated[str | None, _reading_flag("The mark that groups digits.")]
Encoding = Annotated[str | None, _reading_flag("Such as cp1252 or utf-16, if it is not UTF-8.")]
Header = Annotated[
    bool | None, _reading_flag("Whether the first line names the columns.", "--header/--no-header")
]
Skip = Annotated[int | None, _reading_flag("The number of lines above the table.", min=0)]
Missing = Annotated[
    list[str] | None, _reading_flag("A code for a missing value. Repeatable.", metavar="CODE")
]
Sheet = Annotated[str | None, _reading_flag("The sheet of a workbook.")]


DRIFTED = 3  # the exit status for drift, since 1 is for failed cells and 2 for a user's mistake
FailOnDrift = Annotated[
    bool, Option("--fail-on-drift", help=f"End with the exit status {DRIFTED} if there is drift.")
]

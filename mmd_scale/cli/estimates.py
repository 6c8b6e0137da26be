"""The commands fit and sample. Neither imports Prefect."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from mmd_scale.cli import flag_groups, options, outputs, parsers, printing
from mmd_scale.cli.flag_groups import with_flags
from mmd_scale.cli.inputs import settings_of, sources_of, tell_count, with_source
from mmd_scale.cli.terminal import note
from mmd_scale.notes import Severity, warn_of


@with_flags(flag_groups.one_model, flag_groups.fitting, flag_groups.data, flag_groups.estimating)
def fit(
    file: options.File,
    sensitivity: Annotated[
        float | None, Option(metavar="EPSILON", help="Also allow for this share of bad rows.")
    ] = None,
    quantile: options.Quantiles = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEY", help="Fit each group of this column. Repeatable.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="With --by: write .csv, .parquet or .zarr.")
    ] = None,
    save: Annotated[
        str | None, Option(metavar="FILE", help="Keep the fit as JSON, for predict.")
    ] = None,
    test_terms: Annotated[bool, Option("--test-terms", help="Test each term as a whole.")] = False,
    contrast: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Also give such as '2 * x - z'. Repeatable.")
    ] = None,
    plot_terms: Annotated[
        str | None, Option(metavar="FILE", help="Draw each term: .png, .svg or .pdf.")
    ] = None,
    means: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also give this covariate's adjusted means.")
    ] = None,
    average_effects: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also give this covariate's average effects.")
    ] = None,
    within: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Give those for each value of this column."),
    ] = None,
    plot_averages: Annotated[
        str | None, Option(metavar="FILE", help="Draw the first of those: .png, .svg or .pdf.")
    ] = None,
    **shared: Any,
) -> None:
    """Estimate a model's parameters, with standard errors."""
    flags = locals() | shared
    import numpy as np

    from mmd_scale.estimation.building import build_problem
    from mmd_scale.results.fit import checked_probabilities, fit_problem
    from mmd_scale.results.sensitivity import check_epsilon

    settings = settings_of(flags)
    probabilities = checked_probabilities(quantile or np.empty(0))
    averages = means or average_effects
    if (within or plot_averages) and not averages:
        raise ValueError("--within and --plot-averages are for --means or --average-effects")
    if by and averages:
        raise ValueError("--means and --average-effects cannot go with --by: give --within")
    if by:
        from mmd_scale.cli import groups

        return groups.fit(flags, settings, probabilities)
    if out or flags["overwrite"]:
        raise ValueError("--out and --overwrite are for the table that --by makes")
    plot, scores, distances = flags["plot"], flags["scores"], flags["distances"]
    pictures = {"--plot": plot, "--plot-terms": plot_terms, "--plot-averages": plot_averages}
    outputs.check([file], pictures | {"--scores": scores, "--distances": distances, "--save": save})
    check_epsilon(sensitivity or 0)
    with sources_of(flags, file) as (source,):
        problem = build_problem(source.data, with_source(source, settings))
        tell_count(file, source, problem.data)
        result = fit_problem(problem)
        warn_of(result._notes)
        if save:
            outputs.save_fit(result, source, save)
        tables = printing.show_fit(result, source, flags, probabilities)
        if plot_averages:
            outputs.draw_averages(tables[0], plot_averages)
        outputs.write_by_row(result, source, scores, distances)
        if plot:
            outputs.draw_fit(result, source, plot)
        if plot_terms:
            outputs.draw_fit(result, source, plot_terms, terms=True)


@with_flags(flag_groups.one_model, flag_groups.fitting, flag_groups.data, flag_groups.estimating)
def sample(
    file: options.File,
    prior: Annotated[
        list[str] | None, Option(metavar="NAME=LAW", help="Such as 'loc=norm(0,10)'. Repeatable.")
    ] = None,
    alpha: Annotated[float | None, Option(metavar="A", help="By default it is calibrated.")] = None,
    method: Annotated[str, Option(help="mcmc, vi or bootstrap.")] = "mcmc",
    approximation: Annotated[str, Option(help="For vi: full-rank or mean-field.")] = "full-rank",
    chains: Annotated[int, Option(metavar="C", help="The number of chains.")] = 4,
    draws: Annotated[int, Option(metavar="D", help="Draws in each chain.")] = 1000,
    out: Annotated[str | None, Option(metavar="STORE", help="Store the draws in zarr.")] = None,
    predictive: Annotated[
        bool, Option("--predictive", help="Store the rows and new responses too, for ArviZ.")
    ] = False,
    log_likelihood: Annotated[
        bool, Option("--log-likelihood", help="Store each row's log likelihood too.")
    ] = False,
    prior_predictive: Annotated[
        bool, Option("--prior-predictive", help="Store draws from the prior and their responses.")
    ] = False,
    log_prior: Annotated[
        bool, Option("--log-prior", help="Store each draw's log prior density too.")
    ] = False,
    **shared: Any,
) -> None:
    """Draw from the MMD-Bayes posterior."""
    flags = locals() | shared
    from mmd_scale.posterior.draws import Draws
    from mmd_scale.posterior.sampling import Sampling
    from mmd_scale.problems.settings import settings_from
    from mmd_scale.results.fit import as_fit
    from mmd_scale.results.pointwise import Extras
    from mmd_scale.results.tree import as_tree

    settings = settings_of(flags)
    sampling = settings_from(Sampling, flags | {"prior": parsers.priors(prior)})
    extras = Extras(predictive, log_likelihood, prior_predictive, log_prior or None)
    if any(extras) and not out:
        flag = next(name for name in extras._fields if getattr(extras, name)).replace("_", "-")
        raise ValueError(f"--{flag} is for the store that --out writes")
    plot, scores, distances = flags["plot"], flags["scores"], flags["distances"]
    pictures = {"--plot": plot, "--plot's second picture": outputs.predictive_name(plot)}
    outputs.check([file], pictures | {"--scores": scores, "--distances": distances, "--out": out})
    with outputs.storing(out, flags["overwrite"]) as store, sources_of(flags, file) as (source,):
        settings = with_source(source, settings)
        posterior = sampling.posterior(source.data, settings)
        tell_count(file, source, posterior.estimate.problem.data)
        drawn = Draws.of(posterior, chains, draws)
        warn_of(drawn.notes)
        for each in drawn.notes:
            if each.severity == Severity.REMARK:
                note(f"Note: {each.text}.")
        tree, result = as_tree(drawn, extras), as_fit(posterior.estimate)
        printing.show_posterior(tree, result, flags["as_json"])
        store(tree)
        outputs.write_by_row(result, source, scores, distances)
        if plot:
            outputs.draw_posterior(tree, source, plot)

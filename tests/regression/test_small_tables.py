"""Many small tables of one kind, each beside statsmodels' fit to its good rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import mmd_scale as ms

pytestmark = pytest.mark.filterwarnings("ignore::mmd_scale.MMDWarning")
GLM = {
    "normal": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
#: Responses with longer tails than their family's, from a linear predictor.
RESPONSES = {
    "normal": lambda rng, eta: eta + rng.standard_t(8, eta.shape),
    "gamma": lambda rng, eta: rng.lognormal(eta, 0.6),
    "poisson": lambda rng, eta: 1.0 * rng.poisson(rng.gamma(3, np.exp(eta))),
}


def gaps(family, y, x, good):
    """Return each table's largest gap from statsmodels on its ``good`` rows, in standard errors."""
    by = np.arange(len(y)).repeat(y.shape[1])
    fits = ms.fit_groups(y.ravel(), family, by=by, covariates=x.reshape(y.size, -1), serial=False)
    peers = [
        sm.GLM(responses[good], sm.add_constant(rows[good]), GLM[family]).fit(
            cov_type="HC0", tol=1e-12
        )
        for rows, responses in zip(x, y, strict=True)
    ]
    differences = np.c_[fits["intercept"], fits["coef"]] - [peer.params for peer in peers]
    return np.abs(differences / [peer.bse for peer in peers]).max(axis=1)


def test_overdispersed_counts_are_kept_though_their_zeros_and_ones_look_like_poissons(rng):
    x = rng.normal(size=(40, 100))
    counts = rng.poisson(rng.gamma(0.2, 25 * np.exp(x / 2)))
    # About one such table in ten has a real gap in its tail. A rate of 0.1 passes 8 once in 65.
    assert (gaps("poisson", counts, x, np.ones(100, bool)) > 2).sum() <= 8


@pytest.mark.parametrize("rows", [100, 400])
def test_one_wild_count_among_rare_ones_is_left_out(rng, rows):
    x = rng.normal(size=(10, rows))
    counts = rng.poisson(0.1 * np.exp(x / 2))
    counts[:, 0] = 25
    assert gaps("poisson", counts, x, np.arange(rows) > 0).max() < 0.01


def test_codes_stay_out_where_the_robust_line_gives_remote_rows_absurd_means(rng):
    assets = rng.lognormal(0, 1.8, size=(10, 400)).clip(max=60)
    counts = rng.poisson(rng.gamma(2, 4 * assets**0.5))
    good = np.arange(400) >= 40
    counts[:, ~good] = 30 * counts.max()
    assert gaps("poisson", counts, assets, good).max() < 2


def test_one_count_of_twenty_times_the_largest_is_left_out_beside_a_long_tail(rng):
    x = rng.normal(size=(20, 150))
    counts = rng.poisson(rng.gamma(0.3, 10 * np.exp(x / 5)))
    counts[:, 0] = 20 * counts.max(axis=1)
    assert gaps("poisson", counts, x, np.arange(150) > 0).max() < 2


@pytest.mark.parametrize("zeros", [0.7, 0.85])
def test_scattered_outliers_are_left_out_of_amounts_that_are_mostly_zero(rng, zeros):
    x = rng.normal(size=(10, 150))
    amounts = rng.gamma(2, np.exp(0.3 * x)) * (rng.random(x.shape) > zeros)
    amounts[:, :15] = rng.uniform(300, 1000, (10, 15))
    assert gaps("normal", amounts, x, np.arange(150) >= 15).max() < 2


def test_a_covariate_with_a_broad_second_hump_is_kept_though_the_line_is_not_straight(rng):
    young = rng.random((20, 150)) < 0.6
    ages = np.where(young, rng.normal(22, 2, young.shape), rng.uniform(25, 65, young.shape))
    y = rng.normal(np.sqrt(ages), 0.5) + 1.5 * young
    # In about one table in twenty, the older rows' responses stand apart from the younger's line.
    # That rate passes 3 once in 60.
    assert (gaps("normal", y, ages, np.ones(150, bool)) > 2).sum() <= 3


@pytest.mark.parametrize("family", RESPONSES)
@pytest.mark.parametrize("rows,bad", [(2, 1), (3, 1), (5, 2)])
def test_a_rare_level_follows_its_good_rows(rng, family, rows, bad):
    x = rng.normal(size=(20, 100, 2))
    x[..., 1] = np.arange(100) < rows
    y = RESPONSES[family](rng, 2 + x.sum(axis=2) / 2)
    y[:, :bad] = rng.integers(10_000, 30_000, (20, bad))
    by = np.arange(20).repeat(100)
    fits = ms.fit_groups(y.ravel(), family, by=by, covariates=x.reshape(-1, 2))
    # One good row gives the effect to about 1, and an outlier would give one of over 5.
    assert np.abs(fits["coef"][:, 1] - 0.5).max() < 4


def test_a_rare_baseline_follows_its_good_row(rng):
    for _ in range(8):
        table = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(list("bcd"), 200)})
        table["y"] = rng.normal(table["x"])
        table.loc[:1, "g"] = "a"
        table.loc[0, "y"] = rng.uniform(1000, 3000)
        assert ms.fit(table, formula="y ~ x + g").apart(table)[:2].tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:Perfect separation", "ignore:divide by zero")
@pytest.mark.parametrize("family", ["poisson", "binom"])
def test_a_saturated_table_of_counts_has_the_usual_estimates_and_errors(rng, family):
    table = pd.DataFrame({"a": np.repeat(list("xyz"), 4), "b": list("stuv") * 3, "n": 80})
    table["k"] = rng.integers(5, 75, 12)
    trials = {"trials": "n"} if family == "binom" else {}
    fit = ms.fit(table, family, formula="k ~ a * b", **trials).to_frame()
    if family == "binom":
        peer = smf.glm("k + I(n - k) ~ a * b", table, family=sm.families.Binomial()).fit()
    else:
        peer = smf.glm("k ~ a * b", table, family=GLM[family]).fit()
    assert fit["estimate"].to_numpy() == pytest.approx(peer.params.to_numpy(), abs=1e-4)
    assert fit["stderr"].to_numpy() == pytest.approx(peer.bse.to_numpy(), rel=1e-3)


@pytest.mark.parametrize("dispersion", [1, 10])
def test_six_counts_have_about_the_usual_errors_unless_they_are_overdispersed(rng, dispersion):
    x = np.tile(np.linspace(-1.5, 1.5, 6), 300)
    means = 30 * np.exp(x / 2)
    excess = dispersion - 1
    counts = rng.poisson(rng.gamma(means / excess, excess) if excess else means)
    fits = ms.fit_groups(counts, "poisson", by=np.arange(1800) // 6, covariates=x)
    covered = (fits["coef_lower"] < 0.5) & (fits["coef_upper"] > 0.5)
    assert covered.mean() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 300)
    if not excess:
        design = sm.add_constant(x[:6])
        usual_error = np.sqrt(np.linalg.inv(design.T * means[:6] @ design)[1, 1])
        assert fits["coef_stderr"].median() < 1.25 * usual_error  # a t interval's factor is 1.42


def test_a_level_of_two_rows_is_like_the_others_given_its_covariates(rng):
    for _ in range(8):
        table = pd.DataFrame({"x": rng.normal(size=62), "g": np.arange(62) < 2})
        table.loc[:1, "x"] = 2.0
        table["y"] = rng.normal(10 * table["x"])
        table.loc[0, "y"] = 0.0  # which is near the middle of all the responses
        assert ms.fit(table, formula="y ~ x + g").apart(table)[:2].tolist() == [True, False]


@pytest.mark.parametrize(
    "added,options", [(0.5, {}), (0, {"clusters": "a"}), (0, {"weights": np.arange(1, 5)})]
)
def test_a_saturated_table_is_refused_where_its_noise_would_have_to_be_estimated(added, options):
    table = pd.DataFrame({"a": list("xxyy"), "b": list("stst"), "k": np.r_[10, 25, 31, 18] + added})
    with pytest.raises(ValueError, match="too few rows"):
        ms.fit(table, "poisson", formula="k ~ a * b", **options)


def test_many_rare_counts_show_their_shape_so_that_near_outliers_are_left_out(rng):
    x = rng.normal(size=5000)
    counts = rng.poisson(0.3 * np.exp(x / 4))
    counts[:250] = rng.poisson(6, 250)
    fit = ms.fit(counts, "poisson", covariates=x, serial=False)
    # A third of those outliers are under 5, like good counts. Keeping all would give -0.53.
    assert abs(fit.params["intercept"] - np.log(0.3)) < 0.25

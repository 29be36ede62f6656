"""Non-coverage rate of 95% intervals with default settings: `python -m benchmarks.calibration [DRAWS]`."""

import sys
from typing import NamedTuple

import numpy as np

import collinea as cl

MAX_MISS_RATE, MIN_OFFERED_FRACTION, MAX_WIDTH_RATIO = 0.08, 0.95, 1.2


class Draw(NamedTuple):
    """A simulated data set. `truth` is the true coefficient of the first column."""

    x: np.ndarray
    y: np.ndarray
    truth: float = 1.0
    options: dict = {}  # noqa: RUF012
    others: tuple | None = None
    """The next three columns' coefficients, unless they are the first's times 0.5, −0.5 and 0."""


def simulate_columns(rng, rows=200, persistence=0.0):
    """Return four columns, of which the first two have correlation 0.7."""
    x = np.column_stack([simulate_ar1_series(rng, rows, persistence) for _ in range(4)])
    x[:, 1] = 0.7 * x[:, 0] + np.sqrt(0.51) * x[:, 1]
    return x


def simulate_ar1_series(rng, rows, persistence):
    from scipy.signal import lfilter

    shocks = rng.standard_normal(rows)
    if persistence < 1:
        shocks[1:] *= np.sqrt(1 - persistence**2)
    return lfilter([1], [1, -persistence], shocks)


def build_draw(x, noise, **options):
    return Draw(x, x[:, :4] @ [1, 0.5, -0.5, 0] + noise, 1.0, options)


def simulate_homoskedastic(rng, rows=200):
    return build_draw(simulate_columns(rng, rows), rng.standard_normal(rows))


def simulate_heteroskedastic(rng, rows=200, skewed=False):
    x = np.exp(simulate_columns(rng, rows)) if skewed else simulate_columns(rng, rows)
    return build_draw(x, np.abs(x[:, 0]) * rng.standard_normal(rows))


def simulate_survey_weights(rng, mean):
    weights = rng.lognormal(size=200)
    return simulate_homoskedastic(rng)._replace(options={"weights": weights * mean / weights.mean()})


def simulate_clusters(rng, sizes, treated=0, effects=False):
    group = np.repeat(np.arange(len(sizes)), sizes)
    x = (simulate_columns(rng, len(group)) + simulate_columns(rng, len(sizes))[group]) / np.sqrt(2)
    noise = (rng.standard_normal(len(group)) + rng.standard_normal(len(sizes))[group]) / np.sqrt(2)
    if treated:
        x[:, 0] = group < treated
    if effects:
        x = np.column_stack([x, np.eye(len(sizes))[group, 1:]])
    return build_draw(x, noise, groups=group)


def simulate_subgroup(rng, family, counts=False, extra=0.0):
    """Simulate a subgroup effect. `extra` is the variance of each row's rate, which overdisperses the counts."""
    x = simulate_columns(rng)
    x[:, 0] = rng.permutation(200) < 20
    low, high = (1, 5) if counts else (0.05, 0.45)
    mean = np.where(x[:, 0], high, low) * (rng.gamma(1 / extra, extra, 200) if extra else 1)
    y = rng.poisson(mean) if counts else rng.random(200) < mean
    link = {"gaussian": float, "binomial": lambda p: np.log(p / (1 - p)), "poisson": np.log}[family]
    return Draw(x, y.astype(float), link(high) - link(low), {"family": family}, (0, 0, 0))


def simulate_glm(rng, family, rows=200, slope=0.7, base=-1.0, groups=0, weighted=False):
    """Simulate a GLM. Groups share a component of x₁ and, by a copula that preserves row means, of the noise."""
    from scipy import stats

    x, latent_noise, options = simulate_columns(rng, rows), rng.standard_normal(rows), {"family": family}
    if groups:
        options["groups"] = group = np.arange(rows) % groups
        x[:, 0], latent_noise = (
            np.sqrt(0.5) * (values + rng.standard_normal(groups)[group]) for values in (x[:, 0], latent_noise)
        )
    if weighted:
        options["weights"] = rng.lognormal(size=rows)
    link, chance = base + slope * x[:, :4] @ [1, 0.5, -0.5, 0], stats.norm.cdf(latent_noise)
    y = stats.poisson.ppf(chance, np.exp(link)) if family == "poisson" else chance < 1 / (1 + np.exp(-link))
    return Draw(x, y.astype(float), slope, options)


def simulate_count_panel(rng, units, times):
    x, unit = simulate_columns(rng, units * times), np.arange(units * times) // times
    x[:, 0] += 0.5 * (effects := rng.standard_normal(units)[unit])
    mean = np.exp(0.3 * x[:, 0] + 0.5 * effects) * rng.gamma(2, 0.5, len(unit))
    return Draw(x, rng.poisson(mean).astype(float), 0.3, {"family": "poisson", "absorb": [unit]}, (0, 0, 0))


def simulate_rare_level(rng, times):
    x = simulate_columns(rng)
    x[:, 0] = np.arange(200) < times
    return build_draw(x, rng.standard_normal(200))


def simulate_missing_values(rng, missing, share=0.2, noise=1.0, by_x1=False, effects=False):
    """Simulate y from x₂ only, which has missing values and correlation 0.9 with x₁."""
    x, group = simulate_columns(rng), np.arange(200) // 4
    x[:, 1] = 0.9 * x[:, 0] + np.sqrt(0.19) * rng.standard_normal(200) + effects * rng.standard_normal(50)[group]
    y = x[:, 1] + noise * rng.standard_normal(200)
    x[rng.random(200) < (2 * share * (x[:, 0] > 0) if by_x1 else share), 1] = np.nan
    return Draw(x, y, 0.0, {"missing": missing} | ({"absorb": group} if effects else {}), (1, 0, 0))


def simulate_panel(rng, units, periods, both=True):
    """Simulate columns and noise that are autocorrelated within units, with columns correlated with the effects."""
    unit, period = np.divmod(np.arange(units * periods), periods)
    effects = 2 * rng.standard_normal(units)[unit] + both * rng.standard_normal(periods)[period]
    x = simulate_columns(rng, len(unit), 0.5) + effects[:, None]
    return build_draw(x, effects + simulate_ar1_series(rng, len(unit), 0.5), absorb=[unit, period][: 1 + both])


def simulate_panel_with_time(rng, units, periods, persistence, common=0.0, rise=0.0, dummies=False, both=False):
    """Simulate a panel. `common` scales shocks shared by all units; `rise` scales a trend shared by x₁ and y."""
    unit, period = np.divmod(np.arange(units * periods), periods)
    unit_series = np.array(
        [[simulate_ar1_series(rng, periods, persistence) for _ in range(units + 1)] for _ in range(5)]
    )
    values = unit_series[:, :-1].reshape(5, -1) + common * unit_series[:, -1, period] + rng.standard_normal(units)[unit]
    values[[0, 4]] += rise * period / periods
    x = np.column_stack([*values[:4], *np.eye(units)[1:, unit][: units * dummies]])
    absorbed = [unit] * (not dummies) + [period] * both
    return build_draw(x, values[4], time=period, **{"absorb": absorbed} if absorbed else {})


def simulate_pooled_panel(rng, units, periods, common):
    """Simulate a panel in which x₁ is equal across units and large unit effects remain in the noise."""
    unit, period = np.divmod(np.arange(units * periods), periods)
    x, shocks = simulate_columns(rng, len(unit)), common * rng.standard_normal(periods)[period]
    x[:, 0] = rng.standard_normal(periods)[period]
    noise = 1.5 * rng.standard_normal(units)[unit] + shocks + rng.standard_normal(len(unit))
    return build_draw(x, noise, groups=unit, time=period)


def simulate_time_series(rng, persistence, rows=200):
    return build_draw(
        simulate_columns(rng, rows, persistence), simulate_ar1_series(rng, rows, persistence), time=np.arange(rows)
    )


def simulate_trend(rng, rise=4.0):
    x, trend = simulate_columns(rng), np.linspace(0, rise, 200)
    x[:, 0] += trend
    return Draw(x, trend + rng.standard_normal(200), 0.0, {"time": np.arange(200)})


def simulate_late_dummy(rng):
    x = simulate_columns(rng, 1000)
    x[:, 0] = np.arange(1000) >= 980
    return Draw(x, rng.standard_normal(1000), 0.0, {"time": np.arange(1000)})


ORDINARY = {
    "Gaussian noise": simulate_homoskedastic,
    "Gaussian noise, 30 rows": lambda rng: simulate_homoskedastic(rng, 30),
    "Noise with sd \\|x₁\\|": simulate_heteroskedastic,
    "The same, 5,000 rows": lambda rng: simulate_heteroskedastic(rng, 5000),
    "Lognormal weights of mean 1": lambda rng: simulate_survey_weights(rng, 1),
    "The same, of mean 1,000": lambda rng: simulate_survey_weights(rng, 1000),
    "50 equal groups": lambda rng: simulate_clusters(rng, [4] * 50),
    "50 groups of 2, with their dummies": lambda rng: simulate_clusters(rng, [2] * 50, effects=True),
    "The same, absorbed": lambda rng: simulate_panel(rng, 50, 2, both=False),
    "30 units × 7 times, both absorbed": lambda rng: simulate_panel(rng, 30, 7),
    "30 units × 7 times, with `time` and the units absorbed": lambda rng: simulate_panel_with_time(rng, 30, 7, 0.5),
    "The same, persisting at 0.9, with their dummies": lambda rng: simulate_panel_with_time(
        rng, 30, 7, 0.9, dummies=True
    ),
    "A fifth of x₂ missing, `impute`": lambda rng: simulate_missing_values(rng, "impute"),
    "The same, `level`": lambda rng: simulate_missing_values(rng, "level"),
    "The same, with 50 absorbed groups": lambda rng: simulate_missing_values(rng, "impute", effects=True),
    "Half of x₂ missing, and little noise": lambda rng: simulate_missing_values(rng, "impute", 0.5, 0.1),
    "Time, independent rows": lambda rng: simulate_time_series(rng, 0.0),
    "Time, autoregressive at 0.5": lambda rng: simulate_time_series(rng, 0.5),
    "A 0/1 target and a 10% subgroup": lambda rng: simulate_subgroup(rng, "binomial"),
    "The same, by a linear model": lambda rng: simulate_subgroup(rng, "gaussian"),
    "A count and a 10% subgroup": lambda rng: simulate_subgroup(rng, "poisson", True),
    "The same count, by a linear model": lambda rng: simulate_subgroup(rng, "gaussian", True),
    "The same count, overdispersed": lambda rng: simulate_subgroup(rng, "poisson", True, 1.0),
    "Logistic": lambda rng: simulate_glm(rng, "binomial"),
    "Logistic, 2% events in 2,000 rows": lambda rng: simulate_glm(rng, "binomial", 2000, base=-4.3),
    "Logistic, 40 groups": lambda rng: simulate_glm(rng, "binomial", 400, groups=40),
    "Logistic, lognormal sampling weights": lambda rng: simulate_glm(rng, "binomial", 400, weighted=True),
    "Poisson": lambda rng: simulate_glm(rng, "poisson"),
    "Poisson, 40 groups": lambda rng: simulate_glm(rng, "poisson", 400, groups=40),
    "Poisson, overdispersed, 50 units × 4 times absorbed": lambda rng: simulate_count_panel(rng, 50, 4),
}
AWKWARD = {
    "Lognormal columns, noise with sd x₁": lambda rng: simulate_heteroskedastic(rng, skewed=True),
    "Logistic, 50 rows": lambda rng: simulate_glm(rng, "binomial", 50),
    "A level seen once": lambda rng: simulate_rare_level(rng, 1),
    "A level seen twice": lambda rng: simulate_rare_level(rng, 2),
    "Groups of 100, 50 and 18 × 5 rows": lambda rng: simulate_clusters(rng, [100, 50] + [5] * 18),
    "2 treated groups of 30": lambda rng: simulate_clusters(rng, [7] * 30, treated=2),
    "5 units × 20 times, both absorbed": lambda rng: simulate_panel(rng, 5, 20),
    "4 units × 50 times at 0.9, their dummies, times absorbed": lambda rng: simulate_panel_with_time(
        rng, 4, 50, 0.9, dummies=True, both=True
    ),
    "30 absorbed units × 7 times, with common shocks": lambda rng: simulate_panel_with_time(
        rng, 30, 7, 0.5, common=1.0
    ),
    "The same, 30 times and faint shocks": lambda rng: simulate_panel_with_time(rng, 30, 30, 0.5, common=0.3),
    "The same, with a common trend": lambda rng: simulate_panel_with_time(rng, 30, 30, 0.5, rise=3.0),
    "50 groups × 30 times, a column and faint shocks in common": lambda rng: simulate_pooled_panel(rng, 50, 30, 0.2),
    "x₂ missing where x₁ is high, and little noise": lambda rng: simulate_missing_values(
        rng, "impute", 0.4, 0.1, by_x1=True
    ),
    "Time, autoregressive at 0.9": lambda rng: simulate_time_series(rng, 0.9),
    "The same, 50 rows": lambda rng: simulate_time_series(rng, 0.9, 50),
    "Time, autoregressive at 0.5, 50 rows": lambda rng: simulate_time_series(rng, 0.5, 50),
    "Random walks": lambda rng: simulate_time_series(rng, 1.0),
    "The same, 25 rows": lambda rng: simulate_time_series(rng, 1.0, 25),
    "A shared linear trend": simulate_trend,
    "The same, a quarter as steep": lambda rng: simulate_trend(rng, 1.0),
    "Time, a dummy on the last 20 of 1,000": simulate_late_dummy,
}
MIN_OFFERED_BY_DESIGN = dict.fromkeys(ORDINARY | AWKWARD, MIN_OFFERED_FRACTION) | {
    "30 absorbed units × 7 times, with common shocks": 0.35,
    "The same, 30 times and faint shocks": 0.75,
    "The same, with a common trend": 0.0,
    "Time, autoregressive at 0.9": 0.55,
    "The same, 50 rows": 0.08,
    "Time, autoregressive at 0.5, 50 rows": 0.75,
    "Random walks": 0.04,
    "The same, 25 rows": 0.1,
    "A shared linear trend": 0.0,
    "The same, a quarter as steep": 0.25,
}
"""The minimum fraction of draws that get an interval. Under a strong shared trend, withholding all is correct."""


class Record(NamedTuple):
    misleads: float
    offered: float
    width: float
    """The median half-width, over 1.96 true standard deviations."""


def fit_collinea(draw):
    model = cl.fit(draw.x, draw.y, **draw.options)
    return model.coef[0], *model.interval[0]


def fit_statsmodels(draw, **covariance):
    """Fit statsmodels with the weights, any dummies and mean imputation, but no other design information."""
    import statsmodels.api as sm

    with np.errstate(all="ignore"):
        factors = np.reshape(draw.options.get("absorb", ()), (-1, len(draw.y)))
        dummies = [factor[:, None] == np.unique(factor)[1:] for factor in factors]
        x = np.column_stack([np.where(np.isnan(draw.x), np.nanmean(draw.x, axis=0), draw.x), *dummies])
        weights, family = draw.options.get("weights", np.ones(len(x))), draw.options.get("family", "gaussian")
        model = sm.WLS(draw.y, sm.add_constant(x), weights)
        if family != "gaussian":
            model = sm.GLM(draw.y, model.exog, getattr(sm.families, family.title())(), var_weights=weights)
        fit = model.fit(**covariance)
    return fit.params[1], *fit.conf_int()[1]


def measure_coverage(design, draws, contender=fit_collinea, seed=0, **settings):
    cases = [design(np.random.default_rng([seed, number])) for number in range(draws)]
    estimate, low, high = np.array([contender(case, **settings) for case in cases]).T
    offered, truth = np.isfinite(low), cases[0].truth
    width = np.median((high - low)[offered]) / 2 / (1.96 * np.nanstd(estimate)) if offered.any() else np.nan
    return Record(np.mean((truth < low) | (truth > high)), offered.mean(), width)


def compute_joint_p_values(design, draws, seed=0):
    """Test the first four columns' true coefficients in each draw. A withheld test gives NaN."""
    p_values = []
    for draw in (design(np.random.default_rng([seed, number])) for number in range(draws)):
        truths = (
            [draw.truth, *(draw.truth * multiplier for multiplier in (0.5, -0.5, 0))]
            if draw.others is None
            else [draw.truth, *draw.others]
        )
        terms = [f"x{j + 1} - ({truth})" for j, truth in enumerate(truths)]
        p_values.append(cl.fit(draw.x, draw.y, **draw.options).joint_test(*terms).p_value)
    return np.array(p_values)


def compute_joint_rejection_rate(design, draws, seed=0):
    """Return the rejection rate at 5% of the joint test of the first four columns' true coefficients."""
    return np.mean(compute_joint_p_values(design, draws, seed) < 0.05)


def is_target_met(record, ordinary):
    useful = record.offered >= MIN_OFFERED_FRACTION and record.width <= MAX_WIDTH_RATIO
    return record.misleads <= MAX_MISS_RATE and (useful or not ordinary)


def main(draws=1000):
    print("| Design | Misleads | Offered | Width | statsmodels | Its HC3 | Joint test |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, design in (ORDINARY | AWKWARD).items():
        record = measure_coverage(design, draws)
        peers = (
            measure_coverage(design, draws, fit_statsmodels, **kind).misleads for kind in ({}, {"cov_type": "HC3"})
        )
        width = "–" if np.isnan(record.width) else f"{record.width:.2f}"
        cells = [name, f"{record.misleads:.1%}", f"{record.offered:.0%}", width, *(f"{share:.0%}" for share in peers)]
        joint = compute_joint_rejection_rate(design, draws) if name in ORDINARY else 0.0
        is_short = not is_target_met(record, name in ORDINARY) or joint > MAX_MISS_RATE
        is_short |= record.offered < MIN_OFFERED_BY_DESIGN[name]
        print(f"| {' | '.join(cells)} | {f'{joint:.1%}' * (name in ORDINARY)} |" + " short" * is_short, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

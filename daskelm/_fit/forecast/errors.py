"""What a forecast's backtests tell of its errors: their size, their growth, and how they add up.

Their metrics are given by origin and by distance, beside those of the seasonal naive forecast.

`Runs` hold the backtests' forecasts of the rows of a `Panel`, which has some whole series. A *run*
is the forecasts from one *origin* in time, and a *distance* is how far ahead they look. A *score*
is a prediction before the inverse link function. A `Mixture` combines each series' exponential
smoothers, whose *rate* is their smoothing parameter. The model's *outlook* keeps what its intervals
need: each series' *scale*, or usual error one step ahead, and the growth of errors with the
distance.
"""

import warnings
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.optimize import nnls

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.split.validation import BacktestRows, Validation
from daskelm._fit.forecast.backtests import Runs
from daskelm._fit.forecast.future import as_given, time_as_text
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.terms import without_class_weights
from daskelm._math.arrays import Bools, Floats, Ints, sums_by_group
from daskelm._math.losses.logistic import best_class
from daskelm._model.metrics import compute_metrics, forecast_sums
from daskelm._model.model import Model
from daskelm._model.results.intervals import Residuals
from daskelm._model.results.metric_sums import ClassSums, ErrorSums, Metrics
from daskelm._terms.series.forecaster import MAX_ERROR
from daskelm._terms.series.history import USUAL_SHARE
from daskelm._terms.series.index import groups_of, names_of
from daskelm._terms.series.mixture import MIN_FACTOR, Mixture
from daskelm._terms.series.outlook import ErrorGrowth, groupings

# These are the candidates for the variance's relative rise over the horizon. Zero is not among
# them, since errors always grow somewhat.
_GROWTHS = np.geomspace(0.1, 100, 16)
_RATE_POWERS = 0.0, 0.5, 1.0
_BIAS_FACTOR = 1.4  # Student's 0.95 quantile over the normal one, for three backtests
# The naive forecast leaves the other classes this probability, or its loss would be infinite.
_MIN_PROBABILITY = 0.01
# The last step may be incomplete if its total falls short by this share, as if a week lacked a day,
# and also by so many of the backtests' usual errors.
_MIN_SHORTFALL = 1 / 7
_SHORTFALL_ERRORS = 3
_N_BANDS = 8  # of distances ahead
# A short series has few backtests, so they are joined by a prior. In most tables an error, in units
# of its series' scale, is about standard Laplace. Its variance grows as the smoothers expect, and
# doubles besides over the horizon. The prior is worth this many independent errors.
_PRIOR_ERRORS = 200


def validated(
    model: Model, panel: Panel, runs: Runs, mixture: Mixture | None
) -> tuple[Model, Validation]:
    """Return the model with an outlook that knows its errors, and the runs as validation rows."""
    outlook, axis = model.outlook, panel.axis
    assert outlook and outlook.errors
    rows, distances = panel.rows[runs.rows], runs.distances
    scores = model.predictor.clipped(runs.scores(mixture).copy())
    residuals, curvatures = model.loss.working_residuals(with_offsets(scores, rows), rows.y)
    scales, rates, limit = np.ones(scores.shape), np.zeros(len(rows)), np.inf
    prior_share, is_launch = 0.0, np.zeros(len(rows), bool)
    if mixture and outlook.errors.scales is not None:
        scales, rates = mixture.mixed(runs.errors), mixture.mixed(runs.rates)[:, 0]
        residuals, limit = residuals / scales, MAX_ERROR
        prior_share = _PRIOR_ERRORS / (_PRIOR_ERRORS + len(np.unique(runs.rows)))
    elif model.loss.has_log_link:
        # A relative error is huge where the forecast is nearly zero, as before a launch or on a
        # closed day. So it is divided by the relative deviation of a negative binomial.
        scales = np.sqrt(1 / curvatures + np.median(residuals**2))
        residuals = residuals / scales
        limit = MAX_ERROR * np.quantile(np.abs(residuals), USUAL_SHARE)
        # Spikes that recur belong in the intervals. But a launch, whose series has been forecast as
        # nearly nothing, would widen those of all small series.
        if not panel.is_intermittent:  # Otherwise any series' first sale would look like one.
            series = panel.series[runs.rows]
            means = sums_by_group(series, 0, rows.y)[series] / np.bincount(series)[series, None]
            forecasts = model.loss.inverse_link(with_offsets(scores, rows))
            is_launch = ((forecasts < MIN_FACTOR * means) & (residuals > limit)).any(axis=1)
    # If most targets are zero (intermittent), errors get neither growth nor bias. Errors that were
    # stretched or shifted would no longer give quantiles of exactly zero.
    growth = ErrorGrowth()
    if axis.column is not None and not panel.is_intermittent:
        growth = _growth(residuals[:, 0], distances, rates, axis.horizon, prior_share)
    widening = growth(distances, rates)
    residuals = (residuals / widening[:, None]).clip(-limit, limit)

    run = groups_of(runs.origins)
    bias = _either_way(residuals, run, rows.weights) * scales * widening[:, None]
    if panel.is_intermittent:
        bias[:] = 0
    keys = np.column_stack([names_of(rows.X, outlook.series), distances])
    shares = _error_shares(residuals[:, 0], run, keys)
    model = replace(model, outlook=replace(outlook, growth=growth, error_shares=shares))

    naive = runs.naive
    if model.classes:
        rows = without_class_weights(rows, model.classes)
        # Classes are coded as -1 and 1, and only squared loss has forecast them in that form.
        naive = naive if model.loss.quadratic else 2 * naive - 1
    elif model.loss.has_identity_link:
        naive = with_offsets(naive, rows)
    backtest = BacktestRows(
        origin=axis.times(panel.grid.first_step + runs.cuts - 1),
        distance=distances * axis.step_length,
        naive=naive,
        scales=scales,
        widening=widening,
        bias=bias if model.loss.has_identity_link else np.log1p(bias.clip(-0.9)),
        is_launch=is_launch,
    )
    # The forecasts of one row from several origins err together.
    return model, Validation(rows, scores, clusters=runs.rows, backtest=backtest)


def warn_of_low_last_step(model: Model, rows: Block, scores: Floats) -> None:
    """Warn if the latest rows together fall far short of their forecast, as part of a week would.

    ``scores`` are forecasts from before those rows, with any offsets.
    """
    if not (model.outlook and model.series_state and model.validation.get("wape") is not None):
        return
    axis = model.outlook.axis
    steps = axis.steps(rows.time)
    weights = np.where(steps == steps.max(), rows.weights, 0)
    total = np.sum(weights @ rows.y)
    expected = np.sum(weights @ model.loss.inverse_link(scores))
    tolerance = max(_SHORTFALL_ERRORS * model.validation["wape"], _MIN_SHORTFALL)
    # A quiet step, such as an hour of the night, can miss a small forecast by much of it.
    noise = _SHORTFALL_ERRORS * model.validation["mae"] * np.linalg.norm(weights)
    if rows.y.min() >= 0 and expected - total > max(tolerance * expected, noise):
        warnings.warn(
            f"The last time, {time_as_text(rows.time.max(), axis, model.columns)}, has only "
            f"{total / expected:.0%} of the expected total, and forecasts will follow it. If it is "
            "incomplete, leave it out.",
            stacklevel=2,
        )


def with_prior_errors(residuals: Residuals) -> Residuals:
    """Return a backtest's residuals, which are in their series' units, joined by the prior's."""
    n_rows = round(_PRIOR_ERRORS / residuals.effective_share)
    rng = np.random.default_rng(0)
    levels = rng.permutation(np.arange(n_rows) + 0.5) / n_rows
    # These are the Laplace distribution's quantiles.
    errors = np.log(2 * np.minimum(levels, 0.5)) - np.log(2 * np.minimum(1 - levels, 0.5))
    predictions = rng.choice(residuals.predictions, n_rows)
    return residuals.with_rows(
        np.vstack([residuals.predictions, predictions]),
        np.vstack([residuals.scaled, np.broadcast_to(errors[:, None], predictions.shape)]),
    )


def _growth(
    errors: Floats, distances: Floats, rates: Floats, horizon: int, prior_share: float
) -> ErrorGrowth:
    """Return the growth under which the errors are likeliest, if they are Laplace's.

    The arrays have shape (n_rows,). ``prior_share`` is the prior's weight in each error's size.
    """
    prior_sizes = ErrorGrowth(per_step=1 / horizon, rate_power=1.0)(distances, rates)
    sizes = (1 - prior_share) * np.abs(errors) + prior_share * prior_sizes
    sizes = sizes.clip(max=np.quantile(sizes, 0.99))

    def misfit(growth: ErrorGrowth) -> float:
        widths = growth(distances, rates)
        mean_size = np.mean(sizes / widths) + np.finfo(float).tiny
        return round(np.log(widths).mean() + np.log(mean_size), 9)

    candidates = product((_GROWTHS / horizon).tolist(), _RATE_POWERS)
    return min((ErrorGrowth(*candidate) for candidate in candidates), key=misfit)


def _either_way(residuals: Floats, run: Ints, weights: Floats) -> Floats:
    """Return shifts of the predictions, with which intervals allow for the bias of a whole run.

    A forecast that was too low could as well have been too high, so every other row gets the
    opposite bias. Both are enlarged, since a few backtests seldom show the worst. ``run`` has each
    row's run number, and the result has the shape of ``residuals``, (n_rows, n_outputs).
    """
    biases = (
        sums_by_group(run, 0, weights[:, None] * residuals) / np.bincount(run, weights)[:, None]
    )
    return biases[run] * (1 + np.resize([_BIAS_FACTOR, -_BIAS_FACTOR], len(run)))[:, None]


def _error_shares(errors: Floats, run: Ints, keys: Floats) -> Floats:
    """Return the shares of the errors' variance that the rows of each of the `groupings` share.

    This is the method of moments for variance components: the product of two errors is regressed
    on the groupings in which their rows lie together. A grouping joins the rows of a run that agree
    in some columns of ``keys``, which has the columns that name a series and then the distance.
    """
    n_pairs, products = {}, []
    for subset, groups in groupings(run, keys):
        n_pairs[subset] = np.sum(np.bincount(groups) ** 2.0)
        products.append(np.sum(np.bincount(groups, errors) ** 2))
    gram = np.array([[n_pairs[first | second] for first in n_pairs] for second in n_pairs])
    # With the Gram matrix's square root as the design, least squares solves the normal equations.
    values, vectors = np.linalg.eigh(gram)
    roots = np.sqrt(values.clip(1))
    variances, _ = nnls(roots[:, None] * vectors.T, products @ vectors / roots)
    variances[-1] += np.finfo(float).tiny
    return variances / variances.sum()


def with_backtests(model: Model, validation: Validation) -> Model:
    """Return the model with the metrics of validation rows that come from backtests."""
    assert model.outlook and validation.backtest
    backtest, axis = validation.backtest, model.outlook.axis
    key = "accuracy" if model.classes else "rmse"

    def ours_and_naive(is_chosen: Bools) -> tuple[Metrics, Metrics]:
        chosen = validation[np.flatnonzero(is_chosen)]
        return compute_metrics(model, chosen.rows, chosen.scores), _naive_metrics(model, chosen)

    origins = []
    for origin in np.unique(backtest.origin).tolist():
        ours, naive = ours_and_naive(backtest.origin == origin)
        shown = origin
        if axis.is_dated and axis.column is not None:
            shown = str(as_given(np.array([origin]), model.columns[axis.column])[0])
        origins.append({"origin": shown, "rows": ours["rows"], key: ours[key], "naive": naive[key]})
    # Near distances get narrow bands, since errors grow fastest there.
    bands = np.ceil(_N_BANDS * np.sqrt(backtest.distance / backtest.distance.max()))
    by_distance = []
    for band in np.unique(bands):
        ours, naive = ours_and_naive(bands == band)
        by_distance.append([backtest.distance[bands == band].mean(), ours[key], naive[key]])
    added = {"naive": _naive_metrics(model, validation), "origins": origins}
    outlook = replace(model.outlook, by_distance=np.array(by_distance).T)
    return replace(model, validation=model.validation | added, outlook=outlook)


def _naive_metrics(model: Model, validation: Validation) -> Metrics:
    """Return the metrics of the seasonal naive forecast on the backtests' rows."""
    assert validation.backtest
    rows, naive = validation.rows, validation.backtest.naive
    if model.classes:
        chances = ((naive + 1) / 2).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = np.log(chances / (1 - chances) if model.n_outputs == 1 else chances)
        metrics = ClassSums.of(logits, best_class(rows.y), rows.weights).metrics(model.loss)
    else:
        metrics = ErrorSums.of(model.loss, naive, rows.y, rows.weights).metrics(model.loss)
    if sums := forecast_sums(model, rows, naive):
        metrics |= sums.metrics()
    return {name: value for name, value in metrics.items() if name not in ("rows", "baseline")}

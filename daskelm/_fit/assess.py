"""What a model learns about itself from validation rows, and when that may be too kind."""

from dataclasses import replace

import numpy as np

from daskelm._errors import Remedy
from daskelm._fit.explain import explain, importance_only
from daskelm._fit.forecast.backtests import with_backtests
from daskelm._fit.held_out import HeldOut
from daskelm._fit.prepare.offsets import restore, with_offsets
from daskelm._math.losses import make_loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import on_count_scale
from daskelm._model.metrics import figures
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Residuals, rows_to_keep

_MOST_SCORES, _FEWEST_ROWS = 1_000_000, 1000  # to measure, which matters with many outputs
_WIDEST_INPUTS = 300  # beyond this, intervals go by the prediction alone, at no cost in memory
# With this many rows per weight, training residuals are within a few per cent of held-out ones.
_AMPLE_ROWS = 20


def assess(model: Model, held: HeldOut | None, explained: bool = False) -> Model:
    """Calibrate probabilities or intervals, and measure the errors.

    Unless ``explained``, the explanation has only a quick measure of the columns' importance.
    """
    held = held and _shuffled(held, max(_MOST_SCORES // model.n_outputs, _FEWEST_ROWS))
    held = held and replace(held, scores=model.predictor.limited(held.scores))
    if model.offset is not None:
        if held:
            rows = restore(held.rows, model.loss)
            held = replace(held, rows=rows, scores=with_offsets(held.scores, rows))
        model = replace(model, loss=make_loss(model.loss.name, **model.loss.parameters))
    if model.classes and model.loss.quadratic:
        model = replace(model, calibration=_calibration(model, held))
    if held is None:
        return model
    if held.honest:
        model = replace(model, validation=figures(model, held.rows, held.scores, held.strangers))
    if held.backtest:
        model = with_backtests(model, held)
    if not model.classes and (held.honest or model.n_rows >= _AMPLE_ROWS * model.readout.width):
        model = replace(model, residuals=_residuals(model, held))
    explanation = (explain if explained else importance_only)(model, held.rows, held.scores)
    return replace(model, explanation=explanation)


def _shuffled(held: HeldOut, most: int) -> HeldOut | None:
    """Rows that have weight, in an order of which any beginning is a fair sample."""
    kept = np.random.default_rng(0).permutation(np.flatnonzero(held.rows.weights > 0))[:most]
    return held[kept] if len(kept) else None


def _calibration(model: Model, held: HeldOut | None) -> Calibration:
    if held is None or model.classes is None:
        return Calibration.nominal(model.n_outputs)
    weights = held.rows.weights * model.classes.weights[best_class(held.rows.y)]
    curve = Calibration.fit(held.scores, held.rows.y, weights, model.n_rows)
    if held.shares is None:
        return curve
    return curve.within(held.shares, held.scores, best_class(held.rows.y), weights)


def _residuals(model: Model, held: HeldOut) -> Residuals:
    held, inputs = held[: rows_to_keep(model.n_outputs)], model.features.layer.inputs
    scores = held.scores + held.backtest.bias if held.backtest else held.scores
    rows, means = on_count_scale(model, held.rows, scores)
    relative = model.loss.positive
    # Later inputs drift, and a model of the errors' size would follow them to narrow intervals.
    Z = None if relative or model.outlook or inputs.width > _WIDEST_INPUTS else inputs(rows.X)
    widening = held.backtest.widening if held.backtest else None
    return Residuals.of(means, rows.y, rows.weights, Z, relative, held.units, widening)


_MANY_REPEATS = 0.2  # of the rows


def caveat(model: Model) -> Remedy | None:
    """Why, and what to do, if the rows look dependent and nothing said how."""
    columns = model.features.columns
    if not model.validation or model.dependence_given:
        return None
    if times := [i for i, encoder in columns.encoders.items() if encoder.kind == "timestamp"]:
        said, name = "It assumes independent rows. To forecast, pass", columns.name(times[0])
        return Remedy(f"{said} time={name!r}", f"{said} --time-column {name}")
    if model.repeated_share > _MANY_REPEATS:
        said = (
            f"It assumes independent rows, but {model.repeated_share:.0%} repeat another's inputs. "
            "For new subjects, pass"
        )
        return Remedy(f"{said} groups", f"{said} --group-column")
    return None

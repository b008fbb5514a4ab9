"""The level of a regressor's predictions, and of the held-out ones that stand for them."""

from dataclasses import replace

import numpy as np

from daskelm._data.split.fold_keys import may_judge
from daskelm._fit.plan import Draft, Plan
from daskelm._fit.prepare.table import HELD_OUT_ROWS

_CLOSE = 0.01  # a relative gap for which the loss's own optimum is not given up
_WITH_STRAYS = 1.15  # times the total without; a long tail's last row seldom adds more
_LEVEL_ROWS = 500  # which tell a difference of levels to a twentieth of the errors
_SWAYED = 3  # times the spread of most targets; only outliers make the deviation so large


def balanced(draft: Draft, plan: Plan) -> Draft:
    """Move the intercepts as far as the sample is sure that the total is off.

    Only Poisson's loss keeps the total by itself. The others fall short as they fit more closely.
    """
    model, held, table = draft.model, draft.held, plan.table
    # A penalty that was given asks for the optimum of the loss. Forecasts have their own level.
    exact = plan.options.fixed and not plan.tiled
    if not model.loss.positive or exact or held is None or "time" in table.rows.metadata:
        return draft
    sample = table.examples[:HELD_OUT_ROWS]
    rows = table.columns.read(sample.block)
    means = model.loss.inverse_link(model.predictor(rows.X))
    fitted = rows.weights @ means
    least, most = ((rows.weights * own) @ rows.y for own in (may_judge(rows), True))
    # Strays that make up much of the total may be mistakes, so it is right with or without them.
    least = np.where(most > _WITH_STRAYS * least, least, most)
    ratio = np.where(least > 0, fitted.clip(least, most) / fitted, 1)
    unseen = max(1 - sample.repeats.sum() / model.n_rows, 0)
    error = np.sqrt(unseen * rows.weights**2 @ (rows.y / ratio - means) ** 2) / fitted
    gap = np.log(ratio)
    shift = np.sign(gap) * (np.abs(gap) - _CLOSE - 2 * error).clip(0)
    readout = replace(model.readout, intercept=model.readout.intercept + shift)
    return Draft(replace(model, readout=readout), replace(held, scores=held.scores + shift))


def levelled(draft: Draft, plan: Plan) -> Draft:
    """Move held-out scores to the level of the final model, if outliers have set the two apart."""
    model, held, table = draft.model, draft.held, plan.table
    targets, splitter = table.scan and table.scan.targets, plan.roles.splitter
    if not (held and targets and splitter and model.loss.quadratic):
        return draft
    spread = np.subtract(*np.quantile(held.rows.y, [0.95, 0.05], axis=0))
    swayed = (spread > 0) & (targets.deviation > _SWAYED * spread)
    if table.eval_set or "time" in table.rows.metadata or not swayed.any():
        return draft
    some = held[:: max(len(held.rows) // _LEVEL_ROWS, 1)]
    gaps = model.predictor(some.rows.X) - model.predictor.limited(some.scores.copy())
    return Draft(model, replace(held, scores=held.scores + swayed * np.median(gaps, axis=0)))

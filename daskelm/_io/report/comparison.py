"""A model against test rows, for the report."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block, Sums
from daskelm._data.rows.rows import Rows
from daskelm._fit.explain import explain, shown
from daskelm._io.report.facts import Facts
from daskelm._io.report.reasons import Reasons, telling
from daskelm._math.arrays import Floats, Ints, stack_rows
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.metrics import checked_rows, class_index, score
from daskelm._model.model import Model
from daskelm._model.results.explanation import Explanation, means_along

_MOST_ROWS, _MOST_CELLS = 50_000, 4_000_000  # of the sample that the charts are drawn from
_POINTS = 3000  # in a scatter plot
_COVERAGES, _FEWEST_RESIDUALS = (0.5, 0.9), 20  # which the greater of those needs


@dataclass(frozen=True)
class Comparison:
    """``table`` is a confusion matrix for classes, and else actual and predicted values.

    ``coverage`` has, for each nominal one, rows of predictions and of the share covered there.
    ``lift`` has rows of how the model's predictions differ from an incumbent's, and of the means
    there of the targets, of the model and of the incumbent.
    """

    source: str
    metrics: Facts
    drift: list[str]
    table: Floats
    coverage: dict[float, Floats]
    explanation: Explanation | None
    lift: Floats | None = None
    reasons: tuple[Reasons, ...] = ()


@dataclass(frozen=True)
class _Drawn(Sums):
    blocks: tuple[Block, ...]
    confusion: Ints | None


def compare(model: Model, rows: Rows, source: str) -> Comparison:
    metrics, drift = score(model, rows)
    inputs = model.features.layer.inputs
    cells = model.n_outputs + (0 if inputs.keeps_sparse else inputs.columns.count)
    share = min(_MOST_ROWS, max(_MOST_CELLS // cells, 100)) / metrics["rows"]
    drawn = checked_rows(model, rows).reduce("compare", _draw, model.for_prediction(), share)
    found = Comparison(source, metrics, drift, drawn.confusion, {}, None)
    if not drawn.blocks:  # every label is new to the model
        return found
    X, y, weights = (
        stack_rows([getattr(block, part) for block in drawn.blocks])
        for part in ("X", "y", "weights")
    )
    order = np.random.default_rng(0).permutation(len(y))
    sample = Block(X[order], y[order], weights[order])
    if "offset" in rows.metadata:
        offsets = np.concatenate([block.offset for block in drawn.blocks])
        sample = replace(sample, offset=offsets[order])
    scores = with_offsets(model.predictor(sample.X), sample)
    found = replace(
        found, explanation=explain(model, sample, scores), reasons=telling(model, sample, scores)
    )
    if "incumbent" in rows.metadata:
        theirs = np.concatenate([block.incumbent for block in drawn.blocks])[order]
        found = replace(found, lift=_double_lift(model, sample, scores, theirs))
    if model.classes:
        return found
    sample, means = on_count_scale(model, sample, scores)
    pairs = np.column_stack([sample.y[:, 0], means[:, 0]])[:_POINTS]
    return replace(found, table=pairs, coverage=_coverage(model, sample, means))


def _double_lift(model: Model, rows: Block, scores: Floats, theirs: Floats) -> Floats:
    ours, actual = shown(model, scores), rows.y[:, 0] > 0 if model.classes else rows.y[:, 0]
    gaps = ours - theirs
    if model.loss.positive:  # where ratios count; this rises with them, and is never infinite
        gaps = gaps / (ours + theirs).clip(1e-300)
    return means_along(gaps, rows.weights, actual, ours, theirs, n_groups=10)


def _draw(block: Block, model: Model, share: float) -> _Drawn | None:
    """That share of the rows, and all of them by true and predicted class: unknown ones last."""
    if not len(block := block.weighted()):
        return None
    kept = np.random.default_rng([block.index, block.start or 0]).random(len(block)) < share
    if (classes := model.classes) is None:
        return _Drawn((block[kept],), None)
    truth = class_index(classes, block.y)
    counts = np.zeros((len(classes.labels) + 1, len(classes.labels)), int)
    np.add.at(counts, (truth, best_class(with_offsets(model.predictor(block.X), block))), 1)
    kept &= truth >= 0
    return _Drawn((replace(block[kept], y=classes.codes(truth[kept])),) * bool(kept.any()), counts)


def _coverage(model: Model, rows: Block, means: Floats) -> dict[float, Floats]:
    if model.residuals is None or len(model.residuals.scaled) < _FEWEST_RESIDUALS:
        return {}
    found = {}
    for coverage in _COVERAGES:
        lower, upper = Interval.of(model, coverage)(rows.X, means).reshape(len(rows), -1, 2)[:, 0].T
        covered = (lower <= rows.y[:, 0]) & (rows.y[:, 0] <= upper)
        found[coverage] = means_along(means[:, 0], rows.weights, covered, n_groups=10)
    return found

"""What the report is drawn from: a model, and its comparison with any test rows.

The metrics and the confusion matrix cover all test rows, and the rest comes from a random sample.
Of several targets only the first is shown, and of many classes the commonest.
A *score* is the model's output before any link function. The *incumbent* is the user's existing
model, whose predictions the test rows may carry. A *contribution* is one column's share of a row's
score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block, Sums
from daskelm._data.rows.rows import Rows
from daskelm._fit.explain import charted_predictions, common_classes, explain
from daskelm._io.report.facts import Facts
from daskelm._io.report.series import DrawnSeries, drawn_series
from daskelm._math.arrays import Floats, Ints, dense
from daskelm._math.losses.logistic import best_class
from daskelm._model.contributions import Contributions
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.metrics import checked_rows, class_index, score
from daskelm._model.model import Model
from daskelm._model.results.explanation import Explanation, means_along
from daskelm._terms.dense.options import ReadoutOptions

# The sample is held in memory, so a wide table gets fewer rows, though enough to draw.
_MAX_SAMPLE_ROWS = 50_000
_MAX_SAMPLE_VALUES = 4_000_000
_MIN_SAMPLE_ROWS = 100
_MAX_SCATTER_POINTS = 3000  # Each point adds to the size of the page.
_N_GROUPS = 10  # Curves of means show the rows by deciles.
_COVERAGES = 0.5, 0.9
_MIN_RESIDUALS = 20  # The wider of those intervals cannot be made from fewer.
_MAX_CONTRIBUTIONS = 7  # So many labels fit on a chart, with one more for the rest.


@dataclass(frozen=True)
class ExplainedRow:
    """One row's score, as the ``base`` score of a typical row plus the columns' contributions.

    ``contributions`` has the largest first, under keys such as "age = 42". The score is that of
    this ``output``.
    """

    title: str
    base: float
    contributions: dict[str, float]
    output: int


@dataclass(frozen=True)
class Comparison:
    """How a model does on test rows.

    Attributes
    ----------
    source
        What the page calls the test rows.
    drift
        A message for each column in which they differ from the training rows.
    confusion : array of shape (n_classes + 1, n_classes)
        For a classifier, the rows by actual and by predicted class. The last row counts those
        whose class the model does not know.
    scatter : array of shape (n_points, 2)
        For a regressor, actual and predicted values.
    coverage : arrays of shape (2, n_groups)
        By an interval's nominal coverage: for groups of rows by rising prediction, the mean
        prediction and the share of targets inside the interval.
    explanation
        The columns' importance and effects, and curves of the errors.
    lift : array of shape (4, n_groups)
        For groups of rows by how far the model exceeds the incumbent: the means of that excess, of
        the targets, of the model's predictions and of the incumbent's.
    explained_rows
        The rows with the lowest, the median and the highest score.
    series
        For a forecast, a few series to draw.
    """

    source: str
    metrics: Facts
    drift: list[str]
    confusion: Ints | None
    scatter: Floats | None = None
    coverage: dict[float, Floats] = field(default_factory=dict)
    explanation: Explanation | None = None
    lift: Floats | None = None
    explained_rows: tuple[ExplainedRow, ...] = ()
    series: tuple[DrawnSeries, ...] = ()


@dataclass(frozen=True)
class Findings:
    """All that a report needs: a model, the options of its fit, and any comparison."""

    model: Model
    options: ReadoutOptions
    comparison: Comparison | None


@dataclass(frozen=True)
class _TestSample(Sums):
    """Sampled rows, and the confusion matrix of all rows. Both add up over the blocks."""

    blocks: tuple[Block, ...]
    confusion: Ints | None


def compare(model: Model, rows: Rows, source: str, series: Sequence[str] = ()) -> Comparison:
    """Return the comparison of a model with test rows, which are read two or three times."""
    metrics, drift = score(model, rows)
    inputs = model.features.layer.inputs
    values_per_row = model.n_outputs + (0 if inputs.keeps_sparse else inputs.columns.count)
    n_sampled = np.clip(_MAX_SAMPLE_VALUES // values_per_row, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    drawn = checked_rows(model, rows).reduce(
        "compare", _sample_block, model.for_prediction(), n_sampled / metrics["rows"]
    )
    comparison = Comparison(source, metrics, drift, drawn.confusion)
    if not drawn.blocks:  # Every label is new to the model.
        return comparison

    sample = Block.concatenate(drawn.blocks)
    sample = sample[np.random.default_rng(0).permutation(len(sample))]
    scores = with_offsets(model.predictor(sample.X), sample)
    comparison = replace(
        comparison,
        explanation=explain(model, sample, scores),
        lift=None if sample.incumbent is None else _double_lift(model, sample, scores),
        explained_rows=_explained_rows(model, sample, scores),
        series=drawn_series(model, rows, sample, series),
    )
    if model.classes:
        return comparison
    sample, predictions = on_count_scale(model, sample, scores)
    scatter = np.column_stack([sample.y[:, 0], predictions[:, 0]])[:_MAX_SCATTER_POINTS]
    return replace(comparison, scatter=scatter, coverage=_coverage(model, sample, predictions))


def cell_text(columns: Columns, column: int, value: float) -> str:
    """Return a number from the matrix of inputs as the table had it: a level, time or number."""
    if category := columns.categories.get(column):
        return (category.levels[int(value)] or "(gap)") if value >= 0 else "(other)"
    if columns[column].kind == "text":
        return "(its text)"
    if np.isnan(value):
        return "(gap)"
    if columns[column].kind == "timestamp":
        return str(np.datetime64(int(value), "s").astype("M8[m]")).removesuffix("T00:00")
    return f"{value:,.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"


def _sample_block(block: Block, model: Model, share: float) -> _TestSample | None:
    """Return a random share of the block's rows, and for a classifier its confusion matrix."""
    block = block.weighted()
    if not len(block):
        return None
    is_drawn = np.random.default_rng([block.index, block.start or 0]).random(len(block)) < share
    classes = model.classes
    if classes is None:
        return _TestSample((block[is_drawn],), confusion=None)
    actual = class_index(classes, block.y)  # An unknown class is -1, and so counts in the last row.
    predicted = best_class(with_offsets(model.predictor(block.X), block))
    confusion = np.zeros((len(classes.labels) + 1, len(classes.labels)), int)
    np.add.at(confusion, (actual, predicted), 1)
    is_drawn &= actual >= 0
    sample = replace(block[is_drawn], y=classes.codes(actual[is_drawn]))
    return _TestSample((sample,) if len(sample) else (), confusion)


def _double_lift(model: Model, sample: Block, scores: Floats) -> Floats:
    """Return `Comparison.lift`, which shows who is right where model and incumbent disagree."""
    predicted = charted_predictions(model, scores)
    actual = sample.y[:, 0] > 0 if model.classes else sample.y[:, 0]
    excess = predicted - sample.incumbent
    if model.loss.has_log_link:
        # With a log link, ratios matter. This rises with the ratio, and is never infinite.
        excess /= (predicted + sample.incumbent).clip(np.finfo(float).tiny)
    return means_along(
        excess, sample.weights, actual, predicted, sample.incumbent, n_groups=_N_GROUPS
    )


def _coverage(model: Model, sample: Block, predictions: Floats) -> dict[float, Floats]:
    """Return `Comparison.coverage`, which is empty if the model can give no intervals."""
    if model.residuals is None or len(model.residuals.scaled) < _MIN_RESIDUALS:
        return {}
    curves = {}
    actual = sample.y[:, 0]
    for coverage in _COVERAGES:
        bounds = Interval.for_coverage(model, coverage)(sample.X, predictions)
        lower, upper = bounds.reshape(len(sample), -1, 2)[:, 0].T
        is_inside = (lower <= actual) & (actual <= upper)
        curves[coverage] = means_along(
            predictions[:, 0], sample.weights, is_inside, n_groups=_N_GROUPS
        )
    return curves


def _explained_rows(model: Model, sample: Block, scores: Floats) -> tuple[ExplainedRow, ...]:
    """Return the contributions of the rows with the lowest, the median and the highest score.

    Of many classes, each of the commonest gets the row in which it is likeliest.
    """
    if model.classes and (classes := common_classes(model, sample)[:3]):
        likeliest = model.calibration.probabilities(scores).argmax(axis=0)
        chosen = [
            (f"A clear case of {model.classes.labels[index]}", likeliest[index], index)
            for index in classes
        ]
    else:
        output = -1 if model.classes else 0
        order = np.argsort(scores[:, output], kind="stable")
        ranks = {"The lowest score": 0, "A middle score": len(sample) // 2, "The highest score": -1}
        chosen = [(title, order[rank], output) for title, rank in ranks.items()]
    explained = []
    for title, place, output in chosen:
        row = sample[place : place + 1]
        *shares, base = Contributions(model.predictor)(row.X, row.offset)[0, output]
        largest = _largest_contributions(model.columns, dense(row.X)[0], np.array(shares))
        explained.append(ExplainedRow(title, base, largest, output))
    return tuple(explained)


def _largest_contributions(columns: Columns, values: Floats, shares: Floats) -> dict[str, float]:
    """Return one row's largest contributions by column and value, and the sum of the others."""
    largest, others = np.split(np.argsort(-np.abs(shares), kind="stable"), [_MAX_CONTRIBUTIONS])
    contributions = {
        f"{columns.name(column)} = {cell_text(columns, column, values[column])}": shares[column]
        for column in largest
    }
    if len(others):
        contributions[f"{len(others):,} more"] = shares[others].sum()
    return contributions

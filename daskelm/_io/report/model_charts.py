"""The report's charts of how a model works: its columns and its penalty.

The *read-out* is the linear model on the hidden layer's output, and alpha is the strength of its
penalty. A *score* is the model's output before any link function, and a *contribution* is one
column's share of a row's score. A column's *effect* is its partial dependence. Of several targets
only the first is shown, and of many classes the commonest.

A `Block` is some rows in memory. In its ``X``, a time is seconds since 1970, and a category is the
position of its value among the column's *levels*, or -1 for an unknown one. A *gap* is a missing
value.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._fit.explain import common_classes
from daskelm._io.report.drawing import GUIDE_LINE, RED, Chart, label, new_axes, target_label
from daskelm._io.report.facts import Facts, by_name
from daskelm._io.report.findings import CHARTS_PER_LINE
from daskelm._io.report.wording import CRITERIA, NO_IMPORTANCE, number
from daskelm._math.arrays import dense
from daskelm._math.losses.regression import LogScale
from daskelm._model.contributions import Contributions
from daskelm._model.model import Model
from daskelm._model.results.explanation import Effect, Explanation
from daskelm._terms.dense.options import ReadoutOptions

_LIGHT_GREY = "0.92"
_MAX_BARS = 12  # More labels would overlap.
_MAX_CONTRIBUTIONS = 7  # Their labels are longer, and one more bar holds the rest.
_MAX_LOSS_RATIO = 3  # Larger multiples of the best loss would flatten the curve near its minimum.


def column_charts(
    model: Model, facts: Facts, explanation: Explanation, rows_name: str
) -> Iterator[Chart]:
    """Yield the chart of the columns' importance, and those of the leading columns' effects.

    ``facts`` is the dictionary that describes the model. ``rows_name`` says on which rows the
    explanation was measured. Its ``importance`` is empty if the model does not beat a constant,
    or if nothing was measured.
    """
    if explanation.importance:
        caption = f"Each column's share of the loss that shuffling it adds, on {rows_name}."
        shares = by_name(model, explanation.importance)
        yield Chart("Permutation importance", caption, _largest_shares(shares))
    elif explanation.curves:
        yield Chart("Permutation importance", f"None: on {rows_name}, {NO_IMPORTANCE}.")
    else:  # This measure needs only the weights, and no rows.
        caption = "Each input's share of |output weight × input weight|."  # noqa: RUF001
        yield Chart("Input relevance", caption, _largest_shares(facts["relevance"]))

    classes = [label(facts["classes"][index]) for index in explanation.classes]
    quantity = target_label(model)
    if classes:
        quantity = "probability"
    elif model.classes:
        quantity = f"probability of {label(facts['classes'][-1])}"
    elif model.exposure:  # The model predicts a rate, such as claims per year of cover.
        quantity += " per unit of exposure"
    for effect in explanation.effects:
        yield _partial_dependence(model.columns, effect, quantity, classes)


def _largest_shares(shares: dict[str, float]) -> Axes:
    """Draw a bar for each of the first columns in ``shares``, which are the largest."""
    axes = _bars(list(shares.items())[:_MAX_BARS])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _bars(bars: list[tuple[str, float]]) -> Axes:
    """Draw a bar for each name and length, from the top down. Negative ones are red."""
    names, lengths = zip(*bars, strict=True)
    colours = [RED if length < 0 else "tab:blue" for length in lengths]
    axes = new_axes()
    axes.barh(range(len(bars)), lengths, color=colours, tick_label=list(map(label, names)))
    axes.invert_yaxis()
    return axes


def _partial_dependence(
    columns: Columns, effect: Effect, quantity: str, classes: list[str]
) -> Chart:
    """Draw the mean prediction against one column's value.

    ``effect.means`` has shape (n_values,), or (n_values, n_classes) if ``classes`` names several.
    ``quantity`` is the label of the predictions' axis.
    """
    column = effect.column
    name = columns.name(column)
    if column in columns.categories:
        order = np.argsort(effect.means[:, 0] if classes else effect.means)
        levels = [label(_cell_text(columns, column, code)) for code in effect.values[order]]
        places = range(len(levels))
        axes = new_axes(xlabel=quantity, yticks=places, yticklabels=levels)
        axes.plot(effect.means[order], places, "o")
        axes.grid(axis="y", color=_LIGHT_GREY)
    else:
        is_time = columns[column].kind == "timestamp"
        axes = new_axes(xlabel=label(name), ylabel=quantity)
        axes.plot(effect.values.astype("M8[s]") if is_time else effect.values, effect.means, ".-")
    caption = "The mean prediction if every row had that value."
    if classes:
        caption += " The commonest classes."
        axes.figure.legend(
            axes.lines, classes, loc="outside upper center", ncols=2, fontsize="small"
        )
    return Chart(f"Effect of {name}", caption, axes)


def row_charts(model: Model, rows: Block) -> Iterator[Chart]:
    """Yield the contributions of the rows with the lowest, the median and the highest score.

    The rows' ``base`` holds their scores, of shape (n_rows, n_outputs). With over two classes, each
    of the commonest gets a chart of the row in which it is likeliest instead.
    """
    if model.classes and (classes := common_classes(model, rows)):
        likeliest = model.calibration.probabilities(rows.base).argmax(axis=0)
        for index in classes[:CHARTS_PER_LINE]:
            title = f"A clear case of {model.classes.labels[index]}"
            yield _contributions(model, title, rows[likeliest[[index]]], index)
    else:
        output = -1 if model.classes else 0
        order = np.argsort(rows.base[:, output], kind="stable")
        ranks = {"The lowest score": 0, "A middle score": len(rows) // 2, "The highest score": -1}
        for title, rank in ranks.items():
            yield _contributions(model, title, rows[order[[rank]]], output)


def _contributions(model: Model, title: str, row: Block, output: int) -> Chart:
    """Draw how each column moves one row's score for this output from a reference row's score.

    The reference row has the mean of each numeric column, and the commonest level of each category.
    """
    columns = model.columns
    (values,) = dense(row.X)
    contributions = Contributions(model.predictor)(row.X, row.offset)[0, output]
    shares, reference_score = contributions[:-1], contributions[-1]
    largest, others = np.split(np.argsort(-np.abs(shares), kind="stable"), [_MAX_CONTRIBUTIONS])
    bars = [
        (f"{columns.name(column)} = {_cell_text(columns, column, values[column])}", shares[column])
        for column in largest
    ]
    if len(others):
        bars.append((f"{len(others):,} more", shares[others].sum()))
    axes = _bars(bars)
    axes.axvline(0, **GUIDE_LINE)

    if model.classes:
        quantity = f"the score of {model.classes.labels[output]}"
    elif model.loss.has_log_link or isinstance(model.loss, LogScale):
        quantity = "the score, a logarithm,"
    else:
        quantity = "the prediction"
    offset = " plus the offset" if model.has_offset else ""
    caption = (
        f"What takes {quantity} from {number(reference_score)}, that of the reference "
        f"row{offset}, to {number(contributions.sum())}."
    )
    return Chart(title, caption, axes)


def _cell_text(columns: Columns, column: int, value: float) -> str:
    """Return a number from the matrix of inputs as the table had it: a level, time or number."""
    if category := columns.categories.get(column):
        return (category.levels[int(value)] or "(gap)") if value >= 0 else "(other)"
    if columns[column].kind == "text":
        return "(its text)"
    if np.isnan(value):
        return "(gap)"
    if columns[column].kind == "timestamp":
        return str(np.datetime64(int(value), "s").astype("M8[m]")).removesuffix("T00:00")
    return number(value)


def validation_curve(model: Model, options: ReadoutOptions) -> Chart:
    """Draw the validation loss of each candidate alpha or layer size, with a line per L1 ratio."""
    choice = model.readout.choice  # Its ``losses`` have shape (n_l1_ratios, n_candidates).
    if choice.criterion is None:
        return Chart("Validation curve", f"None: alpha was fixed at {choice.alpha:.3g}.")
    if choice.final:
        metric, losses = model.loss.metric(choice.losses)
    else:
        # These losses are those of the hidden ("dense") layer alone, before the model got further
        # additive terms. They are of transformed targets, so they are shown relative to the best.
        metric = "relative error of the dense layer"
        losses = np.sqrt(choice.losses / (choice.losses.min() or 1))
    if options.neuron_step:  # The candidates are layer sizes, in multiples of this number.
        candidates = options.neuron_step * np.arange(1, losses.shape[1] + 1)
        chosen: float = model.n_neurons
        axes = new_axes(xlabel="neurons", ylabel=metric)
    else:
        candidates = choice.alphas
        chosen = choice.alpha
        axes = new_axes(xlabel=f"alpha (chosen: {chosen:.3g})", ylabel=metric, xscale="log")
        if not candidates.all():  # This scale has room for an alpha of zero.
            axes.set_xscale("symlog", linthresh=candidates[candidates > 0].min(initial=1))
    order = np.argsort(candidates)
    for l1_ratio, curve in zip(options.l1_ratios, losses, strict=False):
        axes.plot(candidates[order], curve[order], label=f"l1_ratio {l1_ratio:g}")
    best = losses.min()
    axes.plot(chosen, best, "o", color=RED)
    if 0 < _MAX_LOSS_RATIO * best < losses.max():
        axes.set_ylim(0, _MAX_LOSS_RATIO * best)
    if len(losses) > 1:
        axes.legend()
    caption = f"Measured {CRITERIA[choice.criterion]}. The dot is the choice."
    return Chart("Validation curve", caption, axes)

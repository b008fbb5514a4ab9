"""The report's charts of how a model works: its penalty, its columns and its weights.

Each function returns one `Chart`. The *read-out* is the linear model on the hidden layer's output,
and alpha is the strength of its penalty. A *score* is the model's output before any link function.
"""

import numpy as np

from daskelm._io.report.drawing import BLUE, GUIDE_LINE, RED, Chart, drawing, label
from daskelm._io.report.findings import ExplainedRow, cell_text
from daskelm._io.report.wording import CRITERIA, number
from daskelm._math.losses.regression import LogScale
from daskelm._model.model import Model
from daskelm._model.results.explanation import Effect
from daskelm._terms.dense.options import ReadoutOptions

_LIGHT_GREY = "0.92"
_MAX_BARS = 12  # More labels would overlap.
_MAX_LOSS_RATIO = 3  # Larger multiples of the best loss would flatten the curve near its minimum.
_MAX_CURVE_POINTS = 1000  # Each point adds to the size of the page.


def validation_curve(model: Model, options: ReadoutOptions) -> Chart:
    """Draw the validation loss of each candidate alpha or layer size, with a line per L1 ratio."""
    choice = model.readout.choice
    if choice.criterion is None:
        return Chart("Validation curve", f"None: alpha was fixed at {choice.alpha:.3g}.")
    if choice.final:
        metric, losses = model.loss.metric(choice.losses)
    else:
        # Further terms followed. These errors are of transformed targets, so they have no unit.
        metric = "relative error of the dense layer"
        losses = np.sqrt(choice.losses / (choice.losses.min() or 1))
    caption = f"Judged by {CRITERIA[choice.criterion]}. The dot is the choice."
    chart = Chart("Validation curve", caption)
    with drawing(chart) as axes:
        if options.neuron_step:
            candidates = options.neuron_step * np.arange(1, losses.shape[1] + 1)
            chosen: float = model.n_neurons
            axes.set_xlabel("neurons")
        else:
            candidates = choice.alphas
            chosen = choice.alpha
            axes.set_xlabel(f"alpha (chosen: {chosen:.3g})")
            if candidates.all():
                axes.set_xscale("log")
            else:  # This scale has room for an alpha of zero.
                axes.set_xscale("symlog", linthresh=candidates[candidates > 0].min(initial=1))
        order = np.argsort(candidates)
        colour = BLUE if len(losses) == 1 else None
        for l1_ratio, curve in zip(options.l1_ratios, losses, strict=False):
            axes.plot(candidates[order], curve[order], label=f"l1_ratio {l1_ratio:g}", color=colour)
        best = losses.min()
        axes.plot(chosen, best, "o", color=RED)
        if 0 < _MAX_LOSS_RATIO * best < losses.max():
            axes.set_ylim(0.9 * best, _MAX_LOSS_RATIO * best)
        axes.set_ylabel(metric)
        if len(losses) > 1:
            axes.legend(frameon=False)
    return chart


def importance(shares: dict[str, float], rows_name: str) -> Chart:
    """Draw the columns' permutation importance. ``rows_name`` says where it was measured."""
    caption = f"Each column's share of the loss that shuffling it adds, on {rows_name}."
    return _largest_shares(Chart("Permutation importance", caption), shares)


def relevance(shares: dict[str, float]) -> Chart:
    """Draw a measure of importance that needs only the weights, and no rows."""
    caption = "Each input's share of |output weight × input weight|."  # noqa: RUF001
    return _largest_shares(Chart("Input relevance", caption), shares)


def _largest_shares(chart: Chart, shares: dict[str, float]) -> Chart:
    """Draw a bar for each of the first columns in ``shares``, which are the largest."""
    names = list(shares)[:_MAX_BARS]
    with drawing(chart) as axes:
        lengths = [shares[name] for name in names]
        axes.barh(range(len(names)), lengths, color=BLUE, tick_label=list(map(label, names)))
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return chart


def contributions(model: Model, row: ExplainedRow) -> Chart:
    """Draw how each column moves one row's score away from that of a typical, reference row."""
    if model.classes:
        quantity = f"the score of {model.classes.labels[row.output]}"
    elif model.loss.has_log_link or isinstance(model.loss, LogScale):
        quantity = "the score, a logarithm,"
    else:
        quantity = "the prediction"
    offset = " plus the offset" if model.has_offset else ""
    lengths = list(row.contributions.values())
    chart = Chart(
        row.title,
        f"What takes {quantity} from {number(row.base)}, that of the reference row{offset}, "
        f"to {number(row.base + sum(lengths))}.",
    )
    with drawing(chart) as axes:
        colours = [BLUE if length > 0 else RED for length in lengths]
        labels = list(map(label, row.contributions))
        axes.barh(range(len(lengths)), lengths, color=colours, tick_label=labels)
        axes.axvline(0, **GUIDE_LINE)
        axes.invert_yaxis()
    return chart


def partial_dependence(model: Model, effect: Effect, quantity: str, classes: list[str]) -> Chart:
    """Draw the mean prediction against one column's value.

    ``quantity`` names the prediction, and ``classes`` its columns if it has several.
    """
    columns = model.columns
    column = effect.column
    name = columns.name(column)
    chart = Chart(f"Effect of {name}", "The mean prediction if every row had that value.")
    colour = None if classes else BLUE
    with drawing(chart) as axes:
        if column in columns.categories:
            order = np.argsort(effect.means[:, 0] if classes else effect.means)
            levels = [label(cell_text(columns, column, code)) for code in effect.values[order]]
            axes.plot(effect.means[order], range(len(levels)), "o", color=colour)
            axes.set_yticks(range(len(levels)), levels)
            axes.set_xlabel(quantity)
            axes.grid(axis="y", color=_LIGHT_GREY)
        else:
            is_time = columns[column].kind == "timestamp"
            values = effect.values.astype("M8[s]") if is_time else effect.values
            axes.plot(values, effect.means, ".-", color=colour)
            axes.set(xlabel=label(name), ylabel=quantity)
        if classes:
            chart.caption += " The commonest classes."
            axes.figure.legend(
                axes.lines,
                classes,
                loc="outside upper center",
                ncols=2,
                frameon=False,
                fontsize="small",
            )
    return chart


def sparsity(coef: np.ndarray) -> Chart:
    """Draw the sizes of the read-out's weights in order, and shade those that are zero."""
    sizes = np.sort(np.abs(coef).ravel())[::-1]
    n_nonzero = int(np.count_nonzero(sizes))
    caption = f"{len(sizes) - n_nonzero:,} of {len(sizes):,} weights are exactly zero."
    chart = Chart("Read-out sparsity", caption)
    if n_nonzero:
        ranks = np.unique(np.linspace(0, n_nonzero - 1, _MAX_CURVE_POINTS).astype(int))
        with drawing(chart) as axes:
            axes.semilogy(ranks + 1, sizes[ranks], color=BLUE)
            axes.axvspan(n_nonzero, len(sizes), color=_LIGHT_GREY)
            axes.set(xlabel="weights, largest first", ylabel="absolute value", xlim=(0, len(sizes)))
    return chart

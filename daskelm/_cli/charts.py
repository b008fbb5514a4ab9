"""The report's charts."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from daskelm._cli.failures import printable
from daskelm._cli.summary import CRITERIA
from daskelm._jobs import Curve, Facts

_BLUE, _RED = "#2b6cb0", "#c53030"
_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_MOST_CLASSES = 25


@dataclass
class Chart:
    title: str
    caption: str
    image: str = ""  # SVG, in base 64


@contextmanager
def _drawing(chart: Chart) -> Iterator[Axes]:
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.4, 3.7), layout="constrained")
        yield figure.subplots()
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    chart.image = base64.b64encode(buffer.getvalue()).decode()


def _label(text: object) -> str:
    """Short, and with no dollar sign that matplotlib would take for mathematics."""
    text = printable(text)
    return (text if len(text) <= 28 else text[:27] + "…").replace("$", r"\$")


def validation(curve: Curve | None, facts: Facts) -> Chart:
    if curve is None:
        return Chart("Validation curve", f"None: alpha was fixed at {facts['alpha']:.3g}.")
    chart = Chart(
        "Validation curve", f"Judged by {CRITERIA[facts['criterion']]}. The dot is the choice."
    )
    x, chosen, losses = curve.candidates, curve.chosen, curve.values
    with _drawing(chart) as axes:
        if curve.by_size:
            axes.set_xlabel("neurons")
        else:
            least = x[x > 0].min(initial=1)
            axes.set_xscale("log") if x.all() else axes.set_xscale("symlog", linthresh=least)
            axes.set_xlabel(f"alpha (chosen: {chosen:.3g})")
        order = np.argsort(x)
        for ratio, values in zip(curve.ratios, losses, strict=False):
            axes.plot(
                x[order],
                values[order],
                label=f"l1_ratio {ratio:g}",
                color=_BLUE if len(losses) == 1 else None,
            )
        axes.plot(chosen, losses.min(), "o", color=_RED)
        if 0 < losses.min() < np.nanmax(losses) / 3:
            axes.set_ylim(0.9 * losses.min(), 3 * losses.min())
        axes.set_ylabel(curve.metric)
        if len(losses) > 1:
            axes.legend(frameon=False)
    return chart


def relevance(shares: dict[str, float]) -> Chart:
    chart = Chart("Input relevance", "Each input's share of |output weight × input weight|.")  # noqa: RUF001
    with _drawing(chart) as axes:
        axes.barh(range(len(shares)), list(shares.values()), color=_BLUE)
        axes.set_yticks(range(len(shares)), [_label(name) for name in shares])
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter("{x:.0%}")
    return chart


def sparsity(coef: np.ndarray) -> Chart:
    sizes = np.sort(np.abs(coef).ravel())[::-1]
    n_used = int(np.count_nonzero(sizes))
    chart = Chart(
        "Read-out sparsity", f"{len(sizes) - n_used:,} of {len(sizes):,} weights are exactly zero."
    )
    if n_used:
        ranks = np.unique(np.linspace(0, n_used - 1, 1000).astype(int))
        with _drawing(chart) as axes:
            axes.semilogy(ranks + 1, sizes[ranks], color=_BLUE)
            axes.axvspan(n_used, len(sizes), color="0.92")
            axes.set(xlabel="weights, largest first", ylabel="absolute value", xlim=(0, len(sizes)))
    return chart


def scatter(pairs: np.ndarray) -> Chart:
    chart = Chart("Predicted against actual", f"{len(pairs):,} evenly spaced rows.")
    with _drawing(chart) as axes:
        axes.scatter(pairs[:, 0], pairs[:, 1], s=7, alpha=0.35, color=_BLUE, linewidths=0)
        ends = pairs[:, 0].min(), pairs[:, 0].max()
        axes.plot(ends, ends, color=_RED, linewidth=1)
        axes.set(xlabel="actual", ylabel="predicted")
    return chart


def confusion(counts: np.ndarray, labels: list) -> Chart:
    chart = Chart("Confusion matrix", "Rows of the data, by actual and predicted class.")
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:_MOST_CLASSES])
    chart.caption += f" The {_MOST_CLASSES} commonest classes." * (len(labels) > _MOST_CLASSES)
    if unknown := counts[-1].sum():
        chart.caption += f" {unknown:,} more have a class that the model has not seen."
    counts, names = counts[np.ix_(shown, shown)], [_label(labels[index]) for index in shown]
    with _drawing(chart) as axes:
        axes.pcolormesh(*2 * [np.arange(len(shown))], counts, cmap="Blues", vmin=0)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted", ylabel="actual")
        axes.invert_yaxis()
        for (row, column), count in np.ndenumerate(counts if len(shown) <= 12 else counts[:0]):
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, size=8)
    return chart

"""Charts of a model's inside: its penalty, its columns and its weights."""

import numpy as np

from daskelm._io.report.drawing import BLUE, GREY, RED, Chart, drawing, label
from daskelm._io.report.facts import Facts
from daskelm._io.report.findings import Curve, Dependence
from daskelm._io.report.reasons import Reasons
from daskelm._io.report.wording import CRITERIA

_MOST_BARS = 12


def validation(curve: Curve | None, facts: Facts) -> Chart:
    if curve is None:
        return Chart("Validation curve", f"None: alpha was fixed at {facts['alpha']:.3g}.")
    chart = Chart(
        "Validation curve", f"Judged by {CRITERIA[facts['criterion']]}. The dot is the choice."
    )
    x, chosen, losses = curve.candidates, curve.chosen, curve.values
    with drawing(chart) as axes:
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
                color=BLUE if len(losses) == 1 else None,
            )
        axes.plot(chosen, losses.min(), "o", color=RED)
        if 0 < losses.min() < np.nanmax(losses) / 3:
            axes.set_ylim(0.9 * losses.min(), 3 * losses.min())
        axes.set_ylabel(curve.metric)
        if len(losses) > 1:
            axes.legend(frameon=False)
    return chart


def importance(shares: dict[str, float], rows: str) -> Chart:
    caption = f"Each column's share of the loss that shuffling it adds, on {rows}."
    return _bars(Chart("Permutation importance", caption), shares)


def relevance(shares: dict[str, float]) -> Chart:
    caption = "Each input's share of |output weight × input weight|."  # noqa: RUF001
    return _bars(Chart("Input relevance", caption), shares)


def _bars(chart: Chart, shares: dict[str, float]) -> Chart:
    names = list(shares)[:_MOST_BARS]
    with drawing(chart) as axes:
        axes.barh(range(len(names)), [shares[name] for name in names], color=BLUE)
        axes.set_yticks(range(len(names)), [label(name) for name in names])
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter("{x:.0%}")
    return chart


def reasons(found: Reasons) -> Chart:
    base, score = found.base, found.base + sum(found.parts.values())
    caption = f"What takes {found.scale} from {base:.4g}, {found.start}, to {score:.4g}."
    with drawing(chart := Chart(found.title, caption)) as axes:
        places, sizes = range(len(found.parts)), list(found.parts.values())
        axes.barh(places, sizes, color=[BLUE if size > 0 else RED for size in sizes])
        axes.set_yticks(places, [label(name) for name in found.parts])
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.invert_yaxis()
    return chart


def effect(found: Dependence, quantity: str) -> Chart:
    chart = Chart(f"Effect of {found.name}", "The mean prediction if every row had that value.")
    with drawing(chart) as axes:
        if found.values.dtype == object:
            order = np.argsort(found.means)
            axes.plot(found.means[order], range(len(order)), "o", color=BLUE)
            axes.set_yticks(range(len(order)), [label(level) for level in found.values[order]])
            axes.set_xlabel(quantity)
            axes.grid(axis="y", color="0.92")
        else:
            axes.plot(found.values, found.means, ".-", color=BLUE)
            axes.set(xlabel=label(found.name), ylabel=quantity)
    return chart


def sparsity(coef: np.ndarray) -> Chart:
    sizes = np.sort(np.abs(coef).ravel())[::-1]
    n_used = int(np.count_nonzero(sizes))
    chart = Chart(
        "Read-out sparsity", f"{len(sizes) - n_used:,} of {len(sizes):,} weights are exactly zero."
    )
    if n_used:
        ranks = np.unique(np.linspace(0, n_used - 1, 1000).astype(int))
        with drawing(chart) as axes:
            axes.semilogy(ranks + 1, sizes[ranks], color=BLUE)
            axes.axvspan(n_used, len(sizes), color="0.92")
            axes.set(xlabel="weights, largest first", ylabel="absolute value", xlim=(0, len(sizes)))
    return chart

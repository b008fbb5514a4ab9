"""What the report's charts share: colours, labels, the limits of axes, and rendering to SVG."""

import base64
import io
from dataclasses import dataclass
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from daskelm._errors import printable
from daskelm._model.model import Model

# Charts are made and rendered under these settings, on top of matplotlib's defaults.
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "date.converter": "concise",
    "figure.figsize": (4.3, 3.1),  # Three charts fit side by side on the page.
    "legend.frameon": False,
}
# Whatever is given no colour is blue.
RED = "tab:red"
GREY = "slategrey"
# The style of a line that shows a reference, such as zero or a perfect prediction.
GUIDE_LINE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}

# An axis whose largest number is in this range has its ticks written in full, with commas. Such
# labels are long, so the axis is cut into at most `_MAX_LONG_LABELS` intervals.
_MIN_GROUPED, _MAX_GROUPED = 1e4, 1e11
_MAX_LONG_LABELS = 4
_MAX_LABEL_LENGTH = 28  # Longer labels would leave no room for the plot.
# This share of the values at each end may be outliers. A small sample is allowed a larger share,
# since a single outlier is a large part of it.
_TAIL_SHARE = 0.02
_SMALL_SAMPLE_TAIL_SHARE = 0.1
_MAX_SMALL_SAMPLE = 100


@dataclass(frozen=True)
class Chart:
    """One figure of the report. Without ``axes``, the caption says why nothing is drawn."""

    title: str
    caption: str
    axes: Axes | None = None

    def image(self) -> str:
        """Return the drawing as an SVG file in base 64."""
        assert self.axes
        for axis in self.axes.xaxis, self.axes.yaxis:
            largest = np.abs(axis.get_view_interval()).max()
            has_numbers = isinstance(axis.get_major_formatter(), ScalarFormatter)
            if has_numbers and _MIN_GROUPED < largest < _MAX_GROUPED:
                axis.set_major_locator(MaxNLocator(_MAX_LONG_LABELS, steps=[1, 2, 5]))
                axis.set_major_formatter("{x:,.12g}")
        buffer = io.BytesIO()
        cast(Figure, self.axes.figure).savefig(buffer, format="svg", metadata={"Date": None})
        return base64.b64encode(buffer.getvalue()).decode()


def new_axes(**properties: Any) -> Axes:
    """Return the axes of a new figure, with such properties as ``xlabel`` or ``ylim``."""
    return Figure(layout="constrained").add_subplot(**properties)


def label(text: object) -> str:
    """Return the text shortened, and with no dollar sign that matplotlib would take for TeX."""
    text = printable(text)
    if len(text) > _MAX_LABEL_LENGTH:
        text = text[: _MAX_LABEL_LENGTH - 1] + "…"
    return text.replace("$", r"\$")


def target_label(model: Model) -> str:
    """Return the label for an axis of predictions, which are those of the first target."""
    return label(model.target_names[0] if model.target_names else "prediction")


def bulk(values: np.ndarray) -> tuple[float, float]:
    """Return limits for an axis that show the values, except any few that are far from the rest.

    The central values are those between the two tails. A value is far if its distance from them
    exceeds the width of their range.
    """
    tail = _TAIL_SHARE if len(values) > _MAX_SMALL_SAMPLE else _SMALL_SAMPLE_TAIL_SHARE
    low, high = np.quantile(values, [tail, 1 - tail], method="nearest")
    max_distance = high - low if high > low else np.inf
    shown = values[(values >= low - max_distance) & (values <= high + max_distance)]
    # If all values are equal, their size stands in for their range, or else 1.
    margin = mpl.rcParams["axes.xmargin"] * (np.ptp(shown) or abs(shown[0]) or 1)
    return shown.min() - margin, shown.max() + margin

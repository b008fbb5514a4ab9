"""What the report's charts share."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from daskelm._io.report.text import printable

BLUE, RED, GREY = "#2b6cb0", "#c53030", "#718096"
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "date.converter": "concise",
}


@dataclass
class Chart:
    title: str
    caption: str
    image: str = ""  # SVG, in base 64


@contextmanager
def drawing(chart: Chart) -> Iterator[Axes]:
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.3, 3.1), layout="constrained")
        yield figure.subplots()
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    chart.image = base64.b64encode(buffer.getvalue()).decode()


def label(text: object) -> str:
    """Short, and with no dollar sign that matplotlib would take for mathematics."""
    text = printable(text)
    return (text if len(text) <= 28 else text[:27] + "…").replace("$", r"\$")


def bulk(values: np.ndarray) -> tuple[float, float]:
    """Limits for an axis that leave out the few values far from all others."""
    tail = 0.02 if len(values) > 100 else 0.1
    low, high = np.quantile(values, [tail, 1 - tail], method="nearest")
    reach = (high - low) or np.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    room = 0.04 * (np.ptp(near) or abs(near[0]) or 1)
    return near.min() - room, near.max() + room

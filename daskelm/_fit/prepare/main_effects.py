"""What the constrained columns do to the targets, roughly, so that the layer need not imitate it.

The layer may not read those columns. Left alone, it would take their effect for noise, or rebuild
it from columns that go with them, and fail in any row where they do not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, Matrix, dense
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.left_out import transformed

_MOST_ROWS, _MOST_KNOTS, _ROWS_PER_KNOT = 10_000, 24, 50
_MOST_LINEAR = 500
# On the summed loss, in rows. The second is the stronger, so shared effects go to the curves.
_RIDGES = 0.1, 30.0


@dataclass(frozen=True)
class MainEffects:
    """By column, the knots of a broken line; and the rises of all those lines' pieces."""

    knots: dict[int, Floats]
    rises: Floats
    transform: Callable[[Floats], Floats]

    @classmethod
    def fit(
        cls, sample: Block, layer: Layer, transform: Callable[[Floats], Floats]
    ) -> "MainEffects":
        """By ridge, beside a ``layer`` of the other columns."""
        sample = sample.weighted()[:_MOST_ROWS]
        levels = np.linspace(0, 1, int(np.clip(len(sample) // _ROWS_PER_KNOT, 2, _MOST_KNOTS)))
        knots = {}
        for column in layer.inputs.columns.monotone:
            values = dense(sample.X[:, [column]]).astype(float)
            present = values[~np.isnan(values)]
            knots[column] = np.unique(np.quantile(present, levels)) if len(present) else present
        ramps = _ramps(sample.X, knots)
        layer = replace(layer, linear=0 < layer.n_linear <= _MOST_LINEAR)
        H = np.hstack([ramps, layer(sample.X).toarray()])
        weights = sample.weights / sample.weights.mean()
        H -= weights @ H / len(H)
        ridge = np.diag(np.repeat(_RIDGES, [ramps.shape[1], layer.width]))
        y = transformed(sample, transform).y
        coef = np.linalg.solve((H.T * weights) @ H + ridge, (H.T * weights) @ y)
        return cls(knots, coef[: ramps.shape[1]], transform)

    def mark(self, block: Block) -> Block:
        """Aim the layer at what is left. Tiles then learn the effects anew, and in order."""
        effects = _ramps(block.X, self.knots) @ self.rises
        return replace(block, working_target=transformed(block, self.transform).y - effects)


def _ramps(X: Matrix, knots: dict[int, Floats]) -> Floats:
    """How far each piece has risen, from -1/2 to 1/2. A gap is half way, as a rough guess."""
    parts = (
        ((dense(X[:, [column]]) - own[:-1]) / np.diff(own)).clip(0, 1) - 0.5
        for column, own in knots.items()
    )
    return np.nan_to_num(np.hstack(list(parts)))

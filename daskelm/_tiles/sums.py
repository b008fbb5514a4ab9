"""What a pass of the tiles' solver returns."""

from dataclasses import dataclass

from daskelm._arrays import Floats
from daskelm._rows.block import Sums


@dataclass(frozen=True)
class TileSums(Sums):
    """The weighted loss, and its first and perhaps second derivative in each tile's weight."""

    loss: float
    gradient: Floats
    curvature: Floats | None

"""What a best model keeps in order to be updated, and what it knows of its updates."""

from dataclasses import dataclass, field

from daskelm._math.arrays import Floats
from daskelm._model.results.figures import Figures
from daskelm._terms.factors.update import FactorMemory
from daskelm._terms.levels.update import LevelMemory
from daskelm._terms.tiles.update import TileMemory


@dataclass(frozen=True)
class Memory:
    """For each term, what stands for the rows so far.

    The dense read-out has its precision matrix here only if the fit gave it no tiles or factors to
    learn in its place, and no summary. The intercept comes last in it.
    """

    dense: Floats | None = None
    tiles: TileMemory | None = None
    factors: FactorMemory | None = None
    levels: LevelMemory | None = None


@dataclass(frozen=True)
class Upkeep:
    """``n_fitted`` rows settled the model's shape, and `validation_` is of that fit.

    ``latest`` has the errors on the last update's rows before it learned them. ``missed`` is the
    share of the error that a fresh layer could still explain, when it was last sure of that.
    ``crowded`` are the columns whose new values found no room in the tiles.
    """

    n_fitted: int
    latest: Figures = field(default_factory=dict)
    missed: float = 0.0
    crowded: tuple[int, ...] = ()

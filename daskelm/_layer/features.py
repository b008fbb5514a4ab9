"""A fitted layer, with what a model must remember of its making."""

from dataclasses import dataclass

from daskelm._columns.columns import Columns
from daskelm._layer.layer import Layer
from daskelm._rows.rows import Rows
from daskelm._validation.shaping_rows import ShapingRows


@dataclass(frozen=True)
class Features:
    """``recipe`` says in words how the layer was drawn."""

    layer: Layer
    recipe: str
    shaping_rows: ShapingRows | None = None

    @property
    def columns(self) -> Columns:
        return self.layer.inputs.columns

    def read(self, rows: Rows) -> Rows:
        """Have ``rows`` yield numeric matrices with this layer's columns."""
        return self.columns.matched(rows).apply(self.columns.read)

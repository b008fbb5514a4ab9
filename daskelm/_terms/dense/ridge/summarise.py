"""What the squared-loss solvers share: a pass that summarises the rows, or each segment."""

from abc import abstractmethod
from itertools import compress

import numpy as np

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.splitters import Split, Splitter, segments
from daskelm._errors import UserError
from daskelm._math.arrays import arrays_in
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.solver import Readout, Solver, overflow
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Summary, Triangle

FORMS: dict[str, type[Summary]] = {"gram": Gram, "qr": Triangle, "rows": RowSummary}
# Beyond this width, a square matrix is too dear to make where row space might do.
LARGEST_SVD = 5000
# Per form: a summary in the making, with its batch, in summaries; and its work, in those of "gram".
_WORKSPACE = {"gram": 5, "qr": 19}
_WORK = {"gram": 1, "qr": 4, "rows": 0}
_SOLVE_COPIES = 7  # of a summary: scaled, decomposed, LAPACK's workspace, and the candidates


class SummarySolver(Solver):
    """Named for the form of its summary."""

    @property
    def name(self) -> str:
        options, size = self.options, self.size
        if options.solver != "auto":
            return options.solver
        if (
            options.fixed
            and options.alpha == 0
            and not options.l1_ratio
            and size.width < LARGEST_SVD
        ):
            return "qr"
        return "rows" if size.few_rows and not options.neuron_step else "gram"

    @property
    def cost(self) -> Cost:
        size, form = self.size, self.name
        n_parts = self.splitter.n_segments if self.splitter else 1
        if form == "rows":
            summary = task = size.row_bytes
        else:
            summary = 8 * (size.width + 1 + size.n_outputs) ** 2
            # A task that adds holds its operands and their sum.
            task = summary * (_WORKSPACE[form] + (setting("fan-in") + 1) * n_parts - 1)
        client = size.weight_bytes + (_SOLVE_COPIES + 3 * (n_parts - 1)) * summary
        products = _WORK[form] * (size.dense_width + size.n_outputs) ** 2
        return Cost(1, products, streaming_bytes() + task, client)

    def summarise_splits(
        self, rows: Rows, layer: Layer, splitter: Splitter
    ) -> tuple[Summary, list[tuple[Split, Summary, Summary]]]:
        """One pass: the final model's summary, and those that train and judge in each split."""
        parts = summarise_segments(rows, layer, self.name, splitter)
        whole = total(*compress(parts, splitter.whole.train))
        folds = []
        for split in splitter.splits:
            train, test = (total(*compress(parts, own)) for own in split)
            folds += [(split, train, test)] if train and test else []
        if not folds:
            n_rows = whole.n_rows if whole else 0
            raise UserError(f"Cross-validation needs more than {n_rows} sample(s).", "Fix `alpha`.")
        return whole, folds

    @abstractmethod
    def solve(self, summary: Summary) -> Readout:
        """Fit from a summary alone, choosing among penalties by GCV."""


def form_of(summary: Summary) -> str:
    return next(name for name, kind in FORMS.items() if isinstance(summary, kind))


def summarise(rows: Rows, layer: Layer, form: str) -> Summary:
    summary = rows.reduce("summarise", summarise_block, layer, form)
    require_rows(summary is not None or bool(rows.n_rows), summary is not None)
    return summary


def summarise_segments(
    rows: Rows, layer: Layer, form: str, splitter: Splitter
) -> tuple[Summary | None, ...]:
    rows = rows.apply(splitter.assign)
    parts = rows.reduce("summarise", _summarise_segments, layer, form, splitter.n_segments)
    require_rows(parts is not None, parts is not None and any(parts.items))
    return parts.items


def summarise_block(block: Block, layer: Layer, form: str) -> Summary | None:
    block = block.weighted()
    if not len(block):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        summary = FORMS[form].of(block, layer)
    if not all(np.isfinite(array.sum()) for array in arrays_in(summary)):
        raise overflow()
    return summary


def _summarise_segments(block: Block, layer: Layer, form: str, n_segments: int) -> Parts:
    parts = (block[segments(block) == segment] for segment in range(n_segments))
    return Parts(tuple(summarise_block(part, layer, form) for part in parts))

"""Which solver a fit uses, and whether it fits in memory."""

from dataclasses import dataclass

from daskelm._readout.options import ReadoutOptions
from daskelm._rows.hashing import N_FOLDS
from daskelm._rows.runtime import require_memory, setting

# Beyond this many coefficients, the exact multiclass Hessian costs more than the passes it saves.
_LARGEST_HESSIAN = 2600
# The iterative solvers train a model per fold. With this many rows one fold judges well enough.
_ROWS_FOR_HOLDOUT = 5000
_CURVATURE_BYTES = 2**28
# Beyond this width, a square matrix is too dear to make where row space might do.
LARGEST_SVD = 5000


@dataclass(frozen=True)
class Size:
    """The size of a problem. ``dense_width`` leaves out the columns of H that stay sparse."""

    n_rows: int | None
    n_inputs: int
    width: int
    dense_width: int
    n_outputs: int
    n_seen: int = 0  # rows that cannot be held out

    @property
    def few_rows(self) -> bool:
        return self.n_rows is not None and self.n_rows < self.width

    @property
    def row_bytes(self) -> int:
        """Of H and the rows' inner products."""
        n_rows = self.n_rows or 0
        return 8 * n_rows * (self.dense_width + n_rows)


@dataclass(frozen=True)
class Plan:
    """``form`` is the shape in which tasks return curvature; ``rank`` that of a sketch."""

    solver: str
    form: str
    n_folds: int
    rank: int
    task_bytes: float
    client_bytes: float

    @classmethod
    def of(cls, options: ReadoutOptions, size: Size) -> "Plan":
        choose = _iterative if options.iterative else _summarising
        solver, form, n_folds, rank, summary = choose(options, size)
        # A task holds its block and a summary in the making; one that adds holds several per fold.
        copies = {"gram": 4, "qr": 18}.get(form, 2) + setting("fan-in") * n_folds + 1
        task = 3 * setting("block-bytes") + summary * (1 if form == "rows" else copies)
        weights = 8 * size.dense_width * (min(size.n_inputs, 1024) + 16)
        return cls(solver, form, n_folds, rank, task, weights + (5 + 2 * n_folds) * summary)

    def require_memory(self, size: Size) -> None:
        what = f"A layer of {size.width:,} columns with solver {self.solver!r}"
        remedy = "Use fewer neurons or threads" + (
            "." if self.solver == "apg" else ", or `solver='apg'`, which holds no square matrix."
        )
        require_memory(self.task_bytes, self.client_bytes, what, remedy)


def _summarising(options: ReadoutOptions, size: Size) -> tuple[str, str, int, int, int]:
    """The solver, the form, the folds, the rank, and the bytes of one fold's summary."""
    solver = options.solver
    if solver == "auto":
        unpenalised = options.fixed and options.alpha == 0 and not options.l1_ratio
        if unpenalised and size.width < LARGEST_SVD:
            solver = "qr"
        else:
            solver = "rows" if size.few_rows and not options.neuron_step else "gram"
    n_bytes = size.row_bytes if solver == "rows" else 8 * (size.width + 1 + size.n_outputs) ** 2
    return solver, solver, N_FOLDS if options.validation == "kfold" else 1, 0, n_bytes


def _iterative(options: ReadoutOptions, size: Size) -> tuple[str, str, int, int, int]:
    width, rank = size.width + 1, 0
    n_folds = N_FOLDS if options.validation == "kfold" else 1
    n_blocks = size.n_outputs if options.loss == "log_loss" else 1
    n_matrices = n_blocks * len(options.ratios)
    if options.solver == "apg":
        rank = min(max(_CURVATURE_BYTES // (32 * width * n_matrices * n_folds), 8), 256, width)
        form, n_bytes = "sketch", 8 * width * rank * n_matrices
    elif size.few_rows:
        form, n_bytes = "rows", size.row_bytes * n_matrices
    elif n_blocks == 1 or n_blocks * width <= _LARGEST_HESSIAN:
        form, n_bytes = "full", 8 * width**2 * n_matrices * n_blocks
    else:
        form, n_bytes = "blocks", 8 * width**2 * n_matrices
    if (
        size.n_rows or 0
    ) - size.n_seen >= _ROWS_FOR_HOLDOUT or n_folds * n_bytes > _CURVATURE_BYTES:
        n_folds = 1
    return "apg" if form == "sketch" else "newton", form, n_folds, rank, n_bytes

"""Which solver a fit uses, and whether it fits in memory."""

from dataclasses import dataclass

from daskelm._data.runtime import require_memory, setting
from daskelm._math.hashing import N_FOLDS
from daskelm._training.options import Options

# Beyond this many coefficients, the exact multiclass Hessian costs more than the passes it saves.
_LARGEST_HESSIAN = 2600
# The iterative solvers train a model per fold. With this many rows one fold judges well enough.
_ROWS_FOR_HOLDOUT = 5000
_CURVATURE_BYTES = 2**28


@dataclass(frozen=True)
class Size:
    """The size of a problem. ``dense_width`` leaves out the columns of H that stay sparse."""

    n_rows: int | None
    n_inputs: int
    width: int
    dense_width: int
    n_outputs: int
    n_seen: int = 0  # rows that cannot be held out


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
    def of(cls, options: Options, size: Size) -> "Plan":
        few_rows = size.n_rows is not None and size.n_rows < size.width
        n_folds = N_FOLDS if options.validation == "kfold" else 1
        n_rows, width, rank, matrices = size.n_rows or 0, size.width + 1, 0, 1
        row_bytes = 8 * n_rows * (size.dense_width + n_rows)
        if not options.iterative:
            form = solver = options.solver
            if solver == "auto":
                unpenalised = options.fixed and options.alpha == 0 and not options.l1_ratio
                if options.neuron_step or (unpenalised and width < 5000):
                    form = solver = "qr" if unpenalised else "gram"
                else:
                    form = solver = "rows" if few_rows else "gram"
            summary = row_bytes if form == "rows" else 8 * (width + size.n_outputs) ** 2
        else:
            solver = "apg" if options.solver == "apg" else "newton"
            matrices = size.n_outputs if options.loss == "log_loss" else 1
            if solver == "apg":
                rank = _CURVATURE_BYTES // (32 * width * matrices * n_folds * len(options.ratios))
                form, rank = "sketch", min(max(rank, 8), 256, width)
                summary = 8 * width * rank * matrices
            elif few_rows:
                form, summary = "rows", row_bytes * matrices
            elif matrices == 1 or matrices * width <= _LARGEST_HESSIAN:
                form, summary = "full", 8 * (matrices * width) ** 2
            else:
                form, summary = "blocks", 8 * matrices * width**2
            summary *= len(options.ratios)
            if n_rows - size.n_seen >= _ROWS_FOR_HOLDOUT or n_folds * summary > _CURVATURE_BYTES:
                n_folds = 1
        # A task holds its block, a batch, and its summary in the making; adding holds several.
        working = {"gram": 4, "qr": 18}.get(form, 2) * summary
        task = 3 * setting("block-bytes") + working + (setting("fan-in") + n_folds) * summary
        if n_folds > 1 and form != "rows":
            task += (n_folds - 1) * setting("fan-in") * summary
        drawn = 8 * size.dense_width * (min(size.n_inputs, 1024) + 16)
        client = drawn + (5 + 2 * n_folds) * summary
        return cls(solver, form, n_folds, rank, task / 4 if form == "rows" else task, client)

    def require_memory(self, size: Size) -> None:
        what = f"A layer of {size.width:,} columns with solver {self.solver!r}"
        remedy = "Use fewer neurons" + (
            "." if self.solver == "apg" else ", or solver='apg', which holds no square matrix."
        )
        require_memory(self.task_bytes, self.client_bytes, what, remedy)

"""How large factors may be, and what they will cost."""

from daskelm._data.rows.runtime import affordable_share
from daskelm._terms.dense.readout.solver import Cost, Size, streaming_bytes
from daskelm._terms.factors.kernels import n_sums
from daskelm._terms.factors.sweeps import SUMS_BYTES
from daskelm._terms.factors.tune import FIRST_RANK, WARM_SWEEPS
from daskelm._terms.tiles.budget import USUAL_WEIGHTS, row_bytes

FINAL_SWEEPS = 2  # with the held-out rows
_USUAL_SWEEPS = 12  # before those
_MOST_RANK = 48  # a row's work grows with its square
_WEIGHTS_PER_ROW = 1.25  # more than about one cannot be learned
# In float64, the size of the model: entries and variances, of the best state and of the latest.
_SOLVER_VECTORS, _TASK_VECTORS = 6, 2


def most_rank(n_vectors: int, n_rows: int) -> int:
    """What the rows support and the memory holds; zero if that is no vector at all."""
    weights = min(max(USUAL_WEIGHTS, _WEIGHTS_PER_ROW * n_rows), (1 + _MOST_RANK) * n_vectors)
    weights *= affordable_share(8 * _TASK_VECTORS * weights, 8 * _SOLVER_VECTORS * weights)
    return max(int(weights / max(n_vectors, 1)) - 1, 0)


def factor_cost(size: Size, levels: list[int], paired: bool) -> Cost:
    """If columns of so many ``levels`` do get factors, which only the fit can tell."""
    n_rows, n_vectors = size.n_rows or 1, sum(levels) * size.n_outputs
    width = 1 + paired * min(FIRST_RANK, most_rank(n_vectors, n_rows))
    sums = [8 * count * size.n_outputs * n_sums(width) for count in levels]
    n_sweeps = (WARM_SWEEPS + _USUAL_SWEEPS if paired else WARM_SWEEPS) + FINAL_SWEEPS
    n_passes = n_sweeps * sum(-(-own // SUMS_BYTES) for own in sums)
    task_sums = 2 * min(max(sums), SUMS_BYTES)
    return Cost(
        passes=1 + n_passes,
        products=n_sweeps * len(levels) * size.n_outputs * n_sums(width),
        task_bytes=streaming_bytes() + task_sums + 8 * _TASK_VECTORS * width * n_vectors,
        client_bytes=task_sums + 8 * _SOLVER_VECTORS * width * n_vectors,
        coded_passes=n_passes,
        look_ups=n_sweeps * len(levels) ** 2 * size.n_outputs * width,
        temporary_bytes=n_rows * (row_bytes(len(levels), size.n_outputs) + 16 * size.n_outputs),
    )

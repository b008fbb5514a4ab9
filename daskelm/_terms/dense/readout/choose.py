"""The choice of a solver for the read-out, which is the linear map from the hidden layer."""

from daskelm._data.split.splitters import KFold, Splitter
from daskelm._terms.dense.readout.elastic import ElasticNet
from daskelm._terms.dense.readout.iterative import DistributedAPG, Newton
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Size, Solver
from daskelm._terms.dense.ridge.ridge import Ridge

# The first of these that supports a problem is the quickest for it, or is the one that was named.
_SOLVERS: tuple[type[Solver], ...] = (Ridge, ElasticNet, DistributedAPG, Newton)


def choose_solver(options: ReadoutOptions, size: Size, splitter: Splitter | None = None) -> Solver:
    """Return the solver for a read-out, or raise an error if it would not fit in memory.

    The ``splitter`` is used only if the options call for folds. By default it makes five.
    """
    splitter = (splitter or KFold()) if options.validation == "kfold" else None
    solver_class = next(kind for kind in _SOLVERS if kind.supports(options, splitter))
    solver = solver_class(options, size, splitter)
    solver.require_memory()
    return solver

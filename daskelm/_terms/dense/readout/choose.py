"""Which solver a fit uses."""

from daskelm._data.split.splitters import KFold, Splitter
from daskelm._terms.dense.readout.elastic import ElasticNet
from daskelm._terms.dense.readout.iterative import Apg, Newton
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Size, Solver
from daskelm._terms.dense.ridge.ridge import Ridge

_SOLVERS: tuple[type[Solver], ...] = (Ridge, ElasticNet, Apg, Newton)  # the quickest first


def choose_solver(options: ReadoutOptions, size: Size, splitter: Splitter | None = None) -> Solver:
    """The solver for a problem, which must fit in memory. Five folds are the default splitter."""
    splitter = (splitter or KFold()) if options.validation == "kfold" else None
    solver = next(kind for kind in _SOLVERS if kind.supports(options, splitter))(
        options, size, splitter
    )
    solver.require_memory()
    return solver

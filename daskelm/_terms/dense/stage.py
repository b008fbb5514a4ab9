"""The first stage of every fit: building the hidden layer and solving its read-out.

A model's score is a sum of *terms*. The first is the dense term, a linear *read-out* of the hidden
layer's output H. Alone, it is a *plain* Extreme Learning Machine (ELM), whose solver chooses the
penalty by its own validation and minimises the loss exactly. Where *sparse* terms follow, whose
weights each act on few rows, the read-out is only a *start*: a quick ridge regression, made by
`RidgeStart`.

The *scan* is the first pass over the table. It keeps two random samples: ``inputs``, without
targets, and ``examples``, with them. To *shape* a layer is to adapt its neurons to the examples'
targets. *Working targets* are the targets transformed so that least squares on them comes near to
minimising the loss. A *splitter* divides the rows into *segments*, such as folds, for validation.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import MAX_DENSIFIED_COLUMNS
from daskelm._data.offsets import without_base
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.rows import Rows
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import InterleavedPeriods, KFold, Splitter
from daskelm._data.table import TrainingTable
from daskelm._math.losses.base import Loss
from daskelm._terms.cost import Cost
from daskelm._terms.dense.builders import FrozenBuilder, LayerBuilder
from daskelm._terms.dense.hidden_layer import Features, Layer
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions
from daskelm._terms.dense.readout.elastic_net import ElasticNet
from daskelm._terms.dense.readout.newton_apg import DistributedAPG, Newton
from daskelm._terms.dense.readout.solver import ProblemSize, Readout, Solver
from daskelm._terms.dense.ridge.ridge import Ridge
from daskelm._terms.dense.ridge.spectrum import decompose
from daskelm._terms.dense.start import RidgeStart, summarised_share
from daskelm._terms.dense.term import Dense
from daskelm._terms.dense.trials import WorkingTargets, trial_layer
from daskelm._terms.rows import SplitRows, TrainingRows
from daskelm._terms.stage import TableFacts

# This is the measured time to shape a layer on a full sample. Its unit is the time to make one
# entry of H.
_SHAPING_WORK = 5e8


def least_size(table: TrainingTable, options: LayerOptions) -> ProblemSize:
    """Return the least size that the problem can have, before its layer is built.

    ``width`` counts all columns of H, and ``dense_width`` leaves out inputs that may stay sparse.
    """
    n_inputs = table.columns.width
    width = options.n_neurons + (n_inputs if options.include_linear else 0)
    sample = table.scan.inputs if table.scan else None
    may_stay_sparse = n_inputs > MAX_DENSIFIED_COLUMNS and (not sample or sp.issparse(sample.X))
    dense_width = options.n_neurons if may_stay_sparse else width
    if table.n_rows is None:  # The rows may yet be few, and then wide inputs are no obstacle.
        width = dense_width
    return ProblemSize(table.n_rows, n_inputs, width, dense_width, table.n_outputs)


def size_of(table: TrainingTable, features: Features) -> ProblemSize:
    """Return the size of the problem, once its layer is built."""
    layer, shaping_rows = features.layer, features.shaping_rows
    return ProblemSize(
        n_rows=table.n_rows,
        n_inputs=layer.inputs.width,
        width=layer.width,
        dense_width=layer.dense_width,
        n_outputs=table.n_outputs,
        n_shaping_rows=len(shaping_rows.keys) if shaping_rows else 0,
    )


@dataclass(frozen=True)
class DenseStage:
    """How the dense term of one fit is made. ``seed`` is the hidden layer's random seed."""

    builder: LayerBuilder
    options: ReadoutOptions
    seed: int

    def plain_cost(self, size: ProblemSize, splitter: Splitter | None) -> Cost:
        """Return the cost of a plain ELM. Raises an error if no solver fits in memory."""
        cost = choose_solver(self.options, size, splitter).cost
        return replace(cost, sample_work=self._shaping_work)

    def start_cost(self, size: ProblemSize, splitter: Splitter | None, table: TableFacts) -> Cost:
        """Return the cost of a start, which is solved from a random ``share`` of the rows.

        It takes a pass only if that exceeds ``table.shares.training``, the share in the client's
        memory. It takes another if it is solved again with the validation rows added.
        """
        options = ReadoutOptions(alpha=1.0)
        cost = Ridge(options, size, splitter).cost
        share = summarised_share(size.width, table.shares.n_training)
        passes = 0
        if not table.shares.in_memory and share > table.shares.training:
            passes = 2 if table.is_solved_again else 1
        products = share * cost.products
        return replace(cost, passes=passes, products=products, sample_work=self._shaping_work)

    @property
    def _shaping_work(self) -> float:
        return _SHAPING_WORK if self.builder.n_examples else 0

    def working_targets(self, table: TrainingTable, sample: Block) -> WorkingTargets:
        """Return the working targets for a table, fitted to a ``sample`` of its rows as numbers.

        They may need a small fit. That uses a random layer, unless the user gave a fitted one.
        """

        def make_layer(columns: Columns) -> Layer:
            if isinstance(self.builder, FrozenBuilder):
                return self.builder.features.layer
            return trial_layer(table, columns, self.seed)

        loss = self.options.objective
        return WorkingTargets.fit(sample, loss, table.columns, make_layer)

    def build_layer(
        self, table: TrainingTable, roles: Roles, targets: WorkingTargets | None
    ) -> Features:
        """Draw the hidden layer, or shape it on examples that ``roles`` keeps from validating."""
        scan = table.scan
        if scan and self.builder.n_examples:
            examples = table.examples
            if targets and not table.classes:
                working = targets(table.numeric_examples)
                examples = examples.with_fields(
                    working_target=working.y, sample_weight=working.weights
                )
            scan = replace(scan, examples=roles.shaping_sample(examples))
        return self.builder.build(scan, table.columns, table.classes)

    def fit_plain(
        self,
        features: Features,
        rows: Rows,
        size: ProblemSize,
        splitter: Splitter | None,
        loss: Loss,
    ) -> Dense:
        """Return the plain ELM of these rows, with its penalty chosen."""
        if loss.quadratic:  # The solvers of squared loss need any offsets taken off the targets.
            rows = rows.apply(without_base, loss)
        solver = choose_solver(replace(self.options, fitted_loss=loss), size, splitter)
        return Dense(features, solver.fit(rows, features.layer).require_finite())

    def fit_start(
        self,
        features: Features,
        targets: WorkingTargets,
        rows: SplitRows,
        splitter: Splitter,
        table: TableFacts,
    ) -> Dense:
        """Return the start of a fit with sparse terms, solved on the training rows."""
        layer = features.layer
        start = RidgeStart(
            layer,
            targets,
            form="rows" if table.n_rows < layer.width else "gram",
            n_segments=splitter.n_segments,
            # Where rows are dependent, a training row's score leaves out its whole segment. But not
            # if segments are short periods: an input that occurs in only one period would give wild
            # scores there, which sparse terms would learn to undo. Nor can neurons recognise a
            # period, as they can a group.
            by_segment=splitter.dependent and not isinstance(splitter, InterleavedPeriods),
        )
        start, choice, left_out = start.choose(
            rows.training,
            rows.validation,
            options=self.options,
            criterion=splitter.criterion,
            has_few_events=table.has_few_events,
        )
        readout = Readout(np.empty(0), np.empty(0), choice, solver=start.form, width=layer.width)
        return Dense(features, readout, start=start).with_left_out(left_out)


def as_plain_ridge(dense: Dense, rows: TrainingRows) -> Dense:
    """Return a start under squared loss as ridge on all rows, which can be merged and updated."""
    assert dense.start
    summary = total(*dense.start.summaries(rows, all_rows=True))
    coef, intercept = decompose(summary).readout(dense.readout.choice.alpha)
    readout = replace(dense.readout, coef=coef, intercept=intercept, summary=summary)
    return Dense(dense.features, readout)


def choose_solver(
    options: ReadoutOptions, size: ProblemSize, splitter: Splitter | None = None
) -> Solver:
    """Return the solver for a read-out, or raise an error if it would not fit in memory.

    The ``splitter`` is used only if the options call for folds. By default it makes five.
    """
    splitter = (splitter or KFold()) if options.validation == "kfold" else None
    solver_class: type[Solver] = Ridge
    if options.iterative:
        solver_class = DistributedAPG if options.solver == "apg" else Newton
    elif options.l1_ratios.any() or type(splitter) is KFold:
        solver_class = ElasticNet
    solver = solver_class(options, size, splitter)
    solver.require_memory()
    return solver

"""What a fit will do, what it leaves out and why, and what it will cost.

A plan is plain data, and making one takes no pass over the rows. It is made once before the *scan*,
the first pass, to refuse what cannot work, and again from the scan's statistics and sample. The fit
and the dry run follow the same plan.

A model is a sum of *terms*. The *dense* one is a hidden layer with its read-out, and is *shaped* if
its neurons are adapted to the targets, or *frozen* if they come from an earlier fit. *Sparse* terms
may follow, which look their weights up: above all *tiles*, the cells of grids called *tilings*.
*Events* are the rows whose target is not the commonest one. The table's ``examples`` are the scan's
sample. A *splitter* divides the rows for validation, and *fold keys* are hashes of the rows'
content, by which copies of a row share a fold.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from daskelm._data.rows.runtime import require_memory
from daskelm._data.scan.scan import sample_bytes
from daskelm._data.split.duplicates import FoldKeys
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import (
    N_FOLDS,
    DuplicateKFold,
    EvalSetSplit,
    ForwardSplit,
    GroupKFold,
    Holdout,
    InterleavedPeriods,
    KFold,
    Splitter,
)
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._errors import UserError
from daskelm._fit.forecast.timing import Timing
from daskelm._fit.settings import Settings, without_tiles
from daskelm._math.arrays import Floats
from daskelm._math.losses.logistic import best_class
from daskelm._math.losses.regression import Huber
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.dense.builders import (
    AutomaticBuilder,
    FrozenBuilder,
    LinearBuilder,
    layer_builder,
)
from daskelm._terms.dense.builders.adaptive import ADAPTIVE_ROWS
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import ProblemSize
from daskelm._terms.dense.stage import DenseStage, choose_solver, least_size
from daskelm._terms.dense.trials import MAX_TRIAL_INPUTS, trial_layer
from daskelm._terms.registry import STAGES
from daskelm._terms.rows import MAX_VALIDATION_ROWS, SampleShares, values_per_row
from daskelm._terms.stage import Stage, TableFacts, is_sure_gain

# Sparse terms serve up to this many outputs. With more, a tiling's share of the weights that a
# model can afford would be only a few dozen.
MAX_OUTPUTS = 100
MIN_ROWS = 250  # With fewer, the validation rows cannot tell whether a sparse term helps.
# Choosing tilings by whole folds is less precise, and pays only with this share of duplicate rows.
MANY_DUPLICATES = 0.2
# If the validation rows are a smaller share of all rows, learning them too would lower the error by
# under 0.2%, which is not worth solving the terms again.
_NEGLIGIBLE_SHARE = 0.025
# A sample is held several times: two partial ones are joined and trimmed, and later it is kept both
# as given and as numbers.
_SAMPLE_COPIES = 4

# These bound the trial of whether a table with few events needs neurons.
_MAX_OTHER_ROWS = 3000  # beside the events; more would add next to nothing
_NEURON_SCALES = 0.3, 1.0  # A smaller one is a stronger penalty, relative to the linear inputs'.


@dataclass(frozen=True)
class Plan:
    """The steps of one fit.

    Attributes
    ----------
    settings
        What the user asked for, with the loss that the fit has settled on.
    dense, stages
        How the dense term is made, and a `Stage` for each sparse term that may follow. A stage
        chooses its term's structure, or drops the term.
    skipped
        By name, the terms that were left to our choice and will not be tried, each with the reason.
    roles
        Which rows train and which validate.
    table, size
        What the stages know of the table, and the least size of the dense problem.
    n_examples
        How many rows the scan samples, or zero for the usual number.
    timing
        For a fit with a time, its time axis and its series.
    """

    settings: Settings
    dense: DenseStage
    stages: tuple[Stage, ...]
    skipped: dict[str, str]
    roles: Roles
    table: TableFacts
    size: ProblemSize
    n_examples: int
    timing: Timing | None

    @property
    def cost(self) -> Cost:
        """The cost of all that follows the scan, and the memory of the scan's sample."""
        table, splitter = self.table, self.roles.splitter
        sample = _SAMPLE_COPIES * sample_bytes(
            self.n_examples, self.size.n_rows, table.columns.count
        )
        cost = Cost(task_bytes=streaming_bytes() + sample, client_bytes=sample)
        if self.stages:  # One pass draws the training and the validation rows for them.
            cost += Cost(passes=1, client_bytes=_SAMPLE_COPIES * table.shares.n_bytes)
            cost += self.dense.start_cost(self.size, splitter, table)
        else:
            cost += self.dense.plain_cost(self.size, splitter)
        for stage in self.stages:
            cost += stage.cost(table)
        for last, stage in pairwise(self.stages):
            if stage.may_precede_last(table):  # Swapping the two runs the earlier stage again.
                cost += replace(last.cost(table), client_bytes=0, temporary_bytes=0)
        return cost + self.timing.cost if self.timing else cost

    @property
    def solver(self) -> str:
        """The name of the solver that will do most of the work."""
        for stage in self.stages:
            if name := stage.solver(self.table):
                return name
        return choose_solver(self.dense.options, self.size, self.roles.splitter).name


def make_plan(
    table: TrainingTable,
    settings: Settings,
    seed: int,
    layer_seed: int,
    frozen: Features | None,
    timing: Timing | None = None,
) -> Plan:
    """Return the plan for what is known of the table. Raises an error if it exceeds the memory.

    ``seed`` decides the folds, and ``layer_seed`` the hidden layer and the scan's sample.
    ``frozen`` is a hidden layer from another fit, which this one uses as it is.
    """
    obstacle = obstacle_to_sparse_terms(table, settings)
    is_sparse = settings.wants_sparse_terms and not obstacle
    is_linear = (
        settings.hidden == "auto"
        and not settings.constrained
        and _needs_no_neurons(table, layer_seed)
    )
    splitter = fold_keys = None
    if table.columns_are_fitted:  # These choices wait for the scan.
        if not (is_sparse or is_linear):
            settings = without_tiles(settings)
        splitter = _splitter(table, settings, is_sparse, timing, seed)
        fold_keys = _fold_keys(table, splitter, settings.readout, seed)
    # With many copies of rows, whole folds of them choose the penalty and the terms.
    has_copies = table.repeats.share >= MANY_DUPLICATES if is_sparse else table.repeats.many_copies
    if fold_keys and has_copies and not isinstance(splitter, GroupKFold):
        splitter = DuplicateKFold(seed=seed, single=is_sparse)
    roles = Roles(splitter, seed, bool(frozen), fold_keys)

    options = settings.readout
    if splitter and (table.dependence_given or isinstance(splitter, DuplicateKFold)):
        options = replace(options, criterion="kfold")
    facts = _facts(table, settings, roles, is_sparse, timing)
    # Under a weak penalty, a time and a column that nearly equals it get huge weights that cancel.
    # They fail to cancel in a later row, whose time is moved back into the training range unless it
    # is among `columns.trends`.
    columns = table.columns
    times = {column for column, encoder in columns.encoders.items() if encoder.kind == "timestamp"}
    # The best model is the default one, which unlike a plain ELM may have further terms.
    if settings.is_best_model and (facts.rows_are_dependent or times.difference(columns.trends)):
        options = replace(options, avoids_weak_penalties=True)
    builder = layer_builder(settings.layer, layer_seed)
    if frozen:
        builder = FrozenBuilder(frozen)
    elif is_linear:
        builder = LinearBuilder(settings.layer, layer_seed)
    elif settings.hidden == "auto":
        builder = AutomaticBuilder(settings.layer, layer_seed, is_sparse)
    n_examples = ADAPTIVE_ROWS if is_sparse else builder.n_examples
    # In these fits only part of the sample validates, or the sample has further uses.
    has_one_split = options.iterative and options.validation
    if table.rows.metadata or has_one_split or isinstance(options.objective, Huber):
        n_examples = n_examples or 4 * VALIDATION_ROWS
    plan = Plan(
        settings,
        dense=DenseStage(builder, options, layer_seed),
        stages=STAGES if is_sparse else (),
        skipped={stage.name: obstacle for stage in STAGES if stage.is_usual} if obstacle else {},
        roles=roles,
        table=facts,
        size=least_size(table, settings.layer),
        n_examples=n_examples,
        timing=timing,
    )
    cost = plan.cost
    require_memory(
        cost.task_bytes,
        cost.client_bytes,
        f"A fit of {plan.size.width:,} columns",
        "Use fewer neurons, threads or `tilings`.",
    )
    return plan


def obstacle_to_sparse_terms(table: TrainingTable, settings: Settings) -> str | None:
    """Return why sparse terms, if they were left to our choice, are not tried."""
    if settings.constrained:  # Only tiles may read a column with a monotone constraint.
        return None
    if settings.tilings != "auto":
        if settings.tilings and table.n_outputs > MAX_OUTPUTS:
            raise UserError(
                f"Tiles serve up to {MAX_OUTPUTS} classes or targets, not {table.n_outputs}.",
                "Use `tilings=0`.",
            )
        return None
    if table.n_outputs > MAX_OUTPUTS:
        return f"there are over {MAX_OUTPUTS} classes or targets"
    if table.n_rows is not None and table.n_rows < MIN_ROWS:
        return f"there are fewer than {MIN_ROWS} rows"
    if table.has_few_events:
        return "too few rows differ from the commonest target"
    return None


def _splitter(
    table: TrainingTable, settings: Settings, is_sparse: bool, timing: Timing | None, seed: int
) -> Splitter | None:
    """Return how rows are divided for validation, or ``None`` to leave out each row in turn."""
    if table.rows.eval_set:
        return EvalSetSplit()
    if table.dependence_given:  # The user gave groups or a time.
        sample = table.examples.block
        splitter: Splitter
        if sample.groups is not None:
            splitter = GroupKFold.of(sample, seed)
        elif timing and is_sparse:
            return InterleavedPeriods.of(
                table.numeric_examples, timing.shortest_period, timing.last_break
            )
        else:
            splitter = ForwardSplit(starts=timing.cuts) if timing else ForwardSplit.of(sample)
        # Shaping a layer or tilings on one split's training rows spoils the other splits.
        is_shaped = settings.layer.weights == "adaptive" and settings.hidden != "frozen"
        return splitter.first_split_only() if is_sparse or is_shaped else splitter
    if is_sparse:
        return Holdout(seed=seed, period=max((table.n_rows or 0) // MAX_VALIDATION_ROWS, N_FOLDS))
    return KFold(seed=seed) if settings.readout.validation == "kfold" else None


def _fold_keys(
    table: TrainingTable, splitter: Splitter | None, options: ReadoutOptions, seed: int
) -> FoldKeys | None:
    """Return keys by which copies of a row share a fold, or ``None`` for folds by position."""
    repeats = table.repeats
    # Rows that coincide by chance, as in a table of a few categories, are no copies.
    if table.scan is None or table.scan.pairs is None or repeats.coincide:
        return None
    # Leaving one row out would leave its copies in, so folds replace it if that choice is ours.
    is_our_choice = options.validation == "loo" and options.criterion == "auto"
    needs_folds = not splitter and is_our_choice and not options.neuron_step and repeats.many_copies
    if not (needs_folds or isinstance(splitter, KFold | Holdout | GroupKFold)):
        return None
    sample = table.numeric_examples
    strata = best_class(sample.y) if table.classes else sample.y[:, 0]
    return FoldKeys.of(sample, table.examples.repeats, strata, seed, repeats.several_targets)


def _facts(
    table: TrainingTable, settings: Settings, roles: Roles, is_sparse: bool, timing: Timing | None
) -> TableFacts:
    """Return what the stages may know, with the rows of each role estimated from the sample."""
    n_rows = table.n_rows or 1
    examples = table.numeric_examples if is_sparse and table.has_examples else None
    n_held_out = min(n_rows / N_FOLDS, MAX_VALIDATION_ROWS)
    if examples is not None and roles.splitter:
        n_held_out = n_rows * roles.is_validation_row(roles.with_fold_keys(examples)).mean()
    shares = SampleShares.of(
        n_training=n_rows - n_held_out,
        n_validation=(table.eval_set and table.eval_set.n_rows) or n_held_out,
        n_values=table.columns.count if examples is None else values_per_row(examples),
        n_outputs=table.n_outputs,
    )
    return TableFacts(
        table.columns,
        n_rows,
        table.n_outputs,
        examples,
        shares,
        has_log_link=settings.readout.objective.has_log_link,
        n_tilings=None if settings.tilings in ("auto", 0) else int(settings.tilings),
        is_automatic=settings.tilings == "auto",
        has_few_events=is_sparse and table.has_few_events,
        rows_are_dependent=roles.dependent and (timing is None or timing.shows_dependence),
        holds_out_copies=bool(roles.fold_keys) and table.repeats.many_copies,
        is_solved_again=n_held_out >= _NEGLIGIBLE_SHARE * n_rows,
    )


def _needs_no_neurons(table: TrainingTable, seed: int) -> bool:
    """Return whether the table has two classes, one of them rare, and log odds that look linear.

    A few dozen events are too few to shape a hidden layer, and any neurons add to the variance. So
    the default model is then linear, unless cross-validation is sure that neurons help.
    """
    if not (table.classes and table.n_outputs == 1 and table.has_few_events):
        return False
    if table.columns.count > MAX_TRIAL_INPUTS:
        return False
    # The commands seldom need these imports, which are slow.
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    sample = table.numeric_examples
    is_event = (sample.y[:, 0] > 0) == (np.mean(sample.y > 0) < 0.5)
    if is_event.sum() < N_FOLDS:
        return True
    rows = np.r_[np.flatnonzero(is_event), np.flatnonzero(~is_event)[:_MAX_OTHER_ROWS]]
    is_event, folds = is_event[rows], PredefinedSplit(np.arange(len(rows)) % N_FOLDS)
    layer = trial_layer(table, table.columns, seed)
    H = layer(sample.X[rows]).toarray()

    def held_out_losses(features: Floats) -> Floats:
        model = LogisticRegression(solver="newton-cholesky")
        scores = cross_val_predict(model, features, is_event, cv=folds, method="decision_function")
        return np.logaddexp(0, np.where(is_event, -scores, scores))

    linear, neurons = np.hsplit(H, [layer.n_linear])
    linear = linear[:, :MAX_TRIAL_INPUTS]  # The rest are indicators, which would only take time.
    linear_losses = held_out_losses(linear)
    return not any(
        is_sure_gain(linear_losses - held_out_losses(np.hstack([linear, scale * neurons])))
        for scale in _NEURON_SCALES
    )

"""Fitting a model's terms one after another, each to what the earlier ones leave.

A model's *score*, its output before the inverse link function, is a sum of *terms*. The *dense*
term is a hidden layer with its linear read-out. *Sparse* terms may follow, which look up their
weights by a row's bins and categories. A *stage* chooses the structure of one sparse term, and to
*solve* a term is to fit its weights. A stage returns an `Addition`: the term and a *blend*, which
is the share of their score that the earlier terms keep.

With sparse terms, every term is first fitted without the validation rows, which then measure the
errors of the whole model. Last, `solve_again` gives the terms those rows too.

A `Block` holds some rows, whose ``base`` is their score so far, with any offsets. The table's
``scan`` has the statistics from a first pass over the rows, and its ``examples`` are a random
sample from that pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskelm._data.codes.axes import fit_axes
from daskelm._data.codes.coded import Coded
from daskelm._data.codes.identifiers import as_new_identifiers, with_identifiers
from daskelm._data.columns.targets import Classes
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable
from daskelm._fit.intercept import shifts_for_new_rows
from daskelm._fit.plan import Plan
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._math.losses.regression import Huber
from daskelm._terms.base import ZERO_PRIOR, Prior, Term
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.stage import as_plain_ridge, size_of
from daskelm._terms.dense.term import Dense, dense_of, shifted
from daskelm._terms.dense.trials import WorkingTargets
from daskelm._terms.dense.validation import validate_plain_elm
from daskelm._terms.rows import (
    RowsInMemory,
    TrainingRows,
    plus_scores,
    plus_term_on_threads,
    plus_terms,
    split_rows,
)
from daskelm._terms.stage import (
    Addition,
    Blend,
    LossComparison,
    Stage,
    StageData,
)

_ALIKE = 2  # Targets whose sizes lie within this ratio are left as they are.


@dataclass(frozen=True)
class TargetScales:
    """The ``sizes``, of shape (n_outputs,), by which targets are divided, or ``None``.

    Several targets share a penalty and the sparse terms' structure, and so are brought to one
    scale. Terms are solved for the divided targets, in a fit and in every update, and are then
    multiplied back. So a model always predicts in the targets' own units.

    With a ``log_link``, multiplying the predictions means adding to the scores.
    """

    sizes: Floats | None = None
    log_link: bool = False

    @classmethod
    def of(cls, sizes: Floats, options: ReadoutOptions) -> "TargetScales":
        """Return the scales for targets of these typical sizes, which are zero for constants."""
        # A penalty that the user gave must keep its meaning. Only a ridge penalty means the same in
        # any units of the targets.
        is_ridge = options.objective.quadratic and not options.l1_ratios.any()
        if options.alphas is not None and not is_ridge:
            return cls()
        nonzero = sizes[sizes > 0]
        if (nonzero <= _ALIKE * nonzero.min(initial=np.inf)).all():
            return cls()
        # The mean square stays as it was, and so does the size of the reported losses.
        sizes = np.where(sizes > 0, sizes / np.sqrt(np.mean(nonzero**2)), 1)
        return cls(sizes, options.objective.has_log_link)

    @property
    def inverse(self) -> "TargetScales":
        return self if self.sizes is None else replace(self, sizes=1 / self.sizes)

    def divided(self, block: Block) -> Block:
        """Return the block with its targets divided, and without a log link its ``base`` too."""
        if self.sizes is None:
            return block
        if block.base is not None and not self.log_link:
            block = replace(block, base=block.base / self.sizes)
        return replace(block, y=block.y / self.sizes)

    def multiplied_scores(self, scores: Floats) -> Floats:
        if self.sizes is None:
            return scores
        return scores + np.log(self.sizes) if self.log_link else scores * self.sizes

    def multiplied(self, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Return the terms whose predictions are those of these terms times the sizes."""
        if self.sizes is None:
            return tuple(terms)
        if self.log_link:
            return shifted(terms, np.log(self.sizes))
        return tuple(term.scaled(self.sizes) for term in terms)


@dataclass(frozen=True)
class FittedTerms:
    """The terms of a fit, in the targets' own units, and how they came about.

    Attributes
    ----------
    loss
        The loss that they minimise, with Huber's threshold set.
    validation
        Rows with scores from terms that were not trained on them.
    skipped
        By name, the terms that were tried and dropped, each with the reason.
    validated_terms
        With sparse terms, the terms as they were before they learned the validation rows.
    additions, rows
        With sparse terms, what `solve_again` needs for a forecast's backtest, which refits the
        terms on earlier rows. Both are for the targets as divided by the ``scales``.
    has_matched_total
        Whether the intercepts have been moved, so that new rows get the right total.
    """

    terms: tuple[Term, ...]
    loss: Loss
    scales: TargetScales
    validation: Validation | None
    skipped: dict[str, str] = field(default_factory=dict)
    additions: tuple[Addition, ...] = ()
    rows: TrainingRows | None = None
    validated_terms: tuple[Term, ...] = ()
    has_matched_total: bool = False


def fit_terms(table: TrainingTable, plan: Plan) -> FittedTerms:
    """Build the hidden layer, and fit the dense term alone or with the plan's sparse terms."""
    options, scales = plan.dense.options, TargetScales()
    loss, targets = options.objective, None
    # With a frozen layer the targets stay as they are, so that models of other rows can be merged.
    if not plan.roles.frozen and (moments := table.scan and table.scan.targets):
        scales = TargetScales.of(moments.mean if loss.has_log_link else moments.deviation, options)
    if plan.stages or plan.settings.has_offset or isinstance(loss, Huber):
        # Least squares on these working targets gives about the fit that the real loss would.
        targets = plan.dense.working_targets(table, scales.divided(table.numeric_examples))
        loss = targets.loss
    features = plan.dense.build_layer(table, plan.roles, targets)
    rows = table.numeric_rows(plan.roles, features.shaping_rows, features.layer.dtype)
    rows = rows.apply(scales.divided)
    all_rows = TrainingRows(
        blocks=rows,
        n_rows=table.n_rows or 0,
        sample_blocks=RowsInMemory(list),  # No row is in memory yet.
        sample_share=0.0,
        columns=table.columns,
        loss=loss,
        seed=plan.roles.seed,
        max_iter=options.max_iter,
        tol=options.tol,
        series=plan.timing.series if plan.timing else (),
    )
    if plan.stages:
        assert targets
        return _fit_with_sparse_terms(table, plan, features, targets, all_rows, scales)

    size = size_of(table, features)
    dense = plan.dense.fit_plain(features, rows, size, plan.roles.splitter, loss)
    # The "best model" is any but a plain ELM. Its updates need a prior for the dense weights.
    if plan.settings.is_best_model and table.has_examples:
        sample = scales.divided(table.numeric_examples.weighted())
        # The sample's rows are distinct, and each has the weight of all its duplicates.
        n_rows = all_rows.n_rows / table.examples.repeats.mean()
        dense = _updatable(dense, replace(all_rows.with_rows(sample), n_rows=n_rows), plan)
    terms = scales.multiplied([dense])
    has_exposure = plan.settings.exposure is not None
    validation = validate_plain_elm(
        features, dense_of(terms).readout, loss, table, plan.roles, has_exposure
    )
    return FittedTerms(terms, loss, scales, validation)


def _fit_with_sparse_terms(
    table: TrainingTable,
    plan: Plan,
    features: Features,
    targets: WorkingTargets,
    all_rows: TrainingRows,
    scales: TargetScales,
) -> FittedTerms:
    """Start with ridge, let each stage add its term, and solve them all with all the rows."""
    splitter, loss = plan.roles.splitter, targets.loss
    assert splitter
    split = split_rows(all_rows, splitter, plan.table.shares)
    dense = plan.dense.fit_start(features, targets, split, splitter, plan.table)

    # An axis is one way to turn a column into the whole numbers by which sparse terms look up
    # weights. Columns of identifiers get a further axis, which may take a pass to count their
    # values.
    columns, examples = features.columns, table.numeric_examples
    axes = fit_axes(columns, examples.X, dense.relevance(unit_length=True))
    axes = with_identifiers(axes, columns, examples, split.final.blocks, plan.table.n_rows)
    sample, held_out = split.training.sample, split.validation
    if plan.roles.dependent:
        held_out = as_new_identifiers(held_out, split.training.blocks, axes)
    data = StageData(
        table=replace(plan.table, columns=columns),
        training=split.training.plus(dense),
        validation=plus_term_on_threads(held_out, dense),
        axes=axes,
        sample_X=sample.X,
        constant=loss.best_constant(sample.base, sample.y, sample.weights),
    )
    of_dense = data
    additions, data = _choose_terms(plan.stages, data)
    usual = [stage for stage in plan.stages if stage.is_usual and stage not in additions]
    skipped = {stage.name: "validation showed no gain" for stage in usual}
    steps = Addition(dense), *additions.values()
    terms: tuple[Term, ...] = ()
    for step in steps:
        terms = (*_blended(terms, Blend(step.blend, data.constant)), step.term)
    shifts = np.zeros(table.n_outputs)
    if additions and not (loss.has_identity_link or plan.timing):
        shifts = shifts_for_new_rows(of_dense, data.validation, _clusters(data.validation, plan))
    validation = _validation(plus_scores(data.validation, shifts), table, plan, scales)
    del data, of_dense  # They hold the scores of all sampled rows.
    validated = scales.multiplied([term.for_prediction() for term in shifted(terms, shifts)])

    # The validation rows have served, and the terms now learn them too.
    if len(terms) == 1 and loss.quadratic and not plan.timing:
        terms = (as_plain_ridge(dense, split.final),)
    elif steps[-1].memorises and columns.words:
        terms = solve_again(steps[:-1], split.final, ZERO_PRIOR)
        # In a prediction, a known text's score has seen the text. Only the rest is to be memorised.
        as_predicted = replace(table, columns=columns.with_final_words(), eval_set=None)
        blocks = as_predicted.numeric_rows(plan.roles).apply(scales.divided).apply(Block.weighted)
        rows = replace(all_rows, blocks=blocks).apply(plus_terms, terms)
        terms += (steps[-1].term.solve(rows, ZERO_PRIOR),)
    elif plan.table.is_solved_again or steps[-1].memorises:
        terms = solve_again(steps, split.final, ZERO_PRIOR)
    # In an update, some term must be able to follow a change that all rows share.
    if not any(term.follows_common_changes for term in terms):
        rows = split.final.apply(plus_terms, terms[1:])
        terms = (_updatable(dense_of(terms), rows, plan), *terms[1:])
    terms = scales.multiplied(shifted(terms, shifts))
    return FittedTerms(
        terms, loss, scales, validation, skipped, steps, split.final, validated, any(shifts)
    )


def _choose_terms(
    stages: Sequence[Stage], data: StageData
) -> tuple[dict[Stage, Addition], StageData]:
    """Return the terms that help, in their order, and the rows with those terms' scores added.

    A term that ``precedes_last`` goes before the latest term, which is then chosen again on top of
    it. It is kept only if that lowers the validation loss.
    """
    additions: dict[Stage, Addition] = {}
    for stage in stages:
        addition = stage.choose(data)
        if addition is None:
            continue
        if not (addition.precedes_last and data.without_last_term):
            additions[stage], data = addition, _with_term(data, addition)
            continue
        last_stage = next(reversed(additions))
        again, reordered = _choose_terms([last_stage], _with_term(data.without_last_term, addition))
        comparison = LossComparison(Coded.of(data.validation, ()), data.training.loss)
        is_better = comparison.is_better(reordered.validation.base.T, data.validation.base.T)
        # A blend of zero would leave nothing of the term that came first.
        if is_better and all(later.blend for later in again.values()):
            del additions[last_stage]
            additions, data = additions | {stage: addition} | again, reordered
    return additions, data


def _with_term(data: StageData, addition: Addition) -> StageData:
    """Return the rows with their ``base`` blended, and the term's scores added to it."""
    blend, term = Blend(addition.blend, data.constant), addition.term
    return replace(
        data,
        training=data.training.apply(blend.block).plus(term),
        validation=plus_term_on_threads(blend.block(data.validation), term),
        without_last_term=data,
    )


def solve_again(
    additions: Sequence[Addition], rows: TrainingRows, prior: Prior
) -> tuple[Term, ...]:
    """Solve the weights of each term in turn on other rows. Structures and penalties stay."""
    sample = rows.sample
    constant = rows.loss.best_constant(sample.base, sample.y, sample.weights)
    terms: tuple[Term, ...] = ()
    without_terms = rows
    for addition in additions:
        if addition.memorises:
            rows = without_terms.apply(plus_terms, terms)
        elif terms:
            blend = Blend(addition.blend, constant)
            rows, terms = rows.plus(terms[-1]).apply(blend.block), _blended(terms, blend)
        terms += (addition.term.solve(rows, prior),)
    return terms


def _blended(terms: Sequence[Term], blend: Blend) -> tuple[Term, ...]:
    """Return the terms whose sum is that of these, shrunk by the blend."""
    if blend.share == 1:
        return tuple(terms)
    shrunk = [term.scaled(np.full(len(blend.constant), blend.share)) for term in terms]
    return shifted(shrunk, (1 - blend.share) * blend.constant)


def _updatable(dense: Dense, rows: TrainingRows, plan: Plan) -> Dense:
    """Return the dense term, ready to learn from updates.

    An update needs either the read-out's ``summary``, such as the Gram matrix of its rows, or the
    posterior precision of its weights, which is estimated from a sample of the ``rows``.
    """
    # A forecast that may follow each series by a smoother is fitted to targets from which each
    # series' level was taken out. Their summary cannot be added to that of an update's rows.
    if plan.timing and plan.timing.tries_states:
        dense = replace(dense, readout=replace(dense.readout, summary=None))
    return dense.with_precision(rows)


def _validation(rows: Block, table: TrainingTable, plan: Plan, scales: TargetScales) -> Validation:
    """Return the validation rows and their scores, in the user's own units and weights.

    The ``base`` of ``rows`` is the whole model's score. The returned scores lack the offsets. Rows
    with equal ``clusters`` may have alike errors: they are of one group, or copies of one row.
    """
    scores = rows.base - with_offsets(np.zeros(1), rows)
    rows = without_class_weights(scales.inverse.divided(replace(rows, base=None)), table.classes)
    return Validation(rows, scales.multiplied_scores(scores), clusters=_clusters(rows, plan))


def _clusters(rows: Block, plan: Plan) -> Ints | None:
    """Return keys that are equal for rows of one group or copies of one row, if there are such."""
    return rows.fold_key if rows.groups is None and plan.roles.dependent else rows.groups


def without_class_weights(rows: Block, classes: Classes | None) -> Block:
    """Return the rows with the user's own sample weights, by dividing out the class weights."""
    if classes is None:
        return rows
    return replace(rows, sample_weight=rows.weights / classes.weights[best_class(rows.y)])

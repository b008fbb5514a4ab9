"""Settling the rows' roles by what the scan has found in them."""

from dataclasses import replace

from daskelm._data.split.dependence import Groups
from daskelm._data.split.fold_keys import Lots
from daskelm._data.split.outliers import Strays
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import Copies, Holdout, KFold
from daskelm._fit.prepare.table import TrainingTable
from daskelm._math.losses.logistic import best_class
from daskelm._terms.dense.readout.options import ReadoutOptions

# Choosing tilings by whole folds is less precise, and pays only with this share of copies.
_MANY_FOR_TILES = 0.2


def cast(
    table: TrainingTable, roles: Roles, options: ReadoutOptions, tiled: bool
) -> tuple[TrainingTable, Roles]:
    """Roles that follow from the rows' content where they can, and examples that know theirs."""
    scan, splitter = table.scan, roles.splitter
    if scan is None or scan.examples is None or scan.pairs is None:
        return table, roles
    repeats = table.repeats
    # Leaving a row out would leave its copies in.
    free = options.validation == "loo" and options.criterion == "auto" and not options.neuron_step
    wants_folds = splitter is None and free and repeats.many_copies
    if not (wants_folds or isinstance(splitter, KFold | Holdout | Groups)):
        return table, roles

    sample, examples = table.coded_examples, scan.examples
    lots, strata = None, best_class(sample.y) if table.classes else sample.y[:, 0]
    if not repeats.coincide:
        lots = Lots.of(sample, examples.repeats, strata, roles.seed, repeats.several_targets)
    many = repeats.share >= _MANY_FOR_TILES if tiled else repeats.many_copies
    if lots and many and not isinstance(splitter, Groups):
        splitter = Copies(seed=roles.seed, single=tiled)
    strays = None
    if scan.targets and (tiled or options.iterative):  # which may have but one split
        strays = Strays.of(scan.targets, scan.n_rows, sample.y, tiled)
    roles = replace(roles, splitter=splitter, marks=tuple(filter(None, (lots, strays))))
    marked = roles.mark(sample)
    examples = examples.with_fields(fold_key=marked.fold_key, may_validate=marked.may_validate)
    return replace(table, scan=replace(scan, examples=examples)), roles

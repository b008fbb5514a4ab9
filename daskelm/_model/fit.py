"""A whole fit: the scan, the layer, the read-out."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._columns import targets
from daskelm._columns.columns import Columns
from daskelm._columns.encoder import WIDE
from daskelm._columns.scan import SAMPLE_ROWS, Scan, ScanRequest, scan
from daskelm._columns.targets import Classes, Labelling
from daskelm._errors import UserError
from daskelm._layer.adaptive import ADAPTIVE_ROWS, adapt
from daskelm._layer.features import Features, random_features, unfitted_columns
from daskelm._layer.options import LayerOptions
from daskelm._model.model import Model
from daskelm._model.probabilities import calibrate
from daskelm._readout.elastic import fit_elastic
from daskelm._readout.iterative import fit_iterative
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.plan import LARGEST_SVD, Plan, Size
from daskelm._readout.readout import Readout
from daskelm._readout.ridge import fit_ridge
from daskelm._rows.block import Block
from daskelm._rows.hashing import assign_folds
from daskelm._rows.journal import current_journal
from daskelm._rows.rows import Rows


@dataclass(frozen=True)
class Prepared:
    """Rows that are ready for the read-out's passes, and what the scan found on the way."""

    rows: Rows
    features: Features
    classes: Classes | None
    found: Scan | None

    @property
    def size(self) -> Size:
        layer, shape = self.features.layer, self.rows.target_shape
        n_outputs = shape[0] if shape else 1
        if self.classes is not None:
            n_outputs = self.classes.codes(np.zeros(0)).shape[1]
        dense_width = layer.n_neurons if layer.encoder.keeps_sparse else layer.width
        n_rows = self.found.n_rows if self.found else self.rows.n_rows
        n_seen = len(self.features.shaping_rows.keys) if self.features.shaping_rows else 0
        return Size(n_rows, layer.encoder.width, layer.width, dense_width, n_outputs, n_seen)


def fit(
    rows: Rows,
    hidden: LayerOptions | Features,
    options: ReadoutOptions,
    labelling: Labelling | None,
    seeds: tuple[int, int],
) -> Model:
    """Train a model. ``seeds`` are those of the layer and of the folds."""
    adaptive = hidden.shaping_rows if isinstance(hidden, Features) else hidden.weights == "adaptive"
    if adaptive and options.criterion == "gcv":
        raise UserError(
            "criterion='gcv' cannot leave out the rows that an adaptive layer has seen. "
            "Use criterion='loo'."
        )
    size = expected_size(rows, hidden)
    Plan.of(options, size).require_memory(size)
    prepared = prepare(rows, hidden, labelling, seeds[0])
    rows, size = prepared.rows, prepared.size
    if options.validation == "kfold" or (size.n_rows is None and size.width > LARGEST_SVD):
        rows = rows.counted()
        size = replace(size, n_rows=size.n_rows or rows.n_rows)
    if options.validation == "kfold":
        rows = rows.apply(_assign_folds, seeds[1])
    readout = _fit_readout(rows, prepared.features, options, size)
    n_rows = readout.summary.n_rows if readout.summary else size.n_rows or 0
    return finish(prepared, readout, options, n_rows, current_journal().n_passes)


def expected_size(rows: Rows, hidden: LayerOptions | Features) -> Size:
    """The least that the problem can measure, judged before any pass."""
    if isinstance(hidden, Features):
        n_neurons, n_linear = hidden.layer.n_neurons, hidden.layer.n_linear
    else:
        n_neurons, n_linear = hidden.n_neurons, rows.n_columns * hidden.include_linear
    dense_width = n_neurons + n_linear * (n_linear <= WIDE)
    # Rows of unknown number may yet be few, and then wide inputs are no obstacle.
    width = dense_width if rows.n_rows is None else n_neurons + n_linear
    return Size(rows.n_rows, rows.n_columns, width, dense_width, 1)


def prepare(
    rows: Rows, hidden: LayerOptions | Features, labelling: Labelling | None, seed: int
) -> Prepared:
    """Scan the rows, unless the layer is frozen and there are no classes to find."""
    rows = rows.apply(targets.check_weights)
    if rows.target_shape is not None:
        rows = rows.apply(targets.labels if labelling else targets.real_targets)
    columns: Columns
    if isinstance(hidden, Features):
        rows, columns = hidden.matched(rows), hidden.columns
    else:
        columns = unfitted_columns(rows, hidden)
    found = classes = None
    if labelling or isinstance(hidden, LayerOptions):
        adaptive = isinstance(hidden, LayerOptions) and hidden.weights == "adaptive"
        n_examples = ADAPTIVE_ROWS if adaptive else SAMPLE_ROWS // 2 if labelling else 0
        request = ScanRequest(
            columns, seed, isinstance(hidden, LayerOptions), bool(labelling), n_examples
        )
        found = scan(rows, request)
        rows = rows.with_sizes(found.sizes)
        classes = labelling.classes(found.classes) if labelling and found.classes else None
        if isinstance(hidden, LayerOptions):
            drawn = random_features(found, columns, hidden, seed)
            hidden = adapt(drawn, found, classes, seed) if adaptive else drawn
    rows = hidden.read(rows)
    if hidden.shaping_rows is not None and rows.target_shape is not None:
        rows = rows.apply(hidden.shaping_rows.mark)
    if classes is not None:
        rows = rows.apply(targets.class_codes, classes)
    return Prepared(rows, hidden, classes, found)


def finish(
    prepared: Prepared, readout: Readout, options: ReadoutOptions, n_rows: int, n_passes: int
) -> Model:
    shape = () if prepared.classes else prepared.rows.target_shape or ()
    model = Model(prepared.features, readout, prepared.classes, shape, 1.0, n_rows, n_passes)
    if prepared.classes and options.loss == "squared_error":
        assert prepared.found is not None and prepared.found.examples is not None
        return calibrate(model, prepared.found.examples)
    return model


def _fit_readout(rows: Rows, features: Features, options: ReadoutOptions, size: Size) -> Readout:
    plan = Plan.of(options, size)
    plan.require_memory(size)
    if options.iterative:
        return fit_iterative(rows, features.layer, options, plan, size.n_outputs)
    if options.ratios.any() or options.validation == "kfold":
        return fit_elastic(rows, features.layer, options, plan)
    return fit_ridge(rows, features.layer, options, plan, size)


def _assign_folds(block: Block, seed: int) -> Block:
    assert block.start is not None
    fold = assign_folds(block.start, len(block), seed)
    return replace(block, fold=fold if block.fold is None else np.where(block.fold < 0, -1, fold))

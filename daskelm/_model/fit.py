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
from daskelm._readout.choose import choose_solver
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._readout.solver import Size
from daskelm._readout.summarise import LARGEST_SVD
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
    choose_solver(options, expected_size(rows, hidden))
    prepared = prepare(rows, hidden, labelling, seeds[0])
    rows, size = prepared.rows, prepared.size
    if options.validation == "kfold" or (size.n_rows is None and size.width > LARGEST_SVD):
        rows = rows.counted()
        size = replace(size, n_rows=size.n_rows or rows.n_rows)
    readout = choose_solver(options, size, seeds[1]).fit(rows, prepared.features.layer)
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
    model = Model(
        prepared.features,
        readout,
        options.objective,
        prepared.classes,
        shape,
        1.0,
        n_rows,
        n_passes,
    )
    if prepared.classes and model.loss.quadratic:
        assert prepared.found is not None and prepared.found.examples is not None
        return calibrate(model, prepared.found.examples)
    return model

"""From rows as they come to rows that a solver can read: the scan, and the layer."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from daskelm._columns import targets
from daskelm._columns.columns import Columns
from daskelm._columns.encoders import Time
from daskelm._columns.inputs import WIDE
from daskelm._columns.scan import Scan, ScanRequest, scan
from daskelm._columns.targets import Classes, Labelling
from daskelm._layer.features import Features
from daskelm._layer.options import LayerOptions
from daskelm._layer.support import Support
from daskelm._losses.base import Loss
from daskelm._model.held_out import HELD_OUT_ROWS
from daskelm._readout.solver import Size
from daskelm._rows.rows import Rows
from daskelm._validation.splitters import Splitter, segments


@dataclass(frozen=True)
class TrainingTable:
    """Rows with checked targets and weights, and what is known of them so far."""

    rows: Rows
    columns: Columns
    fitted_columns: bool
    labelling: Labelling | None
    classes: Classes | None = None
    found: Scan | None = None

    @classmethod
    def of(
        cls, rows: Rows, options: LayerOptions, labelling: Labelling | None, frozen: Features | None
    ) -> "TrainingTable":
        rows = rows.apply(targets.check_weights)
        if rows.target_shape is not None:
            rows = rows.apply(targets.labels if labelling else targets.real_targets)
        if frozen:
            return cls(frozen.columns.matched(rows), frozen.columns, True, labelling)
        return cls(rows, Columns.of(rows, options.missing == "impute"), False, labelling)

    def scanned(self, n_examples: int, seed: int, tiles: bool = False) -> "TrainingTable":
        """After one pass, unless the columns are fitted and nothing else is wanted."""
        labelling, fitted = self.labelling, self.fitted_columns
        if fitted and not (labelling or n_examples):
            return self
        n_examples = n_examples or (0 if self.rows.target_shape is None else HELD_OUT_ROWS)
        request = ScanRequest(
            self.columns, seed, not fitted, bool(labelling), n_examples, not tiles
        )
        found = scan(self.rows, request)
        columns = self.columns if fitted else found.fit_columns(self.columns, all_levels=tiles)
        classes = labelling.classes(found.classes) if labelling and found.classes else None
        return TrainingTable(
            self.rows.with_sizes(found.sizes), columns, True, labelling, classes, found
        )

    def shaping(self, splitter: Splitter | None) -> Scan | None:
        """The scan with only those examples that may shape a layer, the ones to tune it on last.

        Without a splitter, a fifth of them is left unseen instead, to choose the penalty on.
        """
        found = self.found
        if found is None or (examples := found.examples) is None:
            return found
        if splitter is None:
            return replace(found, examples=examples.without_a_fifth())
        segment = segments(splitter.assign(examples.block))
        order = np.argsort(segment, kind="stable")
        return replace(found, examples=examples[order[splitter.splits[0].train[segment[order]]]])

    def encoded(self, features: Features, mark: bool = True) -> Rows:
        """The rows as matrices of numbers and of targets, for the read-out's passes.

        With ``mark``, rows that shaped the layer are marked, so that they judge nothing.
        """
        rows = self.rows
        if features.shaping_rows is not None and mark:
            rows = rows.apply(features.shaping_rows.mark)
        rows = features.read(rows).with_outputs(self.n_outputs)
        rows = rows.apply(targets.class_codes, self.classes) if self.classes else rows
        single = features.layer.dtype == "float32"
        return rows.apply(targets.check_single_precision) if single else rows

    @property
    def n_rows(self) -> int | None:
        return self.found.n_rows if self.found else self.rows.n_rows

    @property
    def n_outputs(self) -> int:
        if self.classes:
            return self.classes.n_outputs
        return 1 if self.labelling else int(np.prod(self.rows.target_shape or ()))

    def support(self, features: Features, loss: Loss) -> Support | None:
        """What to hold predictions to. The papers' explicit settings have none."""
        found, columns = self.found, self.columns
        if not (found and found.moments) or features.layer.inputs.limits is None:
            return None
        times = [i for i, encoder in columns.encoders.items() if isinstance(encoder, Time)]
        targets = found.targets if loss.quadratic else None
        ranges = None if targets is None else np.array([targets.low, targets.high])
        return Support(tuple(times), columns.ranges[:, times], ranges)

    def size(self, features: Features) -> Size:
        layer, shaping = features.layer, features.shaping_rows
        widths = layer.inputs.width, layer.width, layer.dense_width
        return Size(self.n_rows, *widths, self.n_outputs, len(shaping.keys) if shaping else 0)

    def least_size(self, options: LayerOptions) -> Size:
        """The least that the problem can measure, before its layer is built."""
        n_inputs = self.columns.width
        width = options.n_neurons + n_inputs * options.include_linear
        inputs = self.found and self.found.inputs
        may_be_sparse = n_inputs > WIDE and (not inputs or sp.issparse(inputs.X))
        dense_width = options.n_neurons if may_be_sparse else width
        # Rows of unknown number may yet be few, and then wide inputs are no obstacle.
        width = dense_width if self.n_rows is None else width
        return Size(self.n_rows, n_inputs, width, dense_width, self.n_outputs)

"""Building a hidden layer: taking a fitted one, drawing a random one, or shaping one to the target.

A builder works from the *scan*, the first pass over a table. The scan finds each column's moments,
and keeps two random samples: ``inputs``, which has no targets, and ``examples``, which has them.

`random_neurons` draws the papers' layer. `adaptive` shapes a layer to the examples' targets, with
neurons that `network` and `boxes` learn.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import INPUT_MARGIN, Inputs, round_outwards
from daskelm._data.columns.targets import Classes
from daskelm._data.rows.block import Block
from daskelm._data.scan.scan import Scan
from daskelm._terms.dense.builders.adaptive import (
    ADAPTIVE_ROWS,
    SIZES_ALONE,
    SIZES_WITH_MANY_ROWS,
    SIZES_WITH_SPARSE_TERMS,
    Shortcuts,
    adapt,
)
from daskelm._terms.dense.builders.random_neurons import THREE_INPUT_TERNARY, draw_neurons
from daskelm._terms.dense.hidden_layer import Features, Layer
from daskelm._terms.dense.neurons import Warp, has_heavy_tails
from daskelm._terms.dense.options import LayerOptions

# With more inputs than this, a warp of heavy tails gains nothing. Ternary weights, which begin with
# two neurons for each single input, then also leave too few neurons that combine inputs, unless the
# layer has several neurons per input.
_MAX_NARROW_INPUTS = 250
_MIN_NEURONS_PER_INPUT = 4
# Targets and weights between this size and its reciprocal are safe in float32.
_MAX_FLOAT32_SIZE = 1e9
# Up to this many rows, the passes with a full layer cost less than the search for a smaller one.
_MAX_SMALL_TABLE_ROWS = 100_000


class LayerBuilder(Protocol):
    """A way to make the hidden layer of a fit."""

    @property
    def n_examples(self) -> int:
        """How many rows with their targets the scan must sample for `build`."""

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        """Return the layer for a table's columns. ``classes`` is ``None`` in regression."""


@dataclass(frozen=True)
class FrozenBuilder:
    """Hands over a layer that is fitted already, and so needs no scan."""

    features: Features
    n_examples: ClassVar[int] = 0

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        return self.features


@dataclass(frozen=True)
class RandomBuilder:
    """Draws random neurons, as the papers do."""

    options: LayerOptions
    seed: int
    n_examples: ClassVar[int] = 0

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        """Return a random layer that is scaled to the scan's sample of inputs.

        With default options, it is protected from extreme inputs: they are clipped near their
        training range, and heavy tails are shortened by a `Warp`. Explicit options keep the
        papers' meaning, and have neither.
        """
        assert scan and scan.moments and scan.inputs
        options = self.options
        chooses_scheme = options.weights in ("auto", "adaptive")
        is_protected = chooses_scheme and options.scale == "auto"

        X = columns.read(Block(scan.inputs.X)).X
        low, high = round_outwards(np.array([scan.moments.low, scan.moments.high]))
        inputs = Inputs.fit(
            columns,
            replace(scan.moments, low=low, high=high),
            sparse=sp.issparse(X),
            margin=INPUT_MARGIN if is_protected else None,
            coarse=options.weights == "adaptive",
        )
        Z = inputs(X)

        warp = None
        if is_protected and inputs.width <= _MAX_NARROW_INPUTS:
            is_warped = has_heavy_tails(Z)
            is_warped[len(inputs.layout.numbers) :] = False  # These inputs lie between 0 and 1.
            if is_warped.any():
                warp = Warp.fit(Z, np.arange(inputs.width), is_warped)

        scheme = options.weights
        if chooses_scheme:
            max_inputs = max(_MAX_NARROW_INPUTS, options.n_neurons / _MIN_NEURONS_PER_INPUT)
            scheme = THREE_INPUT_TERNARY if inputs.for_neurons.sum() > max_inputs else "ternary"
        neurons = draw_neurons(
            warp(Z) if warp else Z,
            is_usable=inputs.for_neurons,
            n_neurons=options.n_neurons,
            scheme=scheme,
            activation=options.activation,
            scale=options.scale,
            rng=np.random.default_rng(self.seed),
        )
        description = "rbf" if options.activation == "rbf" else f"{scheme} {options.activation}"
        if warp:
            description += " on inputs with tamed tails"
        layer = Layer(inputs, (neurons,), bool(options.include_linear), options.dtype_name, warp)
        return Features(layer, description)


class LinearBuilder(RandomBuilder):
    """Keeps only the linear columns, which makes the read-out a generalised linear model."""

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        layer = super().build(scan, columns, classes).layer
        return Features(replace(layer, neurons=(), warp=None), "the inputs alone")


class AdaptiveBuilder(RandomBuilder):
    """Shapes the layer to the target, and keeps the random layer only if that does better."""

    n_examples = ADAPTIVE_ROWS

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        assert scan and scan.examples is not None
        random_layer = super().build(scan, columns, classes)
        shortcuts = self._shortcuts(scan.n_rows, scan.examples.block, classes)
        return adapt(random_layer, scan.examples.block, classes, self.seed, shortcuts)

    def _shortcuts(self, n_rows: int, examples: Block, classes: Classes | None) -> Shortcuts:
        """Return what the layer may give up for speed, which here is nothing."""
        return Shortcuts()


@dataclass(frozen=True)
class AutomaticBuilder(AdaptiveBuilder):
    """Builds ``hidden="auto"``: an adaptive layer that saves time where that costs no accuracy.

    ``has_sparse_terms`` says whether further terms, such as tiles, will fit what the layer misses.
    """

    has_sparse_terms: bool = False

    def _shortcuts(self, n_rows: int, examples: Block, classes: Classes | None) -> Shortcuts:
        """Return what the layer may give up for speed, on a table of ``n_rows`` rows."""
        is_large = n_rows > _MAX_SMALL_TABLE_ROWS
        if self.has_sparse_terms:
            sizes = SIZES_WITH_MANY_ROWS if is_large else SIZES_WITH_SPARSE_TERMS
            # There is no float32 here. Its rounding depends on how the rows are cut into blocks,
            # and would lead the later terms to other choices.
            # A small sample of many rows could miss weak linear effects that all rows would show.
            return Shortcuts(sizes, brief_training=True, no_linear=2 * len(examples) > n_rows)
        if not is_large:
            return Shortcuts()
        maxima = np.r_[examples.weights.max(), [] if classes else np.abs(examples.y).max(axis=0)]
        is_safe = (maxima > 1 / _MAX_FLOAT32_SIZE) & (maxima < _MAX_FLOAT32_SIZE)
        return Shortcuts(SIZES_ALONE, float32=is_safe.all())


def layer_builder(options: LayerOptions, seed: int) -> LayerBuilder:
    """Return the builder of a layer that the user has specified."""
    return (AdaptiveBuilder if options.weights == "adaptive" else RandomBuilder)(options, seed)

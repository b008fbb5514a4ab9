"""Building a hidden layer: taking a fitted one, drawing a random one, or shaping one to the target.

A builder works from the *scan*, the first pass over a table. The scan finds each column's moments,
and keeps two random samples: ``inputs``, which has no targets, and ``examples``, which has them.

`random_neurons` draws the layer of the papers in docs/papers.md. `adaptive` *shapes* a layer: it
learns neurons from the examples' targets, by a small `network` and by trees whose regions are
`boxes`. A *mix* says in what shares those neurons are combined, and a *trial* measures the
validation error of one mix and size on the examples.

Beside its neurons, a layer may pass on its standardised inputs as *linear columns*. *Sparse terms*
are further parts of a model, which are fitted to what the layer leaves unexplained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.inputs import INPUT_MARGIN, Inputs, round_outwards
from daskelm._data.columns.targets import Classes
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import one_core
from daskelm._data.scan.scan import Scan
from daskelm._terms.dense.builders.adaptive import (
    ADAPTIVE_ROWS,
    BRIEF,
    DEFAULT_MIX,
    MIXES,
    THOROUGH,
    Mix,
    Shaper,
    can_adapt,
)
from daskelm._terms.dense.builders.random_neurons import THREE_INPUT_TERNARY, draw_neurons
from daskelm._terms.dense.hidden_layer import Features, Layer
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS, Warp, has_heavy_tails
from daskelm._terms.dense.options import LayerOptions

# With more inputs than this, a warp of heavy tails gains nothing. Ternary weights, which begin with
# two neurons for each single input, then also leave too few neurons that combine inputs, unless the
# layer has several neurons per input.
_MAX_NARROW_INPUTS = 250
_MIN_NEURONS_PER_INPUT = 4

# An automatic layer has `_SMALL` or `_MEDIUM` neurons, or is as large as the options say. Each size
# costs several times as much as the last. The *gain* is the small layer's squared error divided by
# the medium one's: if the gain is near 1, further neurons would help even less.
_SMALL = 60
_MEDIUM = 250
# Up to this many rows, the passes with a large layer cost less than the search for a smaller one.
_MAX_SMALL_TABLE_ROWS = 100_000
# These are the least gains for which the medium and the large layer are taken. Sparse terms make up
# for most of what a smaller layer misses, and for even more of it if rows are many. On a small
# table with such terms, the large layer would take longer than all the rest of the fit.
_MIN_GAINS_ALONE = 1.01, 1.08
_MIN_GAINS_WITH_SPARSE_TERMS = 1.03, np.inf
_MIN_GAINS_WITH_MANY_ROWS = 1.08, 1.3
# If more than this share of the variance is unexplained, float32's rounding is lost in the noise.
_MIN_NOISE_FOR_FLOAT32 = 0.01
# Targets and weights between this size and its reciprocal are safe in float32.
_MAX_FLOAT32_SIZE = 1e9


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
            # Shaping would amplify the scaler's last digits, so they are rounded away.
            coarse=options.weights == "adaptive",
        )
        Z = inputs(X)

        warp = None
        if is_protected and inputs.width <= _MAX_NARROW_INPUTS:
            is_warped = has_heavy_tails(Z)
            # The inputs after the numeric columns, such as indicators, lie between 0 and 1.
            is_warped[len(inputs.layout.numbers) :] = False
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
        """Return the layer that does best in trials, or the random one if none can be learned."""
        assert scan and scan.examples is not None
        random = super().build(scan, columns, classes)
        if not can_adapt(random.layer, scan.examples.block, classes):
            return random
        with one_core():
            shaper = Shaper(random, scan.examples.block, classes, self.seed)
            return shaper.best_layer(self.options.n_neurons)


@dataclass(frozen=True)
class AutomaticBuilder(AdaptiveBuilder):
    """Builds ``hidden="auto"``: an adaptive layer that saves time where that costs no accuracy.

    ``has_sparse_terms`` says whether sparse terms will fit what the layer misses.
    """

    has_sparse_terms: bool = False

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        """Return the smallest layer that trials find to be nearly as good as a larger one."""
        assert scan and scan.examples is not None
        sample, has_many_rows = scan.examples.block, scan.n_rows > _MAX_SMALL_TABLE_ROWS
        medium = RandomBuilder(replace(self.options, n_neurons=_MEDIUM), self.seed)
        random = medium.build(scan, columns, classes)
        is_worth_sizing = has_many_rows or self.has_sparse_terms
        if not (is_worth_sizing and can_adapt(random.layer, sample, classes)):
            return super().build(scan, columns, classes)

        # Without sparse terms every mix is tried, and the random layer as ``None``, so that the
        # layer does not stay small only because the default mix does not suit the table.
        mixes: Sequence[Mix | None] = None, *MIXES
        min_gains, effort = _MIN_GAINS_ALONE, THOROUGH
        if self.has_sparse_terms:  # They make up for a mix that does not suit, so one will do.
            mixes, effort = [DEFAULT_MIX], BRIEF
            min_gains = _MIN_GAINS_WITH_MANY_ROWS if has_many_rows else _MIN_GAINS_WITH_SPARSE_TERMS
        with one_core():
            shaper = Shaper(random, sample, classes, self.seed, effort)
            trials = [*((mix, _MEDIUM) for mix in mixes), (DEFAULT_MIX, _SMALL)]
            *medium_errors, small_error = shaper.errors(trials).sum(axis=1)
            needs_medium, needs_large = small_error > np.multiply(min_gains, min(medium_errors))
            size = _MEDIUM if needs_medium else _SMALL
            if needs_large:  # A large layer needs a larger network than the shaper has trained.
                features = super().build(scan, columns, classes)
            elif self.has_sparse_terms:
                features = shaper.default_layer(size)
            else:
                features = shaper.best_layer(size)

        layer = features.layer
        # Float32's rounding depends on how Dask partitions the rows, and would lead sparse
        # terms to other choices.
        is_noisy = min(medium_errors) > _MIN_NOISE_FOR_FLOAT32
        if is_noisy and not self.has_sparse_terms and _is_safe_in_float32(sample, classes):
            layer = replace(layer, dtype="float32")
        # If linear columns are very many, they are dropped unless the sample shows a use for them.
        # But not on a long table, whose sample could miss weak linear effects that all rows would
        # show.
        is_wide = layer.n_linear > MAX_DENSE_INPUTS and not layer.inputs.keeps_sparse
        if is_wide and features.shaping_rows and not has_many_rows:
            layer = replace(layer, linear=shaper.needs_linear_columns(layer.n_neurons))
        return replace(features, layer=layer)


def _is_safe_in_float32(sample: Block, classes: Classes | None) -> bool:
    """Return whether the weights and any real targets are neither huge nor tiny."""
    maxima = np.r_[sample.weights.max(), [] if classes else np.abs(sample.y).max(axis=0)]
    return all((maxima > 1 / _MAX_FLOAT32_SIZE) & (maxima < _MAX_FLOAT32_SIZE))


def layer_builder(options: LayerOptions, seed: int) -> LayerBuilder:
    """Return the builder of a layer that the user has specified."""
    return (AdaptiveBuilder if options.weights == "adaptive" else RandomBuilder)(options, seed)

"""The ways to come by a layer: take a fitted one, draw one, or shape one to the target."""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
import scipy.sparse as sp

from daskelm._builders.adaptive import (
    ADAPTIVE_ROWS,
    SIZES_ALONE,
    SIZES_WITH_TILES,
    Shortcuts,
    adapt,
)
from daskelm._builders.random_neurons import draw_neurons
from daskelm._columns.columns import Columns
from daskelm._columns.inputs import MARGIN, Inputs
from daskelm._columns.rounding import widened
from daskelm._columns.scan import Scan
from daskelm._columns.targets import Classes
from daskelm._layer.features import Features
from daskelm._layer.layer import Layer
from daskelm._layer.options import LayerOptions
from daskelm._layer.warp import Warp, heavy_tailed
from daskelm._rows.block import Block

_NARROW = 250  # inputs; on wider tables warping gained nothing, and single inputs waste neurons
_ORDINARY_DIGITS = 9  # before or after the point, of targets and weights that float32 surely holds
_FEW_ROWS = 100_000  # up to here, the passes of a full layer cost less than shaping it


class LayerBuilder(Protocol):
    @property
    def n_examples(self) -> int:
        """How many sampled rows with their targets it needs from the scan."""

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features: ...


@dataclass(frozen=True)
class Frozen:
    features: Features
    n_examples: ClassVar[int] = 0

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        return self.features


@dataclass(frozen=True)
class Random:
    options: LayerOptions
    seed: int
    n_examples: ClassVar[int] = 0

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        assert scan and scan.moments and scan.inputs
        options, X = self.options, columns.read(Block(scan.inputs.X)).X
        # Explicit settings keep the papers' meaning, with no taming of tails or far-out inputs.
        automatic = options.weights in ("auto", "adaptive")
        guarded = automatic and options.scale == "auto"
        low, high = widened(np.array([scan.moments.low, scan.moments.high]))
        inputs = Inputs.fit(
            columns,
            replace(scan.moments, low=low, high=high),
            sparse=sp.issparse(X),
            margin=MARGIN if guarded else None,
            coarse=options.weights == "adaptive",
        )
        Z, varies = inputs(X), inputs.for_neurons
        scheme, warp = options.weights, None
        if automatic:
            scheme = "triples" if varies.sum() > max(_NARROW, options.n_neurons / 4) else "ternary"
        if guarded and inputs.width <= _NARROW:
            bent = heavy_tailed(Z) & (np.arange(inputs.width) < len(inputs.layout.numbers))
            warp = Warp.fit(Z, np.arange(inputs.width), bent) if bent.any() else None
        rng, kind = np.random.default_rng(self.seed), options.activation
        neurons = draw_neurons(
            warp(Z) if warp else Z, varies, options.n_neurons, scheme, kind, options.scale, rng
        )
        weights = scheme.replace("triples", "three-input ternary")
        recipe = "rbf" if kind == "rbf" else f"{weights} {kind}"
        layer = Layer(inputs, (neurons,), bool(options.include_linear), options.precision, warp)
        return Features(layer, recipe + " on inputs with tamed tails" * bool(warp))


class Adaptive(Random):
    n_examples = ADAPTIVE_ROWS

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        assert scan and scan.examples is not None
        drawn = super().build(scan, columns, classes)
        return adapt(drawn, scan.examples, classes, self.seed, Shortcuts())


@dataclass(frozen=True)
class Automatic(Random):
    """An adaptive layer that saves time where that costs the whole model no accuracy."""

    tiled: bool = False
    n_examples = ADAPTIVE_ROWS

    def build(self, scan: Scan | None, columns: Columns, classes: Classes | None) -> Features:
        assert scan and scan.examples is not None
        sample, many = scan.examples, scan.n_rows > _FEW_ROWS
        sizes = np.r_[sample.weights.max(), [] if classes else np.abs(sample.y).max(axis=0)]
        ordinary = bool((np.abs(np.log10(sizes.clip(1e-99))) < _ORDINARY_DIGITS).all())
        # The rounding of float32 depends on the chunks, and would lead to other tilings.
        alone = Shortcuts(SIZES_ALONE if many else (), float32=many and ordinary)
        # On a small table, the largest layer would take longer than all the rest.
        with_tiles = Shortcuts(SIZES_WITH_TILES[: None if many else -1], brief=True)
        shortcuts = with_tiles if self.tiled else alone
        return adapt(super().build(scan, columns, classes), sample, classes, self.seed, shortcuts)


def layer_builder(options: LayerOptions, seed: int) -> LayerBuilder:
    return (Adaptive if options.weights == "adaptive" else Random)(options, seed)

"""Everything that a user asked of a fit, and what a fit does about the settings left unset."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from daskelm._data.columns.targets import Labelling
from daskelm._errors import OptionError
from daskelm._math.checks import is_real
from daskelm._model.model import Model
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.levels.timeline import parsed_horizon

MOST_TILINGS = 4096


@dataclass(frozen=True)
class Settings:
    """``hidden`` says how the layer was given: by its size, its options, fitted, or not at all."""

    classify: bool
    hidden: Literal["count", "layer", "frozen", "auto"] = "layer"
    layer: LayerOptions = field(default_factory=LayerOptions)
    readout: ReadoutOptions = field(default_factory=ReadoutOptions)
    class_weight: Any = None
    random_state: Any = None
    tilings: Any = 0
    horizon: Any = None
    series: Any = None
    monotonic_cst: Any = None
    unset: tuple[str, ...] = ()  # which of "hidden", "tilings" and "loss" the user left to us
    # These are not stored.
    known_classes: Any = None  # labels that exist although the rows may lack them
    exposure: str | None = None  # the column that the weights came from, if they are exposures
    has_offset: bool = False
    offset_column: str | None = None  # that the offsets came from, if it had a name
    explained: bool = False  # whether to pay for permutation importance and effects

    def __post_init__(self) -> None:
        if self.task not in (loss := self.readout.objective).tasks:
            raise OptionError(f"`loss={loss.name!r}` is for {loss.tasks[0]} only.")
        weights = self.class_weight
        if isinstance(weights, Mapping):
            valid = all(is_real(weight) and weight >= 0 for weight in weights.values())
        else:
            valid = weights is None or (isinstance(weights, str) and weights == "balanced")
        if not valid:
            raise OptionError(
                "`class_weight` must be None, 'balanced' or a dict of weights that are not "
                f"negative, not {weights!r}."
            )

        self._check_directions()
        self._check_tilings()
        if self.horizon is not None:
            parsed_horizon(self.horizon)
        if not all(isinstance(name, str | Integral) for name in self.series_names or ()):
            raise OptionError(f"`series` must name one or more columns, not {self.series!r}.")

    @property
    def series_names(self) -> tuple[Any, ...] | None:
        if self.series is None:
            return None
        several = isinstance(self.series, Iterable) and not isinstance(self.series, str)
        return tuple(self.series) if several else (self.series,)

    @property
    def is_best_model(self) -> bool:
        """Whether terms may follow the dense one. Otherwise the model is the papers' ELM."""
        tiles = bool(self.tilings) or self.constrained
        return tiles or self.horizon is not None or self.series is not None

    @property
    def constrained(self) -> bool:
        return any(self._directions)

    @property
    def _directions(self) -> list[Any]:
        given = self.monotonic_cst
        if isinstance(given, Mapping):
            return list(given.values())
        return [] if given is None else list(given) if np.ndim(given) == 1 else [None]

    def _check_directions(self) -> None:
        if not all(is_real(own) and own in (-1, 0, 1) for own in self._directions):
            raise OptionError(
                "`monotonic_cst` must be a dict from columns to -1, 0 or 1, or one of those for "
                f"each column, not {self.monotonic_cst!r}."
            )

    def _check_tilings(self) -> None:
        tilings = self.tilings
        whole = (
            is_real(tilings) and isinstance(tilings, Integral) and 0 <= int(tilings) <= MOST_TILINGS
        )
        if not (whole or (isinstance(tilings, str) and tilings == "auto")):
            raise OptionError(
                f"`tilings` must be 'auto' or a whole number from 0 to {MOST_TILINGS}, "
                f"not {tilings!r}."
            )
        for name, reason in self.against_tiles.items():
            if self.constrained:
                raise OptionError(
                    f"`{name}` does not work with `monotonic_cst`, which needs tiles: {reason}."
                )
            if tilings:
                raise OptionError(f"`{name}` does not work with tiles: {reason}. Use `tilings=0`.")

    @property
    def against_tiles(self) -> dict[str, str]:
        """The options in use that tiles cannot serve, each with the reason."""
        options = self.readout
        reasons = {
            "l1_ratio": options.ratios.any() and "their solvers take no L1 term",
            "neuron_step": options.neuron_step and "no exact leave-one-out error exists",
            "criterion": options.criterion != "auto" and "they are tuned on held-out rows",
            "solver": options.solver != "auto" and "they have a solver of their own",
        }
        return {name: str(reason) for name, reason in reasons.items() if reason}

    @property
    def task(self) -> str:
        return "classification" if self.classify else "regression"

    @property
    def labelling(self) -> Labelling | None:
        return Labelling(self.class_weight, self.known_classes) if self.classify else None

    def storable(self) -> "Settings":
        """Without the kinds of object that a file cannot hold."""
        seed = _whole_seed(self.layer.random_state)
        layer = replace(self.layer, dtype=self.layer.precision, random_state=seed)
        horizon = self.horizon
        if horizon is not None and not isinstance(horizon, str | Integral):
            horizon = f"{parsed_horizon(horizon)}s"
        series = (
            self.series if self.series is None or np.isscalar(self.series) else list(self.series)
        )
        given = self.monotonic_cst
        directions = dict(given) if isinstance(given, Mapping) else self._directions or None
        plain = {"horizon": horizon, "series": series, "monotonic_cst": directions}
        return replace(self, layer=layer, random_state=_whole_seed(self.random_state), **plain)


def _whole_seed(random_state: Any) -> int | None:
    return int(random_state) if isinstance(random_state, Integral) else None


def with_defaults(given: Settings) -> Settings:
    """The best model, unless a layer is named or an option needs the papers' ELM.

    In ``given``, whatever is unset has the value that it has in the papers' ELM.
    """
    no_tiles = "tilings" not in given.unset and not given.tilings
    plain = "hidden" not in given.unset or no_tiles or given.against_tiles
    return given if plain else best_of(given)


def best_of(given: Settings) -> Settings:
    """Add each part of the best model that the other settings leave room for."""
    settings, layer = given, given.layer
    if "hidden" in given.unset:
        sized = layer == LayerOptions(missing=layer.missing)  # which leaves the dtype open too
        layer = replace(layer, weights="adaptive")
        settings = replace(settings, layer=layer, hidden="auto" if sized else "layer")
    if given.classify and "loss" in given.unset:
        with suppress(OptionError):  # as with a solver for squared loss only
            settings = _with_loss(settings, "log_loss")
    if "tilings" in given.unset and not given.against_tiles:
        settings = replace(settings, tilings="auto")
    return settings


def without_tiles(settings: Settings) -> Settings:
    """For rows that turn out to allow no tiles.

    A dense layer alone takes tens of times as long under log loss, for about the same error.
    """
    optional = settings.classify and "loss" in settings.unset and not settings.has_offset
    replaced = optional and settings.tilings == "auto"
    return _with_loss(settings, "squared_error") if replaced else settings


def as_fitted(settings: Settings, model: Model) -> Settings:
    """With the loss that the fit came to."""
    chosen = settings.classify and "loss" in settings.unset
    return _with_loss(settings, model.loss.name) if chosen else settings


def _with_loss(settings: Settings, name: str) -> Settings:
    return replace(settings, readout=replace(settings.readout, loss=name))

"""Everything that a user asked of a fit, and the defaults for what the user left unset.

There are two kinds of model. A *plain ELM* is the papers' method: one random hidden layer and a
linear read-out. The *best model* is the default. It has an adaptive hidden layer, and may add
further terms, such as *tiles*: piecewise constant functions on grids, each grid being a *tiling*.

In a forecast, a series' *states* are those of the exponential smoothers that follow its level, and
time is counted in *steps*.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from daskelm._data.columns.columns import Columns, find_columns
from daskelm._data.columns.targets import Labelling
from daskelm._errors import OptionError, is_real
from daskelm._model.model import Model
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions
from daskelm._terms.series.time_axis import MAX_PERIOD, parsed_horizon

_MAX_TILINGS = 4096
_MAX_SEASONS = 3


@dataclass(frozen=True)
class Settings:
    """The parameters of an estimator or a command, which are checked on construction.

    Attributes
    ----------
    classify
        Whether the task is classification.
    hidden
        How the hidden layer was given: as a "count" of neurons, as a "layer" with options, as a
        "frozen" layer that is fitted already, or not at all ("auto").
    layer, readout
        The options of the hidden layer and of its linear read-out.
    class_weight, random_state, tilings, horizon, series, season, holidays, monotonic_cst
        The estimators' parameters of these names, as the user gave them.
    unset
        Which of "hidden", "tilings" and "loss" the user left to us. The fields after this one
        belong to a single fit, and are not saved with the model.
    known_classes
        Labels that exist although the rows may lack them.
    exposure
        The column that the rows' weights came from, if they are exposures and the targets rates.
    has_offset, offset_column
        Whether the rows come with offsets, and the name of their column if it had one.
    text
        The columns that the user has declared to be free text.
    explained
        Whether to pay for the full permutation importance and for partial dependence.
    """

    classify: bool
    hidden: Literal["count", "layer", "frozen", "auto"] = "layer"
    layer: LayerOptions = field(default_factory=LayerOptions)
    readout: ReadoutOptions = field(default_factory=ReadoutOptions)
    class_weight: Any = None
    random_state: Any = None
    tilings: Any = 0
    horizon: Any = None
    series: Any = None
    season: Any = None
    holidays: Any = None
    monotonic_cst: Any = None
    unset: tuple[str, ...] = ()
    known_classes: Any = None
    exposure: str | None = None
    has_offset: bool = False
    offset_column: str | None = None
    text: tuple[str, ...] = ()
    explained: bool = False

    def __post_init__(self) -> None:
        """Raise an `OptionError` for an invalid value, or for values that do not go together."""
        loss = self.readout.objective  # This is the `Loss` that the read-out's options name.
        if ("classification" if self.classify else "regression") not in loss.tasks:
            raise OptionError(f"`loss={loss.name!r}` is for {loss.tasks[0]} only.")
        self._check_class_weight()
        if not all(is_real(value) and value in (-1, 0, 1) for value in self.monotone_directions):
            raise OptionError(
                "`monotonic_cst` must be a dict from columns to -1, 0 or 1, or one of those for "
                f"each column, not {self.monotonic_cst!r}."
            )
        self._check_tilings()
        if self.horizon is not None:
            parsed_horizon(self.horizon)  # This raises an error if it is invalid.
        if not all(isinstance(name, str | Integral) for name in self.series_names or ()):
            raise OptionError(f"`series` must name one or more columns, not {self.series!r}.")
        seasons = self.seasons or ()
        if len(seasons) > _MAX_SEASONS or not all(
            isinstance(period, Integral) and 1 <= int(period) <= MAX_PERIOD for period in seasons
        ):
            raise OptionError(
                f"`season` must be up to {_MAX_SEASONS} whole numbers of steps from 1 to "
                f"{MAX_PERIOD}, not {self.season!r}."
            )
        if self.classify and self.holidays:
            raise OptionError("`holidays` is for regression only.")
        if self.classify and self.season:
            raise OptionError("`season` is for regression only.")
        if not isinstance(self.holidays, str | None):
            raise OptionError(f"`holidays` must be like 'US' or 'DE-BY', not {self.holidays!r}.")

    def _check_class_weight(self) -> None:
        weights = self.class_weight
        if isinstance(weights, Mapping):
            is_valid = all(is_real(weight) and weight >= 0 for weight in weights.values())
        else:
            is_valid = weights is None or (isinstance(weights, str) and weights == "balanced")
        if not is_valid:
            raise OptionError(
                "`class_weight` must be None, 'balanced' or a dict of weights that are not "
                f"negative, not {weights!r}."
            )

    def _check_tilings(self) -> None:
        """Refuse an invalid ``tilings``, and options that rule out tiles which are needed."""
        tilings = self.tilings
        if isinstance(tilings, Integral):
            is_valid = is_real(tilings) and 0 <= int(tilings) <= _MAX_TILINGS
        else:
            is_valid = isinstance(tilings, str) and tilings == "auto"
        if not is_valid:
            raise OptionError(
                f"`tilings` must be 'auto' or a whole number from 0 to {_MAX_TILINGS}, "
                f"not {tilings!r}."
            )
        for name, reason in self.tile_conflicts.items():
            if self.constrained:
                raise OptionError(
                    f"`{name}` does not work with `monotonic_cst`, which needs tiles: {reason}."
                )
            if tilings:
                raise OptionError(f"`{name}` does not work with tiles: {reason}. Use `tilings=0`.")

    @property
    def labelling(self) -> Labelling | None:
        """What a classifier knows of its classes before it reads any rows."""
        return Labelling(self.class_weight, self.known_classes) if self.classify else None

    def series_columns(self, columns: Columns) -> tuple[int, ...] | None:
        """Return the positions of the columns that `series` names, or ``None`` if it is unset."""
        if self.series_names is None:
            return None
        labels = columns.labels or tuple(map(str, range(columns.count)))
        series = find_columns(tuple(map(str, self.series_names)), labels, "For `series`, X")
        if len(set(series)) < len(series):
            raise OptionError("`series` names a column twice.")
        return tuple(series)

    @property
    def series_names(self) -> tuple[Any, ...] | None:
        """The columns that tell a forecast's series apart, if the user named any."""
        if self.series is None:
            return None
        return tuple(self.series) if _are_several(self.series) else (self.series,)

    @property
    def seasons(self) -> tuple[Any, ...] | None:
        """The numbers of steps in the cycles that the user named, if any."""
        return None if self.season is None else tuple(dict.fromkeys(np.ravel(self.season).tolist()))

    @property
    def is_forecast(self) -> bool:
        """Whether the user has said that the rows are series, which then always get states."""
        options = self.horizon, self.series, self.season, self.holidays
        return any(option is not None for option in options)

    @property
    def wants_sparse_terms(self) -> bool:
        """Whether tiles and other look-up terms are tried. Monotone constraints need them too."""
        return bool(self.tilings) or self.constrained

    @property
    def is_best_model(self) -> bool:
        """Whether terms may follow the hidden layer. Otherwise the model is a plain ELM."""
        return self.wants_sparse_terms or self.is_forecast

    @property
    def constrained(self) -> bool:
        """Whether any column has a monotone constraint."""
        return any(self.monotone_directions)

    @property
    def monotone_directions(self) -> list[Any]:
        """The values in ``monotonic_cst``, or one invalid value if it has the wrong form."""
        given = self.monotonic_cst
        if given is None:
            return []
        if isinstance(given, Mapping):
            return list(given.values())
        return list(given) if np.ndim(given) == 1 else [None]

    @property
    def tile_conflicts(self) -> dict[str, str]:
        """The options in use that rule out tiles, each with the reason."""
        conflicts = {}
        if self.readout.l1_ratios.any():
            conflicts["l1_ratio"] = "their solvers take no L1 term"
        if self.readout.neuron_step:
            conflicts["neuron_step"] = "no exact leave-one-out error exists"
        if self.readout.criterion != "auto":
            conflicts["criterion"] = "they are tuned on held-out rows"
        if self.readout.solver != "auto":
            conflicts["solver"] = "they have a solver of their own"
        return conflicts

    def storable(self) -> "Settings":
        """Return the settings with only such values as a model file can hold."""
        layer_seed = _integer_seed(self.layer.random_state)
        horizon = self.horizon
        if not isinstance(horizon, str | Integral | None):  # A timedelta is written in seconds.
            horizon = f"{parsed_horizon(horizon)}s"
        return replace(
            self,
            layer=replace(self.layer, dtype=self.layer.dtype_name, random_state=layer_seed),
            random_state=_integer_seed(self.random_state),
            horizon=horizon,
            series=_built_in(self.series),
            season=_built_in(self.season),
            monotonic_cst=_built_in(self.monotonic_cst),
        )


def _are_several(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _built_in(value: Any) -> Any:
    """Return any mapping as a dict, any other collection as a list, and a scalar as it is."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if _are_several(value) else value


def _integer_seed(random_state: Any) -> int | None:
    """Return the seed, or ``None`` in place of a random generator."""
    return int(random_state) if isinstance(random_state, Integral) else None


def with_defaults(given: Settings) -> Settings:
    """Return the best model's settings, unless the user named a layer or ruled out tiles.

    In ``given``, whatever is unset has the value that it has in a plain ELM.
    """
    declines_tiles = "tilings" not in given.unset and not given.tilings
    if "hidden" not in given.unset or declines_tiles or given.tile_conflicts:
        return given
    return as_best_model(given)


def as_best_model(given: Settings) -> Settings:
    """Return the settings with each part of the best model that the user's choices allow."""
    settings = given
    if "hidden" in given.unset:
        # If no option of the layer is given, its size and its dtype are ours to choose as well.
        is_layer_unset = given.layer == LayerOptions(missing=given.layer.missing)
        layer = replace(given.layer, weights="adaptive")
        settings = replace(settings, layer=layer, hidden="auto" if is_layer_unset else "layer")
    if _may_choose_loss(given):
        with suppress(OptionError):  # The user may have named a solver for squared loss only.
            settings = _with_loss(settings, "log_loss")
    if "tilings" in given.unset and not given.tile_conflicts:
        settings = replace(settings, tilings="auto")
    return settings


def without_tiles(settings: Settings) -> Settings:
    """Return the settings for rows that turn out to allow no tiles.

    A default classifier then uses squared loss, unless it has an offset, which is a logit. A hidden
    layer alone takes tens of times as long under log loss, for about the same error.
    """
    if _may_choose_loss(settings) and settings.tilings == "auto" and not settings.has_offset:
        return _with_loss(settings, "squared_error")
    return settings


def with_fitted_choices(settings: Settings, model: Model) -> Settings:
    """Return the settings with the loss that the fit chose, if the choice was left to it."""
    return _with_loss(settings, model.loss.name) if _may_choose_loss(settings) else settings


def _may_choose_loss(settings: Settings) -> bool:
    """Return whether this is a classifier whose loss the user has left unset."""
    return settings.classify and "loss" in settings.unset


def _with_loss(settings: Settings, name: str) -> Settings:
    return replace(settings, readout=replace(settings.readout, loss=name))

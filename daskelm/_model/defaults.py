"""What a fit does about the settings that its user left unset, in Python and in the commands."""

from contextlib import suppress
from dataclasses import replace

from daskelm._errors import OptionError
from daskelm._layer.options import LayerOptions
from daskelm._model.model import Model
from daskelm._model.settings import Settings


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
    optional = settings.classify and "loss" in settings.unset and settings.offset is None
    replaced = optional and settings.tilings == "auto"
    return _with_loss(settings, "squared_error") if replaced else settings


def as_fitted(settings: Settings, model: Model) -> Settings:
    """With the loss that the fit came to."""
    chosen = settings.classify and "loss" in settings.unset
    return _with_loss(settings, model.loss.name) if chosen else settings


def _with_loss(settings: Settings, name: str) -> Settings:
    return replace(settings, readout=replace(settings.readout, loss=name))

"""A model as facts that JSON can hold."""

from typing import Any, TypeAlias

import numpy as np

from daskelm._fit.assess import caveat
from daskelm._fit.settings import Settings
from daskelm._model.model import Model
from daskelm._terms.dense.layer import Features

Facts: TypeAlias = dict[str, Any]
_MOST_RELEVANT = 20
_MUCH_POOLED = 0.05  # of the rows
_ROWS_PER_NEURON, _MANY_ROWS = 100, 100_000  # beyond which a dense layer has learned all it can
_OUTGROWN = 4  # times the rows of the fit, which would get finer tiles and a richer layer


def describe(model: Model) -> Facts:
    relevance = model.relevance
    features, choice = model.features, model.readout.choice
    order = np.argsort(-relevance, kind="stable")[:_MOST_RELEVANT]
    loss, terms = float(choice.losses.min()), model.descriptions
    known = np.isfinite(loss) and choice.final and not model.classes
    return {
        "task": "classification" if model.classes else "regression",
        "target": list(model.target_names),
        "classes": model.classes.labels.tolist() if model.classes else None,
        "rows": model.n_rows,
        "inputs": features.columns.count,
        "columns": _treatments(features, bool(model.series_state)),
        "neurons": model.n_neurons,
        "layer": terms[0].text,
        "terms": {term.name: term.text for term in terms[1:]},
        "skipped": model.skipped,
        "tilings": model.count("tilings"),
        "tiles": model.count("tiles"),
        "loss": model.loss.name,
        "objective": model.loss.words,
        "solver": model.solver.name,
        "iterations": model.solver.n_iter,
        "status": model.solver.status,
        "passes": model.n_passes,
        "alpha": choice.alpha,
        "l1_ratio": choice.l1_ratio,
        "criterion": choice.criterion,
        "caveat": (said := caveat(model)) and said.command,
        "candidates": choice.losses.size,
        "validation_loss": loss if np.isfinite(loss) else None,
        "validation_metric": model.loss.metric(choice.losses.min()) if known else None,
        "weights": sum(term.n_weights for term in terms),
        "nonzero_weights": sum(term.n_nonzero_weights for term in terms),
        "relevance": {features.columns.name(i): float(relevance[i]) for i in order},
        "importance": _importance(model),
        "validation": model.validation,
        "forecast": _forecast(model),
        "power": model.loss.parameters.get("power"),
        "exposure": model.exposure,
        "offset": (model.offset_column or "") if model.has_offset else None,
        "monotonic": {features.columns.name(i): d for i, d in features.columns.monotone.items()},
        "huber_threshold": model.loss.parameters.get("threshold"),
        "version": model.provenance.version,
        "updates": model.provenance.n_updates,
        "upkeep": _upkeep(model),
        "refit": _reasons_to_refit(model),
        "merges": model.provenance.n_merges,
        "sources": [
            {"name": origin.name, "files": len(origin.marks), "rows": origin.n_rows}
            for origin in model.provenance.origins
        ],
    }


def _upkeep(model: Model) -> Facts | None:
    if (upkeep := model.update_status) is None:
        return None
    return {"fitted_rows": upkeep.n_fitted, "latest": upkeep.latest}


def _reasons_to_refit(model: Model) -> list[str]:
    """Why a fit on all rows would now do clearly better than the updates have."""
    if (upkeep := model.update_status) is None:
        return []
    reasons = []
    if model.n_rows >= _OUTGROWN * upkeep.n_fitted:
        reasons.append(
            f"the model's shape was chosen for {upkeep.n_fitted / model.n_rows:.0%} of its rows"
        )
    return reasons + [reason for term in model.descriptions for reason in term.reasons_to_refit]


def _forecast(model: Model) -> Facts | None:
    if (outlook := model.outlook) is None:
        return None
    line = outlook.timeline
    return {
        "horizon": line.steps_in(None),
        "horizon_length": line.words(line.horizon),
        "step": line.words(line.step),
        "regular": bool(line.rule),
        "half_life": outlook.half_life and line.words(outlook.half_life),
        "series": list(map(model.features.columns.name, outlook.series)),
    }


def _importance(model: Model) -> dict[str, float] | None:
    if model.explanation is None:
        return None
    name = model.features.columns.name
    return {name(column): share for column, share in model.explanation.importance.items()}


def hint(model: Model, settings: Settings) -> str | None:
    """Why tiles would probably do better than this model, if it has not tried them."""
    if settings.tilings or settings.constrained:
        return None
    columns, reasons = model.features.columns, []
    pooled = {index: category.forgotten_share for index, category in columns.categories.items()}
    if pooled and pooled[worst := max(pooled, key=pooled.__getitem__)] > _MUCH_POOLED:
        reasons.append(
            f"{pooled[worst]:.0%} of the rows have a pooled level of {columns.name(worst)!r}"
        )
    if model.n_rows > max(_ROWS_PER_NEURON * model.n_neurons, _MANY_ROWS):
        reasons.append(f"{model.n_neurons:,} neurons cannot use {model.n_rows:,} rows")
    if model.outlook:
        gains = "tiles" if bool(model.series_state) else "each series' level and seasons"
        reasons.append(f"forecasts gain from {gains}")
    return f"Try --best: {', and '.join(reasons)}" if reasons else None


def _treatments(features: Features, levels: bool) -> dict[str, str]:
    """What was done to each column that needed more than standardising."""
    columns, inputs = features.columns, features.layer.inputs
    done = {index: encoder.describe() for index, encoder in columns.encoders.items()}
    for index in np.flatnonzero(np.bincount(inputs.layout.sources, inputs.gain) == 0).tolist():
        done[index] = ["constant, so unused"] * (index not in columns.trends)
    for index in columns.monotone:  # which only the layer does not use
        done[index] = columns[index].describe()
    otherwise = "its trend is in the levels" if levels else "no trend"
    for index, trend in columns.trends.items():
        if index not in columns.monotone:
            done[index] = [*done.get(index, ()), "a linear trend" if trend else otherwise]
    return {columns.name(index): ", ".join(done[index]) for index in sorted(done) if done[index]}

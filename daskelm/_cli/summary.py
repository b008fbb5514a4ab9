"""A model, or a command's result, as facts: JSON for programs and aligned lines for people."""

import json
from datetime import timedelta
from typing import Any

import click
import numpy as np
from dask.utils import format_bytes

from daskelm._cli.failures import printable
from daskelm._estimators.base import ELM
from daskelm._layer.features import Features

CRITERIA = {
    "loo": "leave-one-out",
    "gcv": "generalised cross-validation",
    "kfold": "5-fold cross-validation",
    "holdout": "a held-out fifth",
}


def describe(estimator: ELM) -> dict[str, Any]:
    model = estimator._model
    features, choice, coef = model.features, model.readout.choice, model.readout.coef
    order = np.argsort(-estimator.feature_importances_, kind="stable")[:20]
    loss = float(choice.losses.min())
    return {
        "task": "classification" if model.classes else "regression",
        "target": list(model.target_names),
        "classes": model.classes.labels.tolist() if model.classes else None,
        "rows": model.n_rows,
        "inputs": features.columns.count,
        "columns": _treatments(features),
        "neurons": estimator.n_neurons_,
        "layer": f"{features.recipe}, {features.layer.dtype}",
        "loss": getattr(estimator, "loss", "squared_error"),
        "solver": estimator.solver_,
        "passes": model.n_passes,
        "alpha": choice.alpha,
        "l1_ratio": choice.l1_ratio,
        "criterion": choice.criterion,
        "candidates": choice.losses.size,
        "validation_loss": loss if np.isfinite(loss) else None,
        "weights": coef.size,
        "nonzero_weights": int(np.count_nonzero(coef)),
        "relevance": {
            features.columns.name(i): float(estimator.feature_importances_[i]) for i in order
        },
    }


def _treatments(features: Features) -> dict[str, str]:
    """What was done to each column that needed more than standardising."""
    columns, encoder = features.columns, features.layer.encoder
    done = {index: [] for index in range(columns.count)}  # type: dict[int, list[str]]
    for index, kind in columns.kinds.items():
        done[index] = {
            "timestamp": ["times, as seconds"],
            "boolean": ["true or false, as 1 or 0"],
        }.get(kind, [])
    for category in encoder.categories:
        levels = columns.levels[category.column]
        done[category.column].append(f"category with {len(levels)} level{'s' * (len(levels) != 1)}")
        done[category.column] += ["one of them for gaps"] * ("" in levels)
        done[category.column] += ["rare ones pooled"] * (len(category.shares) > len(levels))
    for index in encoder.gaps.tolist():
        done[index].append("gaps filled with the mean, and marked")
    for index in np.flatnonzero(np.bincount(encoder.sources, encoder.gain) == 0).tolist():
        done[index] = ["constant, so unused"]
    return {columns.name(index): ", ".join(notes) for index, notes in done.items() if notes}


def show(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(facts, default=str, allow_nan=False))
        return
    for label, text in lines(facts):
        click.echo(f"{label:<17} {printable(text)}")


def lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rest = dict(facts)
    shown = _model_lines(rest) if "layer" in rest else []
    if dropped := rest.pop("rows_dropped", 0):
        shown.append(
            (
                "Dropped",
                f"{dropped:,} row{'s' * (dropped > 1)} without a target or a weight above 0",
            )
        )
    for key, value in rest.items():
        if "bytes" in key:
            value = format_bytes(value)
        elif "seconds" in key:
            value = f"{value:.1f} s" if value < 60 else timedelta(seconds=round(value))
        label = key.replace("_", " ").replace("bytes", "memory").replace("seconds", "time")
        label = label.upper() if key in ("rmse", "mae", "r2") else label.capitalize()
        shown.append((label, format(value, {int: ",", float: ".6g"}.get(type(value), ""))))
    return shown


def _model_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Take the facts that `describe` gives, and word them."""
    take = facts.pop
    task, classes, target = take("task"), take("classes"), ", ".join(take("target"))
    shown = [("Task", task + (f" of {target}" if target else ""))]
    if classes:
        shown.append(
            (
                "Classes",
                ", ".join(map(str, classes[:12])) + f", ... ({len(classes)})" * (len(classes) > 12),
            )
        )
    shown.append(("Data", f"{take('rows'):,} rows, {take('inputs'):,} inputs"))
    notes = [f"{name}: {text}" for name, text in take("columns").items()]
    notes[30:] = [f"and {len(notes) - 30:,} more (see --json)"] * (len(notes) > 30)
    shown += [("" if index else "Columns", note) for index, note in enumerate(notes)]
    shown.append(("Hidden layer", f"{take('neurons'):,} neurons: {take('layer')}"))
    loss, criterion, error = take("loss"), take("criterion"), take("validation_loss")
    shown.append(("Solver", f"{take('solver')}, {loss.replace('_', ' ')}, {take('passes')} passes"))
    n_candidates = take("candidates")
    penalty = f"alpha {take('alpha'):.3g}, l1_ratio {take('l1_ratio'):g}"
    shown.append(("Penalty", penalty + f" (best of {n_candidates})" * (n_candidates > 1)))
    if error is not None:
        value = f"log loss {error:.4g}" if loss == "log_loss" else f"RMSE {error**0.5:.4g}"
        value += " on class codes of -1 and +1" * bool(classes and loss != "log_loss")
        shown.append(("Validation", f"{value}, by {CRITERIA[criterion]}"))
    shown.append(
        ("Read-out", f"{take('nonzero_weights'):,} of {take('weights'):,} weights are not zero")
    )
    top = list(take("relevance").items())[:5]
    shown.append(("Most relevant", ", ".join(f"{name} {share:.0%}" for name, share in top)))
    return shown

"""A model, or a command's result, as facts: JSON for programs and aligned lines for people."""

import json
from datetime import timedelta
from typing import Any

import click
from dask.utils import format_bytes

from daskelm._cli.failures import printable
from daskelm._losses import make_loss

CRITERIA = {
    "loo": "leave-one-out",
    "gcv": "generalised cross-validation",
    "kfold": "5-fold cross-validation",
    "holdout": "held-out rows",
    "groups": "held-out groups",
    "forward": "later times",
}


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
        if value is None:
            continue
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
    tilings, tiles = take("tilings"), take("tiles")
    shown += [("Tile neurons", f"{tiles:,} in {tilings:,} tilings")] * bool(tilings)
    loss, criterion, error = take("loss"), take("criterion"), take("validation_loss")
    shown.append(("Solver", f"{take('solver')}, {loss.replace('_', ' ')}, {take('passes')} passes"))
    n_candidates = take("candidates")
    penalty = f"alpha {take('alpha'):.3g}, l1_ratio {take('l1_ratio'):g}"
    shown.append(("Penalty", penalty + f" (best of {n_candidates})" * (n_candidates > 1)))
    if error is not None:
        value = "{} {:.4g}".format(*make_loss(loss).metric(error))
        value += " on class codes of -1 and +1" * bool(classes and make_loss(loss).quadratic)
        shown.append(("Validation", f"{value}, by {CRITERIA[criterion]}"))
    if caveat := take("caveat"):
        shown.append(("", caveat))
    shown.append(
        ("Read-out", f"{take('nonzero_weights'):,} of {take('weights'):,} weights are not zero")
    )
    top = list(take("relevance").items())[:5]
    shown.append(("Most relevant", ", ".join(f"{name} {share:.0%}" for name, share in top)))
    return shown

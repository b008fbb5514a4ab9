"""The facts of a model, or of a command's result, as labelled lines for people."""

from datetime import timedelta
from html import escape
from typing import Any

from dask.utils import format_bytes

from daskelm._io.report.text import printable

CRITERIA = {
    "loo": "leave-one-out",
    "gcv": "generalised cross-validation",
    "kfold": "5-fold cross-validation",
    "holdout": "held-out rows",
    "groups": "held-out groups",
    "forward": "later times",
}
_METRICS = {
    "deviance": "deviance",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "average_precision": "average precision",
}
_RIVALS = {"against": "incumbent", "naive": "seasonal naive", "baseline": "constant"}
_MOST_SOURCES = 5
_IN_OTHER_WORDS = "tilings", "tiles", "loss", "power", "validation_loss"


class Summary(str):
    """Text that a prompt shows without quotes, and a notebook as a table."""

    html = ""

    @classmethod
    def of(cls, facts: dict[str, Any]) -> "Summary":
        summary, style = cls(as_text(facts)), 'style="text-align: left"'
        rows = (
            f"<tr><th {style}>{escape(label)}</th><td {style}>{escape(printable(text))}</td></tr>"
            for label, text in lines(facts)
        )
        summary.html = f"<table>{''.join(rows)}</table>"
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def as_text(facts: dict[str, Any]) -> str:
    return "\n".join(f"{label:<17} {printable(text)}" for label, text in lines(facts))


def rivals(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name, the figures of whatever the model is compared with."""
    return {name: metrics[key] for key, name in _RIVALS.items() if key in metrics}


def metric_rows(metrics: dict[str, Any]) -> list[tuple[str, ...]]:
    """Each metric's name, with the model's figure and those of its `rivals`."""
    sides = metrics, *rivals(metrics).values()
    return [
        (_capital(name), *(_figure(side[key]) for side in sides))
        for key, name in _METRICS.items()
        if key in metrics
    ]


def _beside(metrics: dict[str, Any], key: str) -> str:
    return ", ".join(f"{name} {_figure(own[key])}" for name, own in rivals(metrics).items())


def _figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    if "baseline" in facts:
        return _test_lines(facts)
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
        shown.append(
            (label.capitalize(), format(value, {int: ",", float: ".6g"}.get(type(value), "")))
        )
    return shown


def _test_lines(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    shown = [("Rows", f"{metrics['rows']:,}")]
    for key in filter(metrics.__contains__, _METRICS):
        text = f"{_figure(metrics[key]):<10} ({_beside(metrics, key)})"
        shown.append((_capital(_METRICS[key]), text))
    for own in metrics.get("quantiles", ()):
        text = f"pinball loss {_figure(own['pinball'])}, with {own['coverage']:.1%} at or below it"
        shown.append((f"Quantile {own['quantile']:g}", text))
    return shown


def _capital(name: str) -> str:
    return name[0].upper() + name[1:]


def _model_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Take the facts that `describe` gives, and word them."""
    take = facts.pop
    for key in _IN_OTHER_WORDS:
        take(key)
    task, classes, target = take("task"), take("classes"), ", ".join(take("target"))
    task += f" of {target}" if target else ""
    shown = [("Task", task + (f", per unit of {name}" if (name := take("exposure")) else ""))]
    if classes:
        shown.append(
            (
                "Classes",
                ", ".join(map(str, classes[:12])) + f", ... ({len(classes)})" * (len(classes) > 12),
            )
        )
    shown.append(("Data", f"{take('rows'):,} rows, {take('inputs'):,} inputs"))
    shown += _titled("Trained on", _history(facts))
    notes = [f"{name}: {text}" for name, text in take("columns").items()]
    notes[30:] = [f"and {len(notes) - 30:,} more (see --json)"] * (len(notes) > 30)
    shown += _titled("Columns", notes)
    moves = [f"{'rises' if d > 0 else 'falls'} with {n}" for n, d in take("monotonic").items()]
    shown += _titled("Monotone", moves)
    if (offset := take("offset")) is not None:
        shown.append(("Offset", f"{offset or 'given with the rows'}, added to the score"))
    shown += _titled("Forecast", _forecast(take("forecast")))
    shown.append(("Hidden layer", f"{take('neurons'):,} neurons: {take('layer')}"))
    shown += take("terms").items()
    shown += _titled(
        "Left out", [f"{name.lower()}: {why}" for name, why in take("skipped").items()]
    )
    steps, status = take("iterations"), take("status")
    solver = take("solver") + (f" ({_count(steps, 'step')}, {status})" if status else "")
    objective, threshold = take("objective"), take("huber_threshold")
    objective += f" with a threshold of {threshold:.4g}" if threshold else ""
    shown.append(("Solver", f"{solver}, {objective}, {take('passes')} passes"))
    n_candidates = take("candidates")
    penalty = f"alpha {take('alpha'):.3g}, l1_ratio {take('l1_ratio'):g}"
    shown.append(("Penalty", penalty + f" (best of {n_candidates})" * (n_candidates > 1)))
    metric, criterion = take("validation_metric"), take("criterion")
    exact = "{} {:.4g}".format(*metric) if metric else None
    sampled = take("validation")
    said = [*_validation(exact, criterion, sampled), *filter(None, [take("caveat")])]
    if (upkeep := take("upkeep")) and sampled:
        said.insert(
            0, f"of the fit to the first {upkeep['fitted_rows']:,} rows, as are any intervals"
        )
    shown += _titled("Validation", said)
    shown += _titled("Backtests", list(map(_backtest, sampled.get("origins", ()))))
    shown += _titled("Last update", _latest(upkeep["latest"]) if upkeep else [])
    shown += _titled("Refit", _refit(take("refit")))
    shown.append(
        ("Read-out", f"{take('nonzero_weights'):,} of {take('weights'):,} weights are not zero")
    )
    relevance, importance = take("relevance"), take("importance")
    top = ", ".join(
        f"{name} {share:.0%}" for name, share in [*(importance or relevance).items()][:5]
    )
    shown.append(("Importance" if importance else "Most relevant", top))
    return shown


def _validation(exact: str | None, criterion: str | None, sampled: dict[str, Any]) -> list[str]:
    """``exact`` is the loss over all held-out rows, where the other figures are of a sample."""
    said = [f"{exact}, by {CRITERIA[criterion]}"] if exact and criterion else []
    if not sampled:
        return said
    how = CRITERIA["loo" if criterion in (None, "gcv") else str(criterion)]
    said.append(f"on {sampled['rows']:,} sampled rows" + (":" if exact else f", by {how}:"))
    return said + [
        f"{name} {_figure(sampled[key])} ({_beside(sampled, key)})"
        for key, name in _METRICS.items()
        if key in sampled
    ]


def _latest(errors: dict[str, Any]) -> list[str]:
    key = next(key for key in ("deviance", "rmse", "log_loss") if key in errors)
    return [
        f"{_METRICS[key]} {_figure(errors[key])} ({_beside(errors, key)}) on "
        f"{_count(errors['rows'], 'new row')}, before the model had learned them"
    ]


def _refit(reasons: list[str]) -> list[str]:
    return ["would now do clearly better:", *reasons] if reasons else []


def _forecast(facts: dict[str, Any] | None) -> list[str]:
    if facts is None:
        return []
    steps = f"{_count(facts['horizon'], 'step')} of {'about ' * (not facts['regular'])}"
    said = [f"{facts['horizon_length']} ahead, in {steps}{facts['step']}"]
    if half_life := facts["half_life"]:
        said.append(f"recent rows count more, with a half-life of {half_life}")
    return said


def _backtest(found: dict[str, Any]) -> str:
    key, origin = "rmse" if "rmse" in found else "accuracy", found["origin"]
    origin = origin.removesuffix(" 00:00:00") if isinstance(origin, str) else f"{origin:.12g}"
    figures = f"{_figure(found[key])} (seasonal naive {_figure(found['naive'])})"
    return f"after {origin}: {_METRICS[key]} {figures}, on {_count(found['rows'], 'row')}"


def _history(facts: dict[str, Any]) -> list[str]:
    """Take the facts of a model's provenance, and word them."""
    facts.pop("files", None)  # the last source has them
    sources, version = facts.pop("sources"), facts.pop("version")
    said = [f"{len(sources) - _MOST_SOURCES:,} earlier sources (see --json)"]
    said = said * (len(sources) > _MOST_SOURCES) + [
        f"{source['name']}: {_count(source['rows'], 'row')} in {_count(source['files'], 'file')}"
        for source in sources[-_MOST_SOURCES:]
    ]
    changes = [_count(n, what) for what in ("update", "merge") if (n := facts.pop(f"{what}s"))]
    last = ", ".join([f"daskelm {version}", *changes]) if version else "not recorded"
    return [*said, last]


def _count(number: int, what: str) -> str:
    return f"{number:,} {what}{'s' * (number != 1)}"


def _titled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, text) for index, text in enumerate(texts)]

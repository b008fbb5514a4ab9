"""Turning a command's result or a model's facts into labelled lines for people.

*Facts* are the dictionary that a command prints for ``--json``. They are of three kinds: a model's
from `facts.describe`, the *metrics* of an evaluation, and a dry run's estimates. Metrics include
those of *references*, which are other predictions for the same rows, such as a constant.
"""

from datetime import timedelta
from html import escape

from dask.utils import format_bytes

from daskelm._io.report.facts import Facts
from daskelm._io.report.text import printable

Lines = list[tuple[str, str]]  # Each has a label and a text. An empty label continues the last one.

CRITERIA = {
    "loo": "leave-one-out",
    "gcv": "generalised cross-validation",
    "kfold": "5-fold cross-validation",
    "holdout": "held-out rows",
    "groups": "held-out groups",
    "forward": "later times",
}
NO_IMPORTANCE = "the model is not clearly better than a constant"
_METRICS = {
    "deviance": "deviance",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "mase": "MASE",
    "wape": "WAPE",
    "bias": "bias",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "average_precision": "average precision",
}
# The incumbent is the user's existing model. The seasonal naive forecast repeats the last cycle.
_REFERENCES = {"against": "incumbent", "naive": "seasonal naive", "baseline": "constant"}
# Lists are cut short so that a summary fits on a screen or two.
_MAX_SOURCES = 5
_MAX_CLASSES = 12
_MAX_COLUMN_NOTES = 30
_MAX_IMPORTANT_COLUMNS = 5


class Summary(str):
    """Text that Python's prompt shows without quotes, and a notebook as a table."""

    html = ""

    @classmethod
    def of(cls, facts: Facts) -> "Summary":
        summary = cls(as_text(facts))
        style = 'style="text-align: left"'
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


def as_text(facts: Facts) -> str:
    """Return the `lines` of the facts as one text, with the labels in a column."""
    return "\n".join(f"{label:<17} {printable(text)}" for label, text in lines(facts))


def lines(facts: Facts) -> Lines:
    """Return the lines for facts of any of the three kinds."""
    if "baseline" in facts:
        return _evaluation_lines(facts)
    if "layer" in facts:
        return [*_data_lines(facts), *_fit_lines(facts), *_quality_lines(facts), *_job_lines(facts)]
    return _plain_lines(facts)


def references(metrics: Facts) -> dict[str, Facts]:
    """Return the metrics of each reference with which the model is compared, by its name."""
    return {name: metrics[key] for key, name in _REFERENCES.items() if key in metrics}


def metric_rows(metrics: Facts) -> list[tuple[str, ...]]:
    """Return a table with each metric's name, the model's value, and those of its `references`."""
    predictors = metrics, *references(metrics).values()
    return [
        (
            _capitalised(name),
            *(number(predictor[key]) if key in predictor else "" for predictor in predictors),
        )
        for key, name in _METRICS.items()
        if key in metrics
    ]


def _evaluation_lines(metrics: Facts) -> Lines:
    """Return a line for each metric of `evaluate`, and for any threshold and quantiles."""
    shown = [("Rows", f"{metrics['rows']:,}")]
    for key, name in _METRICS.items():
        if key in metrics:
            shown.append((_capitalised(name), _compared(metrics, key, width=10)))
    if "threshold" in metrics:
        texts = [
            f"{name} {number(metrics[name.lower()])}" for name in ("precision", "recall", "F1")
        ]
        shown.append((f"From {metrics['threshold']:g} up", ", ".join(texts)))
    for level in metrics.get("quantiles", ()):
        pinball = number(level["pinball"])
        text = f"pinball loss {pinball}, with {level['coverage']:.1%} at or below it"
        shown.append((f"Quantile {level['quantile']:g}", text))
    return shown


def _plain_lines(facts: Facts) -> Lines:
    """Return a line for each fact that is not ``None``, as a rule labelled by its key."""
    shown = []
    for key, value in facts.items():
        if value is None:
            continue
        if key == "skipped":
            shown += _left_out_lines(value)
            continue
        if "bytes" in key:
            text = format_bytes(value)
        elif "seconds" in key:
            text = f"{value:.1f} s" if value < 60 else str(timedelta(seconds=round(value)))
        else:
            text = f"{value:,}" if isinstance(value, int) else str(value)
        label = key.replace("_", " ").replace("bytes", "memory").replace("seconds", "time")
        shown.append((label.capitalize(), text))
    return shown


def _job_lines(facts: Facts) -> Lines:
    """Return the lines for what ``train`` and ``merge`` add to a model's facts."""
    shown = _plain_lines({key: facts.get(key) for key in ("seconds", "model", "hint")})
    if n_dropped := facts.get("rows_dropped"):
        text = f"{_count(n_dropped, 'row')} without a target or a weight above 0"
        shown.insert(0, ("Dropped", text))
    return shown


def _data_lines(facts: Facts) -> Lines:
    """Return the lines on what a model predicts, and from which data."""
    task = facts["task"]
    if facts["target"]:
        task += f" of {', '.join(facts['target'])}"
    if facts["exposure"]:
        task += f", per unit of {facts['exposure']}"
    shown = [("Task", task)]
    if classes := facts["classes"]:
        more = f", ... ({len(classes)})" if len(classes) > _MAX_CLASSES else ""
        shown.append(("Classes", ", ".join(map(str, classes[:_MAX_CLASSES])) + more))
    shown.append(("Data", f"{facts['rows']:,} rows, {facts['inputs']:,} inputs"))
    shown += _labelled("Trained on", _provenance(facts))

    notes = [f"{name}: {note}" for name, note in facts["columns"].items()]
    if len(notes) > _MAX_COLUMN_NOTES:
        notes[_MAX_COLUMN_NOTES:] = [f"and {len(notes) - _MAX_COLUMN_NOTES:,} more (see --json)"]
    shown += _labelled("Columns", notes)
    constraints = [
        f"{'rises' if direction > 0 else 'falls'} with {name}"
        for name, direction in facts["monotonic"].items()
    ]
    shown += _labelled("Monotone", constraints)
    if facts["offset"] is not None:  # It is empty for offsets that were not a named column.
        shown.append(("Offset", f"{facts['offset'] or 'given with the rows'}, added to the score"))
    if facts["forecast"]:
        shown += _labelled("Forecast", _forecast(facts["forecast"]))
    return shown


def _fit_lines(facts: Facts) -> Lines:
    """Return the lines on a model's terms, its solver and its penalty."""
    solver = facts["solver"]
    if facts["status"]:
        solver += f" ({_count(facts['iterations'], 'step')}, {facts['status']})"
    objective = facts["objective"]
    if facts["huber_threshold"]:
        objective += f" with a threshold of {number(facts['huber_threshold'])}"
    penalty = f"alpha {facts['alpha']:.3g}, l1_ratio {facts['l1_ratio']:g}"
    if facts["candidates"] > 1:
        penalty += f" (best of {facts['candidates']})"
    return [
        ("Hidden layer", f"{facts['neurons']:,} neurons: {facts['layer']}"),
        *_word_lines(facts["words"]),
        *facts["terms"].items(),
        *_left_out_lines(facts["skipped"]),
        ("Solver", f"{solver}, {objective}, {facts['passes']} passes"),
        ("Penalty", penalty),
    ]


def _word_lines(by_column: dict[str, Facts]) -> Lines:
    texts = []
    for name, words in by_column.items():
        texts.append(f"{words['neurons']:,} for {name}")
        for label, strongest in list(words["strongest"].items())[:_MAX_CLASSES]:
            texts.append(f"  {label}: {', '.join(strongest)}")
    return _labelled("Word neurons", texts)


def _left_out_lines(skipped: dict[str, str]) -> Lines:
    """Return a line for each term that a fit leaves out, with the reason."""
    return _labelled("Left out", [f"{term.lower()}: {reason}" for term, reason in skipped.items()])


def _quality_lines(facts: Facts) -> Lines:
    """Return the lines on a model's errors, its weights and its most important columns."""
    shown = _labelled("Validation", _validation(facts))
    backtests = list(map(_backtest, facts["validation"].get("origins", ())))
    if backtests:
        backtests.append("with a structure that was chosen on all rows, which `backtest` avoids")
    shown += _labelled("Backtests", backtests)
    if facts["upkeep"]:
        shown.append(("Last update", _last_update(facts["upkeep"]["latest"])))
    if facts["refit"]:
        shown += _labelled("Refit", ["would now do clearly better:", *facts["refit"]])
    n_nonzero = facts["nonzero_weights"]
    shown.append(("Read-out", f"{n_nonzero:,} of {facts['weights']:,} weights are not zero"))
    if facts["importance"] == {}:
        return [*shown, ("Importance", f"none: {NO_IMPORTANCE}")]
    shares = facts["importance"] or facts["relevance"]
    top = [f"{name} {shares[name]:.0%}" for name in shares][:_MAX_IMPORTANT_COLUMNS]
    shown.append(("Importance" if facts["importance"] else "Most relevant", ", ".join(top)))
    return shown


def _validation(facts: Facts) -> list[str]:
    """Return the metric over all validation rows, if known, and then those of a sample of them."""
    criterion = facts["criterion"]
    overall = facts["validation_metric"]
    sampled = facts["validation"]
    texts = []
    if overall and criterion:
        name, value = overall
        texts.append(f"{name} {number(value)}, by {CRITERIA[criterion]}")
    if sampled:
        # With a fixed penalty or GCV, the sample's rows are still left out one by one.
        method = CRITERIA["loo" if criterion in (None, "gcv") else criterion]
        if facts["upkeep"]:
            overall, method = None, "rows that the model had not yet learned"
        texts.append(f"on {sampled['rows']:,} sampled rows{'' if overall else f', by {method}'}:")
        texts += [
            f"{name} {_compared(sampled, key)}" for key, name in _METRICS.items() if key in sampled
        ]
    if facts["caveat"]:
        texts.append(facts["caveat"])
    return texts


def _last_update(metrics: Facts) -> str:
    key = next(key for key in ("deviance", "rmse", "log_loss") if key in metrics)
    return (
        f"{_METRICS[key]} {_compared(metrics, key)} on {_count(metrics['rows'], 'new row')}, "
        "before the model had learned them"
    )


def _forecast(forecast: Facts) -> list[str]:
    steps = _count(forecast["horizon"], "step")
    about = "" if forecast["regular"] else "about "
    horizon = f"{forecast['horizon_length']} ahead, in {steps} of {about}{forecast['step']}"
    return [f"{horizon}, after {forecast['last_time']}"]


def _backtest(backtest: Facts) -> str:
    """Return the error of a forecast from one *origin*, the last time that it could see."""
    key = "rmse" if "rmse" in backtest else "accuracy"
    origin = backtest["origin"]
    origin = origin.removesuffix(" 00:00:00") if isinstance(origin, str) else f"{origin:.12g}"
    errors = f"{number(backtest[key])} (seasonal naive {number(backtest['naive'])})"
    return f"after {origin}: {_METRICS[key]} {errors}, on {_count(backtest['rows'], 'row')}"


def _provenance(facts: Facts) -> list[str]:
    """Return the latest sources of a model's rows, and then its version, updates and merges."""
    texts = [
        f"{source['name']}: {_count(source['rows'], 'row')} in {_count(source['files'], 'file')}"
        for source in facts["sources"]
    ]
    if len(texts) > _MAX_SOURCES:
        texts[:-_MAX_SOURCES] = [f"{len(texts) - _MAX_SOURCES:,} earlier sources (see --json)"]
    if not facts["version"]:
        return [*texts, "not recorded"]
    counts = {"update": facts["updates"], "merge": facts["merges"]}
    changes = [_count(count, noun) for noun, count in counts.items() if count]
    return [*texts, ", ".join([f"daskelm {facts['version']}", *changes])]


def _compared(metrics: Facts, key: str, width: int = 0) -> str:
    """Return a metric and its references, as in "0.5 (constant 1.2)". ``width`` pads the first."""
    others = [
        f"{name} {number(other[key])}"
        for name, other in references(metrics).items()
        if key in other
    ]
    value = number(metrics[key])
    return f"{value.ljust(width)} ({', '.join(others)})" if others else value


def number(value: float | None) -> str:
    """Return four significant digits, or all whole digits if that avoids an exponent."""
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e15 else f"{value:.4g}"


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _capitalised(name: str) -> str:
    """Return the name with a capital first letter. Unlike `str.capitalize`, it keeps "RMSE"."""
    return name[0].upper() + name[1:]


def _labelled(label: str, texts: list[str]) -> Lines:
    """Return a line for each text, of which only the first shows the label."""
    return [("" if index else label, text) for index, text in enumerate(texts)]

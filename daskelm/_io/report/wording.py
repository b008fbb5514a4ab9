"""Turning a command's result or a model's facts into labelled lines for people.

*Facts* are the dictionary that a command prints for ``--json``. They are of three kinds: a model's
from `facts.describe`, the *metrics* of an evaluation, and a dry run's estimates. Metrics include
those of *references*, which are other predictions for the same rows, such as a constant.

A model is a sum of *terms*, such as its hidden layer, and that sum is a row's *score*. Its
*structure* is which terms and neurons it has, and its *upkeep* is the record of its updates. A
column's *importance* is the loss that shuffling it adds, and its *relevance* is its share of the
weights. *Blocks* are the chunks in which rows are read, and a *pass* is one reading of all rows.
"""

from datetime import timedelta
from html import escape

from dask.utils import format_bytes

from daskelm._errors import MAX_LISTED, printable
from daskelm._io.report.facts import Facts

Lines = list[tuple[str, str]]  # Each has a label and a text. An empty label continues the last one.
# Each label has the text of one line, a list of several, or None if it is not to be shown.
Entries = dict[str, str | list[str] | None]

# How each criterion measures a model's error, in words that can follow "measured".
CRITERIA = {
    "loo": "by leave-one-out",
    "gcv": "by generalised cross-validation",
    "kfold": "by 5-fold cross-validation",
    "holdout": "on rows held out from training",
    "groups": "on groups held out from training",
    "forward": "by predicting later times",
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
# The keys are names that model files and JSON use, and that would mislead in a summary.
# "Levels" is the term that follows each time series by exponential smoothing.
_TERM_LABELS = {"Levels": "Series smoothing"}
_SOLVER_NAMES = {"rows": "ridge's dual form"}
# Lists are cut short so that a summary fits on a screen or two.
_MAX_CLASSES = 12
_MAX_COLUMN_NOTES = 30
_MAX_IMPORTANT_COLUMNS = 5


class Summary(str):
    """Text that Python's prompt shows without quotes, and a notebook as a table."""

    html = ""

    @classmethod
    def of(cls, facts: Facts) -> "Summary":
        """Return the summary of a model with these facts."""
        lines = summary_lines(facts)
        summary = cls(as_text(lines))
        style = 'style="text-align: left"'
        rows = (
            f"<tr><th {style}>{escape(label)}</th><td {style}>{escape(printable(text))}</td></tr>"
            for label, text in lines
        )
        summary.html = f"<table>{''.join(rows)}</table>"
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def as_text(lines: Lines) -> str:
    """Return the lines as one text, with the labels in a column."""
    return "\n".join(f"{label:<17} {printable(text)}" for label, text in lines)


def _labelled(entries: Entries) -> Lines:
    """Return a line for each text. Of an entry's several texts, only the first shows the label."""
    lines = []
    for label, texts in entries.items():
        for index, text in enumerate([texts] if isinstance(texts, str) else texts or ()):
            lines.append(("" if index else label, text))
    return lines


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


def evaluation_lines(metrics: Facts) -> Lines:
    """Return a line for each metric of the command ``evaluate``.

    Further lines are for any decision threshold of a classifier, and any predicted quantiles.
    """
    lines = [("Rows", f"{metrics['rows']:,}")]
    for key, name in _METRICS.items():
        if key in metrics:
            lines.append((_capitalised(name), _compared(metrics, key, width=10)))
    if "threshold" in metrics:
        texts = [
            f"{name} {number(metrics[name.lower()])}" for name in ("precision", "recall", "F1")
        ]
        lines.append((f"From {metrics['threshold']:g} up", ", ".join(texts)))
    for level in metrics.get("quantiles", ()):
        pinball = number(level["pinball"])
        text = f"pinball loss {pinball}, with {level['coverage']:.1%} at or below it"
        lines.append((f"Quantile {level['quantile']:g}", text))
    return lines


def estimate_lines(facts: Facts) -> Lines:
    """Return the lines of a dry run, which estimates what a fit would cost without making it."""
    disk_bytes = facts["temporary_bytes"]
    return _labelled(
        {
            "Rows": f"{facts['rows']:,}",
            "Blocks": f"{facts['blocks']:,}",
            "Left out": _left_out(facts.get("skipped", {})),
            "Solver": _solver_name(facts.get("solver", "")) or None,
            "Passes": str(facts["passes"]),
            "Threads": str(facts["threads"]),
            "Memory per worker": format_bytes(facts["bytes_per_worker"]),
            "Memory at client": format_bytes(facts["bytes_at_client"]),
            "Temporary files": disk_bytes and format_bytes(disk_bytes),
            "Estimated time": _duration(facts["estimated_seconds"]),
        }
    )


def summary_lines(facts: Facts) -> Lines:
    """Return the lines on a model, and on the run of ``train`` or ``merge`` that has made it."""
    n_dropped = facts.get("rows_dropped")
    return _labelled(
        {
            **_data_entries(facts),
            **_fit_entries(facts),
            **_quality_entries(facts),
            "Dropped": f"{_count(n_dropped, 'row')} without a target or a weight above 0"
            if n_dropped
            else None,
            "Time": _duration(facts["seconds"]) if "seconds" in facts else None,
            "Model": facts.get("model"),
            "Hint": facts.get("hint"),
        }
    )


def _data_entries(facts: Facts) -> Entries:
    """Return what a model predicts, and from which data."""
    task = facts["task"]
    if facts["target"]:
        task += f" of {', '.join(facts['target'])}"
    if facts["exposure"]:
        task += f", per unit of {facts['exposure']}"
    classes = facts["classes"]
    notes = [f"{name}: {note}" for name, note in facts["columns"].items()]
    entries: Entries = {
        "Task": task,
        "Classes": classes and ", ".join(_shortened(list(map(str, classes)), _MAX_CLASSES)),
        "Data": f"{_count(facts['rows'], 'row')}, {_count(facts['inputs'], 'input')}",
        "Trained on": _provenance(facts),
        "Columns": _shortened(notes, _MAX_COLUMN_NOTES),
        "Monotone": [
            f"{'rises' if direction > 0 else 'falls'} with {name}"
            for name, direction in facts["monotonic"].items()
        ],
    }
    if facts["offset"] is not None:  # It is empty for offsets that were not a named column.
        entries["Offset"] = f"{facts['offset'] or 'given with the rows'}, added to the score"
    if forecast := facts["forecast"]:
        about = "" if forecast["regular"] else "about "
        entries["Forecast"] = (
            f"{forecast['horizon_length']} ahead, in {_count(forecast['horizon'], 'step')} of "
            f"{about}{forecast['step']}, after {forecast['last_time']}"
        )
    return entries


def _fit_entries(facts: Facts) -> Entries:
    """Return a model's terms, its solver and its penalty.

    *Word neurons* are the features of a bag-of-words model for a column of free text.
    """
    solver = _solver_name(facts["solver"])
    if facts["status"]:
        solver += f" ({_count(facts['iterations'], 'step')}, {facts['status']})"
    objective = facts["objective"]
    if facts["huber_threshold"]:
        objective += f" with a threshold of {number(facts['huber_threshold'])}"
    penalty = f"alpha {facts['alpha']:.3g}, l1_ratio {facts['l1_ratio']:g}"
    if facts["candidates"] > 1:
        penalty += f" (best of {facts['candidates']})"
    word_texts = []
    for name, words in facts["words"].items():
        word_texts.append(f"{words['neurons']:,} for {name}")
        for class_name, top_words in list(words["strongest"].items())[:_MAX_CLASSES]:
            word_texts.append(f"  {class_name}: {', '.join(top_words)}")
    kinds_of_neurons = facts["layer"]
    return {
        "Hidden layer": f"{facts['neurons']:,} neurons: {kinds_of_neurons}",
        "Word neurons": word_texts,
        **{_TERM_LABELS.get(term, term): text for term, text in facts["terms"].items()},
        "Left out": _left_out(facts["skipped"]),
        "Solver": f"{solver}, {objective}, {facts['passes']} passes",
        "Penalty": penalty,
    }


def _solver_name(solver: str) -> str:
    return _SOLVER_NAMES.get(solver, solver)


def _left_out(skipped: dict[str, str]) -> list[str]:
    """Return each term that a fit leaves out, with the reason."""
    return [f"{_TERM_LABELS.get(term, term).lower()}: {why}" for term, why in skipped.items()]


def _quality_entries(facts: Facts) -> Entries:
    """Return a model's errors, its number of weights and its most important columns.

    A *backtest* is a forecast from a time in the past. ``facts["refit"]`` has any reasons why a new
    fit would beat the model as it has been updated.
    """
    backtests = list(map(_backtest, facts["validation"].get("origins", ())))
    if backtests:  # The command `backtest` repeats the whole fit at each origin.
        backtests.append("with a structure that was chosen on all rows, which `backtest` avoids")
    importance = facts["importance"]
    if importance is None:
        ranking = {"Most relevant": _leading_columns(facts["relevance"])}
    else:
        ranking = {"Importance": _leading_columns(importance) or f"none: {NO_IMPORTANCE}"}
    return {
        "Validation": _validation(facts),
        "Backtests": backtests,
        "Last update": facts["upkeep"] and _last_update(facts["upkeep"]["latest"]),
        "Refit": facts["refit"] and ["would now do clearly better:", *facts["refit"]],
        "Read-out": f"{facts['nonzero_weights']:,} of {facts['weights']:,} weights are not zero",
        **ranking,
    }


def _leading_columns(shares: dict[str, float]) -> str:
    texts = [f"{name} {share:.0%}" for name, share in shares.items()]
    return ", ".join(texts[:_MAX_IMPORTANT_COLUMNS])


def _validation(facts: Facts) -> list[str]:
    """Return the metric over all validation rows, if known, and then the metrics of a sample.

    The "caveat", if there is one, says why these figures may be too optimistic.
    """
    criterion = facts["criterion"]
    texts = []
    if facts["validation_metric"] and criterion:
        name, value = facts["validation_metric"]
        texts.append(f"{name} {number(value)}, {CRITERIA[criterion]}")
    if sampled := facts["validation"]:
        # With a fixed penalty or GCV, the sample's rows are still left out one by one.
        method = CRITERIA["loo" if criterion in (None, "gcv") else criterion]
        if facts["upkeep"]:
            method = "on rows that the model had not yet learned"
        texts.append(f"measured {method}, with a sample of {sampled['rows']:,} rows:")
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


def _backtest(backtest: Facts) -> str:
    """Return the error of a forecast from one *origin*, the last time that it could see."""
    key = "rmse" if "rmse" in backtest else "accuracy"
    origin = backtest["origin"]
    origin = origin.removesuffix(" 00:00:00") if isinstance(origin, str) else f"{origin:.12g}"
    errors = f"{number(backtest[key])} (seasonal naive {number(backtest['naive'])})"
    return f"after {origin}: {_METRICS[key]} {errors}, on {_count(backtest['rows'], 'row')}"


def _provenance(facts: Facts) -> list[str]:
    """Return the sources of a model's rows, latest first, and its version, updates and merges."""
    sources = [
        f"{source['name']}: {_count(source['rows'], 'row')} in {_count(source['files'], 'file')}"
        for source in reversed(facts["sources"])
    ]
    texts = _shortened(sources, MAX_LISTED)
    if not facts["version"]:
        return [*texts, "not recorded"]
    counts = {"update": facts["updates"], "merge": facts["merges"]}
    changes = [_count(count, noun) for noun, count in counts.items() if count]
    return [*texts, ", ".join([f"daskelm {facts['version']}", *changes])]


def _compared(metrics: Facts, key: str, width: int = 0) -> str:
    """Return a metric and its references, as in "0.5 (constant 1.2)".

    If there are references, the model's own value is padded to ``width`` characters.
    """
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


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _shortened(texts: list[str], limit: int) -> list[str]:
    """Return up to ``limit`` of the texts, and then the number of any others."""
    n_others = len(texts) - limit
    return [*texts[:limit], f"and {n_others:,} more (see --json)"] if n_others > 0 else texts

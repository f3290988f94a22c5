"""Lays out all trials as rows, for the page's table and for trials.csv."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from search._core.formatting import COSTS, last_line, outcome, rounded, ultralytics_terms
from search._core.metric import any_number
from search._core.published import optimizer_of, params_of, published, recipe_params
from search._core.setting_names import changed_settings, param_value, setting_title, setting_value
from search._core.trial import Trial
from search._report.losers import why_not
from search._report.view import PREDICTIONS, View
from trainers._api.settings import SETTINGS

_FIELDS = (
    *("id", "role", "status", "device", "gpus", "global_batch", "subdivisions", "micro_batch"),
    *("learning_rate", "lr_factor", "seed", "images_seen", "updates", "map50", "map50_95"),
    *("images_per_s", "network_only_images_per_s", "data_wait_share", "train_s", "peak_memory_mib"),
    *("card_memory_mib", "power_w", "energy_j", "restarts", "mlflow_run_id"),
    *("warmup_factor", "rerun_of", "test_map50", "test_map50_95", "noise_scale"),
)
# These follow the fields above, so that those keep their columns.
_LATER_FIELDS = (*(name for name in SETTINGS if name not in _FIELDS), "precision", "recall")
# These explain a trial's rate and time, so they stand beside its results.
_MAIN_SETTINGS = ("optimizer", "length_factor")
_MOST_CLASS_COLUMNS = 100
_MOST_METRIC_COLUMNS = 3
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Column:
    title: str
    value: Callable[[Trial], Any]
    format: Callable[[Any], str] = str
    is_text: bool = False

    def text(self, trial: Trial) -> str:
        value = self.value(trial)
        return "–" if value is None else self.format(value)


def columns(view: View) -> dict[str, Column]:
    """Returns the columns of the page's table, except those for which no trial has a value."""

    def final(trial: Trial, value: float | None) -> float | None:
        return value if trial.status == "finished" else None

    (cost, cost_name), score = view.cost, view.goal.score
    of_class = Column(score.label, lambda t: final(t, score.measured(t)), "{:.3f}".format)
    changed = changed_settings(view.trials)
    rule = "its rule" if "optimizer" in changed else view.rule("recipe")[0]
    every = {
        "status": Column("Status", outcome, is_text=True),
        "gpus": Column(view.ranks_title, lambda t: t.gpus),
        "global_batch": Column("Global batch", lambda t: t.global_batch),
        "subdivisions": Column("Subdi\N{SOFT HYPHEN}visions", lambda t: t.subdivisions),
        "micro_batch": Column("Micro-batch", lambda t: t.layout.micro_batch),
        "learning_rate": Column("Rate", lambda t: t.learning_rate, "{:.3g}".format),
        "lr_factor": Column(f"×\N{NO-BREAK SPACE}{rule}", lambda t: t.lr_factor, "{:.2f}".format),
        **{name: _setting_column(view, name) for name in changed if name in _MAIN_SETTINGS},
        **{key: _argument_column(key) for trial in view.trials for key in ultralytics_terms(trial)},
        "map50": Column("mAP@0.5", lambda t: final(t, t.map50), "{:.3f}".format),
        "map50_95": Column("mAP@ 0.5:0.95", lambda t: final(t, t.map50_95), "{:.3f}".format),
        **({view.goal.metric: of_class} if score.class_index is not None else {}),
        **{f"metrics.{name}": _metric_column(name) for name in _shown_metrics(view)},
        "time": Column("Predicted time", view.predicted, COSTS["time"]),
        cost: Column(f"Predicted {cost_name}", lambda t: view.predicted(t, cost), COSTS[cost]),
        "images_per_s": Column("Images/s", view.timings.speed, rounded),
        "data_wait_share": Column("Data wait", lambda t: view.timings.retimed(t).data_wait_share, "{:.0%}".format),
        "peak_memory_mib": Column("Peak MiB", lambda t: t.peak_memory_mib, rounded),
        "restarts": Column("Restarts", lambda t: t.restarts or None),
        "reason": Column("Why not the best", lambda t: why_not(view, t), is_text=True),
        **{name: _setting_column(view, name) for name in changed if name not in _MAIN_SETTINGS},
        **{f"params.{name}": _param_column(view, name) for name in recipe_params(view.state)},
    }
    return {key: column for key, column in every.items() if any(column.value(t) is not None for t in view.all_trials)}


def trial_tables(view: View) -> tuple[dict[str, Column], dict[str, Column]]:
    """Splits the columns into the trials' results and the rest, since one table would be too wide."""
    every = columns(view)
    further = {"micro_batch", "lr_factor", *SETTINGS, *(key for t in view.trials for key in ultralytics_terms(t))}
    further |= {"data_wait_share", "peak_memory_mib", "restarts"}
    further = further.difference(_MAIN_SETTINGS) | {key for key in every if key.startswith("params.")}
    return {k: x for k, x in every.items() if k not in further}, {k: x for k, x in every.items() if k in further}


def _shown_metrics(view: View) -> list[str]:
    return sorted(view.metrics, key=lambda name: name != view.goal.metric)[:_MOST_METRIC_COLUMNS]


def _metric_column(name: str) -> Column:
    return Column(name, lambda t: t.metrics.get(name) if t.status == "finished" else None, any_number)


def _param_column(view: View, name: str) -> Column:
    is_text = isinstance(recipe_params(view.state)[name], bool | str)
    return Column(name, lambda t: params_of(t, view.state).get(name), param_value, is_text)


def _argument_column(key: str) -> Column:
    return Column(key, lambda t: float(text) if (text := ultralytics_terms(t).get(key)) else None, "{:g}".format)


def _setting_column(view: View, name: str) -> Column:
    title, format_value = setting_title(name).capitalize(), partial(setting_value, name)
    if name == "optimizer":
        return Column(title, lambda t: format_value(optimizer_of(t, view.state) or t.optimizer), is_text=True)
    value = attrgetter(name)
    if any(isinstance(value(trial), bool | str) for trial in view.trials):
        return Column(title, lambda t: format_value(value(t)), is_text=True)
    return Column(title, value, format_value)


def as_csv(view: View) -> bytes:
    """Returns trials.csv, with the names and unrounded numbers of result.json. What was not measured is empty."""
    classes = view.state["classes"] if len(view.state["classes"]) <= _MOST_CLASS_COLUMNS else []
    text = io.StringIO()
    # Quoted text also stays in one cell where a spreadsheet splits at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    names = (*_FIELDS, *_LATER_FIELDS)
    last = [*(f"ap50 {name}" for name in classes), *(f"params.{name}" for name in recipe_params(view.state))]
    last += (f"metrics.{name}" for name in view.metrics)
    writer.writerow([*names, *PREDICTIONS.values(), "best", "sweep", "reason", *last])
    for trial in view.all_trials:
        fields = published(trial, view.state)
        scores = (trial.ap_per_class or [None] * len(classes))[: len(classes)]
        row = [
            *(fields[name] for name in names),
            *(None if (g, trial.device) == ("gpu_hours", "cpu") else view.predicted(trial, g) for g in PREDICTIONS),
            int(view.finished and trial is view.best),
            view.name,
            last_line(trial.reason),
            *(score and score[0] for score in scores),
            *(fields["params"].get(name) for name in recipe_params(view.state)),
            *map(trial.metrics.get, view.metrics),
        ]
        writer.writerow(map(as_cell, row))
    return text.getvalue().encode(errors="backslashreplace")


def as_cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{value}"
    return value

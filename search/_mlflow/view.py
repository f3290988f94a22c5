"""The view in which MLflow's UI shows a sweep's trials: their order, the table's columns and the first charts.

The keys are those that the UI writes when a user saves a view. MLflow does not document them, so a browser test
opens the result. Importing this does not import MLflow.
"""

import json
from collections.abc import Sequence
from typing import Any

from search._core.goal import Goal
from search._core.published import recipe_params
from search._core.setting_names import changed_settings
from search._core.state import SweepState
from search._core.trial import Trial
from search._store.metrics import SCHEDULED_RATE, curve_of, metric_of

ORDER_TAG = "order"
_TRIED = ("gpus", "global_batch", "subdivisions", "learning_rate")
_OVERVIEW, _CURVES = "What was tried", "Curves"
# MLflow always shows these two columns. We shrink one to its status icon and put the other last, to fit 1280 px.
_CREATED, _DURATION = "runDateAndNestInfo", "duration"


def order_of(state: SweepState, trial: Trial) -> str:
    """Returns the tag by which the view sorts. MLflow draws the first ten runs, and a view cannot pick others."""
    groups = (
        trial.id == state.get("best"),
        trial.role == "baseline",
        trial.id in (state.get("portable"), (state.get("verdict") or {}).get("finalist")),
        trial.status == "running",
        trial.status == "finished" and not trial.rerun_of,
        not trial.rerun_of,
        trial.rerun_of == state.get("best"),
        True,
    )
    return f"{groups.index(True)}-{trial.number:05}"


def selection(parent_id: str) -> dict[str, str]:
    """Returns the keys that select a sweep's trials, as an address has them. In this order they are not nested."""
    trials = f"tags.`mlflow.parentRunId` = '{parent_id}'"
    return {"searchFilter": trials, "orderByKey": f"tags.`{ORDER_TAG}`", "orderByAsc": "true"}


def saved_view(state: SweepState, trials: Sequence[Trial], parent_id: str) -> tuple[str, str]:
    """Returns the key and the value of the experiment's tag that holds the view."""
    view = json.dumps(selection(parent_id) | layout(state, trials))
    saved = {"name": f"Trials of sweep {parent_id[:8]}", "createdAt": round(state["started_at"] * 1000), "state": view}
    return f"mlflow.sharedViewState.{parent_id}", json.dumps(saved)


def layout(state: SweepState, trials: Sequence[Trial]) -> dict[str, Any]:
    """Returns the part of the view that suits any of the experiment's runs."""
    goal = Goal.of(state).score
    score = "map50_95" if goal.name == "map50_95" else metric_of(curve_of(goal.in_training.name))
    searched = [*changed_settings(trials), *recipe_params(state)]
    columns = [
        *(("params", name) for name in _TRIED),
        *(("metrics", name) for name in ("images_per_s", "peak_memory_mib", score)),
        ("tags", "outcome"),
        *(("params", name) for name in searched),
        *(("metrics", name) for name in ("predicted_time_s", "map50", "map50_95")),
    ]
    widths = {f"{kind}.`{name}`": _width(name) for kind, name in columns}
    fixed = {"attributes.`Run Name`": 146, _CREATED: 40}
    curves = dict.fromkeys([score, "loss", "images_per_s", SCHEDULED_RATE])
    overview = {"type": "PARALLEL", "selectedParams": _TRIED, "selectedMetrics": ["images_per_s", score]}
    charts = [
        # A diverged trial's loss would flatten the others on a linear axis. A user's own loss may be negative.
        *(_curve(name, is_logarithmic=name == "loss" and goal.is_map) for name in curves),
        overview | {"metricSectionId": _OVERVIEW, "showAllRuns": True},
    ]
    return {
        "orderByKey": f"tags.`{ORDER_TAG}`",
        "orderByAsc": True,
        "selectedColumns": [*widths],
        "columnOrder": [*fixed, *widths, _DURATION],
        "columnWidths": fixed | widths,
        "compareRunCharts": [
            {"uuid": f"chart{number}", "isGenerated": False, "deleted": False} | chart
            for number, chart in enumerate(charts)
        ],
        # MLflow adds a chart for every other metric, in sections below ours.
        "compareRunSections": [
            {"uuid": name, "name": name, "columns": across, "display": True, "isReordered": True}
            for name, across in ((_CURVES, 2), (_OVERVIEW, 1))
        ],
        "isAccordionReordered": True,
    }


def _width(heading: str) -> int:
    """Returns the pixels for a column's heading, and for three decimals of a score."""
    return 52 if heading == "gpus" else max(78, 22 + round(6.8 * len(heading)))


def _curve(metric: str, *, is_logarithmic: bool) -> dict[str, Any]:
    return {
        "type": "LINE",
        "metricSectionId": _CURVES,
        "metricKey": metric,
        "scaleType": "log" if is_logarithmic else "linear",
        "xAxisKey": "step",
        "lineSmoothness": 0,  # Without this, MLflow draws a smoothed curve that lags behind the measured one.
        "useGlobalXaxisKey": True,
        "useGlobalLineSmoothing": True,
    }

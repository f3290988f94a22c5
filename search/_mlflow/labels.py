"""The params and tags of a sweep's MLflow runs."""

import json
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from search._core.published import published
from search._core.setting_names import param_value
from search._core.state import SweepState
from search._core.trial import Trial
from search._mlflow.location import tracking_id
from search._mlflow.texts import DESCRIPTION_TAG, sweep_description
from search._mlflow.view import ORDER_TAG, order_of
from search._plan.compatibility import FIXED_KEYS
from trainers._api.settings import SETTINGS

_PARAMS = ("device", "gpus", "global_batch", "subdivisions", "micro_batch", "learning_rate", "lr_factor", "seed")
_LONGEST_TAG = 5000


def sweep_params(state: SweepState) -> dict[str, str]:
    """Returns the sweep's keys that can never change. MLflow's params are immutable, so the others become tags."""
    fixed = set(FIXED_KEYS) - ({"budget.images"} if state["provisional"] else set())
    params = {key: value for key, value in _flattened(state["sweep"]) if key in fixed}
    if not state["abilities"].get("has_model", True):
        params |= {f"recipe.{name}": param_value(value) for name, value in json.loads(state["cfg"]).items()}
    return params


def sweep_tags(state: SweepState, trial: Callable[[str], Trial]) -> dict[str, str]:
    tags = {key: value for key, value in _flattened(state["sweep"]) if key not in FIXED_KEYS}
    tags |= _common_tags(state) | {"role": "sweep", "status": state["status"]}
    if original := state.get("copied_from"):
        tags["copied_from"] = original
    if best := state.get("best"):
        tags |= {"best": best, **trial(best).environment}
    if portable := state.get("portable"):
        tags["portable"] = portable
    tags["verdict"] = (state.get("verdict") or {}).get("status", "none")
    tags[DESCRIPTION_TAG] = sweep_description(state)
    return {key: value[:_LONGEST_TAG] for key, value in tags.items()}


def verdict_metrics(verdict: Mapping[str, Any]) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for name in ("speedup", "metric_delta", "map50_delta", "test_map50_delta"):
        low, high = verdict.get(f"{name}_interval") or (None, None)
        metrics |= {name: verdict.get(name), f"{name}_low": low, f"{name}_high": high}
    return metrics


def trial_params(state: SweepState, trial: Trial) -> dict[str, str]:
    """Returns what the trial tried. An unknown value is left out, since a param cannot be corrected later."""
    fields = published(trial, state)
    params = {key: str(fields[key]) for key in (*_PARAMS, *SETTINGS) if fields[key] is not None}
    # A narrow column would show 1.2345678e-05 as "1.2345…".
    params["learning_rate"] = f"{Decimal(params['learning_rate']):f}"
    params |= {name: param_value(value) for name, value in (trial.model | fields["params"]).items()}
    return params | {f"arguments.{key}": value for key, value in trial.arguments.items()}


def trial_tags(state: SweepState, trial: Trial) -> dict[str, str]:
    won = trial.id == state.get("best")
    tags = _common_tags(state) | trial.environment
    tags |= {"trial_id": trial.id, "role": trial.role, "status": trial.status}
    tags |= {"rerun_of": trial.rerun_of} if trial.rerun_of else {}
    tags |= {"outcome": "winner" if won else trial.status, "restarts": str(trial.restarts)}
    tags[ORDER_TAG] = order_of(state, trial)
    return tags | ({"best": "true"} if won else {}) | ({"reason": trial.reason[-_LONGEST_TAG:]} if trial.reason else {})


def training_tags(state: SweepState, trial: Trial) -> dict[str, str]:
    """Returns the tags of a training's run. It does not compete with the trials, so it is never tagged as best."""
    sweep = state.get("tracking_id_of_sweep", state["winner"]["sweep_id"])
    return trial_tags({**state, "best": None}, trial) | {"trained_sweep_id": sweep}


def _common_tags(state: SweepState) -> dict[str, str]:
    return {"sweep_id": tracking_id(state), **state["versions"], **state["fingerprints"]}


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, ""):
            yield prefix + key, str(value)

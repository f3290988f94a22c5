"""`yolosweep compare` shows sweeps side by side, and says which of their figures cannot be compared."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search._cli.stored_sweep import read_stored_sweep
from search._core.formatting import counted, duration, in_trainings, rounded
from search._core.goal import Goal
from search._core.metric import Metric
from search._core.published import published
from search._core.state import SweepState
from search._core.trial import Trial
from search._report.stored_result import RESULT
from search._report.terminal import format_table, say
from search._report.view import PREDICTIONS, View, read_view
from search._store.database import SweepDatabase
from search._store.folder import standing
from trainers._io.files import is_file

_SETTINGS = ("gpus", "global_batch", "subdivisions", "learning_rate", "optimizer", "length_factor")
_NONE = "-"


@dataclass(frozen=True)
class _Sweep:
    state: SweepState
    metric: Metric
    document: dict[str, Any]
    """The sweep's entry in the JSON."""


def main(folders: Sequence[Path], as_json: bool) -> None:
    sweeps = [_read(folder) for folder in folders]
    notes = list(_notes(sweeps))
    if as_json:
        print(json.dumps({"sweeps": [each.document for each in sweeps], "notes": notes}, indent=2))
        return
    columns = [_column(each) for each in sweeps]
    rows = [["", *map(str, folders)]]
    for parts in zip(*columns, strict=True):
        names = dict.fromkeys(name for part in parts for name, cell in part.items() if cell)
        rows += [[name, *(part.get(name) or _NONE for part in parts)] for name in names]
    say(format_table(rows, left=len(rows[0]), gap=3))
    if notes:
        say("\n" + "\n".join(notes))


def _read(folder: Path) -> _Sweep:
    state, _ = read_stored_sweep(folder)
    goal = Goal.of(state)
    with closing(SweepDatabase(folder)) as database:
        status, trials = standing(folder, database)
        best = next((each for each in trials if status == "finished" and each.id == state.get("best")), None)
        view = read_view(folder, database) if is_file(folder / RESULT) else None
        winner = best and _winner(best, state, goal.score, view)
    document = {
        "folder": str(folder),
        "name": state["sweep"]["name"],
        "status": status,
        "trainer": state["sweep"].get("trainer", "native"),
        "goal": goal.published(),
        "hardware": state["hardware"],
        "trial_count": sum(not each.rerun_of and each.status != "profiled" for each in trials),
        "spent": view and view.spent,
        "verdict": state.get("verdict") if status == "finished" else None,
        "best": winner,
    }
    return _Sweep(state, goal.score, document)


def _winner(best: Trial, state: SweepState, metric: Metric, view: View | None) -> dict[str, Any]:
    """Returns the winner's fields, with the score and predictions that the report shows. Those need result.json."""
    if not view:
        return published(best, state) | {"score": metric.reported(best), "reruns": 0, "runs": 1}
    predictions = {key: view.predicted(best, goal) for goal, key in PREDICTIONS.items()}
    predictions |= {PREDICTIONS["gpu_hours"]: None} if best.device == "cpu" else {}
    runs = view.scores.runs_of(best)
    counts = {"reruns": sum(bool(each.rerun_of) for each in runs), "runs": len(runs)}
    return published(best, state) | predictions | {"score": view.mean_score(best)} | counts


def _column(sweep: _Sweep) -> tuple[Mapping[str, str | None], ...]:
    """Returns the cells by row: the sweep's, the winner's settings, params, score and other figures, and the costs."""
    document, metric = sweep.document, sweep.metric
    hardware, best, spent = document["hardware"], document["best"], document["spent"] or {}
    about = {
        "status": document["status"],
        "trainer": document["trainer"],
        "cfg": sweep.state["sweep"]["cfg"],
        "data": sweep.state["sweep"]["data"],
        "hardware": "CPU processes" if hardware["device"] == "cpu" else hardware["model"] or "GPUs",
        "optimize": document["goal"]["optimize"],
    }
    costs = {
        "trials": f"{document['trial_count']:,}",
        "sweep's time": _shown(spent.get("time_s"), duration),
        "sweep's cost": _shown(spent.get("trainings"), in_trainings),
    }
    if not best:
        return about, {"winner": "none" if document["status"] == "finished" else "none yet"}, {}, {}, {}, costs
    winner = {"winner": best["id"] + " (baseline)" * (best["role"] == "baseline")}
    settings = {f"  {key}": _shown(best[key], _setting) for key in _SETTINGS}
    params = {f"  params.{name}": _setting(value) for name, value in best["params"].items()}
    runs = counted(best["runs"], "rerun" if best["runs"] == best["reruns"] else "run")
    source = f"mean of {runs}" if best["reruns"] else "one run"
    is_trained = best["status"] != "profiled"
    score = _shown(best["score"], lambda x: f"{metric.number(x)} ({source if is_trained else 'target'})")
    figures = {
        "after images": f"{best['images_seen']:,}" if is_trained else None,
        "predicted training time": _shown(best.get("predicted_time_s"), duration),
        "peak memory, MiB": _shown(best["peak_memory_mib"], rounded),
    }
    verdict = _verdict(document["verdict"], best["id"], metric)
    return about, winner | settings, params, {metric.label: score}, figures | verdict, costs


def _verdict(verdict: Mapping[str, Any] | None, winner: str, metric: Metric) -> dict[str, str | None]:
    if not verdict:
        return {"verdict": "no reruns"}
    if verdict["finalist"] != winner:  # The figures are those of a finalist that has lost.
        return {"verdict": f"{verdict['finalist']} {verdict['status']}"}

    def ranged(key: str, text: Callable[[float], str]) -> str | None:
        ends = verdict.get(f"{key}_interval")
        interval = f" ({text(ends[0])} to {text(ends[1])})" if ends else ""
        return _shown(verdict.get(key), lambda value: text(value) + interval)

    delta = "metric_delta" if "metric_delta" in verdict else "map50_delta"
    return {
        "verdict": verdict["status"],
        "speedup over its baseline": ranged("speedup", lambda ratio: f"{ratio:.2f}×"),
        f"change in {metric.label}": ranged(delta, lambda change: metric.change(metric.sign * change)),
    }


def _shown(value: Any, text: Callable[[Any], str]) -> str | None:
    return None if value is None else text(value)


def _setting(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _notes(sweeps: Sequence[_Sweep]) -> Iterator[str]:
    def differ(part: Callable[[_Sweep], object]) -> bool:
        return len({part(each) for each in sweeps}) > 1

    if differ(lambda each: each.state["fingerprints"]["dataset_sha256"]):
        yield "The datasets differ, so the scores cannot be compared."
    if differ(lambda each: each.metric.name):
        yield "The sweeps chose their winners by different metrics."
    if differ(lambda each: each.document["trainer"]):
        yield "The trainers differ, and each may score in its own way. `yolosweep eval` scores any weights alike."
    if differ(lambda each: (each.state["hardware"]["device"], each.state["hardware"]["model"])):
        yield "The hardware differs, so the times do not compare the settings alone."
    for each in sweeps:
        images, whole = each.state["sweep"]["budget"]["images"], each.state["workload"]["images"]
        if each.document["best"] and each.state.get("has_stand_in"):
            cause = "did not train its baseline, so its change in score is against the recipe on a faster layout"
            yield f"{each.document['folder']} {cause}."
        if each.document["best"] and images < whole:
            cause = f"shortened its trials to {images:,} of the recipe's {whole:,} images"
            yield f"{each.document['folder']} {cause}, so its score is not that of a whole training."

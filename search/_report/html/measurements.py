"""Builds the page's tables of reruns and of profiles."""

from typing import NamedTuple

from search._core.formatting import COSTS, last_line, outcome_of, rounded
from search._core.setting_names import param_value
from search._core.trial import MEMORY_SHARE, Trial
from search._policy.perf_model import PerfModel, Profile
from search._policy.ranking import Workload, project_alone
from search._report.timings import disagree
from search._report.view import View

Row = dict[str, str | None]
"""A row's cells, by the titles of their columns."""


class Table(NamedTuple):
    key: str
    title: str
    caption: str
    groups: dict[str, list[Row]]
    """The rows, grouped by their heading, which may be empty."""

    @property
    def columns(self) -> list[str]:
        """The titles of the columns in which any row has a value."""
        rows = [row for group in self.groups.values() for row in group]
        return [title for title in rows[0] if any(row[title] for row in rows)]


def tables(view: View) -> list[Table]:
    return [table for table in (_reruns(view), _profiles(view)) if table.groups]


def _reruns(view: View) -> Table:
    groups = {
        view.label(original): [*_search_run(view, original), *rows]
        for original in view.trials
        if (rows := [_rerun(view, trial) for trial in view.reruns if trial.rerun_of == original.id])
    }
    caption = "The verdict rests on these. Each rerun ran by itself, and its prediction is from its own timings."
    return Table("reruns", "Reruns on fresh seeds", caption, groups)


def _search_run(view: View, trial: Trial) -> list[Row]:
    """Returns a row for the trial's own run, if the verdict counts its scores. Its timings never count."""
    if not (len(runs := view.scores.runs_of(trial)) > 1 and runs[0] is trial):
        return []
    row = _rerun(view, trial)
    timings = [title for title in row if title == "Images/s" or title.startswith("Predicted")]
    return [row | dict.fromkeys(timings) | {"Trial": f"{trial.id} (search)"}]


def _rerun(view: View, trial: Trial) -> Row:
    finished, costs = trial.status == "finished", dict([("time", "time"), view.cost])
    timed = finished and trial.is_timed and trial.evaluations
    own = vars(project_alone(trial, Workload(**view.state["workload"]), view.goal)) if timed else {}
    scores = {view.goal.score.label: view.goal.score.reported(trial), "Test mAP@0.5": trial.test_map50}
    return {
        "Trial": trial.id,
        "Seed": str(trial.seed),
        **{
            title: view.goal.score.number(score) if finished and score is not None else None
            for title, score in scores.items()
        },
        "Images/s": rounded(trial.images_per_s) if timed else None,
        **{f"Predicted {name}": COSTS[key](own[key]) if own.get(key) else None for key, name in costs.items()},
        "Note": _failure(trial),
    }


def _profiles(view: View) -> Table:
    perf_model = PerfModel(view.profiles)
    rows = [_profile(view, perf_model, each) for each in sorted(view.profiles, key=lambda each: each.layout)]
    caption = "Measured briefly before any training, to choose the layouts worth a trial."
    return Table("profiles", "Profiles", caption, {"": rows} if rows else {})


def _profile(view: View, perf_model: PerfModel, profile: Profile) -> Row:
    too_full = (
        profile.status == "finished" and not profile.params and perf_model.share_of_gpu(profile.layout) > MEMORY_SHARE
    )
    alike = (t for t in view.trials if t.layout == profile.layout and t.optimizer == "recipe")
    rerun = next((t for t in alike if t.speed_params == profile.params and view.timings.reruns_for(t)), None)
    is_replaced = rerun and disagree(profile.images_per_s, view.timings.speed(rerun))
    speed = view.timings.speed(rerun) if rerun and is_replaced else profile.images_per_s
    notes = [
        "timed by reruns, which contradicted the profile" if is_replaced else None,
        _failure(profile),
        f"over {MEMORY_SHARE:.0%} of the GPU" if too_full else None,
        "another process was busy" if profile.busy_neighbour else None,
    ]
    return {
        view.ranks_title: str(profile.gpus),
        "Global batch": str(profile.global_batch),
        "Micro-batch": str(profile.layout.micro_batch),
        "Param": ", ".join(f"{name} {param_value(value)}" for name, value in profile.params.items()),
        "Images/s": rounded(speed) if speed else None,
        "Peak MiB": rounded(profile.peak_memory_mib) if profile.peak_memory_mib else None,
        "Note": ", ".join(filter(None, notes)),
    }


def _failure(run: Trial | Profile) -> str | None:
    if run.status == "failed" and (error := last_line(run.reason)):
        return f"crashed: {error}"
    return None if run.status == "finished" else outcome_of(run.status)

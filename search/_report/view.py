"""Reads what the report and the closing summary show from a sweep's folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from search._core.config import Goal
from search._core.formatting import cost_of
from search._core.setting_names import optimizer_name
from search._core.state import SweepState
from search._core.trial import Trial
from search._policy.perf_model import Profile
from search._policy.ranking import Projection, Ranking, Workload, choose, prediction_for
from search._report.handover import Handover
from search._report.scores import Scores
from search._report.stored_result import stored_result
from search._report.timings import Timings
from search._store.database import SweepDatabase
from search._store.folder import standing
from trainers._api.messages import Device
from trainers._api.settings import NORMALISED_EXPONENT, Optimizer

PREDICTIONS = {
    "time": "predicted_time_s",
    "gpu_hours": "predicted_gpu_hours",
    "energy": "predicted_energy_j",
    "cost": "predicted_cost",
}


@dataclass(frozen=True, kw_only=True)
class View:
    """All that the page shows of a sweep, read from sweep.db and result.json."""

    folder: Path
    database: SweepDatabase
    status: str
    trials: list[Trial]
    """The controls and the search's trials, without the reruns."""
    reruns: list[Trial]
    goal: Goal
    projections: dict[str, Projection]
    """The search's, except where reruns have timed the layout."""
    timings: Timings
    caveats: list[str]
    """Those that may change what the reader does next."""
    minor_caveats: list[str]
    compare_url: str | None
    """The address of MLflow's comparison of the trials."""
    warnings: list[str]
    command: str | None
    command_caveats: list[str]
    trial_images: int
    recipe_images: int
    spent: dict[str, Any]
    """What the sweep cost, as in result.json."""

    @property
    def state(self) -> SweepState:
        return self.database.state

    @property
    def name(self) -> str:
        return str(self.state["sweep"]["name"])

    @property
    def finished(self) -> bool:
        return self.state["status"] == "finished"

    @property
    def verdict(self) -> dict[str, Any] | None:
        """The `verdict` field of result.json, which says what the reruns showed."""
        if not (self.finished and (verdict := self.state.get("verdict"))):
            return None
        return _with_metric(verdict) | {"finalists": list(map(_with_metric, verdict["finalists"]))}

    def trial(self, name: str) -> Trial:
        return next(trial for trial in self.trials if trial.id == name)

    @property
    def subject(self) -> Trial | None:
        """The trial that the verdict is about: the deciding finalist, even if it lost, or else the best."""
        return self.trial(self.verdict["finalist"]) if self.verdict else self.best

    @property
    def compared_with(self) -> Trial | None:
        """The trial that `subject` is held against: the verdict's reference, or else the baseline."""
        return self.trial(self.verdict["baseline"]) if self.verdict else self.baseline

    @cached_property
    def scores(self) -> Scores:
        return Scores.stored(self.timings, self.state)

    def mean_score(self, trial: Trial) -> float | None:
        """Returns the goal's metric as the verdict counts it."""
        return self.scores.mean(trial, self.goal.score)

    def comparison(self, trial: Trial) -> dict[str, Any] | None:
        """Returns the figures of the trial's reruns against the reference's, or None if it was no finalist."""
        finalists = self.verdict["finalists"] if self.verdict else []
        return next((each for each in finalists if each["finalist"] == trial.id), None)

    def broken(self, name: str) -> list[Trial]:
        """Returns the reruns of the trial `name` that diverged, ran out of memory or learned nothing."""
        finalists = self.verdict["finalists"] if self.verdict else []
        return [t for t in self.reruns if t.rerun_of == name and any(t.id in each["broken"] for each in finalists)]

    @cached_property
    def all_trials(self) -> list[Trial]:
        """All trials and reruns, in the order of their numbers."""
        return sorted([*self.trials, *self.reruns], key=lambda trial: trial.number)

    @property
    def cost(self) -> tuple[str, str]:
        """The cost that the goal minimises, as its key in `COSTS` and its name. For the goal `map` it is time."""
        return cost_of(self.goal.optimize, self.device)

    @property
    def device(self) -> Device:
        return self.trials[0].device if self.trials else self.state["hardware"]["device"]

    @cached_property
    def profiles(self) -> list[Profile]:
        return [Profile(**each) for each in self.state.get("profiles", [])]

    def rule(self, optimizer: Optimizer) -> tuple[str, float]:
        """Returns the scaling rule that `lr_factor` multiplies, as its name and its exponent of the batch size."""
        exponent = self.state["rule_exponent"] if optimizer == "recipe" else NORMALISED_EXPONENT
        return "linear rule" if exponent == 1 else "square-root rule", exponent

    @cached_property
    def optimizers(self) -> list[Optimizer]:
        """The recipe's optimizer, and then the others that trials have used."""
        used: list[Optimizer] = ["recipe", *(trial.optimizer for trial in self.trials)]
        return list(dict.fromkeys(used))

    def optimizer_name(self, optimizer: Optimizer) -> str:
        real = self.state.get("recipe_optimizer") if optimizer == "recipe" else optimizer
        return optimizer_name(real) if real else "the recipe's optimizer"

    @cached_property
    def metrics(self) -> list[str]:
        """The names of all that the user's own program has reported."""
        return list(dict.fromkeys(name for trial in self.all_trials for name in trial.metrics))

    @cached_property
    def lengths_differ(self) -> bool:
        return any(trial.length_factor != 1 for trial in self.trials)

    @property
    def ranks_title(self) -> str:
        return "GPUs" if self.device == "cuda" else "CPU ranks"

    def predicted(self, trial: Trial, goal: str = "time") -> float | None:
        """Returns the trial's predicted cost `goal` for a full training, or None if it did not finish."""
        workload = Workload(**self.state["workload"])
        return getattr(prediction_for(trial, self.projections, workload, self.goal), goal, None)

    @cached_property
    def baseline(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.role == "baseline"), None)

    @cached_property
    def ranking(self) -> Ranking:
        return self.scores.quoted(choose(self.all_trials, self.projections, self.goal))

    def qualifies(self, trial: Trial) -> bool:
        return trial is self.ranking.reference or self.ranking.qualifies(trial)

    @cached_property
    def best(self) -> Trial | None:
        """The winner, or in an unfinished sweep the best trial so far."""
        if self.finished:
            return next((trial for trial in self.trials if trial.id == self.state.get("best")), None)
        return self.ranking.best

    @cached_property
    def portable(self) -> Trial | None:
        """The trial whose settings the recipe file has, if they cannot be the winner's."""
        handover = Handover.stored(self.database) if self.finished else None
        return handover.portable if handover and not handover.best.is_portable else None

    @cached_property
    def featured(self) -> list[Trial]:
        """The trials that the page highlights: the controls, the best, and the best for the user's own program."""
        return [trial for trial in self.trials if self.style_of(trial) != "search"]

    def style_of(self, trial: Trial) -> str:
        """Returns `best`, `portable` or else the trial's role. The trial's colour and CSS class go by this name."""
        if trial is self.best:
            return "best"
        return "portable" if trial.role == "search" and trial is self.portable else trial.role

    @property
    def title_of_best(self) -> str:
        unsure = self.verdict and self.verdict["status"] == "inconclusive"
        return "likeliest winner" if unsure else "winner" if self.finished else "best so far"

    def label(self, trial: Trial) -> str:
        if trial.rerun_of:
            return f"{trial.id} rerun of {trial.rerun_of}"
        words: list[str] = [] if trial.role == "search" else [trial.role]
        if trial is self.best:
            words.append(self.title_of_best)
        if trial is self.portable:
            words.append(f"best for {self.database.capabilities.program}")
        return f"{trial.id} {', '.join(words)}".strip()


def read_view(folder: Path, database: SweepDatabase) -> View:
    program = database.capabilities.program_key
    status, trials = standing(folder, database)
    state, timings = database.state, Timings.stored(trials, database.state)
    with stored_result(folder) as result:
        goal, minor = Goal.stored(result["goal"], state["classes"]), state.get("minor_caveats", [])
        stored = dict(_projection(t) for t in result["trials"] if t[PREDICTIONS["time"]] and not t["rerun_of"])
        address = str(result["mlflow"].get("compare_url"))
        return View(
            folder=folder,
            database=database,
            status=status,
            trials=[trial for trial in trials if not trial.rerun_of],
            reruns=[trial for trial in trials if trial.rerun_of],
            goal=goal,
            projections=timings.in_place_of(stored, Workload(**state["workload"]), goal),
            timings=timings,
            caveats=[caveat for caveat in result["caveats"] if caveat not in minor],
            minor_caveats=[caveat for caveat in result["caveats"] if caveat in minor],
            compare_url=address if address.startswith(("http://", "https://")) else None,
            warnings=list(result["warnings"]),
            command=result.get(f"{program}_command"),
            command_caveats=list(result.get(f"{program}_caveats", [])),
            trial_images=int(result["trial_images"]),
            recipe_images=int(result["recipe_images"]),
            spent=dict(result["spent"]),
        )


def _with_metric(figures: dict[str, Any]) -> dict[str, Any]:
    """Adds `metric_delta` to the figures of 0.1.0, whose only metric was mAP@0.5."""
    return {f"metric_{key}": figures[f"map50_{key}"] for key in ("delta", "delta_interval")} | figures


def _projection(trial: dict[str, Any]) -> tuple[str, Projection]:
    time, energy, cost = (trial[PREDICTIONS[goal]] for goal in ("time", "energy", "cost"))
    # result.json has no GPU-hours for CPU ranks.
    return trial["id"], Projection(time, trial["gpus"] * time / 3600, energy and float(energy), cost and float(cost))

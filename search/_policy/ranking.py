"""Projects each trial's costs to the recipe's full length, and picks the best trial."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean, median, median_low

from search._core.config import Goal
from search._core.trial import UNSETTLED, SpeedKey, Trial
from search._policy.space import keeps_the_updates
from search._policy.verdict import LEAST_GAIN_OVER_PROFILE

LEAST_MAP50 = 0.05
"""A trial whose mAP@0.5 is below this counts as having learned nothing."""
TIE = 1.03
"""A timing cannot resolve costs within this ratio, so the simpler layout or the higher score is then preferred."""
_USUAL_DROP = 0.01
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Workload:
    """The size of one full training of the recipe."""

    images: int
    evaluations: int

    def evaluations_at(self, length_factor: float) -> int:
        """Returns the evaluations of a training of another length, which evaluates as often per image."""
        return math.ceil(self.evaluations * length_factor - _ROUNDING)


@dataclass(frozen=True)
class Projection:
    """The predicted costs of a full training. The field names are the values of `goal.optimize`."""

    time: float
    gpu_hours: float
    energy: float | None
    cost: float | None

    @classmethod
    def of(
        cls,
        gpus: int,
        images_per_s: float,
        eval_s: float,
        power_w: float | None,
        workload: Workload,
        goal: Goal,
        length_factor: float = 1,
    ) -> "Projection":
        time = length_factor * workload.images / images_per_s + workload.evaluations_at(length_factor) * eval_s
        gpu_hours, price = gpus * time / 3600, goal.price_per_gpu_hour
        return cls(time, gpu_hours, power_w and power_w * time, price and gpu_hours * price)


@dataclass(frozen=True, kw_only=True)
class Ranking:
    goal: Goal
    projections: dict[str, Projection]
    """The costs of a full training with each trial's layout and settings, by trial id. Reruns have none."""
    reference: Trial | None
    """The trial that the others must beat: the baseline, or if that failed the best of its kind."""
    level: float
    """The score that the others must come near: `goal.target`, or the mean of the reference's or stand-in's runs."""
    stand_in: Trial | None = None
    """The sure gain, if it was trained in place of the baseline."""
    has_stand_in_failed: bool = False
    """True if a rerun of the stand-in diverged, ran out of memory or learned nothing."""
    best: Trial | None = None

    @property
    def score_reference(self) -> Trial | None:
        """The trial whose runs a finalist's scores are compared with. Costs are always compared with `reference`."""
        return self.stand_in or self.reference

    @property
    def fallback(self) -> Trial | None:
        """The trial that wins if no other holds up: the stand-in if it gains anything, or else the reference."""
        reference = self.reference if self.reference and not self.is_late(self.reference) else None
        stand_in = self.stand_in
        if not stand_in or self.has_stand_in_failed or stand_in.exceeds_memory_limit or self.is_late(stand_in):
            return reference
        return stand_in if not reference or self.gain_of(stand_in) > LEAST_GAIN_OVER_PROFILE else reference

    def gain_of(self, trial: Trial) -> float:
        """Returns the reference's cost over the trial's, or 1 if either is unknown or the goal is no cost."""
        sides = filter(None, (self.reference, trial))
        costs = [getattr(self.projections.get(each.id), self.goal.optimize, None) for each in sides]
        return costs[0] / costs[-1] if costs[0] and costs[-1] else 1

    @property
    def unit(self) -> float:
        """The difference of scores that is worth as much as the whole range of a mAP: the size of `level`."""
        return 1 if self.goal.score.is_map else abs(self.level) or 1

    @property
    def floor(self) -> float:
        """The score that stands for having learned nothing: 0 for an accuracy, and twice the reference's loss."""
        return 0 if self.goal.score.is_map else self.level - self.unit

    def scaled(self, score: float) -> float:
        """Puts a score on the scale of a mAP, where 0 is the `floor` and 0.01 is a small difference."""
        return max(0, (score - self.floor) / self.unit)

    def scaled_score(self, trial: Trial) -> float:
        """Returns the trial's `scaled` score. The reference's is `level`, which has all its runs or the target."""
        return self.scaled(self.level if trial is self.reference else self.goal.score(trial))

    @property
    def tolerance(self) -> float:
        """The difference of scores that the user does not care about. For a reported metric it defaults to 1%."""
        if self.goal.score.is_map:
            return self.goal.max_map_drop
        return _USUAL_DROP * self.unit if self.goal.max_drop is None else self.goal.max_drop

    @property
    def allowed_drop(self) -> float:
        """How far a winner's score may lie below `level`."""
        return 0 if self.goal.limit else self.tolerance

    def needed(self, length_factor: float = 1) -> float:
        """Returns the score that a trial of the search needs.

        The search shortens a training until it barely passes, and so favours lucky scores. So a shorter training may
        lose only half as much.
        """
        least = (LEAST_MAP50 if self.goal.metric == "map50" else 0) if self.goal.score.is_map else -math.inf
        if self.goal.optimize == "map" and self.reference and self.is_late(self.reference):
            return least
        return max(least, self.level - self.allowed_drop / (2 if length_factor < 1 else 1))

    def shortfall(self, trial: Trial) -> float:
        """Returns how far the trial's score lies below what it needs. That is negative if it is accurate enough."""
        return self.needed(trial.length_factor) - self.goal.score(trial) - _ROUNDING * self.unit

    def qualifies(self, trial: Trial) -> bool:
        return has_learned(trial) and self.shortfall(trial) <= 0

    def is_late(self, trial: Trial) -> bool:
        """True if the trial's whole training is not predicted to end within `goal.max_train_time`."""
        if (limit := self.goal.max_train_time) is None:
            return False
        return trial.id not in self.projections or self.projections[trial.id].time > limit


def has_learned(trial: Trial) -> bool:
    """Nothing says which value of a reported metric is no better than chance, so any counts."""
    return trial.status == "finished" and (bool(trial.metrics) or (trial.map50 or 0) >= LEAST_MAP50)


def stand_in_of(trials: Sequence[Trial]) -> Trial | None:
    """Returns the trial whose score stands for that of a baseline that was only profiled, unless there is a target."""
    if not trials or trials[0].status != "profiled":
        return None
    return next((t for t in trials if t.role == "search" and has_learned(t) and keeps_the_updates(t, trials[0])), None)


def counts_first_run(trial: Trial, stand_in: Trial | None, *, has_fixed_seeds: bool) -> bool:
    """True if the trial's own scores count beside those of its reruns, because it was not picked for them.

    That holds for a stand-in, and for a trained baseline unless the seeds are fixed.
    """
    if stand_in and trial.id == stand_in.id:
        return True
    return trial.role == "baseline" and has_learned(trial) and not has_fixed_seeds


def on_one_path(trials: Sequence[Trial]) -> list[Trial]:
    """Returns the timed trials with the same code path as the first, which is the baseline unless that failed."""
    timed = [trial for trial in trials if trial.is_timed]
    return [trial for trial in timed if trial.has_code_path_of(timed[0])]


def timed_apart(trials: Sequence[Trial]) -> list[str]:
    """Returns the ids of the timed trials whose speed is not ranked, because they ran another code path."""
    ranked = {trial.id for trial in on_one_path(trials)}
    return [trial.id for trial in trials if trial.is_timed and trial.id not in ranked]


def project(trials: Sequence[Trial], workload: Workload, goal: Goal) -> dict[str, Projection]:
    """Projects each trial's costs from the pooled timings of all trials with its `speed_key`, by trial id.

    Without pooling, noise alone would make one of two equal trials the faster. Reruns are left out, so that they cannot
    change which trials are rerun.
    """
    timed: dict[SpeedKey, list[Trial]] = defaultdict(list)
    for trial in on_one_path(trials):
        if trial.evaluations and trial.role != "confirm":
            timed[trial.speed_key].append(trial)

    @cache
    def pooled(key: SpeedKey, length_factor: float) -> Projection:
        return _pooled(timed[key], workload, goal, length_factor)

    searched = (trial for trial in trials if trial.role != "confirm" and trial.speed_key in timed)
    projections = {trial.id: pooled(trial.speed_key, trial.length_factor) for trial in searched}
    if trials and (first := trials[0]).status == "profiled" and first.id not in projections and first.images_per_s:
        # Trials measure an evaluation better than a profile does, and their layout changes it only by its GPU count.
        same = (trial for trial in trials if trial.gpus == first.gpus and not trial.speed_params)
        alike = [each["eval_s"] for trial in same for each in trial.evaluations]
        eval_s = median_low(alike or [first.predicted_eval_s or 0])
        projections[first.id] = Projection.of(first.gpus, first.images_per_s, eval_s, first.power_w, workload, goal)
    return projections


def prediction_for(
    trial: Trial, projections: Mapping[str, Projection], workload: Workload, goal: Goal
) -> Projection | None:
    """Returns a finished trial's projected costs. A rerun uses its own timings, and other trials pooled ones."""
    if trial.status not in ("finished", "profiled"):
        return None
    if trial.role == "confirm":
        return project_alone(trial, workload, goal) if trial.is_timed and trial.evaluations else None
    return projections.get(trial.id)


def project_alone(trial: Trial, workload: Workload, goal: Goal) -> Projection:
    return _pooled([trial], workload, goal, trial.length_factor)


def _pooled(group: Sequence[Trial], workload: Workload, goal: Goal, length_factor: float) -> Projection:
    images_per_s = median(trial.images_per_s or 0 for trial in group)
    # Take the lower median, because a process's first evaluation is slowed by selecting kernels.
    eval_s = median_low(evaluation["eval_s"] for trial in group for evaluation in trial.evaluations)
    powers = [trial.power_w for trial in group if trial.power_w]
    power_w = median(powers) if powers else None
    return Projection.of(group[0].gpus, images_per_s, eval_s, power_w, workload, goal, length_factor)


def objective(trial: Trial, projections: dict[str, Projection], goal: Goal) -> float | None:
    """Returns the value that the goal minimizes, which is a cost or the negated score, or None if it is unknown."""
    if goal.optimize == "map":
        return None if (score := goal.score.measured(trial)) is None else -score
    return getattr(projections.get(trial.id), goal.optimize, None)


def rank(trials: Sequence[Trial], workload: Workload, goal: Goal) -> Ranking:
    return choose(trials, project(trials, workload, goal), goal)


def choose(trials: Sequence[Trial], projections: dict[str, Projection], goal: Goal) -> Ranking:
    """Ranks the controls and the search trials. Of the reruns among `trials`, only the reference's count."""
    learned = [trial for trial in trials if trial.role != "confirm" and has_learned(trial)]
    untrained = [trial for trial in trials[:1] if trial.status == "profiled"]

    def fitness_as_reference(trial: Trial) -> tuple[bool, bool, float, float]:
        """A failed baseline is replaced by the most accurate trial with its optimizer and length, if there is one."""
        return trial.role == "baseline", trial.is_portable, -abs(math.log(trial.length_factor)), goal.score(trial)

    reference = max([*untrained, *learned], key=fitness_as_reference, default=None)
    scored = (stand_in := None if goal.target else stand_in_of(trials)) or reference
    runs = [scored, *(t for t in trials if t.rerun_of == scored.id and has_learned(t))] if scored else []
    level = goal.limit or fmean(map(goal.score, runs)) if runs else 0
    if not (goal.score.is_map or (runs and math.isfinite(level))):  # Any score so far gives the metric's scale.
        level = goal.limit or max((x for x in map(goal.score.measured, trials) if x is not None), default=0)
    ranking = Ranking(goal=goal, projections=projections, reference=reference, level=level, stand_in=stand_in)
    if stand_in:
        ended = (trial for trial in trials if trial.rerun_of == stand_in.id and trial.status not in UNSETTLED)
        ranking = replace(ranking, has_stand_in_failed=not all(map(has_learned, ended)))

    def value(trial: Trial) -> float | None:
        return -level if goal.optimize == "map" and trial is reference else objective(trial, projections, goal)

    def order(trial: Trial) -> tuple[float | None, bool, bool, float, float]:
        # The baseline wins a tie, and then the recipe's optimizer, so that the recipe is not changed for nothing.
        time = known.time if (known := projections.get(trial.id)) else math.inf
        return value(trial), trial.role != "baseline", not trial.is_portable, -goal.score(trial), time

    qualified = [
        trial
        for trial in (*untrained, *learned)
        if (trial is reference or ranking.qualifies(trial)) and not trial.exceeds_memory_limit
        if value(trial) is not None and not ranking.is_late(trial)
    ]
    return replace(ranking, best=min(without_timing_luck(qualified, ranking), key=order, default=None))


def without_timing_luck(trials: Sequence[Trial], ranking: Ranking) -> list[Trial]:
    """Leaves out a trial that differs from another only in rate and params, scores less, and is hardly cheaper.

    Trials with other `speed_params` do not pool their timings, so noise would otherwise choose between them.
    """
    goal = ranking.goal
    if goal.optimize == "map" or not any(trial.speed_params for trial in trials):
        return list(trials)
    costs = {trial.id: objective(trial, ranking.projections, goal) or math.inf for trial in trials}
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.layout, trial.optimizer, trial.length_factor].append(trial)

    def is_beaten(trial: Trial) -> bool:
        return trial is not ranking.reference and any(
            costs[other.id] <= TIE * costs[trial.id] and other.speed_params != trial.speed_params
            for other in groups[trial.layout, trial.optimizer, trial.length_factor]
            if other is ranking.reference or goal.score(other) > goal.score(trial)
        )

    return [trial for trial in trials if not is_beaten(trial)] or list(trials)

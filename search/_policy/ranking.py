"""Projects each trial to the recipe's whole length, and picks the winner."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_low

from search._sweep_file import Goal
from search._trial import Trial
from trainers._contract import Layout

LEAST_MAP50 = 0.05
"""A trial below this has learned nothing."""
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Workload:
    """One whole training."""

    images: int
    evaluations: int

    @classmethod
    def of(cls, images: int, warmup: int, batch: int, train_images: int) -> "Workload":
        """Evaluated as often as by Darknet's -map: every 4 epochs or 100 iterations, after warm-up."""
        period = max(100 * batch, 4 * train_images)
        return cls(images, 1 + max(0, math.ceil((images - max(warmup, period)) / period)))


@dataclass(frozen=True)
class Projection:
    """The predicted costs of a whole training, by the names that `goal.optimize` takes."""

    time: float
    gpu_hours: float
    energy: float | None
    cost: float | None


@dataclass(frozen=True)
class Ranking:
    projections: dict[Layout, Projection]
    standard: Trial | None
    """Whose mAP the others must come near: the baseline, or the most accurate trial if the baseline failed."""
    best: Trial | None


def on_one_path(trials: Sequence[Trial]) -> list[Trial]:
    """The timed trials that ran the same code as the first of them, which is the baseline unless that failed."""
    timed = [trial for trial in trials if trial.is_timed]
    path = timed[0].code_path if timed else None
    return [trial for trial in timed if trial.code_path == path]


def project(trials: Sequence[Trial], workload: Workload, goal: Goal) -> dict[Layout, Projection]:
    """Speed depends on the layout and not on the rate, so the trials of a layout pool their timings.

    Otherwise noise alone would crown one of two equal trials as the faster.
    """
    timed: dict[Layout, list[Trial]] = defaultdict(list)
    for trial in on_one_path(trials):
        if trial.evaluations:
            timed[trial.layout].append(trial)
    projections = {}
    for layout, group in timed.items():
        images_per_s = median(trial.images_per_s or 0 for trial in group)
        # The lower median, because a process's first evaluation also selects its kernels.
        eval_s = median_low(evaluation["eval_s"] for trial in group for evaluation in trial.evaluations)
        time = workload.images / images_per_s + workload.evaluations * eval_s
        gpu_hours = layout.gpus * time / 3600
        powers = [trial.power_w for trial in group if trial.power_w]
        energy = median(powers) * time if powers else None
        cost = gpu_hours * goal.price_per_gpu_hour if goal.price_per_gpu_hour else None
        projections[layout] = Projection(time, gpu_hours, energy, cost)
    return projections


def objective(trial: Trial, projections: dict[Layout, Projection], goal: Goal) -> float | None:
    """Lower is better. None where it was not measured."""
    if goal.optimize == "map":
        return None if trial.map50 is None else -trial.map50
    return getattr(projections.get(trial.layout), goal.optimize, None)


def needed_map50(standard: Trial | None, goal: Goal) -> float:
    return max(LEAST_MAP50, (standard.map50 or 0) - goal.max_map_drop if standard else 0)


def shortfall(trial: Trial, standard: Trial | None, goal: Goal) -> float:
    """How far the trial's mAP@0.5 lies below what a winner needs. It qualifies at 0 or less."""
    return needed_map50(standard, goal) - (trial.map50 or 0) - _ROUNDING


def _reaching(trials: Sequence[Trial], standard: Trial | None, goal: Goal) -> list[Trial]:
    """The finished trials without a `shortfall`."""
    needed = needed_map50(standard, goal)
    return [trial for trial in trials if trial.status == "finished" and needed - (trial.map50 or 0) - _ROUNDING <= 0]


def rank(trials: Sequence[Trial], workload: Workload, goal: Goal) -> Ranking:
    return choose(trials, project(trials, workload, goal), goal)


def choose(trials: Sequence[Trial], projections: dict[Layout, Projection], goal: Goal) -> Ranking:
    learned = _reaching(trials, None, goal)
    standard = max(learned, key=lambda trial: (trial.role == "baseline", trial.map50), default=None)
    qualified = (each for each in _reaching(learned, standard, goal) if objective(each, projections, goal) is not None)

    def order(trial: Trial) -> tuple[float | None, bool, float, float]:
        # On a tie the recipe stays as it is.
        time = known.time if (known := projections.get(trial.layout)) else math.inf
        return objective(trial, projections, goal), trial.role != "baseline", -(trial.map50 or 0), time

    return Ranking(projections, standard, min(qualified, key=order, default=None))

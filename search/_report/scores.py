"""Gives each trial one score wherever it is quoted: the mean of the runs that the verdict counts for it."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from search._core.metric import Metric
from search._core.state import SweepState
from search._core.trial import Trial
from search._policy.ranking import Ranking, counts_first_run, stand_in_of
from search._report.timings import Timings


@dataclass(frozen=True)
class Scores:
    sound_reruns: list[Trial]
    has_fixed_seeds: bool
    stand_in: Trial | None

    @classmethod
    def stored(cls, timings: Timings, state: SweepState) -> Self:
        is_fixed = state["sweep"]["budget"]["confirm_seeds"] is not None or bool(state.get("rescoring"))
        return cls(timings.sound_reruns, is_fixed, stand_in_of(timings.trials) if state.get("has_stand_in") else None)

    def runs_of(self, trial: Trial) -> list[Trial]:
        """Returns the trial's reruns, after the trial itself if that counts too or has none."""
        reruns = [each for each in self.sound_reruns if each.rerun_of == trial.id]
        counts = counts_first_run(trial, self.stand_in, has_fixed_seeds=self.has_fixed_seeds)
        return [trial] * (counts or not reruns) + reruns

    def mean(self, trial: Trial, score: Metric) -> float | None:
        """Returns the mean of the metric as the trainer reports it, or None if the trial has no final score."""
        runs = (each for each in self.runs_of(trial) if each.status in ("finished", "profiled"))
        return fmean(values) if (values := [x for x in map(score.reported, runs) if x is not None]) else None

    def quoted(self, ranking: Ranking) -> Ranking:
        """Returns the ranking with the reference's mean as its `level`, from which the limits that are shown follow."""
        reference, goal = ranking.reference, ranking.goal
        if not reference or goal.target or (mean := self.mean(reference, goal.score)) is None:
            return ranking
        if not goal.score.is_map:  # The default drop is a share of the level, and must stay what the verdict allowed.
            goal = goal.model_copy(update={"max_drop": ranking.tolerance})
        return replace(ranking, goal=goal, level=goal.score.sign * mean)

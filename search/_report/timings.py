"""Puts the reruns' timings in place of the search's, wherever a speed or a predicted cost is shown.

The search times a trial once, perhaps beside others. Reruns have the machine alone, and the verdict rests on them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from statistics import geometric_mean
from typing import Self

from search._core.config import Goal
from search._core.state import SweepState
from search._core.trial import SpeedKey, Trial
from search._plan.rescoring import Rescoring, without_outdated_reruns
from search._policy.ranking import Projection, Workload, has_learned, on_one_path, project, project_alone

LARGEST_SHORTFALL = 0.2
"""Two timings of one layout contradict each other if one speed is more than this share below the other."""


class Timings:
    def __init__(self, trials: Sequence[Trial], rescoring: Rescoring | None) -> None:
        self.trials = trials
        self._reruns: dict[SpeedKey, list[Trial]] = defaultdict(list)
        self.sound_reruns = [t for t in without_outdated_reruns(trials, rescoring) if t.rerun_of and has_learned(t)]
        for rerun in on_one_path(self.sound_reruns):
            self._reruns[rerun.speed_key].append(rerun)

    @classmethod
    def stored(cls, trials: Sequence[Trial], state: SweepState) -> Self:
        return cls(trials, Rescoring(**fields) if (fields := state.get("rescoring")) else None)

    def reruns_for(self, trial: Trial) -> list[Trial]:
        """Returns the reruns whose timings stand for the trial's: its own, or else all that have its `speed_key`.

        A baseline that was only profiled has none, since the verdict compares with that profile.
        """
        if trial.rerun_of or not trial.is_timed:
            return []
        alike = self._reruns.get(trial.speed_key, [])
        return [each for each in alike if each.rerun_of == trial.id] or list(filter(trial.has_code_path_of, alike))

    def speed(self, trial: Trial) -> float | None:
        reruns = self.reruns_for(trial)
        return geometric_mean(each.images_per_s or 0 for each in reruns) if reruns else trial.images_per_s

    def is_contradicted(self, trial: Trial) -> bool:
        return disagree(trial.images_per_s, self.speed(trial))

    def retimed(self, trial: Trial) -> Trial:
        """Returns the trial with its reruns' speed. If they contradict it, its other timings are a typical rerun's."""
        if not (reruns := self.reruns_for(trial)):
            return trial
        middle = sorted(reruns, key=lambda each: each.images_per_s or 0)[len(reruns) // 2]
        source = middle if self.is_contradicted(trial) else trial
        return replace(
            trial,
            images_per_s=self.speed(trial),
            data_wait_share=source.data_wait_share,
            sync_share_by_rank=source.sync_share_by_rank,
            network_only_images_per_s=middle.network_only_images_per_s or source.network_only_images_per_s,
        )

    def projections(self, workload: Workload, goal: Goal) -> dict[str, Projection]:
        """Returns each trial's predicted costs for `workload` as they are published, by trial id."""
        return self.in_place_of(project(self.trials, workload, goal), workload, goal)

    def in_place_of(self, searched: Mapping[str, Projection], workload: Workload, goal: Goal) -> dict[str, Projection]:
        """Returns the search's projections with the reruns' in their place.

        They are geometric means, so that a finalist's and the baseline's are in the ratio of the verdict's speed-up.
        """
        projections = dict(searched)
        for trial in self.trials:
            if reruns := self.reruns_for(trial):
                resized = (replace(each, length_factor=trial.length_factor) for each in reruns)
                costs = zip(*(astuple(project_alone(each, workload, goal)) for each in resized), strict=True)
                time, gpu_hours, energy, price = map(_mean, costs)
                projections[trial.id] = Projection(time or 0, gpu_hours or 0, energy, price)
        return projections


def disagree(first: float | None, second: float | None) -> bool:
    """True if two speeds of one layout are too far apart for both to be right."""
    return bool(first and second and min(first, second) < (1 - LARGEST_SHORTFALL) * max(first, second))


def _mean(values: Sequence[float | None]) -> float | None:
    return geometric_mean(known) if (known := list(filter(None, values))) else None

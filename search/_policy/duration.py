"""Estimates how long trials take, both to fit them into the budget and to predict the time left."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, median_low
from typing import Self

from search._core.trial import Trial
from search._policy.perf_model import PerfModel
from trainers._api.messages import Layout

EVALUATIONS = 4
"""A trial is evaluated at most this often, unless its trainer has an evaluation period of its own."""
CLOSING_S = 20
"""This many seconds of `budget.time` are reserved for writing the report and logging the model to MLflow."""
_FEWEST_SEARCH_TRIALS = 2
_BUDGET_MARGIN = 1.1


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Estimates a trial's duration as its start-up, plus its training, plus its evaluations."""

    images_per_s: Callable[[Layout], float]
    eval_s: float
    warm_start_s: float
    """The start-up time of a trial that reuses the previous trial's processes."""
    cold_start_s: float
    """The start-up time of a trial in new processes, which a rerun of the baseline or on other GPUs needs."""
    evaluations: int = EVALUATIONS
    evaluation_period: int | None = None
    """The images between evaluations, if the trainer fixes that. It then takes the place of `evaluations`."""
    margin: float = 1
    """`trial_s` multiplies its estimate by this."""

    @classmethod
    def for_budget(cls, perf_model: PerfModel, trials: Sequence[Trial], evaluation_period: int | None) -> Self:
        """Returns a cautious estimate from the profiles, corrected by the trials so far and with a 10% margin.

        A layout whose speed is unknown costs only its start-up and its evaluations.
        """
        speeds = {trial.layout: trial.images_per_s for trial in trials if trial.is_timed and not trial.speed_params}
        profiles, timed = (
            list(perf_model.measured.values()),
            _evaluation_times([t for t in trials if not t.speed_params]),
        )
        eval_s = median_low(timed or [each.predicted_eval_s for each in profiles if each.predicted_eval_s] or [0.0])
        starts = [trial.start_up_s + _slow_start_s(trial) for trial in trials if trial.start_up_s]
        profiled = [each.start_up_s for each in profiles]
        # The first trial starts in new processes, so until there is a second, the profiles may know better.
        warm = [starts] if len(starts) > 1 else [starts, profiled]
        starts = starts or profiled
        return cls(
            images_per_s=lambda layout: speeds.get(layout) or perf_model.images_per_s(layout) or math.inf,
            eval_s=eval_s,
            warm_start_s=min(map(median, filter(None, warm)), default=0.0),
            # A new process also selects its kernels during its first evaluation, which is therefore the slowest.
            cold_start_s=max(starts, default=0.0) + max(timed, default=eval_s) - eval_s,
            evaluation_period=evaluation_period,
            margin=_BUDGET_MARGIN,
        )

    @classmethod
    def observed(cls, trials: Sequence[Trial]) -> Self:
        """Returns a typical estimate from the trials alone, running ones included. At least one must have a speed.

        A layout that no trial has timed is assumed to have the median speed per GPU.
        """
        samples: dict[Layout, list[float]] = defaultdict(list)
        for trial in trials:
            if trial.images_per_s:
                samples[trial.layout].append(trial.images_per_s)
        speeds = {layout: median(values) for layout, values in samples.items()}
        per_gpu = median(speed / layout.gpus for layout, speed in speeds.items())
        # A restarted trial is left out, because its wall time includes the time for which it was down.
        unbroken = (trial for trial in trials if has_ended(trial) and trial.train_s and not trial.restarts)
        overheads = [trial.ended_at - trial.started_at - _metered_s(trial) for trial in unbroken if trial.ended_at]
        start_s = max(0.0, median_low(overheads or [0.0]))
        return cls(
            images_per_s=lambda layout: speeds.get(layout) or per_gpu * layout.gpus,
            eval_s=median_low(_evaluation_times(trials) or [0.0]),
            warm_start_s=start_s,
            cold_start_s=start_s,
            evaluations=max((len(t.evaluations) for t in trials if t.status == "finished"), default=EVALUATIONS),
        )

    def trial_s(self, layout: Layout, images: int, *, cold: bool = False) -> float:
        """Returns the seconds that a new trial of `images` images would take on `layout`."""
        start_s = self.cold_start_s if cold else self.warm_start_s
        return self.margin * self._seconds(start_s, images, self.images_per_s(layout), self._evaluations_in(images))

    def repeat_s(self, trial: Trial, images: int) -> float:
        """Returns the seconds that a rerun of `trial` would take, at the trial's own speed if it has one."""
        return self._seconds(self.warm_start_s, images, self._speed_of(trial), self._evaluations_in(images))

    def elapsed_s(self, trial: Trial) -> float:
        """Returns the seconds that `trial` has run, without any time for which it was interrupted."""
        return _metered_s(trial) + (self.warm_start_s if trial.images_seen or has_ended(trial) else 0)

    def remaining_s(self, trial: Trial, images: int, slowdown: float = 1) -> float:
        """Returns the seconds that `trial` still needs to reach `images`. `slowdown` applies until it has a speed."""
        if has_ended(trial):
            return 0.0
        start_s = 0 if trial.images_seen else self.warm_start_s
        evaluations = max(0, self._evaluations_in(images) - len(trial.evaluations))
        speed = trial.images_per_s or self.images_per_s(trial.layout) / slowdown
        return self._seconds(start_s, max(0, images - trial.images_seen), speed, evaluations)

    def _seconds(self, start_s: float, images: int, images_per_s: float, evaluations: float) -> float:
        return start_s + images / images_per_s + evaluations * self.eval_s

    def _speed_of(self, trial: Trial) -> float:
        return trial.images_per_s or self.images_per_s(trial.layout)

    def _evaluations_in(self, images: int) -> float:
        return images / self.evaluation_period if self.evaluation_period else self.evaluations


@dataclass(frozen=True, kw_only=True)
class Agenda:
    """The trials that a sweep is expected to run: its controls, its search trials and the reruns of its finalists."""

    baseline: Layout
    controls: Sequence[Layout]
    """The layouts of the control trials that are trained."""
    rivals: Sequence[Layout]
    """The layouts that the search trials and the finalist may have. Their durations are averaged."""
    search_trials: int
    seeds: int
    """The reruns of each finalist."""
    baseline_seeds: int
    finalists: int = 1
    """2 if the winner may need the native trainer, so that the best portable trial is rerun too."""
    slowdowns: tuple[float, float] = (1, 1)
    """How many times as long an image takes with the params of a search trial, and with those of a finalist."""

    def search_s(self, pace: Pace, images: int, *, per_gpu: bool = False) -> float:
        """Returns the seconds of the controls and search trials if run one at a time, or GPU-seconds with `per_gpu`."""
        controls = sum(_mean_trial_s(pace, [layout], images, per_gpu) for layout in self.controls)
        return controls + self.search_trials * _mean_trial_s(pace, self.rivals, images * self.slowdowns[0], per_gpu)

    def reruns_s(self, pace: Pace, images: int, *, per_gpu: bool = False) -> float:
        theirs = _mean_trial_s(pace, [self.baseline], images, per_gpu, cold=True)
        cold = any(is_rerun_cold(layout, self.baseline) for layout in self.rivals)
        ours = _mean_trial_s(pace, self.rivals, images * self.slowdowns[1], per_gpu, cold)
        return self.baseline_seeds * theirs + self.seeds * self.finalists * ours if self.rivals else 0

    def total_s(self, pace: Pace, images: int, *, per_gpu: bool = False) -> float:
        return self.search_s(pace, images, per_gpu=per_gpu) + self.reruns_s(pace, images, per_gpu=per_gpu)

    def images_within(self, seconds: float, pace: Pace, fewest: int, most: int, *, per_gpu: bool = False) -> int:
        """Returns the most images per trial, from `fewest` to `most`, at which the agenda fits into `seconds`.

        If trials would be shorter than `fewest`, it plans for fewer search trials instead.
        """
        for count in (self.search_trials, min(self.search_trials, _FEWEST_SEARCH_TRIALS)):
            agenda = replace(self, search_trials=count)
            fixed, whole = (agenda.total_s(pace, n, per_gpu=per_gpu) for n in (0, most))
            if whole <= seconds:
                return most
            if whole > fixed and (images := int(most * (seconds - fixed) / (whole - fixed))) >= fewest:
                return images if count == self.search_trials else fewest
        return fewest


def is_rerun_cold(layout: Layout, baseline: Layout, *, is_reference: bool = False) -> bool:
    """True if a rerun may need new processes. The reference gets its own, and so does each GPU count.

    A finalist takes any workers, even if it has the reference's layout.
    """
    return is_reference or layout.gpus != baseline.gpus


def usual_search_trials(optimizers: int) -> int:
    """Returns the trials that a search usually takes beside the controls, unless `budget.trials` is stated."""
    return 4 + 2 * optimizers


def has_ended(trial: Trial) -> bool:
    """True unless the trial is running or interrupted. An interrupted trial continues when its sweep resumes."""
    return trial.status not in ("running", "interrupted")


def _evaluation_times(trials: Sequence[Trial]) -> list[float]:
    return [each["eval_s"] for trial in trials for each in trial.evaluations]


def _metered_s(trial: Trial) -> float:
    return (trial.train_s or 0) + sum(_evaluation_times([trial]))


def _slow_start_s(trial: Trial) -> float:
    """Returns the extra seconds that the trial's first updates took, compared with its steady speed."""
    return max(0.0, (trial.train_s or 0) - trial.images_seen / trial.images_per_s) if trial.images_per_s else 0.0


def _mean_trial_s(pace: Pace, layouts: Sequence[Layout], images: float, per_gpu: bool, cold: bool = False) -> float:
    return fmean([pace.trial_s(x, round(images), cold=cold) * (x.gpus if per_gpu else 1) for x in layouts] or [0])

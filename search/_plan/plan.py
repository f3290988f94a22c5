"""Holds what a sweep may try, and derives its next profile or trial from that."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

from search._core.config import Sweep
from search._core.hardware import Hardware
from search._core.trial import Role, Trial
from search._plan.inputs import Inputs
from search._plan.rescoring import Rescoring, seeds_of, without_outdated_reruns
from search._policy.allowance import Allowance
from search._policy.confirmation import Confirmation
from search._policy.cost import spent_gpu_s
from search._policy.duration import Agenda, Pace, has_ended, usual_search_trials
from search._policy.hints import Hint
from search._policy.param_speed import ParamSpeed, next_to_time
from search._policy.perf_model import PerfModel
from search._policy.pruner import rungs
from search._policy.ranking import TIE, Projection, Ranking, Workload, rank
from search._policy.seeds import Seeds
from search._policy.shortlist import Cost, broken_counts, cost_by, next_to_profile, shortlist
from search._policy.space import SAFE_MICRO_BATCH, Candidate, Space
from trainers._api.messages import Baseline, Execution, Layout, TrialSpec
from trainers._api.params import BadParam, Params, Value
from trainers._api.schedule import Schedule
from trainers._api.settings import Settings
from trainers._api.trainer import Trainer

# Ranks notice a request for a checkpoint only when they pause to report.
_LONGEST_HEARTBEAT_S = 5
_RECIPE = Settings()


@dataclass(frozen=True, kw_only=True)
class Plan:
    inputs: Inputs
    hardware: Hardware
    cpus_per_gpu: int
    baseline: Baseline
    controls: tuple[tuple[Role, Candidate], ...]
    space: Space
    schedule: Schedule
    """The schedule of one trial, which may be shorter than the recipe's."""
    workload: Workload
    execution: Execution
    warnings: tuple[str, ...]
    perf_model: PerfModel
    fitted_images: int | None
    """The length of a trial in images, if the budget has set it."""
    rescoring: Rescoring | None
    recipe_only: bool
    """True if the sweep keeps the default search of 0.1.0, which began it."""
    counts_trainings: bool
    """True if `budget.trainings` limits the sweep, whether stated or by default."""
    allows_kernels: bool = True
    """False if the sweep began without fused layers and GPU decoding, so that they would spoil its comparisons."""
    has_stand_in: bool = False
    """True if the budget has no room for the baseline's whole training, and the sure gain trains in its place."""
    recipe_params: dict[str, Value] = field(default_factory=dict)
    """The recipe's value of each param that this or an earlier run of the sweep has searched."""
    model_fingerprints: dict[str, str] = field(default_factory=dict)
    hints: tuple[Hint, ...] = ()
    """What `warm_start` says to try first."""
    _trainers: dict[Params, Trainer] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_provisional(self) -> bool:
        """True if the budget has yet to set the length of a trial, which it does once the layouts are profiled."""
        budget = self.sweep.budget
        return (budget.time is not None or self.counts_trainings) and not (budget.images or self.fitted_images)

    @property
    def trains_baseline(self) -> bool:
        return self.sweep.goal.target is None and not self.has_stand_in

    @property
    def limiting_key(self) -> str:
        """The keys of the sweep file that limit the sweep's cost, for messages."""
        keys = ["budget.time"] * (self.sweep.budget.time is not None) + ["budget.trainings"] * self.counts_trainings
        return " and ".join(keys) or "budget.time"

    @property
    def sweep(self) -> Sweep:
        return self.inputs.sweep

    @property
    def trainer(self) -> Trainer:
        return self.inputs.trainer

    def trainer_for(self, params: Mapping[str, Value]) -> Trainer:
        """Returns the trainer of the recipe with a trial's `params`."""
        if (key := Params(params)) and key not in self._trainers:
            try:
                self._trainers[key] = self.trainer.with_params(key)
            except BadParam as error:
                raise self.inputs.file.error(["search", "params"], error.cause, error.remedy) from None
        return self._trainers.get(key, self.trainer)

    @property
    def param_speed(self) -> ParamSpeed:
        return ParamSpeed(self.perf_model, self.recipe_params)

    @property
    def searches_the_recipe(self) -> bool:
        """True if each param's values include the recipe's, so that a search trial may leave all as they are."""
        return all(each.nearest(x := each.tunable.recipe_value) == x for each in self.inputs.params.values())

    @property
    def _least_slowdown(self) -> float:
        """The time of an image with the fastest params, over that with the recipe's."""
        speed = self.param_speed
        return speed.least_slowdown(speed.fastest(self.inputs.params))

    @property
    def capacity(self) -> int:
        """The number of ranks that can run at once."""
        return self.hardware.ranks(self.cpus_per_gpu)

    @property
    def layouts(self) -> set[Layout]:
        """The searched layouts together with those of the controls."""
        return {*self.space.layouts, *(candidate.layout for _, candidate in self.controls)}

    @property
    def seeds(self) -> Seeds:
        return seeds_of(self.sweep.seed, self.sweep.budget, self.rescoring)

    def training_s(self, trials: Sequence[Trial] = ()) -> float | None:
        """Returns the predicted seconds of the baseline's whole training, or None while its speed is unknown."""
        pace = self.pace(trials)
        if math.isinf(speed := pace.images_per_s(self.baseline.layout)):
            return None
        return self.workload.images / speed + self.workload.evaluations * pace.eval_s

    def allowance(self, trials: Sequence[Trial] = ()) -> Allowance | None:
        """Returns the GPU time that `budget.trainings` allows, or None if that is no limit or not known yet."""
        if not (self.counts_trainings and self.perf_model.measured and (seconds := self.training_s(trials))):
            return None
        return Allowance.of(self.sweep.budget.trainings, seconds, self.baseline.layout.gpus)

    def gpu_s_left(self, trials: Sequence[Trial]) -> float | None:
        """Returns what will be left of the `allowance` once the trials that have begun have ended."""
        if not (allowance := self.allowance(trials)):
            return None
        pace = self.pace(trials)
        begun, slowdown = [trial for trial in trials if not has_ended(trial)], self.param_speed.slowdown
        owed = sum(t.gpus * pace.remaining_s(t, self.images_of(t), slowdown(t.params)) for t in begun)
        return allowance.gpu_s - spent_gpu_s(trials, self.perf_model.every) - owed

    def is_in_time(self, layout: Layout, length: float) -> bool:
        """False if the profiles predict that such a training would take longer than `goal.max_train_time`."""
        goal = self.sweep.goal
        if goal.max_train_time is None or not (speed := self.perf_model.images_per_s(layout)):
            return True
        time = Projection.of(layout.gpus, speed, self.pace().eval_s, None, self.workload, goal, length).time
        return time <= goal.max_train_time

    def with_lengths_in_time(self) -> Self:
        """Returns the plan without the lengths that no layout trains within `goal.max_train_time`, once profiled."""
        if self.sweep.goal.max_train_time is None or self.next_to_profile(self.perf_model):
            return self
        layouts, lengths = list(filter(self.perf_model.fits, self._contenders)), self.space.lengths
        fastest = self._least_slowdown
        kept = tuple(length for length in lengths if any(self.is_in_time(x, length * fastest) for x in layouts))
        return replace(self, space=replace(self.space, lengths=kept or lengths[-1:]))

    def has_no_contender(self) -> bool:
        """True if undisturbed profiles show that no trial could beat the baseline."""
        baseline, cost = self.baseline.layout, self.cost(())
        least_work = self.space.lengths[-1] * self._least_slowdown
        if any(each.busy_neighbour for each in self.perf_model.profiles if len(self._contenders) > 1):
            return False
        if not self.is_in_time(baseline, 1):
            return not any(self.is_in_time(layout, least_work) for layout in self.shortlist())
        if self.sweep.goal.optimize == "map" or baseline not in self.perf_model.measured:
            return False
        return all(TIE * cost(layout) * least_work >= cost(baseline) for layout in self.shortlist())

    def sure_gain(self, trials: Sequence[Trial]) -> Candidate | None:
        """Returns the recipe's own batch and rate on their cheapest layout, unless that gains nothing or was tried.

        It makes the baseline's updates, so it is the trial that is most likely to keep the baseline's mAP.
        """
        baseline, space, goal, cost = self.baseline.layout, self.space, self.sweep.goal, self.cost(trials)
        allowed = "recipe" in space.optimizers and space.lr_factor.low <= 1 <= space.lr_factor.high
        if not (allowed and self.searches_the_recipe and self.perf_model.measured):
            return None
        if goal.optimize == "map" or 1 not in space.lengths:
            return None
        safe = min(SAFE_MICRO_BATCH, baseline.micro_batch)
        alike = (x for x in self.shortlist(trials) if x.global_batch == baseline.global_batch and x.micro_batch >= safe)
        layout = next(filter(self._settles, alike), None)
        if (
            not layout
            or TIE * cost(layout) >= cost(baseline)
            or any(t.layout == layout and not t.params for t in trials)
        ):
            return None
        return Candidate(layout, 1.0) if self.is_in_time(layout, 1) else None

    def is_outdated(self, trial: Trial) -> bool:
        """True if an earlier release scored the trial in a way that has since been corrected."""
        return self.rescoring is not None and self.rescoring.outdates(trial)

    def pace(self, trials: Sequence[Trial] = ()) -> Pace:
        return Pace.for_budget(self.perf_model, trials, self.trainer.evaluation_period)

    def confirmation(self, trials: Sequence[Trial]) -> tuple[Ranking, Confirmation]:
        """Returns the ranking of the search trials, and the confirmation that judges it by the reruns."""
        evidence = without_outdated_reruns(trials, self.rescoring)
        ranking = rank(evidence, self.workload, self.sweep.goal)
        exactly = self.trainer.splits_exactly
        return ranking, Confirmation(evidence, ranking, self.workload, self.seeds, splits_exactly=exactly)

    def portable_confirmation(self, trials: Sequence[Trial]) -> tuple[Ranking, Confirmation]:
        """Returns the same for the trials that the user's own program can repeat."""
        return self.confirmation([trial for trial in trials if trial.is_portable])

    def next_reruns(self, trials: Sequence[Trial]) -> list[tuple[Trial, int]]:
        """Returns the trials and seeds of the current round of reruns.

        Once the finalists are judged, the best portable trial is rerun too, unless a portable finalist has won.
        """
        ranking, confirmation = self.confirmation(trials)
        if (due := confirmation.next_round()) or all(trial.is_portable for trial in trials):
            return due
        winner = verdict.winner if (verdict := confirmation.verdict()) else ranking.reference
        if winner and winner.is_portable and winner is not ranking.reference:
            return []
        ranking, confirmation = self.portable_confirmation(trials)
        if ranking.best is ranking.reference:
            return []
        # The sure gain was not picked for its score. So as the second choice it need only pass, and saves the reruns.
        due, sure = confirmation.next_round(), confirmation.sure_gain
        is_enough = sure and ranking.qualifies(sure) and not confirmation.verdict() and due == confirmation.sure_round()
        return [] if is_enough else due

    def schedule_for(self, layout: Layout, settings: Settings = _RECIPE) -> Schedule:
        trainer = self.trainer_for(settings.params)
        return trainer.snapped(trainer.schedule_with(settings, layout, self.schedule.images), layout)

    def images_of(self, trial: Trial) -> int:
        """Returns the images that `trial` trains on if it runs to its end."""
        return self.schedule_for(trial.layout, trial.settings).images

    def rungs_of(self, layout: Layout, settings: Settings) -> tuple[int, ...]:
        """Returns the image counts at which a trial may be pruned. Trials of one length share them."""
        return rungs(self.trainer_for(settings.params).schedule_with(settings, layout, self.schedule.images))

    def next_to_profile(self, perf_model: PerfModel, everywhere: bool = False) -> Layout | None:
        layouts = [layout for layout in self._contenders if layout.gpus <= self.capacity]
        cost = cost_by(perf_model, self.workload, self.sweep.goal)
        return next_to_profile(perf_model, layouts, self.baseline.layout, cost, self._settles, everywhere)

    def next_params_to_profile(self, perf_model: PerfModel) -> tuple[Layout, Params] | None:
        return next_to_time(perf_model, self.inputs.params, self.baseline.layout, self.space.layouts)

    def shortlist(self, trials: Sequence[Trial] = ()) -> list[Layout]:
        """Returns the layouts that could win, the cheapest first."""
        goal, plain = self.sweep.goal, [trial for trial in trials if not trial.speed_params]
        # If another trial finished with as large a micro-batch, then another process caused the lack of memory.
        fitted = max(
            (t.layout.micro_batch for t in plain if t.status == "finished" and not t.exceeds_memory_limit), default=0
        )
        full = {
            size
            for t in plain
            if (t.status == "oom" or t.exceeds_memory_limit) and (size := t.layout.micro_batch) > fitted
        }
        layouts = [x for x in self._contenders if self.perf_model.fits(x) and not any(x.micro_batch >= n for n in full)]
        broken = broken_counts(self.perf_model, trials)
        layouts = [layout for layout in layouts if layout.gpus not in broken]
        length = self.space.usual_length(goal) * self._least_slowdown
        layouts = [x for x in layouts if x == self.baseline.layout or self.is_in_time(x, length)]
        cost, tried = self.cost(trials), {trial.layout for trial in trials}
        return shortlist(layouts, self.baseline.layout, cost, self._settles, tried, every_batch=goal.optimize == "map")

    def trial(self, trial_id: str, role: Role, candidate: Candidate) -> Trial:
        layout, settings = candidate.layout, candidate.settings
        return Trial(
            id=trial_id,
            role=role,
            device=self.hardware.device,
            **vars(layout),
            learning_rate=self.baseline.scaled_rate(layout.global_batch, candidate.lr_factor, settings.optimizer),
            lr_factor=candidate.lr_factor,
            **vars(settings),
            speed_params=self.speed_params(settings.params),
            ignored_params=[name for name in self.recipe_params if self.trainer.ignores(name, settings)],
            model=self._model(settings.params),
            origin=candidate.origin,
            seed=self.sweep.seed,
            started_at=time.time(),
        )

    def speed_params(self, params: Mapping[str, Value]) -> Params:
        return Params({name: x for name, x in params.items() if self.trainer.tunable(name, params).changes_speed})

    def _model(self, params: Params) -> dict[str, Value]:
        known = {}
        for name in ("cfg", "imgsz"):
            with suppress(BadParam):
                known[name] = params.get(name) or self.trainer_for(params).tunable(name).recipe_value
        return known

    def agenda(self, trials: Sequence[Trial] = (), look: int = 0) -> Agenda:
        """Returns the trials to expect, with the reruns up to the `look` with this index."""
        budget, shortlist, optimizers = self.sweep.budget, self.shortlist(trials), self.space.optimizers
        baseline, *others = (each.layout for _, each in self.controls)
        count = budget.trials - len(self.controls)
        if not (budget.is_thorough or self.inputs.params):
            count = min(count, usual_search_trials(len(optimizers)))
        seeds, is_trained = self.seeds.looks[: look + 1][-1], self.trains_baseline
        may_be_slower = self.sweep.goal.optimize == "map" or not self.searches_the_recipe
        # On one GPU the portable trial is mostly the sure gain, which is not rerun unless the seeds are stated.
        reruns_portable = self.seeds.is_fixed or any(layout.gpus > baseline.gpus for layout in shortlist)
        return Agenda(
            baseline=baseline,
            controls=[baseline] * is_trained + others,
            rivals=[layout for layout in shortlist if layout != baseline] or others or shortlist,
            search_trials=count,
            seeds=seeds,
            baseline_seeds=is_trained * self.seeds.baseline_reruns(seeds),
            finalists=1 + (reruns_portable and "recipe" in optimizers and len(optimizers) > 1 and count > 1),
            slowdowns=self.param_speed.slowdowns(self.inputs.params) if may_be_slower else (1, 1),
        )

    def cost(self, trials: Sequence[Trial]) -> Cost:
        # Only the baseline's evaluation times are used, so that the order is stable once the baseline has ended.
        return cache(cost_by(self.perf_model, self.workload, self.sweep.goal, self.pace(trials[:1]).eval_s))

    def _settles(self, layout: Layout) -> bool:
        """True if a trial makes enough passes for batch norm to settle, or at least as many as the baseline does."""
        trainer, images = self.trainer, self.schedule.images
        needed = min(trainer.settling_passes, trainer.scored_passes(self.baseline.layout, images))
        return trainer.scored_passes(layout, images) >= needed

    @property
    def _contenders(self) -> set[Layout]:
        return {*self.space.layouts, self.baseline.layout}

    def spec(self, trial: Trial) -> TrialSpec:
        spec = self.spec_for(trial.layout, trial.learning_rate, trial.seed, trial.settings)
        if trial.role == "confirm":
            # A rerun is never pruned. It keeps one early evaluation, since a process's first is too slow to time.
            return replace(spec, score_test=True, evaluate_at=spec.evaluate_at[:1])
        return replace(spec, gradient_noise=trial.role == "baseline")

    def spec_for(self, layout: Layout, learning_rate: float, seed: int, settings: Settings = _RECIPE) -> TrialSpec:
        # The warm-up does not move the evaluations, so that all trials of one length have the same curve points.
        usual = self.trainer.schedule_with(Settings(length_factor=settings.length_factor), layout, self.schedule.images)
        return TrialSpec(
            layout=layout,
            learning_rate=learning_rate,
            schedule=self.schedule_for(layout, settings),
            settings=settings,
            evaluate_at=(*rungs(usual), usual.images * 3 // 4),
            seed=seed,
            precision=self.sweep.precision,
            execution=self.execution,
            fused_layers=self.allows_kernels,
            gpu_decoding=self.allows_kernels,
            cpus=self.cpus_per_gpu,
            cache_bytes=self.sweep.cache,
            checkpoint_s=self.sweep.recovery.checkpoint_interval,
            heartbeat_s=min(_LONGEST_HEARTBEAT_S, self.sweep.recovery.stall_timeout / 4),
        )

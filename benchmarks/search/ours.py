"""Runs one sweep through yolosweep's own profiling, queue, controller and verdict, with a `World` in place of Ray."""

import heapq
import random
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from unittest import mock

from benchmarks.search.grid import search_seeds
from benchmarks.search.recording import Point
from benchmarks.search.world import World
from search._core.trial import Timing, Trial
from search._driver.controller import TrialController
from search._driver.profiling import profile_layouts
from search._policy.ranking import rank
from search._policy.space import Candidate
from search._report.summary import SweepSummary
from search._store.database import SweepDatabase
from trainers._api.messages import Profiled, Scope, Started, TrialSpec
from trainers._engine import profile


@dataclass(frozen=True)
class Sweep:
    pick: Candidate | None
    """The best trial of the search, before the reruns."""
    winner: Candidate | None
    profile_gpu_s: float
    trial_gpu_s: float
    rerun_gpu_s: float
    trials: list[Trial]


def candidate_of(trial: Trial | None) -> Candidate | None:
    return trial and Candidate.of(trial)


class _Profiler:
    def __init__(self, world: World, rng: random.Random) -> None:
        self._world, self._rng, self.gpu_s = world, rng, 0.0

    def profile(self, spec: TrialSpec, scope: Scope) -> Timing:
        """Returns a profile, and charges its start-up, its updates and, if it measures memory, two evaluations."""
        world, layout = self._world, spec.layout
        speed, timing = world.timed(layout, spec.settings.optimizer, self._rng), world.timing(layout)
        images = (
            3 * layout.global_batch + profile.BRIEF_WINDOWS * profile.most_brief_updates(spec) * layout.global_batch
        )
        self.gpu_s += layout.gpus * (timing["start_up_s"] + (scope != "speed") * 2 * world.eval_s + images / speed)
        profiled = Profiled((speed,), (), timing["peak_memory_mib"], None, world.eval_s)
        started = Started(world.device_name, "bf16", "nccl", {}, timing.get("card_memory_mib"))
        return Timing(started, profiled, timing["start_up_s"])


def sweep(world: World, seed: int) -> Sweep:
    rng, plan = random.Random(seed), world.plan
    plan = replace(plan, inputs=replace(plan.inputs, sweep=plan.sweep.model_copy(update={"seed": seed})))
    profiler = _Profiler(world, rng)
    *_, perf_model = profile_layouts(plan, profiler, lambda line: None)
    plan, spent = replace(plan, perf_model=perf_model), {False: 0.0, True: 0.0}
    with tempfile.TemporaryDirectory() as folder, closing(SweepDatabase.create(Path(folder), {})) as database:
        database._database.execute("PRAGMA synchronous = OFF")
        controller = TrialController(plan, database, mock.Mock(folder=Path(folder)), lambda trial: None)
        now, events, order = 0.0, [], count()
        while not controller.exhausted:
            for trial in iter(controller.start_next, None):
                candidate = candidate_of(trial)
                seeds = search_seeds(world.curves[Point.of(candidate)])
                recorded = seeds[trial.seed % len(seeds)] if trial.rerun_of else world.seed_of(candidate, seed)
                for seconds, report in world.reports(candidate, recorded, rng, plan.spec(trial).gradient_noise):
                    heapq.heappush(events, (now + seconds, next(order), trial, seconds, report))
            now, _, trial, seconds, report = heapq.heappop(events)
            if database.trial(trial.id).status == "running" and not controller.receive(trial.id, report):
                spent[trial.role == "confirm"] += trial.gpus * seconds
                events = [event for event in events if event[2] is not trial]
                heapq.heapify(events)
        trials = database.trials
    pick = rank(list(takewhile(lambda trial: not trial.rerun_of, trials)), plan.workload, plan.sweep.goal).best
    winner = SweepSummary.of(plan, trials).ranking.best
    return Sweep(candidate_of(pick), candidate_of(winner), profiler.gpu_s, spent[False], spent[True], trials)

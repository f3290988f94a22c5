"""Emulates a machine with eight GPUs, from the curves and timings that `record` measured on one."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean, median, median_low

from benchmarks.large_batch.table import Row
from benchmarks.search.grid import SEARCH_SEEDS, needed_runs, search_seeds, shares_of
from benchmarks.search.planning import plan_of
from benchmarks.search.recording import Point, Recording, Share, final_map50
from search._plan.plan import Plan
from search._policy.perf_model import Extended
from search._policy.ranking import Projection
from search._policy.space import Candidate, Space
from trainers._api.messages import Diverged, Evaluated, Finished, GradientNoise, Layout, Progress, Report, Score
from trainers._api.settings import Optimizer

BYTES_PER_S = 25e9
TIMING_NOISE = 0.02
WITHIN = 1.1


class Incomplete(SystemExit):
    """The recording lacks runs or timings that the replay needs."""

    def __init__(self, folder: Path, drop: float, lacking: int) -> None:
        cause = f"{folder} lacks at least {lacking} runs or timings for a max_map_drop of {drop}"
        super().__init__(f"{cause}. Repeat `python -m benchmarks.search.record` with that --max-map-drop")
        self.lacking = lacking


@dataclass(frozen=True)
class _Recorded(Space):
    """A search space that snaps each candidate to the nearest learning rate that was recorded."""

    points: tuple[Point, ...] = ()

    def nearest(self, candidate: Candidate) -> Candidate | None:
        kind = candidate.layout.global_batch, candidate.settings
        factors = sorted(factor for batch, factor, settings in self.points if (batch, settings) == kind)
        nearest = min(factors, key=lambda f: round(abs(math.log2(f / candidate.lr_factor)), 2), default=None)
        return nearest and replace(candidate, lr_factor=nearest)


class World:
    def __init__(self, folder: Path, optimize: str = "time", drop: float | None = None) -> None:
        """`drop` is the goal's `max_map_drop`, by default the one that the recording was made for."""
        recording = Recording(folder)
        task = recording.task if drop is None else replace(recording.task, max_map_drop=drop)
        self.curves, self._timings, self.points = recording.curves, recording.timings, task.points
        plan = plan_of(task, folder, optimize)
        _check(recording, plan)
        layouts = tuple(layout for layout in plan.space.layouts if self.timing(layout)["images_per_s"])
        self.plan: Plan = replace(plan, space=_Recorded(**vars(plan.space) | {"layouts": layouts}, points=task.points))
        self._link = Extended([], plan.trainer.gradient_bytes, BYTES_PER_S)
        self._added_s = cache(self._added_s)
        self.baseline = Candidate(plan.baseline.layout, 1)
        timing = self.timing(self.baseline.layout)
        self.device_name = timing["device_name"]
        rows = self.curves[Point.of(self.baseline)].values()
        self.eval_s = timing.get("eval_s") or median_low(row["eval_s"] for row in rows if row["eval_s"])
        self.wide_grid = [
            Candidate(layout, factor, settings)
            for layout in layouts
            for batch, factor, settings in task.points
            if batch == layout.global_batch
        ]
        """Every candidate that a search may train."""
        self.grid = [each for each in self.wide_grid if stretch_of(Point.of(each)) == 1]
        """Those that do not stretch the recipe's own warm-up."""
        self._needed = self.true_map50(self.baseline) - task.max_map_drop
        self.best = min(filter(self.is_accurate, [*self.grid, self.baseline]), key=self.true_cost)
        self.wide_best = min(filter(self.is_accurate, [*self.wide_grid, self.baseline]), key=self.true_cost)
        # To pick a costlier point is a failure whatever its mAP, so only these need all the seeds of the truth.
        cheap = (each for each in self.wide_grid if self.true_cost(each) <= WITHIN * self.true_cost(self.best))
        deciding = set(map(Point.of, [self.baseline, *cheap]))
        _require(recording, plan, sum(point in deciding for point, _ in needed_runs(plan, task.points, self.curves)))

    def timing(self, layout: Layout) -> Row:
        """Returns the recorded timing of one GPU with this layout's batch per GPU, and the recipe's optimizer."""
        return self._timings[Share(layout.global_batch // layout.gpus, layout.subdivisions)]

    def _added_s(self, optimizer: Optimizer) -> float:
        """Returns the time that this optimizer adds to an update. Every GPU makes the whole step."""
        timings = self._timings
        update_s = {x: x.global_batch / row["images_per_s"] for x, row in timings.items() if row["images_per_s"]}
        own = (share for share in update_s if share.optimizer == optimizer)
        return median(update_s[share] - update_s[share._replace(optimizer="recipe")] for share in own)

    def images_per_s(self, layout: Layout, optimizer: Optimizer) -> float:
        own_s = layout.global_batch / layout.gpus / self.timing(layout)["images_per_s"] + self._added_s(optimizer)
        return layout.global_batch / (own_s + self._link.all_reduce_s(layout.gpus))

    def timed(self, layout: Layout, optimizer: Optimizer, rng: random.Random) -> float:
        return self.images_per_s(layout, optimizer) * rng.lognormvariate(0, TIMING_NOISE)

    def true_cost(self, candidate: Candidate) -> float:
        layout, settings, goal = candidate.layout, candidate.settings, self.plan.sweep.goal
        speed, workload = self.images_per_s(layout, settings.optimizer), self.plan.workload
        whole = Projection.of(layout.gpus, speed, self.eval_s, None, workload, goal, settings.length_factor)
        return getattr(whole, goal.optimize)

    def true_map50(self, candidate: Candidate) -> float:
        """Returns the mean mAP@0.5 over the seeds that no search sees.

        A point has none of those only if it cannot win, or if the search seeds leave no doubt. They then stand in.
        """
        rows = self.curves[Point.of(candidate)]
        return fmean(final_map50(rows[seed]) for seed in rows.keys() - set(SEARCH_SEEDS) or rows)

    def is_accurate(self, candidate: Candidate) -> bool:
        return self.true_map50(candidate) >= self._needed

    def succeeds(self, pick: Candidate | None, best: Candidate) -> bool:
        return bool(pick and self.is_accurate(pick) and self.true_cost(pick) <= WITHIN * self.true_cost(best))

    def seed_of(self, candidate: Candidate, search_seed: int) -> int:
        """Returns which of the recorded search seeds this search gets for the candidate."""
        settings = candidate.settings
        point = candidate.layout.global_batch, float(candidate.lr_factor), float(settings.warmup_factor)
        others = "".join(f" {x}" for x in (settings.optimizer, settings.length_factor) if x not in ("recipe", 1))
        return random.Random(f"{search_seed} {point}{others}").choice(search_seeds(self.curves[Point.of(candidate)]))

    def reports(
        self, candidate: Candidate, seed: int, rng: random.Random, noise: bool
    ) -> Iterator[tuple[float, Report]]:
        """Yields the reports that a trial would send, each with the seconds since the trial began."""
        layout, row = candidate.layout, self.curves[Point.of(candidate)][seed]
        speed, spent = self.timed(layout, candidate.settings.optimizer, rng), self.timing(layout)["start_up_s"]
        noises = iter(row["gradient_noise"] if noise else ())
        unmeasured = dict.fromkeys(("data_wait_share", "peak_memory_mib", "power_w", "energy_j"))
        for images, map50 in row["map50"]:
            measured = next(noises, None)
            # Measuring the gradient noise is charged as one more evaluation, which is an upper bound.
            spent += self.eval_s * (2 if measured else 1)
            counts = {"images_seen": images, "updates": images // layout.global_batch, "train_s": images / speed}
            yield spent + images / speed, Progress(loss=0, learning_rate=0, images_per_s=speed, **counts, **unmeasured)
            score = Score(map50, 0, ())
            yield (
                spent + images / speed,
                Evaluated(images, score, self.eval_s, b"", measured and GradientNoise(*measured)),
            )
        yield spent + row["images_seen"] / speed, Diverged("as recorded") if row["diverged"] else Finished(b"")


def stretch_of(point: Point) -> float:
    """Returns the factor by which the point stretches the recipe's own warm-up. A linear warm-up counts as 1."""
    return point.settings.warmup_factor if point.settings.warmup_updates is None else 1


def _check(recording: Recording, plan: Plan) -> None:
    """Raises if a search would lack a curve or a timing, or if it no longer builds the trials that were recorded."""
    folder, points = recording.folder, recording.task.points
    for point in points:
        batch, _, settings = point
        if settings not in plan.space.variants(batch, settings.optimizer, settings.length_factor):
            raise SystemExit(f"{folder} holds {point.row}, which the search no longer builds. Record a new folder")
    unseen = sum(seed in SEARCH_SEEDS for _, seed in needed_runs(plan, points, recording.curves))
    _require(recording, plan, unseen + len(set(shares_of(plan)) - set(recording.timings)))
    if len(devices := {row["device_name"] for row in recording.timings.values() if row["images_per_s"]}) > 1:
        raise SystemExit(f"{folder}/timings.jsonl mixes {' and '.join(sorted(devices))}. Delete it, and record again")


def _require(recording: Recording, plan: Plan, lacking: int) -> None:
    if lacking:
        raise Incomplete(recording.folder, plan.sweep.goal.max_map_drop, lacking)

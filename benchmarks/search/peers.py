"""Runs rival search methods in the same `World`. All pick their winner by our ranking, so only the search differs."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import optuna

from benchmarks.search.ours import candidate_of
from benchmarks.search.recording import Point
from benchmarks.search.world import World, stretch_of
from search._core.trial import Trial
from search._policy.ranking import Ranking, project_alone, rank
from search._policy.space import Candidate
from trainers._api.messages import Diverged, Evaluated, Layout, Progress

# ASHA counts images, in these parts of the recipe's. So a short training is not pruned for having seen fewer.
_PARTS = 16
# The Gaussian process is told of no greater shortfall of mAP, so that a divergence does not hide the other differences.
_MOST_SHORTFALL = 0.1

Step = tuple[float, Candidate | None]
"""A step of a search: the GPU-seconds spent so far, and the candidate that it would pick if it ended now."""


class _Search:
    def __init__(self, world: World, seed: int) -> None:
        self._world, self._seed, self._rng = world, seed, random.Random(seed)
        self.trials: list[Trial] = []
        self._ended: dict[Candidate, Trial] = {}
        self._gpu_s = 0.0

    def train(self, candidate: Candidate, stops: Callable[[int, float], bool] = lambda images, map50: False) -> Trial:
        """Trains the candidate until `stops` says so. One that was already trained to its end costs nothing."""
        if candidate in self._ended:
            return self._ended[candidate]
        world, layout = self._world, candidate.layout
        settings = {"lr_factor": candidate.lr_factor, **vars(candidate.settings), **vars(layout)}
        role = "baseline" if not self.trials else "search"
        trial = Trial(id=str(len(self.trials)), role=role, device="cuda", learning_rate=0, seed=0, **settings)
        images = world.plan.images_of(trial)
        for seconds, report in world.reports(candidate, world.seed_of(candidate, self._seed), self._rng, False):
            spent = seconds
            if isinstance(report, Progress):
                trial = replace(trial, images_per_s=report.images_per_s)
            elif isinstance(report, Evaluated):
                evaluations = [*trial.evaluations, {"eval_s": report.eval_s}]
                trial = replace(trial, map50=report.score.map50, evaluations=evaluations)
                if report.images_seen < images and stops(report.images_seen, report.score.map50):
                    trial = replace(trial, status="pruned")
                    break
            else:
                trial = replace(trial, status="diverged" if isinstance(report, Diverged) else "finished")
                self._ended[candidate] = trial
        self._gpu_s += layout.gpus * spent
        self.trials.append(trial)
        return trial

    def ranking(self) -> Ranking:
        return rank(self.trials, self._world.plan.workload, self._world.plan.sweep.goal)

    def step(self) -> Step:
        return self._gpu_s, candidate_of(self.ranking().best)


class _Axes:
    """Gives Optuna the world's candidates as a box of numbers, in which each step is about the same factor.

    No axis depends on another. A place at which nothing was recorded stands for the nearest that was.
    """

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        described = {candidate: self._describe(candidate) for candidate in candidates}
        names = next(iter(described.values()))
        self._values = {name: sorted({each[name] for each in described.values()}) for name in names}
        self._places = {candidate: self.place_of(candidate) for candidate in candidates}

    @staticmethod
    def _describe(candidate: Candidate) -> dict[str, Any]:
        """The first axes are the last to be given up in finding the nearest candidate."""
        layout, settings = candidate.layout, candidate.settings
        return {
            "optimizer": settings.optimizer,
            "batch": layout.global_batch,
            "length": settings.length_factor,
            "gpus": layout.gpus,
            "subdivisions": layout.subdivisions,
            "rate": candidate.lr_factor,
            "warmup": stretch_of(Point.of(candidate)),
        }

    def place_of(self, candidate: Candidate) -> dict[str, int]:
        def index(values: list[Any], value: Any) -> int:
            nearest = value if value in values else min(values, key=lambda each: abs(math.log(each / value)))
            return values.index(nearest)

        return {name: index(self._values[name], value) for name, value in self._describe(candidate).items()}

    def ask(self, trial: optuna.Trial) -> Candidate:
        place = {
            name: trial.suggest_categorical(name, range(len(values)))
            if name in ("optimizer", "warmup")
            else trial.suggest_int(name, 0, len(values) - 1)
            for name, values in self._values.items()
        }
        return min(self._places, key=lambda each: [abs(self._places[each][name] - at) for name, at in place.items()])


def grid(world: World, seed: int, *, wide: bool = False) -> Step:
    """Trains every layout at every point, and with `wide` at the stretched warm-ups too."""
    search = _Search(world, seed)
    for candidate in (world.baseline, *(world.wide_grid if wide else world.grid)):
        search.train(candidate)
    return search.step()


def at_random(world: World, seed: int) -> Iterator[Step]:
    """Trains the baseline and then the wide grid in a random order, and yields a step after each trial."""
    search, rest = _Search(world, seed), [candidate for candidate in world.wide_grid if candidate != world.baseline]
    for candidate in (world.baseline, *random.Random(seed).sample(rest, len(rest))):
        search.train(candidate)
        yield search.step()


def tpe_asha(world: World, seed: int, *, wide: bool, first_rung: float) -> Iterator[Step]:
    """Trains the baseline and then searches by Optuna's TPE and successive halving, yielding after each trial.

    A trial that is accurate enough scores its speed-up plus 1, and any other its mAP. `first_rung` is a share of the
    recipe's images.
    """
    search, plan, axes = _Search(world, seed), world.plan, _Axes(world.wide_grid if wide else world.grid)
    baseline = search.train(world.baseline)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=round(first_rung * _PARTS), reduction_factor=2)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)

    def cost(trial: Trial) -> float:
        return getattr(project_alone(trial, plan.workload, plan.sweep.goal), plan.sweep.goal.optimize)

    while True:
        yield search.step()
        asked = study.ask()

        def stops(images: int, map50: float, asked: optuna.Trial = asked) -> bool:
            asked.report(map50, _PARTS * images // plan.workload.images)
            return asked.should_prune()

        trial = search.train(axes.ask(asked), stops)
        if trial.status == "pruned":
            study.tell(asked, state=optuna.trial.TrialState.PRUNED)
        elif trial.status == "diverged":
            study.tell(asked, 0)
        else:
            study.tell(asked, 1 + cost(baseline) / cost(trial) if search.ranking().qualifies(trial) else trial.map50)


def gp(world: World, seed: int, *, wide: bool) -> Iterator[Step]:
    """Searches by Optuna's Gaussian process, yielding after each trial.

    It minimizes the logarithm of the cost, with the mAP condition as a constraint that has a model of its own. It
    starts from the recipe and the rules, not from random trials. It learns only from complete trials, so none is
    pruned, and one that diverged is told as complete. It is told each trial's true cost, and pays for no profile.
    """
    search, axes = _Search(world, seed), _Axes(world.wide_grid if wide else world.grid)
    starts = list({str(place): place for place in map(axes.place_of, [world.baseline, *_rules(world)])}.values())
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=len(starts)))
    for place in starts:
        study.enqueue_trial(place)
    while True:
        candidate = axes.ask(asked := study.ask())
        trial = search.train(candidate if search.trials else world.baseline)
        shortfall = search.ranking().shortfall(trial) if trial.status == "finished" else math.inf
        asked.set_constraint("map50", min(shortfall, _MOST_SHORTFALL))
        study.tell(asked, math.log(world.true_cost(Candidate.of(trial))))
        yield search.step()


def _rules(world: World) -> Iterator[Candidate]:
    """Yields what the usual rules suggest on the most GPUs.

    Those are the square-root rule and each optimizer's own at the linear rule's batch, and the recipe's batch with the
    last optimizer at the middle length.
    """
    space, linear = world.plan.space, dict(world.plan.controls)["linear"].layout
    batch, own = linear.global_batch, space.recipe_batch
    yield Candidate(linear, math.sqrt(own / batch), space.variants(batch, "recipe", 1)[0])
    yield from (Candidate(linear, 1, space.variants(batch, optimizer, 1)[0]) for optimizer in space.optimizers)
    settings = space.variants(own, space.optimizers[-1], space.lengths[len(space.lengths) // 2])[0]
    yield Candidate(Layout(math.gcd(linear.gpus, own), own, 1), 1, settings)

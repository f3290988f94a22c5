"""Measures what each of the search's heuristics is worth."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.search.figures import Figures, of_ours
from benchmarks.search.world import World
from search._core.trial import Trial
from search._policy import sampler
from search._policy.space import Candidate, Space
from trainers._api.messages import Layout


def _carrying(space: Space, layout: Layout, trials: Sequence[Trial], *rest: Any, **options: Any) -> Candidate | None:
    """Proposes first the best learning rate of the nearest batch that did well, scaled by the square-root rule."""
    batch, scores = layout.global_batch, {trial.id: trial.map50 for trial in trials if trial.status == "finished"}
    good = [trial for trial in trials if trial.id in scores and trial.map50 >= 0.95 * max(scores.values())]
    source = min(good, key=lambda trial: (abs(math.log(trial.global_batch / batch)), -trial.map50), default=None)
    carried = [source.lr_factor * math.sqrt(source.global_batch / batch)] if source else []
    starts = sampler._starts
    with mock.patch.object(sampler, "_starts", lambda *arguments: carried + starts(*arguments)):
        return sampler.propose(space, layout, trials, *rest, **options)


def ablations(world: World, seeds: range) -> Figures:
    """Returns the search's figures with one of its heuristics removed, or with one added that it lacks."""
    reports = World.reports
    short = replace(world.plan, space=replace(world.plan.space, longest_warmup=1))
    changes: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "without the longer warm-up": lambda: mock.patch.object(world, "plan", short),
        "without the three rules": lambda: mock.patch.object(sampler, "_starts", return_value=[]),
        "without the noise scale": lambda: mock.patch.object(World, "reports", lambda *x: reports(*x[:-1], False)),
        "with rates carried over": lambda: mock.patch("search._policy.strategy.propose", _carrying),
    }
    figures = {}
    for name, changed in changes.items():
        with changed():
            whole = of_ours(world, seeds)
        figures[name] = {key: whole[key] for key in ("success_rate", "strict_success_rate", "gpu_s")}
    return figures


def more_images(world: World) -> float | None:
    """Returns the lowest true cost among the accurate lengthened runs, relative to the best of normal length."""
    longer = [
        Candidate(layout, factor, settings)
        for batch, factor, settings in world.curves
        for layout in world.plan.space.layouts
        if settings.length_factor > 1 and layout.global_batch == batch
    ]
    costs = [world.true_cost(candidate) for candidate in longer if world.is_accurate(candidate)]
    return min(costs) / world.true_cost(world.wide_best) if costs else None

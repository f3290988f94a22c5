"""Searches the params together with the batch, the rate, the optimizer and the length, starting from the recipe."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from search._core.domains import Span
from search._core.trial import Trial
from search._policy.local_search import Axis, Outcome, Point, proposals, tempered
from search._policy.params import Param
from search._policy.ranking import TIE, Ranking, has_learned
from search._policy.space import Candidate, Space, trainings_of
from trainers._api.params import Tunable, Value

Build = Callable[[int, float, Any, float, Mapping[str, Value]], Candidate | None]
"""Makes a candidate of a global batch, an `lr_factor`, an optimizer, a length and params, unless that cannot run."""

_MOST_COMBINATIONS = 1000
_LEAST_SHORTFALL = 1e-6


@dataclass(frozen=True, kw_only=True)
class ParamSearch:
    params: Mapping[str, Param]
    space: Space
    batches: Sequence[int]
    build: Build
    cost: Callable[[Candidate], float]
    """The predicted cost of a whole training, in the goal's measure."""
    fastest: Mapping[str, Value]
    """The value of each param that costs the least."""
    trials: Sequence[Trial]
    """The controls and the search trials, without any reruns."""
    dismissed: Sequence[Trial]
    """The finalists that failed in their reruns."""
    ranking: Ranking
    seed: int

    def candidates(self, *, thorough: bool) -> Iterator[Candidate]:
        """Yields at most one candidate, since the next depends on it.

        Under a goal of cost, it must cost less than the cheapest clear pass. Once none can, the search is done, unless
        `thorough` spends the rest of the budget on a higher score at that cost.
        """
        if self._is_cheapest and not thorough:
            return
        limit = self._to_beat * (TIE if self._is_cheapest else 1 / TIE)
        tried = trainings_of(self.trials)
        for values in self._proposed():
            if (candidate := self._built(values)) and candidate.training not in tried and self.cost(candidate) < limit:
                yield candidate
                return

    def _proposed(self) -> Iterator[list[Value]]:
        every, goal = self._dimensions, self.ranking.goal
        knobs = self.space.recipe_batch, 1, "recipe", self.space.usual_length(goal)
        recipe = [*knobs, *(param.tunable.recipe_value for param in self.params.values())]
        start = [each.nearest(value) for each, value in zip(every, recipe, strict=True)]
        yield start
        if free := [index for index, each in enumerate(every) if len(each.ends) > 1]:
            running = [self._point(self._values(t), free) for t in self.trials if t.status == "running"]
            axes, seed = [_axis(every[index]) for index in free], hash((self.seed, len(self.trials))) % 2**32
            first = self._point(start, free) or ()
            for point in proposals(axes, first, self._outcomes(free), list(filter(None, running)), seed):
                moved = {index: _value_at(every[index], at) for index, at in zip(free, point, strict=True)}
                yield [moved.get(index, value) for index, value in enumerate(start)]
        # All points near the best may have been tried or cost too much, while others remain.
        yield [max(self.batches), *start[1:3], self.space.lengths[-1], *self.fastest.values()]
        if math.prod(len(each.ends) for each in every) <= _MOST_COMBINATIONS:
            yield from map(list, product(*(each.ends for each in every)))

    def _outcomes(self, free: Sequence[int]) -> list[Outcome]:
        goal = self.ranking.goal
        ended = [
            (trial, point)
            for trial in self.trials
            if trial.status in ("finished", "pruned", "stopped", "diverged", "oom")
            if trial.params.keys() <= self.params.keys()
            if (point := self._point(self._values(trial), free))
        ]
        scores = [goal.score(trial) if self._is_sound(trial) else None for trial, _ in ended]
        if goal.optimize == "map" or self._is_cheapest:
            return [Outcome(point, score) for (_, point), score in zip(ended, tempered(scores), strict=True)]
        shortfalls = [self._shortfall(trial) if self._is_sound(trial) else None for trial, _ in ended]
        worst = max([self.ranking.tolerance / self.ranking.unit, _LEAST_SHORTFALL, *filter(None, shortfalls)])
        return [
            Outcome(point, -math.log(self.cost(Candidate.of(trial))), worst if shortfall is None else shortfall)
            for (trial, point), shortfall in zip(ended, shortfalls, strict=True)
        ]

    def _is_sound(self, trial: Trial) -> bool:
        is_dismissed = any(trial.id == each.id for each in self.dismissed)
        return has_learned(trial) and not (is_dismissed or trial.exceeds_memory_limit or self.ranking.is_late(trial))

    def _shortfall(self, trial: Trial) -> float:
        """A narrow pass counts as a miss, since it may be luck and then fails in the reruns."""
        return (self.ranking.shortfall(trial) + self.ranking.allowed_drop / 2) / self.ranking.unit

    @cached_property
    def _to_beat(self) -> float:
        """The cost of the cheapest trial that has clearly passed, or infinity if cost is not the goal."""
        if self.ranking.goal.optimize == "map":
            return math.inf
        passed = [trial for trial in self.trials if self._is_sound(trial) and self._shortfall(trial) <= 0]
        standing = [t for t in self.trials if t.role == "baseline" and t.status in ("running", "profiled", "finished")]
        passed += [t for t in standing if t.status == "running" or not self.ranking.is_late(t)]
        return min((self.cost(Candidate.of(trial)) for trial in passed), default=math.inf)

    @cached_property
    def _is_cheapest(self) -> bool:
        """True if no candidate could cost less than `_to_beat`."""
        if math.isinf(self._to_beat):
            return False
        optimizer, length = self.space.optimizers[0], self.space.lengths[-1]
        rivals = filter(None, (self.build(batch, 1, optimizer, length, self.fastest) for batch in self.batches))
        return all(TIE * self.cost(rival) >= self._to_beat for rival in rivals)

    @cached_property
    def _dimensions(self) -> list[Param]:
        """The batch, the rate, the optimizer and the length, and then the params."""
        space, number = self.space, Tunable(recipe_value=1.0)
        ranges = [space.rates_for(batch, optimizer) for batch in self.batches for optimizer in space.optimizers]
        rates = Span(min(each.low for each in ranges), max(each.high for each in ranges), log=True)
        knobs = (tuple(sorted(self.batches)), rates, space.optimizers, tuple(sorted(space.lengths)))
        return [*(Param(domain, number) for domain in knobs), *self.params.values()]

    def _values(self, trial: Trial) -> list[Value]:
        params = (trial.params.get(name, param.tunable.recipe_value) for name, param in self.params.items())
        return [trial.global_batch, trial.lr_factor, trial.optimizer, trial.length_factor, *params]

    def _point(self, values: Sequence[Value], free: Sequence[int]) -> Point | None:
        """Returns None for values that lie on no axis, such as a model that is no longer listed."""
        point = [_coordinate(self._dimensions[index], values[index]) for index in free]
        return None if None in point else tuple(at for at in point if at is not None)

    def _built(self, values: Sequence[Any]) -> Candidate | None:
        batch, lr_factor, optimizer, length, *params = values
        return self.build(batch, lr_factor, optimizer, length, dict(zip(self.params, params, strict=True)))


def _is_ordered(param: Param) -> bool:
    return not isinstance(param.ends[0], str)


def _axis(param: Param) -> Axis:
    return Axis() if isinstance(param.domain, Span) else Axis(len(param.domain), _is_ordered(param))


def _coordinate(param: Param, value: Value) -> float | None:
    """A value outside the searched ones, as the recipe's may be, lies at most a little beyond the axis's end."""
    domain = param.domain
    if isinstance(domain, Span):
        scale = np.log if domain.log else np.asarray
        low, high, at = scale([domain.low, domain.high, max(float(value), domain.low / 1e6) if domain.log else value])
        return float(np.clip((at - low) / (high - low), -0.5, 1.5))
    if not _is_ordered(param):
        return domain.index(value) if value in domain else None
    return float(np.interp(float(value), sorted(map(float, domain)), range(len(domain)), -1, len(domain)))


def _value_at(param: Param, at: float) -> Value:
    domain = param.domain
    if not isinstance(domain, Span):
        return (sorted(domain) if _is_ordered(param) else domain)[round(at)]
    low, high = domain.low, domain.high
    return param.nearest(low * (high / low) ** at if domain.log else low + at * (high - low))

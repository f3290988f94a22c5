"""Names the finalists that are rerun on fresh seeds, and judges by those reruns alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any, Literal, get_args

from search._policy.intervals import CONFIDENCE, Difference
from search._policy.ranking import LEAST_MAP50, Ranking, Workload, objective, project_alone, shortfall
from search._sweep_file import Goal
from search._trial import UNSETTLED, Trial
from trainers._contract import Layout

MOST_FINALISTS = 3
"""Each has a chance of at most 2.5% to be confirmed wrongly."""
MOST_SEEDS = 100
_ROUNDING = 1e-9

Outcome = Literal["confirmed", "inconclusive", "refuted"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One finalist's reruns against the standard's. A difference is None if a side has no rerun to show it."""

    standard: Trial
    finalist: Trial
    goal: Goal
    seeds: int
    broken: tuple[Trial, ...]
    """Reruns of either side that diverged, ran out of memory or learned nothing."""
    seemed_cheaper: bool
    """In the search."""
    map50: float | None
    """The mean of the finalist's reruns."""
    standard_cost: float | None
    """In the goal's cost, by the standard's reruns."""
    log_speedup: Difference | None
    log_gain: Difference | None
    """In the goal's cost."""
    map50_delta: Difference | None
    test_map50_delta: Difference | None

    @property
    def outcome(self) -> Outcome:
        return self._outcome_with(None)

    @property
    def is_likely(self) -> bool:
        """The means meet the conditions. If no rerun of the standard has finished, its search trial stands in."""
        if self.is_unreliable or self.map50 is None:
            return False
        delta = self.map50_delta.value if self.map50_delta else self.map50 - (self.standard.map50 or 0)
        if self.goal.optimize == "map":
            return delta > 0
        cheaper = self.log_gain.value > 0 if self.log_gain else self.seemed_cheaper and not self.map50_delta
        return cheaper and delta > -self.goal.max_map_drop - _ROUNDING

    @property
    def is_unreliable(self) -> bool:
        return any(trial.rerun_of == self.finalist.id for trial in self.broken)

    @property
    def seeds_to_settle(self) -> int | None:
        """Predicted from these means and spreads. None if it is settled, or not by `MOST_SEEDS`."""
        counts = range(self.seeds + 1, MOST_SEEDS + 1) if self.outcome == "inconclusive" else ()
        return next((count for count in counts if self._outcome_with(count) != "inconclusive"), None)

    def figures(self) -> dict[str, Any]:
        """For result.json."""
        figures: dict[str, Any] = {"finalist": self.finalist.id, "status": self.outcome, "seeds": self.seeds}
        for name in ("log_speedup", "log_gain", "map50_delta", "test_map50_delta"):
            difference, convert = getattr(self, name), math.exp if name.startswith("log_") else float
            name, interval = name.removeprefix("log_"), difference and difference.interval()
            figures[name] = difference and convert(difference.value)
            figures[f"{name}_interval"] = interval and list(map(convert, interval))
        return figures | {"seeds_to_settle": self.seeds_to_settle, "broken": [trial.id for trial in self.broken]}

    def _conditions(self) -> list[tuple[Difference | None, float]]:
        if self.goal.optimize == "map":
            return [(self.map50_delta, 0)]
        return [(self.log_gain, 0), (self.map50_delta, -self.goal.max_map_drop - _ROUNDING)]

    def _outcome_with(self, count: int | None) -> Outcome:
        sides = [each.side_of(limit, count) if each else 0 for each, limit in self._conditions()]
        if self.is_unreliable or min(sides) < 0:
            return "refuted"
        return "confirmed" if min(sides) > 0 else "inconclusive"


@dataclass(frozen=True)
class Verdict:
    comparisons: tuple[Comparison, ...]
    """The cheapest finalist first."""

    @property
    def deciding(self) -> Comparison:
        """The winner's, or else that of the standard's best challenger."""
        order = get_args(Outcome)
        return min(self.comparisons, key=lambda each: (not each.is_likely, order.index(each.outcome)))

    @property
    def winner(self) -> Trial:
        return self.deciding.finalist if self.deciding.is_likely else self.deciding.standard

    def figures(self) -> dict[str, Any]:
        about = {"winner": self.winner.id, "baseline": self.deciding.standard.id, "confidence": CONFIDENCE}
        return about | self.deciding.figures() | {"finalists": [each.figures() for each in self.comparisons]}


class Proof:
    """Finalists are rerun in turn, the cheapest first, until one holds up. What was once rerun always counts."""

    def __init__(self, trials: Sequence[Trial], ranking: Ranking, workload: Workload, goal: Goal, seeds: range) -> None:
        self._standard, self._workload, self._goal, self._seeds = ranking.standard, workload, goal, seeds
        self._reruns = [trial for trial in trials if trial.role == "confirm"]
        self._done = {(trial.rerun_of, trial.seed) for trial in self._reruns}
        learned = [
            t for t in trials if t.role != "confirm" and t.status == "finished" and (t.map50 or 0) >= LEAST_MAP50
        ]
        costs = {trial.id: objective(trial, ranking.projections, goal) for trial in learned}
        self._costs = {name: math.inf if cost is None else cost for name, cost in costs.items()}
        rivals = [trial for trial in learned if trial is not self._standard]
        self._rivals = sorted(rivals, key=lambda trial: (self._costs[trial.id], -(trial.map50 or 0)))
        begun = {name for name, _ in self._done}
        self._begun = [trial for trial in self._rivals if trial.id in begun]

    @property
    def is_closed(self) -> bool:
        """No further finalist will be rerun."""
        return len(self._begun) >= MOST_FINALISTS

    def dismissed(self) -> set[Layout]:
        """The layouts whose finalist has had its reruns, and has not held up."""
        judged = (self._compare(trial) for trial in self._begun if not self._due(trial))
        return {each.finalist.layout for each in judged if each and not each.is_likely}

    def next_round(self) -> list[tuple[Trial, int]]:
        """What is still to be rerun on the next seed. The sides take turns, so that a drifting machine slows both."""
        for finalist in self._finalists():
            if due := self._due(finalist):
                return due
            if (comparison := self._compare(finalist)) and comparison.is_likely:
                break
        return []

    def verdict(self) -> Verdict | None:
        """None if the reruns show nothing."""
        comparisons = tuple(filter(None, map(self._compare, self._begun)))
        return Verdict(comparisons) if comparisons else None

    def _finalists(self) -> list[Trial]:
        """Those that beat the standard in the search. Without any, its best challenger."""
        standard, goal = self._standard, self._goal
        if standard is None or math.isinf(self._costs[standard.id]):
            return []
        dismissed, begun = self.dismissed(), {trial.id for trial in self._begun}
        open_to = [t for t in self._rivals if math.isfinite(self._costs[t.id]) and not t.is_cramped]
        cheaper = [trial for trial in open_to if self._seems_cheaper(trial) and trial.layout not in dismissed]
        new = set() if self.is_closed else {trial.id for trial in cheaper if shortfall(trial, standard, goal) <= 0}
        if finalists := [trial for trial in self._rivals if trial.id in begun | new]:
            return finalists
        if cheaper:
            return [max(cheaper, key=lambda trial: trial.map50 or 0)]
        # Another rate on the standard's own layout can only be more accurate, and never cheaper.
        return [trial for trial in open_to if goal.optimize == "map" or trial.layout != standard.layout][:1]

    def _seems_cheaper(self, trial: Trial) -> bool:
        return self._standard is not None and self._costs[trial.id] < self._costs[self._standard.id]

    def _due(self, finalist: Trial) -> list[tuple[Trial, int]]:
        assert self._standard
        if (comparison := self._compare(finalist)) and comparison.is_unreliable:
            return []
        sides = self._standard, finalist
        rounds = ([(side, seed) for side in sides if (side.id, seed) not in self._done] for seed in self._seeds)
        return next(filter(None, rounds), [])

    def _compare(self, finalist: Trial) -> Comparison | None:
        standard, goal = self._standard, self._goal
        assert standard
        settled = [trial for trial in self._reruns if trial.status not in UNSETTLED]
        reruns = [trial for trial in settled if trial.rerun_of in (standard.id, finalist.id)]
        if not (seeds := sum(trial.rerun_of == finalist.id for trial in reruns)):
            return None
        sound = [trial for trial in reruns if trial.status == "finished" and (trial.map50 or 0) >= LEAST_MAP50]
        scores = [trial.map50 or 0 for trial in sound if trial.rerun_of == finalist.id]
        timed = [trial for trial in sound if trial.is_timed and trial.code_path == sound[0].code_path]

        def difference(values: dict[str, float | None]) -> Difference | None:
            ours, theirs = (
                [value for trial in sound if trial.rerun_of == side.id and (value := values.get(trial.id)) is not None]
                for side in (finalist, standard)
            )
            return Difference.of(ours, theirs) if ours and theirs else None

        def cost(trial: Trial, measure: str) -> float | None:
            return getattr(project_alone(trial, self._workload, goal), measure) or None

        def saving(measure: str) -> Difference | None:
            return difference({trial.id: -math.log(each) for trial in timed if (each := cost(trial, measure))})

        measure = "time" if goal.optimize == "map" else goal.optimize
        standards = [each for trial in timed if trial.rerun_of == standard.id and (each := cost(trial, measure))]
        return Comparison(
            standard=standard,
            finalist=finalist,
            goal=goal,
            seeds=seeds,
            broken=tuple(trial for trial in reruns if trial not in sound),
            seemed_cheaper=self._seems_cheaper(finalist),
            map50=fmean(scores) if scores else None,
            standard_cost=geometric_mean(standards) if standards else None,
            log_speedup=saving("time"),
            log_gain=saving(measure),
            map50_delta=difference({trial.id: trial.map50 for trial in sound}),
            test_map50_delta=difference({trial.id: trial.test_map50 for trial in sound}),
        )

"""Names the finalists that are rerun on fresh seeds, and judges by those reruns alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from search._policy.intervals import CONFIDENCE, Difference
from search._policy.ranking import LEAST_MAP50, Ranking, Workload, objective, project_alone, shortfall
from search._sweep_file import Goal
from search._trial import UNSETTLED, Trial

MOST_FINALISTS = 2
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
        """The means meet the conditions."""
        return not self.is_unreliable and all(each and each.value > limit for each, limit in self._conditions())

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

    @property
    def deciding(self) -> Comparison:
        """The winner's, or else that of the standard's best challenger."""
        return min(self.comparisons, key=lambda each: (not each.is_likely, each.outcome == "refuted"))

    @property
    def winner(self) -> Trial:
        return self.deciding.finalist if self.deciding.is_likely else self.deciding.standard

    def figures(self) -> dict[str, Any]:
        about = {"winner": self.winner.id, "baseline": self.deciding.standard.id, "confidence": CONFIDENCE}
        return about | self.deciding.figures() | {"finalists": [each.figures() for each in self.comparisons]}


class Proof:
    def __init__(self, trials: Sequence[Trial], ranking: Ranking, workload: Workload, goal: Goal, seeds: range) -> None:
        self._standard, self._workload, self._goal, self._seeds = ranking.standard, workload, goal, seeds
        self._reruns = [trial for trial in trials if trial.role == "confirm"]
        self.finalists = _finalists(trials, ranking, goal) if seeds else []

    def next_round(self) -> list[tuple[Trial, int]]:
        """What is still to be rerun on the next seed. The sides take turns, so that a drifting machine slows both.

        The second finalist is rerun only if the first has not held up.
        """
        done = {(trial.rerun_of, trial.seed) for trial in self._reruns}
        for finalist in self.finalists:
            assert self._standard
            for seed in self._seeds:
                comparison = self._compare(finalist)
                if comparison and comparison.is_unreliable:
                    break
                if due := [(trial, seed) for trial in (self._standard, finalist) if (trial.id, seed) not in done]:
                    return due
            if (comparison := self._compare(finalist)) and comparison.is_likely:
                break
        return []

    def verdict(self) -> Verdict | None:
        """None if the reruns show nothing."""
        comparisons = tuple(filter(None, map(self._compare, self.finalists)))
        return Verdict(comparisons) if comparisons else None

    def _compare(self, finalist: Trial) -> Comparison | None:
        standard, goal = self._standard, self._goal
        assert standard
        settled = [trial for trial in self._reruns if trial.status not in UNSETTLED]
        reruns = [trial for trial in settled if trial.rerun_of in (standard.id, finalist.id)]
        sound = [trial for trial in reruns if trial.status == "finished" and (trial.map50 or 0) >= LEAST_MAP50]
        broken = tuple(trial for trial in reruns if trial not in sound)
        unreliable = any(trial.rerun_of == finalist.id for trial in broken)
        if not unreliable and len({trial.rerun_of for trial in sound}) < 2:
            return None
        timed = [trial for trial in sound if trial.is_timed and trial.code_path == sound[0].code_path]

        def difference(values: dict[str, float | None]) -> Difference | None:
            ours, theirs = (
                [value for trial in sound if trial.rerun_of == side.id and (value := values.get(trial.id)) is not None]
                for side in (finalist, standard)
            )
            return Difference.of(ours, theirs) if ours and theirs else None

        def saving(measure: str) -> Difference | None:
            costs = {trial.id: getattr(project_alone(trial, self._workload, goal), measure) for trial in timed}
            return difference({name: -math.log(cost) for name, cost in costs.items() if cost})

        return Comparison(
            standard=standard,
            finalist=finalist,
            goal=goal,
            seeds=sum(trial.rerun_of == finalist.id for trial in reruns),
            broken=broken,
            log_speedup=saving("time"),
            log_gain=saving("time" if goal.optimize == "map" else goal.optimize),
            map50_delta=difference({trial.id: trial.map50 for trial in sound}),
            test_map50_delta=difference({trial.id: trial.test_map50 for trial in sound}),
        )


def _finalists(trials: Sequence[Trial], ranking: Ranking, goal: Goal) -> list[Trial]:
    """Those that beat the standard, the winner first and then the best on another layout. Else its best challenger."""
    standard = ranking.standard
    costs = {
        trial.id: cost
        for trial in trials
        if trial.role != "confirm" and trial.status == "finished" and (trial.map50 or 0) >= LEAST_MAP50
        if (cost := objective(trial, ranking.projections, goal)) is not None
    }
    if standard is None or standard.id not in costs:
        return []
    rivals = [trial for trial in trials if trial.id in costs and trial is not standard]
    rivals.sort(key=lambda trial: (trial is not ranking.best, costs[trial.id], -(trial.map50 or 0)))
    cheaper = [trial for trial in rivals if costs[trial.id] < costs[standard.id]]
    if winners := [trial for trial in cheaper if shortfall(trial, standard, goal) <= 0]:
        others = sorted(winners[1:], key=lambda trial: trial.layout == winners[0].layout)
        return [winners[0], *others][:MOST_FINALISTS]
    if cheaper:
        return [max(cheaper, key=lambda trial: trial.map50 or 0)]
    # Another rate on the standard's own layout can only be more accurate, and never cheaper.
    return [trial for trial in rivals if goal.optimize == "map" or trial.layout != standard.layout][:1]

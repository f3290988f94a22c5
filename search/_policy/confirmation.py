"""Chooses the finalists and schedules their reruns on fresh seeds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from search._core.trial import Trial
from search._policy.comparing import compare
from search._policy.quality import worth
from search._policy.ranking import TIE, Ranking, Workload, counts_first_run, has_learned, objective, without_timing_luck
from search._policy.seeds import Seeds
from search._policy.space import keeps_the_updates
from search._policy.verdict import DEVIATION_OF_DIFFERENCE, LEAST_GAIN_OVER_PROFILE, Comparison, Verdict

MOST_FINALISTS = 3
"""One search has at most this many finalists, and extending the sweep allows more."""
# The `Comparison.risk` of the first finalist. Each further finalist is another chance for luck, and gets less.
_RISK = 0.18
# A challenger is not rerun if its search trial fell short by more than this.
_REACH = 3 * DEVIATION_OF_DIFFERENCE
_CLEAR_PASS = 2 * DEVIATION_OF_DIFFERENCE


class Confirmation:
    """Schedules and judges the reruns.

    Finalists are rerun one after another, the most promising first, until one holds up. A finalist that has been rerun
    always stays in the verdict.
    """

    def __init__(
        self, trials: Sequence[Trial], ranking: Ranking, workload: Workload, seeds: Seeds, *, splits_exactly: bool
    ) -> None:
        """`splits_exactly` says that more GPUs with the same micro-batch compute the very same update."""
        self._ranking, self._workload, self._seeds, self._splits_exactly = ranking, workload, seeds, splits_exactly
        self._reference, self._goal, self._score = ranking.reference, ranking.goal, ranking.goal.score
        self._standing = ranking.stand_in if ranking.fallback is ranking.stand_in else None
        """The stand-in, if it wins unless a cheaper finalist holds up."""
        self._reruns = [trial for trial in trials if trial.role == "confirm"]
        self._done = {(trial.rerun_of, trial.seed) for trial in self._reruns}
        learned = [trial for trial in trials if trial.role != "confirm" and has_learned(trial)]
        rivals = [trial for trial in learned if trial is not self._reference and trial is not ranking.stand_in]
        self._rivals = sorted(rivals, key=lambda trial: (self._cost(trial), not trial.is_portable, -self._score(trial)))
        begun = {name for name, _ in self._done}
        self._begun = [trial for trial in self._rivals if trial.id in begun]
        self._first_reruns = {trial.rerun_of: trial.number for trial in reversed(self._reruns)}
        self.sure_gain = next(filter(self._is_sure_gain, self._rivals), None)
        """The cheapest trial that makes the baseline's own updates, unless it is out of reach or seeds are stated."""
        self._comparisons = {trial.id: each for trial in self._begun if (each := self._compare(trial))}

    @property
    def is_closed(self) -> bool:
        """True once `MOST_FINALISTS` have failed. The search then continues only to spend a stated budget."""
        return len(self._begun) >= MOST_FINALISTS and len(self.failed()) >= MOST_FINALISTS

    @property
    def has_clear_finalist(self) -> bool:
        """True if a cheaper finalist than the sure gain passed by more than luck explains, and none has failed."""
        limit = self._cost(self.sure_gain) if self.sure_gain else math.inf
        return not self.failed() and any(self._cost(trial) < limit for trial in self._clear_finalists())

    def failed(self) -> list[Trial]:
        """Returns the finalists that have had all their reruns and did not hold up."""
        judged = self._comparisons.values()
        return [each.finalist for each in judged if not each.is_likely and not self._due(each.finalist)]

    def dismissed(self) -> list[Trial]:
        """Returns the finalists that met the mAP condition in the search but then failed in their reruns."""
        return list(filter(self._passes, self.failed()))

    def next_round(self) -> list[tuple[Trial, int]]:
        """Returns the pairs of a trial and a seed that are still to be rerun in the current round.

        Each round has both sides, so that a drift in the machine's speed affects both. It begins with the side that ran
        last, whose workers are still warm.
        """
        latest = max(self._begun, key=lambda trial: self._first_reruns[trial.id], default=None)
        if latest and (due := self._due(latest)):
            # A finalist that has begun is completed first, even if the reference's reruns have meanwhile let a cheaper
            # trial qualify.
            return due
        to_beat, newer_than = math.inf, -1
        # One that has held up goes first, even if the reference's reruns have since made another look more promising.
        for finalist in sorted(self._finalists(), key=lambda each: each is self.sure_gain or not self._is_likely(each)):
            if TIE * self._cost(finalist) >= to_beat or finalist.number <= newer_than:
                continue
            if due := self._due(finalist):
                return due
            if self._is_likely(finalist):
                if self._goal.optimize == "map":
                    break
                # A cheaper finalist still gets its turn after the sure gain, or if it came from extending the sweep.
                to_beat = self._cost(finalist)
                if finalist is not self.sure_gain:
                    newer_than = self._first_reruns[finalist.id]
        return []

    def fallback(self) -> list[tuple[Trial, int]]:
        """Returns the reruns that the sure gain needs until its second look, unless a finalist can stand in."""
        if not self.sure_gain or self.has_clear_finalist or any(each.is_likely for each in self._comparisons.values()):
            return []
        rounds = self._rounds(self.sure_gain)[: self._seeds.looks[1]] if self._due(self.sure_gain) else []
        return [(side, seed) for pairs in rounds for side, seed in pairs if (side.id, seed) not in self._done]

    def sure_round(self) -> list[tuple[Trial, int]]:
        return self._due(self.sure_gain) if self.sure_gain else []

    def clear_winner(self) -> Trial | None:
        """Returns the best finalist whose one run is enough to recommend it, or else the ranking's `fallback`.

        That run must have passed by more than luck explains. The sure gain was not picked for its score, and need only
        pass.
        """
        clear = self._clear_finalists()
        if (sure := self.sure_gain) and (self._passes(sure) or self._is_same_training(sure)):
            clear.append(sure)
        return min([*clear, *filter(None, [self._ranking.fallback])], key=self._cost, default=None)

    def verdict(self) -> Verdict | None:
        """Returns the verdict so far, or None if no finalist's rerun has a result yet."""
        return Verdict(tuple(self._comparisons.values())) if self._comparisons else None

    def _clear_finalists(self) -> list[Trial]:
        return [trial for trial in self._finalists() if self._shortfall(trial) < -_CLEAR_PASS]

    def _finalists(self) -> list[Trial]:
        """Returns the trials that beat the reference in the search and its best challenger, by expected gain."""
        reference, goal = self._reference, self._goal
        if reference is None or math.isinf(self._cost(reference)):
            return []
        failed, cutoff = self.failed(), self._last_closed_search()
        eligible = [
            trial
            for trial in self._rivals
            if math.isfinite(self._cost(trial)) and not trial.exceeds_memory_limit and trial.number > cutoff
            if not self._ranking.is_late(trial)
            if all(self._score(trial) > self._score(other) for other in failed if _casts_doubt_on(other, trial))
            if self._seeds.is_fixed or self._is_within_reach(trial)
            if not self._standing or TIE * self._cost(trial) < self._cost(self._standing)
        ]
        eligible = without_timing_luck(eligible, self._ranking)
        cheaper = eligible if goal.optimize == "map" else list(filter(self._seems_cheaper, eligible))
        chosen = [*self._begun, *filter(self._passes, cheaper)]
        if len(self._begun) % MOST_FINALISTS == MOST_FINALISTS - 1:
            # Shorter trainings fail most often, so the last place goes to a trial of full length if one has passed.
            safer = [trial for trial in chosen[len(self._begun) :] if trial.length_factor >= 1]
            if safer := [trial for trial in safer if trial.id not in self._first_reruns]:
                chosen, cheaper = [*self._begun, *safer], safer
        if challenger := max([*filter(self._seems_cheaper, self._begun), *cheaper], key=self._score, default=None):
            chosen.append(challenger)
        chosen += filter(None, [self.sure_gain])
        # Another learning rate on the reference's own layout can be more accurate, but never cheaper.
        others = [each for each in eligible if each.layout != reference.layout or each.speed_params]
        names = {trial.id for trial in chosen or others[:1]}
        return sorted((trial for trial in self._rivals if trial.id in names), key=self._expected_gain, reverse=True)

    def _expected_gain(self, trial: Trial) -> float:
        """Returns the trial's `worth`, or for the goal `map` its score."""
        assert self._reference
        if self._goal.optimize == "map":
            return self._score(trial)
        # On more GPUs the sure gain's reruns cost so much that it must not go first for its safety alone.
        is_safe = self._is_likely(trial) or (trial is self.sure_gain and trial.gpus <= self._reference.gpus)
        margin = math.inf if is_safe else -self._shortfall(trial)
        return worth(self._cost(self._reference) / self._cost(trial), margin)

    def _is_within_reach(self, trial: Trial) -> bool:
        assert self._reference
        if self._goal.optimize != "map" and not self._ranking.is_late(self._reference):
            least = LEAST_GAIN_OVER_PROFILE if self._reference.status == "profiled" else TIE
            if least * self._cost(trial) > self._cost(self._reference):
                return False
        return self._shortfall(trial) < _REACH

    def _is_sure_gain(self, trial: Trial) -> bool:
        reference = self._reference
        if not reference or self._seeds.is_fixed or self._goal.optimize == "map" or math.isinf(self._cost(reference)):
            return False
        if self._standing:  # That was the sure gain.
            return False
        is_fit = math.isfinite(self._cost(trial)) and not (trial.exceeds_memory_limit or self._ranking.is_late(trial))
        return is_fit and keeps_the_updates(trial, reference) and self._is_within_reach(trial)

    def _is_same_training(self, trial: Trial) -> bool:
        assert self._reference
        same_passes = trial.layout.micro_batch == self._reference.layout.micro_batch
        return self._splits_exactly and same_passes and trial is self.sure_gain

    def _is_likely(self, trial: Trial) -> bool:
        return trial.id in self._comparisons and self._comparisons[trial.id].is_likely

    def _passes(self, trial: Trial) -> bool:
        return self._shortfall(trial) < 0

    def _shortfall(self, trial: Trial) -> float:
        """Returns how far the trial's score in the search lies below the goal's condition, in `Ranking.unit`s.

        The reference's own score may have been lucky, so the mean of its reruns is used if that is lower.
        """
        assert self._reference
        reruns = [self._score(t) for t in self._reruns if t.rerun_of == self._reference.id and has_learned(t)]
        level = min(self._ranking.level, fmean(reruns or [math.inf]))
        if self._goal.optimize == "map" and not self._ranking.is_late(self._reference):
            return (level - self._score(trial)) / self._ranking.unit
        return replace(self._ranking, level=level).shortfall(trial) / self._ranking.unit

    def _last_closed_search(self) -> int:
        """Returns the trial number at which the search last used up its `MOST_FINALISTS`, or -1 if it never has.

        Only later trials, which come from extending the sweep, can still become finalists.
        """
        starts = sorted(self._first_reruns[trial.id] for trial in self._begun)
        return max(starts[MOST_FINALISTS - 1 :: MOST_FINALISTS], default=-1)

    def _cost(self, trial: Trial) -> float:
        if self._goal.optimize == "map" and trial is self._reference:
            return -self._ranking.level
        cost = objective(trial, self._ranking.projections, self._goal)
        return math.inf if cost is None else cost

    def _seems_cheaper(self, trial: Trial) -> bool:
        reference = self._reference
        return reference is not None and (self._ranking.is_late(reference) or self._cost(trial) < self._cost(reference))

    @property
    def _counts_first_run(self) -> bool:
        trial = self._ranking.score_reference
        return bool(trial and counts_first_run(trial, self._ranking.stand_in, has_fixed_seeds=self._seeds.is_fixed))

    def _rounds(self, finalist: Trial) -> list[list[tuple[Trial, int]]]:
        """Returns, for each of the finalist's seeds, its rerun and any that the `score_reference` has with it."""
        other, fresh = self._ranking.score_reference, self._seeds.fresh
        assert other
        # A stand-in costs the most, so unless the seeds are fixed it is rerun only if the first look settles nothing.
        lag = self._seeds.looks[0] if self._ranking.stand_in and not self._seeds.is_fixed else self._counts_first_run
        is_rerun = other.status != "profiled"
        rounds = [[(other, seed - lag)] * (is_rerun and seed - lag in fresh) + [(finalist, seed)] for seed in fresh]
        return [pairs[::-1] if index % 2 else pairs for index, pairs in enumerate(rounds)]

    def _due(self, finalist: Trial) -> list[tuple[Trial, int]]:
        comparison = self._comparisons.get(finalist.id)
        if comparison and comparison.is_unreliable:
            return []
        for count, pairs in enumerate(self._rounds(finalist), 1):
            if due := [(side, seed) for side, seed in pairs if (side.id, seed) not in self._done]:
                return due
            if count in self._seeds.looks and (not comparison or (comparison.seeds <= count and comparison.is_settled)):
                break
        return []

    def _compare(self, finalist: Trial) -> Comparison | None:
        earlier = [trial for trial in self._begun if self._first_reruns[trial.id] <= self._first_reruns[finalist.id]]
        place = 1 if finalist is self.sure_gain else sum(trial is not self.sure_gain for trial in earlier)
        return compare(
            finalist,
            self._reruns,
            self._ranking,
            self._workload,
            counts_first_run=self._counts_first_run,
            confidence=self._seeds.confidence(len(earlier)),
            risk=_RISK / place**2,
            is_same_training=self._is_same_training(finalist),
            seemed_cheaper=self._seems_cheaper(finalist),
        )


def _casts_doubt_on(failed: Trial, trial: Trial) -> bool:
    """True if `trial` has the layout, optimizer and params of the finalist that failed, and trains no longer."""
    is_alike = failed.speed_key == trial.speed_key and failed.params == trial.params
    return is_alike and trial.length_factor <= failed.length_factor

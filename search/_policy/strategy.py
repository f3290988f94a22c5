"""Decides which optimizer, layout and length get the next trial, and when the search is done.

The shortlist starts with the cheapest layout, and cheaper layouts tend to reach a lower mAP. So each optimizer's search
looks for the first layout on which some learning rate meets the mAP condition. That layout is called the leader. The
search then tries other lengths.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from search._core.config import Goal
from search._core.trial import Trial
from search._policy.lengths import FAR_BELOW, LengthSearch
from search._policy.ranking import TIE, Ranking
from search._policy.sampler import propose
from search._policy.shortlist import Cost
from search._policy.space import Candidate, Space, is_harder, keeps_the_updates
from trainers._api.messages import Layout
from trainers._api.settings import Optimizer

# The tries of one layout. Muon and AdamW get fewer, because their mAP depends less on the rate. So does the recipe's
# optimizer once another leads.
_MOST_TRIES, _FEWER_TRIES = 4, 2
# This many of the cheapest layouts may start while the baseline is still running, before the needed mAP is known.
_EARLY_LAYOUTS = 2
# A layout whose best mAP stays below `_HOPELESS` times the needed one is given up after two tries. It gets only one if
# its batch exceeds `_NOISE_SCALES` times the baseline's gradient noise scale, where more images per update add little.
_HOPELESS, _NOISE_SCALES = 0.9, 4
# Behind another optimizer, the recipe's tries only the layouts that would divide its own best cost by this.
_SECOND_CHOICE_GAIN = 1.5
# Muon and AdamW are first tried near this length, on the cheapest layout that then still makes this many updates.
_PROBE_LENGTH, _PROBE_UPDATES = 0.5, 300
_CLEAR_GAP = 0.02
_ENDED = ("finished", "pruned", "diverged")


@dataclass(frozen=True, kw_only=True)
class SearchStrategy:
    space: Space
    baseline: Layout
    shortlist: Sequence[Layout]
    cost: Cost
    is_in_time: Callable[[Layout, float], bool]
    """Tells whether a training of some `length_factor` on a layout keeps `goal.max_train_time`."""
    trials: Sequence[Trial]
    """The controls and the search trials, without any reruns."""
    dismissed: Collection[Trial]
    """The finalists that met the mAP condition in the search, but then failed in their reruns."""
    ranking: Ranking
    goal: Goal
    seed: int

    def candidates(self, *, thorough: bool) -> Iterator[Candidate]:
        """Yields the candidates that are worth training now, the most useful first. The optimizers take turns.

        With `thorough`, it keeps proposing after the search would otherwise be done.
        """
        tracks = [_Track(self, optimizer, thorough) for optimizer in self.space.optimizers]
        if self.space.usual_length(self.goal) < 1:  # The recipe's own optimizer seldom does as well on fewer images.
            tracks.reverse()
        tracks.sort(key=lambda track: (track.is_behind, track.tries))
        is_idle = thorough
        for track in tracks:
            for candidate in track.needed():
                is_idle = False  # If this one has to wait for devices, spare trials must not use up the budget.
                yield candidate
        for track in tracks if is_idle else ():
            yield from track.spare()

    def least_cost(self, trials: Sequence[Trial]) -> float:
        return min((self.cost(trial.layout) * trial.length_factor for trial in trials), default=math.inf)

    @cached_property
    def may_have_converged(self) -> bool:
        """True if shorter trainings passed, but only with about the baseline's score.

        The recipe may then be longer than it needs to be, with any optimizer.
        """
        shorter = [-self.ranking.shortfall(trial) for trial in self.passed if trial.length_factor < 1]
        return bool(shorter) and max(shorter) < _CLEAR_GAP * self.ranking.unit

    @cached_property
    def passed(self) -> list[Trial]:
        """The trials on the shortlist's layouts that meet the mAP condition, unless their reruns say otherwise."""
        ranking, listed = self.ranking, set(self.shortlist)
        refuted = {(trial.speed_key, trial.length_factor) for trial in self.dismissed}
        return [
            trial
            for trial in self.trials
            if (ranking.qualifies(trial) or (trial.role == "baseline" and trial is ranking.reference))
            if trial.layout in listed
            if trial.role == "baseline" or (trial.speed_key, trial.length_factor) not in refuted
        ]


class _Track:
    """The search with one optimizer."""

    def __init__(self, search: SearchStrategy, optimizer: Optimizer, thorough: bool) -> None:
        self._search, self._optimizer, self._goal, space = search, optimizer, search.goal, search.space
        self._length, self._thorough = space.usual_length(self._goal), thorough
        ranking = search.ranking
        self._reference, self._needed = ranking.reference, ranking.scaled(ranking.needed(self._length))
        self._tolerance = ranking.tolerance / ranking.unit
        self._baseline = baseline = next((trial for trial in search.trials if trial.role == "baseline"), None)
        self._own = [trial for trial in search.trials if trial.optimizer == optimizer]
        self.tries = sum(trial.role == "search" for trial in self._own)
        self._of: dict[Layout, list[Trial]] = defaultdict(list)
        for trial in self._own:
            if trial.length_factor == self._length:
                self._of[trial.layout].append(trial)
        # The recipe's optimizer competes only with itself, because its best trial is what Darknet's users get.
        self._rivals = [trial for trial in search.passed if optimizer != "recipe" or trial.optimizer == optimizer]
        self._to_beat = search.least_cost(self._rivals)
        # Behind another optimizer it cannot win, so it gets only the trials that would gain those users much.
        self._is_second_choice = not thorough and TIE * search.least_cost(search.passed) < self._to_beat
        self._passed = [trial for trial in search.passed if trial.optimizer == optimizer]
        dismissed = {t.layout for t in search.dismissed if (t.optimizer, t.length_factor) == (optimizer, self._length)}
        self._has_baseline = bool(baseline and baseline in self._of[baseline.layout])
        kept = {trial.layout for trial in self._passed} | {baseline.layout if baseline and self._has_baseline else None}
        self._shortlist = [x for x in search.shortlist if x in kept or (x not in dismissed and self._could_win(x))]

    @property
    def is_behind(self) -> bool:
        """True if this is not the recipe's optimizer, and it did clearly worse than that on every layout of both."""
        recipes: dict[Layout, float] = defaultdict(float)
        for trial in self._search.trials:
            if trial.is_portable and trial.status == "finished" and trial.length_factor == self._length:
                recipes[trial.layout] = max(recipes[trial.layout], self._search.ranking.scaled_score(trial))
        gaps = [theirs - ours for layout, theirs in recipes.items() if (ours := self._best(layout)) is not None]
        return bool(gaps) and min(gaps) > max(_CLEAR_GAP, self._tolerance)

    def needed(self) -> Iterator[Candidate]:
        """Yields the candidates that must be trained before this optimizer's best trial is known."""
        if self._probes and not self._own:
            first = [each for probe in self._probes if (each := self._propose(*probe, closely=False))]
            yield from first
            if first:
                return
        is_done = True
        for layout in () if self._follows_the_model else self._in_question():
            running = any(trial.status == "running" for trial in self._of[layout])
            if candidate := None if running else self._next(layout):
                yield candidate
            is_done &= not (running or candidate)
        has_reference = self._reference and not (self._baseline and self._baseline.status == "running")
        if is_done and has_reference and self._goal.optimize != "map":
            yield from self._other_lengths()

    def spare(self) -> Iterator[Candidate]:
        """Yields further rates, for a budget that must be spent. Each layout gets the shortest length that passed."""
        for layout in self._in_reserve():
            lengths = (t.length_factor for t in self._passed if t.layout == layout and t.role == "search")
            length = self._length if self._goal.optimize == "map" else min(lengths, default=self._length)
            if candidate := self._propose(layout, length, closely=True):
                yield candidate

    @cached_property
    def _probes(self) -> list[tuple[Layout, float]]:
        """The layouts and lengths of a short first trial, for an optimizer that often needs far fewer images.

        There are several if the budget may have no room for the first. Only one of them is trained.
        """
        search, space = self._search, self._search.space
        if self._optimizer == "recipe" or self._thorough or self._goal.optimize == "map" or not space.start:
            return []
        longest = min(space.lengths, key=lambda each: abs(each - _PROBE_LENGTH))
        if longest >= 1 or len(space.lengths) == 1:
            return []
        probes = []
        for length in (each for each in space.lengths if min(longest, self._length) <= each <= longest):
            largest = length * space.start.images / _PROBE_UPDATES
            usable = (x for x in self._shortlist if x in space.layouts and search.is_in_time(x, length))
            probes += [(layout, length) for layout in usable if layout.global_batch <= largest][:1]
        return probes

    @property
    def _follows_the_model(self) -> bool:
        """True if `LengthSearch` chooses all trials after the short first one.

        It does if that has passed clearly or may yet, or if it was longer than the budget allows the others to be.
        """
        is_baseline_running = bool(self._baseline and self._baseline.status == "running")
        if not (self._probes and self._own):
            return False
        if (first := self._own[0]).length_factor >= self._length:
            return first.length_factor > self._length and first.status in ("running", "finished")
        has_passed = first in self._passed and not self._search.may_have_converged
        return has_passed or first.status == "running" or is_baseline_running

    def _could_win(self, layout: Layout) -> bool:
        """False if the layout costs too much at any length. Where the baseline is a leader, it ends the search."""
        search, baseline = self._search, self._baseline
        if self._has_baseline or self._goal.optimize == "map" or baseline is None:
            return True
        if baseline.status != "running" and self._reference is not baseline:
            return True
        return TIE * search.cost(layout) * search.space.lengths[-1] < min(self._to_beat, search.cost(baseline.layout))

    def _other_lengths(self) -> Iterator[Candidate]:
        search = self._search
        if len(search.space.lengths) == 1 or any(t.status == "running" and t.role == "search" for t in self._own):
            return
        if self._is_second_choice and not search.may_have_converged:
            return
        lengths = LengthSearch(
            lengths=search.space.lengths,
            layouts=self._shortlist,
            trials=self._own,
            passed=self._rivals,
            ranking=search.ranking,
            cost=search.cost,
            baseline=search.baseline,
        )
        yield from filter(None, (self._propose(layout, length, closely=False) for layout, length in lengths.to_try()))

    def _propose(self, layout: Layout, length: float, *, closely: bool) -> Candidate | None:
        search, optimizer = self._search, self._optimizer
        return propose(
            search.space,
            layout,
            search.trials,
            search.ranking,
            search.seed,
            closely=closely,
            optimizer=optimizer,
            length=length,
        )

    def _in_question(self) -> list[Layout]:
        """Returns the layouts that still need trials before the winner is known, the most useful first."""
        shortlist, baseline = list(self._shortlist), self._baseline
        if self._goal.optimize == "map":  # Every batch size gets the same number of trials.
            return sorted(shortlist, key=lambda layout: len(self._of[layout]))
        if baseline is None or baseline.status == "running":
            cheaper = (
                shortlist[: shortlist.index(baseline.layout)]
                if baseline and baseline.layout in shortlist
                else shortlist
            )
            return [layout for layout in cheaper[:_EARLY_LAYOUTS] if not self._of[layout]]
        if self._reference is not baseline and shortlist and self._optimizer == self._search.space.optimizers[0]:
            # The trial that replaces a failed baseline must be a fair reference, so the layout nearest to the
            # baseline's batch size is tuned first.
            safest = min(shortlist, key=lambda layout: abs(layout.global_batch - baseline.global_batch))
            if self._next(safest):
                return [safest]
        leader = self._leader()
        ahead = shortlist[: shortlist.index(leader)] if leader else shortlist
        lost = [layout for layout in ahead if self._best(layout) is not None and not self._next(layout)]
        hopeful = [x for x in ahead if not any(is_harder(x, other) for other in lost)]
        if self._is_second_choice:
            # The sure gain counts even if it fell short, since a larger batch is then no more likely to pass.
            sure = [trial for trial in self._own if trial.status == "finished" and keeps_the_updates(trial, baseline)]
            to_beat = min(self._to_beat, self._search.least_cost(sure))
            return [x for x in hopeful if _SECOND_CHOICE_GAIN * self._search.cost(x) * self._length < to_beat]
        # A narrow pass may be luck, so look for a better learning rate that will hold up in the reruns.
        unsure = leader and self._needed + self._tolerance / 2 > (self._best(leader) or 0)
        is_untrained = baseline.status == "profiled" and leader == baseline.layout  # Only its target stands for it.
        return [*([leader] if leader and unsure and not is_untrained else []), *hopeful]

    def _in_reserve(self) -> list[Layout]:
        """Returns the layouts for spare trials: the leader and its neighbours in turns, then others that could win."""
        shortlist, leader, baseline = list(self._shortlist), self._leader(), self._baseline
        if self._goal.optimize == "map":
            return self._in_question()
        at = shortlist.index(leader) if leader else 0
        if (
            baseline
            and baseline.layout in shortlist[1:]
            and (self._has_baseline or all(trial.layout != baseline.layout for trial in self._passed))
            and (baseline.status == "running" or self._reference is baseline)
        ):
            shortlist = shortlist[: shortlist.index(baseline.layout)]
        order = sorted(range(len(shortlist)), key=lambda n: (abs(n - at) > 1, len(self._of[shortlist[n]]), abs(n - at)))
        return [shortlist[index] for index in order]

    def _leader(self) -> Layout | None:
        return next((layout for layout in self._shortlist if (self._best(layout) or 0) >= self._needed), None)

    def _best(self, layout: Layout) -> float | None:
        scored = (trial for trial in self._of[layout] if trial.status in ("finished", "profiled"))
        return max(map(self._search.ranking.scaled_score, scored), default=None)

    def _next(self, layout: Layout) -> Candidate | None:
        """Returns the layout's next candidate, or None once it has been given up or has nothing left to try."""
        tries, best = [trial for trial in self._of[layout] if trial.role == "search"], self._best(layout)
        ended = [trial for trial in tries if trial.status in _ENDED]
        scale = self._baseline and self._baseline.noise_scale
        is_recipes = self._optimizer == "recipe"
        patience = 1 if is_recipes and scale and layout.global_batch > _NOISE_SCALES * scale else 2
        if ended and ended[0].warmup_updates and best is not None and best < FAR_BELOW * self._needed:
            return None  # With a linear warm-up, the first rate is seldom that wrong.
        hopeless = len(ended) >= patience and best is not None and best < _HOPELESS * self._needed
        if hopeless or len(tries) >= (_MOST_TRIES if is_recipes and not self._is_second_choice else _FEWER_TRIES):
            return None
        return self._propose(layout, self._length, closely=False)

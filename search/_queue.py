"""Decides whose turn it is, within the sweep's budgets and the free devices."""

import time
from dataclasses import replace

from search._plan import Plan
from search._policy.proposals import propose
from search._policy.ranking import rank
from search._policy.space import Candidate, Space
from search._record import Record
from search._trial import UNSETTLED, Role, Status, Trial

_FAILURES_TO_GIVE_UP = 3


class TrialQueue:
    """Trials that an earlier run left unsettled come first."""

    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan, self._record = plan, record
        self._began = time.monotonic() - record.facts.get("elapsed_s", 0)
        self._search_budget = plan.sweep.budget.trials - len(plan.controls)
        self._waiting: tuple[Role, Candidate] | None = None
        self._failures_in_a_row = 0
        self.capacity = plan.capacity
        self.cut_short: str | None = None
        """Why fewer trials ran than the budget allows."""

        trials = record.trials
        # One that never began is given up if the budget has since been lowered to below it.
        wanted = (trial for trial in trials if trial.environment or int(trial.id[1:]) < plan.sweep.budget.trials)
        self._again = [trial.id for trial in wanted if trial.status in UNSETTLED]
        self._roles = {trial.role for trial in trials}
        searched = [int(trial.id[1:]) for trial in trials if trial.role == "search"]
        self._searched = len(searched)
        self._next_number = max(searched, default=len(plan.controls) - 1) + 1
        self._closed = False

    @property
    def elapsed_s(self) -> float:
        """Over all runs of the sweep, without the time between them."""
        return time.monotonic() - self._began

    @property
    def empty(self) -> bool:
        if self._fitting_again():
            return False
        if not (self._waiting or self._closed):
            self._waiting = self._choose()
            self._closed = self._waiting is None
        return self._closed

    def take(self, running: list[Trial]) -> Trial | None:
        """The next trial in turn, once its devices are free. Until then, smaller ones that fill the gap."""
        free = self.capacity - sum(trial.gpus for trial in running)
        if free <= 0 or len(running) == self._plan.sweep.max_concurrent or self.empty:
            return None
        if again := self._fitting_again():
            trial = next((trial for trial in again if trial.gpus <= free), None)
            if trial:
                self._again.remove(trial.id)
            return trial and replace(trial, status="running", reason=None, ended_at=None, restarts=trial.restarts + 1)
        assert self._waiting
        role, candidate = self._waiting
        if candidate.layout.gpus <= free:
            self._waiting = None
            return self._trial(role, candidate)
        filler = self._fill(running, free)
        return self._trial("search", filler) if filler else None

    def retry(self, trial_id: str) -> None:
        self._again.append(trial_id)

    def note_end(self, status: Status) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if status == "failed" else 0
        if status in ("oom", "diverged", "failed") or self._out_of_time():
            self._waiting = None  # It may be ruled out now.

    def _fitting_again(self) -> list[Trial]:
        return [trial for trial in map(self._record.trial, self._again) if trial.gpus <= self.capacity]

    def _choose(self) -> tuple[Role, Candidate] | None:
        plan = self._plan
        for role, candidate in plan.controls:
            if role not in self._roles and candidate.layout.gpus <= self.capacity:
                return role, candidate
        if self._searched >= self._search_budget:
            return None
        if self._out_of_time():
            self.cut_short = "budget.time was used up"
        elif self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            self.cut_short = f"{self._failures_in_a_row} trials in a row crashed"
        elif proposed := self._propose(plan.space):
            return "search", proposed
        else:
            self.cut_short = "the outcomes so far left nothing to try"
        return None

    def _fill(self, running: list[Trial], free: int) -> Candidate | None:
        """A trial for idle devices that should end before the running ones, and so delays nothing.

        Only while exploring: later trials are worth more for the results that they wait for.
        """
        plan = self._plan
        spare = self._search_budget - self._searched - 1  # One is kept for the trial that waits.
        if not (self._exploring() and spare > 0) or self._out_of_time() or self._failures_in_a_row:
            return None
        longest = max((plan.schedule.images - trial.images_seen) / trial.gpus for trial in running)
        fitting = tuple(x for x in plan.space.layouts if x.gpus <= free and plan.schedule.images / x.gpus <= longest)
        return self._propose(replace(plan.space, layouts=fitting)) if fitting else None

    def _propose(self, space: Space) -> Candidate | None:
        trials, sweep = self._record.trials, self._plan.sweep
        ranking = rank(trials, self._plan.workload, sweep.goal)
        return propose(space, trials, ranking, sweep.goal, sweep.seed, self._exploring())

    def _exploring(self) -> bool:
        """A layout's speed is unknown until it has run, so the first half of the search goes to new ones."""
        return 2 * self._searched < self._search_budget

    def _out_of_time(self) -> bool:
        limit = self._plan.sweep.budget.time
        return limit is not None and self.elapsed_s >= limit

    def _trial(self, role: Role, candidate: Candidate) -> Trial:
        plan, layout = self._plan, candidate.layout
        self._roles.add(role)
        if role == "search":
            number = self._next_number
            self._searched, self._next_number = self._searched + 1, number + 1
        else:
            number = [control for control, _ in plan.controls].index(role)
        return Trial(
            id=f"t{number:03}",
            role=role,
            device=plan.hardware.device,
            gpus=layout.gpus,
            global_batch=layout.global_batch,
            subdivisions=layout.subdivisions,
            learning_rate=plan.baseline.scaled_rate(layout.global_batch, candidate.lr_factor),
            lr_factor=candidate.lr_factor,
            seed=plan.sweep.seed,
            started_at=time.time(),
        )

"""Decides whose turn it is, within the sweep's budgets and the free devices."""

import time
from dataclasses import replace

from search._plan import Plan
from search._policy.proposals import propose
from search._policy.ranking import rank
from search._policy.space import Candidate, Space
from search._record import Record
from search._trial import Role, Status, Trial

_FAILURES_TO_GIVE_UP = 3


class TrialQueue:
    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan, self._record = plan, record
        self._began = time.monotonic()
        self._search_budget = plan.sweep.budget.trials - len(plan.controls)
        self._waiting: tuple[Role, Candidate] | None = None
        self._failures_in_a_row = 0
        self.exhausted = False
        """No further trial will start."""

    def take(self, running: list[Trial]) -> Trial | None:
        """The next trial in turn, once its devices are free. Until then, smaller ones that fill the gap."""
        plan = self._plan
        free = plan.capacity - sum(trial.gpus for trial in running)
        if self.exhausted or not free or len(running) == plan.sweep.max_concurrent:
            return None
        self._waiting = self._waiting or self._choose()
        if self._waiting is None:
            self.exhausted = True
            return None
        role, candidate = self._waiting
        if candidate.layout.gpus <= free:
            self._waiting = None
            return self._trial(role, candidate)
        filler = self._fill(running, free)
        return self._trial("search", filler) if filler else None

    def note_end(self, status: Status) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if status == "failed" else 0
        if status in ("oom", "diverged", "failed") or self._out_of_time():
            self._waiting = None  # It may be ruled out now.

    def _choose(self) -> tuple[Role, Candidate] | None:
        plan, budget = self._plan, self._plan.sweep.budget
        started = {trial.role for trial in self._record.trials}
        if control := next((control for control in plan.controls if control[0] not in started), None):
            return control
        if self._searched() >= self._search_budget:
            return None
        if self._out_of_time():
            why = "budget.time was used up"
        elif self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            why = f"{self._failures_in_a_row} trials in a row crashed"
        elif candidate := self._propose(plan.space):
            return "search", candidate
        else:
            why = "the outcomes so far left nothing to try"
        self._record.set_facts(cut_short=f"Only {len(self._record.trials)} of {budget.trials} trials ran: {why}.")
        return None

    def _fill(self, running: list[Trial], free: int) -> Candidate | None:
        """A trial for idle devices that should end before the running ones, and so delays nothing.

        Only while exploring: later trials are worth more for the results that they wait for.
        """
        plan = self._plan
        spare = self._search_budget - self._searched() - 1  # One is kept for the trial that waits.
        if not (self._exploring() and spare > 0) or self._out_of_time() or self._failures_in_a_row:
            return None
        longest = max((plan.schedule.images - trial.images_seen) / trial.gpus for trial in running)
        fitting = (x for x in plan.space.layouts if x.gpus <= free and plan.schedule.images / x.gpus <= longest)
        return self._propose(replace(plan.space, layouts=tuple(fitting)))

    def _propose(self, space: Space) -> Candidate | None:
        trials, sweep = self._record.trials, self._plan.sweep
        ranking = rank(trials, self._plan.workload, sweep.goal)
        return propose(space, trials, ranking, sweep.goal, sweep.seed, self._exploring())

    def _searched(self) -> int:
        return sum(trial.role == "search" for trial in self._record.trials)

    def _exploring(self) -> bool:
        """A layout's speed is unknown until it has run, so the first half of the search goes to new ones."""
        return 2 * self._searched() < self._search_budget

    def _out_of_time(self) -> bool:
        limit = self._plan.sweep.budget.time
        return limit is not None and time.monotonic() - self._began >= limit

    def _trial(self, role: Role, candidate: Candidate) -> Trial:
        plan, layout = self._plan, candidate.layout
        controls = [control for control, _ in plan.controls]
        number = len(controls) + self._searched() if role == "search" else controls.index(role)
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

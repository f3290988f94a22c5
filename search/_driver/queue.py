"""Chooses the next trial, within the sweep's budgets and the free devices."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from search._core.trial import UNSETTLED, Role, Status, Trial
from search._driver.steering import candidate_of
from search._plan.plan import Plan
from search._plan.proposals import proposals
from search._plan.sure_gain import priced_sure_gain
from search._plan.untrained import reason_to_train_nothing
from search._policy.duration import CLOSING_S, Pace, is_rerun_cold
from search._policy.ranking import stand_in_of
from search._policy.shortlist import broken_counts
from search._policy.space import Candidate, keeps_the_updates
from search._store.database import SweepDatabase
from search._store.requests import waiting_additions
from trainers._api.settings import Settings

_FAILURES_TO_GIVE_UP = 3
# After this many search trials, the budget keeps room for the second look at the reruns too.
_TRIALS_BEFORE_SECOND_LOOK = 4


class TrialQueue:
    """Hands out the trials that an earlier run left without a result, then the controls, the search and the reruns.

    If the reruns do not confirm a finalist, the search goes on.
    """

    def __init__(self, plan: Plan, database: SweepDatabase) -> None:
        self._plan, self._database = plan, database
        self._began = time.monotonic() - database.state.get("elapsed_s", 0)
        self._failures_in_a_row = 0
        self._capacity = plan.capacity
        self._stuck = False
        """True if nothing can start until a trial ends or devices join."""
        self.cut_short: str | None = None
        """Why the search ended before it had spent its trials or settled the question."""

        # A trial that never began is dropped if the budget has since been lowered and no longer includes it.
        budget = plan.sweep.budget
        wanted = [t for t in database.trials if t.role != "confirm" or t.seed in plan.seeds.fresh]
        wanted = [t for t in wanted if t.role != "confirm" or not plan.is_outdated(t)]
        wanted = [
            t
            for t in wanted
            if t.environment or t.role in ("confirm", "train") or t.origin == "add" or t.number < budget.trials
        ]
        self._to_retry = [trial.id for trial in wanted if trial.status in UNSETTLED]

    @property
    def elapsed_s(self) -> float:
        """The running time of all runs of the sweep, without the time between them."""
        return time.monotonic() - self._began

    @property
    def empty(self) -> bool:
        """True if there is no trial left to start. This is valid only while no trial is running."""
        return not (self._fitting_retries() or self._choose([]))

    def take(self, running: list[Trial]) -> Trial | None:
        """Returns the next trial if its devices are free. A rerun runs alone, so that its timing is undisturbed."""
        alone = any(trial.role == "confirm" for trial in running)
        if self._stuck or alone or self._free(running) <= 0 or len(running) == self._plan.sweep.max_concurrent:
            return None
        if again := self._fitting_retries():
            fitting = (t for t in again if t.gpus <= self._free(running) and not (running and t.role == "confirm"))
            if trial := next(fitting, None):
                self._to_retry.remove(trial.id)
            return trial and replace(trial, status="running", reason=None, ended_at=None, restarts=trial.restarts + 1)
        trial = self._choose(running)
        self._stuck = trial is None and bool(running)
        return trial

    def retry(self, trial_id: str) -> None:
        self._to_retry.append(trial_id)
        self._stuck = False

    def drop(self, trial_id: str) -> None:
        self._to_retry = [other for other in self._to_retry if other != trial_id]
        self._stuck = False

    def wake(self) -> None:
        self._stuck = False

    def note_end(self, status: Status) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if status == "failed" else 0
        self._stuck = False

    def resize(self, capacity: int) -> None:
        self._stuck &= capacity == self._capacity
        self._capacity = capacity

    def _free(self, running: list[Trial]) -> int:
        return self._capacity - sum(trial.gpus for trial in running)

    def _fitting_retries(self) -> list[Trial]:
        return [trial for trial in map(self._database.trial, self._to_retry) if trial.gpus <= self._capacity]

    def _choose(self, running: list[Trial]) -> Trial | None:
        """Returns a new trial that fits the free devices, if there is one.

        While the first candidate waits for devices, a later one may use the idle ones if it is predicted to end before
        the running trials do.
        """
        pace, free = self._plan.pace(self._database.trials), self._free(running)
        longest = max((pace.trial_s(t.layout, self._images(t.settings) - t.images_seen) for t in running), default=0)
        waiting = False
        for role, candidate in self._candidates(pace):
            seconds = pace.trial_s(candidate.layout, self._images(candidate.settings))
            if candidate.layout.gpus <= free and not (waiting and seconds > longest):
                return self._trial(role, candidate)
            waiting = True
        return None if running else self._rerun(pace)

    def _candidates(self, pace: Pace) -> Iterator[tuple[Role, Candidate]]:
        """Yields the controls, the sure gain, an added trial and the search's proposals, and sets `cut_short`."""
        plan, budget = self._plan, self._plan.sweep.budget
        trials = [trial for trial in self._database.trials if trial.role != "confirm"]
        self.cut_short = None
        waiting = waiting_additions(self._database.state, trials)
        added = next((candidate_of(each, plan) for each in waiting if each.layout["gpus"] <= self._capacity), None)
        if not added and reason_to_train_nothing(plan, trials):
            return
        if plan.has_stand_in and not stand_in_of(trials):  # Nothing can be judged without it.
            may_fit_otherwise = all(trial.status in ("profiled", "oom") for trial in trials)
            first = priced_sure_gain(plan, trials) if may_fit_otherwise else None
            if first and first.fits and self._has_time(first.seconds) and first.candidate.layout.gpus <= self._capacity:
                yield "search", first.candidate
            return
        trials = [trial for trial in trials if trial.origin != "add"]  # Those count against no limit of trials.
        roles = {trial.role for trial in trials if trial.status != "profiled" or not plan.trains_baseline}
        broken = broken_counts(plan.perf_model, trials)
        controls: list[tuple[Role, Candidate]] = [
            (role, control)
            for role, control in plan.controls
            if role not in roles and control.layout.gpus <= self._capacity
            if role != "linear" or control.layout.gpus not in broken
        ]
        has_room = self._room_beside_reruns(trials, pace)
        if "search" not in roles and not budget.is_thorough and (sure := plan.sure_gain(trials)):
            controls.insert(sum(role == "baseline" for role, _ in controls), ("search", sure))
        if added:
            controls.insert(sum(role == "baseline" for role, _ in controls), ("search", added))
        for role, control in controls:
            # A stated `budget.time` or `budget.trials` always includes the controls.
            is_owed = role in ("baseline", "train") or (role == "linear" and not plan.counts_trainings)
            if is_owed or control is added or has_room(control):
                yield role, control
        if sum(trial.role == "search" for trial in trials) >= budget.trials - len(plan.controls):
            is_open_ended = not budget.is_thorough and plan.sweep.goal.optimize != "map"
            if is_open_ended and next(proposals(plan, self._database.trials, thorough=False), None):
                self.cut_short = "that is the default limit, and the search had more to try. Set budget.trials to go on"
            return
        if self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            self.cut_short = f"{self._failures_in_a_row} trials in a row crashed"
            return
        if budget.is_thorough:
            self.cut_short = "the outcomes so far left nothing to try"
        for candidate in proposals(plan, self._database.trials, thorough=budget.is_thorough):
            if has_room(candidate):
                yield "search", candidate
            else:
                self.cut_short = f"{plan.limiting_key} had no room for more"

    def _room_beside_reruns(self, trials: list[Trial], pace: Pace) -> Callable[[Candidate], bool]:
        """Returns a function that tells whether the budget has room for a candidate and for the reruns after it."""
        plan = self._plan
        if plan.sweep.budget.time is None and not plan.counts_trainings:
            return lambda candidate: True
        searched = sum(trial.role == "search" for trial in trials)
        agenda = plan.agenda(trials, look=plan.counts_trainings and searched >= _TRIALS_BEFORE_SECOND_LOOK)
        done = sum(trial.rerun_of == trials[0].id for trial in self._database.trials) if trials else 0
        agenda = replace(agenda, baseline_seeds=max(0, agenda.baseline_seeds - done), slowdowns=(1, 1))
        best = (ranking := plan.confirmation(trials)[0]).best
        if plan.counts_trainings:  # The sure gain keeps room of its own while the best trial may yet fail.
            agenda = replace(agenda, finalists=1 + (plan.trains_baseline and self._needs_fallback(best, pace)))
        is_finalist = best and best.role != "baseline" and best is not ranking.stand_in and self._is_cheap(best, pace)
        finalist = Candidate.of(best) if best and is_finalist else None

        def reruns_s(of: Candidate, seeds: int) -> tuple[float, float]:
            """Returns the wall time and the GPU time of the reruns on both sides."""
            reruns = replace(agenda, rivals=[of.layout], seeds=seeds)
            ours = (replace(reruns, baseline_seeds=0), self._images(of.settings))
            both = (ours, (replace(reruns, seeds=0), plan.schedule.images))
            wall_s, gpu_s = (sum(x.reruns_s(pace, n, per_gpu=flag) for x, n in both) for flag in (False, True))
            return wall_s, gpu_s

        @cache
        def seeds_to_keep() -> int:
            """Without a trained baseline, fewer reruns than the first look's are still of use."""
            if plan.trains_baseline:
                return agenda.seeds
            affordable = (n for n in range(agenda.seeds + 1) if finalist and self._fits(*reruns_s(finalist, n)))
            return max(affordable, default=0) or int(plan.has_stand_in)  # Against a target, one run may do.

        def has_room(candidate: Candidate) -> bool:
            seconds = pace.trial_s(candidate.layout, self._images(candidate.settings))
            # Without a finalist, the candidate itself would be rerun.
            wall_s, gpu_s = reruns_s(finalist or candidate, seeds_to_keep())
            return self._fits(seconds + wall_s, candidate.layout.gpus * seconds + gpu_s)

        return has_room

    def _needs_fallback(self, best: Trial | None, pace: Pace) -> bool:
        confirmation = self._plan.confirmation(self._database.trials)[1]
        sure = confirmation.sure_gain
        return sure not in (None, best) and not confirmation.has_clear_finalist and self._is_cheap(sure, pace)

    def _rerun(self, pace: Pace) -> Trial | None:
        """Returns the next rerun of the confirmation, if the devices and the budget allow its whole round."""
        due = self._plan.next_reruns(self._database.trials)
        if not due:
            return None
        ranking, confirmation = self._plan.confirmation(self._database.trials)

        def rerun_s(trial: Trial) -> float:
            cold = is_rerun_cold(trial.layout, self._plan.baseline.layout, is_reference=trial == ranking.reference)
            return pace.trial_s(trial.layout, self._images(trial.settings), cold=cold)

        def fit(reruns: list[tuple[Trial, int]]) -> bool:
            trials = {(trial.id, seed): trial for trial, seed in reruns}.values()
            times = [(t.gpus, rerun_s(t)) for t in trials]
            return self._fits(sum(seconds for _, seconds in times), sum(gpus * seconds for gpus, seconds in times))

        # A finalist that may yet fail must not use up what the sure gain needs.
        reserved = confirmation.fallback()
        if reserved and self._is_cheap(confirmation.sure_gain, pace) and not fit(due + reserved):
            due = confirmation.sure_round()
        if any(trial.gpus > self._capacity for trial, _ in due) or not fit(due):
            return None
        original, seed = due[0]
        trial = self._trial("confirm", Candidate.of(original))
        return replace(trial, seed=seed, rerun_of=original.id)

    def _is_cheap(self, trial: Trial | None, pace: Pace) -> bool:
        """False for a sure gain whose first reruns would take over half of the budget, so that none is kept for them.

        A small batch on many GPUs is such a one. Its reruns would crowd out the larger batches that use them well.
        """
        plan, trials = self._plan, self._database.trials
        if not (trial and trial.gpus > plan.baseline.layout.gpus and keeps_the_updates(trial, trials[0])):
            return True
        gpu_s = plan.seeds.looks[0] * trial.gpus * pace.trial_s(trial.layout, plan.schedule.images, cold=True)
        return not (allowance := plan.allowance(trials)) or 2 * gpu_s <= allowance.gpu_s

    def _images(self, settings: Settings) -> int:
        """Returns the images of the recipe's params that take as long as a trial with these settings."""
        plan = self._plan
        return round(plan.schedule.images * settings.length_factor * plan.param_speed.slowdown(settings.params))

    def _fits(self, seconds: float, gpu_s: float) -> bool:
        left = self._plan.gpu_s_left(self._database.trials)
        return self._has_time(seconds) and (left is None or gpu_s <= left)

    def _has_time(self, seconds: float) -> bool:
        limit = self._plan.sweep.budget.time
        return limit is None or self.elapsed_s + seconds + CLOSING_S <= limit

    def _trial(self, role: Role, candidate: Candidate) -> Trial:
        controls = [control for control, _ in self._plan.controls]
        last = max((trial.number for trial in self._database.trials[-1:]), default=0)
        number = controls.index(role) if role in controls else max(last + 1, len(controls))
        return self._plan.trial(f"t{number:03}", role, candidate)

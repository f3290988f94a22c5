"""Shows a running sweep's progress: a live table on a terminal, and a line for each event in a pipe."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from search._core.formatting import configuration, last_line, rounded
from search._core.trial import Trial
from search._plan.plan import Plan
from search._plan.rescoring import reruns_due
from search._policy.duration import has_ended
from search._policy.ranking import rank
from search._policy.time_left import second_finalist, time_left
from search._report.terminal.lines import say
from search._report.terminal.outlook import best_line, progress_line
from search._report.terminal.trial_table import live_table, share_done
from search._store.database import SweepDatabase

# The outlook is the lines on progress and on the best trial. It reads all trials, so a large sweep renews it less
# often, which keeps its share of the driver's time level.
_OUTLOOK_S_PER_TRIAL = 0.002
# In a pipe, an evaluation prints the outlook only if the last one is at least this old.
_QUIET_S = 60
# This many of the terminal's lines are kept for what is not a trial's row.
_OTHER_ROWS = 9

Outlook = Callable[[Sequence[Trial]], tuple[str, str | None] | None]
"""Turns the trials into a line on the progress and one on the best result so far. None keeps the previous lines."""


class ProgressDisplay:
    """Prints the progress of the trials in `database`, which may already hold those of an earlier run."""

    def __init__(self, plan: Plan, database: SweepDatabase, outlook: Outlook | None = None) -> None:
        self._plan, self._database, self._outlook = plan, database, outlook or self._sweep_outlook
        self._console = Console()
        self._last_seen = {trial.id: trial for trial in database.trials}
        self._changed = database.watch()
        self._running: dict[str, Trial] = {}
        self._progress = ""
        self._best: str | None = None
        self._outlook_at, self._outlook_s = -math.inf, 0.0

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._console.is_interactive:
            self._outlook_at = time.monotonic() - _QUIET_S / 2
            yield
            return
        with Live(
            console=self._console,
            get_renderable=self._frame,
            refresh_per_second=2,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        ):
            yield

    def notify(self, trial: Trial) -> None:
        """Reports that a trial has started, resumed, restarted, been evaluated or ended."""
        line = self._event(trial, self._last_seen.get(trial.id))
        self._last_seen[trial.id] = trial
        if line:
            say(f"{trial.id} {trial.role:8} {line}")
        due = has_ended(trial) or (trial.evaluations and time.monotonic() - self._outlook_at >= _QUIET_S)
        if not self._console.is_interactive and due and self._renew_outlook():
            say("; ".join(filter(None, [self._progress, self._best])))

    def _event(self, trial: Trial, before: Trial | None) -> str | None:
        """Returns the line for a trial's change since `before`, or None if the live table shows that change."""
        live, why = self._console.is_interactive, last_line(trial.reason)
        if trial.status != "running":
            line = ": ".join(filter(None, [trial.status, why or self._measured(trial)]))
            return f"({configuration(trial)}) {line}" if live else line
        if before and trial.restarts > before.restarts:
            return f"goes on from {trial.images_seen:,} images: {configuration(trial)}"
        if live:
            return None
        if trial.evaluations:
            if (
                before and trial.metrics and self._quarter(before) == self._quarter(trial)
            ):  # A program may report often.
                return None
            return f"{share_done(trial, self._plan.schedule.images):.0%}: {self._measured(trial)}"
        return f"started: {configuration(trial)}"

    def _quarter(self, trial: Trial) -> int:
        return int(4 * share_done(trial, self._plan.schedule.images))

    def _renew_outlook(self) -> bool:
        """Recomputes the lines on progress and on the best trial, unless they are recent. Returns whether it did."""
        if time.monotonic() - self._outlook_at < self._outlook_s:
            return False
        trials = self._database.trials
        if (lines := self._outlook(trials)) is None:
            return False
        self._progress, self._best = lines
        self._outlook_at, self._outlook_s = time.monotonic(), _OUTLOOK_S_PER_TRIAL * len(trials)
        return True

    def _sweep_outlook(self, trials: Sequence[Trial]) -> tuple[str, str | None]:
        plan, sweep = self._plan, self._plan.sweep
        due = reruns_due(trials, sweep.budget, plan.rescoring)
        ranking, images = rank(trials, plan.workload, sweep.goal), plan.schedule.images
        optimizers, second = len(plan.space.optimizers), second_finalist(trials, ranking, sweep.goal)
        left = time_left(
            trials,
            images,
            sweep.budget,
            plan.capacity,
            sweep.max_concurrent,
            due,
            optimizers,
            second,
            bool(plan.inputs.params),
        )
        if left and (gpu_s := plan.gpu_s_left([trial for trial in trials if has_ended(trial)])) is not None:
            left = min(left, max(0, gpu_s))
        return progress_line(trials, sweep.budget.trials, left), best_line(trials, ranking, sweep.goal)

    def _frame(self) -> Group:
        while self._changed:
            trial = self._database.trial(self._changed.pop())
            if trial.status == "running":
                self._running[trial.id] = trial
            else:
                self._running.pop(trial.id, None)
        self._renew_outlook()
        running = sorted(self._running.values(), key=lambda trial: (len(trial.id), trial.id))
        plan, room = self._plan, (self._console.width, self._console.height - _OTHER_ROWS)
        best = self._best or "best so far: none yet"
        return Group(
            Text(),
            *([live_table(running, plan.schedule.images, *room, plan.sweep.goal.score)] if running else []),
            Text(self._progress, "bold"),
            Text(best[0].upper() + best[1:], "green" if self._best else "dim"),
        )

    def _measured(self, trial: Trial) -> str:
        metric = self._plan.sweep.goal.score.in_training
        accuracy = [] if (value := metric.reported(trial)) is None else [f"{metric.label} {metric.number(value)}"]
        return ", ".join(accuracy + ([f"{rounded(trial.images_per_s)} images/s"] if trial.images_per_s else []))

"""Shows a sweep's progress and result: a live table on a terminal, and plain lines in a pipe."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from search._hardware import count_ranks
from search._plan import Plan
from search._policy.ranking import Ranking
from search._record import Record
from search._trial import Trial


def warn(text: str) -> None:
    _print(f"warning: {text}", sys.stderr)


def say(text: str) -> None:
    _print(text, sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    """A reader that has gone away does not end a sweep."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def show_plan(plan: Plan) -> None:
    dataset = plan.inputs.project.dataset
    say(
        f"Sweep {plan.sweep.name}: up to {plan.sweep.budget.trials} trials of {plan.schedule.images:,} images "
        f"over {len(plan.space.layouts)} layouts, on {count_ranks(plan.capacity, plan.hardware.device)}"
    )
    say(f"{len(dataset.train):,} training and {len(dataset.val):,} validation images, {len(dataset.classes)} classes")


class ProgressDisplay:
    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan, self._record = plan, record
        self._console = Console()

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._console.is_interactive:
            yield
            return
        with Live(console=self._console, get_renderable=self._running, refresh_per_second=2, transient=True):
            yield

    def notify(self, trial: Trial) -> None:
        if trial.status != "running":
            outcome = trial.reason.strip().splitlines()[-1] if trial.reason else _measured(trial)
            line = f"{trial.status}: {outcome}" if outcome else trial.status
            if self._console.is_interactive:
                line = f"({_configuration(trial)}) {line}"
        elif self._console.is_interactive:
            return
        elif trial.evaluations:
            line = f"{self._share_done(trial)}: {_measured(trial)}"
        else:
            line = f"started: {_configuration(trial)}"
        say(f"{trial.id} {trial.role:8} {line}")

    def _share_done(self, trial: Trial) -> str:
        return f"{min(1, trial.images_seen / self._plan.schedule.images):.0%}" if trial.images_seen else "starting"

    def _running(self) -> Table:
        trials = self._record.trials
        running = [trial for trial in trials if trial.status == "running"]
        title = f"{len(trials) - len(running)} of {self._plan.sweep.budget.trials} trials ended"
        table = Table(title=title, title_justify="left", box=None, show_header=False, pad_edge=False)
        for trial in running:
            cells = (trial.id, _configuration(trial), self._share_done(trial), _measured(trial))
            table.add_row(*map(Text, cells))
        return table


def result_table(plan: Plan, trials: Sequence[Trial], ranking: Ranking) -> str:
    """The controls and the winner, within 80 columns, with the goal's prediction last."""
    on_gpus, goal = plan.hardware.device == "cuda", plan.sweep.goal.optimize
    goal = "time" if goal == "map" else goal
    measure = {"gpu_hours": "GPU time" if on_gpus else "rank time"}.get(goal, goal)
    rows = [
        ["", "", "" if on_gpus else "CPU", "global", "", "", "", "images", "peak", "predicted"],
        ["", "trial", "GPUs" if on_gpus else "ranks", "batch", "subdiv", "rate", "mAP@0.5", "/s", "MiB", measure],
    ]
    shown = [(trial.role, trial) for trial in trials if trial.role != "search"]
    for label, trial in [*shown, *([("best", ranking.best)] if ranking.best else [])]:
        finished = trial.status == "finished"
        predicted = getattr(ranking.projections.get(trial.layout), goal, None) if finished else None
        rows.append(
            [
                *map(str, (label, trial.id, trial.gpus, trial.global_batch, trial.subdivisions)),
                f"{trial.learning_rate:.3g}",
                f"{trial.map50:.3f}" if finished else trial.status,
                _rounded(trial.images_per_s),
                _rounded(trial.peak_memory_mib),
                "-" if predicted is None else _FORMATS[goal](predicted),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(" ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _configuration(trial: Trial) -> str:
    return (
        f"{count_ranks(trial.gpus, trial.device)}, batch {trial.global_batch}, "
        f"subdivisions {trial.subdivisions}, rate {trial.learning_rate:.3g}"
    )


def _measured(trial: Trial) -> str:
    accuracy = [] if trial.map50 is None else [f"mAP@0.5 {trial.map50:.3f}"]
    return ", ".join(accuracy + ([f"{_rounded(trial.images_per_s)} images/s"] if trial.images_per_s else []))


def _rounded(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


_FORMATS: dict[str, Callable[[float], str]] = {
    "time": _duration,
    "gpu_hours": lambda hours: _duration(3600 * hours),
    "energy": lambda joules: f"{_rounded(joules / 3600)} Wh",
    "cost": lambda cost: f"{cost:,.2f}",
}

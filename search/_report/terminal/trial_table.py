"""Builds the table of unfinished trials, for the live display and for `status`."""

import shutil
import textwrap
from collections.abc import Sequence
from itertools import accumulate

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.text import Text

from search._core.formatting import rounded
from search._core.metric import Metric
from search._core.setting_names import changes_of, optimizer_name
from search._core.trial import Trial
from search._policy.time_left import planned_images
from search._report.terminal.lines import as_one_line, say
from search._report.terminal.table import format_table, make_table

# A narrower terminal has no room for the trials' layouts and learning rates.
_FULL_WIDTH = 80
_DONE_COLUMN = -3
_MAP50 = Metric()


def share_done(trial: Trial, trial_images: int) -> float:
    """Returns the share of its own length that the trial has trained. `trial_images` is the baseline's length."""
    return min(1, trial.images_seen / planned_images(trial, trial_images))


def live_table(trials: Sequence[Trial], trial_images: int, width: int, height: int, score: Metric = _MAP50) -> Group:
    """Returns a table with a progress bar for each trial, and their params below it.

    It shows as many trials as fit into `height` lines, and cuts the params that have no room.
    """
    heights = accumulate(1 + bool(trial.params) for trial in trials)
    shown = trials[: max(1, sum(total <= height for total in heights))]
    tuned = [trial for trial in shown if trial.params]
    form = textwrap.TextWrapper(width, subsequent_indent="  ", placeholder=" …", break_on_hyphens=False)
    form.max_lines = max(1, (height - len(shown)) // max(1, len(tuned)))
    return Group(
        _with_bars(shown, trial_images, width, score),
        *(Text(form.fill(as_one_line(_changes(trial))), "dim") for trial in tuned),
        *([Text(f"and {len(trials) - len(shown)} more")] if len(shown) < len(trials) else []),
    )


def _with_bars(trials: Sequence[Trial], trial_images: int, width: int, score: Metric) -> RenderableType:
    header, *rows = _rows(trials, trial_images, width, score.in_training)
    titles = (*header[:_DONE_COLUMN], "", *header[_DONE_COLUMN:])
    cells: list[list[RenderableType]] = [[Text(title, "dim") for title in titles]]
    for trial, row in zip(trials, rows, strict=True):
        bar = ProgressBar(1, share_done(trial, trial_images), width=10)
        cells.append([*row[:_DONE_COLUMN], bar, *row[_DONE_COLUMN:]])
    return make_table(cells, left=1)


def show_trials(trials: Sequence[Trial], trial_images: int, score: Metric = _MAP50) -> None:
    """Prints a table of the trials as plain text, or nothing if there are none."""
    if trials:
        say(format_table(_rows(trials, trial_images, shutil.get_terminal_size().columns, score.in_training), left=1))
    for trial in trials:
        if trial.params:
            say(_changes(trial))


def _changes(trial: Trial) -> str:
    return f"{trial.id}: {', '.join(changes_of(trial))}"


def _rows(trials: Sequence[Trial], trial_images: int, width: int, metric: Metric) -> list[list[str]]:
    """Returns the header, and then a row for each trial."""
    wide, ranks = width >= _FULL_WIDTH, "GPUs" if trials[0].device == "cuda" else "CPU ranks"
    rows = [["trial", *[ranks, "batch", "subdiv", "rate"] * wide, "done", metric.label, "images/s"]]
    for trial in trials:
        settings = [*map(str, (trial.gpus, trial.global_batch, trial.subdivisions)), f"{trial.learning_rate:.3g}"]
        rows.append(
            [
                _name(trial),
                *settings * wide,
                f"{share_done(trial, trial_images):.0%}" if trial.images_seen else "start",
                "-" if (value := metric.reported(trial)) is None else metric.number(value),
                rounded(trial.images_per_s),
            ]
        )
    return rows


def _name(trial: Trial) -> str:
    """Returns the trial's id and role. Another optimizer takes the role's place, since it explains the rate."""
    if trial.optimizer != "recipe":
        return f"{trial.id} {optimizer_name(trial.optimizer)}"
    return trial.id if trial.role == "search" else f"{trial.id} {trial.role}"

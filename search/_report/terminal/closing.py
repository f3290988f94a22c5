"""Prints the summary that ends a sweep. It is built so that the terminal's last screen has the verdict."""

import shutil
import textwrap
from collections.abc import Collection, Iterator, Sequence

from search._core.formatting import COSTS, outcome, some_of, ultralytics_terms
from search._core.setting_names import changes_of
from search._core.trial import Trial
from search._report.brief import Brief, brief_of
from search._report.diagnosis import Finding, diagnose
from search._report.handover import Handover
from search._report.losers import why_not
from search._report.terminal.lines import say
from search._report.terminal.table import format_table
from search._report.view import View
from search._store.folder import trial_folder

_WIDEST = 120
# The folder's files, the way to MLflow and the shell's prompt follow the summary.
_LINES_AFTER = 5
_NO_BREAK = "\N{NO-BREAK SPACE}"


def show_result(view: View, train_command: str) -> None:
    """Prints the verdict and then its background. A terminal too low for both gets the verdict last.

    `train_command` is `yolosweep train` for this sweep, as the user has to type it.
    """
    columns, height = shutil.get_terminal_size((100, 0))
    width, brief = max(40, min(_WIDEST, columns)), brief_of(view)
    verdict = list(_verdict(view, brief, train_command, width))
    background = ["", *result_table(view, brief.trials, width), "", *_background(view, brief, width)]
    rows = sum(max(1, -(-len(line) // columns)) for line in verdict + background)
    say("\n".join(background + verdict if 0 < height < rows + _LINES_AFTER else verdict + background))


def _wrapped(text: str, width: int, first: str = "", indent: int | None = None) -> list[str]:
    rest = " " * (len(first) if indent is None else indent)
    form = textwrap.TextWrapper(width, first, rest, break_on_hyphens=False, break_long_words=False)
    return [line.replace(_NO_BREAK, " ") for line in form.wrap(text)]


def _verdict(view: View, brief: Brief, train_command: str, width: int) -> Iterator[str]:
    yield ""
    yield from _wrapped(brief.headline, width)
    if brief.comparison:
        changes = ", ".join(change.replace(" ", _NO_BREAK) for change in brief.changes)
        yield from _wrapped(f"{brief.comparison}: {changes}", width, "  ", 4)
    for title, value, note in brief.figures:
        parts = "; ".join(part.replace(" ", _NO_BREAK) for part in note.split("; "))
        yield from _wrapped(f"{title}: {value}{f' ({parts})' if note else ''}", width, "  ", 4)
    yield from _wrapped(" ".join(filter(None, [brief.sureness, *brief.remarks])), width, "  ")
    for caveat in view.caveats:
        yield from _wrapped(caveat, width, "  ! ")
    if brief.next_step:
        yield from _wrapped(f"{brief.next_step}:", width)
        if view.database.capabilities.trains_the_winner:
            yield f"  {train_command}"
        else:
            yield f"  {view.command}"
            yield from (line for caveat in view.command_caveats for line in _wrapped(caveat, width, "  ! "))


def _background(view: View, brief: Brief, width: int) -> Iterator[str]:
    capabilities, best = view.database.capabilities, view.best
    notes = [f"Trials: {brief.outcomes}. {view.state['cost']}"]
    if handover := Handover.stored(view.database):
        notes += handover.caveats(capabilities)
    if handover and capabilities.trains_the_winner:
        notes.append(f"report.html has the command that trains {capabilities.recipe_file} in {capabilities.program}.")
    if best and best.status == "finished" and not capabilities.has_model:
        folder = str(trial_folder(view.folder, best.id)).replace(" ", _NO_BREAK)
        notes.append(f"The winner's trial left its files in {folder}")
    winner = [trial.id for trial in view.all_trials if best and best.id in (trial.id, trial.rerun_of)]
    for note in (*notes, *diagnosis_lines(diagnose(view.database), winner)):
        yield from _wrapped(note, width, indent=2)


def diagnosis_lines(findings: Sequence[Finding], winner: Collection[str]) -> Iterator[str]:
    """Gives the winner's first fault in full, and names the others. `winner` has its id and those of its reruns."""
    faults = [finding for finding in findings if finding.is_fault]
    # Spare memory is common, and costs the winner nothing.
    if first := next((each for each in faults if each.trials[0] in winner and each.kind != "underused_gpu"), None):
        yield f"Diagnosis: {first.title}. {first.evidence} {first.remedy}"
    if others := [f"{each.title} ({some_of(each.trials)})" for each in faults if each is not first]:
        yield f"report.html has remedies for: {'; '.join(others)}."


def result_table(view: View, trials: Sequence[Trial], width: int) -> list[str]:
    """Returns the lines of a table of `trials`, with what became of each. Reruns stand in for a trial's single run.

    Lines below it give the other settings of trials that the verdict does not spell out, and what has no room in it.
    """
    (cost, cost_name), score = view.cost, view.goal.score
    heading = "AP@0.5" if score.class_index is not None else score.label
    upper, _, ranks = view.ranks_title.rpartition(" ")
    rows = [
        ["", upper, "global", "", "", "", "predicted"],
        ["trial", ranks, "batch", "subdiv", "rate", heading, cost_name],
    ]
    for trial in trials:
        mean, predicted = view.mean_score(trial), view.predicted(trial, cost)
        rows.append(
            [
                trial.id if trial.role == "search" else f"{trial.id} {trial.role}",
                *map(str, (trial.gpus, trial.global_batch, trial.subdivisions)),
                f"{trial.learning_rate:.3g}",
                "-" if mean is None else score.number(mean),
                "-" if predicted is None else COSTS[cost](predicted),
            ]
        )
    top, header, *lines = format_table(rows, left=1).splitlines()
    below = []
    for index, trial in enumerate(trials):
        notes = [] if trial is view.subject else changes_of(trial)
        if terms := ultralytics_terms(trial):
            notes.append(f"ran as {' '.join(f'{key}={value}' for key, value in terms.items())}")
        if len(whole := f"{lines[index]}  {_fate(view, trial)}".rstrip()) <= width:
            lines[index] = whole
        else:
            notes.insert(0, _fate(view, trial))
        below += _wrapped(f"{trial.id}: {', '.join(notes)}", width, indent=2) if any(notes) else []
    return [top, header, *lines, *below]


def _fate(view: View, trial: Trial) -> str:
    if trial is view.best:
        return view.title_of_best
    return (why_not(view, trial) or "") if trial.status in ("finished", "profiled") else outcome(trial)

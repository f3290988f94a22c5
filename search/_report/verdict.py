"""The top of the page: the verdict, its figures and the edit to the cfg."""

import difflib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from search._hardware import count_ranks
from search._report.view import View
from search._units import COSTS, cost_of, outcome, rounded
from trainers._files import is_file, read_text, split_lines


class Tile(NamedTuple):
    title: str
    value: str
    note: str


class DiffLine(NamedTuple):
    kind: str
    """`added` or `removed`."""
    number: int | None
    """In the user's cfg."""
    text: str


@dataclass(frozen=True)
class Verdict:
    headline: str
    detail: str | None
    tiles: list[Tile]
    outcomes: str
    diff: list[DiffLine] | None


def verdict(view: View) -> Verdict:
    counts = Counter(outcome(trial) for trial in view.trials)
    outcomes = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    best, reason = view.best, view.facts.get("reason")
    if view.finished:
        headline, detail = str(reason), None
    else:
        ended = len(view.trials) - counts["running"] - counts["interrupted"]
        headline = f"No verdict yet: {ended:,} of {view.facts['sweep']['budget']['trials']:,} trials have ended."
        headline += f" {best.id} is the best so far." if best else ""
        detail = reason
    path, diff = view.folder / "best.cfg", None
    if view.finished and best and is_file(path):
        diff = cfg_diff(view.facts["cfg"], read_text(path))
    return Verdict(headline, detail, _tiles(view), outcomes, diff)


def _tiles(view: View) -> list[Tile]:
    best = view.best
    if best is None:
        return []
    baseline = view.baseline if view.baseline is not best and view.baseline is view.ranking.standard else None
    cost, name = cost_of(view.goal.optimize, view.device)
    tiles = []
    if ours := view.predicted(best, cost):
        theirs = baseline and view.predicted(baseline, cost)
        note = f"baseline {COSTS[cost](theirs)}" if theirs else f"for {view.recipe_images:,} images"
        tiles.append(Tile(f"Predicted {name}", COSTS[cost](ours), note))
    note = f"baseline {baseline.map50:.3f}, " if baseline else ""
    tiles.append(Tile("mAP@0.5", f"{best.map50:.3f}", f"{note}needed {view.needed_map50:.3f}"))
    note = f"baseline {rounded(baseline.images_per_s)}" if baseline else "in the steady state"
    tiles.append(Tile("Images/s", rounded(best.images_per_s), note))
    note = f"global batch {best.global_batch}, rate {best.learning_rate:.3g}"
    return [*tiles, Tile("Runs on", count_ranks(best.gpus, best.device), note)]


def cfg_diff(before: str, after: str) -> list[DiffLine]:
    """Each changed line beside the line that it replaces, with no context."""
    old, new = ([line.rstrip("\r\n") for line in split_lines(text)] for text in (before, after))
    lines: list[DiffLine] = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        removed = [DiffLine("removed", row + 1, old[row]) for row in range(i, j)]
        added = [DiffLine("added", None, text) for text in new[k:m]]
        paired = len(removed) == len(added)
        lines += [line for pair in zip(removed, added, strict=True) for line in pair] if paired else removed + added
    return lines

"""Builds what only the page adds to the verdict: its sign, and the changes to the user's recipe file."""

import difflib
from typing import NamedTuple

from search._report.view import View
from trainers._io.files import is_file, read_text, split_lines


class DiffLine(NamedTuple):
    kind: str
    """Either `added` or `removed`."""
    number: int | None
    """The number of a removed line in the user's cfg."""
    text: str


def css_class(view: View) -> str:
    """Returns the class in page.css that gives the verdict its sign and border."""
    if not (view.finished and view.best):
        return "open"
    if view.verdict and view.verdict["status"] != "refuted":
        return str(view.verdict["status"])
    return "kept" if view.best is view.compared_with else "unconfirmed"


def recipe_diff(view: View) -> list[DiffLine] | None:
    path = view.folder / view.database.capabilities.recipe_file
    return cfg_diff(view.state["cfg"], read_text(path)) if view.finished and view.best and is_file(path) else None


def cfg_diff(before: str, after: str) -> list[DiffLine]:
    """Returns the changed lines without context. Where lines are replaced one for one, each follows its old form."""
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

"""The failures that are not bugs."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(Exception):
    """The user's input cannot be used. The message is complete: where, why and what to do."""


class OutOfMemory(Exception):
    """A rank's device cannot hold the layout."""


def located(path: Path | str, line: int | None, text: str) -> str:
    return f"{path}:{line}: {text}" if line else f"{path}: {text}"


def bad_input(path: Path | str, line: int | None, cause: str, remedy: str) -> InputError:
    return InputError(located(path, line, f"{cause}. {remedy}."))


def changed(key: str, was: object, value: object) -> str:
    return f"{key} is {'not set' if value is None else value}, and was {'not set' if was is None else was}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A parenthesis that names the known word nearest to `word`, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" (did you mean '{close[0]}'?)" if close else ""

"""Reads the result.json of a sweep or a training."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainers._io.errors import bad_input
from trainers._io.files import read_text

RESULT = "result.json"


@contextmanager
def stored_result(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the document. Take its fields within the context, which reports a missing or mistyped one as bad input."""
    path = folder / RESULT
    text = read_text(path)
    try:
        yield {**json.loads(text)}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        line = error.lineno if isinstance(error, json.JSONDecodeError) else None
        remedy = "To write it again, repeat the `yolosweep run` or `yolosweep train` that made this folder"
        raise bad_input(path, line, "is damaged, or was not written by yolosweep", remedy) from error

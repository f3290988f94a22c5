"""Writes the one file or folder that a command's -o names."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trainers._io.errors import bad_input
from trainers._io.files import write_atomically


def write_output(out: Path, content: bytes, inputs: Iterable[Path]) -> None:
    """Writes `out`, replacing an older file. Raises if it is one of `inputs`, under any name or link."""
    for source in inputs:
        with suppress(OSError, ValueError):
            if out.samefile(source):
                raise bad_input(out, None, f"is the input {source}, which is never overwritten", "Give -o another file")
    try:
        if out.exists() and not out.is_file():
            raise bad_input(out, None, "is a folder or a device", "Give -o the name of a file")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, content)
    except (OSError, ValueError) as error:
        cause = f"cannot be written: {getattr(error, 'strerror', None) or error}"
        raise bad_input(out, None, cause, "Give -o another file") from error


def write_folder(out: Path, files: Mapping[str, bytes], marker: str) -> None:
    """Writes `files` below `out`, which must be new, empty, or an earlier output: one that has the file `marker`."""
    try:
        is_taken = out.exists() and any(out.iterdir()) and not (out / marker).is_file()
    except (OSError, ValueError) as error:
        cause = f"cannot be used as a folder: {getattr(error, 'strerror', None) or error}"
        raise bad_input(out, None, cause, "Give -o a new or empty folder") from error
    if is_taken:
        raise bad_input(out, None, "holds files that are not an earlier export", "Give -o a new or empty folder")
    # The marker goes first, so that the folder can be written again after an interruption.
    for name in sorted(files, key=lambda name: name != marker):
        write_output(out / name, files[name], ())

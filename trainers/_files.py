"""Reads users' files however they were saved, and writes ours so that nobody sees half of one."""

import codecs
import os
import re
from pathlib import Path

from trainers._errors import bad_input


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise bad_input(path, None, f"cannot be read: {cause}", "Check the path") from error


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Line ends stay as they are."""
    raw = read_bytes(path)
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise bad_input(path, line, "is not UTF-8 text", "Save the file as UTF-8") from error
    if "\0" in text:
        raise bad_input(path, None, "is not a text file", "Check the path, or save the file as UTF-8")
    return text


def split_lines(text: str) -> list[str]:
    """Lines with their ends. Only CR and LF end a line, so that numbers match an editor's."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The stripped lines that are not blank, each with its number."""
    lines = (line.strip() for line in split_lines(read_text(path)))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but false for a name that is too long or forbidden as well."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

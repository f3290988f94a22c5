"""Keeps a machine's decoded images and copies of datasets within one limit, by removing the least recently used.

An entry is the files of one name in `pictures/` or `datasets/`. Beside them lies `<name>.used`. Its content is the
bytes that the entry has claimed, its date is the last use, and every process that uses the entry holds a shared lock on
it. The kernel releases that lock however the process ends. Entries are taken and removed under one lock for the cache.
"""

import fcntl
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from trainers._io.errors import bad_input
from trainers._io.files import cache_folder

LIMIT_VARIABLE = "YOLOSWEEP_CACHE_GIB"
PICTURES, DATASETS = "pictures", "datasets"
COMPLETE_MARKER = "whole"
"""The file that shows a copy of a dataset to be complete."""

_LEAST_DEFAULT_BYTES = 100 * 2**30
# The cache takes at most these shares of the disk space that is free or cached.
_DEFAULT_SHARE, _STATED_SHARE = 0.5, 0.9
# Nothing with another name is ever removed.
_OURS = re.compile(r"([0-9a-f]{32}(?:-fitted)?)(?:\.(?:pixels|npz|lock|used))?")


class Entry(NamedTuple):
    used_at: float
    path: Path
    """The entry's folder and name, without a suffix."""
    size: int
    in_use: bool


class Lease:
    """Keeps the entry at `path` from being removed, until `close` or the end of this process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked():
            self._file = path.with_suffix(".used").open("a+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_SH)
            os.utime(self._file.fileno())

    def claim(self, size: int, *, at_least: int = 0) -> int:
        """Removes unused entries until this one can take `size` bytes in all, and returns how many it may take.

        That is fewer if the entries in use leave no more, but `at_least` so many even beyond the limit.
        """
        with _locked():
            every = entries()
            limit, others = limit_bytes(every), [entry for entry in every if entry.path != self._path]
            granted = max(at_least, min(size, limit - sum(entry.size for entry in others if entry.in_use)))
            excess = granted + sum(entry.size for entry in others) - limit
            for entry in others:
                if not entry.in_use and (excess > 0 or not entry.size) and _remove(entry.path):
                    excess -= entry.size
            self._file.truncate(0)
            self._file.write(b"%d" % granted)
        return granted

    def close(self) -> None:
        if not self._file.closed:
            with suppress(OSError):
                os.utime(self._file.fileno())
            self._file.close()


def entries() -> list[Entry]:
    """Returns the cache's entries, the least recently used first."""
    files = defaultdict(list)
    for folder in map(cache_folder, (PICTURES, DATASETS)):
        for path in folder.glob("*"):
            if (match := _OURS.fullmatch(path.name)) and not path.is_symlink():
                files[folder / match[1]].append(path)
    found = []
    for path, parts in files.items():
        with suppress(FileNotFoundError):
            found.append(_entry(path, parts))
    return sorted(found)


def limit_bytes(every: list[Entry]) -> int:
    """Returns the most that all entries may take. The default has room for four files of the default `cache`."""
    disk = next(folder for folder in (cache_folder(), *cache_folder().parents) if folder.exists())
    space = shutil.disk_usage(disk).free + sum(entry.size for entry in every)
    if not (stated := os.environ.get(LIMIT_VARIABLE)):
        return int(min(max(_LEAST_DEFAULT_BYTES, psutil.virtual_memory().total), _DEFAULT_SHARE * space))
    with suppress(ValueError):
        if 0 <= (gib := float(stated)) < math.inf:
            return int(min(gib * 2**30, _STATED_SHARE * space))
    raise bad_input(LIMIT_VARIABLE, None, f"{stated!r} is not a number of GiB", "Set it to one, such as 200")


def room_bytes() -> int:
    """Returns what the limit leaves beside the entries that are in use."""
    with _locked():
        every = entries()
        return limit_bytes(every) - sum(entry.size for entry in every if entry.in_use)


def unused_bytes() -> int:
    with _locked():
        return sum(entry.size for entry in entries() if not entry.in_use)


def discard(path: Path) -> None:
    """Removes an entry, unless it is in use."""
    with _locked():
        if not _is_in_use(path):
            _remove(path)


def bytes_in(path: Path) -> int:
    """Returns the size of a file, or of all the files in a folder. Links inside a folder are not followed."""
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names) if path.is_dir() else [path]
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.lstat().st_size
    return total


@contextmanager
def _locked() -> Iterator[None]:
    with cache_folder(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _entry(path: Path, parts: list[Path]) -> Entry:
    """The size is the claim, since a copy has too many files to count each time, and may still be growing."""
    record, in_use = path.with_suffix(".used"), _is_in_use(path)
    content = [part for part in parts if part.suffix in ("", ".pixels")]
    claimed = record.read_bytes() if record in parts and (in_use or content) else b""
    size = int(claimed) if claimed.isdigit() else sum(map(bytes_in, content))
    return Entry(max(part.stat().st_mtime for part in ([record] if record in parts else parts)), path, size, in_use)


def _is_in_use(path: Path) -> bool:
    try:
        with path.with_suffix(".used").open("r+b") as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is locked, or another user's.
        return True
    return False


def _remove(path: Path) -> bool:
    """Returns whether the entry is gone. What shows it to be complete goes first, in case this is interrupted."""
    try:
        if path.is_dir() and not path.is_symlink():
            (path / COMPLETE_MARKER).unlink(missing_ok=True)
            shutil.rmtree(path)
        for suffix in (".npz", ".pixels", ".lock", ".used"):
            path.with_suffix(suffix).unlink(missing_ok=True)
    except OSError:
        return False
    return True

"""Claims the folder of a sweep."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from search import _record
from trainers._errors import bad_input

_LOCK = ".lock"


def default_folder(name: str) -> Path:
    """A name is free text, and must not lead out of `sweeps/`."""
    return Path("sweeps", re.sub(r"[^\w.+ -]", "_", name).strip(". ") or "sweep")


def check_folder(folder: Path, fresh: bool) -> bool:
    """Whether it holds a sweep to set aside. Raises if a sweep cannot start there. Changes nothing."""
    try:
        names = {path.name for path in folder.iterdir()} - {_LOCK} if folder.exists() else set()
    except OSError as error:
        raise bad_input(folder, None, f"cannot hold a sweep: {error.strerror}", "Choose another --out") from error
    if names and _record.FILE_NAME not in names:
        raise bad_input(folder, None, "holds files that are not a sweep's", "Give a new or empty folder as --out")
    if names and not fresh:
        remedy = "Add --fresh to set it aside and start again, or choose another --out"
        raise bad_input(folder, None, "already holds a sweep, and this version cannot resume one", remedy)
    return bool(names)


@contextmanager
def claimed(folder: Path, fresh: bool) -> Iterator[Path | None]:
    """Holds `folder`, empty, against other drivers. Yields where its earlier sweep went, if it had one."""
    aside = None
    if check_folder(folder, fresh):
        with _locked(folder):
            real = folder.resolve()
            aside = next(p for n in count(1) if not (p := real.with_name(f"{real.name}.old{n}")).exists())
            aside.mkdir()
            # The folder itself stays: it may be a link, a mount point or the working directory.
            for path in sorted(folder.iterdir(), key=lambda path: path.name == _record.FILE_NAME):
                if path.name != _LOCK:
                    shutil.move(path, aside)
    with _locked(folder):
        check_folder(folder, fresh=False)
        yield aside


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        remedy = "Wait for it, stop it, or choose another --out"
        raise bad_input(folder, None, "another process is running the sweep here", remedy) from error
    except OSError as error:
        raise bad_input(folder, None, f"cannot hold a sweep: {error.strerror}", "Choose another --out") from error
    try:
        yield
    finally:
        lock.release()

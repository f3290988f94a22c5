"""An Ultralytics model's YAML or .pt file."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainers._io.files import is_file, read_bytes
from trainers._io.paths import plain_path

SUFFIXES = (".yaml", ".yml", ".pt")
_SIZE = re.compile(r"(?<=\d)[nslmx](?=[^/\\]*\.ya?ml$)")


def without_size(place: str) -> str:
    """Turns yolo11n.yaml into yolo11.yaml. Ultralytics reads that file, at the size n, if the first does not exist."""
    return _SIZE.sub("", place, count=1)


def find_model(written: str, find: Callable[[str], Path | None]) -> Path | None:
    """Returns the path under which Ultralytics would read a model from one of the files that `find` knows."""
    if found := find(written):
        return found
    found = find(without_size(written)) if without_size(written) != written else None
    return found and found.with_name(Path(plain_path(written)).name)


@dataclass(frozen=True)
class ModelFile:
    """A model or weights file. Its content is pickled with the trainer, so that other nodes need no copy."""

    place: str
    """An absolute path, or the name of a built-in model YAML."""
    content: bytes | None

    @classmethod
    def at(cls, place: Path | str) -> "ModelFile":
        if not Path(place).is_absolute():
            return cls(str(place), None)
        return cls(str(place), read_bytes(place if is_file(Path(place)) else without_size(str(place))))

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content or b"").hexdigest()

    def written(self, folder: Path, role: str) -> str:
        """Writes the file under `folder`, and returns the name to pass to Ultralytics.

        The file keeps its own name, from which Ultralytics reads the model's size.
        """
        if self.content is None:
            return self.place
        (folder / role).mkdir()
        name = Path(role, Path(self.place).name.replace("'", ""))
        (folder / name).write_bytes(self.content)
        return str(name)

"""Finds the recipe and the dataset in a user's folder, for `init`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search._store.database import FILE_NAME
from trainers._darknet.cfg import read_cfg
from trainers._io.errors import InputError
from trainers._io.paths import plain_path
from trainers._io.yaml import read_yaml
from trainers._ultralytics.model_file import SUFFIXES, without_size

_USUAL_MODEL = "yolo26n.pt"
# A training's args.yaml lies in runs/detect/NAME, and other files at most two folders down.
_RUN_DEPTH, _DEPTH = 3, 2
# A relative `project`, such as runs/train, puts the training further down.
_RUNS = ["args.yaml", "runs/detect/**/args.yaml"]


@dataclass(frozen=True)
class ProjectFiles:
    keys: dict[str, str]
    """The values that were found for the sweep file's `cfg`, `data` and `recipe`."""
    trained: str | None = None
    """The best weights of the training that `recipe` describes, if it has kept them."""
    others: Sequence[str] = ()
    """Further files that could have been chosen."""

    @property
    def is_ultralytics(self) -> bool:
        return "recipe" in self.keys or self.keys.get("cfg", "").endswith(SUFFIXES)

    @property
    def has_default_recipe(self) -> bool:
        return self.is_ultralytics and "recipe" not in self.keys


def find_project(folder: Path) -> ProjectFiles:
    """Takes the newest training of Ultralytics, or else a cfg. A dataset's YAML alone gets Ultralytics' usual model."""
    saved = dict.fromkeys(_found(folder, _RUNS, _RUN_DEPTH, Path.is_file))
    runs = sorted(filter(_is_training, saved), key=lambda path: (-path.stat().st_mtime, path))
    cfgs = list(_found(folder, ["*.cfg"], _DEPTH, lambda path: bool(read_cfg(path).heads)))
    yamls = list(_found(folder, ["*.yaml", "*.yml"], _DEPTH, _is_dataset))
    lists = list(_found(folder, ["*.data"], _DEPTH, Path.is_file))
    datasets = [*lists, *yamls] if cfgs and not runs else [*yamls, *lists]
    keys: dict[str, Any] = {"cfg": cfgs[0] if cfgs else yamls and _USUAL_MODEL, "data": datasets and datasets[0]}
    trained = None
    if runs:
        keys = _files_of_training(folder, runs[0], datasets) | {"recipe": runs[0]}
        trained = runs[0].parent / "weights" / "best.pt"
    others = [str(path) for path in (*saved, *cfgs, *datasets) if path not in keys.values()]
    chosen = {key: str(value) for key, value in keys.items() if value}
    return ProjectFiles(chosen, str(trained) if trained and trained.is_file() else None, others)


def _files_of_training(folder: Path, arguments: Path, datasets: Sequence[Path]) -> dict[str, Any]:
    """Returns the `cfg` and `data` that a training began with, or None for one that cannot be told."""
    saved = read_yaml(arguments).data
    model, data = (Path(plain_path(str(saved.get(key)))) for key in ("model", "data"))
    cfg = model if any((folder / name).is_file() for name in (model, without_size(str(model)))) else model.name
    # The training may have run on another machine. The dataset is then the one whose path ends most like its own.
    shared = {path: _shared_end(path.absolute(), data) for path in datasets}
    alike = [path for path, count in shared.items() if count == max(1, *shared.values())]
    found = folder / data if (folder / data).is_file() else alike[0] if len(alike) == 1 else None
    # Resuming replaces the model by the training's own last.pt, from which trials would only fine-tune.
    return {"cfg": None if saved.get("resume") else cfg, "data": found}


def _shared_end(first: Path, second: Path) -> int:
    """Returns the number of names with which both paths end."""
    return sum(first.parts[-count:] == second.parts[-count:] for count in range(1, len(second.parts) + 1))


def _found(folder: Path, patterns: Sequence[str], depth: int, is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields the wanted files, the nearest first. Hidden folders and the folders of sweeps are left out."""
    for level in range(depth + 1):
        for path in sorted(path for pattern in patterns for path in folder.glob("*/" * level + pattern)):
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            with suppress(InputError, OSError):  # A file that cannot be read is of another kind.
                if not (is_hidden or any((each / FILE_NAME).exists() for each in path.parents[:2])) and is_wanted(path):
                    yield path


def _is_dataset(path: Path) -> bool:
    keys = read_yaml(path).data
    return isinstance(keys.get("train"), str | list) and not keys.keys().isdisjoint(("names", "nc", "val"))


def _is_training(path: Path) -> bool:
    try:
        saved = read_yaml(path).data
    except (InputError, OSError):
        return False
    is_detection = (saved.get("task") or "detect", saved.get("mode") or "train") == ("detect", "train")
    return is_detection and isinstance(saved.get("model"), str)

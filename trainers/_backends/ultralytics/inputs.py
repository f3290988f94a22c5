"""Writes the files that Ultralytics reads a dataset from, and checks whether it could read the user's own."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from trainers._backends.external.tree import FOLDER, write_split
from trainers._datasets.dataset import Dataset, Split
from trainers._datasets.findings import ODD_ENCODING, ODD_LABELS
from trainers._io.paths import absolute
from trainers._io.yaml import read_yaml

DATA = f"{FOLDER}/data.yaml"
YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = ("avif", "bmp", "dng", "heic", "heif", "jp2", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp")


def write_dataset(dataset: Dataset, folder: Path) -> None:
    """Writes the dataset into `folder`, so that Ultralytics' caches and repaired JPEGs stay out of the user's files."""
    for name, split in dataset.splits.items():
        write_split(split, folder / "images" / name, folder / "labels" / name)
    document = {name: f"images/{name}" for name in dataset.splits} | {"names": dict(enumerate(dataset.classes))}
    (folder / Path(DATA).name).write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")


def check_channels(data: Path) -> None:
    if data.suffix in YAML_SUFFIXES and (file := read_yaml(data)).data.get("channels", 3) != 3:
        raise file.error(["channels"], "trials give Ultralytics three channels", "Remove this line")


def reads_as_we_do(dataset: Dataset, data: Path) -> bool:
    """True if `data` is a YAML that needed no repair, in which Ultralytics finds our classes, images and labels."""
    if data.suffix not in YAML_SUFFIXES or dataset.warnings or {ODD_ENCODING, ODD_LABELS} & set(dataset.darknet_gaps):
        return False
    file = read_yaml(data)
    # Ultralytics resolves a relative `path` from the working directory, or from a folder in its settings.
    root = Path(file.text("path") or absolute(data.parent))
    if not (root.is_absolute() and isinstance(file.data.get("names"), list | dict)):
        return False
    return all(_finds(dataset.splits[name], root, file.data.get(name)) for name in ("train", "val"))


def _finds(split: Split, root: Path, given: object) -> bool:
    entries = [root / str(entry) for entry in (given if isinstance(given, list) else [given])]
    if not given or not all(entry.exists() for entry in entries):
        return False
    listed = (path for entry in entries for path in _listed(entry.resolve()))
    images = [path for path in listed if path.rpartition(".")[2].lower() in _SUFFIXES]
    # Ultralytics would resolve a relative image path from the working directory.
    if len(images) != len(split) or not all(map(os.path.isabs, images)):
        return False
    ours = {os.path.realpath(image): len(split.boxes_of(index)) for index, image in enumerate(split.images)}
    boxes = [ours.get(os.path.realpath(image)) for image in images]
    return None not in boxes and all(
        _label_file(image).exists() for image, count in zip(images, boxes, strict=True) if count
    )


def _listed(place: Path) -> Iterator[str]:
    if place.is_dir():
        # Unlike Path.rglob, glob follows links and skips hidden files.
        yield from glob.iglob(f"{glob.escape(str(place))}/**/*.*", recursive=True)  # noqa: PTH207
    else:
        for line in place.read_text("utf-8-sig", errors="replace").strip().splitlines():
            yield f"{place.parent}/{line[2:]}" if line.startswith("./") else line


def _label_file(image: str) -> Path:
    return Path("/labels/".join(image.rsplit("/images/", 1))).with_suffix(".txt")

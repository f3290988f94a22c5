"""The files that Ultralytics reads a dataset from."""

import os
from pathlib import Path

import yaml

from trainers._adapters.outside.tree import FOLDER, write_split
from trainers._data.dataset import Dataset
from trainers._paths import absolute
from trainers._yaml import read_yaml

DATA = f"{FOLDER}/data.yaml"


def write_dataset(dataset: Dataset, folder: Path) -> None:
    """Ultralytics' caches, and its repairs of a JPEG, then land here and not among the user's files."""
    for name, split in dataset.splits.items():
        write_split(split, folder / "images" / name, folder / "labels" / name)
    document = {name: f"images/{name}" for name in dataset.splits} | {"names": dict(enumerate(dataset.classes))}
    (folder / Path(DATA).name).write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")


def reads_as_we_do(dataset: Dataset, data: Path) -> bool:
    """It is a YAML file, it needed no repair, and its images and labels are where Ultralytics looks for them."""
    if data.suffix not in (".yaml", ".yml"):
        return False
    file = read_yaml(data)
    if file.data.get("channels", 3) != 3:
        raise file.error(["channels"], "trials give Ultralytics three channels", "Remove this line")
    # It takes a relative `path` from the working directory, or from a folder in its settings.
    root = Path(file.text("path") or absolute(data.parent))
    given = [file.data.get(split) for split in ("train", "val")]
    entries = [entry for each in given for entry in (each if isinstance(each, list) else [each])]
    if dataset.warnings or not (
        root.is_absolute() and all(entry and (root / str(entry)).exists() for entry in entries)
    ):
        return False
    splits = dataset.splits.values()
    labelled = (image for split in splits for index, image in enumerate(split.images) if len(split.boxes_of(index)))
    places = (f"{os.sep}labels{os.sep}".join(image.rsplit(f"{os.sep}images{os.sep}", 1)) for image in labelled)
    return all(Path(place).with_suffix(".txt").exists() for place in places)

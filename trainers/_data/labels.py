"""Finds and reads the YOLO label file of each image."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainers._data.dataset import Boxes, Split
from trainers._errors import bad_input, located
from trainers._files import is_file, numbered_lines

# Labels are rounded to a few decimals, and some tools let boxes overhang the image.
_LARGEST_COORDINATE = 1.5
# Above this share of unusable labels, a sweep would measure the damage and not the recipe.
_TOLERATED_SHARE = 0.05


def read_split(images: Sequence[Path], classes: int, warnings: list[str]) -> Split:
    """A few bad labels are skipped and summarised in `warnings`. Many are an error."""
    faults: dict[tuple[str, str], list[tuple[Path, int]]] = defaultdict(list)
    unlabelled, flat = [], []
    labelled: list[tuple[str, Boxes]] = []
    for image in images:
        rows = []
        if (path := _label_file(image)) is None:
            unlabelled.append(image)
        else:
            for number, line in numbered_lines(path):
                try:
                    rows.append(_parse_box(line, classes))
                except _BadLabel as fault:
                    faults[fault.args].append((path, number))
                else:
                    flat += [(path, number)] if 0 in rows[-1][3:] else []
        labelled.append((str(image), np.array(rows, np.float32).reshape(-1, 5)))
    split = Split.of(labelled)
    skipped = sum(map(len, faults.values()))
    for (cause, remedy), places in sorted(faults.items(), key=lambda item: -len(item[1])):
        summary = f"{cause} ({len(places):,} of {skipped + len(split.boxes):,} labels)"
        if skipped > _TOLERATED_SHARE * (skipped + len(split.boxes)):
            raise bad_input(*places[0], summary, remedy)
        warnings.append(located(*places[0], f"{summary}; these are skipped. {remedy}"))
    if not len(split.boxes):
        remedy = "Put each image's .txt beside it, or under labels/ in place of images/"
        raise bad_input(images[0], None, "neither this image nor any other of its split has a box", remedy)
    if flat:
        text = f"has no area ({len(flat):,} of {len(split.boxes):,} labels); such a box is never learned or found"
        warnings.append(located(*flat[0], text))
    if unlabelled:
        text = f"has no label file ({len(unlabelled):,} of {len(images):,} images); these count as background"
        warnings.append(located(unlabelled[0], None, text))
    return split


class _BadLabel(Exception):
    """Holds the cause and the remedy."""


def _label_file(image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    parts = beside.parts
    folders = [index for index, part in enumerate(parts[:-1]) if part in ("images", "JPEGImages")]
    mirrored = [Path(*parts[:index], "labels", *parts[index + 1 :]) for index in reversed(folders)]
    return next(filter(is_file, [*mirrored[:1], beside]), None)


def _parse_box(line: str, classes: int) -> list[float]:
    try:
        values = [float(word) for word in line.split()]
    except ValueError:
        values = []
    if len(values) != 5 or not all(map(math.isfinite, values)):
        raise _BadLabel("is not five numbers", "Write 'class cx cy w h' with spaces and decimal points")
    if not (values[0].is_integer() and 0 <= values[0] < classes):
        raise _BadLabel("names a class that the dataset lacks", f"Number the classes from 0 to {classes - 1}")
    _, x, y, width, height = values
    if min(values[1:]) < 0 or max(values[1:]) > _LARGEST_COORDINATE or max(x - width / 2, y - height / 2) > 1:
        raise _BadLabel("has a coordinate outside 0 to 1", "Divide pixels by the image's width and height")
    return values

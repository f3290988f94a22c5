"""Times the native trainer against Darknet and Ultralytics."""

import shutil
from pathlib import Path

from trainers._datasets.dataset import Split

WINDOWS = 5
CUDA_DEFAULTS = {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
"""Importing our packages changes these. What we compare with runs as it would without us."""


def copy_split(split: Split, folder: Path) -> list[Path]:
    """Copies the images with a label file beside each, and returns the copies.

    Darknet and Ultralytics both look for labels there, and both write files beside their inputs.
    """
    folder.mkdir()
    copies = []
    for index, image in enumerate(map(Path, split.images)):
        copy = folder / f"{index}{image.suffix.lower()}"
        shutil.copyfile(image, copy)
        rows = (f"{kind:.0f} {x:.7f} {y:.7f} {w:.7f} {h:.7f}\n" for kind, x, y, w, h in split.boxes_of(index))
        copy.with_suffix(".txt").write_text("".join(rows))
        copies.append(copy)
    return copies

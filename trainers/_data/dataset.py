"""A dataset once it is read: image paths and their boxes."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float32]
"""One row per box: class, centre x, centre y, width and height, as fractions of the image."""


@dataclass(frozen=True)
class Split:
    images: tuple[str, ...]
    """Absolute paths."""
    boxes: Boxes
    starts: NDArray[np.int64]
    """Image i has the boxes from `starts[i]` up to `starts[i + 1]`."""

    @classmethod
    def of(cls, labelled: list[tuple[str, Boxes]]) -> "Split":
        boxes = [rows for _, rows in labelled]
        starts = np.cumsum([0, *map(len, boxes)])
        return cls(tuple(image for image, _ in labelled), np.concatenate(boxes), starts)

    def __len__(self) -> int:
        return len(self.images)

    def boxes_of(self, index: int) -> Boxes:
        return self.boxes[self.starts[index] : self.starts[index + 1]]

    @property
    def most_boxes(self) -> int:
        return int(np.diff(self.starts).max())


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: Split
    val: Split
    warnings: tuple[str, ...] = ()
    darknet_gaps: tuple[str, ...] = ()
    """Why Darknet would not get this dataset from the same files, as clauses. Empty if we know of no reason."""
    test: Split | None = None

    @property
    def splits(self) -> dict[str, Split]:
        """Those that it has, by field name."""
        return {"train": self.train, "val": self.val} | ({"test": self.test} if self.test else {})

    def fingerprint(self) -> str:
        """Covers class names, file names and labels, but neither pixels nor the dataset's location."""
        digest = hashlib.sha256("\n".join(self.classes).encode())
        for split in self.splits.values():
            names = "\n".join(image.rpartition("/")[2] for image in split.images)
            digest.update(names.encode(errors="surrogateescape") + split.boxes.tobytes())
            digest.update(split.starts.tobytes())
        return digest.hexdigest()

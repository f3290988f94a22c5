"""A dataset in memory: its class names, image paths and boxes."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trainers._io.errors import InputError

Boxes = NDArray[np.float32]
"""An array with a row per box: the class, then centre x, centre y, width and height as fractions of the image."""


@dataclass(frozen=True)
class Split:
    images: tuple[str, ...]
    """The absolute path of each image."""
    boxes: Boxes
    starts: NDArray[np.int64]
    """Image i has the boxes from `starts[i]` up to `starts[i + 1]`."""
    has_stretched_images: bool = False
    """True if some images are 16-bit with a narrow range. External trainers need `stretched_png` copies of those."""
    unfiltered: "Split | None" = None
    """The split as the user's files list it. Set only if leaked images or repeated labels were left out."""

    @classmethod
    def of(cls, labelled: list[tuple[str, Boxes]]) -> "Split":
        boxes = [rows for _, rows in labelled]
        starts = np.cumsum([0, *map(len, boxes)])
        return cls(tuple(image for image, _ in labelled), np.concatenate(boxes), starts)

    def without(self, images: Container[str]) -> "Split":
        kept = [(image, self.boxes_of(index)) for index, image in enumerate(self.images) if image not in images]
        if len(kept) == len(self):
            return self
        return replace(Split.of(kept), has_stretched_images=self.has_stretched_images, unfiltered=self)

    def without_repeated_labels(self) -> "Split":
        owners = np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))
        rows = np.column_stack([owners, self.boxes.view(np.int32)])
        kept = np.sort(np.unique(rows.view("V24"), return_index=True)[1])
        if len(kept) == len(self.boxes):
            return self
        starts = np.searchsorted(kept, self.starts)
        return replace(self, boxes=self.boxes[kept], starts=starts, unfiltered=self.as_listed)

    @property
    def as_listed(self) -> "Split":
        """The split including any images and labels that were left out. Fingerprints are computed from this."""
        return self.unfiltered or self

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
    """The known reasons why Darknet would read these files differently, each as a clause for a message."""
    test: Split | None = None
    unscorable: str | None = None
    """An error message, set if too few validation images are left without the leaked ones. `val` then keeps all."""
    reinterpreted: tuple[str, ...] = ()
    """The differences from the first release's reading of these files that change the fingerprint.

    Each is a verb phrase for a message, such as "validates on dev.txt".
    """

    @classmethod
    def absent(cls) -> "Dataset":
        """Returns the dataset of a program that reads its own data. It has no classes and no `splits`."""
        empty = Split((), np.empty((0, 5), np.float32), np.zeros(1, np.int64))
        return cls((), empty, empty)

    @property
    def corrections(self) -> tuple[str, ...]:
        """The differences from the first release's reading of these files that change scores but not the fingerprint.

        Each is a verb phrase for a message. There are none if the two releases' scores can be compared.
        """
        found = [
            f"leaves {len(split.as_listed) - len(split):,} of the {word} images out of the score"
            for word, split in (("validation", self.val), ("test", self.test))
            if split and len(split.as_listed) > len(split)
        ]
        if any(split.has_stretched_images for split in self.splits.values()):
            found.append("stretches the 16-bit images of a narrow range")
        return tuple(found)

    def without_repeated_labels(self) -> "Dataset":
        """Returns the dataset as Ultralytics reads it, with the same fingerprint."""
        train, val = self.train.without_repeated_labels(), self.val.without_repeated_labels()
        return replace(self, train=train, val=val, test=self.test and self.test.without_repeated_labels())

    def require_scorable(self) -> None:
        if self.unscorable:
            raise InputError(self.unscorable)

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that the dataset has, by field name."""
        if not (self.classes or self.train):
            return {}
        return {"train": self.train, "val": self.val} | ({"test": self.test} if self.test else {})

    def fingerprint(self) -> str:
        """Hashes the class names, file names and labels. Pixels and the dataset's location are not included."""
        digest = hashlib.sha256("\n".join(self.classes).encode())
        for split in (split.as_listed for split in self.splits.values()):
            names = "\n".join(image.rpartition("/")[2] for image in split.images)
            digest.update(names.encode(errors="surrogateescape") + split.boxes.tobytes())
            digest.update(split.starts.tobytes())
        return digest.hexdigest()

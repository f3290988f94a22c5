"""Reads a dataset in any of its formats, and checks its splits against each other."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from trainers._data.dataset import Dataset, Split
from trainers._data.description import Description, read_description
from trainers._data.findings import Findings, Kind, Tally
from trainers._data.labels import Classes
from trainers._data.listing import Listing
from trainers._data.splits import Sample, SplitReader
from trainers._errors import bad_input
from trainers._files import read_bytes
from trainers._paths import Locator, Place, parent

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 5000
# Not the sweep's seed: `eval`, and sweeps with other seeds, must score on the same images.
_HOLD_OUT_SEED = b"0"
_LEAKED = Kind("is also a training image, or a copy of one", "Keep each in one split", "this flatters mAP")


def read_dataset(path: Path) -> Dataset:
    """`path` is a .data file, a data.yaml, a COCO file or a folder. Every image in the result will decode."""
    findings = Findings()
    description = read_description(path, findings)
    listings = [Listing(sources, description, findings) for sources in (description.train, description.val) if sources]
    if description.val:
        _refuse_stand_ins(listings, description.locator)
        _refuse_unlike_categories(listings, description)
    categories = list(dict.fromkeys(name for listing in listings for name in listing.categories))
    classes = Classes(description.names or categories or None)
    readers = [SplitReader(listing, description, classes, findings) for listing in listings]
    if description.val:
        train, val = readers[0].read("training "), readers[1].read("validation ")
    else:
        train, val = _hold_out(readers[0].read(""), description.path, findings)
    _find_leaks(train, val, findings)
    splits = [Split.of([(sample.image, sample.boxes) for sample in samples]) for samples in (train, val)]
    names = classes.names if classes.are_given else _sort_classes(classes.names, splits)
    _find_untrained(names, splits, description.path, findings)
    if not description.is_darknet:
        findings.gaps.add("it has no .data file")
    if description.locator.moves:
        findings.gaps.add("some paths had to be relocated")
    warnings = tuple(dict.fromkeys(findings.warnings))
    return Dataset(tuple(names), splits[0], splits[1], warnings, tuple(sorted(findings.gaps)))


def _refuse_stand_ins(listings: Sequence[Listing], locator: Locator) -> None:
    """A validation set that is missing must not be relocated onto the training images."""
    train, val = (listing.images for listing in listings)
    shared = [image for image in val if image in train]
    if 2 * len(shared) <= len(val):
        return
    # A path that both splits name has moved twice, and is meant.
    counts = Counter(move[:2] for move in locator.moves)
    for written, found, place in reversed(locator.moves):
        if counts[written, found] == 1 and found != locator.home and shared[0].startswith(f"{found}/"):
            cause = f"'{written[:200]}' does not exist, and its nearest match, {found}, holds the other split's images"
            raise bad_input(*place, cause, "Correct the path")


def _refuse_unlike_categories(listings: Sequence[Listing], description: Description) -> None:
    train, val = (listing.categories for listing in listings)
    known = {name.casefold() for name in train}
    strange = [name for name in val if name not in train]
    respelled = [name for name in strange if name.casefold() in known]
    if train and strange and not description.names and (respelled or len(strange) == len(val)):
        cause = (
            f"has the class '{(respelled or strange)[0][:60]}', and the training set has {', '.join(train[:5])[:200]}"
        )
        raise bad_input(description.val[0], None, cause, "Spell the classes alike in both")


def _hold_out(samples: Sequence[Sample], path: Path, findings: Findings) -> tuple[list[Sample], list[Sample]]:
    """The choice depends on the images' paths below their common folder, and on neither their order nor that folder."""
    common = len(os.path.commonpath(sorted({parent(sample.image) for sample in samples})).rstrip("/"))

    def lot(sample: Sample) -> bytes:
        return hashlib.sha256(_HOLD_OUT_SEED + os.fsencode(sample.image[common:])).digest()

    labelled = sorted((sample for sample in samples if len(sample.boxes)), key=lot)
    background = sorted((sample for sample in samples if not len(sample.boxes)), key=lot)
    if len(labelled) < 2:
        raise bad_input(path, None, "has no validation set, and too few labelled images to spare one", "Add images")
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(samples))
    chosen = labelled[: max(1, round(share * len(labelled)))] + background[: round(share * len(background))]
    held = {sample.image for sample in chosen}
    findings.warn(
        Place(path),
        f"has no validation set, so {len(held):,} of its {len(samples):,} images are held out for one, by a fixed "
        "seed. If images resemble each other, as a video's frames do, this flatters mAP: name a set of your own",
    )
    findings.gaps.add("the validation images were held out from the training images")
    return [one for one in samples if one.image not in held], [one for one in samples if one.image in held]


def _find_leaks(train: Sequence[Sample], val: Sequence[Sample], findings: Findings) -> None:
    marked: dict[tuple[int, int], set[str]] = defaultdict(set)
    for sample in train:
        marked[sample.picture.mark].add(sample.image)

    def digest(image: str) -> bytes:
        return hashlib.sha256(read_bytes(image)).digest()

    @cache
    def digests(mark: tuple[int, int]) -> set[bytes]:
        return set(map(digest, marked[mark]))

    leaks = Tally()
    for image, picture, _ in val:
        if picture.mark in marked and (image in marked[picture.mark] or digest(image) in digests(picture.mark)):
            leaks.add(_LEAKED, Place(image))
    findings.warnings += leaks.summarise(len(val), "validation images")


def _sort_classes(names: list[str], splits: Sequence[Split]) -> list[str]:
    """Renumbers the boxes, so that the numbers do not depend on which image came first."""
    ordered = sorted(names)
    numbers = {name: index for index, name in enumerate(ordered)}
    table = np.array([numbers[name] for name in names])
    for split in splits:
        split.boxes[:, 0] = table[split.boxes[:, 0].astype(int)]
    return ordered


def _find_untrained(names: Sequence[str], splits: Sequence[Split], path: Path, findings: Findings) -> None:
    if len(untrained := np.setdiff1d(splits[1].boxes[:, 0], splits[0].boxes[:, 0]).astype(int)):
        listed = ", ".join(f"'{names[index]}'" for index in untrained[:3]) + ", ..." * (len(untrained) > 3)
        text = f"{len(untrained):,} of {len(names):,} classes ({listed}) are in validation images alone"
        findings.warn(Place(path), f"{text}, and so hold mAP down. Check that both splits label them alike")

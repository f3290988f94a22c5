"""Turns the labels of any format into boxes."""

import math
import re
from collections.abc import Sequence

from trainers._data.annotations import Annotation, class_key
from trainers._data.findings import ODD_LABELS, Findings, Kind, Tally, Unusable
from trainers._data.inspection import Picture
from trainers._errors import bad_input
from trainers._paths import Place

# Labels are rounded to a few decimals, and some tools let boxes overhang the image.
_OVERHANG = 0.5
_ROUNDING_PIXELS, _ROUNDING_SHARE = 2, 0.02
_DECIMAL_COMMA = re.compile(r"[-+0-9]+(,[0-9]+)?([\s;]+[-+0-9]+(,[-+0-9eE]+)?){4,}")

_COMMA = Kind("has a decimal comma", "Write decimal points, and set the labelling tool's locale to English")
_MALFORMED = Kind("is neither five numbers nor a polygon", "Write 'class cx cy w h', or 'class x1 y1 x2 y2 x3 y3 ...'")
_NOT_FINITE = Kind("holds NaN or infinity", "Convert the labels again; an image's size may have been 0")
_NOT_FRACTIONS = Kind("has a coordinate outside 0 to 1", "If these are pixels, divide by the image's width and height")
_FLAT = Kind("has no area", "Correct or remove it", "such a box is never learned or found")
_INVERTED = Kind("has a negative width or height", "Give the left and top edges first")
_OUTSIDE = Kind("lies mostly outside its image", "Check the image's size and the order of the numbers")
_NOT_PIXELS = Kind("lies within the image's first pixel", "If these are fractions, multiply by the width and height")
_CLIPPED = Kind("reaches beyond its image", "Check the image's size and the order of the numbers", "these are clipped")
_OVERHANGING = Kind("reaches beyond its image", "Check that it is centre and size, not corners", "these are kept")
_KEYPOINTS = Kind(
    "looks like a box with keypoints",
    "If so, name the dataset in a data.yaml with kpt_shape",
    "these count as polygons",
)


class Classes:
    """Numbers the names that labels use. Without given names, they are numbered as they come, and sorted later."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.are_given = names is not None
        self.are_final = self.are_given
        self.names = list(names or ())
        self._numbers = {class_key(name): index for index, name in reversed(list(enumerate(self.names)))}

    def number(self, name: str) -> int:
        if name not in self._numbers:
            if self.are_final:
                raise Unusable(Kind(f"names the class '{name[:60]}', which the dataset lacks", "Add it to 'names'"))
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]


class BoxReader:
    """For one split. Its methods return five numbers per box, and note the labels that give none."""

    def __init__(self, classes: Classes, has_keypoints: bool, faults: Tally, findings: Findings) -> None:
        self._classes, self._has_keypoints, self._faults, self._findings = classes, has_keypoints, faults, findings
        self.labels = faults.lost
        self._polygons, self._poses = 0, Tally()

    def doubts(self) -> list[str]:
        """A polygon may look like a pose by chance, but most of them will not."""
        many = 2 * self._poses.counts[_KEYPOINTS] > self._polygons
        return self._poses.summarise(self._polygons, "polygons") if many else []

    def of_text(self, text: str, path: str) -> list[float]:
        boxes: list[float] = []
        for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            if not (words := line.split()):
                continue
            if "#" in line:
                self._findings.gaps.add(ODD_LABELS)
                if not (words := line.partition("#")[0].split()):
                    continue
            if not self._classes.are_given:
                remedy = "Add 'names' to a data.yaml or .data file, or put a classes.txt into the dataset's folder"
                raise bad_input(path, number, "numbers a class, and the dataset has no class names", remedy)
            self.labels += 1
            try:
                boxes += self._of_words(words, path, number)
            except Unusable as fault:
                self._faults.add(fault.kind, Place(path, number))
            else:
                x, y, width, height = boxes[-4:]
                if not (width and height):
                    self._faults.add(_FLAT, Place(path, number))
                elif max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _ROUNDING_SHARE:
                    self._faults.add(_OVERHANGING, Place(path, number))
        return boxes

    def _of_words(self, words: list[str], path: str, line: int) -> list[float]:
        try:
            values = list(map(float, words))
        except ValueError:
            values = _otherwise_separated(" ".join(words))
        if len(words) != 5 or not words[0].isdigit() or words[1][-1] in ",;":
            self._findings.gaps.add(ODD_LABELS)
        if not math.isfinite(sum(values)):
            raise Unusable(_NOT_FINITE)
        if len(values) > 5 and self._has_keypoints:
            values = values[:5]
        elif len(values) != 5:
            written, values = values, _around_polygon(values)
            self._polygons += 1
            if _looks_like_a_pose(*written[1:]):
                self._poses.add(_KEYPOINTS, Place(path, line))
        label, x, y, width, height = values
        count = len(self._classes.names)
        if not (0 <= label < count and label.is_integer()):
            raise Unusable(Kind("names a class that the dataset lacks", f"Number the classes from 0 to {count - 1}"))
        if min(values) < 0 or max(x, y, width, height) > 1 + _OVERHANG or max(x - width / 2, y - height / 2) > 1:
            raise Unusable(_NOT_FRACTIONS)
        return values

    def of_annotation(self, annotation: Annotation, picture: Picture) -> list[float]:
        width, height = annotation.size or (picture.width, picture.height)
        boxes: list[float] = []
        self.labels += len(annotation.things)
        for thing in annotation.things:
            try:
                if isinstance(thing.edges, Kind):
                    raise Unusable(thing.edges)
                box, doubt = _in_fractions(thing.edges, width, height)
                boxes += (self._classes.number(thing.name), *box)
            except Unusable as fault:
                doubt = fault.kind
            if doubt:
                self._faults.add(doubt, annotation.place(thing))
        return boxes


def _otherwise_separated(line: str) -> list[float]:
    if "," in line and _DECIMAL_COMMA.fullmatch(line):
        raise Unusable(_COMMA)
    try:
        # Without a point, each comma could be a decimal one.
        return [float(word) for word in re.split(r"[ ,;]+", line.rstrip(",;"))] if "." in line else []
    except ValueError:
        return []


def _around_polygon(values: list[float]) -> list[float]:
    if len(values) < 7 or len(values) % 2 == 0:
        raise Unusable(_MALFORMED)
    xs, ys = values[1::2], values[2::2]
    edges = min(xs), min(ys), max(xs), max(ys)
    if min(edges) < -_OVERHANG or max(edges) > 1 + _OVERHANG:
        raise Unusable(_NOT_FRACTIONS)
    return [values[0], *_clipped(*edges)]


def _looks_like_a_pose(x: float, y: float, width: float, height: float, *rest: float) -> bool:
    """The first four numbers make a box that holds all further points, but not the point that its size would be."""

    def holds(across: float, down: float) -> bool:
        return abs(across - x) <= width / 2 and abs(down - y) <= height / 2

    points = zip(rest[::2], rest[1::2], strict=True)
    return not holds(width, height) and all(holds(*point) or point == (0, 0) for point in points)


def _in_fractions(edges: Sequence[float], width: float, height: float) -> tuple[list[float], Kind | None]:
    left, top, right, bottom = edges
    if not math.isfinite(sum(edges)):
        raise Unusable(_NOT_FINITE)
    if right < left or bottom < top:
        raise Unusable(_INVERTED)
    if left < right <= 1 + _OVERHANG and top < bottom <= 1 + _OVERHANG and not all(x % 1 == 0 for x in edges):
        raise Unusable(_NOT_PIXELS)
    fractions = left / width, top / height, right / width, bottom / height
    if (
        min(fractions) < -_OVERHANG
        or max(fractions) > 1 + _OVERHANG
        or max(fractions[:2]) > 1
        or min(right, bottom) < 0
    ):
        raise Unusable(_OUTSIDE)
    box = _clipped(*fractions)
    if not (box[2] and box[3]):
        return box, _FLAT
    return box, _CLIPPED if max(-left, -top, right - width, bottom - height) > _ROUNDING_PIXELS else None


def _clipped(left: float, top: float, right: float, bottom: float) -> list[float]:
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in (left, top, right, bottom))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]

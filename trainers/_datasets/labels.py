"""Turns the labels of any format into boxes."""

import math
import re
from collections.abc import Sequence

from trainers._datasets.annotations import Annotation, class_key
from trainers._datasets.class_names import ClassListFinder
from trainers._datasets.description import Description
from trainers._datasets.findings import ODD_LABELS, FaultCounter, FaultKind, Findings, Unusable
from trainers._datasets.inspection import ImageInfo
from trainers._datasets.long_rows import MALFORMED, PolygonAudit, Row, explain, has_keypoints
from trainers._io.errors import bad_input
from trainers._io.paths import Place

# A box may overhang its image by this fraction, as some tools allow. Overhang from rounding is not even reported.
_OVERHANG = 0.5
_ROUNDING_PIXELS, _ROUNDING_SHARE = 2, 0.02
_DECIMAL_COMMA = re.compile(r"[-+0-9]+(,[0-9]+)?([\s;]+[-+0-9]+(,[-+0-9eE]+)?){4,}")

_COMMA = FaultKind("has a decimal comma", "Write decimal points, and set the labelling tool's locale to English")
_NOT_FINITE = FaultKind("holds NaN or infinity", "Convert the labels again; an image's size may have been 0")
_NOT_FRACTIONS = FaultKind(
    "has a coordinate outside 0 to 1", "If these are pixels, divide by the image's width and height"
)
_FLAT = FaultKind("has no area", "Correct or remove it", "such a box is never learned or found")
_INVERTED = FaultKind("has a negative width or height", "Give the left and top edges first")
_OUTSIDE = FaultKind("lies mostly outside its image", "Check the image's size and the order of the numbers")
_NOT_PIXELS = FaultKind(
    "lies within the image's first pixel", "If these are fractions, multiply by the width and height"
)
_CLIPPED = FaultKind(
    "reaches beyond its image", "Check the image's size and the order of the numbers", "these are clipped"
)
_OVERHANGING = FaultKind("reaches beyond its image", "Check that it is centre and size, not corners", "these are kept")
_REPEATED = FaultKind(
    "repeats a label of its image",
    "Remove it",
    "Ultralytics' models leave these out, and for a cfg each is one more object to find",
)
_OTHER_KEYPOINTS = FaultKind("does not fit kpt_shape", "Write 'class cx cy w h' and the keypoints, or remove kpt_shape")
# If more than this share of the boxes reach beyond their image, the rows may be corners and not centre and size.
_OVERHANGING_CORNERS_SHARE = 0.25


class Classes:
    """Maps class names to numbers. If no names were given, they are numbered as they appear, and sorted later."""

    def __init__(self, names: Sequence[str] | None, finder: ClassListFinder) -> None:
        self._finder = None if names else finder
        self._take(names)

    def _take(self, names: Sequence[str] | None) -> None:
        self.are_given = names is not None
        self.are_final = self.are_given
        self.names = list(names or ())
        self._numbers = {class_key(name): index for index, name in reversed(list(enumerate(self.names)))}

    def require_names(self, path: str, line: int) -> None:
        """Raises if a label file uses class numbers, and neither the dataset nor a class list near it gives names."""
        if self._finder and (names := self._finder.names_for(path)) and not self.names:
            self._take(names)
        if not self.are_given:
            remedy = "Add 'names' to a data.yaml or .data file, or put a classes.txt into the dataset's folder"
            raise bad_input(path, line, "numbers a class, and the dataset has no class names", remedy)

    def number(self, name: str) -> int:
        if name not in self._numbers:
            if self.are_final:
                raise Unusable(
                    FaultKind(f"names the class '{name[:60]}', which the dataset lacks", "Add it to 'names'")
                )
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]


class BoxReader:
    """Converts one split's labels to flat lists of five numbers per box, and counts the unusable ones as faults."""

    def __init__(self, classes: Classes, description: Description, faults: FaultCounter, findings: Findings) -> None:
        self._classes, self._faults, self._findings = classes, faults, findings
        self._keypoint_numbers = description.keypoint_numbers
        self._audit = None if description.has_polygons else PolygonAudit()
        self.labels = faults.lost
        self._could_be_corners = True
        self._first_overhanging: Place | None = None

    def conclude(self) -> list[str]:
        """Raises if the split's rows, taken together, look like another format. Otherwise returns any warnings."""
        overhanging = self._faults.counts[_OVERHANGING]
        if (
            self._first_overhanging
            and self._could_be_corners
            and overhanging > _OVERHANGING_CORNERS_SHARE * self.labels
        ):
            cause = (
                f"looks like the corners x1 y1 x2 y2: in all {self.labels:,} labels the last two numbers exceed the "
                f"two before, and as centre and size {overhanging:,} would reach beyond their image"
            )
            raise bad_input(*self._first_overhanging, cause, "Write 'class cx cy w h'")
        return self._audit.conclude(self.labels) if self._audit else []

    def of_text(self, text: str, path: str) -> list[float]:
        boxes, seen = list[float](), set[tuple[float, ...]]()
        for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            if not (words := line.split()):
                continue
            if "#" in line:
                self._findings.gaps.add(ODD_LABELS)
                if not (words := line.partition("#")[0].split()):
                    continue
            if not boxes:
                self._classes.require_names(path, number)
            self.labels += 1
            try:
                boxes += self._of_words(words, path, number)
            except Unusable as fault:
                self._faults.add(fault.kind, Place(path, number), fault.cause)
            else:
                _, x, y, width, height = label = tuple(boxes[-5:])
                if label in seen:
                    self._faults.add(_REPEATED, Place(path, number))
                seen.add(label)
                if width < x or height < y:
                    self._could_be_corners = False
                if not (width and height):
                    self._faults.add(_FLAT, Place(path, number))
                elif max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _ROUNDING_SHARE:
                    self._faults.add(_OVERHANGING, Place(path, number))
                    self._first_overhanging = self._first_overhanging or Place(path, number)
        return boxes

    def _of_words(self, words: list[str], path: str, line: int) -> list[float]:
        try:
            values = list(map(float, words))
        except ValueError:
            values = _parse_delimited(" ".join(words))
        if len(words) != 5 or not words[0].isdigit() or words[1][-1] in ",;":
            self._findings.gaps.add(ODD_LABELS)
        if not math.isfinite(sum(values)):
            raise Unusable(_NOT_FINITE)
        if len(values) != 5:
            values = self._of_long_row(Row(words, values, Place(path, line)))
        label, x, y, width, height = values
        count = len(self._classes.names)
        if not (0 <= label < count and label.is_integer()):
            raise Unusable(
                FaultKind("names a class that the dataset lacks", f"Number the classes from 0 to {count - 1}")
            )
        if min(values) < 0 or max(x, y, width, height) > 1 + _OVERHANG or max(x - width / 2, y - height / 2) > 1:
            raise Unusable(_NOT_FRACTIONS)
        return values

    def _of_long_row(self, row: Row) -> list[float]:
        """Returns the class and box of a polygon, or of a box with keypoints. Raises for any other row."""
        values, count = row.values, len(row.values)
        if count > 5 and self._keypoint_numbers is not None:
            if count == 5 + self._keypoint_numbers or has_keypoints(row):
                return list(values[:5])
            self._findings.reinterpreted.add("leaves out the labels that do not fit kpt_shape")
            cause = f"has {count} numbers, and kpt_shape needs {5 + self._keypoint_numbers}"
            raise Unusable(_OTHER_KEYPOINTS, cause=cause)
        if count < 7 or count % 2 == 0:
            what = f"it has {count} number{'s' * (count > 1)}" if count else f"it reads '{' '.join(row.words)[:60]}'"
            raise (count > 5 and explain(row)) or Unusable(MALFORMED, cause=f"{MALFORMED.cause}: {what}")
        xs, ys = values[1::2], values[2::2]
        edges = min(xs), min(ys), max(xs), max(ys)
        if min(edges) < -_OVERHANG or max(edges) > 1 + _OVERHANG:
            raise explain(row) or Unusable(_NOT_FRACTIONS)
        if self._audit:
            self._audit.add(row)
        return [values[0], *_clipped(*edges)]

    def of_annotation(self, annotation: Annotation, info: ImageInfo) -> list[float]:
        width, height = annotation.size or (info.width, info.height)
        boxes, seen = list[float](), set[tuple[float, ...]]()
        self.labels += len(annotation.objects)
        for obj in annotation.objects:
            try:
                if isinstance(obj.edges, FaultKind):
                    raise Unusable(obj.edges)
                box, suspicion = _in_fractions(obj.edges, width, height)
                boxes += (label := (self._classes.number(obj.name), *box))
                suspicion = _REPEATED if label in seen else suspicion
                seen.add(label)
            except Unusable as fault:
                suspicion = fault.kind
            if suspicion:
                self._faults.add(suspicion, annotation.place(obj))
        return boxes


def _parse_delimited(line: str) -> list[float]:
    """Parses a row whose numbers are separated by commas or semicolons. Returns no numbers if that fails."""
    if "," in line and _DECIMAL_COMMA.fullmatch(line):
        raise Unusable(_COMMA)
    try:
        # In a row without a decimal point, any comma could be a decimal comma.
        return [float(word) for word in re.split(r"[ ,;]+", line.rstrip(",;"))] if "." in line else []
    except ValueError:
        return []


def _in_fractions(edges: Sequence[float], width: float, height: float) -> tuple[list[float], FaultKind | None]:
    """Converts edges in pixels to a centre and size in fractions of the image. Also returns a fault to warn of."""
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

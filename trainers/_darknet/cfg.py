"""The syntax of a cfg: sections of typed values."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from trainers import _limits as limits
from trainers._errors import InputError, bad_input, located
from trainers._files import read_text, split_lines

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}
_INTEGER = re.compile(r"([+-]?[0-9]{1,10})(\.0*)?")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
# A `;` or `//` after a value starts a comment, unless numbers alone follow: that is a list with the wrong separator.
_OTHER_COMMENT = re.compile(r"^([ \t]*[\[\w][^#;/\r\n]*)(?:;|//)(?![ \t]*[-.0-9][-.,;0-9 \t]*(?:#|\r?$))")


class NotANumber(InputError):
    """No Darknet would read the value as it is meant."""


@dataclass(frozen=True)
class Entry:
    value: str
    line: int


@dataclass
class Section:
    path: Path
    kind: str
    line: int
    warnings: list[str]
    """The whole file's list."""
    entries: dict[str, Entry] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    """The keys that a reader looked for, so that all others can be reported."""

    def line_of(self, key: str | None) -> int:
        return self.entries[key].line if key in self.entries else self.line

    def error(self, key: str | None, cause: str, remedy: str) -> InputError:
        return bad_input(self.path, self.line_of(key), cause, remedy)

    def warn(self, key: str | None, text: str) -> None:
        self.warnings.append(located(self.path, self.line_of(key), text))

    def word(self, key: str, default: str | None = None) -> str:
        """Here and below, a key without a default is required."""
        self.asked.add(key)
        if key in self.entries:
            return self.entries[key].value
        if default is None:
            remedy = f"Add a line {key}=VALUE, with the key in lower case"
            raise self.error(key, f"[{self.kind}] has no '{key}'", remedy)
        return default

    def integer(self, key: str, default: int | None = None, *, low: int = 0, high: float = math.inf) -> int:
        value = self._integer(key, self.word(key, None if default is None else str(default)))
        self._check_range(key, value, low, high)
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.integer(key, int(default)) != 0

    def number(self, key: str, default: float, *, low: float = 0, high: float = math.inf) -> float:
        self.asked.add(key)
        if key not in self.entries:
            return default
        value = self._number(key, self.word(key))
        self._check_range(key, value, low, high)
        return value

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(self._integer(key, item) for item in self.word(key).rstrip(",").split(","))

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(self._number(key, item) for item in self.word(key).rstrip(",").split(","))

    def _integer(self, key: str, text: str) -> int:
        if match := _INTEGER.fullmatch(text):
            return int(match[1])
        cause = f"{key} must be a whole number, not '{text[:60]}'"
        raise NotANumber(self.error(key, cause, "Write it in digits alone"))

    def _number(self, key: str, text: str) -> float:
        if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            return float(text)
        remedy = "Write a plain decimal with a point, such as 0.001"
        if "," in text and _NUMBER.fullmatch(pointed := text.replace(",", ".")):
            remedy = f"Darknet stops reading at a decimal comma: write {pointed[:60]}"
        raise NotANumber(self.error(key, f"{key} must be a number, not '{text[:60]}'", remedy))

    def _check_range(self, key: str, value: float, low: float, high: float) -> None:
        if not low <= value <= high:
            allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise self.error(key, f"{key}={value:g} is out of range", f"Make it {allowed}")


@dataclass(frozen=True)
class Cfg:
    path: Path
    text: str
    net: Section
    layers: tuple[Section, ...]
    warnings: list[str]
    other_comments: tuple[int, ...] = ()
    """The lines whose trailing comment began with ; or //, and begins with # in `text`."""


def read_cfg(path: Path) -> Cfg:
    if path.suffix in (".yaml", ".yml", ".pt"):
        remedy = "Sweep such a model with trainer: ultralytics, and score or export it with `yolo`"
        raise bad_input(path, None, "is not a Darknet cfg, which is what is needed here", remedy)
    warnings: list[str] = []
    cfg = parse_cfg(read_text(path, limits.CFG_BYTES, warnings), path)
    cfg.warnings.extend(warnings)
    return cfg


def parse_cfg(text: str, path: Path) -> Cfg:
    sections: list[Section] = []
    warnings: list[str] = []
    # With one kind of trailing comment, whatever edits the text has only that to mind.
    written = split_lines(text)
    lines = [_OTHER_COMMENT.sub(r"\1#", line) for line in written]
    others = tuple(number for number, line in enumerate(written, 1) if line != lines[number - 1])
    for number, raw in enumerate(lines, 1):
        # Darknet deletes white space everywhere, even inside a value.
        line = "".join(raw.partition("#")[0].split())
        if not line or line.startswith(";"):
            continue
        if line.startswith("[") and line.endswith("]"):
            if len(sections) > limits.LAYERS:
                cause = f"has more layers than the limit of {limits.LAYERS:,}"
                raise bad_input(path, number, cause, "Use a smaller network")
            sections.append(Section(path, _ALIASES.get(line[1:-1], line[1:-1]), number, warnings))
            continue
        key, equals, value = line.partition("=")
        if not (equals and key and sections):
            expected = "key=value or a [section]" if sections else "[net]"
            cause = f"expected {expected}, not '{raw.strip()[:60]}'"
            raise bad_input(path, number, cause, "Correct the line, or start it with # if it is a comment")
        first = sections[-1].entries.setdefault(key, Entry(value, number))
        if first.line != number:
            warning = f"{key} is already set on line {first.line}; as in Darknet, the first value counts"
            warnings.append(located(path, number, warning))
    if not sections or sections[0].kind != "net":
        start = sections[0].line if sections else None
        raise bad_input(path, start, "does not start with [net]", "Give a Darknet network cfg")
    return Cfg(path, "".join(lines), sections[0], tuple(sections[1:]), warnings, others)

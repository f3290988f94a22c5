"""Reads and writes a recording: a folder with `task.json`, `curves.jsonl` and `timings.jsonl`."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.large_batch.table import Row, read_rows
from search._policy.space import Candidate
from trainers._api.settings import SETTINGS, Optimizer, Settings

CURVES = Path(__file__).parent / "curves"
DEVELOPMENT, HELD_OUT = "plain", "residual"


class Point(NamedTuple):
    """What decides a training's score, apart from its seed. One curve stands for all the layouts of its batch."""

    global_batch: int
    lr_factor: float
    settings: Settings

    @classmethod
    def of(cls, candidate: Candidate) -> Self:
        return cls(candidate.layout.global_batch, candidate.lr_factor, candidate.settings)

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(row["global_batch"], row["lr_factor"], Settings(**{x: row[x] for x in SETTINGS if x in row}))

    @property
    def row(self) -> Row:
        """The point as JSON, without the settings that are the recipe's."""
        changed = {x: value for x in SETTINGS if (value := getattr(self.settings, x)) != getattr(Settings, x)}
        return {"global_batch": self.global_batch, "lr_factor": self.lr_factor, **changed}


class Share(NamedTuple):
    """One GPU's part of an update, which is what a timing measures."""

    global_batch: int
    subdivisions: int
    optimizer: Optimizer = "recipe"


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a replay must know besides the measurements. With it, the replay needs no dataset."""

    cfg: str
    """The cfg's path from the recording's folder."""
    data: str
    """The dataset's name."""
    classes: int
    evaluations: int
    """The evaluations of a whole training, which depend on the dataset's size."""
    micro_batch: int | None
    """The most images in a pass of the curves' runs. None if each update was one pass."""
    max_map_drop: float
    linear_warmup: bool = True
    """False if all the curves start as the recipe does, without the head prior and the linear warm-up."""
    points: tuple[Point, ...] = ()
    """The points that a search may try."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / "task.json").is_file():
            raise SystemExit(f"{path} is missing. Name a folder that `python -m benchmarks.search.record` has written")
        fields = json.loads(path.read_text())
        if not (cfg := folder / fields["cfg"]).is_file():
            raise SystemExit(f"{cfg} is missing. Copy the cfg there that the curves were recorded with")
        return cls(**fields | {"points": tuple(map(Point.from_row, fields["points"]))})

    def write(self, folder: Path) -> None:
        fields: dict[str, Any] = asdict(self) | {"points": [point.row for point in self.points]}
        (folder / "task.json").write_text(json.dumps(fields) + "\n")


Curves = dict[Point, dict[int, Row]]
"""The row of each point and seed."""


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder, self.task = folder, Task.read(folder)
        self.curves: Curves = defaultdict(dict)
        for row in read_rows(folder / "curves.jsonl"):
            if row.get("subdivisions", 1) == 1:  # The others show what the micro-batch changes, and are not replayed.
                self.curves[Point.from_row(row)][row["seed"]] = row
        rows = read_rows(folder / "timings.jsonl")
        self.timings = {Share(**{key: row[key] for key in Share._fields if key in row}): row for row in rows}

    def add_curve(self, point: Point, seed: int, measured: Row) -> None:
        self.curves[point][seed] = self._append("curves.jsonl", point.row | {"seed": seed} | measured)

    def add_timing(self, share: Share, measured: Row) -> None:
        self.timings[share] = self._append("timings.jsonl", share._asdict() | measured)

    def _append(self, name: str, row: Row) -> Row:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(row) + "\n")
        return row


def final_map50(row: Row) -> float:
    """A run that diverged counts as 0."""
    return 0 if row["diverged"] else float(row["map50"][-1][1])

"""Builds the product's plan for a recording's task, on a machine with eight GPUs."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.search.recording import Task
from search._core.hardware import Hardware, Node
from search._plan.build import make_plan
from search._plan.inputs import read_inputs
from search._plan.plan import Plan
from trainers._datasets.demo import demo_dataset

GPUS, SUBDIVISIONS = (1, 2, 4, 8), (1, 2)


def plan_of(task: Task, folder: Path, optimize: str = "time") -> Plan:
    """Returns the plan of a sweep over the task's points, with an ample budget. Without points, it is the default."""
    search: dict[str, Any] = {"gpus": GPUS, "subdivisions": SUBDIVISIONS}
    if task.points:
        rates = [point.lr_factor for point in task.points]
        search["global_batch"] = sorted({point.global_batch for point in task.points})
        search["lr_factor"] = {"low": min(rates), "high": max(rates)}
    with TemporaryDirectory() as scratch:
        sweep = {
            "cfg": str((folder / task.cfg).resolve()),
            "data": str(_stand_in(Path(scratch), task.classes)),
            "search": search,
            "goal": {"optimize": optimize, "max_map_drop": task.max_map_drop},
            "budget": {"trainings": 1000, "confirm_seeds": 2},
        }
        (path := Path(scratch, "sweep.yaml")).write_text(json.dumps(sweep))
        inputs = read_inputs(path)
        inputs = replace(inputs, trainer=replace(inputs.trainer, evaluations=task.evaluations))
        plan = make_plan(inputs, Hardware((Node(64, max(GPUS)),)))
    if not task.points:
        return plan
    settings = [point.settings for point in task.points]
    space = replace(
        plan.space,
        optimizers=tuple(dict.fromkeys(each.optimizer for each in settings)),
        lengths=_longest_first([each.length_factor for each in settings]),
        start=plan.space.start if task.linear_warmup else None,
    )
    return replace(plan, space=space)


def _longest_first(lengths: Sequence[float]) -> tuple[float, ...]:
    return tuple(sorted(set(lengths), reverse=True))


def _stand_in(folder: Path, classes: int) -> Path:
    """Writes a dataset with this many classes, which is never trained on, and returns its data file."""
    for split, image in zip(("train", "valid"), sorted(demo_dataset().parent.rglob("*.jpg"))[:2], strict=True):
        (folder / f"{split}-image.jpg").write_bytes(image.read_bytes())
        (folder / f"{split}-image.txt").write_text("0 0.5 0.5 0.5 0.5\n")
        (folder / f"{split}.txt").write_text(f"{split}-image.jpg\n")
    (folder / "names.txt").write_text("".join(f"class{index}\n" for index in range(classes)))
    (data := folder / "stand-in.data").write_text(
        f"classes={classes}\ntrain=train.txt\nvalid=valid.txt\nnames=names.txt\n"
    )
    return data

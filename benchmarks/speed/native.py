"""Times the native trainer by its profile, or in a real trial."""

import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.model_recipe import trainer_of
from benchmarks.speed import WINDOWS
from benchmarks.speed.turns import Figures, Results
from trainers._api.distributed import Group
from trainers._api.messages import Execution, Layout, Precision, Progress, Started, TrialSpec
from trainers._darknet.cfg import read_cfg
from trainers._darknet.project import read_project
from trainers._datasets.dataset import Split
from trainers._engine.loop import train
from trainers._engine.profile import profile
from trainers._loader import augment_gpu
from trainers._ultralytics.project import AnyProject

_CONDITIONS = (
    "device_name",
    "precision",
    "execution",
    "fused_layers",
    "decoding",
    "fallbacks",
    "cached_share",
    "card_cache_mib",
)


@dataclass(frozen=True)
class Case:
    cfg: Path
    data: Path
    subdivisions: int = 1
    execution: Execution = "compiled"
    precision: Precision = "auto"
    cores: int | None = None
    """The number of cores to which the whole process is confined."""
    images: int | None = None
    """The training list is repeated to this length, and a real trial trains for as many images."""
    distinct: int | None = None
    """With `images`, the training list gets this length instead."""
    seconds: float = math.inf
    """With `images`, the trial is cut short once it has trained for so long."""
    cache_bytes: int | None = None
    gpu_cache: bool = True
    """If false, the images stay off the GPU even if they fit."""
    recipe: Mapping[str, Any] | None = None
    """If `cfg` is an Ultralytics model, its training arguments."""


@contextmanager
def only_rank() -> Iterator[Group]:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    logging.basicConfig()
    logging.getLogger("trainers").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        group = Group.join(Path(folder, "rendezvous"), 0, 1, device)
        try:
            yield group
        finally:
            group.leave()


def series(cases: Mapping[str, Case], wait_for_turn: Callable[[], None]) -> Results:
    """A `Job`, once it has its cases. The later ones reuse the first one's compiled code."""
    everywhere, share_of_gpu = sorted(os.sched_getaffinity(0)), augment_gpu._MOST_SHARE_OF_GPU
    with only_rank() as group:
        for number, (name, case) in enumerate(cases.items()):
            for thread in psutil.Process().threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, everywhere[: case.cores])
            augment_gpu._MOST_SHARE_OF_GPU = share_of_gpu * case.gpu_cache
            if not case.gpu_cache:
                augment_gpu.release_gpu_cache()
            project, spec = trial_of(case)
            began = time.perf_counter()
            reports = (train if case.images else profile)(project, spec, group)
            started = next(report for report in reports if isinstance(report, Started))
            figures = {"start_up_s": time.perf_counter() - began, "cores": spec.cpus} | {
                key: getattr(started, key) for key in _CONDITIONS
            }
            if not number:
                wait_for_turn()
            figures |= _of_trial(reports, spec, case.seconds) if case.images else vars(list(reports)[-1])
            yield name, figures
            reports.close()


@cache
def _read(cfg: Path, data: Path, recipe: str) -> Any:
    """Returns a cfg's project, or with a `recipe` in JSON a model's trainer. A series reads its dataset only once."""
    if arguments := json.loads(recipe):
        return trainer_of("native", str(cfg), data, **arguments)
    return read_project(read_cfg(cfg), data, None)


def trial_of(case: Case) -> tuple[AnyProject, TrialSpec]:
    read = _read(case.cfg, case.data, json.dumps(case.recipe))
    if case.recipe:
        trainer = read
        project, layout = trainer.project, Layout(1, case.recipe["batch"], case.subdivisions)
        schedule = trainer.snapped(trainer.resized(case.images) if case.images else trainer.schedule, layout)
    else:
        project = read
        layout, whole = Layout(1, project.recipe.batch, case.subdivisions), project.recipe.schedule
        schedule = whole.resized(case.images or whole.images).snapped(layout.global_batch)
    if case.images:
        split = project.dataset.train
        rows = [
            (split.images[n % len(split)], split.boxes_of(n % len(split))) for n in range(case.distinct or case.images)
        ]
        project = replace(project, dataset=replace(project.dataset, train=Split.of(rows)))
    return project, TrialSpec(
        layout=layout,
        learning_rate=1e-5,
        schedule=schedule,
        precision=case.precision,
        execution=case.execution,
        cpus=len(os.sched_getaffinity(0)),
        cache_bytes=case.cache_bytes,
    )


def _of_trial(reports: Iterator[Any], spec: TrialSpec, seconds: float) -> Figures:
    """Returns a real trial's speed in five consecutive windows, and the resident memory at the end of each."""
    progress = (report for report in reports if isinstance(report, Progress) and report.images_per_s)
    training = takewhile(lambda report: report.images_seen < spec.schedule.images, progress)
    seen = []
    for report in training:
        seen.append((report, psutil.Process().memory_info().rss / 2**20))
        if len(seen) > WINDOWS and report.train_s - seen[0][0].train_s >= seconds:
            break
    marks = [seen[(len(seen) - 1) * window // WINDOWS] for window in range(WINDOWS + 1)]
    return {
        "images_per_s": [
            (end.images_seen - start.images_seen) / (end.train_s - start.train_s)
            for (start, _), (end, _) in pairwise(marks)
        ],
        "resident_mib": [resident for _, resident in marks[1:]],
        "peak_memory_mib": seen[-1][0].peak_memory_mib,
        "data_wait_share": seen[-1][0].data_wait_share,
    }

"""Turns a run into a trial of the native trainer, by the rules that the search uses."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.native import only_rank
from search._plan.inputs import read_inputs
from trainers._api.messages import Execution, Layout, TrialSpec
from trainers._api.settings import RULES, Optimizer, Settings
from trainers._api.trainer import Trainer, WorkerContext

METHODS: dict[str, Optimizer] = {"plain": "recipe", "sgd": "recipe", "adamw": "adamw", "muon": "muon"}
"""`plain` is the recipe under the linear rule. The others start with the head prior and a linear warm-up."""


class Run(NamedTuple):
    method: str
    global_batch: int
    lr_factor: float = 1
    seed: int = 0


@dataclass(frozen=True)
class Bench:
    trainer: Trainer
    context: WorkerContext
    micro_batch: int
    execution: Execution

    @property
    def cpus(self) -> int:
        return len(os.sched_getaffinity(0))

    def layout(self, global_batch: int) -> Layout:
        """Returns the layout on one device. By accumulation it learns what it would on one GPU per micro-batch."""
        return Layout(1, global_batch, max(1, global_batch // self.micro_batch))

    def spec(self, run: Run, images: int) -> TrialSpec:
        trainer, optimizer, batch = self.trainer, METHODS[run.method], run.global_batch
        layout, settings = self.layout(batch), Settings()
        if run.method != "plain":
            updates = RULES[optimizer].warmup(batch, images, trainer.resized(images).warmup)
            settings = Settings(optimizer=optimizer, warmup_updates=updates, head_prior=trainer.lacks_head_biases)
        return TrialSpec(
            layout=layout,
            learning_rate=trainer.baseline(1).scaled_rate(batch, run.lr_factor, optimizer),
            schedule=trainer.snapped(trainer.schedule_with(settings, layout, images), layout),
            settings=settings,
            seed=run.seed,
            execution=self.execution,
            cpus=self.cpus,
        )


@contextmanager
def bench_of(cfg: Path, data: Path, weights: Path | None, micro_batch: int, execution: Execution) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder, only_rank() as group:
        paths = {"cfg": cfg, "data": data, "weights": weights}
        sweep = Path(folder, "sweep.yaml")
        sweep.write_text(json.dumps({key: str(path.absolute()) for key, path in paths.items() if path}))
        yield Bench(read_inputs(sweep).trainer, WorkerContext((), Path(folder), group), micro_batch, execution)

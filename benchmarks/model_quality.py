"""Trains one recipe for an Ultralytics model in the native trainer and in Ultralytics, and scores each with both.

    python -m benchmarks.model_quality yolo26n.yaml data.yaml imgsz=320 epochs=100 [--seeds 0 1 2]

It uses the first GPU if there is one. A row's time is that of training alone, without start-up and validation.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.model_recipe import trainer_of
from benchmarks.speed.native import only_rank
from benchmarks.training_arguments import key_and_value
from trainers._api.messages import Evaluated, Finished, Progress, TrialSpec
from trainers._api.trainer import Trainer, WorkerContext
from trainers._monitor.cuda import gpu_uuid

_TRAINERS = ("native", "ultralytics")


def spec_of(trainer: Trainer, seed: int) -> TrialSpec:
    baseline, cpus = trainer.baseline(1), len(os.sched_getaffinity(0))
    schedule = trainer.snapped(trainer.schedule, baseline.layout)
    return TrialSpec(
        layout=baseline.layout, learning_rate=baseline.learning_rate, schedule=schedule, seed=seed, cpus=cpus
    )


def figures_of(trainer: Trainer, scorers: list[Trainer], context: WorkerContext, seed: int) -> Iterator[float]:
    """Yields the seconds of one training, and then each scorer's mAP@0.5 and mAP@0.5:0.95 of its weights."""
    spec = replace(spec_of(trainer, seed), execution="graphed" if context.gpus else "eager")
    *reports, last = trainer.train(spec, context)
    assert isinstance(last, Finished), last
    yield max(report.train_s for report in reports if isinstance(report, Progress))
    for scorer in scorers:
        *_, evaluated = scorer.score(spec_of(scorer, seed), context, last.weights)
        assert isinstance(evaluated, Evaluated)
        yield from (evaluated.score.map50, evaluated.score.map50_95)


def show(name: str, seed: Any, figures: list[float]) -> None:
    print(name, seed, f"{figures[0]:.1f}", *(f"{value:.4f}" for value in figures[1:]), sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("recipe", nargs="*", type=key_and_value, metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trainers", nargs="+", choices=_TRAINERS, default=_TRAINERS)
    given = parser.parse_args()
    recipe = dict(given.recipe)
    trainers = {name: trainer_of(name, given.model, given.data, val=False, **recipe) for name in _TRAINERS}
    columns = (f"{metric} by {name}" for name in _TRAINERS for metric in ("mAP@0.5", "mAP@0.5:0.95"))
    print("trainer", "seed", "seconds", *columns, sep="\t")
    with only_rank() as group, tempfile.TemporaryDirectory() as scratch:
        context = WorkerContext((gpu_uuid(0),) if group.device.type == "cuda" else (), Path(scratch), group)
        for name in given.trainers:
            rows = []
            for seed in given.seeds:
                rows.append(list(figures_of(trainers[name], [*trainers.values()], context, seed)))
                show(name, seed, rows[-1])
            show(name, "mean", [fmean(column) for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    main()

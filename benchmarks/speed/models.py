"""Times Ultralytics' models in the native trainer, in plain PyTorch and in Ultralytics, on one GPU and in one run.

python -m benchmarks.speed.models data.yaml [--models yolo26n.yaml yolo11s.yaml] [--batches 16 64] [--imgsz 640]

Both trainers use AdamW and the default augmentation, and Ultralytics has its images in RAM. All get ready side by side,
so time one model at a time unless the GPU and the host each have well over 100 GB.
"""

import argparse
import os
from collections.abc import Collection, Iterator
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.speed import ultralytics
from benchmarks.speed.__main__ import show
from benchmarks.speed.ceiling import ceiling
from benchmarks.speed.native import Case, series
from benchmarks.speed.turns import Job, in_turns
from trainers._api.messages import Execution

_SETTINGS = {
    "defaults": {"workers": 8, "deterministic": True},
    "best": {"workers": os.cpu_count(), "compile": True, "amp": "bf16"},
}
PEERS = ("ceiling", *_SETTINGS)


def jobs_of(
    data: Path, model: str, batch: int, size: int, execution: Execution, peers: Collection[str]
) -> Iterator[Job]:
    recipe = {"imgsz": size, "batch": batch, "nbs": batch, "optimizer": "AdamW", "lr0": 0.001}
    name = f"{model}, batch {batch}"
    yield partial(series, {name: Case(Path(model), data, execution=execution, recipe=recipe)})
    if "ceiling" in peers:
        yield partial(ceiling, f"{name}, plain compiled network", Case(Path(model), data, recipe=recipe))
    for peer in filter(peers.__contains__, _SETTINGS):
        options = {"model": model, "batch": batch, "size": size, **_SETTINGS[peer]}
        yield partial(ultralytics.speed, f"{name}, Ultralytics' {peer}", data, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["yolo26n.yaml", "yolo11s.yaml"])
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--execution", choices=("eager", "graphed", "compiled"), default="compiled")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    pairs, rest = product(given.models, given.batches), (given.imgsz, given.execution, given.peers)
    for name, figures in in_turns([job for pair in pairs for job in jobs_of(given.data, *pair, *rest)]):
        show(name, figures)


if __name__ == "__main__":
    main()

"""Measures mAP against the batch for each optimizer, and what Muon costs in speed, in one process on one device.

python -m benchmarks.large_batch quality CFG DATA OUT plain:64 muon:512 muon:512:2 --seeds 0 1 2 --seconds 500
python -m benchmarks.large_batch table OUT
python -m benchmarks.large_batch speed CFG DATA
python -m benchmarks.large_batch darknet CFG DATA BINARY

A run is METHOD:BATCH or METHOD:BATCH:LR_FACTOR. The method `plain` is the recipe under the linear rule. `sgd`, `adamw`
and `muon` get the search's head prior and linear warm-up. All runs train with one seed before any gets the next. Each
appends a line to OUT. Runs that are already there are skipped, so a recording can be resumed.
"""

import argparse
import math
import time
from pathlib import Path

from benchmarks.large_batch.bench import METHODS, Run, bench_of
from benchmarks.large_batch.darknet import train_in_darknet
from benchmarks.large_batch.quality import record
from benchmarks.large_batch.speed import compare
from benchmarks.large_batch.table import read_rows, tables
from trainers._api.messages import EXECUTIONS


def run_of(text: str) -> Run:
    method, _, rest = text.partition(":")
    batch, _, factor = rest.partition(":")
    if method not in METHODS or not batch.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not METHOD:BATCH with one of {', '.join(METHODS)}")
    return Run(method, int(batch), float(factor or 1))


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    quality, table, speed, darknet = (modes.add_parser(name) for name in ("quality", "table", "speed", "darknet"))
    for mode in (quality, speed, darknet):
        mode.add_argument("cfg", type=Path)
        mode.add_argument("data", type=Path)
        mode.add_argument("--weights", type=Path)
        mode.add_argument("--micro-batch", type=int, default=64)
        mode.add_argument("--execution", choices=EXECUTIONS, default="graphed")
    for mode in (quality, table):
        mode.add_argument("out", type=Path)
    quality.add_argument("runs", type=run_of, nargs="+")
    quality.add_argument("--seeds", type=int, nargs="+", default=[0])
    quality.add_argument("--images", type=int, help="the length of each run; the recipe's by default")
    quality.add_argument("--seconds", type=float, default=math.inf, help="stop training after this long")
    speed.add_argument("--batches", type=int, nargs="+", default=[64, 256])
    darknet.add_argument("binary", type=Path, help="a GPU build of AlexeyAB/darknet")
    darknet.add_argument("--batches", type=int, nargs="+", default=[256])
    given = parser.parse_args()
    for batch in (
        [run.global_batch for run in given.runs] if given.mode == "quality" else vars(given).get("batches", ())
    ):
        if batch < 1 or batch % min(batch, given.micro_batch):
            parser.error(f"the batch {batch} is not a positive multiple of the micro-batch {given.micro_batch}")
    return given


def main() -> None:
    given, began = parsed(), time.monotonic()
    if given.mode != "table":
        with bench_of(given.cfg, given.data, given.weights, given.micro_batch, given.execution) as bench:
            if given.mode == "speed":
                for batch in given.batches:
                    print(*compare(bench, batch), sep="\n", flush=True)
                return
            if given.mode == "darknet":
                for batch in given.batches:
                    score = train_in_darknet(bench, given.binary, given.data, batch)
                    print(f"Batch {batch} in Darknet: no NaN, mAP@0.5 {score:.3f}", flush=True)
                return
            task = {
                "cfg": given.cfg.name,
                "data": given.data.name,
                "weights": given.weights and given.weights.name,
                "images": given.images or bench.trainer.schedule.images,
                "micro_batch": given.micro_batch,
            }
            runs = [run._replace(seed=seed) for seed in given.seeds for run in given.runs]
            record(bench, runs, task, given.out, began + given.seconds)
    print(*tables(read_rows(given.out)), sep="\n")


if __name__ == "__main__":
    main()

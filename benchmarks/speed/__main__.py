"""Times the native trainer, plain PyTorch, Darknet and Ultralytics on one GPU, in one run.

python -m benchmarks.speed bccd.data CFGS [--darknet BINARY] [--ultralytics]

CFGS is a folder with Darknet's stock yolov4-tiny.cfg, yolov3-tiny.cfg and yolov4.cfg.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from benchmarks.speed import darknet, ultralytics
from benchmarks.speed.ceiling import ceiling
from benchmarks.speed.native import Case, series
from benchmarks.speed.turns import Figures, Job, Results, in_turns
from trainers._darknet.cfg import read_cfg
from trainers._darknet.editing import edited
from trainers._datasets.reading import read_dataset

NETWORKS = ("yolov4-tiny", "yolov3-tiny", "yolov4")
_DARKNET_S = 8


def adapted(stock: Path, classes: int, folder: Path) -> Path:
    """Writes a copy of a stock cfg for the dataset's classes, with batch 64 in one pass and a fixed input size."""
    cfg, layers = read_cfg(stock), {}
    for index, layer in enumerate(cfg.layers):
        if layer.kind == "yolo":
            layers[index] = {"classes": str(classes), "random": "0"}
            layers[index - 1] = {"filters": str(len(layer.integers("mask")) * (5 + classes))}
    (folder / stock.name).write_text(edited(cfg, {"batch": "64", "subdivisions": "1"}, layers, ""))
    return folder / stock.name


def jobs_of(network: str, cfg: Path, data: Path) -> Iterator[Job]:
    case = Case(cfg, data, subdivisions=8 if network == "yolov4" else 1)
    compiled, others = {network: case}, {f"{network}, graphed": replace(case, execution="graphed")}
    if network == "yolov4-tiny":
        compiled[f"{network}, micro-batch 16"] = replace(case, subdivisions=4)
        others[f"{network}, eager"] = replace(case, execution="eager")
        others[f"{network}, eager, fp32"] = replace(case, execution="eager", precision="fp32")
    # In one process, the others would inherit the cuDNN kernels that the compiled cases have benchmarked.
    yield from (partial(series, cases) for cases in (compiled, others))
    yield partial(ceiling, f"{network}, plain compiled network", case)


def darknet_speeds(binary: Path, cfg: Path, data: Path) -> Results:
    for name, half in (("Darknet, yolov4-tiny, TF32", False), ("Darknet, yolov4-tiny, FP16", True)):
        speeds = darknet.speed(binary, cfg, data, _DARKNET_S, half=half)
        yield name, {"images_per_s": speeds, "build": darknet.describe(binary)}


def show(name: str, figures: Figures) -> None:
    speeds = figures["images_per_s"]
    text = f"{name}: {median(speeds):,.0f} images/s ({min(speeds):,.0f} to {max(speeds):,.0f})"
    if alone := figures.get("network_only_images_per_s"):
        text += f", {median(speeds) / median(alone):.1%} of {median(alone):,.0f}"
    details = {key: value for key, value in figures.items() if not key.endswith("images_per_s")}
    print(text, json.dumps(details), sep="\n  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cfgs", type=Path)
    parser.add_argument("--darknet", type=Path, help="a GPU build of AlexeyAB/darknet")
    parser.add_argument("--ultralytics", action="store_true", help="also time the installed Ultralytics")
    parser.add_argument("--only", nargs="*", choices=NETWORKS, default=NETWORKS, help="our networks to time")
    arguments = parser.parse_args()
    classes = len(read_dataset(arguments.data).classes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cfgs = {name: adapted(arguments.cfgs / f"{name}.cfg", classes, folder) for name in NETWORKS}
        jobs = [job for name in arguments.only for job in jobs_of(name, cfgs[name], arguments.data)]
        if arguments.ultralytics:
            options = {"model": "yolov3-tiny.yaml", "batch": 64, "size": 416}
            jobs.append(partial(ultralytics.speed, "Ultralytics, yolov3-tiny", arguments.data, options))
        peers = darknet_speeds(arguments.darknet, cfgs["yolov4-tiny"], arguments.data) if arguments.darknet else ()
        for name, figures in chain(in_turns(jobs), peers):
            show(name, figures)


if __name__ == "__main__":
    main()

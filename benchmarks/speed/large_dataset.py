"""Times training on a dataset that exceeds the image cache, as a share of the speed on one that fits on the GPU.

    python -m benchmarks.speed.large_dataset FOLDER yolov4-tiny.cfg yolo26n.yaml

FOLDER gets 50,000 generated JPEGs, which take 5 GB and are used again by the next run. It also gets the image cache,
which takes up to 12 GB. Every case is a real trial, cut short after a few seconds. The reference repeats 2,000 of the
images. So does the case in the cache file, which keeps them off the GPU rather than fill a quarter of its memory.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import photos
from benchmarks.speed.__main__ import adapted, show
from benchmarks.speed.native import Case, series
from benchmarks.speed.turns import Figures, in_turns
from trainers._io.disk_cache import LIMIT_VARIABLE

_FEW_IMAGES = 2000
_ON_GPU, _IN_FILE, _BEYOND = "cached on the GPU", "cached in the file", "beyond the cache"


def cases_of(base: Case, cache_bytes: int, cores: list[int]) -> Iterator[tuple[str, Case]]:
    """Yields each case with where its images should lie. The first is the reference."""
    few = replace(base, distinct=min(_FEW_IMAGES, base.images // 4), cache_bytes=2**40)
    yield _ON_GPU if torch.cuda.is_available() else _IN_FILE, replace(few, cores=max(cores))
    yield from ((_BEYOND, replace(base, cache_bytes=cache_bytes, cores=count)) for count in cores)
    if torch.cuda.is_available():
        yield from ((_IN_FILE, replace(few, gpu_cache=False, cores=count)) for count in cores)


def where(figures: Figures) -> str:
    """Returns where a trial's images really lay."""
    return _ON_GPU if figures["card_cache_mib"] else _IN_FILE if figures["cached_share"] == 1 else _BEYOND


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="Darknet cfgs, and names of Ultralytics models")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=3, help="for how long each case is timed, at least")
    parser.add_argument("--cache-gib", type=float, default=4, help="the sweep file's cache")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--batch", type=int, default=64, help="for Ultralytics models. A cfg's is 64")
    parser.add_argument("--imgsz", type=int, default=640, help="for Ultralytics models")
    parser.add_argument("--execution", choices=("eager", "graphed", "compiled"), default="compiled")
    given = parser.parse_args()
    if max(given.cores) > (available := len(os.sched_getaffinity(0))):
        parser.error(f"--cores: this process may use only {available}")
    os.environ["XDG_CACHE_HOME"] = str(given.folder.absolute() / "cache")
    os.environ.setdefault(LIMIT_VARIABLE, "1024")  # The default would leave half of the disk unused.
    data, by_model, expected = photos.generate(given.folder, given.images), [], {}
    (cfgs := given.folder / "cfgs").mkdir(exist_ok=True)
    for model in given.models:
        base = Case(model, data, execution=given.execution, images=given.images, seconds=given.seconds)
        if model.suffix == ".cfg":
            base = replace(base, cfg=adapted(model, photos.CLASSES, cfgs))
        else:
            sizes = {"imgsz": given.imgsz, "batch": given.batch, "nbs": given.batch}
            base = replace(base, recipe=sizes | {"optimizer": "AdamW", "lr0": 0.001, "close_mosaic": 0})
        by_model.append({})
        for kind, case in cases_of(base, int(given.cache_gib * 2**30), given.cores):
            name = f"{model.stem}, {case.distinct or case.images:,} images {kind}, {case.cores} cores"
            by_model[-1][name], expected[name] = case, kind
    results = {}
    for name, figures in in_turns([partial(series, cases) for cases in by_model]):
        show(name, figures)
        results[name] = figures
    for reference, *others in by_model:
        print(f"\nAs a share of {reference}, on {results[reference]['device_name']}:")
        for name in others:
            print(f"  {name}: {median(results[name]['images_per_s']) / median(results[reference]['images_per_s']):.1%}")
    wrong = [name for name, figures in results.items() if where(figures) != expected[name]]
    for name in wrong:
        print(f"NOT VALID: in '{name}', the images were {where(results[name])}")
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())

"""Times training on a dataset that exceeds the image cache, as a share of the speed on one that fits on the GPU.

    python -m benchmarks.speed.large_dataset FOLDER yolov4-tiny.cfg yolo26n.yaml

FOLDER gets 50,000 generated JPEGs, which take 5 GB and are used again by the next run. It also gets the image cache,
which takes up to 12 GB. Every case is a real trial, cut short after a few seconds. The reference repeats 2,000 of the
images. So does the case in the cache file, which keeps them off the GPU rather than fill a quarter of its memory.

With `--prepare`, it only generates the JPEGs and fills the cache, which needs no GPU.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import photos
from benchmarks.speed.__main__ import adapted, show
from benchmarks.speed.native import Case, series, trial_of
from benchmarks.speed.turns import Figures, Job, Results, in_turns
from trainers._engine.models import loader_of
from trainers._io.disk_cache import LIMIT_VARIABLE

_FEW_IMAGES = 2000
_ON_GPU, _IN_FILE, _BEYOND = "cached on the GPU", "cached in the file", "beyond the cache"


def options_of() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="Darknet cfgs, and names of Ultralytics models")
    parser.add_argument("--prepare", action="store_true", help="time nothing")
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=2, help="for how long each case is timed, at least")
    parser.add_argument("--cache-gib", type=float, default=4, help="the sweep file's cache")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--batch", type=int, default=64, help="for Ultralytics models. A cfg's is 64")
    parser.add_argument("--imgsz", type=int, default=640, help="for Ultralytics models")
    parser.add_argument("--execution", choices=("eager", "graphed", "compiled"), default="compiled")
    given = parser.parse_args()
    if max(given.cores) > (available := len(os.sched_getaffinity(0))):
        parser.error(f"--cores: this process may use only {available}")
    return given


def jobs_of(given: argparse.Namespace) -> list[Job]:
    """Generates the JPEGs that are missing, and returns a job for each model."""
    data, jobs = photos.generate(given.folder, given.images), list[Job]()
    (cfgs := given.folder / "cfgs").mkdir(exist_ok=True)
    for model in given.models:
        base = Case(model, data, execution=given.execution, images=given.images, seconds=given.seconds)
        if model.suffix == ".cfg":
            base = replace(base, cfg=adapted(model, photos.CLASSES, cfgs))
        else:
            sizes = {"imgsz": given.imgsz, "batch": given.batch, "nbs": given.batch}
            base = replace(base, recipe=sizes | {"optimizer": "AdamW", "lr0": 0.001, "close_mosaic": 0})
        few = replace(base, distinct=_few(given), cache_bytes=2**40)
        by_kind = {
            _BEYOND: replace(base, cache_bytes=int(given.cache_gib * 2**30)),
            _IN_FILE: replace(few, gpu_cache=False),
            _ON_GPU: few,
        }
        cases = {name: replace(by_kind[kind], cores=cores) for name, kind, cores in _plan(given, model)}
        jobs.append(partial(_job, cases, given.folder.absolute() / "cache", given.prepare))
    return jobs


def print_shares(given: argparse.Namespace, results: Mapping[str, Figures]) -> bool:
    """Prints what share of its reference each case in `results` reached. Returns whether all cases are valid."""
    valid = True
    for model in given.models:
        plan = list(_plan(given, model))
        speeds, reference = {name: median(results[name]["images_per_s"]) for name, *_ in plan}, plan[1][0]
        print(f"\nAs a share of {reference}, on {results[reference]['device_name']}:")
        for name in (name for name in speeds if name != reference):
            print(f"  {name}: {speeds[name] / speeds[reference]:.1%}, decoded by {results[name]['decoding']}")
        for name, kind, _ in plan:
            if (found := where(results[name])) != kind:
                print(f"NOT VALID: in '{name}', the images were {found}")
                valid = False
    return valid


def where(figures: Figures) -> str:
    """Returns where a trial's images really lay."""
    return _ON_GPU if figures["card_cache_mib"] else _IN_FILE if figures["cached_share"] == 1 else _BEYOND


def _few(given: argparse.Namespace) -> int:
    return int(min(_FEW_IMAGES, given.images // 4))


def _plan(given: argparse.Namespace, model: Path) -> Iterator[tuple[str, str, int]]:
    """Yields each case's name, where its images should lie, and its cores. The second is the reference.

    The first is beyond the cache, so that the decoder starts up before the job's turn.
    """
    on_gpu, cores = torch.cuda.is_available(), sorted(set(given.cores), reverse=True)
    plan = [(kind, count) for kind in (_BEYOND, _IN_FILE)[: 1 + on_gpu] for count in cores]
    plan.insert(1, (_ON_GPU if on_gpu else _IN_FILE, cores[0]))
    for kind, count in plan:
        images = given.images if kind == _BEYOND else _few(given)
        yield f"{model.stem}, {images:,} images {kind}, {count} cores", kind, count


def _job(cases: Mapping[str, Case], cache: Path, only_prepare: bool, wait_for_turn: Callable[[], None]) -> Results:
    """Fills the cases' caches before it asks for its turn."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.environ.setdefault(LIMIT_VARIABLE, "1024")  # The default would leave half of the disk unused.
    for case in {case.cache_bytes: case for case in cases.values()}.values():
        loader_of(*trial_of(case), torch.device("cpu")).close()
    if only_prepare:
        wait_for_turn()
    else:
        yield from series(cases, wait_for_turn)


def main() -> int:
    given, results = options_of(), {}
    for name, figures in in_turns(jobs_of(given)):
        show(name, figures)
        results[name] = figures
    return int(not (given.prepare or print_shares(given, results)))


if __name__ == "__main__":
    raise SystemExit(main())

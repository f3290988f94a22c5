"""Replays recorded learning curves through our search and rival methods. docs/measurements.md gives the method.

python -m benchmarks.search [FOLDER ...] [--json] [--seeds N] [--ablations]

A FOLDER is what `python -m benchmarks.search.record` writes. The default is the two recordings of BCCD.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import optuna

from benchmarks.search.ablations import ablations, more_images
from benchmarks.search.figures import Figures, compare
from benchmarks.search.recording import CURVES, DEVELOPMENT, HELD_OUT
from benchmarks.search.world import BYTES_PER_S, World

_TIMINGS = f"one GPU's are recorded; those of 2, 4 and 8 are modelled from them, at {BYTES_PER_S / 1e9:g} GB/s"


def _line(row: Figures) -> str:
    shown = {key: value for key, value in row.items() if value is not None and not isinstance(value, dict)}
    return ", ".join(f"{key} {round(value, 3) if type(value) is float else value}" for key, value in shown.items())


def _text(figures: Figures) -> str:
    rows = {key: value for key, value in figures.items() if isinstance(value, dict) and key != "ablations"}
    rows |= {"after_reruns": figures["search"]["after_reruns"], **figures.get("ablations", {})}
    return "\n".join([_line(figures), *(f"  {name:28}{_line(row)}" for name, row in rows.items())])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*", default=[CURVES / HELD_OUT, CURVES / DEVELOPMENT])
    parser.add_argument("--json", action="store_true", help="the first folder's figures are on top")
    parser.add_argument("--seeds", type=int, default=50, help="search seeds")
    parser.add_argument("--gp-seeds", type=int, help="those of the Gaussian process, which is slow; default: --seeds")
    parser.add_argument("--ablations", action="store_true", help="also replay our search without each heuristic")
    parser.add_argument("--optimize", choices=("time", "gpu_hours"), default="time")
    parser.add_argument("--max-map-drop", type=float, help="default: the recording's")
    given = parser.parse_args(arguments)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    worlds = [World(folder, given.optimize, given.max_map_drop) for folder in given.folders]
    seeds, gp_seeds, results = range(given.seeds), range(given.gp_seeds or given.seeds), []
    for folder, world in zip(given.folders, worlds, strict=True):
        figures = {"recording": folder.name, "device": world.device_name} | compare(world, seeds, gp_seeds)
        if given.ablations:
            figures |= {"ablations": ablations(world, seeds), "more_images_time_vs_best": more_images(world)}
        results.append(figures)
    if given.json:
        about = {"search_seeds": len(seeds), "gp_seeds": len(gp_seeds), "timings": _TIMINGS, "others": results[1:]}
        print(json.dumps(results[0] | about, indent=2))
    else:
        print(*map(_text, results), f"Timings: {_TIMINGS}.", sep="\n")


if __name__ == "__main__":
    main()

"""Reads a sweep file and everything that it names."""

import math
from dataclasses import dataclass
from pathlib import Path

from search._policy.space import default_batches, default_subdivisions
from search._sweep_file import Sweep, read_sweep
from trainers import _limits as limits
from trainers._contract import Layout, Project
from trainers._darknet.cfg import Cfg, read_cfg
from trainers._darknet.recipe import Recipe
from trainers._data.demo import demo_dataset
from trainers._files import is_file
from trainers._paths import Locator, Place, absolute, plain_path
from trainers._project import read_project
from trainers._yaml import YamlFile


@dataclass(frozen=True)
class Inputs:
    sweep: Sweep
    file: YamlFile
    cfg: Cfg
    """Its warnings include those about the weights and the sweep file's paths."""
    project: Project
    data_path: Path
    """This and `weights_path` say where the files were found, which may not be where the sweep file says."""
    weights_path: Path | None


def read_inputs(path: Path) -> Inputs:
    sweep, file = read_sweep(path)
    _check_space(sweep, file, None)
    warnings: list[str] = []
    locator = Locator(path.parent, warnings)

    def named(key: str, written: str) -> Path:
        usual = path.parent / plain_path(written)
        found = locator.find(written, [locator.home, absolute(".")], Place(path, file.line(key)))
        if not found or not (key == "data" or is_file(Path(found))):
            raise file.error([key], f"{key} names '{usual}', which is no file", "Give its path from the sweep file")
        return usual if absolute(usual) == found else Path(found)

    cfg = read_cfg(named("cfg", sweep.cfg))
    data = demo_dataset() if sweep.data == "demo" else named("data", sweep.data)
    weights = named("weights", sweep.weights) if sweep.weights else None
    cfg.warnings.extend(warnings)
    project = read_project(cfg, data, weights)
    _check_space(sweep, file, project.recipe)
    return Inputs(sweep, file, cfg, project, data, weights)


def _check_space(sweep: Sweep, file: YamlFile, recipe: Recipe | None) -> None:
    """With the recipe, the defaults count too. A default for `gpus` depends on the machine, and is short."""
    search = sweep.search
    gpus, batches, subdivisions = search.gpus or (1,), search.global_batch, search.subdivisions
    if recipe:
        baseline = Layout(sweep.recipe.gpus, sweep.recipe.gpus * recipe.batch, recipe.subdivisions)
        batches = batches or default_batches(baseline, gpus, sweep.budget.images or recipe.schedule.images)
        subdivisions = subdivisions or default_subdivisions(baseline)
    if (count := math.prod(len(values) for values in (gpus, batches, subdivisions) if values)) > limits.LAYOUTS:
        cause = f"gpus, global_batch and subdivisions make {count:,} layouts, above the limit of {limits.LAYOUTS:,}"
        raise file.error(["search"], cause, "List fewer values; powers of two are enough")

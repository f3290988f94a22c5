"""Reads a sweep file and everything that it names."""

from dataclasses import dataclass
from pathlib import Path

from search._sweep_file import Sweep, read_sweep
from trainers._contract import Project
from trainers._darknet.cfg import Cfg, read_cfg
from trainers._data.demo import demo_dataset
from trainers._data.images import check_images
from trainers._files import is_file
from trainers._project import read_project
from trainers._yaml import YamlFile


@dataclass(frozen=True)
class Inputs:
    sweep: Sweep
    file: YamlFile
    cfg: Cfg
    project: Project


def read_inputs(path: Path) -> Inputs:
    sweep, file = read_sweep(path)

    def named(key: str, written: str) -> Path:
        place = path.parent / (Path.home() / written[2:] if written.startswith("~/") else written)
        if not is_file(place):
            raise file.error([key], f"{key} names '{place}', which is no file", "Give its path from the sweep file")
        return place

    cfg = read_cfg(named("cfg", sweep.cfg))
    data = demo_dataset() if sweep.data == "demo" else named("data", sweep.data)
    project = read_project(cfg, data, named("weights", sweep.weights) if sweep.weights else None)
    check_images(project.dataset.train.images + project.dataset.val.images)
    return Inputs(sweep, file, cfg, project)

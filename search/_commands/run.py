"""`yolosweep run`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from search import _terminal as terminal
from search._comparability import refuse_changes
from search._folder import default_folder
from search._hardware import Demand
from search._inputs import read_inputs
from search._interrupts import raise_on_signals
from search._machine import local_hardware
from search._opening import find_origin
from search._plan import make_plan
from search._provenance import describe
from search._ray import cluster
from search._ray.job import lasting
from search._sweep_file import Sweep
from trainers._contract import Device
from trainers._data.staging import Manifest
from trainers._errors import bad_input


def main(
    sweep_file: Path,
    out: Path | None,
    address: str | None,
    fresh: bool,
    wait_for_gpus: int | None = None,
    wait_for_cpus: int | None = None,
) -> None:
    """Checks the input before Ray starts or a folder changes, and then hands over to the driver."""
    raise_on_signals()
    inputs = read_inputs(sweep_file)
    inputs, origin = find_origin(inputs, lasting(out or default_folder(inputs.sweep.name)), fresh)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        ray: AbstractContextManager[object]
        if address == "local":
            if wait_for_gpus or wait_for_cpus:
                flag = "--wait-for-gpus" if wait_for_gpus else "--wait-for-cpus"
                raise bad_input(flag, None, "is for a cluster", "Give --address, or leave it out")
            hardware = local_hardware(inputs.sweep.devices, inputs.file)
            ray = cluster.started(hardware)
        elif inputs.sweep.devices is not None:
            cause = "devices chooses this machine's GPUs, and a cluster's are Ray's to choose"
            raise inputs.file.error(["devices"], cause, "Remove it, or run without --address and RAY_ADDRESS")
        else:
            stack.enter_context(cluster.joined(address))
            raise_on_signals()
            from search._ray.nodes import await_hardware

            demand = _demand(inputs.sweep, origin.facts, wait_for_gpus, wait_for_cpus)
            hardware = await_hardware(demand, inputs.sweep.recovery.wait_for_devices, terminal.say)
            ray = stack
        plan = make_plan(inputs, hardware, origin.facts)
        manifest = Manifest.of(inputs.project.dataset)
        described = describe(plan, manifest)
        if origin.facts:
            refuse_changes(inputs, origin.facts, described)
        for warning in plan.warnings:
            terminal.warn(warning)
        terminal.show_plan(plan)

        from search._driver import drive  # MLflow and Optuna take seconds to import: not for bad input.

        drive(plan, origin, described, None if address == "local" else manifest, ray)


def _demand(sweep: Sweep, earlier: Mapping[str, Any] | None, gpus: int | None, cpus: int | None) -> Demand:
    """Unless told, room for the baseline, or for the widest trial of a sweep that is under way."""
    fewest = sweep.recipe.gpus
    ranks = gpus or cpus or fewest
    asked: Device | None = "cuda" if gpus else "cpu" if cpus else None
    if earlier is None:
        return Demand(asked, None, ranks, sweep.cpus_per_gpu or 1, fewest)
    if earlier["status"] != "finished" and not (gpus or cpus):
        ranks = max(ranks, *earlier["sweep"]["search"]["gpus"])
    hardware = earlier["hardware"]
    return Demand(asked or hardware["device"], hardware["model"], ranks, earlier["sweep"]["cpus_per_gpu"], fewest)

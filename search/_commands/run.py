"""`yolosweep run`."""

import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from search import _terminal as terminal
from search._folder import check_folder, default_folder
from search._inputs import read_inputs
from search._interrupts import raise_on_signals
from search._machine import local_hardware
from search._plan import make_plan
from search._ray import cluster


def main(sweep_file: Path, out: Path | None, address: str | None, fresh: bool) -> None:
    """Checks the input before Ray starts or a folder changes, and then hands over to the driver."""
    raise_on_signals()
    inputs = read_inputs(sweep_file)
    folder = out or default_folder(inputs.sweep.name)
    check_folder(folder, fresh)
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        ray: AbstractContextManager[object]
        if address == "local":
            hardware = local_hardware(inputs.sweep.devices, inputs.file)
            ray = cluster.started(hardware)
        elif inputs.sweep.devices is not None:
            cause = "devices chooses this machine's GPUs, and a cluster's are Ray's to choose"
            raise inputs.file.error(["devices"], cause, "Remove it, or run without --address and RAY_ADDRESS")
        else:
            hardware = stack.enter_context(cluster.joined(address))
            ray = stack
        plan = make_plan(inputs, hardware)
        for warning in plan.warnings:
            terminal.warn(warning)
        terminal.show_plan(plan)

        from search._driver import drive  # MLflow and Optuna take seconds to import: not for bad input.

        drive(plan, folder, fresh, ray)

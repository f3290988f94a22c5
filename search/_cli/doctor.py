"""`yolosweep doctor` lists the GPUs and verifies the driver, the libraries, the cache and the installed trainers."""

import json
from dataclasses import asdict
from pathlib import Path

from search._cli.doctor_cache import cache_check
from search._cli.doctor_checks import Checkup, examine
from search._cli.doctor_programs import external_trainers
from search._core.config import read_sweep
from search._core.errors import SweepError
from search._core.signals import raise_on_signals
from search._report.terminal import say
from trainers._monitor.inventory import Gpu, Tenant


def main(sweep_file: Path | None, as_json: bool) -> None:
    raise_on_signals()
    sweep, file = read_sweep(sweep_file) if sweep_file else (None, None)
    checkup = examine(sweep.devices if sweep else None, file)
    checkup.checks += [cache_check(), *external_trainers(sweep, file)]
    gpus = checkup.inventory.gpus
    if as_json:
        document = {
            "ok": not checkup.failures,
            "device": "cuda" if checkup.chosen else "cpu",
            "gpus": [
                asdict(gpu) | {"visible": gpu.uuid in checkup.visible, "chosen": gpu.uuid in checkup.chosen}
                for gpu in gpus
            ],
            "checks": [asdict(check) for check in checkup.checks],
        }
        print(json.dumps(document, indent=2))
    else:
        for gpu in gpus:
            say(_gpu_line(gpu, checkup))
            for process in gpu.processes or ():
                say(f"  {_process_line(process)}")
        for check in checkup.checks:
            say(f"{check.status:8} {check.name:11} {check.detail}")
    if checkup.failures:
        raise SweepError(f"these checks failed: {', '.join(dict.fromkeys(check.name for check in checkup.failures))}")


def _gpu_line(gpu: Gpu, checkup: Checkup) -> str:
    if gpu.error:
        return f"GPU {gpu.id}: {gpu.error}"
    memory = "memory unknown" if gpu.free_mib is None else f"{gpu.free_mib:,} of {gpu.total_mib:,} MiB free"
    users = "other users unknown" if gpu.processes is None else "in use" if gpu.processes else "no other user"
    use = "chosen" if gpu.uuid in checkup.chosen else "not chosen" if gpu.uuid in checkup.visible else "not visible"
    return f"GPU {gpu.id}: {gpu.name}, {memory}, {users}, {use} ({gpu.uuid})"


def _process_line(process: Tenant) -> str:
    memory = None if process.memory_mib is None else f"{process.memory_mib:,} MiB"
    return ", ".join(filter(None, [f"process {process.pid}", process.program, process.user, memory]))

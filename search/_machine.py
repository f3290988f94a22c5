"""Finds the cores and cards of this machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from search._hardware import Hardware, Node
from trainers._meters.nvml import installed_gpus
from trainers._yaml import YamlFile


def local_hardware(devices: Sequence[int] | None, file: YamlFile) -> Hardware:
    installed = installed_gpus()
    usable = _cuda_cards() if installed else {}
    chosen = list(usable)
    if devices is not None:
        for index in devices:
            if index >= len(installed):
                cause = f"devices names GPU {index}, but this machine has {len(installed)} GPUs"
                raise file.error(["devices"], cause, "Use the numbers that nvidia-smi shows, or remove the key")
            if installed[index] not in usable:
                cause = f"devices names GPU {index}, which PyTorch cannot see"
                raise file.error(["devices"], cause, "Check CUDA_VISIBLE_DEVICES, and that PyTorch is a CUDA build")
        chosen = [installed[index] for index in devices]
    if len(models := sorted({usable[uuid] for uuid in chosen})) > 1:
        cause = f"timings from different GPU models ({', '.join(models)}) cannot be ranked together"
        raise file.error(["devices"], cause, "Choose cards of one model with 'devices'")
    notes = []
    if installed and not usable:
        notes.append(
            "this machine has GPUs that PyTorch cannot see, so trials run on the CPU. "
            "Check CUDA_VISIBLE_DEVICES, and that PyTorch is a CUDA build that the driver supports"
        )
    return Hardware((Node(usable_cpus(), len(chosen)),), tuple(chosen), tuple(notes))


def usable_cpus() -> int:
    """The cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such cgroup version, or a quota of "max".
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            if quota > 0:
                count = min(count, max(1, quota // period))
    return count


def _cuda_cards() -> dict[str, str]:
    # Imported late: on a machine without GPUs the driver has no other use for PyTorch.
    from trainers._meters.cuda import visible_cards

    return visible_cards()

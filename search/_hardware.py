"""What the trials can run on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainers._contract import Device
from trainers._meters.nvml import installed_gpus
from trainers._yaml import YamlFile

# By default. Each core of a GPU rank is a loader process, with micro-batches of its own in shared memory.
_MOST_CPUS_PER_RANK = 16


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int = 0


@dataclass(frozen=True)
class Hardware:
    nodes: tuple[Node, ...]
    gpu_uuids: tuple[str, ...] = ()
    """The chosen cards, where the one node is this machine."""
    notes: tuple[str, ...] = ()

    @property
    def device(self) -> Device:
        return "cuda" if any(node.gpus for node in self.nodes) else "cpu"

    def even_share(self, most_ranks: int) -> int:
        """Cores per rank. CPU ranks get as many as lets the largest trial fit."""
        if self.device == "cuda":
            return max(1, min(_MOST_CPUS_PER_RANK, *(node.cpus // node.gpus for node in self.nodes if node.gpus)))
        return next((cpus for cpus in range(_MOST_CPUS_PER_RANK, 0, -1) if self.ranks(cpus) >= most_ranks), 1)

    def fits_one_node(self, ranks: int, cpus_per_rank: int) -> bool:
        nodes = (node for node in self.nodes if node.gpus or self.device == "cpu")
        return any(Hardware((node,)).ranks(cpus_per_rank) >= ranks for node in nodes)

    def ranks(self, cpus_per_rank: int) -> int:
        """How many fit at once. A rank's cores and card must be on one node."""
        if self.device == "cuda":
            return sum(min(node.gpus, node.cpus // cpus_per_rank) for node in self.nodes)
        return sum(node.cpus // cpus_per_rank for node in self.nodes)


def count_ranks(count: int, device: Device) -> str:
    return f"{count} {'GPU' if device == 'cuda' else 'CPU rank'}{'' if count == 1 else 's'}"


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

"""Finds the cores and cards of this machine."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from search._hardware import Hardware, Node, count_ranks
from trainers._meters.inventory import read_inventory
from trainers._yaml import YamlFile

_ASK_DOCTOR = "Run `yolosweep doctor` for the reason"


def local_hardware(devices: Sequence[int] | None, file: YamlFile) -> Hardware:
    number_cards_as_nvidia_smi()
    installed = installed_gpus()
    usable = _cuda_cards() if installed else {}
    chosen = list(usable) if devices is None else named_cards(devices, installed, usable, file)
    if cause := mixed_models(chosen, usable):
        raise file.error(["devices"], cause, "Choose cards of one model with 'devices'")
    notes = []
    if installed and not usable and cards_are_hidden():
        notes.append("CUDA_VISIBLE_DEVICES hides this machine's GPUs, so trials run on the CPU")
    elif installed and not usable:
        notes.append(f"this machine has GPUs that PyTorch cannot see, so trials run on the CPU. {_ASK_DOCTOR}")
    elif not installed and (error := read_inventory().error):
        notes.append(f"NVIDIA's driver does not answer ({error}), so trials run on the CPU. {_ASK_DOCTOR}")
    if usable and (doubt := visibility_doubt(len(usable))):
        notes.append(doubt)
    return Hardware((Node(usable_cpus(), len(chosen)),), tuple(chosen), tuple(notes))


def number_cards_as_nvidia_smi() -> None:
    """Call before CUDA starts. It would count the fastest card first, in CUDA_VISIBLE_DEVICES too."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def installed_gpus() -> list[str | None]:
    """UUIDs in the order of nvidia-smi, with None for a card that does not answer."""
    return [card.uuid for card in read_inventory().cards]


def named_cards(
    devices: Sequence[int], installed: Sequence[str | None], usable: Mapping[str, str], file: YamlFile
) -> list[str]:
    """The UUIDs that the key `devices` means. It never reaches a card that CUDA_VISIBLE_DEVICES hides."""
    chosen = []
    for index in devices:
        if index >= len(installed):
            cause = f"devices names GPU {index}, but this machine has {count_ranks(len(installed), 'cuda')}"
            raise file.error(["devices"], cause, "Use the numbers that nvidia-smi shows, from 0, or remove the key")
        uuid = installed[index]
        if uuid is None or uuid not in usable:
            cause, remedy = f"devices names GPU {index}, which PyTorch cannot see", _ASK_DOCTOR
            if usable and "CUDA_VISIBLE_DEVICES" in os.environ:
                seen = [number for number, other in enumerate(installed) if other in usable]
                remedy = f"CUDA_VISIBLE_DEVICES leaves {seen}, as nvidia-smi numbers them: choose among those"
            raise file.error(["devices"], cause, remedy)
        chosen.append(uuid)
    return chosen


def mixed_models(chosen: Sequence[str], usable: Mapping[str, str]) -> str | None:
    models = sorted({usable[uuid] for uuid in chosen})
    return f"timings from different GPU models ({', '.join(models)}) cannot be ranked together" if models[1:] else None


def cards_are_hidden() -> bool:
    """Whether the user has asked for no GPU, in one of the customary ways."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1", "NoDevFiles")


def visibility_doubt(seen: int) -> str | None:
    """CUDA reads CUDA_VISIBLE_DEVICES as far as it makes sense, and drops the rest in silence."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if cards_are_hidden() or len(re.findall(r"[^,;\s]+", value)) <= seen:
        return None
    return (
        f"CUDA_VISIBLE_DEVICES={value!r} gives {count_ranks(seen, 'cuda')}, which is fewer than it names. "
        "List each card once, by the number or UUID that `nvidia-smi -L` shows, with commas alone between them"
    )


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

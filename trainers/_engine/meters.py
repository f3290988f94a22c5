"""Measures a trial's speed, memory and energy on each rank, and combines the ranks' readings into reports."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from trainers._api.distributed import Group
from trainers._api.messages import GpuSample, Progress, Started
from trainers._engine.update import Updater, device_name
from trainers._monitor.memory import PeakMemory
from trainers._monitor.nvml import GpuMonitor
from trainers._monitor.speed import SpeedMeter
from trainers._monitor.totals import Totals

# Change this whenever the trainer's updates change: a sweep does not resume under another revision. A mere gain in
# speed goes into `Started` instead, and into `TrialSpec`, through which later trials follow the first.
_REVISION = "native 3"


@dataclass(frozen=True)
class _Reading:
    totals: Totals
    peak_memory_mib: float | None
    energy_j: float | None
    gpu_samples: list[GpuSample]


class Meters:
    """One rank's meters. `started`, `peak_mib`, `progress` and `state` are collective: every rank must call them."""

    def __init__(self, group: Group, monitor: GpuMonitor) -> None:
        self._group, self.monitor = group, monitor
        self.memory = PeakMemory(group.device)
        self._earlier_peak_mib = 0.0
        self.speed = SpeedMeter(monitor.energy_j, on_gpu=group.device.type == "cuda")

    def started(self, updater: Updater, **loading: Any) -> Started:
        device, memory = self._group.device, None
        versions = {"trainer": _REVISION, "torch": str(torch.__version__), "python": platform.python_version()}
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory / 2**20
            versions |= {
                "cuda": str(torch.version.cuda),
                "cudnn": str(torch.backends.cudnn.version()),
                "nccl": ".".join(map(str, torch.cuda.nccl.version())),
                "nvidia_driver": self.monitor.driver_version or "unknown",
            }
        names = " + ".join(sorted(set(self._group.all_gather(device_name(device)))))
        position = memory, updater.images_seen, self.speed.totals.train_s
        return Started(
            names,
            updater.precision,
            self._group.backend,
            versions,
            *position,
            updater.forward_backward.execution,
            fused_layers=updater.forward_backward.is_fused,
            arguments=updater.model.arguments,
            **loading,
        )

    def peak_mib(self) -> float | None:
        return _over_ranks(max, self._group.all_gather(self._peak_mib()))

    def progress(self, updater: Updater, updates: int, loss: Sequence[float], *, last: bool) -> Progress:
        monitor, samples = self.monitor, self.monitor.drain(last=last)
        energy_j = monitor.energy_j() if last else monitor.latest_energy_j
        ranks = self._group.all_gather(_Reading(self.speed.totals, self._peak_mib(), energy_j, samples))
        totals = [rank.totals for rank in ranks]
        shares = [share for each in totals if (share := each.sync_share) is not None]
        return Progress(
            images_seen=updater.images_seen,
            updates=updates,
            loss=sum(loss),
            loss_parts=dict(zip(updater.model.loss_parts, loss, strict=False)),
            clip_factor=updater.clip_factor(),
            learning_rate=updater.learning_rate,
            train_s=max(each.train_s for each in totals),
            images_per_s=_over_ranks(min, [each.images_per_s for each in totals]),
            data_wait_share=_over_ranks(max, [each.data_wait_share for each in totals]),
            peak_memory_mib=_over_ranks(max, [rank.peak_memory_mib for rank in ranks]),
            power_w=_over_ranks(sum, [each.power_w for each in totals]),
            energy_j=_over_ranks(sum, [rank.energy_j for rank in ranks]),
            sync_share_by_rank=shares if len(shares) > 1 else None,
            gpu_samples=tuple(sample for rank in ranks for sample in rank.gpu_samples),
        )

    def state(self) -> list[dict[str, Any]]:
        """Returns every rank's readings, for a checkpoint."""
        mine = {"totals": asdict(self.speed.totals), "peak_mib": self._peak_mib(), "energy_j": self.monitor.energy_j()}
        return self._group.all_gather(mine)

    def restore(self, state: list[dict[str, Any]], *, same_path: bool) -> None:
        """Continues from a checkpoint's readings.

        `same_path` says that execution and augmentation are as they were. If not, the steady-state totals start again.
        """
        mine = state[self._group.rank]
        self.speed.totals = Totals(**mine["totals"]) if same_path else Totals(mine["totals"]["train_s"])
        self._earlier_peak_mib = mine["peak_mib"] or 0
        self.monitor.add_energy(mine["energy_j"] or 0)

    def _peak_mib(self) -> float | None:
        peak = self.memory.mib()
        return peak and max(peak, self._earlier_peak_mib)


def _over_ranks(combine: Callable[[list[float]], float], values: Sequence[float | None]) -> float | None:
    """Combines the ranks' values, or returns None if any rank has none."""
    measured = [value for value in values if value is not None]
    return combine(measured) if len(measured) == len(values) else None

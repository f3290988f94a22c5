"""What a trainer is asked to do, and what it reports. Nothing here needs PyTorch."""

from dataclasses import dataclass, field
from typing import Literal

from trainers._darknet.architecture import Architecture
from trainers._darknet.recipe import Recipe
from trainers._darknet.schedule import Schedule
from trainers._darknet.weights import Weights
from trainers._data.dataset import Dataset

Device = Literal["cuda", "cpu"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, order=True)
class Layout:
    """How the images of one update are spread over ranks and forward passes."""

    gpus: int
    global_batch: int
    subdivisions: int

    def __post_init__(self) -> None:
        passes = self.gpus * self.subdivisions
        if min(self.gpus, self.global_batch, self.subdivisions) < 1 or self.global_batch % passes:
            raise ValueError(
                f"global_batch {self.global_batch} is not a positive multiple of "
                f"gpus {self.gpus} × subdivisions {self.subdivisions}"
            )

    @property
    def micro_batch(self) -> int:
        return self.global_batch // (self.gpus * self.subdivisions)


@dataclass(frozen=True)
class Project:
    """The user's files, read and checked. All trials of a sweep share one."""

    architecture: Architecture
    recipe: Recipe
    dataset: Dataset
    weights: Weights | None


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    layout: Layout
    learning_rate: float
    """The rate applied to the per-image mean loss."""
    schedule: Schedule
    """Already snapped to the layout's global batch."""
    evaluate_at: tuple[int, ...] = ()
    """Image counts. The first update that reaches one is followed by an evaluation, as is the last update."""
    seed: int = 0
    precision: Precision = "auto"
    cpus: int = 1
    """Cores per rank."""


@dataclass(frozen=True)
class GpuSample:
    """One NVML reading. What the card does not report is None."""

    rank: int
    unix_time: float
    images_seen: int
    utilization_percent: float | None
    memory_mib: float | None
    power_w: float | None
    energy_j: float | None
    """Since the trial began."""


@dataclass(frozen=True)
class Started:
    device_name: str
    precision: str
    backend: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The trial so far, over all ranks."""

    images_seen: int
    updates: int
    loss: float
    """The mean since the previous report."""
    learning_rate: float
    train_s: float
    images_per_s: float | None
    data_wait_share: float | None
    peak_memory_mib: float | None
    power_w: float | None
    """Of all the trial's GPUs together, in the steady state."""
    energy_j: float | None
    gpu_samples: tuple[GpuSample, ...] = ()


@dataclass(frozen=True)
class Score:
    map50: float
    map50_95: float
    per_class: tuple[tuple[float, float] | None, ...]
    """AP@0.5 and AP@0.5:0.95, or None for a class without a validation box."""


@dataclass(frozen=True)
class Evaluated:
    images_seen: int
    score: Score
    eval_s: float


@dataclass(frozen=True)
class Finished:
    weights: bytes = field(repr=False)
    """A `.weights` file. Empty on every rank but the first."""


@dataclass(frozen=True)
class Diverged:
    reason: str


Report = Started | Progress | Evaluated | Finished | Diverged

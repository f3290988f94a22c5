"""The messages between the search and a trainer. Nothing here needs PyTorch.

The search describes a trial in a `TrialSpec`. The trainer answers with a sequence of `Report`s: `Started`, then any
number of `Progress`, `Evaluated`, `Checkpoint`, `Files` and `Heartbeat`, and last one of `Finished`, `Diverged` and
`Paused`. `Heartbeat` and `Files` may also come before `Started`. A profile ends with `Profiled`.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, get_args

from trainers._api.schedule import Schedule
from trainers._api.settings import RULES, Optimizer, Settings

Device = Literal["cuda", "cpu"]
Fork = Literal["alexeyab", "hank"]
"""The fork of Darknet that a cfg is written for."""
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Execution = Literal["eager", "graphed", "compiled"]
"""How the native trainer runs the network: op by op, as a CUDA graph, or as one that also has compiled code."""
EXECUTIONS: tuple[Execution, ...] = get_args(Execution)
"""The execution modes, from slowest to fastest. A mode that fails falls back to the one before it."""
Scope = Literal["speed", "memory", "ceiling"]
"""How much a profile measures.

`speed` times brief windows of training. `memory` also runs part of an evaluation, to find the peak memory. `ceiling`
also times longer windows, and the network alone without data loading.
"""


@dataclass(frozen=True, order=True)
class Layout:
    """How the images of one optimizer update are spread over GPUs and forward passes."""

    gpus: int
    """The number of ranks. On the CPU, each rank is a process without a GPU."""
    global_batch: int
    """The images per update, over all ranks."""
    subdivisions: int
    """The forward and backward passes whose gradients each rank accumulates for one update."""

    def __post_init__(self) -> None:
        passes = self.gpus * self.subdivisions
        if min(self.gpus, self.global_batch, self.subdivisions) < 1 or self.global_batch % passes:
            raise ValueError(
                f"global_batch {self.global_batch} is not a positive multiple of "
                f"gpus {self.gpus} × subdivisions {self.subdivisions}"
            )

    @property
    def micro_batch(self) -> int:
        """The images in one forward pass on one rank."""
        return self.global_batch // (self.gpus * self.subdivisions)


@dataclass(frozen=True)
class Baseline:
    """The layout and learning rate that the user trains with today, and the rule that scales that rate."""

    layout: Layout
    learning_rate: float
    exponent: float = 1
    """The rate scales with the global batch to this power: 1 for SGD, and 0.5 for optimizers like Adam."""
    clipped: bool = False
    """True if the trainer clips the gradient summed over the batch, so that steps may not grow with the batch.

    At k times the batch, the step that the linear rule intends then needs an `lr_factor` of up to k.
    """
    max_lr_factor: float = math.inf
    """The highest `lr_factor` whose learning rate the trainer accepts."""

    def scaled_rate(self, global_batch: int, lr_factor: float, optimizer: Optimizer = "recipe") -> float:
        """Returns the learning rate that the optimizer's scaling rule gives for `global_batch`, times `lr_factor`."""
        if rate := RULES[optimizer].rate_at(global_batch):
            return tidy(rate * lr_factor)
        return tidy(self.learning_rate * (global_batch / self.layout.global_batch) ** self.exponent * lr_factor)


def tidy(value: float) -> float:
    """Rounds to 12 significant digits, which removes floating-point noise."""
    return float(f"{value:.12g}")


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """The settings of one trial or profile."""

    layout: Layout
    learning_rate: float
    """The peak learning rate, as applied to the mean loss per image."""
    schedule: Schedule
    """The trial's length, warm-up and decay, already rounded by `Trainer.snapped`."""
    settings: Settings = field(default_factory=Settings)
    """The optimizer and the head prior. The length and the warm-up are already part of `schedule`."""
    evaluate_at: tuple[int, ...] = ()
    """The trainer evaluates as soon as it can after each of these image counts, and after the last update."""
    seed: int = 0
    precision: Precision = "auto"
    execution: Execution = "eager"
    fused_layers: bool = True
    """Whether a CUDA graph may run the network in our Triton kernels."""
    gpu_decoding: bool = True
    """Whether the GPU may decode the JPEGs beyond the cache."""
    cpus: int = 1
    """The CPU cores per rank."""
    cache_bytes: int | None = None
    """The limit on the cache of decoded images, per machine. None selects the trainer's default."""
    checkpoint_s: float = math.inf
    """The longest training time between two checkpoints, unless one update takes longer."""
    heartbeat_s: float = math.inf
    """The longest time between two reports. Start-up, an evaluation or a single update may take longer."""
    snapshots: bool = False
    """If true, each `Evaluated` carries the weights that were scored."""
    gradient_noise: bool = False
    """If true, each evaluation except the last also measures the gradient noise."""
    score_test: bool = False
    """If true, the final weights are also scored on the test split, if the dataset has one."""
    folder: Path | None = None
    """A folder that only this trial has, in all its attempts, for a program that keeps its own files."""


@dataclass(frozen=True)
class GpuSample:
    """One NVML reading, or all readings at one `images_seen` merged. A value that the GPU lacks is None."""

    rank: int
    unix_time: float
    images_seen: int
    utilization_percent: float | None
    memory_mib: float | None
    power_w: float | None
    energy_j: float | None
    """The energy that this GPU has used since the trial began."""
    sm_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttled: float | None = None
    """1 while heat or hardware protection lowers the clocks, else 0. The power limit does not count."""
    seconds: float = 1
    """The length of time that the sample covers."""


@dataclass(frozen=True)
class Started:
    """Reports that start-up is over, and the conditions under which the trial runs."""

    device_name: str
    precision: str
    backend: str
    versions: dict[str, str]
    card_memory_mib: float | None = None
    images_seen: int = 0
    """When a trial resumes, `images_seen` and `train_s` are those of its checkpoint."""
    train_s: float = 0.0
    execution: Execution = "eager"
    augmentation: Device = "cpu"
    decoding: Device = "cpu"
    """Where the JPEGs beyond the cache are decoded."""
    fallbacks: tuple[str, ...] = ()
    """Each entry names a faster method that could not be used, and says why."""
    cached_share: float | None = None
    """The share of the training images that are cached, and so need no decoding."""
    card_cache_mib: float | None = None
    """The GPU memory that cached images take, in addition to what training needs."""
    fused_layers: bool = False
    arguments: dict[str, str] = field(default_factory=dict)
    """The layout, learning rate and weight decay as the arguments of the user's own program."""


@dataclass(frozen=True)
class Files:
    """An external trainer's input files or log, by file name, to be saved in the trial's folder."""

    contents: dict[str, bytes] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Reports the trial's measurements so far, combined over all ranks."""

    images_seen: int
    updates: int
    loss: float | None
    """The mean loss since the previous `Progress`."""
    loss_parts: dict[str, float] = field(default_factory=dict)
    """The terms of `loss` by name, if it has several."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What the user's own program has reported since the previous `Progress`, under its names."""
    learning_rate: float | None
    train_s: float
    images_per_s: float | None
    data_wait_share: float | None
    """The share of the steady-state training time that was spent waiting for the loader."""
    peak_memory_mib: float | None
    power_w: float | None
    """The mean steady-state power of all the trial's GPUs together."""
    energy_j: float | None
    sync_share_by_rank: list[float] | None = None
    """The share of the time that each rank waited for the all-reduce after its backward passes."""
    gpu_samples: tuple[GpuSample, ...] = ()
    clip_factor: float | None = None
    """The mean factor by which gradient clipping scaled an update. None if clipping cannot shorten updates."""


@dataclass(frozen=True)
class Heartbeat:
    """Reports only that the trial is alive, so that it is not taken for stalled."""

    quiet_s: float | None = None
    """If set, a slow step follows, which may take this many seconds longer than the start-up timeout."""


@dataclass(frozen=True)
class Checkpoint:
    """Reports a state from which the trial can resume."""

    images_seen: int
    content: bytes = field(repr=False)
    """Everything that the trial needs to resume. It is empty on all ranks but the first."""


@dataclass(frozen=True)
class Paused:
    """The last report of a trial that was asked to stop. Any checkpoint that it could save was reported before."""


@dataclass(frozen=True)
class Score:
    """The accuracy of one set of weights on one split."""

    map50: float
    map50_95: float
    per_class: tuple[tuple[float, float] | None, ...]
    """Each class's AP@0.5 and AP@0.5:0.95, or None for a class that has no box in the split."""
    precision: float | None = None
    recall: float | None = None
    """Both are means over the classes at IoU 0.5, at the one confidence that gives the highest mean F1."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The goal's metric under the name that the user's own program gives it. The fields above then mean nothing."""

    @classmethod
    def reported(cls, metrics: dict[str, float]) -> Self:
        return cls(math.nan, math.nan, (), metrics=metrics)


@dataclass(frozen=True)
class GradientNoise:
    """Unbiased estimates of the two terms of the gradient noise scale, which is `variance / signal`.

    Average each term over several measurements before dividing.
    """

    variance: float
    """The variance of a single image's gradient, summed over the parameters."""
    signal: float
    """The squared norm of the true gradient. Noise can make this estimate negative."""


@dataclass(frozen=True)
class Evaluated:
    """Reports a score on the validation split."""

    images_seen: int
    score: Score
    eval_s: float
    weights: bytes = field(default=b"", repr=False)
    """The scored weights, in the trainer's format. Only the first rank sets it, under `TrialSpec.snapshots`."""
    gradient_noise: GradientNoise | None = None


@dataclass(frozen=True)
class Finished:
    """The last report of a trial that trained to the end of its schedule."""

    weights: bytes = field(repr=False)
    """The final weights, as a file in the trainer's format. It is empty on all ranks but the first."""
    network_only_images_per_s: float | None = None
    """The training speed without data loading, if it was measured."""
    test: Score | None = None


@dataclass(frozen=True)
class Diverged:
    """The last report of a trial whose training diverged."""

    reason: str


@dataclass(frozen=True)
class Profiled:
    """The last report of a profile. Each speed has one value per timed window."""

    images_per_s: tuple[float, ...]
    network_only_images_per_s: tuple[float, ...]
    peak_memory_mib: float | None
    power_w: float | None = None
    predicted_eval_s: float | None = None
    busy_neighbour: bool = False
    """True if another process was using one of the GPUs, or the last idle CPU cores of a machine."""


Report = Started | Files | Progress | Heartbeat | Checkpoint | Paused | Evaluated | Finished | Diverged | Profiled

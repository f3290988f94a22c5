"""Holds what is known about one trial. The field names are also those in result.json and MLflow."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

from trainers._api.messages import Device, Layout, Profiled, Score, Started
from trainers._api.params import Params, Value
from trainers._api.settings import SETTINGS, Optimizer, Settings

Role = Literal["baseline", "linear", "search", "confirm", "train"]
Status = Literal["running", "finished", "pruned", "stopped", "oom", "diverged", "failed", "interrupted", "profiled"]
"""Only the baseline can be `profiled`: it was timed for seconds, and not trained."""
Origin = Literal["add", "warm_start"]
SpeedKey = tuple[Layout, Optimizer, str]
"""The text names the `speed_params`."""
UNSETTLED = ("running", "interrupted", "failed")
"""A resumed sweep retries the trials with these statuses. Any other status is a result, and never changes."""
MEMORY_SHARE = 0.9
"""A layout may use this fraction of a GPU's memory. The rest is for the CUDA context and growth in long runs."""
ALL_REDUCE_FAILED = "the ranks could not all-reduce"
"""The `reason` of a trial or a profile starts with this if its ranks failed their test all-reduce at start-up."""
_LATEST_FOR_RUNG = 1.4
_CODE_PATH = ("execution", "layers", "augmentation")
_UNSAID = {"layers": "plain", "decoding": "cpu"}
# These are cached, because ranking asks every trial for them and constructing one is slow.
_layout, _settings = cache(Layout), cache(Settings)


@dataclass(frozen=True, kw_only=True)
class Trial(Settings):
    id: str
    role: Role
    status: Status = "running"
    reason: str | None = None
    device: Device
    gpus: int
    global_batch: int
    subdivisions: int
    learning_rate: float
    lr_factor: float
    seed: int
    rerun_of: str | None = None
    """For a rerun, the id of the trial whose settings it repeats on a fresh seed."""
    speed_params: Params = field(default_factory=Params)
    """Those of `params` that may change the speed."""
    ignored_params: list[str] = field(default_factory=list)
    """The searched params that have no effect with the trial's optimizer or warm-up."""
    model: dict[str, Value] = field(default_factory=dict)
    """The `cfg` and the `imgsz` of the model that the trial trains, whether or not they are searched."""
    origin: Origin | None = None
    """What asked for the trial, unless the search chose it."""
    images_seen: int = 0
    updates: int = 0
    map50: float | None = None
    map50_95: float | None = None
    precision: float | None = None
    """The share of detections that are right, as in `Score`. The number format of that name is in `environment`."""
    recall: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The last value of each metric that the user's own program has reported. Such a trial has no `map50`."""
    test_map50: float | None = None
    test_map50_95: float | None = None
    predicted_eval_s: float | None = None
    """The time of an evaluation according to its profile, for a baseline that was not trained."""
    noise_scale: float | None = None
    """The batch size at which the gradient's noise is as large as the gradient. Only the baseline measures it."""
    images_per_s: float | None = None
    data_wait_share: float | None = None
    train_s: float | None = None
    peak_memory_mib: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    card_memory_mib: float | None = None
    """The total memory of one of the trial's GPUs."""
    card_cache_mib: float | None = None
    """The memory that cached images took on each GPU, in addition to `peak_memory_mib`."""
    cached_share: float | None = None
    """The fraction of the training images that were cached, and so needed no decoding."""
    start_up_s: float | None = None
    """The seconds from being scheduled to the first update, in the trial's latest attempt."""
    fallbacks: list[str] = field(default_factory=list)
    """Each entry names an optimization that could not be used, and says why."""
    arguments: dict[str, str] = field(default_factory=dict)
    """The layout, the learning rate and the weight decay, as the arguments of the user's own program."""
    clip_factor: float | None = None
    """The mean factor by which gradient clipping scaled the updates, in the trial's latest attempt."""
    sync_share_by_rank: list[float] | None = None
    """The fraction of the steady-state time that each rank waited for the all-reduce after its backward passes."""
    network_only_images_per_s: float | None = None
    """The speed with the same ranks and execution mode, but without data loading, the YOLO loss or the all-reduce."""
    ap_per_class: list[list[float] | None] | None = None
    """Each class's AP@0.5 and AP@0.5:0.95 at the last evaluation, or None for a class with no validation box."""
    restarts: int = 0
    """How often the trial was restarted, from a checkpoint or from the beginning."""
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """Each has `images_seen`, `eval_s`, and the accuracies that were measured or else the goal's reported metric."""
    environment: dict[str, str] = field(default_factory=dict)
    """The device's name, the precision, the code path, the backend and library versions."""
    started_at: float = 0
    ended_at: float | None = None
    mlflow_run_id: str | None = None

    @property
    def number(self) -> int:
        """Trials are numbered in the order in which they first start, after the controls."""
        return int(self.id[1:])

    @property
    def layout(self) -> Layout:
        return _layout(self.gpus, self.global_batch, self.subdivisions)

    @property
    def settings(self) -> Settings:
        return _settings(**{name: getattr(self, name) for name in SETTINGS}, params=Params(self.params))

    @property
    def speed_key(self) -> SpeedKey:
        """What decides the trial's speed. Trials may pool their timings only if this and their code path match."""
        return self.layout, self.optimizer, ", ".join(f"{k} {v}" for k, v in sorted(self.speed_params.items()))

    @property
    def conditions(self) -> dict[str, str]:
        """The `environment` with its defaults: plain `layers` are never stored, and older sweeps lack `decoding`.

        A trial that has not started or that runs the user's own program has no code path, and gets no defaults.
        """
        return _UNSAID | self.environment if "execution" in self.environment else self.environment

    @property
    def has_disturbed_profile(self) -> bool:
        """True for a baseline that was only profiled, and beside another process. No gain over it can be stated."""
        return self.status == "profiled" and bool(self.reason)

    @property
    def is_timed(self) -> bool:
        """True if the trial finished or was pruned and has a speed, so that its timing can be compared."""
        return self.status in ("finished", "pruned") and bool(self.images_per_s)

    @property
    def exceeds_memory_limit(self) -> bool:
        """True if the trial used too much GPU memory to be recommended.

        The baseline is exempt, as it is known to fit.
        """
        limit = MEMORY_SHARE * (self.card_memory_mib or math.inf)
        return self.role != "baseline" and (self.peak_memory_mib or 0) > limit

    @property
    def busy_s(self) -> float:
        """The seconds for which the trial held its devices, not counting work that was lost to a restart."""
        return (self.start_up_s or 0) + (self.train_s or 0) + sum(each["eval_s"] for each in self.evaluations)

    def has_code_path_of(self, other: "Trial") -> bool:
        """True if both have the same execution, layers, augmentation, decoding and cached share, so speeds compare.

        The last two may differ with the `speed_params`, since the cache holds fewer images of a larger size.
        """
        ours, theirs = self.conditions, other.conditions
        shares = {each.cached_share and round(each.cached_share, 1) for each in (self, other)}
        is_same_code = all(ours.get(key) == theirs.get(key) for key in _CODE_PATH)
        is_same_loading = len(shares) == 1 and ours.get("decoding") == theirs.get("decoding")
        return is_same_code and (is_same_loading or self.speed_params != other.speed_params)

    def evaluation_for(self, rung: int) -> dict[str, float] | None:
        """Returns the first evaluation at or after `rung` images, or None if that came much later.

        Some delay is allowed, because not every trainer can evaluate after any update.
        """
        latest = max(rung + self.global_batch, _LATEST_FOR_RUNG * rung)
        later = (each for each in self.evaluations if rung <= each["images_seen"] < latest)
        return min(later, key=lambda each: each["images_seen"], default=None)

    def evaluation_at(self, images: int) -> dict[str, float] | None:
        """Returns the evaluation right after the update that reached `images`, if there was one."""
        return next((each for each in self.evaluations if 0 <= each["images_seen"] - images < self.global_batch), None)


def score_fields(score: Score) -> dict[str, Any]:
    """Returns the fields of a `Trial` that hold its latest score."""
    if score.metrics:  # `Progress` has brought them.
        return {}
    return {
        "map50": score.map50,
        "map50_95": score.map50_95,
        "precision": score.precision,
        "recall": score.recall,
        "ap_per_class": [ap and list(ap) for ap in score.per_class],
    }


class Timing(NamedTuple):
    """The reports of a profile that ran to its end."""

    started: Started
    profiled: Profiled
    start_up_s: float


@dataclass(frozen=True)
class Lost:
    """Says why a trial's workers ended without a final report."""

    status: Status
    reason: str
    raised: bool = False
    """True if the trainer's own code raised the error, so that a retry would most likely raise it again."""
    busy_neighbour: bool = False
    """True if the GPU ran out of memory while another process held a notable part of it."""

    @property
    def summary(self) -> str:
        """The line of `reason` that best explains the failure."""
        lines = self.reason.strip().splitlines() or [""]
        return (lines[-1] if self.raised else next((x for x in lines if "died" in x), lines[-1])).strip()[:200]

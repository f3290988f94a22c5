"""Trains one configuration on one rank. All ranks of a trial yield the same sequence of reports."""

import math
import platform
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from trainers._contract import (
    Diverged,
    Evaluated,
    Finished,
    GpuSample,
    Progress,
    Project,
    Report,
    Started,
    TrialSpec,
)
from trainers._data.stream import Request, Stream, input_shape
from trainers._errors import OutOfMemory, bad_input
from trainers._loop.learner import Learner
from trainers._loop.ranks import Group
from trainers._loop.validation import calibrate, validate
from trainers._meters.cuda import card_uuid
from trainers._meters.memory import PeakMemory
from trainers._meters.nvml import GpuMonitor
from trainers._meters.speed import SpeedMeter

# Kernel selection, first allocations and the loader's start fall into these, which are not steady state.
_START_UP_UPDATES = 3
_REPORTS = 50
_MOST_UPDATES_PER_REPORT = 100
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc|Insufficient memory")
_NO_SHARED_MEMORY = re.compile(r"shared memory ?\(shm\)|out of shared memory|unable to write to file </torch_")


def train(project: Project, spec: TrialSpec, group: Group) -> Generator[Report, None, None]:
    """Ends with `Finished` or `Diverged`, or raises `OutOfMemory`. Closing it stops the trial.

    Time that the caller spends on an `Evaluated` report is not counted as training time.
    """
    assert group.size == spec.layout.gpus
    on_gpu = group.device.type == "cuda"
    # A GPU rank keeps one core to feed the card. A CPU rank computes on all, and loads in between.
    torch.set_num_threads(1 if on_gpu else spec.cpus)
    uuid = card_uuid(group.device) if on_gpu else None
    try:
        with (
            closing(GpuMonitor(uuid, group.rank)) as monitor,
            closing(Stream(project, spec.seed, max(1, spec.cpus - 1) if on_gpu else 0, group.device)) as stream,
        ):
            yield from _Trial(project, spec, group, stream, monitor).run()
    except Exception as error:
        if _NO_SHARED_MEMORY.search(str(error)):
            remedy = "Enlarge it (docker run --shm-size 2g), or lower cpus_per_gpu"
            raise bad_input("/dev/shm", None, "is too small for the image loaders", remedy) from error
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemory(str(error).strip().partition("\n")[0][:300] or "out of memory") from error
        raise


@dataclass(frozen=True)
class _RankMeters:
    train_s: float
    images_per_s: float | None
    data_wait_share: float | None
    peak_memory_mib: float | None
    power_w: float | None
    energy_j: float | None
    gpu_samples: list[GpuSample]


class _Trial:
    def __init__(self, project: Project, spec: TrialSpec, group: Group, stream: Stream, monitor: GpuMonitor) -> None:
        self._project, self._spec, self._group = project, spec, group
        self._stream, self._monitor = stream, monitor
        self._memory = PeakMemory(group.device)
        self._learner = Learner(project, spec, group)
        self._speed = SpeedMeter(monitor.energy_j)
        self._loss = math.nan
        self._updates = spec.schedule.images // spec.layout.global_batch

    def run(self) -> Iterator[Report]:
        spec, learner, last = self._spec, self._learner, self._updates
        yield self._started()
        self._monitor.start()
        evaluations = {min(last, math.ceil(point / spec.layout.global_batch)) for point in spec.evaluate_at}
        start_up = min(_START_UP_UPDATES, last - 1)
        done = 0
        for stop in sorted({start_up, *evaluations, last} - {0}):
            problem = yield from self._stretch(done, stop, steady=done >= start_up)
            evaluated = None
            if not problem and (stop in evaluations or stop == last):
                evaluated = self._evaluate()
                problem = None if evaluated else "the batch-norm statistics"
            # After the evaluation, so that the peak memory at this step includes it.
            yield self._progress()
            if problem:
                yield Diverged(f"{problem} became NaN or infinite by {learner.images_seen:,} images")
                return
            if evaluated:
                yield evaluated
            done = stop
        yield Finished(b"" if self._group.rank else learner.network.weights(learner.images_seen).to_bytes())

    def _stretch(self, done: int, stop: int, steady: bool) -> Generator[Progress, None, str | None]:
        """Trains up to update number `stop` without a pause. Returns early with whatever is no longer finite.

        The report for the last window is left to the caller.
        """
        learner, global_batch = self._learner, self._spec.layout.global_batch
        interval = max(1, min(_MOST_UPDATES_PER_REPORT, self._updates // _REPORTS))
        self._group.gather(None)  # All ranks start their clocks together.
        self._speed.resume()
        batches = self._speed.waiting_for(self._stream.load(self._requests(done, stop)))
        for update in range(done + 1, stop + 1):
            learner.update(batches)
            self._monitor.images_seen = learner.images_seen
            if update % interval and update != stop:
                continue
            self._group.wait_for_device()
            self._speed.mark((update - done) * global_batch, steady)
            done = update
            self._loss = learner.take_loss()
            if not (math.isfinite(self._loss) and learner.is_finite()):
                return "the loss or the weights"
            if update != stop:
                yield self._progress()
        return None

    def _evaluate(self) -> Evaluated | None:
        """None if the batch-norm statistics are not finite."""
        learner, began = self._learner, time.perf_counter()
        if not calibrate(learner, self._stream, self._spec, self._group):
            return None
        score = validate(learner, self._project, self._spec, self._group)
        return Evaluated(learner.images_seen, score, max(self._group.gather(time.perf_counter() - began)))

    def _requests(self, done: int, stop: int) -> Iterator[Request]:
        spec, layout = self._spec, self._spec.layout
        share = layout.global_batch // layout.gpus
        for seen in range(done * layout.global_batch, stop * layout.global_batch, layout.global_batch):
            shape = input_shape(self._project, spec.schedule, spec.seed, seen)
            mine = seen + self._group.rank * share
            for first in range(mine, mine + share, layout.micro_batch):
                yield Request(first, layout.micro_batch, shape)

    def _progress(self) -> Progress:
        speed, monitor = self._speed, self._monitor
        ranks = self._group.gather(
            _RankMeters(
                speed.train_s,
                speed.images_per_s,
                speed.data_wait_share,
                self._memory.mib(),
                speed.power_w,
                monitor.energy_j(),
                monitor.drain(),
            )
        )
        return Progress(
            images_seen=self._learner.images_seen,
            updates=self._learner.images_seen // self._spec.layout.global_batch,
            loss=self._loss,
            learning_rate=self._learner.learning_rate,
            train_s=max(rank.train_s for rank in ranks),
            images_per_s=_over_ranks(min, [rank.images_per_s for rank in ranks]),
            data_wait_share=_over_ranks(max, [rank.data_wait_share for rank in ranks]),
            peak_memory_mib=_over_ranks(max, [rank.peak_memory_mib for rank in ranks]),
            power_w=_over_ranks(sum, [rank.power_w for rank in ranks]),
            energy_j=_over_ranks(sum, [rank.energy_j for rank in ranks]),
            gpu_samples=tuple(sample for rank in ranks for sample in rank.gpu_samples),
        )

    def _started(self) -> Started:
        device = self._group.device
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        if device.type == "cuda":
            versions |= {
                "cuda": str(torch.version.cuda),
                "cudnn": str(torch.backends.cudnn.version()),
                "nccl": ".".join(map(str, torch.cuda.nccl.version())),
                "nvidia_driver": self._monitor.driver_version or "unknown",
            }
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name()
        return Started(name, self._learner.precision, self._group.backend, versions)


def _over_ranks(combine: Callable[[list[float]], float], values: Sequence[float | None]) -> float | None:
    """None unless every rank measured it."""
    measured = [value for value in values if value is not None]
    return combine(measured) if len(measured) == len(values) else None


def _processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()

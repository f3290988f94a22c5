"""Sets up one rank for training: its loader, updater and meters. Trials and profiles share this start-up."""

import gc
import importlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import product
from time import perf_counter

import torch

from trainers._api.distributed import Group
from trainers._api.messages import EXECUTIONS, Execution, Heartbeat, Started, TrialSpec
from trainers._darknet.architecture import Shape
from trainers._engine.meters import Meters
from trainers._engine.models import loader_of
from trainers._engine.update import Updater
from trainers._io.errors import InputError, is_out_of_memory
from trainers._loader.augment_gpu import gpu_cache_bytes, release_gpu_cache
from trainers._loader.loader import BatchLoader, MicroBatch, Request
from trainers._monitor.cuda import first_line, free_bytes, gpu_uuid
from trainers._monitor.nvml import GpuMonitor
from trainers._ultralytics.project import AnyProject, UltralyticsProject

# How long each step of start-up may go without a heartbeat. Each is many times what the step usually takes.
_DECODING_S_PER_IMAGE, _COMPILING_S = 0.2, 1800
_SPARE_BYTES = 2**30


class TrainSession:
    """One rank's loader, updater and meters for one layout.

    `start`, `started` and `seconds_of` are collective: every rank must call them.
    """

    loader: BatchLoader
    updater: Updater

    def __init__(self, project: AnyProject, spec: TrialSpec, group: Group) -> None:
        assert group.size == spec.layout.gpus
        self.project, self.spec, self.group = project, spec, group
        self._on_gpu = group.device.type == "cuda"
        self._stack = ExitStack()
        self._fallbacks: list[str] = []
        # Ultralytics' loss calls `torch.func.grad`, which imports the compiler even in eager execution.
        _freeze_gc(with_compiler=spec.execution == "compiled" or isinstance(project, UltralyticsProject))
        torch.set_num_threads(1 if self._on_gpu else spec.cpus)
        monitor = GpuMonitor(gpu_uuid(group.device) if self._on_gpu else None, group.rank)
        self.meters = Meters(group, self._stack.enter_context(closing(monitor)))

    def close(self) -> None:
        self._stack.close()

    def start(self, shapes: Sequence[Shape]) -> Iterator[Heartbeat]:
        """Decodes the images, compiles and captures graphs, so that none of this slows the first updates.

        `shapes` are the input sizes to come, largest first. An execution that fails falls back to the next slower one.
        """
        project, spec, group = self.project, self.spec, self.group
        yield Heartbeat(_DECODING_S_PER_IMAGE * len(project.dataset.train) / spec.cpus)
        loader = loader_of(project, spec, group.device)
        self.loader = self._stack.enter_context(closing(loader))
        self._fallbacks += filter(None, group.all_gather(loader.cache.problem))
        uses_kernels = self._on_gpu and spec.execution != "eager"
        self.updater = Updater(project, spec, group)
        triton_works = uses_kernels and self._choose_augmenter()
        if triton_works and spec.gpu_decoding and any(group.all_gather(loader.could_decode_on_gpu())):
            self._choose_decoder()
        execution = yield from self._choose_execution(shapes, fused=triton_works and spec.fused_layers)
        if self._on_gpu:
            # Eager trials always augment on the CPU, also after a fallback, so that their timings are comparable.
            if execution == "eager":
                self.loader.augment_on_cpu()
                release_gpu_cache()
            self._leave_room()
            self.meters.memory.restart(gpu_cache_bytes())

    def started(self) -> Started:
        """Returns the report that says how the trial will run, fallbacks included."""
        loader = self.loader
        shares = self.group.all_gather((len(loader.cache.index) / len(loader.cache), gpu_cache_bytes() / 2**20))
        return self.meters.started(
            self.updater,
            augmentation="cuda" if loader.augments_on_gpu else "cpu",
            decoding="cuda" if loader.decodes_on_gpu else "cpu",
            fallbacks=tuple(dict.fromkeys(self._fallbacks)),
            cached_share=min(share for share, _ in shares),
            card_cache_mib=max(mib for _, mib in shares) if self._on_gpu else None,
        )

    def sample(self, shape: Shape) -> MicroBatch:
        """Loads the first micro-batch at the input size `shape`."""
        [batch] = self.loader.load([Request(0, self.spec.layout.micro_batch, shape)])
        return batch

    def seconds_of(self, work: Callable[[], None]) -> float:
        """Starts `work` on all ranks together, and returns the slowest rank's time, its device's work included."""
        group = self.group
        group.wait_for_device()
        group.all_gather(None)
        began = perf_counter()
        work()
        group.wait_for_device()
        return max(group.all_gather(perf_counter() - began))

    def _choose_augmenter(self) -> bool:
        """Switches to augmentation on the GPU, unless a test run of it fails on any rank. Returns whether it did."""

        def augment_one() -> None:
            self.loader.augment_on_gpu()
            list(self.loader.load([Request(0, 1, self.project.input)]))

        if problem := self._attempt(augment_one):
            self._fallbacks.append(f"augmentation on the GPU failed ({problem})")
            self.loader.augment_on_cpu()
            release_gpu_cache()
        return not problem

    def _choose_decoder(self) -> None:
        """Switches to decoding JPEGs on the GPU, unless a test image fails on any rank."""
        if problem := self._attempt(self.loader.decode_on_gpu):
            self._fallbacks.append(f"decoding JPEGs on the GPU failed ({problem})")
            self.loader.decode_on_cpu()

    def _choose_execution(self, shapes: Sequence[Shape], *, fused: bool) -> Generator[Heartbeat, None, Execution]:
        """Prepares the fastest way that works on all ranks. Every execution is tried with fused layers first."""
        executions = EXECUTIONS[EXECUTIONS.index(self.spec.execution) :: -1]
        ways: list[tuple[Execution, bool]] = [(each, True) for each in executions if fused and each != "eager"]
        ways += [(each, False) for each in executions if self._on_gpu or each != "graphed"]
        problems: dict[Execution, str] = {}
        for execution, is_fused in ways:
            if not (problem := (yield from self._prepare(execution, shapes, fused=is_fused))):
                break
            problems[execution] = problem
        faster = executions[: executions.index(execution)]
        self._fallbacks += [f"execution: {each} failed ({problems[each]})" for each in faster if each in problems]
        if execution in problems:
            self._fallbacks.append(f"the fused layers failed ({problems[execution]})")
        return execution

    def _prepare(
        self, execution: Execution, shapes: Sequence[Shape], *, fused: bool
    ) -> Generator[Heartbeat, None, str | None]:
        """Warms up and captures `execution` for every shape, and the optimizer's step. Returns any rank's error.

        Eager execution has nothing to fall back to, so its errors are raised.
        """
        updater = self.updater
        # CUDA replays a graph with branches on dozens of streams, which would fill the hardware queues of nvJPEG.
        updater.forward_backward.choose(execution, self.spec.cpus, fused=fused, one_stream=self.loader.decodes_on_gpu)
        if execution == "eager" and not self._on_gpu:
            return None

        def prepare(step: Callable[[MicroBatch, int], None], shape: Shape, stopped: int) -> None:
            step(self.sample(shape), stopped)

        passes, phases = updater.forward_backward, updater.stopped_layers()
        steps = [
            *(partial(prepare, passes.warm_up, *case) for case in product(shapes, phases)),
            *(partial(updater.warm_up_step, stopped) for stopped in phases),
            *(partial(prepare, passes.capture, *case) for case in product(shapes, phases)),
            *(partial(updater.capture_step, stopped) for stopped in phases),
        ]
        for step in steps:
            yield Heartbeat(_COMPILING_S if execution == "compiled" or fused else 0)
            if problem := self._attempt(step, optional=execution != "eager"):
                updater.forward_backward.choose("eager")
                # A dropped graph that is garbage-collected during the next capture would break that capture.
                gc.collect()
                return problem
        return None

    def _attempt(self, step: Callable[[], None], *, optional: bool = True) -> str | None:
        """Runs `step`, and returns the first error of any rank, or None if it worked on all.

        A step that runs out of memory is retried after the GPU's image cache is freed, and raises if there is no cache
        to free. An `InputError` is always raised, and so is any error of a step that is not `optional`.
        """
        problem, out_of_memory = None, False
        try:
            step()
        except Exception as error:
            out_of_memory = is_out_of_memory(error, on_gpu=self._on_gpu)
            if isinstance(error, InputError) or (not gpu_cache_bytes() if out_of_memory else not optional):
                raise
            logging.getLogger(__name__).info("falling back", exc_info=True)
            problem = f"{type(error).__name__}: {first_line(error)}"
        if out_of_memory:
            gc.collect()
            release_gpu_cache()
            return self._attempt(step, optional=optional)
        return next(filter(None, self.group.all_gather(problem)), None)

    def _leave_room(self) -> None:
        """Frees the GPU's image cache, unless the layout could double its memory and still leave `_SPARE_BYTES` free.

        That margin is more than an evaluation needs.
        """
        device, cached = self.group.device, gpu_cache_bytes()
        if cached and free_bytes(device) < torch.cuda.memory_reserved(device) - cached + _SPARE_BYTES:
            release_gpu_cache()


@cache
def _freeze_gc(*, with_compiler: bool) -> None:
    """Hides PyTorch's own objects from the garbage collector.

    A full collection over them takes a third of a second, and would land in timed updates. So would the imports that
    PyTorch puts off until their first use. Its compiler takes seconds to import, and CUDA graphs do not need it.
    """
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # The first backward pass imports it.
    if with_compiler:
        importlib.import_module("torch._dynamo")
    gc.collect()
    gc.freeze()

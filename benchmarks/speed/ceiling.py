"""Times a network as plain PyTorch gives it at best: under `torch.compile`, in a CUDA graph, without data or loss."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from benchmarks.speed import CUDA_DEFAULTS, WINDOWS
from benchmarks.speed.native import Case, only_rank, trial_of
from benchmarks.speed.turns import Results
from trainers._engine.session import TrainSession

_WINDOW_S, _COMPILING_CORES = 0.4, 4


def ceiling(name: str, case: Case, wait_for_turn: Callable[[], None]) -> Results:
    """A `Job`, once it has its name and case. It times what a profile calls the network alone."""
    os.environ |= CUDA_DEFAULTS
    (project, spec), began = trial_of(case), time.perf_counter()
    spec = replace(spec, execution="compiled", fused_layers=False, cpus=min(spec.cpus, _COMPILING_CORES))
    with only_rank() as group, closing(TrainSession(project, spec, group)) as session:
        list(session.start([project.input]))
        started, batch = session.started(), session.sample(project.input)
        if started.fallbacks:
            raise RuntimeError(f"{name}: {started.fallbacks}")
        session.updater.prepare_network_only(batch)
        figures = {"start_up_s": time.perf_counter() - began, "device_name": started.device_name}
        wait_for_turn()

        def train(updates: int) -> None:
            for _ in range(updates):
                session.updater.update_network_only(batch)

        updates = 1 + int(2 * _WINDOW_S / session.seconds_of(partial(train, 2)))
        seconds = [session.seconds_of(partial(train, updates)) for _ in range(WINDOWS)]
        yield name, figures | {"images_per_s": [updates * spec.layout.global_batch / each for each in seconds]}

"""Runs timings in processes of their own, which get ready side by side and are then timed one at a time."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, Any]
Results = Iterator[tuple[str, Figures]]
Job = Callable[[Callable[[], None]], Results]
"""Gets ready, calls its argument to wait for its turn, and then yields the figures of its cases."""


def in_turns(jobs: Sequence[Job]) -> Results:
    """Yields all jobs' figures in order. A job that fails does not stop the others, but is an error at the end."""
    context, pipes, failures = multiprocessing.get_context("spawn"), [], 0
    with ExitStack() as stack:
        for job in jobs:
            ours, theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(job, theirs))).start()
            stack.callback(process.terminate)
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.poll(None)
        for pipe in pipes:
            try:
                pipe.recv()
                pipe.send("go")
                yield from iter(pipe.recv, None)
            except (EOFError, ConnectionError):
                failures += 1
    if failures:
        raise RuntimeError(f"{failures} of {len(jobs)} timings failed, for the causes above")


def _serve(job: Job, pipe: Connection) -> None:
    def wait_for_turn() -> None:
        pipe.send("ready")
        pipe.recv()

    for result in job(wait_for_turn):
        pipe.send(result)
    pipe.send(None)

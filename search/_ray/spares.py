"""Has a private Ray start spare processes that import PyTorch, so that a new worker need not wait for that.

Ray can preload modules, but only in all of its processes. That would delay every later Tune actor and every task, such
as the request for checkpoints. So this file also runs as a script before each process, and picks out the spare ones.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PRELOAD = "--worker-preload-modules=torch,torch.fx.experimental.symbolic_shapes"
_count = ContextVar("spares", default=0)


@contextmanager
def keeping_spares(count: int) -> Iterator[None]:
    """A private Ray that starts within this context starts `count` spare processes, and never replaces them."""
    token = _count.set(count)
    try:
        yield
    finally:
        _count.reset(token)


def spare_variables() -> dict[str, str]:
    """Returns Ray's settings to start the spares, and to keep them while trials have reserved every core."""
    count = _count.get()
    return {"RAY_enable_worker_prestart": "1", "RAY_num_workers_soft_limit": str(count)} if count else {}


def with_spares(argument: str) -> str:
    """Edits one argument of the raylet's command."""
    from ray._private import workers

    flag, count = argument.partition("=")[0], _count.get()
    if count and flag == "--num_prestart_python_workers":
        return f"{flag}={count}"
    if count and flag == "--python_worker_command":
        script = str(Path(workers.__path__[0], "default_worker.py"))
        return argument.replace(subprocess.list2cmdline([script]), subprocess.list2cmdline([__file__, script]))
    return argument


if __name__ == "__main__":
    is_spare = os.environ.get("RAY_JOB_ID") == "ffffffff"  # A process that Ray starts on demand has a real job's id.
    os.execv(sys.executable, [*(word for word in sys.orig_argv if word != __file__), *[_PRELOAD] * is_spare])

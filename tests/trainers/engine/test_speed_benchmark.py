"""The speed benchmarks time one job at a time."""

import time
from functools import partial
from importlib import import_module

import pytest

from benchmarks.speed.turns import in_turns

# A spawned process must find its job by name, which it cannot in a test module.
JOB = """
import time
def job(name, wait_for_turn):
    assert name != "broken"
    ready = time.time()
    wait_for_turn()
    yield name, {"ready": ready, "timed": time.time()}
"""


def test_jobs_are_timed_in_turn_once_all_are_ready_and_a_failure_costs_only_its_own(tmp_path, monkeypatch):
    (tmp_path / "timed_job.py").write_text(JOB)
    monkeypatch.syspath_prepend(tmp_path)
    job, found = import_module("timed_job").job, {}
    with pytest.raises(RuntimeError, match="1 of 3 timings failed"):
        found.update(in_turns([partial(job, name) for name in ("first", "broken", "last")]))
    assert (
        max(each["ready"] for each in found.values()) < found["first"]["timed"] < found["last"]["timed"] < time.time()
    )

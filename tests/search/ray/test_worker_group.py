"""When a worker is told to train on. The tests of `train` run the same on a real Ray."""

from types import SimpleNamespace

import pytest

from search._ray import worker_group
from tests.search.reports import evaluated, progress


@pytest.mark.parametrize(("runs_ahead", "started"), [(False, [1, 1]), (True, [1, 2, 2])])
def test_only_a_training_goes_on_before_the_driver_has_handled_its_evaluation(monkeypatch, runs_ahead, started):
    stretches = [[progress(16), evaluated(16, 0.5)], [progress(32)]]
    group = worker_group.WorkerGroup(SimpleNamespace(stall_timeout_s=1), {}, 1)
    worker = SimpleNamespace(advance=SimpleNamespace(remote=lambda: iter(stretches.pop(0))))
    monkeypatch.setattr(worker_group.WorkerGroup, "_working", [worker])
    monkeypatch.setattr(worker_group, "_next_of", lambda given, _: {0: x} if (x := next(given[0], None)) else {})
    assert [2 - len(stretches) for _ in group._advance(1, runs_ahead=runs_ahead)] == started

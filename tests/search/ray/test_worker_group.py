"""When a worker is told to train on. The tests of `train` run the same on a real Ray."""

import sys

from tests.search.commands import started

# Ray is imported in a process of its own, since other tests check that bad input never imports it.
CHECK = """\
from types import SimpleNamespace
from search._ray import worker_group
from trainers._api.messages import Evaluated, Heartbeat, Score

worker_group._next_of = lambda given, _: {0: x} if (x := next(given[0], None)) else {}
for runs_ahead, expected in ((False, [1, 1]), (True, [1, 2, 2])):
    stretches = [[Heartbeat(), Evaluated(16, Score(0.5, 0.2, ()), 1.0, b"")], [Heartbeat()]]
    worker = SimpleNamespace(advance=SimpleNamespace(remote=lambda: iter(stretches.pop(0))))
    worker_group.WorkerGroup._working = [worker]
    group = worker_group.WorkerGroup(SimpleNamespace(stall_timeout_s=1), {}, 1)
    begun = [2 - len(stretches) for _ in group._advance(1, runs_ahead=runs_ahead)]
    assert begun == expected, begun
"""


def test_only_a_training_goes_on_before_the_driver_has_handled_its_evaluation(tmp_path):
    with started([sys.executable, "-c", CHECK], tmp_path) as command:
        command.finish()

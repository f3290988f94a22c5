"""Spare processes of a real Ray, in a process of its own as in a command."""

import sys

import pytest

from search._core.hardware import Hardware, Node
from search._driver.sweep import _spares
from search._plan.build import make_plan
from search._plan.inputs import read_inputs
from tests.search.commands import started, write_sweep

THREE_ACTORS = """\
import sys, time
from search._core.hardware import Hardware, Node
from search._ray import cluster, spares

class Actor:
    def has_torch(self):
        return "torch" in sys.modules

with spares.keeping_spares(2), cluster.started(Hardware((Node(2, 1),), ("GPU-absent",))):
    import ray
    actors = []
    for cpus, gpus in ((2, 0), (0, 1), (0, 0)):
        actors.append(ray.remote(num_cpus=cpus, num_gpus=gpus)(Actor).remote())
        print(ray.get(actors[-1].has_torch.remote()))
        time.sleep(0.75 * cpus)  # By default, Ray ends an idle process after a second without a free core.
"""


@pytest.mark.slow
def test_spares_wait_while_every_core_is_taken_and_no_other_process_preloads(tmp_path):
    with started([sys.executable, "-c", THREE_ACTORS], tmp_path) as command:
        assert command.finish().split()[-3:] == ["True", "True", "False"]


@pytest.mark.parametrize(("cpus", "gpus", "count"), [(1, 0, 0), (2, 0, 1), (16, 1, 4), (16, 2, 0)])
def test_spares_leave_half_of_the_cores_free_and_never_see_several_gpus(tmp_path, cpus, gpus, count):
    hardware = Hardware((Node(cpus, gpus),), tuple(f"GPU-{index}" for index in range(gpus)))
    assert _spares(make_plan(read_inputs(write_sweep(tmp_path, "")), hardware)) == count

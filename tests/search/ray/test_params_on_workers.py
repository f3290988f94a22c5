"""Trials with params on one reused worker of a real Ray, through the profiler and through Tune."""

import pickle
import sys
from dataclasses import replace

import pytest

from search._core.hardware import Hardware, Node
from search._plan.build import make_plan
from search._plan.inputs import read_inputs
from tests.backends import write_project, yolov3_style
from tests.exports import lively_network
from tests.search.commands import started
from trainers._api.params import Params
from trainers._api.settings import Settings
from trainers._api.trainer import WorkerContext

TRAIN = """\
import contextlib, pathlib, pickle, types
from search._driver.resources import plan_for_profiling, start_profiler
from search._plan.inputs import read_inputs
from trainers._api.messages import Checkpoint, Finished

class Controller:
    exhausted = property(lambda self: len(tuned) == len(specs))
    tick = see_capacity = checkpoint_of = lambda *_: None
    busy = False
    def start_next(self):
        if not (self.busy or self.exhausted):
            self.busy = True
            return types.SimpleNamespace(id=f"t{len(tuned)}", gpus=1, role="search", device="cpu")
    def spec_of(self, trial):
        return specs[len(tuned)]
    def receive(self, trial_id, report):
        assert not hasattr(report, "reason"), report
        if isinstance(report, Finished):
            tuned.append(report.weights)
            self.busy = False
        return self.busy

specs, tuned, saved = pickle.loads(pathlib.Path("specs").read_bytes()), [], pathlib.Path("checkpoint").absolute()
with contextlib.ExitStack() as stack:
    plan, resources = plan_for_profiling(stack, read_inputs(pathlib.Path("sweep.yaml")), None, None, None, print)
    pathlib.Path("wide.cfg").unlink()  # No worker may need the file.
    profiler = start_profiler(stack, resources, plan)
    saved.write_bytes(next(each for each in list(profiler.train(specs[0])) if isinstance(each, Checkpoint)).content)
    assert profiler.profile(specs[1], "speed").profiled.images_per_s
    resumed = list(profiler.train(specs[0], saved))[-1].weights
    score = profiler.score(specs[0], resumed)
    from search._ray.tuning import run_trials
    run_trials(plan, Controller(), None, lambda: None)
pathlib.Path("out").write_bytes(pickle.dumps((tuned, resumed, score)))
"""


@pytest.mark.slow
def test_each_trial_on_a_reused_worker_has_its_own_params(tmp_path, alone):
    keys = "cpus_per_gpu: 1\nweights: net.weights\nsearch: {gpus: 1, global_batch: 8, params: {cfg: [wide.cfg]}}"
    path = write_project(tmp_path, "native", keys, filters=128, max_batches=6, burn_in=2, steps="4,5", width=32)
    text = (tmp_path / "net.cfg").read_text()
    (tmp_path / "wide.cfg").write_text(yolov3_style(filters=128).replace("filters=32", "filters=48"))
    weights = lively_network(text).weights(0)
    (tmp_path / "net.weights").write_bytes(replace(weights, layers={n: weights.layers[n] for n in (0, 1)}).to_bytes())
    plan = make_plan(read_inputs(path), Hardware((Node(1, 0),)))
    tried = [Params(cfg="wide.cfg", height=32), Params(decay=0.1), Params()]
    specs = [plan.spec_for(plan.baseline.layout, 0.002, 0, Settings(params=params)) for params in tried]
    specs = [replace(spec, checkpoint_s=0, evaluate_at=()) for spec in specs]
    (tmp_path / "specs").write_bytes(pickle.dumps(specs))
    context, trainers = WorkerContext((), tmp_path, alone()), [plan.trainer_for(params) for params in tried]
    with started([sys.executable, "-c", TRAIN], tmp_path) as command:
        expected = [list(each.train(spec, context))[-1].weights for each, spec in zip(trainers, specs, strict=True)]
        command.finish()
    tuned, resumed, score = pickle.loads((tmp_path / "out").read_bytes())
    assert len(set(expected)) == len(tried)
    assert [*tuned, resumed] == [*expected, expected[0]]
    assert score == list(trainers[0].score(specs[0], context, resumed))[-1].score

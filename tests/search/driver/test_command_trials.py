"""What the controller does with the reports of a command's trials."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from search._core.hardware import Hardware, Node
from search._core.trial import Lost
from search._driver.controller import TrialController
from search._plan.build import make_plan
from search._plan.inputs import read_inputs
from search._report.result_files import Results
from search._store.database import SweepDatabase
from search._store.requests import Addition
from tests.backends import write_command
from tests.search.builders import state_of
from tests.search.reports import progress
from trainers._api.messages import Evaluated, Finished, Score


def plan_in(folder):
    keys = {"search": {"global_batch": 10}, "budget": {"trials": 3}, "goal": {"metric": "loss", "optimize": "metric"}}
    return make_plan(read_inputs(write_command(folder, **keys)), Hardware((Node(1, 1),)))


@pytest.fixture
def sweep(tmp_path):
    plan = plan_in(tmp_path)
    with closing(SweepDatabase.create(tmp_path, state_of(plan))) as database:
        yield TrialController(plan, database, Results(plan, database, tmp_path), lambda trial: None), database


def goes_on(controller, trial, images, loss):
    controller.receive(trial.id, replace(progress(images), loss=None, metrics={"loss": loss, "train_s": 7}))
    return controller.receive(trial.id, Evaluated(images, Score.reported({"loss": loss}), 0))


def test_a_high_loss_is_pruned_and_no_reported_name_replaces_one_of_ours(sweep):
    controller, database = sweep
    baseline = controller.start_next()
    assert goes_on(controller, baseline, 250, 40)
    assert goes_on(controller, baseline, 1000, 20)
    controller.receive(baseline.id, Finished(b""))
    assert not goes_on(controller, controller.start_next(), 250, 60)
    assert goes_on(controller, controller.start_next(), 250, 10)
    assert [(each.status, each.metrics["loss"]) for each in database.trials] == [
        ("finished", 20),
        ("pruned", 60),
        ("running", 10),
    ]
    assert [point.value for point in database.curves(baseline.id, "reported/train_s")] == [7, 7]
    assert database.curves(baseline.id, "map*") == []


def test_a_trials_folder_starts_empty_and_survives_a_retry(sweep, tmp_path):
    controller, _ = sweep
    (checkpoint := tmp_path / "trials" / "t000" / "output" / "last.pt").parent.mkdir(parents=True)
    checkpoint.touch()
    trial = controller.start_next()
    assert (controller.spec_of(trial).folder, checkpoint.exists()) == (tmp_path / "trials" / "t000", False)
    checkpoint.parent.mkdir(parents=True)
    checkpoint.touch()
    controller.receive(trial.id, Lost("failed", "a node died"))
    assert (controller.start_next().restarts, checkpoint.exists()) == (1, True)


def test_an_added_trial_that_waits_for_devices_is_a_caveat(sweep, tmp_path):
    controller, database = sweep
    baseline = controller.start_next()
    goes_on(controller, baseline, 1000, 20)
    controller.receive(baseline.id, Finished(b""))
    addition = Addition({"gpus": 2, "global_batch": 10, "subdivisions": 1}, 1, "recipe", 1, {}, {}, {})
    database.update_state(additions={"first": vars(addition)})
    Results(plan_in(tmp_path), database, tmp_path).conclude()
    caveats = json.loads((tmp_path / "result.json").read_text())["caveats"]
    assert "For lack of devices, 1 added trial must wait for a later run." in caveats

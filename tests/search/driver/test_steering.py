"""`add`, `stop` and `warm_start`, and one real sweep of params that is steered while it runs."""

import csv
import json
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import yolosweep as api
from search._cli.main import main
from search._core.hardware import Hardware, Node
from search._core.trial import Lost
from search._driver.controller import TrialController
from search._plan.compatibility import refuse_lost_params
from search._plan.metadata import whereabouts
from search._report.param_caveats import param_caveats
from tests.search.builders import plan_of, state_of
from tests.search.builders import trial as made_up
from tests.search.commands import free_port, result_of, started, wait_for, write_sweep, yolosweep
from tests.search.instant import active_runs
from tests.search.reports import finish, progress
from tests.search.simulated import swept, usual_speed
from tests.support import demo_text
from trainers._api.messages import Checkpoint
from trainers._io.errors import InputError

ONE_LAYOUT = "search: {gpus: 1, global_batch: 16, subdivisions: 2, optimizer: recipe, length: {low: 1}%s}\n"


@pytest.fixture
def steered(sweep_of, tmp_path):
    def build(trials=1, more=""):
        text = f"{ONE_LAYOUT % more}goal: {{optimize: map}}\nbudget: {{trials: {trials}, confirm_seeds: 0}}"
        return sweep_of(text, sweep_file=whereabouts(tmp_path / "sweep.yaml", tmp_path))

    return build


def resumed(sweep):
    return TrialController(sweep.plan, sweep.database, sweep.results, lambda trial: None)


def test_an_added_trial_runs_exactly_as_asked_beyond_the_budget_and_however_near_another(steered, tmp_path):
    sweep = steered()
    finish(sweep.controller, sweep.controller.start_next(), 0.8)
    assert sweep.controller.exhausted
    asked = ["gpus=2", "global_batch=32", "learning_rate=0.00731", "decay=1e-4", "flip=false", "hue=0.1"]
    for assignments in (asked, asked, ["lr_factor=1.01"]):
        assert main(["add", str(tmp_path), *assignments]) == 0
    sweep.controller.tick()
    controller, trials = resumed(sweep), []
    while trial := controller.start_next():
        trials.append(trial)
        finish(controller, trial, 0.8 + trial.number / 100)
    exactly = (2, 32, 0.00731, {"decay": 0.0001, "flip": False})
    assert [(t.gpus, t.global_batch, t.learning_rate, t.params) for t in trials] == [
        exactly,
        exactly,
        (1, 16, 0.00404, {}),
    ]
    assert resumed(sweep).exhausted
    first, second = result_of(tmp_path)["trials"][:2]
    assert (first["params"], second["origin"]) == ({"decay": 0.0005, "flip": True}, "add")


@pytest.mark.parametrize(
    ("assignments", "batch", "params"),
    [
        ("global_batch=064 burn_in=010", 64, {"burn_in": 10}),
        ("steps='100,200'", 16, {"steps": "100,200"}),
        ("mosaic_bound=1 mosaic=1", 16, {"mosaic": True, "mosaic_bound": True}),
        ("global_batch=64 policy=exp gamma=0.99", 64, {"policy": "exp", "gamma": 0.99}),
    ],
)
def test_added_values_are_read_as_in_a_sweep_file_and_together(steered, tmp_path, assignments, batch, params):
    sweep = steered()
    finish(sweep.controller, sweep.controller.start_next(), 0.8)
    assert main(["add", str(tmp_path), *assignments.split()]) == 0
    sweep.controller.tick()
    finish(sweep.controller, trial := sweep.controller.start_next(), 0.9)
    sweep.results.conclude()
    assert (trial.global_batch, trial.params) == (batch, params)
    # Only a param of the warm-up keeps a larger batch from the search's own.
    assert (trial.warmup_updates is not None) == ("gamma" in params)


def test_an_added_trial_takes_none_of_the_searchs_trials(steered, tmp_path):
    sweep = steered(trials=3)
    assert main(["add", str(tmp_path), "hue=0.2"]) == 0
    sweep.controller.tick()
    while trial := sweep.controller.start_next():
        finish(sweep.controller, trial, 0.8)
    assert [trial.origin for trial in sweep.database.trials] == [None, "add", None, None]


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("global_batch", "is not KEY=VALUE"),
        ("globl_batch=32", "did you mean 'global_batch'"),
        ("momentun=0.9", "did you mean 'momentum'"),
        ("global_batch=17", "not a positive multiple"),
        ("global_batch=1.5", "whole number"),
        ("global_batch=64000", "less than one update"),
        ("gpus=8", "room for 4 GPUs"),
        ("learning_rate=0,01", "must be a number above 0"),
        ("learning_rate=0.1 lr_factor=2", "both set the learning rate"),
        ("optimizer=lion", "Give sgd or"),
        ("optimizer=muon momentum=0.5", "ignores momentum"),
        ("mosaic=0 mosaic_bound=1", "mosaic_bound has no effect beside"),
        ("policy=poly steps=100,200", "steps has no effect beside"),
        ("policy=exp", "needs gamma"),
        ("global_batch=1:04", "must be a whole number"),
        ("hue=[0,1]", "is not a single value"),
        ("hue=0 hue=0.2", "given twice"),
    ],
)
def test_a_bad_addition_exits_2_and_queues_nothing(steered, tmp_path, capsys, assignments, message):
    steered()
    assert main(["add", str(tmp_path), *assignments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "requests").exists()


@pytest.mark.parametrize("is_running", [True, False])
def test_a_stopped_trial_is_never_resumed(steered, tmp_path, capsys, is_running):
    sweep = steered(trials=2)
    controller = sweep.controller
    baseline, trial = controller.start_next(), controller.start_next()
    for report in (progress(160), Checkpoint(160, b"state")):
        controller.receive(trial.id, report)
    assert [main(["stop", str(tmp_path), name]) for name in (baseline.id, "t009", "1")] == [2, 2, 0]
    assert "is the baseline" in capsys.readouterr().err
    finish(controller, baseline, 0.8)
    if is_running:
        controller.tick()
        assert not controller.receive(trial.id, progress(320))
    assert resumed(sweep).exhausted
    assert sweep.database.trial(trial.id).status == "stopped"
    assert not list(tmp_path.glob("checkpoints/*/*"))
    assert main(["stop", str(tmp_path), trial.id]) == 2


def test_a_crashed_trial_that_is_stopped_is_not_tried_again(steered, tmp_path):
    sweep = steered(trials=2)
    baseline, trial = sweep.controller.start_next(), sweep.controller.start_next()
    finish(sweep.controller, baseline, 0.8)
    while sweep.database.trial(trial.id).status != "failed":
        sweep.controller.receive(trial.id, Lost("failed", "boom", raised=True))
        sweep.controller.start_next()
    assert main(["stop", str(tmp_path), trial.id]) == 0
    sweep.controller.tick()
    assert resumed(sweep).exhausted


def test_an_added_trial_that_no_longer_fits_blocks_no_other(steered, tmp_path):
    sweep = steered()
    finish(sweep.controller, sweep.controller.start_next(), 0.8)
    assert [main(["add", str(tmp_path), each]) for each in ("gpus=2", "hue=0.2")] == [0, 0]
    sweep.plan = replace(sweep.plan, hardware=Hardware((Node(16, 1),)))
    controller = resumed(sweep)
    finish(controller, trial := controller.start_next(), 0.8)
    assert (trial.params, controller.exhausted) == ({"hue": 0.2}, True)
    sweep.results.conclude()
    assert any("1 added trial must wait" in each for each in result_of(tmp_path)["caveats"])


def test_a_resume_names_an_earlier_trial_whose_model_is_gone_before_it_trains(tmp_path):
    with pytest.raises(InputError, match=r"t001 may still win.*gone\.cfg"):
        refuse_lost_params(plan_of(tmp_path, ""), [made_up("t001", 0.8, params={"cfg": "gone.cfg"})])


def test_warm_start_tries_the_old_best_first_and_judges_it_anew(steered, tmp_path):
    params = ", params: {hue: {low: 0, high: 0.3}, decay: [0.0005, 0.002]}"
    old = steered(trials=6, more=params)
    while trial := old.controller.start_next():
        finish(old.controller, trial, 0.9 if trial.id == "t003" else 0.8 - trial.number / 100)
    old.results.conclude()
    won = old.database.trial("t003")
    (new := tmp_path / "new").mkdir()
    text = f"{ONE_LAYOUT % params}goal: {{optimize: map}}\nbudget: {{trials: 5, confirm_seeds: 0}}\nwarm_start: .."
    plan = plan_of(new, text)
    summary = swept(plan, usual_speed, lambda trial: 0.3 if trial.origin else 0.5)
    hinted = summary.trials[1]
    assert (hinted.params, hinted.learning_rate) == (won.params, won.learning_rate)
    assert [trial.origin for trial in summary.trials] == [None, "warm_start", "warm_start", None, None]
    assert (summary.ranking.best.id, summary.ranking.level) == ("t000", 0.5)

    plain = plan_of(new, f"{ONE_LAYOUT % ''}budget: {{trials: 1}}\nwarm_start: ..")
    assert next(param_caveats(swept(plain, usual_speed, lambda trial: 0.5))).endswith("lacks them: decay, hue.")

    (tmp_path / "sweep.db").unlink()
    assert plan_of(new, text, earlier=state_of(plan)).hints == plan.hints
    with pytest.raises(InputError, match=r"sweep.yaml:6: warm_start names '..', which holds no sweep"):
        plan_of(new, text)


@pytest.fixture(scope="module")
def real(tmp_path_factory, demo_data):
    """A sweep of two image sizes. A long trial is added to it and stopped, and then a short one is added."""
    work = tmp_path_factory.mktemp("steered")
    params = ", lr_factor: {low: 1, high: 1}, params: {imgsz: [32, 64], decay: [0.001]}"
    text = f"{ONE_LAYOUT % params}goal: {{optimize: map}}\nbudget: {{trials: 3, confirm_seeds: 0}}\nmax_concurrent: 1"
    write_sweep(work, text, demo_text(max_batches=60, steps="48,54"))
    folder = work / "out"

    def added():
        return [trial for trial in result_of(folder)["trials"] if trial["origin"]]

    with started(yolosweep("run", "sweep.yaml", "--out", folder), work) as command:
        wait_for(lambda: result_of(folder)["trials"])
        assert main(["add", str(folder), "length_factor=1000"]) == 0
        assert main(["add", str(folder), "learning_rate=0.0041", "hue=0"]) == 0
        assert main(["stop", str(folder), wait_for(added)[0]["id"]]) == 0
        output = command.finish()
    return SimpleNamespace(folder=folder, output=output, result=result_of(folder))


def on_the_real_sweep(test):
    return pytest.mark.slow(pytest.mark.xdist_group("steered")(test))


@on_the_real_sweep
def test_add_and_stop_work_on_a_running_sweep(real):
    added = [(t["status"], t["learning_rate"], t["params"]["hue"]) for t in real.result["trials"] if t["origin"]]
    assert added == [("stopped", 0.004, 0.1), ("finished", 0.0041, 0)]
    assert len(real.result["trials"]) == 5


@on_the_real_sweep
def test_each_image_size_has_its_own_profile_and_timing(real):
    assert [each["params"] for each in real.result["profiles"]] == [{}, {"imgsz": 32}]
    times = {32: set(), 64: set()}
    for trial in real.result["trials"]:
        if trial["status"] == "finished" and trial["images_per_s"]:
            times[trial["params"]["imgsz"]].add(trial["predicted_time_s"])
    assert [len(each) for each in times.values()] == [1, 1] and times[32] != times[64]


@on_the_real_sweep
def test_params_reach_the_recipe_mlflow_the_csv_and_the_report(real):
    trials = {trial["id"]: trial for trial in real.result["trials"]}
    best, runs = trials[real.result["best"]], active_runs(real.folder)
    recipe = (real.folder / "best.cfg").read_text().split()
    assert {f"decay={best['params']['decay']}", f"width={best['params']['imgsz']}"} <= set(recipe)
    for row in csv.DictReader((real.folder / "trials.csv").read_text().splitlines()):
        trial = trials[row["id"]]
        logged = runs[trial["mlflow_run_id"]]["data"]["params"]
        assert logged["cfg"] == "net.cfg"
        for name, value in trial["params"].items():
            assert float(logged[name]) == float(row[f"params.{name}"]) == value
    assert runs[real.result["mlflow"]["run_id"]]["data"]["metrics"]["map50"] == best["map50"]
    assert "mAP@0.5 against imgsz" in (real.folder / "report.html").read_text()


@on_the_real_sweep
def test_the_study_opens_in_python_and_in_optuna_dashboard(real):
    scores = {trial["id"]: trial["map50"] for trial in real.result["trials"] if trial["status"] == "finished"}
    study = api.load(real.folder).study()
    assert {trial.user_attrs["id"]: trial.value for trial in study.trials if trial.value is not None} == scores
    port, program = free_port(), Path(sys.executable).with_name("optuna-dashboard")
    with started([program, real.folder / "study.log", "--port", str(port)], real.folder.parent):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        shown = json.load(wait_for(lambda: opener.open(f"http://127.0.0.1:{port}/api/studies/0")))
    assert [trial["values"] for trial in shown["best_trials"]] == [[max(scores.values())]]
    assert {"imgsz", "decay"} <= {param["name"] for param in shown["trials"][0]["params"]}

"""A sweep's decisions and their copy in MLflow, driven by hand-made reports in place of Ray."""

import math
import time
from types import SimpleNamespace

import pytest

from search._conductor import Conductor
from search._errors import SweepError
from search._mlflow.location import Store
from search._mlflow.mirror import Mirror, open_experiment
from search._provenance import first_facts
from search._record import Record
from search._results import Results
from search._terminal import result_table
from search._trial import Lost
from tests.search.builders import plan_of
from tests.search.commands import result_of
from trainers._contract import Diverged, Evaluated, Finished, GpuSample, Progress, Score, Started

ONE_BATCH = "search: {gpus: [1], global_batch: [16]}"


@pytest.fixture
def sweep_of(tmp_path):
    records = []

    def build(text, store=None, experiment="1"):
        plan = plan_of(tmp_path, text)
        records.append(Record.create(tmp_path, first_facts(plan, store or Store("sqlite:////x.db"), experiment)))
        results = Results(plan, records[0], tmp_path)
        conductor = Conductor(plan, records[0], results, lambda trial: None)
        return SimpleNamespace(plan=plan, record=records[0], results=results, conductor=conductor)

    yield build
    records[0].close()


def progress(images, speed=100.0, loss=1.0, samples=()):
    unmeasured = dict.fromkeys(("data_wait_share", "peak_memory_mib", "power_w", "energy_j"))
    measured = {"updates": 1, "loss": loss, "learning_rate": 0.1, "train_s": 1, "images_per_s": speed}
    return Progress(images_seen=images, gpu_samples=samples, **measured, **unmeasured)


def evaluated(images, map50):
    return Evaluated(images, Score(map50, map50 / 2, ()), 1.0)


def finish(conductor, trial, map50, speed=100.0):
    reports = [progress(12800, speed), evaluated(12800, map50), Finished(trial.id.encode())]
    assert [conductor.receive(trial.id, report) for report in reports] == [True, True, False]


def test_a_trial_starts_only_when_its_devices_are_free(sweep_of):
    conductor = sweep_of("budget: {trials: 2}").conductor
    baseline = conductor.start_next()
    assert (conductor.start_next(), conductor.exhausted) == (None, False)
    finish(conductor, baseline, 0.8)
    linear = conductor.start_next()
    assert (linear.role, linear.gpus, linear.learning_rate) == ("linear", 4, 0.016)
    finish(conductor, linear, 0.8)
    assert (conductor.start_next(), conductor.exhausted) == (None, True)


@pytest.mark.parametrize(("limit", "expected"), [("", 4), ("max_concurrent: 2", 2), ("budget: {time: 0s}", 1)])
def test_trials_run_side_by_side_within_the_limits(sweep_of, limit, expected):
    conductor = sweep_of(f"{ONE_BATCH}\n{limit}").conductor
    assert len(list(iter(conductor.start_next, None))) == expected


def test_a_hopeless_trial_is_stopped_at_a_rung_and_nowhere_else(sweep_of):
    sweep = sweep_of(ONE_BATCH)
    baseline, early, late = (sweep.conductor.start_next().id for _ in range(3))
    for images in (3200, 9600):
        assert sweep.conductor.receive(baseline, evaluated(images, 0.8))
    assert not sweep.conductor.receive(early, evaluated(3200, 0.2))
    assert sweep.conductor.receive(late, evaluated(9600, 0.2))
    assert [trial.status for trial in sweep.record.trials] == ["running", "pruned", "running"]


def test_idle_devices_are_filled_while_a_wide_trial_waits(sweep_of):
    sweep = sweep_of("search: {gpus: [1, 4]}")
    conductor = sweep.conductor
    first = list(iter(conductor.start_next, None))
    assert [(trial.id, trial.gpus) for trial in first] == [("t000", 1), ("t002", 1), ("t003", 1), ("t004", 1)]
    for trial in first:
        conductor.receive(trial.id, progress(6400))
    for trial in first:
        assert conductor.start_next() is None, "a new small trial would now outlast the others"
        finish(conductor, trial, 0.8)
    assert conductor.start_next() == sweep.record.trials[1]
    assert sweep.record.trials[1].role == "linear"


@pytest.mark.parametrize("trials", [2, 3, 4, 9])
def test_the_budget_is_kept_whatever_fills_in(sweep_of, trials):
    sweep = sweep_of(f"budget: {{trials: {trials}}}")
    while running := list(iter(sweep.conductor.start_next, None)):
        assert sum(trial.gpus for trial in running) <= 4
        for trial in running:
            finish(sweep.conductor, trial, 0.8)
    assert [trial.id for trial in sweep.record.trials] == [f"t{number:03}" for number in range(trials)]


def test_a_bug_that_fails_every_trial_stops_the_sweep(sweep_of):
    sweep = sweep_of(ONE_BATCH)
    while trial := sweep.conductor.start_next():
        sweep.conductor.receive(trial.id, Lost("failed", "the traceback"))
    assert len(sweep.record.trials) == 3
    with pytest.raises(SweepError, match="the traceback"):
        sweep.conductor.check_outcome()


def test_crashes_keep_the_winner_and_qualify_the_verdict(sweep_of, tmp_path):
    sweep = sweep_of("")
    finish(sweep.conductor, sweep.conductor.start_next(), 0.8)
    while trial := sweep.conductor.start_next():
        sweep.conductor.receive(trial.id, Lost("failed", "NCCL error"))
    sweep.conductor.check_outcome()
    sweep.results.conclude()
    result = result_of(tmp_path)
    assert result["best"] == "t000"
    assert result["reason"].endswith("Some trials crashed, so this settles little.")
    assert result["caveats"][0] == "Only 4 of 16 trials ran: 3 trials in a row crashed."
    assert "t001 on 4 GPUs" in result["caveats"][1]


@pytest.mark.parametrize(("goal", "baseline"), [("time", "134.0 s"), ("gpu_hours", "134.0 s"), ("cost", "1.34")])
def test_the_table_fits_a_terminal_and_shows_the_goal(sweep_of, goal, baseline):
    sweep = sweep_of(f"goal: {{optimize: {goal}, price_per_gpu_hour: 36}}\nbudget: {{trials: 2}}")
    finish(sweep.conductor, sweep.conductor.start_next(), 0.8)
    sweep.conductor.receive(sweep.conductor.start_next().id, Diverged("NaN"))
    lines = result_table(sweep.plan, sweep.record.trials, sweep.results.ranking()).splitlines()
    assert lines[2].endswith(baseline)
    assert "diverged" in lines[3]
    assert max(map(len, lines)) < 80


def test_devices_that_never_come_are_not_waited_for_forever(sweep_of, monkeypatch):
    conductor, now = sweep_of(ONE_BATCH).conductor, time.monotonic()
    first, _ = conductor.start_next(), conductor.start_next()
    conductor.receive(first.id, Started("card", "bf16", "nccl", {}))
    monkeypatch.setattr(time, "monotonic", lambda: now + 700)
    conductor.check_placement()
    finish(conductor, first, 0.8)
    monkeypatch.setattr(time, "monotonic", lambda: now + 1400)
    with pytest.raises(SweepError, match="t001 waited 10 minutes for 1 GPU"):
        conductor.check_placement()


@pytest.mark.parametrize(
    ("scores", "best", "words"),
    [
        ((0.8, 0.8), "t001", "a predicted 28% of the baseline's time"),  # (32 s + 6 evaluations) / (128 s + 6)
        ((0.8, 0.7), "t000", "The baseline wins"),
        ((0.01, 0.7), "t001", "the best mAP found (t001, 0.700) is the standard"),
        ((0.01, 0.02), None, "no finished trial reached mAP@0.5 0.05"),
    ],
)
def test_the_result_names_the_winner_and_holds_its_files(sweep_of, tmp_path, scores, best, words):
    sweep = sweep_of("budget: {trials: 2}")
    for map50, speed in zip(scores, (100, 400), strict=True):
        finish(sweep.conductor, sweep.conductor.start_next(), map50, speed)
    sweep.results.conclude()
    result = result_of(tmp_path)
    assert result["best"] == best
    assert words in result["reason"]
    assert [path.read_text() for path in tmp_path.glob("best.weights")] == ([best] if best else [])


@pytest.mark.slow
def test_mlflow_catches_up_after_an_outage_and_repeats_nothing(sweep_of, tmp_path, monkeypatch):
    store = Store.named(f"sqlite:///{tmp_path}/a b/mlflow.db")
    client, experiment = open_experiment(store, "<b>=1+1 'x'")
    sweep, warnings = sweep_of(ONE_BATCH, store, experiment), []
    mirror = Mirror(client, store, sweep.record, warnings.append)
    trial = sweep.conductor.start_next()
    samples = tuple(GpuSample(0, 100.0 + n, images, 90, 1, None, 5) for n, images in enumerate((8, 16, 16)))
    sweep.conductor.receive(trial.id, progress(16, loss=math.nan, samples=samples))

    def half_succeed(*arguments, log_batch=client.log_batch, **options):
        if not options:  # Metrics arrive, and params do not.
            log_batch(*arguments)
        raise ConnectionError("gone")

    with monkeypatch.context() as outage:
        outage.setattr(client, "log_batch", half_succeed)
        mirror.catch_up()
    mirror.catch_up()
    sweep.conductor.receive(trial.id, progress(32))
    with monkeypatch.context() as outage:
        outage.setattr(client, "log_batch", half_succeed)
        mirror.catch_up()
    assert warnings == ["MLflow is behind the sweep record: gone"]
    finish(sweep.conductor, trial, 0.8)
    sweep.results.conclude()
    assert mirror.close(sweep.results.predictions(), sweep.results.files())

    run = sweep.record.trial(trial.id).mlflow_run_id
    assert len(client.search_runs([experiment])) == 2
    assert client.get_run(sweep.record.facts["mlflow"]["run_id"]).data.params["budget.trials"] == "16"
    assert [math.isnan(point.value) for point in client.get_metric_history(run, "loss")] == [True, False, False]
    utilization = client.get_metric_history(run, "system/gpu_0_utilization_percentage")
    assert [(point.step, point.timestamp) for point in utilization] == [(8, 100_000), (16, 101_000)]
    assert client.get_run(run).data.metrics["system/gpu_0_memory_usage_megabytes"] == 1.048576
    assert "system/gpu_0_power_usage_watts" not in client.get_run(run).data.metrics
    assert len(list((tmp_path / "a b" / "artifacts").rglob("best.*"))) == 2

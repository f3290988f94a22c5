"""A sweep's decisions, driven by made-up reports in place of Ray."""

import time

import pytest

from search._core.errors import SweepError
from search._core.trial import Lost
from tests.search.commands import result_of
from tests.search.reports import ONE_BATCH, THOROUGH, evaluated, finish, progress
from trainers._api.messages import Checkpoint, Evaluated, Finished, Heartbeat, Score, Started
from trainers._io.errors import InputError


def test_a_trial_starts_only_when_its_devices_are_free(sweep_of):
    controller = sweep_of("budget: {trials: 2, confirm_seeds: 0}").controller
    baseline = controller.start_next()
    assert (controller.start_next(), controller.exhausted) == (None, False)
    finish(controller, baseline, 0.8)
    linear = controller.start_next()
    assert (linear.role, linear.gpus, linear.learning_rate) == ("linear", 4, 0.016)
    finish(controller, linear, 0.8)
    assert (controller.start_next(), controller.exhausted) == (None, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(THOROUGH, 4), (f"{THOROUGH}\nmax_concurrent: 2", 2), (ONE_BATCH, 3), (f"{ONE_BATCH}\nbudget: {{time: 0s}}", 1)],
)
def test_trials_run_side_by_side_within_the_limits(sweep_of, keys, expected):
    controller = sweep_of(keys).controller
    assert len(list(iter(controller.start_next, None))) == expected


def test_a_hopeless_trial_is_stopped_at_a_rung_and_nowhere_else(sweep_of):
    sweep = sweep_of(THOROUGH)
    baseline, early, late = (sweep.controller.start_next().id for _ in range(3))
    for images in (3200, 9600):
        assert sweep.controller.receive(baseline, evaluated(images, 0.8))
    assert not sweep.controller.receive(early, evaluated(3200, 0.2))
    assert sweep.controller.receive(late, evaluated(9600, 0.2))
    assert [trial.status for trial in sweep.database.trials] == ["running", "pruned", "running"]


def test_precision_and_recall_are_recorded_unless_a_score_lacks_them(sweep_of):
    sweep = sweep_of(THOROUGH)
    trial = sweep.controller.start_next()
    sweep.controller.receive(trial.id, Evaluated(3200, Score(0.8, 0.4, ()), 1))
    finish(sweep.controller, trial, 0.8)
    recorded = result_of(sweep.results.folder)["trials"][0]
    assert (recorded["precision"], recorded["recall"]) == (0.2, 0.1)
    earlier, later = recorded["evaluations"]
    assert dict(later.items() - earlier.items()) == {"images_seen": 12800, "precision": 0.2, "recall": 0.1}


def test_idle_devices_are_filled_while_a_wide_trial_waits(sweep_of):
    sweep = sweep_of(
        "search: {gpus: [1, 4], optimizer: recipe}\ngoal: {optimize: gpu_hours}", lambda x: 90 + x.micro_batch
    )
    controller = sweep.controller
    first = list(iter(controller.start_next, None))
    assert [(trial.id, trial.gpus) for trial in first] == [("t000", 1), ("t002", 1), ("t003", 1)]
    for trial in first:
        controller.receive(trial.id, progress(6400))
    for trial in first:
        assert controller.start_next() is None, "a new small trial would now outlast the others"
        finish(controller, trial, 0.8 if trial.role == "baseline" else 0.78)
    assert controller.start_next() == sweep.database.trials[1]
    assert sweep.database.trials[1].role == "linear"


@pytest.mark.parametrize("trials", [2, 3, 4, 9])
def test_the_budget_is_kept_whatever_fills_in(sweep_of, trials):
    sweep = sweep_of(f"budget: {{trials: {trials}, confirm_seeds: 0}}")
    while running := list(iter(sweep.controller.start_next, None)):
        assert sum(trial.gpus for trial in running) <= 4
        for trial in running:
            finish(sweep.controller, trial, 0.8)
    assert [trial.id for trial in sweep.database.trials] == [f"t{number:03}" for number in range(trials)]


def test_a_bug_that_fails_every_trial_stops_the_sweep(sweep_of):
    sweep = sweep_of(THOROUGH)
    while trial := sweep.controller.start_next():
        sweep.controller.receive(trial.id, Lost("failed", "the traceback", raised=True))
    assert [(trial.status, trial.restarts) for trial in sweep.database.trials] == [("failed", 1)] * 3
    with pytest.raises(SweepError, match="the traceback"):
        sweep.controller.check_outcome()


def test_crashes_keep_the_winner_and_qualify_the_verdict(sweep_of, tmp_path):
    sweep = sweep_of("")
    finish(sweep.controller, sweep.controller.start_next(), 0.8)
    while trial := sweep.controller.start_next():
        sweep.controller.receive(trial.id, Lost("failed", "NCCL error"))
    sweep.controller.check_outcome()
    sweep.results.conclude()
    result = result_of(tmp_path)
    assert result["best"] == "t000"
    assert result["reason"].endswith("Some trials crashed, so this settles little.")
    assert result["caveats"][0] == "Only 4 of 24 trials ran: 3 trials in a row crashed."
    assert "t001 on 4 GPUs" in result["caveats"][1]


def test_devices_that_never_come_are_not_waited_for_forever(sweep_of, monkeypatch):
    controller, now = sweep_of(THOROUGH).controller, time.monotonic()
    first, _ = controller.start_next(), controller.start_next()
    controller.receive(first.id, Heartbeat())
    monkeypatch.setattr(time, "monotonic", lambda: now + 700)
    controller.tick()
    finish(controller, first, 0.8)
    monkeypatch.setattr(time, "monotonic", lambda: now + 1400)
    with pytest.raises(SweepError, match="t001 waited 600 s for 1 GPU"):
        controller.tick()


@pytest.mark.parametrize(
    ("scores", "best", "words"),
    [
        ((0.8, 0.8), "t001", "a predicted 28% of the baseline's time"),  # (32 s + 6 evaluations) / (128 s + 6)
        ((0.8, 0.7), "t000", "The baseline wins"),
        ((0.01, 0.7), "t001", "t001 (mAP@0.5 0.700) takes its place as the reference"),
        ((0.01, 0.02), None, "no finished trial reached mAP@0.5 0.05"),
    ],
)
def test_the_result_names_the_winner_and_holds_its_files(sweep_of, tmp_path, scores, best, words):
    sweep = sweep_of("budget: {trials: 2, confirm_seeds: 0}")
    for map50, speed in zip(scores, (100, 400), strict=True):
        finish(sweep.controller, sweep.controller.start_next(), map50, speed)
    sweep.results.conclude()
    result = result_of(tmp_path)
    assert result["best"] == best
    assert words in result["reason"]
    assert [path.read_text() for path in tmp_path.glob("best.weights")] == ([best] if best else [])


def test_a_crashed_trial_goes_on_from_its_checkpoint_a_bounded_number_of_times(sweep_of):
    sweep = sweep_of(f"{ONE_BATCH}\nbudget: {{trials: 1}}\nrecovery: {{retries: 2}}")
    controller, starts = sweep.controller, []
    while trial := controller.start_next():
        starts.append((trial.restarts, trial.images_seen))
        if trial.restarts == 2:  # A new checkpoint resets its retries.
            controller.receive(trial.id, Checkpoint(160, b"state"))
        controller.receive(trial.id, progress(320))
        assert not controller.receive(trial.id, Lost("failed", "the actor died"))
    assert starts == [(0, 0), (1, 0), (2, 0), (3, 160), (4, 160)]
    assert [(trial.id, trial.status) for trial in sweep.database.trials] == [("t000", "failed")]
    assert [point.images_seen for point in sweep.database.curves("t000", "loss")] == [320]


def test_running_out_of_memory_is_not_retried(sweep_of):
    controller = sweep_of(f"{ONE_BATCH}\nbudget: {{trials: 1}}").controller
    controller.receive(controller.start_next().id, Lost("oom", "out of memory"))
    assert controller.exhausted


def test_a_trial_that_has_fitted_before_is_retried_when_memory_runs_out(sweep_of):
    sweep = sweep_of(f"{ONE_BATCH}\nbudget: {{trials: 1}}")
    trial = sweep.controller.start_next()
    for report in (Checkpoint(16, b"state"), Lost("failed", "the node died")):
        sweep.controller.receive(trial.id, report)
    while sweep.controller.start_next():
        sweep.controller.receive(trial.id, Lost("oom", "out of memory"))
    assert [(each.status, each.restarts) for each in sweep.database.trials] == [("oom", 3)]


def test_a_trial_that_goes_back_is_not_judged_again_at_a_rung(sweep_of):
    controller = sweep_of(f"{ONE_BATCH}\nbudget: {{trials: 2}}").controller
    baseline, early = (controller.start_next().id for _ in range(2))
    assert controller.receive(early, evaluated(3200, 0.2))
    controller.receive(early, Lost("failed", "the node died"))
    controller.receive(baseline, evaluated(3200, 0.8))
    assert controller.receive(controller.start_next().id, evaluated(3200, 0.2))


def test_a_trials_score_is_that_of_the_attempt_whose_weights_are_kept(sweep_of):
    sweep = sweep_of(f"{ONE_BATCH}\nbudget: {{trials: 1}}")
    trial = sweep.controller.start_next()
    for report in (evaluated(6400, 0.4), progress(12800), evaluated(12800, 0.9), Lost("failed", "the actor died")):
        sweep.controller.receive(trial.id, report)
    sweep.controller.receive(sweep.controller.start_next().id, evaluated(6400, 0.5))
    finish(sweep.controller, trial, 0.8)
    assert [point.value for point in sweep.database.curves("t000", "map50")] == [0.4, 0.8]
    assert [each["map50"] for each in sweep.database.trial("t000").evaluations] == [0.4, 0.8]
    assert sweep.database.trial("t000").map50 == 0.8


def test_two_checkpoints_are_kept_until_the_trial_has_a_result(sweep_of, tmp_path):
    controller = sweep_of(THOROUGH).controller
    trial = controller.start_next()
    for images in (16, 32, 48):
        controller.receive(trial.id, Checkpoint(images, b"%d" % images))
    assert sorted(path.read_bytes() for path in tmp_path.rglob("*.npz")) == [b"32", b"48"]
    controller.receive(trial.id, Finished(b""))
    assert list(tmp_path.rglob("*.npz")) == []


def test_nodes_that_join_are_used(sweep_of):
    controller = sweep_of(THOROUGH).controller
    assert len(list(iter(controller.start_next, None))) == 4
    controller.see_capacity(6)
    assert len(list(iter(controller.start_next, None))) == 2


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (Started("L4", "bf16", "nccl", {"torch": "2.11.0"}), "the GPU model is L4 for t001, and was H100"),
        (Started("H100 + L4", "bf16", "nccl", {"torch": "2.11.0"}), "t001 was given unlike GPUs"),
        (Started("H100", "fp16", "nccl", {"torch": "2.11.0"}), "the precision is fp16"),
        (Started("H100", "bf16", "nccl", {"torch": "2.12.0"}), "PyTorch is 2.12.0"),
    ],
)
def test_timings_under_other_conditions_are_refused(sweep_of, other, words):
    controller = sweep_of(THOROUGH).controller
    first, second, third = (controller.start_next().id for _ in range(3))
    controller.receive(first, Started("H100", "bf16", "nccl", {"torch": "2.11.0"}))
    assert controller.receive(third, Started("H100", "bf16", "nccl", {"torch": "2.11.1+cu130"}))
    with pytest.raises(InputError, match=words):
        controller.receive(second, other)


def test_the_result_of_a_long_sweep_follows_with_a_delay(sweep_of, tmp_path, monkeypatch):
    monkeypatch.setattr("search._report.result_files._PROMPT_TRIALS", -3_000)
    controller = sweep_of(THOROUGH).controller
    for _ in range(2):
        controller.start_next()
    assert len(result_of(tmp_path)["trials"]) == 1
    later = time.monotonic() + 30
    monkeypatch.setattr(time, "monotonic", lambda: later)
    controller.tick()
    assert len(result_of(tmp_path)["trials"]) == 2

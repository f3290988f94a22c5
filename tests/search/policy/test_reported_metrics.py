"""The search, the pruner and the verdict on metrics of any scale and direction."""

import random
from dataclasses import replace

import pytest

from search._core.hardware import Hardware, Node
from search._core.metric import Metric
from search._plan.build import make_plan
from search._plan.inputs import read_inputs
from search._policy.pruner import reason_to_prune
from search._report.summary_text import explain
from tests.backends import write_command
from tests.search.builders import trial
from tests.search.simulated import profiled_plan, swept, usual_speed

SCALES = {
    "fraction": ("accuracy", lambda quality: 0.9 * quality),
    "percent": ("accuracy", lambda quality: 90 * quality),
    "small loss": ("loss", lambda quality: 0.002 * (2 - quality)),
    "large error": ("error", lambda quality: 5000 * (2 - quality)),
    "negative reward": ("reward", lambda quality: -300 * (2 - quality)),
}
"""Each maps a quality, which is 1 for the recipe, to a reported value that differs from the recipe's by as much."""


def sweep(folder, scale, quality, search=None, **goal):
    name, reported = SCALES[scale]
    recipe = {"global_batch": 16, "learning_rate": 0.1, "images": 64000, "dropout": 0.1}
    search = search or {"global_batch": [16, 32, 64, 128]}
    path = write_command(
        folder,
        recipe=recipe,
        search=search,
        goal={"metric": name, **goal},
        budget={"trainings": 1000},
        changes_speed=[],
    )
    plan = profiled_plan(make_plan(read_inputs(path), Hardware((Node(4, 1),))), usual_speed)

    def measures(each):
        value = reported(quality(each) + random.Random(each.id).gauss(0, 0.001))
        evaluation = {"images_seen": plan.images_of(each), name: value, "eval_s": 0}
        return {"map50": None, "map50_95": None, "metrics": {name: value}, "evaluations": [evaluation]}

    return swept(plan, usual_speed, lambda each: 0, more=measures)


def quality_of(each):
    """A batch of 64 at the full length is the cheapest that keeps the recipe's quality."""
    return 1 - 0.3 * (each.global_batch > 64) - 0.4 * (1 - each.length_factor)


@pytest.mark.parametrize("scale", SCALES)
def test_the_same_trials_lead_to_the_same_winner_on_every_scale(tmp_path, scale):
    summary, usual = (sweep(tmp_path, each, quality_of) for each in (scale, "fraction"))
    best = summary.ranking.best
    assert (best.global_batch, best.length_factor, summary.verdict.deciding.outcome) == (64, 1, "confirmed")
    tried = [[(t.layout, t.lr_factor, t.length_factor, t.seed) for t in each.trials] for each in (summary, usual)]
    assert tried[0] == tried[1]
    assert "mAP" not in explain(summary)


@pytest.mark.parametrize(("scale", "change"), [("percent", 4.5), ("small loss", -0.0001)])
def test_the_best_metric_is_confirmed_and_its_change_has_the_reported_sign(tmp_path, scale, change):
    def quality(each):
        return 1 + {32: 0.05, 64: -0.05}.get(each.global_batch, 0)

    summary = sweep(tmp_path, scale, quality, {"global_batch": [16, 32, 64]}, optimize="metric")
    figures = summary.verdict_figures
    low, high = figures["metric_delta_interval"]
    assert (summary.ranking.best.global_batch, figures["status"], figures["map50_delta"]) == (32, "confirmed", None)
    assert low < figures["metric_delta"] == pytest.approx(change, rel=0.1)
    assert figures["metric_delta"] < high
    assert f"{SCALES[scale][0]} {figures['metric_delta']:+#.3g} (" in explain(summary)


@pytest.mark.parametrize(
    ("scale", "goal", "batch"),
    [
        ("percent", {"max_drop": 30}, 128),
        ("percent", {"max_drop": 20}, 64),
        ("percent", {"target": 60}, 128),
        ("percent", {"target": 85}, 64),
        ("large error", {"max_drop": 1600}, 128),
        ("large error", {"target": 5200}, 64),
        ("negative reward", {"target": -400}, 128),
    ],
)
def test_a_drop_and_a_target_are_in_the_metrics_own_units(tmp_path, scale, goal, batch):
    search = {"global_batch": [16, 64, 128], "length": {"low": 1}}
    assert sweep(tmp_path, scale, quality_of, search, **goal).ranking.best.global_batch == batch


def test_the_pruner_stops_a_high_loss_and_spares_a_low_one():
    losses = {"t001": 0.010, "t002": 0.011, "t003": 0.03, "t004": 0.004}
    trials = [replace(trial(name), evaluations=[{"images_seen": 6400, "loss": loss}]) for name, loss in losses.items()]
    reasons = [reason_to_prune(each, trials, 6400, 0, metric=Metric("loss", None, "minimize")) for each in trials]
    cause = "loss was 0.03000 after 6,400 images, when half of the trials with its batch size had 0.01000 or lower"
    assert reasons == [None, None, cause, None]

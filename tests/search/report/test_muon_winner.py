"""The results of a sweep whose winner has another optimizer and length, so that Darknet cannot repeat it."""

import csv
import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from search._cli.main import main
from search._core.config import Budget
from search._driver.sweep import _summarize
from search._policy.time_left import second_finalist, time_left
from search._report.diagnosis import diagnose
from search._report.html import write_report
from search._report.html.comparisons import rate_and_batch
from search._report.result_files import Results
from search._store.database import SweepDatabase
from search._store.remote.backup import Backup
from search._store.remote.copy import Copy
from search._store.remote.objects import SharedPath
from tests.search.builders import plan_of
from tests.search.commands import result_of
from tests.search.emulated import SPACE, muon_sweep, muon_trials, store_sweep
from tests.search.report.test_html import reasons_of, text_of, view_of
from trainers._api.settings import SETTINGS
from trainers._darknet.cfg import read_cfg
from trainers._darknet.scaling import scaled_for


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """No test may change this sweep."""
    work = tmp_path_factory.mktemp("muon")
    folder = muon_sweep(work)
    write_report(folder)
    return SimpleNamespace(folder=folder, result=result_of(folder), plan=plan_of(work, SPACE))


@pytest.fixture
def results(sweep, tmp_path):
    """The results of a sweep like `sweep`, which a test may change."""
    folder = store_sweep(tmp_path / "out", sweep.plan, [(each, []) for each in muon_trials(sweep.plan)])
    with closing(SweepDatabase(folder)) as database:
        yield SimpleNamespace(folder=folder, database=database, own=Results(sweep.plan, database, folder))


def net_of(folder):
    net = read_cfg(folder / "best.cfg").net
    return [net.entries[key].value for key in ("batch", "learning_rate", "max_batches")]


def refute_portable(results):
    """Lets the last rerun of t002 diverge, so that the baseline is the best trial for Darknet."""
    results.database.update(results.database.trials[-1].id, status="diverged")
    results.own.conclude()


def test_darknets_files_have_the_portable_trials_settings_and_say_so(sweep):
    folder, result = sweep.folder, sweep.result
    assert (result["best"], result["portable"], result["portable_verdict"]["status"]) == ("t005", "t002", "confirmed")
    assert (folder / "best.weights").read_bytes() == b"t005"
    assert net_of(folder) == ["16", "0.0028", "800"]
    assert f" {folder / result['start_weights']} -gpus 0,1 " in result["darknet_command"]
    for text in ((folder / "best.cfg").read_text().splitlines()[1], result["darknet_caveats"][0], text_of(folder)):
        assert "not those of t005, which won and trained best.weights, because Darknet has no Muon" in text
        assert "those of t002, the best trial that Darknet can repeat. Reruns confirm its gain." in text
    assert (scaled_for(read_cfg(folder / "best.cfg")), (folder / "best.cfg").read_text().isascii()) == (
        (2, "alexeyab"),
        True,
    )


def test_the_verdict_splits_the_gain(sweep):
    baseline, layout, optimizer, length = 12800 / 100 + 6, 12800 / 200 + 6, 12800 / 300 + 6, 6400 / 300 + 3
    assert (
        f"predicted gain in time is {baseline / layout:.2f}× from the layout and rate (t002), "
        f"{layout / optimizer:.2f}× from the optimizer (t003) and {optimizer / length:.2f}× from the length (t005)."
    ) in sweep.result["reason"]
    assert not any("shortest length" in caveat for caveat in sweep.result["caveats"])


def test_every_setting_is_published_under_its_real_name(sweep, capsys):
    assert main(["status", str(sweep.folder), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    with (sweep.folder / "trials.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert status["portable"] == "t002"
    for trials in (sweep.result["trials"], status["trials"], rows):
        assert next(iter(trials[0])) == "id"
        assert set(SETTINGS) < trials[0].keys()
        assert [each["optimizer"] for each in trials[:6]] == ["sgd"] * 3 + ["muon"] * 3


def test_the_report_keeps_the_optimizers_apart(sweep):
    view, text = view_of(sweep.folder), text_of(sweep.folder)
    assert "t002 best for Darknet t005 winner" in text
    assert "Optimizer SGD SGD SGD Muon Length ×1 ×1 ×1 ×0.5" in text
    for optimizer, rule, count in (("recipe", "linear rule", 3), ("muon", "square-root rule", 4)):
        line, *markers = rate_and_batch(view, optimizer).figure.data
        assert (line.name, sum(len(each.x) for each in markers)) == (rule, count)
        rates = [sweep.plan.baseline.scaled_rate(batch, 1, optimizer) for batch in line.x]
        assert line.y == pytest.approx(rates, rel=1e-3)
    with closing(SweepDatabase(sweep.folder)) as database:
        assert "uneven_timings" not in {finding.kind for finding in diagnose(database)}, "t001 and t003 differ by 25%"


def test_the_terminal_names_the_winners_length_and_what_darknet_gets(sweep, capsys):
    with closing(SweepDatabase(sweep.folder)) as database:
        _summarize(database, SimpleNamespace(plan=sweep.plan, results=Results(sweep.plan, database, sweep.folder)))
    text = " ".join(capsys.readouterr().out.split())
    assert "optimizer SGD → Muon, length ×1 → ×0.5, warm-up updates 4, head prior no → yes" in text
    assert "t002 2 32 2 0.0056 0.800 70.0 s" in text
    assert "Train t005 on about 6,400 images, in place of the recipe's 12,800:" in text
    assert "They are those of t002, the best trial that Darknet can repeat" in text


def test_the_time_left_includes_the_portable_trials_reruns(sweep):
    plan, trials = sweep.plan, muon_trials(sweep.plan)
    seconds = []
    for known in (trials[:8], trials):
        second = second_finalist(known, plan.confirmation(known)[0], plan.sweep.goal)
        seconds.append(time_left(trials[:8], 12800, Budget(), 4, None, 5, 2, second))
    assert seconds[0] - seconds[1] == pytest.approx(3 * (12800 / 200 + 1))


def test_a_shorter_finalist_without_a_margin_is_told_so(tmp_path):
    folder = muon_sweep(tmp_path, lambda t, seed: {"map50": 0.794 + (seed - 2) / 100} if t.id == "t005" else {})
    assert (result_of(folder)["best"], reasons_of(folder)[5]) == ("t003", "mAP too near the limit in reruns")


def test_without_a_portable_trial_the_cfg_keeps_the_recipe(sweep, tmp_path):
    trials = [
        replace(each, status="diverged") if each.is_portable else each
        for each in muon_trials(sweep.plan)
        if each.id != "t003" and not each.rerun_of
    ]
    trials[3] = replace(trials[3], map50=0.9)
    folder = store_sweep(tmp_path / "out", sweep.plan, [(each, []) for each in trials])
    write_report(folder)
    result = result_of(folder)
    assert (result["best"], result["portable"], result["start_weights"]) == ("t004", None, None)
    assert net_of(folder) == ["16", "0.004", "800"]
    assert "so they are your recipe's, unproven" in text_of(folder)
    assert any("shortest length" in caveat for caveat in result["caveats"])


def test_stale_starting_weights_leave_the_folder_and_the_storage(results, tmp_path):
    objects, lease = SharedPath(tmp_path, "storage"), SimpleNamespace(check=bool, release=bool, lost=False)

    def stored():
        assert Backup(objects, lease, results.folder, results.database, pytest.fail).close(results.own.files(), 0)
        return Copy(objects, results.database.state["sweep_id"]).files()

    assert "start.weights" in stored()
    refute_portable(results)
    result = result_of(results.folder)
    assert (result["best"], result["portable"], result["start_weights"]) == ("t005", "t000", None)
    assert "Its best challenger, t002, did not hold up" in result["darknet_caveats"][0]
    assert "start.weights" not in {*stored(), *result["darknet_command"].split("/")}
    assert [path.name for path in results.folder.glob("*.weights")] == ["best.weights"]
    assert not list(results.folder.glob("*.old*"))


@pytest.mark.parametrize(("is_needed", "place"), [(True, "start.old1.weights"), (False, "start.weights")])
def test_the_users_starting_weights_are_never_lost(results, is_needed, place):
    (results.folder / "start.weights").write_text("mine")
    results.own.conclude() if is_needed else refute_portable(results)
    assert (results.folder / place).read_text() == "mine"
    assert (results.folder / "start.weights" in results.own.files()) == is_needed

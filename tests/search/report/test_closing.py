"""The summary that ends a sweep, and the one timing that it, the files and `train` share."""

import re
from contextlib import closing
from dataclasses import replace

import pytest

from search._core.formatting import duration
from search._driver.retrain.winner import read_winner
from search._policy.perf_model import PerfModel, Profile
from search._report.caveats import profile_caveats
from search._report.diagnosis import Finding, diagnose
from search._report.html import write_report
from search._report.terminal import show_result
from search._report.terminal.closing import diagnosis_lines
from search._report.view import read_view
from search._store.database import SweepDatabase
from tests.search.builders import plan_of, state_of, trial
from tests.search.commands import result_of
from tests.search.emulated import PROFILES, RERUNS, SPACE, judged_sweep, store_sweep, with_reruns
from tests.search.report.test_html import BASELINE, text_of, view_of

TRAIN = "yolosweep train out"


@pytest.fixture
def summary_of(capsys, monkeypatch):
    def lines(folder, columns=100, height=50):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("LINES", str(height))
        with closing(SweepDatabase(folder)) as database:
            show_result(read_view(folder, database), TRAIN)
        return capsys.readouterr().out.strip().splitlines()

    return lines


def flat(lines):
    return " ".join(" ".join(lines).split())


def stored(tmp_path, text, trials, **state):
    return store_sweep(tmp_path / "out", plan_of(tmp_path, text), [(each, []) for each in trials], **state)


@pytest.mark.parametrize(("columns", "height"), [(80, 24), (120, 50)])
def test_the_last_screen_explains_the_result(eventful, summary_of, columns, height):
    verdict, lines = eventful.result["verdict"], summary_of(eventful.folder, columns, height)
    name, screen = verdict["finalist"], flat(lines[-(height - 4) :])
    headline, sureness, step = {
        "confirmed": (f"Confirmed: {name} wins.", f"confirm that {name} meets the goal", f"Train {name} on"),
        "inconclusive": (f"Inconclusive: {name} is", "may be lower by more than the allowed 0.01", f"Train {name} on"),
        "refuted": ("The baseline wins over", f"rule {name} out: its mAP is lower by more than", "your own recipe"),
    }[verdict["status"]]
    [gpus] = (each["gpus"] for each in eventful.result["trials"] if each["id"] == name)
    figures = f"Speed-up: {verdict['speedup']:.2f}× (95% interval", f"difference: {verdict['metric_delta']:+.3f} (95%"
    parts = [headline, f"{name} against the baseline: GPUs 1 → {gpus}", *figures, sureness, step, TRAIN]
    assert sorted(parts, key=screen.index) == parts
    assert lines[0].startswith(headline) == (height == 50)
    assert max(map(len, lines)) <= columns
    rows = {line[:4] for line in lines if re.match(r"t\d+ [ a-z]+\d", line)}
    assert rows == {"t000", "t001", *(each["finalist"] for each in verdict["finalists"])}


def test_the_changes_are_also_given_as_ultralytics_arguments(tmp_path, summary_of):
    arguments = {"batch": "8", "nbs": "16", "lr0": "0.01", "epochs": "30"}
    before = replace(BASELINE, arguments=arguments)
    changed = arguments | {"batch": "16", "epochs": "15"}
    after = trial("t001", 0.8, 200, (1, 16, 1), images_seen=12800, arguments=changed)
    stored(tmp_path, "", [before, after])
    assert "in Ultralytics' terms batch 8 → 16, epochs 30 → 15" in flat(summary_of(tmp_path / "out"))


def test_reruns_replace_the_timing_that_they_contradict(eventful, summary_of):
    result, trials = eventful.result, {each["id"]: each for each in eventful.result["trials"]}
    times = {name: each["predicted_time_s"] for name, each in trials.items()}
    for each in result["verdict"]["finalists"]:
        assert times["t000"] / times[each["finalist"]] == pytest.approx(each["speedup"])
    assert read_winner(eventful.folder).predicted_time_s == pytest.approx(times[result["best"]])
    assert result["spent"]["trainings"] == pytest.approx(3600 * result["spent"]["gpu_hours"] / times["t000"])
    slow = trials["t000"]["images_per_s"]
    for text in (flat(summary_of(eventful.folder)), text_of(eventful.folder)):
        assert f"against {duration(times['t000'])}" in text
        assert not {f"{slow:.1f}", duration(12800 / slow + 6 * 3).split()[0]} & set(text.split())
    with closing(SweepDatabase(eventful.folder)) as database:
        assert "uneven_timings" not in {finding.kind for finding in diagnose(database)}


def test_a_contradicted_timing_leaves_its_twin_its_profile_and_the_diagnosis(tmp_path):
    profile = Profile(gpus=1, global_batch=16, subdivisions=2, images_per_s=33.3)
    plan = replace(plan_of(tmp_path, f"{SPACE}\nbudget: {{confirm_seeds: 3}}"), perf_model=PerfModel([profile]))
    slow = replace(BASELINE, images_per_s=33.3, data_wait_share=0.6)
    searched = [slow, trial("t001", 0.8, 200, (2, 32, 2)), replace(slow, id="t002", role="search", map50=0.7)]
    sound = {"images_per_s": 100, "data_wait_share": 0.01}
    trials = with_reruns(plan, searched, lambda original, seed: sound if original.id == "t000" else {})
    write_report(folder := store_sweep(tmp_path / "out", plan, [(each, []) for each in trials]))
    assert [each["predicted_time_s"] for each in result_of(folder)["trials"][:3]] == pytest.approx([134, 70, 134])
    assert not {"33.3", "60%"} & set(text_of(folder).split())
    assert "No fault was found" in text_of(folder)


def test_only_the_caveats_that_bear_on_the_decision_are_shown(eventful, summary_of):
    shown, caveats = flat(summary_of(eventful.folder)), eventful.result["caveats"]
    [memory], [timing] = ([each for each in caveats if words in each] for words in ("Micro-batches", "contradicted"))
    assert memory not in shown
    assert (timing in shown) == (eventful.result["best"] == "t000")
    assert all(caveat in text_of(eventful.folder) for caveat in caveats)


def test_many_disturbed_profiles_are_counted_and_not_listed(tmp_path):
    profiles = [replace(each, busy_neighbour=True) for each in PROFILES[:3]]
    first = profile_caveats(replace(plan_of(tmp_path, SPACE), perf_model=PerfModel(profiles)))[0]
    assert "while 3 layouts were profiled" in first and first.endswith("Sweep on an idle machine.")


@pytest.mark.parametrize(
    ("goal", "changes", "words"),
    [
        ("", {"images_per_s": 90}, "rule t002 out: it saves no time."),
        ("", {"status": "diverged"}, "A rerun of t002: diverged (t004, on seed 1)"),
        ("goal: {optimize: map}", {"map50": 0.7}, "out: its mAP is no higher."),
    ],
)
def test_the_summary_says_what_ruled_the_challenger_out(tmp_path, summary_of, goal, changes, words):
    plan = plan_of(tmp_path, f"{goal}\nbudget: {{confirm_seeds: 3}}")
    trials = [BASELINE, trial("t001", 0.1, role="linear"), trial("t002", 0.81, 200)]
    trials = with_reruns(plan, trials, lambda original, _: changes if original.id == "t002" else {})
    folder = store_sweep(tmp_path / "out", plan, [(each, []) for each in trials])
    assert words in flat(summary_of(folder))


@pytest.mark.parametrize(("goal", "baseline"), [("time", "134.0 s"), ("gpu_hours", "134.0 s"), ("cost", "1.34")])
def test_without_reruns_the_table_has_the_goals_cost_and_the_nearest_challenger(tmp_path, summary_of, goal, baseline):
    trials = [BASELINE, trial("t001", role="linear", status="diverged"), trial("t002", 0.6), trial("t003", 0.7)]
    text = flat(summary_of(stored(tmp_path, f"goal: {{optimize: {goal}, price_per_gpu_hour: 36}}", trials)))
    assert f"0.800 {baseline} winner t001 linear 1 64 1 0.001 - - diverged t003 " in text
    assert "mAP 0.090 below the limit" in text


def test_a_loser_is_held_against_the_winners_reruns_and_not_its_lucky_run(tmp_path, summary_of):
    plan = plan_of(tmp_path, "goal: {optimize: map}")
    trials = [BASELINE, trial("t001", 0.82, role="linear"), trial("t002", 0.95)]
    trials = with_reruns(plan, trials, lambda original, _: {"map50": 0.85} if original.id == "t002" else {})
    text = flat(summary_of(store_sweep(tmp_path / "out", plan, [(each, []) for each in trials])))
    assert "0.820 134.0 s mAP 0.030 lower t002 1 64 1 0.001 0.850 134.0 s winner" in text


def test_without_a_winner_there_is_no_command(tmp_path, summary_of):
    lines = summary_of(stored(tmp_path, "", [replace(BASELINE, map50=0.01)]))
    assert lines[0].startswith("No winner")
    assert TRAIN not in flat(lines)


def test_a_sweep_of_the_first_release_shows_its_whole_reason_and_every_caveat(tmp_path, summary_of):
    folder = judged_sweep(tmp_path, RERUNS["confirmed"])
    with closing(SweepDatabase(folder)) as database:
        state, trials = dict(database.state), database.trials
    del state["remarks"], state["minor_caveats"]
    (old := tmp_path / "old").mkdir()
    SweepDatabase.create(old, state, [(each, []) for each in trials]).close()
    (folder / "result.json").rename(old / "result.json")
    text = flat(summary_of(old))
    assert all(part in text for part in (state["reason"].partition("wins. ")[2], *state["caveats"]))


def test_only_a_web_address_becomes_a_link(tmp_path):
    mlflow = state_of(plan_of(tmp_path, ""))["mlflow"] | {"compare_url": "file:///x"}
    assert view_of(stored(tmp_path, "", [BASELINE], mlflow=mlflow)).compare_url is None


def test_only_the_winners_fault_is_given_in_full():
    fault = Finding(kind="a", title="Slow", trials=("t002", "t003"), evidence="It waited.", remedy="Feed it.")
    findings = [replace(fault, title="Hot", trials=("t004",)), fault, replace(fault, title="Near", is_fault=False)]
    assert list(diagnosis_lines(findings, ["t002"])) == [
        *("Diagnosis: Slow. It waited. Feed it.", "report.html has remedies for: Hot (t004).")
    ]
    assert list(diagnosis_lines(findings, ["t000"])) == ["report.html has remedies for: Hot (t004); Slow (t002, t003)."]

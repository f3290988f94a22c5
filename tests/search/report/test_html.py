"""Tests report.html and trials.csv without a browser."""

import csv
import html
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._cli.main import main
from search._policy.perf_model import PerfModel, Profile
from search._report.html import write_report
from search._report.html.comparisons import accuracy_and_cost, rate_and_batch
from search._report.html.verdict import cfg_diff
from search._report.losers import why_not
from search._report.view import PREDICTIONS, read_view
from search._store.database import SweepDatabase
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of
from tests.search.emulated import RERUNS, SPACE, emulated_trials, judged_sweep, store_sweep, with_reruns
from tests.search.markup import REASON


@pytest.fixture
def plan(tmp_path):
    return plan_of(tmp_path, f"{SPACE}\nbudget: {{trials: 30}}")


def rows_of(folder):
    with (folder / "trials.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_sweep_whose_driver_has_died_is_not_shown_as_running(plan, tmp_path):
    folder = store_sweep(tmp_path / "out", plan, [(trial("t000", status="running"), [])], status="running")
    assert 'class="chip interrupted"' in write_report(folder)[0].read_text()
    assert rows_of(folder)[0]["status"] == "interrupted"


def test_the_csv_has_the_numbers_of_the_result(plan, tmp_path, capsys):
    folder = store_sweep(tmp_path / "out", plan, emulated_trials(plan, 30))
    assert main(["report", str(folder)]) == 0
    assert capsys.readouterr().out == f"Wrote {folder}/report.html and {folder}/trials.csv\n"
    result, rows = result_of(folder), rows_of(folder)
    assert [row["id"] for row in rows if row["best"] == "1"] == [result["best"]]
    for row, known in zip(rows, result["trials"], strict=True):
        shared = row.keys() & known.keys()
        assert {"map50", "micro_batch", "predicted_time_s", "reason"} < shared
        assert {key: row[key] for key in shared} == {k: "" if known[k] is None else str(known[k]) for k in shared}


def written(tmp_path, text, trials, status="finished"):
    plan = plan_of(tmp_path, text)
    folder = store_sweep(tmp_path / "out", plan, [(each, []) for each in trials], status)
    write_report(folder)
    return folder


def text_of(folder):
    """Returns the page's text, without its tags and scripts."""
    page = (folder / "report.html").read_text("utf-8")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page[page.index("<body>") : page.index("<script")])).split())


def view_of(folder):
    with closing(SweepDatabase(folder)) as database:
        return read_view(folder, database)


def reasons_of(folder):
    view = view_of(folder)
    return [why_not(view, each) for each in view.all_trials]


def top_of(folder):
    """Returns the CSS class of the verdict's section, and its headline."""
    page = write_report(folder)[0].read_text("utf-8")
    return re.search(r'id="verdict" class="card (\w+)">\s*<h2 class="headline">(.*?)</h2>', page).groups()


BASELINE = trial("t000", 0.8, 100, (1, 16, 2), role="baseline", images_seen=12800, learning_rate=0.004)


def test_every_trial_is_told_why_it_is_not_the_best(tmp_path):
    trials = [
        BASELINE,
        trial("t001", 0.75, 400, (4, 64, 2), role="linear"),
        trial("t002", 0.795, 200, (2, 32, 2), learning_rate=0.006),
        trial("t003", 0.792, 200, (2, 32, 2)),
        trial("t004", 0.7899, 400, (4, 64, 2)),
        trial("t005", status="failed", reason="Traceback\nValueError: no"),
    ]
    folder = written(tmp_path, SPACE, trials)
    assert reasons_of(folder) == [
        *(
            "91% more time",
            "mAP 0.040 below the limit",
            None,
            "mAP 0.003 lower",
            "mAP under 0.001 below the limit",
            "ValueError: no",
        )
    ]
    text = text_of(folder)
    assert result_of(folder)["reason"] in text
    assert "Predicted time 70.0 s baseline 134.0 s mAP@0.5 0.795 baseline 0.800, needed 0.790" in text
    assert "learning_rate=0.004 + learning_rate=0.003" in text
    assert text.index("t002 wins") < text.index("From your cfg") < text.index("Diagnosis") < text.index("All trials")


@pytest.mark.parametrize(
    ("text", "trials", "status", "expected"),
    [
        ("", [], "running", "No verdict yet: 0 of up to 24 trials have ended."),
        ("", [BASELINE, trial("t001", status="interrupted")], "interrupted", "ended. t000 is the best so far."),
        ("", [BASELINE], "finished", "nothing was compared with it"),
        ("", [replace(BASELINE, map50=0.01)], "finished", "No winner: no finished trial reached"),
        ("", [trial("t000", speed=None, role="baseline", status="oom")], "finished", "A micro-batch of 64 ran out"),
        ("", [replace(BASELINE, status="diverged"), trial("t001", 0.7)], "finished", "The baseline diverged"),
        ("goal: {optimize: map}", [BASELINE, trial("t001", 0.9, 10)], "finished", "mAP 0.100 lower"),
        ("goal: {optimize: energy}", [replace(BASELINE, power_w=360)], "finished", "Predicted energy 13.4 Wh"),
        ("goal: {optimize: energy}", [BASELINE], "finished", "energy could not be measured"),
        ("goal: {optimize: cost, price_per_gpu_hour: 36}", [BASELINE], "finished", "Predicted cost 1.34"),
    ],
)
def test_a_sweep_has_a_report_however_it_went(tmp_path, text, trials, status, expected):
    folder = written(tmp_path, text, trials, status)
    assert expected in text_of(folder)
    assert len(rows_of(folder)) == len(trials)
    if status == "finished":
        headline = html.unescape(top_of(folder)[1])
        assert result_of(folder)["reason"].startswith(headline)
        assert text_of(folder).partition("The verdict in full")[0].count(headline) == 1


@pytest.mark.parametrize(
    ("state", "headline", "tiles"),
    [
        ("confirmed", "Confirmed: t002 wins.", "-0.002 95% interval -0.004 to +0.000 0.800 against 0.802"),
        ("inconclusive", "Inconclusive: t002 is the likeliest winner.", "-0.002 95% interval -0.013 to +0.009"),
        ("kept", "The baseline wins over its best challenger, t002.", "-0.040 to -0.036 0.762 against 0.800"),
    ],
)
def test_the_top_shows_what_the_reruns_found(tmp_path, state, headline, tiles):
    folder = judged_sweep(tmp_path, RERUNS[state])
    assert top_of(folder) == (state, headline)
    text, result = text_of(folder), result_of(folder)
    low, high = result["verdict"]["speedup_interval"]
    assert f"Speed-up {result['verdict']['speedup']:.2f}× 95% interval {low:.2f}× to {high:.2f}×" in text
    assert tiles in text
    assert result["reason"] in text
    assert "The sweep took" in text
    assert "from single runs" not in text
    assert ("t002 likeliest winner" in text) == (state == "inconclusive")


def test_a_winner_without_reruns_does_not_look_confirmed(tmp_path):
    folder = judged_sweep(tmp_path, text="budget: {confirm_seeds: 0}")
    assert top_of(folder)[0] == "unconfirmed"
    assert "These figures are from single runs, so" in text_of(folder)
    assert "Reruns on fresh seeds" not in text_of(folder)


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("budget: {confirm_seeds: 1}", {}, "difference -0.002 too few reruns for an interval"),
        ("", {"test_map50": 0.7}, "Test mAP@0.5 difference +0.000 95% interval"),
        ("goal: {optimize: energy}", {}, "Saving in energy 1.47×"),
        ("", {}, "learning rate 0.004 → 0.008 warm-up ×1 → ×4"),
        ("", {}, "Warm-up ×1 ×1 ×4 mAP@0.5"),
        ("", {}, "5 finished, and 6 reruns"),
        ("", {}, "t000 baseline t005 1 0.800 99.0 135.3 s t008 2 0.800 100 134.0 s t009 3 0.800 101 132.7 s t002"),
        ("", {}, "150 11,500 another process was busy 1 64 64 160 22,500 over 90% of the GPU"),
        ("", {}, "of the GPU 1 128 128 – – out of memory"),
    ],
)
def test_the_page_has_the_evidence(tmp_path, text, changes, expected):
    folder = judged_sweep(tmp_path, lambda *_: changes, text)
    write_report(folder)
    assert expected in text_of(folder)


def test_reruns_do_not_count_against_the_budget(tmp_path):
    folder = judged_sweep(tmp_path, text="budget: {trials: 5}", status="interrupted")
    headline = "No verdict yet: 5 of up to 5 trials and 5 reruns have ended. t002 is the best so far."
    assert top_of(folder) == ("open", headline)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"map50": 0.76}, "mAP 0.030 below the limit in reruns"),
        ({"images_per_s": 90}, "no less time in reruns"),
        ({"status": "diverged"}, "a rerun diverged"),
        ({"map50": 0.01}, "a rerun learned nothing"),
        ({"environment": {"execution": "other"}}, "not timed in reruns"),
    ],
)
def test_an_overruled_trial_is_told_what_its_reruns_lacked(tmp_path, changes, reason):
    folder = judged_sweep(tmp_path, lambda original, _: changes if original.id == "t002" else {})
    assert top_of(folder) == ("confirmed", "Confirmed: t003 wins.")
    baseline, _, overruled, winner, slower, *reruns = reasons_of(folder)
    assert (baseline, overruled, winner, slower) == ("2.00× the time in reruns", reason, None, "36% more time")
    assert set(reruns) == {None}


def test_a_cheaper_trial_that_was_not_rerun_is_not_called_worse(tmp_path, monkeypatch):
    monkeypatch.setattr("search._policy.confirmation.MOST_FINALISTS", 2)
    folder = judged_sweep(tmp_path, lambda original, _: {} if original.role == "baseline" else {"status": "oom"})
    assert top_of(folder)[0] == "kept"
    assert "A rerun of t002 ran out of memory t006, on seed 1" in text_of(folder)
    assert reasons_of(folder)[2:5] == [*["a rerun ran out of memory"] * 2, "not confirmed by reruns"]


def test_a_verdict_without_the_baselines_reruns_has_a_report(tmp_path):
    folder = judged_sweep(tmp_path, lambda original, _: {"status": "diverged"} if original.role == "baseline" else {})
    assert top_of(folder) == ("inconclusive", "Inconclusive: t002 is the likeliest winner.")
    assert reasons_of(folder)[0] == "a rerun diverged"


@pytest.mark.parametrize(
    ("map50", "reasons"), [(0.85, ["mAP 0.050 lower in reruns", None]), (0.7, [None, "mAP no higher in reruns"])]
)
def test_reruns_also_decide_who_is_the_most_accurate(tmp_path, map50, reasons):
    plan = plan_of(tmp_path, "goal: {optimize: map}")
    trials = with_reruns(plan, [BASELINE, trial("t001", 0.9)], lambda t, _: {"map50": map50} if t.id == "t001" else {})
    assert reasons_of(store_sweep(tmp_path / "out", plan, [(each, []) for each in trials]))[:2] == reasons


@pytest.mark.parametrize(("goal", "unit"), [("time", 1), ("gpu_hours", 1 / 3600), ("energy", 3600), ("cost", 1)])
def test_the_front_is_the_results_and_no_rerun_is_drawn(tmp_path, goal, unit):
    folder = judged_sweep(tmp_path, RERUNS["kept"], f"goal: {{optimize: {goal}, price_per_gpu_hour: 2}}")
    view, result = view_of(folder), result_of(folder)
    costs = {each["id"]: each[PREDICTIONS[goal]] / unit for each in result["trials"]}
    charts = [{trace.name: trace for trace in draw(view).figure.data} for draw in (accuracy_and_cost, rate_and_batch)]
    assert charts[0]["Pareto front"].x[:-1] == pytest.approx([costs[name] for name in result["pareto"][goal]])
    for traces in charts:
        assert sum(len(trace.x) for trace in traces.values() if trace.mode == "markers") == 5
        assert len(traces["lost in reruns"].x) == len(result["verdict"]["finalists"])


def test_the_csv_has_the_reruns(tmp_path):
    folder = judged_sweep(tmp_path, lambda *_: {"test_map50": 0.7, "test_map50_95": 0.4, "precision": 0.6})
    write_report(folder)
    row = list(rows_of(folder)[6].items())
    at = row.index(("mlflow_run_id", "")) + 1
    expected = {"warmup_factor": "4", "rerun_of": "t002", "test_map50": "0.7", "test_map50_95": "0.4"}
    assert dict(row[at : at + 5]) == expected | {"noise_scale": ""}
    assert (dict(row)["precision"], dict(row)["recall"]) == ("0.6", "")


def test_a_profiles_error_stays_text_and_cpu_ranks_are_no_gpus(tmp_path):
    crashed = Profile(gpus=1, global_batch=16, subdivisions=2, status="failed", reason=REASON)
    plan = replace(plan_of(tmp_path, "", gpus=0), perf_model=PerfModel([crashed]))
    folder = store_sweep(tmp_path / "out", plan, [], "running")
    assert "<img src=x" not in write_report(folder)[0].read_text("utf-8")
    assert f"CPU ranks Global batch Micro-batch Note 1 16 8 crashed: {REASON}" in text_of(folder)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_text_is_no_formula_in_the_csv(tmp_path, name):
    crashed = trial("t001", status="failed", reason='=HYPERLINK("x"),"y";=2')
    escaped = "".join(f"\\x{ord(character):02x}" for character in name)
    [_, row] = rows_of(written(tmp_path, f'name: "{escaped}"', [BASELINE, crashed]))
    assert (row["sweep"], row["reason"]) == (f"'{name}", f"'{crashed.reason}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.db", None, "holds no sweep"),
        ("result.json", None, "result.json: cannot be read"),
        ("result.json", '{\n"goal": ', "result.json:2: is damaged"),
        ("result.json", "[]", "result.json: is damaged"),
        ("samples.json", "{}", "samples.json: is damaged"),
    ],
)
def test_a_damaged_folder_is_named_and_keeps_its_report(tmp_path, capsys, name, content, message):
    folder = written(tmp_path, "", [BASELINE])
    before = (folder / "report.html").read_bytes()
    (folder / name).write_text(content) if content else (folder / name).unlink()
    assert main(["report", str(folder)]) == 2
    assert message in capsys.readouterr().err
    assert (folder / "report.html").read_bytes() == before


@given(st.lists(st.sampled_from("abc"), max_size=8), st.lists(st.sampled_from("abc"), max_size=8))
def test_the_diff_accounts_for_every_line(old, new):
    lines = cfg_diff("\r\n".join(old), "\n".join(new))
    removed, added = ([line for line in lines if line.kind == kind] for kind in ("removed", "added"))
    assert all(old[line.number - 1] == line.text for line in removed)
    assert Counter(old) - Counter(line.text for line in removed) + Counter(line.text for line in added) == Counter(new)
    assert bool(lines) == (old != new)

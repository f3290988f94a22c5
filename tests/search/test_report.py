"""`report DIR`, without a browser."""

import csv
import html
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._cli import main
from search._record import Record
from search._report import write_report
from search._report.comparisons import pareto_front
from search._report.verdict import cfg_diff
from search._report.view import read_view
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of
from tests.search.emulated import emulated_trials, store_sweep

SPACE = "search: {gpus: [1, 2, 4], global_batch: [16, 32, 64, 128], subdivisions: [1, 2]}"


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
    """What the page says, without its tags and scripts."""
    page = (folder / "report.html").read_text("utf-8")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page[page.index("<body>") : page.index("<script")])).split())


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
    with closing(Record(folder)) as record:
        view = read_view(folder, record)
    assert list(map(view.why_not, view.trials)) == [
        *("91% more time", "mAP 0.040 short", None, "mAP 0.003 lower", "mAP under 0.001 short", "ValueError: no")
    ]
    text = text_of(folder)
    assert result_of(folder)["reason"] in text
    assert "Predicted time 70.0 s baseline 134.0 s mAP@0.5 0.795 baseline 0.800, needed 0.790" in text
    assert "learning_rate=0.004 + learning_rate=0.003" in text
    assert text.index("t002 wins") < text.index("From your cfg") < text.index("Diagnosis") < text.index("All trials")


@pytest.mark.parametrize(
    ("text", "trials", "status", "expected"),
    [
        ("", [], "running", "No verdict yet: 0 of 16 trials have ended."),
        ("", [BASELINE, trial("t001", status="interrupted")], "interrupted", "ended. t000 is the best so far."),
        ("", [BASELINE], "finished", "The baseline wins"),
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
        ("result.json", '{\n"goal": ', "result.json:2: is not the result of a sweep"),
        ("result.json", "[]", "is not the result of a sweep"),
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


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_the_pareto_front_is_what_nothing_beats(points):
    unbeaten = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)}
    assert pareto_front(points) == sorted(unbeaten)


@given(st.lists(st.sampled_from("abc"), max_size=8), st.lists(st.sampled_from("abc"), max_size=8))
def test_the_diff_accounts_for_every_line(old, new):
    lines = cfg_diff("\r\n".join(old), "\n".join(new))
    removed, added = ([line for line in lines if line.kind == kind] for kind in ("removed", "added"))
    assert all(old[line.number - 1] == line.text for line in removed)
    assert Counter(old) - Counter(line.text for line in removed) + Counter(line.text for line in added) == Counter(new)
    assert bool(lines) == (old != new)

"""`compare`, on stored sweeps."""

import json
import re
from contextlib import closing

import pytest

from search._cli.main import main
from search._store.database import SweepDatabase
from tests.search.commands import result_of
from tests.search.emulated import judged_sweep, muon_sweep


@pytest.fixture
def stored(tmp_path):
    def store(name, make=judged_sweep, **more):
        (tmp_path / name).mkdir()
        return make(tmp_path / name, **more)

    return store


def compared(capsys, *folders):
    assert main(["compare", *map(str, folders)]) == 0
    table, _, notes = capsys.readouterr().out.partition("\n\n")
    return {name: cells for name, *cells in (re.split(r" {3,}", line.strip()) for line in table.splitlines())}, notes


def test_each_winner_is_shown_with_its_settings_and_the_score_of_its_reruns(stored, capsys):
    first, second = stored("a"), stored("b", muon_sweep)
    rows, notes = compared(capsys, first, second)
    assert (rows["winner"], rows["optimizer"], rows["length_factor"]) == (
        ["t002", "t005"],
        ["sgd", "muon"],
        ["1", "0.5"],
    )
    # The search's one run of t005 scored 0.810.
    assert rows["mAP@0.5"] == ["0.798 (mean of 3 reruns)", "0.812 (mean of 3 reruns)"]
    assert (rows["trials"], rows["verdict"], notes) == (["5", "7"], ["confirmed"] * 2, "")
    result = result_of(first)
    low, high = result["verdict"]["speedup_interval"]
    assert rows["speedup over its baseline"][0] == f"{result['verdict']['speedup']:.2f}× ({low:.2f}× to {high:.2f}×)"

    assert main(["compare", str(first), str(second), "--json"]) == 0
    one, other = json.loads(capsys.readouterr().out)["sweeps"]
    assert (one["verdict"], one["spent"]) == (result["verdict"], result["spent"])
    assert one["best"] == result["trials"][2] | {"score": pytest.approx(0.798), "reruns": 3, "runs": 3}
    assert (other["folder"], other["best"]["score"]) == (str(second), pytest.approx(0.812))


def test_a_lost_finalist_lends_the_baseline_no_speedup_and_an_unfinished_sweep_has_no_winner(stored, capsys):
    refuted = stored("a", changes=lambda original, seed: {} if original.id == "t000" else {"map50": 0.5})
    rows, _ = compared(capsys, refuted, killed := stored("b", status="running"))
    assert (rows["status"], rows["winner"]) == (["finished", "interrupted"], ["t000 (baseline)", "none yet"])
    assert rows["verdict"] == ["t002 refuted", "-"] and "speedup over its baseline" not in rows
    (killed / "result.json").unlink()
    assert compared(capsys, killed)[0]["trials"] == ["5"]


def test_what_cannot_be_compared_is_said(stored, capsys):
    other = stored("b", muon_sweep, text="goal: {metric: map50_95}")
    with closing(SweepDatabase(other)) as database:
        state = database.state
        database.update_state(
            fingerprints={"dataset_sha256": "0"},
            hardware=state["hardware"] | {"model": "another"},
            workload=state["workload"] | {"images": 10**6},
            sweep=state["sweep"] | {"trainer": "darknet"},
        )
    rows, notes = compared(capsys, stored("a"), other)
    assert (rows["mAP@0.5"][1], rows["mAP@0.5:0.95"][0]) == ("-", "-")
    words = ("datasets differ", "different metrics", "trainers differ", "hardware differs", f"{other} shortened")
    assert all(word in line for word, line in zip(words, notes.splitlines(), strict=True))


def test_a_folder_without_a_sweep_is_named(stored, tmp_path, capsys):
    assert main(["compare", str(stored("a")), str(tmp_path)]) == 2
    assert f"{tmp_path}: holds no sweep" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "place"), [("{\n", "result.json:2"), ("[]", "result.json"), ("{}", "result.json")])
def test_every_command_has_the_same_words_for_a_damaged_result(stored, capsys, text, place):
    ((folder := stored("a")) / "result.json").write_text(text)
    for command in ("compare", "report", "ui"):
        assert main([command, str(folder)]) == 2
    first, *others = capsys.readouterr().err.splitlines()
    assert f"{place}: is damaged" in first and others == [first] * 2


def test_a_rerun_that_learned_nothing_is_left_out_as_in_the_report(stored, capsys):
    def changes(original, seed):
        return {"map50": 0.3} if original.id != "t000" else {"map50": 0.01} if seed == 1 else {}

    rows, _ = compared(capsys, stored("a", changes=changes))
    assert rows["mAP@0.5"] == ["0.800 (mean of 2 reruns)"]


def test_the_predicted_time_comes_from_the_reruns_also_if_result_json_has_the_searchs(stored, capsys):
    result = result_of(folder := stored("a"))
    expected = compared(capsys, folder)[0]["predicted training time"]
    result["trials"][2]["predicted_time_s"] *= 3
    (folder / "result.json").write_text(json.dumps(result))
    assert compared(capsys, folder)[0]["predicted training time"] == expected

"""`report DIR`, without a browser."""

import csv

import pytest

from search._cli import main
from tests.search.builders import plan_of
from tests.search.commands import result_of
from tests.search.emulated import emulated_trials, store_sweep

SPACE = "search: {gpus: [1, 2, 4], global_batch: [16, 32, 64, 128], subdivisions: [1, 2]}"


@pytest.fixture
def plan(tmp_path):
    return plan_of(tmp_path, f"{SPACE}\nbudget: {{trials: 30}}")


def rows_of(folder):
    with (folder / "trials.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_has_the_numbers_of_the_result(plan, tmp_path, capsys):
    folder = store_sweep(tmp_path / "out", plan, emulated_trials(plan, 30))
    assert main(["report", str(folder)]) == 0
    assert capsys.readouterr().out == f"Wrote {folder}/report.html and {folder}/trials.csv\n"
    result, rows = result_of(folder), rows_of(folder)
    assert [row["id"] for row in rows if row["best"] == "1"] == [result["best"]]
    for row, trial in zip(rows, result["trials"], strict=True):
        shared = row.keys() & trial.keys()
        assert {"map50", "micro_batch", "predicted_time_s", "reason"} < shared
        assert {key: row[key] for key in shared} == {k: "" if trial[k] is None else str(trial[k]) for k in shared}

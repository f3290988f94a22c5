"""The sweep's last screen, the report, `compare` and `train` quote one score for each trial."""

import re
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from search._cli.main import main
from search._driver.retrain.claim import judge
from search._driver.retrain.display import summary
from search._driver.retrain.winner import read_winner
from search._report.html import write_report
from search._report.terminal import show_result
from search._report.view import read_view
from search._store.database import SweepDatabase
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of
from tests.search.emulated import store_sweep, with_reruns
from tests.search.report.test_html import text_of


def swept(tmp_path, budget, challenger):
    """The baseline scores 0.80 in the search and 0.86 in each rerun. t002 scores 0.95, and then `challenger`."""
    plan = plan_of(tmp_path, f"budget: {{images: 3200{budget}}}")
    controls = [trial("t000", 0.8, role="baseline"), trial("t001", 0.7, role="linear")]
    trials = [*controls, trial("t002", 0.95, 200, (2, 64, 1))]
    trials = [replace(each, map50_95=0.4) for each in trials]
    trials = with_reruns(plan, trials, lambda original, _: challenger if original.id == "t002" else {"map50": 0.86})
    return store_sweep(tmp_path / "out", plan, [(each, []) for each in trials])


@pytest.mark.parametrize(
    ("budget", "challenger", "baseline", "winner"),
    [
        (", confirm_seeds: 3", {"map50": 0.9}, 0.86, 0.9),
        (", confirm_seeds: 3", {"map50": 0.5}, 0.86, 0.86),
        (", confirm_seeds: 3", {"status": "diverged"}, 0.86, 0.86),
        ("", {"map50": 0.99}, 0.84, 0.99),  # With the default seeds, the search's run stands for one of three.
    ],
)
def test_each_score_has_one_figure(tmp_path, capsys, budget, challenger, baseline, winner):
    write_report(folder := swept(tmp_path, budget, challenger))
    if "map50" in challenger:
        assert result_of(folder)["verdict"]["metric_delta"] == pytest.approx(challenger["map50"] - baseline)
    with closing(SweepDatabase(folder)) as database:
        show_result(read_view(folder, database), "")
    screen, page = " ".join(capsys.readouterr().out.split()), text_of(folder)
    assert re.search(r"t000 baseline \d+ \d+ \d+ \S+ (\S+)", screen)[1] == f"{baseline:.3f}"
    assert all(f"mAP {baseline - 0.01 - 0.7:.3f} below the limit" in text for text in (screen, page))
    assert f"mAP@0.5 {baseline:.3f} 0.700" in page and f"the needed {baseline - 0.01:.3f}" in page
    assert ("t000 (search) 0 0.800 – –" in page) == (not budget)

    won, trained = read_winner(folder), trial("t002", 0.95, role="train")
    claim = judge(won, trained, None)
    assert f"baseline had {baseline:.3f}" in claim.text and claim.needed == pytest.approx(baseline - 0.01)
    assert ("Compare that with" in claim.text) == (won.trial.role != "baseline")
    trained.evaluations[0]["map50_95"] = 0.5
    closing_table = summary(SimpleNamespace(winner=won, predicted_evaluations=1), trained, 1)
    assert re.search(r"in the sweep +\S+ +(\S+)", closing_table)[1] == f"{winner:.3f}"


def test_compare_counts_the_baselines_search_run_among_those_of_its_mean(tmp_path, capsys):
    assert main(["compare", str(swept(tmp_path, "", {"map50": 0.5}))]) == 0
    assert "0.840 (mean of 3 runs)" in capsys.readouterr().out

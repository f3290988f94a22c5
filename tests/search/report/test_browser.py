"""The report, as a user sees it in Chromium."""

import csv
import shutil

import pytest

from search._plan.inputs import read_inputs
from search._report.html import write_report
from search._report.html.samples import read_samples, write_samples
from tests.search.browser import needs_chromium, new_tab, open_report
from tests.search.emulated import RERUNS, judged_sweep
from tests.search.markup import CLASSES, COMMENT, FILE_NAME, REASON, SWEEP_NAME
from tests.support import ROOT

pytestmark = [pytest.mark.slow, needs_chromium]


@pytest.fixture
def tab(browser):
    with new_tab(browser) as tab:
        yield tab


@pytest.fixture(scope="module")
def demo_copy(tmp_path_factory, demo):
    folder = shutil.copytree(demo.folder, tmp_path_factory.mktemp("copy") / "demo")
    write_samples(folder, read_inputs(ROOT / "sweep.yaml").trainer, folder / "best.weights")
    write_report(folder)
    return folder


def traces(page, chart):
    return {trace["name"]: trace for trace in page.eval_on_selector(f"#{chart} .plot", "plot => plot.data")}


def test_a_real_sweeps_report_works_offline(browser, demo, demo_copy, tmp_path):
    shutil.copy(demo_copy / "report.html", tmp_path)
    with new_tab(browser, offline=True) as tab:
        page = open_report(tab, tmp_path)
        assert demo.result["reason"].startswith(page.inner_text(".headline"))
        assert page.locator("#next").bounding_box()["y"] < 600
        drawn = page.locator("figure:has(.main-svg .trace)").evaluate_all("all => all.map(each => each.id)")
        muon = ["rates-muon"] * any(trial["optimizer"] == "muon" for trial in demo.result["trials"])
        assert drawn == ["pareto", "speedup", "rates", *muon, "memory", "loss", "map", "classes"]
        [star] = [trace for name, trace in traces(page, "pareto").items() if "winner" in name]
        assert (star["x"], star["y"]) in [
            ([demo.best["predicted_time_s"] / unit], [demo.best["map50"]]) for unit in (1, 60)
        ]
        assert "The ranks were CPU processes" in page.inner_text("#utilization")
        assert page.locator("#samples img").evaluate_all("all => all.map(each => each.naturalWidth)") == [64] * 6
        assert page.locator("#samples .detection").count() >= 6
        assert page.locator("#trials tbody tr").count() == len(demo.result["trials"])
    assert (tab.errors, tab.requests) == ([], [(tmp_path / "report.html").as_uri()])


def test_samples_lie_on_their_labels_and_belong_to_the_winner(demo_copy, tmp_path):
    boxes = [(box, sample.truths) for sample in read_samples(demo_copy, 3) for box in sample.detections]
    hits = [any(box[:5] == pytest.approx(truth[:5], abs=0.1) for truth in truths) for box, truths in boxes]
    assert sum(hits) > 0.7 * len(hits)
    shutil.copy(demo_copy / "samples.json", tmp_path)
    (tmp_path / "best.weights").write_bytes(b"another winner's")
    assert read_samples(tmp_path, 3) == []


def test_the_charts_of_a_gpu_sweep_show_its_trials(tab, odd):
    page, trials = open_report(tab, odd.folder), odd.result["trials"]
    rates = traces(page, "rates")
    for name, status in (("diverged", "diverged"), ("out of memory", "oom"), ("crashed", "failed")):
        assert rates[name]["y"] == [trial["learning_rate"] for trial in trials if trial["status"] == status]
    assert rates["linear rule"]["y"] == pytest.approx([0.004 * batch / 16 for batch in rates["linear rule"]["x"]])
    gains = traces(page, "speedup")
    assert (gains["ideal"]["y"], gains["expected"]["y"]) == ([1, 2, 4], [1, 1.75, 3.5])
    assert gains["8 × 2 images per rank"]["y"][-1] == pytest.approx(3.8, abs=0.05)
    assert traces(page, "memory")["the GPU"]["y"] == [24_000] * 2
    for name, ranks in (("t001", 4), ("t000", 1)):
        page.select_option("#utilization select", name)
        page.locator("#utilization .legendtext", has_text="rank 3").wait_for(state="visible" if ranks > 3 else "hidden")
        assert page.locator("#utilization .scatterlayer .trace").count() == ranks + 1
    assert tab.errors == []


def test_the_table_sorts_by_value_and_downloads_as_csv(tab, odd):
    page = open_report(tab, odd.folder)
    timed = [trial["predicted_time_s"] for trial in odd.result["trials"] if trial["predicted_time_s"]]
    times = {trial["id"]: trial["predicted_time_s"] for trial in odd.result["trials"]}
    for descending in (False, True):
        page.locator("#trials").get_by_role("button", name="Predicted time").click()
        shown = [times[label.split()[0]] for label in page.locator("#trials tbody th").all_inner_texts()]
        assert shown == sorted(timed, reverse=descending) + [None] * (len(times) - len(timed))
    with page.expect_download() as download:
        page.get_by_text("Download as CSV").click()
    assert download.value.path().read_bytes() == (odd.folder / "trials.csv").read_bytes()


def test_the_report_fits_a_phone(browser, odd):
    with new_tab(browser, width=390) as tab:
        assert open_report(tab, odd.folder).evaluate("document.documentElement.scrollWidth") == 390


def test_verdicts_differ_by_more_than_colour_and_fit_a_phone(browser, tmp_path_factory):
    looks = []
    for changes in RERUNS.values():
        write_report(folder := judged_sweep(tmp_path_factory.mktemp("judged"), changes))
        with new_tab(browser, width=390) as tab:
            page = open_report(tab, folder)
            sign = page.eval_on_selector(".headline", "each => getComputedStyle(each, '::before').content")
            looks.append((sign, page.eval_on_selector("#verdict", "each => getComputedStyle(each).borderTopStyle")))
            assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert tab.errors == []
    assert looks == [('"✓"', "solid"), ('"?"', "dashed"), ('"="', "double")]


def test_names_stay_text_in_the_report_and_the_csv(tab, odd):
    page = open_report(tab, odd.folder)
    assert (page.title(), page.inner_text("h1")) == (f"{SWEEP_NAME} · yolosweep", SWEEP_NAME)
    assert page.locator("#samples .key span").all_inner_texts() == CLASSES
    ticks = [text.strip() for text in page.locator("#classes .ytick text").all_text_contents()]
    assert ticks == [CLASSES[0], f"{CLASSES[1][:21]}…", CLASSES[2]]
    page.evaluate("Plotly.Fx.hover(document.querySelector('#classes .plot'), [{curveNumber: 0, pointNumber: 1}])")
    assert page.text_content("#classes .hovertext") == CLASSES[1]
    assert page.locator("#samples img").first.get_attribute("alt") == f"{FILE_NAME}0.jpg"
    assert f"{FILE_NAME}.cfg" in page.text_content("#provenance")
    assert COMMENT in page.inner_text("#diff")
    assert page.locator("#trials .failed .reason").inner_text() == REASON
    assert page.locator("[onerror], img[src=x], b, a:not([download])").count() == 0
    assert (tab.errors, tab.refused) == ([], [])
    with (odd.folder / "trials.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[-3:] == [f"ap50 {name}" for name in CLASSES]
    assert rows[-1][-5:-3] == [f"'{SWEEP_NAME}", f"'{REASON}"]
    assert not [cell for row in [header, *rows] for cell in row if cell.startswith(("=", "+", "-", "@"))]

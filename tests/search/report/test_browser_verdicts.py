"""The report of each kind of verdict in Chromium, on a laptop and on a phone."""

import re

import pytest

from search._core.formatting import duration
from search._report.html import write_report
from tests.search.browser import needs_chromium, new_tab, open_report
from tests.search.emulated import COMPARE_URL, muon_sweep

pytestmark = [pytest.mark.slow, needs_chromium]

# Points at the centre of each marker that is drawn, and returns its legend's name and the hover that appears.
HOVER_EACH_MARKER = """plot => {
  plot.scrollIntoView();
  const frame = plot.getBoundingClientRect(), area = plot.querySelector(".nsewdrag"), found = [];
  for (const trace of plot.querySelectorAll(".scatterlayer .trace")) {
    const { name, showlegend } = trace.__data__[0].trace;
    for (const marker of showlegend ? trace.querySelectorAll(".point") : []) {
      const { e: x, f: y } = marker.getScreenCTM();
      plot._lastHoverTime = 0;
      Plotly.Fx.unhover(plot);
      Plotly.Fx.hover(plot, { target: area, clientX: x, clientY: y }, "xy");
      const label = plot.querySelector(".hovertext"), box = label?.getBoundingClientRect();
      const isWhole = Boolean(box) && box.left >= frame.left - 1 && box.right <= frame.right + 1;
      found.push({ name, x, y, text: label?.textContent ?? "", isWhole });
    }
  }
  return found;
}"""


def overflow(page, selector):
    return page.eval_on_selector(selector, "each => each.scrollWidth - each.clientWidth")


def check_the_opening(page, sweep, width):
    verdict, top = sweep.result["verdict"], " ".join(page.inner_text("#verdict").split())
    times = {each["id"]: each["predicted_time_s"] for each in sweep.result["trials"]}
    assert sweep.result["reason"].startswith(page.inner_text(".headline"))
    [gpus] = (each["gpus"] for each in sweep.result["trials"] if each["id"] == verdict["finalist"])
    parts = [
        f"{verdict['finalist']} against the baseline: GPUs 1 → {gpus}",
        f"Speed-up {verdict['speedup']:.2f}× 95% interval",
        f"predicted {duration(times[verdict['finalist']])} against {duration(times['t000'])}",
        f"mAP@0.5 difference {verdict['metric_delta']:+.3f} 95% interval",
        {"confirmed": "confirm that", "refuted": "out: its mAP is", "inconclusive": "nor rule it"}[verdict["status"]],
    ]
    assert sorted(parts, key=top.index) == parts
    assert page.locator(".command:visible").all_inner_texts() == [f"yolosweep train {sweep.folder}"]
    assert page.locator("#next .command").bounding_box()["y"] < (500 if width > 420 else 900)
    assert page.get_by_role("link", name="Compare the trials in MLflow").get_attribute("href") == COMPARE_URL
    assert verdict["finalist"] in page.inner_text("#controls thead")


def check_the_charts(page, sweep):
    trials = [each for each in sweep.result["trials"] if not each["rerun_of"]]
    for chart in ("pareto", "rates", "memory"):
        assert sweep.result["best"] in " ".join(page.locator(f"#{chart} .legendtext").all_text_contents())
        markers = page.eval_on_selector(f"#{chart} .plot", HOVER_EACH_MARKER)
        assert [each for each in markers if not each["isWhole"]] == []
        featured = [each for each in markers if re.match(r"t\d+", each["name"])]
        assert featured
        assert all(each["name"] in each["text"] for each in featured)
        hovered = {name for each in markers for name in re.findall(r"t\d{3}", each["text"])}
        assert len(hovered) == len(markers), "every trial can be pointed at"
        if chart != "pareto":
            assert len({(round(each["x"]), round(each["y"])) for each in markers}) == len(markers)
        if chart == "rates":
            assert hovered == {each["id"] for each in trials}
            for name in ("pruned", "diverged", "out of memory"):
                texts = [each["text"] for each in markers if each["name"] == name]
                assert texts
                assert all(name in text for text in texts)
    assert page.locator("#utilization .legendtext", has_text="rank 0").is_visible()
    assert page.locator("#utilization .scatterlayer .js-line").count() > 1


def check_the_table(page, width):
    if width >= 1280:
        assert overflow(page, "#trials .card") == 0
    assert overflow(page, "#trials .pruned .reason") == 0
    page.eval_on_selector("#trials .card", "card => { card.scrollIntoView(); card.scrollTo(300, 200); }")
    header, cell = (page.locator(f"#trials {part} th").first.bounding_box() for part in ("thead", "tbody"))
    assert (header["x"], header["width"]) == (cell["x"], cell["width"])
    corner = [header["x"] + header["width"] - 4, header["y"] + 4]
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", corner) == "Trial"


@pytest.mark.parametrize("width", [1280, 420])
def test_the_report_opens_with_the_verdict_and_nothing_is_hidden_or_cut(browser, eventful, width):
    with new_tab(browser, width=width) as tab:
        page = open_report(tab, eventful.folder)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        check_the_opening(page, eventful, width)
        check_the_charts(page, eventful)
        check_the_table(page, width)
        page.set_viewport_size({"width": (other := {1280: 1920, 420: 768}[width]), "height": 900})
        check_the_table(page, other)
    assert (tab.errors, tab.refused) == ([], [])


def test_the_widest_tables_fit_a_laptop(browser, tmp_path):
    meters = {"restarts": 1, "data_wait_share": 0.02, "peak_memory_mib": 12_345}
    write_report(folder := muon_sweep(tmp_path, lambda *_: meters, "goal: {optimize: gpu_hours}"))
    with new_tab(browser) as tab:
        page = open_report(tab, folder)
        assert [overflow(page, f"#{name} .card") for name in ("trials", "settings")] == [0, 0]

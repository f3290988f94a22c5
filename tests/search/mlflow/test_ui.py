"""MLflow's UI on a real sweep, as a user sees it in Chromium."""

import os
import re
import shutil
from contextlib import closing

import pytest
import requests
from mlflow import MlflowClient
from playwright.sync_api import expect

from search._mlflow.location import Store
from search._mlflow.sync import MlflowSync
from search._store.database import SweepDatabase
from tests.search.browser import mlflow_ui, needs_chromium, new_tab
from tests.search.markup import FILE_NAME, REASON, SWEEP_NAME

pytestmark = [pytest.mark.slow, needs_chromium]
PATIENCE = {"timeout": 90_000}
COLUMNS = {
    **{key: f"params.`{key}`" for key in ("gpus", "global_batch", "subdivisions", "learning_rate")},
    **{key: f"metrics.`{key}`" for key in ("images_per_s", "peak_memory_mib", "map50")},
}


@pytest.fixture(scope="module")
def link(demo, tmp_path_factory):
    with mlflow_ui(demo.folder, tmp_path_factory.mktemp("ui")) as link:
        yield link


@pytest.fixture
def tab(browser):
    with new_tab(browser, width=1280, height=1000) as tab:
        yield tab
    assert tab.refused == []


def row_of(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=re.compile(f"^{name}")))


def open_run(page, link, experiment, run):
    page.goto(f"{link.partition('#')[0]}#/experiments/{experiment}/runs/{run}")


def look(page, name):
    """Keeps a screenshot in the folder that YOLOSWEEP_TEST_SCREENSHOTS names, if it is set."""
    if folder := os.environ.get("YOLOSWEEP_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def cell_of(page, key):
    return page.locator(f'.ag-row[row-index="0"] [col-id="{COLUMNS[key]}"]')


def shows_the_winner_first(page, demo):
    for key in COLUMNS:
        expect(cell_of(page, key)).to_be_in_viewport(ratio=0.99, **PATIENCE)
        assert float(cell_of(page, key).inner_text()) == demo.best[key]
    assert cell_of(page, "map50").bounding_box()["width"] >= 75  # Any less hides the third decimal.


def curves_of(page, metric):
    """Returns the x and y of each curve that a chart has drawn, by the name in its legend."""
    card = page.get_by_test_id("experiment-view-compare-runs-card").filter(
        has=page.get_by_role("heading", name=metric, exact=True)
    )
    card.locator(".scatterlayer .trace").nth(1).wait_for(state="attached")
    traces = card.locator(".js-plotly-plot").evaluate("plot => plot.data.map(each => [each.name, each.x, each.y])")
    return {name: (x, y) for name, x, y in traces}


def test_the_printed_address_shows_the_trials_and_the_winner_leads_back_to_them(tab, link, demo):
    page = tab.page
    page.goto(link)
    shows_the_winner_first(page, demo)
    page.get_by_text(f"{len(demo.trials)} matching runs").wait_for()
    look(page, "mlflow-table")
    page.reload()
    shows_the_winner_first(page, demo)

    page.get_by_role("link", name=re.compile(f"^{demo.best['id']}")).click()
    page.get_by_text(demo.result["reason"][:20]).first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("best.weights").wait_for()
    page.get_by_test_id("experiment-runs-link").click()
    shows_the_winner_first(page, demo)

    page.goto(f"{link.partition('/runs')[0]}/models/{demo.result['mlflow']['model_uri'].removeprefix('models:/')}")
    page.get_by_text(f"The weights of the trial {demo.best['id']}").wait_for()
    expect(page.get_by_role("row", name="map50_95")).to_contain_text(
        re.compile(f"demo.*{str(demo.best['map50_95'])[:5]}")
    )
    assert not [error for error in tab.errors if "500" in error]


def test_a_phone_scrolls_to_each_column_once_the_sidebar_is_closed(browser, link, demo):
    with new_tab(browser, width=420) as tab:
        page = tab.page
        page.goto(link)
        page.get_by_role("button", name="Toggle sidebar").click()
        expect(page.get_by_role("link", name=re.compile(f"^{demo.best['id']}"))).to_be_in_viewport(**PATIENCE)
        look(page, "mlflow-420")
        seen = {}
        for left in range(0, 1000, 200):
            page.locator(".ag-center-cols-viewport").evaluate(
                """async (table, left) => {
                    table.scrollLeft = left
                    for (const _ of "123") await new Promise(requestAnimationFrame)
                }""",
                left,
            )
            seen |= {key: float(text) for key in COLUMNS for text in cell_of(page, key).all_inner_texts()}
        assert seen == {key: demo.best[key] for key in COLUMNS}


def test_trials_are_selected_and_compared_by_params_and_curves(tab, link, demo):
    page, chosen = tab.page, [demo.trials[name] for name in ("t000", "t001", "t002")]
    page.goto(link)
    for trial in chosen:
        row_of(page, trial["id"]).get_by_role("checkbox").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_text("Comparing 3 Runs from 1 Experiment").first.wait_for()

    page.locator(".js-plotly-plot .axis-title").first.wait_for()
    axes = page.eval_on_selector(".js-plotly-plot", "plot => plot.data[0].dimensions")
    batches = next(axis for axis in axes if axis["label"] == "global_batch")
    assert "ticktext" not in batches  # MLflow gives those to a param that it cannot read as a number.
    assert sorted(batches["values"]) == sorted(trial["global_batch"] for trial in chosen)
    shown = page.get_by_role("row", name="global_batch").first.inner_text().split()
    assert sorted(map(int, shown[1:])) == sorted(batches["values"])

    page.get_by_role("link", name="map50", exact=True).click()
    page.locator(".js-plotly-plot .scatterlayer .trace").nth(2).wait_for(state="attached")
    traces = page.eval_on_selector(".js-plotly-plot", "plot => plot.data.map(each => [each.name, each.x, each.y])")
    curves = {re.search(r"t\d+", name)[0]: (x, y) for name, x, y in traces}
    for trial in chosen:
        images, scores = curves[trial["id"]]
        assert images == [each["images_seen"] for each in trial["evaluations"]]
        assert scores == pytest.approx([each["map50"] for each in trial["evaluations"]])


def test_the_parent_run_gives_the_verdict_and_links_to_the_curves(tab, link, demo):
    place = demo.result["mlflow"]
    open_run(tab.page, link, place["experiment_id"], place["run_id"])
    assert tab.page.get_by_text(demo.result["reason"][:20]).first.inner_text() == demo.result["reason"]
    charts = tab.page.get_by_role("link", name="charts", exact=True)
    assert f"http://127.0.0.1:5000/{charts.get_attribute('href')}" == place["compare_url"]
    with tab.page.expect_popup() as opened:
        charts.click()
    drawn = {name[:4]: curve for name, curve in curves_of(opened.value, "map50").items()}
    curves_of(opened.value, "loss")
    look(opened.value, "mlflow")
    for trial in (demo.best, demo.trials["t000"]):
        images, scores = drawn[trial["id"]]
        assert images == [each["images_seen"] for each in trial["evaluations"]]
        assert scores == pytest.approx([each["map50"] for each in trial["evaluations"]])


def test_a_team_must_log_in_and_can_only_read(browser, demo, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOSWEEP_UI_PASSWORD", password := "a long password: 100%")
    run = {"run_id": demo.best["mlflow_run_id"]}
    with mlflow_ui(demo.folder, tmp_path, "--host", "127.0.0.1") as link, requests.Session() as session:
        session.trust_env, root = False, link.partition("/#")[0]
        api = f"{root}/api/2.0/mlflow"
        for url in (root, f"{root}/health", f"{root}/get-artifact", f"{api}/runs/get"):
            for login in (None, ("team", ""), ("team", password[:-1]), ("admin", password)):
                assert session.get(url, params=run, auth=login).status_code == 401
        session.auth = ("team", password)
        assert session.post(f"{api}/runs/delete", json=run).status_code == 403
        assert session.get(f"{api}/runs/get", params=run).json()["run"]["info"]["lifecycle_stage"] == "active"
        # These are the headers of a browser that knows this machine by another name.
        headers = {"Host": "gpu-box.test:5000", "Origin": "http://gpu-box.test:5000"}
        search = {"experiment_ids": [demo.result["mlflow"]["experiment_id"]]}
        answer = session.post(f"{api}/runs/search", json=search, headers=headers)
        assert len(answer.json()["runs"]) == 1 + len(demo.trials)
        assert "Access-Control-Allow-Origin" not in answer.headers
        with new_tab(browser, http_credentials={"username": "team", "password": password}) as tab:
            tab.page.goto(link)
            shows_the_winner_first(tab.page, demo)
            tab.page.get_by_role("link", name=re.compile(f"^{demo.best['id']}")).click()
            tab.page.get_by_role("tab", name="Artifacts").click()
            tab.page.get_by_text("best.cfg").click()
            tab.page.get_by_text("max_batches").first.wait_for()
            assert not [error for error in tab.errors if "403" in error]


def test_names_stay_text_and_the_winner_and_baseline_of_30_trials_are_drawn(tab, link, demo, odd, tmp_path):
    store = Store(demo.result["mlflow"]["tracking_uri"])
    with closing(SweepDatabase(shutil.copytree(odd.folder, tmp_path / "copy"))) as database:
        database.update_state(reason=REASON)
        assert MlflowSync(store, database, pytest.fail).close([], 0)
        place = database.state["mlflow"]
    try:
        page = tab.page
        open_run(page, link, place["experiment_id"], place["run_id"])
        assert page.get_by_text(REASON[:4]).first.inner_text() == REASON
        for text in (SWEEP_NAME, f"{FILE_NAME}.yaml"):
            page.get_by_text(text).first.wait_for()
        assert page.locator("[onerror], img[src=x], a[href=x]").count() == 0
        page.goto(f"{link.partition('#')[0]}#{place['compare_url'].partition('#')[2]}")
        drawn = [name[:4] for name in curves_of(page, "loss")]
        assert (len(drawn), {odd.result["best"], "t000"} - set(drawn)) == (10, set())
        look(page, "mlflow-emulated")
        assert not [error for error in tab.errors if error.startswith("dialog")]
    finally:
        MlflowClient(store.uri).delete_experiment(place["experiment_id"])

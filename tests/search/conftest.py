import sys
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from search._driver.controller import TrialController
from search._report.html import write_report
from search._report.result_files import Results
from search._store.database import SweepDatabase
from tests.search.builders import plan_of, state_of
from tests.search.commands import result_of, started
from tests.search.emulated import eventful_sweep
from tests.search.markup import odd_sweep
from tests.search.simulated import profiled_plan
from tests.support import ROOT


@pytest.fixture
def sweep_of(tmp_path):
    """Builds a sweep in `tmp_path` whose controller waits for reports."""
    with ExitStack() as stack:

        def build(text, speed=None, **state):
            plan = profiled_plan(plan_of(tmp_path, text), speed) if speed else plan_of(tmp_path, text)
            database = stack.enter_context(closing(SweepDatabase.create(tmp_path, state_of(plan) | state)))
            results = Results(plan, database, tmp_path)
            controller = TrialController(plan, database, results, lambda trial: None)
            return SimpleNamespace(plan=plan, database=database, results=results, controller=controller)

        yield build


@pytest.fixture(scope="session")
def demo(tmp_path_factory, demo_data):
    """The demo sweep, which is run once for all tests. No test may change its folder."""
    work = tmp_path_factory.mktemp("demo")
    folder, addresses, programs, snapshots = work / "sweeps" / "demo", set(), set(), []
    with started([sys.executable, "-m", "search.run", ROOT / "sweep.yaml"], work) as command:
        while command.process.poll() is None:
            for process in command.processes():
                programs.add(" ".join(process.info["cmdline"] or []))
                with suppress(psutil.Error):
                    for connection in process.net_connections():
                        addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
            with suppress(FileNotFoundError):
                snapshots.append(result_of(folder))
            time.sleep(2)
        output = command.finish()
    result = result_of(folder)
    trials = {trial["id"]: trial for trial in result["trials"]}
    return SimpleNamespace(**locals(), best=trials[result["best"]])


@pytest.fixture(scope="session")
def odd(tmp_path_factory, demo, demo_data):
    return odd_sweep(tmp_path_factory.mktemp("odd"), (demo.folder / "best.weights").read_bytes(), demo_data)


@pytest.fixture(scope="session", params=["confirmed", "refuted", "inconclusive"])
def eventful(request, tmp_path_factory):
    """A sweep on emulated GPUs with its report, for each kind of verdict. No test may change its folder."""
    sweep = eventful_sweep(tmp_path_factory.mktemp(request.param), request.param)
    assert sweep.result["verdict"]["status"] == request.param
    assert {"pruned", "diverged", "oom"} < {trial["status"] for trial in sweep.result["trials"]}
    write_report(sweep.folder)
    return sweep


@pytest.fixture(scope="module")
def browser():
    from tests.search.browser import chromium  # The GPU tests run on machines without Playwright.

    with chromium() as browser:
        yield browser

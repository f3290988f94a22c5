"""Runs the real commands in this process, with made-up reports in place of Ray and its workers."""

import shutil
import sys
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.tracking._tracking_service import utils as tracking_utils

from search._cli import run, train
from search._cli.main import main
from search._core.hardware import Hardware, Node
from search._driver import run as driver_run
from search._driver import sweep as driver_sweep
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from search._mlflow.sync import MlflowSync
from tests.exports import lively_network
from tests.search.commands import result_of, write_sweep
from tests.search.reports import evaluated, progress
from tests.support import demo_text
from trainers._api.messages import Evaluated, Finished

SEARCH = "search: {gpus: [1], global_batch: [16], subdivisions: [2]}"


@cache
def empty_store(scratch):
    """Returns an empty MLflow database. Copying it is quicker than creating MLflow's schema again."""
    open_experiment(Store.named(f"sqlite:///{scratch}/empty/mlflow.db"), "Default")
    return scratch / "empty/mlflow.db"


@cache
def _weights():
    return lively_network(demo_text()).weights(0).to_bytes()


class Instant:
    """Runs commands whose trials end at once, each with a higher score. `during` is called in the middle of each.

    Logging the winner's model takes a second, so it is left out unless `with_model` is set.
    """

    def __init__(self, monkeypatch, tmp_path_factory):
        self._scratch, self.during = tmp_path_factory.getbasetemp(), lambda: None
        self.with_model, conclude = False, MlflowSync.conclude

        def conclude_quickly(mlflow_sync, summaries, model, patience_s):
            return conclude(mlflow_sync, summaries, model if self.with_model else None, patience_s)

        monkeypatch.setattr(MlflowSync, "conclude", conclude_quickly)
        resources = SimpleNamespace(hardware=Hardware((Node(4, 1),)), local=True, ray=nullcontext())
        for command in (run, train):
            monkeypatch.setattr(command, "find_resources", lambda *_: resources)
        for module in (run, train, driver_run):
            monkeypatch.setattr(module, "raise_on_signals", lambda: None)
        monkeypatch.setitem(sys.modules, "search._ray.tuning", SimpleNamespace(run_trials=self._run_trials))
        monkeypatch.setattr(driver_sweep, "_report", lambda parts: [])
        monkeypatch.setattr(driver_run, "_PATIENCE_S", 0)

    def project(self, folder):
        (folder / "mlruns").mkdir(parents=True)
        shutil.copy(empty_store(self._scratch), folder / "mlruns")
        return folder

    def sweep(self, project, *flags, trials=1, text="", status=0):
        write_sweep(
            project, f"{SEARCH}\nbudget: {{trials: {trials}, confirm_seeds: 0}}\ngoal: {{optimize: map}}\n{text}"
        )
        self.command(project, "run", "sweep.yaml", *flags, status=status)

    def command(self, project, *arguments, status=0):
        tracking_utils._artifact_repos_cache.clear()  # A new process would not remember where a run's artifacts were.
        with chdir(project):
            assert main(list(map(str, arguments))) == status

    def _run_trials(self, plan, controller, staged, reference):
        while trial := controller.start_next():
            controller.receive(trial.id, progress(16))
            self.during()
            score = evaluated(12800, 0.5 + int(trial.id[1:]) / 10).score
            for report in (progress(12800), Evaluated(12800, score, 1.0, weights=_weights()), Finished(_weights())):
                controller.receive(trial.id, report)


def run_ids(folder):
    result = result_of(folder)
    return {result["mlflow"]["run_id"], *(trial["mlflow_run_id"] for trial in result.get("trials", []))}


def active_runs(folder):
    place = result_of(folder)["mlflow"]
    runs = MlflowClient(place["tracking_uri"]).search_runs([place["experiment_id"]])
    return {run.info.run_id: run.to_dictionary() for run in runs}


@contextmanager
def tracking(uri):
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(None)


def load_model(folder, uri=None):
    """Loads the logged model in the way that docs/export.md describes."""
    place = result_of(folder)["mlflow"]
    with tracking(place["tracking_uri"]):
        return mlflow.pyfunc.load_model(uri or place["model_uri"])

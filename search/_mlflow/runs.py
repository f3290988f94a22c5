"""Finds a sweep's MLflow runs, and updates a run without sending anything twice."""

from collections import defaultdict
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from search._store.database import Point

_PAGE = 1000
_REMOVABLE_TAGS = ("best", "portable", "reason")


def milliseconds(unix_time: float) -> int:
    return round(unix_time * 1000)


def lacks_endpoint(error: MlflowException) -> bool:
    """True if the tracking server is too old for the call that failed."""
    return bool(error.error_code == "ENDPOINT_NOT_FOUND")


def runs_of_sweep(client: MlflowClient, experiment: str, sweep_id: str) -> dict[str | None, list[Run]]:
    """Returns a sweep's runs by trial id, with its parent run under None."""
    runs: dict[str | None, list[Run]] = defaultdict(list)
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.sweep_id = '{sweep_id}'", max_results=_PAGE, page_token=token)
        for run in page:
            runs[run.data.tags.get("trial_id")].append(run)
        if not (token := page.token):
            return runs


class TrackedRun:
    """An MLflow run, with a note of what it holds so that only changes are sent.

    After a failed call it is unknown what arrived, so discard this object and read the run again.
    """

    def __init__(self, client: MlflowClient, run: Run) -> None:
        self._client, self.id = client, str(run.info.run_id)
        self._tags, self._params = dict(run.data.tags), set(run.data.params)
        self._status_and_end = run.info.status, run.info.end_time
        self._latest = {metric.key: metric for metric in run.data._metric_objs}
        self._has_inputs = bool(run.inputs and run.inputs.dataset_inputs)
        self._sent = 0
        self._steps: set[tuple[str, int]] | None = None
        """The metric keys and steps that the run had in MLflow before the first points were sent."""

    @property
    def tags(self) -> Mapping[str, str]:
        return self._tags

    def has_ended(self, status: str, unix_time: float) -> bool:
        return self._status_and_end == (status, milliseconds(unix_time))

    def has_metric(self, key: str) -> bool:
        return key in self._latest

    def send(self, params: Mapping[str, str], tags: Mapping[str, str], points: list[Point] | None = None) -> None:
        """Sends the params, tags and points that the run lacks. `points` are all of the trial's, in recorded order."""
        metrics = [Metric(p.key, p.value, milliseconds(p.unix_time), p.images_seen) for p in self._unsent(points or [])]
        new_params = [Param(*param) for param in params.items() if param[0] not in self._params]
        new_tags = [RunTag(*tag) for tag in tags.items() if self._tags.get(tag[0]) != tag[1]]
        if metrics or new_params or new_tags:
            self._client.log_batch(self.id, metrics, new_params, new_tags)
        for metric in metrics:
            if metric.key not in self._latest or metric.step > self._latest[metric.key].step:
                self._latest[metric.key] = metric
        self._params |= set(params)
        self._tags |= tags
        for key in _REMOVABLE_TAGS:
            if key not in tags and key in self._tags:
                self._client.delete_tag(self.id, key)
                del self._tags[key]

    def send_summaries(self, values: Mapping[str, float | None], images_seen: int, unix_time: float) -> None:
        """Sends final metrics. A changed one goes a step later, since MLflow shows the last and no step may repeat."""
        metrics = []
        for key, value in values.items():
            latest = self._latest.get(key)
            if value is not None and (latest is None or latest.value != value):
                metrics.append(Metric(key, value, milliseconds(unix_time), latest.step + 1 if latest else images_seen))
        if metrics:
            self._client.log_batch(self.id, metrics)
            self._latest |= {metric.key: metric for metric in metrics}

    def send_inputs(self, inputs: list[DatasetInput]) -> None:
        if inputs and not self._has_inputs:
            try:
                self._client.log_inputs(self.id, inputs)
            except MlflowException as error:
                if not lacks_endpoint(error):  # Servers before 2.4 hold no datasets.
                    raise
            self._has_inputs = True

    def send_model_scores(self, model_id: str, scores: Mapping[str, float], since: int, dataset: Dataset) -> None:
        """Gives a logged model the `scores` that the run has at the step `since`, or a correction after it.

        A model's metric is always a run's too. So we send the run's own point again, which MLflow stores only once.
        """
        metrics = []
        for key, value in scores.items():
            equal = (m for m in self._client.get_metric_history(self.id, key) if m.step >= since and m.value == value)
            if point := min(equal, key=lambda metric: metric.step, default=None):
                metrics.append(Metric(key, value, point.timestamp, point.step, model_id, dataset.name, dataset.digest))
        self._client.log_batch(self.id, metrics)

    def set_status(self, status: str, unix_time: float | None) -> None:
        if unix_time is None:
            if self._status_and_end[0] != "RUNNING":
                self._client.update_run(self.id, "RUNNING")
                self._status_and_end = "RUNNING", None
        elif not self.has_ended(status, unix_time):
            self._client.set_terminated(self.id, status, milliseconds(unix_time))
            self._status_and_end = status, milliseconds(unix_time)

    def _unsent(self, points: list[Point]) -> list[Point]:
        if not points:
            return []
        if self._steps is None:
            # Compare steps, not counts: a sweep fetched from storage may be behind MLflow, and repeat some steps.
            histories = (self._client.get_metric_history(self.id, key) for key in self._latest)
            self._steps = {(metric.key, metric.step) for history in histories for metric in history}
        unsent, self._sent = points[self._sent :], len(points)
        return [point for point in unsent if (point.key, point.images_seen) not in self._steps]

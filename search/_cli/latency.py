"""`yolosweep latency` measures the latency, size and mAP of each export format, and logs them to MLflow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from search._cli.load_model import read_trained
from search._core.errors import SweepError
from search._core.formatting import counted
from search._mlflow.location import Store
from search._plan.local_hardware import usable_cpus
from search._report.terminal import format_table, say
from trainers._export.formats import FORMATS
from trainers._io.files import read_bytes

# Each row is printed as soon as it is measured, so the columns have fixed widths.
_WIDTHS = {"format": 11, "device": 6, "median ms": 9, "p99 ms": 8, "size MiB": 8, "mAP@0.5": 7, "mAP@0.5:0.95": 12}


def main(
    files: Sequence[Path],
    data: str,
    kinds: Sequence[str] | None,
    runs: int,
    tracking_uri: str | None,
    experiment: str,
    as_json: bool,
) -> None:
    (trained, dataset, fingerprints), weights = read_trained(files, data), files[-1]
    assert dataset is not None
    stored, fingerprints = read_bytes(weights), fingerprints | {"dataset_sha256": dataset.fingerprint()}

    # MLflow is slow to import, so the input is checked first.
    from search._mlflow.experiment import open_experiment
    from search._mlflow.latency import log_latency
    from trainers._export import latency
    from trainers._export.exporter import Exporter

    store = Store.named(tracking_uri)
    client, experiment_id = open_experiment(store, experiment)
    exporter = Exporter(trained, dataset, usable_cpus())
    document: dict[str, Any] = {
        "input": trained.inference.input._asdict(),
        "runs": runs,
        "images": len(dataset.val),
        "hardware": latency.hardware(exporter.threads),
    }
    show = (lambda _: None) if as_json else say
    show(_line(list(_WIDTHS)))
    rows = [asdict(latency.measure_reference(exporter, dataset.val, runs, len(stored)))]
    show(_line(_cells(rows[0])))
    for kind in dict.fromkeys(kinds or FORMATS):
        rows.append(asdict(latency.measure_format(kind, exporter, dataset.val, runs)))
        show(_line(_cells(rows[-1])))
    document |= {"versions": latency.versions(), "formats": rows}
    show("\n" + "\n".join(_notes(document)))

    failures = [f"{row['format']} could not be run" for row in rows if kinds and row["status"] == "not_run"]
    run_id = None
    try:
        run_id = log_latency(client, experiment_id, weights.name, document, fingerprints)
        show(f"Logged to {store.public_uri}, experiment '{experiment}', run {run_id}")
    except Exception as error:  # Each kind of store raises its own errors. None may lose the measurements.
        failures.append(f"the table is not in MLflow: {store.without_secrets(error)}")
    if as_json:
        say(json.dumps(document | {"mlflow_run_id": run_id}, indent=2))
    if failures:
        raise SweepError("; ".join(failures))


def _line(cells: Sequence[str]) -> str:
    return format_table([cells], left=2, gap=2, min_widths=list(_WIDTHS.values())[: len(cells)])


def _cells(row: Mapping[str, Any]) -> list[str]:
    if row["status"] == "not_run":
        return [row["format"], "not run"]
    costs = (f"{value:.2f}" for value in (row["median_ms"], row["p99_ms"], row["size_bytes"] / 2**20))
    scores = (f"{row[key]:.4f}" for key in ("map50", "map50_95"))
    return [row["format"], row["device"], *costs, *scores, *["failed its check"] * (row["status"] == "failed_check")]


def _notes(document: Mapping[str, Any]) -> Iterator[str]:
    for row in document["formats"]:
        if row["status"] == "not_run":
            yield f"{row['format']} was not run: {row['reason']}"
        elif row["status"] == "failed_check":
            yield f"{row['format']} is too far from PyTorch for `export` to write it: {row['reason']}"
        if (row["format"], row["device"]) == ("onnx-fp16", "cpu"):
            yield "On a CPU, ONNX Runtime may compute onnx-fp16 in fp32. Its row then shows only the rounded weights."
    image, runs, machine = document["input"], document["runs"], document["hardware"]
    yield (
        f"Latency: {runs:,} calls on one {image['width']}×{image['height']} image, without resizing and suppression."
        + (" With so few, p99 is the slowest." if runs < 100 else "")
    )
    yield f"mAP: {document['images']:,} validation images, all at that size."
    yield (
        f"Hardware: {machine['cpu']}, {counted(machine['threads'], 'thread')}, "
        f"{machine['gpu'] or 'no GPU'}. Load average before: {machine['load_average']}."
    )
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in document["versions"].items()) + "."

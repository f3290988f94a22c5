"""`yolosweep eval`."""

import json
from pathlib import Path

from search._machine import usable_cpus
from search._terminal import warn
from trainers._darknet.architecture import read_architecture
from trainers._darknet.audit import refuse_other_networks
from trainers._darknet.cfg import read_cfg
from trainers._darknet.weights import read_weights
from trainers._data.demo import demo_dataset
from trainers._data.reading import read_dataset
from trainers._project import check_classes


def main(cfg: Path, weights: Path, data: str, as_json: bool) -> None:
    parsed = read_cfg(cfg)
    architecture = read_architecture(parsed)
    refuse_other_networks(parsed)
    values = read_weights(weights, architecture, whole=True)
    dataset = read_dataset(demo_dataset() if data == "demo" else Path(data))
    check_classes(parsed, architecture, dataset)
    for warning in (*parsed.warnings, *dataset.warnings):
        warn(warning)

    from trainers._evaluation.standalone import evaluate  # Bad input should not wait for PyTorch.

    score = evaluate(architecture, values, dataset.val, usable_cpus())
    per_class = list(zip(dataset.classes, score.per_class, strict=True))
    if as_json:
        classes = [{"name": name, "ap50": ap and ap[0], "ap50_95": ap and ap[1]} for name, ap in per_class]
        document = {
            "map50": score.map50,
            "map50_95": score.map50_95,
            "images": len(dataset.val),
            "classes": classes,
        }
        print(json.dumps(document, indent=2))
        return
    rows = [*per_class, ("all classes", (score.map50, score.map50_95))]
    width = max(len(name) for name, _ in rows)
    print(f"{'':{width}}  AP@0.5  AP@0.5:0.95")
    for name, ap in rows:
        print(f"{name:{width}}  " + (f"{ap[0]:6.4f}  {ap[1]:11.4f}" if ap else "no validation box"))

"""mAP by the COCO rules, through faster-coco-eval."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from trainers._contract import Score
from trainers._data.dataset import Split

# IoU does not change when an axis is stretched, so every image can stand on one square canvas.
_CANVAS = 1000.0


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Each box becomes a few containers, and Python's searches for cycles among them would take most of the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@_collector_paused()
def score(split: Split, detections: Sequence[np.ndarray], classes: int) -> Score:
    """`detections` holds each image's `Detections`, in the split's order."""
    assert len(detections) == len(split)
    truths = [(image, row[0], row[1:], 1) for image in range(len(split)) for row in split.boxes_of(image).tolist()]
    found = [(image, row[5], row[:4], row[4]) for image, rows in enumerate(detections) for row in rows.tolist()]
    evaluator = COCOeval_faster(
        _as_coco(truths, len(split), classes),
        _as_coco(found, len(split), classes),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluator.params.maxDets = [100]
    evaluator.evaluate()
    evaluator.accumulate()
    # IoU thresholds × recall points × classes, at any area. A class without truths holds -1.
    precision = np.asarray(evaluator.eval["precision"])[:, :, :, 0, -1].mean(axis=1)
    per_class = tuple((float(ap[0]), float(ap.mean())) if ap[0] >= 0 else None for ap in precision.T)
    map50, map50_95 = np.mean([ap for ap in per_class if ap], axis=0).tolist()
    return Score(map50, map50_95, per_class)


def _as_coco(boxes: Sequence[tuple[int, float, list[float], float]], images: int, classes: int) -> Any:
    annotations = [
        {
            "id": number,
            "image_id": image + 1,
            "category_id": int(label) + 1,
            "bbox": [
                (x - width / 2) * _CANVAS,
                (y - height / 2) * _CANVAS,
                width * _CANVAS,
                height * _CANVAS,
            ],
            "area": width * height * _CANVAS**2,
            "score": confidence,
            "iscrowd": 0,
        }
        for number, (image, label, (x, y, width, height), confidence) in enumerate(boxes, 1)
    ]
    return COCO(
        {
            "images": [{"id": image + 1} for image in range(images)],
            "categories": [{"id": label + 1} for label in range(classes)],
            "annotations": annotations,
        },
        print_function=lambda *_: None,
    )

import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support import demo_cfg
from trainers._darknet.architecture import read_architecture
from trainers._data.dataset import Split
from trainers._evaluation.detection import detect
from trainers._evaluation.scoring import score
from trainers._evaluation.suppression import suppress
from trainers._network.network import Network


def split_of(boxes):
    return Split.of([("", np.float32(rows).reshape(-1, 5)) for rows in boxes])


def test_scores_match_pycocotools_on_images_of_any_size():
    rng = np.random.default_rng(0)
    truths = [np.c_[rng.integers(0, 3, n), rng.uniform(0.1, 0.6, (n, 4))] for n in rng.integers(0, 6, 40)]
    near = (np.repeat(rows, 3, axis=0) for rows in truths)
    found = [np.c_[r[:, 1:] + rng.normal(0, 0.025, (len(r), 4)), rng.random(len(r)), r[:, 0]] for r in near]
    sizes = rng.integers(100, 900, (40, 2))

    def entry(image, label, box, **more):
        centre, size = box[:2] * sizes[image], box[2:] * sizes[image]
        return {"image_id": image, "category_id": int(label), "bbox": [*(centre - size / 2), *size], **more}

    annotations = [entry(i, row[0], row[1:], area=1, iscrowd=0) for i, rows in enumerate(truths) for row in rows]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(40)],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    results = [entry(i, row[5], row[:4], score=row[4]) for i, rows in enumerate(found) for row in rows]
    reference = COCOeval(coco, coco.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    ours = score(split_of(truths), found, 4)
    assert 0.1 < ours.map50_95 < ours.map50 < 0.9
    assert (ours.map50_95, ours.map50) == pytest.approx(reference.stats[:2], abs=1e-6)
    assert ours.per_class[3] is None


def test_no_detections_score_zero_and_perfect_ones_score_one():
    split = split_of([[[0, 0.5, 0.5, 0.2, 0.2]], []])
    nothing = np.zeros((0, 6))
    assert score(split, [nothing, nothing], 1).map50 == 0
    assert score(split, [np.array([[0.5, 0.5, 0.2, 0.2, 0.9, 0]]), nothing], 1).map50_95 == pytest.approx(1)


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"nms_kind": "default"}, [0.9, 0.6, 0.5]),
        ({"nms_kind": "greedynms", "head": "beta_nms=5"}, [0.9, 0.8, 0.6, 0.5]),
        ({"nms_kind": "diounms", "head": "beta_nms=5"}, [0.9, 0.6, 0.5]),
    ],
)
def test_suppression_is_greedy_per_class_and_by_darknets_measure(changes, kept):
    # The boxes of 0.9 and 0.8 have an IoU of 0.5, and a distance term of 0.14 at the exponent 0.6.
    rows = [(0.3, 0.9, 0), (0.4, 0.8, 0), (0.31, 0.7, 0), (0.5, 0.6, 0), (0.3, 0.5, 1), (0.9, 0, 0)]
    image = torch.tensor([[x, 0.5, 0.3, 0.3, confidence, label] for x, confidence, label in rows])
    head = read_architecture(demo_cfg(**changes)).heads[0]
    full, empty = suppress(torch.stack([image, torch.zeros_like(image)]), head)
    assert full[:, 4].tolist() == pytest.approx(kept)
    assert len(empty) == 0


@pytest.mark.parametrize(("net", "y", "height"), [("", 2.5 / 8, 17 / 64), ("letter_box=1", 1 / 8, 34 / 64)])
def test_boxes_come_back_as_fractions_of_the_picture(tmp_path, net, y, height):
    cv2.imwrite(str(tmp_path / "wide.png"), np.zeros((50, 100, 3), np.uint8))
    network = Network(read_architecture(demo_cfg(net)))
    z = torch.full((1, 16, 8, 8), -20.0)
    z[0, :8, 2, 5] = torch.tensor([0, 0, 0, 0, 20, -20, 20, -20])
    network.forward = lambda images: [z]
    [found] = detect(network, [str(tmp_path / "wide.png")], 1, 1)
    np.testing.assert_allclose(found, [[5.5 / 8, y, 17 / 64, height, 1, 1]], atol=1e-6)

from fractions import Fraction
from statistics import mean

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.scoring import scoring_cost
from tests.support import CPU, demo_cfg
from trainers._darknet.architecture import read_architecture
from trainers._datasets.dataset import Split
from trainers._datasets.detection_limits import detection_limits, is_crowded
from trainers._evaluation import detection, scoring
from trainers._evaluation.detection import detect, detect_with
from trainers._evaluation.detector import Detector
from trainers._evaluation.inference import Inference
from trainers._evaluation.nms import suppress
from trainers._evaluation.scoring import score
from trainers._evaluation.standalone import evaluate
from trainers._evaluation.trained import TrainedCfg
from trainers._model.boxes import iou
from trainers._model.network import Network


def split_of(boxes):
    return Split.of([("", np.float32(rows).reshape(-1, 5)) for rows in boxes])


def assert_scores_as_pycocotools(truths, found, classes, sizes, cap=10**9):
    """Compares our scores with pycocotools', by default with its cap on detections lifted.

    `sizes` holds each image's width and height in pixels.
    """

    def dataset(rows_by_image):
        entries = []
        for image, (rows, size) in enumerate(zip(rows_by_image, np.array(sizes), strict=True)):
            for *box, confidence, label in rows.tolist():
                centre, sides = box[:2] * size, box[2:] * size
                entry = {"id": len(entries) + 1, "image_id": image, "category_id": int(label), "score": confidence}
                entries.append(entry | {"bbox": [*(centre - sides / 2), *sides], "area": 1, "iscrowd": 0})
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(truths))],
            "categories": [{"id": label} for label in range(classes)],
            "annotations": entries,
        }
        coco.createIndex()
        return coco

    split, found = split_of(truths), [np.float32(rows).reshape(-1, 6) for rows in found]
    labels = [split.boxes_of(image)[:, [1, 2, 3, 4, 0, 0]] for image in range(len(split))]
    reference = COCOeval(dataset(labels), dataset(found), "bbox")
    reference.params.maxDets, reference.params.areaRng = [cap], reference.params.areaRng[:1]
    reference.evaluate()
    reference.accumulate()
    precision = reference.eval["precision"][..., 0, 0].mean(axis=1).T
    expected = [(ap[0], ap.mean()) if ap[0] >= 0 else None for ap in precision]

    ours = score(split, found, classes)
    assert list(ours.per_class) == [ap and pytest.approx(ap, abs=1e-9) for ap in expected]
    assert (ours.map50, ours.map50_95) == pytest.approx(np.mean([ap for ap in expected if ap], axis=0), abs=1e-9)
    return ours


@pytest.mark.parametrize(("images", "fewest", "most"), [(40, 0, 6), (2, 350, 400)], ids=["sparse", "crowded"])
def test_scores_match_pycocotools_on_images_of_any_size(images, fewest, most):
    rng = np.random.default_rng(0)
    counts = rng.integers(fewest, most, images)
    truths = [np.c_[rng.integers(0, 3, n), rng.uniform(0.1, 0.6, (n, 4))] for n in counts]
    near = (np.repeat(rows, 3, axis=0) for rows in truths)
    found = [np.c_[r[:, 1:] + rng.normal(0, 0.025, (len(r), 4)), rng.random(len(r)), r[:, 0]] for r in near]
    ours = assert_scores_as_pycocotools(truths, found, 4, rng.integers(100, 900, (images, 2)))
    assert 0.1 < ours.map50_95 < ours.map50 < 0.95
    assert ours.per_class[3] is None


# On so coarse a grid, scores and IoUs tie, IoUs fall on thresholds, and some boxes have no area.
BOX = st.tuples(*[st.sampled_from([4 / 8, 5 / 8])] * 2, *[st.sampled_from([0, 3 / 8, 4 / 8, 5 / 8])] * 2)
TRUTH = st.builds(lambda label, box: (label, *box), st.integers(0, 1), BOX)
FOUND = st.builds(lambda box, *rest: (*box, *rest), BOX, st.sampled_from([0.2, 0.5, 0.9]), st.integers(0, 2))
IMAGES = st.lists(st.tuples(st.lists(TRUTH, max_size=8), st.lists(FOUND, max_size=12)), min_size=1, max_size=4)


@given(IMAGES.filter(lambda images: any(truths for truths, _ in images)), st.sampled_from([1, 20, 10**6]))
def test_ties_empty_images_and_boxes_without_area_score_as_in_pycocotools(images, pairs_at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_PAIRS_AT_ONCE", pairs_at_once)
        assert_scores_as_pycocotools(*zip(*images, strict=True), 3, [(64, 64)] * len(images))


def test_of_two_labels_that_overlap_alike_a_detection_takes_the_later():
    truths = [[0, 0.4375, 0.5, 0.5, 0.5], [0, 0.5625, 0.5, 0.5, 0.5]]
    found = [[0.5, 0.5, 0.5, 0.5, 0.9, 0], [0.3125, 0.5, 0.5, 0.5, 0.8, 0]]
    assert assert_scores_as_pycocotools([truths], [found], 1, [(64, 64)]).map50 == 1


@pytest.mark.parametrize(("labels", "cap"), [(30, 100), (31, 10**9)])
def test_cocos_cap_holds_until_an_image_has_more_than_30_labels(labels, cap):
    rng = np.random.default_rng(0)
    truths = [np.c_[rng.integers(0, 2, n), rng.uniform(0.1, 0.6, (n, 4))] for n in (labels, 9)]
    near = (rows[rng.integers(len(rows), size=300)] for rows in truths)
    found = [np.c_[r[:, 1:] + rng.normal(0, 0.05, (300, 4)), rng.random(300).round(2), r[:, 0]] for r in near]
    ours = assert_scores_as_pycocotools(truths, found, 2, [(64, 64)] * 2, cap)
    assert is_crowded(split_of(truths)) == (labels > 30)
    with pytest.raises(AssertionError):
        assert_scores_as_pycocotools(truths, found, 2, [(64, 64)] * 2, 10**9 if cap == 100 else 100)
    assert ours.map50 > 0


def test_a_box_of_more_than_ten_thousand_images_is_left_out_as_in_coco():
    split, right = split_of([[[0, 0.5, 0.5, 0.2, 0.2]]]), [0.5, 0.5, 0.2, 0.2, 0.8, 0]
    scores = [score(split, [np.float32([[0.5, 0.5, side, side, 0.9, 0], right])], 1).map50 for side in (99, 101)]
    assert scores == [0.5, 1]


def overlap(first, second):
    sides = [
        min(first[i] + first[i + 2] / 2, second[i] + second[i + 2] / 2)
        - max(first[i] - first[i + 2] / 2, second[i] - second[i + 2] / 2)
        for i in (0, 1)
    ]
    shared = max(0, sides[0]) * max(0, sides[1])
    return shared and shared / (first[2] * first[3] + second[2] * second[3] - shared)


def by_brute_force(images):
    """Returns precision and recall in exact fractions, after matching the boxes anew at every confidence."""

    def of_class(label, least):
        right = kept = labels = 0
        for truths, found in images:
            free = [box for kind, *box in truths if kind == label]
            labels += len(free)
            for *box, confidence, kind in sorted(found, key=lambda row: -row[4]):
                if kind == label and confidence >= least:
                    kept += 1
                    best, index = max(((overlap(box, truth), i) for i, truth in enumerate(free)), default=(0, 0))
                    if best >= 0.5:
                        right += 1
                        del free[index]
        detected = any(row[5] == label for _, found in images for row in found)
        precision, recall = Fraction(right, kept) if kept else Fraction(detected), Fraction(right, labels)
        return 2 * precision * recall / (precision + recall) if right else Fraction(0), precision, recall

    labels = {row[0] for truths, _ in images for row in truths}
    confidences = sorted({row[4] for _, found in images for row in found if row[5] in labels}) or [0]
    means = [list(map(mean, zip(*(of_class(label, least) for label in labels), strict=True))) for least in confidences]
    return tuple(map(float, max(means, key=lambda each: each[0])[1:]))


def precision_and_recall(images, classes):
    found = [np.float32(rows).reshape(-1, 6) for _, rows in images]
    ours = score(split_of([truths for truths, _ in images]), found, classes)
    return ours.precision, ours.recall


@pytest.mark.parametrize("levels", [3, 1024], ids=["tied scores", "distinct scores"])
def test_precision_and_recall_are_those_of_trying_every_confidence(levels):
    rng = np.random.default_rng(levels)

    def boxes(count):
        return np.c_[rng.integers(3, 6, (count, 2)), rng.integers(3, 6, (count, 2))] / 8

    seen = set()
    for _ in range(150):
        # Class 3 has no labels. Small cases leave other classes without labels or detections too.
        most, images = rng.choice([2, 5, 10]), []
        for index in range(rng.integers(1, 4)):
            labels, count = rng.integers(index == 0, most), rng.integers(2 * most)
            found = np.c_[boxes(count), rng.integers(1, levels + 1, count) / levels, rng.integers(0, 4, count)]
            images.append((np.c_[rng.integers(0, 3, labels), boxes(labels)].tolist(), found.tolist()))
        seen.add(expected := by_brute_force(images))
        assert precision_and_recall(images, 4) == pytest.approx(expected, abs=1e-12), images
    assert len(seen) > 50


def test_all_classes_share_the_confidence_of_precision_and_recall():
    here, there = [0.25, 0.25, 0.2, 0.2], [0.75, 0.75, 0.2, 0.2]
    truths = [[0, *here], [1, *here]]
    found = [[*here, 0.9, 0], [*there, 0.6, 0], [*here, 0.5, 1], [*there, 0.1, 1]]
    assert precision_and_recall([(truths, found)], 2) == (0.75, 1)
    assert precision_and_recall([(truths, found[1::2])], 2) == precision_and_recall([(truths, [])], 2) == (0, 0)


def test_memory_follows_the_detections_and_not_the_classes():
    assert scoring_cost(images=1000, classes=1200, detections=100).added_mib < 50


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
    candidates = torch.tensor([[x, 0.5, 0.3, 0.3, score, label] for x, score, label in rows])
    inference = Inference.of_cfg(read_architecture(demo_cfg(**changes)))
    full, cut, empty = suppress(torch.stack([candidates, candidates, 0 * candidates]), [9, 2, 9], inference)
    assert cut[:, 4].tolist() == pytest.approx(kept[:2])
    assert full[:, 4].tolist() == pytest.approx(kept)
    assert len(empty) == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [0.03, 0.2, 0.6])
def test_suppression_in_blocks_keeps_what_one_box_after_another_keeps(size, device):
    inference, limits = Inference.of_cfg(read_architecture(demo_cfg(nms_kind="default"))), [300, 70, 1, 300]
    candidates = torch.rand((4, 300, 6), generator=torch.Generator().manual_seed(0))
    candidates[..., 2:4] = size * (0.5 + candidates[..., 2:4])
    candidates[..., 4:] = (candidates[..., 4:] * torch.tensor([20, 2])).floor()  # Equal scores, and unused slots.
    # In this chain each box overlaps only its neighbours, so whether it stays depends on all those before it.
    candidates[3] = torch.tensor([[0.02 * index, 0.5, 0.075, 0.1, 300 - index, 0] for index in range(300)])
    for rows, limit, found in zip(candidates, limits, suppress(candidates.to(device), limits, inference), strict=True):
        kept = rows[:0]
        for row in sorted(rows[rows[:, 4] > 0], key=lambda row: -row[4]):
            if not ((iou(kept[:, :4], row[None, :4]) > inference.overlap) & (kept[:, 5] == row[5])).any():
                kept = torch.cat([kept, row[None]])
        assert torch.equal(found, kept[:limit])
    assert len(found) == 150


GRID = 64


@pytest.fixture
def crowd(tmp_path, monkeypatch):
    """Makes a split of one image with `objects` labels, and a network that finds the first `found` of them."""

    def make(objects, found):
        cv2.imwrite(path := str(tmp_path / "crowd.png"), np.zeros((8, 8, 3), np.uint8))
        cfg = demo_cfg(width=8 * GRID, height=8 * GRID)
        rows, columns = np.divmod(np.arange(objects), GRID)
        truths = np.c_[0 * rows, (columns + 0.5) / GRID, (rows + 0.5) / GRID, np.full((objects, 2), 17 / 8 / GRID)]
        z = torch.full((1, 16, GRID, GRID), -20.0)
        z[0, :4] = 0
        z[0, 4:6, rows[:found], columns[:found]] = torch.linspace(5, 1, found)
        monkeypatch.setattr(Network, "forward", lambda self, images: [z])
        return cfg, Split.of([(path, np.float32(truths))])

    return make


@pytest.mark.parametrize(("objects", "found"), [(190, 190), (190, 101), (400, 400)])
def test_on_a_crowded_image_map_is_the_share_of_objects_found(crowd, objects, found):
    cfg, split = crowd(objects, found)
    architecture = read_architecture(cfg)
    result = evaluate(TrainedCfg(architecture, Network(architecture).weights(0)), split, 1, "cpu")
    assert result.map50 == pytest.approx(found / objects, abs=0.01)


def test_a_deployed_model_reports_every_object_of_a_crowded_image(crowd, tmp_path):
    cfg, _ = crowd(500, 500)
    architecture = read_architecture(cfg)
    detector = Detector(TrainedCfg(architecture, Network(architecture).weights(0)), "cpu")
    assert len(list(detector.find([(tmp_path / "crowd.png").read_bytes()], 0.25))) == 500


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)], ids=str)
def test_an_images_detections_do_not_depend_on_the_limits_of_the_others(tmp_path, monkeypatch, device):
    torch.manual_seed(0)
    # So many boxes overlap that some images run out of candidates, and the others out of detections.
    boxes = torch.cat([torch.rand(6, 400, 2), torch.full((6, 400, 2), 0.01)], dim=2)
    boxes[::2, :, 2:] = 3
    scores, paths = torch.rand(6, 400, 3), [str(tmp_path / f"{index}.png") for index in range(6)]
    scores[::2, :, 1:] *= 0.8
    for index, path in enumerate(paths):
        cv2.imwrite(path, np.full((8, 8, 3), index, np.uint8))

    def forward(images):
        indices = (images[:, 0, 0, 0] * 255).round().long()
        return boxes.to(device)[indices], scores.to(device)[indices]

    monkeypatch.setattr(detection, "_CANDIDATES_PER_SUPPRESSION", 1500)
    inference, limits = Inference.of_cfg(read_architecture(demo_cfg())), np.array([3, 200, 50, 7, 4, 20])
    together = detect_with(forward, inference, paths, limits, 2, 1, device)
    alone = [detect_with(forward, inference, [paths[i]], limits[[i]], 1, 1, device)[0] for i in range(6)]
    assert [rows.tolist() for rows in together] == [rows.tolist() for rows in alone]
    assert [len(rows) for rows in together[1::2]] == [200, 7, 20]
    assert [set(rows[:, 5]) for rows in together[::2]] == [{0}, {0, 1, 2}, {0}]


def test_an_image_keeps_ten_detections_per_label_and_at_least_300():
    split = split_of([np.zeros((labels, 5)) for labels in (0, 30, 190)])
    assert detection_limits(split).tolist() == [300, 300, 1900]


@pytest.mark.parametrize(("net", "y", "height"), [("", 2.5 / 8, 17 / 64), ("letter_box=1", 1 / 8, 34 / 64)])
def test_boxes_come_back_as_fractions_of_the_image(tmp_path, net, y, height):
    cv2.imwrite(str(tmp_path / "wide.png"), np.zeros((50, 100, 3), np.uint8))
    network = Network(read_architecture(demo_cfg(net)))
    z = torch.full((1, 16, 8, 8), -20.0)
    z[0, :8, 2, 5] = torch.tensor([0, 0, 0, 0, 20, -20, 20, -20])
    network.forward = lambda images: [z]
    [found] = detect(network, [str(tmp_path / "wide.png")], 1, 1)
    np.testing.assert_allclose(found, [[5.5 / 8, y, 17 / 64, height, 1, 1]], atol=1e-6)

"""Reading datasets."""

from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SHARED, needs_shared
from trainers._data.images import check_images, read_image
from trainers._data.reading import read_dataset
from trainers._errors import InputError

GOOD = "1 0.5 0.5 0.2 0.4\n"


def write_dataset(root):
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for name in "ab":
            cv2.imwrite(str(root / "images" / split / f"{name}.png"), np.full((4, 6, 3), (1, 2, 3), np.uint8))
            (root / "labels" / split / f"{name}.txt").write_text(GOOD * 20)
        (root / f"{split}.txt").write_text(f"images/{split}/a.png\n./images/{split}/b.png\n")
    (root / "obj.names").write_text("no\n007\n")
    (root / "obj.data").write_text("classes = 2\ntrain = train.txt\nvalid = val.txt\nnames = obj.names\n")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [no, 007]\n")
    return root


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "my data")


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: images/val\nnames: [no, 007]",
        "train: train.txt\nval: [val.txt]\nnc: 2\nnames: {1: '007', 0: 'no'}",
        "path: images\ntrain: train\nval: val\nnames:\n  0: no\n  1: 007",
    ],
)
def test_both_formats_give_the_same_dataset(root, text):
    (root / "data.yaml").write_text(text)
    darknet, ultralytics = read_dataset(root / "obj.data"), read_dataset(root / "data.yaml")
    assert darknet.classes == ultralytics.classes == ("no", "007")
    assert darknet.train.images == ultralytics.train.images
    assert darknet.fingerprint() == ultralytics.fingerprint()
    assert darknet.warnings == ultralytics.warnings == ()
    np.testing.assert_allclose(darknet.val.boxes_of(1), [[1, 0.5, 0.5, 0.2, 0.4]] * 20)


@needs_shared
@pytest.mark.parametrize("name", ["bccd.data", "data.yaml"])
def test_bccd_has_its_published_counts(name):
    dataset = read_dataset(SHARED / "bccd" / name)
    assert [(len(split), len(split.boxes)) for split in (dataset.train, dataset.val)] == [(205, 2805), (87, 1138)]
    assert dataset.classes == ("RBC", "WBC", "Platelets")


def test_labels_may_lie_beside_the_images_and_be_empty(root):
    (root / "labels/train/a.txt").rename(root / "images/train/a.txt")
    (root / "labels/train/b.txt").write_text("")
    dataset = read_dataset(root / "data.yaml")
    assert (dataset.train.starts.tolist(), dataset.warnings) == ([0, 20, 20], ())


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("2 .5 .5 .1 .1", "names a class that the dataset lacks"),
        ("1 320 240 10 10", "has a coordinate outside"),
        ("1 1.3 .5 .1 .1", "has a coordinate outside"),
        ("1 0,5 0,5 0,1 0,1", "is not five numbers"),
        ("1 nan .5 .1 .1", "is not five numbers"),
    ],
)
def test_a_few_bad_labels_are_reported_and_many_are_refused(root, label, cause):
    path = root / "labels/train/b.txt"
    path.write_text(f"{GOOD}\n{label}\n")
    dataset = read_dataset(root / "obj.data")
    assert len(dataset.train.boxes) == 21
    assert dataset.warnings[0].startswith(f"{path}:3: {cause}")
    path.write_text(f"{label}\n" * 5)
    with pytest.raises(InputError, match=f"b.txt:1: {cause}"):
        read_dataset(root / "obj.data")


def test_a_box_without_area_is_reported(root):
    (root / "labels/val/b.txt").write_text(f"{GOOD}1 .5 .5 0 .1")
    [warning] = read_dataset(root / "obj.data").warnings
    assert "b.txt:2: has no area (1 of 22 labels)" in warning


def test_a_jpeg_without_its_end_is_read_as_darknet_reads_it(demo_data, tmp_path):
    whole = demo_data.parent / "val" / "0000.jpg"
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:-2])
    np.testing.assert_array_equal(read_image(str(tmp_path / "cut.jpg"), 3), read_image(str(whole), 3))


def test_missing_labels_and_leaked_images_are_reported(root):
    (root / "labels/train/b.txt").unlink()
    (root / "val.txt").write_text("images/train/a.png\nimages/val/a.png\nimages/val/a.png\n")
    leaked, unlabelled = read_dataset(root / "obj.data").warnings
    assert "1 of 2 validation images are also training images" in leaked
    assert "b.png: has no label file (1 of 2 images)" in unlabelled


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.txt", "images/train/a.png\n\nimages/train/c.png", "train.txt:3: 'images/train/c.png' does not exist"),
        ("val.txt", "\n", "val.txt: lists no images"),
        ("obj.names", "a\nb\nc", "obj.data:1: classes = 2, but"),
        ("obj.data", "train=train.txt\nnames=obj.names", "has no 'valid'"),
        ("data.yaml", "train: images/train\nnames: [a, b]", "'val' is missing"),
        ("data.yaml", "train: labels\nval: labels\nnames: [a, b]", "holds no images"),
        ("data.yaml", "train: a\nval: b\nnames: {1: a, 2: b}", "data.yaml:3: 'names'"),
        ("data.yaml", "train: a\ntrain: b", "data.yaml:2: 'train' is already set on line 1"),
    ],
)
def test_a_fault_is_named(root, name, text, message):
    (root / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_dataset(root / ("data.yaml" if name == "data.yaml" else "obj.data"))


def test_images_are_rgb_or_grey_and_other_files_are_found_early(root):
    path = str(root / "images/val/a.png")
    assert read_image(path, 3)[0, 0].tolist() == [3, 2, 1]
    assert read_image(path, 1).shape == (4, 6, 1)
    (root / "images/val/b.png").write_text("<html>")
    with pytest.raises(InputError, match=r"b\.png: cannot be decoded"):
        check_images(read_dataset(root / "obj.data").val.images)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("fuzz"))


@given(
    name=st.sampled_from(["obj.data", "obj.names", "data.yaml", "val.txt", "labels/val/a.txt"]),
    place=st.integers(0, 70),
    insert=st.binary(max_size=4) | st.text(" \n:=[]{}-*&#'.0", max_size=4).map(str.encode),
)
def test_damaged_files_raise_only_our_error(scratch, name, place, insert):
    good = (scratch / name).read_bytes()
    (scratch / name).write_bytes(good[:place] + insert + good[place + 1 :])
    try:
        with suppress(InputError):
            dataset = read_dataset(scratch / ("data.yaml" if name == "data.yaml" else "obj.data"))
            assert np.isfinite(dataset.val.boxes).all()
    finally:
        (scratch / name).write_bytes(good)

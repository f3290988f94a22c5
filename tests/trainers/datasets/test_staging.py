"""Copying a dataset to a machine that lacks it."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.trainers import sample_datasets as datasets
from trainers._datasets.image_watch import ImageWatch
from trainers._datasets.reading import read_dataset
from trainers._datasets.staging import Manifest, bring
from trainers._io.errors import InputError
from trainers._io.files import cache_folder


class Node:
    """A simulated cluster node. It reads the folder `data`, and the driver has the same files in `original`."""

    def __init__(self, folder, demo_data):
        self.folder, self.original, self.fetched = folder, demo_data.parent, []
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        shutil.copytree(self.original, folder / "data")
        self.dataset = read_dataset(folder / "data" / "data.yaml")
        self.manifest = Manifest.of(self.dataset)

    def fetch(self, paths):
        self.fetched += paths
        return [(self.original / Path(path).relative_to(self.folder / "data")).read_bytes() for path in paths]

    def bring(self, fetch=None):
        steps = bring(self.dataset, self.manifest, cache_folder("datasets"), self.folder / "seen", fetch or self.fetch)
        with pytest.raises(StopIteration) as done:
            while True:
                next(steps)
        return done.value.value


@pytest.fixture
def node(tmp_path, demo_data):
    return Node(tmp_path, demo_data)


def test_the_same_images_are_used_where_they_lie(node):
    assert node.bring() is node.dataset
    assert node.fetched == []


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_missing_or_other_images_are_copied_once(node, damage):
    damage(Path(node.dataset.val.images[-1]))
    for _ in range(2):
        assert Manifest.of(node.bring()).hashes == node.manifest.hashes
    assert len(node.fetched) == 750


def test_test_images_are_copied_too(tmp_path):
    root = datasets.write_yolo(tmp_path / "original")
    datasets.write_yolo_test(root)
    node = Node(tmp_path, datasets.write(root / "data.yaml", (root / "data.yaml").read_text() + "test: images/test"))
    shutil.rmtree(tmp_path / "data/images/test")
    copies = [Path(image).read_bytes() for image in node.bring().test.images]
    assert copies == list(map(datasets.image_bytes, datasets.TEST_STEMS))
    others = [
        hashlib.sha256(datasets.image_bytes(stem)).digest() for stems in datasets.STEMS.values() for stem in stems
    ]
    without = Manifest.of(replace(node.dataset, test=None))
    assert without.digest == hashlib.sha256(b"".join(others)).hexdigest() != node.manifest.digest


def test_a_copy_that_was_cut_off_or_is_wrong_is_never_used(node):
    shutil.rmtree(node.folder / "data")
    with pytest.raises(InputError, match="has changed since the sweep started"):
        node.bring(lambda paths: [*node.fetch(paths)[:-1], b"other"])
    assert Manifest.of(node.bring()).hashes == node.manifest.hashes


def test_a_node_without_room_is_named(node):
    shutil.rmtree(node.folder / "data")
    (node.folder / "cache").touch()
    with pytest.raises(InputError, match=r"datasets: cannot hold a copy of the dataset.*XDG_CACHE_HOME"):
        node.bring()


def _reverse_keeping_size_and_time(path):
    status = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [Path.unlink, _reverse_keeping_size_and_time])
@pytest.mark.parametrize("split", ["train", "val"])
def test_an_image_that_changes_is_noticed_by_exactly_one_worker_until_it_is_put_back(node, damage, split):
    watches = [ImageWatch(node.manifest, slice(worker, None, 3)) for worker in range(3)]
    path = Path(node.dataset.splits[split].images[4])
    original, errors = path.read_bytes(), []
    damage(path)
    for watch in watches:
        try:
            watch.check()
        except InputError as error:
            errors.append(str(error).partition(" on ")[0])
    assert errors == [f"{path}: has changed or vanished"]
    path.write_bytes(original)
    for watch in watches:
        watch.check()


def test_another_node_keeps_the_stamps_of_its_own_files(node):
    Path(node.dataset.val.images[0]).touch()
    node.bring()
    assert node.manifest.as_verified(node.folder / "seen") == Manifest.of(node.dataset) != node.manifest

"""The limit on all decoded images and copied datasets of a machine, with real files and processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import psutil
import pytest

from search._cli.doctor_cache import cache_check
from tests.support import ROOT
from trainers._darknet.architecture import Shape
from trainers._datasets import staging
from trainers._datasets.reading import read_dataset
from trainers._io import disk_cache
from trainers._io.errors import InputError
from trainers._io.files import cache_folder
from trainers._loader.image_cache import ImageCache

MIB = 2**20
SHAPE = Shape(1, 512, 512)
DECODE = """
from trainers._darknet.architecture import Shape
from trainers._loader.image_cache import ImageCache
cache = ImageCache(sys.argv[1:], Shape(1, 512, 512), None, 1)
"""
COPY = """
from trainers._datasets.reading import read_dataset
from trainers._datasets.staging import Manifest, bring
from trainers._io.files import cache_folder
manifest = Manifest.of(dataset := read_dataset(data := Path(sys.argv[1])))
contents = {path: Path(path).read_bytes() for path in manifest.paths}
Path(manifest.paths[0]).unlink()
list(bring(dataset, manifest, cache_folder("datasets"), data.with_name("seen"), lambda paths: map(contents.get, paths)))
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(staging, "_leases", {})
    limit_to(10)


def limit_to(mib):
    os.environ["YOLOSWEEP_CACHE_GIB"] = str(mib / 1024)


@pytest.fixture
def images(tmp_path):
    """Returns a function that gives the paths of `count` images, each of which decodes to 1 MiB."""
    for level in range(12):
        cv2.imwrite(str(tmp_path / f"{level}.png"), np.full((1024, 1024), level, np.uint8))
    return lambda count: [str(tmp_path / f"{level}.png") for level in range(count)]


@pytest.fixture
def data(tmp_path):
    """A dataset whose files take a little over 4 MiB."""
    for level, name in enumerate(("train/a", "train/b", "train/c", "val/d")):
        (path := tmp_path / "data" / f"{name}.bmp").parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), np.full((1024, 1024), level, np.uint8))
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (tmp_path / "data/data.yaml").write_text("train: train\nval: val\nnames: [thing]\n")
    return tmp_path / "data/data.yaml"


def use(paths):
    cache = ImageCache(paths, SHAPE, None, 1)
    assert [cache.read(number).pixels.max() for number in range(len(paths))] == list(range(len(paths)))
    cache.close()
    return cache


def copy(data):
    manifest = staging.Manifest.of(dataset := read_dataset(data))
    contents = {path: Path(path).read_bytes() for path in manifest.paths}
    Path(manifest.paths[0]).unlink()
    seen = data.with_name("seen")
    list(staging.bring(dataset, manifest, cache_folder("datasets"), seen, lambda paths: map(contents.get, paths)))


def decoded_mib():
    return sorted(path.stat().st_size // MIB for path in cache_folder("pictures").glob("*.pixels") if path.is_file())


def copied():
    return len(list(cache_folder("datasets").glob("*/0/*.bmp")))


def age():
    """Moves every use so far an hour back, so that no order rests on the clock's resolution."""
    for path in cache_folder().glob("*/*"):
        os.utime(path, (when := path.stat().st_mtime - 3600, when))


@contextmanager
def another_process(code, *arguments):
    """Runs `code`, keeps its process alive during the block, and then kills it."""
    script = f"import sys\nfrom pathlib import Path\n{code}\nprint('ready', flush=True)\ninput()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield
        finally:
            process.kill()


def test_the_least_recently_used_go_first_and_only_as_many_as_need_to(images):
    for count in (2, 3, 4, 2):
        use(images(count))
        age()
    assert decoded_mib() == [2, 3, 4]
    use(images(1))
    assert decoded_mib() == [1, 2, 3, 4]
    limit_to(12)
    use(images(5))
    assert decoded_mib() == [1, 2, 4, 5]
    limit_to(2)
    use(images(2))
    assert decoded_mib() == [2]


def test_decoded_images_stay_while_their_process_lives(images):
    with another_process(DECODE, *images(6)):
        age()
        assert "raise YOLOSWEEP_CACHE_GIB" in use(images(9)).problem
        assert decoded_mib() == [4, 6]
    assert use(images(9)).problem is None
    assert decoded_mib() == [9]


def test_a_copied_dataset_stays_while_its_process_lives(images, data):
    with another_process(COPY, data):
        age()
        use(images(8))
        assert (copied(), decoded_mib()) == (4, [5])
    use(images(9))
    assert (list(cache_folder("datasets").iterdir()), decoded_mib()) == ([], [9])
    assert len(list(data.parent.glob("*/*.bmp"))) == 3


def test_a_copy_makes_room_for_itself_and_is_made_even_beyond_the_limit(images, data):
    use(images(2))
    limit_to(3)
    copy(data)
    assert (copied(), decoded_mib(), cache_check().status) == (4, [], "warning")


def test_nothing_is_removed_for_a_copy_that_the_disk_could_not_hold_anyway(images, data, monkeypatch):
    use(images(2))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
    with pytest.raises(InputError, match="it takes 4 MiB, and 3 are free"):
        copy(data)
    assert decoded_mib() == [2]


def test_files_that_are_filled_at_once_share_the_limit(images):
    with ThreadPoolExecutor(4) as pool:
        caches = list(pool.map(lambda paths: ImageCache(paths, SHAPE, None, 1), map(images, (5, 6, 7, 8))))
    assert sum(decoded_mib()) == sum(len(cache.index) for cache in caches) == 10


def test_what_has_no_record_of_use_is_counted_and_removed_too(images, data):
    copy(data)
    use(images(3))
    staging._leases.clear()
    for record in cache_folder().glob("*/*.used"):
        record.unlink()
    assert sorted(entry.size // MIB for entry in disk_cache.entries()) == [3, 4]
    use(images(10))
    assert (copied(), decoded_mib()) == (0, [10])


def test_only_what_can_be_made_again_is_ever_removed(images, data):
    names = ["models/yolo26n.pt", "emulations/a/b.json", "pictures/mine.pixels", "datasets/mine/0/0.jpg"]
    kept = [*map(cache_folder, names), cache_folder(f"pictures/{'a' * 32}.jpg")]
    for path in kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    cache_folder(f"datasets/{'b' * 32}").symlink_to(data.parent)
    cache_folder(f"datasets/{'b' * 32}.used").touch()
    (link := cache_folder(f"datasets/{'c' * 32}/0")).parent.mkdir()
    link.symlink_to(data.parent)
    limit_to(0)
    use(images(1))
    assert not link.parent.exists()
    assert [path.read_text() for path in kept] == ["mine"] * 5
    assert len(list(data.parent.glob("*/*.bmp"))) == 4


@pytest.mark.parametrize(
    ("stated", "memory", "free", "limit"),
    [("", 16, 1000, 100), ("", 512, 4000, 512), ("", 512, 50, 30), ("7", 16, 50, 7), ("900", 16, 90, 90)],
)
def test_the_limit_follows_the_memory_and_leaves_disk_space_free(monkeypatch, stated, memory, free, limit):
    monkeypatch.setenv("YOLOSWEEP_CACHE_GIB", stated)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=memory * 2**30))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 2**30))
    assert disk_cache.limit_bytes([disk_cache.Entry(0, Path(), 10 * 2**30, False)]) == limit * 2**30


@pytest.mark.parametrize("stated", ["20GB", "-1", "nan", "inf"])
def test_a_limit_that_is_no_number_is_named_and_removes_nothing(images, monkeypatch, stated):
    use(images(1))
    monkeypatch.setenv("YOLOSWEEP_CACHE_GIB", stated)
    with pytest.raises(InputError, match=r"YOLOSWEEP_CACHE_GIB: .* is not a number of GiB"):
        use(images(2))
    assert (decoded_mib(), cache_check().status) == ([1], "failed")


def test_doctor_gives_the_sizes_and_writes_nothing(images, data):
    assert (cache_check().status, cache_folder().exists()) == ("ok", False)
    use(images(3))
    copy(data)
    cache_folder("models").mkdir()
    cache_folder("models/a.pt").write_bytes(bytes(2 * MIB))
    assert cache_check().detail == (
        f"{cache_folder()} has 3.0 MiB of decoded images and 4.0 MiB of copied datasets, which may take 10.0 MiB "
        "together, and 2.0 MiB of other files"
    )

"""The cache file of decoded images."""

import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from trainers._darknet.architecture import Shape
from trainers._io.errors import InputError
from trainers._loader import image_cache as module
from trainers._loader.image_cache import ImageCache

SHAPE = Shape(3, 32, 32)
EACH = 20 * 30 * 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "yolosweep" / "pictures"


@pytest.fixture
def paths(tmp_path, folder):
    """The paths of test images. Every pixel of image n has the value n."""
    for level in range(10):
        cv2.imwrite(str(tmp_path / f"{level}.bmp"), np.full((20, 30, 3), level, np.uint8))
    return [str(tmp_path / f"{level}.bmp") for level in range(10)]


@pytest.fixture
def decoded(monkeypatch):
    calls, read_image = [], module.read_image
    monkeypatch.setattr(module, "read_image", lambda path, channels: calls.append(path) or read_image(path, channels))
    return calls


def levels(cache):
    return [int(cache.read(number).pixels.max()) for number in range(len(cache))]


def test_each_image_is_decoded_once_for_all_who_ask_together(paths, decoded):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: levels(ImageCache(paths, SHAPE, None, 2)), range(4)))
    assert found == [list(range(10))] * 4
    assert sorted(decoded) == paths


def test_the_file_keeps_to_its_limit_and_the_rest_is_decoded_at_each_use(paths, folder, decoded):
    cache = ImageCache(paths, SHAPE, 4 * EACH + 1, 2)
    decoded.clear()
    assert levels(cache) == list(range(10))
    assert [cache.read(number).mean for number in (3, 4)] == [(3, 3, 3), (4, 4, 4)]
    assert decoded == [*paths[4:], paths[4]]
    assert [path.stat().st_size for path in folder.glob("*.pixels")] == [4 * EACH]


def test_a_changed_image_is_noticed_even_at_its_old_size_and_date(paths):
    ImageCache(paths, SHAPE, None, 1).close()
    before = os.stat(paths[2])  # noqa: PTH116
    while os.stat(paths[2]).st_ctime_ns == before.st_ctime_ns:  # noqa: PTH116
        cv2.imwrite(paths[2], np.full((20, 30, 3), 77, np.uint8))
        os.utime(paths[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert levels(ImageCache(paths, SHAPE, None, 1))[2] == 77


def test_too_little_room_is_named_and_the_file_grows_once_there_is_more_and_nobody_reads_it(paths, monkeypatch):
    monkeypatch.setenv("YOLOSWEEP_CACHE_GIB", str(3.5 * EACH / 2**30))
    small = ImageCache(paths, SHAPE, None, 1)
    monkeypatch.delenv("YOLOSWEEP_CACHE_GIB")
    again = ImageCache(paths, SHAPE, None, 1)
    assert small.problem == again.problem
    assert "too little room for the cache (it holds 3 decoded images)" in small.problem
    assert levels(small) == list(range(10))
    small.close()
    again.close()
    whole = ImageCache(paths, SHAPE, None, 1)
    assert (len(whole.index), whole.problem, levels(whole)) == (10, None, list(range(10)))


@pytest.mark.parametrize("suffix", ["pixels", "npz"])
def test_a_file_that_was_cut_short_is_made_again(paths, folder, suffix):
    ImageCache(paths, SHAPE, None, 1).close()
    os.truncate(next(folder.glob(f"*.{suffix}")), 150)
    assert levels(ImageCache(paths, SHAPE, None, 1)) == list(range(10))


def test_training_goes_on_where_nothing_can_be_written(paths, tmp_path):
    (tmp_path / "cache").touch()
    cache = ImageCache(paths, SHAPE, None, 1)
    assert "cannot hold decoded images (Not a directory)" in cache.problem
    assert levels(cache) == list(range(10))


def test_a_broken_image_is_named_and_leaves_no_file(paths, folder):
    os.truncate(paths[7], 10)
    with pytest.raises(InputError, match=r"7\.bmp: cannot be decoded"):
        ImageCache(paths, SHAPE, None, 2)
    assert {path.suffix for path in folder.iterdir()} == {".lock", ".used"}


@pytest.mark.parametrize("limit", [0, None])
def test_a_large_image_is_kept_at_twice_the_input(tmp_path, folder, limit):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((300, 600, 3), np.uint8))
    assert ImageCache([str(tmp_path / "a.png")], SHAPE, limit, 1).read(0).pixels.shape == (64, 128, 3)

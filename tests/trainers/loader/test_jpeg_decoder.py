"""Decoding on the GPU against OpenCV. On the CPU, OpenCV and Triton's interpreter stand in for it."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import DEVICES, demo_project
from trainers._darknet.architecture import Shape
from trainers._datasets.dataset import Split
from trainers._io.errors import InputError
from trainers._loader import jpeg_decoder, nvjpeg
from trainers._loader.darknet_loader import DarknetLoader
from trainers._loader.image_cache import ImageCache
from trainers._loader.jpeg_decoder import JpegDecoder
from trainers._loader.jpeg_header import read_header
from trainers._loader.loader import Request
from trainers._loader.uploader import Uploader

pytest.importorskip("triton")
DEVICE = DEVICES[-1]
ON_GPU = DEVICE.type == "cuda"
pytestmark = [
    pytest.mark.skipif(ON_GPU and not jpeg_decoder.has_hardware_decoder(DEVICE), reason="needs a hardware decoder"),
    *[pytest.mark.gpu] * ON_GPU,
]
# The stand-in decodes exactly as OpenCV does, so there only resizing rounds differently.
MOST_MEAN_ERROR, MOST_ERROR = (2, 12) if ON_GPU else (0.3, 1)
SHAPE = Shape(3, 24, 24)


def jpeg(width=50, height=34, seed=0, mode="RGB", orientation=None, **options):
    """Smooth colours on a GPU, and otherwise noise. Either way, a turned or mirrored copy is far off."""
    coarse = (3, 3) if ON_GPU else (height, width)
    pixels = np.random.default_rng(seed).integers(80, 180, (*coarse, 3), np.uint8)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    Image.fromarray(cv2.resize(pixels, (width, height))).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def written(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.jpg").write_bytes(content)
    return [str(folder / f"{number}.jpg") for number in range(len(contents))]


def uploaded(cache, sources):
    """Returns each image's pixels and mean colour."""
    with ThreadPoolExecutor(2) as pool:
        uploader = Uploader(cache, DEVICE, pool)
        uploader.decoder = JpegDecoder(cache, DEVICE)
        pixels, index = uploader.upload(np.array(sources))
    pixels = pixels[: (index[:, 1] * index[:, 2]).sum() * cache.channels].cpu().numpy()
    return [
        (pixels[start:][: width * height * cache.channels].reshape(height, width, -1), tuple(mean))
        for start, width, height, *mean in index.tolist()
    ]


def assert_like_opencv(cache, sources):
    for source, (pixels, mean) in zip(sources, uploaded(cache, sources), strict=True):
        expected = cache.read(source)
        assert pixels.shape == expected.pixels.shape, source
        error = np.abs(pixels.astype(int) - expected.pixels)
        assert error.mean() <= MOST_MEAN_ERROR, source
        assert error.max() <= MOST_ERROR, source
        assert mean == tuple(round(value) for value in cv2.mean(pixels)[:3]), source


def decode_on_cpu(files, target, places, channels):
    mode = (cv2.IMREAD_COLOR_RGB if channels == 3 else cv2.IMREAD_GRAYSCALE) | cv2.IMREAD_IGNORE_ORIENTATION
    for file, (start, width, height) in zip(files, places.tolist(), strict=True):
        planes = torch.from_numpy(np.atleast_3d(cv2.imdecode(file, mode))).permute(2, 0, 1)
        assert planes.shape == (channels, height, width)
        target[start : start + planes.numel()] = planes.flatten()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The files of each call to nvJPEG, after that for the test image."""
    seen, decode = [], nvjpeg.decode if ON_GPU else decode_on_cpu

    def noting(files, *arguments):
        seen.append([file.tobytes() for file in files])
        decode(files, *arguments)

    monkeypatch.setattr(nvjpeg, "decode", noting)
    return lambda: seen[1:]


@pytest.mark.parametrize(("channels", "fitted"), [(3, False), (3, True), (1, False)])
def test_images_are_turned_and_resized_as_the_cache_does_it(tmp_path, calls, channels, fitted):
    contents = [jpeg(seed=turn, orientation=turn) for turn in range(10)]
    contents += [jpeg(subsampling=0), jpeg(subsampling=1), jpeg(mode="L"), jpeg(131, 97, orientation=6)]
    contents += [jpeg(20, 17, subsampling=0), jpeg(24, 20, subsampling=0)]
    cache = ImageCache(written(tmp_path, contents), SHAPE._replace(channels=channels), 0, 1, fitted=fitted)
    assert_like_opencv(cache, range(len(contents)))
    assert calls() == [contents]


def test_the_cpu_takes_cached_images_and_other_formats(tmp_path, calls):
    png = cv2.imencode(".png", np.full((9, 7, 3), 5, np.uint8))[1].tobytes()
    others = [jpeg(progressive=True), jpeg(mode="CMYK"), jpeg(keep_rgb=True), jpeg()[:-20], jpeg() + b"more", png]
    contents = [jpeg(seed=1), jpeg(seed=2), *others, jpeg(seed=3)]
    cache = ImageCache(written(tmp_path, contents), SHAPE, 50 * 34 * 3, 1)
    assert_like_opencv(cache, [8, 0, 7, 1, 6, 5, 0, 4, 3, 2, 8, 7, 7])
    assert calls() == [[contents[8], contents[1], contents[8]]]


def test_a_call_decodes_a_bounded_number_of_pixels(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(jpeg_decoder, "_PIXELS_PER_CALL", 2 * 50 * 34)
    contents = [*(jpeg(seed=seed) for seed in range(3)), jpeg(80, 60)]
    assert_like_opencv(ImageCache(written(tmp_path, contents), SHAPE, 0, 1), range(4))
    assert calls() == [contents[:2], contents[2:3]]


def test_a_file_that_the_gpu_refuses_goes_to_the_cpu_alone(tmp_path, monkeypatch):
    contents, decode = [jpeg(seed=seed) for seed in range(3)], nvjpeg.decode
    cache = ImageCache(written(tmp_path, contents), SHAPE, 0, 1)
    before = uploaded(cache, range(3))

    def refusing(files, *arguments):
        if contents[1] in (file.tobytes() for file in files):
            raise error
        decode(files, *arguments)

    monkeypatch.setattr(nvjpeg, "decode", refusing)
    error = nvjpeg.NvjpegError()
    np.testing.assert_equal(uploaded(cache, range(3)), [before[0], tuple(cache.read(1)), before[2]])
    error = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        uploaded(cache, range(3))


@pytest.mark.parametrize("content", [b"", b"text", jpeg()[:100] + b"\xff\xd9"], ids=["empty", "text", "header"])
def test_a_broken_file_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"1\.jpg: cannot be decoded as an image"):
        uploaded(ImageCache(written(tmp_path, [jpeg(), content]), SHAPE, 0, 1), [0, 1])


def test_a_file_that_vanishes_is_named(tmp_path):
    cache = ImageCache(paths := written(tmp_path, [jpeg()]), SHAPE, 0, 1)
    Path(paths[0]).unlink()
    with pytest.raises(InputError, match=r"0\.jpg"):
        uploaded(cache, [0])


def test_a_file_that_shrinks_or_vanishes_does_not_shift_its_neighbours(tmp_path):
    contents = [jpeg(seed=seed) for seed in range(4)]
    (folder := tmp_path / "größe").mkdir()
    decoder = JpegDecoder(ImageCache(paths := written(folder, contents), SHAPE, 0, 1), DEVICE)
    Path(paths[1]).write_bytes(jpeg(8, 8))
    Path(paths[2]).unlink()
    found = [file and file.raw.tobytes() for file in decoder.read(np.arange(4))]
    assert found == [contents[0], None, None, contents[3]]


@pytest.mark.parametrize(("mosaic", "file_bytes", "examples"), [(0, 9000, 256), (1, 70_000, 128), (0, 10**6, 64)])
def test_a_chunk_for_the_gpu_has_more_examples_the_smaller_their_files_are(mosaic, file_bytes, examples):
    loader = DarknetLoader(demo_project(f"mosaic={mosaic}"), 0, torch.device("cpu"), 1, 0)
    loader.cache.file_bytes[:] = file_bytes
    assert loader._examples_per_decoded_chunk == examples


def test_no_damage_to_a_header_raises():
    whole = jpeg(orientation=6)
    for at in range(2, whole.index(b"\xff\xda") + 6):
        assert read_header(memoryview(whole[:at] + b"\xff\xd9")) is None or at > whole.index(b"\xff\xda")
        for byte in (b"\0", b"\xff"):
            header = read_header(memoryview(whole[:at] + byte + whole[at + 1 :]))
            assert header is None or 0 <= header.first < header.width * header.height


def test_a_decoder_that_gives_wrong_pixels_is_refused(tmp_path, monkeypatch):
    decode = nvjpeg.decode

    def swapping_red_and_blue(files, target, places, channels):
        decode(files, target, places, channels)
        [(start, width, height)] = places.tolist()
        planes = target[start : start + channels * width * height].view(channels, -1)
        planes.copy_(planes.flip(0))

    monkeypatch.setattr(nvjpeg, "decode", swapping_red_and_blue)
    with pytest.raises(RuntimeError, match="a test image came out wrong"):
        JpegDecoder(ImageCache(written(tmp_path, [jpeg()]), SHAPE, 0, 1), DEVICE)


@pytest.mark.gpu
def test_examples_depend_neither_on_their_batch_nor_on_a_busy_gpu(tmp_path):
    contents = [jpeg(160 + seed, 120, seed, "L" if seed % 7 == 0 else "RGB", subsampling=2) for seed in range(40)]
    contents += [jpeg(4000, 3000), jpeg(160, 120, subsampling=0), jpeg(160, 120, progressive=True)]
    split = Split.of([(path, np.float32([[0, 0.5, 0.5, 0.4, 0.4]])) for path in written(tmp_path, contents)])
    project, busy = demo_project("mosaic=1"), torch.ones(4096, 4096, device=DEVICE)
    project = replace(project, dataset=replace(project.dataset, train=split))

    def drawn(size, on_gpu):
        loader, batches = DarknetLoader(project, 0, DEVICE, 4, 2**17), []
        loader.augment_on_gpu()
        if on_gpu:
            loader.decode_on_gpu()
        for batch in loader.load(Request(first, size, project.architecture.input) for first in range(0, 480, size)):
            busy @ busy
            batches.append(torch.cat([batch.images.flatten(1), batch.truths.flatten(1)], dim=1))
        assert (torch.cuda.current_stream() != torch.cuda.default_stream()) == on_gpu
        loader.close()
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return torch.cat(batches)

    first = drawn(24, True)
    assert torch.equal(first, drawn(80, True))
    assert (first - drawn(80, False)).abs().mean() < 3


def test_a_file_of_several_pictures_is_left_to_the_cpu():
    picture, one, several = Image.new("RGB", (32, 16), "red"), io.BytesIO(), io.BytesIO()
    picture.save(one, "JPEG")
    picture.save(several, "MPO", save_all=True, append_images=[picture])
    assert read_header(one.getbuffer())[:2] == (32, 16)
    assert read_header(several.getbuffer()) is None


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (3, 5), (20_000, 16)])
def test_images_of_odd_sizes_leave_their_neighbours_intact(tmp_path, size):
    contents = [jpeg(*size, mode="L", orientation=6), jpeg(seed=1), jpeg(*size, mode="L"), jpeg(seed=2)]
    assert_like_opencv(ImageCache(written(tmp_path, contents), SHAPE, 0, 1), range(4))


def test_of_two_jpegs_in_one_file_only_the_first_is_decoded(tmp_path):
    contents = [jpeg(seed=1), jpeg(seed=2) + jpeg(400, 300), jpeg(seed=3)]
    assert_like_opencv(ImageCache(written(tmp_path, contents), SHAPE, 0, 1), range(3))


@pytest.mark.gpu
def test_nvjpeg_refuses_a_file_without_its_tables_and_then_decodes_the_next(tmp_path):
    decoder = JpegDecoder(ImageCache(written(tmp_path, [jpeg()]), SHAPE, 0, 1), DEVICE)
    target, places = torch.empty(2**16, dtype=torch.uint8, device=DEVICE), np.array([[0, 50, 34]])
    with pytest.raises(nvjpeg.NvjpegError):
        nvjpeg.decode([np.frombuffer(b"\xff\xd8" + jpeg()[jpeg().index(b"\xff\xda") :], np.uint8)], target, places, 3)
    decoder._check()


@pytest.mark.skipif(sys.platform != "linux", reason="nvJPEG is installed only on Linux")
def test_the_library_is_installed_and_its_errors_are_raised():
    with pytest.raises(nvjpeg.NvjpegError, match="nvjpegJpegStateCreate returned status"):
        nvjpeg._call("nvjpegJpegStateCreate", None, None)

"""Caches decoded training images in one file of bounded size, which all processes of a machine share.

All images are used equally often, so no image is more worth caching than another. The file holds the first ones that
fit, and the others are decoded at each use.
"""

import fcntl
import hashlib
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zipfile import BadZipFile

import cv2
import numpy as np
import psutil
from numpy.typing import NDArray

from trainers._darknet.architecture import Shape
from trainers._datasets.images import Image, read_image, with_channel_axis
from trainers._io import disk_cache
from trainers._io.files import cache_folder, write_atomically

_FORMAT = 2  # Increase this whenever `read_image` gives different pixels for the same file.
_PIXELS, _INDEX = ".pixels", ".npz"
# A large image is shrunk to this many times the largest input, which is the most that the usual crops zoom in.
_DETAIL = 2
_IMAGES_PER_ROUND = 128
_UNREADABLE = (OSError, ValueError, EOFError, BadZipFile)


class DecodedImage(NamedTuple):
    pixels: Image
    mean: tuple[int, ...]
    """The mean colour, which padding takes. It has three channels even for a grey image."""


def index_row(start: int, image: DecodedImage) -> tuple[int, ...]:
    """Returns an image's row in an index: the offset of its pixels, its width and height, and its mean colour."""
    return start, image.pixels.shape[1], image.pixels.shape[0], *image.mean


class ImageCache:
    def __init__(
        self, paths: Sequence[str], largest: Shape, limit_bytes: int | None, threads: int, *, fitted: bool = False
    ) -> None:
        """Opens the cache file, and fills it if it is new. The default limit is a quarter of the machine's memory.

        With `fitted`, each image is resized until its longer side is the input's.
        """
        cv2.setNumThreads(0)
        self.paths, self.channels, self.largest, self._fitted = paths, largest.channels, largest, fitted
        self._file: BinaryIO | None = None
        self._lease: disk_cache.Lease | None = None
        self.index: NDArray[np.int64] = np.empty((0, 6), np.int64)
        """An `index_row` for each image in the file."""
        self.problem: str | None = None
        limit = psutil.virtual_memory().total // 4 if limit_bytes is None else limit_bytes
        key, self.file_bytes = _key_and_sizes(paths, largest, limit)
        self.key = key + "-fitted" * fitted
        """The file's name: a hash of everything that affects its content."""
        if not limit:
            return
        folder = cache_folder(disk_cache.PICTURES)
        try:
            self._open(folder, limit, threads)
        except OSError as error:
            self.close()
            self.index = self.index[:0]
            self.problem = f"{folder} cannot hold decoded images ({error.strerror}), so each is decoded at every use"
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def cached_bytes(self) -> int:
        return int(self.index[:, 1:3].prod(axis=1).sum()) * self.channels

    def read(self, number: int) -> DecodedImage:
        """Returns an image from the file, or decodes it if it is not cached. This is thread-safe."""
        if number >= len(self.index):
            return self._decode(self.paths[number])
        start, width, height, *mean = self.index[number].tolist()
        pixels = np.empty((height, width, self.channels), np.uint8)
        self.read_into(pixels, start)
        return DecodedImage(pixels, tuple(mean))

    def kept_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height to which an image is resized after decoding."""
        if self._fitted:
            side, longer = self.largest.width, max(width, height)
            return -(-width * side // longer), -(-height * side // longer)
        scale = _DETAIL * max(self.largest.width / width, self.largest.height / height)
        return (round(width * scale), round(height * scale)) if scale < 1 else (width, height)

    def read_into(self, target: NDArray[np.uint8], start: int) -> None:
        """Fills `target` from the file. Unlike a memory map, this keeps the file out of a rank's resident memory."""
        assert self._file
        if os.preadv(self._file.fileno(), [target.data], start) != target.nbytes:
            raise OSError(f"{self._file.name} was cut short while in use")

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._lease:
            self._lease.close()

    def _open(self, folder: Path, limit: int, threads: int) -> None:
        entry, path = folder / self.key, folder / f"{self.key}{_PIXELS}"
        # A file that stayed small for lack of room is rebuilt once there is much more. Our lease would prevent that.
        room = _stored_room(path)
        if room is not None and room < limit and min(limit, disk_cache.room_bytes()) > 2 * room:
            disk_cache.discard(entry)
        self._lease = lease = disk_cache.Lease(entry)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (room := self._load_index(path)) is None:
                path.unlink(missing_ok=True)
                room = self._fill(path, lease, limit, threads)
            lease.claim(self.cached_bytes, at_least=self.cached_bytes)
            self._file = path.open("rb")
        if len(self.index) < len(self) and room < limit:
            self.problem = (
                f"{folder} had too little room for the cache (it holds {len(self.index):,} decoded images). "
                f"Free some of the disk, or raise {disk_cache.LIMIT_VARIABLE}"
            )

    def _load_index(self, path: Path) -> int | None:
        """Loads the index, and returns the bytes that the file was allowed to take, or None if it is incomplete.

        The index is written last, so a matching index shows that the file is whole.
        """
        empty = self.index[:0]
        with suppress(*_UNREADABLE), np.load(path.with_suffix(_INDEX)) as stored:
            self.index = stored["index"]
            if self.cached_bytes == path.stat().st_size:
                return int(stored["room"])
        self.index = empty
        return None

    def _fill(self, path: Path, lease: disk_cache.Lease, limit: int, threads: int) -> int:
        """Writes the file and its index, and returns the bytes that it was allowed to take."""
        rows: list[tuple[int, ...]] = []
        room, claimed = limit, 0
        try:
            with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:
                rounds = (self.paths[at : at + _IMAGES_PER_ROUND] for at in range(0, len(self), _IMAGES_PER_ROUND))
                for image in (image for paths in rounds for image in pool.map(self._decode, paths)):
                    if (end := file.tell() + image.pixels.nbytes) > limit:
                        break
                    if end > claimed:  # The whole size is not known yet, so room is claimed a round at a time.
                        ahead = image.pixels.nbytes * min(_IMAGES_PER_ROUND, len(self) - len(rows))
                        if end > (claimed := lease.claim(min(limit, file.tell() + ahead))):
                            room = claimed
                            break
                    rows.append(index_row(file.tell(), image))
                    file.write(image.pixels.data)
                file.flush()
                os.fsync(file.fileno())
            index, content = np.array(rows, np.int64).reshape(-1, 6), io.BytesIO()
            np.savez(content, index=index, room=room)
            write_atomically(path.with_suffix(_INDEX), content.getvalue())
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self.index = index
        return room

    def _decode(self, path: str) -> DecodedImage:
        pixels = read_image(path, self.channels)
        height, width = pixels.shape[:2]
        if (size := self.kept_size(width, height)) != (width, height):
            pixels = with_channel_axis(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
        return DecodedImage(pixels, tuple(round(value) for value in cv2.mean(pixels)[:3]))


def _stored_room(path: Path) -> int | None:
    """Returns the bytes that the file was allowed to take, without loading its index."""
    with suppress(*_UNREADABLE), np.load(path.with_suffix(_INDEX)) as stored:
        return int(stored["room"])
    return None


def _key_and_sizes(paths: Sequence[str], largest: Shape, limit: int) -> tuple[str, NDArray[np.int64]]:
    """Returns the cache's key, and the bytes of each image's file."""
    sizes = np.zeros(len(paths), np.int64)
    digest = hashlib.sha256(repr((_FORMAT, cv2.__version__, largest, limit)).encode())
    for number, path in enumerate(paths):
        with suppress(OSError):  # A missing file is reported when it is decoded.
            status = Path(path).stat()
            sizes[number] = status.st_size
            digest.update(ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:32], sizes

"""Identifies a dataset's images by their content, and copies them to a machine that lacks them."""

import hashlib
import os
import shutil
import socket
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from trainers._datasets.dataset import Dataset, Split
from trainers._io.disk_cache import COMPLETE_MARKER, Lease, unused_bytes
from trainers._io.errors import InputError, bad_input
from trainers._io.files import read_bytes, write_atomically

_CHUNK_BYTES = 32 * 2**20
_CHUNK_FILES = 1000

_leases: dict[Path, Lease] = {}
"""The copies that this process uses, by folder. Any later trial may read them, so they are held until it ends."""


class Identity(NamedTuple):
    size: int
    hash: bytes
    stamp: int


@dataclass(frozen=True, repr=False)
class Manifest:
    """A dataset's distinct images, with the size and the SHA-256 of each."""

    paths: tuple[str, ...]
    sizes: tuple[int, ...]
    hashes: tuple[bytes, ...]
    stamps: tuple[int, ...] = ()
    """The result of `stamp_of` for each image, taken just before it was hashed."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Manifest":
        paths = tuple(dict.fromkeys(image for split in dataset.splits.values() for image in split.as_listed.images))
        sizes, hashes, stamps = zip(*identify(paths), strict=True) if paths else ((), (), ())
        return cls(paths, sizes, hashes, stamps)

    def as_verified(self, verified: Path) -> "Manifest":
        """Returns the manifest with the stamps of this machine's own files, which `bring` has saved in `verified`."""
        return replace(self, stamps=tuple(array("q", verified.read_bytes())))

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.hashes)).hexdigest()

    def chunks(self) -> Iterator[slice]:
        first = size = 0
        for end, more in enumerate(self.sizes, 1):
            size += more
            if size >= _CHUNK_BYTES or end - first == _CHUNK_FILES or end == len(self.sizes):
                yield slice(first, end)
                first, size = end, 0


def bring(
    dataset: Dataset, manifest: Manifest, cache: Path, verified: Path, fetch: Callable[[Sequence[str]], list[bytes]]
) -> Generator[None, None, Dataset]:
    """Returns the dataset with paths that this machine can read, and yields after each short piece of work.

    If this machine has identical images at the same paths, they are used, and the file `verified` records that.
    Otherwise `fetch` copies them into `cache`, once for all processes and sweeps. The copy is made even if it
    exceeds the cache's limit, since nothing could be trained without it.
    """
    folder = cache / manifest.digest[:32]
    if (folder / COMPLETE_MARKER).exists():
        with suppress(OSError):  # A copy that this user may only read is used as it is.
            _leases[folder] = Lease(folder)
            _leases[folder].claim(size := sum(manifest.sizes), at_least=size)
    if not (folder / COMPLETE_MARKER).exists():  # It may also have been removed just before the lease began.
        if not verified.exists() and (stamps := (yield from _stamps_if_here(manifest))):
            write_atomically(verified, array("q", stamps).tobytes())
        if verified.exists():
            return dataset
        try:
            yield from _copy(manifest, folder, fetch)
        except OSError as error:
            raise _no_space(cache, str(error.strerror)) from error
    places = {path: str(_cached_path(folder, index, path)) for index, path in enumerate(manifest.paths)}

    def copied(split: Split) -> Split:
        return replace(split, images=tuple(places[path] for path in split.images))

    test = copied(dataset.test) if dataset.test else None
    return replace(dataset, train=copied(dataset.train), val=copied(dataset.val), test=test)


def stamp_of(path: str) -> int:
    """Returns a number that changes whenever the file is written or replaced, or 0 if the file is missing."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than the call)
    except OSError:
        return 0
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def identify(paths: Sequence[str]) -> list[Identity]:
    def one(path: str) -> Identity:
        stamp, content = stamp_of(path), read_bytes(Path(path))
        return Identity(len(content), hashlib.sha256(content).digest(), stamp)

    pool = ThreadPoolExecutor()
    try:
        return list(pool.map(one, paths))
    finally:
        pool.shutdown(cancel_futures=True)


def _stamps_if_here(manifest: Manifest) -> Generator[None, None, list[int] | None]:
    """Returns the images' stamps if this machine has identical files at the manifest's paths, and otherwise None."""
    stamps = []
    for chunk in manifest.chunks():
        try:
            found = identify(manifest.paths[chunk])
        except InputError:
            return None
        if tuple(each.hash for each in found) != manifest.hashes[chunk]:
            return None
        stamps += [each.stamp for each in found]
        yield
    return stamps


def _copy(manifest: Manifest, folder: Path, fetch: Callable[[Sequence[str]], list[bytes]]) -> Iterator[None]:
    _leases[folder] = lease = Lease(folder)
    folder.mkdir(exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=1, thread_local=False)
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            yield
    try:
        if (folder / COMPLETE_MARKER).exists():
            return
        for leftover in folder.glob("[0-9]*"):
            shutil.rmtree(leftover)
        if (needed := sum(manifest.sizes)) > (free := shutil.disk_usage(folder).free + unused_bytes()):
            raise _no_space(folder.parent, f"it takes {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} are free")
        lease.claim(needed, at_least=needed)
        for chunk in manifest.chunks():
            for index, content in enumerate(fetch(manifest.paths[chunk]), chunk.start):
                path = manifest.paths[index]
                if hashlib.sha256(content).digest() != manifest.hashes[index]:
                    raise bad_input(path, None, "has changed since the sweep started", "Put it back")
                _cached_path(folder, index, path).parent.mkdir(exist_ok=True)
                _cached_path(folder, index, path).write_bytes(content)
            yield
        os.sync()  # The images must be on disk before the marker is, in case of a power cut.
        (folder / COMPLETE_MARKER).touch()
    finally:
        lock.release()


def _cached_path(folder: Path, index: int, path: str) -> Path:
    return folder / str(index // _CHUNK_FILES) / f"{index}{Path(path).suffix}"


def _no_space(cache: Path, why: str) -> InputError:
    remedy = "Put the dataset there at the same path, or point XDG_CACHE_HOME there at a disk with room"
    return bad_input(f"{socket.gethostname()}:{cache}", None, f"cannot hold a copy of the dataset: {why}", remedy)

"""Named blobs under a shared path or in an S3-compatible store. A blob appears whole or not at all."""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from trainers._files import write_atomically

T = TypeVar("T")

_TIMEOUT_S = 10
_PATH_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 60, 10**6


class Objects(ABC):
    """Every failure is an `OSError`."""

    place: str
    """For messages."""

    @abstractmethod
    def get(self, name: str) -> bytes | None: ...

    @abstractmethod
    def put(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def names(self, folder: str) -> set[str]:
        """The whole names of all blobs below `folder`."""


class SharedPath(Objects):
    """A mount whose server is gone blocks for good, so each call runs in a thread that can be left behind."""

    def __init__(self, root: Path) -> None:
        self._root, self.place = root, str(root)
        self._stuck: Future[Any] | None = None

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            size = self._in_time(lambda: (self._root / name).stat().st_size)
            return self._in_time((self._root / name).read_bytes, size)
        return None

    def put(self, name: str, content: bytes) -> None:
        def put() -> None:
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._root / name, content)

        self._in_time(put, len(content))

    def remove(self, name: str) -> None:
        self._in_time(lambda: (self._root / name).unlink(missing_ok=True))
        with suppress(OSError):
            self._in_time((self._root / name).parent.rmdir)

    def names(self, folder: str) -> set[str]:
        paths = (self._root / folder).rglob("[!.]*")
        return self._in_time(lambda: {path.relative_to(self._root).as_posix() for path in paths if path.is_file()})

    def _in_time(self, call: Callable[[], T], size: int = 0) -> T:
        """Nothing overtakes a call that is stuck, since that may still land."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        if self._stuck is None or self._stuck.done():
            threading.Thread(target=run, daemon=True).start()
            if wait([future], _PATH_TIMEOUT_S + size / _SLOWEST_BYTES_PER_S).done:
                return future.result()
            self._stuck = future
        raise TimeoutError("the file system does not answer")


class Bucket(Objects):
    """The endpoint and the credentials are those of the AWS tools: variables, files or the machine's role."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self._fs, self.place = fs, uri
        self._root = uri.removeprefix("s3://")

    @cached_property
    def _store(self) -> Any:
        """Made late, since finding the region may need the store, which may be down."""
        fs = self._fs
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        address = urlsplit(endpoint or "")
        return fs.S3FileSystem(
            # Without a region, the AWS library asks the cloud's metadata address for one.
            region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(self._root.partition("/")[0])),
            scheme=address.scheme if address.netloc else "https",
            endpoint_override=re.sub(r"^\w+://", "", endpoint) if endpoint else None,
            connect_timeout=_TIMEOUT_S,
            request_timeout=_TIMEOUT_S,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            background_writes=False,
            allow_delayed_open=True,
        )

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._store.open_input_file(f"{self._root}/{name}") as file:
            return bytes(file.read())
        return None

    def put(self, name: str, content: bytes) -> None:
        with self._store.open_output_stream(f"{self._root}/{name}", compression=None) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.delete_file(f"{self._root}/{name}")

    def names(self, folder: str) -> set[str]:
        selector = self._fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True, recursive=True)
        found = self._store.get_file_info(selector)
        return {entry.path.removeprefix(f"{self._root}/") for entry in found if entry.is_file}

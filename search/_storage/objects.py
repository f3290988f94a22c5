"""Named blobs under a shared path or in an S3-compatible store. A blob appears whole or not at all."""

import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from trainers._files import write_atomically

_TIMEOUT_S = 10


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
    def __init__(self, root: Path) -> None:
        self._root, self.place = root, str(root)

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._root / name).read_bytes()
        return None

    def put(self, name: str, content: bytes) -> None:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._root / name, content)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self._root / name).parent.rmdir()

    def names(self, folder: str) -> set[str]:
        paths = (self._root / folder).rglob("[!.]*")
        return {path.relative_to(self._root).as_posix() for path in paths if path.is_file()}


class Bucket(Objects):
    """The endpoint and the credentials are those of the AWS tools: variables, files or the machine's role."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self._fs, self.place = fs, uri
        self._root = uri.removeprefix("s3://")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        address = urlsplit(endpoint or "")
        self._store = fs.S3FileSystem(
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

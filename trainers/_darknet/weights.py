"""The `.weights` format: a header, then each convolution's floats, with no names or shapes."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers._darknet.architecture import Architecture
from trainers._darknet.layers import Convolution
from trainers._errors import bad_input
from trainers._files import read_bytes

_FOREIGN = "Give weights of this very cfg, or a backbone that was cut before the first layer that differs"


@dataclass(frozen=True)
class Weights:
    layers: dict[int, tuple[NDArray[np.float32], ...]]
    """By layer index, in file order: β, γ, mean, variance and kernel, or bias and kernel."""
    seen: int = 0
    version: tuple[int, int, int] = (0, 2, 5)

    def to_bytes(self) -> bytes:
        header = struct.pack(_header_format(*self.version[:2]), *self.version, self.seen)
        arrays = (array.astype("<f4").tobytes() for layer in self.layers.values() for array in layer)
        return b"".join([header, *arrays])


def read_weights(path: Path, architecture: Architecture, *, whole: bool = False) -> Weights:
    """A partial file fills the leading layers. With `whole`, it is refused."""
    raw = read_bytes(path)
    major, minor, revision = struct.unpack_from("<3i", raw) if len(raw) >= 20 else (-1, 0, 0)
    if not all(0 <= part < 1000 for part in (major, minor, revision)):
        remedy = "If it is a web page or a Git LFS pointer, download the file itself"
        raise bad_input(path, None, "is not a Darknet .weights file", remedy)
    header = struct.Struct(_header_format(major, minor))
    offset = header.size
    layers: dict[int, tuple[NDArray[np.float32], ...]] = {}
    for index, layer in enumerate(architecture.layers):
        if not isinstance(layer, Convolution):
            continue
        if offset == len(raw) and layers:
            if whole:
                raise bad_input(path, None, f"ends before layer {index}", "Give the whole network's weights")
            break
        shapes = [*[(layer.filters,)] * (4 if layer.batch_normalize else 1), layer.kernel_shape]
        if offset + 4 * sum(map(math.prod, shapes)) > len(raw):
            cause = f"ends inside layer {index}, so it is cut off or belongs to another network"
            raise bad_input(path, None, cause, _FOREIGN)
        arrays = []
        for shape in shapes:
            arrays.append(np.frombuffer(raw, "<f4", math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        if not all(np.isfinite(array).all() for array in arrays):
            raise bad_input(path, None, f"layer {index} holds NaN or infinity", "Give an earlier snapshot")
        if layer.batch_normalize and (arrays[3] < 0).any():
            cause = f"layer {index} would get a negative variance, so the file belongs to another network"
            raise bad_input(path, None, cause, _FOREIGN)
        layers[index] = tuple(arrays)
    if offset < len(raw):
        cause = f"has {len(raw) - offset:,} bytes more than the cfg's layers hold (another class count?)"
        raise bad_input(path, None, cause, _FOREIGN)
    return Weights(layers, header.unpack_from(raw)[3], (major, minor, revision))


def _header_format(major: int, minor: int) -> str:
    return "<3iQ" if major * 10 + minor >= 2 else "<3iI"

"""How the kernels address a feature map: as a row of channels for each pixel, with a fixed step from row to row.

That covers a channels-last tensor and any slice of its channels, so a kernel reads a slice without a copy.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VECTOR = 8
MOST_ELEMENTS = 2**31 - 2**20
"""The kernels count in 32 bits, and their last programs count somewhat past the end."""


def kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but one compiled version serves all values of the arguments that are annotated `int`."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def is_map(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point() and 0 < x.numel() < MOST_ELEMENTS


def empty_map(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a channels-last tensor of `shape`, or of the shape of `like`."""
    layout = torch.channels_last
    return torch.empty(shape or like.shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def step_of(x: Tensor) -> int:
    """Returns the number of elements from one pixel to the next."""
    return next((x.stride(axis) for axis in (3, 2, 0) if x.shape[axis] > 1), x.shape[1])


def in_rows(x: Tensor) -> Tensor:
    """Returns `x` if the kernels can address it, and else a copy that they can."""
    (_, channels, height, width), step = x.shape, step_of(x)
    wanted = (height * width * step, 1, width * step, step)
    fits = all(size == 1 or have == want for size, have, want in zip(x.shape, x.stride(), wanted, strict=True))
    return x if fits and step >= channels else empty_map(x).copy_(x)


def vector_of(*maps: Tensor) -> int:
    """Returns the number of channels that one instruction loads. Kernels get channels and steps in this unit."""
    return 1 if any(x.shape[1] % _VECTOR or step_of(x) % _VECTOR for x in maps) else _VECTOR


def programs_for(x: Tensor, vector: int, block: int) -> tuple[int]:
    """Returns the grid of a kernel that takes its `places` in `x`."""
    return (triton.cdiv(x.numel() // vector, block),)


def processors_of(x: Tensor) -> int:
    """Returns the number of multiprocessors of the GPU, or 1 for Triton's interpreter."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1


@triton.jit
def places(pixels: tl.tensor, vectors: tl.tensor, vector: tl.constexpr, block: tl.constexpr) -> tuple:
    """Returns this program's pixels and their channels in a map of `pixels` × `vectors`, and which of them exist."""
    number = (tl.program_id(0) * block + tl.arange(0, block))[:, None]
    pixel = number // vectors
    return pixel, (number - pixel * vectors) * vector + tl.arange(0, vector)[None, :], pixel < pixels


@triton.jit
def offset(pixel: tl.tensor, channel: tl.tensor, step: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    return pixel.to(tl.int64) * step * vector + channel

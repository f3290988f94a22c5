"""Runs a network's layers in the kernels of `trainers._kernels`, without a change to the network.

Each function here has the signature of the one that it replaces, and returns None for a call that its kernel cannot do.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainers._kernels import copies, first_layer, windows
from trainers._kernels.maps import MOST_ELEMENTS, is_map
from trainers._kernels.norm import ACTIVATIONS, NormActivation
from trainers._model.activations import activate, normalize_and_activate
from trainers._model.convolutions import Convolutions, Geometry

_Sides = int | Sequence[int]
# Triton has no tensor-core product on older GPUs.
_LEAST_CAPABILITY = 8


class FusedLayers(TorchFunctionMode):
    """A context for one forward pass of `network`. The backward pass then uses the kernels too."""

    def __init__(self, network: nn.Module, second_stream: torch.cuda.Stream | None = None) -> None:
        """`second_stream` computes the gradients of the convolutions' weights."""
        super().__init__()
        convolutions = Convolutions(network.parameters(), second_stream)
        self._replacements = _REPLACEMENTS | {functional.conv2d: partial(_conv2d, convolutions)}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        replacement, kwargs = self._replacements.get(function), kwargs or {}
        result = replacement(*args, **kwargs) if replacement else None
        return function(*args, **kwargs) if result is None else result


def _normalize_and_activate(x: Tensor, norm: nn.BatchNorm2d, activation: str) -> Tensor | None:
    if not (norm.training and is_map(x) and x.numel() > x.shape[1]):
        return None
    if activation in ACTIVATIONS:
        return NormActivation.apply(x, norm.weight, norm.bias, norm, activation)
    return activate(NormActivation.apply(x, norm.weight, norm.bias, norm, "linear"), activation)


def _conv2d(
    convolutions: Convolutions,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sides = 1,
    padding: _Sides = 0,
    dilation: _Sides = 1,
    groups: int = 1,
) -> Tensor | None:
    if not is_map(x) or isinstance(padding, str):
        return None
    x = x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
    is_square = None not in map(_side, (weight.shape[2:], stride, padding))
    is_small = weight.numel() <= len(weight) * first_layer.MOST_TAPS and len(weight) <= first_layer.MOST_FILTERS
    is_recent = not x.is_cuda or torch.cuda.get_device_capability(x.device)[0] >= _LEAST_CAPABILITY
    if is_square and is_small and is_recent and groups == _side(dilation) == 1 and not x.requires_grad:
        y = first_layer.FirstConvolution.apply(x, weight, _side(stride), _side(padding))
    else:
        x = x if x.is_contiguous(memory_format=torch.channels_last) else copies.Dense.apply(x)
        y = convolutions.convolve(x, weight, Geometry(_pair(stride), _pair(padding), _pair(dilation), groups))
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    is_alike = all(map(is_map, tensors)) and len({(x.dtype, len(x), x.shape[2:]) for x in tensors}) == 1
    return copies.Concatenate.apply(*tensors) if dim == 1 and is_alike else None


def _chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    return copies.Chunk.apply(x, chunks) if dim == 1 and is_map(x) else None


def _add(x: Tensor, other: Any, alpha: float = 1) -> Tensor | None:
    is_alike = is_map(x) and is_map(other) and (x.shape, x.dtype) == (other.shape, other.dtype)
    return copies.Add.apply(x, other) if alpha == 1 and is_alike else None


def _max_pool2d(
    x: Tensor,
    kernel_size: _Sides,
    stride: _Sides | None = None,
    padding: _Sides = 0,
    dilation: _Sides = 1,
    **flags: bool,
) -> Tensor | None:
    size, step, near = _side(kernel_size), _side(stride or kernel_size), _side(padding)
    if not (size and step and is_map(x)) or near is None or _side(dilation) != 1 or any(flags.values()):
        return None
    sides = ((side + 2 * near - size) // step + 1 for side in x.shape[2:])
    return (
        windows.MaxPool.apply(x, windows.Window(size, step, near), *sides) if size <= windows.LARGEST_WINDOW else None
    )


def _interpolate(x: Tensor, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Tensor | None:
    is_whole = isinstance(scale_factor, int | float) and scale_factor % 1 == 0
    fits = is_whole and is_map(x) and x.numel() * scale_factor**2 < MOST_ELEMENTS
    return windows.Upsample.apply(x, int(scale_factor)) if mode == "nearest" and fits else None


def _pair(sides: _Sides) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


def _side(sides: _Sides) -> int | None:
    """Returns the one number that holds for the height and the width, or None if they differ."""
    height, width = _pair(sides)
    return height if height == width else None


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    normalize_and_activate: _normalize_and_activate,
    torch.cat: _cat,
    Tensor.chunk: _chunk,
    Tensor.add: _add,
    functional.max_pool2d: _max_pool2d,
    functional.interpolate: _interpolate,
}

"""A cfg's layers as a PyTorch module."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from trainers._darknet.architecture import Architecture
from trainers._darknet.layers import (
    AvgPool,
    Convolution,
    Dropout,
    Head,
    LocalAvgPool,
    MaxPool,
    Reorg,
    Route,
    Sam,
    ScaleChannels,
    Shortcut,
    Upsample,
    named_sources,
)
from trainers._darknet.weights import Weights
from trainers._model.activations import activate, normalize_and_activate
from trainers._model.resampling import local_avg_pool, max_pool, reorg, upsample

NORM_MOMENTUM = 0.01


class ConvBlock(nn.Module):
    def __init__(self, layer: Convolution, generator: torch.Generator) -> None:
        super().__init__()
        self.layer = layer
        limit = math.sqrt(2 / math.prod(layer.kernel_shape[1:]))
        self.kernel = nn.Parameter(torch.empty(layer.kernel_shape).uniform_(-limit, limit, generator=generator))
        self.bias = None if layer.batch_normalize else nn.Parameter(torch.zeros(layer.filters))
        self.norm = nn.BatchNorm2d(layer.filters, eps=1e-5, momentum=NORM_MOMENTUM) if layer.batch_normalize else None
        if self.norm:
            self.norm.num_batches_tracked = None  # Nothing reads it, and it costs a kernel per pass.

    def forward(self, x: Tensor, in_fp32: bool) -> Tensor:
        """A head's input is activated `in_fp32`. In bf16 a sigmoid is 1 from 0.998 on, and loses its gradient."""
        layer = self.layer
        padding = layer.padding * layer.dilation
        x = functional.conv2d(x, self.kernel, self.bias, layer.stride, padding, layer.dilation, layer.groups)
        x = x.float() if in_fp32 else x
        return normalize_and_activate(x, self.norm, layer.activation) if self.norm else activate(x, layer.activation)

    def stored(self) -> tuple[Tensor, ...]:
        """Returns the block's tensors in the order of a `.weights` file."""
        norm = self.norm
        leading = (norm.bias, norm.weight, norm.running_mean, norm.running_var) if norm else (self.bias,)
        return (*(tensor for tensor in leading if tensor is not None), self.kernel)


class Network(nn.Module):
    """Maps images in 0..1 to the input of each [yolo] layer, in fp32."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self.architecture = architecture
        layers = architecture.layers
        generator = torch.Generator().manual_seed(seed)
        self.blocks = {
            index: ConvBlock(layer, generator) for index, layer in enumerate(layers) if isinstance(layer, Convolution)
        }
        self._registered = nn.ModuleList(self.blocks.values())
        self._reused = {source for layer in layers for source in named_sources(layer)}
        self._head_inputs = {index - 1 for index, layer in enumerate(layers) if isinstance(layer, Head)}

    def forward(self, x: Tensor, no_gradient_through: int = -1) -> list[Tensor]:
        """Returns each head's input. Layers up to and including `no_gradient_through` get no gradient."""
        kept: dict[int, Tensor] = {}
        outputs = []
        for index, layer in enumerate(self.architecture.layers):
            match layer:
                case Convolution():
                    x = self.blocks[index](x, in_fp32=index in self._head_inputs)
                case MaxPool():
                    x = max_pool(x, layer)
                case AvgPool():
                    x = x.mean((2, 3), keepdim=True)
                case LocalAvgPool():
                    x = local_avg_pool(x, layer)
                case Route():
                    parts = [kept[source] for source in layer.sources]
                    if layer.groups > 1:
                        parts = [part.chunk(layer.groups, dim=1)[layer.group_id] for part in parts]
                    x = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
                case Shortcut():
                    for source in layer.sources:
                        x = x + _with_channels(kept[source], x.shape[1])
                    x = activate(x, layer.activation)
                case ScaleChannels(scale_wh=True):
                    x = activate(kept[layer.source] * _per_pixel_factors(x), layer.activation)
                case ScaleChannels() | Sam():
                    x = activate(kept[layer.source] * x, layer.activation)
                case Reorg():
                    # Darknet overwrites the gradient that later layers send to this layer's input.
                    if index - 1 in kept:
                        kept[index - 1] = x.detach()
                    x = reorg(x, layer)
                case Upsample():
                    x = upsample(x, layer)
                case Dropout():
                    x = functional.dropout(x, layer.probability, self.training)
                    # Darknet applies dropout in place, so later layers that read the input see it too.
                    if index - 1 in kept:
                        kept[index - 1] = x
                case Head():
                    outputs.append(x.float())
            if index <= no_gradient_through:
                x = x.detach()
            if index in self._reused:
                kept[index] = x
        return outputs

    def place(self, device: torch.device) -> "Network":
        """Moves the network to `device`, in the channels-last memory format."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for index, arrays in weights.layers.items():
            for tensor, array in zip(self.blocks[index].stored(), arrays, strict=True):
                tensor.copy_(torch.tensor(array))

    @torch.no_grad()
    def load_biases(self, biases: Mapping[int, NDArray[np.float32]]) -> None:
        """Sets the biases of the convolutions at some layer indexes. Under batch norm, the biases are its β."""
        for index, array in biases.items():
            self.blocks[index].stored()[0].copy_(torch.tensor(array))

    def weights(self, seen: int) -> Weights:
        layers = {
            index: tuple(tensor.detach().cpu().numpy().copy() for tensor in block.stored())
            for index, block in self.blocks.items()
        }
        return Weights(layers, seen)


def network_input(images: Tensor, device: torch.device) -> Tensor:
    """Converts uint8 images × height × width × channels to the network's input: 0..1, channels-last in memory."""
    return images.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255


def _per_pixel_factors(x: Tensor) -> Tensor:
    """Returns `x` unchanged, but divides its gradient by the number of pixels, as Darknet's GPU kernel does."""
    if not x.requires_grad:
        return x
    return x.detach() + (x - x.detach()) / (x.shape[2] * x.shape[3])


def _with_channels(x: Tensor, channels: int) -> Tensor:
    """Cuts `x` to `channels` channels, or pads it with zeros."""
    return x if x.shape[1] == channels else functional.pad(x, (0, 0, 0, 0, 0, channels - x.shape[1]))

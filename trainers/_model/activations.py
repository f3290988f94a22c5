"""The activations, by their names in a cfg."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": partial(functional.leaky_relu, negative_slope=0.1, inplace=True),
    "mish": functional.mish,
    "swish": functional.silu,
    "logistic": torch.sigmoid,
    "relu": partial(functional.relu, inplace=True),
    "relu6": functional.relu6,
    "tanh": torch.tanh,
}


def activate(x: Tensor, activation: str) -> Tensor:
    return _ACTIVATIONS[activation](x)


def normalize_and_activate(x: Tensor, norm: nn.BatchNorm2d, activation: str) -> Tensor:
    """Both are one function, so that `FusedLayers` can replace them together."""
    if has_torch_function_unary(x):
        return handle_torch_function(normalize_and_activate, (x,), x, norm, activation)
    return activate(norm(x), activation)

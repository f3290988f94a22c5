"""Has cuDNN build its kernels for grouped convolutions side by side.

It compiles them for each shape at first use, one after another, which takes a light network longer than a short trial
does. The results go to CUDA's cache on disk, where the first real pass then finds them.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

from trainers._darknet.architecture import Architecture, Shape
from trainers._darknet.layers import Convolution


@cache
def build_kernels(
    architecture: Architecture, shape: Shape, count: int, dtype: torch.dtype, device: torch.device, threads: int
) -> None:
    """For micro-batches of `count` images of `shape`."""
    stated = architecture.input
    cases = {
        (layer, (count, channels, height * shape.height // stated.height, width * shape.width // stated.width))
        for layer, (channels, height, width) in zip(architecture.layers, (stated, *architecture.shapes), strict=False)
        if isinstance(layer, Convolution) and layer.groups > 1
    }

    def build(case: tuple[Convolution, tuple[int, ...]]) -> None:
        layer, size = case
        geometry = [[step] * 2 for step in (layer.stride, layer.padding * layer.dilation, layer.dilation)]
        with suppress(torch.OutOfMemoryError):  # These take memory at once, which a real pass need not.
            x, kernel = (
                torch.empty(each, dtype=dtype, device=device, memory_format=torch.channels_last)
                for each in (size, layer.kernel_shape)
            )
            y = torch.ops.aten.convolution(x, kernel, None, *geometry, False, [0, 0], layer.groups)
            wanted = [True, True, False]
            torch.ops.aten.convolution_backward(y, x, kernel, None, *geometry, False, [0, 0], layer.groups, wanted)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(build, cases))
    if cases:
        torch.cuda.empty_cache()

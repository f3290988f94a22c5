"""Batch norm in training together with its activation, in three passes over memory forward and five backward.

Only the input is kept for the backward pass. Sums are added in a fixed order, so the same input gives the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from trainers._kernels.maps import empty_map, in_rows, kernel, offset, processors_of, step_of, vector_of

# The first three share their compiled code, and differ in their slope below 0.
_SLOPES = {"linear": 1.0, "leaky": 0.1, "relu": 0.0}
ACTIVATIONS = (*_SLOPES, "swish", "mish")
_COLUMNS, _PARTS_AT_ONCE = tl.constexpr(64), tl.constexpr(1024)


class _Launch(NamedTuple):
    rows: int
    """The rows of a tile."""
    programs: int
    """The most programs for each multiprocessor."""


# These were the fastest on an H100, over maps of 2 to 180 MB.
_MOMENTS, _OUTPUT, _GRADIENTS, _INPUT = _Launch(32, 6), _Launch(32, 64), _Launch(64, 4), _Launch(32, 6)


class NormActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, activation: str) -> Tensor:
        x, channels = in_rows(x), x.shape[1]
        ctx.activation = _SLOPES.get(activation, 0.0), "sloped" if activation in _SLOPES else activation
        tiles, y, factors = _Tiles(_MOMENTS, x), empty_map(x), x.new_empty((4, channels), dtype=torch.float32)
        parts = tiles.empty_parts()
        tiles.launch(_sum_moments, parts)
        statistics = norm.running_mean, norm.running_var, norm.momentum, norm.eps
        _finish_moments[(channels,)](x, parts, factors, weight, bias, *statistics, parts.shape[2], tiles.pixels)
        _Tiles(_OUTPUT, x).launch(_normalize, y, factors, *ctx.activation)
        ctx.save_for_backward(x, factors)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, factors = ctx.saved_tensors
        gradient = in_rows(gradient)
        tiles, of_x, sums = _Tiles(_GRADIENTS, x, gradient), empty_map(x), factors.new_empty((2, x.shape[1]))
        parts = tiles.empty_parts()
        tiles.launch(_sum_gradients, parts, factors, *ctx.activation)
        _finish_gradients[(x.shape[1],)](parts, factors, sums, parts.shape[2])
        _Tiles(_INPUT, x, gradient).launch(_input_gradient, of_x, sums, factors, *ctx.activation)
        return of_x, sums[1], sums[0], None, None


class _Tiles:
    """Cuts maps into tiles of one shape, so that one compiled kernel serves any number of channels.

    A wide map is cut into bands of channels. A row of a tile holds one band of `fold` consecutive pixels. Each program
    keeps to one band, and takes tiles at even intervals.
    """

    def __init__(self, launch: _Launch, *maps: Tensor) -> None:
        self._rows, most = launch.rows, launch.programs * processors_of(maps[0])
        self._maps, self._vector = maps, vector_of(*maps)
        self.pixels, self._vectors = maps[0].numel() // maps[0].shape[1], maps[0].shape[1] // self._vector
        self._bands = triton.cdiv(maps[0].shape[1], _COLUMNS.value)
        self._band = triton.cdiv(self._vectors, self._bands)
        self._fold = _COLUMNS.value // (self._band * self._vector)
        self._programs = min(triton.cdiv(self.pixels, self._rows * self._fold), max(1, most // self._bands))

    def empty_parts(self) -> Tensor:
        """Returns room for two partial sums of each channel, from each column of each program."""
        x = self._maps[0]
        return x.new_empty((2, x.shape[1], self._programs * self._fold), dtype=torch.float32)

    def launch(self, work: Any, *arguments: object) -> None:
        maps = (each for x in self._maps for each in (x, step_of(x) // self._vector))
        sizes = self.pixels, self._vectors, self._band, self._vector, self._rows
        work[(self._bands, self._programs)](*maps, *arguments, *sizes)


@triton.jit
def _columns(vectors: tl.tensor, band: tl.tensor, vector: tl.constexpr) -> tuple:
    """Returns the pixels in a row of a tile, and for each column its pixel, its channel and whether it is used."""
    column, fold = tl.arange(0, _COLUMNS)[None, :], tl.full((), _COLUMNS // vector, tl.int32) // band
    pixel, place = column // vector // band, tl.program_id(0) * band + column // vector % band
    return fold, pixel, place * vector + column % vector, (pixel < fold) & (place < vectors)


@triton.jit
def _pixels_of(tile: tl.tensor, fold: tl.tensor, folded: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    return (tile * rows + tl.arange(0, rows)[:, None]) * fold + folded


@triton.jit
def _store_parts(
    parts: tl.tensor, first: tl.tensor, second: tl.tensor, vectors: tl.tensor, band: tl.tensor, vector: tl.constexpr
) -> None:
    fold, folded, channel, used = _columns(vectors, band, vector)
    count = tl.num_programs(1) * fold
    at = parts + channel * count + tl.program_id(1) * fold + folded
    tl.store(at, tl.sum(first, 0, keep_dims=True), used)
    tl.store(at + vectors * vector * count, tl.sum(second, 0, keep_dims=True), used)


@triton.jit
def _totals(parts: tl.tensor, count: tl.tensor) -> tuple:
    """Returns the two sums of the channel that this program stands for."""
    first, second = tl.zeros((_PARTS_AT_ONCE,), tl.float32), tl.zeros((_PARTS_AT_ONCE,), tl.float32)
    for start in range(0, count, _PARTS_AT_ONCE):
        part = start + tl.arange(0, _PARTS_AT_ONCE)
        first += tl.load(parts + tl.program_id(0) * count + part, part < count, 0)
        second += tl.load(parts + (tl.num_programs(0) + tl.program_id(0)) * count + part, part < count, 0)
    return tl.sum(first), tl.sum(second)


@triton.jit
def _factors(factors: tl.tensor, channel: tl.tensor, used: tl.tensor, channels: tl.tensor) -> tuple:
    """Returns each column's mean, and the scale and shift that follow its subtraction."""
    at = factors + channel
    return tl.load(at, used, 0), tl.load(at + channels, used, 0), tl.load(at + 2 * channels, used, 0)


@triton.jit
def _activated(z: tl.tensor, slope: tl.tensor, activation: tl.constexpr) -> tuple:
    """Returns the activation and its derivative."""
    if activation == "swish":
        share = tl.sigmoid(z)
        value, derivative = z * share, share * (1 + z * (1 - share))
    elif activation == "mish":  # With e = exp(z) and n = e(e + 2), tanh(softplus(z)) is n / (n + 2).
        e = tl.exp(tl.minimum(z, 20.0))
        n = e * (e + 2)
        inverse = 1 / (n + 2)
        value, derivative = z * (n * inverse), n * inverse + 4 * z * (e * (e + 1) * inverse) * inverse
    else:
        derivative = tl.where(z > 0, 1.0, slope)
        value = z * derivative
    return value, derivative


@kernel
def _sum_moments(
    x: tl.tensor,
    step: int,
    parts: tl.tensor,
    pixels: int,
    vectors: int,
    band: int,
    vector: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Sums the distances from the first pixel and their squares. Plain squares would lose a small variance."""
    fold, folded, channel, used = _columns(vectors, band, vector)
    pivot, tiles = tl.load(x + channel, used, 0).to(tl.float32), tl.cdiv(pixels, rows * fold)
    total, squares = tl.zeros((rows, _COLUMNS), tl.float32), tl.zeros((rows, _COLUMNS), tl.float32)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        # The sums go backward through the map, so that each kernel starts on what the last left in the L2 cache.
        pixel = _pixels_of(tiles - 1 - tile, fold, folded, rows)
        exists = used & (pixel < pixels)
        value = tl.load(x + offset(pixel, channel, step, vector), exists, 0).to(tl.float32)
        distance = tl.where(exists, value - pivot, 0.0)
        total += distance
        squares += distance * distance
    _store_parts(parts, total, squares, vectors, band, vector)


@kernel
def _finish_moments(
    x: tl.tensor,
    parts: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    momentum: float,
    epsilon: float,
    count: int,
    pixels: int,
) -> None:
    """Writes the rows of `factors`: the mean, the scale, the shift and the inverse of the deviation."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    pivot, gain, shift = tl.load(x + channel).to(tl.float32), tl.load(weight + channel), tl.load(bias + channel)
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    total, squares = _totals(parts, count)
    distance = total / pixels
    mean, variance = pivot + distance, tl.abs(squares / pixels - distance * distance)
    inverse = 1 / tl.sqrt_rn(variance + epsilon)
    tl.store(factors + channel, mean)
    tl.store(factors + channels + channel, gain * inverse)
    tl.store(factors + 2 * channels + channel, shift)
    tl.store(factors + 3 * channels + channel, inverse)
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
    tl.store(running_variance + channel, old_variance + momentum * (variance * pixels / (pixels - 1) - old_variance))


@kernel
def _normalize(
    x: tl.tensor,
    step: int,
    y: tl.tensor,
    factors: tl.tensor,
    slope: float,
    activation: tl.constexpr,
    pixels: int,
    vectors: int,
    band: int,
    vector: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    fold, folded, channel, used = _columns(vectors, band, vector)
    mean, scale, shift = _factors(factors, channel, used, vectors * vector)
    for tile in range(tl.program_id(1), tl.cdiv(pixels, rows * fold), tl.num_programs(1)):
        pixel = _pixels_of(tile, fold, folded, rows)
        exists = used & (pixel < pixels)
        centred = tl.load(x + offset(pixel, channel, step, vector), exists, 0).to(tl.float32) - mean
        value, _ = _activated(centred * scale + shift, slope, activation)
        tl.store(y + offset(pixel, channel, vectors, vector), value, exists)


@kernel
def _sum_gradients(
    x: tl.tensor,
    step: int,
    gradient: tl.tensor,
    gradient_step: int,
    parts: tl.tensor,
    factors: tl.tensor,
    slope: float,
    activation: tl.constexpr,
    pixels: int,
    vectors: int,
    band: int,
    vector: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Sums the gradient before the activation, and its product with the centred input."""
    fold, folded, channel, used = _columns(vectors, band, vector)
    mean, scale, shift = _factors(factors, channel, used, vectors * vector)
    tiles = tl.cdiv(pixels, rows * fold)
    total, products = tl.zeros((rows, _COLUMNS), tl.float32), tl.zeros((rows, _COLUMNS), tl.float32)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = _pixels_of(tiles - 1 - tile, fold, folded, rows)
        exists = used & (pixel < pixels)
        centred = tl.load(x + offset(pixel, channel, step, vector), exists, 0).to(tl.float32) - mean
        outer = tl.load(gradient + offset(pixel, channel, gradient_step, vector), exists, 0).to(tl.float32)
        _, derivative = _activated(centred * scale + shift, slope, activation)
        total += outer * derivative
        products += outer * derivative * centred
    _store_parts(parts, total, products, vectors, band, vector)


@kernel
def _finish_gradients(parts: tl.tensor, factors: tl.tensor, sums: tl.tensor, count: int) -> None:
    """Writes the rows of `sums`: the gradient of the bias, and that of the weight."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    inverse = tl.load(factors + 3 * channels + channel)
    total, products = _totals(parts, count)
    tl.store(sums + channel, total)
    tl.store(sums + channels + channel, products * inverse)


@kernel
def _input_gradient(
    x: tl.tensor,
    step: int,
    gradient: tl.tensor,
    gradient_step: int,
    target: tl.tensor,
    sums: tl.tensor,
    factors: tl.tensor,
    slope: float,
    activation: tl.constexpr,
    pixels: int,
    vectors: int,
    band: int,
    vector: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    fold, folded, channel, used = _columns(vectors, band, vector)
    channels = vectors * vector
    mean, scale, shift = _factors(factors, channel, used, channels)
    level = tl.load(sums + channel, used, 0) / pixels
    trend = tl.load(sums + channels + channel, used, 0) * tl.load(factors + 3 * channels + channel, used, 0) / pixels
    for tile in range(tl.program_id(1), tl.cdiv(pixels, rows * fold), tl.num_programs(1)):
        pixel = _pixels_of(tile, fold, folded, rows)
        exists = used & (pixel < pixels)
        centred = tl.load(x + offset(pixel, channel, step, vector), exists, 0).to(tl.float32) - mean
        outer = tl.load(gradient + offset(pixel, channel, gradient_step, vector), exists, 0).to(tl.float32)
        _, derivative = _activated(centred * scale + shift, slope, activation)
        result = (outer * derivative - level - centred * trend) * scale
        tl.store(target + offset(pixel, channel, vectors, vector), result, exists)

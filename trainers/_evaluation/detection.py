"""From pictures to boxes, whatever runs the network."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainers._darknet.architecture import Architecture
from trainers._data.images import Image, read_image, with_channel_axis
from trainers._evaluation.suppression import suppress
from trainers._network.decoder import Decoder
from trainers._network.network import Network, network_input

Detections = NDArray[np.float32]
"""One row per box: centre x, centre y, width and height as fractions of the image, score, class."""

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From images × channels × height × width in 0..1 to boxes (images × positions × 4) and scores (... × classes)."""

Fitted = tuple[Image, tuple[float, float, float, float]]
"""The network's input, and the left, top, width and height of the picture in it, as fractions."""

CPU = torch.device("cpu")

_LEAST_SCORE = 0.005
_MOST_CANDIDATES = 3000
_IMAGES_PER_SUPPRESSION = 128


def detect(network: Network, paths: Sequence[str], batch: int, threads: int) -> list[Detections]:
    """Always in full fp32, so that the result belongs to the weights and not to a precision."""
    device = next(network.parameters()).device
    return detect_with(forward_of(network), network.architecture, paths, batch, threads, device)


def detect_with(
    forward: Forward,
    architecture: Architecture,
    paths: Sequence[str],
    batch: int,
    threads: int,
    device: torch.device = CPU,
) -> list[Detections]:
    """`device` is where `forward` takes its input and leaves its output."""
    channels = architecture.input.channels
    detections: list[Detections] = []
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), _IMAGES_PER_SUPPRESSION):
            group = paths[start : start + _IMAGES_PER_SUPPRESSION]
            fitted = list(pool.map(lambda path: fit(read_image(path, channels), architecture), group))
            detections += detect_fitted(forward, architecture, fitted, batch, device)
    return detections


def detect_fitted(
    forward: Forward, architecture: Architecture, fitted: Sequence[Fitted], batch: int, device: torch.device
) -> list[Detections]:
    images, windows = zip(*fitted, strict=True)
    parts = torch.from_numpy(np.stack(images)).split(batch)
    candidates = torch.cat([_candidates(*forward(network_input(part, device))) for part in parts])
    window = torch.tensor(windows, device=device)[:, None]
    candidates[..., :2] = (candidates[..., :2] - window[..., :2]) / window[..., 2:]
    candidates[..., 2:4] /= window[..., 2:]
    used = max(1, int((candidates[..., 4] > 0).sum(dim=1).max()))
    return [rows.numpy() for rows in suppress(candidates[:, :used], architecture.heads[-1])]


def forward_of(network: Network) -> Forward:
    """Leaves the network in evaluation mode."""
    device = next(network.parameters()).device
    decoders = [Decoder(head, device) for head in network.architecture.heads]
    network.eval()

    def forward(images: Tensor) -> tuple[Tensor, Tensor]:
        with full_fp32():
            return boxes_and_scores(network, decoders, images)

    return forward


def boxes_and_scores(network: Network, decoders: Sequence[Decoder], images: Tensor) -> tuple[Tensor, Tensor]:
    heads = [decode(z, network.architecture.input) for decode, z in zip(decoders, network(images), strict=True)]
    boxes = torch.cat([head.boxes for head in heads], dim=1)
    return boxes, torch.cat([head.objectness[..., None] * head.classes for head in heads], dim=1)


@contextmanager
def full_fp32() -> Iterator[None]:
    """Inference without TF32."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def fit(source: Image, architecture: Architecture) -> Fitted:
    channels, height, width = architecture.input
    inner_height, inner_width = height, width
    if architecture.letter_box:
        scale = min(width / source.shape[1], height / source.shape[0])
        inner_height, inner_width = (max(1, round(side * scale)) for side in source.shape[:2])
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    image = np.full((height, width, channels), 128, np.uint8)
    inner = cv2.resize(source, (inner_width, inner_height), interpolation=cv2.INTER_LINEAR)
    image[top : top + inner_height, left : left + inner_width] = with_channel_axis(inner)
    return image, (left / width, top / height, inner_width / width, inner_height / height)


def _candidates(boxes: Tensor, scores: Tensor) -> Tensor:
    """The likeliest pairs of a box and a class, in falling order and in the form that `suppress` takes."""
    classes = scores.shape[-1]
    usable = (scores > _LEAST_SCORE) & boxes.isfinite().all(-1, keepdim=True)
    scores = torch.where(usable, scores, 0).flatten(1)
    scores, pairs = scores.topk(min(_MOST_CANDIDATES, scores.shape[1]))
    boxes = boxes.gather(1, (pairs // classes)[..., None].expand(-1, -1, 4))
    return torch.cat([boxes, scores[..., None], (pairs % classes)[..., None]], dim=-1)

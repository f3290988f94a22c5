"""Runs a network on image files."""

from collections.abc import Iterator, Sequence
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

_LEAST_SCORE = 0.005
_MOST_CANDIDATES = 3000
_IMAGES_PER_SUPPRESSION = 128


@torch.no_grad()
def detect(network: Network, paths: Sequence[str], batch: int, threads: int) -> list[Detections]:
    """Always in full fp32, so that the result belongs to the weights and not to a precision."""
    architecture = network.architecture
    device = next(network.parameters()).device
    decoders = [Decoder(head, device) for head in architecture.heads]
    network.eval()
    detections: list[Detections] = []
    with ThreadPoolExecutor(threads) as pool, _without_tf32():
        for start in range(0, len(paths), _IMAGES_PER_SUPPRESSION):
            group = paths[start : start + _IMAGES_PER_SUPPRESSION]
            images, windows = zip(*pool.map(lambda path: _fit(path, architecture), group), strict=True)
            parts = torch.from_numpy(np.stack(images)).split(batch)
            candidates = torch.cat([_candidates(network, decoders, network_input(p, device)) for p in parts])
            window = torch.tensor(windows, device=device)[:, None]
            candidates[..., :2] = (candidates[..., :2] - window[..., :2]) / window[..., 2:]
            candidates[..., 2:4] /= window[..., 2:]
            used = max(1, int((candidates[..., 4] > 0).sum(dim=1).max()))
            detections += [rows.numpy() for rows in suppress(candidates[:, :used], architecture.heads[-1])]
    return detections


@contextmanager
def _without_tf32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _fit(path: str, architecture: Architecture) -> tuple[Image, tuple[float, float, float, float]]:
    """The network's input, and the left, top, width and height of the picture in it, as fractions."""
    channels, height, width = architecture.input
    source = read_image(path, channels)
    inner_height, inner_width = height, width
    if architecture.letter_box:
        scale = min(width / source.shape[1], height / source.shape[0])
        inner_height, inner_width = (max(1, round(side * scale)) for side in source.shape[:2])
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    image = np.full((height, width, channels), 128, np.uint8)
    inner = cv2.resize(source, (inner_width, inner_height), interpolation=cv2.INTER_LINEAR)
    image[top : top + inner_height, left : left + inner_width] = with_channel_axis(inner)
    return image, (left / width, top / height, inner_width / width, inner_height / height)


def _candidates(network: Network, decoders: Sequence[Decoder], images: Tensor) -> Tensor:
    """The likeliest pairs of a box and a class, in falling order and in the form that `suppress` takes."""
    architecture = network.architecture
    heads = [decode(z, architecture.input) for decode, z in zip(decoders, network(images), strict=True)]
    boxes = torch.cat([head.boxes for head in heads], dim=1)
    scores = torch.cat([head.objectness[..., None] * head.classes for head in heads], dim=1)
    usable = (scores > _LEAST_SCORE) & boxes.isfinite().all(-1, keepdim=True)
    scores = torch.where(usable, scores, 0).flatten(1)
    scores, pairs = scores.topk(min(_MOST_CANDIDATES, scores.shape[1]))
    boxes = boxes.gather(1, (pairs // architecture.classes)[..., None].expand(-1, -1, 4))
    return torch.cat([boxes, scores[..., None], (pairs % architecture.classes)[..., None]], dim=-1)

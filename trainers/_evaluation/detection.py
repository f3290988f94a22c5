"""Detects objects in images, with any runtime for the network: resizing, the forward pass and suppression."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, pairwise

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainers._datasets.detection_limits import CANDIDATES_PER_DETECTION, USUAL_DETECTIONS
from trainers._datasets.images import Image, read_image, with_channel_axis
from trainers._evaluation.inference import Inference
from trainers._evaluation.nms import suppress
from trainers._model.decoder import Decoder
from trainers._model.network import Network, network_input

Detections = NDArray[np.float32]
"""An image's detections, a row each: centre x, centre y, width and height as fractions of the image, score, class."""

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A model that maps images × channels × height × width in 0..1 to boxes and scores.

Boxes are images × positions × 4, and scores are images × positions × classes.
"""

Fitted = tuple[Image, tuple[float, float, float, float]]
"""An image resized to the network's input, and its left, top, width and height in that input, as fractions."""

Limits = NDArray[np.int64]
"""The most detections to keep in each image."""

CPU = torch.device("cpu")

_IMAGES_PER_SUPPRESSION = 128
# Crowded images are suppressed in smaller groups, so that a group's candidates take at most 24 MiB.
_CANDIDATES_PER_SUPPRESSION = 2**20


def detect(
    network: Network, paths: Sequence[str], batch: int, threads: int, limits: Limits | None = None
) -> list[Detections]:
    """Detects objects in the image files. It always runs in fp32, so that the result depends only on the weights.

    Without `limits`, each image keeps the usual number of detections. To compute a score, pass `detection_limits`.
    """
    device = next(network.parameters()).device
    limits = np.full(len(paths), USUAL_DETECTIONS) if limits is None else limits
    return detect_with(
        forward_of(network), Inference.of_cfg(network.architecture), paths, limits, batch, threads, device
    )


def detect_with(
    forward: Forward,
    inference: Inference,
    paths: Sequence[str],
    limits: Limits,
    batch: int,
    threads: int,
    device: torch.device = CPU,
) -> list[Detections]:
    """Detects objects in the image files with `forward`, whose input and output are on `device`."""
    channels = inference.input.channels
    detections: dict[int, Detections] = {}
    with ThreadPoolExecutor(threads) as pool:
        decoding = (
            (group, pool.map(lambda index: fit(read_image(paths[index], channels), inference), group))
            for group in _groups(limits)
        )
        # `pairwise` looks one group ahead, so the threads decode that while the network runs on this one.
        for (group, decoded), _ in pairwise(chain(decoding, [([], iter(()))])):
            fitted = list(decoded)
            found = detect_fitted(forward, inference, fitted, limits[group].tolist(), batch, device)
            detections.update(zip(group, found, strict=True))
    return [detections[index] for index in range(len(paths))]


def _groups(limits: Limits) -> Iterator[list[int]]:
    """Groups the images for suppression. A group is as slow as its highest limit, so similar limits go together."""
    waiting = np.argsort(-limits, kind="stable")
    while len(waiting):
        fitting = _CANDIDATES_PER_SUPPRESSION // (CANDIDATES_PER_DETECTION * limits[waiting[0]])
        group, waiting = np.split(waiting, [np.clip(fitting, 1, _IMAGES_PER_SUPPRESSION)])
        yield group.tolist()


def detect_fitted(
    forward: Forward,
    inference: Inference,
    fitted: Sequence[Fitted],
    limits: Sequence[int],
    batch: int,
    device: torch.device,
) -> list[Detections]:
    """Detects objects in images that `fit` has resized, and suppresses overlaps in all of them together."""
    images, windows = zip(*fitted, strict=True)
    slots = CANDIDATES_PER_DETECTION * max(limits)
    found: dict[int, Tensor] = {}
    for shape in dict.fromkeys(image.shape for image in images):
        alike = [index for index, image in enumerate(images) if image.shape == shape]
        parts = torch.from_numpy(np.stack([images[index] for index in alike])).split(batch)
        rows = [_candidates(*forward(network_input(part, device)), slots, inference.least_score) for part in parts]
        found.update(zip(alike, torch.cat(rows), strict=True))
    candidates = pad_sequence([found[index] for index in range(len(images))], batch_first=True)
    # Each image gets its own number of candidates, so that its detections do not depend on its group.
    allowed = CANDIDATES_PER_DETECTION * torch.tensor(limits, device=device)
    candidates[..., 4].masked_fill_(torch.arange(candidates.shape[1], device=device) >= allowed[:, None], 0)
    window = torch.tensor(windows, device=device)[:, None]
    candidates[..., :2] = (candidates[..., :2] - window[..., :2]) / window[..., 2:]
    candidates[..., 2:4] /= window[..., 2:]
    used = max(1, int((candidates[..., 4] > 0).sum(dim=1).max()))
    return [rows.numpy() for rows in suppress(candidates[:, :used], limits, inference)]


def forward_of(network: Network) -> Forward:
    """Wraps the network and its decoders as a `Forward`. This puts the network into evaluation mode."""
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
    """Turns off gradients, and TF32 in convolutions."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def fit(source: Image, inference: Inference) -> Fitted:
    """Stretches an image to the network's input or, with `letter_box`, keeps its proportions and pads it with grey."""
    channels, height, width = inference.input
    inner_height, inner_width = height, width
    if inference.letter_box:
        scale = min(width / source.shape[1], height / source.shape[0])
        inner_height, inner_width = (max(1, round(side * scale)) for side in source.shape[:2])
    if stride := inference.stride:
        height, width = (math.ceil(side / stride + 0.5) * stride for side in (inner_height, inner_width))
    left, top = (width - inner_width) // 2, (height - inner_height) // 2
    image = np.full((height, width, channels), inference.grey, np.uint8)
    inner = cv2.resize(source, (inner_width, inner_height), interpolation=cv2.INTER_LINEAR)
    image[top : top + inner_height, left : left + inner_width] = with_channel_axis(inner)
    return image, (left / width, top / height, inner_width / width, inner_height / height)


def _candidates(boxes: Tensor, scores: Tensor, most: int, least_score: float) -> Tensor:
    """Returns the `most` best-scoring pairs of a box and a class, best first, in the form that `suppress` takes."""
    classes = scores.shape[-1]
    usable = (scores > least_score) & boxes.isfinite().all(-1, keepdim=True)
    scores = torch.where(usable, scores, 0).flatten(1)
    scores, pairs = scores.topk(min(most, scores.shape[1]))
    boxes = boxes.gather(1, (pairs // classes)[..., None].expand(-1, -1, 4))
    return torch.cat([boxes, scores[..., None], (pairs % classes)[..., None]], dim=-1)

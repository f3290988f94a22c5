"""Tells from a JPEG's header whether a GPU's hardware decoder takes it, and how it must be turned afterwards."""

from struct import Struct
from typing import NamedTuple

import cv2
import numpy as np

from trainers._datasets.images import JPEG_END, JPEG_START, decode

_BASELINE, _SCAN, _EXIF, _ADOBE = 0xC0, 0xDA, 0xE1, 0xEE
# Huffman and quantization tables, the restart interval, comments, and applications' segments.
_SKIPPED = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})
_SEGMENT, _FRAME = Struct(">BBH"), Struct(">BHHB")
# The components' numbers, and then their sampling factors: grey, and YCbCr as 4:4:4, 4:2:2 and 4:2:0.
_COMPONENTS = {(b"\1", b"\x11"), *((b"\1\2\3", bytes([luma, 0x11, 0x11])) for luma in (0x11, 0x21, 0x22))}
_ADOBE_YCBCR = b"\1"
_SEVERAL_PICTURES = b"MPF\0"
_STEP = 40
_NUMBERED = cv2.imencode(".jpg", _STEP * np.arange(6, dtype=np.uint8).reshape(2, 3), [cv2.IMWRITE_JPEG_QUALITY, 100])[1]
"""A JPEG of 3 × 2 pixels, whose levels count them."""


class Header(NamedTuple):
    """An image's size once it is upright. Its pixel (x, y) is number `first + x * across + y * down` in the file."""

    width: int
    height: int
    first: int
    across: int
    down: int


def read_header(raw: memoryview) -> Header | None:
    """Returns None for all but a whole baseline JPEG in grey or YCbCr, with one scan."""
    if raw[:2] != JPEG_START or raw[-2:] != JPEG_END:
        return None
    at, exif, width, height, components = 2, b"", 0, 0, 0
    while at + _SEGMENT.size < len(raw):
        lead, kind, length = _SEGMENT.unpack_from(raw, at)
        body, end = at + _SEGMENT.size, at + 2 + length
        if lead != 0xFF or end > len(raw) or raw[body : body + len(_SEVERAL_PICTURES)] == _SEVERAL_PICTURES:
            return None
        if kind == _SCAN:
            return _upright(width, height, exif) if width and height and raw[body] == components else None
        if kind == _BASELINE and not components and end - body > _FRAME.size:
            bits, height, width, components = _FRAME.unpack_from(raw, body)
            listed = bytes(raw[body + _FRAME.size : end])
            if bits != 8 or len(listed) != 3 * components or (listed[::3], listed[1::3]) not in _COMPONENTS:
                return None
        elif kind == _EXIF:
            exif += raw[at:end]
        elif kind not in _SKIPPED or (kind == _ADOBE and components != 1 and raw[end - 1 : end] != _ADOBE_YCBCR):
            return None
        at = end
    return None


def _upright(width: int, height: int, exif: bytes) -> Header | None:
    """Lets OpenCV turn a tiny image by the same EXIF segments, so that odd ones mean what they do to `read_image`."""
    if not exif:
        return Header(width, height, 0, 1, width)
    turned = decode(JPEG_START + exif + _NUMBERED[2:].tobytes(), cv2.IMREAD_GRAYSCALE)
    if turned is None:
        return None
    (corner, right, *_), (below, *_), *_ = ([round(level / _STEP) for level in row] for row in turned.tolist())
    steps = {1: 1, -1: -1, 3: width, -3: -width}
    first = (corner % 3 > 0) * (width - 1) + (corner >= 3) * (height - 1) * width
    sides = (width, height) if turned.shape == (2, 3) else (height, width)
    return Header(*sides, first, steps[right - corner], steps[below - corner])

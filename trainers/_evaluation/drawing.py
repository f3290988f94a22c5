"""Draws detections on an image."""

import colorsys
import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from trainers._datasets.images import Image as Pixels

PICTURE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
# Steps of the golden ratio keep the hues of any number of classes apart.
_HUE_STEP = 0.618034
_LONGEST_NAME = 40


class Box(NamedTuple):
    """A detection in the image's pixels. The field names are public, and are the MLflow model's too."""

    class_id: int
    class_name: str
    score: float
    x_min: float
    y_min: float
    x_max: float
    y_max: float

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.x_min, self.y_min, self.x_max, self.y_max


def colour_of(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _HUE_STEP % 1, 0.7, 1))


def drawn(pixels: Pixels, boxes: Sequence[Box], picture_format: str) -> bytes:
    """Returns the RGB image as a file's content, with each box, its class and its score. The best box is on top."""
    picture = Image.fromarray(pixels)
    draw, (width, height) = ImageDraw.Draw(picture), picture.size
    line = max(1, round(max(width, height) / 400))
    font = ImageFont.load_default(max(10, round(max(width, height) / 50)))
    for box in sorted(boxes, key=lambda box: box.score):
        ends = zip(box.corners, (width, height) * 2, strict=True)
        left, top, right, bottom = (round(min(max(edge, 0), side - 1)) for edge, side in ends)
        colour = colour_of(box.class_id)
        # A head that predicts distances can give a negative size.
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=line)
        name = " ".join(box.class_name.split())[:_LONGEST_NAME]
        label = f"{name if name.isascii() else box.class_id} {box.score:.2f}"  # Pillow's own font has only ASCII.
        _, _, across, down = draw.textbbox((line, line), label, font)
        x, y = max(0, min(left, width - across - line)), max(0, top - down - line)
        draw.rectangle((x, y, x + across + line, y + down + line), fill=colour)
        draw.text((x + line, y), label, "black", font)
    file = io.BytesIO()
    picture.save(file, picture_format, quality=95)
    return file.getvalue()

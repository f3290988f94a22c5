"""What all exported files have in common, and users rely on: the names of the tensors, and the metadata."""

import json
from collections.abc import Sequence

from trainers._evaluation.inference import Inference

INPUT = "images"
OUTPUTS = ("boxes", "scores")
METADATA_KEY = "yolosweep"
LARGEST_BATCH = 8
"""The largest batch that every format accepts. Only TensorRT refuses a larger one."""

Content = bytes | dict[str, bytes]
"""An exported file, or the files of an exported folder by their paths in it."""
FOLDER_METADATA = f"assets.extra/{METADATA_KEY}.json"


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else sum(map(len, content.values()))


def metadata(kind: str, inference: Inference, classes: Sequence[str] | None) -> str:
    """Returns the JSON that is embedded in an exported file. Without `classes`, classes are named by their numbers."""
    document = {
        "version": 1,
        "format": kind,
        "classes": list(classes or map(str, range(inference.classes))),
        **inference.input._asdict(),
        "letter_box": inference.letter_box,
        "padding": inference.grey,
        "nms_overlap": inference.overlap,
        "nms_distance_exponent": inference.distance_exponent,
    }
    return json.dumps(document)

"""`yolosweep predict` finds the objects in one image, and draws their boxes on a copy of it."""

import json
from collections.abc import Sequence
from pathlib import Path

from search._cli.load_model import read_trained
from search._cli.output_file import write_output
from search._core.formatting import counted
from search._report.terminal import format_table, say
from trainers._datasets.images import read_image
from trainers._evaluation.drawing import PICTURE_FORMATS, Box, drawn
from trainers._io import limits
from trainers._io.errors import bad_input
from trainers._io.files import read_bytes


def main(files: Sequence[Path], image: Path, out: Path, data: str | None, min_score: float, as_json: bool) -> None:
    if not (picture_format := PICTURE_FORMATS.get(out.suffix.lower())):
        raise bad_input(out, None, "is not the name of a picture", "Give -o a .jpg or .png file; --json prints JSON")
    trained, dataset, _ = read_trained(files, data)
    pixels = read_image(str(image), 3)

    # These import PyTorch, so the input is checked first.
    from trainers._evaluation.detector import Detector
    from trainers._export.runner import best_device

    names = dataset.classes if dataset else trained.classes
    found = Detector(trained, best_device().type).find([read_bytes(image, limits.IMAGE_BYTES)], min_score)
    boxes = [Box(label, names[label] if names else str(label), *numbers) for _, label, *numbers in found]
    listed = [Path(each) for split in dataset.splits.values() for each in split.images] if dataset else []
    write_output(out, drawn(pixels, boxes, picture_format), [*files, image, *listed])
    least = max(min_score, trained.inference.least_score)
    if as_json:
        height, width = pixels.shape[:2]
        document = {"width": width, "height": height, "min_score": least, "detections": [x._asdict() for x in boxes]}
        print(json.dumps(document, indent=2))
        return
    if boxes:
        rows = [[box.class_name, f"{box.score:.3f}", *(f"{edge:z.0f}" for edge in box.corners)] for box in boxes]
        say(format_table([["class", "score", "x_min", "y_min", "x_max", "y_max"], *rows], left=1, gap=2))
    say(f"Wrote {out}: {counted(len(boxes), 'object')} with a score of at least {least:g}")
    if boxes and not names:
        say("A cfg has no class names, so these are numbers. --data names the dataset that has them.")

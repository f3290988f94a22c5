"""`yolosweep export` writes weights in another format, if the result agrees with PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from search._cli.load_model import read_trained
from search._cli.output_file import write_folder, write_output
from search._core.errors import SweepError
from search._core.formatting import counted
from search._plan.local_hardware import usable_cpus
from search._report.terminal import say
from trainers._export.formats import FORMATS, ExportError, require
from trainers._export.interface import FOLDER_METADATA, size_of
from trainers._io.errors import InputError


def main(files: Sequence[Path], kind: str, data: str | None, out: Path) -> None:
    if kind == "onnx-int8" and data is None:
        raise InputError("onnx-int8 is calibrated on training images. Name your dataset with --data.")
    trained, dataset, _ = read_trained(files, data)
    try:
        require(kind)
        from trainers._export.exporter import Exporter  # Imports PyTorch, so the input is checked first.

        exporter = Exporter(trained, dataset, usable_cpus())
        exported = exporter.export(kind)
    except ExportError as error:
        raise SweepError(f"{kind} cannot be exported: {error}") from error
    checked_on = counted(len(exporter.images), "validation image" if dataset else "generated image")
    if not exported.check.passed:
        remedy = "`yolosweep latency` shows what that costs in mAP"
        if FORMATS[kind].rounded:
            remedy += f"; --format {'onnx-fp16' if kind == 'onnx-int8' else 'onnx'} rounds less"
        cause = f"on {checked_on}, {exported.check}"
        raise SweepError(f"{kind} is too far from PyTorch, so nothing was written: {cause}. {remedy}.")
    images = [image for split in dataset.splits.values() for image in split.images] if dataset else []
    if isinstance(exported.content, bytes):
        write_output(out, exported.content, [*files, *map(Path, [data, *images] if data else [])])
    else:
        write_folder(out, exported.content, FOLDER_METADATA)
    say(f"Wrote {out}: {kind}, {size_of(exported.content):,} bytes")
    say(f"Checked against PyTorch on {checked_on}: {exported.check}")

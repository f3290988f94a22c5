"""Reads a Darknet `.data` file or an Ultralytics `data.yaml` into a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from trainers._data.dataset import Dataset
from trainers._data.labels import read_split
from trainers._errors import bad_input, located
from trainers._files import is_file, is_folder, numbered_lines, read_text, split_lines
from trainers._yaml import YamlFile, read_yaml

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}

_Listing = tuple[list[str], list[Path], list[Path]]
"""Class names, training images and validation images."""


def read_dataset(path: Path) -> Dataset:
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    classes, train, val = _list_ultralytics(read_yaml(path)) if is_yaml else _list_darknet(path)
    warnings: list[str] = []
    # A repeated training row is a way to weight an image. A repeated validation row would only skew mAP.
    val = list(dict.fromkeys(val))
    if shared := len(set(train) & set(val)):
        text = f"{shared:,} of {len(val):,} validation images are also training images, which flatters mAP"
        warnings.append(located(path, None, text))
    splits = [read_split(images, len(classes), warnings) for images in (train, val)]
    return Dataset(tuple(classes), splits[0], splits[1], tuple(warnings))


def _list_darknet(path: Path) -> _Listing:
    entries: dict[str, tuple[str, int]] = {}
    for number, line in numbered_lines(path):
        if line.startswith(("#", ";")):
            continue
        key, equals, value = line.partition("=")
        if not equals:
            remedy = "Give a Darknet .data file, or an Ultralytics file whose name ends in .yaml"
            raise bad_input(path, number, f"expected key = value, not '{line[:60]}'", remedy)
        entries.setdefault(key.strip(), (value.strip(), number))

    def file(key: str) -> Path:
        if key not in entries:
            raise bad_input(path, None, f"has no '{key}'", f"Add a line {key} = PATH")
        return _locate(entries[key][0], _darknet_roots(path), path, entries[key][1])

    # Blank lines between names count as classes, as they do in Darknet.
    names = [line.strip() for line in split_lines(read_text(file("names")).rstrip())]
    stated, line_number = entries.get("classes", (str(len(names)), 0))
    if stated.partition("#")[0].strip() != str(len(names)) or not names:
        cause = f"classes = {stated}, but {file('names')} has {len(names)} names"
        raise bad_input(path, line_number, cause, "List one name per class, with no blank line between them")
    train, val = (_read_list(file(key), _darknet_roots(path)) for key in ("train", "valid"))
    return names, train, val


def _darknet_roots(path: Path) -> list[Path]:
    """Darknet resolves paths against its working directory, which is mostly the file's folder or one above."""
    folder = _absolute(path).parent
    return [folder, Path.cwd(), folder.parent]


def _list_ultralytics(file: YamlFile) -> _Listing:
    folder = _absolute(file.path).parent
    roots = [folder]
    if base := file.data.get("path"):
        places = [root / str(base) for root in (folder, Path.cwd(), folder.parent)]
        roots = [*filter(is_folder, places), folder]

    def images(key: str) -> list[Path]:
        value = file.data.get(key)
        entries = value if isinstance(value, list) else [value]
        if not entries or not all(isinstance(entry, str) for entry in entries):
            cause = f"'{key}' is missing or is not a path"
            raise file.error([key], cause, "Name a folder of images, a list file, or several of those")
        places = [_locate(str(entry), roots, file.path, file.line(key)) for entry in entries]
        lists = [_read_folder(place) if is_folder(place) else _read_list(place, roots) for place in places]
        return [image for found in lists for image in found]

    return _class_names(file), images("train"), images("val")


def _class_names(file: YamlFile) -> list[str]:
    # Taken from the nodes, so that classes called `no` or `007` keep their spelling.
    node = file.node("names")
    items: list[yaml.Node | None] = []
    if isinstance(node, yaml.SequenceNode):
        items = node.value
    elif isinstance(node, yaml.MappingNode):
        items = [file.node("names", index) for index in range(len(node.value))]
    names = [item.value for item in items if isinstance(item, yaml.ScalarNode)]
    if not names or len(names) != len(items):
        remedy = "Give a list of names, or a map from 0, 1, 2 and so on to names"
        raise file.error(["names"], "'names' is missing or does not name every class", remedy)
    if str(file.data.get("nc", len(names))) != str(len(names)):
        raise file.error(["nc"], f"nc is {file.data['nc']}, but there are {len(names)} names", "Correct it")
    return names


def _read_folder(folder: Path) -> list[Path]:
    images = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if Path(name).suffix.lower() in _IMAGE_SUFFIXES and not name.startswith(".")
    )
    if not images:
        raise bad_input(folder, None, "holds no images", "Name the folder that holds them")
    return images


def _read_list(path: Path, roots: Sequence[Path]) -> list[Path]:
    roots = [*roots, path.parent]
    images = []
    for number, line in numbered_lines(path):
        images.append(_locate(line, roots, path, number))
        if not is_file(images[-1]):
            raise bad_input(path, number, f"'{line}' is not an image file", "List one image per line")
    if not images:
        raise bad_input(path, None, "lists no images", "List one image per line")
    return images


def _locate(written: str, roots: Sequence[Path], source: Path, line: int | None) -> Path:
    for root in roots:
        place = _absolute(root / written)
        if written and (is_file(place) or is_folder(place)):
            return place
    tried = ", ".join(dict.fromkeys(map(str, roots)))
    remedy = "Correct the path" if written.startswith("/") else f"Make it absolute, or relative to one of: {tried}"
    raise bad_input(source, line, f"'{written[:200]}' does not exist", remedy)


def _absolute(path: Path) -> Path:
    """Without following links: labels lie beside a linked image, not beside its target."""
    return Path(os.path.abspath(path))  # noqa: PTH100

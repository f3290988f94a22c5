"""Reads the file that describes a dataset: which classes it has, and where its splits lie."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainers import _limits as limits
from trainers._data.findings import Findings
from trainers._errors import bad_input
from trainers._files import is_file, is_folder, split_lines
from trainers._paths import Folder, Locator, Place, absolute, join, parent, plain_path
from trainers._yaml import YamlFile, read_yaml, spelled

_VALIDATION = ("val", "valid", "validation")
_MOST_UNNAMED_CLASSES = 100_000
OTHER_ROOT = "some paths do not lead to their files from this working directory"


@dataclass(frozen=True, kw_only=True)
class Description:
    path: Path
    locator: Locator
    roots: list[str]
    """Where a list's relative rows may start."""
    names: list[str] | None
    """None if the labels must supply them."""
    train: list[str]
    """This and `val` hold folders, lists and COCO files."""
    val: list[str]
    locate_test: Callable[[], list[str]] = list
    """Gives the like for the test split, or raises. It is put off, so that it cannot affect the other splits."""
    test_key: Place | None = None
    """None if no key names a test split."""
    is_darknet: bool = False
    has_keypoints: bool = False


def read_description(path: Path, findings: Findings) -> Description:
    suffix = path.suffix.lower()
    if is_folder(path):
        return _of_folder(path, findings)
    if suffix in (".yaml", ".yml"):
        return _of_yaml(read_yaml(path, findings.warnings), findings)
    if suffix == ".json":
        locator = Locator(parent(absolute(path)), findings.warnings)
        return Description(path=path, locator=locator, roots=[], names=None, train=[absolute(path)], val=[])
    if suffix == ".xml":
        raise bad_input(path, None, "holds one image's labels", "Name the folder that holds the images and XML files")
    return _of_darknet(path, findings)


def _of_darknet(path: Path, findings: Findings) -> Description:
    entries = _darknet_entries(path, findings)
    locator = Locator(parent(absolute(path)), findings.warnings, unranked=True)
    # Darknet resolves paths against its working directory, which is mostly the file's folder or one above.
    roots = [locator.home, absolute("."), parent(locator.home)]

    def located(*keys: str) -> list[str]:
        given = [entries[key] for key in keys if key in entries][:1]
        if not all(is_file(Path(plain_path(path))) or is_folder(Path(plain_path(path))) for path, _ in given):
            findings.gaps.add(OTHER_ROOT)
        return [locator.require(path, roots, place) for path, place in given]

    if "train" not in entries:
        raise bad_input(path, None, "has no 'train'", "Add a line train = PATH")
    if "backup" not in entries or not is_folder(Path(entries["backup"][0])):
        findings.gaps.add("the .data file names no backup folder that exists, so Darknet could not save")
    count, place = entries.get("classes", (None, Place(path)))
    names = None
    for file in located("names"):
        names = _read_names(file, count, findings)
        if count is not None and _whole(count) != len(names):
            cause = f"classes = {count[:60]}, but {file} has {len(names)} names"
            raise bad_input(*place, cause, "List one name per class and line, and count them here")
    if names is None and count is not None:
        names = _numbered(count, place, findings)
    train, val = located("train"), located("valid", *_VALIDATION)
    test, test_key = entries.get("test", ("", None))
    return Description(
        path=path,
        locator=locator,
        roots=roots,
        names=names,
        train=train,
        val=val,
        locate_test=lambda: located("test") if plain_path(test) else [],
        test_key=test_key,
        is_darknet=True,
    )


def _darknet_entries(path: Path, findings: Findings) -> dict[str, tuple[str, Place]]:
    entries: dict[str, tuple[str, Place]] = {}
    for number, line in enumerate(split_lines(findings.read(str(path), limits.SETTINGS_BYTES)), 1):
        if not (line := line.strip()) or line.startswith(("#", ";")):
            continue
        written, equals, rest = (part.strip() for part in line.partition("="))
        if not equals:
            remedy = "Give a Darknet .data file, an Ultralytics .yaml file, a COCO .json file or a folder"
            raise bad_input(path, number, f"expected key = value, not '{line[:60]}'", remedy)
        key = written.lower()
        quoted = re.match(r""""[^"]*"|'[^']*'""", rest)
        value = quoted[0] if quoted else re.split(r"(?:^|\s)[#;]", rest, maxsplit=1)[0].strip()
        if key in ("train", "valid", "names") and (key != written or rest != plain_path(value) or " " in value):
            findings.gaps.add("the .data file has paths with spaces, quotes, backslashes or comments")
        if key in entries and value != entries[key][0]:
            text = f"{key} is already set on line {entries[key][1].line}; as in Darknet, the first value counts"
            findings.warn(Place(path, number), text)
        if value:
            entries.setdefault(key, (value, Place(path, number)))
    return entries


def _whole(text: str) -> int | None:
    match = re.fullmatch(r"\+?([0-9]{1,9})(\.0*)?", plain_path(text.partition("#")[0]))
    return int(match[1]) if match else None


def _read_names(path: str, count: str | None, findings: Findings) -> list[str]:
    lines = [line.strip() for line in split_lines(findings.read(path, limits.SETTINGS_BYTES))]
    names = list(filter(None, lines))
    if not names:
        raise bad_input(path, None, "lists no class names", "List one name per class and line")
    # To Darknet a blank line is a class. It is one here only if the stated count needs it.
    inner = lines[: len(lines) - lines[::-1].index(names[-1])]
    if count is not None and _whole(count) == len(inner):
        names = [name or str(index) for index, name in enumerate(inner)]
    if len(names) != len(lines):
        findings.gaps.add("the names file has blank lines")
    return names


def _numbered(count: str, place: Place, findings: Findings) -> list[str]:
    if not (classes := _whole(count)) or classes > _MOST_UNNAMED_CLASSES:
        cause = f"the number of classes must be from 1 to {_MOST_UNNAMED_CLASSES:,}, not '{count[:60]}'"
        raise bad_input(*place, cause, "Correct it")
    findings.warn(place, "there are no 'names', so the classes go by their numbers")
    findings.gaps.add("there is no names file")
    return list(map(str, range(classes)))


def _of_yaml(file: YamlFile, findings: Findings) -> Description:
    locator = Locator(parent(absolute(file.path)), findings.warnings)
    roots = [locator.home, absolute(".")]
    if base := file.text("path"):
        place = Place(file.path, file.line("path"))
        if not (found := locator.find(base, [*roots, parent(locator.home)], place)):
            locator.report_moves([(base, locator.home, place)])
        roots.insert(0, found or locator.home)

    starts: list[str] = []

    def required(written: str, place: Place) -> str:
        found, path = locator.require(written, roots, place), plain_path(written)
        if not path.startswith("/") and (root := next((r for r in roots if absolute(Path(r, path)) == found), None)):
            starts.append(root)
            if root != starts[0]:
                findings.warn(place, f"'{written[:200]}' was found in {root}, and the paths before it in {starts[0]}")
        return found

    def located(key: str) -> list[str]:
        node = file.node(key)
        items: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []
        if not items or not all(map(spelled, items)):
            remedy = "Name a folder of images, a list file, a COCO file, or several of those"
            raise file.error([key], f"'{key}' is missing or is not a path", remedy)
        return [required(item.value, Place(file.path, item.start_mark.line + 1)) for item in items]

    def first_of(*keys: str) -> list[str]:
        return next((located(key) for key in keys if file.data.get(key) not in (None, "", [])), [])

    return Description(
        path=file.path,
        locator=locator,
        roots=roots,
        names=_yaml_names(file, locator, roots, findings),
        train=located("train"),
        val=first_of(*_VALIDATION),
        locate_test=lambda: first_of("test"),
        test_key=Place(file.path, file.line("test")) if "test" in file.data else None,
        has_keypoints="kpt_shape" in file.data,
    )


def _yaml_names(file: YamlFile, locator: Locator, roots: list[str], findings: Findings) -> list[str] | None:
    node, count = file.node("names"), file.text("nc")
    if file.data.get("names") is None:
        return None if count is None else _numbered(count, Place(file.path, file.line("nc")), findings)
    items: list[yaml.Node | None] = []
    if isinstance(node, yaml.SequenceNode):
        items = node.value
    elif isinstance(node, yaml.MappingNode):
        by_number = {_whole(str(key.value)): value for key, value in node.value}
        items = [by_number.get(index) for index in range(len(node.value))]
    # Taken from the nodes, so that classes called `no`, `null` or `007` keep their spelling.
    names = [item.value.strip() for item in items if isinstance(item, yaml.ScalarNode) and item.value.strip()]
    if listed := locator.find(file.text("names") or "", roots, Place(file.path, file.line("names"))):
        names = _read_names(listed, count, findings)
    elif not names or len(names) != len(items):
        remedy = "Give a list of names, a map from 0, 1, 2 and so on to names, or the path of a names file"
        raise file.error(["names"], "'names' does not name every class", remedy)
    if count is not None and _whole(count) != len(names):
        raise file.error(["nc"], f"nc is {count[:60]}, but there are {len(names)} names", "Correct it")
    return names


def _of_folder(path: Path, findings: Findings) -> Description:
    """As Pascal VOC, COCO and Roboflow lay one out. Any other is all training images."""
    locator = Locator(path, findings.warnings)
    folder = locator.listed(locator.home)
    if described := _only_file(folder, r"data(set)?\.ya?ml|.*\.data"):
        return read_description(Path(described), findings)
    images = locator.listed(folder.folder("images") or folder.path)
    train = val = test = None
    if (sets := folder.folder("ImageSets")) and (main := locator.listed(sets).folder("Main")):
        lists = locator.listed(main)
        train = lists.file("train.txt") or lists.file("trainval.txt")
        val = (lists.file("train.txt") and lists.file("val.txt")) or lists.file("test.txt")
        test = lists.file("test.txt")
    if not train and (annotations := folder.folder("annotations")):
        train, val = (_only_file(locator.listed(annotations), rf"(instances_)?{s}\w*\.json") for s in ("train", "val"))
        train = train or (None if val else _only_file(locator.listed(annotations), r"instances_\w+\.json"))
        tests = _files_like(locator.listed(annotations), r"(instances_)?test[\w-]*\.json")
        test = join(annotations, tests[0]) if len(tests) == 1 else None
    ways = [(holder.folder, year) for year in ("", "2017", "2014") for holder in (folder, images)]
    for find, ending in (*ways, (folder.file, ".txt")):
        if not train:
            train, val = find(f"train{ending}"), next(filter(None, (find(s + ending) for s in _VALIDATION)), None)
            test = find(f"test{ending}")
    names = _only_file(folder, r"classes\.txt|.*\.names")
    return Description(
        path=path,
        locator=locator,
        roots=[locator.home],
        names=_read_names(names, None, findings) if names else None,
        train=[train or folder.folder("JPEGImages") or images.path],
        val=[val] if train and val else [],
        locate_test=lambda: [test] if train and test and test not in (train, val) else [],
    )


def _files_like(folder: Folder, pattern: str) -> list[str]:
    return sorted(name for name in folder.files if re.fullmatch(pattern, name, re.I) and not name.startswith("."))


def _only_file(folder: Folder, pattern: str) -> str | None:
    names = _files_like(folder, pattern)
    if len(names) > 1:
        cause = f"holds both {names[0]} and {names[1]}"
        raise bad_input(folder.path, None, cause, "Name a .data or data.yaml file that says which files to use")
    return folder.file(names[0]) if names else None

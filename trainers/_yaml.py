"""YAML mappings that remember the line of each key, for error messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainers._errors import InputError, bad_input
from trainers._files import read_text


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: dict[Any, Any]
    root: yaml.Node

    def node(self, *keys: str | int) -> yaml.Node | None:
        return _descend(self.root, keys)[0]

    def line(self, *keys: str | int) -> int | None:
        """The line of the deepest of `keys` that the file has."""
        return _descend(self.root, keys)[1]

    def error(self, keys: Sequence[str | int], cause: str, remedy: str) -> InputError:
        return bad_input(self.path, self.line(*keys), cause, remedy)


class _Loader(yaml.SafeLoader):
    """Reads 064 as 64. YAML 1.1 would make it octal."""

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


def read_yaml(path: Path) -> YamlFile:
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        data = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        remedy = "Indent with spaces, and put text with special characters in single quotes"
        raise bad_input(path, mark and mark.line + 1, f"is not valid YAML: {cause}", remedy) from error
    if root is None or not isinstance(data, dict):
        raise bad_input(path, None, "holds no keys", "Write one 'key: value' per line")
    _refuse_repeated_keys(path, root, set())
    return YamlFile(path, data, root)


def _descend(node: yaml.Node, keys: Sequence[str | int]) -> tuple[yaml.Node | None, int | None]:
    line = None
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            found = [(name, value) for name, value in node.value if name.value == str(key)]
        elif isinstance(node, yaml.SequenceNode):
            found = [(item, item) for index, item in enumerate(node.value) if index == key]
        else:
            found = []
        if not found:
            return None, line
        line, node = found[0][0].start_mark.line + 1, found[0][1]
    return node, line


def _refuse_repeated_keys(path: Path, node: yaml.Node, visited: set[int]) -> None:
    """PyYAML would keep the last one without a word."""
    if not isinstance(node, yaml.MappingNode) or id(node) in visited:
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise bad_input(path, line, f"'{name}' is already set on line {lines[name]}", "Keep one of them")
        lines[name] = line
        _refuse_repeated_keys(path, value, visited)

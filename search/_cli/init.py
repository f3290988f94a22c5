"""`yolosweep init` writes a sweep file for the project in the working directory, or the demo."""

import json
from pathlib import Path

import yaml

from search._cli.project_files import ProjectFiles, find_project
from search._cli.schema import schema_text
from search._core.formatting import some_of
from trainers._io.errors import bad_input

_PACKAGE = Path(__file__).parent.parent
# A wheel has copies of the templates in _templates. In a checkout, the originals are used.
_TEMPLATES = _PACKAGE / "_templates" if (_PACKAGE / "_templates").is_dir() else _PACKAGE.parent
_TARGET = "backup/final.weights"
_RECIPE = "# recipe: {epochs: 100, imgsz: 640, batch: 16}  # your arguments of `yolo train`; these are its defaults\n"
_SCHEMA = Path("sweep.schema.json")
_NAMES_THE_SCHEMA = f"# yaml-language-server: $schema={_SCHEMA}\n".encode()


def main(demo: bool) -> None:
    sources = {"sweep.yaml": "configs/starter.yaml"}
    if demo:
        sources = {name: name for name in ("configs/demo.cfg", "sweep.yaml")}
    contents = {Path(name): (_TEMPLATES / source).read_bytes() for name, source in sources.items()}
    found = ProjectFiles({}) if demo else find_project(Path())
    if found.keys:
        contents[Path("sweep.yaml")] = _filled(contents[Path("sweep.yaml")].decode(), found).encode()
    if not demo:
        contents[Path("sweep.yaml")] = _NAMES_THE_SCHEMA + contents[Path("sweep.yaml")]
        if not _SCHEMA.exists():
            contents[_SCHEMA] = schema_text().encode()
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise bad_input(path, None, "already exists", "Move it away, or run init in another folder")
        for path, content in contents.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        cause = f"cannot be written: {error.strerror}"
        raise bad_input(error.filename, None, cause, "Run init in another folder") from error
    missing = [] if demo else [key for key in ("cfg", "data") if key not in found.keys]
    taken = f", with {', '.join(f'{key}: {value}' for key, value in found.keys.items())}" * bool(found.keys)
    edit = f"Name your {' and '.join(missing)} in it. " * bool(missing)
    print(f"Wrote {' and '.join(sources)}{taken}. {edit}Then: yolosweep run sweep.yaml")
    if found.has_default_recipe:
        print("No training's args.yaml was found, so the recipe is Ultralytics' defaults. Put yours under recipe.")
    if _SCHEMA in contents:
        print(f"With {_SCHEMA}, an editor can complete and check its keys.")
    if found.others:
        print(f"Also here, and not used: {some_of(found.others)}")


def _filled(starter: str, found: ProjectFiles) -> str:
    """Returns the starter with the project's name and files in the place of its examples."""
    replaced = [f"{prefix}{key}:" for key in found.keys for prefix in ("", "# ")]
    if found.is_ultralytics:
        replaced += ["# weights:", "# recipe:"]
    first, *lines = (line for line in starter.splitlines(keepends=True) if not line.startswith(tuple(replaced)))
    own = yaml.safe_dump({"name": Path.cwd().name[:100] or "sweep"} | found.keys, sort_keys=False, allow_unicode=True)
    if found.has_default_recipe:
        own += _RECIPE
    target = json.dumps(found.trained or "best.pt") if found.is_ultralytics else _TARGET
    rest = "".join(lines).replace(_TARGET, target)
    if found.is_ultralytics:  # An example that runs would hide that the file is still to be named.
        rest = rest.replace("cfg: yolov4-tiny.cfg", "cfg: FIRST-MODEL.pt ").replace(
            "data: obj.data ", "data: DATA.yaml"
        )
    return first + own + rest

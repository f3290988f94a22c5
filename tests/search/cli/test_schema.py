"""`schema` and `--version`. The schema must agree with the reader of sweep files."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from search._cli.key_descriptions import DESCRIPTIONS
from search._cli.main import main
from search._cli.schema import schema_text
from search._core.config import read_sweep
from tests.support import ROOT
from trainers._io.errors import InputError

VALIDATOR = Draft7Validator(json.loads(schema_text()))
FILES = "cfg: a.cfg\ndata: demo\n"


def faults(text):
    return [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(text))]


def keys_of(section, prefix=""):
    for name, key in section.get("properties", {}).items():
        yield prefix + name
        yield from keys_of(key["anyOf"][0], f"{prefix}{name}.")


def test_the_schema_is_valid_and_describes_each_key(capsys):
    assert main(["schema"]) == 0
    Draft7Validator.check_schema(schema := json.loads(capsys.readouterr().out))
    assert set(keys_of(schema)) == set(DESCRIPTIONS)


def test_every_example_passes():
    texts = [path.read_text() for path in (ROOT / "sweep.yaml", *(ROOT / "configs").rglob("*.yaml"))]
    texts.append(re.sub(r"(?m)^( *)# (?= *\w+:)", r"\1", (ROOT / "configs/starter.yaml").read_text()))
    for page in (ROOT / "docs").glob("*.md"):
        blocks = re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())
        texts += [block for block in blocks if re.search(r"(?m)^(cfg|command):", block)]
    assert len(texts) > 10
    assert [(text, found) for text in texts if (found := faults(text))] == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("search: {gpus: 2, optimizer: muon, subdivisions: [1, 2]}\ndevices: 0", True),
        ("search:\nbudget:\n  trials:", True),
        ("search: {params: {decay: {low: 0.1, high: 1, log: true}, flip: [true], hue: 0}}", True),
        ("budget: {time: 1d 12h}\nrecovery: {stall_timeout: 1.5m}\ngoal: {target: 0.5}", True),
        ("cache: 16GiB\nname: 2024", True),
        ("cache: 0", True),
        ("cache: 16", False),
        ("budget: {time: 90}", False),
        ("recovery: {checkpoint_interval: 90}", False),
        ("budget: {trials: 0}", False),
        ("budget: {trails: 8}", False),
        ("search: {gpus: []}", False),
        ("search: {lr_factor: {low: 0}}", False),
        ("search: {optimizer: lion}", False),
        ("goal: {max_map_drop: 2}", False),
        ("trainer: pytorch", False),
        ("trainer: command", False),
        ("epochs: 3", False),
    ],
)
def test_the_schema_and_the_reader_agree(tmp_path, text, is_valid):
    (path := tmp_path / "sweep.yaml").write_text(FILES + text)
    assert (not faults(FILES + text)) == is_valid
    if is_valid:
        read_sweep(path)
    else:
        with pytest.raises(InputError):
            read_sweep(path)


def test_a_model_needs_its_data():
    assert faults("cfg: a.cfg") == ["'data' is a required property"]


def test_init_names_the_schema_for_editors_and_keeps_one_that_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == 0
    schema = Path(re.match(r"# yaml-language-server: \$schema=(.+)", Path("sweep.yaml").read_text())[1])
    assert schema.read_text() == schema_text()
    schema.write_text("{}")
    assert (main(["init"]), schema.read_text()) == (0, "{}")


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"yolosweep {version}\n"

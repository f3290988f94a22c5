"""What `ui` decides before it serves. tests/search/mlflow/test_ui.py has the real server."""

import json
import re
import signal
import socket
import sqlite3
import stat
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from search._cli import ui
from search._cli.main import main
from search._mlflow.links import compare_url
from search._mlflow.location import Store


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The arguments of each server that would have started, in a project that has a store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("YOLOSWEEP_UI_PASSWORD", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "mlruns").mkdir()
    with closing(sqlite3.connect("mlruns/mlflow.db")) as store:
        store.execute("CREATE TABLE other (x)")
    servers = []

    def serve(store, listener, password, layouts, announce):
        files = {path: (stat.S_IMODE(path.stat().st_mode), path.read_text()) for path in tmp_path.glob("cache/*/ui/*")}
        servers.append(SimpleNamespace(host=listener.getsockname()[0], password=password, layouts=layouts, files=files))
        announce()

    monkeypatch.setattr(ui, "serve", serve)
    return servers


def test_only_host_brings_a_login_and_each_start_shows_a_terminal_a_new_password(served, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for options in ([], ["--host", "127.0.0.1"], ["--host", "127.0.0.1"]):
        assert main(["ui", "--port", "0", *options]) == 0
    first, second = re.findall(r"password (\S{20,})", capsys.readouterr().out)
    assert [(each.host, each.password) for each in served] == [("127.0.0.1", each) for each in (None, first, second)]
    assert first != second


def test_a_log_gets_only_the_path_of_a_private_file_which_ends_with_the_server(served, capsys):
    assert main(["ui", "--port", "0", "--host", "127.0.0.1"]) == 0
    [server], printed = served, "".join(capsys.readouterr())
    path = Path(re.search(r"password in (.+)", printed)[1])
    assert server.files == {path: (0o600, f"{server.password}\n")}
    assert server.password not in printed and not path.exists()


def test_without_a_place_for_the_password_nothing_is_served(served, capsys, tmp_path):
    (tmp_path / "cache").touch()
    assert main(["ui", "--port", "0", "--host", "127.0.0.1"]) == 2
    assert "Choose one in YOLOSWEEP_UI_PASSWORD" in capsys.readouterr().err and not served


def test_a_chosen_password_is_not_printed(served, capsys, monkeypatch):
    monkeypatch.setenv("YOLOSWEEP_UI_PASSWORD", "twelve chars")
    assert main(["ui", "--port", "0", "--host", "127.0.0.1"]) == 0
    assert served[0].password == "twelve chars"
    assert "twelve" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("host", "environment", "message"),
    [
        ("127.0.0.1", {"YOLOSWEEP_UI_PASSWORD": ""}, "fewer than 12 characters"),
        ("127.0.0.1", {"YOLOSWEEP_UI_PASSWORD": "short"}, "fewer than 12 characters"),
        ("", {}, "--host: is empty"),
        ("127.0.0.1", {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1"}, "on the tracking server"),
    ],
)
def test_a_doubtful_team_server_never_listens(served, capsys, monkeypatch, host, environment, message):
    for item in environment.items():
        monkeypatch.setenv(*item)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    assert main(["ui", "--host", host]) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(served, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another with --port" in capsys.readouterr().err


def test_addresses_are_ones_that_a_browser_can_open():
    hosts = ["0.0.0.0", "::", "::1", "localhost"]
    assert [*map(ui.public_name, hosts)] == [socket.gethostname(), socket.gethostname(), "[::1]", "localhost"]
    url = compare_url(Store("https://me:secret@127.0.0.1/mlflow/"), "1", "abc")
    assert url.startswith("https://127.0.0.1/mlflow/#/experiments/1/runs?")


@pytest.mark.parametrize(
    ("ids", "state", "page"),
    [
        ({}, {}, "runs?workflowType=machine_learning\n"),
        ({"run_id": "abc"}, {}, "searchFilter=tags.`mlflow.parentRunId` = 'abc'"),
        ({"run_id": "abc", "compare_url": "http://"}, {}, "viewStateShareKey=abc"),
        ({"run_id": "abc"}, {"winner": {}}, "experiments/7/runs/abc?"),
    ],
)
def test_the_page_suits_what_has_been_logged(served, sweep_of, tmp_path, capsys, ids, state, page):
    ids = {"tracking_uri": Store.named(None).uri, "experiment_id": "7"} | ids
    sweep_of("search: {params: {hue: [0, 0.1]}}", mlflow=ids, **state)
    (tmp_path / "result.json").write_text(json.dumps({"mlflow": ids}))
    assert main(["ui", str(tmp_path), "--port", "0"]) == 0
    assert page in unquote(capsys.readouterr().out)
    assert "params.`hue`" in served[0].layouts["7"]["selectedColumns"]

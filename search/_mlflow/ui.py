"""Serves the MLflow UI, with a first page that sets a new browser up for training runs."""

import json
import os
import socket
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from jinja2.utils import htmlsafe_json_dumps
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from search._mlflow.location import Store
from search._mlflow.login import behind_login
from trainers._io.errors import bad_input

# The UI keeps these in the browser, and has no option for them. Its own defaults send a run's breadcrumb to the pages
# for language models, and cover a third of the table with its assistant.
_PREFERENCES = {"mlflow.workflowType_v1": "machine_learning", "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True}
_LAYOUT = 'MLflowLocalStorage-1.1-ExperimentPage-["{}"]-ReactComponentState'
_HEADERS = {"X-Frame-Options": "SAMEORIGIN", "Cache-Control": "no-cache"}
_SCRIPT = "<script>for (const [key, value] of Object.entries({})) localStorage[key] ??= value</script>"


def serve(
    store: Store,
    listener: socket.socket,
    password: str | None,
    layouts: Mapping[str, Mapping[str, Any]],
    announce: Callable[[], None],
) -> None:
    """Serves until a signal, and calls `announce` once requests are answered.

    `layouts` has the columns and charts of experiments' runs, by id, for a browser that has none of its own.
    """
    app = _mlflow_app(store, any_host=password is not None)
    app = _with_preferences(app, _PREFERENCES | {_LAYOUT.format(key): each for key, each in layouts.items()})
    if password is not None:
        app = behind_login(app, password)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            announce()

    # MLflow's start-up hook tends only its assistant and its job workers, which we do not use.
    Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning")).run([listener])


def _mlflow_app(store: Store, *, any_host: bool) -> ASGIApp:
    """Returns the application that `mlflow server` runs. It reads these variables when it is imported."""
    os.environ |= {
        "_MLFLOW_SERVER_FILE_STORE": store.uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": store.uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": "./mlartifacts",
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    if any_host:  # We cannot know the team's names for this machine. A site that borrows its address lacks the login.
        os.environ.setdefault("MLFLOW_SERVER_ALLOWED_HOSTS", "*")
    # Each search would try to import MLflow's own login anew, and a request that met it half imported would fail.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    try:
        initialize_backend_stores(store.uri, store.uri, "mlflow-artifacts:/")
    except Exception as error:  # Each kind of store has errors of its own.
        cause = f"the MLflow store cannot be opened: {store.without_secrets(error)}"
        raise bad_input(store.public_uri, None, cause, "Check the store, or give the folder of a sweep") from None
    return app


def _with_preferences(app: ASGIApp, preferences: Mapping[str, object]) -> ASGIApp:
    from mlflow import server

    script = _SCRIPT.format(htmlsafe_json_dumps({key: json.dumps(value) for key, value in preferences.items()}))
    index = Path(str(server.app.static_folder), "index.html")
    page = index.read_text(encoding="utf-8").replace("</head>", f"{script}</head>")

    async def with_script(scope: Scope, receive: Receive, send: Send) -> None:
        answer = HTMLResponse(page, headers=_HEADERS) if scope["path"] == "/" else app
        await answer(scope, receive, send)

    return with_script

"""Guards the MLflow UI that `ui --host` serves to a team: every request needs the password, and may only read.

MLflow lets whoever may write choose a folder for artifacts, and so read any file that the server can.
"""

import base64
import re
import secrets

from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

USER = "team"
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="yolosweep", charset="UTF-8"'}
# These POST requests only read, as does all of MLflow's GraphQL schema.
_READING = re.compile(
    r"/graphql|/(ajax-)?api/2\.0/mlflow/"
    r"((runs|experiments|logged-models)/search|experiments/search-datasets|artifacts/presigned-download-url)"
)
_READ_ONLY = {"error_code": "PERMISSION_DENIED", "message": "yolosweep ui --host serves the runs read-only."}


def behind_login(app: ASGIApp, password: str) -> ASGIApp:
    expected = b"Basic " + base64.b64encode(f"{USER}:{password}".encode(errors="surrogateescape"))

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = app
        if not secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            answer = PlainTextResponse("Log in with the user and password of yolosweep ui --host.", 401, _CHALLENGE)
        elif not (
            scope["method"] in ("GET", "HEAD") or (scope["method"] == "POST" and _READING.fullmatch(scope["path"]))
        ):
            answer = JSONResponse(_READ_ONLY, 403)
        # MLflow refuses a search from any origin but localhost. Without this header, it also admits no other site.
        headers = [(name, value) for name, value in scope["headers"] if name != b"origin"]
        await answer({**scope, "headers": headers}, receive, send)

    return guarded

"""Where the MLflow store is, and how to open its UI. Importing this does not import MLflow."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_URI = "sqlite:///mlruns/mlflow.db"
_SQLITE = "sqlite:///"
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")


@dataclass(frozen=True, repr=False)
class Store:
    uri: str
    """May hold a password. Show and store `public_uri` instead."""

    @classmethod
    def named(cls, uri: str | None) -> "Store":
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or _DEFAULT_URI
        if uri.startswith(_SQLITE):
            uri = f"{_SQLITE}{Path(uri.removeprefix(_SQLITE)).expanduser().absolute()}"
        return cls(uri)

    @property
    def public_uri(self) -> str:
        return self.uri if self.database else _CREDENTIALS.sub("", self.uri).partition("?")[0]

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix(_SQLITE)) if self.uri.startswith(_SQLITE) else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    def without_secrets(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        return _CREDENTIALS.sub("", text.replace(self.uri, self.public_uri))[:300]


def ui_command(folder: Path) -> str:
    """As the user can paste it, even if the environment that runs us is not activated."""
    script = Path(sys.executable).with_name("yolosweep")
    if not script.exists():
        program = [sys.executable, "-m", "search"]
    elif shutil.which(script.name) == str(script):
        program = [script.name]
    else:
        program = [str(script.relative_to(Path.cwd()) if Path.cwd() in script.parent.parents else script)]
    return shlex.join([*program, "ui", str(folder)])

"""Where the MLflow store is, and how to open its UI. Importing this does not import MLflow."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from search._ray.job import lasting

_DEFAULT_URI = "sqlite:///mlruns/mlflow.db"
_SQLITE = "sqlite:///"
_CREDENTIALS = re.compile(r"(?<=://)\S*@")
# Nobody escapes a password. So an @ ends the credentials, unless it lies in the query of a whole address.
_ADDRESS = re.compile(
    r"(?P<scheme>\w[\w+]*://)(?:(?P<user>.*?)@)??"
    r"(?P<place>(?:[\w.-]*|\[[\w:.]*\])(?::\d+)?(?:/[^?@]*)?)(?:\?(?P<query>[\w.-]+=.*|[^@]*))?",
    re.DOTALL,
)
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")


@dataclass(frozen=True, repr=False)
class Store:
    uri: str
    """May hold a password. Show and store `public_uri` instead."""

    @classmethod
    def named(cls, uri: str | None, earlier: str | None = None) -> "Store":
        """If none is named, a sweep stays with the store of its `earlier` runs, unless that file is gone."""
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri and earlier and ((database := cls(earlier).database) is None or database.exists()):
            uri = earlier
        uri = uri or _DEFAULT_URI
        if uri.startswith(_SQLITE):
            uri = f"{_SQLITE}{lasting(Path(uri.removeprefix(_SQLITE)).expanduser()).absolute()}"
        return cls(uri)

    @property
    def public_uri(self) -> str:
        if self.database or "://" not in self.uri:
            return self.uri
        parts = _ADDRESS.fullmatch(self.uri)
        return parts["scheme"] + parts["place"] if parts else f"{self.uri.partition('://')[0]}://..."

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix(_SQLITE)) if self.uri.startswith(_SQLITE) else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def artifacts(self) -> str | None:
        """A server chooses for itself. For a database, MLflow would choose the working directory."""
        if self.database:
            return (self.database.parent / "artifacts").as_uri()
        is_sql = self.uri.startswith(("postgresql", "mysql", "mssql"))
        return lasting(Path("mlruns", "artifacts")).absolute().as_uri() if is_sql else None

    def without_secrets(self, error: Exception) -> str:
        text = _CREDENTIALS.sub("", str(error).replace(self.uri, self.public_uri))
        secrets = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
        if not self.database and (parts := _ADDRESS.fullmatch(self.uri)):
            secrets += [(parts["user"] or "").partition(":")[2], *re.findall(r"=([^&]+)", parts["query"] or "")]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return " ".join(text.split())[:300]


def ui_command(folder: Path) -> str:
    return command_line("ui", folder)


def command_line(command: str, folder: Path) -> str:
    """As the user can paste it, even if the environment that runs us is not activated."""
    script = Path(sys.executable).with_name("yolosweep")
    if not script.exists():
        program = [sys.executable, "-m", "search"]
    elif shutil.which(script.name) == str(script):
        program = [script.name]
    else:
        program = [str(script.relative_to(Path.cwd()) if Path.cwd() in script.parent.parents else script)]
    return shlex.join([*program, command, str(folder)])

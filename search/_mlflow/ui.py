"""Serves the MLflow UI."""

import os
import sys
from typing import NoReturn

from search._mlflow.location import Store


def serve(store: Store, port: int) -> NoReturn:
    """Becomes the server, which listens on loopback alone."""
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # Not an argument, where any user could read a password.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # Its worker processes serve features that we do not use.
    }
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)

"""Posts the outcome of a sweep to the address in `notify`. No message may quote that address, which is a secret."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from search._core.errors import SweepError
from search._plan.inputs import Inputs
from search._report.stored_result import stored_result
from search._report.terminal import warn
from trainers._io.errors import InputError, bad_input

_VARIABLE = "YOLOSWEEP_NOTIFY"
_PATIENCE_S = 10.0
_LONGEST_TEXT = 1900  # Discord takes 2,000 characters.
_kept: dict[str, str] = {}


def keep_variable(value: str) -> None:
    """Keeps the value of YOLOSWEEP_NOTIFY for `read_webhook`. The command line takes it out of the environment."""
    _kept[_VARIABLE] = value


def read_webhook(inputs: Inputs) -> str | None:
    """Returns the checked address."""
    from_variable = _kept.pop(_VARIABLE, "").strip() or None
    address = from_variable if inputs.sweep.notify is None else inputs.sweep.notify
    if address is None or _is_address(address):
        return address
    cause, remedy = "must be the http or https address of a webhook", "Write it as https://HOST/PATH, without spaces"
    if inputs.sweep.notify is None:
        raise bad_input(_VARIABLE, None, cause, remedy)
    raise inputs.file.error(["notify"], f"notify {cause}", remedy)


def _is_address(value: object) -> bool:
    if not isinstance(value, str) or not re.fullmatch(r"(?i)https?://\S+", value) or not value.isprintable():
        return False
    try:
        parts = urlsplit(value)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@contextmanager
def notifying(address: str | None, name: str, folder: Path) -> Iterator[None]:
    """Posts once when the block ends, however it does."""
    if address is None:
        yield
        return
    try:
        yield
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        # The text of an unforeseen error is not known to be free of secrets.
        reason = str(error) if isinstance(error, InputError | SweepError) else f"It ended with {type(error).__name__}."
        _post(address, _message(name, folder, status, {"reason": reason if status == "failed" else None}))
        raise
    result = {}
    with suppress(InputError), stored_result(folder) as stored:
        result = stored
    _post(address, _message(name, folder, "finished", result))


def _message(name: str, folder: Path, status: str, result: dict[str, Any]) -> dict[str, Any]:
    ending = "was interrupted" if status == "interrupted" else status
    text = f"Sweep {name} {ending}" + (f": {result['reason']}" if result.get("reason") else ".")
    fields = {"text": text[:_LONGEST_TEXT], "name": name, "status": status, "folder": str(folder.absolute())}
    return fields | {key: result.get(key) for key in ("reason", "best", "verdict")}


def _post(address: str, message: dict[str, Any]) -> None:
    """Sends from a thread, since a socket's timeout bounds neither a name lookup nor an answer that trickles in."""
    import requests

    fault: str | None = f"it did not answer within {_PATIENCE_S:g} s"

    def send() -> None:
        nonlocal fault
        try:
            # A redirect would turn the POST into a GET, which loses the message.
            with requests.post(
                address, json=message, timeout=2 * _PATIENCE_S, allow_redirects=False, stream=True
            ) as response:
                fault = f"it answered with status {response.status_code}" if response.status_code >= 300 else None
        except Exception as error:  # Its text has the address.
            fault = f"the request failed with {type(error).__name__}"

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        sender.join(_PATIENCE_S)
    except KeyboardInterrupt:
        fault = "the wait for it was interrupted"
    if fault:
        warn(f"notify: the webhook may not have the message, since {fault}. The sweep's results are not affected.")

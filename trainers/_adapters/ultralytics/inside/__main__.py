"""Carries out one order."""

import json
import sys
import traceback
from importlib import import_module

from trainers._adapters.ultralytics.inside.events import Events
from trainers._adapters.ultralytics.inside.sandbox import confine

_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")


def main() -> None:
    events, order = Events(), json.load(sys.stdin)
    try:
        confine()
        import_module(f"{__package__}.{order['task']}").carry_out(order, events)
    except Exception as error:
        if order["task"] == "train" and any(words in str(error) for words in _OUT_OF_MEMORY):
            events.end("oom")
        events.end("failed", traceback=traceback.format_exc())


if __name__ == "__main__":
    main()

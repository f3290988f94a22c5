"""Makes Ctrl-C, SIGTERM and a closed terminal stop a sweep in the same orderly way."""

import math
import signal
import time

# `timeout` and batch schedulers signal more than once, which must not cut the clean-up short.
_GRACE_S = 10


def raise_on_signals() -> None:
    """Call again after `ray.init`, which installs a handler of its own."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _GRACE_S:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, interrupt)

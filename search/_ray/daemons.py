"""Chooses the daemons of a private Ray instance. Ray has no settings for this, so its private functions are patched."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

from search._ray.spares import spare_variables, with_spares

_AGENT_FLAG = "--dashboard_agent_command"
# The shell drops the flags that the raylet adds. Without `exec`, the raylet would kill it and then wait for `cat`.
_STAND_IN = '/bin/sh -c "exec cat"'
_NO_PORT = -1


@contextmanager
def only_needed_daemons() -> Iterator[None]:
    """While this is open, `ray.init` starts only its control store, the raylet and the runtime environments' agent.

    Each of the others takes seconds to start. The dashboard's API server also queries the cloud providers' metadata
    addresses, even when usage statistics are off, and the dashboard's agent opens ports and polls the GPUs. The
    autoscaler has nothing to scale, and the log monitor forwards output that we do not show.
    """
    from ray._private import services

    os.environ |= {
        # The raylet then holds its agents' standard input open, so that they notice its end at once.
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        # Ray would start an idle process for each core, and end it unused when a trial reserves that core.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        **spare_variables(),
    }
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.node.Node.start_log_monitor"),
        mock.patch.object(services, "ConsolePopen", partial(_start_daemon, services.ConsolePopen)),
    ):
        yield


def _start_daemon(popen: Callable[..., object], command: list[str], **options: Any) -> object:
    """Starts a daemon outside our process group, which `timeout` and a closed terminal signal as a whole.

    Ray kills a driver at once if its object store ends first. The kernel still ends the daemons when the driver dies.
    """
    return popen([*map(with_spares, _without_dashboard_agent(command))], start_new_session=True, **options)


def _without_dashboard_agent(command: list[str]) -> list[str]:
    """Returns the raylet's command with a stand-in for the dashboard's agent, and any other command as it is.

    A raylet waits for its agent to name its ports, and ends when the agent does. So we record that there are no ports,
    and the stand-in only waits for the end of its input.
    """
    flags = dict(argument.partition("=")[::2] for argument in command)
    if _AGENT_FLAG not in flags:
        return command
    core = import_module("ray._raylet")  # Its type stubs lack these names.
    ports = core.METRICS_AGENT_PORT_NAME, core.METRICS_EXPORT_PORT_NAME, core.DASHBOARD_AGENT_LISTEN_PORT_NAME
    for port in ports:
        core.persist_port(flags["--session_dir"], flags["--node_id"], port, _NO_PORT)
    return [f"{_AGENT_FLAG}={_STAND_IN}" if each.startswith(_AGENT_FLAG) else each for each in command]

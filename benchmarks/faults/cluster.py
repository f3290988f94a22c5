"""Starts a Ray head without CPUs and two worker nodes with one each, so that a two-rank trial spans both."""

import sys
from pathlib import Path

import psutil

from benchmarks.faults.machines import CHECKOUT, Daemon, Machine, Network, title
from benchmarks.faults.ray_node import await_ray, new_credentials, start_ray
from benchmarks.faults.waiting import Stuck

HEALTH_CHECKS = {"initial_delay_ms": 1000, "period_ms": 1000, "timeout_ms": 2000, "failure_threshold": 3}
"""These are tighter than Ray's defaults, which take most of a minute to declare a silent node dead."""
_PORT = 6379
_VOLUME_MIB = 64
# This script is `ray start` without the API server, which would query the cloud providers' metadata addresses.
_RAY_START = """\
import ray._private.node, ray.scripts.scripts
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.scripts.scripts.start()
"""
_VISIBLE = """\
import importlib.util, os, sys
code = [spec.origin for spec in map(importlib.util.find_spec, ["search", "trainers"]) if spec and spec.origin]
print(*code, *filter(os.path.exists, sys.argv[1:]))
"""
_RAYS_OWN = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")


class Cluster:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.environment = new_credentials()
        self.head = network.boot("head", [CHECKOUT])
        self.volume = self.head.add_volume("volume", _VOLUME_MIB)
        """The path at which this process sees the head's /tmp/volume."""
        self.address = f"{self.head.address}:{_PORT}"
        await_ray(self._start(self.head, "--head", f"--port={_PORT}", "--num-cpus=0", "--include-dashboard=false"))
        self.workers: list[Machine] = []
        self.add_workers(2)

    def add_workers(self, count: int) -> None:
        workers = [self._network.boot("worker") for _ in range(count)]
        self.workers += workers
        for daemon in [self._start(worker, f"--address={self.address}", "--num-cpus=1") for worker in workers]:
            await_ray(daemon)

    def check_isolation(self, *paths: object) -> None:
        """Raises if a worker can import the product or see one of `paths`, or if a machine has a route out."""
        for worker in self.workers:
            if seen := worker.call(sys.executable, "-c", _VISIBLE, CHECKOUT / "search", self.head.disk, *paths).strip():
                raise Stuck(f"{worker.name} can see {seen}. Install yolosweep as editable, or not at all")
        for machine in (self.head, *self.workers):
            if len(routes := machine.call("ip", "route").splitlines()) != 1:
                raise Stuck(f"{machine.name} has routes beyond its subnet: {routes}")

    def ranks(self) -> list[tuple[Machine, psutil.Process]]:
        return [
            (worker, process)
            for worker in self.workers
            for process in worker.processes()
            if title(process).startswith("ray::Worker")
        ]

    def leftovers(self) -> list[str]:
        """Returns the processes on the cluster that are not Ray's own."""
        return [
            f"{machine.name}: {text[:100]}"
            for machine in (self.head, *self.workers)
            for text in map(title, machine.processes())
            if text and not _is_rays_own(text)
        ]

    def _start(self, machine: Machine, *options: str) -> Daemon:
        checks = {f"RAY_health_check_{name}": str(value) for name, value in HEALTH_CHECKS.items()}
        return start_ray(machine, [sys.executable, "-c", _RAY_START], self.environment | checks, *options)


def _is_rays_own(text: str) -> bool:
    programs = map(Path, text.split()[:3])
    # `ray start --head` also starts the server of Ray Client, wherever grpcio is installed.
    is_daemon = any(module in text for module in ("ray.scripts.scripts", "ray.util.client.server"))
    return is_daemon or text.startswith(_RAYS_OWN) or any("ray" in p.parts[:-1] for p in programs)

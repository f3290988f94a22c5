"""One rank as a Ray actor. It stays warm for the next trial of the same size."""

import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil
import ray

from search._ray.courier import Courier
from trainers._contract import Alive, Evaluated, Report, Scope, TrialSpec
from trainers._data.staging import Manifest, bring
from trainers._files import cache_folder
from trainers._interface import Post, Trainer

if TYPE_CHECKING:
    from trainers._loop.ranks import Address


class Seat(NamedTuple):
    node: str
    card: str | None
    """Its entry in the node's CUDA_VISIBLE_DEVICES."""


class Rank:
    """PyTorch is imported inside the methods, so that only the ranks' own processes load it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._reports: Generator[Report, None, None] | None = None

    def seat(self) -> Seat:
        cards = ray.get_gpu_ids()
        return Seat(ray.get_runtime_context().get_node_id(), str(cards[0]) if cards else None)

    def stage(self, manifest: Manifest, courier: Courier) -> Iterator[Alive]:
        """Sees to it that this node has the very images that the driver has."""
        steps = bring(self._trainer.dataset, manifest, cache_folder("datasets"), _of_node("verified"), courier.fetch)
        while True:
            try:
                next(steps)
            except StopIteration as done:
                self._trainer = replace(self._trainer, dataset=done.value)
                return
            yield Alive()

    def prepare(self, seats: Sequence[Seat], rank: int) -> "Address | None":
        """Returns, on the first rank, the address at which all of them meet."""
        node, card = seats[rank]
        # Ray shows each actor only its own card, but NCCL needs to see the peers' for direct transfers.
        cards = sorted(seat.card for seat in seats if seat.node == node and seat.card)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        self._device = f"cuda:{cards.index(card)}" if card else "cpu"
        self._post = Post(tuple(cards), _of_node("trials"))
        if self._trainer.abilities.outside:
            return None
        from trainers._loop.ranks import Listener

        if all(seat.node == node for seat in seats):
            return None if rank else _scratch(str(ray.get_runtime_context().get_actor_id()))
        host = ray.util.get_node_ip_address()
        # Gloo would use the address of the host's name, which is loopback on many machines.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if rank:
            return None
        self._listener = Listener(host)
        return self._listener.address

    def join(self, address: "Address", rank: int, size: int, timeout_s: float) -> None:
        import torch

        from trainers._loop.ranks import Group

        group = Group.join(address, rank, size, torch.device(self._device), timeout_s=timeout_s)
        self._post = replace(self._post, group=group)

    def begin(self, spec: TrialSpec, checkpoint: Sequence[bytes]) -> None:
        """`checkpoint` holds one, or none."""
        self.stop()
        self._reports = self._trainer.train(spec, self._post, *checkpoint)

    def begin_profile(self, spec: TrialSpec, scope: Scope) -> None:
        self.stop()
        self._reports = self._trainer.profile(spec, self._post, scope)

    def advance(self) -> Iterator[Report]:
        """Streams reports up to the next evaluation. Only there does training wait for the driver."""
        assert self._reports
        for report in self._reports:
            yield report
            if isinstance(report, Evaluated):
                return

    def stop(self) -> None:
        if self._reports:
            self._reports.close()
        self._reports = None


def _of_node(name: str) -> Path:
    context = ray.get_runtime_context()
    return _scratch(f"{name}-{context.get_job_id()}-{context.get_node_id()[:16]}")


def _scratch(name: str) -> Path:
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), f"yolosweep-{name}")

"""One rank as a Ray actor. It stays warm for the next trial of the same size."""

import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ray

from trainers._contract import Evaluated, Project, Report, TrialSpec

if TYPE_CHECKING:
    from trainers._loop.ranks import Address, Group


class Seat(NamedTuple):
    node: str
    card: str | None
    """Its entry in the node's CUDA_VISIBLE_DEVICES."""


class Rank:
    """PyTorch is imported inside the methods, so that only the ranks' own processes load it."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._group: Group | None = None
        self._reports: Generator[Report, None, None] | None = None

    def seat(self) -> Seat:
        cards = ray.get_gpu_ids()
        return Seat(ray.get_runtime_context().get_node_id(), str(cards[0]) if cards else None)

    def prepare(self, seats: Sequence[Seat], rank: int) -> "Address | None":
        """Returns, on the first rank, the address at which all of them meet."""
        node, card = seats[rank]
        # Ray shows each actor only its own card, but NCCL needs to see the peers' for direct transfers.
        cards = sorted(seat.card for seat in seats if seat.node == node and seat.card)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        self._device = f"cuda:{cards.index(card)}" if card else "cpu"
        from trainers._loop.ranks import Listener

        if rank:
            return None
        if all(seat.node == node for seat in seats):
            context = ray.get_runtime_context()
            return Path(context.get_temp_dir(), context.get_session_name(), f"yolosweep-{context.get_actor_id()}")
        self._listener = Listener(ray.util.get_node_ip_address())
        return self._listener.address

    def join(self, address: "Address", rank: int, size: int) -> None:
        import torch

        from trainers._loop.ranks import Group

        self._group = Group.join(address, rank, size, torch.device(self._device))

    def begin(self, spec: TrialSpec) -> None:
        from trainers._loop.trial import train

        assert self._group
        self.stop()
        self._reports = train(self._project, spec, self._group)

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

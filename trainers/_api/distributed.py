"""The process group of a trial's ranks: a thin wrapper of `torch.distributed`, for both NCCL and gloo."""

import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The timeout lets the first rank score a large validation set while the others wait.
_TIMEOUT_S = 900
# The test tensor is large enough to be sent the way a gradient is, and not the way a small message is.
_CHECKED_VALUES = 2**20


Address = Path | tuple[str, int]
"""Where the ranks rendezvous: on one machine a file that does not exist yet, and else a `Listener`'s address."""


class Listener:
    """A rendezvous server for ranks on several machines. It listens only on `host`, while the object lives."""

    def __init__(self, host: str) -> None:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = (host, listener.getsockname()[1])
        self._store = dist.TCPStore(
            *self.address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


@dataclass(frozen=True)
class Group:
    """One rank's handle on the process group."""

    rank: int
    size: int
    device: torch.device
    backend: str

    @classmethod
    def join(
        cls,
        address: Address,
        rank: int,
        size: int,
        device: torch.device,
        backend: str | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> "Group":
        """Joins the group, and blocks until all ranks have joined. Ranks that share a GPU must ask for gloo."""
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        timeout = timedelta(seconds=timeout_s)
        store: dist.Store
        if isinstance(address, Path):
            store = dist.FileStore(str(address), size)
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        else:
            store = dist.TCPStore(*address, timeout=timeout)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        # An all-reduce that overlaps with the backward pass must not queue behind that pass's kernels.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        return cls(rank, size, device, backend)

    def leave(self) -> None:
        dist.destroy_process_group()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor with its sum over the ranks."""
        dist.all_reduce(tensor)

    def start_all_reduce(self, tensor: torch.Tensor) -> dist.Work:
        """Begins `all_reduce`, on a GPU after the current stream's work. Leave the tensor alone until `wait`."""
        work: dist.Work = dist.all_reduce(tensor, async_op=True)
        return work

    def check_all_reduce(self) -> None:
        """Raises unless a test all-reduce gives the right sums. Small integers add up exactly in any order."""
        pattern = torch.arange(_CHECKED_VALUES).remainder(251).float()
        values = (pattern * (self.rank + 1)).to(self.device)
        self.all_reduce(values)
        if wrong := int((values.cpu() != pattern * (self.size * (self.size + 1) // 2)).sum()):
            raise ArithmeticError(f"{wrong:,} of {_CHECKED_VALUES:,} sums are wrong")

    def all_gather(self, value: T) -> list[T]:
        """Returns the values of all ranks, in rank order, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def seed(self, seed: int) -> None:
        """Seeds only this rank's device, which is far cheaper than `torch.manual_seed`."""
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

"""Gives each kind of work its own CUDA stream, and waits for one."""

from functools import cache

import torch


@cache
def stream_for(purpose: str, device: torch.device, *, urgent: bool = False) -> torch.cuda.Stream:
    """Returns the same stream for the same arguments. The kernels of an `urgent` one overtake those queued in others.

    PyTorch hands out 32 streams in turn. New ones for each trial would soon be those of NCCL, or of another purpose.
    """
    return torch.cuda.Stream(device, priority=-1 if urgent else 0)


def sleep_until_done(device: torch.device) -> None:
    """Waits for the work that is queued on the current stream. `Stream.synchronize` would keep a core busy."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()

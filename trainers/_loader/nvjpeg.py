"""Calls NVIDIA's nvJPEG library, which drives the GPU's hardware JPEG decoder.

torchvision wraps it too, but makes a tensor for each image, which costs a third of the speed.
"""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import byref, c_void_p
from functools import cache
from importlib import metadata

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainers._loader.augment import Integers
from trainers._monitor.streams import sleep_until_done

# These are from nvjpeg.h.
_HARDWARE_BACKEND, _ALLOCATOR_FAILURE = 3, 5
_OUTPUT_FORMATS = {1: 2, 3: 3}
"""By the number of channels: one plane of grey, or three of red, green and blue."""
_IMAGE = np.dtype([("planes", np.uintp, 4), ("pitches", np.uintp, 4)])

_decoding = threading.Lock()


class NvjpegError(RuntimeError):
    pass


def decode(files: Sequence[NDArray[np.uint8]], target: Tensor, places: Integers, channels: int) -> None:
    """Decodes baseline JPEGs into `target`, as channels × height × width, and waits for that.

    `places` has each image's offset there, and the width and height that its file gives.
    """
    starts, widths, heights = places.T[..., None]
    images = np.zeros(len(files), _IMAGE)
    images["planes"][:, :channels] = target.data_ptr() + starts + np.arange(channels) * widths * heights
    images["pitches"][:, :channels] = widths
    addresses = np.array([file.ctypes.data for file in files], np.uintp)
    lengths = np.array([len(file) for file in files], np.uintp)
    stream = c_void_p(torch.cuda.current_stream(target.device).cuda_stream)
    # `target` may be memory that the stream's queued kernels still read, and nvJPEG writes without waiting for them.
    sleep_until_done(target.device)
    with _decoding:
        decoder = _decoder()
        _call("nvjpegDecodeBatchedInitialize", *decoder, len(files), 1, _OUTPUT_FORMATS[channels])
        try:
            _call("nvjpegDecodeBatched", *decoder, addresses.ctypes, lengths.ctypes, images.ctypes, stream)
        except RuntimeError:
            torch.cuda.synchronize(target.device)  # Its own streams may still be writing the earlier images.
            raise
        sleep_until_done(target.device)


@cache
def _decoder() -> tuple[c_void_p, c_void_p]:
    """Returns a handle and a state on the process's GPU. More would not fit into the GPU's hardware queues."""
    handle, state = c_void_p(), c_void_p()
    _call("nvjpegCreateEx", _HARDWARE_BACKEND, None, None, 0, byref(handle))
    _call("nvjpegJpegStateCreate", handle, byref(state))
    return handle, state


def _call(name: str, *arguments: object) -> None:
    if (status := getattr(_library(), name)(*arguments)) == _ALLOCATOR_FAILURE:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {name}")
    if status:
        raise NvjpegError(f"{name} returned status {status}")


@cache
def _library() -> ctypes.CDLL:
    """It holds its own CUDA runtime, so the build for CUDA 12 also works beside a PyTorch for CUDA 13."""
    package = metadata.distribution("nvidia-nvjpeg-cu12")
    return ctypes.CDLL(str(package.locate_file("nvidia/nvjpeg/lib/libnvjpeg.so.12")))

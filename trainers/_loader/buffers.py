"""Makes and fills the loader's buffers on the device."""

import numpy as np
import torch
from torch import Tensor

# Buffers of pixels are multiples of this size, so that they are reused. Other sizes would fragment the GPU's memory.
STEP_BYTES = 2**25


def pixel_buffer(least_bytes: int, device: torch.device) -> Tensor:
    return torch.empty(-(-least_bytes // STEP_BYTES) * STEP_BYTES, dtype=torch.uint8, device=device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

"""The cards that CUDA shows to this process."""

import torch


def card_uuid(device: torch.device | int) -> str:
    """Spelled as NVML and CUDA_VISIBLE_DEVICES spell it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def visible_cards() -> dict[str, str]:
    """Each card's model by its UUID. Takes no memory on any of them."""
    if not torch.cuda.is_available():
        return {}
    torch.cuda.init()  # Until then, the count is PyTorch's guess from NVML and CUDA_VISIBLE_DEVICES.
    return {card_uuid(index): torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}


def free_bytes(device: torch.device) -> float:
    """What this process may still reserve."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device))

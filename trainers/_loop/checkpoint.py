"""The checkpoint format: a NumPy .npz of plain arrays, one of which holds JSON. Nothing in it is pickled."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainers._errors import bad_input

_FORMAT = 1
_VALUES = "values.json"


def pack(tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> bytes:
    arrays: dict[str, Any] = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    arrays[_VALUES] = np.frombuffer(json.dumps({"format": _FORMAT, **values}).encode(), np.uint8)
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    return content.getvalue()


def unpack(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        values = json.loads(arrays[_VALUES].tobytes())
        if values["format"] > _FORMAT:
            cause = f"has format {values['format']}, from a later version"
            raise bad_input("a checkpoint", None, cause, "Upgrade yolosweep")
        return {name: torch.from_numpy(arrays[name]) for name in arrays.files if name != _VALUES}, values

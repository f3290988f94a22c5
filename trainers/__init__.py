"""The trainers: each trains one configuration and reports on it. Nothing here is public.

Each package imports only those below it.

_backends    The trainers (native, Darknet, Ultralytics and any command) and their registry.
_export      Exports weights to ONNX, TorchScript and TensorRT, and measures their latency.
_engine      The native trainer's loop: the update, the optimizer, validation and profiles.
_evaluation  Detection, non-maximum suppression and mAP.
_loader      Makes training batches: the image cache and augmentation.
_model       The networks and their losses: that of a cfg, and Ultralytics' models.
_kernels     Triton kernels for the layers that only move memory, and for matching labels to anchors.
_ultralytics Ultralytics' training arguments and model files, without PyTorch.
_darknet     Reads and writes Darknet's cfgs, weights and logs, without PyTorch.
_monitor     Measures speed and memory, and asks NVML and CUDA about the GPUs.
_api         What the search and a trainer share: the `Trainer` class, its messages and schedules.
_datasets    Finds, reads and checks datasets, without PyTorch.
_io          Reads text files, YAML and paths, and words errors about them.
"""

import json
import os
import sys
from importlib.util import find_spec

# A trial's program gets the user's environment, which we and our libraries are about to change. So this notes the names
# in it, and the values that may be overwritten. The workers of our own Ray inherit the note, and a cluster's make one.
_RAYS = ("PYTHONBREAKPOINT", "SPT_NOENV", "_RJEM_MALLOC_CONF")
_OVERWRITTEN = (*_RAYS, "LD_LIBRARY_PATH", "LD_PRELOAD", "MLFLOW_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY")
_OVERWRITTEN_PREFIXES = ("DYLD_", "QT_QPA_")
_noted = {
    name: value if name in _OVERWRITTEN or name.startswith(_OVERWRITTEN_PREFIXES) else None
    for name, value in os.environ.items()
    if not (name in _RAYS and "RAY_RAYLET_PID" in os.environ)
}
os.environ.setdefault("YOLOSWEEP_USER_VARIABLES", json.dumps(_noted))

# CUDA streams share this many hardware queues, and work waits behind whatever is in its queue. With the default of 8,
# nvJPEG's 14 streams would wait for the queued updates. CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# Our processes use the OpenCV that is installed with yolosweep, even if the user has another. A cluster's node
# may have only our dependencies, and then uses its own.
if _opencv := find_spec("yolosweep_opencv"):
    sys.path[:0] = _opencv.submodule_search_locations or []

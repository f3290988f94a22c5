"""Exports weights to ONNX, TorchScript, TensorRT and TensorFlow, and measures their latency."""

import os

# ONNX Runtime reads this on import. Its `disable_telemetry_events()` would come too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

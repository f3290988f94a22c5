"""The export formats, and the packages that each needs. This module imports none of those packages by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from trainers._io.errors import InputError


class ExportError(Exception):
    """A format cannot be written or run. The message says why."""


@dataclass(frozen=True)
class Format:
    tolerance: float
    """The largest error that passes the check."""
    rounded: bool = False
    """Whether the format computes in less than fp32. If so, its typical error is checked and not its largest."""
    extra: str = ""
    """The extra of yolosweep that installs the format's packages."""


FORMATS = {
    "torchscript": Format(0.002),
    "onnx": Format(0.002, extra="onnx"),
    "onnx-fp16": Format(0.05, rounded=True, extra="onnx"),
    "onnx-int8": Format(0.3, rounded=True, extra="onnx"),
    "tensorrt": Format(0.05, rounded=True, extra="tensorrt"),
    "savedmodel": Format(0.002, extra="tensorflow"),
    "graphdef": Format(0.002, extra="tensorflow"),
}
_PACKAGES = {
    "": (),
    "onnx": ("onnx", "onnxruntime"),
    "tensorrt": ("onnx", "tensorrt"),
    "tensorflow": ("onnx", "onnx2tf", "tensorflow"),
}
_ONLY_IN_ITS_OWN_PROCESS = "onnx2tf"


def require(kind: str) -> None:
    """Raises unless the format's packages can be imported."""
    extra = FORMATS[kind].extra
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        verb = "is" if len(missing) == 1 else "are"
        raise ExportError(f"{' and '.join(missing)} {verb} not installed. Run: pip install 'yolosweep[{extra}]'")
    for name in _PACKAGES[extra]:
        try:
            if name != _ONLY_IN_ITS_OWN_PROCESS:
                import_module(name)
        except (ImportError, OSError) as error:
            remedy = f"Run: pip install --force-reinstall {name}"
            raise ExportError(f"{name} cannot be imported ({error}). {remedy}") from error


@contextmanager
def runtime_errors() -> Iterator[None]:
    """Turns any error of a runtime into `ExportError`. The runtimes' exceptions have no common base class."""
    try:
        yield
    except (ExportError, InputError):
        raise
    except Exception as error:
        raise ExportError(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}") from error

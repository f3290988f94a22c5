"""Predicts whether compiling saves more time than it takes.

One answer holds for all trials of a sweep, so that their timings are comparable.
"""

from collections.abc import Collection, Sequence
from statistics import fmean

from trainers._api.messages import Execution, Layout

# These are rough figures from an H100. On a slower GPU, compiling pays off sooner than they predict.
_COMPILE_S, _COMPILE_S_PER_CONVOLUTION = 30, 0.15
# Compiling the loss saves about the same in every pass. Benchmarking cuDNN's kernels saves more on larger maps.
_SAVED_S_PER_PASS, _SAVED_S_PER_ACTIVATION = 1e-3, 1.5e-12


def choose_execution(
    activations: Sequence[int], variants: int, layouts: Collection[Layout], trials: int, images: int
) -> Execution:
    """Chooses "compiled" or "graphed" for `trials` GPU trials of `images` images each.

    `activations` has the size of each convolution's output for one image. Each micro-batch size is compiled in so many
    `variants`. It never chooses "eager", because capturing graphs is so cheap that it always pays off.
    """
    versions = variants * min(trials, len({layout.micro_batch for layout in layouts}))
    # All of a trial's GPUs wait while it compiles.
    cost_s = versions * (_COMPILE_S + _COMPILE_S_PER_CONVOLUTION * len(activations)) * max(x.gpus for x in layouts)
    passes_per_image = fmean(1 / layout.micro_batch for layout in layouts)
    saved_s = trials * images * (passes_per_image * _SAVED_S_PER_PASS + sum(activations) * _SAVED_S_PER_ACTIVATION)
    return "compiled" if saved_s > cost_s else "graphed"

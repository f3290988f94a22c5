"""The optimizers. A new one subclasses `Optimizer`, is chosen here, and has an `OptimizerRule` in `_api/settings.py`.

They call PyTorch's functional optimizers, because its classes import the compiler, which takes seconds.
"""

from collections.abc import Sequence

from trainers._api.messages import TrialSpec
from trainers._engine.optim.adamw import AdamW
from trainers._engine.optim.base import Optimizer, Trainable
from trainers._engine.optim.muon import Muon
from trainers._engine.optim.timescales import timescales_at


def other_optimizer(spec: TrialSpec, trainables: Sequence[Trainable], precision: str) -> Optimizer | None:
    """Builds the optimizer that `spec` names, unless that is the recipe's. `precision` has "auto" resolved."""
    if (name := spec.settings.optimizer) in ("recipe", "sgd"):
        return None
    device, timescales = (
        trainables[0].parameter.device,
        timescales_at(name, spec.layout.global_batch, spec.schedule.images),
    )
    return Muon(trainables, timescales, device, precision) if name == "muon" else AdamW(trainables, timescales, device)

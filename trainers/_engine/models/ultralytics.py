"""An Ultralytics detection model, trained as its training arguments say."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from trainers._api.messages import TrialSpec
from trainers._engine.models.base import Model, Step
from trainers._engine.optim.base import Optimizer, Trainable
from trainers._engine.optim.clipped import ClippedAdamW, ClippedSgd, MuSgd
from trainers._engine.optim.ema import Average, RampedEma
from trainers._evaluation.detection import Forward
from trainers._evaluation.trained_pt import forward_of_heads, inference_of
from trainers._model.anchor_free_loss import AnchorFreeLoss
from trainers._model.assigner import match_all_pairs, match_in_kernel
from trainers._model.ultralytics_network import Heads, build, save
from trainers._ultralytics.arguments import LOSS_PARTS, SHOWN, frozen_modules
from trainers._ultralytics.offline import keep_offline
from trainers._ultralytics.project import UltralyticsProject
from trainers._ultralytics.schedule import EpochSchedule, passes_per_step

_OPTIMIZERS = {"SGD": ClippedSgd, "MuSGD": MuSgd, "AdamW": ClippedAdamW}
_CLASS_BRANCHES = ("cv3", "one2one_cv3")
_MUSGD_CLASS_RATE = 3


class UltralyticsModel(Model):
    network: Heads
    loss: AnchorFreeLoss
    loss_parts = LOSS_PARTS
    first_loss_scale = 2.0**16

    def __init__(self, project: UltralyticsProject, spec: TrialSpec, device: torch.device) -> None:
        keep_offline()
        split, classes, arguments = project.dataset.train, project.dataset.classes, project.arguments_of(spec)
        self._spec, self._arguments, self._schedule = spec, arguments, EpochSchedule.of(arguments, len(split))
        self._ramp = min(self._schedule.warmup, project.longest_ramp(spec))
        self._saved_arguments = arguments | {"data": project.data}
        if not spec.settings.is_portable:
            self._saved_arguments |= {"optimizer": spec.settings.optimizer, "lr0": spec.learning_rate}
        network = build(project.model, project.weights, classes, arguments)
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        counts = np.bincount(split.boxes[:, 0].astype(int), minlength=len(classes))
        self.loss = AnchorFreeLoss(network, project.input, arguments, counts, device)
        self.inference = inference_of(network, arguments)

        layers, frozen = network.detector.model, frozen_modules(arguments)
        self._frozen = nn.ModuleList(
            [layers[-1].dfl, *(each for name, each in layers.named_modules() if name in frozen)]
        )
        network.requires_grad_(True)
        self._frozen.requires_grad_(False)
        self.train_mode()
        self.norms = [each for each in network.modules() if isinstance(each, nn.BatchNorm2d) and each.training]
        for norm in self.norms:
            norm.num_batches_tracked = None  # Nothing reads it, and it costs a kernel per pass.
        # A head's last convolutions are the only ones with a bias.
        last = {each.weight for each in layers[-1].modules() if isinstance(each, nn.Conv2d) and each.bias is not None}
        self.trainables = [
            Trainable(parameter, index, 1, parameter.ndim == 4, parameter in last, is_bias=name.endswith("bias"))
            for index, layer in enumerate(layers)
            for name, parameter in layer.named_parameters()
            if parameter.requires_grad
        ]

    @property
    def arguments(self) -> dict[str, str]:
        """With another optimizer than the recipe's, no argument says what the rate is."""
        shown = SHOWN if self._spec.settings.is_portable else ("batch", "nbs", "epochs")
        return {key: str(self._arguments[key]) for key in shown}

    def use_kernels(self, wanted: bool) -> None:
        self.loss.match = match_in_kernel if wanted else match_all_pairs

    def recipe_optimizer(self, precision: str) -> Optimizer:
        kind, head = _OPTIMIZERS[self._arguments["optimizer"]], self.network.detector.model[-1]
        faster = {each for name, each in head.named_parameters() if name.partition(".")[0] in _CLASS_BRANCHES}
        trainables = [
            replace(each, lr_multiplier=_MUSGD_CLASS_RATE) if kind is MuSgd and each.parameter in faster else each
            for each in self.trainables
        ]
        return kind(trainables, self._arguments, self._spec.learning_rate, precision)

    def average_of(self, parameters: Sequence[nn.Parameter]) -> Average:
        return RampedEma(parameters)

    def begin_batch(self, images_seen: int) -> list[Step]:
        schedule, spec, layout = self._schedule, self._spec, self._spec.layout
        self.loss.many_share.fill_(schedule.many_share(images_seen))
        passes = [layout.subdivisions]
        if spec.settings.is_portable:
            passes = passes_per_step(images_seen, self._ramp, layout.subdivisions)
        # A step has the rate of the moment at which its last pass begins.
        moments = (images_seen + (done - 1) * layout.gpus * layout.micro_batch for done in accumulate(passes))
        return [
            Step(count, spec.learning_rate * schedule.rate_share(moment), schedule.warmth(moment))
            for count, moment in zip(passes, moments, strict=True)
        ]

    def train_mode(self) -> None:
        self.network.train()
        for each in self._frozen.modules():
            if isinstance(each, nn.BatchNorm2d):
                each.eval()

    def forward(self) -> Forward:
        return forward_of_heads(self.network, self._arguments)

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.network.detector.state_dict(keep_vars=True))

    def weights(self, images_seen: int) -> bytes:
        return save(self.network, self._saved_arguments)

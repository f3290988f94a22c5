"""What the training loop asks of a model: its network and loss, and how its recipe updates and stores it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from trainers._darknet.architecture import Shape
from trainers._engine.optim.base import Optimizer, Trainable
from trainers._engine.optim.ema import Average
from trainers._evaluation.detection import Forward
from trainers._evaluation.inference import Inference

Loss = Callable[[Sequence[Tensor], Tensor, Shape], tuple[list[Tensor], Tensor]]
"""Maps a network's outputs, the truths and the input size to each output's gradient and the terms to log.

Both are sums over the images. It must have fixed shapes and never wait for the device, so that a graph can hold it.
"""


class Step(NamedTuple):
    """One step of the optimizer."""

    passes: int
    """The micro-batches whose gradients each rank accumulates for it."""
    learning_rate: float
    warmth: float = 1
    """The share of the warm-up that is over."""


class Model(ABC):
    """One rank's copy of the model, on its device and with its starting weights."""

    network: nn.Module
    """Maps images in 0..1, and the last layer that gets no gradient, to a list of outputs in fp32."""
    loss: Loss
    loss_parts: tuple[str, ...] = ()
    """The names of the loss's terms, if it logs more than one."""
    first_loss_scale: float
    trainables: list[Trainable]
    norms: list[nn.BatchNorm2d]
    """The batch-norm layers that are not frozen."""
    inference: Inference

    @property
    def arguments(self) -> dict[str, str]:
        """The trial's main settings in the words of the user's own program, if those differ from ours."""
        return {}

    def use_kernels(self, wanted: bool) -> None:  # noqa: B027
        """Says whether the loss may use Triton kernels."""

    @abstractmethod
    def recipe_optimizer(self, precision: str) -> Optimizer: ...

    @abstractmethod
    def average_of(self, parameters: Sequence[nn.Parameter]) -> Average: ...

    @abstractmethod
    def begin_batch(self, images_seen: int) -> list[Step]:
        """Prepares the loss for the global batch that starts at `images_seen`, and returns the steps to make on it."""

    def stopped_at(self, images: int) -> int:
        """Returns the last layer that gets no gradient once `images` images have been seen, or -1 if all get one."""
        return -1

    @abstractmethod
    def train_mode(self) -> None: ...

    @abstractmethod
    def forward(self) -> Forward:
        """Returns the network as a detector. This puts it into evaluation mode."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Returns the live parameters and statistics, by their names in a checkpoint."""

    @abstractmethod
    def weights(self, images_seen: int) -> bytes:
        """Returns the network as the weights file that users get."""

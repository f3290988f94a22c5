"""The `Trainer` interface, which is all that the search knows of a trainer. Nothing here needs PyTorch.

The driver builds a `Trainer` from the sweep file and plans the search with it. It then pickles the trainer to the
workers, which call `train`, `profile` or `score`. When the search has a winner, `recipe_of` and `train_command` tell
the user how to train it in full. The implementations are in `trainers._backends`.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from trainers._api.messages import Baseline, Device, Execution, Fork, Layout, Report, Scope, TrialSpec
from trainers._api.params import Tunable, Value
from trainers._api.schedule import Schedule
from trainers._api.settings import RULES, Optimizer, Settings
from trainers._datasets.dataset import Dataset

if TYPE_CHECKING:
    from trainers._api.distributed import Group

# Batch norm's running statistics count as settled after this many time constants. That leaves a thousandth of their
# initial values, whose variance may be a hundred times the true one.
_SETTLING_TIMES = 7

START_WEIGHTS = "start.weights"
"""The name of the result file that holds `Trainer.start_weights`."""


class ProgramError(RuntimeError):
    """The user's own program has failed. The message says all, so our traceback would only hide it."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a trainer can do and which files it writes. A sweep stores these fields under the key `abilities`.

    The defaults describe the native trainer, and fill in any field that a stored sweep lacks.
    """

    devices: Sequence[Device] = ("cuda", "cpu")
    outside: bool = False
    """True for an external trainer: a separate program, which the first rank runs on all of a trial's GPUs.

    Those GPUs must be on one machine.
    """
    program: str = "Darknet"
    """The name of the program that `Trainer.train_command` runs."""
    recipe_file: str = "best.cfg"
    weights_file: str = "best.weights"
    darknet_files: bool = True
    """True if the recipe and weights files are in Darknet's formats, and False for Ultralytics'."""
    has_model: bool = True
    """False if the program keeps its data and weights to itself, and reports metrics under names of its own."""
    revision: int = 1
    """The version of the rules by which an external trainer's trials are set up and scored.

    A sweep keeps the revision that it began with, so that all its trials can be compared.
    """

    @property
    def trains_the_winner(self) -> bool:
        """True if `yolosweep train` can repeat the winner in full. Otherwise only the program's own command can."""
        return self.has_model and not (self.outside and self.darknet_files)

    @property
    def program_key(self) -> str:
        """The word before `_command` and `_caveats` in result.json."""
        return self.program.lower().split()[-1]

    @property
    def weights_suffix(self) -> str:
        return Path(self.weights_file).suffix


@dataclass(frozen=True)
class WorkerContext:
    """What a worker process provides to the trainer that runs in it."""

    gpus: tuple[str, ...]
    """The trial's GPUs on this machine, as entries of CUDA_VISIBLE_DEVICES. It is empty on the CPU."""
    scratch: Path
    """A scratch folder that the workers of one run share on this machine. It may not exist yet."""
    group: "Group | None" = None
    """The process group of the trial's ranks. None for an external trainer, which starts its own ranks."""
    checkpoint_wanted: threading.Event = field(default_factory=threading.Event)
    """Set when the sweep is interrupted. The trial then reports its newest checkpoint, if any, and `Paused`."""


@dataclass(frozen=True, kw_only=True)
class WinnerConfig:
    """The settings of the winning trial, from which a trainer writes the recipe and command for a full training.

    A full training has `settings.length_factor` times the recipe's length.
    """

    layout: Layout
    learning_rate: float
    settings: Settings
    origin: str
    """A clause that names the trial, such as "as in trial 7 on 2 GPUs", for the recipe file's opening comment."""
    device: Device
    cpus: int
    """The CPU cores per rank."""
    seed: int
    output: Path | None = None
    """A folder for the files of this winner's full training, for a program that keeps its own."""

    def assert_portable(self) -> None:
        assert self.settings.is_portable, f"a rate for {self.settings.optimizer} is wrong for the recipe's optimizer"


@dataclass(frozen=True)
class TrainCommand:
    command: str
    """A shell command that trains the winner in full."""
    caveats: list[str]
    """Sentences that say how the command's training differs from what the trials measured."""


@dataclass(frozen=True, kw_only=True)
class Trainer(ABC):
    """The user's recipe and dataset, read and checked, with the methods that train them.

    The recipe is the user's training configuration: a Darknet cfg, or Ultralytics' arguments. A trainer is pickled to
    the workers, so all its fields must be picklable.
    """

    capabilities: Capabilities
    dataset: Dataset
    schedule: Schedule
    """The schedule of the recipe at its full length."""
    evaluations: int
    """The number of evaluations that count towards the predicted time of a full training."""
    text: str
    """The text of the recipe, in the format of `capabilities.recipe_file`."""
    fingerprints: dict[str, str]
    """Hashes or versions of the other inputs, such as the starting weights. Resuming checks them for changes."""
    warnings: tuple[str, ...]
    description: tuple[tuple[str, str], ...]
    """The headings and texts with which `yolosweep check` describes the recipe."""
    caveats: tuple[str, ...] = ()
    """Sentences that qualify every result of this trainer."""
    epoch: int | None = None
    """The images per epoch, if the trainer can train only whole epochs."""
    evaluation_period: int | None = None
    """The images between two evaluations, if the trainer ignores `TrialSpec.evaluate_at` for its own period."""
    batch_norm_momentum: float | None = None
    """Batch norm's momentum per forward pass, if the trainer's scores use the running statistics."""
    read_as: Fork | None = None
    """The fork of Darknet that the user runs the recipe with today. None if the recipe is not a cfg."""
    gradient_bytes: int | None = None
    """The bytes that the ranks all-reduce per update, if known. It predicts the speed on more GPUs."""
    recipe_optimizer: str = "sgd"
    """The name of the recipe's own optimizer, in lower case."""
    other_optimizers: tuple[Optimizer, ...] = ()
    """The optimizers that a trial may use in place of the recipe's."""
    has_linear_warmup: bool = False
    """True if a trial may replace the recipe's warm-up by a linear one, with `Settings.warmup_updates`."""

    @property
    def splits_exactly(self) -> bool:
        """True if more GPUs with the same micro-batch compute the very same updates.

        They do not under Ultralytics' arguments, whose warm-up steps after fewer passes than the subdivisions.
        """
        return not (self.capabilities.outside or self.epoch)

    @property
    def lacks_head_biases(self) -> bool:
        """True if `Settings.head_prior` would change how training starts."""
        return False

    @abstractmethod
    def baseline(self, gpus: int) -> Baseline:
        """Returns the layout and learning rate that the unchanged recipe has on `gpus` GPUs."""

    @abstractmethod
    def train(
        self, spec: TrialSpec, context: WorkerContext, checkpoint: bytes | None = None
    ) -> Generator[Report, None, None]:
        """Runs one trial and yields its reports, from `Started` to `Finished`, `Diverged` or `Paused`.

        Raises `OutOfMemory` if the layout does not fit. Closing the generator stops the trial. To resume, pass the
        content of a `Checkpoint` that the same trial reported earlier.
        """

    @abstractmethod
    def profile(self, spec: TrialSpec, context: WorkerContext, scope: Scope) -> Generator[Report, None, None]:
        """Measures a layout's speed and memory. Yields `Started` and then `Profiled`, or raises `OutOfMemory`."""

    @abstractmethod
    def read_trained(self, path: Path) -> bytes:
        """Returns the content of a weights file that the user has trained, for `score`. It needs no GPU.

        Raises `InputError` unless the file holds the whole of the recipe's network, for the dataset's classes.
        """

    @abstractmethod
    def score(self, spec: TrialSpec, context: WorkerContext, weights: bytes) -> Generator[Report, None, None]:
        """Scores trained weights on the validation split, as a trial of `spec` is scored, but on a single rank.

        Batch norm uses the file's statistics. Yields `Heartbeat`s and last an `Evaluated` at 0 images, or raises
        `OutOfMemory`.
        """

    @abstractmethod
    def detect(self, weights: Path, paths: Sequence[str]) -> list[np.ndarray]:
        """Runs a finished trial's weights on the CPU, and returns an array of detections for each image.

        A row holds the centre x, centre y, width and height as fractions of the image, then the score and the class.
        """

    @abstractmethod
    def recipe_of(self, winner: WinnerConfig) -> str:
        """Returns the recipe's text, edited to train the winner in full. Its settings must be portable."""

    @abstractmethod
    def train_command(self, winner: WinnerConfig, folder: Path, devices: Sequence[int] | None) -> TrainCommand:
        """Returns the command that trains the winner in full. Its settings must be portable.

        `folder` holds the winner's recipe file and any `start_weights`. `devices` are the sweep's GPUs, as nvidia-smi
        numbers them.
        """

    @abstractmethod
    def changes_from(self, text: str) -> Iterator[str]:
        """Yields a message, with file and line, for each difference between the recipe and its earlier `text`."""

    @abstractmethod
    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        """Describes a param of the recipe. Raises `BadParam` if it is unknown, or if no trial would honour it.

        `beside` names the params that are set together with this one, apart from the searched ones.
        """

    @abstractmethod
    def with_params(self, params: Mapping[str, Value]) -> Self:
        """Returns the trainer of the recipe with these values, as if the user had written them into it.

        The driver calls it, for each trial. Raises `BadParam` for a value that would be ignored or refused.
        """

    def model_fingerprint(self, cfg: str) -> str:
        """Identifies the model that a value of the param `cfg` names. Raises `BadParam` if it cannot be read."""
        return ""

    def ignores(self, name: str, settings: Settings) -> bool:
        """True if a param has no effect with these settings, as the recipe's warm-up has none beside a linear one."""
        return False

    def continuing(self, fingerprints: Mapping[str, str], revision: int) -> Self:
        """Returns a copy that trains by an existing sweep's rules, so that old and new trials can be compared.

        `fingerprints` and `revision` (see `Capabilities.revision`) are those that the sweep stored when it began.
        """
        return replace(self, capabilities=replace(self.capabilities, revision=revision))

    def start_weights(self, winner: WinnerConfig) -> bytes | None:
        """Returns the weights file that `train_command` starts from, or None if the winner had no head prior."""
        return None

    def start_weights_path(self, folder: Path) -> Path:
        """Returns where `train_command` expects `start_weights`. That is never the user's own weights file."""
        return folder / START_WEIGHTS

    def write_extra_files(self, folder: Path) -> None:  # noqa: B027
        """Writes into `folder` any files that `train_command` needs besides the recipe and `start_weights`."""

    def rank_limit(self, device: Device) -> tuple[int, str] | None:
        """Returns the most ranks that one trial may have and a clause that says why, or None for no limit."""
        return None

    def refusal(self, layout: Layout) -> str | None:
        """Returns a clause that says why the trainer cannot train `layout`, or None if it can."""
        return None

    def execution(self, layouts: Collection[Layout], trials: int, images: float) -> Execution:
        """Returns the execution mode that is fastest on GPUs once its start-up cost is counted.

        The sweep will run `trials` trials of `images` images each. `images` may be infinite.
        """
        return "eager"

    @property
    def settling_passes(self) -> int:
        """The forward passes that batch norm's running statistics need to forget their initial values.

        A score after fewer passes may be far too low. It is 0 for a trainer that does not score with those statistics.
        """
        momentum = self.batch_norm_momentum
        return round(_SETTLING_TIMES / momentum) if momentum else 0

    def passes(self, layout: Layout, images: int) -> int:
        """Returns the forward passes that each rank makes in `images` images. An epoch's last batch may be short."""
        batch = layout.gpus * layout.micro_batch
        if not self.epoch:
            return math.ceil(images / batch)
        epochs, rest = divmod(images, self.epoch)
        return epochs * math.ceil(self.epoch / batch) + math.ceil(rest / batch)

    def scored_passes(self, layout: Layout, images: int, length_factor: float = 1) -> int:
        """Returns how many forward passes batch norm's statistics reflect when a trial is scored after `images`.

        Statistics that have not settled are advanced to the number of passes in a full training, which has
        `length_factor` times the recipe's length. The score then has just the lag that this training would have.
        """
        passes = self.passes(layout, images)
        if passes >= self.settling_passes or self.capabilities.revision == 1:
            return passes
        full = self.snapped(self.schedule_with(Settings(length_factor=length_factor), layout), layout)
        return max(passes, self.passes(layout, full.images))

    def kept_statistics(self, layout: Layout, images: int, length_factor: float = 1) -> float:
        """Returns the weight that batch norm's statistics keep when they are advanced to `scored_passes`.

        A weight of 1 leaves them unchanged.
        """
        missing = self.scored_passes(layout, images, length_factor) - self.passes(layout, images)
        return (1 - (self.batch_norm_momentum or 0)) ** missing

    def resized(self, images: int) -> Schedule:
        """Returns the recipe's schedule scaled to `images` images, rounded up to whole epochs if necessary."""
        return self.schedule.resized(math.ceil(images / self.epoch) * self.epoch if self.epoch else images)

    def schedule_with(self, settings: Settings, layout: Layout, images: int | None = None) -> Schedule:
        """Returns the schedule of a training with `settings`, before it is `snapped`.

        `images` is the length at a `length_factor` of 1, and defaults to the recipe's.
        """
        schedule = self.resized(max(1, round((images or self.schedule.images) * settings.length_factor)))
        if RULES[settings.optimizer].decays_linearly and not self.epoch:  # Ultralytics' schedule already decays evenly.
            schedule = schedule.decayed_linearly()
        if settings.warmup_updates is not None:
            return schedule.warmed_linearly(settings.warmup_updates * layout.global_batch)
        if self.epoch and settings.length_factor != 1 and schedule.warmup < self.schedule.warmup:
            # A warm-up that the shorter length has cut is rounded to whole epochs, and leaves out the last one.
            epochs = min(max(1, round(schedule.warmup / self.epoch)), schedule.images // self.epoch - 1)
            schedule = replace(schedule, warmup=min(epochs * self.epoch, self.schedule.warmup))
        return schedule.warmed(settings.warmup_factor)

    def full_schedule(self, winner: WinnerConfig) -> Schedule:
        """Returns the schedule that `recipe_of` and `train_command` hand over to the user's own program."""
        winner.assert_portable()
        return self.schedule_with(winner.settings, winner.layout)

    def snapped(self, schedule: Schedule, layout: Layout) -> Schedule:
        """Returns `schedule` as it will be trained: rounded up to whole updates, unless the trainer counts epochs."""
        return schedule if self.epoch else schedule.snapped(layout.global_batch)

"""Reads a sweep file and everything that it names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from search._core.config import Sweep, read_sweep
from search._core.formatting import some_of
from search._core.metric import OF_CLASS
from search._core.state import SweepState
from search._plan.params import read_params
from search._policy.params import Param
from search._policy.space import default_batches, default_subdivisions
from trainers._api.trainer import Capabilities, Trainer
from trainers._backends import CommandSources, Sources, backend_of
from trainers._datasets.dataset import Dataset
from trainers._datasets.demo import demo_dataset
from trainers._io import limits
from trainers._io.errors import Faults, located, suggestion
from trainers._io.files import is_file
from trainers._io.paths import Locator, Place, absolute, plain_path
from trainers._io.yaml import YamlFile
from trainers._ultralytics.model_file import find_model


@dataclass(frozen=True)
class Inputs:
    sweep: Sweep
    file: YamlFile
    trainer: Trainer
    warnings: tuple[str, ...]
    target_weights: bytes | None = field(default=None, repr=False)
    """The content of the file that `goal.target` names."""
    params: Mapping[str, Param] = field(default_factory=dict)
    overrides: tuple[str, ...] = ()
    """The arguments of `--set`, which are already part of `sweep` and `file`."""

    def continuing(self, state: SweepState | None) -> Self:
        """Returns the inputs for more trials of the sweep that stored `state`. None stands for a new sweep."""
        if not state:
            return self
        others = [warning for warning in self.warnings if warning not in self.trainer.warnings]
        revision = Capabilities(**state["abilities"]).revision
        current = self.trainer.capabilities.revision
        is_older = revision < current and state["sweep"]["trainer"] == self.sweep.trainer
        trainer = self.trainer.continuing(state["fingerprints"], revision if is_older else current)
        if is_older:
            text = (
                f"an earlier version began this sweep, so its trials in {trainer.capabilities.program} are still "
                "set up and scored by that version's rules. To search by the current ones, add --fresh"
            )
            others.append(located(self.file.path, self.file.line("trainer"), text))
        return replace(self, trainer=trainer, warnings=(*trainer.warnings, *others))


def read_inputs(
    path: Path, overrides: Sequence[str] = (), *, require_scorable: bool = True, usual_names_only: bool = False
) -> Inputs:
    """Reads the sweep file at `path`, and the cfg, dataset and weights that it names.

    `require_scorable` refuses a validation set that consists mostly of training images, and reads the weights of
    `goal.target`. `usual_names_only` finds splits and class lists only under the names that the first release knew.
    """
    sweep, file = read_sweep(path, overrides)
    _check_space(sweep, file, None)
    warnings: list[str] = []
    locator = Locator(path.parent, warnings)

    def find(key: str, written: str) -> Path | None:
        usual = path.parent / plain_path(written)
        found = locator.find(written, [locator.home, absolute(".")], Place(path, file.line(*key.split("."))))
        if not found or not (key == "data" or is_file(Path(found))):
            return None
        return usual if absolute(usual) == found else Path(found)

    def named(key: str, written: str) -> Path:
        if found := find(key, written):
            return found
        cause = f"{key} names '{path.parent / plain_path(written)}', which is no file"
        raise file.error(key.split("."), cause, "Give its path from the sweep file")

    backend = backend_of(sweep.trainer, sweep.cfg)
    assert backend
    if not backend.has_model:
        command = backend.read(
            CommandSources(file=file, metric=sweep.goal.metric, stall_timeout_s=sweep.recovery.stall_timeout)
        )
        _check_space(sweep, file, command)
        sweep = sweep.model_copy(update={"goal": sweep.goal.for_classes(())})
        return Inputs(sweep, file, command, command.warnings, None, read_params(file, command), tuple(overrides))
    may_be_built_in = backend.takes_arguments and Path(sweep.cfg).name == sweep.cfg
    faults = Faults()
    with faults.collected():
        model = find_model(sweep.cfg, partial(find, "cfg")) if backend.takes_arguments else None
        cfg = model or (sweep.cfg if may_be_built_in else named("cfg", sweep.cfg))
    with faults.collected():
        data = demo_dataset() if sweep.data == "demo" else named("data", sweep.data)
    with faults.collected():
        weights = named("weights", sweep.weights) if sweep.weights else None
    with faults.collected():
        written = sweep.goal.target if require_scorable else None
        target = named("goal.target", written) if isinstance(written, str) else None
    faults.raise_any()
    sources = Sources(
        file=file,
        cfg=cfg,
        data=data,
        usual_names_only=usual_names_only,
        weights=weights,
        gpus=sweep.recipe.gpus,
        fork=sweep.recipe.fork if "fork" in sweep.recipe.model_fields_set else None,
        precision=sweep.precision,
    )
    trainer = backend.read(sources)
    if require_scorable:
        trainer.dataset.require_scorable()
    _check_space(sweep, file, trainer)
    _check_metric(sweep.goal.metric, file, trainer.dataset)
    sweep = sweep.model_copy(update={"goal": sweep.goal.for_classes(trainer.dataset.classes)})
    warnings += [*trainer.warnings, *trainer.dataset.warnings]
    target_weights = trainer.read_trained(target) if target else None
    return Inputs(sweep, file, trainer, tuple(warnings), target_weights, read_params(file, trainer), tuple(overrides))


def _check_metric(metric: str, file: YamlFile, dataset: Dataset) -> None:
    if (name := metric.removeprefix(OF_CLASS)) == metric:
        return
    if name not in dataset.classes:
        cause = f"the dataset has no class '{name}'{suggestion(name, dataset.classes)}"
        raise file.error(["goal", "metric"], cause, f"Its classes are: {some_of(dataset.classes)}")
    if dataset.classes.index(name) not in dataset.val.boxes[:, 0]:
        cause = f"no validation image has a box of the class '{name}', so it cannot be scored"
        raise file.error(["goal", "metric"], cause, "Choose another metric, or add such images")


def _check_space(sweep: Sweep, file: YamlFile, trainer: Trainer | None) -> None:
    """Raises if the search has too many layouts.

    With a `trainer`, the default batches and subdivisions count too. The default GPU counts are few and depend on the
    machine, so they are ignored.
    """
    search = sweep.search
    gpus, batches, subdivisions = search.gpus or (1,), search.global_batch, search.subdivisions
    if trainer:
        baseline = trainer.baseline(sweep.recipe.gpus).layout
        batches = batches or default_batches(baseline, gpus, sweep.budget.images or trainer.schedule.images)
        subdivisions = subdivisions or default_subdivisions(baseline)
    if (count := math.prod(len(values) for values in (gpus, batches, subdivisions) if values)) > limits.LAYOUTS:
        cause = f"gpus, global_batch and subdivisions make {count:,} layouts, above the limit of {limits.LAYOUTS:,}"
        raise file.error(["search"], cause, "List fewer values; powers of two are enough")

"""An Ultralytics model with its recipe and dataset, as the native trainer gets them."""

from dataclasses import dataclass, replace

from trainers._api.messages import TrialSpec
from trainers._darknet.architecture import Shape
from trainers._darknet.project import Project
from trainers._datasets.dataset import Dataset
from trainers._ultralytics.arguments import Arguments, Recipe
from trainers._ultralytics.model_file import ModelFile


@dataclass(frozen=True, kw_only=True)
class UltralyticsProject:
    model: ModelFile
    weights: ModelFile | None
    recipe: Recipe
    defaults: Arguments
    """Ultralytics' default for each training argument."""
    input: Shape
    """`imgsz`, rounded up to a multiple of the model's largest stride."""
    dataset: Dataset
    data: str | None
    """The path of the user's dataset YAML, if the dataset has one. A trial's .pt file names it."""

    def arguments_of(self, spec: TrialSpec) -> Arguments:
        """Returns all training arguments of a trial. They are those that would be handed over for it."""
        schedule = replace(spec.schedule, images=spec.schedule.epochs * self.recipe.epoch)
        scaled = self.recipe.scaled(spec.layout, spec.learning_rate, schedule, spec.cpus, spec.seed)
        return self.defaults | scaled | {"imgsz": self.input.width}

    def longest_ramp(self, spec: TrialSpec) -> float:
        """Returns the most images over which a trial may take extra steps as its accumulation ramps up.

        A shortened trial warms up for a larger share of its length than the training that it stands for. Extra steps
        over all that share would favour layouts with many subdivisions.
        """
        whole, settings = self.recipe.schedule, spec.settings
        share = spec.schedule.epochs * self.recipe.epoch / (whole.images * settings.length_factor)
        return whole.warmup * settings.warmup_factor * share


AnyProject = Project | UltralyticsProject
"""What the native trainer trains."""

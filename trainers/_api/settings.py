"""What a trial changes in the recipe besides its layout and learning rate, and each optimizer's scaling rules."""

from dataclasses import dataclass, field, fields
from typing import Literal

from trainers._api.params import Params

Optimizer = Literal["recipe", "sgd", "adamw", "muon"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A trial's settings besides its layout and learning rate. The defaults leave the recipe as it is.

    `Trial` inherits these fields, so a new one reaches sweep.db, result.json and MLflow by itself.
    """

    optimizer: Optimizer = "recipe"
    """The recipe's own optimizer is always `recipe` here. result.json and MLflow show its real name."""
    length_factor: float = 1
    """The images trained, divided by the baseline's."""
    warmup_factor: float = 1
    """The warm-up's images over those of the recipe's at this length, or with `warmup_updates` over the baseline's."""
    warmup_updates: int | None = None
    """If set, the warm-up is linear and lasts this many updates, and `warmup_factor` only reports its length."""
    head_prior: bool = False
    """If true, the head biases that the starting weights lack are set from the dataset's density of objects."""
    params: Params = field(default_factory=Params)
    """The values of `search.params` that differ from the recipe's."""

    @property
    def is_portable(self) -> bool:
        """True if the user's own program can repeat a trial with these settings."""
        return self.optimizer == "recipe"


SETTINGS = tuple(each.name for each in fields(Settings) if each.name != "params")
"""The names of the settings that hold a single value."""


@dataclass(frozen=True, kw_only=True)
class OptimizerRule:
    """An optimizer's constants, and how its learning rate and warm-up follow the global batch."""

    rate: float | None
    """The learning rate at a batch of `RULE_BATCH`, or None if the recipe sets it."""
    warmup_updates: int
    """A linear warm-up lasts at least this many updates, and at least as many images as the recipe's."""
    warmup_share: float
    """A linear warm-up takes at most this share of the training. This limit overrides `warmup_updates`."""
    momentum: float | None = None
    """The momentum, or AdamW's β₁, before it is scaled for a large batch. None if the recipe sets it."""
    weight_decay: float | None = None
    """The decoupled weight decay before it is scaled for the batch and the length. None if the recipe sets it."""
    decays_linearly: bool = False
    """If true, a linear decay of the learning rate replaces a cfg's policy."""

    def rate_at(self, global_batch: int) -> float | None:
        return self.rate and self.rate * (global_batch / RULE_BATCH) ** NORMALISED_EXPONENT

    def warmup(self, global_batch: int, images: int, recipe_warmup: int) -> int:
        """Returns the updates of a linear warm-up in a training of `images`. `recipe_warmup` also counts images."""
        wanted = max(self.warmup_updates, round(recipe_warmup / global_batch))
        return max(1, min(wanted, int(self.warmup_share * images / global_batch)))


RULE_BATCH = 64
NORMALISED_EXPONENT = 0.5
"""AdamW and Muon normalise the gradient, so their rate grows with the square root of the batch."""
RULES: dict[Optimizer, OptimizerRule] = {
    "recipe": OptimizerRule(rate=None, warmup_updates=150, warmup_share=0.25),
    "adamw": OptimizerRule(rate=0.002, warmup_updates=100, warmup_share=0.2, momentum=0.9, weight_decay=0.05),
    "muon": OptimizerRule(
        rate=0.008, warmup_updates=50, warmup_share=0.04, momentum=0.8, weight_decay=0.3, decays_linearly=True
    ),
}

"""How the averages and the weight decay of AdamW and Muon follow the global batch and the training's length."""

from dataclasses import dataclass

from trainers._api.settings import NORMALISED_EXPONENT, RULES, Optimizer

_SQUARE_MOMENTUM = 0.99
# These values were measured to work up to this batch.
_LARGEST_UNSCALED_BATCH = 1024
# Weight decay makes the weights forget all but the last 1 / (rate × decay) updates. The best such span is a share of
# the training (Wang and Aitchison, 2024), so a constant decay would be far too strong for a long one.
_SHORTEST_MEMORY = 1 / 6


@dataclass(frozen=True)
class Timescales:
    momentum: float
    """The share of the gradient's average that one update keeps: Muon's momentum, and AdamW's β₁."""
    square_momentum: float
    """The same for the average of the gradient's square: AdamW's β₂."""
    decay: float
    """The decoupled weight decay. An update shrinks each kernel by this share, times the learning rate."""


def timescales_at(optimizer: Optimizer, global_batch: int, images: int) -> Timescales:
    """Returns constants up to a batch of 1,024. Above it, each timescale stays the same when counted in images.

    At k times that batch an update stands for k updates, so each β becomes β^k, and rate × decay must grow k-fold. The
    rate's own rule supplies k^`NORMALISED_EXPONENT` of that. A long training of `images` gets a weaker decay.
    """
    k, rule = max(1.0, global_batch / _LARGEST_UNSCALED_BATCH), RULES[optimizer]
    rate, momentum, decay = rule.rate_at(global_batch), rule.momentum, rule.weight_decay
    assert rate and momentum is not None and decay is not None
    strongest = global_batch / (rate * _SHORTEST_MEMORY * images)
    return Timescales(momentum**k, _SQUARE_MOMENTUM**k, min(decay * k ** (1 - NORMALISED_EXPONENT), strongest))

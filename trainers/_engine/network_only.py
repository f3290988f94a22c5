"""Measures the speed that a trial would have if loading, the YOLO loss and the all-reduce cost nothing."""

import math
from contextlib import suppress

from trainers._engine.session import TrainSession

_SECONDS = 0.5
_FEWEST_UPDATES = 2
_TRIAL_UPDATES_PER_UPDATE = 25


def network_only_images_per_s(session: TrainSession, images_per_s: float) -> float | None:
    """Times updates of the network alone for about half a second. This corrupts the weights, so call it after training.

    Returns None if the trial was so short that this would add much to its cost, or if any rank cannot prepare.
    """
    updater, spec, group, layout = session.updater, session.spec, session.group, session.spec.layout
    most = spec.schedule.images // layout.global_batch // _TRIAL_UPDATES_PER_UPDATE
    if most < _FEWEST_UPDATES:
        return None
    updates = max(_FEWEST_UPDATES, min(most, math.ceil(_SECONDS * images_per_s / layout.global_batch)))
    batch = None
    # No failure here may cost a finished trial. `TrainSession._attempt` would raise on running out of memory.
    with suppress(RuntimeError):
        sample = session.sample(session.project.input)
        updater.prepare_network_only(sample)
        batch = sample
    if not all(group.all_gather(batch is not None)):
        return None

    def work() -> None:
        assert batch
        for _ in range(updates):
            updater.update_network_only(batch)

    return updates * layout.global_batch / session.seconds_of(work)

"""Times layouts on real ranks, one at a time, so that none has a neighbour of ours."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import ray
from ray.exceptions import RayError

from search._errors import SweepError
from search._hardware import count_ranks
from search._plan import Plan
from search._ray.courier import Courier
from search._ray.crew import Crew, Site, Stalled, interpret
from search._ray.nodes import bundle_of
from search._trial import Lost
from trainers._contract import Profiled, Started, TrialSpec
from trainers._data.staging import Manifest
from trainers._errors import InputError

_SHORTEST_WAIT_S = 60

Outcome = tuple[Started, Profiled] | Lost


def profile_all(plan: Plan, specs: Sequence[TrialSpec], manifest: Manifest | None) -> Iterator[Outcome]:
    """Neighbouring specs of one GPU count share their processes."""
    hardware, recovery = plan.hardware, plan.sweep.recovery
    courier = Courier(ray.get_runtime_context().get_node_id())
    site = Site(plan.inputs.project, manifest, courier, recovery.stall_timeout)
    bundle = bundle_of(hardware.device, hardware.model, plan.cpus_per_gpu)
    for gpus, alike in groupby(specs, lambda spec: spec.layout.gpus):
        strategy = "STRICT_PACK" if hardware.fits_one_node(gpus, plan.cpus_per_gpu) else "PACK"
        group, crew = ray.util.placement_group([bundle] * gpus, strategy), Crew(site, bundle, gpus)
        try:
            limit = max(recovery.wait_for_devices, _SHORTEST_WAIT_S)
            if not group.wait(limit):
                raise SweepError(
                    f"waited {limit:g} s for {count_ranks(gpus, hardware.device)} (recovery.wait_for_devices). "
                    "See with `ray status` whether another job holds them."
                )
            for spec in alike:
                try:
                    reports = list(crew.profile(group, spec))
                except (RayError, Stalled) as error:
                    crew.kill()
                    if isinstance(lost := interpret(error, hardware.device), InputError):
                        raise lost from None
                    yield lost
                else:
                    assert isinstance(reports[-1], Profiled)
                    yield next(report for report in reports if isinstance(report, Started)), reports[-1]
        finally:
            crew.kill()
            ray.util.remove_placement_group(group)

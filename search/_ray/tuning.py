"""Lets Ray Tune run the trials that the conductor asks for.

Tune's stock searchers and ASHA keep state of their own, cannot exempt controls and never see the result
that stops a trial. These thin parts pass everything to the conductor instead.
"""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from search._conductor import Conductor
from search._errors import SweepError
from search._plan import Plan
from search._ray.trainable import Job, Leader
from search._trial import Lost
from trainers._errors import InputError


def run_trials(plan: Plan, conductor: Conductor) -> None:
    """Returns when the last trial has ended. An exception leaves the ranks for `ray.shutdown` to end."""
    os.environ |= {
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # With it, an interrupted sweep would look finished.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even at verbose=0.
        "TUNE_MAX_PENDING_TRIALS_PG": str(plan.capacity),
    }
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # Tune's own folder is scratch: nothing is ever restored from it.
    with tempfile.TemporaryDirectory(prefix="yolosweep-", ignore_cleanup_errors=True) as scratch:
        tuner = tune.Tuner(
            tune.with_parameters(Leader, project=plan.inputs.project),
            tune_config=tune.TuneConfig(
                search_alg=_Source(plan, conductor),
                scheduler=_Judge(conductor),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch,
                verbose=0,
                callbacks=[_Watch(conductor)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:
            # Tune wraps whatever our scheduler raises.
            if isinstance(error.__context__, InputError | SweepError):
                raise error.__context__ from None
            raise


class _Unsaved:
    """Tune pickles its parts into snapshots, and the conductor holds a database and locks."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Source(_Unsaved, Searcher):
    def __init__(self, plan: Plan, conductor: Conductor) -> None:
        super().__init__()
        self._plan, self._conductor = plan, conductor

    def suggest(self, trial_id: str) -> Any:
        if trial := self._conductor.start_next():
            one_node = self._plan.hardware.fits_one_node(trial.gpus, self._plan.cpus_per_gpu)
            return {"job": Job(trial.id, self._plan.spec(trial), trial.device, one_node)}
        return Searcher.FINISHED if self._conductor.exhausted else None

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """The conductor has already heard."""

    def get_state(self) -> dict[str, Any]:
        return {}


class _Judge(_Unsaved, FIFOScheduler):
    def __init__(self, conductor: Conductor) -> None:
        super().__init__()
        self._conductor = conductor

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        content = result["envelope"].take()
        if isinstance(content, InputError):
            raise content
        return self.CONTINUE if self._conductor.receive(trial.config["job"].trial_id, content) else self.STOP


class _Watch(_Unsaved, tune.Callback):
    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self._conductor.check_placement()

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        reason = "the trial's leading actor died"
        with suppress(OSError):
            reason = Path(trial.error_file or "").read_text()
        self._conductor.receive(trial.config["job"].trial_id, Lost("failed", reason))

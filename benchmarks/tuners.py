"""Gives random search and Optuna's stock TPE the space and the device time of a finished sweep, and compares the picks.

    yolosweep run sweep.yaml --out DIR      # with search.params, goal.optimize: map and one layout on one device
    python -m benchmarks.tuners DIR [--seeds N] [--minutes M]

Each pick is then trained on seeds that nothing has used. Every training is kept in DIR/tuners.json, so the same command
goes on after `--minutes`.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import optuna

from benchmarks.speed.native import only_rank
from search._core.domains import Span
from search._core.hardware import Hardware, Node
from search._plan.build import make_plan
from search._plan.params import with_effective_params
from search._plan.plan import Plan
from search._plan.resumed_inputs import stored_inputs
from search._policy.space import Candidate
from search._store.database import SweepDatabase
from trainers._api.messages import Evaluated, Progress
from trainers._api.trainer import WorkerContext

_FIRST_SEED = 10_000


class _Trainings:
    def __init__(self, plan: Plan, context: WorkerContext, path: Path, deadline: float) -> None:
        self._plan, self._context, self._path, self._deadline = plan, context, path, deadline
        self._known: dict[str, list[float]] = json.loads(path.read_text()) if path.exists() else {}

    def __call__(self, candidate: Candidate, seed: int) -> list[float]:
        """Returns the mAP@0.5, which is 0 after a divergence, and the seconds of training."""
        plan, key = self._plan, f"{candidate} {seed}"
        if key not in self._known:
            if time.monotonic() > self._deadline:
                raise SystemExit("The time is up. Repeat the command to go on.")
            spec = replace(plan.spec(plan.trial("t001", "search", candidate)), seed=seed, evaluate_at=())
            reports = list(plan.trainer_for(candidate.settings.params).train(spec, self._context))
            scores = [each.score.map50 for each in reports if isinstance(each, Evaluated)]
            seconds = max((each.train_s for each in reports if isinstance(each, Progress)), default=1)
            self._known[key] = [scores[-1] if scores else 0, seconds]
            self._path.write_text(json.dumps(self._known))
        return self._known[key]


def _candidate(plan: Plan, trial: optuna.Trial) -> Candidate:
    space, values = plan.space, dict[str, Any]()
    for name, param in plan.inputs.params.items():
        if isinstance(domain := param.domain, Span):
            values[name] = param.nearest(trial.suggest_float(name, domain.low, domain.high, log=domain.log))
        else:
            values[name] = trial.suggest_categorical(name, domain)
    [layout] = space.layouts
    settings = space.variants(layout.global_batch, trial.suggest_categorical("optimizer", space.optimizers), 1)[0]
    lr_factor = trial.suggest_float("lr_factor", space.lr_factor.low, space.lr_factor.high, log=True)
    return Candidate(layout, lr_factor, with_effective_params(plan.trainer, settings, values))


def _pick(plan: Plan, sampler: optuna.samplers.BaseSampler, train: _Trainings, seconds: float) -> tuple[Candidate, int]:
    study, scores = optuna.create_study(direction="maximize", sampler=sampler), {}
    while seconds > 0:
        candidate = _candidate(plan, trial := study.ask())
        scores[candidate], spent = train(candidate, plan.sweep.seed)
        study.tell(trial, scores[candidate])
        seconds -= spent
    return max(scores, key=scores.__getitem__), len(study.trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with closing(SweepDatabase(arguments.folder)) as database:
        state, trials, best = database.state, database.trials, database.trial(str(database.state["best"]))
    hardware = Hardware((Node(state["sweep"]["cpus_per_gpu"], int(state["hardware"]["device"] == "cuda")),))
    plan = make_plan(stored_inputs(arguments.folder, state, None), hardware, state)
    searched = [trial for trial in trials if trial.role != "confirm"]
    seconds, deadline = sum(trial.train_s or 0 for trial in searched), time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as scratch, only_rank() as group:
        train = _Trainings(plan, WorkerContext((), Path(scratch), group), arguments.folder / "tuners.json", deadline)
        picks = {"the recipe": (Candidate.of(trials[0]), 1), "ours": (Candidate.of(best), len(searched))}
        picks["random"] = _pick(plan, optuna.samplers.RandomSampler(0), train, seconds)
        picks["TPE"] = _pick(plan, optuna.samplers.TPESampler(seed=0), train, seconds)
        print(f"Each search had {seconds:.0f} s of training, without our reruns.\nmethod\ttrials\tmAP@0.5\tdeviation")
        for name, (candidate, count) in picks.items():
            scores = [train(candidate, _FIRST_SEED + seed)[0] for seed in range(arguments.seeds)]
            print(f"{name}\t{count}\t{fmean(scores):.3f}\t{stdev(scores):.3f}", flush=True)


if __name__ == "__main__":
    main()

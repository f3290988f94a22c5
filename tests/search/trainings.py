"""Does what `train` does up to the start of Ray, for a sweep in `out`."""

from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from search._hardware import Hardware, Node
from search._opening import opened
from search._provenance import describe, whereabouts
from search._record import Record
from search._training.backup import TrainingBackup
from search._training.conductor import TrainingConductor
from search._training.opening import check_disk, find_training, refuse_other_input
from search._training.plan import describe_training, plan_training
from search._training.results import TrainingResults
from search._training.winner import inputs_of, read_winner
from tests.search.emulated import store_sweep
from trainers._data.staging import Manifest

NO_IMAGES = Manifest((), (), ())
TRAINING = Path("out/train")


def store_finished(plan, trials, manifest=NO_IMAGES):
    store_sweep(Path("out"), plan, [(each, []) for each in trials], weights=b"short")
    set_facts(**describe(plan, manifest), sweep_file=whereabouts(Path("sweep.yaml"), Path("out")))


def set_facts(**facts):
    with closing(Record(Path("out"))) as record:
        record.set_facts(**facts)


@contextmanager
def training(folder="out", every=None, fresh=False, gpus=2, cpus=8, sweep_file=None, manifest=NO_IMAGES):
    """Leaving it is as abrupt as a kill."""
    winner = read_winner(Path(folder))
    inputs = inputs_of(winner, sweep_file)
    origin = find_training(winner, inputs, fresh)
    plan = plan_training(inputs, winner, Hardware((Node(cpus, gpus),)), origin.facts, every)
    described = describe_training(plan, manifest)
    refuse_other_input(winner, inputs, described)
    check_disk(plan, origin)
    with opened(origin, described | {"mlflow": winner.facts["mlflow"]}, lambda aside: None, TrainingBackup) as (
        record,
        backup,
    ):
        results = TrainingResults(plan, record, origin.folder)
        conductor = TrainingConductor(plan, record, results, lambda trial: None, backup)
        started = conductor.start_next()
        yield SimpleNamespace(**locals())

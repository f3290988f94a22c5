"""Runs trials in real rank processes."""

import os
import pickle
import tempfile
from pathlib import Path

import torch

from trainers._api import buckets
from trainers._api.distributed import Group
from trainers._api.messages import Heartbeat
from trainers._engine.gradient_buffer import GradientBuffer
from trainers._engine.loop import train


def run_ranks(project, specs, device, backend=None, prepare=None):
    """Trains each spec, and returns for each the first rank's reports and how it all-reduced the gradient buffer.

    That is a list with the number of buckets of each sum. Even a small network gets several. All ranks share `device`,
    and each calls `prepare` first.
    """
    return on_ranks(specs[0].layout.gpus, device, _train, project, specs, backend=backend, prepare=prepare)


def on_ranks(size, device, work, *arguments, backend=None, prepare=None):
    """Calls `work(group, *arguments)` in `size` new processes, and returns the first rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, device, work, arguments, backend, prepare, Path(folder)), size)
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank(rank, size, device, work, arguments, backend, prepare, folder):
    if prepare:
        prepare()
    # NCCL refuses two ranks on one GPU only if it takes them for one host.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
    group = Group.join(folder / "rendezvous", rank, size, device, backend)
    result = work(group, *arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    group.leave()
    # Skip the interpreter's shutdown, during which a gloo thread that is still releasing a tensor would abort.
    os._exit(0)


def _train(group, project, specs):
    torch.backends.cudnn.deterministic, buckets._FEWEST_BYTES = True, 1024
    all_reduce, build, sums, results = torch.distributed.all_reduce, GradientBuffer.__init__, [], []
    buffer, parts = None, []

    def remember(self, *arguments):
        nonlocal buffer
        build(self, *arguments)
        buffer = self.whole

    def count(tensor, **options):
        if buffer is not None and tensor.untyped_storage().data_ptr() == buffer.data_ptr():
            parts.append(len(tensor))
            if sum(parts) == len(buffer):
                sums.append(len(parts))
                parts.clear()
        return all_reduce(tensor, **options)

    torch.distributed.all_reduce, GradientBuffer.__init__ = count, remember
    for spec in specs:
        reports = [report for report in train(project, spec, group) if not isinstance(report, Heartbeat)]
        assert not parts, "a part of the buffer was left out or summed twice"
        results.append((reports, sums.copy()))
        sums.clear()
    return results

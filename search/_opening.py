"""Decides whether a run starts a sweep, resumes the one in its folder or fetches one from storage."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from search import _terminal as terminal
from search._folder import claimed, holds_sweep, set_aside
from search._inputs import Inputs
from search._record import Record
from search._storage.backup import Backup
from search._storage.copy import Copy
from search._storage.lease import Holder, Lease, outwait, read_holder
from search._storage.location import open_storage, reaching
from search._storage.objects import Objects
from trainers._errors import bad_input


@dataclass(frozen=True)
class Origin:
    folder: Path
    storage: Objects | None = None
    holder: Holder | None = None
    """The storage's last driver."""
    facts: Mapping[str, Any] | None = None
    """Of the sweep to resume."""
    fetch: bool = False
    """The storage is ahead of the folder."""


def find_origin(inputs: Inputs, folder: Path, fresh: bool) -> tuple[Inputs, Origin]:
    """Changes nothing. A sweep keeps the name that it began with, which names its experiment and its copy."""
    facts = None
    if holds_sweep(folder) and not fresh:
        with closing(Record(folder)) as record:
            facts = record.facts
        inputs = replace(inputs, sweep=inputs.sweep.model_copy(update={"name": facts["sweep"]["name"]}))
    storage = open_storage(inputs, folder)
    if storage is None:
        return inputs, Origin(folder, facts=facts)
    with reaching(storage.place):
        try:
            holder = read_holder(storage)
        except OSError:
            if not facts:
                raise
            holder = None  # The store is down, and the folder is enough to go on.
        if holder is None or (facts and holder.driver in facts["drivers"]):
            return inputs, Origin(folder, storage, holder, facts)
        if facts and facts["sweep_id"] != holder.sweep_id:
            cause = f"holds another sweep than {storage.place} does"
            remedy = "Give a new --out to go on with that one, or another storage to go on with this one"
            raise bad_input(folder, None, cause, remedy)
        outwait(storage, holder)
        stored = None if fresh else Copy(storage, holder.sweep_id).facts()
        return inputs, Origin(folder, storage, holder, stored, fetch=not fresh)


@contextmanager
def opened(origin: Origin, described: Mapping[str, Any]) -> Iterator[tuple[Record, Backup | None]]:
    """Holds the folder, and the storage if there is one, for this driver."""
    folder, storage, driver = origin.folder, origin.storage, uuid.uuid4().hex
    facts = dict(origin.facts or {"sweep_id": uuid.uuid4().hex, "status": "running", "started_at": time.time()})
    predecessors = [*facts.get("drivers", []), *([origin.holder.driver] if origin.holder else [])]
    facts |= {**described, "drivers": [*dict.fromkeys(predecessors), driver]}
    lease = Lease(storage, facts["sweep_id"], driver, predecessors) if storage else None
    with claimed(folder):
        if origin.facts and not origin.fetch:
            record = Record(folder)
            record.set_facts(**described, drivers=facts["drivers"])
        else:
            if storage and lease:
                with reaching(storage.place):
                    lease.check()
                    Copy(storage, facts["sweep_id"]).save_facts(facts)
                    lease.renew()
            if aside := set_aside(folder):
                terminal.say(f"The folder's earlier content is now in {os.path.relpath(aside)}")
            record = _fetch(storage, folder, facts) if storage and origin.fetch else Record.create(folder, facts)
        with closing(record):
            yield record, Backup(storage, lease, folder, record, terminal.warn) if storage and lease else None


def _fetch(storage: Objects, folder: Path, facts: Mapping[str, Any]) -> Record:
    terminal.say(f"Fetching the sweep from {storage.place}")
    with reaching(storage.place):
        return Copy(storage, facts["sweep_id"]).restore(folder, facts)

"""Follows one run of the program, as a trial or as a profile, and names what went wrong."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainers._api.messages import (
    Diverged,
    Evaluated,
    Files,
    Finished,
    Heartbeat,
    Paused,
    Profiled,
    Report,
    Started,
    TrialSpec,
)
from trainers._api.trainer import ProgramError
from trainers._backends.command.environment import TRIAL, Exchange
from trainers._backends.command.process import Process
from trainers._backends.command.report_file import BadLine, Reading, ReportFile, diverged_metric, parse_line
from trainers._backends.command.tally import Tally
from trainers._backends.external.child import POLL_S
from trainers._backends.external.meters import ExternalMeters
from trainers._io.errors import OutOfMemory, is_out_of_memory
from trainers._monitor.neighbours import gpu_is_shared

_LEAST_START_UP_S = 30
# A program that prints and does not report is taken to hang after this many stall timeouts.
_TIMEOUTS_WHILE_PRINTING = 10
# The driver waits 20 s for an interrupted trial.
_SAVING_S = 12
_MEMORY_EVERY_S, _LOG_EVERY_S = 0.5, 60
_WINDOW_S, _PROFILE_S = 1.0, 3.0
_SHOWN_LINES, _SEARCHED_LINES = 15, 100
_ERROR = re.compile(r"\w(?:Error|Exception)\b|\berror\b", re.IGNORECASE)


class NothingToTime(Exception):
    """A retried program has ended without a speed. It may have found its training done, or nearly so."""

    def __init__(self, saved_images: int) -> None:
        self.saved_images = saved_images
        """The image count of the newest checkpoint that the driver has."""


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    spec: TrialSpec
    name: str
    """What messages call the program, such as train.py."""
    metric: str
    epoch: int | None
    stall_timeout_s: float
    only_in_file: list[str]
    """The values that differ from the recipe's and have no placeholder."""
    exchange: Exchange
    is_retry: bool
    """True if the program's folder is that of an earlier attempt."""
    others_mib: list[float]
    """The memory that was in use on each GPU before the program started."""
    checkpoint_wanted: threading.Event


class Run:
    def __init__(self, setup: RunSetup, meters: ExternalMeters, process: Process, file: ReportFile) -> None:
        self._setup, self._meters, self._process, self._file = setup, meters, process, file
        self._tally = Tally(setup.spec, meters, setup.metric, setup.epoch)
        self._started: Started | None = None
        for line in file.earlier:
            with suppress(BadLine):
                self._tally.recall(parse_line(line))
        self._lines = sum(bool(line.strip()) for line in file.earlier)
        self._reported_at = self._logged_at = time.monotonic()
        self._memory_at = 0.0

    def train(self) -> Iterator[Report]:
        try:
            for report in self._reports(is_profile=False):
                if isinstance(report, Diverged | Paused | Finished):
                    break
                # The pruner may stop the trial at a score, so the log is saved first.
                if isinstance(report, Evaluated) or time.monotonic() - self._logged_at > _LOG_EVERY_S:
                    yield self.log()
                yield report
        except (ProgramError, OutOfMemory, NothingToTime):
            yield self.log()
            raise
        self._process.close()
        yield self.log()
        yield report

    def profile(self) -> Iterator[Report]:
        """Times the program's first seconds of steady training, and stops it."""
        windows = self._tally.clock.windows
        for report in self._reports(is_profile=True):
            if isinstance(report, Started | Heartbeat | Paused):
                yield report
            if isinstance(report, Paused):
                return
            if sum(seconds for _, seconds in windows) >= _PROFILE_S:
                break
        last = self._tally.progress()
        self._process.close()
        assert last.images_per_s
        shared = any(map(gpu_is_shared, self._meters.uuids))
        yield Profiled(_speeds(windows) or (last.images_per_s,), (), last.peak_memory_mib, last.power_w, None, shared)

    def _reports(self, *, is_profile: bool) -> Iterator[Report]:
        setup, process, beat_at = self._setup, self._process, time.monotonic()
        while True:
            if has_ended := process.status is not None:
                self._file.close()
            for at, lines in self._file.reads():
                yield from self._read(at, lines, is_profile)
            # A job scheduler may signal the program as well as us, so its exit is then not a crash.
            if setup.checkpoint_wanted.is_set() and not (has_ended and process.status == 0):
                process.ask_to_end(_SAVING_S)
                yield from self._tally.checkpoint()
                yield Paused()
            if has_ended:
                break
            self._see_memory()
            self._check_alive()
            if is_profile or time.monotonic() - beat_at > setup.spec.heartbeat_s:
                beat_at = time.monotonic()
                yield Heartbeat()
            time.sleep(POLL_S)
        yield from self._ended(is_profile)

    def _read(self, at: float, lines: list[bytes], is_profile: bool) -> Iterator[Report]:
        self._reported_at, readings = time.monotonic(), []
        with suppress(BadLine):  # It is raised again below, after the lines before it have had their effect.
            for line in lines:
                readings.append(parse_line(line))
        if readings:
            yield from self._start()
            self._tally.time(at, readings)
        for index, line in enumerate(lines):
            self._lines += 1
            try:
                yield from self._take(readings[index] if index < len(readings) else parse_line(line), is_profile)
            except BadLine as error:
                shown = ascii(line.decode(errors="replace")[:100])
                cause = f"wrote a bad line {self._lines} to YOLOSWEEP_REPORT, as {error}: {shown}"
                raise self._failure(cause) from None

    def _take(self, reading: Reading, is_profile: bool) -> Iterator[Report]:
        setup, tally = self._setup, self._tally
        if not is_profile and (name := diverged_metric(reading, setup.metric)):
            yield tally.progress(last=True)
            yield Diverged(f"{name} became NaN or infinite by {reading.images_seen:,} images")
        if reading.images_seen and setup.only_in_file and setup.exchange.is_trial_unread:
            names = " and ".join(f'"{{{name}}}"' for name in setup.only_in_file)
            raise self._failure(f"trains without having read {TRIAL}. Read that, or add {names} to command")
        yield from tally.add(reading)
        if tally.is_past_the_end:
            raise self._failure(
                f"went on to {tally.seen:,} images, past the trial's {setup.spec.schedule.images:,}. "
                "Stop there, or for whole epochs set recipe.images_per_epoch"
            )

    def _start(self) -> Iterator[Started]:
        if not self._started:
            self._started = self._meters.started("unknown", "command", {"trainer": "command"}, {})
            self._memory_at = 0
            self._see_memory()
            yield self._started

    def _ended(self, is_profile: bool) -> Iterator[Report]:
        if self._process.status:
            raise self._failure(self._process.ending, has_crashed=True)
        if complaint := self._tally.complaint():
            if is_profile and self._tally.clock.windows:
                return
            failure = self._failure(complaint, has_crashed=True)
            if self._setup.is_retry and not self._tally.clock.speed and isinstance(failure, ProgramError):
                raise NothingToTime(self._tally.saved)
            raise failure
        yield from self._start()
        yield from self._tally.finish()
        yield Finished(b"")

    def _see_memory(self) -> None:
        if time.monotonic() - self._memory_at >= _MEMORY_EVERY_S:
            self._memory_at = time.monotonic()
            used = [now - others for now, others in zip(self._meters.used_mib(), self._setup.others_mib, strict=True)]
            self._meters.see_memory(max(used) if used else self._process.resident_mib() / self._setup.spec.layout.gpus)

    def _check_alive(self) -> None:
        limit, now = max(self._setup.stall_timeout_s, 0 if self._started else _LEAST_START_UP_S), time.monotonic()
        if now - max(self._reported_at, self._process.printed_at) > limit:
            cause = f"neither printed nor reported for {limit:g} s (recovery.stall_timeout)"
        elif now - self._reported_at > (longer := _TIMEOUTS_WHILE_PRINTING * limit):
            cause = f"did not report for {longer:g} s ({_TIMEOUTS_WHILE_PRINTING} times recovery.stall_timeout)"
        else:
            return
        raise self._failure(f"hung and was killed: it {cause}", has_crashed=True)

    def _failure(self, cause: str, *, has_crashed: bool = False) -> Exception:
        """Ends the program. The error's last line can stand alone, since tables show only that."""
        self._process.close()
        name, lines = self._setup.name, self._process.last_lines(_SEARCHED_LINES)
        on_gpu = bool(self._setup.others_mib)
        if has_crashed and is_out_of_memory(RuntimeError("\n".join(lines)), on_gpu=on_gpu):
            return OutOfMemory(f"{name} ran out of {'GPU ' * on_gpu}memory")
        if not (shown := lines[-_SHOWN_LINES:]):
            return ProgramError(f"{name} {cause}. It printed nothing.")
        telling = next(filter(_ERROR.search, reversed(shown)), shown[-1]) if self._process.status else shown[-1]
        last = f"{name} {cause}. Its last output: {telling.strip()}"
        return ProgramError("\n".join([f"The last lines of {name} were:", *shown, last]))

    def log(self) -> Files:
        self._logged_at = time.monotonic()
        return Files({"log.txt": "".join(f"{line}\n" for line in self._process.lines()).encode()})


def _speeds(windows: Sequence[tuple[int, float]]) -> tuple[float, ...]:
    """Joins the windows into ones of at least `_WINDOW_S`, and returns the speed of each."""
    speeds, images, seconds = [], 0, 0.0
    for more_images, more_seconds in windows:
        images, seconds = images + more_images, seconds + more_seconds
        if seconds >= _WINDOW_S:
            speeds.append(images / seconds)
            images, seconds = 0, 0.0
    return tuple(speeds)

"""The command trainer: reads a sweep's input, starts the program for each trial and builds the winner's command."""

import hashlib
import json
import os
import shlex
import socket
import tempfile
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NoReturn, Self

from trainers._api.messages import Baseline, Checkpoint, Files, Layout, Report, Scope, TrialSpec
from trainers._api.params import BadParam, Tunable, Value
from trainers._api.schedule import Schedule
from trainers._api.trainer import Capabilities, TrainCommand, Trainer, WinnerConfig, WorkerContext
from trainers._backends import CommandSources
from trainers._backends.command.environment import (
    REPORT,
    TRIAL,
    Exchange,
    as_json,
    client_files,
    free_port,
    import_path,
    launch_variables,
    write_client,
)
from trainers._backends.command.process import Process
from trainers._backends.command.recipe import BUILT_IN, Recipe, how_to_pass, near_miss, read_recipe, read_speed_params
from trainers._backends.command.report_file import ReportFile
from trainers._backends.command.trial import NothingToTime, Run, RunSetup
from trainers._backends.command.words import find_program
from trainers._backends.external.meters import ExternalMeters
from trainers._backends.visible_gpus import gpu_variables
from trainers._datasets.dataset import Dataset
from trainers._io.errors import Line, bad_input, changed, located, suggestion
from trainers._io.yaml import YamlFile

_CAPABILITIES = Capabilities(
    outside=True,
    program="your program",
    recipe_file="best.json",
    weights_file="",
    darknet_files=False,
    has_model=False,
)
_IMPORTS, _OUTPUT, _REPORT_FILE = "python", "output", "report.jsonl"
_TORCHRUN_PORT = 29500
_SEARCHED_AS = {"learning_rate": "lr_factor", "images": "length", "epochs": "length", "micro_batch": "subdivisions"}
_SEARCHED_AS |= {name: name for name in ("gpus", "global_batch", "subdivisions")}
_SCRIPT_SUFFIXES = (".py", ".sh")
_NO_SEED = "the program is not told the seed, so the verdict holds only if it draws a new one for each run"


def describe(file: YamlFile | None) -> str | None:
    return find_program(file, read_recipe(file).words.written[0]) if file else None


def read(sources: CommandSources) -> "Command":
    file = sources.file
    recipe, home = read_recipe(file), file.path.absolute().parent
    program, scripts = find_program(file, recipe.words.written[0]), recipe.words.scripts(home)
    speed_params = read_speed_params(file, recipe.own)
    told = ", ".join(sorted(recipe.words.placeholders))
    ways = [f"{told} as arguments"] * bool(told) + [f"all values through {TRIAL}"] * recipe.reads_trial
    fingerprints = {
        "command": str(recipe.words),
        "changes_speed": f"[{', '.join(sorted(speed_params))}]",
        "scripts_sha256": hashlib.sha256(b"".join(scripts.values())).hexdigest(),
    }
    caveats = ["Times leave out the program's start-up, and evaluations that it reports apart from training."]
    return Command(
        capabilities=_CAPABILITIES,
        dataset=Dataset.absent(),
        schedule=Schedule(images=recipe.images),
        # A program that is not told its length has one epoch, which no budget can shorten.
        epoch=recipe.images_per_epoch if recipe.gets("images") else recipe.images,
        evaluations=0,
        text=as_json(recipe.values(recipe.layout, recipe.learning_rate, recipe.images)),
        fingerprints=fingerprints,
        warnings=tuple(_warnings(file, recipe)),
        description=(
            ("Command", str(recipe.words)),
            ("Program", program),
            ("It gets", ", and ".join(ways) or "nothing"),
        ),
        caveats=(*caveats, *[f"{_NO_SEED.capitalize()}."] * (not recipe.gets("seed"))),
        recipe_optimizer="recipe",
        recipe=recipe,
        name=next((Path(x).name for x in recipe.words.written if x.endswith(_SCRIPT_SUFFIXES)), Path(program).name),
        home=home,
        sweep_file=file.path,
        lines={name: file.line("recipe", name) for name in (*BUILT_IN, *recipe.own)} | {"": file.line("recipe")},
        metric=sources.metric,
        stall_timeout_s=sources.stall_timeout_s,
        speed_params=speed_params,
        is_vouched_for=file.data.get("reads_trial") is True,
        python_path=os.environ.get("PYTHONPATH"),
        client=client_files(),
    )


def _warnings(file: YamlFile, recipe: Recipe) -> Iterator[str]:
    def at_command(text: str) -> str:
        return located(file.path, file.line("command"), text)

    if not recipe.gets("seed"):
        yield at_command(f"{_NO_SEED}. {how_to_pass('seed')}")
    for name in recipe.own:
        if meant := near_miss(name):
            text = f"recipe.{name} is taken for a setting of the program's own. If you meant {meant}, correct it"
            yield located(file.path, file.line("recipe", name), text)
    if (recipe.words.option("master-port") or "").isdecimal():
        yield at_command("trials that run side by side would share this --master-port. Leave it out, and each gets one")
    for word in recipe.words.written[1:]:
        if word.endswith(_SCRIPT_SUFFIXES) and not set(word) & set("{= ") and not (file.path.parent / word).exists():
            yield at_command(f"there is no '{word}' in the sweep file's folder, from which the command runs")


def _set_aside(folder: Path, log: Files) -> None:
    """Moves what the program wrote in a trial's folder to a new `untimed<N>` in it, and adds its log."""
    aside = next(path for number in count(1) if not (path := folder / f"untimed{number}").exists())
    aside.mkdir()
    for name, content in log.contents.items():
        (aside / name).write_bytes(content)
    for name in (_REPORT_FILE, _OUTPUT):
        with suppress(FileNotFoundError):
            (folder / name).rename(aside / name)


@dataclass(frozen=True, kw_only=True)
class Command(Trainer):
    recipe: Recipe
    """It has a trial's params, while `text` stays that of the sweep file."""
    name: str
    home: Path
    """The folder from which the program runs."""
    sweep_file: Path
    lines: dict[str, Line]
    """The line of each key of `recipe`, and under "" that of `recipe` itself."""
    metric: str
    stall_timeout_s: float
    speed_params: frozenset[str]
    is_vouched_for: bool
    """True if the sweep file states that the program reads its trial's file, which is then not checked."""
    python_path: str | None
    client: dict[str, bytes] = field(repr=False)

    def baseline(self, gpus: int) -> Baseline:
        return Baseline(self.recipe.layout, self.recipe.learning_rate)

    def refusal(self, layout: Layout) -> str | None:
        recipe, usual = self.recipe, self.recipe.layout
        if recipe.fixed_ranks and layout.gpus != usual.gpus:
            return f"the command always starts {recipe.fixed_ranks} ranks"
        needed = [name for name, value in vars(layout).items() if value != getattr(usual, name)]
        needed += ["learning_rate"] * ("global_batch" in needed)
        if "gpus" in needed and not recipe.gets("global_batch"):
            needed.append("micro_batch")
        untold = next((name for name in needed if not recipe.gets(name)), None)
        return untold and f"the command has no {{{untold}}}, so the program could not follow another layout"

    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        own = self.recipe.own
        if name in BUILT_IN:
            remedy = f"Use search.{_SEARCHED_AS[name]}" if name in _SEARCHED_AS else "Remove it"
            raise BadParam(f"the sweep itself sets {name}, so it is no param", remedy)
        if name not in own:
            raise BadParam(
                f"recipe has no '{name}'{suggestion(name, own)}", "Add the value that you use today to recipe"
            )
        if not self.recipe.gets(name):
            raise BadParam(f"{self.name} would ignore {name}, since nothing passes it on", how_to_pass(name))
        step = 1 if type(own[name]) is int else None
        return Tunable(recipe_value=own[name], step=step, changes_speed=name in self.speed_params)

    def with_params(self, params: Mapping[str, Value]) -> Self:
        for name, value in params.items():
            self.tunable(name)
            if "\0" in str(value):
                raise BadParam(f"a value of {name} holds a null character, which no argument can", "Remove it")
        return replace(self, recipe=replace(self.recipe, own=self.recipe.own | dict(params)))

    def continuing(self, fingerprints: Mapping[str, str], revision: int) -> Self:
        if fingerprints.get("scripts_sha256") in (None, self.fingerprints["scripts_sha256"]):
            return self
        text = "a file that command names has changed since the last run. If it now trains differently, add --fresh"
        return replace(self, warnings=(*self.warnings, located(self.sweep_file, None, text)))

    def changes_from(self, text: str) -> Iterator[str]:
        before, now = json.loads(text), json.loads(self.text)
        for name in now | before:
            if before.get(name) != now.get(name) and name != "micro_batch":
                line = self.lines.get(name, self.lines[""])
                yield located(self.sweep_file, line, changed(f"recipe.{name}", before.get(name), now.get(name)))

    def train(
        self, spec: TrialSpec, context: WorkerContext, checkpoint: bytes | None = None
    ) -> Generator[Report, None, None]:
        """If a retry leaves nothing to time, the trial starts again in an empty folder."""
        try:
            with self._running(spec, context, checkpoint) as (run, inputs):
                yield inputs
                yield from run.train()
        except NothingToTime as ended:
            assert spec.folder
            _set_aside(spec.folder, run.log())
            with self._running(spec, context, None) as (run, inputs):
                yield inputs
                # Each checkpoint renews the trial's retries, so repeating an earlier one could make them endless.
                for report in run.train():
                    if not isinstance(report, Checkpoint) or report.images_seen > ended.saved_images:
                        yield report

    def profile(self, spec: TrialSpec, context: WorkerContext, scope: Scope) -> Generator[Report, None, None]:
        spec = replace(spec, learning_rate=self.recipe.learning_rate, folder=None)
        with self._running(spec, context, None) as (run, _):
            yield from run.profile()

    def read_trained(self, path: Path) -> NoReturn:
        raise bad_input(path, None, f"only {self.name} can score its weights", "Give their score as a number")

    def score(self, spec: TrialSpec, context: WorkerContext, weights: bytes) -> NoReturn:
        raise AssertionError("`read_trained` accepts no weights")

    def detect(self, weights: Path, paths: Sequence[str]) -> NoReturn:
        self.read_trained(weights)

    def recipe_of(self, winner: WinnerConfig) -> str:
        return as_json(self._full_values(winner))

    def train_command(self, winner: WinnerConfig, folder: Path, devices: Sequence[int] | None) -> TrainCommand:
        values, words = self._full_values(winner), self.recipe.words
        variables = [f"{TRIAL}={folder.absolute() / self.capabilities.recipe_file}"]
        variables += [f"{REPORT}={values['folder']}/{_REPORT_FILE}"]
        variables += [f"PYTHONPATH={import_path(folder.absolute() / _IMPORTS, self.python_path)}"]
        variables += [f"{name}={value}" for name, value in launch_variables(values, winner.cpus).items()]
        variables += gpu_variables(devices, winner.layout.gpus * (winner.device == "cuda"))
        steps = (["cd", str(self.home)], ["mkdir", "-p", str(values["folder"])])
        command = " && ".join(map(shlex.join, (*steps, ["env", *variables, *words.filled(values)])))
        return TrainCommand(command, [])

    def write_extra_files(self, folder: Path) -> None:
        write_client(folder / _IMPORTS, self.client)

    def _full_values(self, winner: WinnerConfig) -> dict[str, Value]:
        images = self.snapped(self.full_schedule(winner), winner.layout).images
        values = self.recipe.values(winner.layout, winner.learning_rate, images)
        return {"seed": winner.seed, "folder": str(winner.output), "port": _TORCHRUN_PORT, **values}

    @contextmanager
    def _running(
        self, spec: TrialSpec, context: WorkerContext, checkpoint: bytes | None
    ) -> Iterator[tuple[Run, Files]]:
        """Starts the program, and kills it on exit. Without `spec.folder`, it gets a temporary folder."""
        if not self.home.is_dir():
            cause = f"is not on {socket.gethostname()}, where a trial would run {self.name} from it"
            raise bad_input(self.home, None, cause, "Put it on a disk that all nodes share")
        context.scratch.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            meters = stack.enter_context(closing(ExternalMeters(context.gpus, checkpoint)))
            scratch = tempfile.TemporaryDirectory(prefix="trial-", dir=context.scratch, ignore_cleanup_errors=True)
            place = Path(stack.enter_context(scratch))
            output = (spec.folder or place) / _OUTPUT
            is_retry = output.exists()
            output.mkdir(parents=True, exist_ok=True)
            training = self.recipe.values(spec.layout, spec.learning_rate, spec.schedule.images)
            values: dict[str, Value] = training | {"seed": spec.seed, "folder": str(output), "port": free_port()}
            exchange, command = (
                Exchange(place, output.with_name(_REPORT_FILE), values, self.client),
                self.recipe.words.filled(values),
            )
            setup = RunSetup(
                spec=spec,
                name=self.name,
                metric=self.metric,
                epoch=self.recipe.images_per_epoch,
                stall_timeout_s=self.stall_timeout_s,
                only_in_file=self._only_in_file(training),
                exchange=exchange,
                is_retry=is_retry,
                others_mib=meters.used_mib(),
                checkpoint_wanted=context.checkpoint_wanted,
            )
            file = stack.enter_context(closing(ReportFile(exchange.report_file)))
            variables = exchange.variables(context.gpus, spec.cpus, self.python_path)
            process = stack.enter_context(closing(Process(command, self.home, variables)))
            texts = {"trial.json": as_json(values), "command.txt": f"{shlex.join(command)}\n"}
            inputs = Files({name: text.encode(errors="surrogateescape") for name, text in texts.items()})
            yield Run(setup, meters, process, file), inputs

    def _only_in_file(self, values: Mapping[str, Value]) -> list[str]:
        if self.is_vouched_for:
            return []
        usual, by_arguments = json.loads(self.text), replace(self.recipe, reads_trial=False)
        names = ["global_batch", "subdivisions", "learning_rate", *self.recipe.own]
        if values["gpus"] != usual["gpus"] and not by_arguments.gets("global_batch"):
            names.append("micro_batch")
        return [name for name in names if values[name] != usual[name] and not by_arguments.gets(name)]

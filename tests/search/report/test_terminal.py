"""What a sweep prints, to a pipe and to a terminal, and the time that it says is left."""

import re
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._core.config import Budget
from search._core.formatting import rough_duration
from search._policy.seeds import Seeds
from search._policy.time_left import count_reruns_due, time_left
from search._report import terminal
from search._report.terminal import progress
from search._store.database import SweepDatabase
from tests.search.builders import plan_of, trial

IMAGES = 12_800


def ended(name, map50=0.8, speed=100, layout=(1, 16, 1), started_at=0, **more):
    """Returns an ended trial that took 9 s to start and 1 s to evaluate."""
    seconds = IMAGES / speed
    times = {"train_s": seconds, "started_at": started_at, "ended_at": started_at + seconds + 10}
    return trial(name, map50, speed, layout, **{"at": IMAGES, "images_seen": IMAGES} | times | more)


def begun(name, images=0, speed=None, layout=(1, 16, 1), status="running", **more):
    return trial(name, None, speed, layout, status=status, images_seen=images, train_s=speed and images / speed, **more)


@pytest.fixture
def database_of(tmp_path):
    with closing(SweepDatabase.create(tmp_path, {})) as database:

        def fill(*trials):
            for each in trials:
                database.add(each)
            return database

        yield fill


@pytest.fixture
def plan(tmp_path):
    return plan_of(tmp_path, "budget: {trials: 4, confirm_seeds: 0}")


@pytest.fixture
def screen(monkeypatch, capsys):
    """Makes standard output a terminal of 100 × 12, and gives what was drawn on it."""
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100", "LINES": "12"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
    return lambda: re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", capsys.readouterr().out)


def test_a_pipe_gets_a_plain_line_per_event_of_a_resumed_sweep(plan, database_of, capsys):
    database = database_of(ended("t000", role="baseline"), begun("t001", 3200, 200, (2, 32, 1), "interrupted"))
    display = terminal.ProgressDisplay(plan, database)
    with display.shown():
        display.notify(database.update("t001", status="running", restarts=1))
        halfway = trial("t001", 0.5, 200, (2, 32, 1), status="running", images_seen=6400, restarts=1)
        for each in (halfway, ended("t001", 0.8, 200, (2, 32, 1)), begun("t002")):
            database.add(each)
            display.notify(each)
    assert capsys.readouterr().out.splitlines() == [
        "t001 search   goes on from 3,200 images: 2 GPUs, global batch 32, subdivisions 1, rate 0.001",
        "t001 search   50%: mAP@0.5 0.500, 200 images/s",
        "t001 search   finished: mAP@0.5 0.800, 200 images/s",
        "2 of 4 trials ended, a predicted 75 s left; "
        "best so far t001, mAP@0.5 0.800, a predicted 52% of the baseline's time",
        "t002 search   started: 1 GPU, global batch 16, subdivisions 1, rate 0.001",
    ]


def test_a_terminal_gets_a_table_of_the_running_trials_that_fits(plan, database_of, screen):
    running = [begun(f"t00{number}", 3200, 100) for number in range(2, 7)]
    database = database_of(ended("t000", role="baseline"), begun("t001", 6400, 100, status="interrupted"), *running)
    display = terminal.ProgressDisplay(plan, database)
    with display.shown():
        database.update("t003", images_seen=9600, map50=0.75)
        display.notify(database.update("t002", status="failed", reason="[bold]cell[/bold] [/x] \x1b[2J"))
    earlier, _, frame = screen().rpartition("\ntrial ")
    assert "rate 0.001) failed: [bold]cell[/bold] [/x] \\x1b[2J" in " ".join(earlier.split())
    rows = [re.sub("[━╸╺]", "", line).split() for line in frame.strip().splitlines()]
    assert rows[1] == ["t003", "1", "16", "1", "0.001", "75%", "0.750", "100"]
    assert [row[0] for row in rows[2:4]] == ["t004", "t005"]
    assert re.search(r"and 1 more\n\d of 7 trials ended, a predicted .* left\nBest so far t000, mAP@0.5 0.800", frame)


@pytest.mark.parametrize(("count", "is_whole"), [(1, True), (2, False)])
def test_the_live_table_shows_as_much_of_the_params_as_fits(plan, database_of, screen, monkeypatch, count, is_whole):
    monkeypatch.setenv("LINES", "13")
    params = {"cfg": "[b]a\x1b.cfg"} | {f"param_{number}": 0.125 for number in range(9)}
    with terminal.ProgressDisplay(plan, database_of(*(begun(f"t00{n}", params=params) for n in range(count)))).shown():
        pass
    frame = screen().rpartition("\ntrial ")[2]
    assert frame.count(r": cfg [b]a\x1b.cfg, param_0 0.125") == count
    assert ("param_8 0.125" in frame, "…" in frame) == (is_whole, not is_whole)


@pytest.mark.parametrize("live", [False, True])
def test_events_and_frames_do_not_read_every_trial(plan, tmp_path, monkeypatch, request, live):
    if live:
        request.getfixturevalue("screen")
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    with closing(SweepDatabase.create(tmp_path, {}, [(ended(f"t{n:03}"), []) for n in range(2000)])) as database:
        display, readings, read = terminal.ProgressDisplay(plan, database), [], SweepDatabase.trials.fget
        monkeypatch.setattr(SweepDatabase, "trials", property(lambda self: readings.append(1) or read(self)))
        for number in range(20):
            display.notify(database.update(f"t{number:03}", status="pruned"))
            if live:
                display._frame()
    assert len(readings) == 1


def test_the_table_can_be_printed_once(capsys):
    terminal.show_trials([], IMAGES)
    terminal.show_trials([begun("t000", 3200, 1234, role="baseline", device="cpu"), begun("t001")], IMAGES)
    assert capsys.readouterr().out.splitlines() == [
        "trial         CPU ranks batch subdiv  rate  done mAP@0.5 images/s",
        "t000 baseline         1    16      1 0.001   25%       -    1,234",
        "t001                  1    16      1 0.001 start       -        -",
    ]


def test_a_trial_is_shown_with_its_settings_and_the_share_of_its_own_length(plan, database_of, capsys):
    settings = {"optimizer": "muon", "length_factor": 0.5, "warmup_factor": 0.6, "warmup_updates": 50}
    display = terminal.ProgressDisplay(plan, database_of())
    halfway = trial("t002", 0.5, status="running", images_seen=3200, head_prior=True, **settings)
    display.notify(replace(halfway, evaluations=[]))
    display.notify(halfway)
    terminal.show_trials([halfway], IMAGES)
    started, evaluated, *_, row = capsys.readouterr().out.splitlines()
    assert started.endswith("rate 0.001, Muon, length ×0.5, warm-up of 50 updates, head prior")
    assert evaluated.startswith("t002 search   50%: ")
    assert row.split() == ["t002", "Muon", "1", "64", "1", "0.001", "50%", "0.500", "100"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_table_is_plain_whole_and_free_of_markup(request, is_terminal):
    if is_terminal:
        request.getfixturevalue("screen")
    names = ["[bold]a[/x] :smile:", "  猫", "a\tb\n\x1b[2J", "word " * 60 + "end"]
    shown = [names[0].ljust(303), "  猫".ljust(302), r"a\tb\n\x1b[2J".ljust(303), names[3]]
    table = terminal.format_table([["", "count", ""], *([name, "7", ""] for name in names)], left=1)
    assert table.split("\n") == [" " * 304 + "count", *(f"{name}     7" for name in shown)]


def test_a_table_keeps_its_gap_and_least_widths():
    assert terminal.format_table([["a", "b", "long"]], left=1, gap=2, min_widths=[3, 3, 3]) == "a      b  long"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("budget: {trials: 9}", "up to 9 trials of 3,200 to 12,800 images with SGD or Muon"),
        ("budget: {trials: 2}", "up to 2 trials of 12,800 images"),
        ("budget: {trials: 9, images: 6400}\nsearch: {optimizer: sgd}", "up to 9 trials of 6,400 images"),
    ],
)
def test_the_plan_names_the_lengths_and_optimizers_that_trials_may_have(tmp_path, text, expected):
    assert terminal.planned_trials(plan_of(tmp_path, text)) == expected


def test_names_cannot_command_the_terminal(tmp_path, capsys):
    terminal.show_plan(plan_of(tmp_path, r'name: "=[red]é\x1b]0;x\x07\x0d\x9b"'))
    terminal.warn("a\x1b[2J\tb")
    shown = capsys.readouterr()
    assert shown.out.startswith(r"Sweep =[red]é\x1b]0;x\x07\r\x9b: up to")
    assert shown.err == "warning: a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("trials", "budget", "ranks", "at_once", "expected"),
    [
        pytest.param([begun("t0")], {"trials": 4}, 1, None, None, id="no speed yet"),
        pytest.param([ended("t0")], {"trials": 1}, 1, None, 0, id="all ended"),
        pytest.param([ended("t0")], {"trials": 9}, 1, None, 8 * 138, id="one by one"),
        pytest.param([ended("t0")], {"trials": 9}, 4, None, 2 * 138, id="four at once"),
        pytest.param([ended("t0")], {"trials": 9}, 4, 2, 4 * 138, id="max_concurrent"),
        pytest.param([ended("t0")], {"trials": 2}, 4, None, 138, id="one trial cannot be shared"),
        pytest.param([ended("t0"), begun("t1", 6400, 50)], {"trials": 2}, 4, None, 129, id="its own speed"),
        pytest.param([ended("t0"), begun("t1", 3200, 50, length_factor=0.5)], {"trials": 2}, 4, None, 65, id="shorter"),
        pytest.param([ended("t0"), begun("t1", layout=(4, 64, 1))], {"trials": 2}, 4, None, 42, id="a new layout"),
        pytest.param(
            [ended("t0", restarts=1, ended_at=10**6), begun("t1", 6400, 100, status="interrupted")],
            *({"trials": 2}, 1, None, 65),
            id="down time does not count",
        ),
        pytest.param(
            [ended("t0"), ended("t1"), ended("t2", role="confirm")],
            *({"confirm_seeds": 3}, 4, None, 5 * 138),
            id="reruns come one by one",
        ),
        pytest.param([ended("t0")], {"trials": 99, "time": "500s"}, 1, None, 500 - 138 + 69, id="budget.time"),
        pytest.param([ended("t0")], {"trials": 99, "time": "100s"}, 1, None, 0, id="budget.time is spent"),
    ],
)
def test_the_time_left(trials, budget, ranks, at_once, expected):
    due = count_reruns_due(trials, Seeds.of(0, budget.get("confirm_seeds", 0)))
    assert time_left(trials, IMAGES, Budget(**budget), ranks, at_once, due) == pytest.approx(expected)


@given(st.floats(5, 1e8))
def test_a_rough_duration_is_within_a_half(seconds):
    amount, unit = rough_duration(seconds).split()
    assert float(amount) * {"s": 1, "min": 60, "h": 3600, "days": 86400}[unit] == pytest.approx(seconds, rel=0.5)


def test_the_searchs_best_trial_is_no_longer_named_once_a_rerun_has_ended(plan):
    trials = [trial("t000", 0.8, 100, role="baseline"), trial("t001", 0.8, 200, (2, 32, 1))]
    ranking, goal = plan.confirmation(trials)[0], plan.sweep.goal
    assert "best so far t001" in terminal.best_line(trials, ranking, goal)
    rerun = trial("t002", 0.8, 90, (2, 32, 1), role="confirm", rerun_of="t001")
    assert terminal.best_line([*trials, rerun], ranking, goal) is None

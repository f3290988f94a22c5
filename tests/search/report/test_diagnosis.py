"""Tests each check on a trace that has its fault, and on one that just lacks it."""

import re
import shutil
from contextlib import closing
from dataclasses import replace
from itertools import count

import cv2
import pytest

from search._policy.speedup import expected_speedup, speedups
from search._report.diagnosis import diagnose, findings
from search._report.diagnosis.checks import CHECKS
from search._store.database import Point, SweepDatabase
from tests.search.builders import trial
from tests.support import demo_cfg, spec_of
from trainers._api.messages import Layout, Progress
from trainers._darknet.project import read_project
from trainers._engine.loop import train

IMAGES, SAMPLES = 64_000, 100
_MB_PER_MIB = 2**20 / 10**6


def trace(name="t001", gpus=4, subdivisions=1, micro_batch=64, busy=95, throttled=0, used_mib=6500, **changes):
    """Returns a healthy trial and its samples. A series is a number, or a function of the rank and the share done."""
    fields = {
        "speed": 100 * gpus * 0.95,
        "images_seen": IMAGES,
        "data_wait_share": 0.02,
        "peak_memory_mib": 6000,
        "card_memory_mib": 10_000,
        "sync_share_by_rank": [0.05] * gpus if gpus > 1 else None,
    }
    series = {
        "utilization_percentage": busy,
        "throttled": throttled,
        "memory_usage_megabytes": used_mib * _MB_PER_MIB,
        "sm_clock_mhz": lambda rank, done: 1900 - 1000 * (done > 0.5),
        "temperature_celsius": 88,
    }
    points = [
        Point(name, f"system/gpu_{rank}_{key}", step * IMAGES // SAMPLES, _at(value, rank, step / SAMPLES), step)
        for key, value in series.items()
        for rank in range(gpus)
        for step in range(SAMPLES + 1)
    ]
    layout = (gpus, gpus * subdivisions * micro_batch, subdivisions)
    return trial(name, 0.8, layout=layout, at=IMAGES // 2, **fields | changes), points


def _at(value, rank, done):
    return value(rank, done) if callable(value) else value


@pytest.fixture
def found_in(tmp_path):
    numbers = count()

    def run(*traces, best="t001", **state):
        (folder := tmp_path / str(next(numbers))).mkdir()
        with closing(SweepDatabase.create(folder, {"best": best, **state}, traces)) as database:
            return {finding.kind: finding for finding in diagnose(database)}

    return run


ALONE = trace("t000", gpus=1, speed=100)
# For each kind: the changes that cause the fault, changes that just do not, and the expected evidence.
FAULTS = {
    "uneven_timings": (
        {"gpus": 1, "speed": 79},
        {"gpus": 1, "speed": 81},
        "trained 79.0 images/s, and t000 trained 100 with the same layout.",
    ),
    "low_utilization": (
        {"busy": lambda rank, done: 79 if rank == 2 else 95},
        {"busy": 80},
        "kept the GPU of rank 2 busy for 79% of its training time.",
    ),
    "falling_utilization": (
        {"busy": lambda rank, done: 98 if done < 0.5 else 82},
        {"busy": lambda rank, done: 98 if done < 0.5 else 84},
        "98% busy in its first quarter and 82% in its third.",
    ),
    "full_memory": (
        {"used_mib": 9100},
        {"used_mib": 8900},
        "had 9,100 of a GPU's 10,000 MiB in use (91%).",
    ),
    "starved_loader": (
        {"data_wait_share": 0.12},
        {"data_wait_share": 0.09},
        "waited for images during 12% of its training time.",
    ),
    "slow_rank": (
        {"sync_share_by_rank": [0.2, 0.21, 0.03, 0.22]},
        {"sync_share_by_rank": [0.11, 0.12, 0.03, 0.12]},
        "held up by rank 2, which spent 3% of the time synchronising, while the others spent 21% waiting there.",
    ),
    "throttling": (
        {"throttled": lambda rank, done: rank == 3 and done > 0.8},
        {"throttled": lambda rank, done: rank == 3 and done > 0.96},
        "rank 3 slowed by heat or by its hardware for 20% of the time. Its clock was between 900 and 1,900 MHz.",
    ),
    "costly_sync": (
        {"sync_share_by_rank": [0.15] * 4, "speed": 330},
        {"sync_share_by_rank": [0.15] * 4, "speed": 380},
        "spent 15% of its training time waiting for the all-reduce of its gradients. "
        "Its layout ran 3.30× as fast on 4 GPUs as on 1",
    ),
    "poor_scaling": (
        {"speed": 300},
        {"speed": 340},
        "ran 3.00× as fast on 4 GPUs as on 1 at the same batch per rank, where it should reach about 3.5×.",
    ),
    "underused_gpu": (
        {"used_mib": 3900, "peak_memory_mib": 3500},
        {"used_mib": 4100, "peak_memory_mib": 3500},
        "used 3,900 of a GPU's 10,000 MiB (39%) with a micro-batch of 64, counting CUDA's context and cached images.",
    ),
}


@pytest.mark.parametrize("kind", [check.__name__ for check in CHECKS])
def test_a_fault_is_found_alone_and_not_just_short_of_it(found_in, kind):
    faulty, sound, evidence = FAULTS[kind]
    found = found_in(ALONE, trace(**faulty))
    assert list(found) == [kind]
    assert (found[kind].trials, found[kind].is_fault) == (("t001",), True)
    assert found[kind].evidence.startswith("The winner, t001, ")
    assert evidence in found[kind].evidence
    assert found_in(ALONE, trace(**sound)) == {}


def test_start_up_and_evaluations_are_not_idleness(found_in):
    resting, points = trace(gpus=1, busy=lambda rank, done: 0 if done in (0, 0.5, 1) else 81)
    assert found_in((resting, points)) == {}
    assert "low_utilization" in found_in(
        (replace(resting, evaluations=[]), [p for p in points if p.unix_time % 5 == 0])
    )


def test_a_stall_counts_for_as_long_as_it_lasted(found_in):
    stalled, points = trace(gpus=1, busy=lambda rank, done: 0 if done == 0.9 else 95)
    assert found_in((stalled, points)) == {}
    found = found_in((stalled, [*points, Point("t001", "system/gpu_0_sampled_seconds", 57_600, 97, 90)]))
    assert "busy for 47% of its training time" in found["low_utilization"].evidence
    assert "falling_utilization" in found


def test_without_a_timing_to_compare_the_all_reduce_speaks_for_itself(found_in):
    assert "4 GPUs do the work of 3.40" in found_in(trace(sync_share_by_rank=[0.15] * 4))["costly_sync"].evidence
    assert found_in(trace(sync_share_by_rank=[0.12] * 4)) == {}


def test_a_fall_after_a_slow_start_is_found_and_a_rise_is_not(found_in):
    [finding] = found_in(trace(busy=lambda rank, done: 99 if 0.25 <= done < 0.5 else 82)).values()
    assert "99% busy in its second quarter and 82% in its third" in finding.evidence
    assert found_in(trace(busy=lambda rank, done: 70 if done < 0.25 else 99)) == {}


@pytest.mark.parametrize(
    ("changes", "kind", "remedy"),
    [
        ({"busy": 60, "data_wait_share": 0.4}, "low_utilization", "it waits for images"),
        ({"busy": 60}, "low_utilization", "Images arrive in time"),
        ({"used_mib": 9500, "peak_memory_mib": 2000}, "full_memory", "what else is on the GPU"),
        ({"sync_share_by_rank": [0.3, 0, 0.3, 0.3], "throttled": lambda rank, _: rank == 1}, "slow_rank", "cool it"),
        ({"used_mib": 900, "peak_memory_mib": 800, "subdivisions": 4}, "underused_gpu", "2 under search.subdivisions"),
        ({"used_mib": 900, "peak_memory_mib": 800, "subdivisions": 3}, "underused_gpu", "1536 under search.global"),
    ],
)
def test_the_remedy_follows_the_cause(found_in, changes, kind, remedy):
    assert remedy in found_in(trace(**changes))[kind].remedy


def test_no_larger_batch_is_advised_where_it_ran_out_of_memory(found_in):
    too_large = trial("t002", layout=(1, 128, 1), status="oom"), []
    assert found_in(trace(used_mib=3000, peak_memory_mib=2500), too_large) == {}


def test_the_profiles_count_for_what_fits(found_in):
    def found(**profile):
        profiles = [{"gpus": 1, "global_batch": 128, "subdivisions": 1, "card_memory_mib": 10_000} | profile]
        return found_in(trace(used_mib=3000, peak_memory_mib=2500), profiles=profiles)

    assert found(status="oom") == found(images_per_s=100, peak_memory_mib=9500) == {}
    remedy = found(images_per_s=100, peak_memory_mib=5000)["underused_gpu"].remedy
    assert "up to 128 fitted" in remedy
    assert "budget.trials" in remedy


def reruns(*changes):
    return [trace(f"t00{n}", gpus=1, role="confirm", rerun_of="t001", **each) for n, each in enumerate(changes, 2)]


def test_a_trial_stands_for_its_reruns(found_in):
    fault = {"data_wait_share": 0.3, "network_only_images_per_s": 200}
    found = found_in(trace(gpus=1, **fault), *reruns(fault, fault | {"data_wait_share": 0.5}))
    assert {kind: each.trials for kind, each in found.items()} == {"starved_loader": ("t001",), "ceiling": ("t001",)}


def test_a_fault_of_the_reruns_alone_is_told_once(found_in):
    [finding] = found_in(trace(gpus=1), *reruns({"busy": 70}, {"busy": 50}, {})).values()
    assert finding.trials == ("t003",)
    assert finding.evidence.startswith("t003, a rerun of t001, kept its GPU busy for 50%")


def test_reruns_are_timed_against_each_other_alone(found_in):
    assert found_in(trace(gpus=1, speed=70), *reruns({"speed": 100}, {"speed": 95})) == {}
    [finding] = found_in(trace(gpus=1, speed=70), *reruns({"speed": 100}, {"speed": 75})).values()
    assert (finding.kind, finding.trials) == ("uneven_timings", ("t003",))
    assert "max_concurrent" not in finding.remedy


def test_a_fault_is_told_once_with_the_winner_first_and_then_the_worst(found_in):
    waits = [trace(f"t00{n}", gpus=1, data_wait_share=share) for n, share in enumerate([0.3, 0.2, 0.01, 0.6])]
    hot = trace("t004", gpus=1, throttled=1)
    found = found_in(*waits, hot)
    assert list(found) == ["starved_loader", "throttling"]
    assert found["starved_loader"].trials == ("t001", "t003", "t000")
    assert found_in(*waits, best="t002")["starved_loader"].evidence.startswith("The worst, t003, waited")


@pytest.mark.parametrize(
    ("ceiling", "title", "remedy"),
    [
        (400, "The winner trained at 95%", "Only a faster network"),
        (760, "The winner trained at 50%", "loading took 2% and synchronising took 5%"),
        (304, "The winner trained at 125%", "timed for about a second"),
    ],
)
def test_the_share_of_the_ceiling_is_a_note(found_in, ceiling, title, remedy):
    [note] = found_in(trace(network_only_images_per_s=ceiling)).values()
    assert (note.title, note.is_fault) == (f"{title} of the speed of its network alone", False)
    assert remedy in note.remedy


def test_the_note_points_at_loading_where_that_is_most_of_the_gap(found_in):
    assert "Faster loading" in found_in(trace(network_only_images_per_s=760, data_wait_share=0.4))["ceiling"].remedy


def test_what_could_not_be_checked_is_said(found_in, monkeypatch):
    assert list(found_in(ALONE, (trace()[0], []))) == ["unchecked"]
    assert list(found_in(trace(images_seen=9 * 256, data_wait_share=0.9))) == ["too_short"]
    monkeypatch.setattr(findings, "_MOST_SAMPLES", 1)
    found = found_in(*(trace(f"t00{n}", busy=50) for n in range(5)))
    assert found["low_utilization"].trials == ("t001",)
    assert "not checked in 4 of 5 trials" in found["unchecked"].title


def test_cpu_ranks_are_never_called_gpus(found_in):
    slow = trace(device="cpu", card_memory_mib=None, speed=150, sync_share_by_rank=[0.2, 0.5, 0.5, 0.5])[0]
    found = found_in((replace(ALONE[0], device="cpu", card_memory_mib=None, data_wait_share=0.7), []), (slow, []))
    assert set(found) == {"slow_rank", "costly_sync", "starved_loader"}
    assert not re.search("GPU|nvidia", str([(f.title, f.evidence, f.remedy) for f in found.values()]))


def test_a_speed_up_compares_like_with_like_and_pools_timings():
    trials = [
        *(trial(f"t{n}", speed=speed, layout=(1, 64, 2)) for n, speed in enumerate([90, 100, 500])),
        trial("t3", speed=360, layout=(4, 256, 2)),
        trial("t4", speed=250, layout=(4, 64, 2)),
        trial("t5", speed=999, layout=(2, 128, 2), status="diverged"),
        trial("t6", speed=200, layout=(2, 32, 2)),
        trial("t7", speed=300, layout=(4, 256, 2), optimizer="muon"),
    ]
    gains = {layout: (gain.reference.gpus, gain.factor) for (layout, *_), gain in speedups(trials).items()}
    assert gains == {Layout(4, 256, 2): (1, 3.6), Layout(4, 64, 2): (2, 1.25)}
    [(key, gain)] = speedups(trials, same_global_batch=True).items()
    assert (key, gain.factor) == ((Layout(4, 64, 2), "recipe", ""), 2.5)
    assert [round(expected_speedup(times), 2) for times in (1, 2, 4, 8)] == [1, 1.75, 3.5, 6.55]


def test_the_second_after_an_evaluation_does_not_count_as_training(found_in):
    def resting_until(end):
        return found_in(trace(gpus=1, speed=0.11 * IMAGES, busy=lambda _, done: 0 if 0.5 < done <= end else 99))

    assert "falling_utilization" not in resting_until(0.6)
    assert "falling_utilization" in resting_until(0.7)


def test_huge_images_really_starve_the_loader(found_in, alone, demo_data, tmp_path, monkeypatch):
    monkeypatch.setattr("trainers._engine.validation.CALIBRATION_IMAGES", 4)
    huge = tmp_path / "huge"
    for split in ("train", "val"):
        (huge / split).mkdir(parents=True)
        for path in sorted((demo_data.parent / split).glob("*.jpg"))[:2]:
            cv2.imwrite(str(huge / split / f"{path.stem}.png"), cv2.resize(cv2.imread(str(path)), (800, 800)))
            shutil.copy(path.with_suffix(".txt"), huge / split)
    group = alone()

    def diagnosed(data, updates, cache_bytes=None):
        project = read_project(demo_cfg(), data, None)
        reports = train(project, spec_of(project, (1, 4, 1), updates, cache_bytes=cache_bytes), group)
        last = [report for report in reports if isinstance(report, Progress)][-1]
        measured = {"images_seen": last.images_seen, "data_wait_share": last.data_wait_share}
        return found_in((trial("t001", speed=last.images_per_s, layout=(1, 4, 1), device="cpu", **measured), []))

    assert list(diagnosed(huge.joinpath(shutil.copy(demo_data, huge)), 12, cache_bytes=0)) == ["starved_loader"]
    assert diagnosed(demo_data, 100) == {}

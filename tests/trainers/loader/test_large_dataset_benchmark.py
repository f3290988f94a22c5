"""The benchmark of a dataset that exceeds the image cache."""

import json
import re

import pytest
import torch

from benchmarks.speed import large_dataset, photos
from tests.support import demo_text


def test_it_times_images_within_and_beyond_the_cache(tmp_path, monkeypatch, capsys):
    generate = photos.generate
    monkeypatch.setattr(photos, "generate", lambda folder, _: generate(folder, 4))  # A trial repeats them.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (cfg := tmp_path / "net.cfg").write_text(demo_text(width=32, height=32))
    options = ["--images=640", "--cache-gib=0.001", "--cores=1", "--execution=eager"]
    monkeypatch.setattr("sys.argv", ["large_dataset", str(tmp_path), str(cfg), *options])

    assert large_dataset.main() == 0
    printed = capsys.readouterr().out
    beyond, within = (json.loads(line) for line in printed.splitlines() if line.startswith("  {"))
    assert 0 < beyond["cached_share"] < within["cached_share"] == 1
    speeds = [float(each.replace(",", "")) for each in re.findall(r": ([\d,]+) images/s", printed)]
    [share] = re.findall(r"640 images beyond the cache, 1 cores: ([\d.]+)%", printed)
    assert float(share) / 100 == pytest.approx(speeds[0] / speeds[1], rel=0.01 + 2 / min(speeds))  # All are rounded.

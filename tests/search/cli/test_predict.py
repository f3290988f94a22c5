"""`predict`, from the command line to the picture and the JSON."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from search._cli.main import main
from tests.backends import needs_ultralytics
from tests.exports import lively_network, write_network
from tests.support import demo_text
from tests.trainers.export.test_export_pt import lively
from tests.ultralytics_models import SMALL
from trainers._evaluation.detection import detect
from trainers._evaluation.drawing import Box, colour_of, drawn

NETWORK = ["net.cfg", "net.weights"]


@pytest.fixture(autouse=True)
def network(tmp_path, monkeypatch, demo_data):
    monkeypatch.chdir(tmp_path)
    Image.open(demo_data.parent / "val/0001.jpg").resize((300, 200)).save("wide.png")
    write_network(tmp_path, demo_text(), network := lively_network(demo_text()))
    return network


def detections(capsys, *arguments):
    assert main(["predict", *arguments, "-o", "out/boxes.png", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_boxes_are_those_that_are_scored_in_the_images_own_pixels(capsys, network):
    [rows] = detect(network, ["wide.png"], 1, 1)
    least = f"{rows[9:11, 4].mean():.7f}"
    document = detections(capsys, *NETWORK, "wide.png", "--data", "demo", "--min-score", least)
    assert (document["width"], document["height"], len(document["detections"])) == (300, 200, 10)
    for found, (x, y, width, height, score, label) in zip(document["detections"], rows.tolist(), strict=False):
        corners = {"x_min": 300 * (x - width / 2), "y_min": 200 * (y - height / 2)}
        corners |= {"x_max": 300 * (x + width / 2), "y_max": 200 * (y + height / 2)}
        name = ("disc", "square", "triangle")[int(label)]
        assert found == pytest.approx({"class_id": label, "class_name": name, "score": score, **corners}, abs=1e-3)
    boxes = [Box(**each) for each in document["detections"]]
    assert Path("out/boxes.png").read_bytes() == drawn(np.array(Image.open("wide.png")), boxes, "PNG")


def test_a_box_is_drawn_on_its_edges_and_any_box_or_name_can_be(tmp_path):
    boxes = [Box(1, "a", 0.9, 50, 60, 120, 150), Box(2, "ü\n細胞\0", 0.5, 290, -1e30, 280, 1e30)]
    (tmp_path / "a.png").write_bytes(drawn(np.zeros((200, 300, 3), np.uint8), boxes, "PNG"))
    picture = Image.open(tmp_path / "a.png")
    assert {picture.getpixel(at) for at in ((50, 100), (120, 100), (100, 60), (100, 150))} == {colour_of(1)}
    assert {picture.getpixel(at) for at in ((51, 100), (121, 100), (100, 151))} == {(0, 0, 0)}


def test_the_table_has_class_numbers_without_a_dataset_and_no_object_is_no_error(capsys):
    assert main(["predict", *NETWORK, "wide.png", "-o", "a.JPG"]) == 0
    _, *rows, wrote, hint = capsys.readouterr().out.splitlines()
    assert wrote == f"Wrote a.JPG: {len(rows)} objects with a score of at least 0.25" and "--data" in hint
    assert {row.split()[0] for row in rows} <= set("012") and Image.open("a.JPG").format == "JPEG"
    assert detections(capsys, *NETWORK, "wide.png", "--min-score", "1")["detections"] == []
    assert np.array_equal(Image.open("out/boxes.png"), Image.open("wide.png"))


@needs_ultralytics
def test_an_ultralytics_model_brings_its_names(capsys):
    Path("best.pt").write_bytes(lively(SMALL)[0])
    document = detections(capsys, "best.pt", "wide.png", "--min-score", "0")
    names = {each["class_name"] for each in document["detections"]}
    assert names and names <= {"disc", "square", "triangle"} and document["min_score"] == 0.001


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.cfg net.weights wide.png -o wide.png", "never overwritten"),
        ("net.cfg net.weights wide.png -o a.json", "--json prints JSON"),
        ("net.cfg net.weights net.cfg -o a.png", "net.cfg: cannot be decoded"),
        ("net.cfg net.weights absent.jpg -o a.png", "absent.jpg"),
        ("net.cfg wide.png -o a.png", "is no model"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(capsys, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["predict", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_name_that_the_font_lacks_is_drawn_as_its_class_number():
    def picture(name):
        return drawn(np.zeros((64, 64, 3), np.uint8), [Box(7, name, 0.9, 5, 20, 40, 50)], "PNG")

    assert picture("Fußgänger") == picture("7") != picture("walker")

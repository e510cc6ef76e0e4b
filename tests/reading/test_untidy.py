"""Untidy tables, images and copies of named data sets give the right value, or a refusal that names the cause."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, load, patterned, pixels, refused, run, save_encoder, save_images
from PIL import Image

import common
from disentangled_io import named

pytestmark = pytest.mark.usefixtures("no_pictures")
LEARN, ROWS = "supervised --arch pixels --epochs 1", np.arange(40)


def table(delimiter=",", **columns):
    save_images("set", patterned(ROWS % 2, 8))
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        rows = zip(map("{:03}.png".format, ROWS), *columns.values(), strict=True)
        csv.writer(file, delimiter=delimiter).writerows([["file", *columns], *rows])
    return "--labels t.csv"


def by_row(data, factor):
    whole = common.join_splits(list(data.splits.values()))
    return whole.factors[factor][np.argsort(whole.names())]


# ---- Tables ----------------------------------------------------------------------------------------------------------


def test_a_column_headed_hash_is_like_any_other():
    usual = load("set", table(label=ROWS % 2, row=ROWS[::-1]))
    data = load("set", table(label=ROWS % 2, **{"#": ROWS[::-1]}))
    assert data.test.names() == usual.test.names() and (by_row(data, "#") == ROWS[::-1]).all()


def test_two_headings_of_the_class_must_agree():
    assert "any of class, label" in refused(LEARN, "--dataset set", table(label=ROWS % 2, Class=ROWS % 3))
    assert len(load("set", "--labels t.csv --label label").classes) == 2
    assert len(load("set", "--labels t.csv --label class").classes) == 3
    assert load("set", table(label=ROWS % 2, Class=["ant", "bee"] * 20)).classes == ["ant", "bee"]


@pytest.mark.parametrize("thousands, point, delimiter", [",.,", ".,;", "'.;", " ,;", ",.;"])
@pytest.mark.parametrize("weights", [900.5 + 13.25 * ROWS, 998_000 + 123.5 * ROWS])
def test_a_measurement_may_have_thousands_marks(weights, thousands, point, delimiter):
    cells = [f"{weight:,.2f}".translate({ord(","): thousands, ord("."): point}) for weight in weights]
    data = load("set", table(delimiter, label=ROWS % 2, weight=["NA", *cells[1:]]))
    np.testing.assert_array_equal(by_row(data, "weight"), [np.nan, *weights[1:]])


def test_whole_numbers_with_thousands_marks_keep_their_order():
    data = load("set", table(label=ROWS % 2, size=["950", "1.200", "20.000", "1.200.000"] * 10), "--group none")
    assert data.values["size"] == ["950", "1200", "20000", "1200000"]


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.1f}%", "{:.1f} kg", "1,20,{:.1f}"])
def test_a_measurement_with_a_unit_never_becomes_a_class_for_each_row(form):
    flags = table(label=ROWS % 2, price=[form.format(100.5 + row) for row in ROWS])
    assert "with units or marks" in refused(LEARN, "--dataset set --factors label price", flags)
    assert "price" not in load("set", flags).train.factors


@pytest.mark.parametrize("cells", [["blurry", "Blurry"], ["ok", "?"], ["1,200", "3"]])
def test_an_unclear_column_stops_only_what_would_score_it(cells):
    flags = table(label=["NA", *(["cat", "dog"] * 20)[1:]], notes=cells * 20, site=ROWS % 3)
    data = load("set", flags)
    assert data.classes == ["cat", "dog"] and list(data.train.factors) == ["class", "site"]
    assert any("nothing scores" in notice and "'notes'" in notice for notice in data.notes.notices)
    for naming in ("--label notes", "--group notes", "--factors label notes"):
        assert "'notes'" in refused(LEARN, "--dataset set", flags, naming)
    assert "name the others with --factors" in refused(
        "eval_disentangle --dataset set --checkpoint", save_encoder("e.pt"), flags
    )


def test_an_unclear_class_does_not_stop_another_label_and_an_unclear_patient_does():
    assert load("set", table(label=["a", "A"] * 20, site=ROWS % 3), "--label site").classes == ["0", "1", "2"]
    assert "'patient'" in refused(LEARN, "--dataset set", table(label=ROWS % 2, patient=["p1", "P1"] * 20))


def test_an_unknown_label_lists_the_columns_and_a_second_split_is_refused():
    flags = table(**{f"column{i}": ROWS % (i + 2) for i in range(12)})
    message = refused(LEARN, "--dataset set --label colour", flags)
    assert "columns of t.csv" in message and all(f"column{i}" in message for i in range(12))
    assert "both column0=1 and column1=2" in refused(LEARN, "--dataset set --split column0=1 --split column1=2", flags)


# ---- Images ----------------------------------------------------------------------------------------------------------


def test_a_png_with_large_metadata_is_read():
    images = patterned([0, 1], 8)
    save_images("set", images)
    Image.fromarray(images[1]).save("set/001.png", icc_profile=bytes(3_000_000))
    assert (pixels(load("set").train) == images).all()


def test_a_band_of_no_stated_kind_is_refused_but_a_stored_run_resumes_on_it():
    Path("set").mkdir()
    for i, image in enumerate(patterned(ROWS[:4], 8)):
        Image.fromarray(image).save(f"set/{i}.tif")
    run("vaes --arch mlp --epochs 1 --dataset set --out run")
    for path in Path("set").iterdir():
        Image.open(path).convert("RGBX").save(path)
    assert "4 file(s) have a fourth band" in refused("vaes --dataset set --skip-bad-images")
    run("vaes --arch mlp --epochs 2 --dataset set --out run --resume")
    assert checkpoint("run")["epoch"] == 2


# ---- Copies of named data sets ---------------------------------------------------------------------------------------


def write_named(name, train, test, held_out="val"):
    for seed, home in enumerate([*(f"train/{each}" for each in train), *(f"{held_out}/{each}" for each in test)]):
        save_images(f"data/{name}/{home}", patterned([seed] * 2, 8, seed))


@pytest.mark.parametrize(
    "name, train, test, cause",
    [
        ("cifar10", [""], [""], "folder per class"),
        ("cifar10", "ab", [""], "all 2 val image(s) of cifar10 are in no folder of a training class"),
        ("cifar10", "ab", "", "has no test folder"),
        ("imagenet", "ab", "12", "all 4 test image(s) of imagenet are in no folder of a training class"),
        ("imagenet100", "abc", "12", "in no folder of a training class"),
        ("imagenet100", "ab", "ab", "has 2 class folders, and only 2 of the paper's"),
    ],
)
def test_an_incomplete_copy_is_refused(name, train, test, cause, monkeypatch):
    monkeypatch.setattr(named, "IMAGENET100", list("abc"))
    write_named(name, train, test)
    assert cause in refused(LEARN, "--image-size 8 --dataset", name)


def test_a_copy_s_own_hundred_classes_are_read_and_an_older_run_keeps_its_few(monkeypatch):
    monkeypatch.setattr(named, "IMAGENET100", list("abc"))
    write_named("imagenet100", "abz", "abz")
    data = load("imagenet100", "--image-size 8")
    assert data.classes == list("abz") and any("Only 2 are the paper's" in each for each in data.notes.notices)

    command = LEARN, "--dataset imagenet100 --image-size 8 --out run --resume"
    with monkeypatch.context() as then:
        then.setattr(named, "IMAGENET100", list("ab"))
        run(*command)
    torch.save(checkpoint("run") | {"format": 5, "began": 5}, "run/checkpoint.pt")
    run(*command, "--epochs 2")
    assert checkpoint("run")["model"]["head.bias"].shape == (2,)


def test_held_out_classes_that_training_lacks_are_named():
    write_named("imagenet", "ab", "abc")
    data = load("imagenet", "--image-size 8")
    assert len(data.test) == 4 and any("2 test image(s) of imagenet are in no" in each for each in data.notes.notices)


@pytest.mark.parametrize("spoilt, cause", [("", "no image could be read"), ("test", "no readable test image")])
def test_a_split_whose_every_file_is_skipped_is_refused(spoilt, cause):
    write_named("cifar10", "ab", "ab", "test")
    for path in Path("data/cifar10", spoilt).rglob("*.png"):
        path.write_text("no image")
    assert cause in refused(LEARN, "--dataset cifar10 --skip-bad-images")


# ---- Jobs ------------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("variables", [{}, {"RANK": "0"}, {"RANK": "", "MASTER_ADDR": "x", "MASTER_PORT": "1"}])
def test_half_of_torchrun_s_variables_are_refused(variables, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", **variables}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun did not start this process" in refused(LEARN)


def test_resuming_needs_no_init_and_removes_what_a_killed_save_left(tiny):
    run("supervised --epochs 1 --out run --dataset", tiny, "--init", save_encoder("start.pt"))
    shutil.move("start.pt", "moved.pt")
    leftover, mine = Path("run/.checkpoint.pt.0123abcd.partial"), Path("run/notes.partial")
    leftover.touch(), mine.touch()
    resume = "supervised --epochs 2 --out run --resume --init moved.pt --dataset", tiny
    assert "--lr was" in refused(*resume, "--lr 0.5") and leftover.exists()
    run(*resume)
    assert checkpoint("run")["epoch"] == 2 and mine.exists() and not leftover.exists()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_file_is_named_and_the_advice_works():
    from torchvision.models import resnet18

    torch.jit.script(resnet18()).save("model.pt")
    with pytest.raises(common.UserError, match=r"TorchScript.*torch.jit.load\(PATH\).state_dict\(\)"):
        common.load_encoder("model.pt")
    torch.save(torch.jit.load("model.pt").state_dict(), "weights.pt")
    assert common.load_encoder("weights.pt").dim == 512

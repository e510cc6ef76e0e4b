"""The test set stays put, and a checkpoint is never tested on what it was trained on."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import release
from helpers import load, patterned, run, save_images
from PIL import Image

pytestmark = pytest.mark.usefixtures("no_pictures")


def recorded(folder, part):
    with open(f"{folder}/split.csv", encoding="utf-8") as file:
        return {row["file"] for row in csv.DictReader(file) if row["split"] == part}


def photos(root="set", count=10):
    for label, name in enumerate(("ant", "bee")):
        save_images(f"{root}/{name}", patterned([label] * count, 8))


@pytest.mark.parametrize("most", [10_000, 6])
def test_one_file_more_or_less_moves_at_most_one_other(most, monkeypatch):
    monkeypatch.setattr("disentangled_io.data.MAX_HELD_OUT", most)
    photos(count=12)
    before = set(load("set").test.names())
    for step in range(16):
        name = f"ant/new {step}.png" if step < 10 else f"bee/{step - 10:03d}.png"
        if step < 10:
            Image.fromarray(patterned([0], 8, seed=1 + step)[0]).save(f"set/{name}")
        else:
            os.remove(f"set/{name}")
        after = set(load("set").test.names())
        assert len((before ^ after) - {name}) <= 1 and 0 < len(after) <= most
        before = after
    os.rename("set", "moved")
    assert set(load("moved", "--seed 3").test.names()) == after


@pytest.mark.parametrize("name", ["supervised", "moco"])
def test_a_run_of_format_1_is_evaluated_on_its_own_split_wherever_the_files_lie(name):
    release.write_data()
    os.rename("photos", "moved")
    run("eval_transfer --protocol knn --dataset moved --out scores --checkpoint", release.STORED[1] / name)
    files = [f"{folder}/{i:03d}.png" for folder in ("ant", "bee") for i in range(10)]
    order = np.random.default_rng(20_211_206).permutation(20)  # how format 1 drew two of each class
    then = {files[row] for row in [*order[order < 10][:2], *order[order >= 10][:2]]}
    assert recorded("scores", "test") == then != set(load("moved").test.names())


def test_rows_with_an_unknown_factor_are_not_scored():
    save_images("set", patterned(np.arange(40) % 2, 8))
    rows = [f"{i:03d},{'ab'[i % 2]},{'' if i % 4 == 0 else i / 7}" for i in range(40)]
    Path("labels.csv").write_text("\n".join(["file,kind,size", *rows]))
    run("supervised --dataset set --labels labels.csv --arch mlp --epochs 1 --out run")
    results = run("eval_disentangle --checkpoint run --fast --out scores")
    assert sum(results["samples"]) == 30 and results["factors"] == ["class", "size"]

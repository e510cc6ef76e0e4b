"""A run knows its images by their content, whatever has been renamed, moved or sorted since."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import release
import torch
from helpers import checkpoint, load, pixels, refused, run, save_encoder, save_images

pytestmark = pytest.mark.usefixtures("no_pictures")
SUPERVISED = "supervised --arch mlp --epochs 1"
UNSUPERVISED = "simclr_ipirm --arch mlp --epochs 1 --partition none"
KNN = "eval_transfer --protocol knn"


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def photos(isolated):
    for seed, name in enumerate("ab"):
        save_images(f"set/{name}", noise(30, seed))


def contents(folder, names):
    return {Path(folder, name).read_bytes() for name in names}


def listed(out, part):
    rows = [line.split(",") for line in Path(out, "split.csv").read_text().splitlines()]
    return [row[0] for row in rows if row[1] == part]


def rename(change):
    for path in list(Path("set").rglob("*.png")):
        path.rename(path.with_name(change(path.name)))


def test_trained_images_are_counted_and_left_out_and_the_record_stays(capsys):
    run(SUPERVISED, "--dataset set --out run")
    trained = contents("set", listed("run", "train"))
    rename(lambda name: f"IMG_{name}")
    os.rename("set", "moved")
    test = contents("moved", load("moved").test.names())
    leaked = len(test & trained)
    results = run(KNN, "--checkpoint run --dataset moved --out scores")
    assert 0 < leaked == results["test_images_trained_on"] and results["test_images"] == len(test) - leaked
    assert contents("moved", listed("scores", "test")) == test - trained
    assert f"leaving out {leaked} of {len(test)} test image(s)" in capsys.readouterr().out

    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "other images" in refused(SUPERVISED, "--dataset moved --out run --resume --epochs 2")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_pretraining_on_everything_is_a_fair_use_and_supervision_is_not(capsys):
    save_images("flat", np.concatenate([noise(30, 0), noise(30, 1)]))
    run(UNSUPERVISED, "--dataset flat --out run")
    results = run(KNN, "--checkpoint run --dataset set --out scores")
    assert results["test_images_trained_on"] == results["test_images"] == 12
    assert "trained on 12 of 12 test image(s). It saw no label" in capsys.readouterr().out
    run(SUPERVISED, "--dataset set --out labelled")
    assert "all 10 test images, with labels" in refused(KNN, "--checkpoint labelled --dataset set --validation")


@pytest.mark.parametrize("dataset", ["set --labels t.csv", "set.npz"])
def test_no_flag_moves_the_test_set(dataset):
    rows = [f"{name}/{i:03d},{name},{i % 3}" for name in "ab" for i in range(30)]
    Path("t.csv").write_text("\n".join(["file,label,site", *rows]))
    np.savez("set.npz", images=noise(60), labels=np.arange(60) // 30, factors=np.arange(60) % 3, factor_names=["site"])
    run(SUPERVISED, "--out run --dataset", dataset)
    results = run(KNN, "--checkpoint run --factors site --out scores --dataset", dataset.replace("t.csv", "./t.csv"))
    assert (results["test_images_trained_on"], results["test_images"]) == (0, 12)


def test_an_array_is_known_in_another_order_and_through_init():
    images, labels = noise(60), np.arange(60) % 2
    np.savez("set.npz", images=images, labels=labels)
    np.savez("turned.npz", images=images[::-1], labels=labels[::-1])
    run(SUPERVISED, "--dataset set.npz --out first")
    run(UNSUPERVISED, "--dataset cdigits --limit 20 --image-size 8 --init first --out second")
    shutil.rmtree("first")
    leaked = np.isin(59 - load("turned.npz").test.rows, load("set.npz").train.rows).sum()
    results = run("eval_disentangle --fast --checkpoint second --dataset turned.npz --out scores")
    assert 6 < leaked == results["test_images_trained_on"] and results["samples"][1] == 12 - leaked
    record = checkpoint("second")["images"]
    assert [(stage["supervised"], len(stage["train"])) for stage in record] == [(True, 48), (False, 20)]
    assert record[0]["train"].dtype == torch.int64


def test_compared_checkpoints_and_baselines_share_one_test_set():
    run(SUPERVISED, "--dataset set --out run")
    rename(lambda name: f"IMG_{name}")
    os.rename("set", "moved")  # and so they are other data
    results = run(KNN, "--dataset moved --baselines --out scores --checkpoint", save_encoder("other.pt"), "run run/")
    leaked = results["runs"][1]["test_images_trained_on"]
    assert leaked > 0 and [each["test_images_trained_on"] for each in results["runs"]] == [None, leaked, 0, 0]
    assert {each["test_images"] for each in results["runs"]} == {len(load("moved").test) - leaked}


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_copies_stay_on_one_side_in_any_file_format(suffix):
    for seed, name in enumerate("ab"):
        save_images(f"set/{name}/again", noise(30, seed)[::-1], suffix)
    data = load("set")
    train, test = ({image.tobytes() for image in pixels(split)} for split in (data.train, data.test))
    assert (len(data.test), len(test), len(train)) == (24, 12, 48) and not train & test


def test_a_given_test_set_loses_its_copies_of_training_images():
    shutil.move("set", "tree/train")
    for seed, name in enumerate("ab"):
        save_images(f"tree/test/{name}", [*noise(30, seed)[:2], *noise(3, 5 + seed)], ".bmp")
    assert run(SUPERVISED, "--dataset tree --out run")["test_images_trained_on"] == 4
    results = run(KNN, "--checkpoint run --dataset tree --out scores")
    assert (results["test_images_trained_on"], results["test_images"]) == (4, 6)
    assert listed("run", "test") == listed("scores", "test")


@pytest.mark.parametrize("first", [SUPERVISED, UNSUPERVISED])
def test_a_trainer_leaves_out_what_its_init_was_trained_on(first):
    held_out = load("set").test
    np.savez("some.npz", x_train=pixels(held_out)[:4], y_train=[0, 1, 0, 1])
    run(first, "--dataset some.npz --out first")
    for epochs in (1, 2):
        results = run(SUPERVISED, "--dataset set --init first --out second --resume --epochs", epochs)
        assert (results["test_images_trained_on"], len(listed("second", "test"))) == (2, 10)


def test_a_patient_who_was_trained_on_is_left_out_with_all_their_images():
    def table(test):
        rows = [f"{name}/{i:03d},{name},{name}{i // 2},{test(i)}" for name in "ab" for i in range(30)]
        Path("t.csv").write_text("\n".join(["file,class,patient,split", *rows]))

    table(lambda i: "train" if i < 21 else "test")
    run(SUPERVISED, "--dataset set --labels t.csv --group none --out run")
    table(lambda i: "train" if i < 20 else "test")
    assert run(KNN, "--checkpoint run --dataset set --labels t.csv --group patient --out scores")["test_images"] == 16


def test_an_evaluation_on_a_run_s_own_data_keeps_its_groups():
    np.savez("set.npz", images=noise(60), labels=np.arange(60) // 30, slide=np.arange(60) // 3)
    trained = run(SUPERVISED, "--dataset set.npz --group slide --out run")
    results = run(KNN, "--checkpoint run --dataset ./set.npz --out scores")
    assert (results["test_images"], results["accuracy"]) == (12, trained["knn_mean_per_class"])


def test_our_small_digits_lose_the_test_images_that_were_trained_on():
    test = load("cdigits").test
    np.savez("some.npz", images=test.images()[:50], labels=np.arange(50) % 2)
    run(SUPERVISED, "--dataset some.npz --out run")
    results = run(KNN, "--checkpoint run --dataset cdigits --out scores")
    assert (results["test_images_trained_on"], results["test_images"]) == (40, len(test) - 40)


def embedded(*flags):
    shutil.rmtree("out", ignore_errors=True)
    run("embed --checkpoint run --out out", *flags)
    with np.load("out/embeddings.npz") as file:
        return {part: file["files"][file["splits"] == part].tolist() for part in ("train", "val", "test")}


def test_embed_gives_the_trainer_s_splits():
    shutil.move("set", "tree/train")
    save_images("tree/test", noise(5, 9))
    run(SUPERVISED, "--dataset tree --out run")
    held_out = contents("tree", listed("run", "test"))
    assert not contents("tree", sum(embedded("--dataset tree --validation").values(), [])) & held_out
    for path in list(Path("tree/train").rglob("*.png")):
        path.rename(path.with_name(f"IMG_{path.name}"))
    parts = embedded("--dataset tree")
    assert contents("tree", parts["test"]) == held_out | contents("tree/test", os.listdir("tree/test"))
    assert len(parts["train"]) == 48


def test_a_run_of_format_2_keeps_its_protection(capsys):
    release.write_data()
    stored = release.STORED[2] / "moco"
    Path("photos", listed(stored, "test")[0]).unlink()
    results = run(KNN, "--dataset photos --out scores --checkpoint", stored)
    assert "photos has changed" in capsys.readouterr().out and results["test_images_trained_on"] == 1
    assert set(listed("scores", "test")) < set(listed(stored, "test"))


@pytest.mark.parametrize("number, changed", [(1, False), (2, False), (2, True), (3, False), (3, True)])
def test_a_run_of_any_format_is_not_tested_on_its_training_images(number, changed):
    release.write_data()
    stored = release.STORED[number] / "moco"
    trained = [name for name, _ in json.loads((stored.parent / "splits.json").read_text())["moco"]["train"]]
    for name in load("photos").test.names()[::2] if changed else ():  # so that others are held out today
        Path("photos", name).unlink()
    run(KNN, "--dataset photos --out scores --checkpoint", stored)
    assert listed("scores", "test") and not set(listed("scores", "test")) & set(trained)

"""An evaluation interprets the files once, as they are now, for all of its checkpoints."""

import csv
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import release
import torch
from helpers import checkpoint, load, patterned, refused, run, save_encoder, save_images
from PIL import Image

import common
import eval_transfer
from disentangled_io import own

pytestmark = pytest.mark.usefixtures("no_pictures")
LEARN = "supervised --arch pixels --epochs 1"
KNN = "eval_transfer --protocol knn"
COUNT = 60
COLOUR, GRADE = np.arange(COUNT) % 2, np.arange(COUNT) // 2 % 3  # the pixels show only the colour


def write_table(path="t.csv", **columns):
    rows = zip(range(COUNT), *columns.values(), strict=False)
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in [["file", *columns], *rows]))


@pytest.fixture(autouse=True)
def images(isolated):
    Path("set").mkdir()
    for i, image in enumerate(patterned(COLOUR, 8)):
        Image.fromarray(image).save(f"set/{i}.png")
    write_table(label=COLOUR, grade=GRADE)


def score(*flags, script=KNN):
    shutil.rmtree("out", ignore_errors=True)
    return run(script, "--out out", *flags)


def stems(out, part):
    with open(f"{out}/split.csv") as file:
        return {Path(row["file"]).stem for row in csv.DictReader(file) if row["split"] == part}


def read(key):
    return json.loads(Path("out/config.json").read_text())["read"][key]


def embedded(*flags):
    score("--checkpoint run", *flags, script="embed")
    with np.load("out/embeddings.npz") as file:
        return dict(file)


# ---- The flags -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "one, other, flag",
    [
        ("", "--label grade", "--label"),
        ("", "--factors label", "--factors"),
        ("", "--group grade", "--group"),
        ("--split grade=0", "--split grade=1", "--split"),
        ("", "--labels other.csv", "--labels"),
        ("", "--label LABEL", None),
        ("", "--group none --split none --exact-labels", None),
        ("", "--factors label grade --labels copy.csv --skip-bad-images", None),
    ],
)
def test_runs_that_read_the_files_otherwise_are_refused_unless_it_comes_to_the_same(one, other, flag):
    write_table("other.csv", label=GRADE)
    shutil.copy("t.csv", "copy.csv")
    for out, flags in (("one", one), ("other", other)):
        run(LEARN, "--dataset set --out", out, flags, "" if "--labels" in flags else "--labels t.csv")
    both = "--checkpoint one other --dataset set"
    if flag:
        assert f"give {flag}, or score each alone" in refused(KNN, both)
    else:
        assert [each["accuracy"] for each in score(both)["runs"]] == [1, 1]


def test_a_given_label_serves_every_checkpoint_and_the_files_are_read_once():
    run(LEARN, "--dataset set --labels t.csv --out one")
    run(LEARN, "--dataset set --labels t.csv --label grade --image-size 4 --out other")
    with mock.patch.object(own, "assign", wraps=own.assign) as assign:
        runs = score("--checkpoint one other", save_encoder("e.pt"), "--dataset set --label label")["runs"]
    unseen = stems("one", "test") & stems("other", "test")
    assert assign.call_count == 1 and [each["test_images"] for each in runs] == [len(unseen)] * 3
    assert [each["accuracy"] for each in runs[:2]] == [1, 1]


def test_a_corrected_table_counts_and_minus_one_is_no_class():
    write_table(label=GRADE % 2, grade=np.where(GRADE == 0, -1, COLOUR + 1))
    run(LEARN, "--dataset set --labels t.csv --out run")
    assert score("--checkpoint run --dataset set --label grade")["accuracy"] == 1
    assert set(read("datasets")["set"]["classes"]) == {"1", "2", "(unlabelled)"}
    write_table(label=COLOUR)
    assert score("--checkpoint run --dataset set")["accuracy"] == 1 and stems("out", "test") == stems("run", "test")


def test_the_table_is_sought_beside_the_folder_and_then_where_it_was():
    run(LEARN, "--dataset set --labels t.csv --label grade --out run")
    shutil.copytree("set", "elsewhere/moved")
    Image.fromarray(patterned([0], 8, seed=9)[0]).save("elsewhere/moved/new.png")
    command = "--checkpoint run --dataset elsewhere/moved"
    score(command)
    assert f"with --labels {Path('t.csv').resolve()}, --label grade" in str(read("notices"))
    write_table("elsewhere/t.csv", grade=COLOUR)
    assert score(command)["accuracy"] == 1 and stems("out", "test") == stems("run", "test")
    os.remove("t.csv"), os.remove("elsewhere/t.csv")
    assert "t.csv, which is not there. Give --labels" in refused(KNN, command)


def test_other_pictures_with_the_same_names_are_other_data():
    run(LEARN, "--dataset set --labels t.csv --out run")
    for i, image in enumerate(patterned(COLOUR, 8, seed=1)):
        Image.fromarray(image).save(f"set/{i}.png")
    os.rename("set", "others")
    assert "no labelled classes" in refused(KNN, "--checkpoint run --dataset others")


def test_a_moved_run_of_format_4_knows_its_data_even_with_a_limit():
    release.write_data()
    os.rename("numbered", "moved")
    score("--dataset moved --validation --checkpoint", release.STORED[4] / "validation")
    assert "--label site" in str(read("notices"))


def test_both_colour_biases_are_inherited_or_neither():
    trained = run(LEARN, "--colour-bias 0.95 --test-colour-bias 0 --limit 300 --out run")
    assert score("--checkpoint run --dataset CDigits --limit 300")["accuracy"] == trained["knn_mean_per_class"] < 0.6
    assert score("--checkpoint run --dataset cdigits --limit 300 --colour-bias 0.5")["accuracy"] > 0.8

    for out, flags in (("plain", ""), ("spelled", "--colour-bias 0.5 --test-colour-bias 0.5 --label digit")):
        run(LEARN, "--limit 20 --out", out, flags)
    assert len(score("--checkpoint plain spelled --dataset cdigits --limit 20")["runs"]) == 2
    assert "give --colour-bias and --test-colour-bias" in refused(KNN, "--checkpoint plain run --dataset cdigits")


@pytest.mark.parametrize("test_bias, fitted_on", [(None, 60_000), (0.5, 50_000)])
def test_no_probe_learns_from_validation_digits_of_another_bias(test_bias, fitted_on, real):
    flags = f"--test-colour-bias {test_bias}" if test_bias else ""
    data = load("cmnist", "--colour-bias 0.95 --data-dir", real("MNIST").parent, flags)
    train, val, _ = eval_transfer.labelled_parts(data, common.Args(protocol="knn", limit=None, seed=0))
    assert len(train) + len(val) == fitted_on
    assert np.mean(val.factors["colour"] == (val.factors["digit"] >= 5)) == pytest.approx(0.95, abs=0.01)


def test_runs_of_several_data_sets_are_scored_in_one_call_and_each_set_is_read_once():
    for out, flags in (
        ("a", "--dataset set --labels t.csv"),
        ("b", "--limit 20"),
        ("c", "--dataset ./set --labels t.csv"),
    ):
        run(LEARN, "--image-size 4 --out", out, flags)
    with mock.patch.object(own, "assign", wraps=own.assign) as assign:
        runs = score("--checkpoint a b c --fast --train-size 40 --test-size 20", script="eval_disentangle")["runs"]
    assert [each["factors"] for each in runs] == [["class", "grade"], ["digit", "colour"], ["class", "grade"]]
    assert assign.call_count == 1


# ---- The sides -------------------------------------------------------------------------------------------------------


def convert():
    for path in list(Path("set").glob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=95)
        path.unlink()


def swap_names():
    """Those of one colour, so that the table stays true."""
    for i in range(0, COUNT, 4):
        os.rename(f"set/{i}.png", "spare"), os.rename(f"set/{i + 2}.png", f"set/{i}.png")
        os.rename("spare", f"set/{i + 2}.png")


@pytest.mark.parametrize("flags", ["", "--validation"])
def test_an_image_keeps_its_side_by_its_pixels_or_else_by_its_name(flags):
    run(LEARN, "--dataset set --labels t.csv --out run", flags)
    held = stems("run", "test")
    swap_names()
    assert score("--checkpoint run --dataset set", flags)["test_images_trained_on"] == 0
    assert stems("out", "test") == {str(int(name) ^ 2) if int(name) % 2 == 0 else name for name in held}
    swap_names()
    convert()
    score("--checkpoint run --dataset set", flags)
    assert stems("out", "test") == held


@pytest.mark.parametrize("number", [2, 3, 4, 5])
def test_a_converted_folder_is_not_scored_on_what_an_older_run_trained_on(number):
    release.write_data()
    for path in list(Path("photos").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=95)
        path.unlink()
    stored = release.STORED[number] / "moco"
    shutil.copytree(stored, "run")
    saved = checkpoint("run")
    saved["settings"]["script"] = "supervised"
    saved["images"] = [stage | {"supervised": True} for stage in saved.get("images", [])]
    torch.save(saved, "run/checkpoint.pt")
    try:
        score("--checkpoint run --dataset photos")
    except SystemExit as stop:
        assert number < 4 and "trained on all" in stop.code
    else:
        assert stems("out", "test") <= stems(stored, "test")


def test_converted_images_stay_out_of_another_split_too():
    run(LEARN, "--dataset set --labels t.csv --out run")
    convert()
    assert "trained on all" in refused(KNN, "--checkpoint run --dataset set --validation")
    assert score("--checkpoint run --dataset set --split grade=1")["test_images_trained_on"] > 10
    assert stems("out", "test") <= stems("run", "test")


def test_an_array_s_patients_keep_their_sides_when_its_rows_shift():
    def write(rows):
        images = patterned(COLOUR, 8)
        images[np.arange(COUNT) % 6 < 2] = 0
        np.savez(
            "set.npz", images=images[rows], labels=COLOUR[rows], patient=(np.arange(COUNT) // 6 * 2 + COLOUR)[rows]
        )

    write(np.r_[:54])
    run(LEARN, "--dataset set.npz --out run")
    (before,) = [each for each in json.loads(Path("run/config.json").read_text())["read"]["notices"] if "both" in each]
    write(np.r_[54:60, :54])
    score("--checkpoint run --dataset set.npz")
    (after,) = [each for each in read("notices") if "both" in each]
    assert set(re.findall(r"\d+", before.partition(":")[2])) <= set(re.findall(r"\d+", after.partition(":")[2]))


def test_a_patient_was_trained_on_even_through_images_that_are_not_scored_now():
    half, patients = np.arange(COUNT) % 6 < 2, np.arange(COUNT) // 6
    columns = dict(label=np.where(half, COLOUR, ""), grade=np.where(half, "", COLOUR), patient=patients)
    write_table(**columns, site=patients // 5)
    run(LEARN, "--dataset set --labels t.csv --out run")
    unseen = {int(name) // 6 for name in stems("run", "test")}
    site = min(unseen) // 5
    score("--checkpoint run --dataset set --label grade --split", f"site={site}")
    assert {int(name) // 6 for name in stems("out", "test")} == {each for each in unseen if each // 5 == site}


@pytest.mark.parametrize("first", [["note", "note"] + [""] * 58, [f"t{i}" for i in range(COUNT)]])
def test_a_first_column_of_notes_or_times_does_not_shrink_the_test_set(first):
    write_table(first=first, species=COLOUR)
    assert len(load("set", "--labels t.csv --label species").test) == 12


def test_a_moved_folder_is_known_though_most_of_it_was_never_decoded():
    shutil.move("set", "tree/train")
    save_images("tree/test", patterned([0] * 80, 8, seed=1))
    Path("t.csv").write_text(re.sub(r"(?m)^(\d+),", r"train/\1,", Path("t.csv").read_text()))
    run(LEARN, "--dataset tree --labels t.csv --label grade --out run")
    os.rename("tree", "moved")
    score("--checkpoint run --dataset moved")
    assert len(read("datasets")["moved"]["classes"]) == 3


def test_a_table_can_be_dropped_for_class_folders():
    run(LEARN, "--dataset set --labels t.csv --label grade --out run")
    for i in range(COUNT):
        os.renames(f"set/{i}.png", f"set/{COLOUR[i]}/{i}.png")
    assert score("--checkpoint run --dataset set --labels none")["accuracy"] == 1
    assert stems("out", "test") == stems("run", "test")


def test_images_that_get_a_label_later_go_by_the_hash():
    write_table(label=COLOUR[:10])
    run("simclr_ipirm --arch pixels --epochs 1 --partition none --dataset set --labels t.csv --out run")
    write_table(label=COLOUR)
    by_hash = {Path(name).stem for name in load("set", "--labels t.csv").test.names()}
    score("--checkpoint run --dataset set")
    assert stems("out", "test") == stems("run", "test") | {name for name in by_hash if int(name) >= 10}


def test_a_group_follows_its_images_training_wins_and_a_blank_speaks_for_none():
    patients = np.arange(COUNT) // 6 * 2 + COLOUR
    for i in range(COUNT):
        if i % 6 < 2:
            Image.new("RGB", (8, 8)).save(f"set/{i}.png")
    write_table(label=COLOUR, patient=patients)
    run(LEARN, "--dataset set --labels t.csv --out run")
    held = sorted({patients[int(name)] for name in stems("run", "test")})
    assert len(held) == 4 and len(stems("run", "test")) == 8
    score("--checkpoint run --dataset set")
    assert stems("out", "test") == stems("run", "test")

    trained = next(patient for patient in patients if patient not in held and patient % 2 == held[0] % 2)
    write_table(label=COLOUR, patient=np.where(patients == held[0], trained, patients))
    score("--checkpoint run --dataset set")
    assert {patients[int(name)] for name in stems("out", "test")} == set(held[1:])


# ---- embed.py --------------------------------------------------------------------------------------------------------


def test_embed_keeps_every_column_and_needs_no_table():
    write_table(label=COLOUR, grade=GRADE, patient=np.arange(COUNT) // 3, note=["a", "A"] * 30)
    run(LEARN, "--dataset set --labels t.csv --factors grade --out run")
    found = embedded("--dataset set")
    assert {"factor_class", "factor_patient", "factor_note"} < set(found) and len(found["class_names"]) == 3
    os.remove("t.csv")
    found = embedded("--dataset set")
    assert {name[:-4] for name in found["files"][found["splits"] == "test"]} == stems("run", "test")
    assert len(found["files"]) == COUNT and (found["labels"] == -1).all()
    assert embedded("--dataset set/3.png")["files"].tolist() == ["3.png"]


@pytest.mark.parametrize("dataset", ["tree", "parts.npz"])
def test_embed_never_calls_a_learnt_image_a_test_image(dataset):
    train, test = patterned(COLOUR[:10], 8), patterned(COLOUR[:4], 8, seed=1)
    test[3] = train[1]
    np.savez("parts.npz", x_train=train, y_train=COLOUR[:10], x_test=test, y_test=COLOUR[:4])
    for label in range(2):
        save_images(f"tree/train/{label}", train[label::2])
        save_images(f"tree/test/{label}", test[label::2])
    run(LEARN, "--out run --dataset", dataset)
    found = embedded("--dataset", dataset)
    assert found["splits"].tolist() == ["train"] * 11 + ["test"] * 3
    assert found["files"][10] == {"tree": "test/1/001.png", "parts.npz": "3"}[dataset]

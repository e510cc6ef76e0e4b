"""The splits that we draw are fair, and a run keeps its own."""

import csv
import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import release
from helpers import ROOT, checkpoint, load, refused, run, save_encoder, save_images
from PIL import Image

import common
from disentangled_io import copies, own
from disentangled_io.manifest import from_stored

pytestmark = pytest.mark.usefixtures("no_pictures")
LEARN = "supervised --arch pixels --epochs 1"
KNN = "eval_transfer --protocol knn"


def blobs(count, seed=0):
    """Pictures that are all unlike, and say nothing of any label."""
    return np.random.default_rng(seed).integers(10, 246, (count, 4, 4, 3), np.uint8).repeat(2, 1).repeat(2, 2)


def write_table(**columns):
    rows = [[f"{i:03}", *cells] for i, cells in enumerate(zip(*columns.values(), strict=True))]
    Path("t.csv").write_text("\n".join(",".join(map(str, row)) for row in [["file", *columns], *rows]))


def stems(out, part):
    with open(f"{out}/split.csv") as file:
        return {row["file"].partition(".")[0] for row in csv.DictReader(file) if row["split"] == part}


def cohort(seed):
    """Skewed sizes. A patient has one diagnosis, but `finding` changes between visits. Both have blank cells."""
    rng = np.random.default_rng(seed)
    patient = rng.permutation(np.repeat(np.arange(60), np.ceil(rng.lognormal(1, 1, 60)).astype(int)))
    columns = dict(diagnosis=np.array(["a", "b"])[patient % 2], finding=rng.choice(list("xyz"), len(patient)))
    columns = {name: np.where(rng.random(len(patient)) < 0.2, "", cells) for name, cells in columns.items()}
    return dict(patient=patient, **columns)


@pytest.mark.parametrize("label", ["diagnosis", "finding"])
def test_made_cohorts_are_split_fairly(label):
    shares, largest_held, blanks_held = [], [], []
    for seed in range(30):
        columns = cohort(seed)
        patient, cells = columns["patient"], columns[label]
        np.savez("set.npz", images=blobs(len(patient)), **columns)
        data = load("set.npz", "--label", label)
        held = ~np.isin(np.arange(len(patient)), data.train.rows)
        assert set(patient[held]).isdisjoint(patient[~held])
        assert set(data.test.rows) == set(np.flatnonzero(held & (cells != "")))
        shares += [held[cells == value].mean() for value in set(cells) - {""}]
        largest_held.append(held[patient == np.bincount(patient).argmax()].all())
        other = columns["finding" if label == "diagnosis" else "diagnosis"]
        blanks_held.append(held[(other == "") & (cells != "")].mean())
    assert 0.1 < min(shares) and max(shares) < 0.36 and np.mean(shares) == pytest.approx(0.2, abs=0.02)
    assert np.mean(largest_held) < 0.3 and np.mean(blanks_held) == pytest.approx(0.2, abs=0.04)


def held_sizes(sizes):
    split = common.Split.of(np.zeros((sum(sizes), 1, 1, 1), np.uint8))
    split.groups = np.repeat(np.arange(len(sizes)), sizes)
    return sorted(np.unique(common.hold_out(split)[1].groups, return_counts=True)[1])


def test_a_group_that_overshoots_is_passed_over_unless_nothing_would_be_held_out():
    assert held_sizes([150] + [4] * 50) == [4] * 17  # 70 are wanted, and then 2
    assert held_sizes([60, 50]) == [50] and held_sizes([60]) == []


def test_no_class_gives_up_most_of_its_images_for_another_s_sake():
    sizes = [90, 1, 10, 5, 99]
    split = common.Split.of(np.zeros((205, 1, 1, 1), np.uint8), {"class": np.repeat([0, 1, 0, 0, 1], sizes)})
    split.groups = np.repeat([0, 0, 1, 2, 2], sizes)
    assert np.sum(common.hold_out(split, "class")[1].factors["class"] == 0) < 105 / 2


def test_patients_whose_files_have_the_same_names_are_not_taken_in_order():
    for patient in range(20):
        save_images(f"set/P{patient:02}/{'ab'[patient % 2]}", blobs(2, patient))
    held = {name[:3] for name in load("set", "--label folder --group top_folder").test.names()}
    assert len(held) == 4 and held != {"P00", "P01", "P02", "P03"}


def test_the_scored_label_stratifies_whatever_stands_first():
    save_images("set", blobs(60))
    good = np.arange(60) % 3 == 0
    write_table(defect=np.where(good, "", np.arange(60) % 2), verdict=np.where(good, "good", "reject"))
    assert np.bincount(load("set", "--labels t.csv --label verdict").test.factors["verdict"]).tolist() == [4, 8]


# ---- Copies in arrays ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("shape", [(5, 30, 17, 3), (3, 4, 6, 1), (2, 8, 8, 3)])
def test_an_array_s_thumbnails_are_those_of_its_files(shape):
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    each = [copies.thumbnail(Image.fromarray(image.repeat(3 // shape[3], 2))) for image in images]
    np.testing.assert_allclose(copies.thumbnails_of(images).astype(int), each, atol=1)  # of rounding


def test_near_copies_in_an_array_stay_together_but_a_grid_s_do_not(monkeypatch):
    look = np.arange(150) // 3
    images = blobs(50)[look] + np.arange(150, dtype=np.uint8)[:, None, None, None] % 3
    np.savez("set.npz", images=images, labels=look % 2)
    np.savez("grid.npz", images=images, factors=look % 2)
    for name, parted in (("set.npz", False), ("grid.npz", True)):
        data = load(name)
        assert len(data.test) == 30 and bool(set(look[data.test.rows]) & set(look[data.train.rows])) == parted
    monkeypatch.setattr(own, "find_lookalikes", None)  # it is cached
    assert load("set.npz").near_copies == 0


@pytest.mark.parametrize("name, digest", [("grid46k", "dab1d4ba5791"), ("random20k", "9c1bb488dcb2")])
def test_dsprites_keeps_the_split_that_239befb_drew(name, digest, real):
    data = load(real(f"dsprites/dsprites_{name}.npz"))
    assert hashlib.sha256(" ".join(data.test.names()).encode()).hexdigest().startswith(digest)


# ---- A run's own sides -----------------------------------------------------------------------------------------------


def convert(labels):
    for i, image in enumerate(blobs(60)):
        Path("jpeg", labels[i]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"jpeg/{labels[i]}/{i}.jpg")


def test_a_converted_copy_keeps_the_sides_in_an_evaluation_and_after_init():
    for i, image in enumerate(blobs(60)):
        Path("set", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"set/{'ab'[i % 2]}/{i}.png")
    run(LEARN, "--dataset set --out run")
    convert("ab" * 30)
    assert {name.partition(".")[0] for name in load("jpeg").test.names()} != stems("run", "test")
    assert run(KNN, "--checkpoint run --dataset jpeg --out scores")["test_images_trained_on"] == 0
    run("supervised --init run --dataset jpeg --epochs 1 --out next")
    run("supervised --init run --dataset jpeg --epochs 2 --out next --resume")
    assert stems("scores", "test") == stems("next", "test") == stems("run", "test")


def test_the_same_names_with_other_labels_are_other_data_and_bring_no_table():
    save_images("set", blobs(60))
    write_table(label=np.arange(60) % 2)
    run(LEARN, "--dataset set --labels t.csv --out run")
    save_images("other", blobs(60, seed=1), ".jpg")
    assert "no labelled classes" in refused(KNN, "--checkpoint run --dataset other")
    write_table(label=np.arange(60) // 30)
    run(KNN, "--checkpoint run --dataset other --labels t.csv --out scores")
    assert stems("scores", "test") == {name[:3] for name in load("other", "--labels t.csv").test.names()}


@pytest.mark.parametrize("name", ["cohort", "cohort_validation", "first_column"])
def test_a_run_of_format_6_resumes_on_its_split_after_its_table_is_saved_again(name):
    release.write_data()
    shutil.copytree(release.STORED[6] / name, "run")
    before = checkpoint("run")
    table = Path(before["settings"]["label_table"])
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    run(release.RUNS[6][name], "--out run --resume --epochs 2")
    assert checkpoint("run")["digest"] == before["digest"]


@pytest.mark.parametrize("more", ["", "--validation"])
def test_embed_draws_no_split_that_an_evaluation_would_refuse(more, capsys):
    save_images("set", blobs(60))
    lesion = np.arange(60) // 3
    write_table(label=lesion % 2, lesion=lesion)
    embed = "embed --dataset set --labels t.csv --checkpoint", save_encoder("e.pt"), more
    run(*embed, "--out asked")
    assert np.load("asked/embeddings.npz")["splits"].tolist() == ["train"] * 60
    assert "Pass --group lesion" in capsys.readouterr().out

    run(*embed, "--group lesion --out told")
    saved = np.load("told/embeddings.npz")
    held, trained = (
        set(saved["factor_lesion"][rows]) for rows in (saved["splits"] != "train", saved["splits"] == "train")
    )
    assert len(held) == 4 and held.isdisjoint(trained)


def test_init_takes_over_the_split_of_a_grouped_run_of_format_6():
    release.write_data()
    old = release.STORED[6] / "cohort"
    run("supervised --dataset cohort --labels cohort.csv --epochs 1 --out next --init", old)
    today = {name.partition(".")[0] for name in load("cohort", "--labels cohort.csv").test.names()}
    assert stems("next", "test") == stems(old, "test") != today


def test_the_changelog_s_step_gives_a_table_the_split_of_format_6():
    release.write_data()
    old = release.STORED[6] / "cohort"
    side = {stem: part for part in ("train", "test") for stem in stems(old, part)}
    header, *rows = Path("cohort.csv").read_text().splitlines()
    rows = [f"{row},{side[Path(row.split(',')[0]).stem]}" for row in rows]
    Path("joined.csv").write_text("\n".join([f"{header},split", *rows]))
    run(LEARN, "--dataset cohort --labels joined.csv --out next")
    assert stems("next", "test") == stems(old, "test")


def test_the_changelog_s_step_gives_arrays_the_split_of_format_6():
    release.write_data()
    old = release.STORED[6] / "twins"
    run("embed --dataset twins.npz --out features --checkpoint", old)
    (step,) = re.findall(r"`(saved\[.*?)`", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    np.savez("joined.npz", **np.load("twins.npz"), split=eval(step, {"saved": np.load("features/embeddings.npz")}))
    held = [str(row) for row in np.flatnonzero(from_stored(checkpoint(old)["dataset"]).split == "held")]
    assert load("joined.npz").test.names() == held != load("twins.npz").test.names()

"""Which column is the class, the split and the group, and a run's own data as its manifest has them."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import load, patterned, refused, run, save_encoder, save_images
from PIL import Image

import common
from disentangled_io import tables
from disentangled_io.copies import find_lookalikes

pytestmark = pytest.mark.usefixtures("no_pictures")
COUNT, TRAIN, KNN = 120, "supervised --arch pixels --epochs 1", "eval_transfer --protocol knn"
IMAGES = np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)
CELLS = {  # of image i. Each person has four images and one finding.
    "finding": lambda i: ("benign", "malignant")[i // 4 % 2],
    "person": lambda i: f"P{i // 4}",
    "sex": lambda i: "FM"[i % 2],
    "years": lambda i: 20 + i % 15,
    "mass": lambda i: 50.5 + i,
    "constant": lambda i: "x",
    "code": lambda i: i // 4 % 2,
    "other": lambda i: 1 - i // 4 % 2,
    "domain": lambda i: ("photo", "sketch", "art")[i // 40],
    "thirds": lambda i: i // 40,
    "late": lambda i: i >= 80,
    "usage": lambda i: ("Training", "PublicTest", "PrivateTest")[i // 40],
}


def write(layout="", columns=""):
    """Images in folders such as "finding/person", and a table such as "label:finding sex". Returns its flag."""
    shutil.rmtree("set", ignore_errors=True)
    for i, image in enumerate(IMAGES):
        folder = Path("set", *(str(CELLS[step](i)) if step in CELLS else step for step in layout.split("/")))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")
    pairs = [column.split(":") for column in columns.split()]
    rows = [[f"{i}.png", *(str(CELLS[pair[-1]](i)) for pair in pairs)] for i in range(COUNT)]
    Path("t.csv").write_text("\n".join(map(",".join, [["file", *(pair[0] for pair in pairs)], *rows])))
    return "--labels t.csv" if columns else ""


def numbers(split):
    return np.array([int(Path(name).stem) for name in split.names()])


def assert_finding(data, grouped=False):
    for split in data.splits.values():
        assert [data.classes[code] for code in split.factors[data.label]] == list(map(CELLS["finding"], numbers(split)))
    assert grouped == set(numbers(data.train) // 4).isdisjoint(numbers(data.test) // 4)


@pytest.mark.parametrize(
    "layout, columns, flags, grouped",
    [
        ("", "finding", "", False),
        ("", "label:finding age:years sex interval:sex", "", False),
        ("", "constant mass finding code", "", False),
        ("finding/sex", "", "", False),
        ("finding", "finding", "", False),
        ("finding", "mass", "", False),
        ("sex", "label:finding", "", False),
        ("", "patient:person finding", "", True),
        ("finding", "patient:person", "", True),
        ("", "label:finding patient:person age:person", "", True),
        ("finding", "sex", "--label class", False),
        ("", "sex finding", "--label finding", False),
        ("", "person finding", "--group person", True),
        ("finding/person", "", "--group folder", True),
        ("person/finding", "", "--group top_folder", True),
        ("finding/person", "", "--group none", False),
        ("", "label:finding is_valid:late", "--split none", False),
        ("", "sex benign:other malignant:code", "--label class", False),
    ],
)
def test_the_class_and_the_group(layout, columns, flags, grouped):
    assert_finding(load("set", write(layout, columns), flags), grouped)


@pytest.mark.parametrize(
    "layout, columns, cause",
    [
        ("", "finding sex", "any of finding, sex. Choose one with --label"),
        ("finding", "sex", "any of sex, top_folder"),
        ("", "label:finding participant_id:person", "--group participant_id .* --group none if it is a finer label"),
        ("finding/person", "", "--group folder"),
        ("finding/constant/person", "", "--group folder2"),
        ("person", "label:finding", "--group top_folder"),
        ("", "label:finding Usage:usage", "'usage' .* may be a split.*--split none"),
        ("", "finding is_valid:late", "'is_valid' .* may be a split"),
        ("finding", "data_split:thirds", "'data_split' .* may be a split"),
        ("", "label:finding split:code", "has the split '0'"),
        ("", "label:finding partition:domain", "has the split 'art'"),
    ],
)
def test_a_doubt_is_refused_with_the_flag_that_settles_it(layout, columns, cause):
    flags = write(layout, columns)
    with pytest.raises(common.UserError, match=cause):
        load("set", flags)
    if "split" not in cause:
        assert run("embed --dataset set --out out --checkpoint", save_encoder("e.pt"), flags)["images"] == COUNT


@pytest.mark.parametrize(
    "layout, columns, flags, test",
    [
        ("finding", "split:thirds", "", range(80, 120)),
        ("", "finding Partition:thirds participant:person", "--label finding", range(80, 120)),
        ("", "finding fold:thirds", "--split fold", range(80, 120)),
        ("", "finding is_valid:late", "--split is_valid=True", range(80, 120)),
        ("", "domain finding", "--split domain=sketch", range(40, 80)),
        ("finding/domain", "", "--split folder=sketch", range(40, 80)),
        ("domain/finding", "", "--split top_folder=sketch", range(40, 80)),
    ],
)
def test_a_given_split(layout, columns, flags, test):
    data = load("set", write(layout, columns), flags)
    assert sorted(numbers(data.test)) == list(test)
    assert_finding(data, grouped=True)


def test_a_domain_that_is_not_there_and_an_array_s_groups():
    assert "art, photo, sketch" in refused(TRAIN, "--dataset set --split domain=cartoon", write("", "finding domain"))
    np.savez("set.npz", images=IMAGES, labels=np.arange(COUNT) // 4 % 2, donor=np.arange(COUNT) // 4)
    assert "--group donor" in refused(TRAIN, "--dataset set.npz")
    assert load("set.npz", "--split donor=3").test.rows.tolist() == [12, 13, 14, 15]


@pytest.mark.parametrize("homes", [("a", "b", "Unlabelled"), ("train/a", "train/b", "unlabeled/day 1")])
def test_a_folder_called_unlabeled_is_trained_on_and_is_no_class(homes):
    for part, home in enumerate(homes):
        save_images(f"set/{home}", IMAGES[part::3])
    data = load("set")
    assert data.classes == ["a", "b"] and (len(data.train), len(data.labelled), len(data.test)) == (104, 64, 16)


@pytest.mark.parametrize(
    "homes, cause",
    [
        (("Cat", "cat", "dog"), "'Cat' and 'cat' may be one label or two"),
        (("a", "b", "set/a", "set/b"), "the folder set holds class folders"),
        (("a", "b", "old/2020/a"), "the folder old holds class folders"),
    ],
)
def test_folders_that_are_no_classes_are_refused(homes, cause):
    for part, home in enumerate(homes):
        save_images(f"set/{home}", IMAGES[part :: len(homes)])
    assert cause in refused(TRAIN, "--dataset set")


def test_held_out_groups_are_named_and_four_give_no_interval(capsys):
    flags = write("", "label:finding patient:person thirds")
    results = run(TRAIN, "--dataset set --out many", flags)
    held = sorted({f"P{number // 4}" for number in numbers(load("set", flags).test)})
    assert f"6 are held out: {', '.join(held)}." in capsys.readouterr().out and results["knn_top1_ci95"] > 0
    results = run(TRAIN, "--dataset set --group thirds --out few", flags)
    assert results["knn_top1_ci95"] is None and "±" not in capsys.readouterr().out.partition("The probes")[0]


# ---- Copies ----------------------------------------------------------------------------------------------------------


def test_copies_that_were_saved_again_or_resized_are_one_group():
    for i, small in enumerate(IMAGES[:60]):
        photo, folder = Image.fromarray(small[:4, :4]).resize((64, 48), Image.Resampling.BICUBIC), Path(f"set/{i % 2}")
        folder.mkdir(parents=True, exist_ok=True)
        photo.save(folder / f"{i}.png"), photo.save(folder / f"{i}.jpg", quality=70)
        photo.resize((36, 27)).save(folder / f"{i}.bmp")
    data = load("set")
    assert len(data.test) == 36 and set(numbers(data.test)).isdisjoint(numbers(data.train))


def test_the_search_for_copies_agrees_with_all_pairs():
    rng = np.random.default_rng(0)
    pictures = rng.integers(20, 230, (300, 2, 2)).repeat(4, 1).repeat(4, 2)
    thumbnails = np.concatenate([pictures, pictures + rng.normal(0, 2.5, pictures.shape)]).round().astype(np.uint8)
    close = np.sqrt(np.square(thumbnails[:300] - thumbnails[300:].astype(float)).mean((1, 2))) <= 2.5
    copies = find_lookalikes(thumbnails, np.arange(600))
    assert 50 < close.sum() < 250 and ((copies[:300] == copies[300:]) == close).all()


# ---- A run's own data ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("flags", ["--init start.pt --out second", "--resume --epochs 2 --out first"])
def test_a_checkpoint_is_read_once(flags, tiny):
    save_encoder("start.pt")
    run("supervised --init start.pt --epochs 1 --out first --dataset", tiny)
    with mock.patch("torch.load", wraps=torch.load) as read:
        run("supervised --init start.pt --epochs 1 --dataset", tiny, flags)
    assert read.call_count == 1


# ---- Large tables, pixels and factors --------------------------------------------------------------------------------


def test_the_table_of_a_larger_set_is_read_up_to_the_limit(monkeypatch):
    write()
    rows = [f"img{i},c{i // 100}" for i in range(300)] + [f"{i},{CELLS['finding'](i)}" for i in range(COUNT)]
    Path("t.csv").write_text("\n".join(["image_id,label", *rows]))
    assert_finding(load("set", "--labels t.csv"))
    monkeypatch.setattr(tables, "MAX_ROWS", 400)
    assert "over the limit of 400 rows" in refused(TRAIN, "--dataset set --labels t.csv")


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_a_fourth_colour_is_not_taken_for_transparency(suffix):
    save_images("set", np.concatenate([IMAGES, IMAGES[..., :1] // 6], 3)[:10], suffix)
    assert "10 file(s) have a fourth band" in refused("vaes --dataset set")


def test_a_measurement_may_be_mostly_zeros_and_a_few_decimals_are_classes():
    rng, reader = np.random.default_rng(0), common.Reader("", common.Notes())
    area = np.where(rng.random(400) < 0.8, 0, rng.random(400) * 50).round(2)
    assert common.read_column(area, "", reader)[1] is None
    assert common.read_column(rng.integers(0, 40, 400) / 4, "", reader)[1][:2] == ["0", "0.25"]


def test_a_column_of_splits_with_further_held_out_parts_trains_on_none_of_them():
    parts = ["train"] * 8 + ["val", "id_val", "id_test"] * 2 + ["test"] * 4 + ["extra"] * 2
    save_images("set", patterned(range(20)))
    Path("t.csv").write_text("\n".join(["file,label,split", *(f"{i:03},{i % 2},{parts[i]}" for i in range(20))]))
    data = load("set", "--labels t.csv --split split=test")
    assert {part: len(split) for part, split in data.splits.items()} == {"train": 10, "val": 6, "test": 4}


@pytest.mark.parametrize("key", ["{name}_{part}", "{part}_{name}"])
def test_a_column_may_be_in_an_array_for_each_split(key):
    def save(**patients):
        arrays = {key.format(name="Patient", part=part): column for part, column in patients.items()}
        for seed, part in enumerate(("train", "test")):
            arrays |= {f"x_{part}": patterned(range(6), seed=seed), f"y_{part}": np.arange(6) % 2}
        np.savez("set.npz", **arrays)

    save(train=list("aabbcc"), test=list("ddeeff"))
    data = load("set.npz")
    assert data.group == "patient" and data.test.factors["patient"].tolist() == [3, 3, 4, 4, 5, 5]
    save(train=np.arange(6))
    assert load("set.npz").test.factors["patient"].tolist() == [-1] * 6
    for test, cause in ((list("ccddee"), "cuts through the column patient: c"), (list("de"), "there are 6 images")):
        save(train=list("aabbcc"), test=test)
        with pytest.raises(common.UserError, match=cause):
            load("set.npz")


def test_an_environment_is_the_last_choice_for_the_class_and_an_evaluation_follows_the_run(no_pictures):
    for label, name in enumerate(("cat", "dog")):
        save_images(f"set/{name}", patterned([label] * 12, 8))
    rows = [f"{name}/{i:03},S{i % 3}" for name in ("cat", "dog") for i in range(12)]
    Path("t.csv").write_text("\n".join(["file,site", *rows]))
    train = "simclr_ipirm --arch pixels --epochs 1 --dataset set --labels t.csv --partition-by"
    run(train, "site --out run")
    run(train, "top_folder --out other")
    score = "eval_transfer --protocol knn --dataset set --checkpoint run"
    assert list(run(score, "--subgroups site --out by")["group_accuracy"]) in (["cat", "dog"], ["dog", "cat"])
    assert run(score, "--out scores")["accuracy"] == 1
    assert "the class was top_folder in run, site in other" in refused(score, "other")


def test_a_table_names_the_files_beside_it_first():
    for folder in ("set/train", "set/test"):
        save_images(folder, patterned(np.arange(10) % 2, seed=len(folder)))
    text = "\n".join(["file_name,label", *(f"{i:03}.png,{i % 2}" for i in range(10))])
    for table in ("set/train/metadata.csv", "t.csv"):
        Path(table).write_text(text)
    data = load("set", "--labels set/train/metadata.csv")
    assert {name[:6] for name in data.labelled.names() + data.test.names()} == {"train/"} and len(data.labelled) == 8
    assert any("trained on without labels" in notice for notice in data.notes.notices)
    with pytest.raises(common.UserError, match="could be any of"):
        load("set", "--labels t.csv")


@pytest.mark.parametrize(
    "command",
    [
        "vaes --labels",
        "vaes --group",
        "eval_transfer --checkpoint run --dataset set --subgroups",
        *(f"{name}_ipirm --partition-by" for name in ("simclr", "moco", "simsiam", "kway")),
    ],
)
def test_a_flag_that_would_drop_its_first_value_is_refused(command):
    flag = command.split()[-1]
    assert f"{flag} may be given only once, and here it is both a and b" in refused(command, "a", flag, "b")


def test_each_colour_bias_is_inherited_by_itself(no_pictures):
    run("supervised --arch pixels --epochs 1 --colour-bias 1 --out run")
    score = "eval_transfer --protocol knn --checkpoint run --dataset cdigits --test-colour-bias 0"
    assert run(score, "--out one")["accuracy"] == run(score, "--colour-bias 1 --out both")["accuracy"] < 0.2

"""embed.py: every image once, in the row of its own name."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import on_ranks, patterned, refused, run, save_encoder, save_images
from PIL import Image

import common
import embed


def embedded(*flags, checkpoint="encoder.pt", out="out"):
    if not Path(checkpoint).exists():
        save_encoder(checkpoint)
    run("embed --workers 0 --checkpoint", checkpoint, f"--out={out}", *flags)
    with np.load(f"{out}/embeddings.npz", allow_pickle=False) as file:
        return dict(file)


@torch.no_grad()
def by_hand(images, checkpoint="encoder.pt"):
    return common.load_encoder(checkpoint)(torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255).numpy()


@pytest.fixture
def photos():
    """All three splits. Some images of each have no class that training knows."""
    homes = ["train/=cat", "train/dög", "train", "val/dög", "val/bird", "test"]
    for seed, home in enumerate(homes):
        save_images(f"photos/{home}", patterned(range(3), seed=seed))
    return Path("photos")


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_every_file_has_its_own_features_split_and_label(photos, cache_gb, monkeypatch):
    monkeypatch.setattr(embed, "BLOCK", 4)
    found = embedded("--dataset", photos, "--cache-gb", cache_gb)
    assert set(found) == {"features", "files", "splits", "labels", "class_names"}
    assert sorted(found["files"]) == sorted(path.relative_to(photos).as_posix() for path in photos.rglob("*.png"))
    expected = by_hand([np.asarray(Image.open(photos / name)) for name in found["files"]])
    np.testing.assert_allclose(found["features"], expected, atol=1e-5)
    assert found["features"].dtype == np.float32 and found["class_names"].tolist() == ["=cat", "dög"]
    for name, split, label in zip(found["files"], found["splits"], found["labels"], strict=True):
        assert split == name.split("/")[0] and label == {"=cat": 0, "dög": 1}.get(name.split("/")[1], -1)


def test_a_flat_folder_is_unlabelled_and_a_bad_file_shifts_no_row():
    images = patterned(range(5))
    save_images("flat", images)
    Path("flat/002.png").write_text("no image")
    save_encoder("encoder.pt")
    assert "002.png" in refused("embed --checkpoint encoder.pt --dataset flat --out out")
    found = embedded("--dataset flat --skip-bad-images")
    assert found["files"].tolist() == ["000.png", "001.png", "003.png", "004.png"]
    np.testing.assert_allclose(found["features"], by_hand(images[[0, 1, 3, 4]]), atol=1e-5)
    assert set(found["splits"]) == {"train"} and set(found["labels"]) == {-1} and not found["class_names"].size


def test_an_arrays_images_are_named_by_row_and_validation_images_are_not_called_test():
    labels = np.arange(30) % 3
    np.savez("set.npz", images=patterned(labels), labels=labels)
    found = embedded("--dataset set.npz")
    rows = found["files"].astype(int)
    assert sorted(rows) == list(range(30)) and (found["labels"] == labels[rows]).all()
    np.testing.assert_allclose(found["features"], by_hand(patterned(labels)[rows]), atol=1e-5)

    tuning = embedded("--dataset set.npz --validation", out="tuning")
    assert set(tuning["splits"]) == {"train", "val"}
    assert set(tuning["files"]) == set(found["files"][found["splits"] == "train"])


def test_a_label_tables_factors_come_along():
    save_images("flat", patterned(range(6)))
    rows = ["0,a,x,0.5,train", "1,b,,1.5,train", "2,a,y,,train", "3,b,x,2.25,val", "4,a,y,3.5,test", "5,,y,4.5,test"]
    Path("labels.csv").write_text("file,kind,site,age,split\n" + "".join(f"00{row}\n" for row in rows))
    found = embedded("--dataset flat --labels labels.csv")
    assert found["splits"].tolist() == ["train"] * 3 + ["val", "test", "test"]
    assert found["labels"].tolist() == [0, 1, 0, 1, 0, -1]
    assert found["factor_site"].tolist() == ["x", "", "y", "x", "y", "y"]
    np.testing.assert_array_equal(found["factor_age"], [0.5, 1.5, np.nan, 2.25, 3.5, 4.5])


def test_an_image_that_was_trained_on_is_kept_and_is_never_called_test(no_pictures):
    for seed, name in enumerate("ab"):
        save_images(f"photos/{name}", patterned([seed] * 10, seed=seed))
    run("supervised --arch mlp --epochs 1 --dataset photos --out run")
    before = embedded("--dataset photos", checkpoint="run", out="before")
    lost = before["files"][before["splits"] == "test"][0]
    Path("photos", lost).unlink()  # a training image now takes its place in the held-out part

    after = embedded("--dataset photos", checkpoint="run", out="after")
    expected = {name: split for name, split in zip(before["files"], before["splits"], strict=True) if name != lost}
    assert dict(zip(after["files"], after["splits"], strict=True)) == expected


def test_nothing_is_overwritten(photos):
    save_encoder("encoder.pt")
    Path("mine").mkdir()
    Path("mine/embeddings.npz").write_text("mine")
    assert "would overwrite" in refused("embed --checkpoint encoder.pt --out mine --dataset", photos)
    assert Path("mine/embeddings.npz").read_text() == "mine"


def test_ranks_write_what_one_process_does(photos):
    """The test split is one image, so one rank has none of it."""
    for name in ("001.png", "002.png"):
        (photos / "test" / name).unlink()
    single = embedded("--dataset", photos)
    output = "".join(on_ranks("embed --checkpoint encoder.pt --cache-gb 0 --out ranks --dataset", photos))
    assert output.count("16 images × 8 features") == 1
    with np.load("ranks/embeddings.npz") as ranks:
        np.testing.assert_allclose(ranks["features"], single.pop("features"), atol=1e-5)
        for name, column in single.items():
            np.testing.assert_array_equal(ranks[name], column)


def test_one_image_gets_the_features_that_it_has_in_a_folder():
    save_images("photos", patterned(range(3), 24))
    for dataset, out in (("photos", "all"), ("photos/001.png", "one")):
        run("embed --checkpoint", save_encoder("e.pt"), "--dataset", dataset, "--out", out)
    with np.load("all/embeddings.npz") as whole, np.load("one/embeddings.npz") as one:
        assert one["files"].tolist() == ["001.png"]
        np.testing.assert_allclose(one["features"], whole["features"][1:2], atol=1e-5)

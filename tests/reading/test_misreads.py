"""Folders and arrays that could give a plausible wrong answer. `dark` is noise round 60, and `light` round 190."""

import io
import json
import os
import resource
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import TRAINERS, load, pixels, refused, run, save_images
from PIL import Image, ImageOps

import common
from disentangled_io.images import open_image

LEVELS = {"dark": 60, "light": 190}


def noise(level, count=4, shape=(8, 8, 3)):
    """Sets of different sizes share no image."""
    return np.random.default_rng([level, count]).integers(level - 30, level + 30, (count, *shape)).astype(np.uint8)


def classes(folder, count=4, inner=""):
    for name, level in LEVELS.items():
        save_images(Path(folder, name, inner), noise(level, count))


def brightness(data):
    whole = common.join_splits(list(data.splits.values()))
    return [pixels(whole)[whole.factors["class"] == c].mean() for c in range(len(data.classes))]


def labelled(count, **shape):
    return np.concatenate([noise(level, count // 2, **shape) for level in LEVELS.values()]), np.arange(
        count
    ) * 2 // count


def test_a_run_prints_and_stores_what_it_read(capsys, no_pictures):
    classes("set/train")
    classes("set/test", 2)
    save_images("set/train", noise(60, 1))
    save_images("set/test/other", noise(60, 3))
    run("supervised --dataset set --arch mlp --epochs 1 --out run")
    said, read = capsys.readouterr().out, json.loads(Path("run/config.json").read_text())["read"]
    assert "set: 9 train, 4 test images" in said and "dark 4+2, light 4+2, (unlabelled) 1" in said
    assert "pixels run from 30 to 219" in said
    assert read["datasets"]["set"]["splits"] == {"train": 9, "test": 4}
    assert read["datasets"]["set"]["classes"]["light"] == {"train": 4, "test": 2}
    assert read["datasets"]["set"]["pixels"] == {"shape": [8, 8, 3], "low": 30, "high": 219}
    assert "The training set has no class other, so their images cannot be scored." in read["notices"]


@pytest.mark.parametrize(
    "train, test",
    [
        ("seg_train", "seg_test"),
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/Training Set", "archive/TestImages"),
        ("train2017/images", "val2017/images"),
    ],
)
def test_splits_by_other_names_and_depths(train, test):
    classes(f"set/{train}")
    classes(f"set/{test}", 2)
    save_images("set/archive/pred" if "archive" in test else "set/pred", noise(60))
    data = load("set")
    assert (len(data.train), len(data.test), data.classes) == (8, 4, ["dark", "light"])
    assert all(name.startswith(test) for name in data.test.names())


@pytest.mark.parametrize(
    "folders, outcome",
    [
        (["bullet_train", "test_tube", "boat"], ["boat", "bullet_train", "test_tube"]),
        (["train", "boat"], ["boat", "train"]),
        (["bullet_train", "test_tube"], "could be splits or classes"),
        (["train_a/x", "train_b/x", "test/x"], "two folders for one split"),
        (["seg_val/x", "seg_test/x"], "no train folder"),
    ],
)
def test_names_that_only_look_like_splits(folders, outcome):
    for folder in folders:
        save_images(f"set/{folder}", noise(60))
    assert load("set").classes == outcome if isinstance(outcome, list) else outcome in refused("vaes --dataset set")


def test_outer_folders_that_hold_the_same_folders_get_a_notice(capsys):
    classes("set/monday")
    classes("set/friday")
    assert (
        load("set").classes == ["friday", "monday"] and "Each class folder holds dark, light" in capsys.readouterr().out
    )


def test_held_out_images_without_labels(capsys):
    classes("set/train", inner="images")
    save_images("set/test", noise(60))
    assert (
        len(load("set").test) == 2 and "Leaving out 4 held-out image(s): they have no class" in capsys.readouterr().out
    )
    save_images("set/val/images", noise(60))
    message = refused("simclr_ipirm --dataset set")
    assert "validation images of set have no labels" in message and "--labels" in message


@pytest.mark.parametrize(
    "suffix, convert, white",
    [(".png", lambda a: a.astype(np.uint16) * 16, "4095"), (".tif", lambda a: a.astype(np.float32) / 128, "1.71094")],
)
@pytest.mark.parametrize("storage", ["", "--cache-gb 0"])
def test_deep_files_share_one_white_point(suffix, convert, white, storage, capsys):
    for name, level in LEVELS.items():
        save_images(f"set/{name}", convert(noise(level, shape=(8, 8))), suffix)
    dark, light = brightness(load("set", storage))
    assert light > 180 and light / dark == pytest.approx(190 / 60, rel=0.03)
    assert f"White is {white} in all" in capsys.readouterr().out
    assert brightness(load("set", storage, "--white-point", 2 * float(white)))[1] == pytest.approx(light / 2, abs=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_broken_exif_tag_that_we_never_use(orientation):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)  # its resolution is text
    clean = Image.Exif()
    clean[0x0112] = orientation
    photo = Image.fromarray(noise(60, 1, (6, 8, 3))[0])
    photo.save("phone.jpg", exif=exif)
    photo.save("clean.jpg", exif=clean)
    with Image.open("clean.jpg") as file:
        assert (np.asarray(open_image("phone.jpg")) == np.asarray(ImageOps.exif_transpose(file))).all()


def test_further_frames_and_fourth_bands_are_named_at_every_start(capsys):
    classes("set")
    first, *rest = map(Image.fromarray, noise(60, 3))
    first.save("set/dark/stack.tif", save_all=True, append_images=rest)
    Image.fromarray(noise(60, 1, (8, 8, 4))[0]).save("set/dark/infrared.png")
    for _ in range(2):
        load("set")
        frames, bands = sorted(line for line in capsys.readouterr().out.splitlines() if "1 file(s)" in line)[::-1]
        assert "several frames" in frames and "stack.tif" in frames and "fourth band" in bands and "infrared" in bands


def test_a_run_folder_inside_the_data_is_no_class():
    classes("set", 10)
    command = "simclr_ipirm --dataset set --arch mlp --partition none --out set/runs/first --resume --epochs"
    run(command, 1)
    assert Path("set/runs/first/curves.png").exists() and load("set").classes == ["dark", "light"]
    run(command, 2)


def test_large_images_keep_the_pixels_that_were_asked_for():
    stripes = np.tile(np.array([0, 255], np.uint8), (32, 16))
    save_images("set", [*noise(60, 9), stripes])
    assert (pixels(load("set", "--image-size 32").train)[-1, :, :, 0] == stripes).all()
    assert load("set").train.store.shape[1] == 8


def test_running_out_of_memory_is_not_held_against_a_file(monkeypatch):
    classes("set")
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "resize", lambda *_: bytearray(2**60))
        assert "out of memory" in refused("vaes --dataset set --skip-bad-images")
    assert sum(map(len, load("set").splits.values())) == 8


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streamed_file_that_is_deleted_during_the_run(workers, monkeypatch):
    save_images("set", noise(60))
    monkeypatch.setattr(common.Run, "save_checkpoint", lambda run: os.remove("set/002.png"))
    message = refused("simclr_ipirm --dataset set --arch mlp --cache-gb 0 --workers", workers)
    assert "002.png could be read at the start, but not now" in message


def test_minus_one_can_be_unlabelled_and_signs_are_classes():
    images, labels = labelled(20)
    np.savez("set.npz", images=images, labels=np.where(np.arange(20) % 4 == 0, -1, labels))
    data = load("set.npz", "--minus-one-unlabelled")
    assert (
        data.classes == ["0", "1"]
        and len(data.train) - len(data.labelled) == 5
        and data.test.factors["class"].min() == 0
    )
    np.savez("set.npz", images=images, labels=2 * labels - 1)
    assert load("set.npz").classes == ["-1", "1"]


@pytest.mark.parametrize(
    "keys", ["images labels x_test y_test", "X_train y_train X_test Y_TEST", "imgs y_train x_val y_val"]
)
def test_a_held_out_array_is_used_however_it_is_named(keys):
    np.savez("set.npz", **dict(zip(keys.split(), (*labelled(20), *labelled(6)), strict=True)))
    data = load("set.npz")
    assert (len(data.train), len(data.test)) == (20, 6) and brightness(data) == pytest.approx([60, 190], abs=2)


def test_no_array_is_ignored_in_silence(capsys):
    np.savez("set.npz", images=noise(60), holdout_pictures=noise(190))
    load("set.npz")
    assert (
        "Leaving out these arrays of set.npz, whose names mean nothing here: holdout_pictures"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize("kinds", [(float, str), (int, bytes), (bool, int), (str, float), (str, bytes)])
def test_labels_of_different_types_match_up(kinds):
    (images, labels), (train, test) = labelled(6), kinds
    np.savez("set.npz", x_train=images, y_train=labels.astype(train), x_test=images + 1, y_test=labels.astype(test))
    data = load("set.npz")
    assert data.classes == ["0", "1"] and data.test.factors["class"].tolist() == labels.tolist()


def test_labels_that_cannot_match_are_refused():
    images, labels = labelled(6)
    np.savez("set.npz", x_train=images, y_train=labels, x_test=images, y_test=["dark", "light"] * 3)
    assert "Label them alike" in refused("vaes --dataset set.npz")


def test_a_fourth_band_must_plainly_be_a_mask():
    images, labels = labelled(20, shape=(8, 8, 4))
    np.savez("set.npz", images=images, labels=labels)
    assert "fourth band" in refused("vaes --dataset set.npz")
    images[..., 3] = [255] * 6 + [128, 0]
    np.savez("set.npz", images=images)
    read = pixels(load("set.npz").train)
    assert (read[:, :, :6] == images[:, :, :6, :3]).all() and (read[:, :, 7] == 255).all()


@pytest.mark.parametrize("method", ["supervised", "tc", "discont"])
def test_grey_training_images_with_colour_held_out_ones(method, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # the images have been read by then
    (grey, labels), (colour, truth) = labelled(20, shape=(16, 16)), labelled(6, shape=(16, 16, 3))
    np.savez("set.npz", x_train=grey, y_train=labels, x_val=colour, y_val=truth, x_test=colour + 1, y_test=truth)
    assert run(TRAINERS[method], "--dataset set.npz --epochs 1 --out run")["linear_top1"] == 1


@pytest.mark.parametrize("key, shape, order", [("images", (10**9, 64, 64), True), ("labels", (10**11,), False)])
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_tiny_file_that_declares_a_huge_array_is_refused_under_a_memory_cap(key, shape, order):
    np.savez("set.npz", **({} if key == "images" else {"images": noise(60)}))
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": order, "shape": shape}
    )
    with zipfile.ZipFile("set.npz", "a") as archive:
        archive.writestr(f"{key}.npy", header.getvalue() + bytes(100))
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, limits[1]))
    try:
        assert f"`{key}` declares the shape {shape}" in refused("vaes --dataset set.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

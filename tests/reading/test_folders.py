"""Folders of images as people really keep them."""

import io
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_training, load, patterned, pixels, refused, run, save_images
from PIL import Image

import common
from disentangled_io.folders import find_images

CLEAN = np.kron(np.random.default_rng(0).integers(0, 256, (2, 2, 3)), np.ones((16, 16, 1))).astype(np.uint8)
GREY = CLEAN[:, :, 0]


def saved(image, name, **options):
    image.save(name, **options)
    return common.read_image(name, 32).astype(int)


@pytest.mark.parametrize(
    "name, mode, options",
    [
        ("a.PNG", "RGB", {}),
        ("a.png", "RGBA", {}),
        ("a.png", "P", {}),
        ("a.gif", "P", {}),
        ("é b.bmp", "RGB", {}),
        ("a.tiff", "CMYK", {}),
        ("a.webp", "RGB", dict(lossless=True)),
        ("a.JPG", "RGB", dict(quality=100, subsampling=0)),
        ("a.jpeg", "CMYK", dict(quality=100, subsampling=0)),
    ],
)
def test_formats_and_modes_give_the_same_pixels(name, mode, options):
    image = Image.fromarray(CLEAN).quantize(4) if mode == "P" else Image.fromarray(CLEAN).convert(mode)
    assert np.abs(saved(image, name, **options) - CLEAN).max() <= (2 if "quality" in options else 0)
    assert find_images(".") == [f"./{name}"]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_grey_and_sixteen_bits(name):
    for array in (GREY, GREY.astype(np.uint16) * 257):
        assert (saved(Image.fromarray(array), name) == GREY[:, :, None]).all()


def test_transparency_is_white_and_exif_is_upright():
    assert (saved(Image.new("RGBA", (32, 32), (9, 9, 9, 0)), "a.png") == 255).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = saved(Image.fromarray(np.rot90(CLEAN)), "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(turned - CLEAN).max() <= 2


def test_mixed_sizes_are_cut_to_their_centre_square():
    save_images("set", [CLEAN, np.pad(CLEAN, ((0, 0), (16, 16), (0, 0))), np.kron(CLEAN, np.ones((2, 2, 1), np.uint8))])
    images = pixels(load("set").train).astype(int)
    assert images.shape == (3, 32, 32, 3) and np.abs(images - CLEAN).mean((1, 2, 3)).max() < 4


def test_litter_is_neither_image_nor_class():
    for i, name in enumerate(("cat", "train")):
        save_images(f"my set/{name}", patterned([i] * 10))
    for litter in (".ipynb_checkpoints", "__MACOSX/cat", "cat/.ipynb_checkpoints", "$RECYCLE.BIN"):
        save_images(f"my set/{litter}", patterned([2]))
    for litter in (".DS_Store", "cat/._000.png", "cat/Thumbs.db", "desktop.ini", "cat/notes.txt"):
        Path("my set", litter).write_text("litter")
    Path("my set/empty").mkdir()
    data, again = load("my set"), load("my set", "--seed 5")
    assert data.classes == ["cat", "train"] and (len(data.train), len(data.test)) == (16, 4)
    assert data.test.factors["class"].tolist() == [0, 0, 1, 1]
    assert (data.test.rows == again.test.rows).all() and not set(data.test.rows) & set(data.train.rows)


@pytest.mark.parametrize("train, test", [("train", "test"), ("Train", "VAL")])
def test_test_classes_are_matched_by_name(train, test, capsys):
    for i, name in enumerate(("ant", "bee", "café")):
        save_images(f"set/{train}/{name}", patterned([i] * 3))
    save_images(f"set/{test}/{unicodedata.normalize('NFD', 'café')}", patterned([2] * 2, seed=1))
    save_images(f"set/{test}/wasp", patterned([0]))
    data = load("set")
    assert data.test.factors["class"].tolist() == [2, 2] and pixels(data.test)[..., 2].min() >= 150
    assert "no class wasp" in capsys.readouterr().out
    save_images(f"set/{test}/Bee", patterned([1], seed=2))
    assert "'Bee' and 'bee' may be one label or two" in refused("vaes --dataset set")


def test_a_flat_folder_smaller_than_a_batch_trains_without_probes(capsys):
    save_images("flat", patterned(range(5)))
    results = run("simclr_ipirm --dataset flat --epochs 3 --out run")
    assert list(results) == ["partitions", "effective_rank"] and len(results["partitions"]) == 1
    assert "probes are skipped" in capsys.readouterr().out
    assert "no labelled classes" in refused("supervised --dataset flat")


def test_unreadable_images_are_named_or_skipped():
    save_images("set", patterned(range(4)))
    Path("set/empty.jpg").touch()
    Image.fromarray(patterned([0], 64)[0]).save(whole := io.BytesIO(), "JPEG")
    Path("set/cut.jpg").write_bytes(whole.getvalue()[:900])
    for flags in ("", "--cache-gb 0"):
        message = refused("simclr_ipirm --dataset set --out run", flags)
        assert "empty.jpg" in message and "cut.jpg" in message and "--skip-bad-images" in message
        assert (pixels(load("set", "--skip-bad-images", flags).train) == patterned(range(4))).all()
    assert not Path("run").exists()


def test_an_image_over_the_limit_is_refused_unread(monkeypatch):
    save_images("set", [CLEAN, CLEAN[:8, :8]])
    monkeypatch.setattr("disentangled_io.images.MAX_FILE_PIXELS", 1000)
    assert "32×32 is over the limit of 1,000 pixels" in refused("simclr_ipirm --dataset set")


def test_the_cache_follows_the_files():
    save_images("set", patterned([0, 0]))
    assert isinstance(load("set").train.store, np.memmap)
    save_images("set", patterned([1, 1]))
    assert (pixels(load("set").train) == patterned([1, 1])).all()


def test_decoding_in_workers_trains_to_the_same_weights():
    save_images("set", patterned(range(20)))
    start = "simclr_ipirm --dataset set --arch mlp --epochs 2 --batch-size 8 --partition none --out"
    run(start, "cached")
    run(start, "streamed --cache-gb 0 --workers 2")
    assert load("set", "--cache-gb 0").train.store.streamed
    assert_same_training("cached", "streamed")


def test_empty_folders():
    Path("empty/cat").mkdir(parents=True)
    assert "holds no training images" in refused("simclr_ipirm --dataset empty")
    save_images("held/test/cat", patterned([0]))
    assert "no train folder" in refused("simclr_ipirm --dataset held")


def test_real_photos(real):
    data = load(real("flowers"))
    assert (len(data.train), len(data.test), data.classes[0]) == (600, 200, "daisy")

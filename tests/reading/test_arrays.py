""".npz files."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, pixels, refused

import common
from disentangled_io.arrays import npz_images

IMAGES = patterned(range(10))
IMAGES[0, 0, 0] = 255
BINARY = IMAGES[..., 0] > 60


@pytest.mark.parametrize(
    "stored, expected",
    [
        (IMAGES, IMAGES),
        (IMAGES.transpose(0, 3, 1, 2), IMAGES),
        (np.asfortranarray(IMAGES), IMAGES),
        (IMAGES / 255, IMAGES),
        ((IMAGES / 255).astype(np.float16), IMAGES),
        (IMAGES.astype(np.float32), IMAGES),
        (IMAGES.astype(">i4"), IMAGES),
        (np.pad(IMAGES, [(0, 0)] * 3 + [(0, 1)], constant_values=255), IMAGES),
        (IMAGES[..., 0], IMAGES[..., :1]),
        (IMAGES[:, None, :, :, 0], IMAGES[..., :1]),
        (BINARY, 255 * BINARY[..., None]),
        (BINARY.astype(np.uint8), 255 * BINARY[..., None]),
        (BINARY.astype(np.int8), 255 * BINARY[..., None]),
    ],
)
def test_layouts_and_ranges_give_the_same_pixels(stored, expected, monkeypatch):
    np.savez_compressed("set.npz", imgs=stored)
    np.testing.assert_array_equal(pixels(load("set.npz").train), expected)
    monkeypatch.setattr("disentangled_io.arrays.IN_MEMORY", 0)
    mapped = npz_images(Path("set.npz"), "imgs", common.Reader("set.npz", common.Notes()))
    assert isinstance(mapped, np.memmap) and (mapped == expected).all()


@pytest.mark.parametrize(
    "labels, names",
    [
        (np.array(["owl", "cat"] * 5), ["cat", "owl"]),
        (np.array([b"owl", b"cat"] * 5), ["cat", "owl"]),
        (np.array([[70], [3]] * 5), ["3", "70"]),
        (np.array([1.0, -1.0] * 5), ["-1", "1"]),
        (np.array([[0, 1], [1, 0]] * 5), ["0", "1"]),
    ],
)
def test_labels(labels, names):
    np.savez("set.npz", x_train=IMAGES, y_train=labels, x_test=IMAGES[:1] // 2, y_test=labels[:1])
    data = load("set.npz")
    assert data.classes == names
    assert data.train.factors["class"].tolist() == [1, 0] * 5 and data.test.factors["class"].tolist() == [1]


def test_factors_can_be_named_chosen_and_split():
    factors = np.stack([np.arange(10) % 2, np.arange(10) // 5 * 4], 1)
    np.savez("set.npz", images=IMAGES, factors=factors, factor_names=["size", "pose"], split=[0] * 6 + [1, 1, 2, 2])
    data = load("set.npz", "--factors pose")
    assert data.label == "pose" and data.train.factors["pose"].tolist() == [0] * 5 + [1]
    assert data.test.rows.tolist() == [8, 9] and load("set.npz", "--validation").test.rows.tolist() == [6, 7]
    assert "Its factors: size, pose" in refused("simclr_ipirm --dataset set.npz --label colour")


@pytest.mark.parametrize(
    "arrays, message",
    [
        (dict(images=IMAGES, imgs=IMAGES), "ambiguous"),
        (dict(images=IMAGES[:, :3, :, :]), "whether channels come first or last"),
        (dict(images=IMAGES / 127.5 - 1), "runs from -1 to 1"),
        (dict(images=IMAGES * np.nan), "NaN"),
        (dict(images=IMAGES.reshape(10, -1)), "Images must be"),
        (dict(images=np.zeros((2, 8, 2000), np.uint8)), "limit of 1024"),
        (dict(images=IMAGES, labels=np.arange(9)), "there are 10 images"),
        (dict(images=IMAGES, labels=np.ones((10, 2))), "ambiguous"),
        (dict(images=IMAGES, labels=np.array([{}] * 10)), "pickled"),
        (dict(x_train=IMAGES, y_train=np.arange(10), x_test=IMAGES), "no `y_test`"),
        (dict(pictures=IMAGES), "It has: pictures"),
        (dict(images=IMAGES[:1]), "at least 2"),
    ],
)
def test_what_is_unclear_is_refused(arrays, message):
    np.savez("set.npz", **arrays)
    assert message in refused("simclr_ipirm --dataset set.npz")


def test_a_truncated_file(tiny):
    Path("cut.npz").write_bytes(tiny.read_bytes()[:5000])
    assert "cut.npz is truncated" in refused("simclr_ipirm --dataset cut.npz")


@pytest.mark.parametrize(
    "name, count, side, factors",
    [
        ("cifar/cifar100_test2k.npz", 2000, 32, 1),
        ("dsprites/dsprites_grid46k.npz", 46_080, 64, 6),
        ("dsprites/dsprites_random20k.npz", 20_000, 64, 6),
        ("cars3d/cars3d_64_half.npz", 8784, 64, 3),
        ("sprites/sprites_5k.npz", 5376 - 99, 60, 7),  # less the held-out copies of training images
    ],
)
def test_real_files(name, count, side, factors, real):
    data = load(real(name))
    assert sum(len(split or ()) for split in (data.train, data.val, data.test)) == count
    assert len(data.train.factors) == factors and len(data.classes) > 1
    sample = data.train.sample(50).images()
    assert sample.shape[2:] == (side, side) and sample.max() == 255

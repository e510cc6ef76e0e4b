"""Pixels survive: neither a saturated spot nor a transparent ground leaves the images blank."""

import numpy as np
import pytest
from helpers import load, pixels, refused, save_images


def scans(level=900, dark=0, kind=np.uint16):
    return (dark + level * np.random.default_rng(0).random((12, 16, 16))).astype(kind)


def drawings(ink):
    images = np.zeros((12, 16, 16, 4), np.uint8)
    for i, image in enumerate(images):
        image[i : i + 4, 4:12] = (ink, ink, ink, 255)
    return images


@pytest.mark.parametrize("spot", [np.s_[0, 0, 0], np.s_[:, 0, 0], np.s_[:, :, 0], np.s_[0]])
def test_saturated_pixels_do_not_move_the_white_point(spot):
    images = scans()
    images[spot] = 65535
    save_images("set", images)
    assert np.abs(pixels(load("set").train)[..., 0] - np.minimum(255, images / 1023 * 255)).max() <= 0.501


def test_one_hot_pixel_in_a_float_file():
    images = scans(1, kind=np.float32)
    images[0, 0, 0] = 1e6
    save_images("set", images, ".tif")
    assert load("set").train.files.white == {"F": 1}


def test_small_bright_objects_are_not_clipped():
    images = np.tile(scans(20, dark=90), (1, 4, 4))
    images[::2, :3, :3], images[1::2, :3, :3] = 1000, 4000
    save_images("set", images)
    assert pixels(load("set").train)[:2, 0, 0, 0].tolist() == [62, 249]


@pytest.mark.parametrize("dataset", ["set", "set.npz"])
@pytest.mark.parametrize("ink, ground", [(255, 0), (230, 0), (0, 255), (128, 255)])
def test_a_drawing_gets_a_background_that_shows_it(dataset, ink, ground):
    images = drawings(ink)
    images[:, 0, :4] = (0, 0, 0, 255)  # a dark signature
    save_images("set", images)
    np.savez("set.npz", images=images)
    assert (pixels(load(dataset).train)[:, 1:] == np.where(images[:, 1:, :, 3:], ink, ground)).all()


@pytest.mark.parametrize(
    "images",
    [scans(50, dark=30_000), scans(300, dark=32_768), scans(2, kind=np.uint8), drawings(200) * np.uint8([1, 1, 1, 0])],
)
def test_images_that_would_be_blank_are_refused(images):
    save_images("set", images)
    assert "read as blank" in refused("vaes --dataset set")

"""Batched augmentation, against torchvision at the same parameters."""

import pytest
import torch
import torchvision.transforms.v2.functional as TF
from matplotlib.colors import rgb_to_hsv
from torch.testing import assert_close
from torchvision.transforms.v2 import RandomResizedCrop

import common


def random_boxes(count, height, width, min_area):
    return common.random_boxes(*torch.rand(count, 22).split([10, 10, 2], 1), height, width, min_area)


def assert_images(ours, theirs, atol=1e-4):
    assert_close(ours, torch.stack(list(theirs)), atol=atol, rtol=0)


@pytest.mark.parametrize("height, width, size", [(96, 96, 32), (28, 28, 28), (8, 8, 12), (20, 50, 16)])
def test_resized_crop_and_flip(height, width, size):
    x, flip = torch.rand(12, 3, height, width), torch.arange(12) % 2 == 0
    boxes = random_boxes(12, height, width, 0.08)
    crops = [
        TF.resized_crop(i, *box, [size, size], antialias=True) for i, box in zip(x, boxes.int().tolist(), strict=True)
    ]
    flipped = (TF.horizontal_flip(crop) if f else crop for crop, f in zip(crops, flip, strict=True))
    assert_images(common.resized_crop(x, boxes, size, flip), flipped)


def test_shrinking_stripes_does_not_alias():
    stripes = (torch.arange(96) % 2).float().expand(1, 3, 96, 96)
    assert common.resized_crop(stripes, torch.tensor([[0.0, 0, 96, 96]]), 32).std() < 0.07  # plain sampling gives 0.5


@pytest.mark.parametrize("height, width, area", [(32, 32, 0.08), (30, 90, 0.5)])
def test_boxes_are_drawn_as_torchvision_draws_them(height, width, area):
    ours, crop = random_boxes(20_000, height, width, area), RandomResizedCrop(8, (area, 1))
    drawn = [crop.make_params([torch.empty(3, height, width)]) for _ in range(1500)]
    theirs = torch.tensor([[box[key] for key in ("top", "left", "height", "width")] for box in drawn]).float()
    assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.6, rtol=0)
    assert ours.min() >= 0 and (ours[:, :2] + ours[:, 2:] <= torch.tensor([height, width])).all()


def test_jitter_and_grey():
    x, amounts = torch.rand(8, 3, 9, 9), 0.6 + 0.8 * torch.rand(8, 3)
    theirs = (
        TF.adjust_saturation(TF.adjust_contrast(TF.adjust_brightness(image, b), c), s)
        for image, (b, c, s) in zip(x, amounts.tolist(), strict=True)
    )
    assert_images(common.colour_jitter(x, *amounts.T, torch.zeros(8)), theirs)
    assert_images(common.grey(x), TF.rgb_to_grayscale(x))


@pytest.mark.parametrize("turns", [1 / 3, -1 / 3, 0.1, -0.05])
def test_hue_rotation_shifts_hsv_hue(turns):
    x = 0.3 + 0.4 * torch.rand(1, 3, 16, 16)
    ours, theirs = common.rotate_hue(x, torch.tensor([turns])), TF.adjust_hue(x, turns)
    hues = [torch.from_numpy(rgb_to_hsv(image[0].permute(1, 2, 0)))[..., 0] for image in (ours, theirs)]
    assert ((hues[0] - hues[1] + 0.5) % 1 - 0.5).abs().max() < 0.007  # of a turn
    assert torch.allclose(ours, theirs, atol=1e-5) == (abs(turns) == 1 / 3)


@pytest.mark.parametrize("taps", [3, 7])
def test_blur(taps):
    x, sigma = torch.rand(4, 3, 16, 16), torch.tensor([0.1, 0.7, 2.0, 0.0])
    theirs = (TF.gaussian_blur(image, taps, s) if s else image for image, s in zip(x, sigma.tolist(), strict=True))
    assert_images(common.gaussian_blur(x, sigma, taps), theirs)


def test_each_image_draws_its_own_parameters():
    images = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8).expand(4000, -1, -1, -1)
    views = common.Augment(8, blur=0.5)(images)
    assert len(views.flatten(1).unique(dim=0)) > 3800 and 0 <= views.min() and views.max() <= 1 + 1e-5
    assert ((views[:, 0] - views[:, 1]).abs().amax((1, 2)) < 1e-5).float().mean() == pytest.approx(0.2, abs=0.03)
    only = dict(crop_area=1, flip=0, jitter=0, grey=0)
    for name, chance in (("flip", 0.5), ("jitter", 0.8), ("blur", 0.3)):
        big = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8).expand(2000, -1, -1, -1)
        torch.manual_seed(0)
        plain = common.Augment(8, **only)(big)
        torch.manual_seed(0)
        changed = (common.Augment(8, **only | {name: chance})(big) - plain).abs().amax((1, 2, 3)) > 1e-4
        assert changed.float().mean() == pytest.approx(chance, abs=0.05)


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("squashed", [False, True])
def test_autocast_changes_no_view(precision, squashed):
    images, augment = torch.randint(256, (16, 3, 20, 20), dtype=torch.uint8), common.Augment(12, grey=0.5, blur=0.5)
    batch = common.Squashed(images, 0.5 + torch.rand(16)) if squashed else images
    torch.manual_seed(1)
    expected = augment(batch)
    torch.manual_seed(1)
    with torch.autocast("cpu", precision):
        assert_close(augment(batch), expected, atol=0, rtol=0)

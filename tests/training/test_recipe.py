"""The authors' settings for STL-10 and CIFAR, and crops that reach the whole image."""

import numpy as np
import pytest
import torch
from helpers import assert_same_training, build, checkpoint, load, refused, run, save_images
from torch.testing import assert_close
from torchvision.transforms.v2 import RandomResizedCrop

import common
import moco_ipirm
import simclr_ipirm


@pytest.mark.parametrize("dataset", ["stl10", "cifar10", "cifar100"])
def test_the_presets_have_the_authors_settings(dataset):
    def settings(script, flags=""):
        return vars(script.parse_args(f"--dataset {dataset} {flags}".split())).items()

    shared = dict(penalty_temperature=0.5, colours="cifar", sync_batchnorm=False)
    assert (shared | dict(knn_temperature=0.5, separate_views=True, bn_groups=2)).items() <= settings(simclr_ipirm)
    assert (shared | dict(knn_temperature=0.2, lambda2=0.5)).items() <= settings(simclr_ipirm, "--mixup 1")
    assert (shared | dict(knn_temperature=0.2)).items() <= settings(moco_ipirm)


def test_the_preset_normalises_by_cifars_colours_and_a_view_at_a_time():
    _, model = build("simclr_ipirm", "--dataset cifar10 --arch convnet")
    x1, x2 = torch.rand(2, 8, 3, 8, 8)
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])[..., None, None]
    z = model([x1, x2])
    for view, x in enumerate((x1, x2)):
        for gpu in (slice(0, 4), slice(4, 8)):
            assert_close(z[gpu, view], model.head(model.encoder.net((x[gpu] - mean) / std)), atol=1e-3, rtol=1e-3)


def test_neighbours_vote_at_the_given_temperature(tiny, monkeypatch, no_pictures):
    seen, scores = [], common.knn_scores
    monkeypatch.setattr(common, "knn_scores", lambda *problem, tau: seen.append(tau) or scores(*problem, tau=tau))
    for flags in ("", "--preset cifar10 --temperature 0.3"):
        run("simclr_ipirm --arch mlp --epochs 1 --dataset", tiny, flags)
    assert seen == [0.1] * 3 + [0.3] * 3  # before training, after it, and on raw pixels


def ramps(height, width):
    """Red says how far across a pixel is, and green how far down."""
    down, across = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return np.stack([across, down, 0 * down], 2).round().astype(np.uint8)


@pytest.mark.parametrize("height, width", [(64, 128), (100, 64)])
@pytest.mark.parametrize("storage", ["", "--cache-gb 0 --workers 0"])
def test_crops_cover_a_photo_as_torchvisions_do(height, width, storage):
    save_images("set", [ramps(height, width)] * 2)
    args = simclr_ipirm.parse_args(f"--dataset set --image-size 32 {storage}".split())
    photos = common.uncropped(common.load_data(args).train, args)
    ((_, batch),) = common.batches(photos, 2, args)
    many = common.Squashed(batch.images[:1].expand(2000, -1, -1, -1), batch.aspect[:1].expand(2000))
    ours = common.Augment(32, crop_area=0.2, flip=0, jitter=0, grey=0)(many)
    whole, crop = torch.from_numpy(ramps(height, width)).permute(2, 0, 1) / 255, RandomResizedCrop(32, (0.2, 1))
    theirs = torch.stack([crop(whole) for _ in range(600)])

    def edges(views):
        return torch.cat([views[:, :2].amin((2, 3)), views[:, :2].amax((2, 3))], 1)

    assert edges(ours)[:, :2].amin(0).max() < 0.02 and edges(ours)[:, 2:].amax(0).min() > 0.98
    assert_close(torch.std_mean(edges(ours), 0), torch.std_mean(edges(theirs), 0), atol=0.025, rtol=0)


@pytest.mark.parametrize("script", ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "supervised"])
def test_training_sees_the_ends_of_a_long_photo(script, monkeypatch, no_pictures):
    photos = np.random.default_rng(0).integers(0, 9, (20, 16, 32, 3), np.uint8)
    photos[:, :, :5] = photos[:, :, -5:] = 255  # their centre squares are nearly black
    for label in range(2):
        save_images(f"set/{label}", photos[label::2])
    brightest, augment = [], common.Augment.__call__

    def spy(*arguments):
        view = augment(*arguments)
        brightest.append(view.max())
        return view

    monkeypatch.setattr(common.Augment, "__call__", spy)
    run(script, "--dataset set --arch mlp --epochs 2")
    assert max(brightest) > 0.5 and load("set").test.images().max() < 9


def test_whole_photos_train_alike_from_the_cache_and_from_workers(no_pictures):
    save_images("set", [ramps(16, 16 + i) for i in range(10)])
    start = "simclr_ipirm --dataset set --arch mlp --epochs 1 --partition-start 0 --out"
    run(start, "cached")
    run(start, "streamed --cache-gb 0 --workers 1")
    assert_same_training("cached", "streamed")


def test_raw_pixels_are_an_encoder(tiny, no_pictures):
    assert run("simclr_ipirm --arch pixels --epochs 1 --out run --dataset", tiny)["linear_top1"] == 1
    x = torch.rand(2, 3, 16, 16)
    assert torch.equal(common.load_encoder("run")(x), x.flatten(1)) and checkpoint("run")["encoder"] == {}
    assert "only images of 16 px" in refused("eval_transfer --checkpoint run --image-size 8 --dataset", tiny)

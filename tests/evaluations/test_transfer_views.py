"""eval_transfer.py: the images that its probes and its fine-tuning are shown."""

from dataclasses import asdict
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from helpers import refused, run, save_encoder, save_images, write_stl10
from torch import nn

import common
import eval_transfer as transfer

pytestmark = pytest.mark.usefixtures("short_probes")

AUTHORS = common.Augment(32, crop_area=0.08, flip=0.5, jitter=0.8, grey=0.2, blur=0.5)


@pytest.fixture
def probe(monkeypatch):
    """Runs a probe for one step. Returns the augmentation that it called, and the sides that the encoder met."""
    used, sides, augment = [], [], common.Augment.__call__

    def encode(self, x):
        sides.append(x.shape[-1])
        return x.new_zeros(len(x), self.dim)

    def start(*flags):
        used.clear()
        sides.clear()
        with monkeypatch.context() as patch:
            patch.setattr(common.Augment, "__call__", lambda self, *given: used.append(self) or augment(self, *given))
            patch.setattr(common.Encoder, "forward", encode)
            results = run("eval_transfer --epochs 1", *flags)
        return used[0], list(sides), results

    return start


def test_the_adam_probe_repeats_the_views_of_our_pretraining(probe, no_pictures):
    write_stl10("data")
    run("simclr_ipirm --dataset stl10 --arch convnet --epochs 1 --partition none --grey 0.3 --out run")
    start = "--checkpoint run --dataset stl10"
    views, sides, results = probe(start, "--probe adam --out probe")
    assert (views, sides) == (common.Augment(32, 0.08, grey=0.3, blur=0.5), [32, 96])
    assert (results["views"], results["image_size"]) == (asdict(views), 96)
    assert probe(start, "--probe adam --image-size 96")[1] == [32, 96]
    assert probe(start, "--probe adam --image-size 48")[1] == [48, 48]
    assert probe(start, "--probe sgd")[:2] == (common.Augment(96, jitter=0, grey=0), [96, 96])

    flags = "--probe-size 20 --probe-crop-area 0.5 --probe-flip 0 --probe-jitter 0.1 --probe-grey 1 --probe-blur 0"
    assert probe(start, "--probe adam", flags)[:2] == (common.Augment(20, 0.5, 0, 0.1, 1, 0), [20, 96])


def test_the_adam_probe_knows_the_views_of_the_authors_layout(probe, tiny):
    write_stl10("data")
    net = torchvision.models.resnet18()
    layers = nn.Conv2d(3, 64, 3, 1, 1, bias=False), net.bn1, net.relu, net.layer1, net.layer2, net.layer3, net.layer4
    torch.save(nn.Sequential(*layers).state_dict(prefix="module.f."), "authors.pth")
    assert probe("--checkpoint authors.pth --probe adam --dataset stl10", tiny)[:2] == (AUTHORS, [32, 96, 32, 32])


def test_views_that_cannot_be_used_are_refused(tiny):
    start = "eval_transfer --dataset", tiny, "--checkpoint", save_encoder("encoder.pt")
    assert "cannot take --probe-size 8" in refused(*start, "--probe adam --probe-size 8")
    assert "need --probe adam" in refused(*start, "--probe-blur 0")


def test_the_adam_probe_takes_the_usual_views_if_the_checkpoint_has_no_settings(probe, tiny):
    views, _, results = probe("--probe adam --out run --dataset", tiny, "--checkpoint", save_encoder("encoder.pt"))
    assert views == common.Augment(16) and results["views"] == asdict(views)


@pytest.mark.parametrize(
    "flags, ends",
    [
        ("--probe sgd --epochs 3", 1),
        ("--protocol finetune --steps 3 --lr 0.01 --weight-decay 0 --augment crop", 1),
        ("--protocol finetune --steps 3 --lr 0.01 --weight-decay 0 --augment none", 0),
    ],
)
def test_random_crops_reach_the_whole_photo(flags, ends, monkeypatch):
    photos = np.zeros((20, 16, 32, 3), np.uint8)
    photos[:, :, :5, 0] = photos[:, :, -5:, 2] = 255  # a red and a blue end, outside the centre square
    photos[:, 0, 0, 0] -= np.arange(20, dtype=np.uint8)  # so that none is a copy
    photos[:, 8, 16, 1] = 40  # and none is blank
    for label in range(2):
        save_images(f"set/{label}", photos[label::2])
    seen, forward = [], common.Encoder.forward
    monkeypatch.setattr(common.Encoder, "forward", lambda self, x: seen.append(x) or forward(self, x))
    run("eval_transfer --dataset set --checkpoint", save_encoder("encoder.pt"), flags)
    *training, test = seen
    brightest = torch.cat(training).amax((0, 2, 3))
    assert brightest[::2].tolist() == pytest.approx([ends, ends], abs=0.01)
    assert test[:, ::2].max() == 0


def test_finetuning_joins_grey_training_images_with_colour_validation_images(monkeypatch):
    labels = np.arange(20) % 2
    grey = np.broadcast_to(np.uint8([60, 190])[labels, None, None], (20, 8, 8))
    colour = np.stack([grey[:6], grey[:6], grey[:6] + 1], 3)
    np.savez(
        "set.npz", x_train=grey, y_train=labels, x_val=colour, y_val=labels[:6], x_test=colour + 1, y_test=labels[:6]
    )
    flags = "--protocol finetune --steps 30 --lr 0.1 --weight-decay 0 --augment crop --dataset set.npz"
    monkeypatch.setattr(transfer, "_training_views", spy := mock.Mock(wraps=transfer._training_views))
    assert run("eval_transfer", flags, "--checkpoint", save_encoder("e.pt", size=8), "--out run")["accuracy"] == 1

    task, joined, _, args = spy.call_args.args
    x, classes = next(transfer._training_views(task, joined, None, args))
    assert x.shape == (26, 3, 8, 8) and torch.equal((255 * x[:, 0, 0, 0]).round().long(), 60 + 130 * classes)


def test_finetuning_pools_batchnorm_only_when_asked(tiny, monkeypatch):
    monkeypatch.setattr(common, "distribute", spy := mock.Mock(wraps=common.distribute))
    start = "eval_transfer --protocol finetune --steps 1 --lr 0.1 --weight-decay 0 --augment crop --dataset", tiny
    for flag in ("", "--sync-batchnorm"):
        run(*start, "--checkpoint", save_encoder("encoder.pt"), flag)
    assert [call.args[2] for call in spy.call_args_list] == [False, True]

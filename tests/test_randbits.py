"""The RandBits benchmark and its photo version, on a few made-up images."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import patterned
from torch.testing import assert_close

import kway_ipirm
from benchmarks import kway_photos, randbits
from benchmarks.randbits import Images, Setting

ARGS = argparse.Namespace(device="cpu", precision="fp32")


@pytest.mark.parametrize("channels, bits", [(1, 0), (1, 6), (3, 4)])
def test_bits_as_a_bias_are_bits_as_channels(channels, bits):
    network = randbits.Network(channels, bits, 28).double()
    images, codes = torch.rand(5, channels, 28, 28).double(), torch.randint(2, (5, bits)).double()
    stacked = torch.cat([images, codes[:, :, None, None].expand(-1, -1, 28, 28)], 1)
    literal = network.head(network.encoder(network.first(stacked))).float()
    ours = network(images, codes)[1]
    assert ours.shape == (5, 64)
    assert_close(ours, literal)
    assert_close(*(torch.autograd.grad(z.square().sum(), network.first.weight)[0] for z in (ours, literal)))


def test_the_versions_have_their_sizes_and_tuning_sees_no_test_image(real):
    args = argparse.Namespace(data_dir=real("MNIST").parent)
    train, test = randbits.load_digits(Setting("simclr"), args)
    assert train.images.shape == (60_000, 1, 28, 28) and train.images.max() == 1 and test.bits.shape == (10_000, 10)
    small, validation = randbits.load_digits(Setting("kway", small=True), args)
    assert small.images.shape == (12_000, 1, 15, 15) and torch.equal(validation.labels, train.labels[50_000:])


@pytest.mark.parametrize("method", ["simclr", "random", "kway"])
def test_only_searched_groups_share_their_bits(method):
    labels = torch.arange(200) % 10
    bits = F.one_hot(torch.arange(200) // 50).float()
    images = Images(0.1 * torch.rand(200, 1, 15, 15), bits, labels)
    setting = replace(randbits.KWAY, method=method, bits=4, epochs=2, small=True)
    forward = mock.patch.object(randbits.Network, "forward", autospec=True, side_effect=randbits.Network.forward)
    with forward as passes, mock.patch.object(kway_ipirm, "kway_loss", wraps=kway_ipirm.kway_loss) as losses:
        randbits.train_and_score(setting, images, images, randbits.crop, ARGS)
    assert [call.args[2] for call in losses.call_args_list] == [None, None if method == "simclr" else 10]
    groups = passes.call_args_list[-3].args[2].argmax(1).view(-1, 10)  # the last two passes are for scoring
    alike = (groups == groups[:, :1]).all(1).double().mean()
    assert alike > 0.7 if method == "kway" else alike == 0


def test_raw_pixels_are_scored_as_they_are():
    labels = torch.arange(200) % 10
    pictures = F.one_hot(labels, 225).view(200, 1, 15, 15).float()
    images = Images(pictures, torch.zeros(200, 2), labels)
    setting = Setting("pixels", bits=2, epochs=1, small=True)
    assert randbits.train_and_score(setting, images, images, lambda x: x, ARGS)["fitted"] == 1
    blank = images._replace(images=torch.zeros_like(pictures))
    assert randbits.train_and_score(setting, images, blank, lambda x: x, ARGS)["fitted"] == 0.1


def test_finished_runs_are_kept_and_tabulated(capsys):
    def score(setting, *_):
        accuracy = {"simclr": 0.4 - setting.temperature, "kway": 0.7}.get(setting.method, 0.2) + 0.01 * setting.seed
        return {"accuracy": accuracy, "fitted": 0.9, "seconds": 14 if setting.method == "kway" else 10}

    with mock.patch.object(randbits, "load_digits", return_value=()):
        with mock.patch.object(randbits, "train_and_score", side_effect=score) as runs:
            randbits.main(["--out", "kept"])
            first, count = capsys.readouterr().out, runs.call_count
            next(Path("kept/bf16").glob("method=kway-bits=5-*lambda1=0.5*")).unlink()
            randbits.main(["--out", "kept", "--finished"])
            assert "| k-way IP-IRM | 0.700 | not run |" in capsys.readouterr().out and runs.call_count == count
            randbits.main(["--out", "kept"])
    assert capsys.readouterr().out == first and runs.call_count == count + 1
    assert "| SimCLR, τ = 0.05 | 0.350 | 0.350 | 0.360 ± 0.010 | 0.350 | 0.350 |" in first
    assert "| SimCLR, 14 epochs | 0.390 ± 0.010 |" in first
    assert "lead over SimCLR at 10 bits: 0.320  (at least 0.2, met)" in first
    assert "accuracy at 10 bits: 0.710  (at least 0.8, MISSED)" in first
    assert Path("kept/randbits.png").stat().st_size > 10_000


def test_photos_are_tuned_on_validation_images_and_scored_on_test_images():
    labels = np.arange(70) % 10
    images = patterned(labels)
    np.savez("photos.npz", x_train=images[:50], y_train=labels[:50], x_test=images[50:], y_test=labels[50:])

    def score(setting, train, test, view, _):
        assert view(train.images).shape[1:] == test.images.shape[1:] and train.bits.shape[1] == setting.bits
        return {"accuracy": len(test.labels), "fitted": -abs(setting.temperature - 0.2)}

    with mock.patch.object(randbits, "train_and_score", score):
        kway_photos.main("--dataset photos.npz --out kept --seeds 1".split())
    for part, held_out, runs in (("validation", 10, 5), ("test", 20, 8)):
        files = Path(f"kept/photos.npz-bf16-{part}").iterdir()
        assert [json.loads(file.read_text())["accuracy"] for file in files] == [held_out] * runs
    assert list(Path("kept/photos.npz-bf16-test").glob("method=simclr-bits=0-seed=0-temperature=0.2-*"))

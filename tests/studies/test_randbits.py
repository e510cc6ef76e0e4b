"""The RandBits loop and the study of shortcuts, on a few made-up images."""

from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kway_ipirm
from benchmarks import randbits, shortcuts
from benchmarks.lab import Lab
from benchmarks.randbits import Images


def flags(text):
    return randbits.parse_args(text.split())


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
    data = f"--data-dir {real('MNIST').parent}"
    train, test = randbits.load_digits(flags(data))
    assert train.images.shape == (60_000, 1, 28, 28) and train.images.max() == 1 and test.bits.shape == (10_000, 10)
    small, validation = randbits.load_digits(flags(f"{data} --small --validation"))
    assert small.images.shape == (12_000, 1, 15, 15) and torch.equal(validation.labels, train.labels[50_000:])


@pytest.mark.parametrize("method", ["simclr", "random", "kway"])
def test_only_searched_groups_share_their_bits(method):
    labels = torch.arange(200) % 10
    bits = F.one_hot(torch.arange(200) // 50).float()
    images = Images(0.1 * torch.rand(200, 1, 15, 15), bits, labels)
    args = flags(f"--method {method} --bits 4 --epochs 2 --small")
    forward = mock.patch.object(randbits.Network, "forward", autospec=True, side_effect=randbits.Network.forward)
    with forward as passes, mock.patch.object(kway_ipirm, "kway_loss", wraps=kway_ipirm.kway_loss) as losses:
        randbits.train_and_score(images, images, randbits.crop, args)
    assert [call.args[2] for call in losses.call_args_list] == [None, None if method == "simclr" else 10]
    groups = passes.call_args_list[-3].args[2].argmax(1).view(-1, 10)  # the last two passes are for scoring
    alike = (groups == groups[:, :1]).all(1).double().mean()
    assert alike > 0.7 if method == "kway" else alike == 0


def test_raw_pixels_are_scored_as_they_are():
    labels = torch.arange(200) % 10
    pictures = F.one_hot(labels, 225).view(200, 1, 15, 15).float()
    images = Images(pictures, torch.zeros(200, 2), labels)
    args = flags("--method pixels --bits 2 --epochs 1 --small")
    assert randbits.train_and_score(images, images, lambda x: x, args)["fitted"] == 1
    blank = images._replace(images=torch.zeros_like(pictures))
    assert randbits.train_and_score(images, blank, lambda x: x, args)["fitted"] == 0.1


def test_the_study_tunes_on_validation_images_and_reports_test_images(capsys):
    commands = []

    def scores(command):
        commands.append(command)
        args = flags(command.partition(" ")[2])
        accuracy = 0.5 - abs(args.temperature - 0.05) + args.lambda_change / 1000 + args.seed / 100
        return {"accuracy": accuracy - args.bits / 100, "fitted": 0.0}

    lab = Lab(Namespace(out="."))
    with mock.patch.object(Lab, "run", lambda _, arms: {arm: list(map(scores, own)) for arm, own in arms.items()}):
        shortcuts.randbits(lab)
    assert sum("--validation" in command for command in commands) == 15 == commands.index(commands[15])
    assert all(("--validation" in command) != ("--seed" in command) for command in commands)
    row = (
        "| SimCLR + the term: `--method simclr --temperature 0.05 --lambda-change 300` | 0.810 ± 0.010 | 0.760 ± 0.010"
    )
    assert row in capsys.readouterr().out and Path("randbits.png").stat().st_size > 10_000

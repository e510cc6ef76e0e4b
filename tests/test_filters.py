"""visualize_filters.py."""

from pathlib import Path

import pytest
import torch
from helpers import refused, run, save_encoder
from torch import nn

import common
import visualize_filters as filters


def test_guided_backpropagation_matches_its_rule():
    encoder = common.Encoder(common.EncoderSpec("mlp", 4))
    first, second = nn.Conv2d(3, 5, 1), nn.Conv2d(5, 4, 1)
    encoder.net = nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))
    second.bias.data += 0.2
    x = torch.rand(2, 3, 4, 4)
    hidden = first(x).relu()
    back = (second(hidden)[:, 1:2] > 0) * second.weight[1].clamp_min(0) * (hidden > 0)
    expected = torch.einsum("bchw,ci->bihw", back, first.weight[:, :, 0, 0])
    assert expected.any()
    torch.testing.assert_close(filters.guided_gradient(encoder, second, x, 1), expected)
    assert not any(module._forward_hooks for module in encoder.modules())


def test_sensitive_and_dead_filters_are_dropped_and_centres_chosen():
    plain = torch.randn(200, 10)
    plain[:, 9] = 0
    noise = torch.tensor([0.1] * 6 + [5] * 3 + [0])
    sensitive = filters.sensitivity(plain, plain + noise * torch.randn(4, 200, 10))
    weights = torch.tensor([0, 1, 2, 10, 11, 12, 50, 51, 52, 99.0])[:, None]
    assert filters.choose_filters(weights, sensitive, 1 / 3, 2, 0) == ([1, 4], 6)


def test_filters_that_hardly_fire_count_as_dead():
    plain, augmented = torch.rand(20, 3), torch.rand(4, 20, 3)
    plain[3:, 1], augmented[:, :, 2] = 0, 0
    assert filters.sensitivity(plain, augmented, 3).isfinite().tolist() == [True, True, False]
    assert filters.sensitivity(plain, augmented, 4).isfinite().tolist() == [True, False, False]


@pytest.mark.parametrize("arch, layers", [("vgg16", ["17", "28"]), ("resnet18", ["layer2.1.conv1", "layer4.1.conv1"])])
def test_the_figure(arch, layers, tiny):
    start = "visualize_filters --limit 4 --dataset", tiny, "--checkpoint", save_encoder("encoder.pt", arch, 32)
    found = run(*start, "--out run")["layers"]
    assert list(found) == layers and all(len(layer["filters"]) == 4 for layer in found.values())
    assert Path("run/filters.png").exists()
    assert layers[0] in refused(*start, "--layers 18")


def test_an_mlp_has_no_filters(tiny):
    assert "--arch vgg16" in refused("visualize_filters --dataset", tiny, "--checkpoint", save_encoder("encoder.pt"))


def test_a_layer_gives_the_same_filters_alone_and_among_others(tiny):
    start = "visualize_filters --limit 8 --dataset", tiny, "--checkpoint", save_encoder("encoder.pt", "convnet")
    both, alone = run(*start, "--layers 9 3 --out both")["layers"], run(*start, "--layers 3 --out alone")["layers"]
    assert both["3"] == alone["3"] and (both["9"]["of"], both["3"]["of"]) == (256, 64)

"""visualize_filters.py."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import on_ranks, pasted, refused, run, save_encoder
from torch import nn

import common
import visualize_filters as filters


def test_guided_backpropagation_matches_its_rule():
    first, second = nn.Conv2d(3, 5, 1), nn.Conv2d(5, 4, 1)
    encoder = nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))
    second.weight.data[1, :, 0, 0] = torch.tensor([1, -1, 0.5, -0.5, 2])
    x = torch.rand(2, 3, 4, 4)
    hidden = first(x).relu()
    back = (second(hidden)[:, 1:2] > 0) * second.weight[1].clamp_min(0) * (hidden > 0)
    expected = torch.einsum("bchw,ci->bihw", back, first.weight[:, :, 0, 0])
    assert expected.any()
    torch.testing.assert_close(pasted("visualize_filters").guided_gradient(encoder, second, x, 1), expected)
    assert not any(module._forward_hooks for module in encoder.modules())


def test_sensitivity_by_hand():
    plain = torch.tensor([[1.0, 1], [3, 2]])
    augmented = torch.tensor([[[1.0, 1], [3, 1]], [[1, 3], [3, 3]]])  # filter 0 follows the image, and 1 the view
    assert pasted("visualize_filters").sensitivity(plain, augmented).tolist() == pytest.approx([0, 2 / (4 / 3)])


def test_sensitive_and_dead_filters_are_dropped_and_centres_chosen():
    plain = torch.randn(200, 10)
    plain[:, 9] = 0
    noise = torch.tensor([0.1] * 6 + [5] * 3 + [0])
    sensitive = filters.sensitivity(plain, plain + noise * torch.randn(4, 200, 10))
    weights = torch.tensor([0, 1, 2, 10, 11, 12, 50, 51, 52, 99.0])[:, None]
    assert pasted("visualize_filters").choose_filters(weights, sensitive, 1 / 3, 2, 0) == ([1, 4], 6)


def test_filters_that_hardly_fire_count_as_dead():
    plain, augmented = torch.rand(20, 3), torch.rand(4, 20, 3)
    plain[3:, 1], augmented[:, :, 2] = 0, 0
    assert filters.sensitivity(plain, augmented, 3).isfinite().tolist() == [True, True, False]
    assert filters.sensitivity(plain, augmented, 4).isfinite().tolist() == [True, False, False]


@pytest.mark.parametrize("arch, layers", [("vgg16", ["17", "28"]), ("resnet18", ["layer2.1.conv1", "layer4.1.conv1"])])
def test_the_figure(arch, layers, tiny):
    command = "visualize_filters --limit 4 --dataset", tiny, "--checkpoint", save_encoder("encoder.pt", arch, 32)
    found = run(*command, "--out run")["layers"]
    assert list(found) == layers and all(len(layer["filters"]) == 4 for layer in found.values())
    assert Path("run/filters.png").exists()
    assert layers[0] in refused(*command, "--layers 18")


def test_a_row_shows_the_images_that_excite_its_filter_most(tiny):
    args = filters.parse_args(f"--checkpoint x --dataset {tiny} --layers 3 --image-size 16 --examples 2".split())
    encoder, data = common.load_encoder(save_encoder("encoder.pt", "convnet")), common.load_data(args)
    x = data.train.images() / 255
    expected = encoder.net[:6](x).mean((2, 3)).detach()
    responses = filters.mean_responses(encoder, ["3"], data, args)["3"]
    torch.testing.assert_close(responses[0], expected)
    found, rows = filters.study_layer(encoder, "3", responses, data, args)
    for index, row in zip(found["filters"], rows, strict=True):
        top = x[expected[:, index].topk(2).indices]
        torch.testing.assert_close(row[0::2], top)
        gradient = filters.guided_gradient(encoder, encoder.net[4], top, index)
        assert (F.cosine_similarity(row[1::2].flatten(1) - 0.5, gradient.flatten(1), eps=1e-20) > 0.999).all()


def test_an_mlp_has_no_filters(tiny):
    assert "--arch vgg16" in refused("visualize_filters --dataset", tiny, "--checkpoint", save_encoder("encoder.pt"))


def test_a_layer_gives_the_same_filters_alone_and_among_others(tiny):
    command = "visualize_filters --limit 8 --dataset", tiny, "--checkpoint", save_encoder("encoder.pt", "convnet")
    both, alone = run(*command, "--layers 9 3 --out both")["layers"], run(*command, "--layers 3 --out alone")["layers"]
    assert both["3"] == alone["3"] and (both["9"]["of"], both["3"]["of"]) == (256, 64)


def test_two_ranks_give_the_results_of_one():
    flags = "--dataset cdigits --limit 70 --layers 3 --checkpoint", save_encoder("encoder.pt", "convnet")
    on_ranks("visualize_filters", *flags, "--out two")
    assert run("visualize_filters", *flags, "--out one") == json.loads(Path("two/results.json").read_text())

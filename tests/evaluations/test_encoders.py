"""The papers' networks, and opening saved encoders."""

import argparse
import json
import os
import re
import tarfile
from functools import cache
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torchvision

import common

CIFAR_COLOURS, IMAGENET_COLOURS = common.COLOURS["cifar"], common.COLOURS["imagenet"]
from helpers import build
from torch import nn
from torch.testing import assert_close

import common
import simclr_ipirm


@pytest.mark.parametrize(
    "script, flags, millions",
    [
        ("vaes", "--dataset cmnist --image-size 28", 0.747),
        ("vaes", "--dataset shapes3d --image-size 64", 0.136),
        ("simclr_ipirm", "--dataset cmnist --image-size 28", 0.674),
        ("simclr_ipirm", "--dataset shapes3d --image-size 64", 0.120),
    ],
)
def test_parameter_counts_of_tables_c1_to_c4(script, flags, millions):
    _, model = build(script, flags)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 3) == millions


@pytest.mark.parametrize("size, kernel", [(32, 3), (224, 7)])
def test_small_images_get_the_small_stem(size, kernel):
    encoder = common.Encoder.from_args(simclr_ipirm.parse_args(f"--arch resnet18 --image-size {size}".split()))
    assert encoder.net.conv1.kernel_size == (kernel, kernel) and isinstance(encoder.net.maxpool, nn.Identity) == (
        size == 32
    )


@cache
def resnet(depth=18, small=False, padding=1):
    net = getattr(torchvision.models, f"resnet{depth}")().eval()
    if small:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, 1, padding, bias=False), nn.Identity()
    net.bn1.running_mean.normal_()
    return net


def assert_opens_as(source, net, colours=IMAGENET_COLOURS):
    encoder, x = common.load_encoder(source), torch.rand(2, 3, 32, 32)
    with torch.no_grad():
        theirs = nn.Sequential(*[*net.children()][:-1])(torchvision.transforms.Normalize(*colours)(x)).flatten(1)
        assert_close(encoder(x), theirs, atol=1e-3, rtol=1e-3)
    assert not encoder.training and encoder.dim == theirs.shape[1]


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def other(state):
    """A second network, such as a momentum encoder, that must not be the one that is loaded."""
    return {key: torch.zeros(()).expand(value.shape) for key, value in state.items()}


def numbered(state, numbers):
    names = dict(zip(("conv1", "bn1", "layer1", "layer2", "layer3", "layer4"), numbers, strict=True))
    return {re.sub(r"^\w+", lambda m: names[m[0]], key): value for key, value in state.items() if key[:2] != "fc"}


HEAD = {"head.0.weight": torch.ones(2, 2)}
LAYOUTS = {
    "torchvision": lambda s: s,
    "moco, pcl": lambda s: {"state_dict": under("module.encoder_k.", other(s)) | under("module.encoder_q.", s)},
    "simsiam": lambda s: {"state_dict": under("module.encoder.", s) | under("module.predictor.", HEAD), "epoch": 9},
    "insdis, pirl": lambda s: {"model": under("module.encoder.", s) | under("module.", HEAD)},
    "dino": lambda s: {
        "student": under("module.backbone.", other(s)),
        "teacher": under("backbone.", s) | HEAD,
        "args": argparse.Namespace(lr=1),
    },
    "solo-learn": lambda s: {"state_dict": under("momentum_backbone.", other(s)) | under("backbone.", s)},
    "lightly": lambda s: {
        "state_dict": under("backbone_momentum.", numbered(other(s), "014567"))
        | under("backbone.", numbered(s, "014567"))
    },
    "timm": lambda s: {"state_dict": other(s), "state_dict_ema": under("module.", s)},
    "pytorch's tutorial": lambda s: {"epoch": 3, "model_state_dict": s, "optimizer_state_dict": {"state": {0: HEAD}}},
    "net": lambda s: {"net": under("module.", s), "acc": 93.0},
    "vissl": lambda s: {
        "classy_state_dict": {"base_model": {"model": {"trunk": under("_feature_blocks.", s), "heads": HEAD}}}
    },
    "moco v3": lambda s: {"state_dict": under("module.momentum_encoder.", other(s)) | under("module.base_encoder.", s)},
    "numpy and paths": lambda s: {
        "teacher": s,
        "best": np.float64(0.5),
        "schedule": np.arange(3.0),
        "args": argparse.Namespace(out=Path("runs"), data=PureWindowsPath("C:/data")),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_projects_layouts(layout):
    torch.save(LAYOUTS[layout](resnet().state_dict()), "weights.pth.tar")
    assert_opens_as("weights.pth.tar", resnet())


def test_the_ipirm_authors_layout():
    net = resnet(50, small=True)
    torch.save(under("module.f.", numbered(net.state_dict(), "013456")) | under("module.g.", HEAD), "model.pth")
    assert_opens_as("model.pth", net, CIFAR_COLOURS)


def test_solo_learns_cifar_stem_is_guessed_aloud_and_can_be_overridden(capsys):
    net = resnet(small=True, padding=2)
    torch.save(
        {"state_dict": under("backbone.", net.state_dict()) | {"classifier.weight": torch.ones(10, 512)}}, "solo.ckpt"
    )
    assert_opens_as("solo.ckpt", net, ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)))
    said = capsys.readouterr().out
    assert "resnet18, with a 3×3 stem of padding 2" in said and "32 px" in said and "0.2435" in said
    torch.save(net.state_dict(), "bare.pt")
    assert common.load_encoder("bare.pt").spec.stem_padding == 1
    spec = common.load_encoder("bare.pt", colours="cifar", stem_padding=2).spec
    assert (spec.mean, spec.std, spec.stem_padding) == (*CIFAR_COLOURS, 2)


def test_safetensors_and_the_hubs_normalisation(monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors.torch").save_file(resnet().state_dict(), "model.safetensors")
    assert_opens_as("model.safetensors", resnet())
    Path("config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name: {"owner/model": name}[repository])
    assert_opens_as("hf:owner/model", resnet(), ([0.5] * 3, [0.5] * 3))
    Path("config.json").write_text(json.dumps({"pretrained_cfg": {"input_size": [3, 160, 160], "crop_pct": 0.95}}))
    assert common.load_encoder("hf:owner/model").spec.image_size == 160
    assert "scored on 0.95 of a photo's short side" in capsys.readouterr().out
    Path("config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    with pytest.raises(common.UserError, match="is a resnetblur18"):
        common.load_encoder("hf:owner/model")
    with pytest.raises(common.UserError, match="cannot fetch hf:owner/other"):
        common.load_encoder("hf:owner/other")


def test_shortcut_keys_and_one_network_under_two_names():
    net = resnet()
    state = {key.replace("downsample", "shortcut"): value for key, value in net.state_dict().items()}
    slow = {key: value + 1 for key, value in state.items()}
    torch.save(under("a.net.", state) | under("a.online.net.", state) | under("a.target.net.", slow), "model.pth")
    assert_opens_as("model.pth", net)


def test_pytorch_s_first_format_is_named():
    with tarfile.open("old.pt", "w") as tar:
        tar.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(common.UserError, match="first format, a tar"):
        common.load_encoder("old.pt")


def test_nothing_is_left_random():
    state = resnet().state_dict()
    cases = {
        "Missing key.*layer3.1.bn2.bias": {k: v for k, v in state.items() if k != "layer3.1.bn2.bias"},
        "Missing key.*layer4.1": {k: v for k, v in state.items() if not k.startswith("layer4.1")},
        "size mismatch for bn1.bias": state | {"bn1.bias": torch.ones(3)},
        "no ResNet": HEAD,
        "several ResNets": {"one": state, "another": {key: value + 1 for key, value in state.items()}},
        'Missing key.*"conv1': {  # lightly's ResNetGenerator, whose shortcuts and stem have other names
            key.replace("downsample", "shortcut"): value
            for key, value in under("backbone.", state).items()
            if ".layer" in key
        },
    }
    for message, broken in cases.items():
        torch.save(broken, "broken.pt")
        with pytest.raises(common.UserError, match=message):
            common.load_encoder("broken.pt")
    with pytest.raises(common.UserError, match="no checkpoint at absent.pt"):
        common.load_encoder("absent.pt")


def test_a_pickled_object_is_not_run():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": MakesAFolder()}, "object.pt")
    with pytest.raises(common.UserError, match="object.pt"):
        common.load_encoder("object.pt")
    assert not Path("ran").exists()

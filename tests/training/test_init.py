"""--init: a trainer starts from a checkpoint's encoder. test_transformers.py has the same for vision transformers."""

from pathlib import Path

import pytest
import torch
import torchvision
from helpers import assert_same_training, build, checkpoint, refused, run, save_encoder
from torch import nn
from torch.testing import assert_close

import common

SCRIPTS = ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "supervised"]


@pytest.fixture(scope="module", params=["ours", "foreign"])
def pretrained(request, tmp_path_factory):
    """A file, some images, and their features by torchvision's own network."""
    torch.manual_seed(1)
    path, net = tmp_path_factory.mktemp("init") / "weights.pt", torchvision.models.resnet18()
    net.fc = nn.Identity()
    if request.param == "ours":  # a stem and colours that no default gives
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=2, bias=False), nn.Identity()
    x = torch.rand(2, 3, 16, 16)
    net(x)  # moves BatchNorm's statistics

    if request.param == "ours":
        mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
        spec = common.EncoderSpec("resnet18", 16, small_stem=True, stem_padding=2, mean=mean, std=std)
        torch.save({"format": 2, "encoder_spec": vars(spec), "encoder": net.state_dict()}, path)
    else:  # a 7×7 stem, which a fresh encoder for 16 px would not have
        mean, std = common.COLOURS["imagenet"]
        torch.save({"state_dict": {f"module.encoder_q.{key}": value for key, value in net.state_dict().items()}}, path)
    return path, x, net.eval()(torchvision.transforms.Normalize(mean, std)(x)).detach()


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_encoder_is_the_checkpoints_whatever_the_preset_says(script, pretrained):
    """The preset asks for another ResNet, and for other colours."""
    path, x, expected = pretrained
    args, model = build(script, "--preset cifar10 --image-size 16 --init", path)
    model.eval()
    assert args.arch == "resnet18"
    assert_close(model.encoder(x), expected, atol=1e-4, rtol=1e-4)
    assert all(parameter.requires_grad for parameter in model.encoder.parameters())
    if script == "moco_ipirm":
        assert_close(model.key_net[0](x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_conflicting_arch_is_refused(script, tiny):
    save_encoder("start.pt", "cnn")
    message = refused(script, "--init start.pt --arch convnet --out run --dataset", tiny)
    assert "holds a cnn" in message and "--arch is convnet" in message and not Path("run").exists()


def test_the_size_is_the_checkpoints_unless_a_flag_gives_one(tiny, no_pictures):
    save_encoder("start.pt", "cnn", size=24)
    for out, flags, size in (("own", "--arch cnn", 24), ("given", "--image-size 16", 16)):
        run("supervised --init start.pt --epochs 1 --dataset", tiny, flags, "--out", out)
        assert checkpoint(out)["settings"]["image_size"] == common.load_encoder(out).spec.image_size == size


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_resumes_exactly_after_the_file_has_gone(script, tiny, no_pictures, monkeypatch):
    save_encoder("start.pt", "cnn", size=24, seed=1)
    command = script, "--init start.pt --epochs 2 --batch-size 16 --dataset", tiny
    run(*command, "--out whole")
    save_checkpoint = common.Run.save_checkpoint

    def stop(self):
        save_checkpoint(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(common.Run, "save_checkpoint", stop)
        assert "interrupted" in refused(*command, "--out broken")
    Path("start.pt").unlink()
    run(*command, "--out broken --resume")
    assert_same_training("whole", "broken")
    assert "no checkpoint at start.pt" in refused(*command, "--out fresh --resume")


def test_a_run_with_another_eval_size_resumes_at_its_training_size(tiny, no_pictures):
    save_encoder("start.pt", "cnn", size=24)
    command = "supervised --init start.pt --eval-size 32 --out run --dataset", tiny
    run(*command, "--epochs 1")
    run(*command, "--epochs 2 --resume")
    assert checkpoint("run")["epoch"] == 2 and checkpoint("run")["settings"]["image_size"] == 24

"""--arch and --augment with the user's own file."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_training, checkpoint, refused, run, save_encoder

import common

pytestmark = pytest.mark.usefixtures("no_pictures", "short_probes")

MINE = """
import pathlib, random
import numpy as np, torch
from torch import nn
pathlib.Path("imported").touch()
torch.manual_seed(5)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn2 = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)
        self.drop, self.unused = nn.Dropout(0.1), nn.Linear(1, 1)

    def forward(self, x):
        x.view(len(x), -1), self.conv.weight.view(6, -1)
        x = nn.functional.adaptive_avg_pool2d(self.bn2(self.conv(x)), 2)
        return self.drop(x.view(len(x), -1))

def maps():
    return nn.Conv2d(3, 4, 1)

def broken():
    return 1 / 0

def views(image):
    assert image.dtype == torch.uint8 and len(image) == 3
    SHAPES.add(image.shape[2] / image.shape[1])
    image = nn.functional.interpolate(image[None] / 255, 16)[0]
    return image * (0.7 + 0.1 * (torch.rand(()) + random.random() + np.random.rand()))

SHAPES = set()
small = lambda image: image[:, :5]
normalised = lambda image: image / 64 - 2
fails = lambda image: image.nothing
"""
OWN = "--arch mine.py:Net --augment mine.py:views --batch-size 16"


@pytest.fixture(autouse=True)
def mine(isolated):
    Path("mine.py").write_text(MINE)


@pytest.mark.parametrize(
    "script",
    [
        "simclr_ipirm --mixup 1 --partition-start 0",
        "moco_ipirm --queue-size 20 --partition none",
        "simsiam_ipirm --partition none",
        "kway_ipirm --lambda-change 10 --precision fp16",
        "supervised",
    ],
)
def test_a_run_resumes_exactly_after_the_file_has_moved(script, tiny, monkeypatch, capsys):
    start = script, "--epochs 2 --dataset", tiny
    run(*start, OWN, "--out whole")
    assert "--crop-area" not in capsys.readouterr().out
    assert (
        checkpoint("whole")["encoder"]["bn2.weight"].abs().min() > 0.5 and not checkpoint("whole")["settings"]["flip"]
    )
    save = common.Run.save_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(common.Run, "save_checkpoint", lambda self: save(self) or exit("error: stopped"))
        refused(*start, OWN, "--out broken")
    os.rename("mine.py", "moved.py")
    run(*start, OWN.replace("mine", "moved"), "--out broken --resume")
    assert_same_training("whole", "broken")


def test_a_checkpoint_imports_nothing_and_opens_with_the_flag(tiny):
    run("supervised --epochs 1 --out run --dataset", tiny, OWN)
    os.remove("imported")
    for command in (
        "embed --checkpoint",
        "eval_transfer --checkpoint",
        "eval_disentangle --checkpoint",
        "supervised --init",
    ):
        assert "Pass --arch again" in refused(command, "run --dataset", tiny)
    assert not Path("imported").exists()

    encoder = common.load_encoder("run", arch="mine.py:Net")
    same = common.load_encoder("run", arch=type(encoder.net))
    x = torch.rand(3, 3, 16, 16)
    assert encoder.dim == 24 and torch.equal(encoder(x), same(x))
    again = "--arch mine.py:Net --dataset", tiny
    run("kway_ipirm --epochs 1 --lr 1e-12 --init run --out next", *again)
    torch.testing.assert_close(checkpoint("next")["encoder"]["conv.weight"], encoder.net.conv.weight)
    run("embed --checkpoint run --out features", *again)
    assert np.load("features/embeddings.npz")["features"].shape == (49, 24)
    results = run(
        "eval_transfer --protocol knn --baselines --out scores --checkpoint run", save_encoder("e.pt"), *again
    )
    assert list(results["methods"]) == ["supervised", "e.pt", "untrained mine.py:Net", "raw pixels"]
    assert results["methods"]["supervised"]["accuracy"] == 1


def test_the_adam_probe_takes_our_views(tiny, capsys):
    run("supervised --arch mlp --augment mine.py:views --epochs 1 --out run --dataset", tiny)
    os.remove("imported")
    results = run("eval_transfer --probe adam --epochs 1 --checkpoint run --out scores --dataset", tiny)
    assert results["views"] == vars(common.Augment(16))
    assert f"The probe's training views: {results['views']}" in capsys.readouterr().out
    assert not Path("imported").exists()


def test_each_image_has_its_own_draws_and_its_true_shape():
    args = common.Args(own_augment="mine.py:views", image_size=16)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    augment = common.Augment.from_args(args)
    assert torch.equal(torch.get_rng_state(), before[0])
    white = torch.full((6, 1, 20, 20), 255, dtype=torch.uint8)
    views = torch.cat([augment(white), augment(common.Squashed(white, torch.full((6,), 4.0)))])
    assert len(views[:, 0, 0, 0].unique()) == 12 and augment.transform.transform.__globals__["SHAPES"] == {1, 4}
    assert random.getstate() == before[1] and (np.random.get_state()[1] == before[2]).all()


def test_the_trial_pass_leaves_no_trace():
    spec = common.EncoderSpec("custom", 16)
    torch.manual_seed(1)
    encoder, after = common.Encoder(spec, "mine.py:Net"), torch.rand(1)
    torch.manual_seed(1)
    type(encoder.net)()
    assert torch.rand(1) == after and encoder.net.bn2.num_batches_tracked == 0 and encoder.net.drop.training


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--arch mobilenet", "FILE.py:NAME"),
        ("--arch gone.py:Net", "no such Python file"),
        ("--arch mine.py:Other", "nothing callable that is named Other"),
        ("--arch mine.py:maps", "into 2×4×16×16, not 2×D"),
        ("--arch mine.py:broken", "mine.py:broken failed on line 23: ZeroDivisionError"),
        ("--augment mine.py:small", "gives 3×5×16"),
        ("--augment mine.py:normalised", "leave Normalize out"),
        ("--augment mine.py:fails", "mine.py:fails failed on line 34: AttributeError"),
        ("--augment mine.py:views --flip 0", "--flip sets our augmentation"),
    ],
)
def test_a_mistake_gets_a_line_that_points_to_it(flags, cause, tiny):
    assert cause in refused("supervised --epochs 1 --dataset", tiny, flags)

"""The trainers' marked blocks: each works in an empty module, and is the code that training runs."""

import ast
import importlib
import re
import runpy
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, TRAINERS, log, marked_blocks, pasted, run, words
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import v2

SIDE = torch.arange(64) % 2
MODES = {
    "fp16": (torch.float16, nullcontext),
    "bf16": (torch.bfloat16, nullcontext),
    "fp16 autocast": (torch.float16, partial(torch.autocast, "cpu", torch.float16)),
    "bf16 autocast": (torch.float32, partial(torch.autocast, "cpu", torch.bfloat16)),
    "no_grad": (torch.float32, torch.no_grad),
    "inference_mode": (torch.float32, torch.inference_mode),
}


def clusters():
    """Two views of 64 points in two clusters."""
    x = torch.randn(64, 8)
    x[:, 0] = 6 * SIDE - 3
    return x + 0.3 * torch.randn(2, 64, 8)


def eq2(name, block, z1, z2, sides):
    if name == "moco":
        index = torch.arange(64)
        return block.ipirm_loss(z1, z2, index, F.normalize(z2.detach()), index, sides)
    if name == "simsiam":
        return block.ipirm_loss(*block.errors(z1, z2, z1, z2).T, sides)
    variant = dict(tau_plus=0.1, beta=1.0) if name == "hcl" else {}
    return block.ipirm_loss(z1, z2, sides, partial(block.subset_risks, temperature=0.2, **variant), 0.2)


def paste(name):
    return pasted("simclr_ipirm", blocks=2) if name == "hcl" else pasted(f"{name}_ipirm")


@pytest.mark.parametrize("name", ["simclr", "hcl", "moco", "simsiam"])
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_a_pasted_block_trains_under_autocast(name, precision):
    block, model, views = paste(name), nn.Linear(8, 8), clusters()
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(30):
        with torch.autocast("cpu", precision):
            loss, _ = eq2(name, block, *model(views), SIDE[:, None])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("name", ["simclr", "hcl", "moco", "simsiam"])
@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_the_same_in_every_mode(name, mode):
    dtype, context = MODES[mode]
    block, z = paste(name), clusters().to(dtype)
    expected = eq2(name, block, *z.float(), SIDE[:, None])
    with context():
        assert_close(eq2(name, block, *z.clone(), SIDE[:, None]), expected, rtol=1e-3, atol=0)
    assert expected[1] > 0


@pytest.mark.parametrize("name", ["simclr", "moco", "simsiam"])
@pytest.mark.parametrize("mode", MODES)
def test_the_search_works_in_every_mode(name, mode):
    dtype, context = MODES[mode]
    block = paste(name)
    with context():
        z = 0.2 + SIDE + 0.1 * torch.rand(2, 64) if name == "simsiam" else clusters()
        found = block.find_partition(*z.to(dtype))
    assert (found == SIDE).all() or (found != SIDE).all()


@pytest.mark.parametrize("name", ["simclr", "moco"])
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_autocast_does_not_change_the_partition(name, precision):
    """Without clusters, any rounding of the gradients moves some images."""
    block, z, found = paste(name), torch.randn(1000, 16) + 0.3 * torch.randn(2, 1000, 16), []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", precision, enabled=enabled):
            found.append(block.find_partition(*z, passes=8, restarts=4))
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["simclr", "moco"])
def test_the_search_takes_a_temperature(name):
    block, z = paste(name), torch.randn(2, 64, 8)

    def search(**options):
        torch.manual_seed(0)
        return block.find_partition(*z, passes=5, **options)

    assert torch.equal(search(temperature=0.5 if name == "simclr" else 0.2), search())
    assert not torch.equal(search(temperature=0.05), search())
    assert torch.equal(search(risk=block.search_risks), search())
    with pytest.raises(TypeError, match="temprature"):
        search(temprature=0.05)


def test_pasted_mixup_learns_the_classes():
    block, model, x = (
        pasted("supervised"),
        nn.Sequential(nn.Flatten(), nn.Linear(8, 2)),
        clusters()[0, :, :, None, None],
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(20):
        partner, share = block.draw_partners(SIDE, 0.5)
        loss = block.mixup_loss(model(block.blend(x, x[partner], share)), SIDE, SIDE[partner], share)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert torch.equal(model(x).argmax(1), SIDE)


def test_discont_trains_in_a_loop_of_ones_own_with_torchvisions_transforms():
    block = pasted("discont")
    x = torch.rand(64, 3, 1, 1) * torch.linspace(0, 1, 8)[:, None].expand(8, 8)  # a colour, fading upwards
    negative, positive = [[v2.Grayscale(3)], [v2.RandomVerticalFlip(1)]], [v2.GaussianBlur(3, 0.1)]

    copy, mask = block.augmented_copy(x, negative, positive)
    is_grey, is_flipped = copy.std(1).amax((1, 2)) < 1e-6, copy[:, :, 0].sum((1, 2)) > copy[:, :, -1].sum((1, 2))
    assert torch.equal(mask, torch.stack([is_grey, is_flipped], 1)) and 40 < mask.sum() < 88

    encoder, decoder, psi = nn.Linear(192, 16), nn.Linear(12, 192), nn.Linear(4, 3)
    names = vars(block) | dict(x=x, k=2, d=4, lr=0.01, v2=v2, negative=negative, psi=psi, context=None)
    names["standardise"] = nn.BatchNorm1d(8, affine=False)
    names["encoder"] = lambda images: encoder(images.flatten(1)).split([8, 4, 4], 1)
    names["decoder"] = lambda z_f, z_u: decoder(torch.cat([z_f.flatten(1), z_u], 1)).view_as(x)
    recipe = "\n".join(re.findall(r"^# {7}(.*)", marked_blocks("discont")[0], re.MULTILINE))
    optimizer, losses = torch.optim.Adam(nn.ModuleList([encoder, decoder, psi]).parameters(), 0.01), []
    for _ in range(80):
        exec(recipe, names)
        optimizer.zero_grad()
        names["loss"].backward()
        optimizer.step()
        losses.append(names["loss"].item())
    assert losses[-1] < 0.1 * losses[0]


# ---- No decoy --------------------------------------------------------------------------------------------------------

MORE_COMMANDS = ["vaes --model beta --arch mlp", "vaes --model anneal --arch mlp"]


@pytest.mark.parametrize("script", sorted({command.split()[0] for command in TRAINERS.values()}))
def test_training_calls_every_function_of_a_block(script, tiny, no_pictures):
    tree = ast.parse("".join(marked_blocks(script)))
    defined, called = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}, set()
    source = importlib.import_module(script).__file__
    sys.settrace(lambda frame, *_: called.add(frame.f_code.co_name) if frame.f_code.co_filename == source else None)
    try:
        for command in [*TRAINERS.values(), *MORE_COMMANDS]:
            if command.split()[0] == script:
                run(command, "--epochs 1 --dataset", tiny)
    finally:
        sys.settrace(None)
    assert defined and defined - called == set()


@pytest.mark.parametrize("script", ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "kway_ipirm"])
def test_editing_the_penalty_s_line_in_a_copy_changes_the_loss(script, tiny, no_pictures):
    line, source = "penalty = gradient.square()", (ROOT / f"{script}.py").read_text(encoding="utf-8")
    assert source.count(line) == 1 and line in marked_blocks(script)[0]
    Path("mine.py").write_text(source.replace(line, "penalty = 100 * gradient.square()"), encoding="utf-8")
    flags = words("--arch mlp --epochs 1 --batch-size 20 --partition-start 0 --partition random --dataset", tiny)
    runpy.run_path("mine.py")["main"]([*flags, "--out", "edited"])
    run(script, *flags, "--out plain")
    (edited,), (plain,) = log("edited"), log("plain")
    assert edited["penalty"] == pytest.approx(100 * plain["penalty"], rel=0.3) and edited["loss"] > plain["loss"]


@pytest.mark.parametrize("script", ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm"])
def test_a_block_is_short_and_starts_with_the_equations(script):
    lines = marked_blocks(script)[0].splitlines()
    headings = [line[7:12] for line in lines[:100] if line.startswith("# ---- ")]
    assert len(lines) <= 250 and headings[:3] == ["Eq. 1", "Eq. 2", "Eq. 3"]

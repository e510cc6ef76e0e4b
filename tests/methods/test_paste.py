"""The marked blocks of the IP-IRM scripts and of the supervised baseline, each pasted into an empty module."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import pasted
from torch import nn
from torch.testing import assert_close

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
    return pasted("simclr_ipirm" if name == "hcl" else f"{name}_ipirm")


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
def test_the_search_takes_a_temperature(name):
    block, z = paste(name), torch.randn(2, 64, 8)

    def search(**options):
        torch.manual_seed(0)
        return block.find_partition(*z, passes=5, **options)

    assert torch.equal(search(temperature=0.5 if name == "simclr" else 0.2), search())
    assert not torch.equal(search(temperature=0.05), search())
    for unknown in (dict(risk=block.search_risks), dict(temprature=0.05)):
        with pytest.raises(TypeError, match=next(iter(unknown))):
            search(**unknown)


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

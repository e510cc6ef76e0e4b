"""The view-change term."""

import re

import pytest
import torch
from helpers import ROOT, checkpoint, log, pasted, run
from torch.testing import assert_close

import kway_ipirm


def literal(predicted, x1, x2):
    def standardised(image):
        step = max(1, image.shape[-1] // 16)
        channels = [c.unfold(0, step, step).unfold(1, step, step).mean((2, 3)) for c in image]
        return torch.cat([((c - c.mean()) / (((c - c.mean()) ** 2).mean() + 1e-3).sqrt()).flatten() for c in channels])

    d = torch.stack([standardised(a) - standardised(b) for a, b in zip(x1, x2, strict=True)])
    return ((predicted - d / (d.std() + 1e-6)) ** 2).mean()


@pytest.mark.parametrize("side", [12, 32])
def test_it_matches_its_formula_and_ignores_a_constant_per_channel(side):
    block, (x1, x2) = pasted("kway_ipirm"), torch.rand(2, 5, 3, side, side).double()
    predicted = torch.randn(5, 3 * min(side, 16) ** 2).double().requires_grad_()
    ours, theirs = block.change_loss(predicted, x1, x2), literal(predicted, x1, x2)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss, predicted)[0] for loss in (ours, theirs)))
    tint = torch.randn(5, 3, 1, 1)
    assert_close(block.change_loss(predicted, x1 + tint, x2 + tint), ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_identical_views_give_no_nan(dtype):
    x, predicted = torch.zeros(4, 3, 8, 8, dtype=dtype), torch.ones(4, 192, dtype=dtype, requires_grad=True)
    loss = pasted("kway_ipirm").change_loss(predicted, x, x)
    assert loss == 1 and torch.autograd.grad(loss, predicted)[0].isfinite().all()


def test_the_layer_exists_only_with_the_flag_and_learns(no_pictures):
    start = "kway_ipirm --partition none --limit 512 --batch-size 32 --epochs 5 --eval-every 0"
    run(start, "--out off")
    run(start, "--lambda-change 100 --out on")
    assert set(checkpoint("on")["model"]) - set(checkpoint("off")["model"]) == {"change.weight"}
    assert "change" not in log("off")[0] and log("on")[-1]["change"] < 0.95 * log("on")[0]["change"]


@pytest.mark.parametrize("page", ["kway_ipirm.py", "docs/shortcuts.md"])
def test_the_recipe_s_loader_keeps_the_groups(page):
    (recipe,) = re.findall(r"loader = (.*)", (ROOT / page).read_text(encoding="utf-8"))
    subset = torch.randperm(1000) % 100
    names = dict(DataLoader=torch.utils.data.DataLoader, dataset=subset, subset=subset)
    groups = torch.cat(list(eval(recipe, vars(kway_ipirm), names))).view(-1, 10)
    assert (groups == groups[:, :1]).all() and groups[:, 0].sort().values.tolist() == list(range(100))
    with pytest.raises(ValueError, match="shuffle"):
        eval(recipe[:-1] + ", shuffle=True)", vars(kway_ipirm), names)

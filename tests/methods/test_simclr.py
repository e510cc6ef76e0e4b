"""The SimCLR, DCL, HCL and i-Mix losses."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import REFERENCE
from torch.testing import assert_close

import simclr_ipirm as simclr
from benchmarks import literal


def problem(seed, n=None, subsets=4):
    torch.manual_seed(seed)
    n, dim = n or int(torch.randint(2, 40, ())), int(torch.randint(2, 20, ()))
    z1 = torch.randn(n, dim, dtype=torch.float64)
    z2 = z1 + torch.rand(()) * 2 * torch.randn_like(z1)
    return z1.requires_grad_(), z2.requires_grad_(), (torch.rand(n, subsets) < torch.rand(subsets)).double()


def assert_same_risks(ours, theirs, inputs, **tolerance):
    assert_close(ours, theirs, **tolerance)
    weights = torch.rand(2, len(ours[0]), dtype=ours[0].dtype)
    anchor = sum(0 * z.sum() for z in inputs)
    gradients = [
        torch.autograd.grad((torch.stack(r) * weights).sum() + anchor, inputs, retain_graph=True)
        for r in (ours, theirs)
    ]
    assert_close(*gradients, **tolerance)


def test_the_authors_values():
    saved = {key: torch.from_numpy(value) for key, value in np.load(REFERENCE / "ipirm_loss.npz").items()}
    z1, z2, tau = saved["z1"].requires_grad_(), saved["z2"], float(saved["temperature"])
    loss, penalty = simclr.subset_risks(z1, z2, saved["membership"], tau)
    assert_close(loss, saved["loss"])
    assert_close(penalty.float(), saved["penalty_per_logit"], rtol=2e-3, atol=0)
    sides = saved["membership"][:, [1, 3]]
    step, _ = simclr.ipirm_loss(z1, z2, sides, partial(simclr.subset_risks, temperature=tau), 0.2)
    assert_close(step, saved["step_loss"], rtol=1e-3, atol=0)
    (gradient,) = torch.autograd.grad(step, z1)
    theirs = saved["step_grad_z1"]  # taken after normalisation, so it has a part along z1 that no weight ever gets
    assert (gradient - (theirs - (theirs * z1).sum(1, keepdim=True) * z1)).norm() < 1e-3 * gradient.norm()
    assert_close(simclr.search_risks(z1, z2, saved["soft_membership"], tau)[0], saved["soft_loss"])


@pytest.mark.parametrize("seed", range(12))
def test_hard_subsets_match_the_literal_version(seed):
    z1, z2, membership = problem(seed)
    tau = (0.01, 0.1, 0.5, 2.0)[seed % 4]
    risks = simclr.subset_risks(z1, z2, membership, tau), literal.subset_risks(z1, z2, membership, tau)
    assert_same_risks(*risks, (z1, z2))


@pytest.mark.parametrize("seed", range(3))
def test_soft_subsets_match_the_literal_version(seed):
    z1, z2, _ = problem(seed, n=20)
    soft = (0.1 + 0.9 * torch.rand(20, 3, dtype=torch.float64)).requires_grad_()
    assert_same_risks(simclr.search_risks(z1, z2, soft), literal.soft_risks(z1, z2, soft), (z1, soft))


@pytest.mark.parametrize("seed", range(3))
def test_order_scale_and_view_do_not_matter(seed):
    z1, z2, membership = problem(seed)
    order = torch.randperm(len(z1))
    moved = simclr.subset_risks(3 * z2[order], 0.1 * z1[order], membership[order], 0.5)
    assert_close(moved, simclr.subset_risks(z1, z2, membership, 0.5))


@pytest.mark.parametrize("options", [{}, dict(tau_plus=0.1), dict(tau_plus=0.1, beta=1.0)])
@pytest.mark.parametrize("tau", [0.01, 0.5])
def test_subsets_of_no_and_one_image_drop_out(options, tau):
    z1, z2 = torch.randn(2, 9, 4, requires_grad=True)
    sides = torch.zeros(9, 2)
    sides[0, 1] = 1  # subsets of 9, 8, 0 and 1 images
    risk = partial(simclr.subset_risks, temperature=tau, **options)
    loss, penalty = risk(z1, z2, simclr.subsets(sides))
    assert loss[2:].tolist() == penalty[2:].tolist() == [0, 0]
    total, _ = simclr.ipirm_loss(z1, z2, sides, risk, 0.2)
    assert_close(total, loss[0] + (loss + 0.2 * penalty)[:2].mean())
    assert torch.autograd.grad(total, z1)[0].isfinite().all()


def test_a_low_temperature_is_exact_in_float32():
    z1, z2, membership = problem(1, n=30)
    ours = simclr.subset_risks(z1.float(), z2.float(), membership.float(), 0.01)
    assert_close([r.double() for r in ours], literal.subset_risks(z1, z2, membership, 0.01), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "tau, tau_plus, beta", [(0.5, 0.1, 0), (0.5, 0.1, 1), (0.5, 0.4, 0.5), (0.05, 0.1, 1), (0.5, 0, 2)]
)
def test_dcl_and_hcl_match_their_formula(tau, tau_plus, beta):
    z1, z2, membership = problem(2, n=30)
    membership[:2] = 1
    ours = simclr.subset_risks(z1, z2, membership, tau, tau_plus=tau_plus, beta=beta)
    assert_same_risks(ours, literal.debiased_risks(z1, z2, membership, tau, tau_plus, beta), (z1, z2))


@pytest.mark.parametrize("beta", [0, 1])
def test_the_penalty_of_dcl_and_hcl_is_as_small_as_simclrs(beta):
    z1, noise = torch.randn(2, 64, 32, dtype=torch.float64)
    z2, everything = z1 + 0.3 * noise, torch.ones(64, 1, dtype=torch.float64)
    _, plain = simclr.subset_risks(z1, z2, everything, 0.5)
    _, penalty = simclr.subset_risks(z1, z2, everything, 0.5, tau_plus=0.1, beta=beta)
    assert 0.5 * plain < penalty <= plain


def test_hcl_reduces_to_dcl_and_dcl_to_simclr():
    risks = partial(simclr.subset_risks, *problem(3, n=30), 0.5)
    assert_close(risks(tau_plus=0.1, beta=1e-10), risks(tau_plus=0.1))  # nearly 0, to take HCL's own branch
    assert_close(risks(tau_plus=1e-10), risks())


def test_imix_matches_its_formula():
    mixed, clean, _ = problem(4, n=15)
    side = (torch.arange(15) % 3 == 0).double()
    partner, own = (column[:, 0] for column in simclr.mix_within(side[:, None], 1.0))
    losses, penalties = [], []
    for rows in (torch.where(side == k)[0] for k in (0, 1)):
        theta = torch.ones(len(rows), dtype=torch.float64, requires_grad=True)
        logits = F.normalize(mixed[rows]) @ F.normalize(clean[rows]).T / 0.2 * theta
        others = torch.tensor([rows.tolist().index(p) for p in partner[rows].tolist()])
        first, second = (F.cross_entropy(logits, t, reduction="none") for t in (torch.arange(len(rows)), others))
        losses.append((own[rows] * first + (1 - own[rows]) * second).mean())
        penalties.append(torch.autograd.grad(losses[-1], theta, create_graph=True)[0].square().sum())
    ours = simclr.imix_risks(mixed, clean, side, partner, own, 0.2)
    assert_same_risks(ours, (torch.stack(losses), torch.stack(penalties)), (mixed, clean))


def test_imix_partners_share_a_subset():
    sides = (torch.rand(50, 4) < torch.tensor([0, 0.05, 0.5, 1])).float()
    partner, own = simclr.mix_within(sides, 1.0)
    assert torch.equal(sides.gather(0, partner), sides)
    assert torch.equal(partner.sort(0).values, torch.arange(50)[:, None].expand(-1, 4))
    assert 0.5 <= own.min() and own.max() <= 1 and own.mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--dataset stl10", dict(arch="resnet50", image_size=32, eval_size=96, partition_every=50, lambda2=0.5)),
        ("--dataset cifar100 --loss hcl", dict(tau_plus=0.05, beta=0.5, lambda2=0.2)),
        ("--dataset stl10 --loss dcl", dict(tau_plus=0.12, beta=0)),
        ("--dataset stl10 --mixup 1", dict(temperature=0.2, max_partitions=5)),
        ("--dataset cmnist --epochs 3", dict(epochs=3, batch_size=2048, partition_every=30, feature_dim=10)),
        ("--dataset my-copy --preset cifar10", dict(arch="resnet50", epochs=400)),
    ],
)
def test_presets_are_the_papers_and_flags_override(flags, expected):
    assert expected.items() <= vars(simclr.parse_args(flags.split())).items()


@pytest.mark.parametrize("variant", [{}, dict(tau_plus=0.1, beta=1.0)])
@pytest.mark.parametrize("tau", [0.02, 0.2])
def test_the_penalty_has_its_own_temperature(tau, variant):
    z1, z2, membership = problem(2, n=30)
    membership[:2] = 1
    formula = partial(literal.debiased_risks, z1, z2, membership, **dict(tau_plus=0, beta=0) | variant)
    ours = simclr.subset_risks(z1, z2, membership, tau, penalty_temperature=0.5, **variant)
    assert_same_risks(ours, (formula(tau)[0], formula(0.5)[1]), (z1, z2))


def test_at_any_temperature_a_step_takes_the_authors_penalty():
    saved = {key: torch.from_numpy(value) for key, value in np.load(REFERENCE / "ipirm_loss.npz").items()}
    z, args = torch.stack([saved["z1"], saved["z2"]], 1), simclr.parse_args(["--temperature", "0.2"])
    _, penalty = simclr.step_loss(lambda views: z, z, z, saved["membership"][:, [1, 3]], args)
    assert penalty.item() == pytest.approx(saved["penalty_per_logit"][1:].mean().item(), rel=2e-3)


def test_a_large_batch_matches_the_literal_loss():
    z1, z2 = (torch.randn(530, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    member = simclr.subsets(torch.randint(2, (530, 1)).double())
    ours, theirs = (
        torch.stack(list(risks(z1, z2, member, 0.5))) for risks in (simclr.subset_risks, literal.subset_risks)
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), z1)[0] for value in (ours, theirs)))

"""A whole i-Mix step, against a version that follows the authors' loop."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import TRAINERS, build, run
from torch.testing import assert_close

import simclr_ipirm as simclr


def literal_step(model, x1, x2, sides, partners, shares):
    """A pass for the clean view and one per mix; then subset by subset and image by image, with θ by autograd."""

    def encode(x):
        return F.normalize(model.head(model.encoder(x)))

    def risk(mixed, rows, partner, own):
        theta = torch.ones(len(rows), dtype=x1.dtype, requires_grad=True)
        log_p = (theta * (mixed[rows] @ clean[rows].T) / 0.2).log_softmax(1)
        each = [own[i] * log_p[a, a] + (1 - own[i]) * log_p[a, rows.index(partner[i])] for a, i in enumerate(rows)]
        loss = -torch.stack(each).mean()
        return loss, torch.autograd.grad(loss, theta, create_graph=True)[0].square().sum()

    clean, penalties = encode(x2), []
    for p, (partner, own) in enumerate(zip(partners.T.tolist(), shares.T, strict=True)):
        mixed = encode(torch.stack([own[i] * x1[i] + (1 - own[i]) * x1[partner[i]] for i in range(len(x1))]))
        if p == 0:
            total = risk(mixed, list(range(len(x1))), partner, own)[0]
            continue
        members = [torch.where(sides[:, p - 1] == k)[0].tolist() for k in (0, 1)]
        risks = [risk(mixed, rows, partner, own) for rows in members if len(rows) >= 2]
        total = total + sum(loss + 0.2 * penalty for loss, penalty in risks) / len(risks)
        penalties += [penalty for _, penalty in risks]
    return total, sum(penalties) / len(penalties) if penalties else torch.zeros_like(total)


def small(flags=""):
    return build("simclr_ipirm", f"--arch cnn --image-size 16 --mixup 1 {flags}")


@pytest.mark.parametrize("partitions", [0, 3])
def test_a_step_has_the_loss_and_gradients_of_a_pass_per_mix(partitions):
    args, model = small("--penalty-temperature 3")  # which training must ignore
    x1, x2 = torch.rand(2, 10, 3, 16, 16).double()
    sides = torch.stack([torch.arange(10) % 2, torch.arange(10) < 3, torch.arange(10) < 1], 1).double()[:, :partitions]
    twin = copy.deepcopy(model.double())
    torch.manual_seed(1)
    ours = simclr.imix_step_loss(model, x1, x2, sides, args)
    torch.manual_seed(1)
    theirs = literal_step(twin, x1, x2, sides, *simclr.mix_within(F.pad(sides, (1, 0)), 1.0))
    assert_close(ours, theirs)
    assert_close(
        torch.autograd.grad(ours[0], [*model.parameters()]), torch.autograd.grad(theirs[0], [*twin.parameters()])
    )


def test_no_more_than_two_passes_keep_their_activations():
    args, model = small()
    alive, most = [], 0

    def count(module, inputs, output):
        nonlocal most
        alive.append(weakref.ref(output.untyped_storage()))
        most = max(most, sum(ref() is not None for ref in alive))

    model.encoder.net[0].register_forward_hook(count)
    x1, x2 = torch.rand(2, 10, 3, 16, 16)
    simclr.imix_step_loss(model, x1, x2, torch.randint(2, (10, 5)).float(), args)[0].backward()
    assert len(alive) == 2 + 5 + 5 and most == 2


def test_the_search_takes_the_penalty_at_its_own_temperature(tiny, monkeypatch, no_pictures):
    seen, risks = set(), simclr.subset_risks

    def spy(z1, z2, membership, temperature, **options):
        seen.add((temperature, options["penalty_temperature"]))
        return risks(z1, z2, membership, temperature, **options)

    monkeypatch.setattr(simclr, "subset_risks", spy)
    run(TRAINERS["imix"], "--epochs 1 --dataset", tiny)
    assert seen == {(0.2, 0.5)}

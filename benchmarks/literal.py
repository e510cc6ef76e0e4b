"""Slow versions that follow the formulas word for word. The tests check against them, and speed.py times them."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Risk = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def positives_and_negatives(z1: Tensor, z2: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each of the 2B rows' positive logit, its 2B − 2 negative logits, and the mask that picks those."""
    z, image = F.normalize(torch.cat([z1, z2])), torch.arange(len(z1)).repeat(2)
    logits, other = z @ z.T / temperature, image[:, None] != image
    positive = logits[~other & ~torch.eye(len(z), dtype=torch.bool)]
    return positive, logits[other].view(len(z), -1), other


def subset_risks(z1: Tensor, z2: Tensor, membership: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Slice out each subset, and take θ's gradient by autograd."""
    losses, penalties = [], []
    for member in membership.T.bool():
        loss = slope = z1.new_zeros(())
        if member.sum() >= 2:
            positive, negatives, _ = positives_and_negatives(z1[member], z2[member], temperature)
            theta = z1.new_ones((), requires_grad=True)
            logits = torch.cat([theta * positive[:, None], negatives], 1)
            loss = F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
            (slope,) = torch.autograd.grad(loss, theta, create_graph=True)
        losses.append(loss)
        penalties.append(slope**2)
    return torch.stack(losses), torch.stack(penalties)


def debiased_risks(
    z1: Tensor, z2: Tensor, membership: Tensor, tau: float, tau_plus: float, beta: float
) -> tuple[Tensor, Tensor]:
    """DCL's and HCL's published formula, a subset at a time. θ scales the positive logit, and stays outside G."""
    losses, penalties = [], []
    for member in membership.T.bool():
        positive, negatives, _ = positives_and_negatives(z1[member], z2[member], tau)
        count, n = negatives.shape[1], negatives.exp()
        reweighted = (n ** (1 + beta)).sum(1) / (n**beta).mean(1)
        g = ((reweighted - tau_plus * count * positive.exp()) / (1 - tau_plus)).clamp_min(count * math.exp(-1 / tau))
        theta = z1.new_ones((), requires_grad=True)
        top = (theta * positive).exp()
        losses.append(-(top / (top + g)).log().mean())
        penalties.append(torch.autograd.grad(losses[-1], theta, create_graph=True)[0] ** 2)
    return torch.stack(losses), torch.stack(penalties)


def soft_risks(z1: Tensor, z2: Tensor, membership: Tensor, temperature: float = 0.5) -> tuple[Tensor, Tensor]:
    """The search's risks, a subset at a time: every negative is weighted by its membership."""
    positive, negatives, other = positives_and_negatives(z1, z2, temperature)
    losses, penalties = [], []
    for w in membership.repeat(2, 1).T:
        weights = w.expand(len(w), -1)[other].view(len(w), -1)
        weights = weights / weights.mean(1, keepdim=True)
        theta = z1.new_ones((), requires_grad=True)
        top = (theta * positive).exp()
        loss = (w * -(top / (top + (negatives.exp() * weights).sum(1))).log()).sum() / w.sum()
        losses.append(loss)
        penalties.append(torch.autograd.grad(loss, theta, create_graph=True)[0] ** 2)
    return torch.stack(losses), torch.stack(penalties)


@torch.enable_grad()
def authors_search(
    z1: Tensor, z2: Tensor, *, risk: Risk, lambda2: float = 0.5, passes: int = 52, **unused: object
) -> Tensor:
    """The published settings: one start from N(0, 1), batches of 3,096, and the plain mean of the two subsets."""
    logits = torch.randn(len(z1), 2, device=z1.device, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.5, maximize=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 35], 0.2)
    found = []
    for _ in range(passes):
        total = 0.0
        for rows in torch.randperm(len(z1)).split(3096):
            membership = logits[rows].softmax(1)
            loss, penalty = risk(z1[rows], z2[rows], membership)
            objective = (loss + lambda2 * penalty).mean() - F.relu(
                0.6365 - torch.special.entr(membership.mean(0)).sum()
            )
            optimizer.zero_grad()
            objective.backward()
            optimizer.step()
            total += objective.item()
        schedule.step()
        found.append((total, logits.argmax(1)))
    return max(found, key=lambda pair: pair[0])[1]


def centre_loss(projections: Tensor, context: Tensor) -> Tensor:
    """DisCont's Eq. 5, divided by the number of images."""
    total = projections.new_zeros(())
    for image in projections:
        for chunk, centre in zip(image, context, strict=True):
            total = total + ((chunk - centre) ** 2).sum() / 2
    return total / len(projections)


def linear_heads(
    support: Tensor, labels: Tensor, query: Tensor, batches: Sequence[Tensor], lr: float, weight_decay: float
) -> Tensor:
    """One nn.Linear and one SGD optimiser per episode."""
    logits = []
    for x, x_query in zip(support, query, strict=True):
        head = nn.Linear(x.shape[1], int(labels.max()) + 1, dtype=x.dtype)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        optimizer = torch.optim.SGD(head.parameters(), lr, weight_decay=weight_decay)
        for rows in batches:
            optimizer.zero_grad()
            F.cross_entropy(head(x[rows]), labels[rows]).backward()
            optimizer.step()
        logits.append(head(x_query).detach())
    return torch.stack(logits)

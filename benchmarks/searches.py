"""Other readings of the partition search, each of which can stand in for `simclr_ipirm.find_partition`."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.literal import authors_search
from simclr_ipirm import find_partition, search_risks


def scalar_theta_risks(z1: Tensor, z2: Tensor, membership: Tensor, temperature: float = 0.5) -> tuple[Tensor, Tensor]:
    """The search's risks with one θ on all logits. The slope is then the expected logit minus the positive one."""
    n, z, w = len(z1), F.normalize(torch.cat([z1, z2])), membership.repeat(2, 1)
    image = torch.arange(n, device=z.device).repeat(2)
    logits, positive = z @ z.T / temperature, (z * z.roll(n, 0)).sum(1, keepdim=True) / temperature
    negatives, scale = logits.exp() * (image[:, None] != image), (2 * n - 2) / (w.sum(0) - 2 * w).clamp_min(1e-6)
    total = positive.exp() + negatives @ w * scale
    slope = (positive.exp() * positive + (negatives * logits) @ w * scale) / total - positive
    weight = w / w.sum(0).clamp_min(1e-6)
    return (weight * (total.log() - positive)).sum(0), (weight * slope).sum(0).square()


def scalar_theta(z1: Tensor, z2: Tensor, **options: Any) -> Tensor:
    """For SimCLR's loss at τ = 0.5 only."""

    def risks(a: Tensor, b: Tensor, membership: Tensor, **unused: Any) -> tuple[Tensor, Tensor]:
        return scalar_theta_risks(a, b, membership)

    with mock.patch("simclr_ipirm.search_risks", risks):
        return find_partition(z1, z2, **options)


def plain_mean(z1: Tensor, z2: Tensor, **options: Any) -> Tensor:
    def risks(a: Tensor, b: Tensor, membership: Tensor, **loss_options: Any) -> tuple[Tensor, Tensor]:
        loss, penalty = search_risks(a, b, membership, **loss_options)
        undo = 0.5 / membership.mean(0).clamp_min(1e-6)  # the search multiplies by each subset's share
        return undo * loss, undo * penalty

    with mock.patch("simclr_ipirm.search_risks", risks):
        return find_partition(z1, z2, **options)


def authors(z1: Tensor, z2: Tensor, *, lambda2: float, **options: Any) -> Tensor:
    """Their search has its own batch size and a fixed limit on the subsets' sizes, and shows no progress."""
    loss = {name: value for name, value in options.items() if name not in ("max_ratio", "batch_size", "progress")}
    return authors_search(z1, z2, risk=partial(search_risks, **loss), lambda2=lambda2)


SEARCHES: dict[str, Callable[..., Tensor]] = dict(authors=authors, scalar=scalar_theta, plain=plain_mean)

"""Accuracies with their 95% intervals, and how they are printed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def top_k(scores: Tensor, labels: Tensor, name: str) -> dict[str, float]:
    """Top-1 and top-5 accuracy of N×C class scores."""
    first, among_five = _hits(scores, labels)
    return {f"{name}_top1": float(first.mean()), f"{name}_top5": float(among_five.mean())}


def accuracies(scores: Tensor, labels: Tensor, name: str, groups: np.ndarray | None = None) -> dict[str, float]:
    """`top_k` and the mean per class. Beside each, NAME_ci95 is the half-width of its interval."""
    first, among_five = _hits(scores, labels)
    classes = np.unique(labels.cpu().numpy(), return_inverse=True)[1]
    as_one = np.zeros_like(classes)
    found = {}
    for metric, hits, part in (
        ("mean_per_class", first, classes),
        ("top1", first, as_one),
        ("top5", among_five, as_one),
    ):
        sizes = np.bincount(part)
        accuracy = found[f"{name}_{metric}"] = float(np.mean(np.bincount(part, hits) / sizes))
        found[f"{name}_{metric}_ci95"] = _half_width(accuracy, 1 / sizes[part], groups)
    return found


def _hits(scores: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Is an image's class the best, and is it among the best five? One that scores 0 has no neighbour's vote."""
    score, best = scores.cpu().topk(min(5, scores.shape[1]))  # N×5 each
    hits = ((best == labels.cpu()[:, None]) & (score != 0)).numpy()
    return hits[:, 0], hits.sum(1) > 0


def _half_width(accuracy: float, weights: np.ndarray, groups: np.ndarray | None) -> float:
    """Agresti and Coull's interval, at Kish's effective sample size. A group's images count as one draw."""
    if groups is not None:
        weights = np.concatenate([np.bincount(groups[groups >= 0], weights[groups >= 0]), weights[groups < 0]])
    count = weights.sum() ** 2 / np.square(weights).sum()
    adjusted = (accuracy * count + 2) / (count + 4)
    return 1.96 * math.sqrt(adjusted * (1 - adjusted) / (count + 4))


def with_interval(scores: Mapping[str, Any], name: str) -> str:
    """A score as text, with its interval if it has one. It is empty if `scores` lacks it."""
    if name not in scores:
        return ""
    interval = scores.get(f"{name}_ci95")
    return f"{scores[name]:.3f} ± {interval:.3f}" if interval else f"{scores[name]:.4g}"

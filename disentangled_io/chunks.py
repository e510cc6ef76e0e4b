"""The pictures and scores of an autoencoder whose code has chunks: DisCont and MIX."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disentangled_io.base import Args, say, table
from disentangled_io.data import Data, Split, plain_views
from disentangled_io.pictures import figure, show_images

Classifier = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # (train, labels, test, classes) -> the test's scores


@torch.no_grad()
def write_chunk_report(
    out: Path,
    data: Data,
    args: Args,
    names: Sequence[str],
    encode: Callable[[Tensor], tuple[Tensor, Tensor | None]],
    decode: Callable[[Tensor], Tensor],
    classify: Classifier,
) -> dict[str, Any]:
    """Draw reconstructions, attribute transfer and t-SNE, and score each chunk. Call it on one rank, in eval mode.

    `encode` maps images to B×chunks×d codes, and to the log-variance of the last chunk if that is the unspecified,
    random one. `decode` maps codes to images.
    """
    test = (data.test or data.train).sample(1000)
    test = test.take(np.random.default_rng(0).permutation(len(test)))  # neighbours become swap partners

    def views(split: Split) -> Iterator[Tensor]:
        return plain_views(split, args.image_size, data.centre, args.device, 100)

    def codes_of(split: Split) -> tuple[Tensor, Tensor | None]:
        codes, variances = zip(*map(encode, views(split)), strict=True)
        return torch.cat(codes).cpu(), None if variances[0] is None else torch.cat(variances).cpu()

    def images_of(codes: Tensor) -> Tensor:
        return torch.cat([decode(part.to(args.device)).cpu() for part in codes.split(100)])

    x = torch.cat(list(views(test))).cpu()
    codes, log_variance = codes_of(test)
    decoded = images_of(codes)
    with figure(out / "reconstructions.png", 10, 2) as canvas:
        show_images(canvas.subplots(), torch.cat([x[:12], decoded[:12]]), len(x[:12]), rows=["image", "decoded"])
    plot_chunks(out / "tsne.png", codes[: 900 // len(names)], names, unspecified=log_variance is not None)

    information, transfer, donor = {}, {}, x.roll(-1, 0)
    for i, name in enumerate(names):
        information[name] = informativeness(codes[:, i], log_variance if name == names[-1] else None)
        mixed = codes.clone()
        mixed[:, i] = codes.roll(-1, 0)[:, i]
        swapped = images_of(mixed)
        transfer[name] = transfer_scores(x, donor, swapped)
        with figure(out / f"transfer_{i}.png", 10, 3) as canvas:
            grid = torch.cat([x[:24:2], donor[:24:2], swapped[:24:2]])
            title = f"The source, decoded with the donor's chunk {name}"
            show_images(canvas.subplots(), grid, len(grid) // 3, title, ["source", "donor", "swapped"])

    accuracy: dict[str, dict[str, float]] = {name: {} for name in (*names, "majority")}
    if data.test and data.labelled:
        train = data.labelled.sample(4000)
        accuracy = _chunk_accuracy(names, data, (train, codes_of(train)[0]), (test, codes), classify)

    rows: list[list[Any]] = [["chunk", "informativeness", "colour moved", "outline kept", *accuracy["majority"]]]
    rows += [[name, information[name], *transfer[name].values(), *accuracy[name].values()] for name in names]
    rows += [["majority", "", "", "", *accuracy["majority"].values()]]
    say(f"\n{table(rows)}\nA collapsed code has the lowest informativeness: read it with reconstruction_error.")
    error = F.mse_loss(decoded, x).item()
    return dict(informativeness=information, reconstruction_error=error, transfer=transfer, chunk_accuracy=accuracy)


def _chunk_accuracy(
    names: Sequence[str], data: Data, fit: tuple[Split, Tensor], held_out: tuple[Split, Tensor], classify: Classifier
) -> dict[str, dict[str, float]]:
    """How well a linear probe on each chunk alone predicts each factor, beside guessing its commonest value."""
    (train, codes), (test, test_codes), values = fit, held_out, data.values
    accuracy: dict[str, dict[str, float]] = {name: {} for name in (*names, "majority")}
    for factor in train.factors:
        labels, truth = torch.from_numpy(train.factors[factor]), torch.from_numpy(test.factors[factor])
        known, scored = labels >= 0, truth >= 0
        if len(values.get(factor, [])) < 2 or not (known.any() and scored.any()):
            continue
        labels, truth = labels[known], truth[scored]
        accuracy["majority"][factor] = (truth == labels.mode().values).double().mean().item()
        for i, name in enumerate(names):
            scores = classify(codes[known, i], labels, test_codes[scored, i], len(values[factor]))
            accuracy[name][factor] = (scores.argmax(1) == truth).double().mean().item()
    return accuracy


def informativeness(mean: Tensor, log_variance: Tensor | None = None) -> float:
    """Do and Tran's I(x; z) in nats, on 100 bins over [−4, 4], averaged over the N×d code's dimensions.

    Without a variance this is the entropy of the histogram. It depends on scale, and is 0 for a collapsed code.
    """
    centres, total = torch.linspace(-3.96, 3.96, 100), 0.0
    for d in range(mean.shape[1]):
        own_bin = torch.floor((mean[:, d] + 4) / 0.08).clamp(0, 99)
        q = F.one_hot(own_bin.long(), 100).float()  # N×100: Q(bin | x)
        if log_variance is not None:
            std = torch.exp(log_variance[:, d, None] / 2)
            distance = (centres - mean[:, d, None]) / std
            density = torch.exp(-(distance**2) / 2) / (std * math.sqrt(2 * math.pi))
            reaches_a_centre = density.amax(1, keepdim=True) >= 1e-5
            q = torch.where(reaches_a_centre, density / density.sum(1, keepdim=True), q)
        entropy = torch.special.entr(q.mean(0)).sum()  # H(z)
        entropy_given_x = torch.special.entr(q).sum(1).mean()  # H(z | x)
        total += float(entropy - entropy_given_x)
    return max(0.0, total / mean.shape[1])


def transfer_scores(source: Tensor, donor: Tensor, swapped: Tensor) -> dict[str, float]:
    """How often a swapped image has the donor's colour, and the source's outline. Ties count a half.

    Colour is the foreground's mean chroma. The foreground is what differs from the median pixel, so these scores
    suit objects on a plain background.
    """

    def outline(x: Tensor) -> Tensor:  # B×HW
        pixels = x.flatten(2)
        background = pixels.median(2, keepdim=True).values
        return ((pixels - background).abs().amax(1) > 0.1).float()

    def colour(x: Tensor) -> Tensor:  # B×3
        foreground = outline(x)[:, None]
        mean = (x.flatten(2) * foreground).sum(2) / foreground.sum(2).clamp_min(1)
        return mean - mean.mean(1, keepdim=True)

    def share_nearer(describe: Callable[[Tensor], Tensor], this: Tensor, that: Tensor) -> float:
        to_this = (describe(swapped) - describe(this)).norm(dim=1)
        to_that = (describe(swapped) - describe(that)).norm(dim=1)
        return (torch.sign(to_that - to_this).mean().item() + 1) / 2

    return {"colour_moved": share_nearer(colour, donor, source), "outline_kept": share_nearer(outline, source, donor)}


def plot_chunks(path: Path, codes: Tensor, names: Sequence[str], unspecified: bool) -> None:
    """t-SNE with a point per image and chunk. If the last chunk is the unspecified one, also without it."""
    from sklearn.manifold import TSNE

    panels = {"All chunks": len(names)} | ({"Without the unspecified chunk": len(names) - 1} if unspecified else {})
    with figure(path, 5 * len(panels), 4.5) as canvas:
        for panel, (title, count) in enumerate(panels.items()):
            points = codes[:, :count].transpose(0, 1).flatten(0, 1).numpy()
            plane = np.zeros((len(points), 2))
            if len(points) > 3 and points.std(0).any():
                tsne = TSNE(perplexity=min(30, len(points) // 3), init="random", max_iter=500, random_state=0)
                plane = tsne.fit_transform(points)
            axes = canvas.add_subplot(1, len(panels), panel + 1, title=title, xticks=[], yticks=[])
            for name, part in zip(names, np.split(plane, count), strict=False):
                axes.scatter(*part.T, s=6, label=name)
            axes.legend(markerscale=2)

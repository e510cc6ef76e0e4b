"""Pictures: a figure that saves itself, grids of images, curves and t-SNE."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disentangled_io.files import atomic


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """A matplotlib figure that is saved to `path`. Names are drawn as they are, never as mathematics."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        canvas = Figure((width, height), dpi=110, layout="constrained")
        yield canvas
        with atomic(path) as file:
            canvas.savefig(file, format="png")


def show_images(axes: Any, images: Tensor, columns: int, title: str = "", rows: Sequence[str] = ()) -> None:
    """Draw B×C×H×W images in [0, 1] as a grid, with an optional name for each row."""
    pixels = images.detach().float().cpu().clamp(0, 1)
    height, width = images.shape[2] + 1, images.shape[3] + 1  # with a white line between images
    grid = torch.ones(3, max(1, math.ceil(len(images) / columns)) * height, columns * width)
    for i, image in enumerate(pixels):
        top, left = i // columns * height, i % columns * width
        grid[:, top : top + height - 1, left : left + width - 1] = image
    axes.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_title(title)
    axes.set_xticks([])
    axes.set_yticks([(i + 0.5) * height for i in range(len(rows))], rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def plot_curves(path: Path, log: Sequence[Mapping[str, Any]], marks: Sequence[int] = ()) -> None:
    """A panel for each logged number, with a dotted line at each epoch in `marks`."""
    logged = dict.fromkeys(name for row in log for name in row)
    names = [
        name
        for name in logged
        if name not in ("epoch", "seconds", "seconds_left", "knn_top5", "knn_k") and "ci95" not in name
    ]
    rows = math.ceil(len(names) / 3)
    with figure(path, 10, 2.5 * rows) as canvas:
        for i, name in enumerate(names):
            known = [row for row in log if name in row]
            axes = canvas.add_subplot(rows, 3, i + 1, title=name, xlabel="epoch")
            axes.plot([row["epoch"] for row in known], [row[name] for row in known], ".-", markersize=3)
            axes.locator_params(axis="x", integer=True)
            for mark in marks:
                axes.axvline(mark, color="grey", linestyle=":", linewidth=0.8)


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

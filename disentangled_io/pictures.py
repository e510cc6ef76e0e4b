"""What people look at: figures, grids of images, and a run's curves and neighbours."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from disentangled_io.base import atomic
from disentangled_io.data import Split, to_float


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
    from torchvision.utils import make_grid

    pixels = F.pad(images.detach().float().cpu().clamp(0, 1), (0, 1, 0, 1), value=1)  # a white line between images
    blanks = pixels.new_ones(-len(pixels) % columns if len(pixels) else columns, *pixels.shape[1:])
    grid, height = make_grid(torch.cat([pixels, blanks]), columns, padding=0), pixels.shape[2]
    axes.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_title(title)
    axes.set_xticks([])
    axes.set_yticks([(i + 0.5) * height for i in range(len(rows))], rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def plot_curves(path: Path, log: Sequence[Mapping[str, Any]], marks: Sequence[int] = ()) -> None:
    """A panel for each logged number, with a dotted line at each epoch in `marks`."""
    logged = dict.fromkeys(name for row in log for name in row)
    unshown = "epoch", "seconds", "seconds_left", "knn_top5", "knn_k"
    names = [name for name in logged if name not in unshown and "ci95" not in name]
    rows = math.ceil(len(names) / 3)
    with figure(path, 10, 2.5 * rows) as canvas:
        for i, name in enumerate(names):
            known = [row for row in log if name in row]
            axes = canvas.add_subplot(rows, 3, i + 1, title=name, xlabel="epoch")
            axes.plot([row["epoch"] for row in known], [row[name] for row in known], ".-", markersize=3)
            axes.locator_params(axis="x", integer=True)
            for mark in marks:
                axes.axvline(mark, color="grey", linestyle=":", linewidth=0.8)


def nearest(features: Tensor) -> Tensor:
    """For a few rows, which are the same at every call: that row, and then its nearest others by cosine."""
    anchors = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:8]
    unit = F.normalize(features)
    cosine = unit[anchors] @ unit.T
    cosine[torch.arange(len(anchors)), anchors] = math.inf
    return cosine.topk(min(7, len(features))).indices


def draw_neighbours(path: Path, sample: Split, panels: Mapping[str, Tensor]) -> None:
    with figure(path, 4.6 * len(panels), 5.6) as canvas:
        canvas.suptitle("Each row: one training image, then its nearest neighbours")
        for axes, (title, rows) in zip(canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            images = to_float(sample.images(rows.flatten().numpy()))
            show_images(axes, images, rows.shape[1], title)
            axes.axvline(images.shape[3], color="red", linewidth=1.5)

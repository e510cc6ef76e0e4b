"""What a run shows of itself: its settings, and whether its features are any good. None of it needs labels."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from disentangled_io.base import Args, flag_name, say, table, world_size
from disentangled_io.plots import figure, show_images
from disentangled_io.scores import with_interval
from disentangled_io.splits import Data, Split, to_float

HEALTH_IMAGES = 1024  # the sample whose features are looked at
_TOPICS = {
    "data": "dataset label_table label group factors limit validation colour_bias test_colour_bias image_size",
    "training": "arch init_from epochs batch_size optimizer lr weight_decay seed device precision",
    "views": "eval_size own_augment view_scale crop_area flip jitter grey blur",
}
_PLUMBING = (
    "script code out resume data_dir data_format whole_crops cache_gb workers skip_bad_images white_point exact_labels "
    "minus_one_unlabelled preset eval_every knn_temperature compile tensorboard sync_batchnorm colours stem_padding "
    "feature_dim"
)
_NEED_PARTITIONS = (
    "partition_start partition_every max_partitions penalty_temperature lambda1 lambda2 max_ratio "
    "subset_size group_size"
)
_DATA_FLAGS = (
    "dataset label_table label group factors exact_labels minus_one_unlabelled limit validation colour_bias "
    "test_colour_bias white_point skip_bad_images"
).split()
_SHORTCUT = "--lambda-change 10 --lambda1 10 --temperature 0.05 --crop-area 0.6 --flip 0"  # see docs/shortcuts.md
_NEED_MODEL = {"capacity": "anneal", "discriminator_lr": "factor"}


def opening_text(args: Args, data: Data, epochs_done: int) -> str:
    lines = [_settings_text(args)]
    lines.append(
        f"{len(data.train):,} training and {len(data.test or ()):,} held-out images, on {world_size()} rank(s)."
    )
    if not (data.label and data.test):
        lines.append("There are no unseen labelled images to score on, so the kNN and linear probes are skipped.")
    if args.resume:
        lines.append(
            f"Resuming after epoch {epochs_done}." if epochs_done else "No checkpoint yet: starting from epoch 1."
        )
    return "\n".join(lines)


def _words(name: str, value: Any) -> list[str]:
    """A setting, as it is typed."""
    values = [] if value is True else value if isinstance(value, list) else [value]
    return [flag_name(name), *map(str, values)]


def _settings_text(args: Args) -> str:
    """The flags that bear on the method, a line for each topic. Those that are off are left out."""
    idle = [name for name, model in _NEED_MODEL.items() if vars(args).get("model") != model]
    if vars(args).get("partition") == "none":
        idle.append(_NEED_PARTITIONS)
    placed = " ".join([*_TOPICS.values(), _PLUMBING, *idle]).split()
    topics = {topic: names.split() for topic, names in _TOPICS.items()}
    topics["method"] = [name for name in vars(args) if name not in placed]
    lines = ["Settings: (config.json has them all)"]
    for topic, names in topics.items():
        words = []
        for name in names:
            value = vars(args).get(name)
            if value or (value == 0 and name in ("seed", "lambda1", "lambda2", "partition_start")):
                words.append(" ".join(_words(name, value)))
        if topic == "views" and vars(args).get("own_augment"):
            words.append("(our crops and jitter are not used)")
        for start in range(0, len(words), 5):
            margin = "" if start else topic
            lines.append(f"  {margin:9}" + "  ".join(words[start : start + 5]))
    return "\n".join(lines)


def epoch_line(row: Mapping[str, Any], epochs: int) -> str:
    line = f"epoch {row['epoch']}/{epochs}"
    for name, value in row.items():
        if (
            isinstance(value, float)
            and name not in ("lr", "seconds", "seconds_left", "knn_top5")
            and "ci95" not in name
        ):
            line += f"  {name} {value:,.0f}" if value >= 1000 else f"  {name} {with_interval(row, name)}"
    if row["epoch"] < epochs:
        line += f"  remaining {tqdm.format_interval(row['seconds_left'])}"
    return line.replace("images_per_second", "images/s")


def effective_rank(features: Tensor) -> float:
    """RankMe (Garrido et al., 2023): exp of the entropy of the N×D features' singular values, scaled to sum to 1.

    It runs from 1, where all images lie on one line, to the smaller of N and D.
    """
    singular = torch.linalg.svdvals(features.float())
    share = singular / singular.sum().clamp_min(1e-30)
    return torch.special.entr(share).sum().exp().item()


def warn_if_constant(features: Tensor) -> None:
    """It goes by the dimension that varies most, so a VAE that prunes the others passes."""
    variation = features.std(0).max().item()
    if variation < 0.01 * max(features.mean(0).abs().max().item(), 1.0):
        say(
            f"Warning: the features are nearly constant: none has a deviation over {variation:.2g} between images. "
            "The encoder has collapsed. Try a lower --lr, or a lower weight on the loss's other terms."
        )


def nearest(features: Tensor) -> Tensor:
    """For a few rows, which are the same at every call: that row, and then its nearest others by cosine."""
    anchors = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:8]
    unit = F.normalize(features)
    cosine = unit[anchors] @ unit.T
    cosine[torch.arange(len(anchors)), anchors] = math.inf
    return cosine.topk(min(7, len(features))).indices


def draw_neighbours(path: Path, train: Split, panels: Mapping[str, Tensor]) -> None:
    sample = train.sample(HEALTH_IMAGES)
    with figure(path, 4.6 * len(panels), 5.6) as canvas:
        canvas.suptitle("Each row: one training image, then its nearest neighbours")
        for axes, (title, rows) in zip(canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            images = to_float(sample.images(rows.flatten().numpy()))
            show_images(axes, images, rows.shape[1], title)
            axes.axvline(images.shape[3], color="red", linewidth=1.5)


def closing_table(results: Mapping[str, Any], data: Data, args: Args) -> str:
    """The headline comes first: the mean per class, or top-1 where a paper's protocol has that."""
    columns = {"trained": "", "at --init" if args.init_from else "untrained": "untrained_", "raw pixels": "pixels_"}
    columns = {title: start for title, start in columns.items() if not start or f"{start}knn_top1" in results}
    metrics = ["top1", "mean_per_class"] if data.published else ["mean_per_class", "top1"]
    metrics += ["top5"] if len(data.classes) > 5 else []
    rows = [["score", *columns]]
    for name in (f"{probe}_{metric}" for metric in metrics for probe in ("head", "knn", "linear")):
        if name in results:
            rows.append([name, *(with_interval(results, start + name) for start in columns.values())])
    for name, value in results.items():
        if isinstance(value, float) and not re.search("knn_|linear_|head_|^accuracy", name):
            rows.append([name, with_interval(results, name), *[""] * (len(columns) - 1)])

    text = table(rows)
    if "knn_k" in results:
        images = f"{len(data.test or ()):,} {'validation' if args.validation else 'test'} images"
        text += f"\nThe probes predict {data.label} on {images}; kNN has k = {results['knn_k']}. ± is a 95% interval."
    return "\n\n".join([text, *_advice(results, data, args, f"knn_{metrics[0]}")])


def has_settled(epochs: int, data: Data, args: Args) -> bool:
    """Before a hundred steps, poor features say nothing: even BatchNorm's statistics are still on their way."""
    return epochs * math.ceil(len(data.train) / args.batch_size) >= 100


def _advice(results: Mapping[str, Any], data: Data, args: Args, score: str) -> list[str]:
    flags, advice = vars(args), []
    same_data = [(name, flags[name]) for name in _DATA_FLAGS if flags.get(name)]
    words = shlex.join(word for name, value in same_data for word in _words(name, value))
    before, after = results.get(f"untrained_{score}", 0), results.get(score, 1)
    interval = math.hypot(results.get(f"untrained_{score}_ci95", 0), results.get(f"{score}_ci95", 0))
    if before - after > interval and has_settled(args.epochs, data, args):
        advice.append("Training made the features worse for kNN. neighbours.png shows what they follow now.")
        if args.init_from:
            advice[-1] += " Use the weights of --init as they are, or lower --lr."
        elif "partition" in flags and not (flags.get("lambda_change") or data.published):
            advice[-1] += (
                f" If that is a shortcut, such as the lighting, try:\n  python kway_ipirm.py {words} {_SHORTCUT}"
            )

    files = data.train.files
    few_photos = files and files.usual_side >= 64 and len(files.paths) <= 2000 and not (data.published or files.white)
    if few_photos and "crop_area" in flags and not args.init_from:
        advice.append(
            "If these are ordinary photos, a pretrained encoder does far better than any that is trained on so few:\n"
            f"  python embed.py --checkpoint hf:facebook/dinov2-small {words}"
        )
    return advice

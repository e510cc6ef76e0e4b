"""Keeping, describing and drawing the partitions that a search has found, or that the user knows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disentangled_io.base import UserError, listing, no_formula, on_main, rank, say, write_csv
from disentangled_io.data import Data, Split, is_known, to_float
from disentangled_io.pictures import figure, show_images

_Run = Any  # a common.Run, for its args, data, out and state
MAX_GIVEN_SIDES = 16  # each partition adds two subsets to every step's loss

# ---- Known environments: the column that --partition-by names --------------------------------------------------------


def given_subsets(data: Data) -> Tensor:
    """N×1: a number for each value that the training images have. Without --partition-by it is N×0."""
    if not data.by:
        return torch.zeros(len(data.train), 0, dtype=torch.int32)
    column = data.train.factors[data.by]
    if lacking := data.train.take(column < 0).names():
        raise UserError(
            f"--partition-by needs a value for every training image, and {len(lacking)} have none: "
            f"{listing(lacking, 3)}. Give each one, or remove them."
        )
    values, subset = np.unique(column, return_inverse=True)
    if len(values) < 2:
        raise UserError(f"--partition-by needs two values, and every training image has {_given_values(data)[0]}.")
    return torch.from_numpy(subset)[:, None].int()


def given_sides(data: Data) -> Tensor:
    """N×P: a partition for each value, whose images are subset 1. Without --partition-by it is N×0.

    Of two values, only the second gets a partition: the first one's would be its mirror image.
    """
    subsets = given_subsets(data)
    if not data.by:
        return subsets.bool()
    count = int(subsets.max()) + 1
    if count > MAX_GIVEN_SIDES:
        raise UserError(
            f"--partition-by takes up to {MAX_GIVEN_SIDES} values here, and this column has {count}. "
            "Use kway_ipirm.py, where each value is a subset."
        )
    return subsets == torch.arange(1 if count == 2 else 0, count)


def _given_values(data: Data) -> list[str]:
    return [data.values[str(data.by)][code] for code in np.unique(data.train.factors[str(data.by)])]


def gives_the_class(data: Data) -> bool:
    """Is that column the class, under any name?"""
    if not (data.by and data.label):
        return False
    column, labels = data.train.factors[data.by], data.train.factors[data.label]
    is_the_label = _share_of_pairs(column, labels) == _share_of_pairs(labels, column) == 1
    return is_the_label or data.by in ("class", data.label)


def start_with_sides(run: _Run, sides: Tensor) -> None:
    """Set a new run's state. It draws and describes the `given_sides`, with random members for want of firm ones."""
    run.state = {"sides": sides, "firmness": torch.full(sides.shape, math.nan), "partitions": []}
    if not run.data.by:
        return
    values = _given_values(run.data)[-sides.shape[1] :]  # of two, only the second
    shuffled = torch.randperm(len(sides), generator=torch.Generator().manual_seed(0))
    for number, value in enumerate(values, 1):
        path, title = run.out / f"partition_{number:02d}.png", f"Partition {number} ({run.args.partition_by} = {value})"
        report = on_main(partial(report_sides, path, run.data, sides[:, number - 1], shuffled, title))
        run.state["partitions"].append({"epoch": 0, "value": value, **report})
    _write_kept(run)


def start_with_subsets(run: _Run, subsets: Tensor) -> None:
    """`start_with_sides` for the `given_subsets`, which are one partition."""
    run.state = {"subsets": subsets, "cosines": torch.full(subsets.shape, math.nan), "partitions": []}
    if not run.data.by:
        return
    subset, values = subsets[:, 0], _given_values(run.data)
    shared = _shared_factors(run.data, subset)
    run.state["partitions"].append({"epoch": 0, "subsets": len(values), "values": values, "shared": shared})
    title = f"Partition 1 ({run.args.partition_by}), with {len(values):,} subsets"
    if rank() == 0:
        _draw_subsets(run.out / "partition_01.png", run.data.train, subset, title, values)
    say(title)
    _write_kept(run)


# ---- In a trainer's run ----------------------------------------------------------------------------------------------


def keep_sides(run: _Run, epoch: int, sides: Tensor, firmness: Tensor, objective: float) -> None:
    """Put the N×P `sides` in the run's state, and draw and describe the newest, last column. Every rank calls this."""
    path, title = _next_picture(run, epoch)
    repeats, remark = _repeats(run, [_same_side(old, sides[:, -1]) for old in run.state["sides"].T], "images")
    report = on_main(lambda: report_sides(path, run.data, sides[:, -1], firmness, title, remark)) | repeats
    run.state["sides"] = sides.clone()
    _keep(run, "sides", "firmness", firmness, {"epoch": epoch, "objective": objective, **report})


def keep_subsets(run: _Run, epoch: int, subsets: Tensor, cosine: Tensor) -> None:
    """`keep_sides` for partitions into many subsets."""
    subset = subsets[:, -1].long()
    shares = [_share_of_pairs(subset, old) or 0.0 for old in run.state["subsets"].T]
    repeats, remark = _repeats(run, shares, "pairs")
    run.state["subsets"] = subsets
    path, title = _next_picture(run, epoch)
    count, tightness, shared = int(subset.max()) + 1, cosine.mean().item(), _shared_factors(run.data, subset)
    report = dict(epoch=epoch, subsets=count, tightness=tightness, shared=shared)
    _keep(run, "subsets", "cosines", cosine, report | repeats)
    if rank() == 0:
        _draw_subsets(path, run.data.train, subset, title)
    line = f"partition {len(run.state['partitions'])}  subsets {count:,}  tightness {tightness:.3f}"
    if shared:
        line += "  pairs share" + "".join(f"  {name} {share:.2f}" for name, share in shared.items())
    say(line + remark)


def _same_side(one: Tensor, other: Tensor) -> float:
    """Which subset is called 1 means nothing, so this runs from a half, for unrelated even splits, to 1."""
    same = (one == other).double().mean().item()
    return max(same, 1 - same)


def _repeats(run: _Run, shares: list[float], what: str) -> tuple[dict[str, Any], str]:
    """For the report and the line: which kept partition a new one is most like, given its share with each."""
    if not shares:
        return {}, ""
    dropped = len(run.state["partitions"]) - len(shares)  # by --max-partitions
    number = dropped + 1 + int(np.argmax(shares))
    remark = f"; it repeats partition {number} on {max(shares):.0%} of the {what}"
    return {"repeats": number, "repeated_share": max(shares)}, remark


def _next_picture(run: _Run, epoch: int) -> tuple[Path, str]:
    number = len(run.state["partitions"]) + 1
    return run.out / f"partition_{number:02d}.png", f"Partition {number} ({run.args.partition}), after epoch {epoch}"


def _keep(run: _Run, sides: str, firmness: str, column: Tensor, report: dict[str, Any]) -> None:
    """Add the newest partition's firmness and report to the state. `sides` and `firmness` are keys of it."""
    state = run.state
    columns = torch.cat([state.get(firmness, torch.zeros(len(column), 0)), column[:, None].float()], 1)
    state[firmness] = columns[:, -state[sides].shape[1] :].clone()
    state["partitions"].append(report)
    _write_kept(run)


def _write_kept(run: _Run) -> None:
    state = run.state
    if rank() == 0 and state["partitions"]:
        sides, firmness = ("sides", "firmness") if "sides" in state else ("subsets", "cosines")
        dropped = len(state["partitions"]) - state[sides].shape[1]
        write_partitions(run.out, run.data.train, state[sides], state[firmness], first=dropped + 1)


def final_partitions(run: _Run) -> list[dict[str, Any]]:
    """The reports of all of a run's partitions, for its results."""
    reports = run.state["partitions"]
    if not reports and run.args.partition != "none":
        say("The run ended before its first search. Raise --epochs, or lower --partition-start.")
    _write_kept(run)  # a resumed run may have made no search
    return reports


# ---- A few subsets. Known factors only describe a partition, and have no part in finding it --------------------------


def agreement(data: Data, side: Tensor) -> dict[str, float]:
    """How well a 0/1 split of the training set agrees with each known factor.

    It is the share of images on the majority side of their factor's value. A factor with two values must put them
    on different sides.
    """
    counted = _count_sides(data, side.long().cpu().numpy())
    return {name: _matched_share(counts) for name, (_, counts) in counted.items()}


def chance_agreement(data: Data, side: Tensor) -> dict[str, float]:
    """The `agreement` of random splits of the same sizes. It is well over a half if a factor has many values."""
    generator = torch.Generator().manual_seed(0)
    shuffles = [agreement(data, side.cpu()[torch.randperm(len(side), generator=generator)]) for _ in range(20)]
    return {name: float(np.mean([scores[name] for scores in shuffles])) for name in shuffles[0]}


def _count_sides(data: Data, side: np.ndarray) -> dict[str, tuple[list[str], np.ndarray]]:
    """For each known factor: the names of its V values, and K×V counts of them in each subset."""
    counted = {}
    for name, column in data.train.factors.items():
        known = is_known(column)
        column, values = column[known], data.values.get(name)
        if values is None and len(column):  # a continuous factor
            values = [f"decile {i + 1}" for i in range(10)]
            column = np.digitize(column, np.quantile(column, np.arange(1, 10) / 10))
        if values and len(values) > 1 and len(column):
            counts = np.zeros((max(2, side.max() + 1), len(values)), int)
            np.add.at(counts, (side[known], column), 1)
            counted[name] = values, counts
    return counted


def _matched_share(counts: np.ndarray) -> float:
    if counts.shape == (2, 2):
        return float(max(counts.trace(), counts[::-1].trace()) / counts.sum())
    return float(counts.max(0).sum() / counts.sum())


def report_sides(
    path: Path, data: Data, side: Tensor, firmness: Tensor, title: str, remark: str = ""
) -> dict[str, Any]:
    """Draw a 0/1 split of the training set. Returns, and prints, its sizes and how it agrees with known factors."""
    share = side.double().mean().item()
    scores, chance = agreement(data, side), chance_agreement(data, side)
    draw_sides(path, data, side, title, firmness, scores, chance)
    say(f"{title}: {share:.0%} of the images are in subset 1{remark}")
    if scores:
        say("  agreement: " + ", ".join(f"{name} {scores[name]:.2f} (chance {chance[name]:.2f})" for name in scores))
    return {"share": share, "agreement": scores, "chance": chance}


def report_groups(path: Path, data: Data, group: Tensor, firmness: Tensor, title: str) -> dict[str, Any]:
    """`report_sides` for more than two subsets. The adjusted Rand index is 1 for a match, and 0 by chance."""
    from sklearn.metrics import adjusted_rand_score

    scores, chance = agreement(data, group), chance_agreement(data, group)
    draw_sides(path, data, group, title, firmness, scores, chance)
    sizes, rand = group.bincount().tolist(), {}
    for name, column in data.train.factors.items():
        if name in data.values:
            rand[name] = float(adjusted_rand_score(column[column >= 0], group.numpy()[column >= 0]))
    say(f"{title}: subsets of {listing(sizes)} images")
    if rand:
        say("  adjusted Rand index: " + ", ".join(f"{name} {index:.2f}" for name, index in rand.items()))
    return {"sizes": sizes, "agreement": scores, "chance": chance, "adjusted_rand": rand}


def draw_sides(
    path: Path,
    data: Data,
    side: Tensor,
    title: str,
    firmness: Tensor,
    scores: dict[str, float],
    chance: dict[str, float],
) -> None:
    """Draw images from each of a partition's few subsets, the firmest first, and the factors that it follows most."""
    sides = side.long().cpu().numpy()
    order = firmness.argsort(descending=True).cpu().numpy()
    counted = _count_sides(data, sides)
    shown = sorted(scores, key=lambda name: chance[name] - scores[name])[:6]
    rows = math.ceil(len(shown) / 2)
    count = max(2, sides.max() + 1)
    top = math.ceil(count / 2)  # the rows of pictures
    with figure(path, 10, 2.9 * top + 2.2 * rows) as canvas:
        canvas.suptitle(title)
        grid = canvas.add_gridspec(top + rows, 2, height_ratios=[1.5] * top + [1] * rows)
        for subset in range(count):
            members = order[sides[order] == subset]
            images = to_float(data.train.images(members[:32]))
            axes = canvas.add_subplot(grid[subset // 2, subset % 2])
            show_images(axes, images, 8, f"subset {subset}: {len(members):,} images")
        for i, name in enumerate(shown):
            cell, letters = (grid[top, :], 120) if len(shown) == 1 else (grid[top + i // 2, i % 2], 60)
            heading = f"{name}: agreement {scores[name]:.2f}, chance {chance[name]:.2f}"
            _draw_counts(canvas.add_subplot(cell, title=heading, ylabel="images"), *counted[name], letters)


def _draw_counts(axes: Any, values: Sequence[str], counts: np.ndarray, letters: int) -> None:
    """A bar for each value and subset. The labels slant if they come to more `letters` than fit."""
    places = np.arange(len(values))
    width = 0.8 / len(counts)
    for subset, row in enumerate(counts):
        axes.bar(places - 0.4 + (subset + 0.5) * width, row, width, label=f"subset {subset}")
    ticks = places[:: math.ceil(len(values) / 20)]
    labels = [values[tick][:20] for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=60 if len("  ".join(labels)) > letters else 0)
    axes.margins(y=0.25)
    axes.legend(frameon=False, ncols=min(len(counts), 5), loc="upper right")


# ---- Many subsets ----------------------------------------------------------------------------------------------------


def _share_of_pairs(subset: Any, other: Any) -> float | None:
    """Of the pairs of images within a subset, the share that `other` puts together too. None if there are no pairs."""
    from sklearn.metrics.cluster import pair_confusion_matrix

    _, (parted, together) = pair_confusion_matrix(subset, other)
    return float(together / (parted + together)) if parted + together else None


def _shared_factors(data: Data, subset: Tensor) -> dict[str, float]:
    """For each known factor with classes, the share of pairs within a subset that have the same value."""
    shared = {}
    for name, column in data.train.factors.items():
        known = is_known(column)
        if name in data.values and known.any():
            shared[name] = _share_of_pairs(subset.numpy()[known], column[known])
    return {name: share for name, share in shared.items() if share is not None}


def _draw_subsets(path: Path, train: Split, subset: Tensor, title: str, values: Sequence[str] = ()) -> None:
    """A row for each of a few images, which are the same at every search: the image, then others of its subset.

    Given subsets have the names `values`, and the first 40 get a row each.
    """
    shuffled = torch.randperm(len(subset), generator=torch.Generator().manual_seed(0))
    anchors, columns = shuffled[:8], 12
    if values:
        anchors = shuffled[np.unique(subset[shuffled], return_index=True)[1][:40]]
    with figure(path, 8, 0.6 + 0.65 * len(anchors)) as canvas:
        canvas.suptitle(f"{title}\nEach row: one image, then others of its subset")
        for row, anchor in enumerate(anchors):
            members = shuffled[subset[shuffled] == subset[anchor]]
            shown = torch.cat([anchor[None], members[members != anchor]])[:columns]
            images = to_float(train.images(shown.numpy()))
            axes = canvas.add_subplot(len(anchors), 1, row + 1)
            show_images(axes, images, columns, rows=[values[row] if values else f"subset {int(subset[anchor])}"])


# ---- partitions.csv --------------------------------------------------------------------------------------------------


def write_partitions(out: Path, split: Split, subsets: Tensor, firmness: Tensor, first: int = 1) -> None:
    """partitions.csv: a row per image, with its subset under each partition, and then how firmly it belongs there.

    subsets, firmness: N×P, for the partitions numbered from `first`. A firmness of NaN is left empty.
    """
    numbers = range(first, first + subsets.shape[1])
    header = ["file" if split.files else "index"]
    header += [f"{column}_{number}" for column in ("partition", "firmness") for number in numbers]

    def rows() -> Iterator[list[Any]]:
        for name, own, firm in zip(split.names(), subsets.long().numpy(), firmness.float().numpy(), strict=True):
            yield [no_formula(name), *own, *("" if math.isnan(value) else f"{value:.4g}" for value in firm)]

    write_csv(out / "partitions.csv", header, rows())

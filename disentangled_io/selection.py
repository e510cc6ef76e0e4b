"""What a run takes of a data set: its factors, its label, its held-out images, and how many to train on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from disentangled_io.base import UserError, listing, say
from disentangled_io.splits import Data, Split, hold_out, join_splits


def choose_factors(data: Data, dataset: str, factors: Sequence[str] | None, label: str | None) -> list[str]:
    """The factors that --factors and --label name. It settles which is the label."""
    default = [name for name in data.train.factors if name not in data.spare]
    kept = [_find_factor(data, name, dataset) for name in factors or default]
    if label:
        data.label = _find_factor(data, label, dataset)
        kept.append(data.label)
        if data.label not in data.values:
            raise UserError(f"{label} is continuous, and --label needs a factor with classes.")
    else:
        data.label = _first_with_classes(data, kept)
    return kept


def _find_factor(data: Data, wanted: str, dataset: str) -> str:
    """The key in `factors` of the factor that a user calls `wanted`."""
    known = {name: name for name in data.train.factors}
    known |= {alias: name for alias, name in data.aliases.items() if name in known}
    for spelling in (wanted, wanted.lower()):  # a label table's names are in lower case
        if spelling in known:
            return known[spelling]
    raise UserError(f"{dataset} has no factor {wanted!r}. Its factors: {listing(list(known)) or 'none'}.")


def _first_with_classes(data: Data, names: Iterable[str]) -> str | None:
    return next((name for name in names if len(data.values.get(name, [])) > 1), None)


def strata(data: Data) -> tuple[str | None, str | None]:
    """The factors by which test and validation images are stratified. No flag moves them."""
    return "class" if "class" in data.train.factors else None, _first_with_classes(data, data.train.factors)


def choose_held_out(
    data: Data, test_by: str | None, val_by: str | None, validation: bool, keep_unlabelled: bool, any_class: bool
) -> None:
    """Make `data.test` the images to score on. Without labels there are none.

    With `any_class`, held-out images stay even if no training image has their label.
    """
    factors, given_val, given_test = data.train.factors, data.val, data.test
    if data.label:
        data.val = _scorable(data.val, "validation", data, keep_unlabelled, any_class)
        data.test = _scorable(data.test, "test", data, keep_unlabelled, any_class)
    from_train = bool(factors) and not (data.test or data.val)
    if from_train:
        data.train, data.test = hold_out(data.train, test_by, by_name=data.by_name)
    elif factors and not data.test:
        data.test, data.val = data.val, None

    if factors and validation and data.val:
        data.test, data.val = given_val if keep_unlabelled else data.val, None
    elif factors and validation:
        data.train, data.test = hold_out(data.train, val_by, by_name=data.by_name)
    elif keep_unlabelled:  # the caller also wants the held-out images that cannot be scored
        if from_train and data.test:
            given_test = join_splits([data.test, given_test]) if given_test else data.test
        data.val, data.test = (given_val, given_test) if given_test else (None, given_val)
    if not data.test:
        data.test = data.label = None


def _scorable(split: Split | None, part: str, data: Data, quiet: bool, any_class: bool) -> Split | None:
    """The held-out images that have a label, and one that some training image has too."""
    if not split or not data.label:
        return split
    labels = split.factors[data.label]
    scorable = labels >= 0
    if not any_class:
        scorable &= np.isin(labels, data.train.factors[data.label])
    if not (scorable.all() or quiet):
        names = split.take(~scorable).names()
        data.notes.add(
            f"Leaving out {len(names)} {part} image(s) that have no {data.label} of training's: {listing(names, 3)}."
        )
    return split.take(scorable)


def cut_down(data: Data, factors: Sequence[str], limit: int | None, seed: int) -> None:
    """Keep only these factors, and `limit` training images. It fills in `data.labelled`."""
    for split in data.splits.values():
        split.factors = {name: split.factors[name] for name in factors}
    labelled = data.train.take(data.train.factors[data.label] >= 0) if data.label else data.train
    data.labelled = labelled.sample(limit, seed)
    data.train = data.train.sample(limit, seed)


def report_data(name: str, data: Data) -> None:
    """Say what was made of a data set, and keep it for config.json: its splits, classes and pixels."""
    sizes = {part: len(split) for part, split in data.splits.items()}
    sample = data.train.sample(64).images()
    _, channels, height, width = sample.shape
    low, high = int(sample.min()), int(sample.max())
    say(f"{name}: " + ", ".join(f"{size:,} {part}" for part, size in sizes.items()) + " images")
    say(f"  kept as {height}×{width}×{channels}; a sample's pixels run from {low} to {high}, of 255")

    counts: dict[str, dict[str, int]] = defaultdict(dict)  # class -> split -> images
    for part, split in data.splits.items() if data.label else ():
        labels = split.factors[str(data.label)]
        each = labels.sum(0) if labels.ndim == 2 else np.bincount(labels[labels >= 0], minlength=len(data.classes))
        for class_name, count in zip(data.classes, each.tolist(), strict=True):
            counts[class_name][part] = count
        if unlabelled := np.count_nonzero(labels < 0):
            counts["(unlabelled)"][part] = int(unlabelled)
    if counts:
        cells = [f"{class_name} {'+'.join(map(str, each.values()))}" for class_name, each in counts.items()]
        say(f"  {data.label}, {len(data.classes)} values: {listing(cells, 12)}")

    factors = {f: len(data.values[f]) if f in data.values else "continuous" for f in data.train.factors}
    if others := [f"{factor} ({values})" for factor, values in factors.items() if factor != data.label]:
        say(f"  other factors: {listing(others)}")
    if high < 32:
        data.notes.add(
            f"The images of {name} are nearly black. If they have 10 or 12 bits, save them as grey, or in 8 bits."
        )
    pixels = {"shape": [height, width, channels], "low": low, "high": high}
    data.notes.datasets[name] = {"splits": sizes, "classes": dict(counts), "factors": factors, "pixels": pixels}

"""What a run takes of a data set: its factors, its label, its held-out images, and how many to train on."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from disentangled_io.base import Args, UserError, listing, say
from disentangled_io.labels import PERSON
from disentangled_io.reader import Reader
from disentangled_io.splits import Data, Split, hold_out, is_known, join_splits


def select(data: Data, args: Args, reader: Reader) -> None:
    """Apply --factors, --label, --group, --validation and --limit."""
    factors = choose_factors(data, args.dataset, args.factors, args.label)
    group = data.group = None if data.published else _choose_group(data, args.group, args.dataset)

    held_out = data.val if args.validation else data.test or data.val
    if reader.few_shot and held_out and _has_novel_classes(data, held_out):
        data.notes.add(
            f"The held-out images of {args.dataset} share no class with training: theirs are the novel ones."
        )
        _keep_classes_of(held_out, data)
        data.test, data.val = held_out, None
    else:
        if not data.published:
            _keep_classes_of(data.train, data)
        choose_held_out(data, *strata(data), args.validation, reader.keep_unlabelled, together=not data.published)
    if group and not (data.test or reader.keep_unlabelled):
        raise UserError(
            f"{args.dataset} has too few values of {group} to hold any out. Add more, or pass --group none."
        )
    cut_down(data, factors, args.limit, args.seed)


def _choose_group(data: Data, wanted: str | None, dataset: str) -> str | None:
    """The factor whose values must each stay in one split. It fills in the splits' `groups`."""
    if wanted is None:
        names = {name: name for name in data.train.factors} | data.aliases
        people = [name for heading, name in names.items() if PERSON.fullmatch(heading) and name != data.label]
        if len(people) > 1:
            raise UserError(f"{dataset} has the columns {listing(people)}. Name the one to keep together with --group.")
        group = people[0] if people and people[0] in data.train.factors else None
    else:
        group = None if wanted.lower() == "none" else _find_factor(data, wanted, dataset)
    if group is None:
        return None
    if group == data.label:
        raise UserError(f"--group {wanted} is the class, so no held-out image could be scored. Choose another --label.")

    columns = [split.factors[group] for split in data.splits.values()]
    values = np.unique(np.concatenate([column[is_known(column)] for column in columns]))
    for split, column in zip(data.splits.values(), columns, strict=True):
        split.groups = np.where(is_known(column), np.searchsorted(values, column), -1)
    heading = next((alias for alias, name in data.aliases.items() if name == group), group)
    for (one, first), (other, second) in itertools.combinations(zip(data.splits, columns, strict=True), 2):
        if len(shared := np.intersect1d(first[is_known(first)], second)):
            shown = [data.values[group][value] if group in data.values else f"{value:.15g}" for value in shared]
            raise UserError(
                f"the split of {dataset} cuts through the column {heading}: {listing(shown, 3)} has images in both "
                f"{one} and {other}, which would flatter the scores. Mend the split, or pass --group none."
            )
    data.notes.add(f"Images with the same {heading} stay on one side of the split. --group none turns that off.")
    return group


def _has_novel_classes(data: Data, held_out: Split) -> bool:
    if not data.label or data.published:
        return False
    classes = set(held_out.factors[data.label]) - {-1}
    return len(classes) > 1 and classes.isdisjoint(data.train.factors[data.label])


def _keep_classes_of(source: Split, data: Data) -> None:
    """Number the classes anew, with −1 for those that `source` has no image of."""
    if not data.label:
        return
    kept = np.setdiff1d(source.factors[data.label], [-1])
    if source is data.train and (
        lacking := [data.classes[code] for code in np.setdiff1d(range(len(data.classes)), kept)]
    ):
        data.notes.add(f"The training set has no class {listing(lacking)}, so their images cannot be scored.")
    for split in data.splits.values():
        codes = split.factors[data.label]
        split.factors[data.label] = np.where(np.isin(codes, kept), np.searchsorted(kept, codes), -1)
    data.values[data.label] = [data.classes[code] for code in kept]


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
    """The factors by which test and validation images are stratified. No flag but --group moves them."""
    names = [name for name in data.train.factors if name != data.group]
    return "class" if "class" in names else None, _first_with_classes(data, names)


def choose_held_out(
    data: Data, test_by: str | None, val_by: str | None, validation: bool, keep_unlabelled: bool, together: bool
) -> None:
    """Make `data.test` the images to score on. Without labels there are none. `together` is as in `hold_out`."""
    factors, given_val, given_test = data.train.factors, data.val, data.test
    if data.label:
        data.val = _labelled(data.val, "validation", data, quiet=keep_unlabelled)
        data.test = _labelled(data.test, "test", data, quiet=keep_unlabelled)
    from_train = bool(factors) and not (data.test or data.val)
    if from_train:
        data.train, data.test = hold_out(data.train, test_by, by_name=data.by_name, together=together)
    elif factors and not data.test:
        data.test, data.val = data.val, None

    if factors and validation and data.val:
        data.test, data.val = given_val if keep_unlabelled else data.val, None
    elif factors and validation:
        data.train, data.test = hold_out(data.train, val_by, by_name=data.by_name, together=together)
    elif keep_unlabelled:  # the caller also wants the held-out images that cannot be scored
        if from_train and data.test:
            given_test = join_splits([data.test, given_test]) if given_test else data.test
        data.val, data.test = (given_val, given_test) if given_test else (None, given_val)
    if together and data.label and not keep_unlabelled:  # a unit brings all its images along
        data.test = _labelled(data.test, "test", data, quiet=False, trained=True)
    data.test = data.test or None


def _labelled(split: Split | None, part: str, data: Data, quiet: bool, trained: bool = False) -> Split | None:
    """The held-out images that have a label. With `trained`, it must be one that a training image has."""
    if not split or not data.label:
        return split
    labels = split.factors[data.label]
    scorable = (labels >= 0) & (np.isin(labels, data.train.factors[data.label]) | (not trained))
    if not (scorable.all() or quiet):
        names = split.take(~scorable).names()
        data.notes.add(
            f"Leaving out {len(names)} {part} image(s) with no {data.label} of training's: {listing(names, 3)}."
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
    files = data.train.files  # one dim image may still be embedded
    if files and high - low < 4 and not (high and (files.reader.published or files.reader.keep_unlabelled)):
        raise UserError(
            f"the images of {name} are read as blank: they run from {low} to {high}, of 255. Stretch their values, "
            "and if they are 16-bit colour, save them as grey or 8-bit."
        )
    if high < 32:
        data.notes.add(
            f"The images of {name} are nearly black. If they have 10 or 12 bits, save them as grey, or in 8 bits."
        )
    pixels = {"shape": [height, width, channels], "low": low, "high": high}
    data.notes.datasets[name] = {"splits": sizes, "classes": dict(counts), "factors": factors, "pixels": pixels}

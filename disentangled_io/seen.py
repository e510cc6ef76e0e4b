"""Which images a checkpoint was trained on, known by their pixels, and keeping them out of its test set.

A checkpoint's record is a list with a stage for each run of its --init chain, its own last. A stage holds the 64-bit
checksums of that run's "train", "val" and "test" images, says whether it was "supervised", and what it "knows" them by.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from disentangled_io.base import UserError, listing
from disentangled_io.files import checksum64
from disentangled_io.splits import Data, Split, join_splits

Stage = dict[str, Any]


def stage_of(splits: Mapping[str, Split | None], supervised: bool) -> Stage:
    checksums = {part: torch.from_numpy(split.checksums()) for part, split in splits.items() if split}
    return {"supervised": supervised, "knows": "pixels", **checksums}


def byte_checksums(split: Split) -> np.ndarray:
    """The checksums of a stage that knows "bytes": those of each file, or of each image as its array has it."""
    if split.files:
        contents: Iterable[Any] = (Path(os.fsdecode(path)).read_bytes() for path in split.files.paths[split.rows])
    else:
        contents = (image.data for block in split.blocks() for image in block)
    return np.array([checksum64(hashlib.sha256(content)) for content in contents], np.int64)


def _among(split: Split, stage: Stage, part: str = "train") -> np.ndarray:
    checksums = split.checksums() if stage["knows"] == "pixels" else byte_checksums(split)
    return np.isin(checksums, stage.get(part, []))


def trained_on(split: Split, data: Data, record: Sequence[Stage], supervised: bool) -> np.ndarray:
    """Which images of `split` the stages of that kind were trained on, themselves or through another of their group."""
    seen = np.zeros(len(split), bool)
    for stage in [stage for stage in record if stage["supervised"] == supervised]:
        seen |= _among(split, stage)
        for other in data.splits.values() if split.groups is not None else ():
            seen |= np.isin(
                np.asarray(split.groups), np.setdiff1d(np.asarray(other.groups)[_among(other, stage)], [-1])
            )
    return seen


def leave_out_seen(data: Data, record: Sequence[Stage], source: str, whole: bool) -> None:
    """The one rule for trainers and evaluations: a test image that was trained on leaves `data.test`.

    The probes count too, since they learn the labels of the training images. There are two exceptions. A test set that
    must stay `whole` does. And one may pre-train without labels on everything, and label some images afterwards.
    """
    test = data.test
    if not test:
        return
    with_labels, without_labels = (trained_on(test, data, record, supervised) for supervised in (True, False))
    data.trained_on = int(np.sum(with_labels | without_labels)) if record else None
    for fitted in (data.labelled, data.val) if not data.published else ():
        if fitted:
            with_labels |= np.isin(test.checksums(), fitted.checksums())

    pretrained_on_most = np.sum(without_labels & ~with_labels) > np.sum(~with_labels) / 2
    leave = with_labels if pretrained_on_most else with_labels | without_labels
    if whole and not with_labels.all():
        leave = np.zeros(len(test), bool)
    if leave.any():
        what = f"{leave.sum()} of {len(test)} test image(s), which it or its probes were trained on"
        data.notes.add(f"{source}: leaving out {what}: {listing(test.take(leave).names(), 3)}.")
    if stay := np.count_nonzero((with_labels | without_labels) & ~leave):
        why = "They stay, since a named data set keeps its split"
        why = why if whole else "It saw no label, so they are scored all the same; new images may score lower"
        data.notes.add(f"{source} was trained on {stay} of {len(test)} test image(s). {why}.")
    data.test = test.take(~leave) or None


def require_unseen(data: Data, record: Sequence[Stage], source: str, whole: bool) -> None:
    """`leave_out_seen` for an evaluation, which has nothing to do without a test image."""
    total = len(data.test or ())
    leave_out_seen(data, record, source, whole)
    if total and not data.test:
        raise UserError(
            f"{source} or its probes were trained on all {total} test images, with labels. Put new ones in a test "
            "folder, or use the split that it was trained with: the same files' names, --group and --validation."
        )


def share_test_sets(datas: Sequence[Data]) -> None:
    """Cut the readings of each data set down to the test images that all of them have kept."""
    for origin in dict.fromkeys(data.origin for data in datas):
        tests = [(data, data.test) for data in datas if data.origin == origin and data.test]
        if len(tests) < 2:
            continue
        shared = functools.reduce(np.intersect1d, [test.checksums() for _, test in tests])
        if not len(shared):
            raise UserError(
                f"the checkpoints have no unseen test image of {tests[0][0].name} in common. Score each alone."
            )
        for data, test in tests:
            if not (kept := np.isin(test.checksums(), shared)).all():
                data.test = test.take(kept)
                data.notes.add(f"All are tested on the {len(data.test)} image(s) that suit every checkpoint.")


def restore_splits(data: Data, record: Sequence[Stage], source: str, validation: bool) -> None:
    """For a caller that wants every image: put each in the split that the run `source` had it in.

    Images that the run never met stay where they are, as do those of a data set that it held nothing out of.
    """
    splits = data.splits
    if not record or not data.test:
        return
    with_labels = trained_on(data.test, data, record, supervised=True)
    data.trained_on = int(np.sum(with_labels | trained_on(data.test, data, record, supervised=False)))
    if data.trained_on:
        data.notes.add(f"{source} was trained on {data.trained_on} of the {len(data.test)} held-out image(s).")
    if any(split.store is not data.train.store for split in splits.values()):  # each split is an array of its own
        return

    whole = join_splits(list(splits.values()))
    before = np.repeat(list(splits), [len(split) for split in splits.values()]).astype("U5")
    in_train, in_test = _among(whole, record[-1]), _among(whole, record[-1], "val" if validation else "test")
    part = before.copy()
    if in_test.any():
        part[in_test & ~in_train & (part == "train")] = "test"
        part[in_train & ~in_test] = "train"
    part[np.flatnonzero(before == "test")[with_labels]] = "train"
    if moved := np.count_nonzero(part != before):
        data.notes.add(f"Moving {moved} image(s) to the split that {source} had them in.")
        data.train, data.val, data.test = (whole.take(part == name) for name in ("train", "val", "test"))

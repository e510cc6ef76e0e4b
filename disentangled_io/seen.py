"""Which images a checkpoint was trained on, known by their content, and keeping them out of its test set.

A checkpoint's record is a list with a stage for each run of its --init chain, its own last. A stage holds the 64-bit
checksums of that run's "train", "val" and "test" images, and says whether it was "supervised".
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from disentangled_io.base import UserError, listing
from disentangled_io.splits import Data, Split, join_splits

Stage = dict[str, Any]


def stage_of(data: Data, validation: bool, supervised: bool) -> Stage:
    parts = {"train": data.train, "val": data.test} if validation else data.splits
    checksums = {part: torch.from_numpy(split.checksums()) for part, split in parts.items() if split}
    return {"supervised": supervised, **checksums}


def _among(checksums: np.ndarray, stage: Stage, *parts: str) -> np.ndarray:
    recorded = [stage[part].numpy() for part in parts if part in stage]
    return np.isin(checksums, np.concatenate([np.zeros(0, np.int64), *recorded]))


class _Seen(NamedTuple):
    """For each image of a test set, whether a checkpoint was trained on it."""

    with_labels: np.ndarray
    without_labels: np.ndarray
    duplicate: np.ndarray  # the run held this very test set out, and trained on a copy of the image

    @property
    def at_all(self) -> np.ndarray:
        return self.with_labels | self.without_labels | self.duplicate


def find_seen(test: Split, record: Sequence[Stage]) -> _Seen:
    checksums = test.checksums()
    with_labels, without_labels, duplicate = np.zeros((3, len(test)), bool)
    for stage in record:
        trained_on = _among(checksums, stage, "train")
        if _among(checksums, stage, "val", "test").all():
            duplicate |= trained_on
        elif stage["supervised"]:
            with_labels |= trained_on
        else:
            without_labels |= trained_on
    return _Seen(with_labels, without_labels, duplicate)


def unseen(source: str, record: Sequence[Stage], data: Data, published: bool = False) -> np.ndarray:
    """Which of `data.test` to score the checkpoint `source` on. It says what it found, and sets `data.trained_on`.

    A `published` test set stays whole.
    """
    assert data.test is not None
    total = len(data.test)
    seen = find_seen(data.test, record)
    if record:
        data.trained_on = int(seen.at_all.sum())
    if seen.with_labels.all():
        raise UserError(
            f"{source} was trained on all {total} test images, with labels. Put new ones in a test folder, or use the "
            "split that it was trained with: its files under their old names, and --validation only if it had that."
        )

    fair_use = seen.without_labels.sum() > total / 2  # pre-training on every image, and labelling some afterwards
    leave = seen.with_labels if fair_use else seen.with_labels | seen.without_labels
    if published or leave.all():
        leave = np.zeros(total, bool)
    if leave.any():
        names = listing(data.test.take(leave).names(), 3)
        data.notes.add(
            f"{source}: leaving out {leave.sum()} of {total} test image(s), which it was trained on: {names}."
        )
    if stay := np.count_nonzero(seen.at_all & ~leave):
        if published:
            why = "They stay, since a named data set keeps its split"
        elif fair_use:
            why = "It saw no label, so they are scored all the same; new images may score lower"
        else:
            why = "They are copies of its training images in its own split, and stay"
        data.notes.add(f"{source} was trained on {stay} of {total} test image(s). {why}.")
    return ~leave


def share_test_sets(datas: Sequence[Data]) -> None:
    """Cut the readings of each data set down to the test images that all of them have kept."""
    for origin in dict.fromkeys(data.origin for data in datas):
        _share_test_set([data for data in datas if data.origin == origin])


def _share_test_set(datas: Sequence[Data]) -> None:
    tests = [data.test for data in datas if data.test]
    if len(tests) < 2:
        return
    shared = functools.reduce(np.intersect1d, [test.checksums() for test in tests])
    if not len(shared):
        datas[0].notes.add(
            "The checkpoints have no test image in common, so each is tested on its own, and scores do not compare."
        )
        return
    for data in datas:
        if data.test and not (kept := np.isin(data.test.checksums(), shared)).all():
            data.test = data.test.take(kept)
            data.notes.add(f"All are tested on the {len(data.test)} image(s) that suit every checkpoint.")


def restore_splits(source: str, record: Sequence[Stage], data: Data, validation: bool) -> None:
    """For a caller that wants every image: put each in the split that the run `source` had it in.

    Images that the run never met stay where they are, as do those of a data set that it held nothing out of.
    """
    splits = data.splits
    if not record or not data.test:
        return
    seen = find_seen(data.test, record)
    data.trained_on = int(seen.at_all.sum())
    if data.trained_on:
        data.notes.add(f"{source} was trained on {data.trained_on} of the {len(data.test)} held-out image(s).")
    if any(split.store is not data.train.store for split in splits.values()):  # each split is an array of its own
        return

    whole = join_splits(list(splits.values()))
    part = np.repeat(list(splits), [len(split) for split in splits.values()]).astype("U5")
    checksums, own = whole.checksums(), record[-1]
    in_train, in_test = _among(checksums, own, "train"), _among(checksums, own, "val" if validation else "test")
    before = part.copy()
    if in_test.any():
        part[in_test & ~in_train & (part == "train")] = "test"
        part[in_train & ~in_test] = "train"
    part[np.flatnonzero(before == "test")[seen.with_labels]] = "train"
    if moved := np.count_nonzero(part != before):
        data.notes.add(f"Moving {moved} image(s) to the split that {source} had them in.")
        data.train, data.val, data.test = (whole.take(part == name) for name in ("train", "val", "test"))

"""What an earlier run on the same images means for today's reading: the sides that it dealt, and what it learnt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from disentangled_io import migrate
from disentangled_io.data import Stage
from disentangled_io.manifest import Manifest
from disentangled_io.own import Draw, OwnData, earlier_rows
from disentangled_io.reader import Reader


class Past(NamedTuple):
    """What a checkpoint knows of its training on a user's own data."""

    settings: dict[str, Any]
    manifest: Manifest
    record: list[Stage]

    def is_held_by(self, own: OwnData) -> bool:
        return own.holds(self.manifest, migrate.checksums_of(self.manifest, self.record))


def earlier_draws(pasts: Sequence[Past], reader: Reader) -> tuple[list[Draw], list[Draw]]:
    """The test sets that we drew for these runs, and the images that we held out for their --validation."""
    tests, validations = [], []
    for past in pasts:
        manifest = past.manifest
        split, validated = migrate.sides_of(past, manifest)
        if past.settings["label_table"] and not reader.label_table:  # it is gone, and with it the group and any split
            manifest, split = replace(manifest, group=None), np.where(split == "test", "held", split)
        if manifest.label:  # an image that had no class was never given a side
            split = np.where(manifest.factors[manifest.label] >= 0, split, "")
        held, trained = split == "held", split == "train"
        if held.any() or (validated.any() and manifest.selected):
            tests.append(Draw(manifest, held, trained))
        if (trained & validated).any():
            validations.append(Draw(manifest, trained & validated, trained & ~validated))
    return tests, validations


def converted_images(past: Past, now: Manifest) -> list[Stage]:
    """One more stage for a run's record, if files that it was trained on have other pixels today."""
    then = past.manifest
    if np.array_equal(now.checksums, then.checksums):
        return []
    stage, trained = past.record[-1], then.split == "train"
    if not then.selected:  # --limit or --validation may have left some out
        trained &= np.isin(then.checksums, stage["train"])
    rows = earlier_rows(now, then)  # −1 for a new image
    was_trained = (rows >= 0) & trained[rows]
    return [{"supervised": stage["supervised"], "knows": "pixels", "train": torch.tensor(now.checksums[was_trained])}]

"""The values that say how a data set is read, whether it is a folder, a table, an array or a named set."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from disentangled_io.base import Args, Notes

White = Mapping[str, float]  # the value of white in Pillow's deep modes: "I" for whole numbers and "F" for floats


@dataclass(frozen=True)
class Reader:
    """The fields before `cropped` are the flags of the same names."""

    dataset: str
    notes: Notes  # for what is assumed or left out
    data_dir: str = "data"
    label_table: str | None = None
    label: str | None = None
    factors: Sequence[str] | None = None
    group: str | None = None
    split: str | None = None
    partition_by: str | None = None
    subgroups: str | None = None
    validation: bool = False
    limit: int | None = None
    seed: int = 0
    exact_labels: bool = False
    minus_one_unlabelled: bool = False
    colour_bias: float | None = None
    test_colour_bias: float | None = None
    image_size: int | None = None
    eval_size: int | None = None
    skip_bad_images: bool = False
    cache_gb: float = 8.0
    workers: int = 0
    cropped: bool = False  # whether training takes random crops, which need pixels to spare
    framing: dict[str, Any] | None = None  # as in an EncoderSpec
    white: White | None = None  # likewise
    multiple: int = 1  # of pixels, for a side that no flag gives
    keep_unlabelled: bool = False  # every image is wanted and none is scored, so no class or group is refused
    every_column: bool = False  # also the columns that --factors does not name
    scores_factors: bool = False  # every factor is scored, so one that is written unclearly is refused
    few_shot: bool = False  # prefer held-out classes that training lacks
    transfer: bool = False  # know the names of the transfer data sets
    class_column: str | None = None  # the one that a run on these data took for the class
    may_draw: Callable[[], bool] | None = None  # it is asked before we draw a split
    accepted: bool = False  # a stored run was trained on these files, so they are not refused now
    listed_classes: bool = False  # of any folder imagenet100, read only the paper's classes
    validation_by_label: bool = False  # a named data set's validation images are drawn from each class of --label
    by_earliest: bool = False  # all splits are drawn by `hold_out_by_earliest`
    exact_array_copies: bool = False  # in an array, only equal images are kept on one side of the split

    @staticmethod
    def from_args(args: Args, notes: Notes, spec: Any = None, **options: Any) -> Reader:
        """With the `spec` of a trained encoder, images are read at its size, and as it was trained to see them."""
        flags, names = vars(args), [field.name for field in fields(Reader)]
        values = {name: flags[name] for name in names[: names.index("cropped")] if name in flags}
        if spec:
            values |= {"image_size": spec.image_size, "framing": spec.framing, "white": spec.white}
        if flags.get("white_point"):
            values["white"] = dict.fromkeys("IF", args.white_point)
        values["cropped"] = bool(flags.get("crop_area") or flags.get("own_augment"))
        return Reader(**values, **options, notes=notes)

    def usual_side(self, own: int) -> int:
        """The encoder's input where no flag gives it, for images whose short side is `own`."""
        return self.multiple * math.ceil(max(8, min(64, own)) / self.multiple)

"""The values that say how a data set is read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from disentangled_io.base import Args, Notes
from disentangled_io.weights import EncoderSpec

_FLAGS = (
    "dataset data_dir label_table label group exact_labels minus_one_unlabelled colour_bias test_colour_bias "
    "image_size eval_size whole_crops skip_bad_images cache_gb workers"
).split()


@dataclass(frozen=True)
class Reader:
    """The fields before `cropped` are the flags of the same names."""

    dataset: str
    notes: Notes  # for what is assumed or left out
    data_dir: str = "data"
    label_table: str | None = None
    label: str | None = None
    group: str | None = None
    exact_labels: bool = False
    minus_one_unlabelled: bool = False
    colour_bias: float | None = None
    test_colour_bias: float | None = None
    image_size: int | None = None
    eval_size: int | None = None
    whole_crops: bool = True
    skip_bad_images: bool = False
    cache_gb: float = 8.0
    workers: int = 0
    cropped: bool = False  # whether training takes random crops, which need pixels to spare
    framing: dict[str, Any] | None = None  # as in an EncoderSpec
    white: Mapping[str, float] | None = None  # likewise
    published: bool = False  # follow the papers: always a photo's centre square, and transparency always over white
    small_crops: bool = False  # take them from copies of at most 256 px
    multiple: int = 1  # of pixels, for a side that no flag gives
    keep_unlabelled: bool = False  # also read the held-out images that cannot be scored
    few_shot: bool = False  # prefer held-out classes that training lacks

    @staticmethod
    def from_args(args: Args, notes: Notes, spec: EncoderSpec | None = None, **options: Any) -> Reader:
        """With the `spec` of a trained encoder, images are read at its size, and as it was trained to see them."""
        flags = vars(args)
        values = {name: flags[name] for name in _FLAGS if name in flags}
        if spec:
            values |= {"image_size": spec.image_size, "framing": spec.framing, "white": spec.white}
        if flags.get("white_point"):
            values["white"] = dict.fromkeys("IF", args.white_point)
        values["cropped"] = bool(flags.get("crop_area") or flags.get("own_augment"))
        return Reader(**values, **options, notes=notes)

    def usual_side(self, own: int) -> int:
        """The encoder's input where no flag gives it, for images whose short side is `own`."""
        return self.multiple * math.ceil(max(8, min(64, own)) / self.multiple)

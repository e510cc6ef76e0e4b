"""The values that say how a data set is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from disentangled_io.base import Args, Notes
from disentangled_io.weights import EncoderSpec


@dataclass(frozen=True)
class Reader:
    """Most of its fields are the data flags of the same name."""

    dataset: str
    notes: Notes  # for what is assumed or left out
    data_dir: str = "data"
    label_table: str | None = None
    exact_labels: bool = False
    colour_bias: float | None = None
    test_colour_bias: float | None = None
    image_size: int | None = None
    eval_size: int | None = None
    skip_bad_images: bool = False
    cache_gb: float = 8.0
    workers: int = 0
    cropped: bool = False  # whether training takes random crops, which need pixels to spare
    framing: dict[str, Any] | None = None  # as in an EncoderSpec
    white: Mapping[str, float] | None = None  # likewise
    keep_unlabelled: bool = False  # also read the held-out images that cannot be scored

    @staticmethod
    def from_args(args: Args, notes: Notes, spec: EncoderSpec | None = None, keep_unlabelled: bool = False) -> Reader:
        """With the `spec` of a trained encoder, images are read at its size, and as it was trained to see them."""
        flags = vars(args)
        names = "dataset data_dir label_table exact_labels colour_bias test_colour_bias image_size eval_size"
        values = {name: flags[name] for name in f"{names} skip_bad_images cache_gb workers".split() if name in flags}
        if spec:
            values |= {"image_size": spec.image_size, "framing": spec.framing, "white": spec.white}
        if args.white_point:
            values["white"] = dict.fromkeys("IF", args.white_point)
        cropped = bool(flags.get("crop_area") or flags.get("own_augment"))
        return Reader(**values, notes=notes, cropped=cropped, keep_unlabelled=keep_unlabelled)

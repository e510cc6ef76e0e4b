"""What is in one item of a user's Dataset: an image, and the scalars that become its row of a table."""

from __future__ import annotations

import hashlib
import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from disentangled_io.base import UserError, listing
from disentangled_io.images import upright

_CHANNELS = (1, 3, 4)


class Item(NamedTuple):
    pixels: np.ndarray  # H×W×C
    kind: str  # the images of a kind share one scale: "float", a type of whole numbers, or Pillow's "deep" modes
    cells: dict[str, str | None]  # by heading; None for a value that is no scalar

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.pixels.shape, self.kind, self.cells)).encode())
        digest.update(self.pixels.data)
        return digest.digest()


def read_item(dataset: Any, part: str, number: int) -> Item:
    try:
        values, images = _named_values(dataset[number])
        if len(images) == 1:
            return _as_item(values.pop(images[0]), values)
    except MemoryError:
        raise
    except Exception as error:  # the user's code may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise UserError(f"item {number} of the {part} Dataset failed ({cause}). Mend it, or leave it out.") from error
    found = f"the images {listing(images)}" if images else "no image"
    raise UserError(
        f"item {number} of the {part} Dataset has {found}. Give one image, without augmentation: alone, first in a "
        "tuple, or in a dict. It is a Pillow image, or an H×W, H×W×C or C×H×W array with C of 1, 3 or 4."
    )


def _named_values(item: Any) -> tuple[dict[str, Any], list[str]]:
    """The item as a dict, and the keys of its images."""
    if isinstance(item, Mapping):
        values = {str(key): value for key, value in item.items()}
        return values, [key for key, value in values.items() if is_image(value)]
    if not isinstance(item, tuple | list):
        item = [item]
    values = dict(zip(["image", "label"], item, strict=False))
    if len(item) > 2:
        values["the rest of each tuple"] = item[2:]
    return values, ["image"] * is_image(item[0])


def _as_item(image: Any, others: dict[str, Any]) -> Item:
    pixels = pixels_of(image)
    kind = "float" if pixels.dtype.kind == "f" else pixels.dtype.str
    if isinstance(image, Image.Image) and image.mode[0] in "IF":
        kind = "deep"
    return Item(pixels, kind, {heading: _cell(value) for heading, value in others.items()})


def is_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray | Tensor):
        return isinstance(value, Image.Image)
    if value.ndim == 3:  # it must be clear whether the channels come first or last
        return (value.shape[0] in _CHANNELS) != (value.shape[2] in _CHANNELS)
    return value.ndim == 2 and min(value.shape) > 3


def pixels_of(image: Any) -> np.ndarray:
    """H×W×C. A Pillow image keeps its depth and its transparency, so that it is later read as its file would be."""
    if isinstance(image, Image.Image):
        image = upright(image)
        mode = "L" if image.mode in ("1", "L") else "RGB"
        if image.has_transparency_data:
            mode = "RGBA"
        if image.mode != mode and image.mode[0] not in "IF":
            image = image.convert(mode)
    pixels = np.atleast_3d(to_numpy(image))
    if pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    return np.ascontiguousarray(pixels)


def _cell(value: Any) -> str | None:
    if isinstance(value, np.ndarray | Tensor):
        value = to_numpy(value)
        return _cell(value.flat[0]) if value.size == 1 else None
    if isinstance(value, numbers.Number | np.bool_):
        return str(value).removesuffix(".0")
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip()
    return "" if value is None else None


def to_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:  # NumPy has none
        value = value.float()
    return value.numpy(force=True)

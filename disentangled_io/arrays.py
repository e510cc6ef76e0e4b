"""A data set in a .npz: what its keys mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from disentangled_io.base import UserError, listing, notice
from disentangled_io.labels import _decode_bytes, _encode_class, encode_factors
from disentangled_io.npz import npz_array, npz_images, open_npz
from disentangled_io.splits import Data, Split

DSPRITES_FACTORS = ("colour", "shape", "scale", "orientation", "x", "y")


def _read_arrays(path: Path, reader: type[_Npz] | None = None) -> Data:
    """A .npz with x_train, y_train, x_test and y_test, or with images and optional labels and factors."""
    with open_npz(path) as file:
        arrays = (reader or _Npz)(file, path)
        keys = _image_keys(arrays)
        stores = {part: arrays.images(key) for part, key in keys.items()}
        counts = {part: len(store) for part, store in stores.items()}
        keras = keys["train"].lower() == "x_train"
        factors, values = _array_classes(arrays, counts, keras)
        if not keras:
            more_factors, more_values = encode_factors(_array_factors(arrays, counts, taken=list(factors)))
            factors, values = factors | more_factors, values | more_values
        where = None if keras else _array_split(arrays, counts)
        arrays.remark_on_unused()

    splits, start = {}, 0
    for part, store in stores.items():
        splits[part] = Split.of(store, {name: column[start : start + len(store)] for name, column in factors.items()})
        start += len(store)
    if where is not None:
        splits = {part: splits["train"].take(where == part) for part in ("train", "val", "test")}
    return Data(splits["train"], splits.get("test"), splits.get("val"), values)


class _Npz:
    """An open .npz that finds keys in any letter case, and remembers which were asked for."""

    def __init__(self, file: Any, path: Path) -> None:
        self.file, self.path = file, path
        self.keys: list[str] = list(file.files)
        self.used: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The one key that is among `names`, as the file spells it."""
        present = [key for key in self.keys if key.lower() in names]
        if len(present) > 1:
            raise UserError(f"{self.path} has both `{present[0]}` and `{present[1]}`, which is ambiguous. Keep one.")
        self.used.update(present)
        return present[0] if present else None

    def images(self, key: str) -> np.ndarray:
        return npz_images(self.path, key)

    def rows(self, key: str, count: int) -> np.ndarray:
        """A matrix with a row per image."""
        array = npz_array(self.file, key, self.path)
        if array.ndim not in (1, 2) or len(array) != count or not array.size:
            raise UserError(f"`{key}` in {self.path} has shape {array.shape}, but there are {count} images.")
        if array.dtype.kind not in "buifSU":
            raise UserError(f"`{key}` in {self.path} holds {array.dtype}. Save it as real numbers or strings.")
        return _decode_bytes(array).reshape(count, -1)

    def labels(self, key: str, count: int) -> np.ndarray:
        array = self.rows(key, count)
        if array.shape[1] == 1:
            return array[:, 0]
        if array.dtype.kind != "U" and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():  # one-hot
            return array.argmax(1)
        raise UserError(f"`{key}` in {self.path} has several columns, which is ambiguous. Name them `factors`.")

    def classes(self, labels: Sequence[np.ndarray]) -> tuple[np.ndarray, list[str]]:
        """Class numbers and names, from the labels of the training images and then of each held-out part."""
        column = np.concatenate(_one_kind(labels, self.path))
        codes, names = _encode_class(column, np.ones(len(column), bool), f"the labels in {self.path}")
        count = len(labels[0])
        trained, held_out = set(codes[:count]), set(codes[count:]) - {-1}
        if held_out and not held_out & trained:
            raise UserError(
                f"in {self.path}, the held-out images share no label with the training images. Label them alike."
            )
        return codes, names

    def strings(self, name: str) -> list[str]:
        key = self.find(name)
        return _decode_bytes(npz_array(self.file, key, self.path)).astype(str).ravel().tolist() if key else []

    def remark_on_unused(self) -> None:
        if unused := [key for key in self.file.files if key not in self.used]:
            notice(f"Leaving out these arrays of {self.path}, whose names mean nothing here: {listing(unused)}.")


def _image_keys(arrays: _Npz) -> dict[str, str]:
    """The array of images for each of "train", "val" and "test" that has one."""
    train = arrays.find("x_train", "images", "imgs")
    if not train:
        raise UserError(f"{arrays.path} has no `images`, `imgs` or `x_train`. It has: {listing(arrays.file.files)}.")
    keys = {"train": train, "val": arrays.find("x_val"), "test": arrays.find("x_test")}
    return {part: key for part, key in keys.items() if key}


def _array_classes(
    arrays: _Npz, counts: Mapping[str, int], keras: bool
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """The factor "class" over all parts, one after another, and its names. Both are empty if there are no labels."""
    path = arrays.path
    keys = {part: arrays.find(f"y_{part}") for part in counts if keras or part != "train"}
    if not keras:
        keys = {"train": arrays.find("labels", "y_train"), **keys}
    if not keys["train"]:
        if stray := (keras and arrays.find("labels", "factors")) or next(filter(None, keys.values()), None):
            raise UserError(f"{path} has `{stray}` but no `y_train`, which is ambiguous.")
        return {}, {}
    if missing := [part for part, key in keys.items() if not key]:
        raise UserError(f"{path} has no `y_{missing[0]}` for its `x_{missing[0]}`. Add it, or remove both.")

    codes, names = arrays.classes([arrays.labels(str(key), counts[part]) for part, key in keys.items()])
    given = arrays.strings("class_names")
    if given and all(name.isdecimal() and int(name) < len(given) for name in names):
        names = [given[int(name)] for name in names]
    elif given and not set(names) <= set(given):
        notice(f"Leaving out `class_names` of {path}: the labels are not positions in it.")

    held_out, trained = set(codes[counts["train"] :]) - {-1}, set(codes[: counts["train"]])
    if unseen := [names[code] for code in sorted(held_out - trained)]:
        notice(f"Some held-out images of {path} are of classes that training lacks: {listing(unseen)}.")
    return {"class": codes}, {"class": names}


def _one_kind(labels: Sequence[np.ndarray], path: Path) -> Sequence[np.ndarray]:
    """If one part's labels are numbers and another's are text, the text is read as numbers."""
    if len({part.dtype.kind == "U" for part in labels}) == 1:
        return labels
    try:
        numbers = [
            [Decimal(str(label)) for label in part.tolist()] if part.dtype.kind != "b" else part for part in labels
        ]
        whole = all(number == int(number) for part in numbers for number in part)
        return [np.array(part, np.int64 if whole else np.float64) for part in numbers]
    except (ValueError, ArithmeticError):
        raise UserError(
            f"in {path}, some splits are labelled by number and others by name. Label them alike."
        ) from None


def _array_factors(arrays: _Npz, counts: Mapping[str, int], taken: Sequence[str]) -> dict[str, np.ndarray]:
    key = arrays.find("factors", "attributes", "latents_classes")
    if not key:
        return {}
    if len(counts) > 1:
        raise UserError(f"`{key}` in {arrays.path} covers no held-out images. Join the images, and add `split`.")
    matrix = arrays.rows(key, counts["train"])
    names = arrays.strings("factor_names")
    if not names and key.lower() == "latents_classes" and matrix.shape[1] == 6:
        names = list(DSPRITES_FACTORS)
    names = names or [f"{key.lower().removesuffix('s')}_{i}" for i in range(matrix.shape[1])]
    if not len(set(names) - set(taken)) == len(names) == matrix.shape[1]:
        raise UserError(f"`factor_names` in {arrays.path} must give each of {matrix.shape[1]} columns its own name.")
    return dict(zip(names, matrix.T, strict=True))


def _array_split(arrays: _Npz, counts: Mapping[str, int]) -> np.ndarray | None:
    """The name of each image's split, if the file says."""
    key = arrays.find("split")
    if not key:
        return None
    where = arrays.rows(key, counts["train"])[:, 0].astype(str)
    if len(counts) == 1 and set(where) == {"0", "1", "2"}:
        return np.array(["train", "val", "test"])[where.astype(int)]
    if len(counts) == 1 and set(where) <= {"train", "val", "test"}:
        return where
    raise UserError(
        f"`{key}` in {arrays.path} is ambiguous. Use 'train', 'val' and 'test', or all of 0, 1 and 2, "
        "with one array of images."
    )

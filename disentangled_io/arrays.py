"""A data set in a .npz: what its keys mean, and how its arrays are read without pickles or much memory."""

from __future__ import annotations

import errno
import math
import os
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from disentangled_io.base import FORMAT, UserError, listing
from disentangled_io.files import cached_images, cached_json, content_key, reading
from disentangled_io.images import MAX_IMAGE_SIZE, is_mask, is_white_drawing
from disentangled_io.labels import PERSON, Column, Labels, read_column
from disentangled_io.reader import Reader
from disentangled_io.splits import ALL_ROLES, CLASS_HEADINGS, Data, Split, names_splits

DSPRITES_FACTORS = ("colour", "shape", "scale", "orientation", "x", "y")


def read_arrays(path: Path, reader: Reader, kind: type[Npz] | None = None) -> Data:
    """A .npz with x_train, y_train, x_test and y_test, or with images and optional labels and factors."""
    with open_npz(path) as file:
        arrays = (kind or Npz)(file, path, reader)
        stores = arrays.stores()
        counts = {part: len(store) for part, store in stores.items()}
        by_split = bool(arrays.find(*_keys("x", "train")))
        labels = _array_classes(arrays, counts, by_split)
        for name, column in {} if by_split else _array_factors(arrays, counts, taken=list(labels.factors)).items():
            labels.add(name, arrays.column(column, name, f"the factor `{name}` in {path}"))
        where = None if by_split else _array_split(arrays, counts)
        for key, column in arrays.unused_columns(sum(counts.values())).items() if len(counts) == 1 else ():
            if PERSON.fullmatch(key) or key.lower() == (reader.group or "").lower():
                labels.add(key.lower(), arrays.column(column, key, f"`{arrays.find(key.lower())}` in {path}"))
        arrays.remark_on_unused()

    splits, start = {}, 0
    for part, store in stores.items():
        factors = {name: column[start : start + len(store)] for name, column in labels.factors.items()}
        splits[part] = replace(Split.of(store, factors), array=part)
        start += len(store)
    if where is not None:
        splits = {part: splits["train"].take(where == part) for part in ("train", "val", "test")}
    return Data(splits["train"], splits.get("test"), splits.get("val"), labels.values)


def _keys(kind: str, part: str) -> tuple[str, str]:
    """The keys of a split's images ("x") or labels ("y"), as Keras and as MedMNIST have them."""
    return f"{kind}_{part}", f"{part}_{'images' if kind == 'x' else 'labels'}"


class Npz:
    """An open .npz that finds keys in any letter case, and remembers which were asked for."""

    def __init__(self, file: Any, path: Path, reader: Reader) -> None:
        self.file, self.path, self.reader = file, path, reader
        self.keys: list[str] = list(file.files)
        self.used: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The one key that is among `names`, as the file spells it."""
        present = [key for key in self.keys if key.lower() in names]
        if len(present) > 1:
            raise UserError(f"{self.path} has both `{present[0]}` and `{present[1]}`, which is ambiguous. Keep one.")
        self.used.update(present)
        return present[0] if present else None

    def stores(self) -> dict[str, np.ndarray]:
        """The images of each of "train", "val" and "test" that has an array of them."""
        train = self.find(*_keys("x", "train"), "images", "imgs")
        if not train:
            raise UserError(f"{self.path} has no `images`, `imgs` or `x_train`. It has: {listing(self.file.files)}.")
        keys = {"train": train, "val": self.find(*_keys("x", "val")), "test": self.find(*_keys("x", "test"))}
        return {part: npz_images(self.path, key, self.reader) for part, key in keys.items() if key}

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
        raise UserError(
            f"`{key}` in {self.path} has several columns, which is ambiguous: we score one class for each image. "
            "Keep one column, or name them `factors`."
        )

    def unused_columns(self, count: int) -> dict[str, np.ndarray]:
        """The arrays not yet asked for that have a number or a string for each of `count` images."""
        columns = {}
        for key in [key for key in self.keys if key not in self.used]:
            with suppress(UserError, KeyError), _open_member(self.file, key, self.path) as (_, header):
                if header.shape in ((count,), (count, 1)):
                    columns[key] = self.rows(key, count)[:, 0]
        return columns

    def column(self, values: np.ndarray, name: str, where: str) -> Column:
        return read_column(values, name, where, self.reader)

    def strings(self, name: str) -> list[str]:
        key = self.find(name)
        return _decode_bytes(npz_array(self.file, key, self.path)).astype(str).ravel().tolist() if key else []

    def remark_on_unused(self) -> None:
        if unused := [key for key in self.file.files if key not in self.used]:
            self.reader.notes.add(
                f"Leaving out these arrays of {self.path}, whose names mean nothing here: {listing(unused)}."
            )


def _decode_bytes(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _array_classes(arrays: Npz, counts: Mapping[str, int], by_split: bool) -> Labels:
    """The factor "class" over all parts, one after another, if there are labels."""
    path = arrays.path
    keys = {part: arrays.find(*_keys("y", part)) for part in counts}
    if not by_split:
        keys["train"] = arrays.find(*CLASS_HEADINGS, "y_train")
    if not keys["train"]:
        if stray := (by_split and arrays.find("labels", "factors")) or next(filter(None, keys.values()), None):
            raise UserError(f"{path} has `{stray}` but no `y_train`, which is ambiguous.")
        return Labels()
    if missing := [part for part, key in keys.items() if not key]:
        raise UserError(f"{path} has no `y_{missing[0]}` for its `x_{missing[0]}`. Add it, or remove both.")

    parts = _one_kind([arrays.labels(str(key), counts[part]) for part, key in keys.items()], path)
    codes, names = arrays.column(np.concatenate(parts), "class", f"the labels in {path}")
    assert names is not None

    given = arrays.strings("class_names")
    if given and all(name.isdecimal() and int(name) < len(given) for name in names):
        names = [given[int(name)] for name in names]
    elif given and not set(names) <= set(given):
        arrays.reader.notes.add(f"Leaving out `class_names` of {path}: the labels are not positions in it.")
    return Labels({"class": codes}, {"class": names})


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


def _array_factors(arrays: Npz, counts: Mapping[str, int], taken: Sequence[str]) -> dict[str, np.ndarray]:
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


def _array_split(arrays: Npz, counts: Mapping[str, int]) -> np.ndarray | None:
    """The name of each image's split, if the file says."""
    columns = arrays.unused_columns(counts["train"])
    others = [key.lower() for key, column in columns.items() if names_splits(column.astype(str), key)]
    key = arrays.find("split") or arrays.find(*others)
    if not key:
        return None
    where = np.char.lower(arrays.rows(key, counts["train"])[:, 0].astype(str))
    if len(counts) == 1 and set(where) == {"0", "1", "2"}:
        return np.array(["train", "val", "test"])[where.astype(int)]
    if len(counts) == 1 and set(where) <= set(ALL_ROLES):
        return np.array([ALL_ROLES[word] for word in where])
    raise UserError(
        f"`{key}` in {arrays.path} is ambiguous. Use 'train', 'val' and 'test', or all of 0, 1 and 2, "
        "with one array of images."
    )


# ---- Reading its arrays ----------------------------------------------------------------------------------------------


@contextmanager
def open_npz(path: Path) -> Iterator[Any]:
    with reading(path), open(path, "rb") as raw:
        try:
            with np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
                yield file
        except (OSError, RuntimeError, SyntaxError, tokenize.TokenError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):  # such as a full disk under the cache
                raise
            raise ValueError(error) from error  # a damaged directory or header fails in any of these ways


def npz_array(file: Any, key: str, path: Path) -> np.ndarray:
    with _open_member(file, key, path):
        return file[key]


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype


@contextmanager
def _open_member(file: Any, key: str, path: Path) -> Iterator[tuple[IO[bytes], _Header]]:
    """An array's stream, just past its header. One that the file is too small to hold is refused unread."""
    info = file.zip.getinfo(f"{key}.npy")
    with file.zip.open(info) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        header = _Header(*(np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream))
        if header.dtype.hasobject:
            raise UserError(f"`{key}` in {path} holds pickled objects. Save it as numbers or strings.")
        declared = math.prod(header.shape) * max(1, header.dtype.itemsize)
        most = min(info.file_size, 1040 * os.path.getsize(path))  # deflate packs no tighter
        if declared > most or min(header.shape, default=0) < 0:
            raise UserError(f"{path} is damaged: `{key}` declares the shape {header.shape}, which it cannot hold.")
        yield stream, header


def npz_images(path: Path, key: str, reader: Reader, in_memory: int = 64 << 20) -> np.ndarray:
    """An image array as N×H×W×C uint8. It is read in blocks, so a large one is never whole in memory."""
    what = f"`{key}` in {path}"
    with open_npz(path) as file, _open_member(file, key, path) as (_, header):
        _check_image_array(header, what)
    large = math.prod(header.shape) > in_memory

    def look() -> dict[str, Any]:
        return _survey_array(_image_blocks(path, key), what)

    survey = cached_json(content_key([path], key, "survey", FORMAT), look) if large else look()
    low, high = survey["low"], survey["high"]
    if low < -0.001 or high > 255.001 or (header.dtype.kind == "f" and 1.001 < high < 8):
        raise UserError(f"{what} runs from {low:g} to {high:g}, which is ambiguous. Scale it to 0-1 or 0-255.")
    white = 1 if high <= 1.001 else 255
    if white == 255 and survey["dark"] > header.shape[0] / 2 and not reader.published:
        raise UserError(f"most images of {what} run from 0 to 1, and would be blank beside its {high:g}. Clip those.")
    if not (survey["masked"] or reader.published):
        raise UserError(f"{what} has a fourth band that is not plainly transparency. Keep the three that you need.")
    reader.notes.add(f"{what} is {header.dtype} from {low:g} to {high:g}. White is {white}.")

    def blocks() -> Iterator[np.ndarray]:
        return (_to_uint8(block, white, reader.published) for block in _image_blocks(path, key))

    return cached_images(content_key([path], key, reader.published), blocks) if large else np.concatenate([*blocks()])


def _check_image_array(header: _Header, what: str) -> None:
    shape = header.shape
    if header.dtype.kind not in "buif":
        raise UserError(f"{what} holds {header.dtype}. Save it as numbers.")
    grey = len(shape) == 3 and min(shape[1:]) > 3
    channels_first = len(shape) == 4 and shape[1] in (1, 3, 4)
    channels_last = len(shape) == 4 and shape[3] in (1, 3, 4)
    if channels_first and channels_last:
        raise UserError(f"{what} has shape {shape}: it is ambiguous whether channels come first or last.")
    if 0 in shape or not (grey or channels_first or channels_last):
        raise UserError(f"{what} has shape {shape}. Images must be N×H×W, N×H×W×C or N×C×H×W, with C of 1, 3 or 4.")
    if max(shape[1:]) > MAX_IMAGE_SIZE:
        raise UserError(f"{what} has shape {shape}, over the limit of {MAX_IMAGE_SIZE} pixels a side. Shrink it.")


def _image_blocks(path: Path, key: str) -> Iterator[np.ndarray]:
    """The array's values as they are, in blocks of B×H×W×C."""
    with open_npz(path) as file, _open_member(file, key, path) as (stream, (shape, fortran, dtype)):
        whole = file[key] if fortran else None  # its images are interleaved on disk
        image_bytes = math.prod(shape[1:]) * dtype.itemsize
        step = max(1, (16 << 20) // image_bytes)
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            if whole is not None:
                block = whole[start : start + count]
            else:
                block = np.frombuffer(stream.read(count * image_bytes), dtype).reshape(count, *shape[1:])
            if block.ndim == 3:
                block = block[..., None]
            yield block if block.shape[3] in (1, 3, 4) else block.transpose(0, 2, 3, 1)


def _survey_array(blocks: Iterable[np.ndarray], what: str) -> dict[str, Any]:
    """The range of the values, how many images are lit but stay within 1, and whether any fourth band is a mask."""
    low, high, dark, masked = math.inf, -math.inf, 0, True
    for block in blocks:
        peaks = block.max((1, 2, 3))
        least, most = float(block.min()), float(peaks.max())
        dark += int(np.sum((peaks > 0) & (peaks <= 1.001)))
        if not (math.isfinite(least) and math.isfinite(most)):
            raise UserError(f"{what} holds NaN or infinite pixels. Remove those images.")
        low, high = min(low, least), max(high, most)
        if block.shape[3] == 4:
            masked &= is_mask(block[..., 3], 1 if high <= 1.001 else 255)
    return {"low": low, "high": high, "dark": dark, "masked": masked}


def _to_uint8(block: np.ndarray, white: int, always_white: bool) -> np.ndarray:
    if block.dtype.kind == "f":
        block = (block.astype(np.float32) * (255 // white)).round().clip(0, 255)
    else:
        block = block.astype(np.uint8) * (255 // white)
    if block.shape[3] == 4:
        background = np.where(is_white_drawing(block) & (not always_white), 0.0, 255.0).reshape(-1, 1, 1, 1)
        colour, opacity = block[..., :3], block[..., 3:] / 255
        block = (background - (background - colour) * opacity).round()
    return block.astype(np.uint8)

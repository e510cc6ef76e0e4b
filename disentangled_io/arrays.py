"""A data set in a .npz: what is written under its keys, read without pickles or much memory."""

from __future__ import annotations

import errno
import itertools
import math
import os
import tokenize
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from disentangled_io.base import UserError, cached_images, cached_json, content_key, listing, reading
from disentangled_io.images import MAX_IMAGE_SIZE, is_mask, is_white_drawing
from disentangled_io.reader import Reader
from disentangled_io.tables import Columns

CLASS_HEADINGS = ("class", "label", "labels")
IN_MEMORY = 64 << 20  # values; an array with more goes to the cache
DSPRITES_FACTORS = ("colour", "shape", "scale", "orientation", "x", "y")
_IMAGES = {part: (f"x_{part}", f"{part}_images") for part in ("train", "val", "test")}  # Keras's keys, and MedMNIST's
_FACTOR_KEYS = ("factors", "attributes", "latents_classes")
IMAGE_KEYS = (*_IMAGES["train"], *_IMAGES["val"], *_IMAGES["test"], "images", "imgs")


def _find(file: Any, path: Path, *names: str) -> str | None:
    """The one key that is among `names` in any letter case."""
    present = [key for key in file.files if key.lower() in names]
    if len(present) > 1:
        raise UserError(f"{path} has both `{present[0]}` and `{present[1]}`, which is ambiguous. Keep one.")
    return present[0] if present else None


def read_stores(path: Path, reader: Reader) -> dict[str, np.ndarray]:
    """The images of each of "train", "val" and "test" that has an array of them."""
    with open_npz(path) as file:
        keys = {part: _find(file, path, *names) for part, names in _IMAGES.items()}
        keys["train"] = _find(file, path, *_IMAGES["train"], "images", "imgs")
        if not keys["train"]:
            raise UserError(f"{path} has no `images`, `imgs` or `x_train`. It has: {listing(file.files)}.")
    return {part: npz_images(path, key, reader) for part, key in keys.items() if key}


def has_factors(path: Path) -> bool:
    with open_npz(path) as file:
        return bool(_find(file, path, *_FACTOR_KEYS))


def read_arrays(path: Path, stores: dict[str, np.ndarray], reader: Reader) -> Columns:
    """The labels, the factors, and every other array that has a value for each image."""
    counts = {part: len(store) for part, store in stores.items()}
    source = [f"{part} {row}" for part, count in counts.items() for row in range(count)]
    columns = Columns(str(path), source, np.repeat(np.array(list(counts), "U5"), list(counts.values())))
    with open_npz(path) as file:
        used = [*IMAGE_KEYS, *_add_labels(columns, file, path, counts)]
        used += _add_factors(columns, file, path, counts)
        columns.factors = list(columns.cells)
        if not _find(file, path, "images", "imgs"):
            used += _add_parted_columns(columns, file, path, counts, used)

        unused = []
        for key in file.files:
            if key.lower() in used:
                continue
            if key not in columns.cells and (key.lower() == "split" or _is_column(file, key, path, len(source))):
                columns.cells[key] = npz_rows(file, key, path, len(source), one_column=True)[:, 0]
            else:
                unused.append(key)
    if unused:
        reader.notes.add(f"Leaving out these arrays of {path}, whose names mean nothing here: {listing(unused)}.")
    return columns


def _add_labels(columns: Columns, file: Any, path: Path, counts: dict[str, int]) -> list[str]:
    """They become the column "class". Returns the keys that it read, in lower case."""
    keys = {}
    for part in counts:
        headings = CLASS_HEADINGS if part == "train" else ()
        if key := _find(file, path, f"y_{part}", f"{part}_labels", *headings):
            keys[part] = key
    if not keys:
        return []
    if missing := [part for part in counts if part not in keys]:
        raise UserError(f"{path} has labels, but no `y_{missing[0]}` for its {missing[0]} images. Add it.")
    labels = [_labels(npz_rows(file, key, path, counts[part]), key, path) for part, key in keys.items()]
    columns.cells["class"] = _joined(labels, path)
    columns.names = {"class": _strings(file, path, "class_names")}
    return [*map(str.lower, keys.values()), "class_names"]


def _add_factors(columns: Columns, file: Any, path: Path, counts: dict[str, int]) -> list[str]:
    """Each column of their matrix becomes one of `columns`. Returns the keys that it read, in lower case."""
    if len(counts) > 1 and (key := _find(file, path, *_FACTOR_KEYS, "split")):
        raise UserError(f"`{key}` in {path} is ambiguous beside held-out arrays. Join the images, with `split`.")
    key = _find(file, path, *_FACTOR_KEYS)
    if not key:
        return []
    matrix, kind = npz_rows(file, key, path, counts["train"]), key.lower()
    usual = [f"{kind.removesuffix('s')}_{i}" for i in range(matrix.shape[1])]
    if kind == "latents_classes" and len(usual) == len(DSPRITES_FACTORS):
        usual = list(DSPRITES_FACTORS)
    columns.cells.update(zip(factor_names(file, path, usual, taken=columns.cells), matrix.T, strict=True))
    return [kind, "factor_names"]


def _add_parted_columns(columns: Columns, file: Any, path: Path, counts: dict[str, int], used: list[str]) -> list[str]:
    """NAME_train or train_NAME, with its forms for val and test, is one column. Returns the keys that it read."""
    parted: dict[str, dict[str, Any]] = defaultdict(dict)  # heading -> part -> key
    for key, part in itertools.product(file.files, counts):
        heading = key.lower().removeprefix(f"{part}_").removesuffix(f"_{part}")
        if key.lower() not in (heading, *used) and heading not in columns.cells:
            parted[heading][part] = _find(file, path, f"{part}_{heading}", f"{heading}_{part}")

    read: list[str] = []
    for heading, keys in parted.items():
        if any(_is_column(file, key, path, counts[part]) for part, key in keys.items()):
            parts = [npz_rows(file, keys[part], path, counts[part], one_column=True) for part in counts if part in keys]
            column = columns.cells[heading] = _joined(parts, path)[:, 0]
            if len(keys) < len(counts):  # it is blank in the other parts
                columns.cells[heading] = np.full(len(columns.source), "", object)
                columns.cells[heading][np.isin(columns.split, list(keys))] = column.astype(str)
            read += map(str.lower, keys.values())
    return read


def _is_column(file: Any, key: str, path: Path, count: int) -> bool:
    with suppress(UserError, KeyError):
        return bool(npz_rows(file, key, path, count, one_column=True).size)
    return False


def npz_rows(file: Any, key: str, path: Path, count: int | None = None, one_column: bool = False) -> np.ndarray:
    """A matrix with a row per sample. There must be `count` of those, if it is given."""
    with _open_member(file, key, path) as (_, shape, _, dtype):
        is_matrix = len(shape) in (1, 2) and 0 not in shape
        if not is_matrix or count not in (None, shape[0]) or (one_column and math.prod(shape[1:]) > 1):
            rows = "it needs a row for each sample" if count is None else f"there are {count} images"
            raise UserError(f"`{key}` in {path} has shape {shape}, but {rows}.")
        if dtype.kind not in "buifSU":
            raise UserError(f"`{key}` in {path} holds {dtype}. Save it as real numbers or strings.")
    return _text(file[key]).reshape(shape[0], -1)


def factor_names(file: Any, path: Path, usual: Sequence[str], taken: Collection[str] = ()) -> Sequence[str]:
    """Those that the file gives its columns, or else the `usual` ones."""
    names = _strings(file, path, "factor_names") or usual
    if not len(set(names) - set(taken)) == len(names) == len(usual):
        raise UserError(f"`factor_names` in {path} must give each of {len(usual)} columns its own name.")
    return names


def _strings(file: Any, path: Path, name: str) -> list[str]:
    key = _find(file, path, name)
    return _text(npz_array(file, key, path)).astype(str).ravel().tolist() if key else []


def _text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _labels(matrix: np.ndarray, key: Any, path: Path) -> np.ndarray:
    if matrix.shape[1] == 1:
        return matrix[:, 0]
    if matrix.dtype.kind != "U" and np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all():  # one-hot
        return matrix.argmax(1)
    raise UserError(f"`{key}` in {path} has several columns, which is ambiguous. Keep one, or name them `factors`.")


def _joined(labels: Sequence[np.ndarray], path: Path) -> np.ndarray:
    """If one part's labels are numbers and another's are text, the text is read as numbers."""
    if len({part.dtype.kind == "U" for part in labels}) == 1:
        return np.concatenate(labels)
    for kind in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return np.concatenate([part.astype(kind) if part.dtype.kind == "U" else part for part in labels])
    raise UserError(f"in {path}, some splits are labelled by number and others by name. Label them alike.")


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


@contextmanager
def _open_member(file: Any, key: str, path: Path) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    """An array's stream, past its header, with its shape, order and type. One too large for the file is refused."""
    info = file.zip.getinfo(f"{key}.npy")
    with file.zip.open(info) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        if dtype.hasobject:
            raise UserError(f"`{key}` in {path} holds pickled objects. Save it as numbers or strings.")
        declared = math.prod(shape) * max(1, dtype.itemsize)
        most = min(info.file_size, 1040 * os.path.getsize(path))  # deflate packs no tighter
        if declared > most or min(shape, default=0) < 0:
            raise UserError(f"{path} is damaged: `{key}` declares the shape {shape}, which it cannot hold.")
        yield stream, shape, fortran, dtype


def npz_images(path: Path, key: str, reader: Reader) -> np.ndarray:
    """An image array as N×H×W×C uint8. It is read in blocks, so a large one is never whole in memory."""
    what = f"`{key}` in {path}"
    with open_npz(path) as file, _open_member(file, key, path) as (_, shape, _, dtype):
        _check_image_array(shape, dtype, what)
    large = math.prod(shape) > IN_MEMORY

    def survey() -> list[Any]:
        return _survey(_image_blocks(path, key), what)

    low, high, dark, masked = cached_json(content_key([path], key, "range"), survey) if large else survey()
    if low < -0.001 or high > 255.001 or (dtype.kind == "f" and 1.001 < high < 8):
        raise UserError(f"{what} runs from {low:g} to {high:g}, which is ambiguous. Scale it to 0-1 or 0-255.")
    white = 1 if high <= 1.001 else 255
    if white == 255 and dark > shape[0] / 2 and not reader.accepted:
        raise UserError(f"most images of {what} run from 0 to 1, and would be blank beside its {high:g}. Clip those.")
    if not (masked or reader.accepted):
        raise UserError(f"{what} has a fourth band that is not plainly transparency. Keep the three that you need.")
    reader.notes.add(f"{what} is {dtype} from {low:g} to {high:g}. White is {white}.")
    blocks = (_to_uint8(block, white) for block in _image_blocks(path, key))
    return cached_images(content_key([path], key), lambda _: blocks) if large else np.concatenate([*blocks])


def _check_image_array(shape: tuple[int, ...], dtype: np.dtype, what: str) -> None:
    if dtype.kind not in "buif":
        raise UserError(f"{what} holds {dtype}. Save it as numbers.")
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
    with open_npz(path) as file, _open_member(file, key, path) as (stream, shape, fortran, dtype):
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


def _survey(blocks: Iterator[np.ndarray], what: str) -> list[Any]:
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
    return [low, high, dark, masked]


def _to_uint8(block: np.ndarray, white: int) -> np.ndarray:
    if block.dtype.kind == "f":
        block = (block.astype(np.float32) * (255 // white)).round().clip(0, 255)
    else:
        block = block.astype(np.uint8) * (255 // white)
    if block.shape[3] == 4:
        background = np.where(is_white_drawing(block), 0.0, 255.0).reshape(-1, 1, 1, 1)
        colour, opacity = block[..., :3], block[..., 3:] / 255
        block = (background - (background - colour) * opacity).round()
    return block.astype(np.uint8)

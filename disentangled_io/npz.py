"""Reading a .npz safely: no pickles, no more memory than a block, and pixels of any usual range."""

from __future__ import annotations

import errno
import math
import os
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from disentangled_io.base import UserError, notice
from disentangled_io.files import _cached_json, _content_key, cached_images, reading
from disentangled_io.images import MAX_IMAGE_SIZE, _is_mask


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


def npz_images(path: Path, key: str, in_memory: int = 64 << 20, any_fourth_band: bool = False) -> np.ndarray:
    """An image array as N×H×W×C uint8. It is read in blocks, so a large one is never whole in memory."""
    what = f"`{key}` in {path}"
    with open_npz(path) as file, _open_member(file, key, path) as (_, header):
        _check_image_array(header, what)
    large = math.prod(header.shape) > in_memory

    def look() -> dict[str, Any]:
        return _survey_array(_image_blocks(path, key), what)

    survey = _cached_json(_content_key([path], key, "survey"), look) if large else look()
    low, high = survey["low"], survey["high"]
    if low < -0.001 or high > 255.001 or (header.dtype.kind == "f" and 1.001 < high < 8):
        raise UserError(f"{what} runs from {low:g} to {high:g}, which is ambiguous. Scale it to 0-1 or 0-255.")
    white = 1 if high <= 1.001 else 255
    if not (survey["masked"] or any_fourth_band):
        raise UserError(f"{what} has a fourth band that is not plainly transparency. Keep the three that you need.")
    notice(f"{what} is {header.dtype} from {low:g} to {high:g}. White is {white}.")

    def blocks() -> Iterator[np.ndarray]:
        return (_to_uint8(block, white) for block in _image_blocks(path, key))

    return cached_images(_content_key([path], key), blocks) if large else np.concatenate(list(blocks()))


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
    """The range of the values, and whether a fourth band, if there is one, is a mask."""
    low, high, masked = math.inf, -math.inf, True
    for block in blocks:
        least, most = float(block.min()), float(block.max())
        if not (math.isfinite(least) and math.isfinite(most)):
            raise UserError(f"{what} holds NaN or infinite pixels. Remove those images.")
        low, high = min(low, least), max(high, most)
        if block.shape[3] == 4:
            masked &= _is_mask(block[..., 3], 1 if high <= 1.001 else 255)
    return {"low": low, "high": high, "masked": masked}


def _to_uint8(block: np.ndarray, white: int) -> np.ndarray:
    if block.dtype.kind == "f":
        block = (block.astype(np.float32) * (255 // white)).round().clip(0, 255)
    else:
        block = block.astype(np.uint8) * (255 // white)
    if block.shape[3] == 4:  # lay it over white
        colour, opacity = block[..., :3], block[..., 3:] / 255
        block = (255 - (255.0 - colour) * opacity).round()
    return block.astype(np.uint8)

"""Arrays and Datasets are copied to the cache, once. From there they are read, resumed and scored as files are.

A Dataset becomes a .npz if its images are small and alike, and otherwise a folder of lossless files. Either has the
same table beside it. One pass over the Dataset finds its copy, and a second writes that if the cache lacks it.
"""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from disentangled_io.arrays import CLASS_HEADINGS, IMAGE_KEYS
from disentangled_io.base import Notes, UserError, bar, cached, fingerprint, listing, write_text
from disentangled_io.commands import names_a_file
from disentangled_io.encoders import call_own
from disentangled_io.folders import ALL_ROLES
from disentangled_io.images import to_rgb, white_point
from disentangled_io.items import Item, is_image, pixels_of, read_item, to_numpy
from disentangled_io.tables import Columns

SMALL = 128  # pixels a side
READ_TWICE = 32  # items of each Dataset
TABLE = ".columns.json"  # the table's name is the copy's, and then this


def as_paths(value: Any, cache_gb: float) -> list[str]:
    """For a flag that takes several data sets. A list of items is one."""
    if not (isinstance(value, list | tuple) and value) or _is_item(value[0]):
        value = [value]
    return [as_path(each, cache_gb) for each in value]


def as_path(value: Any, cache_gb: float) -> str:
    """What --dataset or --codes was given, as a name or a path to read."""
    if names_a_file(value):
        value = call_own("--dataset", value)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | Tensor):
        value = {"images": value}
    if not isinstance(value, Mapping):
        value = {"train": value}
    if _holds_arrays(value):
        return _copy_arrays(value)

    parts = {ALL_ROLES.get(str(key).lower(), ""): dataset for key, dataset in value.items()}
    if "train" not in parts or "" in parts or len(parts) < len(value):
        raise UserError(
            f"this dict has the keys {listing(list(value))}. Put Datasets under train, val and test, or an array "
            "under `images`, `x_train` or, for codes, `train_codes`."
        )
    return _Copy({part: parts[part] for part in ("train", "val", "test") if part in parts}, cache_gb).path()


def _is_item(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(is_image, value.values())) and not _holds_arrays(value)
    if isinstance(value, list | tuple):
        return any(map(is_image, value[:1]))
    return is_image(value)


# ---- Arrays ----------------------------------------------------------------------------------------------------------


def _holds_arrays(value: Mapping[Any, Any]) -> bool:
    return any(str(key).lower() in (*IMAGE_KEYS, "train_codes") for key in value)


def _copy_arrays(given: Mapping[Any, Any]) -> str:
    arrays: dict[str, Any] = {str(key): _as_array(key, each) for key, each in given.items()}
    content = [(key, each.shape, each.dtype, hashlib.sha256(each).digest()) for key, each in arrays.items()]
    return str(cached(fingerprint([], content), lambda entry: np.savez(entry / "arrays.npz", **arrays)) / "arrays.npz")


def _as_array(key: Any, value: Any) -> np.ndarray:
    with suppress(ValueError, TypeError, RuntimeError):
        if str(key).lower() in IMAGE_KEYS and isinstance(next(iter(value), None), Image.Image):
            value = [pixels_of(image) for image in value]
            if len({pixels.shape[2] for pixels in value}) > 1:
                value = [np.asarray(to_rgb(_picture(pixels), None)) for pixels in value]
        array = to_numpy(value)
        if array.dtype == object:  # pandas keeps strings so
            array = np.array(array.tolist())
        if array.dtype.kind in "buifSU":
            return np.ascontiguousarray(array)
    raise UserError(f"the value of {key!r} is no array of numbers or of strings, with rows of one shape.")


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


# ---- Datasets --------------------------------------------------------------------------------------------------------


class _Copy:
    """The copy of a Dataset for each of "train", "val" and "test". Making this object takes the first pass."""

    def __init__(self, parts: dict[str, Any], cache_gb: float) -> None:
        self.parts = parts
        self.digests: dict[str, list[bytes]] = defaultdict(list)  # of each part's items
        self.peaks: dict[str, list[float]] = defaultdict(list)  # the highest value of each image, by its kind
        self.shapes: set[tuple[int, ...]] = set()
        self.files: list[str] = []  # the images' names, if the copy is a folder
        self.rows: list[dict[str, str | None]] = []
        self.names: dict[str, list[str]] = {}  # of each column's numbered classes

        size = sum(_try_out(dataset, part) for part, dataset in parts.items()) / 1e9
        if size > cache_gb:
            raise UserError(
                f"a copy of this Dataset would take {size:.2g} GB of the cache, and --cache-gb is {cache_gb:g}. "
                "Pass the folder of its images instead, or raise that flag."
            )
        for part in parts:
            self._survey(part)
        self.whites = {kind: _white(kind, np.array(peaks)) for kind, peaks in self.peaks.items()}

    def _items(self, part: str, label: str) -> Iterator[tuple[int, Item]]:
        for number in bar(range(len(self.parts[part])), label):
            yield number, read_item(self.parts[part], part, number)

    def _survey(self, part: str) -> None:
        spellings = self._join_classes(self.parts[part])
        for number, item in self._items(part, "reading the Dataset"):
            low, high = float(item.pixels.min()), float(item.pixels.max())
            if not np.isfinite(low + high):
                raise UserError(f"item {number} of the {part} Dataset has NaN or infinite pixels. Leave it out.")
            if low < -0.001:
                raise _normalised(f"item {number} of the {part} Dataset runs from {low:.3g} to {high:.3g}")
            self.digests[part].append(item.digest())
            self.peaks[item.kind].append(high)
            self.shapes.add(item.pixels.shape)
            # A plain TIFF is far quicker than a PNG, but the reader is wary of its fourth band.
            suffix = "png" if item.pixels.shape[2] == 4 else "tif"
            self.files.append(f"{part}/{number:08}.{suffix}")
            self.rows.append({heading: spellings.get((heading, cell), cell) for heading, cell in item.cells.items()})

    def _join_classes(self, dataset: Any) -> dict[tuple[str, str | None], str]:
        """The cells to write for its numbers. An ImageFolder that lacks a class numbers the others differently."""
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        spellings: dict[tuple[str, str | None], str] = {}
        for heading, own in _class_names(dataset).items():
            names = self.names.setdefault(heading, own)
            if own != names:
                names += [name for name in own if name not in names]
                spellings |= {(heading, str(number)): str(names.index(name)) for number, name in enumerate(own)}
            if hasattr(dataset, "features"):
                spellings[heading, "-1"] = ""  # a ClassLabel's mark for no label
        return spellings

    def path(self) -> str:
        height, width, channels = max(self.shapes)
        is_small = all(shape[:2] == (height, width) for shape in self.shapes) and max(height, width) <= SMALL
        is_npz = is_small and min(height, width) > 4 and channels < 4 and max(self.whites.values()) <= 255
        name = "dataset.npz" if is_npz else "dataset"

        def write(entry: Path) -> None:
            write_text(entry / f"{name}{TABLE}", json.dumps(self._table(is_npz)))
            if is_npz:
                self._write_npz(entry / name, (height, width, channels))
            else:
                self._write_files(entry / name)

        return str(cached(fingerprint([], dict(self.digests), self.names), write) / name)

    def _table(self, is_npz: bool) -> dict[str, Any]:
        table: dict[str, Any] = dict(source=self.files, split=[], cells={}, names=self.names, left_out=[])
        rows = []
        for part, digests in self.digests.items():
            rows += [f"{part} {number}" for number in range(len(digests))]
            table["split"] += [part] * len(digests)
        if is_npz:
            table["source"] = rows
        for heading in dict.fromkeys(heading for row in self.rows for heading in row):
            column = [row.get(heading, "") for row in self.rows]
            if None in column:
                table["left_out"].append(heading)
            else:
                table["cells"][heading] = column
        return table

    def _images(self, part: str) -> Iterator[np.ndarray]:
        """The second pass. Images get 8 bits, but for deep grey ones, which keep their values."""
        for number, item in self._items(part, "copying the Dataset"):
            if item.digest() != self.digests[part][number]:
                raise _random(part, number)
            pixels, white = item.pixels, self.whites[item.kind]
            if white > 255 and pixels.shape[2] == 1:
                pixels = pixels.astype(np.float32 if pixels.dtype.kind == "f" else np.int32)
            elif white != 255 or pixels.dtype != np.uint8:
                pixels = (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
            yield pixels

    def _write_npz(self, path: Path, shape: tuple[int, ...]) -> None:
        """As np.savez would, but an image at a time."""
        with zipfile.ZipFile(path, "w") as archive:
            for part, digests in self.digests.items():
                with archive.open(f"x_{part}.npy", "w", force_zip64=True) as file:
                    header = {"descr": "|u1", "fortran_order": False, "shape": (len(digests), *shape)}
                    np.lib.format.write_array_header_1_0(file, header)
                    for pixels in self._images(part):
                        file.write(pixels.repeat(shape[2] // pixels.shape[2], axis=2).data)

    def _write_files(self, folder: Path) -> None:
        names = iter(self.files)
        for part in self.digests:
            (folder / part).mkdir(parents=True)
            for pixels in self._images(part):
                _picture(pixels).save(folder / next(names), compress_level=1)


def _try_out(dataset: Any, part: str) -> float:
    """Refuse what is no Dataset of fixed items. Returns about how many bytes its copy will take."""
    if isinstance(dataset, DataLoader):
        raise UserError("this is a DataLoader, and we make the batches ourselves. Pass its `dataset`.")
    if isinstance(dataset, IterableDataset | str) or not isinstance(dataset, Sized):
        raise UserError(
            f"a Dataset needs a length and numbered items, and a stream or a {type(dataset).__name__} has not both. "
            "Pass a map-style Dataset, or a list of the items."
        )
    if len(dataset) == 0:
        raise UserError(f"the {part} Dataset is empty. Give it items, or leave it out.")

    sizes = []
    for number in np.linspace(0, len(dataset) - 1, READ_TWICE, dtype=int).tolist():
        item = read_item(dataset, part, number)
        if item.digest() != read_item(dataset, part, number).digest():
            raise _random(part, number)
        is_deep = item.kind == "deep" or item.pixels.max() > 256
        sizes.append(item.pixels.size * (4 if is_deep else 1))
    return float(np.mean(sizes)) * len(dataset)


def _class_names(dataset: Any) -> dict[str, list[str]]:
    """By heading, from Hugging Face's ClassLabels, or from torchvision's `classes` unless the labels are changed."""
    features, classes = getattr(dataset, "features", None), getattr(dataset, "classes", None)
    if isinstance(features, Mapping):
        return {heading: list(kind.names) for heading, kind in features.items() if hasattr(kind, "names")}
    if not isinstance(classes, list | tuple | np.ndarray) or getattr(dataset, "target_transform", None):
        return {}
    return {heading: list(map(str, classes)) for heading in CLASS_HEADINGS}


def _white(kind: str, peaks: np.ndarray) -> float:
    """The value of white in all images of a kind. It is over 255 for deep ones."""
    high = float(peaks.max())
    if kind == "deep" or high > 255.001:
        return max(256, white_point(high))
    if high <= 1.001:
        return 1
    if kind == "float" and high < 8:
        raise _normalised(f"this Dataset's pixels reach {high:.3g}")
    if kind == "float" and np.mean((peaks > 0) & (peaks <= 1.001)) > 1 / 20:
        raise UserError(f"many images of this Dataset run from 0 to 1, and others to {high:g}. Give them one scale.")
    return 255


def _random(part: str, number: int) -> UserError:
    return UserError(
        f"the {part} Dataset is random: item {number} changed when it was read again. Pass it without its "
        "augmentation, since the trainers make their own views."
    )


def _normalised(found: str) -> UserError:
    return UserError(f"{found}, as if normalised. Give values of 0-1 or 0-255: the encoder does Normalize's work.")


def read_columns(table_path: Path, notes: Notes) -> Columns:
    """What the table beside a Dataset's copy says. A column with a value of its own for each item is an identifier."""
    table = json.loads(table_path.read_bytes())
    if table["left_out"]:
        notes.add(f"Leaving out what is no single number or text in the Dataset's items: {listing(table['left_out'])}.")
    columns = Columns("the Dataset", table["source"], np.array(table["split"], "U5"), names=table["names"])
    columns.cells = {heading: np.array(cells, object) for heading, cells in table["cells"].items()}
    columns.listed, columns.leading = np.ones(len(columns.source), bool), list(columns.cells)
    return columns

"""All that older releases need. The other files, and the scripts, know only today's format.

To change what is stored, raise FORMAT and teach `upgrade` the difference. tests/reference/format_N holds each
release's runs, which the tests open and resume.
"""

from __future__ import annotations

import csv
import hashlib
import math
import os
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from disentangled_io.arrays import Npz, read_arrays
from disentangled_io.base import FORMAT, Args, Notes, UserError
from disentangled_io.datasets import DATASETS, is_published, read_dataset
from disentangled_io.files import checksum64, reading
from disentangled_io.folders import (
    Classes,
    class_folders,
    find_parts,
    flatten,
    folder_labels,
    load_labelled,
    load_parts,
    relative_names,
    split_folders,
    unwrap,
    visible,
)
from disentangled_io.images import IMAGE_SUFFIXES, Framing, ImageFiles, open_image, why_unreadable
from disentangled_io.labels import Column, Labels, too_varied_for_classes
from disentangled_io.outputs import FREE_SETTINGS
from disentangled_io.own_code import names_a_file
from disentangled_io.reader import Reader
from disentangled_io.seen import Stage, byte_checksums, stage_of
from disentangled_io.selection import choose_factors, choose_held_out, cut_down, strata
from disentangled_io.splits import ROLES, Data, Split, digest_sample, digest_splits
from disentangled_io.tables import Table, find_one_hot, one_hot_classes, read_table, take_splits, without_thousands
from disentangled_io.weights import checkpoint_path

# ---- Checkpoints -----------------------------------------------------------------------------------------------------

# The settings that came after format 1, with the values that do what was done before.
_VIEWS = dict(colours=None, stem_padding=None, own_augment=None, view_scale=1.0)
_ADDED: dict[str, dict[str, Any]] = {
    "simclr_ipirm": dict(
        _VIEWS,
        penalty_temperature=None,
        separate_views=False,
        bn_groups=1,
        max_ratio=2.0,
        drop_last=False,
        optimizer="adam",
    ),
    "moco_ipirm": dict(_VIEWS, penalty_temperature=None, sync_batchnorm=False, max_ratio=2.0),
    "simsiam_ipirm": dict(_VIEWS, max_ratio=2.0),
    "kway_ipirm": dict(_VIEWS, lambda_change=0.0, optimizer="adam"),
    "supervised": dict(_VIEWS, optimizer="adam"),
    "mix": dict(lambda_adversarial=1.0),
}
_ADDED_TO_ALL = dict(
    data_format=1,
    whole_crops=False,
    sync_batchnorm=True,
    knn_temperature=0.1,
    init_from=None,
    label_table=None,
    white_point=None,
    exact_labels=False,
    minus_one_unlabelled=False,
    group=None,
    code=None,
)


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any release, with the keys that today's have. "format" still says which release wrote it."""
    if "settings" not in saved:
        return saved
    settings = _ADDED_TO_ALL | _ADDED.get(saved["settings"]["script"], {}) | saved["settings"]
    if "crop_area" not in settings:  # the autoencoders were given flags that they never had
        settings = {name: value for name, value in settings.items() if name not in _VIEWS}
    if settings.get("own_augment"):
        settings["view_scale"] = None
    white = settings["white_point"]  # before format 3, only this flag recorded it
    spec = {"white": dict.fromkeys("IF", white) if white else None, **saved["encoder_spec"]}
    if "sides" in saved.get("state", {}) and saved["state"]["partitions"]:
        saved["state"].setdefault("firmness", torch.full(saved["state"]["sides"].shape, math.nan))
    record = [{"knows": "bytes", **stage} for stage in saved.get("images", [])]
    lacking: dict[str, Any] = {"untrained": {}, "dataset": None, "origin": {}, "digest": saved.get("data")}
    return {**lacking, **saved, "settings": settings, "encoder_spec": spec, "images": record}


def kept_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for resuming a run. One that began in an older release keeps its own, since ours may have changed.

    The user's code is not among them: only a flag gets a file imported.
    """
    if settings["data_format"] == FORMAT:
        return {}
    free = (FREE_SETTINGS - {"sync_batchnorm"}) | {"image_size"}  # the data settle that one, as they did then
    return {name: value for name, value in settings.items() if name not in free and not names_a_file(value)}


# ---- Data, as they were read then ------------------------------------------------------------------------------------


_NUMBER_THEN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")


def load_as_then(saved: Mapping[str, Any], args: Args, reader: Reader) -> Data:
    """The data as read by the release that the run `saved` began in. If they are its data, `stored_digest` is set."""
    began, path = saved["settings"]["data_format"], Path(args.dataset).expanduser()
    reader = replace(reader, published=True, small_crops=True, white=reader.white or saved["encoder_spec"]["white"])
    if args.dataset.lower() in DATASETS or not path.exists():
        data = read_dataset(reader)
    elif path.is_file():
        data = read_arrays(path, reader, _NpzInFormat1 if began == 1 else _NpzThen)
    else:
        data = _folder_then(path, began, reader)
    data = replace(data, notes=reader.notes, published=is_published(args.dataset))
    before_holding_out = _digest_in_format_2(data) if began < 3 and saved["format"] in (2, 3) else ""

    factors = choose_factors(data, args.dataset, args.factors, args.label)
    test_by, val_by = ("class" if "class" in factors else None, data.label) if began < 3 else strata(data)
    if began == 3 and data.label and args.dataset.lower() not in DATASETS:
        for split in data.splits.values():  # no held-out image had a label that training lacks
            labels = split.factors[data.label]
            split.factors[data.label] = np.where(np.isin(labels, data.train.factors[data.label]), labels, -1)
    choose_held_out(data, test_by, val_by, args.validation, reader.keep_unlabelled, together=False)
    cut_down(data, factors, args.limit, args.seed)

    for train in (data.train, data.labelled or data.train):  # a supervised run trains on the labelled images alone
        trained = replace(data, train=train)
        if saved["format"] == 1:
            same = saved["data"] in (digest_sample(train), _digest_in_format_1(train, reader))
        elif before_holding_out:
            same = saved["digest"] == before_holding_out and (
                bool(train.files) or saved["data"] == digest_sample(train)
            )
        else:
            same = saved["digest"] == digest_splits(
                trained, byte_checksums if saved["format"] == 3 else Split.checksums
            )
        if same:
            data.stored_digest = saved["digest"]
    return data


def _folder_then(root: Path, began: int, reader: Reader) -> Data:
    folder, top = unwrap(root, ())
    parts = (
        _parts_in_format_1(root) if began == 1 else find_parts(folder, top, split_folders(folder, top), reader.notes)
    )
    spelling = {name.casefold(): name for name in sorted(parts["train"])} | {name: name for name in parts["train"]}
    if began == 1 and not any(name and name.casefold() in spelling for name in parts.get("val", ())):
        parts.pop("val", None)
    paths, part_of, folders = flatten(root, parts)
    if reader.label_table:
        path = Path(reader.label_table).expanduser()
        with reading(path):
            numbered = re.match(rb'(\xef\xbb\xbf)?"?(Unnamed: [\d.]+)?"?[,;\t]', path.read_bytes())
        table = read_table(path, relative_names(paths, root), reader.notes, None if numbered and began == 3 else 0)
        part_of = take_splits(table, next((name for name in table.columns if name.lower() == "split"), None), part_of)
        labels = _table_then(table, began, reader.exact_labels)
    else:
        labels = folder_labels([spelling.get(name) or spelling.get(name.casefold(), name) for name in folders])
    if reader.label_table and began == 2:
        return load_parts(root, paths, np.array(part_of), labels, reader)

    if "class" in labels.factors:  # the classes were those of the training images
        codes, names = labels.factors["class"], labels.values["class"]
        trained = np.setdiff1d(codes[np.array(part_of) == "train"], [-1])
        renumbered = np.where(np.isin(codes, trained), np.searchsorted(trained, codes), -1)
        labels.add("class", (renumbered, [names[code] for code in trained]))
    data = replace(load_labelled(root, paths, part_of, labels, reader), by_name=began > 1)
    for part, split in data.splits.items() if began == 1 and reader.skip_bad_images else ():
        setattr(data, part, split.take(np.array([_readable_in_format_1(root / name) for name in split.names()])))
    return data


def _table_then(table: Table, began: int, exact: bool) -> Labels:
    """Format 2 took the first column for the class, and read numbers as floats."""
    headings = {heading.lower(): heading for heading in table.columns} if began == 3 else {}
    first = headings.get("class") or next(iter(table.columns), "")
    one_hot = find_one_hot(table.columns) if began == 3 and "class" not in headings else []
    labels = Labels(aliases={} if one_hot else {first.lower(): "class"}, spare=[name.lower() for name in one_hot])
    if one_hot:
        labels.add("class", one_hot_classes(table, one_hot))
    for heading in sorted(table.columns, key=lambda heading: heading != first):
        name, cells = "class" if heading == first and not one_hot else heading.lower(), table.columns[heading]
        if began == 2 and all(_NUMBER_THEN.fullmatch(cell) for cell in cells if cell):
            numbers = np.array([float(cell.replace(",", ".") or 0) for cell in cells])
            labels.add(name, _array_then(numbers, np.array(cells) != "", name == "class"))
        else:
            labels.add(name, _cells_then(cells if exact else without_thousands(cells), name == "class", exact))
    return labels


def _cells_then(cells: Sequence[str], is_class: bool, exact: bool) -> Column:
    """Spellings of one number were merged, as were those that differ in case, and only an empty cell was unknown."""
    filled = [cell for cell in cells if cell]
    meaning: dict[str, Any] = {cell: cell if exact else cell.casefold() for cell, _ in Counter(filled).most_common()}
    if all(map(_NUMBER_THEN.fullmatch, meaning)) and not (exact and is_class):
        numbers = {cell: Decimal(cell.replace(",", ".")) for cell in meaning}
        distinct = set(numbers.values())
        if any(n != n.to_integral_value() for n in distinct) and too_varied_for_classes(len(distinct), len(filled)):
            return np.array([float(numbers.get(cell, math.nan)) for cell in cells]), None
        unlabelled = -1 if is_class and _minus_1_was_unlabelled(distinct) else None
        meaning = meaning if exact else {cell: number for cell, number in numbers.items() if number != unlabelled}
    spelling = {value: cell for cell, value in reversed(meaning.items())}  # the commonest
    code = {value: number for number, value in enumerate(sorted(spelling))}
    return np.array([code.get(meaning.get(cell), -1) for cell in cells], np.int64), [spelling[value] for value in code]


def _array_then(values: np.ndarray, known: np.ndarray, is_class: bool) -> Column:
    """Only floats could be a measurement, and text was never a number."""
    if is_class and values.dtype.kind in "if" and _minus_1_was_unlabelled(set(np.unique(values[known]))):
        known = known & (values != -1)
    given = values[known]
    if given.dtype.kind == "f" and (given == given.round()).all() and (np.abs(given) < 1e15).all():
        given = given.astype(np.int64)
    distinct, codes = np.unique(given, return_inverse=True)
    if given.dtype.kind == "f" and too_varied_for_classes(len(distinct), len(given)) and not is_class:
        return np.where(known, values.astype(np.float64), math.nan), None
    factor = np.full(len(values), -1)
    factor[known] = codes
    return factor, [str(value) for value in distinct]


def _minus_1_was_unlabelled(classes: set[Any]) -> bool:
    return min(classes, default=0) == -1 and classes != {-1, 1}


class _NpzThen(Npz):
    """It knew fewer keys, and passed over the others."""

    def __init__(self, file: Any, path: Path, reader: Reader) -> None:
        super().__init__(file, path, reader)
        known = r"[xy]_(train|val|test)|images|imgs|labels|factors|attributes|latents_classes|\w+_names|split"
        self.keys = [key for key in self.keys if re.fullmatch(known, key.lower())]

    def column(self, values: np.ndarray, name: str, where: str) -> Column:
        return _array_then(values, np.ones(len(values), bool), name == "class")


class _NpzInFormat1(_NpzThen):
    """Keys in lower case alone, held-out arrays only beside `x_train`, and −1 as a class."""

    def __init__(self, file: Any, path: Path, reader: Reader) -> None:
        super().__init__(file, path, reader)
        self.keys = [key for key in self.keys if key.islower()]
        if "x_train" not in self.keys:
            self.keys = [key for key in self.keys if not key.startswith(("x_", "y_"))]

    def column(self, values: np.ndarray, name: str, where: str) -> Column:
        return _array_then(values, np.ones(len(values), bool), is_class=False)


def _parts_in_format_1(root: Path) -> dict[str, Classes]:
    """Splits only by their exact names, and with no extra level inside them."""
    entries = [entry for entry in visible(root) if entry.is_dir() or entry.name.lower().endswith(IMAGE_SUFFIXES)]
    folders = [Path(entry) for entry in entries if entry.is_dir()]
    splits = {ROLES[folder.name.lower()]: folder for folder in folders if folder.name.lower() in ROLES}
    if "train" in splits and (len(splits) > 1 or len(folders) == 1):
        return {part: class_folders(folder) for part, folder in splits.items()}
    classes = class_folders(root)
    if classes and len(entries) == len(folders) == 1 and any(entry.is_dir() for entry in visible(folders[0])):
        return _parts_in_format_1(folders[0])
    return {"train": classes}


def _readable_in_format_1(path: Path) -> bool:
    """--skip-bad-images then left out some files that can be read now."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            ImageOps.exif_transpose(file)
            open_image(str(path))
    except Exception as error:
        why_unreadable(error)
        return False
    return True


def _digest_in_format_1(train: Split, reader: Reader) -> str:
    """It hashed 64 images, which it kept with room to crop, and whose white it took from each file alone."""
    if train.files is None:
        return ""
    size = max(reader.image_size or 64, reader.eval_size or 0)
    side = min(train.files.usual_side, max(size, min(2 * size, 256)) if reader.cropped else size)
    store = ImageFiles([os.fsdecode(path) for path in train.files.paths], side, Framing(published=True), {}, True)
    with suppress(UserError):
        return digest_sample(replace(train, store=store))
    return ""


def _digest_in_format_2(data: Data) -> str:
    """A hash of every image and factor of every split, before any were chosen or held out."""
    digest = hashlib.sha256()
    for part, split in data.splits.items():
        if part != "train" and split.files:  # held-out files without a class are read only by some scripts
            split = split.take(split.factors.get("class", np.full(len(split), -1)) >= 0)
        digest.update(f"{part} {len(split)}".encode() if split else b"")
        for values in split.factors.values():
            digest.update(values.tobytes())
        if split.files:
            files = (Path(os.fsdecode(path)).read_bytes() for path in split.files.paths[split.rows])
            digest.update(np.array([zlib.crc32(content) for content in files], np.uint32).tobytes())
        for block in () if split.files else split.blocks():
            digest.update(block.data)
    return digest.hexdigest()[:24]


# ---- Evaluating a run that began before there were records -----------------------------------------------------------


def read_for_older_run(
    source: str, saved: Mapping[str, Any], args: Args, reader: Reader, strict: bool
) -> tuple[Data | None, list[Stage]]:
    """The data to score it on, unless today's reading will do, and a record of the images that it was trained on.

    It knows its data by a path and a hash. If they have changed, it says so, or with `strict` refuses.
    """
    settings, record = saved.get("settings", {}), saved.get("images", [])
    if "data" not in saved or settings["data_format"] > 2:
        return None, record
    here = {name: getattr(args, name) for name in ("dataset", "data_dir", "workers", "cache_gb")}
    then = Args(**settings | here | {"label_table": settings["label_table"] and args.label_table})
    folder = Path(args.dataset).expanduser()
    same_place = folder.resolve() == Path(settings["dataset"]).expanduser().resolve()
    own = None
    if same_place or args.dataset.lower() not in DATASETS:  # they may have moved
        with suppress(UserError):
            own = load_as_then(saved, then, Reader.from_args(then, Notes(quiet=True)))
    unchanged = bool(own and own.stored_digest)
    supervised = settings["script"] == "supervised"

    if own and unchanged:
        parts = {"train": own.train, "val": own.test} if then.validation else own.splits
        record = record or [stage_of(parts, supervised)]
    elif same_place and not record:
        changed = f"{args.dataset} has changed since {source} was trained on it, or it had other --labels"
        if strict:
            raise UserError(f"{changed}. To score it all the same, name it with --dataset.")
        reader.notes.add(f"{changed}.")
        record = _record_from_names(checkpoint_path(source).with_name("split.csv"), folder, supervised, reader.notes)
    drew_its_own_split = settings["data_format"] == 1 and (unchanged or same_place) and not reader.label_table
    return load_as_then(saved, args, reader) if drew_its_own_split else None, record


def _record_from_names(table: Path, folder: Path, supervised: bool, notes: Notes) -> list[Stage]:
    """The training files that a run's split.csv lists, as far as they are still there."""
    if not table.exists():
        notes.add(f"There is no {table}, so some test images may have been trained on.")
        return []
    with reading(table), open(table, encoding="utf-8-sig", newline="") as file:
        paths = [folder / row["file"] for row in csv.DictReader(file) if row["split"] == "train"]
    checksums = [checksum64(hashlib.sha256(path.read_bytes())) for path in paths if path.is_file()]
    return [{"supervised": supervised, "knows": "bytes", "train": torch.tensor(checksums, dtype=torch.int64)}]

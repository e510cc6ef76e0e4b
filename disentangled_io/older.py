"""All that older releases need. The other files, and the scripts, know only today's format.

To change what is stored, raise FORMAT and teach `upgrade` the difference. tests/reference/format_N holds each
release's runs, which the tests open and resume.
"""

from __future__ import annotations

import csv
import hashlib
import math
import os
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from disentangled_io.arrays import Npz, npz_images, read_arrays
from disentangled_io.base import FORMAT, Args, Notes, UserError, listing, with_flags
from disentangled_io.datasets import DATASETS, read_dataset
from disentangled_io.decoding import usual_size
from disentangled_io.files import cached_json, fingerprint, plain_path, reading
from disentangled_io.folders import Classes, class_folders, find_parts, load_layout, load_parts, visible
from disentangled_io.images import IMAGE_SUFFIXES, ImageFiles, open_image, why_unreadable
from disentangled_io.labels import NUMBER, Labels, encode_class, encode_factors, encode_known, read_column
from disentangled_io.outputs import FREE_SETTINGS
from disentangled_io.own_code import names_a_file
from disentangled_io.reader import Reader
from disentangled_io.selection import choose_factors, choose_held_out, cut_down
from disentangled_io.splits import ROLES, Data, Split, digest_sample, digest_splits, join_splits
from disentangled_io.tables import read_table
from disentangled_io.weights import checkpoint_path

# ---- Checkpoints -----------------------------------------------------------------------------------------------------

# The settings that came after format 1, with the values that do what was done before.
_VIEWS = dict(colours=None, stem_padding=None, own_augment=None)
_ADDED: dict[str, dict[str, Any]] = {
    "simclr_ipirm": dict(
        _VIEWS, penalty_temperature=None, separate_views=False, bn_groups=1, max_ratio=2.0, drop_last=False
    ),
    "moco_ipirm": dict(_VIEWS, penalty_temperature=None, sync_batchnorm=False, max_ratio=2.0),
    "simsiam_ipirm": dict(_VIEWS, max_ratio=2.0),
    "kway_ipirm": dict(_VIEWS, lambda_change=0.0),
    "supervised": _VIEWS,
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
)


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any release, with the keys that today's have. "format" still says which release wrote it."""
    if "settings" not in saved:
        return saved
    settings = _ADDED_TO_ALL | _ADDED.get(saved["settings"]["script"], {}) | saved["settings"]
    if "crop_area" not in settings:  # the autoencoders were given flags that they never had
        settings = {name: value for name, value in settings.items() if name not in _VIEWS}
    white = settings["white_point"]  # before format 3, only this flag recorded it
    spec = {"white": dict.fromkeys("IF", white) if white else None, **saved["encoder_spec"]}
    if "sides" in saved.get("state", {}) and saved["state"]["partitions"]:
        saved["state"].setdefault("firmness", torch.full(saved["state"]["sides"].shape, math.nan))
    return {"images": [], "untrained": {}, **saved, "settings": settings, "encoder_spec": spec}


def kept_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for resuming a run. One that began in an older release keeps its own, since ours may have changed.

    The user's code is not among them: only a flag gets a file imported.
    """
    if settings["data_format"] == FORMAT:
        return {}
    free = (FREE_SETTINGS - {"sync_batchnorm"}) | {"image_size"}  # the data settle that one, as they did then
    return {name: value for name, value in settings.items() if name not in free and not names_a_file(value)}


# ---- Data, as they were read then ------------------------------------------------------------------------------------


def load_as_then(args: Args, reader: Reader) -> Data:
    """`load_data`, as the release of `args.data_format` did it."""
    path = Path(args.dataset).expanduser()
    if args.dataset.lower() in DATASETS or not path.exists():
        data = read_dataset(reader)
    elif path.is_file():
        data = read_arrays(path, reader.notes, _NpzInFormat1 if args.data_format == 1 else Npz)
    elif args.data_format == 1:
        data = _folder_in_format_1(path, reader)
    else:
        data = replace(load_layout(path, find_parts(path, reader.notes), reader, _table_in_format_2), by_name=True)
    data = replace(data, digest_then=_digest_all(data), notes=reader.notes)

    factors = choose_factors(data, args.dataset, args.factors, args.label)
    test_by = "class" if "class" in factors else None  # the strata followed --factors and --label
    choose_held_out(data, test_by, data.label, args.validation, reader.keep_unlabelled, any_class=True)
    cut_down(data, factors, args.limit, args.seed)
    return data


def _table_in_format_2(paths: list[str], names: list[str], part_of: list[str], reader: Reader) -> Data:
    """The first column names the file and the next is the class, whatever they hold. Numbers are floats."""
    table = read_table(Path(str(reader.label_table)).expanduser(), names, reader.notes, row_numbers=False)
    labels = Labels({}, {})
    for place, (heading, cells) in enumerate(table.columns.items()):
        name, where, known = heading.lower() if place else "class", table.where(heading), np.array(cells) != ""
        values: list[str] | None
        if all(NUMBER.fullmatch(cell) for cell in cells if cell):
            numbers = np.array([float(cell.replace(",", ".") or 0) for cell in cells])
            labels.factors[name], values = (
                encode_known(numbers, known) if place else encode_class(numbers, known, where)
            )
        else:
            labels.factors[name], values = read_column(cells, where, reader.notes, is_class=not place, exact=False)
        if values is not None:
            labels.values[name] = values
    part = np.array([table.splits.get(i, part) for i, part in enumerate(part_of)])
    return load_parts(paths, part, labels, None, reader)


def _folder_in_format_1(root: Path, reader: Reader) -> Data:
    parts = _parts_in_format_1(root)
    known = {name.casefold() for name in parts["train"] if name}
    if "val" in parts and not known & {name.casefold() for name in parts["val"]} and not reader.keep_unlabelled:
        reader.notes.add("Leaving out the validation images: they are in no folder of a training class.")
        del parts["val"]
    data = load_layout(root, parts, reader)
    if reader.skip_bad_images and data.train.files:
        paths = [os.fsdecode(path) for path in data.train.files.paths]
        faults = _unreadable_in_format_1(paths)
        readable = np.array([path not in faults for path in paths])
        for part, split in data.splits.items():
            setattr(data, part, split.take(readable[split.rows]))
    return data


def _parts_in_format_1(root: Path) -> dict[str, Classes]:
    """`find_parts` as it was: splits only by their exact names, and with no extra level inside them."""
    entries = [entry for entry in visible(root) if entry.is_dir() or entry.name.lower().endswith(IMAGE_SUFFIXES)]
    folders = [Path(entry) for entry in entries if entry.is_dir()]
    splits = {ROLES[folder.name.lower()]: folder for folder in folders if folder.name.lower() in ROLES}
    if "train" in splits and (len(splits) > 1 or len(folders) == 1):
        return {part: class_folders(folder) for part, folder in splits.items()}
    classes = class_folders(root)
    if classes and len(entries) == len(folders) == 1 and any(entry.is_dir() for entry in visible(folders[0])):
        return _parts_in_format_1(folders[0])
    return {"train": classes}


def _unreadable_in_format_1(paths: Sequence[str]) -> dict[str, str]:
    """Files that --skip-bad-images left out then, though they can be read now."""

    def look() -> dict[str, str]:
        faults = {}
        for path in paths:
            try:
                open_image(path)
                with Image.open(path) as file:
                    ImageOps.exif_transpose(file)
            except Exception as error:
                faults[path] = f"in format 1: {why_unreadable(error)}"
        return faults

    with warnings.catch_warnings(action="ignore"):
        return cached_json(fingerprint(paths, "format 1"), look)


class _NpzInFormat1(Npz):
    """Keys in lower case alone, held-out arrays only beside `x_train`, any fourth band, and −1 as a class."""

    def __init__(self, file: Any, path: Path, notes: Notes) -> None:
        super().__init__(file, path, notes)
        self.keys = [key for key in self.keys if key.islower()]
        if "x_train" not in self.keys:
            self.keys = [key for key in self.keys if not key.startswith(("x_", "y_"))]

    def images(self, key: str) -> np.ndarray:
        return npz_images(self.path, key, self.notes, any_fourth_band=True)

    def classes(self, labels: Sequence[np.ndarray]) -> tuple[np.ndarray, list[str]]:
        factors, values = encode_factors({"class": np.concatenate(labels)})
        if not values:
            raise UserError(f"the labels in {self.path} should be classes, but are continuous.")
        return factors["class"], values["class"]


# ---- Is this what a run was trained on? ------------------------------------------------------------------------------


def _digest_all(data: Data) -> str:
    """Format 2's hash of every image and factor of every split, before any were chosen or held out."""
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
        else:
            for start in range(0, len(split), 1024):
                digest.update(np.ascontiguousarray(split.store[split.rows[start : start + 1024]]).data)
    return digest.hexdigest()[:24]


def same_data(saved: Mapping[str, Any], data: Data, args: Args) -> bool:
    """Is `data` what the checkpoint `saved` was trained on?"""
    if saved["format"] == 1:
        return _same_data_as_format_1(saved["data"], data.train, Reader.from_args(args, data.notes))
    if not data.digest_then:
        return saved["digest"] == digest_splits(data)
    same_sample = data.train.files is not None or saved["data"] == digest_sample(data.train)
    return saved["digest"] == data.digest_then and same_sample


def _same_data_as_format_1(digest: str, train: Split, reader: Reader) -> bool:
    """Its digest covers 64 decoded images. If they now decode differently, decode them as it did."""
    if digest == digest_sample(train):
        return True
    if train.files is None:
        return False
    paths = [os.fsdecode(path) for path in train.files.paths]
    with suppress(UserError):
        if digest == digest_sample(replace(train, store=ImageFiles(paths, usual_size(paths, reader)))):
            reader.notes.add(
                "These are the run's own files, but they now decode differently: see their size and white."
            )
            return True
    return False


def _is_its_data(saved: Mapping[str, Any], args: Args) -> bool:
    """Is --dataset, wherever it now lies, what a checkpoint that began in an older format was trained on?"""
    here = {name: getattr(args, name) for name in ("dataset", "data_dir", "workers", "cache_gb")}
    then = Args(**saved["settings"] | here)
    if then.label_table:
        then.label_table = args.label_table
    try:
        data = load_as_then(then, Reader.from_args(then, Notes(quiet=True)))
    except UserError:
        return False
    either = (data.train, data.labelled or data.train)  # a supervised run trains on the labelled images alone
    return any(same_data(saved, replace(data, train=train), then) for train in either)


def load_for_stored_run(
    source: str, saved: Mapping[str, Any], args: Args, load: Callable[[Args], Data], keep_all: bool, strict: bool
) -> Data:
    """`load(args)`. A run that began in format 1 or 2 knows its data by a path and a digest, and its split by name."""
    if "data" not in saved or saved["settings"]["data_format"] == FORMAT:
        return load(args)
    trained, path = saved["settings"], checkpoint_path(source)
    same_place = Path(args.dataset).expanduser().resolve() == Path(trained["dataset"]).expanduser().resolve()
    in_format_1 = trained["data_format"] == 1
    may_have_moved = in_format_1 and args.dataset.lower() not in DATASETS
    unchanged = (same_place or may_have_moved) and _is_its_data(saved, args)
    data = load(with_flags(args, data_format=1) if in_format_1 and (unchanged or same_place) else args)
    if not same_place or (unchanged and in_format_1):
        return data

    if args.label_table != trained["label_table"]:
        data.notes.add(f"{source} was trained with other --labels, so it may have seen some of these test images.")
    elif not unchanged:
        changed = f"{args.dataset} has changed since {source} was trained on it"
        if strict:
            raise UserError(f"{changed}. To score it all the same, name it with --dataset.")
        data.notes.add(f"{changed}.")
    if not args.validation or trained["validation"]:
        _keep_test_unseen(data, path.with_name("split.csv"), keep_all)
    return data


def _keep_test_unseen(data: Data, record: Path, keep_all: bool) -> None:
    if not (data.test and data.test.files):
        return
    seen = _listed_as_training(data.test, record, data.notes)
    data.trained_on = int(seen.sum()) if record.exists() else None
    trained_on, data.test = data.test.take(seen), data.test.take(~seen)
    named = f"{len(trained_on)} test image(s) that it was trained on: {listing(trained_on.names(), 3)}."
    if trained_on and keep_all:  # the caller wants every image
        data.notes.add(f"Moving to the training set {named}")
        data.train = join_splits([data.train, trained_on])
    elif trained_on:
        data.notes.add(f"Leaving out {named}")
    if not (data.test or keep_all):
        raise UserError("every test image was trained on. Put new ones in a test folder.")


def _listed_as_training(test: Split, record: Path, notes: Notes) -> np.ndarray:
    """Which images of `test` a run's split.csv lists as training images."""
    if not record.exists():
        notes.add(f"There is no {record}, so some test images may have been trained on.")
        return np.zeros(len(test), bool)
    with reading(record), open(record, encoding="utf-8-sig", newline="") as file:
        trained = {row["file"] for row in csv.DictReader(file) if row["split"] == "train"}
    return np.array([plain_path(name) in trained for name in test.names()])

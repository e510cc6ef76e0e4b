"""All that older releases need. The other files, and the scripts, know only today's format.

To change what is stored, raise FORMAT and add the new settings' old values here. tests/reference/format_N holds each
release's names, flags and runs, which the tests open and resume.
"""

from __future__ import annotations

import argparse
import copy
import csv
import hashlib
import io
import os
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from disentangled_io.arrays import _Npz, _read_arrays
from disentangled_io.base import _READ, FORMAT, Args, UserError, listing, notice, on_main
from disentangled_io.checkpoints import EncoderSpec, checkpoint_path
from disentangled_io.datasets import DATASETS
from disentangled_io.decoding import _usual_size
from disentangled_io.files import _cached_json, _plain_path, fingerprint, reading
from disentangled_io.folders import _Classes, _find_parts, _load_layout, _load_parts, class_folders, visible
from disentangled_io.images import IMAGE_SUFFIXES, ImageFiles, _fault, open_image
from disentangled_io.labels import _NUMBER, _encode_class, _encode_known, _Labels, _read_column, encode_factors
from disentangled_io.npz import npz_images
from disentangled_io.outputs import (
    FREE_SETTINGS,
    _evaluation_folder,
    _flag,
    _make_folder,
    _numbered_folder,
    _resumed_settings,
    _run_folder,
    _write_config,
)
from disentangled_io.splits import _ROLES, Data, Split, join_splits
from disentangled_io.tables import _read_table

# ---- Settings --------------------------------------------------------------------------------------------------------

# The settings that each format added, to all scripts and to single ones, with the values that do what was done before.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "all": dict(
            data_format=1,
            whole_crops=False,
            sync_batchnorm=True,
            knn_temperature=0.1,
            **dict.fromkeys(("colours", "stem_padding", "init_from", "label_table")),
        ),
        # λ₂ is no new flag, but with --mixup its default has changed.
        "simclr_ipirm": dict(penalty_temperature=None, separate_views=False, bn_groups=1, max_ratio=2.0, lambda2=0.2),
        "moco_ipirm": dict(penalty_temperature=None, sync_batchnorm=False, max_ratio=2.0),
        "simsiam_ipirm": dict(max_ratio=2.0),
        "mix": dict(lambda_adversarial=1.0),
        "eval_transfer": {f"probe_{name}": None for name in ("size", "crop_area", "flip", "jitter", "grey", "blur")},
    },
    3: {
        "all": dict(exact_labels=False, own_augment=None),
        "simclr_ipirm": dict(drop_last=False),
        "kway_ipirm": dict(lambda_change=0.0),
    },
}


def _added_after(number: int, script: str | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for newer, added in _ADDED.items():
        if newer > number:
            settings = added.get("all", {}) | added.get(script or "", {}) | settings
    return settings


def update_args(args: Args, script: str | None = None) -> None:
    """Give the `args` of an older release each setting that they lack, at the value that does what that release did."""
    for name, value in _added_after(1, script or vars(args).get("script")).items():
        vars(args).setdefault(name, value)


def _updated_spec(saved: Mapping[str, Any]) -> EncoderSpec:
    """Before format 3, a checkpoint knew its white point only if a flag gave it."""
    given = saved.get("settings", {}).get("white_point")
    return EncoderSpec(**{"white": {"I": given, "F": given} if given else None, **saved["encoder_spec"]})


def _keep_older_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str], args: Args, own: Mapping[str, Any]
) -> None:
    """If the run to resume began in an older format, the flags that came later default to what it was trained with.

    `own` holds the flags that a script of the user's has gained since format 1.
    """
    stored = on_main(lambda: _resumed_settings(args))
    began = stored.get("data_format", 1)
    if stored.get("script") != args.script or began == FORMAT:
        return
    newer = _added_after(began, args.script) | (dict(own) if began == 1 else {}) | {"data_format": began}
    kept = {name: stored.get(name, old) for name, old in newer.items() if name in args}
    parser.set_defaults(**kept)
    given = vars(parser.parse_args(argv))
    if changes := [f"{_flag(n)} was {old}" for n, old in kept.items() if given[n] != old and n not in FREE_SETTINGS]:
        raise UserError(
            f"cannot resume this run of format {began}: {'; '.join(changes)}. Leave that out, or use another --out."
        )
    differing = [f"{name}={given[name]}" for name in kept if given[name] != getattr(args, name)]
    notice(f"This run began in format {began}, and keeps the settings that it was trained with: {' '.join(differing)}")
    vars(args).update({name: given[name] for name in kept})


# ---- Data, as they were read then ------------------------------------------------------------------------------------


def _read_older(path: Path, args: Args) -> Data:
    """A folder or a .npz, as the release of `args.data_format` read it."""
    if path.is_file():
        return load_arrays(path, format_1=args.data_format == 1)
    if args.data_format == 1:
        return _folder_in_format_1(path, args)
    return replace(_load_layout(path, _find_parts(path), args, _table_in_format_2), by_name=True)


def _table_in_format_2(paths: list[str], names: list[str], part_of: list[str], args: Args) -> Data:
    """The first column names the file and the next is the class, whatever they hold. Numbers are floats."""
    table = _read_table(Path(args.label_table).expanduser(), names, row_numbers=False)
    labels = _Labels({}, {})
    for place, (heading, cells) in enumerate(table.columns.items()):
        name, where, known = heading.lower() if place else "class", table.where(heading), np.array(cells) != ""
        values: list[str] | None
        if all(_NUMBER.fullmatch(cell) for cell in cells if cell):
            numbers = np.array([float(cell.replace(",", ".") or 0) for cell in cells])
            labels.factors[name], values = (
                _encode_known(numbers, known) if place else _encode_class(numbers, known, where)
            )
        else:
            labels.factors[name], values = _read_column(cells, where, is_class=not place, exact=False)
        if values is not None:
            labels.values[name] = values
    part = np.array([table.splits.get(i, part) for i, part in enumerate(part_of)])
    return _load_parts(paths, part, labels, None, args)


def _strata_then(data: Data, kept: Sequence[str]) -> tuple[str | None, str | None]:
    """What the test and the validation images were stratified by. It followed --factors and --label."""
    return "class" if "class" in kept else None, data.label


def _folder_in_format_1(root: Path, args: Args) -> Data:
    parts = _parts_in_format_1(root)
    known = {name.casefold() for name in parts["train"] if name}
    if (
        "val" in parts
        and not known & {name.casefold() for name in parts["val"]}
        and not setting(args, "keep_unlabelled")
    ):
        notice("Leaving out the validation images: they are in no folder of a training class.")
        del parts["val"]
    data = _load_layout(root, parts, args)
    if args.skip_bad_images and data.train.files:
        paths = [os.fsdecode(path) for path in data.train.files.paths]
        faults = _unreadable_in_format_1(paths)
        readable = np.array([path not in faults for path in paths])
        for part, split in data.splits.items():
            setattr(data, part, split.take(readable[split.rows]))
    return data


def _parts_in_format_1(root: Path) -> dict[str, _Classes]:
    """`_find_parts` as it was: splits only by their exact names, and with no extra level inside them."""
    entries = [entry for entry in visible(root) if entry.is_dir() or entry.name.lower().endswith(IMAGE_SUFFIXES)]
    folders = [Path(entry) for entry in entries if entry.is_dir()]
    splits = {_ROLES[folder.name.lower()]: folder for folder in folders if folder.name.lower() in _ROLES}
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
                faults[path] = f"in format 1: {_fault(error)}"
        return faults

    with warnings.catch_warnings(action="ignore"):
        return _cached_json(fingerprint(paths, "format 1"), look)


class _NpzInFormat1(_Npz):
    """Keys in lower case alone, held-out arrays only beside `x_train`, any fourth band, and −1 as a class."""

    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file, path)
        self.keys = [key for key in self.keys if key.islower()]
        if "x_train" not in self.keys:
            self.keys = [key for key in self.keys if not key.startswith(("x_", "y_"))]

    def images(self, key: str) -> np.ndarray:
        return npz_images(self.path, key, any_fourth_band=True)

    def classes(self, labels: Sequence[np.ndarray]) -> tuple[np.ndarray, list[str]]:
        factors, values = encode_factors({"class": np.concatenate(labels)})
        if not values:
            raise UserError(f"the labels in {self.path} should be classes, but are continuous.")
        return factors["class"], values["class"]


# ---- Is this what a run was trained on? ------------------------------------------------------------------------------


def digest_data(split: Split) -> str:
    """The image count, and a hash of every factor and of 64 images."""
    digest = hashlib.sha256(split.sample(64).images().numpy().tobytes())
    for values in split.factors.values():
        digest.update(values.tobytes())
    return f"{len(split)} images, digest {digest.hexdigest()[:12]}"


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


def _same_data(saved: Mapping[str, Any], data: Data, args: Args) -> bool:
    """Is `data` what the checkpoint `saved`, whose run began in format 1 or 2, was trained on?"""
    if saved["format"] == 1:
        return _same_data_as_format_1(saved["data"], data.train, args)
    return saved["digest"] == data.digest and (data.train.files is not None or saved["data"] == digest_data(data.train))


def _same_data_as_format_1(digest: str, train: Split, args: Args) -> bool:
    """Its digest covers 64 decoded images. If they now decode differently, decode them as it did."""
    if digest == digest_data(train):
        return True
    if train.files is None:
        return False
    paths = [os.fsdecode(path) for path in train.files.paths]
    with suppress(UserError):
        if digest == digest_data(replace(train, store=ImageFiles(paths, _usual_size(paths, args)))):
            notice("These are the run's own files, but they now decode differently: see their size and white above.")
            return True
    return False


def _is_its_data(saved: Mapping[str, Any], args: Args, load_data: Callable[[Args], Data]) -> bool:
    """Is --dataset, wherever it now lies, what a checkpoint that began in an older format was trained on?"""
    here = {name: getattr(args, name) for name in ("dataset", "data_dir", "workers", "cache_gb")}
    then = Args(**saved["settings"] | here)
    if vars(then).get("label_table"):
        then.label_table = args.label_table
    read_so_far = copy.deepcopy(_READ)
    try:
        with redirect_stdout(io.StringIO()):  # this reading is only for the comparison
            data = load_data(then)
    except UserError:
        return False
    finally:
        _READ.update(read_so_far)
    either = (data.train, data.labelled or data.train)  # a supervised run trains on the labelled images alone
    return any(_same_data(saved, replace(data, train=train), then) for train in either)


def _load_for_older_run(
    source: str, saved: Mapping[str, Any], args: Args, strict: bool, load_data: Callable[[Args], Data]
) -> Data:
    """`load_data_for` a run that knows its data by their path and a digest, and its split by the files' names."""
    trained, path = saved["settings"], checkpoint_path(source)
    same_place = Path(args.dataset).expanduser().resolve() == Path(trained["dataset"]).expanduser().resolve()
    in_format_1 = trained.get("data_format", 1) == 1
    may_have_moved = in_format_1 and args.dataset.lower() not in DATASETS
    unchanged = (same_place or may_have_moved) and _is_its_data(saved, args, load_data)
    if in_format_1 and (unchanged or same_place):
        data = load_data(Args(**vars(args) | {"data_format": 1}))
    else:
        data = load_data(args)
    if not same_place or (unchanged and in_format_1):
        return data

    if vars(args).get("label_table") != trained.get("label_table"):
        notice(f"{source} was trained with other --labels, so it may have seen some of these test images.")
    elif not unchanged:
        changed = f"{args.dataset} has changed since {source} was trained on it"
        if strict:
            raise UserError(f"{changed}. To score it all the same, name it with --dataset.")
        notice(f"{changed}.")
    if not args.validation or trained["validation"]:
        _keep_test_unseen(data, path.with_name("split.csv"), args)
    return data


def _keep_test_unseen(data: Data, record: Path, args: Args) -> None:
    if not (data.test and data.test.files):
        return
    seen = _listed_as_training(data.test, record)
    data.trained_on = int(seen.sum()) if record.exists() else None
    trained_on, data.test = data.test.take(seen), data.test.take(~seen)
    named = f"{len(trained_on)} test image(s) that it was trained on: {listing(trained_on.names(), 3)}."
    if trained_on and setting(args, "keep_unlabelled"):  # the caller wants every image
        notice(f"Moving to the training set {named}")
        data.train = join_splits([data.train, trained_on])
    elif trained_on:
        notice(f"Leaving out {named}")
    if not (data.test or setting(args, "keep_unlabelled")):
        raise UserError(f"every test image of {args.dataset} was trained on. Put new ones in a test folder.")


def _listed_as_training(test: Split, record: Path) -> np.ndarray:
    """Which images of `test` a run's split.csv lists as training images."""
    if not record.exists():
        notice(f"There is no {record}, so some test images may have been trained on.")
        return np.zeros(len(test), bool)
    with reading(record), open(record, encoding="utf-8-sig", newline="") as file:
        trained = {row["file"] for row in csv.DictReader(file) if row["split"] == "train"}
    return np.array([_plain_path(name) in trained for name in test.names()])


# ---- Released functions that the scripts have no use for -------------------------------------------------------------


def setting(args: Args, name: str, format_1: Mapping[str, Any] | None = None) -> Any:
    """A flag that `args` may lack. `format_1` is as in `Parser.parse`."""
    unset = dict(crop_area=None, eval_size=None, framing=None, white_point=None, keep_unlabelled=False)
    return {**unset, **_added_after(1, None), **(format_1 or {}), **vars(args)}[name]


def load_arrays(path: Path, format_1: bool = False) -> Data:
    """A .npz with x_train, y_train, x_test and y_test, or with images and optional labels and factors."""
    return _read_arrays(path, _NpzInFormat1 if format_1 else _Npz)


def choose_out(args: Args) -> Path:
    """The folder to write to: a trainer's if `args` has --resume, and otherwise an evaluation's."""
    if "resume" not in args:
        return _evaluation_folder(args)
    if args.out is None and "dataset" not in args:
        return _numbered_folder(args.script, newest=args.resume)
    return _run_folder(args)


def write_config(args: Args, **more: Any) -> Path:
    """Claim the folder of `choose_out`, and record the settings in it."""
    out = _make_folder(args, choose_out)
    _write_config(out, args, **more)
    return out

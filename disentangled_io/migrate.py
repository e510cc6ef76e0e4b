"""A run of an older format becomes one of today's, in memory. No other file, and no script, knows those formats.

To change what is stored, raise FORMAT and teach `upgrade` the difference. tests/reference/format_N holds each
release's runs, which the tests open and resume.
"""

from __future__ import annotations

import csv
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from disentangled_io.base import FORMAT, Args, Notes, UserError, resolved, say
from disentangled_io.commands import names_a_file
from disentangled_io.data import (
    Data,
    Split,
    Stage,
    among,
    checksums_for,
    digest_sample,
    digest_splits,
    hold_out,
    stage_of_run,
)
from disentangled_io.folders import image_names
from disentangled_io.images import Framed, Framing, checksum
from disentangled_io.manifest import PERSON, Manifest, assign, from_stored, to_stored
from disentangled_io.own import OwnData, part_of
from disentangled_io.reader import Reader
from disentangled_io.tables import NUMBER, Columns, number_values

# The settings that came after format 1, with the values that do what was done before.
_VIEWS = dict(colours=None, stem_padding=None, own_augment=None, view_scale=1.0)
_SEARCH = dict(_VIEWS, max_ratio=2.0)
_PENALTY = dict(_SEARCH, penalty_temperature=None)
_ADDED: dict[str, dict[str, Any]] = {
    "simclr_ipirm": dict(_PENALTY, separate_views=False, bn_groups=1, drop_last=False, optimizer="adam"),
    "moco_ipirm": dict(_PENALTY, sync_batchnorm=False),
    "simsiam_ipirm": _SEARCH,
    "kway_ipirm": dict(_VIEWS, lambda_change=0.0, optimizer="adam"),
    "supervised": dict(_VIEWS, optimizer="adam"),
    "mix": dict(lambda_adversarial=1.0),
}
_ADDED_TO_ALL: dict[str, Any] = dict.fromkeys(("init_from", "label_table", "white_point", "group", "split", "code"))
_ADDED_TO_ALL |= dict(sync_batchnorm=True, knn_temperature=0.1, exact_labels=False, minus_one_unlabelled=False)
# The features' widths, where encoder_spec had an unused default. That of a user's network is known once it is built.
_WIDTHS = dict(quicknet=512, quicknet_large=768, convnet=256, vgg16=512, resnet18=512, resnet34=512)
_WIDTHS |= dict(resnet50=2048, resnet101=2048, resnet152=2048)


def upgrade(saved: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """A checkpoint of any release, with today's keys. "format" says which wrote it, and "began" which started it."""
    if "settings" not in saved or saved["format"] == FORMAT:
        return saved
    if saved["format"] < 5:
        saved = _to_format_5(saved, run_folder)
    return _to_format_6(saved) if saved["format"] < 6 else saved  # format 7 differs in how it draws: see `reader_of`


def _to_format_6(saved: dict[str, Any]) -> dict[str, Any]:
    """An older linear probe may have had C = 1, so its score must not stand beside today's."""
    saved["untrained"] = {name: value for name, value in saved["untrained"].items() if not name.startswith("linear_")}
    if "partition" in saved["settings"]:
        saved["settings"]["partition_by"] = None
    if saved["dataset"]:
        saved["dataset"].pop("files", None)
    return saved


def _to_format_5(saved: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    settings = _ADDED_TO_ALL | _ADDED.get(saved["settings"]["script"], {}) | saved["settings"]
    gone = ["data_format", "whole_crops", *(() if "crop_area" in settings else _VIEWS)]  # no autoencoder had views
    if settings.get("own_augment"):
        settings["view_scale"] = None
    white = settings["white_point"]  # before format 3, only this flag recorded it
    if "sides" in saved.get("state", {}) and saved["state"]["partitions"]:
        saved["state"].setdefault("firmness", torch.full(saved["state"]["sides"].shape, math.nan))
    saved = {"untrained": {}, "origin": {}, "dataset": None, **saved, "began": settings.get("data_format", 1)}
    saved["settings"] = {name: value for name, value in settings.items() if name not in gone}
    saved["encoder_spec"].setdefault("white", dict.fromkeys("IF", white) if white else None)
    spec = saved["encoder_spec"]
    spec["dim"] = (_WIDTHS | {"pixels": 3 * spec["image_size"] ** 2}).get(spec["arch"], spec["dim"])
    saved["images"] = [{"knows": "bytes", **stage} for stage in saved.get("images", [])]
    if saved["dataset"]:
        saved["dataset"] = to_stored(_of_format_4(saved["dataset"], settings, saved["images"][-1]))
    return saved | _files_beside(run_folder) if saved["format"] < 4 else saved


def _files_beside(run_folder: Path) -> dict[str, Any]:
    """Each file's split, in the order in which the run had them, and the names of its classes."""
    listed, classes = {}, []
    with suppress(OSError, LookupError, ValueError), open(run_folder / "split.csv", encoding="utf-8-sig") as file:
        listed = {row["file"].removeprefix("./"): row["split"] for row in csv.DictReader(file)}
    with suppress(OSError, LookupError, ValueError):
        (read,) = json.loads((run_folder / "config.json").read_bytes())["read"]["datasets"].values()
        classes = [name for name in read["classes"] if name != "(unlabelled)"]
    return {"listed": listed, "classes": classes}


def _of_format_4(stored: Mapping[str, Any], settings: Mapping[str, Any], stage: Stage) -> Manifest:
    """It stored each split's rows as the run used them, after --validation and --limit."""
    own = stored["splits"] | ({"train": stored["splits"]["labelled"]} if stage["supervised"] else {})
    parts = {part: own[part] for part in ("train", "val", "test") if part in own}
    files = stored["files"].split("\0") if stored["files"] else []
    source = [
        files[row] if files else f"{each['array']} {row}" for each in parts.values() for row in each["rows"].tolist()
    ]
    split = np.repeat(np.array(list(parts), "U5"), [len(each["rows"]) for each in parts.values()])

    manifest = Manifest(
        source, split, values=stored["values"], label=stored["label"], inputs=stored["inputs"], selected=True
    )
    for name in own["train"]["factors"]:
        manifest.factors[name] = np.concatenate([each["factors"][name] for each in parts.values()])
    if own["train"]["groups"] is not None:
        manifest.groups = np.concatenate([each["groups"] for each in parts.values()])
        wanted = (settings["group"] or "").lower()
        manifest.group = next((n for n in manifest.factors if (n == wanted if wanted else PERSON.fullmatch(n))), None)
    return manifest


def rebuild_manifest(saved: Mapping[str, Any], own: OwnData) -> Manifest:
    """For a run that stored none: the labels as they are read today, and the split from split.csv or the old rule."""
    settings, columns = saved["settings"], own.columns()
    if own.stores:  # it passed over all other arrays
        columns.cells = {n: c for n, c in columns.cells.items() if n.lower() == "split" or n in (columns.factors or ())}
    if listed := saved["listed"]:
        place = {name: row for row, name in enumerate(columns.source)}
        if not listed.keys() <= place.keys():
            raise UserError(f"{own.reader.dataset} has other images than the run's split.csv lists.")
        rows = [place[name] for name in listed]
        cells = {name: column[rows] for name, column in columns.cells.items()}
        columns = replace(columns, source=list(listed), cells=cells, folders=[each[rows] for each in columns.folders])
        columns.split, columns.listed = np.array(list(listed.values()), "U5"), True
    lenient: dict[str, Any] = dict(keep_unlabelled=True, few_shot=False, group="none", split="none" if listed else None)
    manifest = assign(columns, replace(own.reader, notes=Notes(quiet=True), **lenient))
    for name, column in columns.cells.items() if own.stores else ():  # only floats could be a measurement
        if name in manifest.factors and column.dtype.kind != "f" and (name != "class" or saved["began"] == 1):
            manifest.add(name, number_values(column))
    _restore_classes(manifest, columns, saved["classes"], settings)

    manifest.inputs, manifest.selected = own.inputs(), True
    if not listed:
        _hold_out_as_then(manifest, own, settings, saved["began"])
    return manifest


def _restore_classes(manifest: Manifest, columns: Columns, names: list[str], settings: Mapping[str, Any]) -> None:
    """A classifier's outputs are the classes that config.json names. They come from the first column that has them."""

    def key(cell: Any) -> float | str:  # spellings of one number were merged, as were those that differ in case
        return float(str(cell).replace(",", ".")) if NUMBER.fullmatch(str(cell)) else str(cell).casefold()

    code = {key(name): number for number, name in enumerate(names)}
    wanted = (settings["label"] or (settings["factors"] or ["class"])[0]).lower()
    cells: list[Any] = [columns.cells[name] for name in sorted(columns.cells, key=lambda name: name.lower() != wanted)]
    cells = cells[:1] if columns.factors else [*cells, *columns.folders, [n.split("/")[0] for n in columns.source]]
    for column in cells if 1 < len(names) == len(code) else ():
        if len(set(codes := [code.get(key(cell), -1) for cell in column]) - {-1}) == len(names):
            manifest.label = manifest.label or "class"
            return manifest.add(manifest.label, (np.array(codes), names))


def _hold_out_as_then(manifest: Manifest, own: OwnData, settings: Mapping[str, Any], began: int) -> None:
    """With no regard for copies, and in format 1 never by name. The images that --limit left out become unused."""
    images = own.images(manifest)
    kept = [manifest.find(name, own.reader) for name in settings["factors"] or ()] or manifest.factors

    def train() -> Split:
        return replace(part_of(manifest, images, "train") or images[0], groups=None)

    if manifest.label and not manifest.is_split():
        by = "class" if "class" in (kept if began < 3 else manifest.factors) else None
        manifest.split[hold_out(train(), by, by_name=began > 1)[1].places] = "test"
    if settings["validation"] and manifest.label:
        has_val, by = {"val", "test"} <= set(manifest.split), manifest.with_classes(manifest.factors)
        drawn = hold_out(train(), manifest.label if began < 3 else by, by_name=began > 1)[1].places
        scored = manifest.split == "val" if has_val else drawn
        manifest.split[manifest.split != "train"] = ""
        manifest.split[scored] = "test"
    used = train().complete([manifest.label] if settings["script"] == "supervised" and manifest.label else [])
    unused = np.setdiff1d(train().places, used.sample(settings["limit"], settings["seed"]).places)
    manifest.split[unused] = ""


def is_its_data(saved: Mapping[str, Any], data: Data) -> bool:
    """Are these the images that the run was trained on, as far as its format can tell?"""
    stored, train = saved.get("dataset"), data.train
    migrated = stored and data.manifest and data.manifest.inputs == stored["inputs"]
    if saved["format"] >= 5 or (saved["format"] == 4 and not migrated):
        return saved["digest"] == digest_splits(data)
    if saved["images"]:
        stage, held_out = saved["images"][-1], "val" if saved["settings"]["validation"] else "test"
        same_test = not data.test or among(data.test, stage, held_out).all()
        return bool(same_test) and np.array_equal(checksums_for(stage, train), stage["train"])
    if saved["settings"]["label_table"] and saved["listed"]:  # its hash has the labels as read then
        return True

    # The hash has 64 images, which were kept with room to crop. Format 1 took each file's white from that file alone.
    stores = [train.store]
    if train.files:
        size = max(saved["settings"]["image_size"], saved["settings"].get("eval_size") or 0)
        sides = {min(train.files.usual_side, side) for side in (size, 64, 128, max(size, min(2 * size, 256)))} | {size}
        whites: Any = {}, train.files.white
        stores += [
            Framed(train.files.paths, side, Framing(published=True), white) for side in sides for white in whites
        ]
    return any(saved["data"] == digest_sample(replace(train, store=store)) for store in stores)


def kept_settings(saved: Mapping[str, Any], free: set[str]) -> dict[str, Any]:
    """A run that began in an older release resumes with its own settings, since our defaults may have changed.

    The user's code is not among them: only a flag gets a file imported.
    """
    if saved["began"] == FORMAT:
        return {}
    say(f"This run began in format {saved['began']}, and keeps the settings that it was trained with.")
    free = free - {"sync_batchnorm"}
    return {name: value for name, value in saved["settings"].items() if not (name in free or names_a_file(value))}


def reader_of(saved: Mapping[str, Any], reader: Reader) -> Reader:
    """One that reads and draws as the run did when it began."""
    began = saved["began"]
    reader = replace(reader, validation_by_label=began < 3, listed_classes=began < 6)
    return replace(reader, exact_array_copies=began < 7, by_earliest=began < 7)


# ---- What an evaluation needs to know of a run -----------------------------------------------------------------------


def record_and_manifest(
    run: Any, reader: Reader, read_again: Callable[[Reader], Data] | None, same_place: bool, strict: bool
) -> tuple[list[Stage], Manifest | None]:
    """Those of a `Checkpoint`. A run that lacks them gets them from the data, if these are its own.

    `read_again` reads the data as that run had them. It is None if they cannot be its own.
    """
    saved, settings = run.saved, run.settings
    if saved.get("dataset"):
        return run.record, from_stored(saved["dataset"])
    if not (read_again and "listed" in saved and "data" in saved):
        return run.record, None

    here = {name: getattr(reader, name) for name in ("dataset", "data_dir", "workers", "cache_gb")}
    here["label_table"] = settings["label_table"] and (reader.label_table or settings["label_table"])
    then = Reader.from_args(Args(**settings | here), Notes(quiet=True))
    supervised = settings["script"] == "supervised"
    with suppress(UserError):
        if is_its_data(saved, data := read_again(then)):
            return run.record or [stage_of_run(data, then.validation, supervised)], data.manifest
    if not same_place:
        return run.record, None

    if not run.record:
        changed = f"{reader.dataset} has changed since {run.source} was trained on it, or it had other --labels"
        if strict:
            raise UserError(f"{changed}. To score it all the same, name it with --dataset.")
        reader.notes.add(f"{changed}. Only its split.csv, if it has one, says which images it was trained on.")
    return run.record + _record_from_names(saved["listed"], resolved(reader.dataset), supervised), None


def _record_from_names(listed: Mapping[str, str], folder: Path, supervised: bool) -> list[Stage]:
    """The training files that a split.csv lists, as far as they are still there, with any suffix."""
    trained = {os.path.splitext(name)[0] for name, part in listed.items() if part == "train"}
    names = image_names(folder) if trained and folder.is_dir() else []
    checksums = [checksum((folder / name).read_bytes()) for name in names if os.path.splitext(name)[0] in trained]
    return [{"supervised": supervised, "knows": "bytes", "train": torch.tensor(checksums)}] if checksums else []


def checksums_of(manifest: Manifest, record: Sequence[Stage]) -> np.ndarray:
    """Those of a run's images. Format 4 has them only in its record."""
    if manifest.checksums is not None:
        return manifest.checksums
    return np.concatenate([record[-1][part] for part in ("train", "val", "test") if part in record[-1]])


def sides_of(run: Any, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """Each row's split before --validation, and whether that flag held it out. Older formats call both "test"."""
    split = manifest.split
    if not run.settings["validation"]:
        if manifest.selected:
            split = np.where(split == "test", "held", split)
        return split, np.zeros(len(split), bool)
    if manifest.selected:
        return np.where(split == "test", "train", split), split == "test"
    return split, np.isin(manifest.checksums, run.record[-1].get("val", []))

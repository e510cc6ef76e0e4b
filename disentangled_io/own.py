"""A user's own files: from them to a manifest with its groups and its split, and from that to `Data`."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from disentangled_io.arrays import has_factors, read_arrays, read_stores
from disentangled_io.base import FORMAT, UserError, cached_json, content_key, file_checksum, fingerprint, reading
from disentangled_io.copies import find_lookalikes, number_copies, thumbnails_of
from disentangled_io.data import (
    Data,
    Split,
    groups_of,
    hold_out,
    hold_out_by_earliest,
    in_several_groups,
    is_known,
    join_splits,
    load_files,
)
from disentangled_io.folders import image_names, read_folder
from disentangled_io.from_python import TABLE, read_columns
from disentangled_io.images import IMAGE_SUFFIXES, checksum, image_checksum
from disentangled_io.manifest import Manifest, assign
from disentangled_io.reader import Reader
from disentangled_io.tables import Columns, read_table


class Draw(NamedTuple):
    """A split that we drew for an earlier run on these data."""

    manifest: Manifest  # that run's
    held: np.ndarray  # for each of its rows, whether it was held out
    trained: np.ndarray  # or was on the training side


class OwnData:
    """A user's folder, .npz or one image. Its files are listed once."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.root = reader, Path(reader.dataset).expanduser()
        self.names: list[str] = []
        self.stores: dict[str, np.ndarray] = {}
        if self.root.is_dir():
            self.names = image_names(self.root)
        elif self.root.name.lower().endswith(IMAGE_SUFFIXES):
            self.root, self.names = self.root.parent, [self.root.name]
        elif self.root.suffix.lower() == ".npz":
            self.stores = read_stores(self.root, reader)
        else:
            raise UserError(f"{self.root} is neither a folder nor a .npz file. If it is an archive, unpack it first.")
        self.copied_table = Path(f"{self.root}{TABLE}")  # it exists only beside the copy of a Dataset
        if reader.label_table and self.copied_table.exists():
            raise UserError("--labels names image files, and a Dataset has none. Put the columns in its items.")

    def read_by(self, reader: Reader) -> OwnData:
        """The same files, with other flags."""
        other = copy.copy(self)
        other.reader = reader
        return other

    def inputs(self) -> str:
        """A hash of the .npz, or of the files' names and the table of labels."""
        if self.copied_table.exists():
            return self.root.parent.name  # the cache names a copy by its content
        if self.stores:
            return content_key([self.root])
        table = ""
        if path := self.reader.label_table:
            with reading(path):
                table = file_checksum(Path(path).expanduser())
        return fingerprint([], [f"/{name}" for name in self.names], table)

    def columns(self) -> Columns:
        if self.copied_table.exists():
            return read_columns(self.copied_table, self.reader.notes)
        if self.stores:
            return read_arrays(self.root, self.stores, self.reader)
        columns = read_folder(self.root, self.names, self.reader.notes)
        if self.reader.label_table:
            return read_table(Path(self.reader.label_table).expanduser(), columns, self.reader.notes)
        return columns

    def holds(self, then: Manifest, checksums: np.ndarray) -> bool:
        """Are most of a run's images here, with the same names and pixels? Some 32 that it decoded are compared."""
        rows = np.arange(len(then.source)) if then.checksums is None else np.flatnonzero(then.checksums)
        sample = {then.source[row] for row in rows[:: max(1, len(rows) // 32)]}
        found = [self._checksum(source) for source in sample.intersection(self._sources())]
        return np.isin(found, checksums[checksums != 0]).sum() > len(sample) / 2

    def is_converted(self, then: Manifest) -> bool:
        """Do these files have most of a run's names, suffixes aside? Three in four must also have its labels."""
        row_of = {_stem(name): row for row, name in enumerate(then.source)}
        if not then.label or len(row_of.keys() & set(map(_stem, self.names))) <= len(row_of) / 2:
            return False
        now = assign(self.columns(), self.reader)
        rows = np.array([row_of.get(_stem(name), -1) for name in now.source])
        labels = np.where(rows >= 0, then.texts(then.label)[rows], "")
        known = labels != ""
        for name in now.values:  # the run's label may be any of today's columns
            agrees = now.texts(name)[known] == labels[known]
            if agrees.sum() > 0.75 * known.sum():
                return True
        return False

    def _sources(self) -> list[str]:
        return self.names + [f"{part} {row}" for part, store in self.stores.items() for row in range(len(store))]

    def _checksum(self, source: str) -> int:
        if not self.stores:
            return image_checksum(self.root / source)
        part, row = source.split()
        return Split(self.stores[part], np.array([int(row)])).checksums()[0]

    def read(self, earlier: Sequence[Draw] = ()) -> Data:
        """Interpret the files, and hold images out unless the user has."""
        manifest = assign(self.columns(), self.reader)
        manifest.inputs = self.inputs()
        images = self.images(manifest)
        to_score = manifest.label or manifest.factors.keys() - {*manifest.spare, manifest.group}
        train = part_of(manifest, images, "train")
        if train and (to_score or earlier) and not manifest.is_split():
            held = draw_split(train, manifest, manifest.strata, earlier, self.reader)
            manifest.split[train.places[held]] = "held"
        return self.data(manifest, images)

    def images(self, manifest: Manifest) -> list[Split]:
        """A split for each store. `manifest` gets their checksums and look-alikes, and the first time their groups."""
        images = self._arrays(manifest) if self.stores else [self._files(manifest)]
        is_new = manifest.checksums is None
        manifest.checksums = np.zeros(len(manifest.source), np.int64)
        for split in images:
            manifest.checksums[split.places] = split.checksums()
        if files := images[0].files:
            manifest.alike = np.zeros(len(manifest.source), np.int64)
            manifest.alike[images[0].places] = files.alike[images[0].rows]
        elif not has_factors(self.root):
            manifest.alike = lookalikes_in_arrays(images, manifest.checksums)
        if is_new:
            exact = bool(self.stores) and self.reader.exact_array_copies
            manifest.groups = _number_groups(manifest, exact, self.reader.few_shot)
        return images

    def _arrays(self, manifest: Manifest) -> list[Split]:
        arrays, rows = np.array([source.split() for source in manifest.source]).T
        images = []
        for part in dict.fromkeys(arrays):
            places = np.flatnonzero(arrays == part)
            images.append(Split(self.stores[part], rows[places].astype(int), places=places))
        return images

    def _files(self, manifest: Manifest) -> Split:
        """A held-out file with nothing to score is not decoded. One that is unreadable becomes unused."""
        unread = np.isin(manifest.split, ("val", "test")) & (not self.reader.keep_unlabelled)
        for name, column in manifest.factors.items():
            if name == manifest.label or name not in manifest.spare:
                unread &= ~is_known(column)
        if unread.any():
            self.reader.notes.add(f"Leaving out {unread.sum()} held-out image(s): they have no class to score.")
        wanted = np.flatnonzero(~unread)
        images = load_files(self.root, [manifest.source[row] for row in wanted.tolist()], self.reader)
        images.places = wanted[images.rows]
        manifest.split[np.delete(wanted, images.rows)] = ""
        return images

    def data(self, manifest: Manifest, images: list[Split] | None = None) -> Data:
        images = images or self.images(manifest)
        tested = ["held", "test"]
        if "held" in manifest.split and not self.reader.keep_unlabelled:  # the user's test images have no labels
            tested = ["held"]
        train = part_of(manifest, images, "train")
        if not train:
            raise UserError(f"{self.reader.dataset} has no training images.")
        test, val = part_of(manifest, images, *tested), part_of(manifest, images, "val")
        return Data(train, test, val, manifest.values, manifest.label, manifest=manifest, group=manifest.group)


def part_of(manifest: Manifest, images: list[Split], *parts: str) -> Split | None:
    """The images of those parts, with their factors and groups."""
    wanted = np.isin(manifest.split, parts)
    if not any(wanted[split.places].any() for split in images):
        return None
    split = join_splits([each.take(wanted[each.places]) for each in images])
    split.factors = {name: column[split.places] for name, column in manifest.factors.items()}
    if manifest.groups is not None:
        split.groups = manifest.groups[split.places]
    return split


# ---- Groups ----------------------------------------------------------------------------------------------------------


def lookalikes_in_arrays(images: Sequence[Split], checksums: np.ndarray) -> np.ndarray:
    def search() -> list[int]:
        thumbnails = np.zeros((len(checksums), 8, 8), np.uint8)
        for split in images:
            thumbnails[split.places] = np.concatenate([thumbnails_of(block) for block in split.blocks()])
        return find_lookalikes(thumbnails, checksums).tolist()

    return np.array(cached_json(fingerprint([], "look-alikes", checksum(checksums.data), FORMAT), search))


def _number_groups(manifest: Manifest, exact: bool, episodes: bool) -> np.ndarray | None:
    """An image is of its declared group, or else joins its copies on its side of the user's split.

    Few-shot `episodes` pay no heed to that split. With `exact`, copies must have equal pixels.
    """
    count = len(manifest.source)
    groups = _numbered(manifest.checksums)  # so far, exact copies
    if manifest.alike is not None and not exact:
        read = manifest.checksums != 0
        labels = manifest.factors[manifest.label][read] if manifest.label else None
        groups[read] = count + number_copies(manifest.alike[read], manifest.checksums[read], labels)
    if not episodes:  # each group becomes three: its images in train, in val and in test
        groups = 3 * groups + (manifest.split == "val") + 2 * (manifest.split == "test")
    groups = _numbered(groups)

    declared = manifest.groups  # those of a stored run
    if declared is None and manifest.group:
        declared = manifest.factors[manifest.group]
    if declared is None:
        return groups if groups.max() + 1 < count else None
    known = is_known(declared)
    groups[known] = count + _numbered(declared[known])
    return groups


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


# ---- The splits that we draw -----------------------------------------------------------------------------------------


def draw_split(
    images: Split, manifest: Manifest, by: str | None, earlier: Sequence[Draw], reader: Reader
) -> np.ndarray:
    """Which images to hold out. A group keeps the side that it had in `earlier` runs, and `hold_out` places the others.

    Where those runs disagree, training wins. A run with another --group has no say.
    """
    groups = groups_of([images])
    held, trained = np.zeros((2, len(images)), bool)
    for then in earlier:
        if then.manifest.group == manifest.group:
            rows = earlier_rows(manifest, then.manifest)[images.places]
            held |= np.isin(groups, groups[(rows >= 0) & then.held[rows]])
            trained |= np.isin(groups, groups[(rows >= 0) & then.trained[rows]])
    if not (held | trained).all() and (not reader.may_draw or reader.may_draw()):
        is_grid = manifest.alike is None and not manifest.group
        draw = hold_out_by_earliest if is_grid or reader.by_earliest else hold_out
        held |= np.isin(images.places, draw(images, by, by_name=True)[1].places)
    return held & ~trained


def earlier_rows(now: Manifest, then: Manifest) -> np.ndarray:
    """Each image's row in `then`, or −1. It is known by its pixels, unless several groups share those.

    A new picture is known by its name without the suffix, if the picture that had that name is gone.
    """
    earlier = np.zeros(len(then.source), np.int64) if then.checksums is None else then.checksums
    telling = np.flatnonzero((earlier != 0) & ~in_several_groups(earlier, then.groups))
    by_pixels = dict(zip(earlier[telling].tolist(), telling.tolist(), strict=True))
    rows = np.array([by_pixels.get(checksum, -1) for checksum in now.checksums.tolist()])

    gone = np.flatnonzero(~np.isin(earlier, now.checksums) | (earlier == 0))
    by_name = {_stem(then.source[row]): row for row in gone}
    for place in np.flatnonzero(~np.isin(now.checksums, earlier)):
        rows[place] = by_name.get(_stem(now.source[place]), -1)
    return np.where(in_several_groups(now.checksums, now.groups), -1, rows)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]

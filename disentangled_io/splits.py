"""A data set in memory: `Split` and `Data`, and how images are held out."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disentangled_io.base import FORMAT, Notes
from disentangled_io.files import fingerprint
from disentangled_io.images import Files, FramedArray, ImageFiles, pixel_checksum

MAX_HELD_OUT = 10_000
CLASS_HEADINGS = ("class", "label", "labels")
ROLES = dict(train="train", training="train", val="val", valid="val", validation="val", test="test", testing="test")
# Alone, these further words would be no sign of a split. Beside "train" they are.
ALL_ROLES = ROLES | dict(eval="val", evaluation="val", dev="val", validate="val", holdout="test", heldout="test")
ALL_ROLES |= dict(trn="train", tst="test")


@dataclass
class Split:
    """Some rows of a store of uint8 images, with what is known about each."""

    store: Any  # N×H×W×C, where C is 1 or 3: an array, or ImageFiles or a FramedArray, which index like one
    rows: np.ndarray
    factors: dict[str, np.ndarray] = field(default_factory=dict)  # a value per row; −1 or NaN where it is unknown
    on_gpu: Tensor | None = None
    files: Files | None = None  # if the store was decoded from files
    groups: np.ndarray | None = None  # for each row, the number of its patient or the like; −1 if it is unknown
    array: str = "train"  # in a .npz, the split whose array is the store
    _checksums: np.ndarray | None = field(default=None, init=False, repr=False)  # once they have been asked for

    @staticmethod
    def of(store: np.ndarray | ImageFiles, factors: Mapping[str, Any] | None = None) -> Split:
        columns = {name: np.asarray(values) for name, values in (factors or {}).items()}
        return Split(store, np.arange(len(store)), columns)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: np.ndarray) -> Split:
        factors = {name: values[which] for name, values in self.factors.items()}
        groups = None if self.groups is None else self.groups[which]
        taken = replace(self, rows=self.rows[which], factors=factors, groups=groups, on_gpu=None)
        taken._checksums = None if self._checksums is None else self._checksums[which]
        return taken

    def sample(self, count: int | None, seed: int = 0) -> Split:
        """At most `count` rows, drawn at random and left in order."""
        if count is None or count >= len(self):
            return self
        drawn = np.random.default_rng(seed).permutation(len(self))[:count]
        return self.take(np.sort(drawn))

    def complete(self, names: Sequence[str]) -> Split:
        """The rows for which these factors are all known."""
        known = np.ones(len(self), bool)
        for name in names:
            known &= is_known(self.factors[name])
        return self.take(known)

    def images(self, which: Any = slice(None)) -> Tensor:
        """B×C×H×W uint8."""
        pixels = np.asarray(self.store[self.rows[which]])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def checksums(self) -> np.ndarray:
        """An int64 for each image's decoded pixels, which is the same in a file of any kind and in an array."""
        if self.files is not None:
            return self.files.checksums[self.rows]
        if self._checksums is None:
            blocks = (np.repeat(block, 3 // block.shape[3], axis=3) for block in self.blocks())
            self._checksums = np.array([pixel_checksum(image) for block in blocks for image in block], np.int64)
        return self._checksums

    def blocks(self) -> Iterator[np.ndarray]:
        """An array's images as they were read, a few at a time."""
        store = self.store.array if isinstance(self.store, FramedArray) else self.store
        return (np.ascontiguousarray(store[self.rows[i : i + 256]]) for i in range(0, len(self), 256))

    def names(self) -> list[str]:
        """Each image's file, relative to the data set's folder. An array's images are named by their row in it."""
        if self.files is None:
            return [str(row) for row in self.rows]
        root = os.path.join(self.files.root, "")
        return [os.fsdecode(path).removeprefix(root).replace(os.sep, "/") for path in self.files.paths[self.rows]]


def names_splits(cells: Iterable[str], heading: str) -> bool:
    """Is this column a split? One with `test` beside a word for training is, even if we do not know that word."""
    words = {cell.lower() for cell in cells if cell}
    others = words - ALL_ROLES.keys()
    holds_out = any(ALL_ROLES.get(word) in ("val", "test") for word in words)
    trains = len(others) == 1 or any(word.startswith("train") for word in words)  # as `fit` and `trainval` do
    if others:
        return holds_out and trains and heading.lower() not in CLASS_HEADINGS
    return bool(words)


def is_known(values: np.ndarray) -> np.ndarray:
    return ~np.isnan(values) if values.dtype.kind == "f" else values >= 0


@dataclass
class Data:
    train: Split
    test: Split | None = None
    val: Split | None = None
    values: dict[str, list[str]] = field(default_factory=dict)  # names of a factor's values 0, 1, ...
    label: str | None = None  # the factor that classifiers predict
    centre: float = 1.0  # share of the side that evaluation keeps
    labelled: Split | None = None  # the training images that have a label; `load_data` fills it in
    by_name: bool = False  # whether a file's name decides if it is held out
    published: bool = False  # whether it keeps its paper's protocol and its whole test set
    stored_digest: str = ""  # the hash by which a resumed run knows these very data, if it is not today's
    to_store: dict[str, Any] | None = None  # each image's split and labels, for a trainer's checkpoint
    content: str | None = None  # a hash of a user's own images and labels, before any flag chose among them
    group: str | None = None  # the factor whose values each stay in one split
    aliases: dict[str, str] = field(default_factory=dict)  # other names of factors, such as the class's heading
    spare: list[str] = field(default_factory=list)  # factors that are kept only if a flag names them
    trained_on: int | None = None  # how many test images the checkpoint under test has seen, if that is known
    record: list[dict[str, Any]] = field(default_factory=list)  # the images that that checkpoint was trained on
    name: str = ""  # as --dataset has it
    origin: tuple[Any, ...] = ()  # equal for readings of one data set
    notes: Notes = field(default_factory=Notes)  # what was assumed or left out in reading it

    @property
    def classes(self) -> list[str]:
        return self.values[self.label] if self.label else []

    @property
    def splits(self) -> dict[str, Split]:
        """Those of "train", "val" and "test" that hold images."""
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def pixels_key(self, *more: Any) -> str:
        """A key for the cache, which changes with the images that the probes see, their labels and their decoding."""
        scored = Data(self.labelled or self.train, self.test)
        settings = self.label, self.group, self.published, self.centre, self.train.files and self.train.files.white
        return fingerprint([], digest_splits(scored), digest_sample(scored.train), settings, more, FORMAT)


def digest_splits(data: Data, checksums: Callable[[Split], np.ndarray] = Split.checksums) -> str:
    """A hash of each split's images, in their order, and of their factors."""
    digest = hashlib.sha256()
    for part, split in data.splits.items():
        digest.update(f"{part} {len(split)}".encode())
        for column in (checksums(split), *split.factors.values()):
            digest.update(column.tobytes())
    return digest.hexdigest()[:24]


def digest_sample(split: Split) -> str:
    """The image count, and a hash of every factor and of 64 images."""
    digest = hashlib.sha256(split.sample(64).images().numpy().tobytes())
    for values in split.factors.values():
        digest.update(values.tobytes())
    return f"{len(split)} images, digest {digest.hexdigest()[:12]}"


def units_of(splits: Sequence[Split]) -> np.ndarray:
    """A number for each image of these splits. Copies share one, as do the images of a group: they belong together."""
    picture = np.unique(np.concatenate([split.checksums() for split in splits]), return_inverse=True)[1]
    if splits[0].groups is None:
        return picture
    from scipy.sparse import coo_array, csgraph

    group = np.concatenate([np.asarray(split.groups) for split in splits])
    known, nodes = group >= 0, len(picture) + group.max(initial=0) + 1  # a graph of the pictures, and then the groups
    links = coo_array((known[known], (picture[known], len(picture) + group[known])), shape=(nodes, nodes))
    return csgraph.connected_components(links, directed=False)[1][picture]


def hold_out(
    split: Split, by: str | None = None, share: float = 0.2, by_name: bool = False, together: bool = False
) -> tuple[Split, Split]:
    """(the rest, a random part), stratified by the factor `by`. No seed moves it, so all runs share a test set.

    With `by_name`, files queue by a hash of their names, so one file more or less moves at most one other.
    With `together`, each unit, as `units_of` has them, stays on one side.
    """
    labels = split.factors[by] if by else np.zeros(len(split), int)
    known = labels >= 0
    if by_name:
        order = np.argsort([_hash_name(name) for name in split.names()], kind="stable")
        most = MAX_HELD_OUT // max(1, len(np.unique(labels[known])))  # so that no class's part depends on another's
    else:
        order = np.random.default_rng(20_211_206).permutation(len(split))
        most = MAX_HELD_OUT
        share = min(share, most / max(1, int(known.sum())))

    # A unit queues where its first image does: with its class, or if it has several, with the others that have.
    unit = units_of([split]) if together else np.arange(len(split))
    classes_of: dict[int, list[int]] = defaultdict(list)
    for row in order[known[order]].tolist():
        classes_of[unit[row]].append(labels[row])
    queues: dict[int, list[int]] = defaultdict(list)
    for number, classes in classes_of.items():
        queues[classes[0] if len(set(classes)) == 1 else -1].append(number)

    held: list[int] = []
    for label, queue in queues.items():
        images = sum(len(classes_of[number]) for number in queue)
        wanted = max(1, min(most if label >= 0 else MAX_HELD_OUT, round(share * images)))
        for number in queue[:-1]:  # each queue keeps a unit to train on
            if wanted > 0:
                held.append(number)
                wanted -= len(classes_of[number])
    is_held = np.isin(unit, held)
    return split.take(~is_held), split.take(is_held)


def _hash_name(path: str) -> bytes:
    name = unicodedata.normalize("NFC", path.rpartition("/")[2])
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8]


def join_splits(splits: Sequence[Split]) -> Split:
    """The rows of all `splits`, in order. If their stores differ, the images are copied, in the first one's shape."""
    first, *others = [split for split in splits if len(split)]
    factors = {name: np.concatenate([s.factors[name] for s in (first, *others)]) for name in first.factors}
    groups = None if first.groups is None else np.concatenate([np.asarray(s.groups) for s in (first, *others)])
    if all(split.store is first.store for split in others):
        rows = np.concatenate([s.rows for s in (first, *others)])
        return replace(first, rows=rows, factors=factors, groups=groups, on_gpu=None)
    images = [split.images().expand(-1, 3, -1, -1) for split in (first, *others)]
    images = [F.interpolate(part, images[0].shape[2:], mode="bilinear", antialias=True) for part in images]
    return replace(Split.of(torch.cat(images).permute(0, 2, 3, 1).numpy(), factors), groups=groups)


def to_float(images: Tensor) -> Tensor:
    """uint8 images, grey or colour, as B×3×H×W floats in [0, 1]."""
    return images.contiguous().float().div_(255).expand(-1, 3, -1, -1)

"""A data set in folders: its images, which folders are splits, and the folders below those."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from disentangled_io.base import Notes, UserError, listing, reading, script_of
from disentangled_io.images import IMAGE_SUFFIXES
from disentangled_io.tables import Columns, likeness

ROLES = dict(train="train", training="train", val="val", valid="val", validation="val", test="test", testing="test")
# Alone, these further words would be no sign of a split. Beside "train" they are.
ALL_ROLES = ROLES | dict(eval="val", evaluation="val", dev="val", validate="val", holdout="test", heldout="test")
ALL_ROLES |= dict(trn="train", tst="test")
UNLABELLED = ("unlabeled", "unlabelled")
LITTER = {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_OUR_OUTPUT = re.compile(  # what would pass for images in a folder that one of our scripts wrote to
    r"(curves|neighbours|reconstructions|samples|traversals|tsne|maps|dimensions|contexts|filters)\.png"
    r"|(partition|transfer|maps|dimensions)_\d+\.png|tensorboard"
)
Home = tuple[str, ...]  # the folders on the way to an image


def find_images(folder: Path | str, above: tuple[str, ...] = ()) -> list[str]:
    """Every image file at any depth, in name order, but for litter and our own pictures. Links may not go round."""
    here, ours, found = os.path.realpath(folder), script_of(folder), []
    with reading(folder), os.scandir(folder) as scan:
        entries = [] if here in above else sorted(scan, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    for entry in entries:
        if entry.name[0] == "." or entry.name.lower() in LITTER or (ours and _OUR_OUTPUT.fullmatch(entry.name)):
            continue
        if entry.is_dir():
            found += find_images(entry.path, (*above, here))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            found.append(entry.path)
    return found


def image_names(root: Path) -> list[str]:
    """`find_images`, relative to `root`."""
    start = len(os.path.join(root, ""))
    return [path[start:].replace(os.sep, "/") for path in find_images(root)]


def class_folders(root: Path) -> dict[str, list[str]]:
    """Image files by the name of their folder in `root`. Those that lie in `root` itself come under the name ""."""
    classes: dict[str, list[str]] = {}
    for name in image_names(root):
        classes.setdefault("".join(_home(name)[:1]), []).append(os.path.join(root, name))
    return classes


def read_folder(root: Path, names: list[str], notes: Notes) -> Columns:
    """Any tree, or such trees under train/, val/ and test/. `names` are its `image_names`."""
    home_of = {name: _home(name) for name in names}
    homes = dict.fromkeys(home_of.values())
    wrapper = _wrapper(homes, root.name)
    inner = _below(homes, wrapper)
    roles = _split_folders(root.joinpath(*wrapper), inner)
    starts = {wrapper: "train"}  # where each split's own folders begin
    if roles:
        starts = {(*wrapper, name): "train" for name in _tops(inner) if name.lower() in UNLABELLED}
        classes = _classes(inner, roles["train"])
        for part, name in roles.items():
            starts[(*wrapper, name, *_wrapper(_below(inner, [name]), name, classes if part != "train" else ()))] = part

    placed: dict[Home, tuple[str, Home]] = {}  # each home's split, and its folders below that
    for start, part in starts.items():
        for rest in _below(homes, start):
            unlabelled = any(name.lower() in UNLABELLED for name in (*start[len(wrapper) :][:1], *rest[:1]))
            placed[*start, *rest] = part, () if unlabelled else rest
    if others := {"".join(home[len(wrapper) :][:1]) or "loose images" for home in homes if home not in placed}:
        notes.add(f"Leaving out what lies beside the train and test folders: {listing(sorted(others))}.")

    rows = [(name, *placed[home]) for name, home in home_of.items() if home in placed]
    if not any(part == "train" for _, part, _ in rows):
        raise UserError(f"{root} holds no training images. Looked for {' '.join(IMAGE_SUFFIXES)}.")
    first: dict[tuple[str, Home], int] = {}  # a class's images lie together, as do those of no class
    places = [first.setdefault((part, rest[:1]), row) for row, (_, part, rest) in enumerate(rows)]
    order = sorted(range(len(rows)), key=lambda row: (("val", "train", "test").index(rows[row][1]), places[row]))
    source, parts, rests = zip(*(rows[row] for row in order), strict=True)
    depths = range(max(map(len, rests)))
    folders = [np.array(["".join(rest[depth : depth + 1]) for rest in rests]) for depth in depths]
    return Columns(str(root), list(source), np.array(parts, "U5"), folders)


def _home(name: str) -> Home:
    return tuple(unicodedata.normalize("NFC", name).split("/")[:-1])


def _below(homes: Collection[Home], start: Collection[str]) -> set[Home]:
    return {home[len(start) :] for home in homes if home[: len(start)] == tuple(start)}


def _tops(homes: Collection[Home]) -> list[str]:
    return sorted({home[0] for home in homes if home})


def _classes(homes: Collection[Home], name: str, known: Collection[str] = ()) -> list[str]:
    """The folders in the split folder `name`."""
    inner = _below(homes, [name])
    return _tops(_below(inner, _wrapper(inner, name, known)))


def _wrapper(homes: Collection[Home], outer: str, classes: Collection[str] = ()) -> Home:
    """The lone folders of folders that unpacking an archive leaves in `outer`. None is one of `classes`."""
    if () in homes or len(tops := _tops(homes)) != 1 or tops[0] in classes:
        return ()
    name, inner = tops[0], _below(homes, tops)
    held_out = ROLES.get(name.lower()) in ("val", "test") and not classes  # it never becomes the training set
    return (name, *_wrapper(inner, name, classes)) if name == outer or (inner != {()} and not held_out) else ()


def _split_folders(folder: Path, homes: Collection[Home]) -> dict[str, str]:
    """Which of the top folders is "train", "val" and "test". It is empty if they are classes instead."""
    tops = [name for name in _tops(homes) if name.lower() not in UNLABELLED]
    roles = _splits_by_name(folder, homes, tops)
    return _splits_by_content(folder, homes, tops, roles)


def _splits_by_name(folder: Path, homes: Collection[Home], tops: list[str]) -> dict[str, str]:
    exact = [name for name in tops if name.lower() in ROLES]
    named = exact if len(exact) > 1 else [name for name in tops if _role(name)]
    roles = {str(_role(name)): name for name in named}
    alike = _are_alike(named, homes)
    plainly_splits = alike and "train" in roles and len(named) > 1
    if len(named) < len(tops) and not plainly_splits:  # "train" beside "boat" is a class
        return {}
    if not exact and len(named) < 2:  # and so is "test tube"
        return {}

    if len(roles) < len(named):
        raise UserError(f"{folder} has two folders for one split ({listing(named)}). Keep one.")
    if "train" not in roles:
        raise UserError(f"{folder} has held-out images but no train folder. Add one, or name a folder inside it.")
    if not alike:
        raise UserError(f"in {folder}, {listing(named)} could be splits or classes. Name splits train and test.")
    return roles


def _are_alike(names: list[str], homes: Collection[Home]) -> bool:
    """Folders such as seg_train and seg_test are splits if the rest of their names match, or a class inside does."""
    rests = {tuple(word for word in words_of(name) if word not in ROLES) for name in names}
    inside = Counter(inner for name in names for inner in _tops(_below(homes, [name])))
    return len(rests) == 1 or len(names) in inside.values()


def _splits_by_content(folder: Path, homes: Collection[Home], tops: list[str], roles: dict[str, str]) -> dict[str, str]:
    """`roles`, and more: a folder beside the training folder that has its class folders is a split, and no class."""
    train = roles.get("train") or min((name for name in tops if _role(name) == "train"), key=len, default="")
    classes = _classes(homes, train)
    if not classes:
        return roles
    for name in tops:
        if name == train or name in roles.values():
            continue
        has_its_classes = not set(map(likeness, classes)).isdisjoint(map(likeness, _classes(homes, name, classes)))
        role = ALL_ROLES.get("".join(words_of(name)))
        if has_its_classes and not role:
            role = _role(name)
        if role and role not in ("train", *roles):
            roles = roles | {"train": train, role: name}
        elif has_its_classes:
            raise UserError(f"in {folder}, {name} has the class folders of {train}. Name it val or test, or move it.")
    return roles


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def _role(name: str) -> str | None:
    """The split that a name such as "Test", "seg_train" or "val2017" speaks of."""
    roles = {ROLES[word] for word in words_of(name) if word in ROLES}
    return roles.pop() if len(roles) == 1 else None

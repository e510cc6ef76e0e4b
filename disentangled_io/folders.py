"""A data set in folders: which are splits, and which are classes."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from disentangled_io.base import Notes, UserError, listing
from disentangled_io.decoding import load_files
from disentangled_io.files import reading, script_of
from disentangled_io.images import IMAGE_SUFFIXES
from disentangled_io.labels import Labels, likeness
from disentangled_io.reader import Reader
from disentangled_io.splits import ALL_ROLES, ROLES, Data, is_known
from disentangled_io.tables import read_table, split_heading, table_labels, take_splits

LITTER = {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_OUR_OUTPUT = re.compile(  # what would pass for images in a folder that one of our scripts wrote to
    r"(curves|neighbours|reconstructions|samples|traversals|tsne|maps|dimensions|contexts|filters)\.png"
    r"|(partition|transfer|maps|dimensions)_\d+\.png|tensorboard"
)
Classes = dict[str, list[str]]  # image files by the name of their class folder; "" for those that are in none


def visible(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries in name order, without hidden files, the litter of operating systems, and our own output."""

    def is_only_output(entry: os.DirEntry[str]) -> bool:
        if not (entry.is_dir() and script_of(entry.path)):
            return False
        return not any(inner.is_dir() or inner.name.lower().endswith(IMAGE_SUFFIXES) for inner in _entries(entry.path))

    kept = [entry for entry in _entries(folder) if not is_only_output(entry)]
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with reading(folder), os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in LITTER]
    return [entry for entry in kept if not _OUR_OUTPUT.fullmatch(entry.name)] if script_of(folder) else kept


def find_images(folder: Path | str, above: tuple[str, ...] = ()) -> list[str]:
    """Every image file at any depth. Links are followed, but not in circles."""
    here, found = os.path.realpath(folder), []
    for entry in [] if here in above else visible(folder):
        if entry.is_dir():
            found += find_images(entry.path, (*above, here))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            found.append(entry.path)
    return found


def class_folders(folder: Path) -> dict[str, list[str]]:
    """Image files by class name. Those that lie in `folder` itself come under the name ""."""
    classes: Classes = {}
    for entry in visible(folder):
        if entry.is_dir() and (files := find_images(entry.path, (os.path.realpath(folder),))):
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
        elif not entry.is_dir() and entry.name.lower().endswith(IMAGE_SUFFIXES):
            classes.setdefault("", []).append(entry.path)
    return classes


def load_folder(root: Path, reader: Reader) -> Data:
    """A flat folder, a folder per class, or either of those under train/, val/ and test/."""
    folder, top = unwrap(root, ())
    roles = _with_siblings(folder, top, split_folders(folder, top))
    parts = find_parts(folder, top, roles, reader.notes)
    paths, part_of, folders = flatten(root, parts)
    if reader.label_table:
        table = read_table(Path(reader.label_table).expanduser(), relative_names(paths, root), reader.notes)
        part_of = take_splits(table, split_heading(table), part_of)
        labels = table_labels(table, reader)
    else:
        if not reader.exact_labels:
            _refuse_other_spellings(root, set(folders), set(parts["train"]))
        labels = folder_labels(folders)
    return load_labelled(root, paths, part_of, labels, reader)


def relative_names(paths: Sequence[str], root: Path) -> list[str]:
    return [Path(path).relative_to(root).as_posix() for path in paths]


def find_parts(folder: Path, top: Classes, roles: Mapping[str, str], notes: Notes) -> dict[str, Classes]:
    """The classes of each of "train", "val" and "test". `roles` says which of the folders `top` each one is."""
    if not roles:
        _remark_on_lookalikes(folder, top, notes)
        return {"train": top}
    if others := [name or "loose images" for name in top if name not in roles.values()]:
        notes.add(f"Leaving out what lies beside the train and test folders: {listing(others)}.")
    _, train = unwrap(_folder_of(folder, top[roles["train"]]), ())
    held_out = {part: _folder_of(folder, top[name]) for part, name in roles.items() if part != "train"}
    return {"train": train} | {part: unwrap(path, train)[1] for part, path in held_out.items()}


def _with_siblings(folder: Path, top: Classes, roles: dict[str, str]) -> dict[str, str]:
    """A folder beside the training folder that has its class folders is a split too, and never a class."""
    trains = [name for name in top if _role(name) == "train"]
    train = roles.get("train") or min(trains, key=len, default=None)
    if not train:
        return roles
    classes = set(unwrap(_folder_of(folder, top[train]), ())[1]) - {""}
    for name in [name for name in top if name and name != train and name not in roles.values()]:
        inside = unwrap(_folder_of(folder, top[name]), classes)[1]
        has_its_classes = not set(map(likeness, classes)).isdisjoint(map(likeness, inside))
        role = ALL_ROLES.get(re.sub("[^a-z]", "", name.lower())) or (_role(name) if has_its_classes else None)
        if classes and role not in (None, "train", *roles):
            roles = {**roles, "train": train, str(role): name}
        elif has_its_classes:
            raise UserError(
                f"in {folder}, {name} has the class folders of {train}, so it is no class. If it is a split, "
                "name it val or test. Otherwise move it away."
            )
    return roles


def _folder_of(parent: Path, files: Sequence[str]) -> Path:
    """The folder in `parent` that holds `files`, as its name is spelled on the disk."""
    return parent / Path(files[0]).relative_to(parent).parts[0]


def unwrap(folder: Path, class_names: Iterable[str]) -> tuple[Path, Classes]:
    """Step into a lone folder of folders, as unpacking an archive leaves, unless it is one of `class_names`."""
    classes = class_folders(folder)
    if len(classes) != 1 or "" in classes or set(classes) <= set(class_names):
        return folder, classes
    ((name, files),) = classes.items()
    inner = _folder_of(folder, files)
    if ROLES.get(name.lower()) in ("val", "test") and not class_names and name != folder.name:
        return folder, classes  # held-out images never become the training set
    if name == folder.name or any(Path(file).parent != inner for file in files):
        return unwrap(inner, class_names)
    return folder, classes


def split_folders(folder: Path, top: Classes) -> dict[str, str]:
    """Which of the folders `top` is "train", "val" and "test". It is empty if they are classes instead."""
    exact = [name for name in top if name.lower() in ROLES]
    named = exact if len(exact) > 1 else [name for name in top if _role(name)]
    folders = [name for name in top if name]
    roles = {str(_role(name)): name for name in named}
    if not exact and len(named) < 2:
        return {}

    # Names such as seg_train and seg_test are splits if the rest of the names match, or the classes inside them do.
    inside = [{entry.name for entry in visible(_folder_of(folder, top[name])) if entry.is_dir()} for name in named]
    rests = {tuple(word for word in _words(name) if word not in ROLES) for name in named}
    alike = len(rests) == 1 or bool(set.intersection(*inside))
    if len(named) < len(folders) and not (alike and "train" in roles and len(named) > 1):
        return {}  # "train" beside "boat" is a class, and so is "test tube"
    if len(roles) < len(named):
        raise UserError(f"{folder} has two folders for one split ({listing(named)}). Keep one.")
    if "train" not in roles:
        raise UserError(f"{folder} has held-out images but no train folder. Add one, or name a folder inside it.")
    if not alike:
        raise UserError(
            f"in {folder}, {listing(named)} could be splits or classes. If splits, name them train and test."
        )
    return roles


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def _role(name: str) -> str | None:
    """The split that a name such as "Test", "seg_train" or "val2017" speaks of."""
    roles = {ROLES[word] for word in _words(name) if word in ROLES}
    return roles.pop() if len(roles) == 1 else None


def _remark_on_lookalikes(folder: Path, classes: Classes, notes: Notes) -> None:
    homes = [_folder_of(folder, files) for name, files in classes.items() if name]
    inside = [sorted(entry.name for entry in visible(home) if entry.is_dir()) for home in homes[:10]]
    if len(inside) > 1 and len(inside[0]) > 1 and all(names == inside[0] for names in inside):
        notes.add(
            f"{listing([home.name for home in homes], 3)} are taken as the classes, though each holds the folders "
            f"{listing(inside[0], 3)}. If those are the classes, name the outer ones train and test, or use --labels."
        )


# ---- From labels onwards, class folders and tables are alike ---------------------------------------------------------


def flatten(root: Path, parts: Mapping[str, Classes]) -> tuple[list[str], list[str], list[str]]:
    """Each file's path, split and class folder."""
    if not parts["train"]:
        raise UserError(f"{root} holds no training images. Looked for {' '.join(IMAGE_SUFFIXES)}.")
    rows = []
    for part in sorted(parts, reverse=True):
        rows += [(file, part, name) for name, files in parts[part].items() for file in files]
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _refuse_other_spellings(root: Path, classes: set[str], trained: set[str]) -> None:
    spelling = {likeness(name): name for name in trained if name}
    for name in sorted(classes - trained - {""}):
        if likeness(name) in spelling:
            raise UserError(
                f"in {root}, the held-out class {name!r} and the training class {spelling[likeness(name)]!r} may be "
                "one label or two. Spell them one way, or pass --exact-labels to keep them apart."
            )


def folder_labels(folders: Sequence[str]) -> Labels:
    names = sorted(set(folders) - {""})
    number = {name: i for i, name in enumerate(names)}
    return Labels({"class": np.array([number.get(name, -1) for name in folders])}, {"class": names})


def load_labelled(
    root: Path, paths: Sequence[str], part_of: Sequence[str], labels: Labels, reader: Reader, size: int | None = None
) -> Data:
    """Held-out files of which nothing is known are left unread."""
    part, factors = np.array(part_of), dict(labels.factors)
    if "class" in factors:
        classes = factors["class"]
        trained = set(classes[part == "train"]) - {-1}
        for name in ("val", "test"):
            if len(own := set(classes[part == name]) - {-1}) == 1 and not own & trained:  # as in test/unknown/
                classes[part == name] = -1
    known = np.zeros(len(paths), bool)
    for column in factors.values():
        known |= is_known(column)
    if "class" in factors and len(trained) < 2:
        del factors["class"]

    if factors and (part == "val").any() and not (known[part == "val"].any() or reader.keep_unlabelled):
        raise UserError(
            f"the validation images of {reader.dataset} have no labels: they are in no training class. "
            "Sort them into its class folders, or give every image's class with --labels."
        )
    wanted = known | (part == "train") | reader.keep_unlabelled
    for name, count in Counter(part[~wanted]).items():
        reader.notes.add(f"Leaving out {count} {name} image(s): they have no class to be scored on.")
    if factors and (unlabelled := np.count_nonzero(wanted & ~known)):
        reader.notes.add(f"{unlabelled} image(s) are in no training class, and count as unlabelled.")
    kept = replace(labels, factors={name: column[wanted] for name, column in factors.items()})
    return load_parts(root, list(itertools.compress(paths, wanted)), part[wanted], kept, reader, size)


def load_parts(
    root: Path, paths: Sequence[str], part: np.ndarray, labels: Labels, reader: Reader, size: int | None = None
) -> Data:
    whole = load_files(paths, labels.factors, reader, size)
    assert whole.files
    whole.files.root = os.path.abspath(root)
    train, test, val = (whole.take(part[whole.rows] == name) for name in ("train", "test", "val"))
    return Data(train, test, val, dict(labels.values), by_name=True, aliases=labels.aliases, spare=labels.spare)

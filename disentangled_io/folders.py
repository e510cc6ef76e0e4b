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
from typing import Any

import numpy as np

from disentangled_io.base import Notes, UserError, listing
from disentangled_io.decoding import load_files, stored_size
from disentangled_io.files import reading, script_of
from disentangled_io.images import IMAGE_SUFFIXES
from disentangled_io.labels import Labels
from disentangled_io.reader import Reader
from disentangled_io.splits import ROLES, Data, is_known
from disentangled_io.tables import read_table, table_labels

LITTER = {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_OUR_OUTPUT = re.compile(  # what would pass for images in a folder that one of our scripts wrote to
    r"(curves|neighbours|reconstructions|samples|traversals|tsne|maps|contexts|filters)\.png"
    r"|(partition|transfer|maps)_\d+\.png|tensorboard"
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
    return load_layout(root, find_parts(root, reader.notes), reader)


def load_layout(root: Path, parts: Mapping[str, Classes], reader: Reader, with_table: Any = None) -> Data:
    if not parts["train"]:
        raise UserError(f"{root} holds no training images. Looked for {' '.join(IMAGE_SUFFIXES)}.")
    parts = dict(sorted(parts.items(), reverse=True))
    if reader.label_table:
        paths, part_of, _ = _flatten(parts)
        names = [Path(path).relative_to(root).as_posix() for path in paths]
        data = (with_table or _load_with_table)(paths, names, part_of, reader)
    else:
        data = load_classes(parts, None, reader)
    if data.train.files:  # which all its splits share
        data.train.files.root = os.path.abspath(root)
    return data


def find_parts(root: Path, notes: Notes) -> dict[str, Classes]:
    """The classes of each of "train", "val" and "test" that `root` has."""
    folder, top = _unwrap(root, ())
    roles = _split_folders(folder, top)
    if not roles:
        _remark_on_lookalikes(folder, top, notes)
        return {"train": top}
    if others := [name or "loose images" for name in top if name not in roles.values()]:
        notes.add(f"Leaving out what lies beside the train and test folders: {listing(others)}.")
    _, train = _unwrap(_folder_of(folder, top[roles["train"]]), ())
    held_out = {part: _folder_of(folder, top[name]) for part, name in roles.items() if part != "train"}
    return {"train": train} | {part: _unwrap(path, train)[1] for part, path in held_out.items()}


def _folder_of(parent: Path, files: Sequence[str]) -> Path:
    """The folder in `parent` that holds `files`, as its name is spelled on the disk."""
    return parent / Path(files[0]).relative_to(parent).parts[0]


def _unwrap(folder: Path, class_names: Iterable[str]) -> tuple[Path, Classes]:
    """Step into a lone folder of folders, as unpacking an archive leaves, unless it is one of `class_names`."""
    classes = class_folders(folder)
    if len(classes) != 1 or "" in classes or set(classes) <= set(class_names):
        return folder, classes
    ((name, files),) = classes.items()
    inner = _folder_of(folder, files)
    if ROLES.get(name.lower()) in ("val", "test") and not class_names and name != folder.name:
        return folder, classes  # held-out images never become the training set
    if name == folder.name or any(Path(file).parent != inner for file in files):
        return _unwrap(inner, class_names)
    return folder, classes


def _split_folders(folder: Path, top: Classes) -> dict[str, str]:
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


def load_classes(parts: Mapping[str, Mapping[str, list[str]]], size: int | None, reader: Reader) -> Data:
    """Data from {"train" | "val" | "test": {class name: files}}. Held-out classes are matched by name."""
    paths, part_of, folders = _flatten(parts)
    trained = sorted(set(parts["train"]) - {""})
    spelling = {name.casefold(): name for name in trained} | {name: name for name in trained}
    folders = [spelling.get(name) or spelling.get(name.casefold(), name) for name in folders]
    names = sorted(set(folders) - {""})
    number = {name: i for i, name in enumerate(names)}
    labels = Labels({"class": np.array([number.get(name, -1) for name in folders])}, {"class": names})
    return _load_labelled(paths, part_of, labels, size, reader)


def _load_with_table(paths: list[str], names: list[str], part_of: list[str], reader: Reader) -> Data:
    """The folder's images, with the labels and factors of --labels, and its splits if it has them."""
    exact = reader.exact_labels
    table = read_table(Path(str(reader.label_table)).expanduser(), names, reader.notes, exact)
    part_of = [table.splits.get(i, part) for i, part in enumerate(part_of)]
    return _load_labelled(paths, part_of, table_labels(table, reader.notes, exact), None, reader)


def _flatten(parts: Mapping[str, Mapping[str, list[str]]]) -> tuple[list[str], list[str], list[str]]:
    """Each file's path, split and class folder."""
    rows = [(file, part, name) for part, classes in parts.items() for name, files in classes.items() for file in files]
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _load_labelled(
    paths: Sequence[str], part_of: Sequence[str], labels: Labels, size: int | None, reader: Reader
) -> Data:
    """The classes are those of the training images. Held-out files of which nothing is known are left unread."""
    part, keep_all = np.array(part_of), reader.keep_unlabelled
    factors, values = dict(labels.factors), dict(labels.values)
    if "class" in factors:
        factors["class"], values["class"] = _trained_classes(factors["class"], values["class"], part, reader.notes)
    known = np.zeros(len(paths), bool)
    for column in factors.values():
        known |= is_known(column)
    if len(values.get("class", [])) < 2:
        factors.pop("class", None)

    if factors and (part == "val").any() and not (known[part == "val"].any() or keep_all):
        raise UserError(
            f"the validation images of {reader.dataset} have no labels: they are in no training class. "
            "Sort them into its class folders, or give every image's class with --labels."
        )
    wanted = known | (part == "train") | bool(keep_all)
    for name, count in Counter(part[~wanted]).items():
        reader.notes.add(f"Leaving out {count} {name} image(s): they have no class to be scored on.")
    if factors and (unlabelled := np.count_nonzero(wanted & ~known)):
        reader.notes.add(f"{unlabelled} image(s) are in no training class, and count as unlabelled.")
    kept = replace(labels, factors={name: column[wanted] for name, column in factors.items()}, values=values)
    return load_parts(list(itertools.compress(paths, wanted)), part[wanted], kept, size, reader)


def _trained_classes(
    codes: np.ndarray, names: list[str], part: np.ndarray, notes: Notes
) -> tuple[np.ndarray, list[str]]:
    """The classes numbered anew, with −1 for those that have no training image."""
    trained = np.unique(codes[(part == "train") & (codes >= 0)])
    for code, count in Counter(codes[(codes >= 0) & ~np.isin(codes, trained)]).items():
        notes.add(f"{count} held-out image(s) cannot be scored: the training set has no class {names[code]!r}.")
    return np.where(np.isin(codes, trained), np.searchsorted(trained, codes), -1), [names[code] for code in trained]


def load_parts(paths: Sequence[str], part: np.ndarray, labels: Labels, size: int | None, reader: Reader) -> Data:
    whole = load_files(paths, labels.factors, size or stored_size(paths, reader), reader)
    train, test, val = (whole.take(part[whole.rows] == name) for name in ("train", "test", "val"))
    return Data(train, test, val, labels.values, aliases=labels.aliases, spare=labels.spare)

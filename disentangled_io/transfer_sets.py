"""The data sets of the IP-IRM paper's Table D.2. torchvision fetches and lists most of them."""

from __future__ import annotations

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np

from disentangled_io.base import Args, Notes, UserError, on_main
from disentangled_io.decoding import load_files
from disentangled_io.downloads import download, with_timeout
from disentangled_io.folders import class_folders
from disentangled_io.reader import Reader
from disentangled_io.selection import report_data
from disentangled_io.splits import Data, hold_out
from disentangled_io.weights import EncoderSpec

TRANSFER_SETS = {  # Table D.2, with what torchvision expects under --data-dir
    "aircraft": "fgvc-aircraft-2013b/data",
    "caltech101": "caltech101/101_ObjectCategories",
    "cars": "stanford_cars (cars_train, cars_test, devkit and cars_test_annos_withlabels.mat)",
    "dtd": "dtd/dtd",
    "flowers102": "flowers-102 (jpg, imagelabels.mat and setid.mat)",
    "food101": "food-101",
    "pets": "oxford-iiit-pet (images and annotations)",
    "sun397": "SUN397 (with Training_01.txt and Testing_01.txt from its Partitions.zip)",
    "voc2007": "VOCdevkit/VOC2007",
}
# These have moved, and the older releases of torchvision that we support have their dead addresses.
MOVED = {
    "caltech101": (
        "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
        "3138e1922a9193bfa496528edbbc45d0",
    ),
    "voc_trainval": (
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar",
        "c52e279531787c972589f7e41ab4ae64",
    ),
    "voc_test": (
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar",
        "b6e924de25625d8de591ea690078ad9f",
    ),
}
Listing = tuple[dict[str, list[tuple[Any, Any]]], list[str]]  # (file, label) pairs for each split, and class names


def load_published(args: Args, spec: EncoderSpec, notes: Notes) -> Data:
    """`load_data` for one of TRANSFER_SETS."""
    name = args.dataset.lower()
    parts, names = on_main(lambda: _find_or_fetch(name, Path(args.data_dir).expanduser()))
    files, labels, part_of = [], [], []
    for part, rows in parts.items():
        for file, label in rows:
            files.append(str(file))
            labels.append(label)
            part_of.append(part)
    whole = load_files(
        files, {"class": labels, "part": part_of}, Reader.from_args(args, notes, spec, published=True), spec.image_size
    )
    where = whole.factors.pop("part")
    train, val, test = (whole.take(where == part) for part in ("train", "val", "test"))
    if args.validation:  # validation images take the test set's place
        train, test = (train, val) if val else hold_out(train, "class")
        val = val.take(np.arange(0))
    train = train.sample(args.limit, args.seed)
    data = Data(
        train, test, val, {"class": list(names)}, "class", labelled=train, published=True, name=name, notes=notes
    )
    report_data(name, data)
    return data


def _find_or_fetch(name: str, root: Path) -> Listing:
    try:
        with suppress(OSError, RuntimeError, UserError):
            return list_files(name, root, fetch=False)
        with with_timeout():
            return list_files(name, root, fetch=True)
    except Exception as error:  # torchvision's downloads and parsers raise many kinds
        where = f"Unpack it as {root / TRANSFER_SETS[name]}, or set --data-dir."
        raise UserError(f"{name} is missing or damaged, and could not be fetched ({error}). {where}") from None


def list_files(name: str, root: Path, fetch: bool) -> Listing:
    """torchvision fetches and lists the files; `load_files` decodes them."""
    from torchvision import datasets

    if name == "caltech101":
        return _list_caltech(root, fetch)
    if name == "pets":
        return _list_pets(root, fetch)
    if name == "sun397":
        return _list_sun(root / "SUN397")
    if name == "voc2007":
        return _list_voc(root, fetch)
    kind, parts = {
        "aircraft": (datasets.FGVCAircraft, ("train", "val", "test")),
        "cars": (datasets.StanfordCars, ("train", "test")),
        "dtd": (datasets.DTD, ("train", "val", "test")),
        "flowers102": (datasets.Flowers102, ("train", "val", "test")),
        "food101": (datasets.Food101, ("train", "test")),
    }[name]
    fetch = fetch and name != "cars"  # its address is dead
    found = {}
    for part in parts:
        dataset = kind(root, part, download=fetch, loader=str)  # so an item is (file, label)
        found[part] = [dataset[i] for i in range(len(dataset))]
    return found, dataset.classes


def _list_caltech(root: Path, fetch: bool) -> Listing:
    """30 random images of each class train. torchvision would drop the background class, which the paper keeps."""
    folder = root / TRANSFER_SETS["caltech101"]
    if fetch and not folder.is_dir():
        with zipfile.ZipFile(download(*MOVED["caltech101"], root)) as archive, TemporaryDirectory(dir=root) as scratch:
            shutil.unpack_archive(
                archive.extract("caltech-101/101_ObjectCategories.tar.gz", scratch), scratch, filter="data"
            )
            folder.parent.mkdir(exist_ok=True)
            shutil.move(Path(scratch, folder.name), folder)
    classes = class_folders(folder)
    rng = np.random.default_rng(0)
    train, test = [], []
    for label, files in enumerate(classes.values()):
        shuffled = [(file, label) for file in rng.permutation(files)]
        train += shuffled[:30]
        test += shuffled[30:]
    return {"train": train, "test": test}, list(classes)


def _list_pets(root: Path, fetch: bool) -> Listing:
    from torchvision import datasets

    found = {}
    for part, published in (("train", "trainval"), ("test", "test")):
        pets = datasets.OxfordIIITPet(root, published, download=fetch)
        found[part] = list(zip(pets._images, pets._labels, strict=True))
    return found, pets.classes


def _list_sun(folder: Path) -> Listing:
    """Its download is dead, and torchvision does not know its splits. A line is like /a/abbey/sun_x.jpg."""
    class_folders = (folder / "ClassName.txt").read_text().split()
    found = {}
    for part, listing in (("train", "Training_01.txt"), ("test", "Testing_01.txt")):
        files = (folder / listing).read_text().split()
        found[part] = [(f"{folder}{file}", class_folders.index(file.rpartition("/")[0])) for file in files]
    return found, [name[len("/a/") :] for name in class_folders]


def _list_voc(root: Path, fetch: bool) -> Listing:
    from torchvision import datasets

    def classes_in(annotation: str) -> set[str]:
        objects = ElementTree.parse(annotation).findall("object")
        return {each.findtext("name", "") for each in objects if each.findtext("difficult") != "1"}

    present = {}  # part -> file -> class names
    for part in ("train", "val", "test"):
        absent = not (root / TRANSFER_SETS["voc2007"] / f"ImageSets/Main/{part}.txt").exists()
        if fetch and absent:
            shutil.unpack_archive(
                download(*MOVED["voc_test" if part == "test" else "voc_trainval"], root), root, filter="data"
            )
        voc = datasets.VOCDetection(root, "2007", part)
        present[part] = dict(zip(voc.images, map(classes_in, voc.annotations), strict=True))
    names = sorted(set().union(*present["train"].values()))
    found = {}
    for part, images in present.items():
        found[part] = [(file, [name in classes for name in names]) for file, classes in images.items()]
    return found, names

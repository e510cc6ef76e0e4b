"""The data sets of the IP-IRM paper's Table D.2. torchvision fetches and lists most of them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from disentangled_io.base import Args, Notes, UserError, on_main
from disentangled_io.decoding import load_files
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
        with suppress(OSError, RuntimeError):
            return list_files(name, root, download=False)
        return list_files(name, root, download=True)
    except Exception as error:  # torchvision's downloads and parsers raise many kinds
        where = f"Unpack it as {root / TRANSFER_SETS[name]}, or set --data-dir."
        raise UserError(f"{name} is missing or damaged, and could not be fetched ({error}). {where}") from None


def list_files(name: str, root: Path, download: bool) -> Listing:
    """torchvision fetches and lists the files; `load_files` decodes them."""
    from torchvision import datasets

    if name == "caltech101":
        return _list_caltech(root, download)
    if name == "pets":
        return _list_pets(root, download)
    if name == "sun397":
        return _list_sun(root / "SUN397")
    if name == "voc2007":
        return _list_voc(root, download)
    kind, parts = {
        "aircraft": (datasets.FGVCAircraft, ("train", "val", "test")),
        "cars": (datasets.StanfordCars, ("train", "test")),
        "dtd": (datasets.DTD, ("train", "val", "test")),
        "flowers102": (datasets.Flowers102, ("train", "val", "test")),
        "food101": (datasets.Food101, ("train", "test")),
    }[name]
    download = download and name != "cars"  # its address is dead
    found = {}
    for part in parts:
        dataset = kind(root, part, download=download, loader=str)  # so an item is (file, label)
        found[part] = [dataset[i] for i in range(len(dataset))]
    return found, dataset.classes


def _list_caltech(root: Path, download: bool) -> Listing:
    """30 random images of each class train. torchvision would drop the background class, which the paper keeps."""
    from torchvision import datasets

    folder = root / TRANSFER_SETS["caltech101"]
    if not folder.is_dir():
        datasets.Caltech101(root, download=download)
    classes = class_folders(folder)
    rng = np.random.default_rng(0)
    train, test = [], []
    for label, files in enumerate(classes.values()):
        shuffled = [(file, label) for file in rng.permutation(files)]
        train += shuffled[:30]
        test += shuffled[30:]
    return {"train": train, "test": test}, list(classes)


def _list_pets(root: Path, download: bool) -> Listing:
    from torchvision import datasets

    found = {}
    for part, published in (("train", "trainval"), ("test", "test")):
        pets = datasets.OxfordIIITPet(root, published, download=download)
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


def _list_voc(root: Path, download: bool) -> Listing:
    from torchvision import datasets

    def classes_in(annotation: str) -> set[str]:
        objects = ElementTree.parse(annotation).findall("object")
        return {each.findtext("name", "") for each in objects if each.findtext("difficult") != "1"}

    present = {}  # part -> file -> class names
    for part in ("train", "val", "test"):
        absent = not (root / TRANSFER_SETS["voc2007"] / f"ImageSets/Main/{part}.txt").exists()
        voc = datasets.VOCDetection(root, "2007", part, download and absent)
        present[part] = dict(zip(voc.images, map(classes_in, voc.annotations), strict=True))
    names = sorted(set().union(*present["train"].values()))
    found = {}
    for part, images in present.items():
        found[part] = [(file, [name in classes for name in names]) for file, classes in images.items()]
    return found, names

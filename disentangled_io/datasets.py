"""The data sets that have a name, from the files that their authors publish."""

from __future__ import annotations

import difflib
import functools
import gzip
import itertools
import os
import pickletools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from disentangled_io.arrays import read_arrays
from disentangled_io.base import UserError, bar
from disentangled_io.decoding import load_files
from disentangled_io.downloads import locate, unpack
from disentangled_io.files import cached_images, content_key, reading
from disentangled_io.folders import Classes, class_folders, flatten, folder_labels, load_folder, load_labelled
from disentangled_io.images import IMAGE_SUFFIXES
from disentangled_io.labels import number_values
from disentangled_io.reader import Reader
from disentangled_io.splits import Data, Split, hold_out

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
SOURCES = {  # name: (address, checksum)
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
    "stl10": ("http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz", "91f7769df0f17e558f3565bffb0c7dfb"),
    "dsprites": (
        "https://github.com/deepmind/dsprites-dataset/raw/master/dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz",
        "7da33b31b13a06f4b04a70402ce90c2e",
    ),
    "shapes3d": (
        "https://storage.googleapis.com/3d-shapes/3dshapes.h5",
        "0a0f6ed98baff276a50f3a081a7434d788da63cb135a98189b2a5b5769be1785",
    ),
    "analogy": ("http://www.scottreed.info/files/nips2015-analogy-data.tar.gz", "4e866a7919c1beedf53964e6f7a23686"),
}
IMAGENET100 = """
n01558993 n01692333 n01729322 n01735189 n01749939 n01773797 n01820546 n01855672 n01978455 n01980166 n01983481 n02009229
n02018207 n02085620 n02086240 n02086910 n02087046 n02089867 n02089973 n02090622 n02091831 n02093428 n02099849 n02100583
n02104029 n02105505 n02106550 n02107142 n02108089 n02109047 n02113799 n02113978 n02114855 n02116738 n02119022 n02123045
n02138441 n02172182 n02231487 n02259212 n02326432 n02396427 n02483362 n02488291 n02701002 n02788148 n02804414 n02859443
n02869837 n02877765 n02974003 n03017168 n03032252 n03062245 n03085013 n03259280 n03379051 n03424325 n03492542 n03494278
n03530642 n03584829 n03594734 n03637318 n03642806 n03764736 n03775546 n03777754 n03785016 n03787032 n03794056 n03837869
n03891251 n03903868 n03930630 n03947888 n04026417 n04067472 n04099969 n04111531 n04127249 n04136333 n04229816 n04238763
n04336792 n04418357 n04429376 n04435653 n04485082 n04493381 n04517823 n04589890 n04592741 n07714571 n07715103 n07753275
n07831146 n07836838 n13037406 n13040303
""".split()


def coloured_digits(parts: Sequence[tuple[np.ndarray, np.ndarray]], reader: Reader) -> Data:
    """Colour (images, digits) for train, test and val. With probability `bias`, 0-4 are red and 5-9 green."""
    train_bias = reader.colour_bias or 0.5
    test_bias = train_bias if reader.test_colour_bias is None else reader.test_colour_bias
    splits = []
    for i, (images, digits) in enumerate(parts):
        follows_rule = np.random.default_rng(i).random(len(digits)) < (test_bias if i else train_bias)
        green = np.where(follows_rule, digits >= 5, digits < 5).astype(np.int64)  # the channel: 0 is red
        pixels = np.zeros((*images.shape, 3), np.uint8)
        pixels[np.arange(len(images)), :, :, green] = images
        splits.append(Split.of(pixels, {"digit": digits.astype(np.int64), "colour": green}))
    names = {"digit": list("0123456789"), "colour": ["red", "green"]}
    return Data(splits[0], splits[1], splits[2] if len(splits) > 2 else None, names)


def _small_digits() -> list[tuple[np.ndarray, np.ndarray]]:
    """(8×8 images, digits) for train and test: the UCI digits that scikit-learn ships."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * 255 / 16).round().astype(np.uint8)
    parts = hold_out(Split.of(images, {"digit": digits.target}), "digit")
    return [(images[part.rows], part.factors["digit"]) for part in parts]


def load_cdigits(reader: Reader) -> Data:
    return coloured_digits(_small_digits(), reader)


def _load_palette(reader: Reader) -> Data:
    """White digits on backgrounds that say nothing of the digit, but tell images apart at a glance."""
    palette = np.array(list(itertools.product((0, 80, 160), repeat=3)))  # 27×3
    splits = []
    for i, (images, digits) in enumerate(_small_digits()):
        background = np.random.default_rng(i).integers(len(palette), size=len(images))
        colour, ink = palette[background][:, None, None, :], images[..., None] / 255
        pixels = (colour + ink * (255 - colour)).round().astype(np.uint8)
        splits.append(Split.of(pixels, {"digit": digits.astype(np.int64), "background": background}))
    names = {"digit": list("0123456789"), "background": [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in palette]}
    return Data(splits[0], splits[1], None, names)


def load_cmnist(reader: Reader) -> Data:
    def read(name: str) -> np.ndarray:
        path = locate(
            reader.data_dir, f"{name}*", ("MNIST/raw", "MNIST", "mnist"), f"{MNIST_URL}{name}.gz", MNIST_MD5[name]
        )
        with reading(path):
            raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            dimensions = raw[3]
            shape = np.frombuffer(raw, ">i4", count=dimensions, offset=4)
            return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)

    images, digits, test_images, test_digits = map(read, MNIST_MD5)
    cut = len(images) * 5 // 6  # 50,000 for training; the other 10,000 are the validation set
    train, val = (images[:cut], digits[:cut]), (images[cut:], digits[cut:])
    return coloured_digits([train, (test_images, test_digits), val], reader)


def scan_cifar(path: Path) -> dict[str, list[Any]]:
    """The literals that follow each key of a CIFAR file. It is a pickle, so its opcodes are read and never run."""
    keys = "data labels fine_labels coarse_labels filenames batch_label label_names fine_label_names coarse_label_names"
    found: dict[str, list[Any]] = {key: [] for key in [*keys.split(), "num_vis", "num_cases_per_batch"]}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(path.read_bytes()):
        if re.search("STRING|BYTE|UNICODE", opcode.name) and value is not None:
            text = value if isinstance(value, str) else bytes(value).decode("latin-1")
            if text in found:
                current = found[text]
            elif text != "latin1":  # Python 3 names this codec when it writes bytes in the old protocol
                current.append(text)
        elif "INT" in opcode.name:
            current.append(value)
    return found


def load_cifar(name: str, reader: Reader) -> Data:
    folder = Path(reader.data_dir).expanduser() / name
    if (folder / "train").is_dir():
        reader.notes.add(f"Reading {name} from the image folder {folder}")
        return replace(load_folder(folder, reader), by_name=False)
    if name == "cifar10":
        meta = locate(reader.data_dir, "batches.meta", ("cifar-10-batches-py",), *SOURCES[name])
        train, test, prefix = [f"data_batch_{i}" for i in range(1, 6)], ["test_batch"], ""
    else:
        meta = locate(reader.data_dir, "meta", ("cifar-100-python",), *SOURCES[name])
        train, test, prefix = ["train"], ["test"], "fine_"

    def read(files: Sequence[str]) -> Split:
        images, labels = [], []
        for path in map(meta.with_name, files):
            with reading(path):
                found = scan_cifar(path)
                own_labels = found[f"{prefix}labels"]
                pixels = max((item for item in found["data"] if isinstance(item, str)), key=len).encode("latin-1")
                images.append(np.frombuffer(pixels, np.uint8).reshape(len(own_labels), 3, 32, 32))
                labels += own_labels
        return Split.of(np.concatenate(images).transpose(0, 2, 3, 1).copy(), {"class": labels})

    with reading(meta):
        names = scan_cifar(meta)[f"{prefix}label_names"]
    return Data(read(train), read(test), None, {"class": names})


def load_stl10(reader: Reader) -> Data:
    folder = locate(
        reader.data_dir, "train_X.bin", ("stl10_binary", "stl10/stl10_binary", "stl10"), *SOURCES["stl10"]
    ).parent

    def load(*parts: str) -> Split:
        paths = [folder / f"{part}_X.bin" for part in parts]
        known = np.fromfile(folder / f"{parts[0]}_y.bin", np.uint8).astype(np.int64) - 1
        arrays: list[np.ndarray] = []
        for path in paths:
            with reading(path):  # stored column by column
                count = -1 if arrays else len(known)
                arrays.append(np.memmap(path, np.uint8, "r").reshape(count, 3, 96, 96).transpose(0, 3, 2, 1))

        def blocks() -> Iterator[np.ndarray]:
            for images in arrays:
                for start in range(0, len(images), 512):
                    yield images[start : start + 512]

        store = cached_images(content_key(paths), blocks)
        return Split.of(store, {"class": np.pad(known, (0, len(store) - len(known)), constant_values=-1)})

    names = "airplane bird car cat deer dog horse monkey ship truck".split()
    return Data(load("train", "unlabeled"), load("test"), None, {"class": names})


def load_dsprites(reader: Reader) -> Data:
    url, md5 = SOURCES["dsprites"]
    data = read_arrays(
        locate(reader.data_dir, url.rsplit("/", 1)[-1], ("dsprites", "dsprites-dataset"), url, md5), reader
    )
    data.train.factors.pop("colour", None)  # always white
    return data


def load_shapes3d(reader: Reader, count: int | None = 100_000) -> Data:
    """`count` images drawn at random, as in the IP-IRM paper, or with None all 480,000, as in DisCont's."""
    import h5py

    path = locate(reader.data_dir, "3dshapes.h5", ("shapes3d", "3dshapes"), *SOURCES["shapes3d"])
    with reading(path), h5py.File(path) as file:
        images = file["images"]
        rows = np.sort(np.random.default_rng(0).permutation(len(images))[:count])
        names = ("floor_hue", "wall_hue", "object_hue", "scale", "shape", "orientation")
        levels = [np.unique(column, return_inverse=True)[1][rows] for column in file["labels"][:].T]

        def blocks() -> Iterator[np.ndarray]:
            # One compressed chunk spans 15,000 images, so read whole chunks and never one image.
            step = max(1000, images.chunks[0] if images.chunks else 0)
            for start in bar(range(0, len(images), step), "reading 3dshapes.h5"):
                wanted = rows[(rows >= start) & (rows < start + step)]
                yield images[start : start + step][wanted - start]

        labels = number_values(dict(zip(names, levels, strict=True)))
        whole = Split.of(cached_images(content_key([path], len(rows)), blocks), labels.factors)
    return Data(*hold_out(whole, share=0.1), None, labels.values)


def load_cars3d(reader: Reader) -> Data:
    from scipy.io import loadmat

    first = locate(
        reader.data_dir, "car_*_mesh.mat", ("cars3d", "cars3d/raw", "cars", "data/cars"), *SOURCES["analogy"]
    )
    paths = sorted(first.parent.glob("car_*_mesh.mat"))
    if (names := first.with_name("list.txt")).exists():
        paths = [path for path in paths if path.stem in names.read_text().split()]

    def blocks() -> Iterator[np.ndarray]:
        for path in bar(paths, "reading Cars3D"):
            with reading(path):
                views = loadmat(path, variable_names=["im"])["im"].transpose(4, 3, 0, 1, 2).reshape(96, 128, 128, 3)
            yield np.array([Image.fromarray(view).resize((64, 64), Image.Resampling.LANCZOS) for view in views])

    car, elevation, azimuth = np.indices((len(paths), 4, 24)).reshape(3, -1)
    labels = number_values({"elevation": elevation, "azimuth": azimuth, "object": car})
    if len(paths) != 183:
        reader.notes.add(f"{first.parent} holds {len(paths)} cars; the whole of Cars3D has 183.")
    return Data(Split.of(cached_images(content_key(paths), blocks), labels.factors), values=labels.values)


def load_sprites(reader: Reader) -> Data:
    import h5py
    from scipy.io import loadmat

    index = locate(
        reader.data_dir, "sprites_splits.mat", ("sprites", "sprites/raw", "data/sprites"), *SOURCES["analogy"]
    )
    paths = {int(p.stem[8:]): p for p in sorted(index.parent.glob("sprites_*.mat")) if p.stem[8:].isdigit()}
    if len(paths) < 2:
        raise UserError(f"{index.parent} must hold sprites_0.mat, sprites_1.mat and so on, beside {index.name}.")

    def blocks() -> Iterator[np.ndarray]:
        for path in bar(paths.values(), "reading Sprites"):
            with reading(path), h5py.File(path) as file:
                frames = np.concatenate([file[animation][:] for animation in file["sprites"][:].ravel()])
                yield (frames.reshape(-1, 3, 60, 60).transpose(0, 3, 2, 1) * 255).round()

    rows = []
    for character, path in paths.items():
        with reading(path), h5py.File(path) as file:
            for i, animation in enumerate(file["sprites"][:].ravel()):
                rows += [(*file["labels"][:].ravel(), i, character)] * len(file[animation])
    *columns, characters = np.array(rows, np.int64).T
    names = ("sex", "body", "armour", "hair", "arms", "greaves", "weapon", "animation")
    labels = number_values(dict(zip(names, columns, strict=True)))
    whole = Split.of(cached_images(content_key(paths.values()), blocks), labels.factors)
    with reading(index):  # it counts characters from 1, and the file names from 0
        test, val = (np.isin(characters + 1, loadmat(index)[key]) for key in ("testidx", "validx"))
    if len(paths) != 672:
        reader.notes.add(f"{index.parent} holds {len(paths)} characters; the whole of Sprites has 672.")
    if not (test | val).any():
        test = characters == characters.max()
    return Data(whole.take(~test & ~val), whole.take(test), whole.take(val), labels.values)


def load_imagenet(name: str, reader: Reader) -> Data:
    root, places = Path(reader.data_dir).expanduser(), list(dict.fromkeys(("imagenet", name)))

    def find(published: str) -> Classes:
        for place in reversed(places):
            if (root / place / published).is_dir():
                return class_folders(root / place / published)
        archive = f"ILSVRC2012_img_{published}.tar"
        if not any((root / place / archive).exists() for place in (*places, "")):
            raise UserError(
                f"ImageNet has no public download. Get {archive} from image-net.org and put it in {root / 'imagenet'}, "
                f"or put a folder per class in {root / 'imagenet' / published}."
            )
        return class_folders(unpack(locate(reader.data_dir, archive, places)))

    parts = {"train": find("train"), "test": find("val")}
    if list(parts["test"]) == [""]:  # as published, the validation images lie in one folder
        kit = unpack(locate(reader.data_dir, "ILSVRC2012_devkit_t12.tar.gz", places))
        parts["test"] = _sort_imagenet_val(parts["test"][""], kit / "ILSVRC2012_devkit_t12" / "data")
    if name == "imagenet100":
        for part, classes in parts.items():
            parts[part] = {wnid: files for wnid, files in classes.items() if wnid in IMAGENET100}
    if not parts["train"]:
        raise UserError(f"{root / 'imagenet'} holds none of the class folders of {name}, such as {IMAGENET100[0]}.")
    paths, part_of, folders = flatten(root, parts)
    home = Path(os.path.commonpath([os.path.abspath(path) for path in (paths[0], paths[-1])]))
    data = load_labelled(home, paths, part_of, folder_labels(folders), reader, (reader.image_size or 224) * 8 // 7)
    return replace(data, by_name=False, centre=1.0 if reader.framing else 7 / 8)


def _sort_imagenet_val(paths: Sequence[str], kit: Path) -> Classes:
    from scipy.io import loadmat

    classes: Classes = {}
    with reading(kit):
        synsets = loadmat(kit / "meta.mat", squeeze_me=True)["synsets"]  # each starts with its label and WordNet id
        wnids = {int(row[0]): str(row[1]) for row in synsets}
        truth = (kit / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
        for path in paths:
            number = int(Path(path).stem[-8:])  # counted from 1
            classes.setdefault(wnids[int(truth[number - 1])], []).append(path)
    return classes


DATASETS: dict[str, Callable[[Reader], Data]] = {
    "cdigits": load_cdigits,
    "palette": _load_palette,
    "cmnist": load_cmnist,
    "cifar10": functools.partial(load_cifar, "cifar10"),
    "cifar100": functools.partial(load_cifar, "cifar100"),
    "stl10": load_stl10,
    "dsprites": load_dsprites,
    "shapes3d": load_shapes3d,
    "shapes3d_full": functools.partial(load_shapes3d, count=None),
    "cars3d": load_cars3d,
    "sprites": load_sprites,
    "imagenet": functools.partial(load_imagenet, "imagenet"),
    "imagenet100": functools.partial(load_imagenet, "imagenet100"),
}


def is_published(dataset: str) -> bool:
    """Does it keep its paper's protocol? Our two sets of small digits are scored as a user's own data are."""
    return dataset.lower() in DATASETS.keys() - {"cdigits", "palette"}


def default_data_dir() -> str:
    return os.environ.get("IPIRM_DATA") or "data"


def read_dataset(reader: Reader) -> Data:
    """A named data set, a folder, a .npz or one image, with the splits that it comes with."""
    name, path = reader.dataset.lower(), Path(reader.dataset).expanduser()
    if name not in ("cdigits", "cmnist") and (reader.colour_bias, reader.test_colour_bias) != (None, None):
        raise UserError("--colour-bias and --test-colour-bias apply only to cdigits and cmnist.")
    if reader.label_table and (name in DATASETS or path.is_file()):
        raise UserError(f"--labels names image files, so it needs a folder, and {reader.dataset} is not read as one.")
    if name in DATASETS:
        return DATASETS[name](reader)
    if path.is_dir():
        return load_folder(path, reader)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_arrays(path, reader)
    if path.is_file() and path.name.lower().endswith(IMAGE_SUFFIXES):
        return Data(load_files([str(path)], {}, reader))
    if path.exists():
        raise UserError(f"{path} is neither a folder nor a .npz file. If it is an archive, unpack it first.")
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, DATASETS, 1))
    raise UserError(f"{reader.dataset!r} is no folder, file or data set.{guess} Data sets: {', '.join(DATASETS)}.")

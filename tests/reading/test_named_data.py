"""Named data sets, from small files in their published formats and from real ones."""

import gzip
import os
import pickle
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from helpers import load, patterned, pixels, refused, save_images, write_stl10
from PIL.JpegImagePlugin import JpegImageFile
from scipy.io import savemat

import common
import simclr_ipirm
from disentangled_io.named import IMAGENET100, MNIST_MD5, SOURCES, load_shapes3d


def pack(archive, folder, inside):
    Path(archive).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz" if str(archive).endswith("gz") else "w") as tar:
        tar.add(folder, inside)


def test_colour_follows_the_digit_as_asked():
    def tied(split):
        assert (pixels(split).max((1, 2)).argmax(1) == split.factors["colour"]).all()
        return np.mean((split.factors["digit"] >= 5) == split.factors["colour"])

    assert tied(load("cdigits").train) == pytest.approx(0.5, abs=0.04)
    biased = load("cdigits", "--colour-bias 0.9 --test-colour-bias 0.1")
    assert (tied(biased.train), tied(biased.test)) == pytest.approx((0.9, 0.1), abs=0.04)


def test_limit_is_a_seeded_random_draw():
    first, again, other = (load("cdigits", "--limit 100 --seed", seed).train.rows.tolist() for seed in (0, 0, 1))
    assert first == again != other and len(set(first)) == 100 and max(first) > 1000


def test_mnist_files():
    images, digits = patterned(range(12), 28)[..., 0], np.arange(12, dtype=np.uint8) % 10
    Path("data/MNIST/raw").mkdir(parents=True)
    for name in MNIST_MD5:
        array = images if "images" in name else digits
        raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
        Path(f"data/MNIST/raw/{name}.gz").write_bytes(gzip.compress(raw))
    data = load("cmnist")
    assert (pixels(data.train).sum(3) == images[:10]).all() and data.val.factors["digit"].tolist() == [0, 1]
    Path(f"data/MNIST/raw/{name}.gz").write_bytes(gzip.compress(raw)[:-12])
    assert f"{name}.gz is truncated" in refused("simclr_ipirm --dataset cmnist")


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_archives_are_read_without_unpickling(name, monkeypatch):
    images, ten = patterned(range(3), 32), name == "cifar10"
    prefix, folder = (b"", "cifar-10-batches-py") if ten else (b"fine_", "cifar-100-python")
    batch = {b"batch_label": b"batch", prefix + b"labels": [2, 0, 1], b"coarse_labels": [1, 1, 1]}
    batch |= {b"data": images.transpose(0, 3, 1, 2).reshape(3, -1), b"filenames": [b"a.png", b"b.png", b"c.png"]}
    files = dict.fromkeys(
        [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"] if ten else ["train", "test"], batch
    )
    files["batches.meta" if ten else "meta"] = {prefix + b"label_names": [b"ant", b"bee", b"cat"], b"num_vis": 3072}
    Path(folder).mkdir()
    for file, content in files.items():
        Path(folder, file).write_bytes(pickle.dumps(content, 2))
    archive = Path("data") / SOURCES[name][0].rsplit("/", 1)[1]
    pack(archive, folder, folder)
    with monkeypatch.context() as patch:
        for function in ("load", "loads", "Unpickler"):
            patch.delattr(pickle, function)
        data = load(name)
    assert data.classes == ["ant", "bee", "cat"] and len(data.train) == (15 if ten else 3)
    assert (pixels(data.test) == images).all() and data.test.factors["class"].tolist() == [2, 0, 1]
    os.truncate(archive, archive.stat().st_size // 2)
    assert f"{archive} is truncated" in refused("simclr_ipirm --dataset", name)


def test_stl10_agrees_with_torchvision(monkeypatch):
    from torchvision.datasets import STL10

    write_stl10("data")
    monkeypatch.setattr(STL10, "_check_integrity", lambda self: True)
    data = load("stl10")
    for split, name in ((data.train, "train+unlabeled"), (data.test, "test")):
        theirs = STL10("data", name)
        assert (split.images().numpy() == theirs.data).all() and (split.factors["class"] == theirs.labels).all()
    assert (len(data.train), len(data.labelled)) == (21, 10)


def test_dsprites_leaves_its_pickled_metadata_unread():
    classes = np.indices((1, 3, 2, 2, 2, 2)).reshape(6, -1).T
    Path("data").mkdir()
    name = SOURCES["dsprites"][0].rsplit("/", 1)[1]
    images = (patterned(range(48), 64)[..., 0] > 90).astype(np.uint8)
    np.savez(f"data/{name}", imgs=images, latents_classes=classes, latents_values=classes / 2, metadata=np.array({}))
    data = load("dsprites")
    assert list(data.train.factors) == ["shape", "scale", "orientation", "x", "y"]
    assert (pixels(data.test)[..., 0] == 255 * images[data.test.rows]).all()
    assert (data.test.factors["shape"] == classes[data.test.rows, 1]).all()


def test_shapes3d_is_read_in_blocks_and_split_at_random(monkeypatch):
    levels = np.indices((3, 2, 2, 4, 4, 6)).reshape(6, -1).T
    images = np.zeros((len(levels), 8, 8, 3), np.uint8)
    images[:, 0, :6, 0] = levels
    Path("data").mkdir()
    with h5py.File("data/3dshapes.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(1000, 4, 4, 1), compression="gzip")
        file["labels"] = levels * 0.1 - 30
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda self, key: reads.append(self.name) or read(self, key))
    data = load("shapes3d")
    assert (len(data.train), len(data.test)) == (1037, 115) and set(data.test.factors["floor_hue"]) == {0, 1, 2}
    assert (np.stack(list(data.test.factors.values()), 1) == pixels(data.test)[:, 0, :6, 0]).all()
    three = load("shapes3d", "--factors scale shape orientation").test
    assert (np.stack(list(three.factors.values()), 1) == pixels(three)[:, 0, 3:6, 0]).all()
    assert reads.count("/images") == 2
    monkeypatch.setitem(common.DATASETS, "shapes3d", lambda reader: load_shapes3d(reader, count=500))
    sizes = [sum(map(len, load(name).splits.values())) for name in ("shapes3d", "shapes3d_full")]
    assert sizes == [500, len(levels)]


def test_the_palette_says_nothing_of_the_digit():
    data = load("palette")
    corners = ["#{:02x}{:02x}{:02x}".format(*pixel) for pixel in pixels(data.train)[:, 0, 0]]
    assert corners == [data.values["background"][i] for i in data.train.factors["background"]]
    assert data.label == "digit" and abs(np.corrcoef(*data.train.factors.values())[0, 1]) < 0.1


def test_cars3d_from_its_archive():
    Path("cars").mkdir()
    for car in (1, 2, 3):
        views = np.zeros((128, 128, 3, 24, 4), np.uint8)
        views[:, :, 0], views[:, :, 1], views[:, :, 2] = np.arange(4), np.arange(24)[:, None], car - 1
        savemat(f"cars/car_00{car}_mesh.mat", {"im": views}, do_compression=True)
    Path("cars/list.txt").write_text("car_001_mesh\ncar_002_mesh\n")
    pack("data/nips2015-analogy-data.tar.gz", "cars", "data/cars")
    data = load("cars3d")
    assert len(data.train) + len(data.test) == 192
    assert (np.stack(list(data.test.factors.values()), 1) == pixels(data.test)[:, 9, 9]).all()


def test_sprites_are_split_by_character():
    Path("data/sprites").mkdir(parents=True)
    frames = patterned(range(4), 60)
    for character in range(3):
        with h5py.File(f"data/sprites/sprites_{character}.mat", "w") as file:
            rows = frames.transpose(0, 3, 2, 1).reshape(2, 2, -1) / 255
            links = [[file.create_dataset(f"#refs#/{i}", data=part).ref] for i, part in enumerate(rows)]
            file.create_dataset("sprites", data=links, dtype=h5py.ref_dtype)
            file["labels"] = np.full((7, 1), float(character))
    savemat("data/sprites/sprites_splits.mat", {"trainidx": [2], "validx": [3], "testidx": [1]})
    data = load("sprites")
    assert [set(split.factors["hair"]) for split in (data.test, data.train, data.val)] == [{0}, {1}, {2}]
    assert (pixels(data.test) == frames).all() and data.test.factors["animation"].tolist() == [0, 0, 1, 1]


def test_imagenet_from_its_three_archives(monkeypatch):
    monkeypatch.setattr("disentangled_io.named.IMAGENET100", IMAGENET100[:2])
    assert "ILSVRC2012_img_train.tar" in refused("simclr_ipirm --dataset imagenet")
    wnids = ["n00000001", *IMAGENET100[:2]]
    for i, wnid in enumerate(wnids):
        save_images(wnid, patterned([i] * 2), ".JPEG")
        pack(f"classes/{wnid}.tar", wnid, ".")
    pack("data/imagenet/ILSVRC2012_img_train.tar", "classes", ".")
    save_images("val", patterned([1, 2, 0]), ".JPEG")
    for i in range(3):
        os.rename(f"val/{i:03d}.JPEG", f"val/ILSVRC2012_val_{i + 1:08d}.JPEG")
    pack("data/imagenet/ILSVRC2012_img_val.tar", "val", ".")
    Path("kit").mkdir()
    synsets = np.array([(3 - i, wnid) for i, wnid in enumerate(wnids)], [("ILSVRC2012_ID", "i4"), ("WNID", "U9")])
    savemat("kit/meta.mat", {"synsets": synsets})
    Path("kit/ILSVRC2012_validation_ground_truth.txt").write_text("2\n1\n3\n")
    pack("data/imagenet/ILSVRC2012_devkit_t12.tar.gz", "kit", "ILSVRC2012_devkit_t12/data")
    for name, first in (("imagenet", 0), ("imagenet100", 1)):
        data = load(name, "--image-size 14")
        assert data.classes == wnids[first:] and len(data.test) == 3 - first
        for split in (data.train, data.test):
            assert (pixels(split).mean((1, 2)).argmax(1) == split.factors["class"] + first).all()
    assert len(set(IMAGENET100)) == 100


def test_imagenet_is_decoded_once_and_cropped_from_all_its_pixels():
    for part, seed in (("train", 0), ("val", 1)):
        save_images(f"data/imagenet/{part}/n01", patterned(range(3), 500, seed)[:, :375], ".JPEG")
    args = simclr_ipirm.parse_args("--dataset imagenet --image-size 224 --workers 0".split())
    with mock.patch.object(JpegImageFile, "load_read", autospec=True, side_effect=JpegImageFile.load_read) as read:
        photos = common.uncropped(common.load_data(args).train, args)
    assert len({id(call.args[0]) for call in read.call_args_list}) == 6
    assert photos.store.shape[1] ** 2 == pytest.approx(375 * 500, rel=0.01)


def test_real_mnist(real):
    data = load("cmnist", "--data-dir", real("MNIST").parent)
    assert (len(data.train), len(data.test)) == (50_000, 10_000)
    assert data.train.factors["digit"][:5].tolist() == [5, 0, 4, 1, 9]


def test_real_cars3d_matches_an_independent_export(real):
    shutil.copytree(real("cars3d/raw"), "data/cars3d")
    ours = load("cars3d").train.store.reshape(3, 4, 24, 64, 64, 3)
    with np.load(real("cars3d/cars3d_64_half.npz")) as export:
        for image, (elevation, azimuth, car) in zip(export["imgs"][:48], export["factors"], strict=False):
            assert np.abs(ours[car, elevation, azimuth].astype(int) - image).mean() < 1


def test_real_sprites_match_an_independent_export(real):
    shutil.copytree(real("sprites/raw"), "data/sprites")
    ours = load("sprites").train.store
    assert len(ours) == 3 * 178
    with np.load(real("sprites/sprites_5k.npz")) as export:
        assert all((ours == image).all((1, 2, 3)).any() for image in export["imgs"][export["character"] == 0])

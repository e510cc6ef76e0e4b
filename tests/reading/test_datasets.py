"""A user's Dataset works wherever a folder does."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import assert_same_training, checkpoint, load, on_ranks, patterned, pixels, refused, run, save_images
from PIL import ExifTags, Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2

import common
import eval_disentangle
import eval_transfer
import simclr_ipirm
import supervised
import vaes

pytestmark = pytest.mark.usefixtures("no_pictures")
LABELS = np.arange(40) % 2
QUICK = dict(arch="mlp", image_size=8, epochs=1)
TO_FLOAT = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
FORMS = pytest.mark.parametrize("uneven", [False, True], ids=["npz", "folder"])


def read(dataset, **flags):
    parser = common.Parser("test", None)
    parser.add_data_flags()
    return common.load_data(parser.parse(dict(dataset=dataset, **flags)))


def pictures(labels=LABELS, uneven=False, seed=0):
    """With `uneven`, the last has another size, so that the copy is a folder."""
    images = [Image.fromarray(image) for image in patterned(labels, seed=seed)]
    return [*images[:-1], images[-1].resize((20, 16))] if uneven else images


def classes_of(data, split):
    return [data.classes[label] for label in split.factors[data.label]]


def write_photos(root="photos"):
    """Of several shapes, and one of them lies on its side."""
    for number, part in enumerate(("train", "test")):
        for label, name in enumerate(("10", "2", "bee")):
            images = patterned([label] * 6, 40, seed=10 * number + label)
            save_images(f"{root}/{part}/{name}", [image[: 24 + 3 * i] for i, image in enumerate(images)], ".jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(patterned([0], 40, seed=99)[0, :20]).save(f"{root}/train/10/turned.jpg", exif=exif)


# ---- What is read ----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("script", [simclr_ipirm, supervised, vaes])
def test_datasets_of_a_folder_s_photos_train_to_its_weights(script):
    write_photos()
    parts = {part: ImageFolder(f"photos/{part}") for part in ("test", "train")}
    flags = dict(epochs=2, image_size=16, batch_size=8)
    folder, own = script.fit(dataset="photos", out="folder", **flags), script.fit(dataset=parts, out="own", **flags)
    assert_same_training("folder", "own")
    assert own.data.classes == ["10", "2", "bee"] and own.results == folder.results


@pytest.mark.parametrize(
    "convert",
    [
        Image.fromarray,
        np.asarray,
        lambda image: image.astype(np.int64),
        lambda image: image.astype(np.float64),
        lambda image: image / 255,
        lambda image: torch.tensor(image).permute(2, 0, 1),
        lambda image: TO_FLOAT(image).requires_grad_(),
    ],
)
@pytest.mark.parametrize("size", [16, 130])
def test_every_form_of_an_image_gives_its_pixels(convert, size):
    images = patterned(range(6), size)
    data = read([convert(image) for image in images], image_size=size)
    assert np.array_equal(pixels(data.train), images) and data.name.endswith(".npz") == (size == 16)


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "I;16", "I", "F", "P with a clear colour"])
def test_a_pillow_image_is_read_as_its_file_is(mode):
    images = []
    for array in patterned(range(6)):
        if mode[0] in "IF":
            image = Image.fromarray((array[:, :, 0] * 16.0).astype({"I;16": "u2", "I": "i4", "F": "f4"}[mode]))
        else:
            clear = np.where(array[:, :, 1:2] > 30, 255, 0).astype(np.uint8)
            image = Image.fromarray(np.concatenate([array, clear], 2) if "A" in mode else array).convert(
                mode.split()[0]
            )
        if "clear" in mode:
            image.info["transparency"] = int(image.getpixel((0, 0)))
        images.append(image)
    Path("files").mkdir()
    for i, image in enumerate(images):
        image.save(f"files/{i}.{'png' if 'clear' in mode else 'tif'}")
    expected = load("files").train
    assert np.array_equal(read(images).train.checksums(), expected.checksums())
    for given in [images] if mode[0] in "IF" else [images, {"images": images}]:
        assert torch.equal(read(given).train.images().expand(-1, 3, -1, -1), expected.images())


def test_grey_and_colour_images_may_be_mixed():
    images = [image.convert("L") if i % 2 else image for i, image in enumerate(pictures())]
    for given in (images, {"images": images}):
        assert np.array_equal(pixels(read(given).train), [np.asarray(image.convert("RGB")) for image in images])


def test_floats_share_one_scale_and_16_bits_keep_their_values():
    images = patterned(range(40)).astype(np.float32)
    images[0] = images[0] > 50  # alone, it would be taken to run from 0 to 1
    assert np.array_equal(pixels(read(list(images)).train), images)

    scans = patterned(range(6))[..., 0].astype(np.uint16) * 16 + np.arange(6, dtype=np.uint16)[:, None, None]
    save_images("scans", scans)
    own, files = read(list(scans)).train, load("scans").train
    assert np.array_equal(own.checksums(), files.checksums()) and own.files.white == {"I": 4095}


def test_random_crops_reach_the_whole_photo():
    photo = np.zeros((20, 38, 3), np.uint8)
    photo[:, :4] = 255  # outside the centre square
    args = supervised.parse_args(dict(dataset=[photo, 100 + patterned([0], 20)[0] // 2]))
    whole = common.uncropped(common.load_data(args).train, args)
    assert whole.images()[0, :, :, 0].min() > 200 and whole.files.aspects[0] == pytest.approx(1.9)


@pytest.mark.parametrize(
    "label, names",
    [
        (int, ["0", "1"]),
        (float, ["0", "1"]),
        (np.bool_, ["False", "True"]),
        (torch.tensor, ["0", "1"]),
        (lambda label: torch.tensor([label / 1]), ["0", "1"]),
        (lambda label: ["cat", "dog"][label], ["cat", "dog"]),
    ],
)
def test_every_form_of_a_label(label, names):
    data = read([(image, label(own)) for image, own in zip(pictures(), LABELS, strict=True)])
    assert data.classes == names and len(data.test) == 8
    assert np.array_equal(data.test.factors["class"], pixels(data.test).mean((1, 2)).argmax(1))


@FORMS
def test_a_dict_s_scalars_are_the_columns_of_a_table(uneven):
    rows = [
        dict(scan=image, path=f"{i}.png", finding="ab"[i // 4 % 2], patient=i // 4, age=20.5 + i, box=[1, 2])
        for i, image in enumerate(pictures(uneven=uneven))
    ]
    data = read(rows)
    assert data.classes == ["a", "b"] and list(data.train.factors) == ["class", "patient", "age"]
    assert data.group == "patient" and not set(data.train.factors["patient"]) & set(data.test.factors["patient"])
    assert any("Leaving out" in notice and "box" in notice for notice in data.notes.notices)

    rows = [row | {"site": "xyz"[i % 3]} for i, row in enumerate(rows)]
    with pytest.raises(common.UserError, match="may be any of finding, site"):
        read(rows)
    trained = simclr_ipirm.fit(dataset=rows, label="finding", partition_by="site", **QUICK)
    assert [each["value"] for each in trained.results["partitions"]] == list("xyz")
    scores = eval_transfer.score(checkpoint=trained, dataset=rows, subgroups="site", protocol="knn")
    assert list(scores["subgroup_accuracy"]) == list("xyz") and scores["test_images_trained_on"] == 0


def test_what_is_left_out_of_a_tuple_is_named():
    images = torch.tensor(patterned(LABELS))
    longer = read(TensorDataset(images, torch.tensor(LABELS), torch.arange(40)))
    assert longer.classes == ["0", "1"] and "the rest of each tuple" in longer.notes.notices[-1]
    masks = read(TensorDataset(images, images[..., 0]))
    assert masks.label is None and "items: label" in masks.notes.notices[-1]


def test_torchvision_s_classes_are_matched_by_name():
    write_photos()
    shutil.rmtree("photos/test/10")  # so the test set numbers its classes otherwise
    train = Subset(Subset(ImageFolder("photos/train", TO_FLOAT), range(19)), range(1, 19))
    data = read({"train": train, "test": ImageFolder("photos/test")})
    assert data.classes == ["10", "2", "bee"] and classes_of(data, data.test) == ["2"] * 6 + ["bee"] * 6
    assert read(ImageFolder("photos/train", target_transform=lambda label: label % 2)).classes == ["0", "1"]
    assert len(read(FakeData(30, (3, 12, 12), 3)).classes) == 3


@FORMS
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_hugging_face_s_datasets(uneven, form):
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["zebra", "NA"])}
    features = datasets.Features(kinds | {"site": datasets.ClassLabel(names=["north", "east"])})

    def part(labels, seed):
        columns = {"image": pictures(labels, uneven, seed), "label": labels, "site": np.arange(len(labels)) // 2 % 2}
        return datasets.Dataset.from_dict(columns, features).with_format(form)

    parts = dict(train=part([0, 1] * 8 + [-1] * 3, 0), validation=part([0, 1] * 2, 1), test=part([1, 0] * 3, 2))
    data = read(datasets.DatasetDict(parts))
    assert [len(each) for each in (data.train, data.labelled, data.val, data.test)] == [19, 16, 4, 6]
    assert classes_of(data, data.test) == ["NA", "zebra"] * 3 and data.values["site"] == ["north", "east"]
    with pytest.raises(common.UserError, match="stream"):
        read(parts["train"].to_iterable_dataset())
    with pytest.raises(common.UserError, match="has the keys train, extra"):
        read(datasets.DatasetDict(train=parts["train"], extra=parts["test"]))


# ---- What is refused -------------------------------------------------------------------------------------------------


class Stream(IterableDataset):
    def __iter__(self):
        return iter(pictures())


class Transformed:
    def __init__(self, transform, count=40):
        self.images, self.transform = pictures(np.arange(count) % 2), transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, number):
        return self.transform(self.images[number], number)


def transformed(transform):
    return Transformed(lambda image, _: transform(image))


def random_at_item_1():
    """It is not among those that are read twice at first."""
    return Transformed(lambda image, number: image.rotate(360 * torch.rand(())) if number == 1 else image, 200)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: transformed(v2.RandomHorizontalFlip()), "random.*without its augmentation"),
        (random_at_item_1, "random: item 1 "),
        (lambda: transformed(v2.Compose([TO_FLOAT, v2.Normalize([0.5] * 3, [0.2] * 3)])), "normalised"),
        (lambda: transformed(lambda image: 3 * TO_FLOAT(image)), "normalised"),
        (lambda: transformed(lambda image: TO_FLOAT(image) * torch.nan), "item 0 .* NaN"),
        (lambda: Transformed(lambda image, number: TO_FLOAT(image) * (255 if number % 2 else 1)), "one scale"),
        (lambda: DataLoader(TensorDataset(torch.zeros(4, 8, 8))), "DataLoader.*its `dataset`"),
        (Stream, "length"),
        (lambda: iter(pictures()), "length"),
        (list, "empty"),
        (lambda: Transformed(lambda image, number: [image][number == 17]), "item 17 .*IndexError"),
        (lambda: [*pictures()[:5], None], "item 5 .* no image"),
        (lambda: TensorDataset(torch.zeros(3, 784)), "item 0 .* no image"),
        (lambda: transformed(lambda image: {"left": image, "right": image}), "item 0 .* the images left, right"),
        (lambda: {"test": pictures()}, "has the keys test"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(make, cause):
    with pytest.raises(common.UserError, match=cause) as refusal:
        simclr_ipirm.fit(dataset=make())
    assert "\n" not in str(refusal.value) and not Path("runs").exists() and not list(Path("cache").glob("*/*"))


def test_a_copy_that_is_too_large_is_refused_early():
    seen = []
    dataset = Transformed(lambda image, number: seen.append(number) or image, 2000)
    with pytest.raises(common.UserError, match="0.0015 GB.*Pass the folder"):
        read(dataset, cache_gb=0.001)
    assert len(set(seen)) == 32 and len(seen) == 64


@FORMS
def test_a_table_of_labels_is_refused_beside_a_dataset(uneven):
    with pytest.raises(common.UserError, match="--labels names image files"):
        read(pictures(uneven=uneven), labels="labels.csv")


# ---- Afterwards ------------------------------------------------------------------------------------------------------


@FORMS
def test_it_resumes_without_its_cache_and_is_scored_on_its_own_split(uneven):
    pairs = list(zip(pictures(uneven=uneven), LABELS, strict=True))
    flags = dict(dataset=pairs, arch="mlp", optimizer="adam", resume=True)
    simclr_ipirm.fit(**flags, epochs=3, out="whole")
    simclr_ipirm.fit(**flags, epochs=1, out="run")
    shutil.rmtree("cache")
    with pytest.raises(common.UserError, match="which is gone. Give --dataset"):
        eval_disentangle.score(checkpoint="run")
    trained = simclr_ipirm.fit(**flags, epochs=3, out="run")
    assert_same_training("whole", "run")
    with pytest.raises(common.UserError, match="other images"):
        simclr_ipirm.fit(**flags | {"dataset": pairs[1:]}, epochs=4, out="run")

    for given in (pairs, [pairs], {"train": pairs}):
        scores = eval_transfer.score(checkpoint="run", dataset=given, protocol="knn")
        assert scores["accuracy"] == trained.results["knn_mean_per_class"] and scores["test_images"] == 8
    assert eval_disentangle.score(checkpoint="run", fast=True)["samples"] == [32, 8]


def test_its_photos_are_known_in_their_folder():
    write_photos()
    supervised.fit(dataset={"train": ImageFolder("photos/train")}, out="run", **QUICK)
    for path in Path("photos/train/bee").iterdir():
        path.rename(f"photos/test/bee/moved_{path.name}" if path.stem != "000" else path)
    scores = eval_transfer.score(checkpoint="run", dataset="photos", protocol="knn")
    assert scores["test_images_trained_on"] in (4, 5) and scores["test_images"] == 23 - scores["test_images_trained_on"]


OWN = """
from pathlib import Path
import torch
from torch.utils.data import random_split
from torchvision.datasets import ImageFolder

Path("imported").touch()

def photos():
    train, test = random_split(ImageFolder("photos/train"), [14, 5])
    return {"train": train, "test": test}

def broken():
    return 1 / 0
"""


def test_a_file_names_a_dataset_on_every_rank_and_no_checkpoint_imports_it():
    write_photos()
    Path("own.py").write_text(OWN)
    command = "supervised --dataset own.py:photos --arch mlp --image-size 8 --out run --resume"
    assert "14 training and 5 held-out images, on 2 rank(s)" in on_ranks(command, "--epochs 1")[0]
    run(command, "--epochs 2")
    assert run("eval_transfer --checkpoint run --dataset own.py:photos --out scores")["test_images"] == 5
    assert "--dataset own.py:broken failed on line 14" in refused("supervised --dataset own.py:broken")

    os.remove("imported")
    run("eval_disentangle --checkpoint run --fast --out own")
    saved = checkpoint("run")
    saved["settings"]["dataset"] = "own.py:photos"
    torch.save(saved, "run/checkpoint.pt")
    assert "Give --dataset" in refused("eval_disentangle --checkpoint run")
    run("embed --checkpoint run --dataset photos --out features")
    assert not Path("imported").exists() and json.loads(Path("features/results.json").read_text())["images"] == 37


def test_memory_does_not_grow_with_the_photos():
    def peak(count):
        tracemalloc.start()
        vaes.parse_args(dict(dataset=FakeData(count, (3, 200, 300))))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    few = peak(10)
    assert peak(60) < few + 5 * 3 * 200 * 300


# ---- Pixels of the wrong kind ----------------------------------------------------------------------------------------


def test_pixels_of_the_wrong_type_are_refused_and_left_as_they_were():
    images = torch.tensor(patterned(range(4))).permute(0, 3, 1, 2).contiguous()
    floats = images / 255
    for function in (common.to_float, lambda x: common.plain_view(x, 16), common.Augment(8)):
        with pytest.raises(common.UserError, match="takes uint8"):
            function(floats)
        assert function(images).max() <= 1 and torch.equal(floats, images / 255)
    with pytest.raises(common.UserError, match="uint8"):
        common.Encoder(common.EncoderSpec("mlp", 16))(images)


def test_true_stands_for_a_bare_flag(tiny):
    trained = supervised.fit(dataset=tiny, **QUICK)
    scores = [eval_transfer.score(checkpoint=trained, dataset=tiny, baselines=flag) for flag in (True, False)]
    assert len(scores[0]["runs"]) == 3 and "runs" not in scores[1]

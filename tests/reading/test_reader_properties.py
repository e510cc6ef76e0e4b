"""Seeded random inputs: a reader gives the right arrays or a UserError, and never anything else."""

import csv
import io
import random
from pathlib import Path

import numpy as np
from helpers import load, pixels, save_images
from PIL import Image

import common


def attempt(deserved, *arguments):
    """The data, or None if they are refused, which they must have `deserved`."""
    try:
        return load(*arguments)
    except common.UserError as error:
        assert deserved, error
        return None


def contents(data):
    """{the number that an image's pixels spell: (its split, its class)}"""
    found = {}
    for part, split in data.splits.items():
        for image, label in zip(pixels(split), split.factors.get("class", [-1] * len(split)), strict=True):
            assert image.min() == image.max() and image.min() not in found
            found[int(image.min())] = part, data.values["class"][label] if label >= 0 else None
    return found


def test_folders():
    read = 0
    for seed in range(120):
        rng, truth = random.Random(seed), {}
        style = rng.choice(["{}", "seg_{}", "{}_set", "{}2019"])
        case, wrapper, doubled = (
            rng.choice([str.lower, str.upper, str.title]),
            rng.choice(["", "zip"]),
            rng.random() < 0.3,
        )
        parts = rng.choice([[], ["train"], ["train", "test"], ["train", "val", "test"], ["val", "test"]])
        names = rng.sample(["cat", "Dog", "é 1", "$x$", "images", "10"], rng.randint(2, 3))
        for part in parts or [""]:
            outer = case(style.format(part)) if part else ""
            for name in names:
                folder = Path(str(seed), wrapper, outer, outer * doubled, name, rng.choice(["", "", f"deep {name}"]))
                folder.mkdir(parents=True, exist_ok=True)
                (folder / rng.choice([".DS_Store", "._0.png", "notes.txt", "Thumbs.db"])).write_text("litter")
                for _ in range(rng.randint(2, 3)):
                    number = 40 + 4 * len(truth)
                    truth[number] = part, name
                    image = Image.new("L", (rng.randint(4, 9), rng.randint(4, 9)), number)
                    image.convert(rng.choice(["L", "RGB"])).save(
                        folder / f"{number}{rng.choice(['.png', '.BMP', '.tif'])}"
                    )
        if data := attempt(parts == ["val", "test"], seed):
            read += 1
            found = contents(data)
            assert {n: name for n, (_, name) in found.items()} == {n: name for n, (_, name) in truth.items()}, seed
            assert "test" not in parts or found == truth, seed
    assert read > 80


def test_arrays():
    read = 0
    for seed in range(300):
        rng, arrays, truth, faulty = random.Random(seed), {}, {}, seed % 3 == 0
        parts = rng.choice([["train"], ["train", "test"], ["train", "val", "test"]])
        for part in parts:
            numbers, labels = 40 + len(truth) + np.arange(6), np.arange(6) % 3
            truth |= {int(n): (part, str(label)) for n, label in zip(numbers, labels, strict=True)}
            images = np.ones(rng.choice([(5, 6), (5, 6, 3), (3, 5, 6), (1, 5, 6), (3, 5, 3), (30,), (5, 6, 2)]))
            images = np.multiply.outer(numbers, images)
            images = rng.choice(
                [images.astype("u1"), images.astype(">i4"), images / 255, np.asfortranarray(images), -images]
            )
            labels = rng.choice(
                [labels, labels.astype("f4"), labels.astype(str), np.eye(3)[labels], labels[:, None], labels[1:]]
            )
            x, y = (
                rng.choice([("x_train", "y_train"), ("images", "labels")])
                if part == "train"
                else (f"x_{part}", f"y_{part}")
            )
            faulty |= images.min() < 0 or images.shape[1:] in ((3, 5, 3), (30,), (5, 6, 2)) or len(labels) < 6
            arrays |= {rng.choice([x, x.title()]): images, rng.choice([y, y.upper()]): labels}
        rng.choice([np.savez, np.savez_compressed])(buffer := io.BytesIO(), **arrays)
        content = bytearray(buffer.getvalue())
        if seed % 3 == 0:
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        Path("set.npz").write_bytes(content)
        if (data := attempt(faulty, "set.npz")) and (seed % 3 or set(np.load("set.npz").files) == set(arrays)):
            read += 1
            found = contents(data)
            assert {n: name for n, (_, name) in found.items()} == {n: name for n, (_, name) in truth.items()}, seed
            assert len(parts) == 1 or found == truth, seed
    assert read > 30


def test_label_tables():
    save_images("set", [np.full((4, 4), 40 + i, np.uint8) for i in range(10)])
    read = 0
    for seed in range(300):
        rng = random.Random(seed)
        names = rng.sample(["cat", "a, b", 'say "hi"', "x;y", "Zürich", "=1+1", "label"], 2)
        truth = {i: (rng.choice([*names, *names, ""]), round(rng.uniform(0, 999), 2)) for i in rng.sample(range(10), 9)}
        spell = rng.choice(["{:03d}.png", "{:03d}", "set/{:03d}.PNG", " {:03d}.png "])
        point = rng.choice(".,")
        rows = [[spell.format(i), label, f"{age:.2f}".replace(".", point)] for i, (label, age) in truth.items()]
        rows.insert(
            rng.randint(0, 9), rng.choice([[], ["", "", ""], rows[0], ["gone.png", names[0], "1"], ["Total", "", "9"]])
        )
        top = rng.choice([[], [["My study"]], [["My study", "2021"], []], [["a", "b", "c"]]])
        header = ["Image", "Kind", "Age"]
        if rng.random() < 0.2:  # as pandas writes it
            top, header, rows = [], ["", *header], [[str(i), *row] for i, row in enumerate(filter(any, rows))]
        delimiter, text, quoted = rng.choice(",;\t"), io.StringIO(), rng.random() < 0.8
        if quoted:
            csv.writer(text, delimiter=delimiter).writerows([*top, header, *rows])
        else:  # written without quotes, which is right only if no cell needs them
            text.write("\n".join(map(delimiter.join, [*top, header, *rows])))
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-8", "cp1252", "utf-16"])
        Path("labels.csv").write_text(text.getvalue(), encoding)
        faults = [
            encoding == "utf-16" or (encoding == "cp1252" and not text.getvalue().isascii()),
            not quoted and any(delimiter in cell for row in rows for cell in row),
            top == [["a", "b", "c"]],
        ]
        if len({label for label, _ in truth.values()} - {""}) < 2:
            continue
        if data := attempt(any(faults), "set", "--labels labels.csv"):
            read += 1
            assert {n - 40: name for n, (_, name) in contents(data).items()} == {
                i: truth.get(i, [""])[0] or None for i in range(10)
            }, seed
            ages = {
                int(name[:3]): age
                for s in data.splits.values()
                for name, age in zip(s.names(), s.factors["age"], strict=True)
            }
            assert {i: age for i, age in ages.items() if not np.isnan(age)} == {
                i: age for i, (_, age) in truth.items()
            }, seed
    assert read > 100

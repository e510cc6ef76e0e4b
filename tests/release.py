"""The runs that each release stored in tests/reference/format_N, their data, and the program that stores them.

The stored files must come from that release's code, never from today's:

    mkdir old && git archive 239befb | tar -x -C old
    PYTHONPATH=old python tests/release.py
"""

import hashlib
import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from helpers import REFERENCE, log, patterned, run, save_images, write_stl10
from PIL import Image

import common

COMMON_SHA256 = "8e3d27ab2000"  # how that of common.py begins in 239befb
STORED = {number: REFERENCE / f"format_{number}" for number in (1, 2, 3, 4, 5, 6)}
SMALL = "--arch mlp --image-size 4 --batch-size 8"
TINY = "--arch pixels --image-size 4 --batch-size 8"
RUNS = {}  # each is stored after one epoch
RUNS[1] = {
    "simclr": "simclr_ipirm --image-size 4 --limit 64 --partition-start 0",
    "imix": f"simclr_ipirm --dataset colour.npz {SMALL} --partition-start 0 --mixup 1",
    "moco": f"moco_ipirm --dataset photos {SMALL} --partition-start 0 --optimizer sgd --queue-size 20",
    "simsiam": f"simsiam_ipirm --dataset colour.npz {SMALL} --partition-start 0 --optimizer sgd --projection-dim 8",
    "supervised": f"supervised --dataset photos {SMALL} --mixup 0.5",
    "vae": f"vaes --dataset grey.npz {SMALL} --model tc",
    "discont": "discont --dataset scans --width 1 --image-size 32 --chunk-dim 2 --context-dim 4 --lambda-swap 1",
    "mix": "mix --dataset colour.npz --width 1 --num-chunks 2 --chunk-dim 2",
}
RUNS[2] = {name: RUNS[1][name] for name in ("moco", "simsiam", "vae", "discont", "mix")} | {
    "simclr": f"simclr_ipirm --dataset colour.npz --preset stl10 {SMALL} --eval-size 4 --limit 19 --partition-start 0",
    "kway": f"kway_ipirm --dataset colour.npz {SMALL} --partition-start 0 --subset-size 4",
    "labels": f"supervised --dataset numbered --labels labels.csv {SMALL}",
    "factors": f"supervised --dataset numbered --labels sites.csv --factors site --validation {SMALL}",
}
RUNS[3] = {name: RUNS[1][name] for name in ("discont", "mix")} | {
    "simclr": f"simclr_ipirm --dataset photos {TINY} --partition-start 0",
    "dcl": f"simclr_ipirm --dataset colour.npz {TINY} --partition-start 0 --loss dcl",
    "moco": f"moco_ipirm --dataset photos {TINY} --partition-start 0 --queue-size 20",
    "simsiam": f"simsiam_ipirm --dataset colour.npz {TINY} --partition-start 0 --projection-dim 8",
    "kway": f"kway_ipirm --dataset colour.npz {TINY} --partition-start 0 --subset-size 4 --lambda-change 10",
    "defaults": "supervised --dataset photos",
    "vae": "vaes --dataset grey.npz --batch-size 8 --model beta",
    "digits": f"supervised --dataset cdigits {TINY} --limit 64",
    "init": "supervised --dataset renamed --init first --batch-size 8",
    "augment": f"supervised --dataset photos {TINY} --augment own.py:views",
    "table": f"supervised --dataset numbered --labels clinic.csv {TINY}",
    "validation": f"supervised --dataset numbered --labels clinic.csv --label code --validation --limit 15 {TINY}",
    "signs": f"supervised --dataset signs.npz {TINY}",
    "copies": f"supervised --dataset copies {TINY}",
    "eval": f"supervised --dataset tree {TINY}",
    "odd": f"supervised --dataset odd {TINY}",
    "twins": f"supervised --dataset twins.npz {TINY}",
    "twins_validation": f"supervised --dataset twins.npz --validation {TINY}",
    "from_2": RUNS[2]["labels"],  # format 2 stored its first epoch, and format 3 resumed it for a second
}
RUNS[4] = {name: RUNS[3][name] for name in ("moco", "simsiam", "digits")} | {
    "patients": f"supervised --dataset numbered --labels patients.csv {TINY}",
    "guess": f"supervised --dataset numbered --labels visits.csv {TINY}",
    "validation": f"supervised --dataset numbered --labels patients.csv --label site --validation --limit 9 {TINY}",
    "slides": f"simsiam_ipirm --dataset slides.npz --group slide --limit 14 {TINY} --projection-dim 8",
    "keras": f"supervised --dataset keras.npz {TINY}",
    "muon": "supervised --dataset photos --arch small.py:network --optimizer muon --image-size 8 --batch-size 8",
    "from_3": RUNS[3]["table"],
}
RUNS[5] = {name: RUNS[3][name] for name in ("simclr", "moco", "simsiam", "kway", "discont", "mix")}
RUNS[5] |= {name: RUNS[4][name] for name in ("patients", "validation", "slides", "keras")} | {
    "vae": RUNS[3]["vae"],
    "biased": f"supervised --dataset cdigits --colour-bias 0.9 --test-colour-bias 0.1 {TINY} --limit 64",
    "stl": f"supervised --dataset stl10 {TINY} --eval-size 4 --colours none",
    "resaved": f"supervised --dataset resaved {TINY}",
    "frames": f"supervised --dataset resaved --validation {TINY}",
    "blanks": f"supervised --dataset blanks --labels blanks.csv {TINY}",
    "domain": f"supervised --dataset numbered --labels sites.csv --label kind --split site=1 {TINY}",
    "both": f"supervised --dataset numbered --labels both.csv {TINY}",
    "from_4": RUNS[4]["patients"],
}
RUNS[6] = {name: RUNS[3][name] for name in ("moco", "twins", "twins_validation")} | {
    "vae": f"vaes --dataset grey.npz {SMALL} --model tc",
    "cohort": f"supervised --dataset cohort --labels cohort.csv {TINY}",
    "cohort_validation": f"supervised --dataset cohort --labels cohort.csv --validation --limit 15 {TINY}",
    "first_column": f"supervised --dataset numbered --labels defects.csv --label verdict --validation {TINY}",
    "wilds": f"supervised --dataset numbered --labels wilds.csv --split split=test {TINY}",
    "given": f"simsiam_ipirm --dataset nested --partition-by top_folder {TINY} --projection-dim 8",
    "from_5": RUNS[5]["validation"],
}


def write_data():
    """The runs' data, in the working folder: two arrays, photos that are not square, and 12-bit scans."""
    labels = np.arange(30) % 3
    np.savez("colour.npz", images=patterned(labels), labels=labels)
    np.savez("grey.npz", images=patterned(labels)[..., 0], labels=labels)
    for label, name in enumerate(("ant", "bee")):
        save_images(f"photos/{name}", patterned([label] * 10, 24, seed=label)[:, :16])
        Path("scans", name).mkdir(parents=True)
        for i in range(10):
            side = 40 if i == 0 else 16
            scan = patterned([label], side, seed=i)[0, :, :, 0].astype(np.uint16) * 16
            Image.fromarray(scan).save(f"scans/{name}/{i}.png")

    # Format 2 took the first table's index for the file, and merged its two long labels.
    Path("numbered").mkdir()
    for i, image in enumerate(patterned(labels, seed=3)):
        Image.fromarray(image).save(f"numbered/{i}.png")
    kinds = ("7", "900000000000000001", "900000000000000002")
    Path("labels.csv").write_text(",kind,id\n" + "".join(f"{i},{kinds[i % 3]},{29 - i}\n" for i in range(30)))
    Path("sites.csv").write_text("file,kind,site\n" + "".join(f"{i},{'abc'[i % 3]},{i % 2}\n" for i in range(30)))
    write_data_of_format_3(labels)
    write_data_of_format_4(labels)
    write_data_of_format_5()
    write_data_of_format_6()


def write_data_of_format_3(labels):
    """What format 3 read by a guess, or split with a leak."""
    rows = ["file,kind,label,code,patient,set"]
    for i in range(30):
        kind, code = ("A", "a", "b", "b", "NA")[i % 5], ("2.1", "2.10", "3")[i % 3]
        rows.append(f"{i},{kind},{i % 2},{code},P{i // 3},{'test' if i > 20 else 'train'}")
    Path("clinic.csv").write_text("\n".join(rows))
    np.savez("signs.npz", images=patterned(labels), labels=labels - 1)
    Path("own.py").write_text("import torch\n\ndef views(x):\n    return x[:, :4, :4] / 255 * torch.rand(3, 4, 4)\n")

    for label, name in enumerate(("ant", "bee")):
        images = patterned([label] * 10, 8, seed=5 + label)
        save_images(f"copies/{name}", [*images, *images])
        save_images(f"tree/train/{name}", images)
        save_images(f"tree/eval/{name}", images[:5, ::-1])
        Path("renamed", name).mkdir(parents=True)
        for path in Path("photos", name).iterdir():
            shutil.copy(path, f"renamed/{name}/IMG_{path.name}")

        strips = patterned([label] * 4, 24, seed=label)[:, :8]
        save_images(f"odd/{name}/strips", strips)
        dim = 400 + images[:4, :, :, 0].astype(np.uint16)
        dim[0, 0, 0] = 65535
        save_images(f"odd/{name}/scans", dim)
        opacity = np.where(images[:4, :, :, 2:] > 50, 255, 0).astype(np.uint8)
        save_images(f"odd/{name}/drawings", np.concatenate([np.full_like(images[:4], 255), opacity], 3))


def write_data_of_format_4(labels):
    """Groups, in tables and in an array. Format 4 took the patient of visits.csv for the class."""
    rows = [f"{i},{'ab'[i // 3 % 2] if i else ''},P{i // 3},{'xyz'[i % 3]},{20.5 + i}\n" for i in range(30)]
    Path("patients.csv").write_text("file,label,patient,site,age\n" + "".join(rows))
    Path("visits.csv").write_text("file,patient,finding\n" + "".join(f"{i},P{i // 6},{i % 2}\n" for i in range(30)))
    images, rows = patterned(labels, seed=4), np.arange(30)
    np.savez("slides.npz", images=images, labels=np.where(rows % 7, labels, -1), slide=rows // 3)
    parts = {"train": slice(18), "val": slice(18, 24), "test": slice(24, 30)}
    kinds = {"x": images, "y": labels}
    np.savez("keras.npz", **{f"{kind}_{part}": kinds[kind][parts[part]] for kind in kinds for part in parts})
    layers = "nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()"
    Path("small.py").write_text(f"from torch import nn\n\ndef network():\n    return nn.Sequential({layers})\n")


def write_data_of_format_5():
    """Copies that format 5 joined across a split or across patients, and two columns of which it took the first."""
    write_stl10("data")
    for label, name in enumerate(("ant", "bee")):
        images = patterned([label] * 14, 8, seed=8 + label)
        save_images(f"resaved/train/{name}", [*images[:10], *images[:2] + 1])
        save_images(f"resaved/test/{name}", [*images[10:], *images[2:4] + 1])

    slices = patterned(np.arange(48) // 4 % 2, 8, seed=10)
    slices[[0, 4, 8]] = 0
    save_images("blanks", slices)
    Path("blanks.csv").write_text(
        "file,label,patient\n" + "".join(f"{i:03},{i // 4 % 2},P{i // 4}\n" for i in range(48))
    )
    Path("both.csv").write_text("file,class,label\n" + "".join(f"{i},{'abc'[i % 3]},{i % 2}\n" for i in range(30)))


def write_data_of_format_6():
    """What format 6 split otherwise: patients of unequal sizes, near-copies in an array, and two tables."""
    patient = np.repeat(np.arange(16), [14, 12, 6, 5, *[2] * 12])
    save_images("cohort", patterned(patient % 2, 8, seed=11))
    rows = [f"{i:03},{'ab'[p % 2 if i != 27 else 1]},P{p}\n" for i, p in enumerate(patient)]
    Path("cohort.csv").write_text("file,label,patient\n" + "".join(rows))
    images = patterned(np.arange(20) % 2, 8, seed=12)
    np.savez("twins.npz", images=np.concatenate([images, images + 1]), labels=np.arange(40) % 2)
    rows = [f"{i},{['', 'dent', 'scratch'][i % 3]},{'reject' if i % 3 and i % 5 else 'good'}\n" for i in range(30)]
    Path("defects.csv").write_text("file,defect,verdict\n" + "".join(rows))
    parts = ["train"] * 16 + ["id_val"] * 4 + ["val"] * 4 + ["test"] * 6
    Path("wilds.csv").write_text("file,label,split\n" + "".join(f"{i},{i % 2},{parts[i]}\n" for i in range(30)))
    for number, folder in enumerate(("ant/day", "ant/night", "bee/day", "bee/night")):
        save_images(f"nested/{folder}", patterned([number // 2] * 6, 8, seed=13 + number))


def features(folder):
    encoder = common.load_encoder(folder, arch="small.py:network" if folder.name == "muon" else None)
    size = encoder.spec.image_size
    images = torch.from_numpy(patterned(range(3), size, seed=7)).permute(0, 3, 1, 2) / 255
    return encoder(images)[:, :64].tolist()


def resume(command, *flags):
    """Resume a run. Returns its results, and each split's images with their labels, as the trainer used them."""
    with mock.patch.object(common, "Run", wraps=common.Run) as opened:
        results = run(command, "--resume", *flags)
    data = opened.call_args.args[1]
    splits = {}
    for part, split in (
        ("train", data.labelled if command.startswith("supervised") else data.train),
        ("test", data.test),
    ):
        if split is None:  # every held-out image was trained on
            splits[part] = []
            continue
        labels = [data.classes[label] if label >= 0 else None for label in split.factors[data.label]]
        splits[part] = [list(pair) for pair in zip(split.names(), labels, strict=True)]
    return results, splits


def write_lines(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def store_runs(runs, folder):
    expected = {}
    for name, command in runs.items():
        epochs = 2 if name == "from_5" else 1
        if name == "from_5":
            shutil.copytree(STORED[5] / "validation", name)
        if not (folder / name).exists():
            run(command, f"--epochs {epochs} --resume --out", name)
            shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns("*.png", "*.lock"))
        shutil.copytree(folder / name, f"{name}-resumed")
        run(command, f"--epochs {epochs + 1} --resume --out", f"{name}-resumed")
        next_epoch = {key: value for key, value in log(f"{name}-resumed")[-1].items() if "second" not in key}
        expected[name] = {"features": features(folder / name), "second_epoch": next_epoch}
    return expected


def store_splits(number):
    splits = {}
    for name, command in RUNS[number].items():
        shutil.copytree(STORED[number] / name, f"{name}-{number}")
        splits[name] = resume(command, "--epochs 2 --out", f"{name}-{number}")[1]
    return splits


if __name__ == "__main__":
    assert hashlib.sha256(Path(common.__file__).read_bytes()).hexdigest().startswith(COMMON_SHA256), __doc__
    torch.set_num_threads(1)
    STORED[6].mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_data()
        write_lines(STORED[6] / "runs.json", store_runs(RUNS[6], STORED[6]))
        write_lines(STORED[6] / "splits.json", store_splits(6))

"""Pretrained encoders on a few hundred photos. FOLDER has train/ and test/, each with a folder per class.

  python -m benchmarks.flowers FOLDER                 all studies
  python -m benchmarks.flowers FOLDER splits init     some of them

It needs the `transformers` extra, and downloads two models. Finished runs are kept in --out.
"""

import argparse
import csv
import importlib
import io
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

import common
from benchmarks.lab import PROBES, Lab, Result, refuse_ranks, seeded, show
from disentangled_io.folders import find_images
from disentangled_io.images import open_image, read_image

RESNET = "hf:timm/resnet18.a1_in1k"
DINO = "hf:facebook/dinov2-small"


def data_args(*flags: str) -> common.Args:
    parser = common.Parser("flowers", None)
    parser.add_data_flags()
    return parser.parse(flags)


def probe_frozen(lab: Lab, source: str, size: int) -> Result:
    """The probes that end a training run, on an encoder that is not trained any further."""
    args = common.with_flags(data_args("--dataset", lab.args.folder), knn_temperature=None)
    with redirect_stdout(io.StringIO()):
        encoder = common.load_encoder(source, args.device).at_size(size)
        return common.probe(encoder, common.load_data(args, encoder.spec), args)


def tint(photo: Image.Image) -> Image.Image:
    """A warm cast, as another camera or lamp would give."""
    return Image.blend(photo, Image.new("RGB", photo.size, (255, 160, 60)), 0.25)


def watermark(photo: Image.Image) -> Image.Image:
    """One half-transparent word across the middle."""
    marked = photo.copy()
    middle = photo.width / 2, photo.height / 2
    ImageDraw.Draw(marked).text(middle, "SAMPLE", "white", anchor="mm", font_size=min(photo.size) / 5, stroke_width=1)
    return Image.blend(photo, marked, 0.6)


def stock_watermark(photo: Image.Image) -> Image.Image:
    """Rows of outlined letters all over, as on an agency's preview."""
    marked = photo.copy()
    text = "\n".join(["SAMPLE  SAMPLE  SAMPLE"] * 4)
    side = min(photo.size)
    style: dict[str, Any] = dict(font_size=side / 7, spacing=side / 10, stroke_width=1, stroke_fill="black")
    ImageDraw.Draw(marked).text((photo.width / 2, photo.height / 2), text, "white", anchor="mm", **style)
    return Image.blend(photo, marked, 0.8)


def plant(source: Path, target: Path, artefact: Callable[[Image.Image], Image.Image]) -> None:
    """Copy the photos, with the artefact on a random half of them, and list which in labels.csv."""
    paths = [Path(path) for path in find_images(source)]
    chosen = np.random.default_rng(0).permutation(len(paths)) < len(paths) / 2
    rows = [["file", "class", "planted"]]
    for path, planted in zip(paths, chosen, strict=True):
        name = path.relative_to(source).with_suffix(".png")  # without loss, so that compression tells nothing
        photo = open_image(str(path))
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (artefact(photo) if planted else photo).save(target / name, compress_level=1)
        rows.append([name.as_posix(), path.parent.name, "yes" if planted else "no"])
    with open(target / "labels.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def search(lab: Lab, name: str, folder: Path, *flags: str) -> Path:
    """Run the example, unless that is done, and print a row of agreements for each known factor."""
    out = Path(lab.args.out, f"splits-{name}")
    if not (out / "results.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # what a stopped run left
        with redirect_stdout(io.StringIO()):
            shared = ["--image-size", "160", "--precision", lab.args.precision, "--out", str(out)]
            importlib.import_module("examples.find_splits").main([str(folder), *shared, *flags])
    found = json.loads((out / "results.json").read_text())["partitions"]
    for factor in found[0]["agreement"]:
        cells = [f"{each['agreement'][factor]:.2f} ({each['chance'][factor]:.2f})" for each in found]
        print(f"| {name} | {factor} | {' | '.join(cells)} |", flush=True)
    return out


def draw_ends(path: Path, rows: Sequence[tuple[str, Path, Path, int]], count: int = 5) -> None:
    """Draw the firmest photos of each side, and print their names. A row is (label, photos, results, partition)."""
    with common.figure(path, 9, 0.3 + 4.25 / count * len(rows)) as canvas:
        for side, axes in enumerate(canvas.subplots(1, 2)):
            files = []
            for _, photos, out, number in rows:
                with open(out / "partitions.csv", encoding="utf-8", newline="") as file:
                    members = [row for row in csv.DictReader(file) if row[f"partition_{number}"] == str(side)]
                firmness = {row["file"]: float(row[f"firmness_{number}"]) for row in members}
                files += [photos / name for name in sorted(firmness, key=firmness.__getitem__, reverse=True)[:count]]
            pixels = torch.from_numpy(np.stack([read_image(str(file), 80) for file in files]))
            labels = [] if side else [label for label, *_ in rows]
            common.show_images(axes, common.to_float(pixels.permute(0, 3, 1, 2)), count, f"subset {side}", labels)
            print(f"\n{path}, subset {side}: {' '.join(file.stem for file in files)}")


def splits(lab: Lab) -> None:
    print(f"\nAgreement (chance) of each partition\n\n| photos | factor | 1 | 2 | 3 | 4 |\n|{' --- |' * 6}")
    photos = Path(lab.args.folder)
    out = search(lab, "unchanged", photos)
    rows = [(f"partition {number}", photos, out, number) for number in (1, 2)]
    for artefact in (stock_watermark, watermark, tint):
        copy = Path(lab.args.out, artefact.__name__)
        if not (copy / "labels.csv").exists():
            plant(photos, copy, artefact)
        out = search(lab, artefact.__name__, copy, "--labels", str(copy / "labels.csv"))
        if artefact is stock_watermark:
            rows.append(("marked copy,\npartition 1", copy, out, 1))
    draw_ends(Path(lab.args.out, "find_splits.png"), rows)


def frozen(lab: Lab) -> None:
    arms = {"ResNet-18 at 96 px": (RESNET, 96), "ResNet-18 at 224 px": (RESNET, 224), "DINOv2-small": (DINO, 224)}
    show("Test: frozen encoders", {name: [probe_frozen(lab, *arm)] for name, arm in arms.items()}, PROBES)


def init(lab: Lab) -> None:
    """Each arm's rate is chosen by linear accuracy on validation images, and then tested on fresh seeds."""
    base = f"{lab.dataset('folder')} --image-size 96 --epochs 5 --batch-size 64"
    arms = {
        "IP-IRM with --init": f"simclr_ipirm --init {RESNET}",
        "Supervised with --init": f"supervised --init {RESNET}",
    }
    chosen = {}
    for name, command in arms.items():
        rates = {f"{name}, --lr {lr}": f"{command} --lr {lr}" for lr in ("1e-4", "1e-3")}
        tried = lab.run(seeded(rates, f"{base} --validation", [0]))
        show(f"Validation: {base}; seed 0", tried, PROBES)
        scores = {arm: result[PROBES["linear"]] for arm, (result,) in tried.items()}
        best = max(scores, key=scores.__getitem__)
        chosen[best] = rates[best]
    show(f"Test: {base}; seeds 1 and 2", lab.run(seeded(chosen, base, [1, 2])), PROBES)


STUDIES = {"splits": splits, "frozen": frozen, "init": init}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}")
    parser.add_argument("--out", default="runs/flowers")
    parser.add_argument("--precision", default="bf16", help="of the training runs and the searches' features")
    parser.set_defaults(data_dir=common.default_data_dir())
    args = parser.parse_intermixed_args(argv)  # type: ignore[arg-type]
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"there is no study {min(unknown)}")
    refuse_ranks(parser)
    return args


def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    for name in args.studies or STUDIES:
        STUDIES[name](Lab(args))


if __name__ == "__main__":
    main()

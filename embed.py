"""Write a frozen encoder's features of every image to embeddings.npz, with each image's file, split and label.

Row i of each array describes the same image, and the rows run through train, val and test. Nothing is pickled.

  features      N×D float32, of the unaugmented images
  files         N paths, relative to --dataset; the images of an array are named by their row in it
  splits        N of "train", "val" and "test"; no split is drawn where an evaluation would refuse to draw one
  labels        N positions in class_names, or −1 for an unlabelled image
  class_names   a name for each class
  factor_NAME   N values of each other known factor: text, or numbers if it is continuous; "" or NaN if unknown

This script scores nothing. So if several columns could be the class it takes the first, and it never asks for --group.

  python embed.py --checkpoint runs/photos --dataset photos/
  python embed.py --checkpoint runs/photos --dataset query.jpg
  python embed.py --checkpoint hf:facebook/dinov2-small --dataset photos/ --labels labels.csv
  torchrun --nproc_per_node=4 embed.py --checkpoint runs/stl10 --dataset stl10
"""

from __future__ import annotations

from argparse import Namespace as Args
from typing import Any

import numpy as np
import torch

import common

BLOCK = 16_384  # images whose features are extracted at a time


def encode(encoder: common.Encoder, data: common.Data, args: Args) -> np.ndarray:
    """N×D features of all splits. The ranks share the work, and rank 0 alone keeps the result."""
    total = sum(map(len, data.splits.values()))
    features = np.empty((total if common.rank() == 0 else 0, encoder.dim), np.float32)
    done = 0
    with common.bar(None, "embedding", total=total, unit=" images") as progress:
        for split in data.splits.values():
            for start in range(0, len(split), BLOCK):
                block = split.take(np.arange(start, min(start + BLOCK, len(split))))
                rows = common.features(encoder, block, args, centre=data.centre, main_only=True)
                if common.rank() == 0:
                    features[done : done + len(block)] = rows.numpy()
                done += len(block)
                progress.update(len(block))
    return features


def describe(data: common.Data, args: Args) -> dict[str, np.ndarray]:
    """The arrays that go beside the features."""
    splits = data.splits.values()
    parts = list(data.splits)
    if args.validation and data.train.factors:  # for labelled data, `load_data` then calls the validation set "test"
        parts = ["val" if part == "test" else part for part in parts]
    files = np.concatenate([split.names() for split in splits])
    factors = {name: np.concatenate([split.factors[name] for split in splits]) for name in data.train.factors}

    arrays = {
        "files": files,
        "splits": np.repeat(parts, [len(split) for split in splits]),
        "labels": factors.pop(data.label) if data.label else np.full(len(files), -1),
        "class_names": np.array(data.classes, str),
    }
    for name, column in factors.items():
        if name in data.values:
            column = np.array([*data.values[name], ""])[column]  # an unknown value is −1, and so picks the ""
        arrays[f"factor_{name}"] = column
    return arrays


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser(__file__, __doc__)
    add = parser.add_argument_group("encoder").add_argument
    add("--checkpoint", required=True, help="a run folder, a checkpoint file or hf:OWNER/NAME")
    parser.add_weights_flags(add)
    parser.add_data_flags(default=None, required=True)
    parser.set_defaults(precision="fp32")  # 16 bits would move the features by 1 to 2.5%
    parser.set_defaults(cache_gb=0.1)  # each image is used once, so a large cache would only fill memory and disk
    return parser.parse(argv)


def embed(args: Args, output: common.Output) -> None:
    if args.precision == "fp32" and args.device.startswith("cuda"):
        torch.backends.cudnn.allow_tf32 = False  # by default its convolutions keep only 10 bits
    (candidate,) = common.open_candidates([args.checkpoint], args, output.notes)
    data = common.load_data_for(candidate, args, output.notes, keep_unlabelled=True)
    features = encode(candidate.encoder, data, args)
    if common.rank() > 0:
        return
    path = output.claim() / "embeddings.npz"
    with common.atomic(path) as file:
        arrays: dict[str, Any] = {"features": features, **describe(data, args)}
        np.savez(file, **arrays)
    results = {"images": len(features), "test_images_trained_on": data.trained_on}
    common.write_json(path.with_name("results.json"), results)
    common.say(f"{len(features):,} images × {features.shape[1]} features are in {path}")


def main(argv: common.Argv = None) -> None:
    with common.as_command(argv):
        args = parse_args(argv)
        with common.Output(args, "embeddings.npz") as output:
            embed(args, output)


if __name__ == "__main__":
    main()

"""Find hidden splits in a folder of images, with a pretrained encoder and no training.

It runs IP-IRM's partition search (Eq. 3) on frozen features. After each partition it removes from the features the
direction that tells the two sides apart, so that the next search has to find something else. Labels, if there are
any, only describe what was found.

  python examples/find_splits.py photos/
  python examples/find_splits.py photos/ --max-ratio 10 --checkpoint hf:facebook/dinov2-small
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the scripts, which need not be installed

import common
from simclr_ipirm import find_partition, measure_firmness, search_risks


def find_splits(features: Tensor, count: int, max_ratio: float = 2.0) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of `count` partitions: every image's side, 0 or 1, and how firmly it belongs there. features: N×D."""
    z = features - features.mean(0)  # N×D: what all images share would make every cosine high
    for _ in range(count):
        # One view serves as both, since an augmentation could hide a split. Only the negatives then matter.
        side = find_partition(z, z, max_ratio=max_ratio)
        yield side, measure_firmness(z, z, side, search_risks)  # how steeply Eq. 3 falls as an image leaves its side

        direction = F.normalize(z[side == 1].sum(0), dim=0)  # D: z is centred, so this joins the two sides' means
        z = z - torch.outer(z @ direction, direction)


def parse_args(argv: common.Argv = None) -> common.Args:
    parser = common.Parser("find_splits", __doc__)
    parser.usage = "%(prog)s FOLDER [flags]"
    parser.add_data_flags(help=argparse.SUPPRESS)
    add = parser.add_argument
    add("dataset", metavar="FOLDER", help="images at any depth, or anything else that the scripts' --dataset takes")
    add("--checkpoint", default="hf:timm/resnet18.a1_in1k", help="a run folder, a checkpoint file or hf:OWNER/NAME")
    add("--partitions", type=common.COUNT, default=4, help="how many to find")
    add("--max-ratio", type=common.number(float, 1, 1e6), default=2.0, help="a subset may be this many times the other")
    parser.add_weights_flags(add)
    parser.set_defaults(keep_unlabelled=True)
    return parser.parse(argv)


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    common.check_out(args, "partitions.csv", "partition_*.png")
    encoder = common.open_checkpoint(args.checkpoint, args)
    data = common.load_data(args)
    images = common.join_splits(list(data.splits.values()))  # nothing is trained, so nothing is held out
    images = images.take(images.rows.argsort()).sample(args.limit, args.seed)  # back in the files' order
    features = common.features(encoder, images, args, args.image_size, data.centre)  # N×D
    if common.rank() > 0:
        return

    common.seed(args.seed)
    out = common.claim_out(args)
    data = common.Data(images, values=data.values)
    sides, firmness, reports = [], [], []
    for number, (side, firm) in enumerate(find_splits(features.to(args.device), args.partitions, args.max_ratio), 1):
        sides.append(side.cpu())
        firmness.append(firm.cpu())
        reports.append(
            common.report_sides(out / f"partition_{number:02d}.png", data, side, firm, f"Partition {number}")
        )
    common.write_partitions(out, images, torch.stack(sides, 1), torch.stack(firmness, 1))
    common.write_json(out / "results.json", {"partitions": reports})
    common.say(f"\nThe pictures and partitions.csv are in {out}")


if __name__ == "__main__":
    main()

"""Find hidden splits in a folder of images, with a pretrained encoder and no training.

It runs IP-IRM's partition search (Eq. 3) on frozen features. After each partition it removes from the features the
direction that tells the two sides apart, so that the next search has to find something else. Labels, if there are
any, only describe what was found. For one factor with several values, such as four styles, --groups runs k-means.
Since nothing is scored, the first of several columns that could be the class is taken, and no group is asked for.

  python examples/find_splits.py photos/
  python examples/find_splits.py photos/ --max-ratio 10 --checkpoint hf:facebook/dinov2-small
  python examples/find_splits.py photos/ --groups 4
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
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


def find_groups(features: Tensor, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Every image's group, by k-means, and how much nearer it is to that centre than to the next."""
    z = F.normalize(features - features.mean(0))  # as the search sees them
    distances = KMeans(count, n_init=10, random_state=seed).fit_transform(z.cpu().numpy())  # N×count
    nearest = torch.from_numpy(distances).topk(2, largest=False)
    return nearest.indices[:, 0], nearest.values[:, 1] - nearest.values[:, 0]


def parse_args(argv: common.Argv = None) -> common.Args:
    parser = common.Parser(__file__, __doc__)
    parser.usage = "%(prog)s FOLDER [flags]"
    parser.add_data_flags(help=argparse.SUPPRESS)
    add = parser.add_argument
    add("dataset", metavar="FOLDER", help="images at any depth, or anything else that the scripts' --dataset takes")
    add("--checkpoint", default="hf:timm/resnet18.a1_in1k", help="a run folder, a checkpoint file or hf:OWNER/NAME")
    add("--partitions", type=common.COUNT, default=4, help="how many to find")
    add("--max-ratio", type=common.number(float, 1, 1e6), default=2.0, help="a subset may be this many times the other")
    add(
        "--groups", type=common.number(int, 2, 100), metavar="K", help="one partition into K groups instead, by k-means"
    )
    parser.add_weights_flags(add)
    return parser.parse(argv)


def search_folder(args: common.Args, output: common.Output) -> None:
    encoder = common.open_candidates([args.checkpoint], args, output.notes)[0].encoder
    everything = common.with_flags(args, limit=None)  # --limit is for all splits together
    data = common.load_data(everything, encoder.spec, output.notes, keep_unlabelled=True)
    images = common.join_splits(list(data.splits.values()))  # nothing is trained, so nothing is held out
    images = images.take(images.rows.argsort()).sample(args.limit, args.seed)  # back in the files' order
    if args.groups and args.groups > len(images):
        raise common.UserError(f"--groups {args.groups} is more than the {len(images)} images.")
    features = common.features(encoder, images, args, centre=data.centre)  # N×D
    if common.rank() > 0:
        return

    common.seed(args.seed)
    out = output.claim()
    data = common.Data(images, values=data.values)
    found: Iterable[tuple[Tensor, Tensor]]
    report: Callable[..., dict[str, object]]
    if args.groups:
        found, report = [find_groups(features, args.groups, args.seed)], common.report_groups
    else:
        found, report = find_splits(features.to(args.device), args.partitions, args.max_ratio), common.report_sides
    sides, firmness, reports = [], [], []
    for number, (side, firm) in enumerate(found, 1):
        sides.append(side.cpu())
        firmness.append(firm.cpu())
        reports.append(report(out / f"partition_{number:02d}.png", data, side, firm, f"Partition {number}"))
    common.write_partitions(out, images, torch.stack(sides, 1), torch.stack(firmness, 1))
    common.write_json(out / "results.json", {"partitions": reports})
    common.say(f"\nThe pictures and partitions.csv are in {out}")


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    with common.Output(args, "partitions.csv", "partition_*.png") as output:
        search_folder(args, output)


if __name__ == "__main__":
    main()

"""Does the search find as good a partition in the authors' batches of 3,096 as in ours of 500?

python -m benchmarks.search_batches                       planted partitions
python -m benchmarks.search_batches --dataset photos/     also a real encoder's projections, after two epochs

Both partitions are judged by Eq. 3 on the same batches of 3,096 images. Each figure is a mean over three seeds.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import common
import moco_ipirm
import simclr_ipirm
from benchmarks.lab import refuse_ranks

IMAGES, SIZES = 3 * 3096, (500, 3096)


def planted(strength: float, share: float) -> tuple[Tensor, Tensor]:
    """2×N×64 projections in which one direction, among 63 of noise, tells the sides apart. And those sides."""
    side = (torch.rand(IMAGES) < share).long()
    points = torch.randn(IMAGES, 64)
    points[:, 0] = strength * (2 * side - 1) + 0.3 * points[:, 0]
    return points + 0.3 * torch.randn(2, IMAGES, 64), side


def trained(dataset: str, seed: int) -> tuple[Tensor, None]:
    with tempfile.TemporaryDirectory() as out:
        run = simclr_ipirm.fit(dataset=dataset, limit=IMAGES, epochs=2, partition="none", seed=seed, out=out)
    assert run.data
    augment = common.Augment(24, crop_area=0.2)
    with torch.no_grad():
        z = torch.cat([run.model([augment(x), augment(x)]) for x in run.data.train.images().split(256)])
    return z.transpose(0, 1), None


def compare(script: Any, z: Tensor, truth: Tensor | None) -> Iterator[float]:
    """For each batch size: Eq. 3's gain over a random partition, and the agreement with the planted one."""
    for size in SIZES:
        found = script.find_partition(*z, batch_size=size)
        sides = torch.stack([found, torch.arange(len(found)) % 2], 1)
        value, chance = script.score_partitions(*z, sides, script.search_risks, 0.5, batch_size=3096)
        same = torch.nan if truth is None else (found == truth).float().mean().item()
        yield from ((value - chance).item(), max(same, 1 - same))


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", help="photos, such as CIFAR-10")
    refuse_ranks(parser)
    return parser.parse_args(argv)


def main(argv: common.Argv = None) -> None:
    dataset = parse_args(argv).dataset
    cases: dict[str, Any] = {}
    for strength, share in ((2.0, 0.35), (1.3, 0.5), (1.15, 0.5)):
        cases[f"strength {strength}, share {share}"] = partial(planted, strength, share)
    rows = [["loss", "projections", *(f"{name} at {size}" for size in SIZES for name in ("gain", "agreement"))]]
    for name in [*cases, *([dataset] if dataset else [])]:
        inputs = []
        for seed in range(3):
            common.seed(seed)
            inputs.append(cases[name]() if name in cases else trained(name, seed))
        for script in (simclr_ipirm, moco_ipirm):
            means = torch.tensor([list(compare(script, *each)) for each in inputs]).mean(0)
            rows.append([script.__name__, name, *means.tolist()])
    print(common.table(rows))


if __name__ == "__main__":
    main()

"""A whole epoch of ours beside one of lightly's SimCLR, with the same encoder, images and batch. Use a quiet machine.

  pip install ".[peer]"
  python -m benchmarks.peer --dataset cifar10 --arch convnet --limit 5120

It takes the flags of simclr_ipirm.py. Ours also carries eight partitions. lightly gets the best of several numbers of
loader workers, and like ours it has channels-last weights and the fused Adam.
"""

import sys
from collections.abc import Callable

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import common
import simclr_ipirm
from benchmarks.timing import Learner, race
from disentangled_io.base import optional


class _Views(Dataset[list[torch.Tensor]]):
    def __init__(self, split: common.Split, transform: Callable[[Image.Image], list[torch.Tensor]]) -> None:
        self.pixels, self.transform = split.store[split.rows], transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> list[torch.Tensor]:
        return self.transform(Image.fromarray(self.pixels[row].squeeze()).convert("RGB"))


def _our_epoch(split: common.Split, args: common.Args) -> Callable[[], None]:
    simclr = Learner(simclr_ipirm, args)
    sides = torch.randint(2, (len(split), 8), device=args.device).float()

    def epoch() -> None:
        for index, images in common.batches(split, args.batch_size, args, shuffle=True):
            loss = simclr.step(images, sides[index])
        loss.item()  # wait for the device

    return epoch


def _their_epoch(split: common.Split, args: common.Args, workers: int) -> Callable[[], None]:
    losses, modules, transforms = (optional(f"lightly.{part}") for part in ("loss", "models.modules", "transforms"))
    transform = transforms.SimCLRTransform(
        args.image_size, cj_strength=0.5, min_scale=args.crop_area, gaussian_blur=args.blur
    )
    loader = DataLoader(
        _Views(split, transform), args.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    encoder = common.Encoder.from_args(args)
    head = modules.SimCLRProjectionHead(encoder.dim, 512, 128)
    model = common.distribute(nn.Sequential(encoder.net, head), args)
    optimizer, criterion = torch.optim.Adam(model.parameters(), fused=True), losses.NTXentLoss()

    def epoch() -> None:
        for views in loader:
            with common.autocast(args):
                loss = criterion(*(model(x.to(args.device, memory_format=torch.channels_last)) for x in views))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()

    return epoch


@common.command
def main(argv: common.Argv = None) -> None:
    args = simclr_ipirm.parse_args(["--blur", "0.5", *(sys.argv[1:] if argv is None else argv)])
    split = common.load_data(args).train
    workers = sorted({0, args.workers})
    ours, *theirs = race(_our_epoch(split, args), *(_their_epoch(split, args, n) for n in workers), repeats=2)
    for count, seconds in zip(workers, theirs, strict=True):
        print(f"lightly, {count} workers: {len(split) / seconds:,.0f} images/s")
    print(f"ours: {len(split) / ours:,.0f} images/s, {min(theirs) / ours:.2f}× lightly's best, on {args.arch}")


if __name__ == "__main__":
    main()

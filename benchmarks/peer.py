"""An epoch of our command beside one of lightly's SimCLR, with the same encoder, images, batch and precision.

  pip install ".[peer]"
  python -m benchmarks.peer --dataset flowers/ --image-size 32 --arch resnet18 --limit 256 --batch-size 128 \\
      --epochs 2 --partition random --precision fp32

It takes the flags of simclr_ipirm.py, and wants a quiet machine. Each side has a process of its own, and the best of
its epochs counts. lightly gets channels-last weights, as ours has, and the better of 0 and --workers loader workers.
"""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import common
import simclr_ipirm
from benchmarks.timing import in_fresh_process, report
from disentangled_io.base import optional
from disentangled_io.commands import keep_freed_memory


class _Views(Dataset[list[torch.Tensor]]):
    def __init__(self, split: common.Split, transform: Callable[[Image.Image], list[torch.Tensor]]) -> None:
        self.pixels, self.transform = split.store[split.rows], transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> list[torch.Tensor]:
        return self.transform(Image.fromarray(self.pixels[row].squeeze()).convert("RGB"))


def train_with_lightly(
    data: common.Data, args: common.Args, workers: int, clock: Callable[[], float] = time.perf_counter
) -> tuple[common.Encoder, list[float]]:
    """SimCLR as in lightly's CIFAR-10 benchmark, on the encoder that `args` name. Returns it, and each epoch's time."""
    losses, modules, transforms = (optional(f"lightly.{part}") for part in ("loss", "models.modules", "transforms"))
    common.seed(args.seed)
    views = _Views(data.train, transforms.SimCLRTransform(args.image_size, cj_strength=0.5, gaussian_blur=0.0))
    options = dict(shuffle=True, drop_last=True, num_workers=workers, persistent_workers=workers > 0)
    options["pin_memory"] = args.device.startswith("cuda")
    loader = DataLoader(views, args.batch_size, **options)  # type: ignore[arg-type]
    encoder = common.Encoder.from_args(args)
    common.fit_whitening(encoder, data)
    model = common.distribute(nn.Sequential(encoder.net, modules.SimCLRProjectionHead(encoder.dim, 512, 128)), args)
    optimizer = torch.optim.SGD(model.parameters(), 0.06 * args.batch_size / 128, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    criterion, seconds = losses.NTXentLoss(), []

    for _ in range(args.epochs):
        start = clock()
        for pair in loader:
            with common.autocast(args):
                z1, z2 = (model(x.to(args.device, memory_format=torch.channels_last)) for x in pair)
            loss = criterion(z1.float(), z2.float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        loss.item()  # wait for the device
        seconds.append(clock() - start)
    return encoder, seconds


def _best_epoch(flags: list[str], workers: int | None) -> float:
    """Of lightly with that many workers, or with None of our command."""
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        args = simclr_ipirm.parse_args(["--epochs", "3", "--partition-start", "0", *flags, "--out", out])
        data = common.load_data(args)
        if workers is not None:
            return min(train_with_lightly(data, args, workers)[1])
        keep_freed_memory()
        data.test = None  # nothing is scored
        with open(simclr_ipirm.train(args, data).out / "log.jsonl") as log:
            return min(json.loads(line)["seconds"] for line in log)


@common.command
def main(argv: common.Argv = None) -> None:
    flags = list(sys.argv[1:] if argv is None else argv)
    args = simclr_ipirm.parse_args(flags)
    theirs = min(in_fresh_process(_best_epoch, flags, workers) for workers in {0, args.workers})
    report(
        f"lightly's epoch against ours, {args.arch} in {args.precision}",
        theirs,
        in_fresh_process(_best_epoch, flags, None),
        least=1.3,
    )


if __name__ == "__main__":
    main()

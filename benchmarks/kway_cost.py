"""What kway_ipirm.py costs. Each target is a ratio of two CPU times from this run, on one thread.

python -m benchmarks.kway_cost
"""

import math
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
import kway_ipirm


def race(*functions: Callable[[], Any], repeats: int) -> list[float]:
    """Each function's least CPU time in seconds. They take turns, so that all meet the same machine."""
    best = [math.inf] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            start = time.process_time()
            function()
            best[i] = min(best[i], time.process_time() - start)
    return best


def report(what: str, cost: float, base: float, most: float) -> None:
    verdict = "met" if cost / base <= most else "MISSED"
    print(f"{what}: {cost:.4g} s / {base:.4g} s = {cost / base:.3f}×  (at most {most:g}×, {verdict})", flush=True)


def training(name: str, flags: str, images: int, side: int, repeats: int) -> None:
    """A whole step, with augmentation and optimiser, and a search with its pass over the images."""
    args = kway_ipirm.parse_args([*flags.split(), "--device", "cpu"])
    split = common.Split.of(np.random.default_rng(0).integers(256, size=(images, side, side, 3), dtype=np.uint8))
    model = common.distribute(kway_ipirm.SimCLR(args), args)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    augment = common.Augment.from_args(args)

    def step(batch: Tensor, group_size: int | None) -> None:
        loss, _ = kway_ipirm.step_loss(model, augment(batch), augment(batch), len(batch), group_size, args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def epoch() -> None:
        model.train()
        for _, batch in common.batches(split, args.batch_size, args, shuffle=True):
            step(batch, None)

    def project(batch: Tensor, _: int) -> Tensor:
        return kway_ipirm.mean_view(*model([augment(batch), augment(batch)]).unbind(1))

    def search() -> None:
        model.eval()
        kway_ipirm.find_subsets(common.extract(project, split, args, args.batch_size), args.subset_size)

    batch = split.images(slice(args.batch_size))
    grouped, plain = race(partial(step, batch, args.group_size), partial(step, batch, None), repeats=repeats)
    report(f"{name}: step with groups / without", grouped, plain, 1.05)
    searching, plain_epoch = race(search, epoch, repeats=max(1, repeats // 20))
    report(f"{name}: search / plain epoch, on {images:,} images", searching, plain_epoch, 0.5)


def view_change() -> None:
    batch = torch.randint(256, (256, 32, 32, 3), dtype=torch.uint8).permute(0, 3, 1, 2)

    def stepper(weight: int) -> Callable[[], None]:
        args = kway_ipirm.parse_args(f"--dataset photos --image-size 32 --device cpu --lambda-change {weight}".split())
        model = common.distribute(kway_ipirm.SimCLR(args), args)
        optimizer, augment = torch.optim.Adam(model.parameters(), fused=True), common.Augment.from_args(args)

        def step() -> None:
            loss, _ = kway_ipirm.step_loss(model, augment(batch), augment(batch), len(batch), args.group_size, args)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step

    with_term, without = race(stepper(100), stepper(0), repeats=60)
    report("convnet at 32 px: step with the view-change term / without", with_term, without, 1.05)


def search_alone(images: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GB, for projections as wide as the ResNets'."""
    torch.set_num_threads(1)
    z = torch.nn.functional.normalize(torch.randn(images, 128))
    (seconds,) = race(lambda: kway_ipirm.find_subsets(z), repeats=1)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB


def scaling() -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that the peak is the search's
        (small, _), (large, peak) = fresh.map(search_alone, (100_000, 1_000_000))
    report("find_subsets, a million images / 100,000", large, small, 15)
    print(f"peak memory, with torch and the projections: {peak:.2f} GB  (under 2, {'met' if peak < 2 else 'MISSED'})")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    scaling()
    view_change()
    training("convnet at 32 px", "--dataset photos --image-size 32", images=8192, side=32, repeats=10)
    training("the default demo's MLP", "", images=1437, side=8, repeats=100)


if __name__ == "__main__":
    main()

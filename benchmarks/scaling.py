"""Do time and memory grow no faster than the data? Each size runs in a process of its own. Linux only.

python -m benchmarks.scaling          all of them
python -m benchmarks.scaling probe    some of them
"""

import argparse
import io
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import common
import eval_transfer
import simclr_ipirm

WIDTH, CLASSES = 2048, 1000  # of ResNet-50's features on ImageNet


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(function: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and how far peak memory rose above what was in use before."""
    before, start = megabytes("VmRSS"), time.perf_counter()
    function()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def search(n: int) -> tuple[float, float]:
    simclr_ipirm.find_partition(*torch.randn(2, 500, 128), passes=1)  # loads what the optimiser imports
    z1, z2 = torch.randn(2, n, 128)
    return measure(lambda: simclr_ipirm.find_partition(z1, z2, passes=2))


def start_up(folder: Path) -> tuple[float, float]:
    return measure(lambda: common.load_data(simclr_ipirm.parse_args(["--dataset", str(folder)])))


def logistic_probe(n: int) -> tuple[float, float]:
    """All of `--protocol linear`, from n images to the accuracy, with one strength and two L-BFGS steps a fit."""
    args = eval_transfer.parse_args("--checkpoint none --dataset none --image-size 4 --device cpu".split())
    encoder = common.Encoder(common.EncoderSpec("mlp", 4, WIDTH))
    fit = common.fit_logistic

    def short_fit(*given: Any, **options: Any) -> torch.Tensor:
        options["steps"] = 2
        return fit(*given, **options)

    def run(n: int) -> None:
        images = np.random.default_rng(0).integers(0, 256, (n, 4, 4, 3), np.uint8)
        whole = common.Split.of(images, {"class": np.arange(n) % CLASSES})
        # ImageNet's shares: under 1% of the images validate, and 4% test.
        splits = [whole.take(rows) for rows in np.split(whole.rows, [n * 95 // 100, n * 96 // 100])]
        data = common.Data(whole, values={"class": list(map(str, range(CLASSES)))}, label="class")
        eval_transfer.evaluate(encoder, "made", data, splits, args)

    with mock.patch("eval_transfer._STRENGTHS", [1.0]), mock.patch("common.fit_logistic", short_fit):
        run(200)  # loads what the optimiser imports
        return measure(lambda: run(n))


def write_files(folder: Path, n: int) -> None:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
        (first := folder / str(label) / "0.jpg").write_bytes(file.getvalue())
        for i in range(1, n // 100):
            os.link(first, first.with_stem(str(i)))


def in_fresh_process(function: Callable[[Any], tuple[float, float]], argument: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, argument).result()


def compare(what: str, function: Callable[[Any], tuple[float, float]], sizes: dict[int, Any]) -> None:
    before = None
    for n, argument in sizes.items():
        seconds, memory = in_fresh_process(function, argument)
        growth = f"  ({seconds / before[0]:.1f}× and {memory / before[1]:.1f}× for 10× the data)" if before else ""
        print(f"{what}, N = {n:,}: {seconds:.1f} s, {memory:.0f} MB{growth}", flush=True)
        before = seconds, max(memory, 1)


def searches(scratch: Path) -> None:
    compare("search, 2 of its 20 passes", search, {n: n for n in (10_000, 100_000, 1_000_000)})


def starts(scratch: Path) -> None:
    folders = {n: scratch / str(n) for n in (50_000, 500_000)}
    for n, folder in folders.items():
        write_files(folder, n)
    compare("first start on a folder", start_up, folders)
    compare("later starts", start_up, folders)


def probe(scratch: Path) -> None:
    n = 128_000  # a tenth of ImageNet
    features = n * WIDTH * 4 / 1024 / 1000  # in the unit of `megabytes`
    seconds, memory = in_fresh_process(logistic_probe, n)
    copies = f"{memory / features:.2f} copies of the features"
    print(f"logistic probe, {n:,} × {WIDTH:,}, {CLASSES:,} classes: {seconds:.0f} s, {memory:.0f} MB, {copies}")


def _imix_step(partitions: int) -> tuple[float, float]:
    flags = "--dataset stl10 --arch resnet18 --batch-size 64 --mixup 1 --device cpu"
    args = simclr_ipirm.parse_args(flags.split())
    model = common.distribute(simclr_ipirm.SimCLR(args), args)
    x1, x2 = torch.rand(2, args.batch_size, 3, 32, 32)
    sides = torch.randint(2, (args.batch_size, partitions)).float()
    simclr_ipirm.step_loss(model, x1[:4], x2[:4], sides[:4], args)[0].backward()  # loads what a step imports
    return measure(lambda: simclr_ipirm.step_loss(model, x1, x2, sides, args)[0].backward())


def imix(scratch: Path) -> None:
    (_, none), (_, five) = (in_fresh_process(_imix_step, partitions) for partitions in (0, 5))
    print(f"an i-Mix step: {none:.0f} MB with no partition, {five:.0f} MB with five: {five / none:.2f}× (target 1.5×)")


BENCHMARKS = {f.__name__: f for f in (searches, starts, probe, imix)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=common.Parser.Formatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or BENCHMARKS
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IPIRM_CACHE"] = f"{scratch}/cache"
        for name in names:
            BENCHMARKS[name](Path(scratch))


if __name__ == "__main__":
    main()

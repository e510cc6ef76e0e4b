"""Do time and memory grow no faster than the data? Each size runs in a process of its own. Linux only.

python -m benchmarks.scaling
"""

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

import numpy as np
import torch
from PIL import Image

import common
import simclr_ipirm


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


def write_files(folder: Path, n: int) -> None:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
        (first := folder / str(label) / "0.jpg").write_bytes(file.getvalue())
        for i in range(1, n // 100):
            os.link(first, first.with_stem(str(i)))


def compare(what: str, function: Callable[[Any], tuple[float, float]], sizes: dict[int, Any]) -> None:
    before = None
    for n, argument in sizes.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            seconds, memory = fresh.submit(function, argument).result()
        growth = f"  ({seconds / before[0]:.1f}× and {memory / before[1]:.1f}× for 10× the data)" if before else ""
        print(f"{what}, N = {n:,}: {seconds:.1f} s, {memory:.0f} MB{growth}", flush=True)
        before = seconds, max(memory, 1)


def main() -> None:
    compare("search, 2 of its 20 passes", search, {n: n for n in (10_000, 100_000, 1_000_000)})
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IPIRM_CACHE"] = f"{scratch}/cache"
        folders = {n: Path(scratch, str(n)) for n in (50_000, 500_000)}
        for n, folder in folders.items():
            write_files(folder, n)
        compare("first start on a folder", start_up, folders)
        compare("later starts", start_up, folders)


if __name__ == "__main__":
    main()

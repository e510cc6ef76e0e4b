"""How long a user's data take to read. Use a quiet machine.

python -m benchmarks.reading           all targets
python -m benchmarks.reading photos    one of them
"""

import io
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.datasets import ImageFolder

import common
import simclr_ipirm
from benchmarks.timing import choose, one_thread, race, report
from disentangled_io import own


def smooth_images(count: int, height: int, width: int) -> np.ndarray:
    """N×H×W×3 patches of colour with a little noise, which compress and differ about as photos do."""
    images = np.empty((count, height, width, 3), np.uint8)
    for block in np.array_split(images, max(1, images.size >> 24)):
        colours = F.interpolate(240 * torch.rand(len(block), 3, 4, 4), (height, width), mode="bilinear")
        block[:] = (colours + 15 * torch.rand_like(colours)).permute(0, 2, 3, 1).byte().numpy()
    return images


class Pictures(torch.utils.data.Dataset[tuple[Image.Image, int]]):
    """It hands out its array as torchvision's CIFAR-10 does."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[row]), row % 10


def read(dataset: Any, afresh: bool) -> None:
    """All that `fit` does with its data before it trains."""
    if afresh:
        shutil.rmtree("cache", ignore_errors=True)
    with redirect_stdout(io.StringIO()):
        common.load_data(simclr_ipirm.parse_args({"dataset": dataset, "device": "cpu"}))


def compare(what: str, dataset: Any, plain: Any) -> None:
    def one_pass() -> None:
        for row in range(len(dataset)):
            dataset[row]

    calls: list[Callable[[], None]] = [partial(read, plain, True), partial(read, dataset, True)]
    as_it_is, first, second, a_pass = race(*calls, partial(read, dataset, False), one_pass, repeats=2)
    report(f"{what}, a Dataset's first call / arrays' or files'", first, as_it_is, most=5)
    report(f"{what}, its second call / one pass over it", second, a_pass, most=1.5)


def small() -> None:
    images = smooth_images(50_000, 32, 32)
    compare("50,000 images of 32 px", Pictures(images), {"images": images, "labels": np.arange(len(images)) % 10})


def photos() -> None:
    for label in range(10):
        Path(f"photos/{label}").mkdir(parents=True)
        for number, image in enumerate(smooth_images(200, 375, 500)):
            Image.fromarray(image).save(f"photos/{label}/{number}.jpg", quality=90)
    compare("2,000 photos of 500×375", ImageFolder("photos"), "photos")


@one_thread()
def copies() -> None:
    images = common.Split.of(smooth_images(100_000, 64, 64))
    images.places = images.rows
    search = partial(own.lookalikes_in_arrays, [images], images.checksums())
    first, cached = race(search, search, repeats=1)
    report("the search for copies among 100,000 images of 64 px / its limit", first, 10, most=1)
    report("that search, cached / afresh", cached, first, most=0.1)


BENCHMARKS = small, photos, copies


def main(argv: common.Argv = None) -> None:
    for benchmark in choose(__doc__, BENCHMARKS, argv):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            with mock.patch.dict(os.environ, IPIRM_CACHE=f"{folder}/cache"):
                benchmark()


if __name__ == "__main__":
    main()

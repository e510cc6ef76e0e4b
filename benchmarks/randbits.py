"""RandBits-MNIST: how much of the digit is learned when a few random bits already tell the images apart?

Chen, Luo and Li, "Intriguing Properties of Contrastive Losses", NeurIPS 2021. Each image gets b more channels, each a
constant 0 or 1 that no augmentation touches. The encoder, crops, optimiser and score are those of the authors' notebook
randbits_mnist.ipynb. The losses and searches are the scripts' own, which take negatives from both views, where the
notebook takes them from the other view alone.

  python -m benchmarks.randbits            the tables and the plot, scored on test images
  python -m benchmarks.randbits tuning     a smaller version, scored on validation images

Finished runs are kept in --out, so a stopped benchmark goes on where it was.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import kway_ipirm
import simclr_ipirm
from benchmarks.lab import cell
from common import Args

View = Callable[[Tensor], Tensor]

# ---- One run ---------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Setting:
    method: str  # untrained, simclr, ipirm, random (groups) or kway
    bits: int = 10
    seed: int = 0
    temperature: float = 0.05
    lambda1: float = 0.2
    subset_size: int = 20
    group_size: int = 20
    partition_every: int = 10  # the first search follows the first epoch
    epochs: int = 10
    small: bool = False  # a fifth of the images and of the batch, at 15 px, scored on validation images


class Images(NamedTuple):
    images: Tensor  # N×C×H×W
    bits: Tensor  # N×b zeros and ones
    labels: Tensor  # N


def load_digits(setting: Setting, args: Args) -> tuple[Images, Images]:
    """The training images and those to score on. The bits follow the seed, and are the same for every method."""
    data = common.load_cmnist(argparse.Namespace(data_dir=args.data_dir, colour_bias=None, test_colour_bias=None))
    assert data.val and data.test
    generator = torch.Generator().manual_seed(setting.seed)

    def digits(*splits: common.Split) -> Images:
        images = torch.cat([split.images().amax(1, keepdim=True) for split in splits]) / 255  # without their colour
        if setting.small:
            images = F.interpolate(images, (15, 15), mode="bilinear", antialias=True)
        bits = torch.randint(2, (len(images), setting.bits), generator=generator).float()
        return Images(images, bits, torch.cat([torch.from_numpy(split.factors["digit"]) for split in splits]))

    if setting.small:
        return digits(data.train.sample(len(data.train) * 6 // 25)), digits(data.val)
    return digits(data.train, data.val), digits(data.test)


class Network(nn.Module):
    def __init__(self, channels: int, bits: int, side: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels + bits, 32, 3, 2, bias=False)
        self.encoder = nn.Sequential(
            nn.BatchNorm2d(32, eps=1e-3),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 3, 2, bias=False),
            nn.BatchNorm2d(64, eps=1e-3),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3, 2, bias=False),
            nn.BatchNorm2d(64, eps=1e-3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(64 * ((side - 7) // 8) ** 2, 128, bias=False),
            nn.BatchNorm1d(128, eps=1e-3),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Sequential(
            nn.Linear(128, 256, bias=False),
            nn.BatchNorm1d(256, eps=1e-3),
            nn.ReLU(inplace=True),
            nn.Linear(256, 64, bias=False),
        )
        for weight in self.weights():
            nn.init.xavier_uniform_(weight)

    def weights(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.dim() > 1]

    def forward(self, images: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
        """Features and projections. A constant channel through an unpadded convolution is only a bias."""
        channels = images.shape[1]
        kernel = self.first.weight[:, :channels].contiguous()  # 32×C×3×3
        bias = bits @ self.first.weight[:, channels:].sum((2, 3)).T  # B×32
        x = F.conv2d(images.to(memory_format=torch.channels_last), kernel, stride=2).add_(bias[:, :, None, None])
        features = self.encoder(x)
        return features.float(), self.head(features).float()


def crop(images: Tensor) -> Tensor:
    side = images.shape[-1]
    boxes = common.crop_boxes(torch.rand(len(images), 22), side, side, min_area=0.5)
    return common.resized_crop(images, boxes, side)


def search(setting: Setting, z1: Tensor, z2: Tensor) -> Tensor:
    """A subset number for each image."""
    if setting.method == "ipirm":
        risk = partial(simclr_ipirm.search_risks, penalty_temperature=0.5)
        return simclr_ipirm.find_partition(z1, z2, temperature=setting.temperature, risk=risk)
    if setting.method == "random":
        return torch.randperm(len(z1)) // setting.subset_size
    return kway_ipirm.find_subsets(kway_ipirm.mean_view(z1, z2), setting.subset_size).subset


def contrastive_loss(setting: Setting, z1: Tensor, z2: Tensor, subsets: Tensor) -> Tensor:
    """The method's loss on one batch. subsets: B×P, for the partitions so far."""
    if setting.method == "ipirm":
        risk = partial(simclr_ipirm.subset_risks, temperature=setting.temperature, penalty_temperature=0.5)
        return simclr_ipirm.ipirm_loss(z1, z2, subsets, risk, setting.lambda1)[0]
    group_size = setting.group_size if subsets.shape[1] else None
    return kway_ipirm.kway_loss(z1, z2, group_size, setting.temperature, setting.lambda1)[0]


def train_and_score(setting: Setting, train: Images, test: Images, view: View, args: Args) -> dict[str, float]:
    """Two accuracies, and the CPU seconds of training. `view` augments; `test` is as the encoder takes it.

    `accuracy` is the notebook's: that of a linear layer which is trained alongside, on detached features. That layer is
    far from converged, so `fitted` is that of logistic regression on the final features of 10,000 views.
    """
    start, batch_size = time.process_time(), 200 if setting.small else 1000
    common.seed(setting.seed)
    network = Network(test.images.shape[1], setting.bits, test.images.shape[-1])
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    classifier = nn.Linear(128, 10)
    nn.init.xavier_uniform_(classifier.weight)
    nn.init.zeros_(classifier.bias)
    network.requires_grad_(setting.method != "untrained")
    optimizer = torch.optim.Adam([*network.parameters(), *classifier.parameters()], 1e-3, eps=1e-7, fused=True)
    steps = setting.epochs * len(train.images) // batch_size
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    def encode(images: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
        with common.autocast(args):
            return network(images, bits)

    @torch.no_grad()
    def project() -> Tensor:
        batches = zip(train.images.split(200), train.bits.split(200), strict=True)
        return torch.cat([encode(view(images), bits)[1] for images, bits in batches])

    subsets = torch.zeros(len(train.images), 0, dtype=torch.long)  # N×P
    for epoch in range(setting.epochs):
        if setting.method in ("ipirm", "random", "kway") and epoch >= 1 and (epoch - 1) % setting.partition_every == 0:
            network.eval()
            subsets = torch.cat([subsets, search(setting, project(), project())[:, None]], 1)

        network.train()
        if subsets.shape[1] and setting.method != "ipirm":
            chosen = subsets[:, torch.randint(subsets.shape[1], ())]
            order = kway_ipirm.grouped_order(chosen, batch_size, setting.group_size)
        else:
            order = torch.randperm(len(train.images))
        for index in order.split(batch_size):
            images, bits = train.images[index], train.bits[index]
            features, z1 = encode(view(images), bits)
            loss = F.cross_entropy(classifier(features.detach()), train.labels[index])
            if setting.method != "untrained":
                _, z2 = encode(view(images), bits)
                loss = loss + 2 * contrastive_loss(setting, z1, z2, subsets[index])  # the notebook sums both directions
                loss = loss + 1e-4 * sum(weight.square().sum() for weight in network.weights())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    seconds = time.process_time() - start
    network.eval()
    with torch.no_grad():
        features = encode(test.images, test.bits)[0]
        some = torch.randperm(len(train.images))[:10_000]
        known = encode(view(train.images[some]), train.bits[some])[0]
        scores = {
            "accuracy": classifier(features),
            "fitted": common.linear_scores(known, train.labels[some], features, 10),
        }
    accuracies = {name: (score.argmax(1) == test.labels).double().mean().item() for name, score in scores.items()}
    return accuracies | {"seconds": seconds}


def kept(setting: Setting, folder: Path, run: Callable[[], dict[str, float]]) -> dict[str, float]:
    """What `run` gives, or gave earlier for this setting."""
    name = "-".join(f"{key}={value}" for key, value in asdict(setting).items())
    path = folder / f"{name}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        print(f"running {name}", file=sys.stderr, flush=True)
        common.write_json(path, run())
    return json.loads(path.read_text())


def result(setting: Setting, args: Args) -> dict[str, float]:
    folder = Path(args.out) / args.precision
    return kept(setting, folder, lambda: train_and_score(setting, *load_digits(setting, args), crop, args))


# ---- The tables and the plot -----------------------------------------------------------------------------------------

BITS = (0, 5, 10, 15, 20)
PUBLISHED = (0.900, 0.706, 0.330, 0.143, 0.103)  # the notebook's SimCLR, at the best of τ = 0.05, 0.1 and 0.2
SIMCLR_TEMPERATURES = {0: (0.05,), 5: (0.02,), 10: (0.02, 0.05), 15: (0.02,), 20: (0.02,)}  # by bits
KWAY = Setting("kway", lambda1=0.5, subset_size=10, group_size=10)
STRONG = Setting("kway", lambda1=10.0)
REQUIRED = {0: -0.02, 10: 0.20, 15: 0.10}  # bits: KWAY's least lead over SimCLR
AIMS = {10: 0.80, 20: 0.50}  # bits: accuracy

Runs = list[dict[str, float]]

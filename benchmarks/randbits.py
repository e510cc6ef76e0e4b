"""RandBits-MNIST: how much of the digit is learned when a few random bits already tell the images apart?

Chen, Luo and Li, "Intriguing Properties of Contrastive Losses", NeurIPS 2021. Each image gets b more channels, each a
constant 0 or 1 that no augmentation touches. The encoder, crops, optimiser and score are those of the authors' notebook
randbits_mnist.ipynb. The losses and searches are the scripts' own, which take negatives from both views, where the
notebook takes them from the other view alone.

  python -m benchmarks.randbits            the tables and the plot, scored on test images
  python -m benchmarks.randbits small      a smaller version for tuning, scored on validation images

Finished runs are kept in --out, so a stopped benchmark goes on where it was.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
Result = dict[str, float]
Runs = list[Result]  # one for each seed

# ---- One run ---------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Setting:
    method: str  # pixels, untrained, simclr, ipirm, random (groups) or kway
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


class _Pixels(nn.Module):
    """The floor: an image's features are its pixels and its bits."""

    def forward(self, images: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.cat([images.flatten(1), bits], 1)
        return features, features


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


def train_and_score(setting: Setting, train: Images, test: Images, view: View, args: Args) -> Result:
    """Two accuracies, and the CPU seconds of training. `view` augments; `test` is as the encoder takes it.

    `accuracy` is the notebook's: that of a linear layer which is trained alongside, on detached features. That layer is
    far from converged, so `fitted` is that of logistic regression on the final features of 10,000 views.
    """
    start, batch_size = time.process_time(), 200 if setting.small else 1000
    common.seed(setting.seed)
    network: _Pixels | Network
    if setting.method == "pixels":
        network, width = _Pixels(), test.images[0].numel() + setting.bits
    else:
        network, width = Network(test.images.shape[1], setting.bits, test.images.shape[-1]), 128
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    classifier = nn.Linear(width, 10)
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
            if isinstance(network, Network) and setting.method != "untrained":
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


def kept(setting: Setting, folder: Path, run: Callable[[], Result], args: Args) -> Runs:
    """What `run` gives, or gave earlier for this setting. Empty if it has not been run and --finished is set."""
    name = "-".join(f"{key}={value}" for key, value in asdict(setting).items())
    path = folder / f"{name}.json"
    if not path.exists():
        if args.finished:
            return []
        folder.mkdir(parents=True, exist_ok=True)
        print(f"running {name}", file=sys.stderr, flush=True)
        common.write_json(path, run())
    return [json.loads(path.read_text())]


def results(setting: Setting, args: Args, seeds: int = 1) -> Runs:
    def run(seeded: Setting) -> Result:
        return train_and_score(seeded, *load_digits(seeded, args), crop, args)

    runs = []
    for seed in range(seeds):
        seeded = replace(setting, seed=seed)
        runs += kept(seeded, Path(args.out) / args.precision, partial(run, seeded), args)
    return runs


# ---- The tables and the plot -----------------------------------------------------------------------------------------

BITS = (0, 5, 10, 15, 20)
PUBLISHED = (0.900, 0.706, 0.330, 0.143, 0.103)  # the notebook's SimCLR, at the best of τ = 0.05, 0.1 and 0.2
SIMCLR = {f"SimCLR, τ = {tau}": Setting("simclr", temperature=tau) for tau in (0.05, 0.02)}  # none higher did better
KWAY = Setting("kway", lambda1=0.5, subset_size=10, group_size=10)
STRONG = Setting("kway", lambda1=10.0)
REQUIRED = {0: -0.02, 10: 0.20, 15: 0.10}  # bits: KWAY's least lead over the better SimCLR
LONGER = 13  # the epochs that give SimCLR at least KWAY's time, unless the timings ask for more
AIMS = {10: 0.80, 20: 0.50}  # bits: accuracy

# The small version's runs, and the numbers of bits that each was tried at.
_SMALL_BITS = (0, 3, 8, 13, 18)
_TRIED = {
    "SimCLR, τ = 0.1": (Setting("simclr", temperature=0.1), _SMALL_BITS),
    **{name: (setting, _SMALL_BITS) for name, setting in SIMCLR.items()},
    "k-way: τ = 0.05, λ₁ = 0.5, subsets of 10, one search": (KWAY, (0, 8, 13, 18)),
    "a search every 3 epochs": (replace(KWAY, partition_every=3), (8,)),
    "a search every epoch": (replace(KWAY, partition_every=1), (8,)),
    "λ₁ = 0": (replace(KWAY, lambda1=0.0), (8,)),
    "λ₁ = 3": (replace(KWAY, lambda1=3.0), (0, 8)),
    "λ₁ = 10": (replace(KWAY, lambda1=10.0), (0, 8, 13)),
    "k-way: τ = 0.05, λ₁ = 10, subsets of 20, one search": (STRONG, (0, 8, 18)),
    "subsets of 40": (replace(STRONG, subset_size=40, group_size=40), (8,)),
    "subsets of 4": (replace(STRONG, subset_size=4, group_size=4), (18,)),
    "subsets of 2": (replace(STRONG, subset_size=2, group_size=2), (18,)),
    "τ = 0.02": (replace(STRONG, temperature=0.02), (8, 18)),
    "λ₁ = 5": (replace(STRONG, lambda1=5.0), (8,)),
    "λ₁ = 30": (replace(STRONG, lambda1=30.0), (8, 18)),
    "random groups": (replace(STRONG, method="random"), (8, 18)),
}


def mean(runs: Runs, score: str = "accuracy") -> float:
    return float(np.mean([run[score] for run in runs])) if runs else math.nan


def summary(runs: Runs, score: str = "accuracy") -> str:
    """The mean, with the standard deviation if there are several seeds."""
    return cell([run[score] for run in runs]) if runs else "not run"


def show(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n| | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def at_bits(setting: Setting, bits: int, args: Args) -> Runs:
    """Only 10 bits has more than one seed."""
    return results(replace(setting, bits=bits), args, args.seeds if bits == 10 else 1)


def against_bits(args: Args) -> None:
    rows = SIMCLR | {"k-way IP-IRM": KWAY, "k-way IP-IRM, λ₁ = 10": STRONG}
    runs = {name: [at_bits(setting, bits, args) for bits in BITS] for name, setting in rows.items()}
    control = {bits: summary(at_bits(replace(STRONG, method="random"), bits, args)) for bits in (10, 20)}
    lines = [["SimCLR, as published", *(f"{accuracy:.3f}" for accuracy in PUBLISHED)]]
    lines += [[name, *map(summary, row)] for name, row in runs.items()]
    lines += [["random groups, λ₁ = 10", *(control.get(bits, "") for bits in BITS)]]
    show([f"{bits} bits" for bits in BITS], lines)

    means = {name: np.array([mean(r) for r in row]) for name, row in runs.items()}
    curves = {"SimCLR, the better τ": np.fmax(*(means.pop(name) for name in SIMCLR)), **means}
    simclr, kway, strong = (dict(zip(BITS, curve, strict=True)) for curve in curves.values())
    print()
    for bits, least in REQUIRED.items():
        report(f"lead over SimCLR at {bits} bits", kway[bits] - simclr[bits], least)
    for bits, least in AIMS.items():
        report(f"accuracy at {bits} bits", kway[bits], least)
        report(f"accuracy at {bits} bits with λ₁ = 10", strong[bits], least)
    draw(Path(args.plot or Path(args.out) / "randbits.png"), curves)


def report(what: str, value: float, least: float) -> None:
    if not math.isnan(value):
        print(f"{what}: {value:.3f}  (at least {least:g}, {'met' if value >= least else 'MISSED'})")


def draw(path: Path, curves: Mapping[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with common.figure(path, 6.4, 3.8) as canvas:
        axes = canvas.add_subplot(title="RandBits-MNIST: learning digits despite a shortcut", ylim=(0, 1), xticks=BITS)
        axes.set(xlabel="random bits added to each image", ylabel="digit accuracy on test images")
        colours = ("#d55e00", "#0072b2", "#56b4e9")
        for (name, curve), colour, marker in reversed(list(zip(curves.items(), colours, "so^", strict=True))):
            known = ~np.isnan(curve)
            axes.plot(np.array(BITS)[known], curve[known], marker=marker, color=colour, label=name)
        axes.plot(BITS, PUBLISHED, ".--", color="grey", label="SimCLR, as published", zorder=1)
        axes.axhline(0.1, color="grey", linestyle=":", linewidth=0.8)
        axes.text(0, 0.11, "chance", color="grey")
        axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.16))


def controls(args: Args) -> None:
    """What else might explain the gain at 10 bits. The SimCLR to beat is the better of the two."""
    name = max(SIMCLR, key=lambda name: np.nan_to_num(mean(at_bits(SIMCLR[name], 10, args))))
    simclr = SIMCLR[name]
    rows = {
        "raw pixels": Setting("pixels"),
        "untrained encoder": Setting("untrained"),
        name: simclr,
        "IP-IRM at that τ": replace(simclr, method="ipirm", partition_every=5),
        "random groups": replace(KWAY, method="random"),
        "k-way IP-IRM": KWAY,
        "random groups, λ₁ = 10": replace(STRONG, method="random"),
        "k-way IP-IRM, λ₁ = 10": STRONG,
    }
    runs = {row: at_bits(setting, 10, args) for row, setting in rows.items()}
    if runs["k-way IP-IRM"] and runs[name]:
        ratio = mean(runs["k-way IP-IRM"], "seconds") / mean(runs[name], "seconds")
        epochs = max(LONGER, math.ceil(simclr.epochs * ratio))
        runs[f"SimCLR, {epochs} epochs"] = at_bits(replace(simclr, epochs=epochs), 10, args)
    lines = [
        [row, summary(r), summary(r, "fitted"), f"{mean(r, 'seconds'):.0f}", str(len(r))]
        for row, r in runs.items()
        if r
    ]
    show(["accuracy", "fitted probe", "CPU seconds", "seeds"], lines)


def tuning(args: Args) -> None:
    """With a fifth of the images, two bits fewer make about as many images share their bits."""
    lines = []
    for name, (setting, tried) in _TRIED.items():
        cells = {bits: summary(results(replace(setting, bits=bits, small=True), args)) for bits in tried}
        lines.append([name, *(cells.get(bits, "") for bits in _SMALL_BITS)])
    show([f"{bits} bits" for bits in _SMALL_BITS], lines)


def make_parser(doc: str | None, out: str, seeds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=common.Parser.Formatter)
    parser.set_defaults(device="cpu")
    add = parser.add_argument
    add("--out", default=out, help="where finished runs are kept")
    add("--data-dir", default=common.default_data_dir(), help="where named data sets are kept")
    add("--precision", choices=("bf16", "fp32"), default="bf16", help="the encoder's; on older CPUs fp32 is faster")
    add("--seeds", type=common.COUNT, default=seeds, help="for the figures that have several")
    add("--finished", action="store_true", help="show the runs that are finished, and start no other")
    return parser


@common.command
def main(argv: common.Argv = None) -> None:
    parser = make_parser(__doc__, "runs/randbits", seeds=3)
    parser.add_argument("version", nargs="?", choices=("full", "small"), default="full", help="small is for tuning")
    parser.add_argument("--plot", help="the picture to write (default: randbits.png in --out)")
    args = parser.parse_args(argv)
    if args.version == "small":
        tuning(args)
    else:
        against_bits(args)
        controls(args)


if __name__ == "__main__":
    main()

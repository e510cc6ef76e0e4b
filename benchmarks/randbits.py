"""One run of RandBits: how much of the image is learned when a few random bits already tell the images apart?

Chen, Luo and Li, "Intriguing Properties of Contrastive Losses", NeurIPS 2021. Each image gets b more channels, each a
constant 0 or 1 that no augmentation touches. The scripts read only three channels, so this has a loop of its own. The
encoder, crops, optimiser and score are those of the authors' notebook randbits_mnist.ipynb. The losses and searches are
the scripts', which take negatives from both views, where the notebook takes them from the other view alone.

  python -m benchmarks.randbits --bits 20 --method simclr --lambda-change 300
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
import kway_ipirm
import simclr_ipirm
from benchmarks.lab import refuse_ranks
from common import Args
from disentangled_io.base import Notes
from disentangled_io.named import load_cmnist
from disentangled_io.reader import Reader

View = Callable[[Tensor], Tensor]
SMALL_COUNT, SMALL_SIDE = 12_000, 15  # the training images of the small version, and their side

# ---- Data ------------------------------------------------------------------------------------------------------------


class Images(NamedTuple):
    images: Tensor  # N×C×H×W
    bits: Tensor  # N×b zeros and ones. They follow the seed, and are the same for every method.
    labels: Tensor  # N


def load_digits(args: Args) -> tuple[Images, Images]:
    """MNIST's training images, and those to score on."""
    data = load_cmnist(Reader("cmnist", Notes(), args.data_dir))
    assert data.val and data.test
    generator = torch.Generator().manual_seed(args.seed)

    def digits(*splits: common.Split) -> Images:
        images = torch.cat([split.images().amax(1, keepdim=True) for split in splits]) / 255  # without their colour
        if args.small:
            images = F.interpolate(images, (SMALL_SIDE, SMALL_SIDE), mode="bilinear", antialias=True)
        bits = torch.randint(2, (len(images), args.bits), generator=generator).float()
        return Images(images, bits, torch.cat([torch.from_numpy(split.factors["digit"]) for split in splits]))

    train = [data.train] if args.validation else [data.train, data.val]
    if args.small:
        train = [data.train.sample(SMALL_COUNT)]
    return digits(*train), digits(data.val if args.validation else data.test)


def crop(images: Tensor) -> Tensor:
    side = images.shape[-1]
    area, aspect, corner = torch.rand(len(images), 22).split([10, 10, 2], 1)
    boxes = common.random_boxes(area, aspect, corner, side, side, min_area=0.5)
    return common.resized_crop(images, boxes, side)


# ---- Model -----------------------------------------------------------------------------------------------------------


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


# ---- Training --------------------------------------------------------------------------------------------------------


def search(z1: Tensor, z2: Tensor, args: Args) -> Tensor:
    """A subset number for each image."""
    if args.method == "ipirm":
        return simclr_ipirm.find_partition(z1, z2, temperature=args.temperature, penalty_temperature=0.5)
    if args.method == "random":
        return torch.randperm(len(z1)) // args.subset_size
    return kway_ipirm.find_subsets(kway_ipirm.mean_view(z1, z2), args.subset_size).subset


def contrastive_loss(z1: Tensor, z2: Tensor, subsets: Tensor, args: Args) -> Tensor:
    """The method's loss on one batch. subsets: B×1, or B×0 before the search."""
    if args.method == "change":
        return z1.new_zeros(())
    if args.method == "ipirm":
        risk = partial(simclr_ipirm.subset_risks, temperature=args.temperature, penalty_temperature=0.5)
        return simclr_ipirm.ipirm_loss(z1, z2, subsets, risk, args.lambda1)[0]
    group_size = args.subset_size if subsets.shape[1] else None
    return kway_ipirm.kway_loss(z1, z2, group_size, args.temperature, args.lambda1)[0]


def train_and_score(train: Images, test: Images, view: View, args: Args) -> dict[str, float]:
    """Two accuracies, and the CPU seconds of training. `view` augments; `test` is as the encoder takes it.

    `accuracy` is the notebook's: that of a linear layer which is trained alongside, on detached features. That layer is
    far from converged, so `fitted` is that of logistic regression on the final features of 10,000 views.
    """
    start, batch_size = time.process_time(), 200 if args.small else 1000
    common.seed(args.seed)
    network: _Pixels | Network
    if args.method == "pixels":
        network, width = _Pixels(), test.images[0].numel() + args.bits
    else:
        network, width = Network(test.images.shape[1], args.bits, test.images.shape[-1]), 128
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.requires_grad_(args.method != "untrained")
    classifier = nn.Linear(width, 10)
    nn.init.xavier_uniform_(classifier.weight)
    nn.init.zeros_(classifier.bias)
    change = nn.Linear(width, kway_ipirm.thumbnail(test.images[:1]).numel(), bias=False)  # the view-change term's layer
    parameters = [*network.parameters(), *classifier.parameters(), *change.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-3, eps=1e-7, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.epochs * len(train.images) // batch_size)

    def encode(images: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
        with common.autocast(args):
            return network(images, bits)

    @torch.no_grad()
    def project() -> Tensor:
        batches = zip(train.images.split(200), train.bits.split(200), strict=True)
        return torch.cat([encode(view(images), bits)[1] for images, bits in batches])

    subsets = torch.zeros(len(train.images), 0, dtype=torch.long)
    for epoch in range(args.epochs):
        if epoch == args.partition_start and args.method in ("ipirm", "random", "kway"):
            network.eval()
            subsets = search(project(), project(), args)[:, None]  # N×1

        network.train()
        if subsets.shape[1] and args.method != "ipirm":
            order = kway_ipirm.grouped_order(subsets[:, 0], batch_size, args.subset_size)
        else:
            order = torch.randperm(len(train.images))
        for index in order.split(batch_size):
            images, bits = train.images[index], train.bits[index]
            x1 = view(images)
            f1, z1 = encode(x1, bits)
            loss = F.cross_entropy(classifier(f1.detach()), train.labels[index])
            if isinstance(network, Network) and args.method != "untrained":
                x2 = view(images)
                f2, z2 = encode(x2, bits)
                method = contrastive_loss(z1, z2, subsets[index], args)
                if args.lambda_change:
                    method = method + args.lambda_change * kway_ipirm.change_loss(change(f1 - f2), x1, x2)
                loss = loss + 2 * method  # the notebook sums both directions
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


# ---- Flags and main --------------------------------------------------------------------------------------------------

METHODS = ("pixels", "untrained", "simclr", "ipirm", "random", "kway", "change")


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser("randbits", __doc__)
    add = parser.add_argument
    add("--method", choices=METHODS, default="simclr", help="random is k-way on random groups; change, the term alone")
    add("--bits", type=common.WHOLE, default=10, help="random bits added to each image")
    add("--data-dir", default=common.default_data_dir(), help="where named data sets are kept")
    add("--small", action="store_true", help="a fifth of the images and of the batch, at 15 px")
    add("--validation", action="store_true", help="score on validation images and leave the test set unseen")
    add("--epochs", type=common.COUNT, default=10, help="passes over the training images")
    add("--temperature", type=common.TEMPERATURE, default=0.05, help="τ")
    add("--lambda1", type=common.WEIGHT, default=0.5, help="λ₁, the penalty's weight")
    add("--subset-size", type=common.BATCH, default=10, help="images in a subset and in a group")
    add("--partition-start", type=common.WHOLE, default=1, help="epochs before the one search")
    add("--lambda-change", type=common.WEIGHT, default=0.0, help="the view-change term's weight")
    parser.set_defaults(device="cpu")
    refuse_ranks(parser)
    args = parser.parse(argv)
    if args.device != "cpu":
        parser.error("this loop runs on a CPU")
    if args.method == "change" and not args.lambda_change:
        parser.error("--method change needs a --lambda-change")
    return args


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    with common.Output(args) as output:
        results = train_and_score(*load_digits(args), crop, args)
        common.write_json(output.claim() / "results.json", results)
    common.say(common.table(list(results.items())))


if __name__ == "__main__":
    main()

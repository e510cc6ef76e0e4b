"""The labelled baseline of the IP-IRM paper (appendix C.3.1), with optional MixUp.

It trains the same encoders on the same augmented images with the same optimiser as simclr_ipirm.py, but on class
labels. MixUp blends two images and their labels, with λ drawn from Beta(α, α):

  L = λ·CE(f(x̃), y) + (1 − λ)·CE(f(x̃), y′),    x̃ = λ·x + (1 − λ)·x′

  python supervised.py                                    coloured digits; no download
  torchrun --nproc_per_node=4 supervised.py --dataset cifar100 --mixup 0.5
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Args

# ---- Flags and presets -----------------------------------------------------------------------------------------------

PRESETS: dict[str, dict[str, Any]] = {"cdigits": dict(epochs=40, batch_size=128)}


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser("supervised", __doc__)
    parser.add_training_flags(epochs=100, batch_size=256, lr=1e-3)
    parser.add_view_flags()
    add = parser.add_argument_group("supervised loss").add_argument
    add("--mixup", type=common.WEIGHT, default=0.0, metavar="ALPHA", help="MixUp's α; 0 is off, the paper uses 0.5")
    add("--weight-decay", type=common.WEIGHT, default=1e-6, help="Adam's weight decay")
    return parser.parse(argv, common.VIEW_PRESETS, PRESETS)


# ---- Model -----------------------------------------------------------------------------------------------------------


class Classifier(nn.Module):
    def __init__(self, args: Args, classes: int) -> None:
        super().__init__()
        self.encoder = common.Encoder.from_args(args)
        self.head = nn.Linear(self.encoder.dim, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


# ---- Loss ------------------------------------------------------------------------------------------------------------


def step_loss(net: nn.Module, x: Tensor, labels: Tensor, args: Args) -> Tensor:
    """x is this rank's images, and `labels` are the whole batch's."""
    total = len(labels)
    partner, own = torch.arange(total, device=x.device), x.new_ones(total)
    if args.mixup:
        partner = torch.randperm(total, device=x.device)
        own = torch.distributions.Beta(args.mixup * own, args.mixup * own, validate_args=False).sample()
        x = common.gather(x, total)[common.shard(partner)].lerp(x, common.shard(own).view(-1, 1, 1, 1))
    with common.autocast(args):
        logits = common.gather(net(x), total)
    losses = [F.cross_entropy(logits, target, reduction="none") for target in (labels, labels[partner])]
    return (own * losses[0] + (1 - own) * losses[1]).mean()


# ---- Training --------------------------------------------------------------------------------------------------------


def learning_rate(epoch: int, args: Args) -> float:
    """A tenth after 60% of the epochs, and a tenth of that after 80%."""
    return args.lr * 0.1 ** sum(epoch >= share * args.epochs for share in (0.6, 0.8))


def train(args: Args, data: common.Data) -> None:
    if not (data.label and data.labelled and data.test):
        raise common.UserError(
            f"{args.dataset} has no labelled classes. Use a folder per class, or a self-supervised script."
        )
    data.train = data.labelled
    common.seed(args.seed)
    model = Classifier(args, len(data.classes))
    net = common.distribute(model, args)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, weight_decay=args.weight_decay, fused=True)
    augment = common.Augment.from_args(args)
    run = common.Run(args, data, model, optimizer)
    labels = torch.from_numpy(data.train.factors[data.label]).to(args.device)

    for epoch in range(run.first_epoch, args.epochs):
        optimizer.param_groups[0]["lr"] = learning_rate(epoch, args)
        for index, images in run.batches(epoch):
            loss = step_loss(net, augment(images, len(index)), labels[index], args)
            optimizer.zero_grad()
            run.scaler.scale(loss).backward()  # the scaler does nothing unless --precision is fp16
            run.scaler.step(optimizer)
            run.scaler.update()
            run.record(loss=loss)
        run.end_epoch(epoch)

    logits = model.head.cpu()(common.features(model.encoder, data.test, args, centre=data.centre))
    scores = common.top_k(logits, torch.from_numpy(data.test.factors[data.label]), "head")
    run.finish({"accuracy": scores["head_top1"], "accuracy_top5": scores["head_top5"]})


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    train(args, common.load_data(args))


if __name__ == "__main__":
    main()

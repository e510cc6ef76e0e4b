"""The labelled baseline of the IP-IRM paper (appendix C.3.1), with optional MixUp.

It trains the same encoders on the same augmented images with the same optimiser as simclr_ipirm.py, but on class
labels. MixUp (Zhang et al., 2018) blends two images and their labels, with λ drawn from Beta(α, α):

  x̃ = λ·x + (1 − λ)·x′        L = λ·CE(f(x̃), y) + (1 − λ)·CE(f(x̃), y′)

Shapes: B images in a batch, C classes.

  python supervised.py                                    coloured digits; no download
  torchrun --nproc_per_node=4 supervised.py --dataset cifar100 --mixup 0.5
"""

from __future__ import annotations

# ==== Paste from here: the method needs torch alone ===================================================================
import torch
import torch.nn.functional as F
from torch import Tensor


def draw_partners(labels: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """For each of a batch's B images: the row of its partner x′, and its own share λ.

    A share for each image has less variance than one for the whole batch.
    """
    partner = torch.randperm(len(labels), device=labels.device)
    concentration = torch.full((len(labels),), float(alpha), device=labels.device)
    share = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    return partner, share


def blend(x: Tensor, partner_x: Tensor, share: Tensor) -> Tensor:
    """x̃ = λ·x + (1 − λ)·x′"""
    return torch.lerp(partner_x, x, share.to(x.dtype).view(-1, 1, 1, 1))


def mixup_loss(logits: Tensor, labels: Tensor, partner_labels: Tensor, share: Tensor) -> Tensor:
    """λ·CE(f(x̃), y) + (1 − λ)·CE(f(x̃), y′). logits: B×C."""
    own = F.cross_entropy(logits, labels, reduction="none")  # B
    partners = F.cross_entropy(logits, partner_labels, reduction="none")  # B
    return (share * own + (1 - share) * partners).mean()


# ==== Paste to here ===================================================================================================

from argparse import Namespace as Args
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import common

# ---- Model -----------------------------------------------------------------------------------------------------------


class Classifier(nn.Module):
    def __init__(self, encoder: common.Encoder, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(self.encoder.dim, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


# ---- Training --------------------------------------------------------------------------------------------------------


def step_loss(net: nn.Module, x: Tensor, labels: Tensor, args: Args) -> Tensor:
    """x is this rank's images, and `labels` are the whole batch's."""

    def classify(x: Tensor) -> Tensor:
        with common.autocast(args):
            return common.gather(net(x), len(labels))  # B×C, from all ranks

    if not args.mixup:
        return F.cross_entropy(classify(x), labels)
    partner, share = draw_partners(labels, args.mixup)
    whole_batch = common.gather(x, len(labels))  # a partner may be on another rank
    mixed = blend(x, whole_batch[common.shard(partner)], common.shard(share))
    return mixup_loss(classify(mixed), labels, labels[partner], share)


def gradients(
    run: common.Run, net: nn.Module, augment: common.Augment, images: Tensor, labels: Tensor
) -> common.Logged:
    loss = step_loss(net, augment(images, len(labels)), labels, run.args)
    run.backward(loss)
    return {"loss": loss}


def learning_rate(epoch: int, progress: float, args: Args) -> float:
    """The paper's Adam slows after 60% and 80% of the epochs. It does not say by how much, and we take a tenth."""
    if args.optimizer == "muon":
        return args.lr * common.muon_schedule(progress)
    drops = sum(epoch >= share * args.epochs for share in (0.6, 0.8))
    return args.lr * 0.1**drops


def train(args: Args, data: common.Data) -> common.Trained:
    if not (data.label and data.labelled):
        raise common.UserError(f"{args.dataset} has no labelled classes to learn. Use a folder per class.")
    labels = torch.from_numpy(data.labelled.factors[data.label]).to(args.device)
    data = replace(data, train=data.labelled)

    common.seed(args.seed)
    model = Classifier(common.Encoder.from_args(args), len(data.classes))
    net = common.distribute(model, args, args.sync_batchnorm)  # the model, wrapped to average gradients over the ranks
    optimizer = common.make_optimizer(model.parameters(), args)
    augment = common.Augment.from_args(args)
    photos = common.uncropped(data.train, args)  # the training images, whole, to take crops from

    with common.Run(args, data, model, optimizer, supervised=True) as run:  # with --resume, this restores both of them
        for epoch in range(run.first_epoch, args.epochs):
            common.seed(args.seed, epoch)  # no epoch depends on earlier draws, so a resumed run is exact
            batches = common.batches(photos, args.batch_size, args, shuffle=True)
            for index, images in run.track(batches, epoch):
                optimizer.param_groups[0]["lr"] = learning_rate(epoch, run.progress, args)
                # Views, loss and backward pass. On a GPU, most steps replay its kernels and run none of its Python.
                logged = run.replay(gradients, run, net, augment, images, labels[index])
                run.step()
                run.record(**logged)

            scores = common.probe(model.encoder, data, args, linear=False) if run.probe_is_due(epoch) else {}
            run.log_epoch(epoch, scores)
            run.save_checkpoint()

        scores = common.probe(model.encoder, data, args)
        results = run.write_results(score_head(model, data, args) | scores)
    return common.Trained(model.eval(), results, run.out, data)


def score_head(model: Classifier, data: common.Data, args: Args) -> dict[str, float]:
    """The trained classifier's own scores. "accuracy" is the mean per class, or top-1 on a paper's data set."""
    if not (data.label and data.test):
        return {}
    features = common.features(model.encoder, data.test, args, centre=data.centre)
    logits, truth = model.head(features.to(args.device)), torch.from_numpy(data.test.factors[data.label])
    scores = common.accuracies(logits, truth, "head", data.test.groups, near=data.near)
    headline = "head_top1" if data.published else "head_mean_per_class"
    if data.near_copies:
        scores["accuracy_without_near_copies"] = scores[f"{headline}_without_near_copies"]
    return scores | {"accuracy": scores[headline], "accuracy_top5": scores["head_top5"]}


# ---- Flags and presets -----------------------------------------------------------------------------------------------

PRESETS: dict[str, dict[str, Any]] = dict.fromkeys(("cdigits", "palette"), dict(epochs=40, batch_size=128))


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser(__file__, __doc__)
    parser.add_training_flags(epochs=100, batch_size=256, lr=1e-3)
    parser.add_view_flags()
    add = parser.add_argument_group("supervised loss").add_argument
    add("--mixup", type=common.WEIGHT, default=0.0, metavar="ALPHA", help="MixUp's α; 0 is off, the paper uses 0.5")
    parser.add_optimizer_flags(add, "muon", "adam")
    return parser.parse(argv, common.VIEW_PRESETS, PRESETS)


# ---- From Python, and as a command -----------------------------------------------------------------------------------


def fit(**flags: Any) -> common.Trained:
    """Train as the command does, with its flags as keywords: fit(dataset="photos/", epochs=20)."""
    with common.kept_random_state():
        args = parse_args(flags)
        return train(args, common.load_data(args))


@torch.random.fork_rng(devices=[])  # leave the caller's random numbers alone
def load(run_folder: Path | str, arch: common.Arch = None) -> Classifier:
    """The trained model of a run, on the CPU and in eval mode. A network of your own needs `arch` again."""
    run = common.read_run(run_folder, __file__)
    model = Classifier(common.Encoder(run.spec, arch), classes=len(run.saved["model"]["head.bias"]))
    return run.fill(model).eval()


def main(argv: common.Argv = None) -> None:
    with common.as_command(argv):
        args = parse_args(argv)
        train(args, common.load_data(args))


if __name__ == "__main__":
    main()

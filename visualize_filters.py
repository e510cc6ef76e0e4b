"""What an encoder's filters respond to, beyond augmentation: the figure of the IP-IRM paper's appendix C.1.

For each chosen convolution: drop the filters whose response follows the augmentations, cluster the weights of the
rest, and take the filter nearest to each centre. Guided backpropagation (Springenberg et al., 2015) then shows
which pixels excite it, on the images that excite it most.

The paper does not say how it drops those filters. We drop the half whose variance comes most from the augmentations.

Shapes: N images, B of them in a batch, V augmented views of each, C filters in a layer.

  python simclr_ipirm.py --dataset photos/ --arch vgg16 --out runs/vgg
  python visualize_filters.py --checkpoint runs/vgg --dataset photos/
  python visualize_filters.py --checkpoint hf:timm/resnet18.a1_in1k --dataset photos/ --layers layer4.1.conv1
"""

from __future__ import annotations

# ==== Paste from here: the method needs torch and scikit-learn alone ==================================================
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- Step 1: how far each filter follows the augmentations -----------------------------------------------------------


def sensitivity(plain: Tensor, augmented: Tensor, examples: int = 1) -> Tensor:
    """Each filter's variance over the views of an image, as a share of its whole variance. Dead filters get inf.

    plain: N×C mean responses. augmented: V×N×C. A filter that fires on fewer than `examples` images counts as dead,
    since its pictures would be blank.
    """
    within_image = augmented.var(0).mean(0)  # C
    whole = augmented.flatten(0, 1).var(0)  # C
    varies = (plain.std(0) > 0) & (whole > 0)
    fires = (plain > 0).sum(0) >= examples
    return torch.where(varies & fires, within_image / whole, torch.inf)


def activations(encoder: nn.Module, modules: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    """For each of the encoder's `modules`, its B×C×H×W output after a ReLU."""
    kept: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, _: Any, output: Tensor) -> None:
        kept[module] = F.relu(output)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        encoder(x)
    return [kept[module] for module in modules]


# ---- Step 2: cluster the others, and take the filter nearest to each centre ------------------------------------------


class Choice(NamedTuple):
    filters: list[int]
    kept: int  # how many filters were clustered


def choose_filters(weights: Tensor, sensitive: Tensor, drop: float, clusters: int, seed: int) -> Choice:
    """The most central member of each k-means cluster of the least sensitive filters. weights: C×…. sensitive: C."""
    from sklearn.cluster import KMeans

    alive = int(sensitive.isfinite().sum())
    if alive == 0:
        return Choice([], 0)
    clusters = min(clusters, alive)
    count = max(clusters, round(alive * (1 - drop)))
    kept = sensitive.argsort(stable=True)[:count].numpy()

    points = weights.detach().flatten(1).numpy()[kept]
    with warnings.catch_warnings(action="ignore"):  # equal filters give fewer clusters than asked for
        distances = KMeans(clusters, n_init=10, random_state=seed).fit_transform(points)  # kept×clusters
    cluster = distances.argmin(1)
    filters = []
    for k in set(cluster):
        members = cluster == k
        nearest = distances[members, k].argmin()
        filters.append(int(kept[members][nearest]))
    return Choice(sorted(filters), len(kept))


# ---- Step 3: guided backpropagation (Springenberg et al., 2015) ------------------------------------------------------


@torch.enable_grad()
def guided_gradient(encoder: nn.Module, module: nn.Module, x: Tensor, index: int) -> Tensor:
    """The guided gradient of one filter's summed activation, in the B×3×H×W pixels."""
    x = x.clone().requires_grad_()
    with guided(encoder):
        (maps,) = activations(encoder, [module], x)  # B×C×H×W
        (gradient,) = torch.autograd.grad(maps[:, index].sum(), x)
    return gradient


@contextmanager
def guided(net: nn.Module) -> Iterator[None]:
    """Inside, each ReLU passes back only the positive part of its gradient."""

    def guide(_: nn.Module, __: Any, output: Tensor) -> None:
        output.register_hook(lambda gradient: gradient.clamp_min(0))

    with ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, nn.ReLU):
                hooks.enter_context(module.register_forward_hook(guide))
        yield


# ==== Paste to here ===================================================================================================

import itertools
from argparse import Namespace as Args
from pathlib import Path

import common

# ---- The three steps on an encoder's layers --------------------------------------------------------------------------


class Convolution(NamedTuple):
    conv: nn.Conv2d
    before_relu: nn.Module  # the convolution itself, or its BatchNorm


def convolutions(encoder: common.Encoder) -> dict[str, Convolution]:
    """By name: each convolution that feeds a ReLU directly, or through BatchNorm."""
    found = {}
    for prefix, parent in encoder.net.named_modules():
        last_of_block = "conv3" if hasattr(parent, "conv3") else "conv2"
        for (name, child), (_, after) in itertools.pairwise(parent.named_children()):
            feeds_sum = name == last_of_block or prefix.endswith("downsample")  # a ResNet adds before its ReLU
            if feeds_sum or not isinstance(child, nn.Conv2d):
                continue
            path = f"{prefix}.{name}" if prefix else name
            if isinstance(after, nn.BatchNorm2d):
                found[path] = Convolution(child, after)
            elif isinstance(after, nn.ReLU):
                found[path] = Convolution(child, child)
    return found


@torch.no_grad()
def mean_responses(encoder: common.Encoder, names: list[str], data: common.Data, args: Args) -> dict[str, Tensor]:
    """For each of these layers, 5×N×C: the responses to each plain image, then to four augmented views."""
    layers = [convolutions(encoder)[name] for name in names]
    modules = [layer.before_relu for layer in layers]
    augment = common.Augment(encoder.spec.image_size, crop_area=0.2, blur=0.5)

    def means(x: Tensor) -> Tensor:
        """B×ΣC: all layers side by side."""
        return torch.cat([maps.mean((2, 3)) for maps in activations(encoder, modules, x)], 1)

    # One process does it all, so that neither the views nor the rounding depend on the number of ranks.
    common.seed(args.seed)
    batches = []
    for rows in common.bar(torch.arange(len(data.train)).split(32), "encoding"):
        images = data.train.images(rows.numpy()).to(args.device)
        plain = common.plain_view(images, encoder.spec.image_size, data.centre)
        augmented = [augment(images) for _ in range(4)]
        batches.append(torch.stack([means(view) for view in (plain, *augmented)]).cpu())  # 5×B×ΣC
    responses = torch.cat(batches, 1)
    by_layer = responses.split([layer.conv.out_channels for layer in layers], 2)
    return dict(zip(names, by_layer, strict=True))


class Study(NamedTuple):
    found: dict[str, Any]  # for results.json
    rows: list[Tensor]  # for each chosen filter: an image, its guided gradient, the next image, ...


@torch.no_grad()
def study_layer(encoder: common.Encoder, name: str, responses: Tensor, data: common.Data, args: Args) -> Study:
    layer = convolutions(encoder)[name]
    plain, augmented = responses[0], responses[1:]  # N×C, V×N×C
    examples = min(args.examples, len(data.train))
    sensitive = sensitivity(plain, augmented, examples)
    filters, kept = choose_filters(layer.conv.weight.cpu(), sensitive, args.drop, args.clusters, args.seed)
    if not filters:
        raise common.UserError(
            f"no filter of layer {name} tells these images apart. Try other --layers or fewer --examples."
        )

    rows = []
    for index in filters:
        most_exciting = plain[:, index].topk(examples).indices.numpy()
        images = data.train.images(most_exciting).to(args.device)
        x = common.plain_view(images, encoder.spec.image_size, data.centre)
        gradient = guided_gradient(encoder, layer.before_relu, x, index)
        pairs = torch.stack([x, _as_picture(gradient)], 1)  # examples×2×3×H×W
        rows.append(pairs.flatten(0, 1))
    found = {"filters": filters, "sensitivity": sensitive[filters].tolist(), "kept": kept, "of": len(sensitive)}
    return Study(found, rows)


# ---- Figure ----------------------------------------------------------------------------------------------------------


def _as_picture(gradient: Tensor) -> Tensor:
    """Zero is mid-grey, and all but the greatest 0.5% of each image's values lie between black and white."""
    reach = gradient.flatten(1).abs().quantile(0.995, 1).clamp_min(1e-30)  # B
    return 0.5 + gradient / reach.view(-1, 1, 1, 1) / 2


def _draw(path: Path, studies: dict[str, Study], examples: int) -> None:
    height = sum(0.4 + 1.1 * len(study.rows) for study in studies.values())
    with common.figure(path, 2 + 2.2 * examples, height) as canvas:
        for place, (name, study) in enumerate(studies.items(), 1):
            axes = canvas.add_subplot(len(studies), 1, place)
            labels = [f"filter {index}" for index in study.found["filters"]]
            common.show_images(axes, torch.cat(study.rows), 2 * examples, _title(name, study), labels)


def _title(name: str, study: Study) -> str:
    return f"Layer {name}: cluster centres among {study.found['kept']} of {study.found['of']} filters"


# ---- Flags and main --------------------------------------------------------------------------------------------------


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser(__file__, __doc__)
    add = parser.add_argument_group("filters").add_argument
    add("--checkpoint", required=True, help="a run folder, a checkpoint file or hf:OWNER/NAME")
    add("--layers", nargs="+", help="convolutions by name (default: 17 and 28 of vgg16, or a middle and the last one)")
    add("--clusters", type=common.COUNT, default=4, help="K, the filters to show per layer")
    add("--drop", type=common.number(float, 0, 0.99), default=0.5, help="share of filters dropped as most sensitive")
    add("--examples", type=common.COUNT, default=4, help="images per filter")
    parser.add_data_flags(default=None, required=True)
    parser.add_weights_flags(parser.add_argument_group("another project's checkpoint").add_argument)
    parser.set_defaults(limit=256)
    return parser.parse(argv)


def _choose_layers(encoder: common.Encoder, wanted: list[str] | None) -> list[str]:
    names = list(convolutions(encoder))
    if not names:
        raise common.UserError(
            f"this {encoder.spec.arch} encoder has no convolution with a ReLU. Train with --arch vgg16."
        )
    usual = ["17", "28"] if encoder.spec.arch == "vgg16" else [names[len(names) // 2], names[-1]]
    layers = list(dict.fromkeys(wanted or usual))
    if unknown := [name for name in layers if name not in names]:
        raise common.UserError(
            f"{unknown[0]} is no convolution before a ReLU. Choose --layers from {', '.join(names)}."
        )
    return layers


def visualize(args: Args, output: common.Output) -> None:
    encoder = common.open_candidates([args.checkpoint], args, output.notes)[0].encoder
    names = _choose_layers(encoder, args.layers)
    data = common.load_data(args, encoder.spec, output.notes, keep_unlabelled=True)
    if common.rank() > 0:
        return
    responses = mean_responses(encoder, names, data, args)
    studies = {name: study_layer(encoder, name, responses[name], data, args) for name in names}

    out = output.claim()
    _draw(out / "filters.png", studies, min(args.examples, len(data.train)))
    common.write_json(out / "results.json", {"layers": {name: study.found for name, study in studies.items()}})
    for name, study in studies.items():
        common.say(f"{_title(name, study)}: {common.listing(study.found['filters'])}")
    common.say(f"\nResults are in {out}")


def main(argv: common.Argv = None) -> None:
    with common.as_command(argv):
        args = parse_args(argv)
        with common.Output(args, "filters.png") as output:
            visualize(args, output)


if __name__ == "__main__":
    main()

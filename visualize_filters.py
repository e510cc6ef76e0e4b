"""What an encoder's filters respond to, beyond augmentation: the figure of the IP-IRM paper's appendix C.1.

For each chosen convolution: drop the filters whose response follows the augmentations, cluster the weights of the
rest, and take the filter nearest to each centre. Guided backpropagation (Springenberg et al., 2015) then shows
which pixels excite it, on the images that excite it most.

  python simclr_ipirm.py --dataset photos/ --arch vgg16 --out runs/vgg
  python visualize_filters.py --checkpoint runs/vgg --dataset photos/
  python visualize_filters.py --checkpoint hf:timm/resnet18.a1_in1k --dataset photos/ --layers layer4.1.conv1
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Args, Encoder, UserError

# ---- Flags -----------------------------------------------------------------------------------------------------------


def parse_args(argv: common.Argv = None) -> Args:
    parser = common.Parser("visualize_filters", __doc__)
    add = parser.add_argument_group("filters").add_argument
    add("--checkpoint", required=True, help="a run folder, a checkpoint file or hf:OWNER/NAME")
    add("--layers", nargs="+", help="convolutions by name (default: 17 and 28 of vgg16, or a middle and the last one)")
    add("--clusters", type=common.COUNT, default=4, help="K, the filters to show per layer")
    add(
        "--drop", type=common.number(float, 0, 0.99), default=0.5, help="share of filters dropped as the most sensitive"
    )
    add("--examples", type=common.COUNT, default=4, help="images per filter")
    parser.add_data_flags(default=None, required=True)
    parser.set_defaults(limit=256)
    return parser.parse(argv)


# ---- Responses -------------------------------------------------------------------------------------------------------


def convolutions(encoder: Encoder) -> dict[str, tuple[nn.Conv2d, nn.Module]]:
    """By name: each convolution that a ReLU follows, and the module whose output that ReLU gets."""
    found: dict[str, tuple[nn.Conv2d, nn.Module]] = {}
    for prefix, parent in encoder.net.named_modules():
        children = list(parent.named_children())
        for (name, conv), (_, after) in zip(children, children[1:], strict=False):
            residual = name == ("conv3" if hasattr(parent, "conv3") else "conv2") or prefix.endswith("downsample")
            if isinstance(conv, nn.Conv2d) and isinstance(after, nn.ReLU | nn.BatchNorm2d) and not residual:
                found[f"{prefix}.{name}".lstrip(".")] = conv, after if isinstance(after, nn.BatchNorm2d) else conv
    return found


def activations(encoder: Encoder, modules: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    """For each module, B×filters×H×W after the ReLU."""
    kept: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda own, _, y: kept.update({own: F.relu(y)})))
        encoder(x)
    return [kept[module] for module in modules]


def mean_responses(encoder: Encoder, data: common.Data, args: Args) -> dict[str, Tensor]:
    """For each of --layers, 5×N×filters: the responses to each plain image, then to four augmented views."""
    convs, modules = zip(*(convolutions(encoder)[name] for name in args.layers), strict=True)
    augment = common.Augment(args.image_size, crop_area=0.2, blur=0.5)

    def means(x: Tensor) -> Tensor:
        return torch.cat([maps.mean((2, 3)) for maps in activations(encoder, modules, x)], 1)

    def respond(images: Tensor, total: int) -> Tensor:
        views = [common.plain_view(images, args.image_size, data.centre), *(augment(images, total) for _ in range(4))]
        return torch.stack([means(view) for view in views], 1)

    common.seed(args.seed)
    responses = common.extract(respond, data.train, args, 32 * common.world_size()).transpose(0, 1)
    return dict(zip(args.layers, responses.split([conv.out_channels for conv in convs], 2), strict=True))


def sensitivity(plain: Tensor, augmented: Tensor, examples: int = 1) -> Tensor:
    """Each filter's variance over the views of an image, as a share of its whole variance. Dead filters get inf.

    plain: N×filters mean responses. augmented: V×N×filters. A filter that fires on fewer than `examples` images
    counts as dead, since its pictures would be blank.
    """
    whole = augmented.flatten(0, 1).var(0)
    alive = (plain.std(0) > 0) & (whole > 0) & ((plain > 0).sum(0) >= examples)
    return (augmented.var(0).mean(0) / whole).where(alive, torch.inf)


def choose_filters(weights: Tensor, sensitive: Tensor, drop: float, clusters: int, seed: int) -> tuple[list[int], int]:
    """The most central member of each k-means cluster of the least sensitive filters, and how many those are."""
    from sklearn.cluster import KMeans

    alive = int(sensitive.isfinite().sum())
    kept = sensitive.argsort(stable=True)[: min(alive, max(clusters, round(alive * (1 - drop))))].numpy()
    if not len(kept):
        return [], 0
    points = weights.flatten(1).numpy()[kept]
    with warnings.catch_warnings(action="ignore"):  # equal filters give fewer clusters than asked for
        distances = KMeans(min(clusters, len(kept)), n_init=10, random_state=seed).fit_transform(points)
    cluster = distances.argmin(1)
    nearest = [kept[cluster == k][distances[cluster == k, k].argmin()] for k in set(cluster)]
    return sorted(map(int, nearest)), len(kept)


# ---- Guided backpropagation ------------------------------------------------------------------------------------------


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


@torch.enable_grad()
def guided_gradient(encoder: Encoder, module: nn.Module, x: Tensor, index: int) -> Tensor:
    """The guided gradient of one filter's summed activation, in the pixels."""
    x = x.clone().requires_grad_()
    with guided(encoder.net):
        return torch.autograd.grad(activations(encoder, [module], x)[0][:, index].sum(), x)[0]


# ---- Figure ----------------------------------------------------------------------------------------------------------


@torch.no_grad()
def study_layer(
    encoder: Encoder, name: str, responses: Tensor, data: common.Data, args: Args
) -> tuple[dict[str, Any], list[Tensor]]:
    """The chosen filters, and a row of pictures for each: an image, its guided gradient, the next image, ..."""
    conv, module = convolutions(encoder)[name]
    examples = min(args.examples, len(data.train))
    sensitive = sensitivity(responses[0], responses[1:], examples)
    filters, kept = choose_filters(conv.weight.cpu(), sensitive, args.drop, args.clusters, args.seed)
    if not filters:
        raise UserError(f"no filter of layer {name} tells these images apart. Try other --layers or fewer --examples.")
    rows = []
    for index in filters:
        top = responses[0, :, index].topk(examples).indices.numpy()
        x = common.plain_view(data.train.images(top).to(args.device), args.image_size, data.centre)
        gradient = guided_gradient(encoder, module, x, index)
        reach = gradient.flatten(1).abs().quantile(0.995, 1).clamp_min(1e-30).view(-1, 1, 1, 1)
        rows.append(torch.stack([x, 0.5 + gradient / reach / 2], 1).flatten(0, 1))
    return {"filters": filters, "sensitivity": sensitive[filters].tolist(), "kept": kept, "of": len(sensitive)}, rows


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    common.on_main(lambda: common.choose_out(args))
    encoder = common.load_encoder(args.checkpoint, args.device)
    if not (names := list(convolutions(encoder))):
        raise UserError(f"this {encoder.spec.arch} encoder has no convolution with a ReLU. Train with --arch vgg16.")
    usual = ["17", "28"] if encoder.spec.arch == "vgg16" else [names[len(names) // 2], names[-1]]
    args.layers = list(dict.fromkeys(args.layers or usual))
    if unknown := [name for name in args.layers if name not in names]:
        raise UserError(f"{unknown[0]} is no convolution before a ReLU. Choose --layers from {', '.join(names)}.")
    args.image_size = encoder.input_size(args.image_size)
    data = common.load_data(args)
    responses = mean_responses(encoder, data, args)
    studies = {name: study_layer(encoder, name, responses[name], data, args) for name in args.layers}
    if common.rank():
        return
    out = common.write_config(args)
    common.write_json(out / "results.json", {"layers": {name: found for name, (found, _) in studies.items()}})
    height = sum(0.4 + 1.1 * len(rows) for _, rows in studies.values())
    with common.figure(out / "filters.png", 2 + 2.2 * min(args.examples, len(data.train)), height) as canvas:
        for i, (name, (found, rows)) in enumerate(studies.items()):
            title = f"Layer {name}: cluster centres among {found['kept']} of {found['of']} filters"
            labels = [f"filter {index}" for index in found["filters"]]
            common.show_images(canvas.add_subplot(len(studies), 1, i + 1), torch.cat(rows), len(rows[0]), title, labels)
            common.say(f"{title}: {common.listing(found['filters'])}")
    common.say(f"\nResults are in {out}")


if __name__ == "__main__":
    main()

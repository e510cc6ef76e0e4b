"""Other projects' encoders: ResNets in any usual layout, and models of the Hugging Face hub."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from disentangled_io.base import Notes, UserError, listing, optional
from disentangled_io.files import reading
from disentangled_io.images import Framing
from disentangled_io.weights import COLOURS, RESNET_BLOCKS, EncoderSpec, read_weights, with_overrides


def foreign_resnet(saved: Mapping[str, Any], source: str, notes: Notes) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """Find the ResNet in another project's checkpoint, and give its weights torchvision's key names."""
    tensors = dict(_named_tensors(saved))
    prefix = _choose_resnet(tensors, source, notes)
    state = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    stages = [int(key[0]) for key in state if re.match(r"\d\.\d+\.conv", key)]
    if stages:  # an nn.Sequential of torchvision's children
        names = {"0": "conv1", "1": "bn1"} | {str(min(stages) + i): f"layer{i + 1}" for i in range(4)}
        state = {names.get(key.split(".")[0], "head") + key[1:]: value for key, value in state.items()}
    state = {key: value for key, value in state.items() if re.match(r"(conv1|bn1|layer\d)\.", key)}

    blocks = len({tuple(key.split(".")[:2]) for key in state if key.startswith("layer")})
    bottleneck = any(".conv3." in key for key in state)
    family = ("resnet50", "resnet101", "resnet152") if bottleneck else ("resnet18", "resnet34")
    arch = min(family, key=lambda name: abs(sum(RESNET_BLOCKS[name]) - blocks))  # loading names any gap
    if "conv1.weight" not in state or state["conv1.weight"].shape[-1:] != (3,):
        return with_overrides(EncoderSpec(arch, 224), "imagenet", None), state

    # A 3×3 stem is for CIFAR. The weights show neither its padding nor the colours, so the layout must tell.
    colours, padding, classifier = "imagenet", 1, tensors.get("state_dict.classifier.weight")
    if prefix.split(".")[-2:-1] == ["f"]:  # the IP-IRM authors'
        colours = "cifar"
    elif not stages and (
        prefix == "state_dict.backbone." or (prefix == "state_dict.encoder." and classifier is not None)
    ):
        has_100_classes = classifier is not None and len(classifier) == 100
        colours, padding = "cifar100" if has_100_classes else "cifar10", 2  # solo-learn's
    return with_overrides(EncoderSpec(arch, 32, small_stem=True), colours, padding), state


def _named_tensors(saved: Mapping[Any, Any], prefix: str = "", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, however it nests, under its path of keys. What parallel and compiled models add is left out."""
    for key, value in saved.items():
        if isinstance(value, Tensor):
            yield re.sub(r"(?<![^.])(module|_orig_mod)\.", "", f"{prefix}{key}"), value
        elif isinstance(value, Mapping) and depth:
            yield from _named_tensors(value, f"{prefix}{key}.", depth - 1)


_PREFERRED = (  # in a path of keys, from the strongest claim to be the network that its authors evaluate
    *("teacher", "state_dict_ema", "model_ema", "state_dict", "model", "student"),
    *("encoder_q", "base_encoder", "backbone", "encoder", "f"),
)


def _choose_resnet(tensors: Mapping[str, Tensor], source: str, notes: Notes) -> str:
    """The prefix of the keys of the ResNet to use. A self-supervised checkpoint often holds two."""
    pattern = re.compile(r"(|.*?\.)(layer[1-4]|[3-7])\.\d+\.conv[12]\.weight")
    prefixes = sorted({match[1] for key in tensors if (match := pattern.fullmatch(key))})
    advice = "Save one backbone's state dict, with torchvision's key names."
    if not prefixes:
        raise UserError(f"{source} holds no ResNet (keys: {listing(list(tensors), 4)}). {advice}")

    def claim(prefix: str) -> list[bool]:
        slow_copy = {"momentum", "k", "key", "target"} & set(re.split("[._]", prefix))
        return [not slow_copy, *(word in prefix.split(".") for word in _PREFERRED), prefix.count(".") <= 1]

    best = [prefix for prefix in prefixes if claim(prefix) == max(map(claim, prefixes))]
    if len(best) > 1:
        raise UserError(f"{source} holds several ResNets ({listing(best)}). {advice}")
    if len(prefixes) > 1:
        notes.add(f"{source} holds several ResNets ({listing(prefixes)}). Taking {best[0] or 'the outermost'}")
    return best[0]


def read_published(source: str, notes: Notes) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """A ResNet of timm's, or a vision transformer of the transformers library's, from the hub or from a folder."""
    config = json.loads(_fetch_file(source, "config.json").read_bytes())
    kind = config.get("architecture") or config.get("model_type")
    if kind in VisionTransformer.KINDS:
        _fetch_file(source, "preprocessor_config.json")
        folder = _fetch_weights(source).parent if source.startswith("hf:") else Path(source).expanduser()
        return _read_transformer(folder, source)
    if kind not in (None, *RESNET_BLOCKS):  # variants such as resnetblur50 have a plain ResNet's keys
        library = "timm" if "architecture" in config else "transformers"
        raise UserError(
            f"{source} is a {kind} of {library}. Of timm we open {', '.join(RESNET_BLOCKS)}, such as "
            f"hf:timm/resnet50.a1_in1k; of transformers, only {', '.join(VisionTransformer.KINDS)}."
        )

    spec, weights = foreign_resnet(read_weights(_fetch_weights(source)), source, notes)
    published = config.get("pretrained_cfg", {})
    if published.get("crop_pct", 1) != 1:
        notes.add(
            f"{source} was scored on {published['crop_pct']:g} of a photo's short side. We take the centre square."
        )
    size = published.get("input_size", [spec.image_size])[-1]
    mean, std = published.get("mean", spec.mean), published.get("std", spec.std)
    return replace(spec, image_size=size, mean=mean, std=std), weights


def _fetch_file(source: str, name: str) -> Path:
    if not source.startswith("hf:"):
        if not (path := Path(source).expanduser() / name).is_file():
            raise UserError(f"{source} has no {name}. Save both the model and its image processor there.")
        return path
    hub = optional("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(source.removeprefix("hf:"), name))
    except Exception as error:  # its HTTP client raises its own kinds
        cause = f"{name}: {type(error).__name__}"
        raise UserError(f"cannot fetch {source} ({cause}). Check the name and the network.") from None


def _fetch_weights(source: str) -> Path:
    try:
        return _fetch_file(source, "model.safetensors")
    except UserError as missing:
        try:
            _fetch_file(source, "model.safetensors.index.json")
        except UserError:
            raise missing from None
    raise UserError(f"{source} has its weights in several shards. Download it, and give its folder.")


class VisionTransformer(nn.Module):
    """A model of the transformers library, built by that library's own code. Its feature is the class token."""

    KINDS = ("vit", "deit", "dinov2", "dinov2_with_registers")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        if config.get("model_type") not in self.KINDS:
            raise UserError(f"the checkpoint names a transformer of the unknown kind {config.get('model_type')!r}.")
        transformers = optional("transformers")
        # The library's class for that kind, and never one that the config names: no remote code, and no kernels.
        settings = {key: value for key, value in config.items() if key != "auto_map" and "implementation" not in key}
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**settings)).float()
        self.model.pooler = None  # a classifier's checkpoint has none, and the class token does not need it
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_("mask_token" not in name)
        self.options = {"interpolate_pos_encoding": True} if config["model_type"] in ("vit", "deit") else {}

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=x, **self.options).last_hidden_state[:, 0]


def _read_transformer(folder: Path, source: str) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """The model that was fetched into `folder`, with its own preprocessing."""
    transformers = optional("transformers")
    local = dict(local_files_only=True, trust_remote_code=False)
    transformers.logging.set_verbosity_error()  # it would list a classifier's unused head
    transformers.logging.disable_progress_bar()
    with reading(source):
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **local)
        model, report = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **local
        )
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"{source} lacks weights {listing(missing, 5)}.")

    short_side = processor.size.get("shortest_edge")  # otherwise it resizes to a square
    resized = short_side or processor.size["height"]
    size = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else resized
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else COLOURS["none"]
    spec = EncoderSpec("vit", size, model.config.hidden_size, mean=tuple(mean), std=tuple(std))
    spec.config = json.loads(model.config.to_json_string())
    spec.framing = Framing(not short_side, size / resized, int(processor.resample), resize_first=True)._asdict()
    return spec, {f"model.{key}": value for key, value in model.state_dict().items() if not key.startswith("pooler.")}

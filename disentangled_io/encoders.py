"""Encoders from outside: files of weights, other projects' ResNets, the Hugging Face hub, and the user's own code."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import inspect
import json
import os
import pickle
import random
import re
import sys
import tarfile
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disentangled_io.base import FORMAT, Notes, UserError, kept_random_state, listing, optional, reading
from disentangled_io.commands import names_a_file
from disentangled_io.images import Framing

RESNET_BLOCKS = {"resnet18": 8, "resnet34": 16, "resnet50": 16, "resnet101": 33, "resnet152": 50}
COLOURS = {  # (mean, deviation)
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),  # as the IP-IRM authors have them
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),  # as solo-learn has them
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}


@dataclass
class EncoderSpec:
    """All that is needed to build an encoder again. Checkpoints store it."""

    arch: str
    image_size: int  # the side to evaluate at
    dim: int = 10  # width of the features
    extra: int = 0  # further outputs that are no features, such as log-variances
    width: int = 64  # channels of the first layer of `discont` and `mix`
    small_stem: bool = False  # ResNets: a 3×3 first convolution with stride 1, and no max-pool
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    stem_padding: int = 1  # of that 3×3 convolution
    config: dict[str, Any] | None = None  # a `vit`'s, as transformers has it; a `custom` one's "arch" flag
    framing: dict[str, Any] | None = None  # how a `vit` wants photos resized and cropped
    white: dict[str, float] | None = None  # the white point of the 16-bit ("I") and float ("F") files it was trained on
    layers: str | None = field(default=None, compare=False)  # a hash of the layers that it was trained with
    changed: bool = False  # whether those are not the layers that `arch` names, so that the user must give them


def with_overrides(spec: EncoderSpec, colours: str | None, stem_padding: int | None) -> EncoderSpec:
    if colours is not None:
        spec.mean, spec.std = COLOURS[colours]
    if stem_padding is not None:
        if not (spec.arch in RESNET_BLOCKS and spec.small_stem):
            raise UserError(f"--stem-padding is for a ResNet with a 3×3 stem, and this {spec.arch} has none.")
        spec.stem_padding, spec.layers = stem_padding, None
    return spec


# ---- Reading weights without running code ----------------------------------------------------------------------------


class _Unread:
    """Stands in for a NumPy value or a path that lies beside the weights. Nothing of it is built or run."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_BESIDE = ["numpy.dtype", "numpy.ndarray"]
_BESIDE += [f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")]
_PATHS = "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"
_BESIDE += [f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in _PATHS]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    *((_Unread, name) for name in _BESIDE),
]  # DINO stores its flags as the first


def checkpoint_path(source: Path | str) -> Path:
    path = Path(source).expanduser()
    return path / "checkpoint.pt" if path.is_dir() else path


def read_weights(path: Path) -> dict[str, Any]:
    """A checkpoint or safetensors file. No code in it can run."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}.")
    try:
        saved = optional("safetensors.torch").load_file(path) if path.suffix.lower() == ".safetensors" else _load(path)
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(f"{path} holds a pickled {found[1]}, which is unsafe. Save the state dict alone.") from None
        if "TorchScript archives" in str(error):
            raise UserError(
                f"{path} is a TorchScript program, which may run code. If you trust it, save its weights with "
                "torch.save(torch.jit.load(PATH).state_dict(), 'weights.pt'), and pass that file."
            ) from None
        if "legacy .tar" in str(error) and tarfile.is_tarfile(path):
            raise UserError(f"{path} has PyTorch's first format, a tar, which is unsafe. Save it again.") from None
        raise UserError(f"{path} is damaged or is no checkpoint ({type(error).__name__}). Restore a copy.") from None
    if not isinstance(saved, dict):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a checkpoint or state dict.")
    if "format" in saved and not (isinstance(saved["format"], int) and 1 <= saved["format"] <= FORMAT):
        raise UserError(f"{path} has format {saved['format']}; this version reads {FORMAT}. Update to a newer one.")
    return saved


def _load(path: Path) -> Any:
    with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(saved, dict) and "format" in saved and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip():
                raise ValueError("a checksum fails")
    return saved


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], source: Path | str) -> None:
    try:
        module.load_state_dict(state)  # it names missing, unknown and misshapen keys itself
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(": ")[2]
        raise UserError(f"{source} does not fit the network. {cause[:500]}") from None


# ---- Other projects' encoders ----------------------------------------------------------------------------------------


def foreign_resnet(saved: Mapping[str, Any], source: str, notes: Notes) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """Find the ResNet in another project's checkpoint, and give its weights torchvision's key names."""
    tensors = dict(_named_tensors(saved))
    prefix = _choose_resnet(tensors, source, notes)
    state = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    state = {key.replace(".shortcut.", ".downsample."): value for key, value in state.items()}
    stages = [int(key[0]) for key in state if re.match(r"\d\.\d+\.conv", key)]
    if stages:  # an nn.Sequential of torchvision's children
        names = {"0": "conv1", "1": "bn1"} | {str(min(stages) + i): f"layer{i + 1}" for i in range(4)}
        state = {names.get(key.split(".")[0], "head") + key[1:]: value for key, value in state.items()}
    state = {key: value for key, value in state.items() if re.match(r"(conv1|bn1|layer\d)\.", key)}

    blocks = len({tuple(key.split(".")[:2]) for key in state if key.startswith("layer")})
    bottleneck = any(".conv3." in key for key in state)
    family = ("resnet50", "resnet101", "resnet152") if bottleneck else ("resnet18", "resnet34")
    arch = min(family, key=lambda name: abs(RESNET_BLOCKS[name] - blocks))  # loading names any gap
    if "conv1.weight" not in state or state["conv1.weight"].shape[-1:] != (3,):
        return with_overrides(EncoderSpec(arch, 224), "imagenet", None), state

    # A 3×3 stem is for CIFAR. The weights show neither its padding nor the colours, so the layout must tell.
    colours, padding, classifier = "imagenet", 1, tensors.get("state_dict.classifier.weight")
    has_classifier = classifier is not None
    if prefix.split(".")[-2:-1] == ["f"]:  # the IP-IRM authors'
        colours = "cifar"
    elif not stages and (prefix == "state_dict.backbone." or (prefix == "state_dict.encoder." and has_classifier)):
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

    def same(one: str, other: str) -> bool:  # a wrapper may list one network under two names
        keys = [key.removeprefix(one) for key in tensors if key.startswith(one) and pattern.fullmatch(key)]
        return all(other + key in tensors and tensors[one + key].equal(tensors[other + key]) for key in keys)

    best = [prefix for prefix in prefixes if claim(prefix) == max(map(claim, prefixes))]
    if not all(same(best[0], other) for other in best[1:]):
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
        folder = (
            _fetch_file(source, "model.safetensors").parent if source.startswith("hf:") else Path(source).expanduser()
        )
        return _read_transformer(folder, source)
    if kind not in (None, *RESNET_BLOCKS):  # variants such as resnetblur50 have a plain ResNet's keys
        library = "timm" if "architecture" in config else "transformers"
        raise UserError(
            f"{source} is a {kind} of {library}. Of timm we open {', '.join(RESNET_BLOCKS)}, such as "
            f"hf:timm/resnet50.a1_in1k; of transformers, only {', '.join(VisionTransformer.KINDS)}."
        )

    spec, weights = foreign_resnet(read_weights(_fetch_file(source, "model.safetensors")), source, notes)
    published = config.get("pretrained_cfg", {})
    if published.get("crop_pct", 1) != 1:
        notes.add(f"{source} was scored on {published['crop_pct']:g} of a photo's short side. We take all of it.")
    size = published.get("input_size", [spec.image_size])[-1]
    mean, std = published.get("mean", spec.mean), published.get("std", spec.std)
    return replace(spec, image_size=size, mean=mean, std=std), weights


def _fetch_file(source: str, name: str) -> Path:
    """From the hub or from a folder."""
    path = Path(source).expanduser() / name
    if source.startswith("hf:"):
        hub = optional("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(source.removeprefix("hf:"), name))
        except Exception as error:  # its HTTP client raises its own kinds
            if not isinstance(error, optional("huggingface_hub.errors").RemoteEntryNotFoundError):
                cause = f"{name}: {type(error).__name__}"
                raise UserError(f"cannot fetch {source} ({cause}). Check the name and the network.") from None
    elif path.is_file():
        return path
    advice = "Its weights are pickled, which is unsafe, or in shards. Load it yourself, and save it as safetensors"
    advice = advice if name.endswith("safetensors") else "Save both the model and its image processor"
    raise UserError(f"{source} has no {name}. {advice} in a folder.")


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


# ---- The user's own network, transform and data, as FILE.py:NAME. Only a flag or an argument gets a file imported ----


@contextmanager
def _blame(flag: str, source: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that points to it."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        file = os.path.abspath(os.path.expanduser(source.rpartition(":")[0]))
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise UserError(f"{flag} {source} failed{f' on line {lines[-1]}' if lines else ''}: {cause}") from error


def _import(flag: str, source: str) -> Callable[..., Any]:
    file, _, name = source.rpartition(":")
    path = Path(os.path.abspath(os.path.expanduser(file)))
    spec = importlib.util.spec_from_file_location(f"_own_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"{flag} {source}: there is no such Python file. Give it as FILE.py:NAME.")
    if str(path.parent) not in sys.path:  # so that it can import the files beside it
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _blame(flag, source), kept_random_state("cpu"):
        spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise UserError(f"{flag} {source}: {file} defines nothing callable that is named {name}.")
    return getattr(module, name)


def call_own(flag: str, source: str) -> Any:
    """What the function returns. It is seeded, so that a `random_split` is the same on each rank and in each run."""
    with _blame(flag, source), kept_random_state("cpu"):
        _seed_host(0)
        return _import(flag, source)()


def _seed_host(seed: int) -> None:
    for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def source_hash(script: str) -> str | None:
    path = Path(script)
    return hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest()[:12] if path.is_file() else None


def layers_hash(net: nn.Module) -> str:
    """It changes with a network's layers and their shapes, but not with its weights or with torch's release."""
    layers = []
    for layer in net.modules():
        kind = type(layer).__name__ if type(layer).__module__.startswith("torch.") else "other"
        options = [getattr(layer, name, None) for name in ("kernel_size", "stride", "padding", "negative_slope")]
        shapes = [tuple(weight.shape) for weight in layer.parameters(recurse=False)]
        layers.append(("BatchNorm" if "BatchNorm" in kind else kind, [o for o in options if not callable(o)], shapes))
    return hashlib.sha256(repr(layers).encode()).hexdigest()[:12]


def import_script(name: str) -> Any:
    """One of our own scripts, for the layers of its encoder."""
    if not (importlib.util.find_spec(name) and hasattr(script := importlib.import_module(name), "encoder_layers")):
        raise UserError(f"this encoder's layers stand in our {name}.py. Copy that too, or pip install the project.")
    return script


class OwnNetwork:
    """What --arch names, or a callable that a program gives in its place."""

    def __init__(self, arch: str | Callable[..., nn.Module] | None, spec: EncoderSpec) -> None:
        """The flag that `spec` records is only compared, and never gets a file imported."""
        trained_with = (spec.config or {}).get("arch")
        if arch is None or not (callable(arch) or names_a_file(arch)):
            if spec.changed:
                raise UserError(
                    f"this run's script changed the layers of its {spec.arch} encoder. Pass --arch FILE.py:NAME of the "
                    "function that builds them, such as my_copy.py:encoder_layers."
                )
            raise UserError(f"this encoder is a network of your own. Pass --arch again: it was {trained_with!r}.")
        if isinstance(arch, str) and trained_with and arch.rpartition(":")[2] != trained_with.rpartition(":")[2]:
            raise UserError(f"--arch {arch} names another function than {trained_with!r}, which this was trained with.")
        self.source = arch if isinstance(arch, str) else getattr(arch, "__name__", "arch")
        self.make, self.spec = _import("--arch", arch) if isinstance(arch, str) else arch, spec

    def build(self, size: int) -> tuple[nn.Module, int]:
        """A new network, and the width of its features."""
        with _blame("--arch", self.source):
            takes_spec = self.spec.changed and "spec" in inspect.signature(self.make).parameters  # as ours do
            net = self.make(self.spec) if takes_spec else self.make()
        if not isinstance(net, nn.Module):
            raise UserError(f"--arch {self.source} returns a {type(net).__name__}. It must return a torch.nn.Module.")
        if self.spec.changed and layers_hash(net) != self.spec.layers:
            raise UserError(f"--arch {self.source} builds other layers than this run was trained with.")
        return net, self.width(net, size)

    def width(self, net: nn.Module, size: int) -> int:
        """Found by a trial pass, which moves neither BatchNorm's statistics nor the random numbers."""
        modes = {module: module.training for module in net.modules()}
        device = next(net.parameters(), torch.zeros(())).device
        with _blame("--arch", self.source), kept_random_state(device), torch.no_grad():
            features = net.eval()(torch.zeros(2, 3, size, size, device=device))
        for module, training in modes.items():
            module.training = training
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
            raise UserError(f"--arch {self.source} turns 2×3×{size}×{size} images into {_describe(features)}, not 2×D.")
        return features.shape[1] - self.spec.extra

    def run(self, net: nn.Module, x: Tensor) -> Tensor:
        with _blame("--arch", self.source):
            return net(x.contiguous())


class OwnTransform:
    """What --augment names: a function from one uint8 3×H×W image to a 3×size×size view."""

    def __init__(self, source: str, size: int) -> None:
        self.source, self.size, self.transform = source, size, _import("--augment", source)

    def __call__(self, images: Tensor, aspects: Tensor | None, seeds: Tensor) -> Tensor:
        """A view of each image, drawn from its own seed. `aspects` are the true shapes of squashed photos."""
        views = torch.empty(len(images), 3, self.size, self.size)
        shapes = [1.0] * len(images) if aspects is None else aspects.tolist()
        with _blame("--augment", self.source), kept_random_state("cpu"):
            for i, (image, aspect, seed) in enumerate(zip(images.cpu(), shapes, seeds.tolist(), strict=True)):
                _seed_host(seed)
                views[i] = self._checked(self.transform(_unsquashed(image, aspect)))
        return views.to(images.device)

    def _checked(self, view: Any) -> Tensor:
        if not (isinstance(view, Tensor) and view.shape == (3, self.size, self.size)):
            raise UserError(f"--augment {self.source} gives {_describe(view)}, not 3×{self.size}×{self.size}.")
        view = view / 255 if view.dtype == torch.uint8 else view
        low, high = view.aminmax()
        if not -0.5 < low <= high < 1.5:
            raise UserError(
                f"--augment {self.source} gives values from {low:.3g} to {high:.3g}. Give uint8, or floats in [0, 1], "
                "and leave Normalize out: the encoder does that."
            )
        return view


def _unsquashed(image: Tensor, aspect: float) -> Tensor:
    """A copy in three channels, with about as many pixels, whose width is `aspect` times its height."""
    if aspect != 1:
        height, width = (max(1, round(image.shape[1] * aspect**power)) for power in (-0.5, 0.5))
        image = F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]
    return image.expand(3, -1, -1).clone(memory_format=torch.contiguous_format)


def _describe(value: Any) -> str:
    return "×".join(map(str, value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"

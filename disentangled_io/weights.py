"""Reading weights without running code, and what a checkpoint says of its encoder."""

from __future__ import annotations

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from disentangled_io.base import FORMAT, UserError, optional

RESNET_BLOCKS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CIFAR_COLOURS = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
COLOURS = {  # (mean, deviation)
    "imagenet": IMAGENET_COLOURS,
    "cifar": CIFAR_COLOURS,  # as the IP-IRM authors have them
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),  # as solo-learn has them
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}


@dataclass
class EncoderSpec:
    """All that is needed to build an encoder again. Checkpoints store it."""

    arch: str
    image_size: int  # the side to evaluate at
    dim: int = 10  # width of the features, where the architecture leaves it open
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


class _Unread:
    """Stands in for a NumPy value or a path that lies beside the weights. Nothing of it is built or run."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_HARMLESS: list[Any] = [
    argparse.Namespace,  # DINO and others store their flags so
    *((_Unread, f"numpy.{name}") for name in ("dtype", "ndarray")),
    *(
        (_Unread, f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *((_Unread, f"{home}.{name}Path") for home in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *((_Unread, f"{home}.Pure{name}Path") for home in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
]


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

"""The user's own network and transform, named as FILE.py:NAME. Only a flag or an argument gets a file imported."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disentangled_io.base import UserError
from disentangled_io.weights import EncoderSpec


def names_a_file(text: Any) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r".+\.py:\w+", text))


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


@contextmanager
def kept_random_state(device: torch.device | str = "cpu") -> Iterator[None]:
    """Whatever is drawn or seeded inside, the run's random numbers go on afterwards as if it had not been."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if torch.device(device).type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _import(flag: str, source: str) -> Callable[..., Any]:
    file, _, name = source.rpartition(":")
    path = Path(os.path.abspath(os.path.expanduser(file)))
    spec = importlib.util.spec_from_file_location(f"_own_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"{flag} {source}: there is no such Python file. Give it as FILE.py:NAME.")
    if str(path.parent) not in sys.path:  # so that it can import the files beside it
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _blame(flag, source), kept_random_state():
        spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise UserError(f"{flag} {source}: {file} defines nothing callable that is named {name}.")
    return getattr(module, name)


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
            raise UserError(
                f"--arch {self.source} turns 2×3×{size}×{size} images into {_describe(features)}. It must give 2×D."
            )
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
        with _blame("--augment", self.source), kept_random_state():
            for i, (image, aspect, seed) in enumerate(zip(images.cpu(), shapes, seeds.tolist(), strict=True)):
                for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                    set_seed(seed)
                views[i] = self._checked(self.transform(_unsquashed(image, aspect)))
        return views.to(images.device)

    def _checked(self, view: Any) -> Tensor:
        if not (isinstance(view, Tensor) and view.shape == (3, self.size, self.size)):
            raise UserError(
                f"--augment {self.source} gives {_describe(view)}. "
                f"With this --image-size it must give a tensor of 3×{self.size}×{self.size}."
            )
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

"""From what --checkpoint, --init or --resume names to a `Checkpoint`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from disentangled_io.base import Args, Notes, UserError, say
from disentangled_io.files import reading, script_of
from disentangled_io.foreign import foreign_resnet, read_published
from disentangled_io.older import kept_settings, upgrade
from disentangled_io.outputs import run_folder
from disentangled_io.weights import EncoderSpec, checkpoint_path, load_strictly, read_weights, with_overrides

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Checkpoint:
    """An encoder from any source, and for one of our runs all else that it stored, in today's format."""

    source: str
    spec: EncoderSpec
    weights: dict[str, Tensor]  # of the bare network
    saved: dict[str, Any] = field(default_factory=dict)  # our checkpoint.pt; empty for another project's encoder

    @property
    def settings(self) -> dict[str, Any]:
        return self.saved.get("settings", {})

    @property
    def args(self) -> Args:
        return Args(**self.settings)

    @property
    def record(self) -> list[dict[str, Any]]:
        """The images that it was trained on. seen.py describes it."""
        return self.saved.get("images", [])

    @property
    def stopped(self) -> str:
        """How far an unfinished run got. It is empty for a finished one."""
        done, planned = self.saved.get("epoch", 0), self.settings.get("epochs", 0)
        return f"stopped after epoch {done} of {planned}" if done < planned else ""

    def fill(self, model: Model) -> Model:
        """Give `model` the weights of the run's whole model."""
        encoder = {f"encoder.net.{key}": value for key, value in self.weights.items()}
        load_strictly(model, self.saved["model"] | encoder, self.source)
        return model


@torch.random.fork_rng(devices=[])  # reading a transformer draws random numbers
def read_checkpoint(
    source: Path | str, notes: Notes, colours: str | None = None, padding: int | None = None
) -> Checkpoint:
    """A run folder, a file of weights or hf:OWNER/NAME. `colours` and `padding` override what it says or implies."""
    source, path = str(source), checkpoint_path(source)
    published = not path.exists() and Path(source, "config.json").expanduser().is_file() and not script_of(path.parent)
    if source.startswith("hf:") or published:
        with reading(source):
            spec, weights = read_published(source, notes)
    elif "format" in (saved := read_weights(path)):  # ours: nothing to guess
        with reading(path):
            saved = upgrade(saved)
            spec = with_overrides(EncoderSpec(**saved["encoder_spec"]), colours, padding)
            return Checkpoint(source, spec, saved.pop("encoder"), saved)
    else:
        spec, weights = foreign_resnet(saved, source, notes)

    spec = with_overrides(spec, colours, padding)
    stem = f", with a 3×3 stem of padding {spec.stem_padding} and no max-pool" if spec.small_stem else ""
    notes.add(
        f"{source} is taken as a {spec.arch}{stem}, for {spec.image_size} px images normalised by mean "
        f"{tuple(spec.mean)} and deviation {tuple(spec.std)}. --image-size, --colours and --stem-padding override that."
    )
    return Checkpoint(source, spec, weights)


def read_run(folder: Path | str, script: str) -> Checkpoint:
    """The checkpoint of a run of `script`, which is a file or its name."""
    script = Path(script).name.removesuffix(".py")
    run = read_checkpoint(folder, Notes(quiet=True))
    if not (run.settings and "model" in run.saved):
        raise UserError(f"{folder} is no checkpoint of a training run of {script}.py.")
    if run.settings["script"] != script:
        raise UserError(f"{folder} is a run of {run.settings['script']}.py, not of {script}.py. Use that script.")
    return run


def resumed_run(args: Args) -> Checkpoint | None:
    """The run that a trainer's --resume goes on with, if there is one. Only rank 0 needs to see its folder."""
    if not vars(args).get("resume"):
        return None
    folder = run_folder(args)
    if not (folder / "checkpoint.pt").exists():
        return None
    run = read_run(folder, args.script)
    run.saved.pop("optimizer", None)  # `RunFolder` reads that again, once it holds the lock
    return run


def initial_checkpoint(args: Args, notes: Notes) -> Checkpoint:
    """What --init holds. A resumed run takes its own checkpoint in its place, since the file may have gone."""
    colours, padding = vars(args).get("colours"), vars(args).get("stem_padding")
    return resumed_run(args) or read_checkpoint(args.init_from, notes, colours, padding)


def inherited_defaults(args: Args) -> dict[str, Any]:
    """The defaults that a trainer takes from its --init, and from the run that it resumes."""
    resumed, defaults = resumed_run(args), {}
    if args.init_from:
        start = resumed or initial_checkpoint(args, Notes(quiet=True))
        size = start.settings["image_size"] if resumed else start.spec.image_size
        brought = {"image_size": size, "arch": start.spec.arch}
        defaults = {name: value for name, value in brought.items() if name in args and getattr(args, name) is None}
    if resumed:
        defaults["precision"] = resumed.settings["precision"]
    if resumed and (kept := kept_settings(resumed.settings)):
        say(f"This run began in format {kept['data_format']}, and keeps the settings that it was trained with.")
        defaults |= {name: value for name, value in kept.items() if name in args}
    return defaults

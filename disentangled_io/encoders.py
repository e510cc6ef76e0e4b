"""From what --checkpoint or --init names to an encoder's description and weights."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from disentangled_io.base import Args, notice, on_main
from disentangled_io.checkpoints import EncoderSpec, _override, checkpoint_path, read_weights
from disentangled_io.files import _script_of, reading
from disentangled_io.foreign import _read_published, foreign_resnet
from disentangled_io.older import _updated_spec
from disentangled_io.outputs import _resumed_checkpoint, _resumed_settings


def _read_encoder(
    source: Path | str, colours: str | None, padding: int | None
) -> tuple[EncoderSpec, dict[str, Tensor]]:
    path = checkpoint_path(source)
    published = not path.exists() and Path(source, "config.json").expanduser().is_file() and not _script_of(path.parent)
    if str(source).startswith("hf:") or published:
        with reading(source):
            spec, weights = _read_published(str(source))
    else:
        saved = read_weights(path)
        if "format" in saved:  # ours: nothing to guess
            with reading(path):
                return _override(_updated_spec(saved), colours, padding), saved["encoder"]
        spec, weights = foreign_resnet(saved, str(source))

    spec = _override(spec, colours, padding)
    stem = f", with a 3×3 stem of padding {spec.stem_padding} and no max-pool" if spec.small_stem else ""
    notice(
        f"{source} is taken as a {spec.arch}{stem}, for {spec.image_size} px images normalised by mean "
        f"{tuple(spec.mean)} and deviation {tuple(spec.std)}. --image-size, --colours and --stem-padding override that."
    )
    return spec, weights


def _initial_encoder(args: Args) -> tuple[EncoderSpec, dict[str, Tensor]]:
    """What --init holds. A resumed run takes it from its own checkpoint, since the file may have gone."""

    def read() -> tuple[EncoderSpec, dict[str, Tensor]]:
        with torch.random.fork_rng(devices=[]):  # reading a transformer draws random numbers
            return _read_encoder(_resumed_checkpoint(args) or args.init_from, args.colours, args.stem_padding)

    return on_main(read)


def _initial_size(args: Args) -> int:
    """The side that --init asks for. A resumed run keeps its own, since its encoder records only --eval-size."""
    return on_main(lambda: _resumed_settings(args)).get("image_size") or _initial_encoder(args)[0].image_size

"""Swap a chunk of the code between two images of your own, with a run of discont.py, mix.py or vaes.py.

From the repository root:

  python -m examples.swap runs/sprites first.png second.png               a row for every chunk
  python -m examples.swap runs/sprites first.png second.png --chunk 0 --out colour.png
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import common
import discont
import mix
import vaes

Model = discont.DisCont | mix.Mix | vaes.VAE


@torch.no_grad()
def encode(model: Model, x: Tensor) -> Tensor:
    """The codes, with the chunks along the second axis. A VAE's chunks are its single dimensions."""
    code = model.encode(x)
    return code.chunks if isinstance(code, discont.Code) else code


@torch.no_grad()
def swap(model: Model, codes: Tensor, chunk: int) -> Tensor:
    """2×3×S×S: each of two images, decoded with the other's chunk."""
    swapped = codes.clone()
    swapped[0, chunk] = codes[1, chunk]
    swapped[1, chunk] = codes[0, chunk]
    return model.decode(swapped)


def load(run_folder: str) -> Model:
    """The model, from whichever script trained it."""
    saved = common.read_weights(common.checkpoint_path(run_folder))
    script = saved.get("settings", {}).get("script")
    if script == "discont":
        return discont.load(run_folder)
    if script == "mix":
        return mix.load(run_folder)
    if script == "vaes":
        return vaes.load(run_folder)
    raise common.UserError(f"{run_folder} has no decoder: give a run of discont.py, mix.py or vaes.py.")


def read(path: str, size: int, white: dict[str, float] | None = None) -> Tensor:
    """The centre square of an image file: 3×S×S, in [0, 1]."""
    with common.reading(path):
        pixels = common.read_image(path, size, white)  # S×S×3
    return torch.tensor(pixels).permute(2, 0, 1) / 255


@common.command
def main(argv: common.Argv = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("first", help="an image file")
    parser.add_argument("second", help="another one")
    parser.add_argument("--chunk", type=int, help="the chunk to swap, counted from 0 (default: each in turn)")
    parser.add_argument("--out", type=Path, default="swap.png", help="the picture to write (default: swap.png)")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() != ".png":
        raise common.UserError(f"--out must name a .png file, not {args.out}.")
    if args.out.exists():
        raise common.UserError(f"{args.out} already exists. Choose another --out.")

    model = load(args.run)
    spec = common.load_encoder(args.run).spec
    x = torch.stack([read(path, spec.image_size, spec.white) for path in (args.first, args.second)])  # 2×3×S×S
    codes = encode(model, x)
    chunks = range(codes.shape[1])
    if args.chunk is not None and args.chunk not in chunks:
        raise common.UserError(f"this model's chunks are 0 to {chunks[-1]}, so there is no --chunk {args.chunk}.")

    rows = {"image": x, "decoded": model.decode(codes)}
    for chunk in chunks if args.chunk is None else [args.chunk]:
        rows[f"chunk {chunk} swapped"] = swap(model, codes, chunk)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with common.figure(args.out, 4.8, 1.1 * len(rows)) as canvas:
        common.show_images(canvas.subplots(), torch.cat(list(rows.values())), columns=2, rows=list(rows))
    print(f"The picture is {args.out}")


if __name__ == "__main__":
    main()

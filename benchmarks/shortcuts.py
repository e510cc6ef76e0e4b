"""The study of docs/shortcuts.md: what gets a contrastive learner past a shortcut?

  python -m benchmarks.shortcuts --faces yale_b/      every column
  python -m benchmarks.shortcuts tint randbits        some of them

Each method's flags are chosen on validation images, and then scored on test images. The tables give every row's
command. Stop it at any time: finished runs are kept. Several copies may run at once and share the work.
"""

import argparse
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import common
from benchmarks import lab as labs
from benchmarks.lab import Lab, Result, cell, show
from disentangled_io.base import Notes, cache_entry
from disentangled_io.named import load_cmnist
from disentangled_io.reader import Reader

# ---- The methods, and how each is tuned ------------------------------------------------------------------------------

PIXELS, UNTRAINED, SIMCLR, KWAY, RANDOM = "raw pixels", "untrained encoder", "SimCLR", "k-way", "k-way, random groups"
ALONE, SIMCLR_TERM, KWAY_TERM = "the term alone", "SimCLR + the term", "k-way + the term"

IN_THE_SCRIPT = {
    SIMCLR: "--partition none",
    KWAY: "--partition learned",
    RANDOM: "--partition random",
    ALONE: "--partition none --lambda-change 1e6",  # Adam ignores the loss's scale, so this silences the rest
}
IN_THE_LOOP = {
    PIXELS: "--method pixels",
    UNTRAINED: "--method untrained",
    SIMCLR: "--method simclr",
    KWAY: "--method kway",
    RANDOM: "--method random",
    ALONE: "--method change --lambda-change 300",
}
TEMPERATURES = 0.02, 0.05, 0.1
KWAY_OPTIONS = "--temperature 0.1 --lambda1 0.5", "--temperature 0.05 --lambda1 3", "--temperature 0.05 --lambda1 10"
WEIGHTS = 10, 100, 300


class Column(NamedTuple):
    command: str  # without the method's flags
    score: str  # the one that tuning goes by


def tune(lab: Lab, column: Column) -> dict[str, str]:
    """Each row's flags. A row tries three settings; those with the term start from the row without it."""
    rows = dict(IN_THE_SCRIPT if column.command.startswith("kway_ipirm") else IN_THE_LOOP)

    def choose(options: Mapping[str, Sequence[str]]) -> None:
        tried = {flags: [f"{column.command} {flags} --validation"] for own in options.values() for flags in own}
        results = lab.run(tried)
        show(f"Validation: {column.command}", results, {column.score: column.score})
        for row, own in options.items():
            rows[row] = max(own, key=lambda flags: results[flags][0][column.score])

    options = {row: [f"{rows[row]} {flags}" for flags in KWAY_OPTIONS] for row in (KWAY, RANDOM)}
    choose({SIMCLR: [f"{rows[SIMCLR]} --temperature {tau}" for tau in TEMPERATURES], **options})
    bases = {SIMCLR_TERM: rows[SIMCLR], KWAY_TERM: rows[KWAY]}
    choose({row: [f"{base} --lambda-change {weight}" for weight in WEIGHTS] for row, base in bases.items()})
    return rows


def on_test_images(
    lab: Lab, command: str, rows: Mapping[str, str], three_seeds: Sequence[str] = ()
) -> dict[str, list[Result]]:
    """Each row's runs: three of those named in `three_seeds`, and one of the others."""
    seeds = {row: range(3 if row in three_seeds else 1) for row in rows}
    return lab.run({row: [f"{command} {rows[row]} --seed {seed}" for seed in seeds[row]] for row in rows})


def report(lab: Lab, command: str, rows: Mapping[str, str], three_seeds: Sequence[str] = ()) -> None:
    results = on_test_images(lab, command, rows, three_seeds)
    named = {f"{row}: `{rows[row]}`": results[row] for row in rows}
    show(f"Test: {command}", labs.baselines(results[SIMCLR]) | named, labs.PROBES)


# ---- The columns -----------------------------------------------------------------------------------------------------

BITS = 0, 5, 10, 15, 20
SMALL_RANDBITS = "benchmarks.randbits --small --bits"
DRAWN = {PIXELS: "#777777", SIMCLR: "#d55e00", KWAY: "#56b4e9", SIMCLR_TERM: "#0072b2"}


def randbits(lab: Lab) -> None:
    """The small version, with settings that are chosen at 10 bits and kept at all others."""
    rows = tune(lab, Column(f"{SMALL_RANDBITS} 10", "accuracy"))
    results = {bits: on_test_images(lab, f"{SMALL_RANDBITS} {bits}", rows, list(DRAWN)) for bits in BITS}
    for score in ("accuracy", "fitted"):
        print(f"\nTest: {SMALL_RANDBITS} N; {score}\n\n| | {' | '.join(f'{bits} bits' for bits in BITS)} |")
        print("|" + " --- |" * (1 + len(BITS)))
        for row, flags in rows.items():
            cells = [cell([run[score] for run in results[bits][row]]) for bits in BITS]
            print(f"| {row}: `{flags}` | {' | '.join(cells)} |")
    curves = {row: [[run["accuracy"] for run in results[bits][row]] for bits in BITS] for row in DRAWN}
    draw(Path(lab.args.out) / "randbits.png", curves)


def draw(path: Path, curves: Mapping[str, list[list[float]]]) -> None:
    """curves: for each row and number of bits, the seeds' accuracies."""
    with common.figure(path, 6.4, 3.8) as canvas:
        axes = canvas.add_subplot(title="RandBits-MNIST: learning digits despite a shortcut", ylim=(0, 1), xticks=BITS)
        axes.set(xlabel="random bits added to each image", ylabel="digit accuracy on test images")
        for (row, curve), marker in zip(curves.items(), ".s^o", strict=True):
            name = row.replace("the term", "view-change term").replace("k-way", "k-way IP-IRM")
            axes.errorbar(BITS, np.mean(curve, 1), np.std(curve, 1, ddof=1), marker=marker, c=DRAWN[row], label=name)
        axes.axhline(0.1, color="grey", linestyle=":", linewidth=0.8)
        axes.text(0, 0.11, "chance", color="grey")
        axes.legend(frameon=False, loc="upper center", ncols=2)


def write_tinted(path: Path, data_dir: str) -> None:
    """MNIST at 16 px, each digit mixed half and half with a colour of its own."""
    digits = load_cmnist(Reader("cmnist", Notes(), data_dir))
    arrays: dict[str, Any] = {}
    for seed, (part, count) in enumerate({"train": 6000, "val": 5000, "test": 10_000}.items()):
        split = digits.splits[part].sample(count)
        ink = common.plain_view(split.images().amax(1, keepdim=True), 16)  # N×3×16×16, in white
        colour = torch.rand(len(split), 3, 1, 1, generator=torch.Generator().manual_seed(seed))
        arrays[f"x_{part}"] = (255 * (ink + colour) / 2).round().byte().numpy()
        arrays[f"y_{part}"] = split.factors["digit"]
    with common.atomic(path) as file:
        np.savez(file, **arrays)


def tint(lab: Lab) -> None:
    path = Path(lab.args.out) / "tinted.npz"
    with cache_entry("tinted"):  # its lock keeps other copies waiting
        if not path.exists():
            write_tinted(path, lab.args.data_dir)
    views = "--crop-area 0.5 --flip 0 --jitter 0 --grey 0"
    command = f"kway_ipirm --dataset {shlex.quote(str(path))} --epochs 10 {views}"
    report(lab, command, tune(lab, Column(command, labs.PROBES["kNN"])))


def faces(lab: Lab) -> None:
    command = f"kway_ipirm {lab.dataset('faces')} --image-size 32 --epochs 20 --crop-area 0.6 --flip 0"
    rows = tune(lab, Column(command, labs.PROBES["kNN"]))
    report(lab, command, rows, [SIMCLR, KWAY, SIMCLR_TERM, KWAY_TERM])


STUDIES: dict[str, Callable[[Lab], None]] = {study.__name__: study for study in (randbits, faces, tint)}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = labs.make_parser(__doc__, STUDIES, out="runs/shortcuts")
    parser.add_argument("--faces", default="yale_b", help="Extended Yale B, cropped, with a folder per person")
    return labs.parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    labs.run_studies(STUDIES, parse_args(argv))


if __name__ == "__main__":
    main()

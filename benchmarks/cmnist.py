"""The IP-IRM paper's experiment on coloured MNIST, at full length: a study of docs/results.md.

  python -m benchmarks.cmnist                                      every run; stop it at any time, and it resumes
  python -m benchmarks.cmnist SimCLR IP-IRM                        those of some methods
  python -m benchmarks.cmnist --record docs/cmnist.jsonl --report  the tables of our runs

Each finished run adds a line to the record, and what the record holds is not run again. Several
copies may run at once and share the work.
"""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

import common
from benchmarks import lab as labs
from benchmarks.lab import Lab, Result

COLOURS = {"biased": "--dataset cmnist --colour-bias 0.9", "even": "--dataset cmnist"}
CONTRASTIVE = {"SimCLR": "simclr_ipirm --partition none", "IP-IRM": "simclr_ipirm"}
VAES = {"VAE": "vae", "β-VAE": "beta", "AnnealVAE": "anneal", "β-TCVAE": "tc", "FactorVAE": "factor"}
METHODS = {name: f"vaes --model {model}" for name, model in VAES.items()} | CONTRASTIVE
UNTRAINED = "untrained encoder"
METHODS[UNTRAINED] = "simclr_ipirm --partition none --epochs 1 --lr 1e-12"
COLUMNS = dict(DCI="dci_informativeness", IRS="irs", MOD="modularity", EXP="explicitness", LR="lr", GBT="gbt")
COLUMNS |= {"Average": "average", "DCI dis.": "dci_disentanglement", "MIG": "mig"}
MOVED_BY_FAST = "dci_disentanglement", "dci_completeness", "gbt", "lr", "sap", "beta_vae", "factor_vae", "average"


class Trial(NamedTuple):
    colours: str
    method: str
    seed: int


def trials() -> list[Trial]:
    """Seed by seed, so that a study which is stopped early has as much of one method as of another."""
    planned = []
    for seed in range(4):
        for colours in ("even", "biased") if seed < 2 else ("biased",):
            planned += [Trial(colours, method, seed) for method in ("IP-IRM", "SimCLR", UNTRAINED)]
        planned += [Trial("biased", method, seed) for method in VAES if seed < 2]
    return planned


# ---- What a partition follows ----------------------------------------------------------------------------------------


def slant(ink: Tensor) -> Tensor:
    """How far each N×H×W image leans to the right, as a shear: minus its moments' cov(x, y) / var(y)."""
    weight = ink / ink.sum((1, 2), keepdim=True)
    y, x = torch.arange(ink.shape[1])[:, None], torch.arange(ink.shape[2])

    def mean(values: Tensor) -> Tensor:
        return (weight * values).sum((1, 2), keepdim=True)

    x, y = x - mean(x), y - mean(y)
    return -(mean(x * y) / mean(y * y)).flatten()


def slant_agreement(slants: Tensor, digits: Tensor, side: Tensor) -> float:
    """With "leans more than its digit's median", so that a partition by digit scores a half."""
    medians = torch.stack([slants[digits == digit].median() for digit in range(10)])
    same = ((slants > medians[digits]) == side).double().mean().item()
    return max(same, 1 - same)


def draw_partitions(path: Path, images: Tensor, digits: Tensor, sides: Tensor, titles: list[str]) -> None:
    """Each subset's mean image of each digit. It is dimmed if the other subset has more of that digit."""
    rows = (len(titles) + 1) // 2
    with common.figure(path, 9, 1.25 * rows) as canvas:
        for number, (side, title) in enumerate(zip(sides.T, titles, strict=True), 1):
            members = torch.stack([(side == k) & (digits == digit) for k in (0, 1) for digit in range(10)]).float()
            larger = members.sum(1).view(2, 10).amax(0).repeat(2)
            means = (members @ images.flatten(1) / larger[:, None]).view(20, *images.shape[1:])
            common.show_images(canvas.add_subplot(rows, 2, number), means / means.max(), 10, title)


def describe_partitions(folder: Path, found: list[Result]) -> list[Result]:
    """Each partition's agreement with colour, digit and slant. Draws them as partitions.png."""
    args = common.read_run(folder, "simclr_ipirm").args
    train = common.load_data(args).train
    images, digits = train.images() / 255, torch.from_numpy(train.factors["digit"])
    table = np.loadtxt(folder / "partitions.csv", delimiter=",", skiprows=1, usecols=range(1, 1 + len(found)), ndmin=2)
    sides, slants = torch.from_numpy(table) == 1, slant(images.amax(1))
    described = [
        {
            "epoch": own["epoch"],
            "share": own["share"],
            **own["agreement"],
            "slant": slant_agreement(slants, digits, side),
        }
        for own, side in zip(found, sides.T, strict=True)
    ]
    title = "epoch {epoch}: colour {colour:.2f}, digit {digit:.2f}, slant {slant:.2f}"
    draw_partitions(folder / "partitions.png", images, digits, sides, [title.format(**own) for own in described])
    return described


# ---- Running and recording -------------------------------------------------------------------------------------------


def measure(lab: Lab, trial: Trial) -> Result:
    command = f"{METHODS[trial.method]} {COLOURS[trial.colours]} --seed {trial.seed}"
    (trained,) = lab.run({"train": [command]})["train"]
    scoring = f"eval_disentangle {lab.checkpoint(command)} --jobs 1"
    scores, fast = lab.run({"score": [scoring, f"{scoring} --fast"]})["score"]
    log = [json.loads(line) for line in (lab.folder(command) / "log.jsonl").read_text().splitlines()]
    line: Result = trial._asdict() | {"precision": lab.args.precision, "commit": labs.commit()}
    line["minutes"] = sum(epoch["seconds"] for epoch in log) / 60
    line |= {key: scores[key] for key in COLUMNS.values()} | {key: trained[key] for key in labs.PROBES.values()}
    line["fast"] = {key: fast[key] - scores[key] for key in MOVED_BY_FAST}
    if trained.get("partitions"):
        line["partitions"] = describe_partitions(lab.folder(command), trained["partitions"])
    return line


def read_record(path: Path) -> dict[Trial, Result]:
    lines = map(json.loads, path.read_text("utf-8").splitlines())
    return {Trial(*map(line.get, Trial._fields)): line for line in lines}


def complete(lab: Lab, trial: Trial) -> None:
    """Run it and record it, unless the record has it or another copy is at it."""
    with suppress(Timeout), FileLock(Path(lab.args.out, "-".join(map(str, trial)) + ".lock"), timeout=0):
        if trial not in read_record(lab.args.record):
            line = json.loads(json.dumps(measure(lab, trial)), parse_float=lambda text: round(float(text), 4))
            with lab.args.record.open("a", encoding="utf-8") as record:
                print(json.dumps(line, ensure_ascii=False), file=record)


def report(record: dict[Trial, Result]) -> None:
    for colours, flags in COLOURS.items():
        runs: dict[str, list[Result]] = {}
        for method in METHODS:
            for trial, run in record.items():
                if (trial.colours, trial.method) == (colours, method):
                    runs.setdefault(method, []).append(run)
        labs.show(flags, {f"{name} ({len(own)})": own for name, own in runs.items()}, COLUMNS)
        if searched := [run["partitions"] for own in runs.values() for run in own if "partitions" in run]:
            by_epoch = {f"epoch {found[0]['epoch']}": found for found in zip(*searched, strict=True)}
            labs.show("The partitions' agreement", by_epoch, {name: name for name in ("colour", "digit", "slant")})
    moves = [run["fast"] for run in record.values() if run["method"] != UNTRAINED]
    labs.show("What --fast adds to the trained encoders' scores", {"": moves}, {key: key for key in MOVED_BY_FAST})
    print(f"\n{len(set(record) & set(trials()))} of {len(trials())} runs are recorded")


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = labs.make_parser(__doc__, METHODS, out="runs/cmnist")
    parser.add_argument("--record", type=Path, help="a line per finished run (default: record.jsonl under --out)")
    parser.add_argument("--report", action="store_true", help="print the tables of what is recorded, and run nothing")
    return labs.parse(parser, METHODS, argv)


def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    args.record = args.record or Path(args.out, "record.jsonl")
    args.record.touch()
    for trial in trials():
        if trial.method in args.studies and not args.report:
            complete(Lab(args), trial)
    report(read_record(args.record))


if __name__ == "__main__":
    main()

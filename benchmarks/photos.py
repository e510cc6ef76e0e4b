"""The default recipe for your own photos, alone and beside lightly.

  python -m benchmarks.photos --cifar10 cifar10/ cifar large      the targets on CIFAR-10, as a folder of one's own
  python -m benchmarks.photos --flowers flowers/ flowers           a few hundred photos
  python -m benchmarks.photos --cifar10 cifar10/ lightly curve    accuracy against time; needs pip install ".[peer]"

Each run has a fresh process and one thread, and its time is the CPU time of training and of the searches, without
reading or scoring. Finished runs are kept, and several copies of this may run at once and share the work.
"""

import argparse
import importlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from filelock import FileLock, Timeout

import common
from benchmarks import lab as labs
from benchmarks import peer
from benchmarks.lab import PROBES, Result, show
from benchmarks.timing import in_fresh_process
from disentangled_io.commands import keep_freed_memory

TIMED = PROBES | {"seconds": "seconds"}
SEEDS = range(3)


def _train(command: str, dataset: str, out: Path) -> Result:
    """The results of "SCRIPT FLAGS", with the CPU time of its training under "seconds".

    SCRIPT may also be "lightly" or "untrained", which take the flags of simclr_ipirm.py.
    """
    torch.set_num_threads(1)
    name, *flags = command.split()
    script: Any = importlib.import_module("simclr_ipirm" if name in ("lightly", "untrained") else name)
    args = script.parse_args([*flags, "--dataset", dataset, "--eval-every", "0", "--out", str(out)])
    data = common.load_data(args)
    if name == "lightly":
        encoder, seconds = peer.train_with_lightly(data, args, workers=0, clock=time.process_time)
        everything = common.load_data(common.with_flags(args, limit=None))
        return common.probe(encoder, everything, args) | {"seconds": sum(seconds)}
    keep_freed_memory()
    if name == "untrained":
        common.seed(args.seed)
        untrained = common.untrained_like(common.Encoder.from_args(args), data, args)
        return common.probe(untrained.encoder, data, args) | {"seconds": 0.0}

    times = []
    enter, save = common.Run.__enter__, common.Run.save_checkpoint

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            times.append(time.process_time())
            return method(*arguments)

        return call

    with (
        mock.patch.multiple(common.Run, __enter__=timed(enter), save_checkpoint=timed(save)),
        mock.patch.object(common.Run, "_measure_untrained", return_value={}),  # it is the same for most arms
    ):
        results = script.train(args, data).results
    return results | {"seconds": times[-1] - times[0], "out": str(out)}


def _train_quietly(command: str, dataset: str, out: Path) -> None:
    with open(f"{out}.log", "w") as log, redirect_stdout(log):
        print(f"{command}\nat commit {labs.commit()}")
        attempt = out / str(len(list(out.glob("*"))))  # a stopped run starts again, since its time would be short
        common.write_json(Path(f"{out}.json"), _train(command, dataset, attempt))


def run(arms: Mapping[str, str], dataset: str, out: str, seeds: Sequence[int] = SEEDS) -> dict[str, list[Result]]:
    """Each arm's results for each seed. What another copy is running is passed over, then waited for."""
    commands = {arm: [f"{command} --seed {seed}" for seed in seeds] for arm, command in arms.items()}

    def place(command: str) -> Path:
        return Path(out, re.sub(r"\W+", "-", f"{Path(dataset).name} {command}"))

    for timeout in (0, -1):
        for command in (command for own in commands.values() for command in own):
            with suppress(Timeout), FileLock(f"{place(command)}.lock", timeout):
                if not Path(f"{place(command)}.json").exists():
                    in_fresh_process(_train_quietly, command, dataset, place(command))
    return {arm: [json.loads(Path(f"{place(c)}.json").read_text()) for c in own] for arm, own in commands.items()}


def mean(runs: Sequence[Result], key: str = PROBES["linear"]) -> float:
    return float(np.mean([each[key] for each in runs]))


def _target(what: str, value: float, least: float) -> None:
    print(f"{what}: {value:.3f}  (at least {least}, {'met' if value >= least else 'MISSED'})")


def _show_pixels(runs: Sequence[Result]) -> None:
    print("raw pixels: " + ", ".join(f"{probe} {mean(runs, f'pixels_{key}'):.3f}" for probe, key in PROBES.items()))


OURS = {epochs: f"simclr_ipirm --epochs {epochs}" for epochs in (1, 2, 10)}


def cifar(args: argparse.Namespace) -> None:
    arms = {"untrained": "untrained"} | {f"{epochs} epoch(s)": command for epochs, command in OURS.items()}
    results = run(arms, args.cifar10, args.out)
    show("CIFAR-10, test images", results, TIMED)
    _, _, two, ten = results.values()
    _show_pixels(two)
    _target("linear accuracy after 2 epochs", mean(two), 0.64)
    _target("linear accuracy after 10 epochs", mean(ten), 0.68)


def large(args: argparse.Namespace) -> None:
    results = run({"quicknet_large": "simclr_ipirm --arch quicknet_large --epochs 12"}, args.cifar10, args.out, [0])
    show("CIFAR-10, test images", results, TIMED)
    _target("linear accuracy", mean(results["quicknet_large"]), 0.75)


def flowers(args: argparse.Namespace) -> None:
    results = run({"untrained": "untrained", "ours": "simclr_ipirm"}, args.flowers, args.out)
    show("Flowers with no flags, test images", results, TIMED)
    _show_pixels(results["ours"])


# lightly's CIFAR-10 benchmark has batch 128 at its base rate. --limit stops it part of the way through an epoch.
LIGHTLY = {
    "lightly, its own recipe": ["lightly --arch resnet18 --batch-size 128 --epochs 1 --limit 12800"],
    "lightly, our network": [f"lightly --batch-size 128 --epochs {epochs}" for epochs in (1, 3)],
}


def lightly(args: argparse.Namespace) -> None:
    arms = {f"{name}: {command}": command for name, commands in LIGHTLY.items() for command in commands}
    show("CIFAR-10, test images", run(arms, args.cifar10, args.out, seeds=[0]), TIMED)


def curve(args: argparse.Namespace) -> None:
    """Each point is a whole run with seed 0, so every schedule has come to its end."""
    lines = {"ours": list(OURS.values()), **LIGHTLY}
    with common.figure(Path(args.out, "photos.png"), 6.5, 3.8) as canvas:
        axes = canvas.subplots()
        for name, commands in lines.items():
            runs = [own[0] for own in run({c: c for c in commands}, args.cifar10, args.out, seeds=[0]).values()]
            axes.plot([each["seconds"] for each in runs], [each[PROBES["linear"]] for each in runs], "o-", label=name)
        untrained = run({"": "untrained"}, args.cifar10, args.out, seeds=[0])[""]
        axes.axhline(mean(untrained), color="grey", ls=":", label="our network, untrained")
        axes.set(xscale="log", xlabel="seconds of training on one core", ylabel="linear accuracy on CIFAR-10")
        axes.set_xticks([20, 50, 100, 250], ["20", "50", "100", "250"])
        axes.minorticks_off()
        axes.legend(frameon=False, loc="lower left", fontsize="small")


STUDIES = {study.__name__: study for study in (cifar, large, flowers, lightly, curve)}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = labs.make_parser(__doc__, STUDIES, "runs/photos")
    parser.add_argument("--cifar10", type=labs.as_folder, default="cifar10", help="has train/CLASS/ and test/CLASS/")
    parser.add_argument("--flowers", default="flowers", help="likewise")
    return labs.parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    for name in args.studies:
        STUDIES[name](args)


if __name__ == "__main__":
    main()

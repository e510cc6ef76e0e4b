"""Runs the scripts' commands, each once, and prints their results as Markdown tables."""

import argparse
import functools
import hashlib
import importlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from filelock import FileLock, Timeout

import common
from benchmarks.searches import SEARCHES
from disentangled_io.commands import HelpFormatter

Result = dict[str, Any]
PROBES = {"kNN": "knn_mean_per_class", "linear": "linear_mean_per_class"}


class Lab:
    """Runs commands such as "vaes --model tc", each once, in a folder named after the precision and the command.

    Beside each folder, a log holds the command, the commit that ran it and what it printed.
    The flag `--search NAME` is none of the script's: it puts that one of SEARCHES in place of the script's search.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def dataset(self, name: str) -> str:
        return f"--dataset {shlex.quote(getattr(self.args, name))}"

    def folder(self, command: str) -> Path:
        words = re.sub(r"\W+", "-", re.sub(r"\S*/", "", command))[:150]
        return Path(self.args.out, self.args.precision) / f"{words}-{hashlib.sha256(command.encode()).hexdigest()[:8]}"

    def checkpoint(self, command: str) -> str:
        return f"--checkpoint {shlex.quote(str(self.folder(command)))}"

    def execute(self, command: str) -> None:
        out = self.folder(command)
        if (out / "results.json").exists():
            return
        search = re.search(r" --search (\w+)", command)
        script, *flags = shlex.split(command.replace(search[0], "") if search else command)
        flags += ["--out", str(out), "--data-dir", self.args.data_dir]
        if "--checkpoint" not in flags:
            flags = ["--precision", self.args.precision, *flags]
        if "--checkpoint" not in flags and not script.startswith("benchmarks."):
            flags = ["--resume", "--eval-every", "0", *flags]
        else:
            (out / "config.json").unlink(missing_ok=True)  # left by an evaluation that was stopped
        print(f"running {command}", flush=True)
        with open(f"{out}.log", "a") as log, redirect_stdout(log), redirect_stderr(log), ExitStack() as stack:
            print(f"{command}\nat commit {commit()}")
            if search:
                stack.enter_context(mock.patch("simclr_ipirm.find_partition", SEARCHES[search[1]]))
            importlib.import_module(script).main(flags)

    def run(self, arms: Mapping[str, Sequence[str]]) -> dict[str, list[Result]]:
        """The results of each arm's commands. What another copy is running is passed over, then waited for."""
        Path(self.args.out, self.args.precision).mkdir(parents=True, exist_ok=True)
        for timeout in (0, -1):
            for command in (command for commands in arms.values() for command in commands):
                with suppress(Timeout), FileLock(f"{self.folder(command)}.lock", timeout):
                    self.execute(command)
        return {arm: [json.loads((self.folder(c) / "results.json").read_text()) for c in arms[arm]] for arm in arms}


@functools.cache
def commit() -> str:
    """That of this checkout, marked if its files have changed."""
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(describe, cwd=Path(__file__).parent, text=True).strip()
    return "unknown"


Studies = Mapping[str, Callable[[Lab], None]]


def make_parser(doc: str | None, studies: Collection[str], out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=HelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    parser.add_argument("--out", default=out, help="where the runs are kept")
    parser.add_argument("--data-dir", default=common.default_data_dir(), help="where named data sets are kept")
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="of the trainers")
    return parser


def parse(parser: argparse.ArgumentParser, studies: Collection[str], argv: common.Argv = None) -> argparse.Namespace:
    args = parser.parse_intermixed_args(argv)  # type: ignore[arg-type]
    if unknown := [name for name in args.studies if name not in studies]:
        parser.error(f"there is no study {unknown[0]!r}; choose from {', '.join(studies)}")
    refuse_ranks(parser)
    Path(args.out).mkdir(parents=True, exist_ok=True)
    args.studies = args.studies or list(studies)
    return args


def refuse_ranks(parser: argparse.ArgumentParser) -> None:
    """Each rank would take another run of the study, and their gradients would be mixed."""
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        parser.error("a study runs in one process, and not under torchrun. Start it several times to share its runs")


def as_folder(text: str) -> str:
    """An argparse type. With its closing slash, a folder called cifar10 is not taken for the named data set."""
    return os.path.join(text, "")


def run_studies(studies: Studies, args: argparse.Namespace) -> None:
    for name in args.studies:
        studies[name](Lab(args))


def seeded(arms: Mapping[str, str], base: str, seeds: Sequence[int]) -> dict[str, list[str]]:
    """Each arm's command for each seed. An arm is "script flags", and its flags follow those of `base`."""
    parts = {name: arm.partition(" ") for name, arm in arms.items()}
    return {name: [f"{p[0]} {base} {p[2]} --seed {seed}" for seed in seeds] for name, p in parts.items()}


def baselines(runs: Sequence[Result]) -> dict[str, list[Result]]:
    """Two more arms, from the closing tables of these runs."""
    names = {"untrained encoder": "untrained", "raw pixels": "pixels"}
    return {
        name: [{key: run[f"{prefix}_{key}"] for key in PROBES.values()} for run in runs]
        for name, prefix in names.items()
    }


def cell(values: Sequence[float | None]) -> str:
    if not (known := [value for value in values if value is not None]):
        return "undefined"
    return f"{np.mean(known):.3f}" + (f" ± {np.std(known, ddof=1):.3f}" if len(known) > 1 else "")


def show(title: str, results: Mapping[str, Sequence[Result]], columns: Mapping[str, str]) -> None:
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for name, runs in results.items():
        print(f"| {name} | {' | '.join(cell([run[key] for run in runs]) for key in columns.values())} |", flush=True)

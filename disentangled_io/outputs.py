"""Choosing and claiming the folder that a run or an evaluation writes to."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from disentangled_io.base import FORMAT, Args, Notes, UserError, listing, on_main
from disentangled_io.files import plain_path, script_of, write_csv, write_json
from disentangled_io.splits import Split

_RUN_FILES = ("config.json", "log.jsonl", "checkpoint.pt", "results.json")
_TRAINERS_WRITE = (  # besides those
    *("split.csv", "curves.png", "neighbours.png", "partitions.csv", "partition_*.png"),
    *("reconstructions.png", "samples.png", "traversals.png", "transfer_*.png", "tsne.png"),
)
# Settings that a resumed run may change. The data are compared by content, so they may move.
FREE_SETTINGS = {
    *("out", "resume", "epochs", "device", "precision", "compile", "workers", "tensorboard", "eval_every"),
    *("dataset", "label_table", "data_dir", "cache_gb", "preset", "sync_batchnorm", "code"),
}


class Output:
    """An evaluation's folder. A bad --out is refused at once, and the folder is made only when there are results.

    As a context manager, it takes back what a failed evaluation wrote, so that the same command can be run again.
    """

    def __init__(self, args: Args, *patterns: str) -> None:
        """`patterns` are globs of what the evaluation writes besides config.json and results.json."""
        self.args, self.patterns = args, patterns
        self.notes = Notes()
        self._claimed: Path | None = None
        on_main(self._choose)

    def claim(self) -> Path:
        """Make the folder, and record the settings and the notes in it. Call it on rank 0."""
        self._claimed = make_folder(self._choose)
        write_config(self._claimed, self.args, self.notes)
        return self._claimed

    def __enter__(self) -> Output:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        out = self._claimed
        if error and out and not (out / "results.json").exists():
            for path in [path for pattern in ("config.json", *self.patterns) for path in out.glob(pattern)]:
                path.unlink()

    def _choose(self) -> Path:
        if self.args.out is None:
            return _numbered_folder(self.args.script, newest=False)
        out = _writable(self.args.out)
        if any((out / name).exists() for name in _RUN_FILES):
            raise UserError(f"{out} already holds a run. Choose another --out.")
        _refuse_to_overwrite(out, self.patterns)
        return out


def run_folder(args: Args) -> Path:
    """A trainer's folder. It holds a run only if --resume is set."""
    if args.out is None:
        return _numbered_folder(f"{args.script}-{Path(args.dataset).resolve().stem}", newest=args.resume)
    out = _writable(args.out)
    trained = any((out / name).exists() for name in ("log.jsonl", "checkpoint.pt", "results.json"))
    if trained and not args.resume:
        raise UserError(f"{out} already holds a run. Pass --resume to go on with it, or choose another --out.")
    if not trained and script_of(out) != args.script:  # its own start that saved nothing may be replaced
        _refuse_to_overwrite(out, ("config.json", *_TRAINERS_WRITE))
    return out


def _numbered_folder(stem: str, newest: bool) -> Path:
    """runs/STEM-N, with the next N or the newest."""
    endings = [path.name[len(stem) + 1 :] for path in Path("runs").glob("*") if path.name.startswith(f"{stem}-")]
    last = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
    return Path("runs", f"{stem}-{last if newest and last else last + 1}")


def _writable(folder: str) -> Path:
    out = Path(folder).expanduser()
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"--out must be a folder to write in, and {nearest} is a file or is read-only.")
    return out


def _refuse_to_overwrite(out: Path, patterns: Iterable[str]) -> None:
    if found := sorted(path.name for pattern in patterns for path in out.glob(pattern)):
        raise UserError(f"{out} already holds {listing(found)}, which this would overwrite. Choose another --out.")


def make_folder(choose: Callable[[], Path]) -> Path:
    while True:
        out = choose()
        try:
            out.mkdir(parents=True)
            return out
        except FileExistsError:
            if choose() == out:  # otherwise, another process took that number a moment ago
                return out


def stored_settings(args: Args, out: Path) -> dict[str, Any]:
    """The flags as JSON has them, with the folder that was chosen."""
    return json.loads(json.dumps(vars(args) | {"out": str(out)}))


def write_config(out: Path, args: Args, notes: Notes, **more: Any) -> None:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    read = {"datasets": notes.datasets, "notices": notes.notices}
    config = {"format": FORMAT, "settings": stored_settings(args, out), "read": read, "versions": versions, **more}
    write_json(out / "config.json", config)


def write_split(out: Path, datasets: Mapping[str, Mapping[str, Split]]) -> None:
    """split.csv: the split of each file of each data set. Arrays have no files, and their splits never move."""
    parts = [(name, part, split) for name, splits in datasets.items() for part, split in splits.items() if split.files]
    if parts:
        rows = ([plain_path(file), part, plain_path(name)] for name, part, split in parts for file in split.names())
        write_csv(out / "split.csv", ["file", "split", "dataset"], rows)

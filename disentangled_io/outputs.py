"""Choosing, locking and claiming the folder that a run or an evaluation writes to."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout

from disentangled_io.base import _READ, FORMAT, Args, UserError, listing, on_main
from disentangled_io.checkpoints import read_weights
from disentangled_io.files import _plain_path, _script_of, _write_csv, write_json
from disentangled_io.splits import Split

RUN_FILES = ("config.json", "log.jsonl", "checkpoint.pt", "results.json")
_TRAINERS_WRITE = (  # besides those
    *("split.csv", "curves.png", "neighbours.png", "partitions.csv", "partition_*.png"),
    *("reconstructions.png", "samples.png", "traversals.png", "transfer_*.png", "tsne.png"),
)
# Settings that a resumed run may change. The data are compared by content, so they may move.
FREE_SETTINGS = {
    *("out", "resume", "epochs", "device", "precision", "compile", "workers", "tensorboard", "eval_every"),
    *("dataset", "label_table", "data_dir", "cache_gb", "preset", "sync_batchnorm"),
}
_CLAIM: dict[str, Any] = {"out": None, "outputs": ()}  # this evaluation's folder, and what `check_out` found it free of
_LOCKS: dict[Path, BaseFileLock] = {}  # on the run folders that this process writes to


def check_out(args: Args, *outputs: str) -> None:
    """Refuse an evaluation's --out now, rather than after its long part. `outputs` are globs of what it writes."""
    on_main(lambda: _evaluation_folder(args, *outputs))
    _CLAIM.update(out=None, outputs=outputs)


def claim_out(args: Args) -> Path:
    """Make an evaluation's output folder, and record the settings in it."""
    out = _CLAIM["out"] = _make_folder(args, _evaluation_folder)
    _write_config(out, args)
    return out


def _give_up_claim() -> None:
    """An evaluation that fails before its results.json takes back what it wrote, so that it can be run again."""
    out = _CLAIM["out"]
    if out and not (out / "results.json").exists():
        for path in [path for pattern in ("config.json", *_CLAIM["outputs"]) for path in out.glob(pattern)]:
            path.unlink()


def _run_folder(args: Args) -> Path:
    """A trainer's folder. It holds a run only if --resume is set."""
    if args.out is None:
        return _numbered_folder(f"{args.script}-{Path(args.dataset).resolve().stem}", newest=args.resume)
    out = _writable(args.out)
    trained = any((out / name).exists() for name in ("log.jsonl", "checkpoint.pt", "results.json"))
    if trained and not args.resume:
        raise UserError(f"{out} already holds a run. Pass --resume to go on with it, or choose another --out.")
    if not trained and _script_of(out) != args.script:  # its own start that saved nothing may be replaced
        _refuse_to_overwrite(out, ("config.json", *_TRAINERS_WRITE))
    return out


def _evaluation_folder(args: Args, *outputs: str) -> Path:
    if args.out is None:
        return _numbered_folder(args.script, newest=False)
    out = _writable(args.out)
    if any((out / name).exists() for name in RUN_FILES):
        raise UserError(f"{out} already holds a run. Choose another --out.")
    _refuse_to_overwrite(out, outputs)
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


def _make_folder(args: Args, choose: Callable[[Args], Path]) -> Path:
    while True:
        out = choose(args)
        try:
            out.mkdir(parents=True)
            return out
        except FileExistsError:
            if choose(args) == out:  # otherwise, another process took that number a moment ago
                return out


def _lock_run(out: Path) -> None:
    """The operating system holds the lock, and lets go of it when the process ends, however that happens."""
    lock = _LOCKS.setdefault(out.resolve(), FileLock(out / "run.lock", blocking=False))
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing to {out}. Wait for it to end, or choose another --out.") from None


def _unlock_runs(*folders: Path) -> None:
    """Let go of these run folders, or by default of all."""
    for folder in folders or list(_LOCKS):
        if lock := _LOCKS.pop(folder.resolve(), None):
            lock.release(force=True)


def _write_config(out: Path, args: Args, **more: Any) -> None:
    args.out = str(out)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    config = {"format": FORMAT, "settings": vars(args), "read": _READ, "versions": versions, **more}
    write_json(out / "config.json", config)


def write_split(out: Path, datasets: Mapping[str, Mapping[str, Split]]) -> None:
    """split.csv: the split of each file of each data set. Arrays have no files, and their splits never move."""
    parts = [(name, part, split) for name, splits in datasets.items() for part, split in splits.items() if split.files]
    if parts:
        rows = ([_plain_path(file), part, _plain_path(name)] for name, part, split in parts for file in split.names())
        _write_csv(out / "split.csv", ["file", "split", "dataset"], rows)


def _resumed_checkpoint(args: Args) -> Path | None:
    path = _run_folder(args) / "checkpoint.pt" if args.resume else None
    return path if path and path.exists() else None


def _resumed_settings(args: Args) -> dict[str, Any]:
    path = _resumed_checkpoint(args)
    return read_weights(path).get("settings", {}) if path else {}


def _flag(name: str) -> str:
    return "--" + {"init_from": "init", "label_table": "labels", "own_augment": "augment"}.get(name, name).replace(
        "_", "-"
    )

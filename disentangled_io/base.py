"""What every other file here needs: the error for users, ranks, printing, atomic files and the cache."""

from __future__ import annotations

import argparse
import csv
import hashlib
import importlib
import io
import itertools
import json
import os
import random
import shutil
import sys
import tarfile
import threading
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from tqdm import tqdm

Args = argparse.Namespace
Argv = Sequence[str] | Mapping[str, Any] | None  # a command's words, `fit`'s keywords, or None for sys.argv
T = TypeVar("T")
FORMAT = 7  # of checkpoint.pt and the files beside it
STALE = 24 * 3600  # seconds without a write, after which a partial file is taken to be that of a dead job


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def optional(module: str) -> Any:
    """Import a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).split(".")[0].replace("torch", "tensorboard")
        raise UserError(f"this needs the package {package}: pip install {package}") from None


# ---- Ranks, random numbers and printing ------------------------------------------------------------------------------


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_main(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and hand its result or its UserError to every rank."""
    if world_size() == 1:
        return function()
    box: list[Any] = [None]
    if rank() == 0:
        try:
            box[0] = function()
        except UserError as error:
            box[0] = error
    dist.broadcast_object_list(box)
    if isinstance(box[0], UserError):
        raise box[0]
    return box[0]


@contextmanager
def kept_random_state(device: torch.device | str | None = None) -> Iterator[None]:
    """Whatever is drawn or seeded inside, the run's random numbers go on afterwards as if it had not been.

    That holds for the CPU and for `device`, or without one for every GPU too, since torch.manual_seed seeds them all.
    """
    python, numpy = random.getstate(), np.random.get_state()
    gpus: list[Any] = [device] if device and torch.device(device).type == "cuda" else []
    if device is None:
        gpus = list(range(torch.cuda.device_count() if torch.cuda.is_available() else torch.mps.device_count()))
    try:
        with torch.random.fork_rng(gpus, device_type="mps" if gpus and torch.backends.mps.is_available() else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


@dataclass
class Notes:
    """What a run or an evaluation made of its input. config.json keeps it under "read"."""

    datasets: dict[str, Any] = field(default_factory=dict)  # each one's splits, classes and pixels
    notices: list[str] = field(default_factory=list)
    quiet: bool = False  # for a reading that another one repeats

    def add(self, notice: str) -> None:
        """Say, once, what was assumed or left out."""
        if notice not in self.notices:
            self.notices.append(notice)
            if not self.quiet:
                say(notice)


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    """A progress bar, on rank 0 and only in a terminal."""
    return tqdm(items, desc=label, disable=True if rank() else None, dynamic_ncols=True, leave=False, **options)


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Rows as aligned text, with floats to four places."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listing(names: Sequence[Any], most: int = 10) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


# ---- Files -----------------------------------------------------------------------------------------------------------


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name beside `path` for what will take its place. Whatever still has that name afterwards is removed."""
    for other in path.parent.glob(".*.partial"):
        with suppress(OSError):  # its job has just finished with it
            written = max(part.stat().st_mtime for part in (other, *other.rglob("*")))
            if time.time() - written > STALE:  # no lock can tell, since it may be local to another node
                _remove(other)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file to write that takes the place of `path` only once it is whole and on the disk."""
    with scratch_for(path) as partial:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(itertools.chain([header], rows))
    write_text(path, text.getvalue())


def no_formula(name: str) -> str:
    """A name, spelled so that no spreadsheet runs it. A relative path still leads to the same file."""
    return f"./{name}" if name[0] in "=+-@\t\r" else name


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn a parser's complaints about `path` into a UserError that names it."""
    damage = (OSError, EOFError, ValueError, LookupError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror or error}.") from None
    except Exception as error:
        if getattr(error, "errno", None) or not (isinstance(error, damage) or type(error).__name__ == "MatReadError"):
            raise
        cause = str(error).strip().split("\n")[0][:200]
        raise UserError(f"{path} is truncated, damaged or in another format ({cause}). Get a fresh copy.") from None


def resolved(path: Path | str) -> Path:
    return Path(path).expanduser().resolve()


def script_of(folder: Path | str) -> str | None:
    """The script that wrote to `folder`, if one of ours did."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(Path(folder, "config.json").read_bytes())["settings"]["script"]
    return None


def fingerprint(paths: Iterable[Path | bytes], *extra: Any) -> str:
    """A key that changes when any of the files is added, removed, renamed or rewritten. Bytes are absolute paths."""
    digest = hashlib.sha256(repr(extra).encode())
    for path in paths:
        digest.update(path if isinstance(path, bytes) else os.fsencode(os.path.abspath(path)))
        try:
            stat = os.stat(path)
        except OSError:  # a dangling link is reported when it is read
            continue
        digest.update(f":{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}\0".encode())
    return digest.hexdigest()[:24]


def file_checksum(path: Path, algorithm: str = "md5") -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def content_key(paths: Iterable[Path], *extra: Any) -> str:
    """A key that stays the same when the files are copied elsewhere, as jobs on a cluster do with published data."""
    paths = list(paths)
    checksums = cached_json(fingerprint(paths, "checksums"), lambda: [file_checksum(path) for path in paths])
    return fingerprint([], checksums, *extra)


# ---- Locks and the cache ---------------------------------------------------------------------------------------------


def _flock(file: IO[bytes], shared: bool = False, wait: bool = False) -> bool:
    """Lock an open file. It is False where locking fails, as it does on some Lustre, Cray and NFS mounts.

    filelock would leave a marker there that another node never clears, or wait for ever.
    """
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Whether the lock is held. If another process has it, wait or raise BlockingIOError. A dead process has none."""
    with ExitStack() as stack:

        def lock(wait: bool) -> bool:
            if os.name == "nt":
                return bool(stack.enter_context(FileLock(path, blocking=wait)))
            return _flock(stack.enter_context(open(path, "ab")), wait=wait)

        try:
            held = lock(wait=False)
        except (BlockingIOError, Timeout):
            if not wait:
                raise BlockingIOError(path) from None
            line = f"Waiting for another process, which has locked {path}"
            timer = threading.Timer(1, print, [line], {"flush": True})  # ranks often wait a moment for each other
            timer.start()
            try:
                held = lock(wait=True)
            finally:
                timer.cancel()
        yield held


@contextmanager
def cache_entry(name: str) -> Iterator[Path]:
    """A path in the cache, locked: of several processes that want it, one fills it and the others wait."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("IPIRM_CACHE") or Path(home) / "ipirm")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / f"{name}.lock", wait=True))
        except OSError as error:
            raise UserError(f"cannot write the cache in {folder} ({error}). Set IPIRM_CACHE to a folder.") from None
        yield folder / name


def cached(key: str, build: Callable[[Path], Any] | None) -> Path:
    """A folder of the cache, which `build` fills if it is absent or damaged. Without `build`, it may not exist."""
    with cache_entry(key) as entry:
        if _is_intact(entry):
            return entry
        _remove(entry)
        if build:
            with scratch_for(entry) as scratch:
                scratch.mkdir()
                build(scratch)
                (scratch / ".seal").write_bytes(_seal(scratch))
                if not entry.exists():  # where there are no locks, another process may have been quicker
                    scratch.rename(entry)
        return entry


def _seal(folder: Path) -> bytes:
    """A hash of the sizes and times of an entry's files. Reading all their bytes would cost what the cache saves."""
    stats = [path.stat() for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
    return hashlib.sha256(repr([(stat.st_size, stat.st_mtime_ns) for stat in stats]).encode()).digest()


def _is_intact(entry: Path) -> bool:
    return (entry / ".seal").is_file() and (entry / ".seal").read_bytes() == _seal(entry)


def cached_json(key: str, compute: Callable[[], Any] | None = None) -> Any:
    """What the cache holds under `key`. If it holds nothing, that is what `compute` gives, or without that None."""
    build = None if compute is None else lambda entry: write_json(entry / "value.json", compute())
    path = cached(key, build) / "value.json"
    return json.loads(path.read_text()) if path.exists() else None


def cached_images(key: str, blocks: Callable[[Path], Iterable[np.ndarray]]) -> np.memmap:
    """The uint8 images that `blocks(entry)` yields, written once and memory-mapped. It may write files to `entry`.

    An entry whose key is SETTINGS-FILES replaces those of the same SETTINGS that no job is using.
    """

    def build(entry: Path) -> None:
        shape = [0]
        with atomic(entry / "images.uint8") as file:
            for block in blocks(entry):
                file.write(np.ascontiguousarray(block, np.uint8).tobytes())
                shape = [shape[0] + len(block), *block.shape[1:]]
        write_json(entry / "shape.json", shape)
        for old in entry.parent.glob(f"{key.partition('-')[0]}-*/images.uint8"):
            with suppress(OSError):  # it is in use
                with open(old, "r+b") as other:
                    unused = os.name == "nt" or _flock(other)
                if unused:
                    old.unlink()
                    _remove(old.parent)

    entry = cached(key, build)
    with open(entry / "images.uint8", "rb") as file:
        if os.name != "nt":  # Windows itself keeps a mapped file from being removed
            _flock(file, shared=True, wait=True)  # the lock lasts as long as the mapping does
        return np.memmap(file, np.uint8, "r", shape=tuple(json.loads((entry / "shape.json").read_text())))

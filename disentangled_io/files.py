"""Atomic writes, and the cache."""

from __future__ import annotations

import csv
import errno
import hashlib
import io
import itertools
import json
import os
import shutil
import tarfile
import threading
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from disentangled_io.base import UserError


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file to write that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")  # its own, in case there are no locks
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(itertools.chain([header], rows))
    write_text(path, text.getvalue())


def plain_path(name: str) -> str:
    """The same relative path, spelled so that no spreadsheet takes it for a formula."""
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


def fingerprint(paths: Iterable[Path | str], *extra: Any) -> str:
    """A key that changes when any of the files is added, removed, renamed or rewritten."""
    digest = hashlib.sha256(repr(extra).encode())
    for path in paths:
        digest.update(os.fsencode(os.path.abspath(path)))
        with suppress(OSError):  # a dangling link is reported when it is read
            stat = os.stat(path)
            digest.update(f":{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}\0".encode())
    return digest.hexdigest()[:24]


def checksum64(digest: Any) -> int:
    """64 bits of a hashlib hash. Between a million images and another, one run in 18 million has a false match."""
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def file_checksum(path: Path, algorithm: str = "md5") -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def content_key(paths: Iterable[Path], *extra: Any) -> str:
    """A key that stays the same when the files are copied elsewhere, as jobs on a cluster do with published data."""
    paths = list(paths)
    checksums = cached_json(fingerprint(paths, "checksums"), lambda: [file_checksum(path) for path in paths])
    return fingerprint([], checksums, *extra)


def _flock(file: IO[bytes], shared: bool = False, wait: bool = False) -> bool:
    """Lock an open file. It is False where there are no locks, as on some Lustre and NFS mounts.

    filelock would leave a marker there that another node never clears, or wait for ever.
    """
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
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
            alone = stack.enter_context(locked(folder / f"{name}.lock", wait=True))
        except OSError as error:
            raise UserError(f"cannot write the cache in {folder} ({error}). Set IPIRM_CACHE to a folder.") from None
        for leftover in folder.glob(f".{name}.*.partial") if alone and not (folder / name).exists() else ():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()  # of a job that was killed
        yield folder / name


def cached_json(key: str, compute: Callable[[], Any] | None = None) -> Any:
    """What the cache holds under `key`. If it holds nothing, that is what `compute` gives, or without that None."""
    with cache_entry(f"{key}.json") as path:
        if compute and not path.exists():
            write_json(path, compute())
        return json.loads(path.read_text()) if path.exists() else None


def cached_images(key: str, blocks: Callable[[], Iterable[np.ndarray]], rebuild: bool = False) -> np.ndarray:
    """The uint8 images that `blocks()` yields, written to the cache once and memory-mapped.

    An entry whose key is SETTINGS-FILES replaces those of the same SETTINGS that no job is using.
    """
    with cache_entry(f"{key}.uint8") as path:
        record = path.with_suffix(".shape")
        if not rebuild:
            with suppress(OSError, ValueError):  # absent or cut short: build it
                return _mapped(path, json.loads(record.read_text()))
        shape = [0]
        with atomic(path) as file:
            for block in blocks():
                file.write(np.ascontiguousarray(block, np.uint8).tobytes())
                shape = [shape[0] + len(block), *block.shape[1:]]
            write_json(record, shape)
        images = _mapped(path, shape)
        for old in path.parent.glob(f"{key.partition('-')[0]}-*.uint8"):
            with suppress(OSError):  # it is in use
                with open(old, "r+b") as other:
                    unused = old != path and (os.name == "nt" or _flock(other))
                if unused:
                    old.unlink()
        return images


def _mapped(path: Path, shape: Sequence[int]) -> np.ndarray:
    with open(path, "rb") as file:
        if os.name != "nt":  # Windows itself keeps a mapped file from being removed
            _flock(file, shared=True, wait=True)  # the lock lasts as long as the mapping does
        return np.memmap(file, np.uint8, "r", shape=tuple(shape))


def script_of(folder: Path | str) -> str | None:
    """The script that wrote to `folder`, if one of ours did."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(Path(folder, "config.json").read_bytes())["settings"]["script"]
    return None

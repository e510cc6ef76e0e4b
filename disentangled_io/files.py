"""Atomic writes, and the cache."""

from __future__ import annotations

import csv
import hashlib
import io
import itertools
import json
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from disentangled_io.base import UserError


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file to write that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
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


@contextmanager
def cache_entry(name: str) -> Iterator[Path]:
    """A path in the cache, locked: of several processes that want it, one fills it and the others wait."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("IPIRM_CACHE") or Path(home) / "ipirm")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{name}.lock"))
        except OSError as error:
            raise UserError(f"cannot write the cache in {folder} ({error}). Set IPIRM_CACHE to a folder.") from None
        yield folder / name


def cached_json(key: str, compute: Callable[[], Any] | None = None) -> Any:
    """What the cache holds under `key`. If it holds nothing, that is what `compute` gives, or without that None."""
    with cache_entry(f"{key}.json") as path:
        if compute and not path.exists():
            write_json(path, compute())
        return json.loads(path.read_text()) if path.exists() else None


def cached_images(key: str, blocks: Callable[[], Iterable[np.ndarray]], rebuild: bool = False) -> np.ndarray:
    """The uint8 images that `blocks()` yields, written to the cache once and memory-mapped."""
    with cache_entry(f"{key}.uint8") as path:
        record = path.with_suffix(".shape")
        if rebuild:
            record.unlink(missing_ok=True)
        with suppress(OSError, ValueError):  # absent or cut short: build it
            return np.memmap(path, np.uint8, "r", shape=tuple(json.loads(record.read_text())))
        shape = [0]
        with atomic(path) as file:
            for block in blocks():
                file.write(np.ascontiguousarray(block, np.uint8).tobytes())
                shape = [shape[0] + len(block), *block.shape[1:]]
            write_json(record, shape)
        return np.memmap(path, np.uint8, "r", shape=tuple(shape))


def script_of(folder: Path | str) -> str | None:
    """The script that wrote to `folder`, if one of ours did."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(Path(folder, "config.json").read_bytes())["settings"]["script"]
    return None

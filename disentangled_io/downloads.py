"""Finding a published file under --data-dir, or fetching and unpacking it."""

from __future__ import annotations

import errno
import http.client
import os
import socket
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from disentangled_io.base import UserError, cache_entry, cached, content_key, file_checksum, reading, scratch_for

STALLED = 60  # seconds without a byte, after which a download is given up


@contextmanager
def with_timeout() -> Iterator[None]:
    """torch's and torchvision's downloads take no timeout of their own."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALLED)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def download(url: str, checksum: str, folder: Path) -> Path:
    """Fetch `url` into `folder`, or into the cache if that is read-only. `checksum` is an MD5 or a SHA-256."""
    name = url.rsplit("/", 1)[-1]

    def fetch(path: Path) -> None:
        print(f"Downloading {url}", flush=True)  # on whichever rank got here first
        try:
            with with_timeout():
                torch.hub.download_url_to_file(url, str(path))
            if file_checksum(path, "md5" if len(checksum) == 32 else "sha256") != checksum:
                raise OSError("it broke off, or has the wrong checksum")
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            by_hand = f"Download {url} yourself and put it in {folder}, or set --data-dir."
            raise UserError(f"{name} is not in {folder}, and the download failed ({error}). {by_hand}") from None

    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not ((folder / name).exists() or (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222)):
        return cached(checksum, lambda entry: fetch(entry / name)) / name
    with cache_entry(name), scratch_for(folder / name) as unchecked:  # where no reader meets it
        if not (folder / name).exists():
            fetch(unchecked)
            unchecked.replace(folder / name)
    return folder / name


def unpack(archive: Path) -> Path:
    """Unpack a tar archive into the cache, once. A tar inside it becomes a folder, as ImageNet's classes need."""

    def extract(tar: tarfile.TarFile, target: Path) -> None:
        for member in tar:
            if member.name.endswith(".tar") and member.isfile():
                with tarfile.open(fileobj=tar.extractfile(member)) as inner:
                    extract(inner, target / Path(member.name).stem)
            elif member.isfile():
                tar.extract(member, target, filter="data")

    def build(folder: Path) -> None:
        print(f"Unpacking {archive}", flush=True)
        with reading(archive), tarfile.open(archive) as tar:
            extract(tar, folder)

    return cached(content_key([archive]), build)


def locate(data_dir: str, name: str, places: Sequence[str], url: str = "", checksum: str = "") -> Path:
    """Find the file `name` (a glob) in one of `places` under --data-dir, in the archive at `url`, or at `url`."""
    root = Path(data_dir).expanduser()

    def search(base: Path, pattern: str) -> Path | None:
        return next((path for place in (*places, "") for path in sorted((base / place).glob(pattern))), None)

    if found := search(root, name):
        return found
    if not url:
        raise UserError(f"{name} is missing. Put it in {root / places[0]}, or set --data-dir.")
    source = search(root, url.rsplit("/", 1)[-1]) or download(url, checksum, root)
    if not source.name.endswith(".tar.gz"):
        return source
    if found := search(unpack(source), name):
        return found
    raise UserError(f"{source} holds no {name}. Get a fresh copy from {url}.")

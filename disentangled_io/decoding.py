"""Many image files: decoding them once into the cache, at one size and one white point."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from disentangled_io.base import FORMAT, Args, Notes, UserError, bar, listing
from disentangled_io.files import atomic, cache_entry, cached_images, cached_json, checksum64, fingerprint
from disentangled_io.images import Files, Framing, ImageFiles, White, is_mask, open_upright, to_rgb, why_unreadable
from disentangled_io.reader import Reader
from disentangled_io.splits import Split


def stored_size(paths: Sequence[str], reader: Reader) -> int:
    """The side at which to keep images: the input's with room to crop, or their own if they are smaller."""
    usual = usual_size(paths, reader)
    asked = max(reader.image_size or 0, reader.eval_size or 0)
    if usual >= asked:
        return usual
    return max(usual, min(asked, _survey(paths, fingerprint(paths))["largest"]))  # a few large ones keep their pixels


def usual_size(paths: Sequence[str], reader: Reader) -> int:
    """`stored_size` for the median image."""
    sides = []
    for path in paths[:: max(1, len(paths) // 64)]:
        with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            sides.append(min(image.size))
    size = max(reader.image_size or 64, reader.eval_size or 0)
    with_room = max(size, min(2 * size, 256)) if reader.cropped else size
    return min(int(np.median(sides or [size])), with_room)


def _survey(paths: Sequence[str], key: str) -> dict[str, Any]:
    """The largest short side of all the files, and the highest value in each deep mode."""

    def look() -> dict[str, Any]:
        largest = 0
        peaks: dict[str, float] = {}
        for path in bar(paths, "looking at the files"):
            try:
                with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
                    largest, kind = max(largest, min(file.size)), file.mode[0]
                    peak = float(np.asarray(open_upright(path)[0]).max()) if kind in "IF" else math.nan
            except Exception as error:
                why_unreadable(error)  # decoding reports it
                continue
            if math.isfinite(peak):
                peaks[kind] = max(peaks.get(kind, 0.0), peak)
        return {"largest": largest, "peaks": peaks}

    return cached_json(f"{key}-survey", look)


def _white_point(peak: float) -> float:
    """The top of the usual range that `peak` fills a fair part of, or else `peak` itself."""
    usual = [top for top in (255, 1023, 4095, 16383, 65535) if top / 4 < peak <= top]
    return 1 if peak <= 1 else min(usual, default=peak)


def load_files(paths: Sequence[str], factors: Mapping[str, Any], size: int, reader: Reader) -> Split:
    """Decode every file once, to name the unreadable ones. Keep the pixels in the cache if they fit --cache-gb."""
    framing = reader.framing
    paths = [os.path.abspath(path) for path in paths]
    store, files = _decode_files(
        paths, size if framing is None else reader.image_size or size, Framing(**framing or {}), reader
    )
    split, bad = replace(Split.of(store, factors), files=files), files.faults
    named = listing([f"{path} ({why})" for path, why in sorted(bad.items())], 20)
    if bad and not reader.skip_bad_images:
        raise UserError(f"{len(bad)} unreadable image(s): {named}. Remove them, or pass --skip-bad-images.")
    for remark in files.remarks:
        reader.notes.add(remark)
    if not bad:
        return split
    reader.notes.add(f"Skipping {len(bad)} unreadable image(s): {named}")
    return split.take(np.array([path not in bad for path in paths]))


def uncropped(split: Split, args: Args) -> Split:
    """The same rows, for `Augment` to crop from. A store holds centre squares, and a crop should reach all of a photo.

    Here each photo is whole, squashed to a square. Its batches carry its true shape, so crops come out undistorted.
    """
    files = split.files
    if files is None or not args.whole_crops or (files.aspects == 1).all():
        return split
    elongation = np.median(np.maximum(files.aspects, 1 / files.aspects))
    side = round(split.store.shape[1] * math.sqrt(min(elongation, 4)))  # as many pixels as a typical whole photo has
    reader = Reader(files.root, Notes(), white=files.white, cache_gb=args.cache_gb, workers=args.workers)
    store, whole = _decode_files([os.fsdecode(path) for path in files.paths], side, Framing(squash=True), reader)
    return Split(store, split.rows, split.factors, files=replace(whole, root=files.root, squashed=True))


def _decode_files(
    paths: Sequence[str], size: int, framing: Framing, reader: Reader
) -> tuple[np.ndarray | ImageFiles, Files]:
    """The images of absolute `paths`, and what decoding them showed. Both are cached."""
    files_key = fingerprint(paths)
    peaks = _survey(paths, files_key)["peaks"]
    white = {kind: (reader.white or {}).get(kind) or _white_point(peak) for kind, peak in peaks.items()}
    key = fingerprint([], files_key, size, tuple(framing), white, FORMAT)
    streamed = len(paths) * size * size * 3 > reader.cache_gb * 1e9

    with cache_entry(f"{key}.npz") as report:
        blocks = functools.partial(_decode_all, paths, size, framing, white, reader.workers, report)
        if not report.exists():
            report.with_suffix(".shape").unlink(missing_ok=True)  # so that pixels without a report are made again
            for _ in blocks() if streamed else ():
                pass
        store = ImageFiles(paths, size, framing, white) if streamed else cached_images(key, blocks)
        with np.load(report, allow_pickle=False) as found:
            aspects, checksums, (faults, oddities) = found["aspects"], found["checksums"], json.loads(found["notes"][0])

    remarks = [f"{len(names)} file(s) {oddity}: {listing(names, 3)}." for oddity, names in oddities.items()]
    for kind, peak in peaks.items():
        deep = "float" if kind == "F" else "16- and 32-bit"
        remarks.append(f"The {deep} files reach {peak:g}. White is {white[kind]:g} in all of them; see --white-point.")
    root = os.path.dirname(os.path.commonprefix([min(paths, default=""), max(paths, default="")]))
    return store, Files(
        root, np.array([os.fsencode(path) for path in paths]), aspects, checksums, faults, remarks, white
    )


def _decode_all(
    paths: Sequence[str], size: int, framing: Framing, white: White, workers: int, report: Path
) -> Iterator[np.ndarray]:
    """Yield the images in blocks, with black for an unreadable one. Last, write what was seen to `report`."""
    aspects, checksums = np.ones(len(paths), np.float32), np.zeros(len(paths), np.int64)
    faults: dict[str, str] = {}
    oddities: dict[str, list[str]] = defaultdict(list)

    def decode(rows: range) -> np.ndarray:
        pixels = np.zeros((len(rows), size, size, 3), np.uint8)
        for i, row in enumerate(rows):
            try:
                image, more_frames = open_upright(paths[row])
                pixels[i] = framing(to_rgb(image, white), size)
                aspects[row], checksums[row] = image.width / image.height, checksum64(Path(paths[row]).read_bytes())
            except Exception as error:  # decoders raise many kinds
                faults[paths[row]] = why_unreadable(error)
                continue
            if more_frames:
                oddities["have several frames, of which only the first is read"].append(paths[row])
            if image.mode == "RGBA" and not is_mask(np.asarray(image)[..., 3], 255):
                oddities["have a fourth band that is no plain mask, yet is taken as transparency"].append(paths[row])
        return pixels

    with ThreadPoolExecutor(max(1, workers)) as pool, warnings.catch_warnings(action="ignore"):
        for start in bar(range(0, len(paths), 512), "reading images"):
            rows = range(start, min(start + 512, len(paths)))
            yield from pool.map(decode, [rows[i : i + 32] for i in range(0, len(rows), 32)])
    notes = json.dumps([faults, {oddity: sorted(names) for oddity, names in oddities.items()}])
    with atomic(report) as file:
        np.savez(file, aspects=aspects, checksums=checksums, notes=[notes])

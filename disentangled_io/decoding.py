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

from disentangled_io.base import FORMAT, Args, UserError, bar, listing, notice
from disentangled_io.files import _cached_json, _checksum64, atomic, cache_entry, cached_images, fingerprint
from disentangled_io.images import ImageFiles, _fault, _Files, _Framing, _is_mask, _open_upright, _to_rgb, _White
from disentangled_io.splits import Split


def stored_size(paths: Sequence[str], args: Args) -> int:
    """The side at which to keep images: the input's with room to crop, or their own if they are smaller."""
    usual = _usual_size(paths, args)
    asked = max(args.image_size or 0, vars(args).get("eval_size") or 0)
    if usual >= asked:
        return usual
    return max(usual, min(asked, _survey(paths, fingerprint(paths))["largest"]))  # a few large ones keep their pixels


def _usual_size(paths: Sequence[str], args: Args) -> int:
    """`stored_size` for the median image."""
    sides = []
    for path in paths[:: max(1, len(paths) // 64)]:
        with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            sides.append(min(image.size))
    size = max(args.image_size or 64, vars(args).get("eval_size") or 0)
    cropped = vars(args).get("crop_area") or vars(args).get("own_augment")
    with_room = max(size, min(2 * size, 256)) if cropped else size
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
                    peak = float(np.asarray(_open_upright(path)[0]).max()) if kind in "IF" else math.nan
            except Exception as error:
                _fault(error)  # decoding reports it
                continue
            if math.isfinite(peak):
                peaks[kind] = max(peaks.get(kind, 0.0), peak)
        return {"largest": largest, "peaks": peaks}

    return _cached_json(f"{key}-survey", look)


def _white_point(peak: float) -> float:
    """The top of the usual range that `peak` fills a fair part of, or else `peak` itself."""
    usual = [top for top in (255, 1023, 4095, 16383, 65535) if top / 4 < peak <= top]
    return 1 if peak <= 1 else min(usual, default=peak)


def load_files(paths: Sequence[str], factors: Mapping[str, Any], size: int, args: Args) -> Split:
    """Decode every file once, to name the unreadable ones. Keep the pixels in the cache if they fit --cache-gb."""
    framing = vars(args).get("framing")
    paths = [os.path.abspath(path) for path in paths]
    store, files = _decode_files(paths, args.image_size if framing else size, _Framing(**framing or {}), args)
    split, bad = replace(Split.of(store, factors), files=files), files.faults
    named = listing([f"{path} ({why})" for path, why in sorted(bad.items())], 20)
    if bad and not args.skip_bad_images:
        raise UserError(f"{len(bad)} unreadable image(s): {named}. Remove them, or pass --skip-bad-images.")
    for remark in files.remarks:
        notice(remark)
    if not bad:
        return split
    notice(f"Skipping {len(bad)} unreadable image(s): {named}")
    return split.take(np.array([path not in bad for path in paths]))


def _decode_files(
    paths: Sequence[str], size: int, framing: _Framing, args: Args
) -> tuple[np.ndarray | ImageFiles, _Files]:
    """The images of absolute `paths`, and what decoding them showed. Both are cached."""
    files_key = fingerprint(paths)
    peaks = _survey(paths, files_key)["peaks"]
    given, trained_with = vars(args).get("white_point"), vars(args).get("white") or {}
    white = {kind: given or trained_with.get(kind) or _white_point(peak) for kind, peak in peaks.items()}
    key = fingerprint([], files_key, size, tuple(framing), white, FORMAT)
    streamed = len(paths) * size * size * 3 > args.cache_gb * 1e9

    with cache_entry(f"{key}.npz") as report:
        blocks = functools.partial(_decode_all, paths, size, framing, white, args.workers, report)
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
    return store, _Files(
        root, np.array([os.fsencode(path) for path in paths]), aspects, checksums, faults, remarks, white
    )


def _decode_all(
    paths: Sequence[str], size: int, framing: _Framing, white: _White, workers: int, report: Path
) -> Iterator[np.ndarray]:
    """Yield the images in blocks, with black for an unreadable one. Last, write what was seen to `report`."""
    aspects, checksums = np.ones(len(paths), np.float32), np.zeros(len(paths), np.int64)
    faults: dict[str, str] = {}
    oddities: dict[str, list[str]] = defaultdict(list)

    def decode(rows: range) -> np.ndarray:
        pixels = np.zeros((len(rows), size, size, 3), np.uint8)
        for i, row in enumerate(rows):
            try:
                image, more_frames = _open_upright(paths[row])
                pixels[i] = framing(_to_rgb(image, white), size)
                aspects[row], checksums[row] = image.width / image.height, _checksum64(Path(paths[row]).read_bytes())
            except Exception as error:  # decoders raise many kinds
                faults[paths[row]] = _fault(error)
                continue
            if more_frames:
                oddities["have several frames, of which only the first is read"].append(paths[row])
            if image.mode == "RGBA" and not _is_mask(np.asarray(image)[..., 3], 255):
                oddities["have a fourth band that is no plain mask, yet is taken as transparency"].append(paths[row])
        return pixels

    with ThreadPoolExecutor(max(1, workers)) as pool, warnings.catch_warnings(action="ignore"):
        for start in bar(range(0, len(paths), 512), "reading images"):
            rows = range(start, min(start + 512, len(paths)))
            yield from pool.map(decode, [rows[i : i + 32] for i in range(0, len(rows), 32)])
    notes = json.dumps([faults, {oddity: sorted(names) for oddity, names in oddities.items()}])
    with atomic(report) as file:
        np.savez(file, aspects=aspects, checksums=checksums, notes=[notes])

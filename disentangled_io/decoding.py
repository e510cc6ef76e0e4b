"""Many image files: decoding each once into the cache, at one white point."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from disentangled_io.base import FORMAT, Args, Notes, UserError, bar, listing
from disentangled_io.files import atomic, cache_entry, cached_images, cached_json, fingerprint
from disentangled_io.images import (
    Files,
    Framing,
    ImageFiles,
    White,
    is_mask,
    open_upright,
    pixel_checksum,
    to_rgb,
    why_unreadable,
)
from disentangled_io.reader import Reader
from disentangled_io.splits import Split

_Frame = tuple[int, Framing]  # the side of a store, and how a photo is fitted to it
_BLANK = "would be read as blank"


def load_files(paths: Sequence[str], factors: Mapping[str, Any], reader: Reader, size: int | None = None) -> Split:
    """Decode every file once, to name the unreadable ones. Keep the pixels in the cache if they fit --cache-gb.

    They are kept at the side that is scored, whoever reads them, or at `size` if a data set's protocol has its own.
    """
    paths = [os.path.abspath(path) for path in paths]
    files_key = fingerprint(paths)
    survey = cached_json(f"{files_key}-survey-{FORMAT}", lambda: _survey(paths))
    levels = survey["peaks" if reader.published else "levels"]
    white = {kind: (reader.white or {}).get(kind) or _white_point(level, reader) for kind, level in levels.items()}
    frames = _frames(survey, reader, size)
    stores, aspects, checksums, (faults, oddities) = _decode(paths, files_key, frames, white, reader)

    named = listing([f"{path} ({why})" for path, why in sorted(faults.items())], 20)
    if faults and not reader.skip_bad_images:
        raise UserError(f"{len(faults)} unreadable image(s): {named}. Remove them, or pass --skip-bad-images.")
    if len(blank := oddities.get(_BLANK, [])) > len(paths) / 20 and not reader.published:
        raise UserError(
            f"{len(blank)} of {len(paths)} files {_BLANK}, though they are not: {listing(blank, 3)}. For 16-bit and "
            "float files, set --white-point or subtract their dark level. Save others without transparency."
        )
    for oddity, names in oddities.items():
        reader.notes.add(f"{len(names)} file(s) {oddity}: {listing(names, 3)}.")
    for kind, peak in survey["peaks"].items():
        deep = "float" if kind == "F" else "16- and 32-bit"
        reader.notes.add(
            f"The {deep} files reach {peak:g}. White is {white[kind]:g} in all of them; see --white-point."
        )
    if faults:
        reader.notes.add(f"Skipping {len(faults)} unreadable image(s): {named}")

    root = os.path.dirname(os.path.commonprefix([min(paths, default=""), max(paths, default="")]))
    files = Files(
        root, np.array([os.fsencode(path) for path in paths]), aspects, checksums, white, survey["usual"], reader
    )
    files.size, files.whole = size, stores[-1] if reader.cropped else None
    return replace(Split.of(stores[0], factors), files=files).take(np.array([path not in faults for path in paths]))


def uncropped(split: Split, args: Args) -> Split:
    """The same rows, for `Augment` to crop from: a store holds centre squares, and a crop should reach all of a photo.

    Here each photo is whole, squashed to a square. Its batches carry its true shape, so crops come out undistorted.
    """
    files = split.files
    if files is None:
        return split
    if files.whole is None:  # they were read for an evaluation
        reader = replace(files.reader, cropped=True, white=files.white, notes=Notes(quiet=True))
        again = load_files([os.fsdecode(path) for path in files.paths], {}, reader, files.size).files
        files.whole = again.whole if again else None
    squashed = args.whole_crops and not (files.aspects == 1).all()
    return replace(split, store=files.whole, files=replace(files, squashed=squashed), on_gpu=None)


def _frames(survey: Mapping[str, Any], reader: Reader, size: int | None) -> list[_Frame]:
    """The store that is scored, and the one to crop from if that is wanted and differs. Neither enlarges all files."""
    scored = reader.eval_size or reader.image_size or reader.usual_side(survey["usual"])
    framing = Framing(**reader.framing or {})._replace(published=reader.published)
    frames = [(scored if reader.framing else size or min(scored, survey["largest"]), framing)]
    if not reader.cropped:
        return frames

    asked = max(reader.image_size or 0, reader.eval_size or 0)
    largest_view = max(reader.image_size or 64, asked)
    with_room = largest_view * (4 if size else 2)  # a protocol's smallest crop has under a third of the side
    if reader.small_crops:
        with_room = max(largest_view, min(2 * largest_view, 256))
    side = max(min(survey["usual"], with_room), min(asked, survey["largest"]))
    side = size if size and reader.small_crops else side
    if survey["square"] or not reader.whole_crops:
        whole = side, Framing(published=reader.published)
    else:  # with as many pixels as a typical whole photo has at that side
        whole = round(side * math.sqrt(min(survey["elongation"], 4))), Framing(squash=True, published=reader.published)
    return frames if whole == frames[0] else [*frames, whole]


def _survey(paths: Sequence[str]) -> dict[str, Any]:
    """The files' sizes, and for each deep mode its highest value and the level that all but a few pixels stay under."""
    sizes = np.full((len(paths), 2), math.nan)
    peaks, levels = defaultdict(list), defaultdict(list)
    for row, path in enumerate(bar(paths, "looking at the files")):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
                sizes[row], kind = sorted(file.size), file.mode[0]
                values = np.asarray(open_upright(path)[0]) if kind in "IF" else None
        except Exception as error:
            why_unreadable(error)  # decoding reports it
            continue
        if values is not None and np.isfinite(values).all():
            lit = values[(values > values.min()) & (values != 65535)]  # neither plain background nor saturated
            peaks[kind].append(float(values.max()))
            if len(lit):
                levels[kind].append(float(np.quantile(lit, 0.999, method="lower")))

    short, long = sizes.T
    sample = short[:: max(1, len(paths) // 64)]
    return {
        "usual": int(np.nanmedian(sample)) if np.isfinite(sample).any() else 64,
        "largest": int(np.nan_to_num(short, nan=1).max()),
        "square": not (long > short).any(),
        "elongation": float(np.median(np.nan_to_num(long / short, nan=1))),
        "peaks": {kind: max(each) for kind, each in peaks.items()},
        "levels": {kind: float(np.quantile(levels[kind] or peaks[kind], 0.95, method="higher")) for kind in peaks},
    }


def _white_point(level: float, reader: Reader) -> float:
    """The top of the usual range that `level` fills a fair part of, or else `level` itself."""
    if level <= 1 and (reader.published or level > 1 / 16 or level <= 0):
        return 1
    return min((top for top in (255, 1023, 4095, 16383, 65535) if top / 4 < level <= top), default=level)


def _decode(
    paths: Sequence[str], files_key: str, frames: Sequence[_Frame], white: White, reader: Reader
) -> tuple[list[Any], np.ndarray, np.ndarray, list[Any]]:
    """A store for each frame, and what `_decode_all` saw. Both are cached."""
    key = fingerprint([], files_key, white, reader.published, FORMAT)
    widths = [side * side * 3 for side, _ in frames]
    stores: list[Any]
    with cache_entry(f"{key}.npz") as report:
        if len(paths) * sum(widths) > reader.cache_gb * 1e9:
            stores = [ImageFiles(paths, side, framing, white, reader.published) for side, framing in frames]
            for _ in () if report.exists() else _decode_all(paths, [], white, reader, report):
                pass
        else:
            folder = os.path.abspath(os.path.expanduser(reader.dataset))
            settings = fingerprint([], folder, frames[0], len(frames), reader.published)
            blocks = functools.partial(_decode_all, paths, frames, white, reader, report)
            rows = cached_images(f"{settings}-{fingerprint([], key, frames)}", blocks, rebuild=not report.exists())
            parts = np.split(rows, np.cumsum(widths)[:-1], axis=1)  # views: a file's frames lie side by side
            stores = [part.reshape(-1, side, side, 3) for part, (side, _) in zip(parts, frames, strict=True)]
        with np.load(report, allow_pickle=False) as found:
            return stores, found["aspects"], found["checksums"], json.loads(found["notes"][0])


def _decode_all(
    paths: Sequence[str], frames: Sequence[_Frame], white: White, reader: Reader, report: Path
) -> Iterator[np.ndarray]:
    """Yield blocks with a row per file, which is black for an unreadable one. Last, write what was seen to `report`."""
    aspects, checksums = np.ones(len(paths), np.float32), np.zeros(len(paths), np.int64)
    faults: dict[str, str] = {}
    oddities: dict[str, list[str]] = defaultdict(list)

    def decode(rows: range) -> np.ndarray:
        pixels = np.zeros((len(rows), sum(side * side * 3 for side, _ in frames)), np.uint8)
        for i, row in enumerate(rows):
            try:
                image, more_frames = open_upright(paths[row])
                rgb = to_rgb(image, white, reader.published)
                if frames:
                    pixels[i] = np.concatenate([framing(rgb, side).ravel() for side, framing in frames])
            except Exception as error:  # decoders raise many kinds
                faults[paths[row]] = why_unreadable(error)
                continue
            deep = image.mode[0] in "IF"  # these are known by their own values, which no white point changes
            aspects[row] = image.width / image.height
            checksums[row] = pixel_checksum(np.asarray(image, np.float32) if deep else np.asarray(rgb))
            if more_frames:
                oddities["have several frames, of which only the first is read"].append(paths[row])
            if image.mode == "RGBA" and not is_mask(np.asarray(image)[..., 3], 255):
                oddities["have a fourth band that is no plain mask, yet is taken as transparency"].append(paths[row])
            if (deep or image.has_transparency_data) and _is_flat(rgb) and not _is_flat(image):
                oddities[_BLANK].append(paths[row])
        return pixels

    with ThreadPoolExecutor(max(1, reader.workers)) as pool, warnings.catch_warnings(action="ignore"):
        for start in bar(range(0, len(paths), 512), "reading images"):
            rows = range(start, min(start + 512, len(paths)))
            yield from pool.map(decode, [rows[i : i + 32] for i in range(0, len(rows), 32)])
    notes = json.dumps([faults, {oddity: sorted(names) for oddity, names in oddities.items()}])
    with atomic(report) as file:
        np.savez(file, aspects=aspects, checksums=checksums, notes=[notes])


def _is_flat(image: Image.Image) -> bool:
    pixels = np.asarray(image)
    return bool((pixels == pixels[0, 0]).all())

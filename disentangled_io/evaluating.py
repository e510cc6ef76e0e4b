"""The data of an evaluation: one reading of the files as they are now, for all of its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from disentangled_io import migrate
from disentangled_io.base import Args, Notes, UserError, listing, resolved
from disentangled_io.commands import flag_name, flag_words, with_flags
from disentangled_io.data import Data, Stage, count_near_copies, require_unseen, return_learnt_images
from disentangled_io.loading import announce, as_trained, is_named, manifest_of, select
from disentangled_io.manifest import Manifest, assign
from disentangled_io.named import DATASETS, read_named
from disentangled_io.own import Draw, OwnData, earlier_rows
from disentangled_io.reader import Reader
from disentangled_io.runs import Checkpoint

# The flags that say what the data are. Of a pair, a run's are taken only if the command gives neither.
_DATA_FLAGS = (
    *(["label_table"], ["group"], ["split"], ["exact_labels"], ["minus_one_unlabelled"]),
    *(["label", "factors"], ["colour_bias", "test_colour_bias"]),
)


class _Past(NamedTuple):
    """What a checkpoint knows of its training."""

    run: Checkpoint
    manifest: Manifest | None
    record: list[Stage]
    owns_the_data: bool  # whether it was trained on the data that are being read, here or wherever they lay then


def load_data_for(candidate: Any, args: Args, notes: Notes, **options: Any) -> Data:
    """`load_data_for_all` for one `Candidate`."""
    return load_data_for_all([candidate], args, notes, **options)[0]


def load_data_for_all(
    candidates: Sequence[Any], args: Args, notes: Notes, strict: bool = False, **options: Any
) -> list[Data]:
    """The same labels and test images for each `Candidate`, decoded as its encoder wants them.

    `options` are those of a `Reader`. With `strict`, a run too old to have a record is refused if its data changed.
    """
    reader = Reader.from_args(args, notes, **options)
    own = None if is_named(reader) else OwnData(reader)
    pasts = [_past_of(each.checkpoint, reader, own, strict) for each in candidates]
    owners = [past for past in pasts if past.owns_the_data]
    if reader.label_table == "none":  # the run's other flags were for its table
        args = with_flags(args, label_table=None)
    else:
        args = with_flags(args, **_inherited_flags(owners, reader, own))
    options["every_column"] = reader.keep_unlabelled and not reader.factors
    tests, validations = _earlier_draws(owners, args)

    decoded: dict[str, Data] = {}  # encoders that see images alike share one
    datas: list[Data] = []
    for candidate in candidates:
        reader = Reader.from_args(args, notes, candidate.encoder.spec, **options)
        decoding = repr((reader.image_size, reader.framing, reader.white))
        if decoding not in decoded:
            if not own:
                data = read_named(reader)
            elif datas:
                data = own.read_by(reader).data(datas[0].manifest)
            else:
                data = own.read_by(reader).read(tests)
            decoded[decoding] = announce(select(data, reader, validations), reader)
        datas.append(decoded[decoding])
    records = [past.record + _converted_images(past, datas[0].manifest) for past in pasts]
    datas = [replace(data, record=record) for data, record in zip(datas, records, strict=True)]

    sources = [candidate.source for candidate in candidates]
    if reader.keep_unlabelled:
        for data, source in zip(datas, sources, strict=True):
            return_learnt_images(data, source)
        return datas
    if (validations if args.validation else tests) and not datas[0].test:
        raise UserError(
            f"{listing(sources)} trained on all the images of {args.dataset}, or on others of their groups, so none is "
            "left to test. Add new images, or train again."
        )
    require_unseen(datas, sources, whole=datas[0].published and not args.validation)
    for data in datas:
        count_near_copies(data)
    return datas


# ---- Whose own data are these? ---------------------------------------------------------------------------------------


def data_set_of(dataset: str) -> str:
    """It is equal for two spellings of one name or one path."""
    return dataset.lower() if dataset.lower() in DATASETS else str(resolved(dataset))


def _past_of(run: Checkpoint, reader: Reader, own: OwnData | None, strict: bool) -> _Past:
    if run.stopped:
        reader.notes.add(f"{run.source} is unfinished: it {run.stopped}. Finish it with --resume.")
    same_place = bool(run.settings) and data_set_of(run.settings["dataset"]) == data_set_of(reader.dataset)
    read_again = partial(as_trained, run) if same_place or own else None
    record, manifest = migrate.record_and_manifest(run, reader, read_again, same_place, strict)
    owns = same_place or (own and manifest and own.holds(manifest, migrate.checksums_of(manifest, record)))
    return _Past(run, manifest, record, bool(owns))


def _converted_images(past: _Past, now: Manifest | None) -> list[Stage]:
    """One more stage for a run's record, if files that it was trained on have other pixels today."""
    then = past.manifest
    if not (past.owns_the_data and now and then) or np.array_equal(now.checksums, then.checksums):
        return []
    stage, trained = past.record[-1], then.split == "train"
    if not then.selected:  # --limit or --validation may have left some out
        trained &= np.isin(then.checksums, stage["train"])
    rows = earlier_rows(now, then)  # −1 for a new image
    was_trained = (rows >= 0) & trained[rows]
    return [{"supervised": stage["supervised"], "knows": "pixels", "train": now.checksums[was_trained]}]


def _earlier_draws(owners: Sequence[_Past], args: Args) -> tuple[list[Draw], list[Draw]]:
    """The test sets that we drew for these runs, and the images that we held out for their --validation."""
    tests, validations = [], []
    for run, manifest, *_ in owners:
        if not manifest:
            continue
        split, validated = migrate.sides_of(run, manifest)
        if run.settings["label_table"] and not args.label_table:  # it is gone, and with it the group and any split
            manifest, split = replace(manifest, group=None), np.where(split == "test", "held", split)
        if manifest.label:  # an image that had no class was never given a side
            split = np.where(manifest.factors[manifest.label] >= 0, split, "")
        held, trained = split == "held", split == "train"
        if held.any() or (validated.any() and manifest.selected):
            tests.append(Draw(manifest, held, trained))
        if (trained & validated).any():
            validations.append(Draw(manifest, trained & validated, trained & ~validated))
    return tests, validations


# ---- The flags that a command leaves open are the runs' --------------------------------------------------------------


def _inherited_flags(owners: Sequence[_Past], reader: Reader, own: OwnData | None) -> dict[str, Any]:
    """They must come to one reading, however each run spelled them."""
    if not owners:
        return {}
    first, *others = (owner.run for owner in owners)
    flags = _flags_of(first, reader)
    for run in others:
        theirs = _flags_of(run, reader)
        if theirs != flags and _task(theirs, reader, own) != _task(flags, reader, own):
            differing = [name for name in flags | theirs if flags.get(name) != theirs.get(name)]
            raise UserError(
                f"{first.source} had {_as_words(flags, differing)}, and {run.source} had "
                f"{_as_words(theirs, differing)}. One table needs one reading of the data: give "
                f"{' and '.join(map(flag_name, differing))}, or score each alone."
            )
    if not reader.skip_bad_images and any(owner.run.settings["skip_bad_images"] for owner in owners):
        flags["skip_bad_images"] = True
    if flags:
        reader.notes.add(f"Reading {reader.dataset} as {first.source} did, with {_as_words(flags, list(flags))}.")
    return flags


def _flags_of(run: Checkpoint, reader: Reader) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for names in _DATA_FLAGS:
        if not any(_is_set(getattr(reader, name)) for name in names):
            flags |= {name: run.settings[name] for name in names if _is_set(run.settings[name])}
    if "label_table" not in flags:
        return flags

    if table := _find_table(run, reader.dataset):
        return flags | {"label_table": table}
    missing = f"{run.source} was trained with the table {flags['label_table']}, which is not there"
    if not reader.keep_unlabelled:
        raise UserError(f"{missing}. Give --labels FILE, or --labels none to go by the folders.")
    reader.notes.add(f"{missing}, so only the folders give labels.")
    return {}


def _is_set(value: Any) -> bool:
    return value is not None and value is not False  # a bias may be 0


def _find_table(run: Checkpoint, dataset: str) -> str | None:
    """A run's table has moved along with its folder, or else is where it was."""
    table = resolved(run.settings["label_table"])
    way = os.path.relpath(table, resolved(run.settings["dataset"]))
    for place in ((resolved(dataset) / way).resolve(), table):
        if place.is_file():
            return str(place)
    return None


def _task(flags: dict[str, Any], reader: Reader, own: OwnData | None) -> Any:
    """What these flags come to: the user's split, the group, the label and the factors, or else a refusal."""
    reader = replace(reader, **flags, notes=Notes(quiet=True))
    try:
        known = assign(own.read_by(reader).columns(), reader) if own else manifest_of(read_named(reader))
        label, names = known.choose_label(reader), known.choose_factors(reader)
    except UserError as error:
        return str(error)
    factors = {name: known.factors[name].tobytes() for name in (*names, label) if name}
    return known.split.tobytes(), known.group, label, factors


def _as_words(flags: dict[str, Any], names: Sequence[str]) -> str:
    words = []
    for name in names:
        if name not in flags:
            words.append(f"no {flag_name(name)}")
        else:
            words.append(flag_words(name, flags[name]))
    return ", ".join(words)

"""The data of an evaluation: one reading of the files as they are now, for all of its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from disentangled_io import migrate
from disentangled_io.base import Args, Notes, UserError, listing, resolved
from disentangled_io.commands import flag_name, flag_words, with_flags
from disentangled_io.data import Data, Stage, count_near_copies, require_unseen, return_learnt_images
from disentangled_io.loading import announce, as_trained, is_named, manifest_of, select
from disentangled_io.manifest import assign
from disentangled_io.named import DATASETS, read_named
from disentangled_io.own import OwnData
from disentangled_io.pasts import Past, converted_images, earlier_draws
from disentangled_io.reader import Reader
from disentangled_io.runs import Checkpoint

# The flags that say what the data are. Of a pair, a run's are taken only if the command gives neither.
_DATA_FLAGS = (
    *(["label_table"], ["group"], ["split"], ["exact_labels"], ["minus_one_unlabelled"]),
    *(["label", "factors"], ["colour_bias"], ["test_colour_bias"]),
)


class _Run(NamedTuple):
    checkpoint: Checkpoint
    record: list[Stage]
    past: Past | None  # if it has a manifest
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
    runs = [_run_of(each.checkpoint, reader, own, strict) for each in candidates]
    owners = [run for run in runs if run.owns_the_data]
    if reader.label_table == "none":  # the run's other flags were for its table
        args = with_flags(args, label_table=None)
    else:
        args = with_flags(args, **_inherited_flags([run.checkpoint for run in owners], reader, own))
    options["every_column"] = reader.keep_unlabelled and not reader.factors
    options |= _inherited_options(owners, Reader.from_args(args, notes, **options), own)
    reader = Reader.from_args(args, notes, **options)
    own = own and own.read_by(reader)
    if own and reader.keep_unlabelled:
        options["may_draw"] = partial(_could_be_scored, own)
    pasts = [_past_on_these_images(run, own) for run in runs]
    tests, validations = earlier_draws([past for past in pasts if past], reader)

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
    for number, (run, past) in enumerate(zip(runs, pasts, strict=True)):
        converted = converted_images(past, datas[0].manifest) if past else []
        datas[number] = replace(datas[number], record=run.record + converted)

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


def _could_be_scored(own: OwnData) -> bool:
    """A caller that wants every image is refused nothing. But it gets no split that an evaluation would refuse."""
    task = _task({"keep_unlabelled": False}, own.reader, own)
    if isinstance(task, str):
        own.reader.notes.add(f"Drawing no split, so these images are marked train: {task}")
    return not isinstance(task, str)


# ---- Whose own data are these? ---------------------------------------------------------------------------------------


def data_set_of(dataset: str) -> str:
    """It is equal for two spellings of one name or one path."""
    return dataset.lower() if dataset.lower() in DATASETS else str(resolved(dataset))


def _run_of(run: Checkpoint, reader: Reader, own: OwnData | None, strict: bool) -> _Run:
    if run.stopped:
        reader.notes.add(f"{run.source} is unfinished: it {run.stopped}. Finish it with --resume.")
    same_place = bool(run.settings) and data_set_of(run.settings["dataset"]) == data_set_of(reader.dataset)
    read_again = partial(as_trained, run) if same_place or own else None
    record, manifest = migrate.record_and_manifest(run, reader, read_again, same_place, strict)
    past = Past(run.settings, manifest, record) if manifest else None
    return _Run(run, record, past, bool(same_place or (own and past and past.is_held_by(own))))


def _past_on_these_images(run: _Run, own: OwnData | None) -> Past | None:
    """A converted copy of a run's files keeps their sides, though it inherits no flags."""
    if own and run.past and (run.owns_the_data or own.is_converted(run.past.manifest)):
        return run.past
    return None


# ---- The flags that a command leaves open are the runs' --------------------------------------------------------------


def _inherited_options(owners: Sequence[_Run], reader: Reader, own: OwnData | None) -> dict[str, Any]:
    """For a `Reader`: the class that these runs chose without a flag, and what they took for copies."""
    chosen, exact = {}, False
    for run, _, past, _ in owners:
        if past and past.manifest.label and not (reader.label or reader.factors):
            chosen[past.manifest.heading or past.manifest.label] = run.source
        exact |= migrate.reader_of(run.saved, reader).exact_array_copies
    first, *others = [{"class_column": column} for column in chosen] or [{}]
    if any(_task(other, reader, own) != _task(first, reader, own) for other in others):
        classes = listing([f"{column} in {source}" for column, source in chosen.items()])
        raise UserError(f"the class was {classes}. One table needs one class: give --label, or score each alone.")
    return first | {"exact_array_copies": exact}


def _inherited_flags(owners: Sequence[Checkpoint], reader: Reader, own: OwnData | None) -> dict[str, Any]:
    """They must come to one reading, however each run spelled them."""
    if not owners:
        return {}
    first, *others = owners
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
    if not reader.skip_bad_images and any(owner.settings["skip_bad_images"] for owner in owners):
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

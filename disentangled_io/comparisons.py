"""Several runs in one table: their names, means and deviations."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from disentangled_io.base import Args, listing
from disentangled_io.checkpoints import _read_ours, checkpoint_path
from disentangled_io.older import update_args
from disentangled_io.outputs import FREE_SETTINGS


class Training(NamedTuple):
    settings: dict[str, Any]  # the flags that one of our checkpoints was trained with; empty for any other
    stopped: str  # how far an unfinished run got; empty for a finished one


def read_training(source: str) -> Training:
    saved = _read_ours(source)
    if not saved:
        return Training({}, "")
    settings = Args(**saved["settings"])
    update_args(settings)
    done, planned = saved["epoch"], settings.epochs
    return Training(vars(settings), f"stopped after epoch {done} of {planned}" if done < planned else "")


def distinct_sources(sources: Sequence[str]) -> list[str]:
    """Each checkpoint once, however it is spelled."""
    first: dict[Path, str] = {}
    for source in sources:
        first.setdefault(checkpoint_path(source).resolve(), source)
    return list(first.values())


def method_names(sources: Sequence[str], trainings: Sequence[Training]) -> list[str]:
    """A name per source: its script, and the flags in which it differs from others of that script.

    Finished runs that differ only in seed, or in where they ran, share one.
    """
    ignored = (FREE_SETTINGS - {"epochs", "dataset", "label_table"}) | {"seed", "data_format"}
    # Other flags follow from these, and count only among runs that share them. Their usual values go without saying.
    choices = {"model": None, "loss": "simclr", "partition": "learned"}

    def value(settings: dict[str, Any], flag: str) -> Any:
        found = settings.get(flag)
        is_path = flag in ("dataset", "label_table", "init_from") and found
        return os.path.abspath(os.path.expanduser(str(found))) if is_path else found

    def differs(own: dict[str, Any], flag: str) -> bool:
        if flag in choices and own[flag] != choices[flag]:
            return True
        alike = ("script",) if flag in choices else ("script", *choices)
        peers = [other for other, _ in trainings if all(other.get(key) == own.get(key) for key in alike)]
        return any(value(peer, flag) != value(own, flag) for peer in peers)

    def shown(own: dict[str, Any], flag: str) -> Any:
        """As the first run with this value spells it."""
        return next(other[flag] for other, _ in trainings if flag in other and value(other, flag) == value(own, flag))

    names = []
    for source, (own, stopped) in zip(sources, trainings, strict=True):
        flags = [flag for flag in own if flag not in ignored and differs(own, flag)]
        name = " ".join([own["script"], *(f"{flag}={shown(own, flag)}" for flag in flags)]) if own else source
        names.append(f"{name} ({stopped})" if stopped else name)
    # A long list of flags says less than the runs' folders do.
    folders = {name: [source for source, own in zip(sources, names, strict=True) if own == name] for name in names}
    return [listing(folders[name], 2) if name.count("=") > 3 else name for name in names]


def mean_and_deviation(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Over the runs that have a value. A deviation needs two of them."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None, float(np.std(known, ddof=1)) if len(known) > 1 else None


def plus_minus(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "undefined"
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"

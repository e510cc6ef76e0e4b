"""Several runs in one table: their names, means and deviations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from disentangled_io.checkpoints import checkpoint_path, read_weights
from disentangled_io.outputs import FREE_SETTINGS


class Training(NamedTuple):
    settings: dict[str, Any]  # the flags that one of our checkpoints was trained with; empty for any other
    stopped: str  # how far an unfinished run got; empty for a finished one


def read_training(source: str) -> Training:
    saved = {} if source.startswith("hf:") else read_weights(checkpoint_path(source))
    if "format" not in saved or "settings" not in saved:
        return Training({}, "")
    done, planned = saved["epoch"], saved["settings"]["epochs"]
    return Training(saved["settings"], f"stopped after epoch {done} of {planned}" if done < planned else "")


def method_names(sources: Sequence[str], trainings: Sequence[Training]) -> list[str]:
    """A name per source. Finished runs that differ only in seed, or in where they ran, share one."""

    def method(flags: dict[str, Any]) -> list[str]:
        return [flags[key] for key in ("script", "model", "loss", "partition") if key in flags]

    ignored = (FREE_SETTINGS - {"epochs", "dataset", "label_table"}) | {"seed"}
    names = []
    for source, (own, stopped) in zip(sources, trainings, strict=True):
        peers = [other.settings for other in trainings if method(other.settings) == method(own)]
        words = method(own)
        for flag, value in own.items():
            if flag not in ignored and any(peer.get(flag) != value for peer in peers):
                words.append(f"{flag}={value}")
        name = " ".join(words) or source
        names.append(f"{name} ({stopped})" if stopped else name)
    return names


def mean_and_deviation(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Over the runs that have a value. A deviation needs two of them."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None, float(np.std(known, ddof=1)) if len(known) > 1 else None


def plus_minus(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "undefined"
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"

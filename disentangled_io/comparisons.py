"""Several runs in one table: their names, means and deviations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from disentangled_io.base import listing, say, table
from disentangled_io.checkpoints import Checkpoint
from disentangled_io.files import write_json, write_text
from disentangled_io.outputs import FREE_SETTINGS
from disentangled_io.weights import checkpoint_path


def distinct_sources(sources: Sequence[str]) -> list[str]:
    """Each checkpoint once, however it is spelled."""
    first: dict[Path, str] = {}
    for source in sources:
        first.setdefault(checkpoint_path(source).resolve(), source)
    return list(first.values())


def method_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """A name per checkpoint: its script, and whatever sets it apart from others of that script.

    Finished runs with the same code, data and settings share one, whatever their seeds and wherever they ran.
    """
    traits = [_traits(each, checkpoints) for each in checkpoints]
    # Other flags follow from these, and count only among runs that share them. Their usual values go without saying.
    choices = {"model": None, "loss": "simclr", "partition": "learned"}

    def differs(own: dict[str, Any], flag: str) -> bool:
        if flag in choices and own[flag] != choices[flag]:
            return True
        alike = ["script"] if flag in (*choices, "code") else ["script", *choices]
        alike += ["dataset", "label_table"] if flag == "data" else []
        peers = [other for other in traits if all(other.get(key) == own.get(key) for key in alike)]
        values = [peer.get(flag) for peer in peers]
        if flag in ("code", "data"):  # an older run has no hash, and joins the others unless they differ
            return len(set(values) - {None}) > 1
        return any(value != own[flag] for value in values)

    names = []
    for checkpoint, own in zip(checkpoints, traits, strict=True):
        flags = [f"{flag}={own[flag]}" for flag in own if differs(own, flag)]
        name = " ".join([own["script"], *flags]) if own else checkpoint.source
        names.append(f"{name} ({checkpoint.stopped})" if checkpoint.stopped else name)
    # A long list of flags says less than the runs' folders do.
    folders = {
        name: [each.source for each, own in zip(checkpoints, names, strict=True) if own == name] for name in names
    }
    return [listing(folders[name], 2) if name.count("=") > 3 else name for name in names]


def _traits(checkpoint: Checkpoint, everyone: Sequence[Checkpoint]) -> dict[str, Any]:
    """The settings that make a method, and the hashes of its code and data. Equal paths get one spelling."""
    if not checkpoint.settings:
        return {}
    ignored = (FREE_SETTINGS - {"epochs", "dataset", "label_table"}) | {"seed", "data_format"}
    traits = {flag: value for flag, value in checkpoint.settings.items() if flag not in ignored}
    traits |= {"code": None, "data": None, **checkpoint.saved["origin"]}
    for flag in ("dataset", "label_table", "init_from"):
        if traits[flag]:
            first = next(other for other in everyone if _name_the_same(checkpoint, other, flag))
            traits[flag] = first.settings[flag]
    return traits


def _name_the_same(one: Checkpoint, other: Checkpoint, flag: str) -> bool:
    """Do both runs' `flag` name one file or folder, or else the same data in two places?"""
    if not other.settings.get(flag):
        return False
    data, other_data = (each.saved["origin"].get("data") for each in (one, other))
    path, other_path = (Path(each.settings[flag]).expanduser().resolve() for each in (one, other))
    has_moved = flag != "init_from" and bool(data) and data == other_data
    return path == other_path or has_moved


def by_method(runs: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    methods: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        methods.setdefault(run["method"], []).append(run)
    return methods


def over_seeds(runs: Sequence[Mapping[str, Any]], *scores: str) -> dict[str, Any]:
    """Each score's mean over the runs that have it, and as NAME_std its deviation, which needs two of them."""
    row: dict[str, Any] = {}
    for name in scores:
        known = [run[name] for run in runs if run[name] is not None]
        row[name] = float(np.mean(known)) if known else None
        row[f"{name}_std"] = float(np.std(known, ddof=1)) if len(known) > 1 else None
    return row


def plus_minus(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "undefined"
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"


# ---- eval_transfer.py's tables ---------------------------------------------------------------------------------------


def report_transfer(out: Path, runs: Sequence[dict[str, Any]], protocol: str, column: str) -> None:
    """Write results.json and table.txt. Each run has a "source", a "method", and the results of its "datasets"."""
    for run in runs:
        results = list(run["datasets"].values())
        run |= results[0] if len(results) == 1 else {}
        run["accuracy"] = float(np.mean([result["accuracy"] for result in results]))
    if len(runs) == 1:
        summary, text = runs[0], _table_of_one(runs[0], protocol, column)
    else:
        methods = {method: _transfer_over_seeds(own) for method, own in by_method(runs).items()}
        summary, text = {"methods": methods, "runs": runs}, _table_of_methods(methods, runs, protocol)
    write_json(out / "results.json", summary)
    write_text(out / "table.txt", text + "\n")
    say(f"\n{text}\n\nResults are in {out}")


def _transfer_over_seeds(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A method's mean and deviation: of its runs' averages, and on each data set."""
    datasets = {name: over_seeds([run["datasets"][name] for run in runs], "accuracy") for name in runs[0]["datasets"]}
    return {"runs": len(runs), **over_seeds(runs, "accuracy"), "datasets": datasets}


def _table_of_one(run: dict[str, Any], protocol: str, column: str) -> str:
    rows = [[column, "metric", protocol]]
    for name, result in run["datasets"].items():
        rows.append([name, result["metric"], plus_minus(result["accuracy"], result["ci95"])])
    if len(run["datasets"]) > 1:
        rows.append(["average", "", plus_minus(run["accuracy"], None)])
    return f"{table(rows)}\n± is a 95% interval, from the number of test images or episodes."


def _table_of_methods(methods: dict[str, dict[str, Any]], runs: Sequence[dict[str, Any]], protocol: str) -> str:
    """A row for each run, and above those of one method their mean."""
    first = runs[0]["datasets"]
    rows = [[protocol, "runs", *first, "average"]]
    for method, own in by_method(runs).items():
        if len(own) > 1:
            means = [*methods[method]["datasets"].values(), methods[method]]
            rows.append([method, len(own), *(f"{s['accuracy']:.3f} (sd {s['accuracy_std']:.3f})" for s in means)])
        for run in own:
            cells = [plus_minus(result["accuracy"], result["ci95"]) for result in run["datasets"].values()]
            name = [f"  {run['source']}", ""] if len(own) > 1 else [method, 1]
            rows.append([*name, *cells, plus_minus(run["accuracy"], None)])
    metrics = listing(list(dict.fromkeys(result["metric"] for result in first.values())))
    legend = f"The metric is {metrics}. ± is a run's 95% interval, and sd the deviation over a method's runs."
    return f"{table(rows if len(first) > 1 else [row[:-1] for row in rows])}\n{legend}"

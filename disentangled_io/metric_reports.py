"""eval_disentangle.py's tables and pictures."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from disentangled_io.base import say, table
from disentangled_io.comparisons import by_method, over_seeds, plus_minus
from disentangled_io.files import write_csv, write_json, write_text
from disentangled_io.plots import figure, show_images
from disentangled_io.splits import Split, to_float

Row = dict[str, Any]  # a run's scores, or a method's means and deviations
_QUESTIONS = {
    "Is the code disentangled: does each dimension follow one factor, and each factor one dimension?": (
        "mig dci_disentanglement dci_completeness sap modularity irs factor_vae beta_vae"
    ),
    "Do the seeds find the same dimensions? This needs no labels.": "udr",
    "Can a classifier read the factors from the whole code? An entangled code can score well here.": (
        "dci_informativeness explicitness lr"
    ),
    "The IP-IRM paper's mean of irs, modularity and those three, with dci_informativeness counted twice.": "average",
}


def report_metrics(out: Path, runs: list[Row], scores: Sequence[str], fast: bool) -> None:
    """Write the tables and results.json, and print the table."""
    methods = {name: {"runs": len(own), **over_seeds(own, *scores)} for name, own in by_method(runs).items()}
    results: Row = {"methods": methods, "runs": runs}
    if len(runs) == 1:
        results = runs[0]
    elif len(methods) == 1:
        (only,) = methods.values()
        results = {metric: only[metric] for metric in scores} | results

    text = "\n".join([_text_table(methods), *_best_seeds(runs), *_footnotes(runs, fast)])
    write_text(out / "table.txt", text + "\n")
    columns = list(next(iter(methods.values())))
    write_csv(
        out / "table.csv", ["method", *columns], ([_as_text(name), *row.values()] for name, row in methods.items())
    )
    rows = ([_as_text(run["method"]), _as_text(run["source"]), run["seed"], *map(run.get, scores)] for run in runs)
    write_csv(out / "runs.csv", ["method", "source", "seed", *scores], rows)
    write_json(out / "results.json", results)
    say(f"{text}\n\nResults are in {out}")


def _text_table(methods: dict[str, Row]) -> str:
    """The questions that some score answers, each above its scores."""
    rows, questions = [["method", *methods], ["runs", *(row["runs"] for row in methods.values())]], {}
    for question, metrics in _QUESTIONS.items():
        if any(row[metric] is not None for row in methods.values() for metric in metrics.split()):
            questions[len(rows)] = question
            for metric in metrics.split():
                rows.append([metric, *(plus_minus(row[metric], row[f"{metric}_std"]) for row in methods.values())])
    lines = [f"\n{questions[i]}\n{line}" if i in questions else line for i, line in enumerate(table(rows).split("\n"))]
    several = any(row["runs"] > 1 for row in methods.values())
    return "\n".join(lines) + (
        "\n\n± is the deviation over seeds. runs.csv has each run's scores." if several else "\n"
    )


def _best_seeds(runs: list[Row]) -> list[str]:
    ranked = [run for run in runs if run["udr"] is not None]
    best = [max(own, key=lambda run: run["udr"]) for own in by_method(ranked).values()]
    return [f"By UDR, the best run of {run['method']} is {run['source']}, with {run['udr']:.3f}." for run in best]


def _footnotes(runs: list[Row], fast: bool) -> list[str]:
    notes = [
        f"{metric} is undefined: {why}" for run in runs if run["factors"] for metric, why in run["undefined"].items()
    ]
    notes += [note for run in runs for note in run["notes"]]
    notes += ["--fast scores compare only with other --fast scores"] if fast else []
    return [f"Note: {note}." for note in dict.fromkeys(notes)]


def _as_text(name: str) -> str:
    """So that no spreadsheet takes it for a formula."""
    return f"'{name}" if name[0] in "=+-@\t\r" else name


def _title(run: Row) -> str:
    parts = [run["method"], run["source"], *([] if run["seed"] is None else [f"seed {run['seed']}"])]
    return ", ".join(dict.fromkeys(parts))


def draw_maps(path: Path, run: Row) -> None:
    """Importance and mutual information, for the 40 most important codes. Dead ones are grey."""
    alive = np.array(run["alive"])
    ranking = np.lexsort((-np.sum(run["importance"], 1), ~alive))
    shown = np.sort(ranking[:40])
    width = max(6, 4 + 1.1 * len(run["factors"]))  # inches: the margins, and a column per factor
    with figure(path, width, 2 + 0.2 * len(shown)) as canvas:
        canvas.suptitle(_title(run), wrap=True)
        for axes, key in zip(canvas.subplots(1, 2), ("importance", "mutual_information"), strict=True):
            values = np.where(alive[:, None], run[key], np.nan)[shown]
            canvas.colorbar(axes.imshow(values, aspect="auto", cmap="Blues", vmin=0))
            axes.set(title=key.replace("_", " "), ylabel="code", facecolor="darkgrey")
            axes.set_xticks(range(len(run["factors"])), run["factors"], rotation=45, ha="right")
            axes.set_yticks(range(len(shown)), [str(code) if alive[code] else f"{code} (dead)" for code in shown])


def draw_dimensions(path: Path, run: Row, images: Split, codes: np.ndarray) -> None:
    """For the most informative live dimensions: real images, in order along each. `codes` are those of `images`."""
    information = np.max(run["mutual_information"], 1) if run["factors"] else codes.var(0)
    shown = [code for code in np.argsort(-information, kind="stable") if run["alive"][code]][:8]
    if not shown:
        return
    places = (np.linspace(0.01, 0.99, 12) * (len(codes) - 1)).round().astype(int)
    rows = np.concatenate([codes[:, code].argsort(kind="stable")[places] for code in shown])
    names = [f"code {code}" for code in shown]
    if run["factors"]:
        names = [f"code {code}: {run['factors'][np.argmax(run['mutual_information'][code])]}" for code in shown]
    with figure(path, 9, 0.9 + 0.62 * len(shown)) as canvas:
        title = f"{_title(run)}\nTraining images, from each dimension's lowest values to its highest"
        show_images(canvas.subplots(), to_float(images.images(rows)), len(places), title, names)

"""Whole runs that must learn."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import ROOT, run


def test_the_first_run(capsys):
    run("simclr_ipirm")
    out = Path("runs/simclr_ipirm-cdigits-1")
    results, printed = json.loads((out / "results.json").read_text()), capsys.readouterr()
    assert results["partitions"][0]["agreement"]["colour"] >= 0.95
    assert results["knn_top1"] >= 0.7 and results["linear_top1"] >= 0.7
    assert {"config.json", "log.jsonl", "checkpoint.pt", "curves.png", "partition_04.png"} < {
        p.name for p in out.iterdir()
    }
    assert f"Results are in {out}" in printed.out and "linear_top1" in printed.out and "images/s" in printed.out
    assert printed.err == ""  # no fragments of progress bars in a log


@pytest.mark.parametrize("command", ["moco_ipirm --epochs 20", "simsiam_ipirm --search-views 1 --epochs 12", "vaes"])
def test_other_methods_beat_an_untrained_encoder_on_small_digits(command, no_pictures, many_neighbours):
    results = run(command, "--eval-every 0 --out run")
    assert results["knn_top1"] > results["untrained_knn_top1"] + 0.03


def test_the_example_finds_the_hidden_factor():
    example = runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    matched = (example["sides"][:, 0] == example["red"][:, 0]).float().mean()
    assert max(matched, 1 - matched) > 0.95


CONTRASTIVE = ["simclr_ipirm", *(f"simclr_ipirm {flags}" for flags in ("--loss dcl", "--loss hcl", "--mixup 1"))]
METHODS = [f"{name} --batch-size 256" for name in (*CONTRASTIVE, "moco_ipirm", "simsiam_ipirm", "supervised")]
METHODS += [f"vaes --model {name} --batch-size 128" for name in ("vae", "beta", "anneal", "tc", "factor")]


@pytest.mark.slow
@pytest.mark.parametrize("command", METHODS)
def test_digit_accuracy_on_8000_coloured_mnist_images(command, real):
    flags = "--dataset cmnist --limit 8000 --epochs 20 --eval-every 0 --out run --data-dir"
    results = run(command, flags, real("MNIST").parent)
    assert results["linear_top1"] >= 0.5 and results["knn_top1"] >= 0.5

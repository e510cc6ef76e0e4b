"""What every trainer shows of its health."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TRAINERS, checkpoint, load, log, patterned, run, without_pictures

import common
from disentangled_io import reports


def test_effective_rank_is_rankme():
    x = torch.randn(50, 6) * torch.arange(6)
    p = np.linalg.svd(x.double().numpy(), compute_uv=False)
    p = p / p.sum() + 1e-7
    assert common.effective_rank(x) == pytest.approx(np.exp(-(p * np.log(p)).sum()), rel=1e-4)
    assert [common.effective_rank(x) for x in (torch.eye(7), torch.ones(9, 4))] == pytest.approx([7, 1], abs=1e-3)


def test_constant_features_get_a_warning_and_pruned_ones_do_not(capsys):
    pruned = torch.randn(100, 10) * torch.tensor([1.0] + [1e-4] * 9)
    reports.warn_if_constant(pruned)
    assert not capsys.readouterr().out
    for collapsed in (pruned[:, 1:], 30 + 0.01 * torch.randn(100, 10)):
        reports.warn_if_constant(collapsed)
        assert "nearly constant" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["simclr", "supervised", "tc", "discont"])
def test_it_changes_no_weight(method, tiny, no_pictures):
    command = TRAINERS[method], "--epochs 2 --eval-every 2 --dataset", tiny
    results = run(*command, "--out watched")
    with mock.patch.object(common.Run, "_measure_untrained", dict):
        run(*command, "--eval-every 0 --out plain")
    for key in ("encoder", "model"):
        torch.testing.assert_close(checkpoint("watched")[key], checkpoint("plain")[key], rtol=0, atol=0)
    assert [row.get("effective_rank") for row in log("watched")] == [None, results["effective_rank"]]


def test_the_untrained_score_is_that_of_init_and_survives_a_resume(capsys, many_neighbours):
    start = "--dataset cdigits --limit 300 --eval-every 0"
    with without_pictures():
        good = run("supervised --epochs 15 --batch-size 32 --out good", start)
        assert good["knn_top1"] > good["untrained_knn_top1"] and "worse" not in capsys.readouterr().out
        spoil = "simclr_ipirm --partition none --lr 0.1 --batch-size 6 --init good --out run"
        run(spoil, start, "--epochs 1")
        results = run(spoil, start, "--epochs 2 --resume")
    assert results["untrained_knn_top1"] == good["knn_top1"] > results["knn_top1"]
    assert "Training made the features worse" in capsys.readouterr().out


def test_neighbours_are_drawn_without_labels(capsys):
    np.savez("set.npz", images=patterned(np.arange(30) % 3, 8))
    with mock.patch("disentangled_io.pictures.show_images", wraps=common.show_images) as show:
        run("simclr_ipirm --dataset set.npz --arch pixels --partition none --epochs 1 --out run")
    before, after = (call.args[1] for call in show.call_args_list)
    colour = after.mean((2, 3)).argmax(1).view(8, 7)
    assert torch.equal(before, after) and (colour == colour[:, :1]).all() and Path("run/neighbours.png").exists()
    assert len(load("set.npz").train) == 30
    settings = capsys.readouterr().out.split("Settings:")[1].split("training and")[0]
    assert "--temperature 0.5" in settings and "--lambda1" not in settings and "--workers" not in settings

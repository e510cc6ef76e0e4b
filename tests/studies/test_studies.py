"""The runner behind docs/results.md, and the other searches that it compares ours with."""

import importlib
import re
from argparse import Namespace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint, patterned

from benchmarks import literal, results, searches
from benchmarks.lab import Lab, commit, seeded, show


def test_runs_are_kept_and_a_search_can_be_swapped_in(tiny, monkeypatch, capsys):
    monkeypatch.setitem(searches.SEARCHES, "first", lambda z1, z2, **_: (torch.arange(len(z1)) < 5).long())
    lab = Lab(Namespace(out="studies", data_dir="data", precision="auto", tiny=str(tiny)))
    base = f"{lab.dataset('tiny')} --arch mlp --epochs 1 --partition-start 0"
    commands = seeded({"ours": "simclr_ipirm", "other": "simclr_ipirm --search first"}, base, [3])
    found = lab.run(commands)
    assert found["other"][0]["partitions"][0]["share"] == 5 / 37 != found["ours"][0]["partitions"][0]["share"]
    assert checkpoint(lab.folder(commands["ours"][0]))["settings"]["seed"] == 3
    assert capsys.readouterr().out.count("running") == 2
    assert lab.run(commands) == found and not capsys.readouterr().out
    assert f"at commit {commit()}" in Path(f"{lab.folder(commands['ours'][0])}.log").read_text()

    lab.args.precision = "bf16"
    lab.run({"ours": commands["ours"]})
    assert checkpoint(lab.folder(commands["ours"][0]))["settings"]["precision"] == "bf16"


def test_a_table_has_the_mean_and_the_sample_deviation(capsys):
    show("title", {"a": [{"x": 0.1}, {"x": 0.3}], "b": [{"x": None}]}, {"X": "x"})
    assert capsys.readouterr().out.endswith("| a | 0.200 ± 0.141 |\n| b | undefined |\n")


def test_one_theta_on_all_logits_matches_autograd():
    z1, z2 = torch.randn(2, 12, 5, dtype=torch.float64)
    member = torch.arange(12) < 7
    positive, negatives, _ = literal.positives_and_negatives(z1[member], z2[member], 0.5)
    theta = torch.ones((), dtype=torch.float64, requires_grad=True)
    counted = F.pad(torch.full((12,), 22 / 12).log(), (1, 0))  # 12 negatives stand for the whole batch's 22
    loss = -(theta * torch.cat([positive[:, None], negatives], 1) + counted).log_softmax(1)[:, 0].mean()
    ours = searches.scalar_theta_risks(z1, z2, member[:, None].double())
    assert torch.cat(ours).tolist() == pytest.approx([loss.item(), torch.autograd.grad(loss, theta)[0].item() ** 2])


@pytest.mark.parametrize(
    "study", "cifar cifar100 cmnist photos results shortcuts search_batches spurious randbits".split()
)
def test_a_study_refuses_several_ranks(study, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(f"benchmarks.{study}").main([])
    assert "not under torchrun" in f"{stop.value}{capsys.readouterr().err}" and not Path("runs").exists()


def test_a_study_of_vaes_takes_the_steps_that_a_flag_gives(no_pictures, capsys):
    factors = np.stack([np.arange(80) % 2, np.arange(80) // 2 % 2], 1)
    np.savez("set.npz", images=patterned(factors[:, 0]), factors=factors)
    with mock.patch("eval_disentangle.beta_vae_score", return_value=0.0):
        results.main(["dsprites", "--dsprites", "set.npz", "--steps", "8"])
    runs = [checkpoint(path.parent) for path in Path("runs/results/fp32").glob("vaes*/checkpoint.pt")]
    assert {run["state"]["step"] for run in runs} == {8} and {run["settings"]["seed"] for run in runs} == {0, 1, 2}
    assert sorted(run["settings"]["beta"] for run in runs) == [4, 4, 4, 10, 10, 10]
    assert re.search(
        r"(\| β-TCVAE, β = \d+ \| 0\.\d+ ± .*\n){2}\| the encoder, untrained \| 0", capsys.readouterr().out
    )

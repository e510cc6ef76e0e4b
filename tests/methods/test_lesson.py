"""The examples that teach IP-IRM."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import simclr_ipirm

LESSON = str(ROOT / "examples" / "minimal_ipirm.py")


@pytest.mark.parametrize("partitions", [0, 3])
def test_the_lessons_loss_is_the_fast_one(partitions):
    z, sides = torch.randn(2, 40, 8, dtype=torch.float64, requires_grad=True), torch.randint(2, (40, partitions))
    slow = runpy.run_path(LESSON)["training_loss"](*z, list(sides.T.double()))
    fast, _ = simclr_ipirm.ipirm_loss(*z, sides, partial(simclr_ipirm.subset_risks, temperature=0.5), 0.2)
    torch.testing.assert_close(slow, fast)
    torch.testing.assert_close(torch.autograd.grad(slow, z), torch.autograd.grad(fast, z))


def test_the_lesson_finds_colour(capsys, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    lesson = runpy.run_path(LESSON, run_name="__main__")
    same = (lesson["ipirm"].partitions[0] == lesson["red"].flatten()).float().mean()
    printed = capsys.readouterr().out
    assert max(same, 1 - same) > 0.95 and "partition 1 agrees with colour" in printed
    views, recoloured, variance = map(float, re.findall(r"-?\d+\.\d+", printed)[-3:])
    assert views > 0.8 and abs(recoloured) < 0.2 and 0 < variance < 0.1  # per cent
    assert {path.name for path in Path().glob("*.png")} == {"subsets.png", "similarities.png"}
    start, simclr, ipirm = (lesson["colour_gap"](z, lesson["red"].flatten()) for z in lesson["stages"].values())
    assert start > 0.5 and simclr > ipirm + 0.1

    assert len(lesson["ipirm"].partitions) == len(lesson["ipirm"].projections) == 3 and not lesson["simclr"].partitions

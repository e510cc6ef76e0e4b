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


# ---- The walkthrough's exercises, each with the edit that it words ---------------------------------------------------

RED, TRAIN = "1, 1) < 0.5", "ipirm = train(images)"
IMPORT = "import simclr_ipirm, functools; "
SWAP = (
    "    return F.dropout(",
    "    images = images.where(torch.rand(len(images), 1, 1, 1) < 0.5, images[:, [1, 0, 2]])\n    return F.dropout(",
)
PALETTE = "torch.cartesian_prod(*[torch.tensor([0.2, 0.6, 1.0])] * 3)[(colour := torch.randint(27, (500,)))]"


def edited(*edits, epochs=3):
    """The lesson's names, after those replacements. Three epochs reach the first partition."""
    source = Path(LESSON).read_text(encoding="utf-8")
    for old, new in [*edits, ("range(30)", f"range({epochs})"), ("    draw_s", "    0 and draw_s")]:
        assert old in source
        source = source.replace(old, new)
    names = {"__name__": "__main__"}
    exec(compile(source, "the edited lesson", "exec", dont_inherit=True), names)
    return names


def first_partition(lesson):
    """Its smaller subset's share, and its agreement with colour."""
    side = lesson["ipirm"].partitions[0]
    share, same = side.mean().item(), (side == lesson["red"].flatten()).float().mean().item()
    return min(share, 1 - share), max(same, 1 - same)


def test_exercise_3_without_the_penalty_the_gap_still_falls():
    lesson = edited(("LAMBDA2 = 0.5, 0.2, 0.5", "LAMBDA2 = 0.5, 0, 0.5"), epochs=30)
    _, simclr, ipirm = (lesson["colour_gap"](z, lesson["red"].flatten()) for z in lesson["stages"].values())
    assert ipirm < 0.12 < simclr


def test_exercise_4_the_lesson_s_search_favours_equal_sizes():
    share, agreement = first_partition(edited((RED, "1, 1) < 0.1")))
    assert share > 0.4 and agreement < 0.7


@pytest.mark.parametrize(
    "search, least, most",
    [
        ("simclr_ipirm.find_partition", 0.7, 0.9),
        ("functools.partial(simclr_ipirm.find_partition, max_ratio=5)", 0.98, 1),
    ],
)
def test_exercise_5_the_script_s_search_in_the_lesson(search, least, most):
    lesson = edited((RED, "1, 1) < 0.2"), (TRAIN, f"{IMPORT}ipirm = train(images, {search})"))
    assert least <= first_partition(lesson)[1] <= most


def test_exercise_6_colour_is_not_found_once_it_is_augmented():
    assert first_partition(edited(SWAP))[1] < 0.6


def test_exercise_7_each_subset_still_has_many_colours():
    stack = "torch.stack([digits * red, digits * ~red, digits * 0], dim=1)"
    lesson = edited((stack, f"digits[:, None] * {PALETTE}[:, :, None, None]"))
    side = lesson["ipirm"].partitions[0]
    assert all(len(lesson["colour"][side == k].unique()) >= 10 for k in (0, 1))

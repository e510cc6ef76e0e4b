"""The loop that all trainers share: its step can be replayed, and off the CPU it saves now and then."""

import itertools
import runpy
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TRAINERS, assert_same_training, checkpoint, log, patterned, refused, run, save_images, words
from pretend_graph import pretend_graphs

import common
import supervised
import vaes
from benchmarks.replay import replaying
from disentangled_io.runs import RunFolder

pytestmark = pytest.mark.usefixtures("no_pictures")
CASES = TRAINERS | {
    "muon": "simclr_ipirm --partition-start 1 --image-size 8 --blur 0.5 --separate-views --bn-groups 2",
    "fp16": f"{TRAINERS['simclr']} --precision fp16",
    "anneal": "vaes --model anneal --arch mlp",
}


def train(command, out, replayed):
    """Three epochs of four steps, the last of them longer, on photos that are not square."""
    for label in range(2):
        save_images(f"photos/{label}", patterned([label] * 22, 24, seed=label)[:, :16])
    with pretend_graphs(), replaying(command.split()[0]) if replayed else nullcontext() as replay:
        run(command, "--dataset photos --epochs 3 --batch-size 8 --out", out)
    return replay


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_run_has_the_same_bits(case):
    train(CASES[case], "plain", replayed=False)
    assert train(CASES[case], "replayed", replayed=True).replays >= 5
    assert_same_training("plain", "replayed")


def test_a_value_from_python_and_a_value_read_back_are_found(monkeypatch):
    steps, gradients = itertools.count(), vaes.gradients

    def with_ramp(ramp):
        monkeypatch.setattr(vaes, "gradients", lambda *given: gradients(*given[:-1], ramp(given[-1])))

    with_ramp(lambda _: torch.full((), next(steps) % 12 / 12))
    train(CASES["anneal"].replace("anneal", "beta"), "plain", replayed=False)
    steps = itertools.count()
    train(CASES["anneal"].replace("anneal", "beta"), "replayed", replayed=True)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_training("plain", "replayed")

    with_ramp(lambda ramp: torch.full((), ramp.item()))
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        train(CASES["anneal"], "waiting", replayed=True)


@pytest.mark.parametrize("epoch, write, saved", [(1, 0.1, [1, 5, 9, 12]), (100, 60, [1, 3, 5, 7, 9, 11, 12])])
def test_off_the_cpu_saving_takes_a_fiftieth_of_the_time_or_comes_every_five_minutes(epoch, write, saved, monkeypatch):
    Path("run").mkdir()
    clock, found, rows = [0.0], [], []
    folder = RunFolder(common.Args(device="cuda:0", epochs=12, init_from=None), None, False)
    folder.out = Path("run")
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    folder._write_checkpoint = lambda *_: found.append(len(rows)) or clock.__setitem__(0, clock[0] + write)
    for number in range(1, 13):
        clock[0] += epoch
        rows.append({"epoch": number, "seconds": epoch})
        folder.save(None, rows)
        assert log("run") == rows
    assert found == saved


def test_resuming_drops_the_lines_after_the_checkpoint_and_stays_exact(tiny):
    command, save = (TRAINERS["simclr"], "--epochs 5 --batch-size 16 --dataset", tiny, "--out"), RunFolder.save

    def seldom(folder, model, rows, **more):
        if len(rows) == 5:
            raise KeyboardInterrupt
        save(folder, model, rows, **more)
        folder._next_save = float("inf")

    run(*command, "whole")
    with mock.patch.object(RunFolder, "save", seldom):
        refused(*command, "broken")
    assert (checkpoint("broken")["epoch"], len(log("broken"))) == (1, 4)
    run(*command, "broken --resume")
    assert_same_training("whole", "broken")


def test_a_loop_that_calls_the_optimiser_itself_trains_to_the_same_weights(tiny):
    """As in copies of supervised.py that have no `gradients`."""
    source = Path(supervised.__file__).read_text(encoding="utf-8")
    for ours, theirs in {
        "run.backward(loss)": "run.optimizer.zero_grad(); run.scaler.scale(loss).backward()",
        "run.step()": "run.scaler.step(optimizer); run.scaler.update()",
    }.items():
        assert ours in source
        source = source.replace(ours, theirs)
    Path("mine.py").write_text(source, encoding="utf-8")
    flags = words("--epochs 2 --batch-size 16 --dataset", tiny, "--out")
    runpy.run_path("mine.py")["main"]([*flags, "mine"])
    run("supervised", *flags, "ours")
    assert_same_training("mine", "ours")

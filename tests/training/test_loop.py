"""The loop that all trainers share: off the CPU it saves now and then, and a copy may take its own steps."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
from helpers import TRAINERS, assert_same_training, checkpoint, log, refused, run, words

import common
import supervised
from disentangled_io.runs import RunFolder

pytestmark = pytest.mark.usefixtures("no_pictures")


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
        "run.replay(gradients, ": "gradients(",
        "run.step()": "run.scaler.step(optimizer); run.scaler.update()",
    }.items():
        assert ours in source
        source = source.replace(ours, theirs)
    Path("mine.py").write_text(source, encoding="utf-8")
    flags = words("--epochs 2 --batch-size 16 --dataset", tiny, "--out")
    runpy.run_path("mine.py")["main"]([*flags, "mine"])
    run("supervised", *flags, "ours")
    assert_same_training("mine", "ours")

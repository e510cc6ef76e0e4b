"""Exact resume, and what is kept when a run fails."""

import errno
import itertools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import release
import torch
from helpers import (
    TRAINERS,
    Forked,
    assert_same_training,
    checkpoint,
    load,
    log,
    patterned,
    refused,
    run,
    save_images,
)

import common
import simclr_ipirm

QUICK = "simclr_ipirm --arch mlp --partition none --batch-size 16 --out run --dataset"

pytestmark = pytest.mark.usefixtures("no_pictures")


def fail_while_saving(patch, epoch, error):
    """Raise once that epoch's checkpoint is written but not yet in place."""
    sync, saves = os.fsync, itertools.count(1)

    def failing(descriptor):
        if any(Path().glob("*/.checkpoint.pt.*.partial")) and next(saves) == epoch:
            raise error
        sync(descriptor)

    patch.setattr(os, "fsync", failing)


@pytest.mark.parametrize("method", TRAINERS)
def test_a_resumed_run_has_the_same_bits(method, tiny, monkeypatch):
    command = TRAINERS[method], "--dataset", tiny, "--epochs 3 --batch-size 16 --eval-every 2 --out"
    whole = run(*command, "whole")
    with monkeypatch.context() as patch:
        fail_while_saving(patch, 2, KeyboardInterrupt)
        assert "interrupted" in refused(*command, "broken")
    assert checkpoint("broken")["epoch"] == 1
    assert run(*command, "broken --resume") == whole
    assert_same_training("whole", "broken")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_real_signal(how, tiny):
    command = "simclr_ipirm --arch mlp --partition none --batch-size 8 --dataset", tiny, "--out"
    process = Forked(*command, "broken --epochs 10000")
    while process.returncode is None and not Path("broken/log.jsonl").exists():
        time.sleep(0.01)
    assert "another job is writing to broken" in refused(*command, "broken --resume --epochs 10000")
    os.kill(process.process.pid, how)
    output, _ = process.communicate()
    assert process.returncode and "Traceback" not in output and ("--resume" in output) == (how == signal.SIGINT)
    epochs = checkpoint("broken")["epoch"] + 2
    run(*command, "broken --resume --epochs", epochs)
    run(*command, "whole --epochs", epochs)
    assert_same_training("whole", "broken")


def test_a_torn_log_is_mended_and_more_epochs_are_allowed(tiny):
    run(QUICK, tiny, "--epochs 2")
    Path("run/log.jsonl").write_text(Path("run/log.jsonl").read_text()[:-20])
    run(QUICK, tiny, "--epochs 3 --resume")
    assert [row["epoch"] for row in log("run")] == [1, 2, 3]


def test_a_run_that_is_being_extended_has_no_results(tiny, monkeypatch):
    first = run(QUICK, tiny, "--epochs 1")
    fail_while_saving(monkeypatch, 2, KeyboardInterrupt)
    refused(QUICK, tiny, "--epochs 5 --resume")
    assert not Path("run/results.json").exists()
    assert json.loads(Path("run/results_after_1_epochs.json").read_text()) == first


@pytest.mark.parametrize("key", ["x_train", "x_test", "y_test"])
def test_one_changed_value_anywhere_in_the_arrays_stops_a_resume(key):
    labels = np.arange(300) % 3
    arrays = dict(
        x_train=patterned(labels, 5), y_train=labels, x_test=patterned(labels[:9], 5, seed=1), y_test=labels[:9].copy()
    )
    np.savez("set.npz", **arrays)
    run(QUICK, "set.npz --epochs 1")
    assert 1 not in load("set.npz").train.sample(64).rows  # which is all that format 1 looked at
    arrays[key][1:].flat[0] ^= 1
    np.savez("set.npz", **arrays)
    assert "other images, labels or splits" in refused(QUICK, "set.npz --epochs 2 --resume")


@pytest.mark.parametrize("dataset", ["set --labels t.csv", "set.npz"])
def test_a_run_resumes_on_its_stored_labels_however_they_are_read_by_then(dataset, monkeypatch):
    def write(labels):
        Path("t.csv").write_text("file,label\n" + "".join(f"{i:03d},{label}\n" for i, label in enumerate(labels)))
        np.savez("set.npz", images=patterned(range(20), 5), labels=labels)

    save_images("set", patterned(range(20), 5))
    write(["ant", "bee"] * 10)
    command = f"supervised --arch pixels --dataset {dataset} --out run"
    _, then = release.resume(command, "--epochs 1")
    with monkeypatch.context() as later:
        later.setattr("disentangled_io.tables._spell", lambda value, *_: value[::-1])
        later.setattr("disentangled_io.data.MAX_HELD_OUT", 2)
        assert load(*dataset.split()).classes == ["eeb", "tna"]
        assert release.resume(command, "--epochs 2")[1] == then
    write(["bee", "bee"] + ["ant", "bee"] * 9)
    assert "other images, labels or splits" in refused(command, "--epochs 3 --resume")


def test_a_folder_may_move_but_not_change():
    save_images("set", patterned(range(200), 4))
    run(QUICK, "set --epochs 1")
    os.rename("set", "moved")
    run(QUICK, "moved --epochs 2 --resume --cache-gb 0 --workers 0")
    unseen = min(set(range(200)) - set(load("moved").train.sample(64).rows))
    shutil.copy("moved/199.png", f"moved/{unseen:03d}.png")
    assert "other images, labels or splits" in refused(QUICK, "moved --epochs 3 --resume")


@pytest.mark.parametrize("again", ["", "--resume"])
def test_after_running_out_of_memory_a_smaller_batch_is_welcome(again, tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(simclr_ipirm, "step_loss", lambda *_: torch.empty(2**58))
        assert "out of memory. Lower --batch-size" in refused(QUICK, tiny, again)
    run(QUICK, tiny, again, "--batch-size 8 --epochs 1")
    assert checkpoint("run")["settings"]["batch_size"] == 8


@pytest.mark.parametrize("name", ["config.json", "split.csv", "partitions.csv", "curves.png"])
def test_a_users_file_is_never_overwritten(name, tiny):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    assert f"already holds {name}" in refused(QUICK, tiny, "--resume")
    assert os.listdir("run") == [name] and Path("run", name).read_text() == "mine"


def test_a_run_is_never_overwritten(tiny):
    run(QUICK, tiny, "--epochs 2")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "already holds a run" in refused(QUICK, tiny)
    assert "already holds a run" in refused("eval_transfer --checkpoint run --out run --dataset", tiny)
    assert "--lr was 0.001 and is now 0.5" in refused(QUICK, tiny, "--resume --lr 0.5")
    assert "--dataset was" in refused(QUICK, "cdigits --resume")
    assert "cannot be fewer" in refused(QUICK, tiny, "--resume --epochs 1")
    assert "run of simclr_ipirm.py" in refused("vaes --out run --resume --dataset", tiny)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_without_out_each_run_gets_a_folder_and_resume_takes_the_last(tiny):
    for flags in ("--epochs 1", "--epochs 1", "--epochs 2 --resume"):
        run("vaes --dataset", tiny, flags)
    assert [len(log(f"runs/vaes-tiny-{n}")) for n in (1, 2)] == [1, 2]


def test_a_full_disk(tiny, monkeypatch):
    fail_while_saving(monkeypatch, 2, OSError(errno.ENOSPC, "No space left on device"))
    assert "disk is full" in refused(QUICK, tiny)
    assert checkpoint("run")["epoch"] == 1 and not list(Path("run").glob(".*"))


def test_a_non_finite_loss(tiny, monkeypatch):
    run(QUICK, tiny, "--epochs 1")
    before, step = Path("run/checkpoint.pt").read_bytes(), simclr_ipirm.step_loss
    monkeypatch.setattr(simclr_ipirm, "step_loss", lambda *arguments: [v * torch.nan for v in step(*arguments)])
    assert "non-finite loss in epoch 2" in refused(QUICK, tiny, "--resume")
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_damaged_and_newer_checkpoints(tiny):
    run(QUICK, tiny, "--epochs 1")
    path, saved = Path("run/checkpoint.pt"), checkpoint("run")
    good = path.read_bytes()
    middle = len(good) // 2
    for damaged in (b"", good[:middle], good[:middle] + bytes(64) + good[middle + 64 :]):
        path.write_bytes(damaged)
        assert "run/checkpoint.pt is damaged" in refused(QUICK, tiny, "--resume")
    torch.save(saved | {"format": common.FORMAT + 1}, path)
    assert f"run/checkpoint.pt has format {common.FORMAT + 1}" in refused(QUICK, tiny, "--resume")


def test_the_run_folder_and_tensorboard(tiny):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(QUICK, tiny, "--epochs 2 --tensorboard --precision bf16")
    assert json.loads(Path("run/config.json").read_text())["settings"] == checkpoint("run")["settings"]
    scalars = events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in scalars] == pytest.approx([row["loss"] for row in log("run")])

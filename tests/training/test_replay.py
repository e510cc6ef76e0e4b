"""--replay gives the plain run's weights, and an edit that a graph cannot follow turns it off."""

import itertools
import random
import re
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TRAINERS, assert_same_training, checkpoint, patterned, refused, run, save_images
from pretend_graph import pretend_graphs

import common
import supervised

pytestmark = pytest.mark.usefixtures("no_pictures")
CASES = TRAINERS | {
    "muon": "simclr_ipirm --partition-start 1 --image-size 8 --blur 0.5 --separate-views --bn-groups 2",
    "anneal": "vaes --model anneal --arch mlp",
}
IN_FP16 = ("simclr", "moco", "simsiam", "kway", "supervised", "tc", "discont", "mix")


@pytest.fixture(autouse=True)
def no_scores(monkeypatch):
    monkeypatch.setattr(common, "probe", lambda *_, **__: {})


@pytest.mark.parametrize("case, precision", [*((case, "fp32") for case in CASES), *((c, "fp16") for c in IN_FP16)])
def test_a_replayed_run_has_the_same_bits_also_after_resuming(case, precision, monkeypatch, capsys):
    """Epochs of six steps, the last of them short, on photos that are not square. Its checks end early."""
    monkeypatch.setattr(common, "WARM_UP", 0)
    monkeypatch.setattr(common, "FIRST_CHECKS", 1)
    for label in range(2):
        save_images(f"photos/{label}", patterned([label] * 28, 24, seed=label)[:, :16])
    command = CASES[case], "--dataset photos --batch-size 7 --limit 43 --resume --precision", precision
    with pretend_graphs() as replays:
        for epochs in (2, 4):
            run(*command, "--epochs", epochs, "--no-replay --out plain")
            run(*command, "--epochs", epochs, "--out replayed")
    assert "not replayed" not in capsys.readouterr().out
    assert [replay.unchecked > 0 for replay in replays] == [False, True, False, True]
    assert_same_training("plain", "replayed")


# ---- Edits of the step of supervised.py, in epochs of 50 steps ------------------------------------------------------


def loss_of(run, net, augment, images, labels):
    return supervised.step_loss(net, augment(images, len(labels)), labels, run.args)


def weighted(weight, logged=True):
    """The loss times `weight(run, step)`. It is made anew for each run, so that both count from 0."""

    def edit():
        steps, own = itertools.count(), weight()

        def gradients(run, *rest):
            loss = loss_of(run, *rest)
            total = loss * own(run, next(steps))
            run.backward(total)
            return {"loss": total if logged else loss}

        return gradients

    return edit


def coin_of_its_own():
    generator = np.random.default_rng(0)
    return lambda run, step: 1 + (generator.random() < 0.5)


def reading_back(when):
    def edit():
        def gradients(run, *rest):
            loss = loss_of(run, *rest)
            if when(round(run.progress * 150 - 0.5)):
                loss.item()
            run.backward(loss)
            return {"loss": loss}

        return gradients

    return edit


def with_backward(backward):
    def edit():
        def gradients(run, *rest):
            loss = loss_of(run, *rest)
            backward(run, loss)
            return {"loss": loss}

        return gradients

    return edit


def freezing_the_bias_later(run, loss):
    run.backward(loss)
    if run.log:
        run.model.head.bias.grad = None


def keeping_a_mean(run, loss):
    run.backward(loss)
    run.model.encoder.mean = 0.9 * run.model.encoder.mean


def changing_an_argument():
    def gradients(run, net, augment, images, labels):
        run.backward(loss := loss_of(run, net, augment, images, labels))
        labels.zero_()
        return {"loss": loss}

    return gradients


def accumulating(run, loss):
    loss.backward()


def accumulating_later(run, loss):
    loss.backward() if run.log else run.backward(loss)


EDITS = {  # and what the message says
    "Python's coin": (weighted(lambda: lambda *_: 1 + (random.random() < 0.001)), "Python's random"),
    "NumPy's coin": (weighted(lambda: lambda *_: 1 + (np.random.rand() < 0.001)), "NumPy's random"),
    "the CPU's coin": (weighted(lambda: lambda *_: 1 + torch.rand(())), "the CPU's random"),
    "a coin of its own": (weighted(coin_of_its_own), "logged values differ"),
    "every fifth step": (weighted(lambda: lambda _, step: 1 + (step % 5 == 0)), "logged values differ"),
    "every fifth step, unlogged": (weighted(lambda: lambda _, step: 1 + (step % 5 == 0), False), "gradients differ"),
    "a ramp": (weighted(lambda: lambda run, _: run.progress), "logged values differ"),
    "a switch at epoch 3": (weighted(lambda: lambda run, _: 1 + (len(run.log) >= 2)), "logged values differ"),
    "a small weight is frozen": (with_backward(freezing_the_bias_later), "gradients differ"),
    "item": (reading_back(lambda _: True), r"waits for the GPU, at test_replay.py:\d+"),
    "item on the recorded step": (reading_back(lambda step: step % 6 == 0), "could not be recorded.*not permitted"),
    "a buffer is replaced": (with_backward(keeping_a_mean), "replaces a buffer"),
    "an argument is changed": (changing_an_argument, "changes an argument"),
    "gradients add up": (with_backward(accumulating), "adds to earlier gradients"),
    "gradients add up later": (with_backward(accumulating_later), "gradients differ"),
}


def train(out, flags="", images=100, call=run, **gpu):
    labels = np.arange(images) % 3
    np.savez("data.npz", x_train=patterned(labels, 8), y_train=labels, x_test=patterned([0], 8, 1), y_test=[0])
    random.seed(0)
    np.random.seed(0)
    with pretend_graphs(**gpu) as replays:
        command = "supervised --arch pixels --image-size 4 --jitter 0 --grey 0 --batch-size 2 --epochs 3"
        message = call(command, "--dataset data.npz --out", out, flags)
    return replays[0] if call is run else message


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_turns_the_replay_off_and_gives_the_plain_weights(name, monkeypatch, capsys):
    edit, why = EDITS[name]
    for out, flag in (("plain", "--no-replay"), ("replayed", "")):
        monkeypatch.setattr(supervised, "gradients", edit())
        replay = train(out, flag)
    (message,) = re.findall("From here on.*", capsys.readouterr().out)
    assert re.search(why, message) and f" {replay.unchecked} step(s) went unchecked" in message
    assert not replay.on and replay.graph is None
    assert_same_training("plain", "replayed")


def test_a_debug_mode_around_the_recording_would_stop_it():
    with pretend_graphs(), pytest.raises(RuntimeError, match="synchronizing"), torch.cuda.CUDAGraph():
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.rand(2, device="cpu")
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_spoilt_recording_on_older_torch_ends_in_advice_that_works(monkeypatch):
    """Epochs of five steps, so that two are saved before the thirteenth step is recorded."""

    def gradients(run, *rest):
        run.backward(loss := loss_of(run, *rest))
        if run.replay.steps == 13:
            loss.item()
        return {"loss": loss}

    monkeypatch.setattr(supervised, "gradients", gradients)
    message = train("replayed", images=10, call=refused, older_torch=True)
    assert re.search("not permitted.*Offset increment.*--no-replay --resume", message)
    assert checkpoint("replayed")["epoch"] == 2
    train("replayed", "--no-replay --resume", images=10, older_torch=True)
    train("plain", "--no-replay", images=10)
    assert_same_training("plain", "replayed")


@pytest.mark.parametrize("free, reserved, on", [(88, 12, True), (10, 12, False), (10, 25, True)])
def test_the_memory_of_other_processes_is_not_counted_on(free, reserved, on, capsys):
    assert train("run", "--epochs 1", free=free, reserved=reserved, allocated=10).on == on
    assert ("memory a second time" in capsys.readouterr().out) != on


@pytest.mark.parametrize("flag", ["", "--no-replay"])
def test_running_out_of_memory_names_the_replay_if_there_is_one(flag, monkeypatch):
    monkeypatch.setattr(common.Run, "step", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    message = train("run", flag, call=refused)
    assert "out of memory" in message and ("--no-replay" in message) == (not flag)


def test_full_and_short_batches_in_turn_are_nobodys_fault(capsys):
    replay = train("run", "--batch-size 16 --epochs 15", images=25)
    assert replay.steps == 30 and replay.on and "not replayed" not in capsys.readouterr().out


def test_a_loop_may_keep_what_a_step_returned(monkeypatch):
    kept, record = [], common.Run.record
    monkeypatch.setattr(common.Run, "record", lambda run, loss: kept.append(loss.detach()) or record(run, loss=loss))
    train("plain", "--no-replay")
    assert train("replayed").unchecked > 100 and kept[:150] == kept[150:]


def test_an_augmentation_of_your_own_is_never_replayed(capsys):
    Path("own.py").write_text("def views(x):\n    return x\n")
    np.savez("data.npz", images=patterned(np.arange(40) % 3, 8), labels=np.arange(40) % 3)
    with pretend_graphs() as replays:
        run("supervised --dataset data.npz --arch pixels --batch-size 2 --epochs 1 --augment own.py:views --out run")
    assert replays[0].recorded is None and "the CPU's random generator" in capsys.readouterr().out


@pytest.mark.parametrize("every, replayed", [(1, True), (2, False)])
def test_a_loop_that_clears_the_gradients_itself(every, replayed, monkeypatch, capsys):
    """After every step, or after every second one, so that two steps add up."""
    monkeypatch.setattr(supervised, "gradients", with_backward(accumulating)())
    steps = itertools.count(1)

    def step(run):
        if next(steps) % every == 0:
            run.optimizer.step()
            run.optimizer.zero_grad()

    monkeypatch.setattr(common.Run, "step", step)
    train("plain", "--no-replay")
    assert (train("replayed").unchecked > 0) == replayed
    assert ("no two steps in a row are alike" in capsys.readouterr().out) != replayed
    assert_same_training("plain", "replayed")


def test_which_steps_run_python_and_how_late_an_edit_in_mid_epoch_is_found(monkeypatch, capsys):
    """Epochs of 300 steps. The edit begins at step 320."""
    ran = []

    def weight(run, _):
        ran.append(run.replay.steps)
        return 1 + (run.replay.steps >= 320)

    monkeypatch.setattr(supervised, "gradients", weighted(lambda: weight)())
    train("run", "--epochs 2", images=600)
    assert ran == [*range(1, 12 + 1 + 20 + 1), 232, 301, *[500] * 101]  # the count stops with the replay
    assert "464 step(s) went unchecked before this, 198 of them since" in capsys.readouterr().out


@pytest.mark.parametrize(
    "replayed, plain, similar",
    [(1.009, 1, True), (1.011, 1, False), (1, torch.inf, True), (1, torch.nan, True), (torch.nan, 1, False)],
)
def test_the_gradients_norm_may_be_off_by_a_hundredth(replayed, plain, similar):
    assert common._similar_gradients(*([torch.ones(3) * each, None] for each in (replayed, plain))) == similar


@pytest.mark.parametrize(
    "flag, device, ranks, on",
    [("", "cuda:0", 1, True), ("", "cuda:0", 2, False), ("--replay", "cuda:0", 2, True)]
    + [("--no-replay", "cuda:0", 1, False), ("--replay", "cpu", 1, False)],
)
def test_it_is_the_default_on_one_gpu_alone(flag, device, ranks, on):
    args = common.with_flags(supervised.parse_args(flag.split()), device=device)
    with mock.patch.object(common, "world_size", lambda: ranks) if ranks > 1 else nullcontext():
        assert common.Replay(torch.nn.Linear(1, 1), args).on == on

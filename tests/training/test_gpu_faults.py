"""Faults that show only on a GPU, staged on the CPU: each script is told that its device is another."""

import importlib
import math
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import TRAINERS, checkpoint, log, run, words

import common

pytestmark = pytest.mark.usefixtures("no_pictures")


def train_as_on_a_gpu(*parts):
    """The scripts choose a GPU's kernels for any device but "cpu", and the CPU has those kernels too."""
    name, *argv = words(*parts)
    script = importlib.import_module(name)
    args = script.parse_args(argv)
    args.device = "cpu:0"
    script.train(args, common.load_data(args))


# ---- fp16 ------------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("method", ["moco", "simsiam"])
def test_sgd_survives_a_skipped_first_step(method, tiny, monkeypatch):
    """Fused SGD takes its momentum from `empty_like` and fills it in the first step, unless that step is skipped."""
    empty_like, overflows = torch.empty_like, [math.inf]

    def stale_memory(tensor, **options):
        fresh = empty_like(tensor, **options)
        return fresh.fill_(math.nan) if fresh.is_floating_point() else fresh

    class OverflowsOnce(torch.amp.GradScaler):
        def scale(self, loss):
            return super().scale(loss) * (overflows.pop() if overflows else 1)

    monkeypatch.setattr(torch, "empty_like", stale_memory)
    monkeypatch.setattr(torch.amp, "GradScaler", partial(OverflowsOnce, init_scale=8.0))
    flags = "--optimizer sgd --partition none --precision fp16 --epochs 1 --batch-size 12 --out run"
    train_as_on_a_gpu(TRAINERS[method], flags, "--dataset", tiny)

    saved = checkpoint("run")
    assert (saved["scaler"]["scale"], saved["scaler"]["_growth_tracker"]) == (4, 2)  # one step skipped, two taken
    momentum = torch.cat([state["momentum_buffer"].flatten() for state in saved["optimizer"]["state"].values()])
    assert momentum.isfinite().all() and momentum.any()


@pytest.mark.parametrize("method", ["moco", "simsiam"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_cpu_checkpoint_resumes_in_fp16_on_a_gpu(method, optimizer, tiny):
    """The scaler leaves unscaling to an optimiser that was built fused. A saved `fused=False` must not undo that."""
    command = TRAINERS[method], f"--optimizer {optimizer} --partition none --batch-size 12 --dataset", tiny
    for out in ("fp32", "fp16"):
        run(*command, "--epochs 1 --out", out)
        train_as_on_a_gpu(*command, f"--epochs 2 --resume --precision {out} --out {out}")
    assert log("fp16")[1]["loss"] == pytest.approx(log("fp32")[1]["loss"], abs=0.1)
    assert bool(checkpoint("fp16")["optimizer"]["param_groups"][0]["fused"]) == (optimizer == "adam")


# ---- Synchronised BatchNorm ------------------------------------------------------------------------------------------


class Distributed(Exception):
    pass


def batchnorm_layers(*parts):
    """The kinds of BatchNorm in the model that a script would train on two GPUs."""

    def stop(model, **_):
        raise Distributed({type(layer).__name__ for layer in model.modules() if "BatchNorm" in type(layer).__name__})

    with mock.patch("common.world_size", lambda: 2), mock.patch("common.DistributedDataParallel", stop):
        with pytest.raises(Distributed) as stopped:
            train_as_on_a_gpu(*parts)
    return stopped.value.args[0]


@pytest.mark.parametrize("method", ["simclr", "moco", "simsiam", "supervised", "discont", "mix"])
def test_synchronised_batchnorm_is_a_flag_that_only_simsiam_sets(method, tiny):
    command = TRAINERS[method], "--dataset", tiny
    assert ("SyncBatchNorm" in batchnorm_layers(*command)) == (method == "simsiam")
    assert batchnorm_layers(*command, "--sync-batchnorm") == {"SyncBatchNorm"}
    assert "SyncBatchNorm" not in batchnorm_layers(*command, "--no-sync-batchnorm")


# ---- --compile -------------------------------------------------------------------------------------------------------


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its Module.compile passes over a plain nn.Sequential")
def test_compile_traces_the_encoder_and_changes_no_result(tiny):
    """Through torch's aot_eager backend, which traces both passes as the default does, but generates no code."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    command = "simclr_ipirm --arch cnn --partition none --epochs 2 --limit 12 --dataset", tiny
    run(*command, "--out eager")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        run(*command, "--compile --out compiled")
    assert graphs, "nothing was compiled"
    assert [row["loss"] for row in log("compiled")] == pytest.approx([row["loss"] for row in log("eager")], rel=1e-3)
    assert list(checkpoint("compiled")["encoder"]) == list(checkpoint("eager")["encoder"])

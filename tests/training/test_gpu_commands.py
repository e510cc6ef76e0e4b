"""Every script's whole command on the pretend GPU, and planted bugs that it must catch.

All cases share one subprocess. To run some alone, from the root:

  PYTHONPATH=.:tests python tests/training/test_gpu_commands.py moco fewshot
"""

import importlib
import json
import math
import os
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pretend_gpu
import pytest
import torch
from helpers import (
    ROOT,
    TRAINERS,
    Forked,
    assert_same_training,
    checkpoint,
    finish,
    log,
    patterned,
    save_encoder,
    save_images,
    without_pictures,
)
from pretend_gpu import DEVICE, State

import common
import eval_transfer
from benchmarks import gpu

SCRIPTS = {path.stem for path in ROOT.glob("*.py")} - {"common"}
TINY = "--dataset tiny.npz --epochs 1 --limit 12"
PHOTOS = "--dataset photos --image-size 16 --epochs 1"
STREAMED = "--cache-gb 0 --workers 0"
TRANSFER = "eval_transfer --checkpoint cnn.pt --dataset tiny.npz"
EPISODES = "--ways 3 --shots 2 --queries 2 --episodes 3 --epochs 2"
FINETUNE = "--protocol finetune --steps 2 --lr 0.01 --weight-decay 0"

COMMANDS = [  # besides TRAINERS
    f"simclr_ipirm {TINY} --arch convnet --blur 1 --loss dcl --partition random --partition-start 0 --bn-groups 2",
    f"simclr_ipirm {TINY} --partition none",
    f"simclr_ipirm {TINY} --init cnn.pt --partition none --precision bf16 --eval-every 1",
    f"simclr_ipirm {PHOTOS} --arch mlp --partition-start 0 --partition random",
    f"simclr_ipirm {PHOTOS} --arch mlp --partition none {STREAMED}",
    f"supervised {PHOTOS} --arch resnet18 --limit 4 --init resnet18.pt",
    f"vaes {PHOTOS} --model anneal {STREAMED}",
    "eval_disentangle --checkpoint cnn.pt --dataset cdigits --train-size 60 --test-size 30 --fast --jobs 1",
    f"{TRANSFER} --protocol knn --baselines",
    f"{TRANSFER} --protocol knn --seed 1",  # from the cached features
    f"{TRANSFER} --protocol linear",
    f"{TRANSFER} --protocol linear --probe adam --epochs 1",
    f"{TRANSFER} --protocol linear --probe sgd --epochs 1 --precision fp16",
    f"{TRANSFER} --protocol linear --probe lars --epochs 1 --precision bf16",
    f"{TRANSFER} {FINETUNE} --precision fp16",
    f"{TRANSFER} --protocol fewshot {EPISODES}",
    f"{TRANSFER} --protocol ifsl {EPISODES} --clusters 2",
    f"eval_transfer --checkpoint cnn.pt --dataset photos {FINETUNE} --augment crop {STREAMED}",
    "nico_ood --checkpoint cnn.pt --dataset tree --epochs 3 --test-seen 2 --test-unseen 2 --precision bf16",
    "visualize_filters --checkpoint cnn.pt --dataset tiny.npz --limit 4",
    f"kway_ipirm --arch mlp {PHOTOS} --partition-start 0 --partition random --subset-size 4 --precision fp16",
    "embed --checkpoint cnn.pt --dataset tiny.npz",
    f"embed --checkpoint cnn.pt --dataset photos {STREAMED} --precision fp16",
]


def write_inputs():
    labels = np.arange(49) % 3
    images = patterned(labels)
    np.savez("tiny.npz", x_train=images[:37], y_train=labels[:37], x_test=images[37:], y_test=labels[37:])
    for label in range(3):
        photos = patterned([label] * 6, 32, seed=label)
        save_images(f"photos/{label}", [*photos[:3, :20], *photos[3:, :, :24]])  # wide, and tall
        for seed, context in enumerate(("day", "night", "fog")):
            save_images(f"tree/{label}/{context}", patterned([label] * 5, seed=seed))
    save_encoder("cnn.pt", "cnn")
    save_encoder("resnet18.pt", "resnet18")


# ---- Cases: each raises if it fails ----------------------------------------------------------------------------------


def on(device, command, *more, out=None, pictures=False):
    """Run a command, in fp32 unless it says otherwise, and return its folder."""
    out, before = out or Path(tempfile.mkdtemp(dir=".")), State.operations
    script, *argv = f"{command} {' '.join(more)} --device {device}".split()
    with nullcontext() if pictures else without_pictures():
        importlib.import_module(script).main(["--precision", "fp32", *argv, "--out", str(out)])
    assert (State.operations - before > 10) == (device == DEVICE), "the work was not done on the device"
    return out


def whole_command(command):
    out = on(DEVICE, command)
    assert json.loads((out / "config.json").read_text())["settings"]["device"] == DEVICE
    assert (out / "results.json").exists() or (out / "embeddings.npz").exists()


def trains_as_on_the_cpu(command):
    """Then the CPU's checkpoint goes on in fp16."""
    cpu, device = on("cpu", command, TINY), on(DEVICE, command, TINY, pictures=True)
    assert log(device)[0]["loss"] == pytest.approx(log(cpu)[0]["loss"], rel=1e-4)
    on(DEVICE, command, TINY, "--epochs 2 --resume --precision fp16", out=cpu)
    assert math.isfinite(log(cpu)[1]["loss"]) and checkpoint(cpu)["scaler"]["scale"] > 0


def resumes_exactly_and_then_on_the_cpu():
    command = f"{TRAINERS['simclr']} {TINY} --partition random"
    whole, broken = on(DEVICE, command, "--epochs 2"), on(DEVICE, command)
    on(DEVICE, command, "--epochs 2 --resume", out=broken)
    assert_same_training(whole, broken)
    assert len(log(on("cpu", command, "--epochs 3 --resume", out=broken))) == 3


def images_kept_on_the_device_or_sent_to_it():
    command, queries = f"{TRAINERS['supervised']} {TINY}", State.memory_queries
    kept = on(DEVICE, command)
    with mock.patch.object(State, "free_memory", 0):
        assert_same_training(kept, on(DEVICE, command))
    assert State.memory_queries > queries


def a_cold_loss_needs_float64(name):
    command = f"{TRAINERS[name]} {TINY} --partition random --temperature 0.02"
    with pytest.raises(TypeError, match="no float64"):
        on(DEVICE, command)
    with mock.patch.object(State, "has_float64", True):
        assert math.isfinite(log(on(DEVICE, command))[0]["loss"])


def autocast_is_in_force():
    layer = torch.nn.Linear(2, 2).to(DEVICE)
    with common.autocast(common.Args(device=DEVICE, precision="fp16")):
        y = layer(torch.ones(1, 2, device=DEVICE))
        assert (y.dtype, y.sum().dtype) == (torch.float16, torch.float32)


def the_benchmark_steps_and_times_on_the_device():
    args = gpu.parse_args(["--device", DEVICE, "--small"])
    assert "cosine is 1.0000" in gpu.compare_step("fp32", args)
    with without_pictures():
        assert "400 epochs" in gpu.speed(args)


def before(name, change):
    """Patch common.NAME, so that its arguments go through `change` first."""
    function = getattr(common, name)
    return mock.patch.object(common, name, lambda *args, **options: function(*change(*args), **options))


def seeded_noise(x):
    return x + torch.randn(x.shape, device=x.device, generator=torch.Generator())


PLANTED = {  # a bug that a CPU forgives, and what the pretend GPU must say
    "a constant made on the CPU": (before("rotate_hue", lambda x, turns: (x * torch.ones(3, 1, 1), turns)), "same dev"),
    "labels left on the CPU": (before("knn_scores", lambda x, y, *rest: (x, y.cpu(), *rest)), "cannot index"),
    "a model that is never moved": (mock.patch("common.distribute", lambda model, *_: model), "same device"),
    "NumPy on the device": (
        before("accuracies", lambda x, *rest: (torch.tensor(np.asarray(x.detach())), *rest)),
        "numpy",
    ),
    "a generator on the CPU": (before("grey", lambda x: [seeded_noise(x)]), "generator"),
    "float64 on the device": (before("grey", lambda x: [x.double().float()]), "no float64"),
    "a checkpoint saved from the device": (
        mock.patch("disentangled_io.runs.tree_map_only", lambda *given: given[-1]),
        "was saved",
    ),
}


def is_caught(bug, message):
    command = f"simclr_ipirm {TINY} --arch mlp --partition none"
    with bug:
        on("cpu", command)
        with pytest.raises((RuntimeError, TypeError), match=message):
            on(DEVICE, command)


CASES = {
    **{f"trainer {name}": partial(trains_as_on_the_cpu, command) for name, command in TRAINERS.items()},
    **{command: partial(whole_command, command) for command in COMMANDS},
    **{f"float64 in {name}": partial(a_cold_loss_needs_float64, name) for name in ("simclr", "moco")},
    **{f"planted: {name}": partial(is_caught, *bug) for name, bug in PLANTED.items()},
    "resume": resumes_exactly_and_then_on_the_cpu,
    "resident images": images_kept_on_the_device_or_sent_to_it,
    "autocast": autocast_is_in_force,
    "benchmark": the_benchmark_steps_and_times_on_the_device,
}


def run_cases(wanted):
    """Print "passed" or "FAILED" for each case whose name holds one of `wanted`."""
    pretend_gpu.install()
    torch.set_num_threads(1)
    mock.patch("matplotlib.figure.Figure.savefig").start()  # by then a picture's tensors have all been read
    fit = common.fit_logistic
    common.fit_logistic = lambda *args, **options: fit(*args, **options | {"steps": 2})  # more would run no other line
    eval_transfer.MIN_PROBE_STEPS = 0
    write_inputs()
    for name, case in CASES.items():
        if any(part in name for part in wanted):
            began = time.process_time()
            try:
                with redirect_stdout(StringIO()):
                    case()
                print(f"passed {name} ({time.process_time() - began:.1f} s)", flush=True)
            except (Exception, SystemExit, pytest.fail.Exception):
                print(f"FAILED {name}\n{traceback.format_exc(-6)}", flush=True)


# ---- Tests -----------------------------------------------------------------------------------------------------------


def test_every_case_passes_on_the_pretend_gpu():
    output = finish(Forked(Path(__file__).stem))
    assert sum(line.startswith("passed ") for line in output.splitlines()) == len(CASES), output


def test_every_script_has_a_command():
    assert {command.split()[0] for command in (*TRAINERS.values(), *COMMANDS)} == SCRIPTS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["IPIRM_CACHE"] = str(Path(folder, "cache"))
        run_cases(sys.argv[1:] or [""])

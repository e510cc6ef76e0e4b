"""Try this project on your GPU, and print a report to paste into a bug report. It needs no data and no download.

python -m benchmarks.gpu                         every check
python -m benchmarks.gpu compile speed           those whose names hold one of these words
python -m benchmarks.gpu --device cpu --small    tiny networks, to check the checks

The checks, and when they pass:

  a SimCLR step at each precision     its loss and gradient are within TOLERANCES of those in fp32 on the CPU
  every script and protocol           it ends without an error; a trainer stops at a non-finite loss or weight
  SimCLR, MoCo and SimSiam at each    likewise, as do SimCLR and a VAE with --compile; in fp16, the scaler must also
  precision                           take a step
  resuming                            SimCLR, and MoCo from a CPU in fp16, go on from a checkpoint, and again on the CPU
  torchrun, if there are two GPUs     SimCLR and SimSiam end without an error, and with --replay it stays on
  the speed of the STL-10 preset      it runs; if memory is short, lower --batch-size
  the replay of every trainer, also   --replay stays on, takes steps unchecked, and ends with --no-replay's weights,
  in fp16 and after resuming          bit for bit

Times are those of a script's own loop on random pixels, over 32 steps that come after the replay's first checks. The
two-way IP-IRM scripts have 8 partitions by then. The few images stay on the GPU, which the real STL-10 does only if
about 23 GB are free.

The speed check prints images/s, peak memory, and the hours that 400 epochs would take without searches, probes and
checkpoints. The target is 95% of the bare encoder: its forward and backward passes on two ready views, in one pass or
in the preset's four, whichever is faster.

Each replay check times a plain step and a replayed one. SimCLR's also time --compile, and lightly's SimCLR on the same
network if that is installed: pip install ".[peer]". "A rank of four" is one GPU with a quarter of the batch, so it
leaves out the ranks' communication.

Checks run in a worker process, which is replaced after a failure: an error on a GPU can spoil all later work in its
process. The status is 1 if any check failed. A missed speed target is reported, and is no failure.
"""

import argparse
import copy
import importlib
import importlib.util
import io
import json
import math
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import joblib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import common
import simclr_ipirm
from benchmarks.peer import train_with_lightly
from common import Args
from disentangled_io.commands import HelpFormatter

ROOT = Path(__file__).resolve().parents[1]
Check = Callable[[], str]  # it returns what it found, and raises if it fails

# ---- Whole commands --------------------------------------------------------------------------------------------------

SEARCH = "--partition-start 0"
TRAINERS = {
    "simclr": f"simclr_ipirm {SEARCH}",
    "i-mix": f"simclr_ipirm {SEARCH} --mixup 1",
    "moco": f"moco_ipirm {SEARCH} --optimizer sgd --queue-size 64",
    "simsiam": f"simsiam_ipirm {SEARCH} --optimizer sgd",
    "kway": f"kway_ipirm {SEARCH} --subset-size 4",
    "supervised": "supervised --mixup 0.5",
    "vaes": "vaes --model factor --image-size 32",
    "discont": "discont --width 2 --chunk-dim 4 --image-size 32",
    "mix": "mix --width 2 --num-chunks 2 --chunk-dim 4 --image-size 64",
}
TRANSFER = "eval_transfer --dataset photos --protocol"
EPISODES = "--ways 3 --shots 2 --queries 2 --episodes 4 --epochs 2"
EVALUATIONS = {
    "disentangle": "eval_disentangle --dataset cdigits --train-size 60 --test-size 30 --fast --jobs 1",
    "knn": f"{TRANSFER} knn",
    "logistic": f"{TRANSFER} linear",
    "adam probe": f"{TRANSFER} linear --probe adam --epochs 500",
    "finetune": f"{TRANSFER} finetune --steps 2 --lr 0.01 --weight-decay 0 --augment crop",
    "fewshot": f"{TRANSFER} fewshot {EPISODES}",
    "ifsl": f"{TRANSFER} ifsl {EPISODES} --clusters 2",
    "nico": "nico_ood --dataset photos --epochs 3 --test-seen 1 --test-unseen 1",
    "filters": "visualize_filters --dataset photos --limit 4 --clusters 2 --examples 1",
    "embed": "embed --dataset photos",
}


def write_inputs() -> None:
    """Photos of three classes in three contexts, and an untrained encoder, so that no check depends on another."""
    rng = np.random.default_rng(0)
    for label, context, number in np.ndindex(3, 3, 4):
        pixels = rng.integers(100, size=(32, 40, 3), dtype=np.uint8)
        pixels[:, :, label] += 150
        path = Path(f"photos/class_{label}/context_{context}/{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    common.seed(0)
    encoder = common.Encoder(common.EncoderSpec("cnn", 32, dim=8))
    saved = {"format": common.FORMAT, "encoder_spec": asdict(encoder.spec), "encoder": encoder.net.state_dict()}
    torch.save(saved, "encoder.pt")


def run(command: str, device: str, out: str | None = None) -> str:
    """Call a script's `main`, and return the folder that it wrote to."""
    script, *flags = command.split()
    out = out or tempfile.mkdtemp(dir=".")
    print(f"$ python {script}.py {' '.join(flags)} --device {device}")
    importlib.import_module(script).main([*flags, "--device", device, "--out", out])
    return out


def read_log(folder: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def training(name: str, args: Args) -> str:
    command = f"{TRAINERS[name]} --dataset photos --batch-size 16 --epochs 1"
    if name in ("vaes", "discont", "mix"):  # they have encoders of their own
        return command
    return command + (" --arch mlp --image-size 8" if args.small else " --arch resnet18 --image-size 32")


def train(name: str, flags: str, args: Args) -> str:
    """A trainer stops by itself if its loss or its weights are not finite."""
    (row,) = read_log(run(f"{training(name, args)} {flags}", args.device))
    return f"loss {row['loss']:.4g}"


def train_in_fp16(name: str, args: Args) -> str:
    """The scaler may skip the first steps, so there must be enough steps for it to settle."""
    out = run(f"{training(name, args)} --partition none --precision fp16 --batch-size 4 --epochs 3", args.device)
    scaler = common.read_weights(Path(out, "checkpoint.pt"))["scaler"]
    steps = 3 * len(common.split_batches(torch.arange(30), 4))
    skipped = round(math.log2(2**16 / scaler["scale"]))  # the scale starts at 2¹⁶, and each skipped step halves it
    if skipped >= steps:
        raise AssertionError("the loss scaler skipped every step")
    return f"loss {read_log(out)[-1]['loss']:.4g}, {skipped} of {steps} steps skipped"


def evaluate(name: str, args: Args) -> str:
    run(f"{EVALUATIONS[name]} --checkpoint encoder.pt", args.device)
    return ""


def resume(name: str, first_device: str, precision: str, args: Args) -> str:
    """An epoch on `first_device`, a second on the device under test, and a third on the CPU."""
    command = f"{training(name, args)} --partition random --resume"
    out = run(command, first_device)
    (first,) = read_log(out)
    run(f"{command} --epochs 2 --precision {precision}", args.device, out)
    run(f"{command} --epochs 3", "cpu", out)
    rows = read_log(out)
    if len(rows) != 3 or rows[0] != first:
        raise AssertionError("the run did not go on from its checkpoint")
    return "losses " + ", ".join(f"{row['loss']:.4g}" for row in rows)


ON_TWO_GPUS = (
    "simclr --no-replay",
    "simclr --replay",
    "simsiam --no-replay",
    "simsiam --replay --no-sync-batchnorm",  # a synchronised BatchNorm waits for the GPU
)


def on_two_ranks(command: str, args: Args) -> str:
    """Eight epochs of six equal steps, which are enough to record one and to get past its first checks."""
    name, _, own = command.partition(" ")
    script, *flags = f"{training(name, args)} --limit 24 --batch-size 4 --epochs 8 --partition random {own}".split()
    out = tempfile.mkdtemp(dir=".")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    launch += [str(ROOT / f"{script}.py"), *flags, "--device", torch.device(args.device).type, "--out", out]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as torchrun:
        try:
            print(output := torchrun.communicate(timeout=args.timeout / 2)[0])
        finally:
            torchrun.terminate()  # before the worker's own time is up, so that torchrun can end its ranks
    if torchrun.returncode:
        raise AssertionError(f"torchrun ended with status {torchrun.returncode}")
    if turned_off := re.search("steps are not replayed.*", output):
        raise AssertionError(turned_off[0])
    return f"loss {read_log(out)[-1]['loss']:.4g}"


# ---- One step, against the CPU ---------------------------------------------------------------------------------------

TOLERANCES = {"fp32": (0.005, 0.99), "fp16": (0.01, 0.97), "bf16": (0.03, 0.9)}  # (loss's error, gradients' cosine)


def compare_step(precision: str, args: Args) -> str:
    """SimCLR's loss and gradient with 8 partitions, from the same weights and views as in fp32 on the CPU."""
    flags = simclr_ipirm.parse_args(f"--preset stl10 --arch {'cnn' if args.small else 'convnet'} --device cpu".split())
    common.seed(0)
    model = simclr_ipirm.build_model(common.Encoder.from_args(flags), flags)
    images = F.interpolate(torch.randint(256, (32, 3, 4, 4), dtype=torch.uint8), 32)  # coloured squares
    augment = common.Augment.from_args(flags)
    inputs = augment(images), augment(images), torch.randint(2, (32, 8)).float()

    def step(device: str, precision: str) -> tuple[float, Tensor]:
        settings = common.with_flags(flags, device=device, precision=precision)
        net = common.distribute(copy.deepcopy(model), settings)
        x1, x2, sides = (tensor.to(device) for tensor in inputs)
        loss, _ = simclr_ipirm.step_loss(net, x1, x2, sides, settings)
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        return loss.item(), torch.cat([gradient.flatten().cpu() for gradient in gradients]).double()

    wanted, wanted_gradient = step("cpu", "fp32")
    loss, gradient = step(args.device, precision)
    cosine = F.cosine_similarity(gradient, wanted_gradient, dim=0).item()
    found = f"loss {loss:.5f}, CPU {wanted:.5f}; the gradients' cosine is {cosine:.4f}"
    most_error, least_cosine = TOLERANCES[precision]
    if not (abs(loss / wanted - 1) <= most_error and cosine >= least_cosine):
        raise AssertionError(f"{found}. Allowed: {most_error:.1%} and {least_cosine}")
    return found


# ---- Timing a script's own loop --------------------------------------------------------------------------------------

UNTIMED = common.WARM_UP + 2 + common.FIRST_CHECKS  # an epoch's steps until a graph is watched, recorded and checked
EIGHT = "--partition random --partition-start 0 --partition-every 1 --epochs 8"  # partitions, in the last epoch
SMALL = {"vaes": "--arch mlp", "discont": "--width 2", "mix": "--width 2 --num-chunks 2"}  # the others take "cnn"


class Timed(NamedTuple):
    settings: Args
    weights: Tensor
    milliseconds: float  # a step, in the last epoch
    unchecked: int  # replays


def steps_in_an_epoch(args: Args) -> int:
    return UNTIMED + (2 if args.small else 32)


def on_random_images(command: str, batch: int, side: int, args: Args) -> str:
    """Write an epoch of them, and return the command that trains on those."""
    count, rng = steps_in_an_epoch(args) * batch, np.random.default_rng(0)
    images, labels = rng.integers(256, size=(count + 2, side, side, 3), dtype=np.uint8), np.arange(count + 2) % 2
    np.savez("steps.npz", x_train=images[2:], y_train=labels[2:], x_test=images[:2], y_test=labels[:2])
    if args.small:
        command += f" --epochs 2 {SMALL.get(command.split()[0], '--arch cnn')}"
    return f"{command} --dataset steps.npz --batch-size {batch} --device {args.device}"


def timed_run(command: str, deterministic: bool = False) -> Timed:
    """With --resume, the run first stops after one epoch. It fails if it should replay, and does not."""
    script, *flags = command.split()
    print(f"$ python {script}.py {' '.join(flags)}")
    module, track, out = importlib.import_module(script), common.Run.track, tempfile.mkdtemp(dir=".")
    settings = module.parse_args([*flags, "--out", out])
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = not deterministic, deterministic
    found: dict[str, Any] = {}

    def clock() -> float:
        torch.zeros(1, device=settings.device).item()  # it waits for the device
        return 1000 * time.perf_counter()

    def timed_track(run: common.Run, batches: Any, epoch: int) -> Iterator[Any]:
        steps, should_replay = len(run.data.train) // settings.batch_size, run.replay.on
        for step, batch in enumerate(track(run, batches, epoch), 1):
            yield batch
            if step == UNTIMED:
                start = clock()
            if step == steps:
                found.update(milliseconds=(clock() - start) / (steps - UNTIMED), unchecked=run.replay.unchecked)
        if should_replay and not run.replay.on:
            raise AssertionError(f"the replay was turned off in epoch {epoch + 1}")

    with mock.patch.object(common.Run, "track", timed_track):
        if settings.resume:
            run(f"{command} --epochs 1", settings.device, out)
        model = module.train(settings, common.load_data(settings)).model
    weights = torch.cat([value.flatten().cpu().double() for value in model.state_dict().values()])
    return Timed(settings, weights, **found)


# ---- The STL-10 preset's speed ---------------------------------------------------------------------------------------

STL10_IMAGES = 105_000
TARGET = 0.95  # of the bare encoder's images/s


def speed(args: Args) -> str:
    """With as many partitions as 400 epochs end with."""
    batch, steps, partitions = (4, 2, 2) if args.small else (args.batch_size, 12, 8)
    cuda = args.device.startswith("cuda") and torch.cuda.is_available()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    timed = timed_run(on_random_images(f"simclr_ipirm --preset stl10 {EIGHT}", batch, 96, args))
    settings, ours = timed.settings, 1000 * batch / timed.milliseconds
    memory = f"{torch.cuda.max_memory_reserved() / 2**30:.2f} GiB" if cuda else "measured only on CUDA"

    passes = 2 * settings.bn_groups  # a pass for each view and BatchNorm group
    in_passes, at_once = bare_speed(settings, passes, steps), bare_speed(settings, 1, steps)
    share = ours / max(in_passes, at_once)
    verdict = "met" if share >= TARGET else "MISSED"
    return (
        f"{settings.arch}, batch {batch}, {settings.precision}, {partitions} partitions\n"
        f"training: {ours:,.0f} images/s\n"
        f"bare encoder: {at_once:,.0f} images/s in one pass, {in_passes:,.0f} in the preset's {passes}\n"
        f"share of the faster: {share:.1%} (target on a GPU {TARGET:.0%}, {verdict})\n"
        f"peak memory: {memory}\n"
        f"400 epochs: {400 * STL10_IMAGES / ours / 3600:,.1f} hours, without searches, probes and checkpoints"
    )


def bare_speed(settings: Args, passes: int, steps: int) -> float:
    """Images/s of the encoder's forward and backward passes alone, on two ready views of each image."""
    encoder = common.Encoder.from_args(settings)
    common.distribute(encoder, settings)
    views = torch.rand(2 * settings.batch_size, 3, settings.image_size, settings.image_size, device=settings.device)
    parts = views.contiguous(memory_format=torch.channels_last).tensor_split(passes)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            encoder.zero_grad()
            with common.autocast(settings):
                features = torch.cat([encoder.net(part) for part in parts])
            features.float().mean().backward()
        features.detach().cpu()  # it waits for the device
        return time.perf_counter() - start

    seconds(3)  # cuDNN chooses its kernels
    return steps * settings.batch_size / seconds(steps)


# ---- Steps as CUDA graphs --------------------------------------------------------------------------------------------

REPLAYS = {  # name: (command, batch size, the images' side)
    "STL-10": (f"simclr_ipirm --preset stl10 {EIGHT}", 256, 96),
    "STL-10, a rank of four": (f"simclr_ipirm --preset stl10 --bn-groups 1 {EIGHT}", 64, 96),
    "ResNet-18": (f"simclr_ipirm --preset cifar100 --arch resnet18 {EIGHT}", 256, 32),
    "quicknet": (f"simclr_ipirm {EIGHT}", 256, 32),
    "quicknet in fp16": (f"simclr_ipirm --precision fp16 {EIGHT}", 256, 32),
    "quicknet, resumed": (f"simclr_ipirm --resume {EIGHT}", 256, 32),
    "i-Mix": (f"simclr_ipirm --mixup 1 {EIGHT} --epochs 2", 256, 32),
    "MoCo": (f"moco_ipirm --preset cifar100 {EIGHT}", 256, 32),
    "SimSiam": (f"simsiam_ipirm --preset cifar100 {EIGHT}", 256, 32),
    "k-way": ("kway_ipirm --epochs 2", 256, 32),
    "the labelled baseline": ("supervised --epochs 2", 256, 32),
    "β-TCVAE": ("vaes --model tc --epochs 2", 128, 64),
    "FactorVAE": ("vaes --model factor --epochs 2", 128, 64),
    "DisCont": ("discont --epochs 2", 64, 64),
    "MIX": ("mix --epochs 2", 64, 64),
}


def replay(name: str, args: Args) -> str:
    """Two runs with deterministic kernels compare the weights, and others with the usual ones are timed."""
    command, batch, side = REPLAYS[name]
    command = on_random_images(command, 4 if args.small else batch, side, args)
    variants = {"plain": "--no-replay", "replayed": "--replay"}
    plain, replayed = (timed_run(f"{command} {flag}", deterministic=True) for flag in variants.values())
    if not torch.equal(plain.weights, replayed.weights):
        again = timed_run(f"{command} --no-replay", deterministic=True)
        gap, own_gap = ((plain.weights - other.weights).abs().max() for other in (replayed, again))
        raise AssertionError(f"the weights differ by {gap:.2g}, and two plain runs' by {own_gap:.2g}")

    is_simclr = command.startswith("simclr_ipirm") and not re.search("--mixup|--precision|--resume", command)
    if is_simclr and not args.small:
        variants["replayed with --compile"] = "--replay --compile"
    runs = {how: timed_run(f"{command} {flags}") for how, flags in variants.items()}
    if not all(run.unchecked for run in (replayed, *runs.values()) if run.settings.replay):
        raise AssertionError("a run with --replay took no unchecked replay")

    times = {how: run.milliseconds for how, run in runs.items()}
    if is_simclr and importlib.util.find_spec("lightly"):
        times["lightly"] = lightly_step(plain.settings)
    speeds = [f"{how}: {ms:.1f} ms a step ({times['plain'] / ms:.2f}×)" for how, ms in times.items()]
    return "\n".join([f"equal weights, after {replayed.unchecked} unchecked replays", *speeds])


def lightly_step(settings: Args) -> float:
    """Milliseconds, in its second epoch, with a worker on every core but one."""
    data = common.load_data(settings)
    _, seconds = train_with_lightly(data, common.with_flags(settings, epochs=2), workers=joblib.cpu_count() - 1)
    return 1000 * seconds[-1] / (len(data.train) // settings.batch_size)


# ---- The list of checks ----------------------------------------------------------------------------------------------


def list_checks(args: Args) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    for precision in TOLERANCES:
        checks[f"step in {precision}"] = partial(compare_step, precision, args)
    for name in TRAINERS:
        checks[name] = partial(train, name, "", args)
    for name in EVALUATIONS:
        checks[name] = partial(evaluate, name, args)
    for name in ("simclr",) if args.small else ("simclr", "moco", "simsiam"):
        checks[f"{name} in fp32"] = partial(train, name, "--precision fp32 --partition random", args)
        checks[f"{name} in bf16"] = partial(train, name, "--precision bf16 --partition random", args)
        checks[f"{name} in fp16"] = partial(train_in_fp16, name, args)
    checks["simclr resumed"] = partial(resume, "simclr", args.device, "auto", args)
    checks["moco resumed from a CPU in fp16"] = partial(resume, "moco", "cpu", "fp16", args)
    checks["speed of the STL-10 preset"] = partial(speed, args)
    for name in ("simclr",) if args.small else ("simclr", "vaes"):
        flags = "--compile --limit 16" + " --partition none" * (name == "simclr")  # one shape of batch
        checks[f"{name} with --compile"] = partial(train, name, flags, args)
    for name in REPLAYS if args.device.startswith("cuda") else ():
        if name != "i-Mix" or torch.__version__ >= "2.8":  # before that, `checkpoint` cannot be recorded
            checks[f"replay of {name}"] = partial(replay, name, args)
    if args.device.startswith("cuda") and torch.cuda.device_count() > 1:
        for command in ON_TWO_GPUS:
            checks[f"two GPUs: {command}"] = partial(on_two_ranks, command, args)
    return checks


# ---- Running them ----------------------------------------------------------------------------------------------------


class Outcome(NamedTuple):
    passed: bool
    text: str


def attempt(check: Check) -> Outcome:
    """A failure comes with the check's commands, the end of what it printed, and the end of its traceback."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            return Outcome(True, check())
    except (Exception, SystemExit) as error:
        lines = [line for line in printed.getvalue().splitlines() if line and not line.startswith("Settings:")]
        commands = [line for line in lines[:-30] if line.startswith("$ ")]
        summary = traceback.format_exception_only(error)[0].splitlines()[0]
        trace = traceback.format_exc(-8).splitlines()[-40:]
        return Outcome(False, "\n".join([summary, *commands, *lines[-30:], *trace]))


def work(pipe: Connection) -> None:
    os.environ["IPIRM_CACHE"] = os.path.abspath("cache")  # no feature comes from an earlier run
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # so that cuBLAS rounds alike on every stream
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(attempt(pipe.recv()))


def in_workers(checks: Mapping[str, Check], timeout: float) -> Iterator[tuple[str, Outcome]]:
    """Each check's outcome, even if an earlier one crashed its process or never ended."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    waiting = list(checks)
    while waiting:
        pipe, workers_end = context.Pipe()
        worker = context.Process(target=work, args=(workers_end,))
        worker.start()
        workers_end.close()
        try:
            outcome = Outcome(True, "")
            while waiting and outcome.passed:
                name = waiting.pop(0)
                try:
                    pipe.send(checks[name])
                    outcome = pipe.recv() if pipe.poll(timeout) else Outcome(False, f"no answer in {timeout:g} s")
                except (EOFError, ConnectionError):
                    worker.join()
                    outcome = Outcome(False, f"its process died with status {worker.exitcode}")
                yield name, outcome
        finally:
            pipe.close()
            worker.join(min(5, timeout))
            worker.kill()
            worker.join()


def describe_machine(args: Args) -> list[str]:
    commit = "unknown"
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(git, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torchvision", "numpy", "scikit-learn"))
    lines = [
        f"commit {commit}; {platform.platform()}; {os.cpu_count()} CPU cores",
        f"Python {platform.python_version()}, torch {torch.__version__}, {packages}",
        f"device {args.device}; --precision auto is {args.precision}" + "; the small form" * args.small,
    ]
    if torch.device(args.device).type == "cuda":
        gpu = torch.cuda.get_device_properties(args.device)
        lines += [
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}; "
            f"{torch.cuda.device_count()} GPU(s); CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        ]
    return lines


def without_paths(text: str) -> str:
    """Folders often hold their owner's name."""
    names = {Path.cwd(): ".", Path(sys.prefix): "<python>", ROOT: "<project>", Path.home(): "~"}
    for folder in sorted(names, key=lambda folder: -len(folder.parts)):
        if folder != folder.parent:
            text = text.replace(f"{folder}{os.sep}", f"{names[folder]}{os.sep}")
    return text


def report(outcomes: Iterator[tuple[str, Outcome]], args: Args) -> list[str]:
    """Print a line for each check as it ends, and then each failure in full. Returns the names of those that failed."""
    print("```text", *describe_machine(args), "", sep="\n", flush=True)
    start = last = time.perf_counter()
    failures, count = {}, 0
    for name, (passed, text) in outcomes:
        first, _, rest = without_paths(text).partition("\n")
        seconds, last = time.perf_counter() - last, time.perf_counter()
        print(f"{'ok' if passed else 'FAILED':6}  {name:32}{seconds:4.0f} s  {first[:200]}".rstrip(), flush=True)
        count += 1
        if not passed:
            failures[name] = rest or first
        elif rest:
            print(textwrap.indent(rest, " " * 10), flush=True)
    for name, text in failures.items():
        print(f"\n---- {name}\n{text}")
    print(f"\n{count - len(failures)} of {count} checks passed, in {(last - start) / 60:.1f} minutes.\n```")
    return list(failures)


def parse_args(argv: common.Argv = None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORD", help="run only the checks whose names hold one of these")
    add("--device", default="cuda", help="cuda, cuda:N, mps, ...")
    add("--batch-size", type=common.BATCH, default=256, help="of the speed check; the preset's is the default")
    add("--timeout", type=common.POSITIVE, default=900, help="seconds after which a check counts as failed")
    add("--small", action="store_true", help="tiny networks and fewer repeats; its speed means nothing")
    args = parser.parse_args(argv)
    settled = common.Parser("gpu", None).parse(["--device", args.device])  # as a script would settle them
    return common.with_flags(args, device=settled.device, precision=settled.precision)


def choose_checks(args: Args) -> dict[str, Check]:
    checks = list_checks(args)
    if unknown := [word for word in args.names if not any(word in name for name in checks)]:
        raise common.UserError(f"no check's name holds {unknown[0]!r}. The checks: {', '.join(checks)}.")
    return {name: check for name, check in checks.items() if any(word in name for word in args.names or [""])}


@common.command
def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    chosen = choose_checks(args)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        if report(in_workers(chosen, args.timeout), args):
            raise SystemExit(1)


if __name__ == "__main__":
    main()

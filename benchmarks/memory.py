"""Do memory and time grow no faster than the data? Each size runs in a process of its own. Linux only.

python -m benchmarks.memory          all of them
python -m benchmarks.memory probe    some of them
"""

import io
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import common
import eval_transfer
import kway_ipirm
import simclr_ipirm
from benchmarks.timing import Learner, choose, in_fresh_process, one_thread, race, report
from disentangled_io.commands import keep_freed_memory

WIDTH, CLASSES = 2048, 1000  # of ResNet-50's features on ImageNet
Cost = tuple[float, float]  # seconds, and memory


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(function: Callable[[], Any]) -> Cost:
    """Seconds, and how far peak memory rose above what was in use before."""
    before = megabytes("VmRSS")
    (seconds,) = race(function, repeats=1)
    return seconds, megabytes("VmHWM") - before


def compare(what: str, function: Callable[[Any], Cost], sizes: dict[int, Any]) -> None:
    before = None
    for n, argument in sizes.items():
        seconds, memory = in_fresh_process(function, argument)
        growth = f"  ({seconds / before[0]:.1f}× and {memory / before[1]:.1f}× for 10× the data)" if before else ""
        print(f"{what}, N = {n:,}: {seconds:.1f} s, {memory:.0f} MB{growth}", flush=True)
        before = seconds, max(memory, 1)


def write_files(folder: Path, n: int) -> None:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
        (first := folder / str(label) / "0.jpg").write_bytes(file.getvalue())
        for i in range(1, n // 100):
            os.link(first, first.with_stem(str(i)))


# ---- Training --------------------------------------------------------------------------------------------------------


def search(n: int) -> Cost:
    simclr_ipirm.find_partition(*torch.randn(2, 500, 128), passes=1)  # loads what the optimiser imports
    z1, z2 = torch.randn(2, n, 128)
    return measure(lambda: simclr_ipirm.find_partition(z1, z2, passes=2))


def searches(scratch: Path) -> None:
    compare("search, 2 of its 20 passes", search, {n: n for n in (10_000, 100_000, 1_000_000)})


@one_thread()
def cluster(n: int) -> Cost:
    """CPU seconds, and the process's peak memory in GB, for projections as wide as the ResNets'."""
    z = F.normalize(torch.randn(n, 128))
    (seconds,) = race(lambda: kway_ipirm.find_subsets(z), repeats=1, clock=time.process_time)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB


def clustering(scratch: Path) -> None:
    """The search of kway_ipirm.py."""
    small, _ = in_fresh_process(cluster, 100_000)
    large, peak = in_fresh_process(cluster, 1_000_000)
    report("find_subsets, a million images / 100,000", large, small, most=15)
    print(f"peak memory, with torch and the projections: {peak:.2f} GB  (under 2, {'met' if peak < 2 else 'MISSED'})")


def start_up(folder: Path) -> Cost:
    return measure(lambda: common.load_data(simclr_ipirm.parse_args(["--dataset", str(folder)])))


def starts(scratch: Path) -> None:
    folders = {n: scratch / str(n) for n in (50_000, 500_000)}
    for n, folder in folders.items():
        write_files(folder, n)
    compare("first start on a folder", start_up, folders)
    compare("later starts", start_up, folders)


def imix_step(partitions: int) -> Cost:
    flags = "--dataset stl10 --arch resnet18 --batch-size 64 --mixup 1 --device cpu --precision fp32"
    args = simclr_ipirm.parse_args(flags.split())
    model = Learner(simclr_ipirm, args).model
    x1, x2 = torch.rand(2, args.batch_size, 3, 32, 32)
    sides = torch.randint(2, (args.batch_size, partitions)).float()
    simclr_ipirm.step_loss(model, x1[:4], x2[:4], sides[:4], args)[0].backward()  # loads what a step imports
    return measure(lambda: simclr_ipirm.step_loss(model, x1, x2, sides, args)[0].backward())


def imix(scratch: Path) -> None:
    (_, none), (_, five) = (in_fresh_process(imix_step, partitions) for partitions in (0, 5))
    print(f"an i-Mix step: {none:.0f} MB with no partition, {five:.0f} MB with five: {five / none:.2f}× (target 1.5×)")


def peaks(flags: str, keep: bool, out: Path) -> list[float]:
    """A run's peak memory after each epoch, and at its end."""
    if keep:
        keep_freed_memory()
    found, save = [], common.Run.save_checkpoint

    def watched(run: common.Run) -> None:
        save(run)
        found.append(megabytes("VmHWM"))

    with mock.patch.object(common.Run, "save_checkpoint", watched), redirect_stdout(io.StringIO()):
        simclr_ipirm.main([*flags.split(), "--out", str(out)])
    return [*found, megabytes("VmHWM")]


def allocator(scratch: Path) -> None:
    """What it costs that a command keeps freed memory. The last batch is short, and every other epoch searches."""
    for arch, images, batch, epochs in (("quicknet", 1100, 256, 60), ("resnet18", 200, 64, 6)):
        pixels = np.random.default_rng(0).integers(256, size=(images, 32, 32, 3), dtype=np.uint8)
        np.savez(path := scratch / f"{arch}.npz", images=pixels)
        flags = (
            f"--dataset {path} --arch {arch} --batch-size {batch} --epochs {epochs} --partition-every 2 --device cpu"
        )
        usual, kept = (in_fresh_process(peaks, flags, keep, scratch / f"{arch}{keep}") for keep in (False, True))
        ratio = kept[-1] / usual[-1]
        print(
            f"{arch}: {kept[-1]:.0f} MB / {usual[-1]:.0f} MB = {ratio:.2f}× (target 1.33×); by epoch:",
            *map(round, kept),
        )


# ---- Evaluations -----------------------------------------------------------------------------------------------------


def logistic_probe(n: int) -> Cost:
    """All of `--protocol linear`, from n images to the accuracy, with one strength and two L-BFGS steps a fit."""
    args = eval_transfer.parse_args("--checkpoint none --dataset none --image-size 4 --device cpu".split())
    encoder = common.Encoder(common.EncoderSpec("mlp", 4, WIDTH))
    fit = common.fit_logistic

    def short_fit(*given: Any, **options: Any) -> torch.Tensor:
        options["steps"] = 2
        return fit(*given, **options)

    def run(n: int) -> None:
        images = np.random.default_rng(0).integers(0, 256, (n, 4, 4, 3), np.uint8)
        whole = common.Split.of(images, {"class": np.arange(n) % CLASSES})
        # ImageNet's shares: under 1% of the images validate, and 4% test.
        train, val, test = map(whole.take, np.split(whole.rows, [n * 95 // 100, n * 96 // 100]))
        data = common.Data(whole, values={"class": list(map(str, range(CLASSES)))}, label="class", published=True)
        task = eval_transfer.Task(encoder, data, train, val, test, args)
        eval_transfer.evaluate(task, common.Augment(args.image_size), args)

    with mock.patch("eval_transfer._STRENGTHS", [1.0]), mock.patch("common.fit_logistic", short_fit):
        run(200)  # loads what the optimiser imports
        return measure(lambda: run(n))


def probe(scratch: Path) -> None:
    n = 128_000  # a tenth of ImageNet
    features = n * WIDTH * 4 / 1024 / 1000  # in the unit of `megabytes`
    seconds, memory = in_fresh_process(logistic_probe, n)
    copies = f"{memory / features:.2f} copies of the features"
    print(f"logistic probe, {n:,} × {WIDTH:,}, {CLASSES:,} classes: {seconds:.0f} s, {memory:.0f} MB, {copies}")


def workers_memory(pid: int) -> int:
    """The bytes that a process's children hold and do not share with it."""
    total = 0
    with suppress(OSError):  # workers come and go
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            rollup = Path(f"/proc/{child}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Private_(?:Clean|Dirty):\s*(\d+)", rollup)))
    return total


def run_embed(flags: list[str]) -> tuple[float, int, int]:
    """CPU seconds, and the peak bytes of embed.py and of its workers. Any earlier child process would count too."""
    process = subprocess.Popen([sys.executable, "-m", "embed", *flags])
    workers = 0
    while process.poll() is None:
        workers = max(workers, workers_memory(process.pid))
        time.sleep(1)
    if process.returncode:
        raise SystemExit("embed.py failed")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = 1024 * usage.ru_maxrss  # it counts memory-mapped files, and so the libraries and any cache
    return usage.ru_utime + usage.ru_stime, peak, workers


def embedding(scratch: Path, count: int = 500_000) -> None:
    """Does embed.py handle so many images in the memory of its output plus 1 GB?"""
    folder, checkpoint, out = (scratch / name for name in ("images", "encoder.pt", "out"))
    write_files(folder, count)
    encoder = common.Encoder(common.EncoderSpec("mlp", image_size=32, dim=512))  # as wide as a ResNet-18
    saved = {"format": common.FORMAT, "encoder_spec": vars(encoder.spec), "encoder": encoder.net.state_dict()}
    torch.save(saved, checkpoint)

    flags = ["--checkpoint", str(checkpoint), "--dataset", str(folder), "--out", str(out)]
    seconds, peak, workers = in_fresh_process(run_embed, flags)
    with np.load(out / "embeddings.npz") as embeddings:
        assert len(set(embeddings["files"])) == len(embeddings["features"]) == count
    output = (out / "embeddings.npz").stat().st_size
    print(f"{count:,} images in {seconds:.0f} s of CPU; the output is {output / 1e9:.2f} GB")
    for what, used in (("main process", peak), ("with its workers' own peak added", peak + workers)):
        print(f"{what}: {used / 1e9:.2f} GB, or {used / (output + 1e9):.2f} of the output plus 1 GB")


BENCHMARKS = searches, clustering, starts, imix, allocator, probe, embedding


def main(argv: common.Argv = None) -> None:
    for benchmark in choose(__doc__, BENCHMARKS, argv):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["IPIRM_CACHE"] = f"{scratch}/cache"
            benchmark(Path(scratch))


if __name__ == "__main__":
    main()

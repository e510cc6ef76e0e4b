"""Speed targets, each a ratio of two timings from this run. Use a quiet machine.

python -m benchmarks.speed                  all of them, in about ten minutes
python -m benchmarks.speed loss episodes    some of them
"""

import argparse
import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.ensemble import GradientBoostingClassifier
from torch import Tensor, nn
from torchvision import transforms

import common
import discont
import eval_disentangle
import eval_transfer
import moco_ipirm
import simclr_ipirm
import simsiam_ipirm
from benchmarks import literal


def race(*functions: Callable[[], Any], repeats: int) -> list[float]:
    """Each function's best time in seconds. They take turns, so that all meet the same machine."""
    best = [math.inf] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def report(what: str, slow: float, fast: float, target: float) -> None:
    verdict = "met" if slow / fast >= target else "MISSED"
    print(f"{what}: {slow:.4g} s / {fast:.4g} s = {slow / fast:.3f}×  (target {target:.3g}×, {verdict})", flush=True)


def loss() -> None:
    z1, z2 = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    sides = torch.randint(2, (256, 8)).float()

    def step(risks: Callable[..., tuple[Tensor, Tensor]]) -> None:
        simclr_ipirm.ipirm_loss(z1, z2, sides, partial(risks, temperature=0.5), 0.2)[0].backward()

    times = race(partial(step, literal.subset_risks), partial(step, simclr_ipirm.subset_risks), repeats=20)
    report("step-1 loss and gradient, literal / ours", times[0], times[1], 10)


def augmentation() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    images = torch.randint(256, (256, 32, 32, 3), dtype=torch.uint8)
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
    steps += [
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
    ]
    pipeline = transforms.Compose([*steps, transforms.ToTensor(), transforms.RandomApply([transforms.GaussianBlur(3)])])
    slow, fast = race(
        lambda: torch.stack([pipeline(Image.fromarray(image)) for image in images.numpy()]),
        lambda: common.Augment(32, blur=0.5)(images.permute(0, 3, 1, 2)),
        repeats=10,
    )
    torch.set_num_threads(threads)
    report("256 views on one core, torchvision / ours", slow, fast, 8)


def search() -> None:
    """On 6,192 projections of coloured digits, after two epochs of SimCLR."""
    args = simclr_ipirm.parse_args(["--device", "cpu"])
    images, model = common.load_data(args).train.images(), simclr_ipirm.SimCLR(args)
    augment, optimizer = common.Augment.from_args(args), torch.optim.Adam(model.parameters())
    for rows in torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128):
        optimizer.zero_grad()
        views = augment(images[rows]), augment(images[rows])
        simclr_ipirm.step_loss(model, *views, torch.zeros(len(rows), 0), args)[0].backward()
        optimizer.step()
    images = images[torch.arange(2 * 3096) % len(images)]
    z1, z2 = model.eval()([augment(images), augment(images)]).detach().unbind(1)
    found = []
    (fast,) = race(lambda: found.append(simclr_ipirm.find_partition(z1, z2)), repeats=1)
    (one_pass,) = race(lambda: literal.authors_search(z1, z2, risk=literal.soft_risks, passes=1), repeats=2)
    report("search, the authors' done literally (52 × one timed pass) / ours", 52 * one_pass, fast, 100)
    found.append(literal.authors_search(z1, z2, risk=simclr_ipirm.search_risks))  # the same values, but in a minute
    ours, theirs = simclr_ipirm.score_partitions(z1, z2, torch.stack(found, 1), simclr_ipirm.search_risks, 0.5)
    print(f"objective: ours {ours:.4f}, the authors' settings {theirs:.4f}  ({'met' if ours >= theirs else 'MISSED'})")


def steps() -> None:
    """ResNet-18 at 32 px and batch 256. A whole step includes the augmentation and the optimiser."""
    images, index = torch.randint(256, (256, 32, 32, 3), dtype=torch.uint8).permute(0, 3, 1, 2), torch.arange(256)

    def build(script: Any, kind: Callable[[Any], nn.Module]) -> tuple[Any, Callable[[int], None]]:
        args = script.parse_args("--dataset cifar10 --arch resnet18 --device cpu".split())
        model: Any = common.distribute(kind(args), args)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
        augment = common.Augment.from_args(args)

        def step(partitions: int) -> None:
            x1, x2, sides = augment(images), augment(images), torch.randint(2, (256, partitions)).float()
            if script is moco_ipirm:
                model.update_key_net(0.99)
                loss, _, keys = script.step_loss(model, model, x1, x2, index, sides, args)
            else:
                loss = script.step_loss(model, x1, x2, sides, args)[0]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if script is moco_ipirm:
                model.enqueue(keys, index)

        return model, step

    model, step = build(simclr_ipirm, simclr_ipirm.SimCLR)
    x = torch.rand(512, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    bare, whole = race(lambda: model.encoder.net(x).sum().backward(), partial(step, 8), repeats=2)
    report("bare encoder / whole IP-IRM step with 8 partitions", bare, whole, 0.9)
    for script, kind in ((moco_ipirm, moco_ipirm.MoCo), (simsiam_ipirm, simsiam_ipirm.SimSiam)):
        _, step = build(script, kind)
        none, eight = race(partial(step, 0), partial(step, 8), repeats=2)
        report(f"{kind.__name__} step, no partitions / 8", none, eight, 1 / 1.05)


def convnet() -> None:
    """The default encoder for your own photos is small, so whatever else a step does shows most here."""
    args = simclr_ipirm.parse_args("--dataset photos --image-size 32 --blur 0.5 --device cpu".split())
    model = simclr_ipirm.SimCLR(args)
    common.distribute(model, args)
    optimizer, augment = torch.optim.Adam(model.parameters(), fused=True), common.Augment.from_args(args)
    images = torch.randint(256, (256, 32, 32, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    x, sides = torch.rand(512, 3, 32, 32).contiguous(memory_format=torch.channels_last), torch.randint(2, (256, 8))

    def step() -> None:
        loss, _ = simclr_ipirm.step_loss(model, augment(images), augment(images), sides.float(), args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    bare, whole = race(lambda: model.encoder.net(x).sum().backward(), step, repeats=40)
    report("bare convnet / whole IP-IRM step with blur and 8 partitions", bare, whole, 0.88)


def own_transform() -> None:
    """What --augment costs: the example's torchvision transform, image by image, beside our batched views."""
    example = Path(__file__).resolve().parents[1] / "examples" / "my_network.py"
    theirs = common.Augment.from_args(common.Args(own_augment=f"{example}:views", image_size=64))
    images = torch.randint(256, (256, 96, 96, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    slow, fast = race(partial(theirs, images), partial(common.Augment(64), images), repeats=3)
    print(f"256 views of 64 px, --augment / ours: {slow:.3g} s / {fast:.3g} s = {slow / fast:.1f}×")


def health() -> None:
    """The default demo for 100 epochs. Its network is the smallest, so the checks weigh most there."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in (
            (common.Run, "_measure_untrained"),
            (common.Run, "_check_features"),
            (common, "_draw_neighbours"),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redirect_stdout(io.StringIO()))
        (whole,) = race(lambda: simclr_ipirm.main(["--epochs", "100", "--device", "cpu", "--out", out]), repeats=1)
    report("a run without its health checks / with them", whole - sum(spent), whole, 1 / 1.03)


def record() -> None:
    """The checksums of a million images of 32 px in an array, and a search among them for 10,000."""
    split = common.Split.of(np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8))
    million = split.take(np.arange(1_000_000) % len(split))
    (hashing,) = race(million.checksums, repeats=1)
    recorded = np.random.default_rng(0).integers(-(2**63), 2**63, len(million))
    (searching,) = race(lambda: np.isin(split.checksums(), recorded), repeats=1)
    print(f"a million checksums: {recorded.nbytes / 1e6:.0f} MB, {hashing:.1f} s to make, {searching:.1f} s to search")


def coded_factors(rows: int, codes: int, classes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    y = rng.integers(0, classes, (rows * 3 // 2, len(classes)))
    x = (y / classes) @ rng.normal(size=(len(classes), codes)) ** 3 + 0.1 * rng.normal(size=(len(y), codes))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def metrics() -> None:
    x, y, x_test, y_test = coded_factors(2000, 10, (4, 4, 4, 4))

    def one_fit_per_metric() -> None:
        for k in 2 * list(range(y.shape[1])):
            GradientBoostingClassifier().fit(x, y[:, k]).score(x_test, y_test[:, k])

    slow, fast = race(one_fit_per_metric, lambda: eval_disentangle.fit_trees(x, y, x_test, y_test), repeats=1)
    report("DCI and GBT, one plain fit each / ours", slow, fast, 2)
    exact = partial(eval_disentangle.evaluate, x, y, x_test, y_test)
    slow, fast = race(exact, partial(exact, fast=True), repeats=1)
    report("all metrics, exact / --fast", slow, fast, 10)
    x, y, x_test, y_test = coded_factors(10_000, 2048, (4, 24, 183))
    (seconds,) = race(lambda: eval_disentangle.evaluate(x, y, x_test, y_test, fast=True), repeats=1)
    print(f"--fast on 10,000 × 2,048 codes with factors of 4, 24 and 183 classes: {seconds:.0f} s")


def centre_loss() -> None:
    projections, context = torch.randn(64, 2, 100, requires_grad=True), torch.randn(2, 100)
    slow, fast = race(
        lambda: literal.centre_loss(projections, context).backward(),
        lambda: discont.centre_loss(projections, context).mean().backward(),
        repeats=50,
    )
    report("centre loss and gradient, loop / ours", slow, fast, 10)


def episodes() -> None:
    args = eval_transfer.parse_args("--checkpoint none --dataset none --protocol fewshot --device cpu".split())
    x, rows = torch.rand(1000, 2048), eval_transfer.draw_episodes(np.arange(1000) % 10, list("0123456789"), args)
    labels = torch.arange(5).repeat_interleave(5)
    batches = [batch for _ in range(100) for batch in torch.randperm(25).split(4)]
    support, query = x[rows[:20, :, :5].flatten(1)], x[rows[:20, :, 5:].flatten(1)]
    slow, fast = race(
        lambda: literal.linear_heads(support, labels, query, batches, 0.01, 1e-3),
        lambda: eval_transfer.few_shot(x, rows, args),
        repeats=2,
    )
    report("2,000 episodes, loop (100 × 20 timed ones) / ours", 100 * slow, fast, 50)


_IN_TRAINING = loss, augmentation, search, steps, convnet, own_transform, health, record
BENCHMARKS = {f.__name__: f for f in (*_IN_TRAINING, metrics, centre_loss, episodes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=common.Parser.Formatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or BENCHMARKS
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in names:
        torch.manual_seed(0)
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()

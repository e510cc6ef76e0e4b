"""Speed targets, each a ratio of two timings from this run. Use a quiet machine.

python -m benchmarks.speed                  all of them, which takes over ten minutes
python -m benchmarks.speed loss episodes    some of them
"""

import io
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
from torch import Tensor
from torchvision import transforms

import common
import discont
import eval_disentangle
import eval_transfer
import kway_ipirm
import moco_ipirm
import simclr_ipirm
import simsiam_ipirm
from benchmarks import literal
from benchmarks.timing import Learner, choose, one_thread, race, report
from disentangled_io import pictures
from disentangled_io.commands import keep_freed_memory

PHOTOS = "--dataset photos --image-size 32 --device cpu"
CONVNET = f"{PHOTOS} --arch convnet --precision fp32"


def random_images(count: int = 256, side: int = 32) -> Tensor:
    """uint8, and channels-last as a data set's are."""
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def random_sides(partitions: int) -> Tensor:
    return torch.randint(2, (256, partitions)).float()


# ---- Training --------------------------------------------------------------------------------------------------------


def loss() -> None:
    z1, z2 = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    sides = random_sides(8)

    def step(risks: Callable[..., tuple[Tensor, Tensor]]) -> None:
        simclr_ipirm.ipirm_loss(z1, z2, sides, partial(risks, temperature=0.5), 0.2)[0].backward()

    slow, fast = race(partial(step, literal.subset_risks), partial(step, simclr_ipirm.subset_risks), repeats=20)
    report("step-1 loss and gradient, literal / ours", slow, fast, least=10)


@one_thread()
def augmentation() -> None:
    images = random_images()
    arrays = images.permute(0, 2, 3, 1).numpy()
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
    steps += [
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
    ]
    pipeline = transforms.Compose([*steps, transforms.ToTensor(), transforms.RandomApply([transforms.GaussianBlur(3)])])
    slow, fast = race(
        lambda: torch.stack([pipeline(Image.fromarray(image)) for image in arrays]),
        lambda: common.Augment(32, blur=0.5)(images),
        repeats=10,
    )
    report("256 views on one core, torchvision / ours", slow, fast, least=8)


def search() -> None:
    """On 6,192 projections of coloured digits, after two epochs of SimCLR."""
    args = simclr_ipirm.parse_args(["--device", "cpu"])
    images = common.load_data(args).train.images()
    simclr = Learner(simclr_ipirm, args)
    for rows in torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128):
        simclr.step(images[rows], torch.zeros(len(rows), 0))
    images = images[torch.arange(2 * 3096) % len(images)]
    z1, z2 = simclr.model.eval()(simclr.views(images)).detach().unbind(1)
    found = []
    (fast,) = race(lambda: found.append(simclr_ipirm.find_partition(z1, z2)), repeats=1)
    (one_pass,) = race(lambda: literal.authors_search(z1, z2, risk=literal.soft_risks, passes=1), repeats=2)
    report("search, the authors' done literally (52 × one timed pass) / ours", 52 * one_pass, fast, least=100)
    found.append(literal.authors_search(z1, z2, risk=simclr_ipirm.search_risks))  # the same values, but in a minute
    ours, theirs = simclr_ipirm.score_partitions(z1, z2, torch.stack(found, 1), simclr_ipirm.search_risks, 0.5)
    print(f"objective: ours {ours:.4f}, the authors' settings {theirs:.4f}  ({'met' if ours >= theirs else 'MISSED'})")


def bare_and_whole(flags: str, repeats: int) -> list[float]:
    """The times of the encoder's forward and backward pass alone, and of SimCLR's whole step with 8 partitions."""
    args = simclr_ipirm.parse_args(flags.split())
    simclr, side = Learner(simclr_ipirm, args), common.view_size(args)
    x = torch.rand(512, 3, side, side).contiguous(memory_format=torch.channels_last)

    def bare() -> None:
        with common.autocast(args):
            features = simclr.model.encoder.net(x)
        features.sum().backward()

    return race(bare, partial(simclr.step, random_images(), random_sides(8)), repeats=repeats)


def steps() -> None:
    """ResNet-18 at 32 px and batch 256."""
    flags = "--dataset cifar10 --arch resnet18 --device cpu --precision fp32"
    bare, whole = bare_and_whole(flags, repeats=2)
    report("bare encoder / whole IP-IRM step with 8 partitions", bare, whole, least=0.9)

    moco = Learner(moco_ipirm, moco_ipirm.parse_args(flags.split()))
    args = simsiam_ipirm.parse_args(flags.split())
    simsiam = Learner(simsiam_ipirm, args, simsiam_ipirm.SimSiam(common.Encoder.from_args(args), args.projection_dim))
    images = random_images()
    for name, step in (("MoCo", partial(moco.moco_step, images)), ("SimSiam", partial(simsiam.step, images))):
        none, eight = race(partial(step, random_sides(0)), partial(step, random_sides(8)), repeats=2)
        report(f"{name} step, no partitions / 8", none, eight, least=1 / 1.05)


def quicknet() -> None:
    """The encoders for your own photos are small, so whatever else a step does shows most here."""
    for arch in common.QUICKNETS:
        bare, whole = bare_and_whole(f"{PHOTOS} --arch {arch}", repeats=20)
        report(f"bare {arch} / whole IP-IRM step with 8 partitions", bare, whole, least=0.9)
        shares = [
            f"{part} {seconds / whole:.0%}" for part, seconds in rest_of_a_step(f"{PHOTOS} --arch {arch}").items()
        ]
        print(f"  of the step: {', '.join(shares)}")


def rest_of_a_step(flags: str) -> dict[str, float]:
    """The times of what a step does besides running the network."""
    args = simclr_ipirm.parse_args(flags.split())
    simclr, images, sides = Learner(simclr_ipirm, args), random_images(), random_sides(8)
    simclr.step(images, sides)  # so that the optimiser has gradients
    z1, z2 = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    risk = partial(simclr_ipirm.subset_risks, temperature=args.temperature, penalty_temperature=0.5)
    parts: dict[str, Callable[[], Any]] = {
        "views": partial(simclr.views, images),
        "loss": lambda: simclr_ipirm.ipirm_loss(z1, z2, sides, risk, 0.2)[0].backward(),
        "optimiser": simclr.optimizer.step,
    }
    return dict(zip(parts, race(*parts.values(), repeats=20), strict=True))


def centre_loss() -> None:
    projections, context = torch.randn(64, 2, 100, requires_grad=True), torch.randn(2, 100)
    slow, fast = race(
        lambda: literal.centre_loss(projections, context).backward(),
        lambda: discont.centre_loss(projections, context).mean().backward(),
        repeats=50,
    )
    report("centre loss and gradient, loop / ours", slow, fast, least=10)


def own_transform() -> None:
    """What --augment costs: the example's torchvision transform, image by image, beside our batched views."""
    example = Path(__file__).resolve().parents[1] / "examples" / "my_network.py"
    theirs = common.Augment.from_args(common.Args(own_augment=f"{example}:views", image_size=64))
    images = random_images(side=96)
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
            (common, "_probe_pixels"),
            (pictures, "draw_neighbours"),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redirect_stdout(io.StringIO()))
        (whole,) = race(lambda: simclr_ipirm.fit(epochs=100, device="cpu", out=out), repeats=1)
    report("the health checks and the baselines' scores / the whole run", sum(spent), whole, most=0.1)


def record() -> None:
    """The checksums of a million images of 32 px in an array, and a search among them for 10,000."""
    split = common.Split.of(np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8))
    million = split.take(np.arange(1_000_000) % len(split))
    (hashing,) = race(million.checksums, repeats=1)
    recorded = np.random.default_rng(0).integers(-(2**63), 2**63, len(million))
    (searching,) = race(lambda: np.isin(split.checksums(), recorded), repeats=1)
    print(f"a million checksums: {recorded.nbytes / 1e6:.0f} MB, {hashing:.1f} s to make, {searching:.1f} s to search")


# ---- K-way IP-IRM, in CPU time on one thread -------------------------------------------------------------------------

cpu_race = partial(race, clock=time.process_time)


def kway_costs(name: str, flags: str, images: int, side: int, repeats: int) -> None:
    """A whole step, and a search with its pass over the images."""
    args = kway_ipirm.parse_args(flags.split())
    split = common.Split.of(np.random.default_rng(0).integers(256, size=(images, side, side, 3), dtype=np.uint8))
    learner = Learner(kway_ipirm, args)

    def epoch() -> None:
        learner.model.train()
        for _, batch in common.batches(split, args.batch_size, args, shuffle=True):
            learner.kway_step(batch, None)

    def project(batch: Tensor, _: int) -> Tensor:
        z1, z2 = learner.model(learner.views(batch)).unbind(1)
        return kway_ipirm.mean_view(z1, z2)

    def search() -> None:
        learner.model.eval()
        kway_ipirm.find_subsets(common.extract(project, split, args, args.batch_size), args.subset_size)

    step = partial(learner.kway_step, split.images(slice(args.batch_size)))
    grouped, plain = cpu_race(partial(step, args.group_size), partial(step, None), repeats=repeats)
    report(f"{name}: step with groups / without", grouped, plain, most=1.05)
    searching, plain_epoch = cpu_race(search, epoch, repeats=max(1, repeats // 20))
    report(f"{name}: search / plain epoch, on {images:,} images", searching, plain_epoch, most=0.5)


@one_thread()
def kway() -> None:
    kway_costs("convnet at 32 px", CONVNET, images=8192, side=32, repeats=10)
    kway_costs("the default demo's MLP", "--device cpu", images=1437, side=8, repeats=100)


@one_thread()
def view_change() -> None:
    images = random_images()

    def step(weight: int) -> Callable[[], None]:
        args = kway_ipirm.parse_args(f"{CONVNET} --lambda-change {weight}".split())
        return partial(Learner(kway_ipirm, args).kway_step, images, args.group_size)

    with_term, without = cpu_race(step(100), step(0), repeats=60)
    report("convnet at 32 px: step with the view-change term / without", with_term, without, most=1.05)


# ---- Evaluations -----------------------------------------------------------------------------------------------------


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
    report("DCI and GBT, one plain fit each / ours", slow, fast, least=2)
    exact = partial(eval_disentangle.evaluate, x, y, x_test, y_test)
    slow, fast = race(exact, partial(exact, fast=True), repeats=1)
    report("all metrics, exact / --fast", slow, fast, least=10)
    x, y, x_test, y_test = coded_factors(10_000, 2048, (4, 24, 183))
    (seconds,) = race(lambda: eval_disentangle.evaluate(x, y, x_test, y_test, fast=True), repeats=1)
    print(f"--fast on 10,000 × 2,048 codes with factors of 4, 24 and 183 classes: {seconds:.0f} s")


def several_runs() -> None:
    """As in Cars3D, one factor has nine tenths of the trees."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        keys = "train_codes", "train_factors", "test_codes", "test_factors"
        arrays: dict[str, Any] = dict(zip(keys, coded_factors(2000, 10, (2, 3, 40)), strict=True))
        files = [f"{folder}/{name}.npz" for name in "ab"]
        for file in files:
            np.savez(file, **arrays)
        score = partial(eval_disentangle.score, jobs=2)
        two, one = race(
            partial(score, codes=files, out=f"{folder}/two"),
            partial(score, codes=files[0], out=f"{folder}/one"),
            repeats=1,
        )
    report("scoring on two cores, two runs / one", two, one, most=1.25)


def episodes() -> None:
    args = eval_transfer.parse_args("--checkpoint none --dataset none --protocol fewshot --device cpu".split())
    x = torch.rand(1000, 2048)
    rows = torch.randint(len(x), (args.episodes, args.ways, args.shots + args.queries))
    labels = torch.arange(5).repeat_interleave(5)
    batches = [batch for _ in range(100) for batch in torch.randperm(25).split(4)]
    support, query = x[rows[:20, :, :5].flatten(1)], x[rows[:20, :, 5:].flatten(1)]
    slow, fast = race(
        lambda: literal.linear_heads(support, labels, query, batches, 0.01, 1e-3),
        lambda: eval_transfer.few_shot(x, rows, args),
        repeats=2,
    )
    report("2,000 episodes, loop (100 × 20 timed ones) / ours", 100 * slow, fast, least=50)


_IN_TRAINING = loss, augmentation, search, steps, quicknet, centre_loss, own_transform, health, record
BENCHMARKS = *_IN_TRAINING, kway, view_change, metrics, several_runs, episodes


def main(argv: common.Argv = None) -> None:
    keep_freed_memory()  # as a command does
    for benchmark in choose(__doc__, BENCHMARKS, argv):
        torch.manual_seed(0)
        benchmark()


if __name__ == "__main__":
    main()

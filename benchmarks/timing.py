"""What speed.py, memory.py and peer.py share: the clock, the report, a training step and the command line."""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import common
from disentangled_io.commands import HelpFormatter


def race(*functions: Callable[[], Any], repeats: int, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Each function's best time in seconds. They take turns, so that all meet the same machine."""
    best = [math.inf] * len(functions)
    for _ in range(repeats):
        for i, function in enumerate(functions):
            start = clock()
            function()
            best[i] = min(best[i], clock() - start)
    return best


def report(what: str, first: float, second: float, least: float = 0.0, most: float = math.inf) -> None:
    """Print the ratio of two times, and whether it meets its target, which is either `least` or `most`."""
    ratio = first / second
    target = f"at least {least:.3g}×" if least else f"at most {most:.3g}×"
    verdict = "met" if least <= ratio <= most else "MISSED"
    print(f"{what}: {first:.4g} s / {second:.4g} s = {ratio:.3f}×  ({target}, {verdict})", flush=True)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that it meets neither the memory nor the allocator's settings of another."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Learner:
    """A script's untrained model. Each step takes uint8 images, and includes the augmentation and the optimiser."""

    def __init__(self, script: ModuleType, args: common.Args, model: nn.Module | None = None) -> None:
        """`model` is for a script that has no `build_model`."""
        self.script, self.args = script, args
        if model is None:
            model = script.build_model(common.Encoder.from_args(args), args)
        self.model: Any = common.distribute(model, args)
        self.augment = common.Augment.from_args(args)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = common.make_optimizer(weights, args)

    def views(self, images: Tensor) -> list[Tensor]:
        return [self.augment(images), self.augment(images)]

    def step(self, images: Tensor, sides: Tensor) -> Tensor:
        """A step of SimCLR or SimSiam. Returns its loss."""
        loss = self.script.step_loss(self.model, *self.views(images), sides, self.args)[0]
        self._descend(loss)
        return loss

    def moco_step(self, images: Tensor, sides: Tensor) -> None:
        index = torch.arange(len(images))
        self.model.update_key_net(0.99)
        loss, _, keys = self.script.step_loss(self.model, self.model, *self.views(images), index, sides, self.args)
        self._descend(loss)
        self.model.enqueue(keys, index)

    def kway_step(self, images: Tensor, group_size: int | None) -> None:
        terms = self.script.step_terms(self.model, *self.views(images), len(images), group_size, self.args)
        self._descend(terms["loss"])

    def _descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def choose(doc: str | None, benchmarks: Sequence[Callable[..., None]], argv: common.Argv) -> list[Callable[..., None]]:
    """The benchmarks that the command line names, or all of them."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=doc, formatter_class=HelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(by_name))
    names = parser.parse_args(argv).names or by_name
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(by_name)}")
    return [by_name[name] for name in names]

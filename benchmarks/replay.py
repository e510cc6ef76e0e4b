"""A trainer's `gradients`, recorded as a CUDA graph and then launched all at once. It is wrapped round from outside.

A step is a thousand small kernels, and Python launches them more slowly than a fast GPU runs them. This stays out of
the scripts until `python -m benchmarks.gpu replay` has passed on a real GPU.
"""

import importlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import common


class Recording(NamedTuple):
    graph: Any
    inputs: list[Any]  # a replay reads these very tensors
    logged: common.Logged  # and writes these
    gradients: list[Tensor | None]  # and these, one for each weight


class Replay:
    """A replay runs no Python, so there is a recording for each set of shapes and of other arguments."""

    def __init__(self, gradients: Callable[..., common.Logged]) -> None:
        self.gradients, self.stream, self.pool = gradients, torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.calls: Counter[Any] = Counter()
        self.recordings: dict[Any, Recording] = {}
        self.replays = 0

    def __call__(self, run: common.Run, *arguments: Any) -> common.Logged:
        given, layout = tree_flatten(arguments)
        key = tuple(value.shape if isinstance(value, Tensor) else repr(value) for value in given if _varies(value))
        self.calls[key] += 1
        if self.calls[key] < 3:  # cuDNN and torch.compile choose their kernels first, on the stream that will record
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                logged = tree_map(Tensor.detach, self.gradients(run, *arguments))
            torch.cuda.current_stream().wait_stream(self.stream)
            return logged

        weights = list(run.model.parameters())
        if key not in self.recordings:
            graph, inputs = torch.cuda.CUDAGraph(), [each.clone() if torch.is_tensor(each) else each for each in given]
            run.optimizer.zero_grad()  # so that the old gradients are not freed while it records
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                logged = tree_map(Tensor.detach, self.gradients(run, *tree_unflatten(inputs, layout)))
            self.recordings[key] = Recording(graph, inputs, logged, [weight.grad for weight in weights])

        recording = self.recordings[key]
        for place, value in zip(recording.inputs, given, strict=True):
            if isinstance(place, Tensor):
                place.copy_(value)
        recording.graph.replay()
        for weight, gradient in zip(weights, recording.gradients, strict=True):
            weight.grad = gradient
        self.replays += 1
        return recording.logged


def _varies(value: Any) -> bool:
    """The network and the augmentation are the same at every step of a run."""
    return not isinstance(value, torch.nn.Module | common.Augment)


@contextmanager
def replaying(script: str) -> Iterator[Replay]:
    """Inside, one run of that trainer replays its steps."""
    module = importlib.import_module(script)
    with mock.patch.object(module, "gradients", Replay(module.gradients)) as replay:
        yield replay

"""Single steps, checked for GPUs without one. test_gpu_commands.py has whole commands."""

import importlib
from functools import partial

import pytest
import torch
from helpers import TRAINERS, log, run, words
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common


class NoCpuTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._sample_dirichlet.default:  # it has a CUDA kernel, but none for meta
            operation = torch.empty_like
        result = operation(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert all(t.is_meta or t.ndim == 0 or t.numel() == 0 for t in tensors), f"{operation} met a CPU tensor"
        return result


class Finished(Exception):
    pass


class MetaRun(common.Run):
    """Feeds a script's own loop two batches on the meta device, where reading any value raises."""

    def __init__(self, args, data, model, optimizer, supervised=False):
        self.args, self.data, self.model, self.first_epoch, self._sums, self._batch = args, data, model, 1, {}, 6
        self.progress, self.optimizer = 0.5, optimizer
        self.replay = common.Replay(model, args)
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.state = {"sides": torch.zeros(37, 2, dtype=torch.bool), "step": 0, "anneal_steps": 5}
        self.state |= {"subsets": torch.arange(37)[:, None] // 4, "partitions": [{}]}

    def __exit__(self, *_):
        """It holds no folder."""

    def track(self, batches, epoch):
        batch = torch.arange(6, device="meta"), torch.empty(6, 3, 16, 16, dtype=torch.uint8, device="meta")
        with NoCpuTensors():
            yield from (batch, batch)
        raise Finished(self)


@pytest.mark.parametrize(
    "command",
    [*TRAINERS.values(), "simclr_ipirm --arch resnet18 --blur 1 --loss dcl", "vaes --model anneal", "moco_ipirm"],
)
def test_a_step_has_no_cpu_tensor_and_reads_no_value(command, tiny, monkeypatch):
    name, *argv = words(command, "--dataset", tiny)
    script = importlib.import_module(name)
    args = script.parse_args(argv)
    data, args.device = common.load_data(args), "meta"
    monkeypatch.setattr(common, "Run", MetaRun)
    for kind in (torch.optim.Adam, torch.optim.SGD):  # there are no fused kernels for meta
        monkeypatch.setattr(torch.optim, kind.__name__, partial(lambda kind, *a, fused=None, **k: kind(*a, **k), kind))
    with pytest.raises(Finished) as end:
        script.train(args, data)
    (finished,) = end.value.args
    assert finished._sums["loss"].is_meta
    assert all(p.grad is not None and p.grad.is_meta for p in finished.model.parameters() if p.requires_grad)


@pytest.mark.parametrize("method", TRAINERS)
def test_bf16_stays_near_fp32(method, tiny, no_pictures):
    random = "--partition random" * ("--partition" in TRAINERS[method])
    for precision in ("fp32", "bf16"):
        run(TRAINERS[method], random, "--dataset", tiny, f"--epochs 1 --precision {precision} --out {precision}")
    full, half = log("fp32")[0]["loss"], log("bf16")[0]["loss"]
    assert half != full and half == pytest.approx(full, rel=0.03)


def test_the_fused_optimiser_is_right_on_channels_last_weights():
    weights = []
    for fused in (False, True):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 2, 3))
        optimizer = torch.optim.Adam(net.to(memory_format=torch.channels_last).parameters(), 0.1, fused=fused)
        for _ in range(3):
            net(torch.randn(2, 3, 5, 5)).square().sum().backward()
            optimizer.step()
        weights.append(net.state_dict())
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-4)

"""examples/own_ddp.py, on two ranks."""

from pathlib import Path

import torch
from helpers import on_ranks

WORKER = """
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

with mock.patch.object(dist, "destroy_process_group"):
    example = runpy.run_module("examples.own_ddp")
torch.save({name: example[name] for name in ("sides", "red")}, f"rank{dist.get_rank()}.pt")

z, index = torch.randn(4, 8), torch.arange(4) + 4 * dist.get_rank()
with pytest.raises(ValueError, match="drop_last"):  # on both ranks, so that neither is left waiting
    example["find_shared_partition"](z, z, index, total=9)
dist.destroy_process_group()
"""


def test_both_ranks_hold_the_partition_that_finds_the_colour(monkeypatch):
    Path("ddp_worker.py").write_text(WORKER)
    monkeypatch.syspath_prepend(Path.cwd())
    on_ranks("ddp_worker")
    first, second = (torch.load(f"rank{rank}.pt", weights_only=True) for rank in range(2))
    assert first["sides"].shape == (1797, 2)  # an odd number, so the sampler pads
    assert torch.equal(first["sides"], second["sides"])
    matched = (first["sides"][:, 0] == first["red"][:, 0]).float().mean()
    assert max(matched, 1 - matched) > 0.95

"""What each rank of test_distributed.py runs. It also runs in the test's own process, as the single rank."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from helpers import TRAINERS, run, without_pictures
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common

EVALUATIONS = {
    "knn": "eval_transfer --protocol knn",
    "finetune": "eval_transfer --protocol finetune --steps 3 --batch-size 15 --lr 0.1 --weight-decay 0 --augment crop",
    "labels": "eval_transfer --protocol knn --label class Class",
    "codes": "eval_disentangle --fast",
}


OWN = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = torch.nn.Linear(768, 8), torch.nn.Linear(1, 1)

    def forward(self, x):
        torch.rand(len(x) * self.training)  # as dropout would draw
        return self.layer(x.view(len(x), -1))

def views(image):
    return image / 255 * torch.rand(3, 16, 16)
"""
COMMANDS = TRAINERS | {
    "own": "kway_ipirm --arch own.py:Net --augment own.py:views --lambda-change 10 --partition-start 0"
}


def first_steps(data, out):
    """Run every script, with BatchNorm switched off, and save the gradients of its first step."""
    gradients = {}

    def keep(optimizer, *_):
        if name not in gradients and not isinstance(optimizer, torch.optim.LBFGS):  # that fits a probe
            weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            gradients[name] = torch.cat([p.grad.flatten() for p in weights])

    def affine(self, x):
        return x if self.weight is None else (x.transpose(1, -1) * self.weight + self.bias).transpose(1, -1)

    with without_pictures(), mock.patch.object(_BatchNorm, "forward", affine), register_optimizer_step_pre_hook(keep):
        for name, command in COMMANDS.items():
            random = "--partition random" * ("--partition" in command)
            run(command, random, "--dataset", data, f"--epochs 1 --lr 1e-9 --batch-size 15 --out={out}/{name}")
        for name, command in EVALUATIONS.items():
            run(command, "--dataset", data, f"--checkpoint encoder.pt --out={out}/{name}")
    torch.save(gradients, f"{out}/gradients{common.rank()}.pt")


def resumed(data):
    """With BatchNorm and learned partitions: a whole run, and one that is stopped after its first epoch."""
    command = TRAINERS["moco"], "--dataset", data, "--epochs 3 --batch-size 15"
    save_checkpoint = common.Run.save_checkpoint

    def stop(self):
        save_checkpoint(self)
        raise SystemExit

    def finish(self, *_, **__):
        torch.save(self.state["sides"], f"sides{common.rank()}.pt")

    with without_pictures(), mock.patch.object(common.Run, "write_results", finish):
        run(*command, "--out=whole")
        for out in ("broken", "fewer-ranks"):
            with mock.patch.object(common.Run, "save_checkpoint", stop), suppress(SystemExit):
                run(*command, f"--out={out}")
        run(*command, "--out=broken --resume")


if __name__ == "__main__":
    warnings.simplefilter("error")
    first_steps(Path(sys.argv[1]), "ranks")
    resumed(Path(sys.argv[1]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

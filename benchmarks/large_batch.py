"""A whole step at the IP-IRM paper's batch of 2,048, beside another copy of the project. Use a quiet machine.

  mkdir old && git archive ea3eb61 | tar -x -C old
  python -m benchmarks.large_batch old

The networks are those of coloured MNIST. Each copy runs on one thread, in a process of its own, and they take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

TARGETS = {"SimCLR + IP-IRM": {2048: 1.3, 128: 1.0}, "β-TCVAE": {2048: 5.0, 128: 1.0}}  # batch: times as fast


def make_step(method: str, batch: int) -> Callable[[], None]:
    import common  # whichever copy is first on this process's path
    import simclr_ipirm
    import vaes

    flags = "--dataset cmnist --image-size 28 --device cpu".split()
    images = torch.randint(256, (batch, 28, 28, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    args = vaes.parse_args([*flags, "--model", "tc"]) if method == "β-TCVAE" else simclr_ipirm.parse_args(flags)
    model = vaes.VAE(args) if method == "β-TCVAE" else simclr_ipirm.SimCLR(args)
    optimizer, sides = torch.optim.Adam(model.parameters(), fused=True), torch.randint(2, (batch, 4)).float()

    def step() -> None:
        if isinstance(model, vaes.VAE):
            x, noise = common.plain_view(images, 28), torch.randn(batch, args.latent_dim)
            loss, _ = vaes.step_loss(model, model, x, noise, torch.arange(batch), 50_000, 1.0, args)
        else:
            augment = common.Augment.from_args(args)
            loss, _ = simclr_ipirm.step_loss(model, augment(images), augment(images), sides, args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def best_times() -> dict[str, float]:
    torch.set_num_threads(1)
    best = {}
    for method, batches in TARGETS.items():
        for batch in batches:
            step, seconds = make_step(method, batch), []
            for _ in range(6 if batch > 1000 else 60):
                start = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - start)
            best[f"{method}, batch {batch}"] = min(seconds)
    return best


def times_of(folder: Path) -> dict[str, float]:
    env = os.environ | {"PYTHONPATH": str(folder.resolve())}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=env))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="the other copy's folder; without it, print our times")
    other = parser.parse_args().other
    if other is None:
        print(json.dumps(best_times()))
        return
    turns = [(times_of(other), times_of(Path(__file__).parents[1])) for _ in range(3)]
    for method, batches in TARGETS.items():
        for batch, target in batches.items():
            name = f"{method}, batch {batch}"
            theirs, ours = (min(turn[copy][name] for turn in turns) for copy in (0, 1))
            print(f"{name}: {theirs:.4g} s / {ours:.4g} s = {theirs / ours:.2f}×  (target {target:g}×)")


if __name__ == "__main__":
    main()

"""Does embed.py handle 500,000 images in the memory of its output plus 1 GB? Linux only.

python -m benchmarks.embedding
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import common
from benchmarks.scaling import write_files


def workers_memory(pid: int) -> int:
    """The bytes that a process's children hold and do not share with it."""
    total = 0
    with suppress(OSError):  # workers come and go
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            report = Path(f"/proc/{child}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Private_(?:Clean|Dirty):\s*(\d+)", report)))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500_000, help="a multiple of 100")
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        folder, checkpoint, out = (Path(scratch, name) for name in ("images", "encoder.pt", "out"))
        write_files(folder, count)
        encoder = common.Encoder(common.EncoderSpec("mlp", image_size=32, dim=512))  # as wide as a ResNet-18
        saved = {"format": common.FORMAT, "encoder_spec": vars(encoder.spec), "encoder": encoder.net.state_dict()}
        torch.save(saved, checkpoint)

        flags = ["--checkpoint", str(checkpoint), "--dataset", str(folder), "--out", str(out)]
        environment = os.environ | {"IPIRM_CACHE": f"{scratch}/cache"}
        process = subprocess.Popen([sys.executable, "-m", "embed", *flags], env=environment)
        workers = 0
        while process.poll() is None:
            workers = max(workers, workers_memory(process.pid))
            time.sleep(1)
        if process.returncode:
            raise SystemExit("embed.py failed")
        with np.load(out / "embeddings.npz") as embeddings:
            assert len(set(embeddings["files"])) == len(embeddings["features"]) == count
        output = (out / "embeddings.npz").stat().st_size

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = 1024 * usage.ru_maxrss  # it counts memory-mapped files, and so the libraries and any cache
    print(f"{count:,} images in {usage.ru_utime + usage.ru_stime:.0f} s of CPU; the output is {output / 1e9:.2f} GB")
    for what, used in (("main process", peak), ("with its workers' own peak added", peak + workers)):
        print(f"{what}: {used / 1e9:.2f} GB, or {used / (output + 1e9):.2f} of the output plus 1 GB")


if __name__ == "__main__":
    main()

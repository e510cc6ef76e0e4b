import importlib
import json
import multiprocessing.connection
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

import common

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "tests" / "reference"

IPIRM = "--arch mlp --partition-start 0 --partition-every 2"
TRAINERS = {  # the smallest form of every method
    "simclr": f"simclr_ipirm {IPIRM}",
    "hcl": f"simclr_ipirm {IPIRM} --loss hcl",
    "imix": f"simclr_ipirm {IPIRM} --mixup 1",
    "moco": f"moco_ipirm {IPIRM} --queue-size 50",
    "simsiam": f"simsiam_ipirm {IPIRM} --projection-dim 16 --optimizer sgd",
    "kway": f"kway_ipirm {IPIRM} --subset-size 4",
    "change": f"kway_ipirm {IPIRM} --lambda-change 10",
    "supervised": "supervised --arch cnn --mixup 0.5",
    "tc": "vaes --model tc",
    "factor": "vaes --model factor --arch mlp",
    "discont": "discont --width 2 --image-size 32 --chunk-dim 4 --lambda-swap 1",
    "mix": "mix --width 2 --num-chunks 2 --chunk-dim 4",
}


def words(*parts):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def run(*parts):
    """Call a script's main in this process. Returns its results.json if --out was given."""
    script, *argv = words(*parts)
    importlib.import_module(script).main(argv)
    if "--out" in argv:
        return json.loads((Path(argv[argv.index("--out") + 1]) / "results.json").read_text())


def refused(*parts):
    """The one-line message with which a script stops."""
    with pytest.raises(SystemExit) as stop:
        run(*parts)
    message = stop.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message
    return message


def marked_blocks(script):
    source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    return re.findall(r"^# ==== Paste from here.*?(?=^# ==== Paste to here)", source, re.DOTALL | re.MULTILINE)


def pasted(script, blocks=1):
    """The first blocks that a script marks for pasting, run in an empty module that cannot import common."""
    block = "".join(marked_blocks(script)[:blocks])
    module = types.ModuleType("pasted")
    with mock.patch.dict(sys.modules, common=None):
        exec(compile(block, f"pasted from {script}.py", "exec"), vars(module))
    assert not re.search(r"\b(common|args)\.", block)
    return module


def without_pictures():
    """Drawing takes most of a tiny run's time."""
    patches = ExitStack()
    partitions = ("disentangled_io.partitions.draw_sides", "disentangled_io.partitions._draw_subsets")
    runs = ("disentangled_io.pictures.plot_curves", "disentangled_io.pictures.draw_neighbours")
    codes = ("eval_disentangle.draw_maps", "eval_disentangle.draw_dimensions")
    for name in (*partitions, *runs, *codes, "common.report_chunks", "vaes.draw"):
        patches.enter_context(mock.patch(name, lambda *_, **__: {}))
    return patches


def start(*parts, **options):
    """Start `python PARTS` with the scripts importable."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "OMP_NUM_THREADS": "1"}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([sys.executable, *words(*parts)], **{"env": env, **pipes, **options})


class Forked:
    """`start("-m", *parts)`, but forked from a process that has already imported torch, which saves seconds."""

    def __init__(self, *parts, **variables):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch._dynamo", "torchvision", "matplotlib.figure", "sklearn.ensemble", "pytest"]
        )
        self.output = tempfile.NamedTemporaryFile("r")
        env = os.environ | {name: str(value) for name, value in variables.items()}
        self.process = context.Process(target=_run_module, args=(words(*parts), env, self.output.name))
        self.process.start()

    @property
    def returncode(self):
        return self.process.exitcode

    def communicate(self, timeout=600):
        self.process.join(timeout)
        self.process.kill()  # in case it has hung
        with self.output:
            return self.output.read(), None


def _run_module(argv, env, output):
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(output, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # a data loader's workers start as they usually do
    torch.set_num_threads(1)
    torch.cpu.get_capabilities = dict  # no native bf16, as in the tests' own process
    sys.argv = argv
    with threadpool_limits(1):
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(*parts, nodes=1, each=2):
    """Run a module in as many processes as torchrun would, with its variables. Returns each rank's output."""
    job = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=nodes * each, LOCAL_WORLD_SIZE=each)
    ranks = [Forked(*parts, **job, RANK=rank, LOCAL_RANK=rank % each) for rank in range(nodes * each)]
    waiting = {rank.process.sentinel: rank for rank in ranks}
    try:
        while waiting:  # the first to fail ends the rest, which would otherwise wait for it
            ended = multiprocessing.connection.wait(waiting, timeout=600)
            assert ended, "the ranks have hung"
            for rank in map(waiting.pop, ended):
                rank.printed = finish(rank)
    finally:
        for rank in waiting.values():
            rank.process.kill()
    return [rank.printed for rank in ranks]


def finish(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output


def build(script, *flags):
    """A trainer's settings, and the untrained model that it would start from. Images are taken to be in colour."""
    module = importlib.import_module(script)
    args = module.parse_args(words(*flags))
    if script in ("discont", "mix"):
        return args, module.build_model(args)
    if script == "vaes":
        return args, module.build_model(args, channels=3)
    encoder = common.Encoder.from_args(args)
    if script == "supervised":
        return args, module.Classifier(encoder, classes=3)
    if script == "simsiam_ipirm":
        return args, module.SimSiam(encoder, args.projection_dim)
    return args, module.build_model(encoder, args)


def data_args(dataset, *flags):
    parser = common.Parser("test", None)
    parser.add_data_flags()
    return parser.parse(["--dataset", str(dataset), *words(*flags)])


def load(dataset, *flags):
    return common.load_data(data_args(dataset, *flags))


def pixels(split):
    return split.images().permute(0, 2, 3, 1).numpy()


def patterned(labels, size=16, seed=0):
    """Noise, with one channel brightened according to the label."""
    images = np.random.default_rng(seed).integers(0, 100, (len(labels), size, size, 3), np.uint8)
    images[np.arange(len(labels)), :, :, np.asarray(labels) % 3] += 150
    return images


def save_images(folder, images, suffix=".png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(Path(folder) / f"{i:03d}{suffix}")


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def log(folder):
    return [json.loads(line) for line in (Path(folder) / "log.jsonl").read_text().splitlines()]


def assert_same_training(first, second):
    """Two run folders hold the same bits, apart from timings."""
    a, b = checkpoint(first), checkpoint(second)
    for key in ("encoder", "model"):
        torch.testing.assert_close(a[key], b[key], rtol=0, atol=0)
    torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)
    assert a["state"].pop("partitions", None) == b["state"].pop("partitions", None)
    torch.testing.assert_close(a["state"], b["state"], rtol=0, atol=0, equal_nan=True)
    untimed = [[{k: v for k, v in row.items() if "second" not in k} for row in log(run)] for run in (first, second)]
    assert untimed[0] == untimed[1]


def save_encoder(path, arch="mlp", size=16, dim=8, seed=0):
    """An untrained encoder, as a checkpoint that the evaluations open."""
    torch.manual_seed(seed)
    encoder = common.Encoder(common.EncoderSpec(arch, size, dim))
    torch.save({"format": 1, "encoder_spec": vars(encoder.spec), "encoder": encoder.net.state_dict()}, path)
    return Path(path)


def write_stl10(root):
    """10 labelled, 11 unlabelled and 6 test images, in the published binary format."""
    folder = Path(root) / "stl10_binary"
    folder.mkdir(parents=True)
    for part, count in (("train", 10), ("unlabeled", 11), ("test", 6)):
        patterned(range(count), 96, seed=count).transpose(0, 3, 2, 1).tofile(folder / f"{part}_X.bin")
        if part != "unlabeled":
            (np.arange(count) % 3 + 1).astype(np.uint8).tofile(folder / f"{part}_y.bin")

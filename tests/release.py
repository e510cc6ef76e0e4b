"""What each release offered, and the program that stored it in tests/reference/format_N.

The stored files must come from that release's code, never from today's:

    mkdir old && git archive ea3eb61 | tar -x -C old
    PYTHONPATH=old python tests/release.py
"""

import ast
import hashlib
import importlib
import inspect
import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from helpers import REFERENCE, log, patterned, run, save_images
from PIL import Image

import common

COMMON_SHA256 = {1: "982e0887fb7c", 2: "a7bdf8446f7d"}  # how that of common.py begins in 0f58e88 and in ea3eb61
STORED = {number: REFERENCE / f"format_{number}" for number in COMMON_SHA256}
SCRIPTS = {
    1: (
        *("simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "supervised", "vaes", "discont", "mix"),
        *("eval_disentangle", "eval_transfer", "nico_ood", "visualize_filters"),
    )
}
SCRIPTS[2] = (*SCRIPTS[1], "kway_ipirm", "embed")
SMALL = "--arch mlp --image-size 4 --batch-size 8"
RUNS = {}  # each is stored after one epoch
RUNS[1] = {
    "simclr": "simclr_ipirm --image-size 4 --limit 64 --partition-start 0",
    "imix": f"simclr_ipirm --dataset colour.npz {SMALL} --partition-start 0 --mixup 1",
    "moco": f"moco_ipirm --dataset photos {SMALL} --partition-start 0 --optimizer sgd --queue-size 20",
    "simsiam": f"simsiam_ipirm --dataset colour.npz {SMALL} --partition-start 0 --optimizer sgd --projection-dim 8",
    "supervised": f"supervised --dataset photos {SMALL} --mixup 0.5",
    "vae": f"vaes --dataset grey.npz {SMALL} --model tc",
    "discont": "discont --dataset scans --width 1 --image-size 32 --chunk-dim 2 --context-dim 4 --lambda-swap 1",
    "mix": "mix --dataset colour.npz --width 1 --num-chunks 2 --chunk-dim 2",
}
RUNS[2] = {name: RUNS[1][name] for name in ("moco", "simsiam", "vae", "discont", "mix")} | {
    "simclr": f"simclr_ipirm --dataset colour.npz --preset stl10 {SMALL} --eval-size 4 --limit 19 --partition-start 0",
    "kway": f"kway_ipirm --dataset colour.npz {SMALL} --partition-start 0 --subset-size 4",
    "labels": f"supervised --dataset numbered --labels labels.csv {SMALL}",
    "factors": f"supervised --dataset numbered --labels sites.csv --factors site --validation {SMALL}",
}
RESNETS = {
    "simclr": ("simclr_ipirm", "SimCLR", "--dataset stl10"),
    "moco": ("moco_ipirm", "MoCo", "--dataset cifar10"),
    "simsiam": ("simsiam_ipirm", "SimSiam", "--dataset imagenet --arch resnet18"),
}


def write_data():
    """The runs' data, in the working folder: two arrays, photos that are not square, and 12-bit scans."""
    labels = np.arange(30) % 3
    np.savez("colour.npz", images=patterned(labels), labels=labels)
    np.savez("grey.npz", images=patterned(labels)[..., 0], labels=labels)
    for label, name in enumerate(("ant", "bee")):
        save_images(f"photos/{name}", patterned([label] * 10, 24, seed=label)[:, :16])
        Path("scans", name).mkdir(parents=True)
        for i in range(10):
            side = 40 if i == 0 else 16
            scan = patterned([label], side, seed=i)[0, :, :, 0].astype(np.uint16) * 16
            Image.fromarray(scan).save(f"scans/{name}/{i}.png")

    # Format 2 took the first table's index for the file, and merged its two long labels.
    Path("numbered").mkdir()
    for i, image in enumerate(patterned(labels, seed=3)):
        Image.fromarray(image).save(f"numbered/{i}.png")
    kinds = ("7", "900000000000000001", "900000000000000002")
    Path("labels.csv").write_text(",kind,id\n" + "".join(f"{i},{kinds[i % 3]},{29 - i}\n" for i in range(30)))
    Path("sites.csv").write_text("file,kind,site\n" + "".join(f"{i},{'abc'[i % 3]},{i % 2}\n" for i in range(30)))


def features(folder):
    encoder = common.load_encoder(folder)
    size = encoder.spec.image_size
    images = torch.from_numpy(patterned(range(3), size, seed=7)).permute(0, 3, 1, 2) / 255
    return encoder(images).tolist()


def resnet_layout(name):
    """Every weight's name and shape, and the order of the parameters, on which an optimiser's state depends."""
    script, kind, flags = RESNETS[name]
    module = importlib.import_module(script)
    args = module.parse_args(flags.split())
    with torch.device("meta"):
        model = getattr(module, kind)(args)
    return [f"{key} {'×'.join(map(str, value.shape))}" for key, value in model.state_dict().items()]


def signature(function):
    """[name, kind, default] for each parameter. A default that is a function stands as its name."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return getattr(parameter.default, "__name__", None) or repr(parameter.default)

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign):
            names = [part for target in node.targets for part in ast.walk(target) if isinstance(part, ast.Name)]
            yield from ((name.id, node) for name in names)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield node.target.id, node
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("common", "disentangled_io"):
            for alias in node.names:  # what a module takes from another of ours, it offers too
                offered = vars(importlib.import_module(node.module)) if alias.name == "*" else [alias.name]
                yield from ((alias.asname or name, node) for name in offered)


def public_names(name):
    """Each public name of a module, and each public method, with its signature if it is a function."""
    module, found = importlib.import_module(name), {}
    for top, _ in defined_names(ast.parse(inspect.getsource(module)).body):
        value = getattr(module, top, None)
        if top.startswith("_") or inspect.ismodule(value):
            continue
        found[top] = signature(value) if inspect.isfunction(value) else None
        ours = inspect.isclass(value) and value.__module__.split(".")[0] in (name, "disentangled_io")
        for member, method in vars(value).items() if ours else ():
            method = getattr(value, member) if isinstance(method, staticmethod) else method
            if member in ("__init__", "__new__", "__call__", "__len__", "__getitem__") or not member.startswith("_"):
                found[f"{top}.{member}"] = signature(method) if inspect.isfunction(method) else None
    return found


def flags(name):
    """Each flag of a script, with where it is stored, how many words it takes, and its choices."""

    class Caught(Exception):
        pass

    def catch(parser, *_, **__):
        raise Caught(parser)

    try:
        with mock.patch.object(common.Parser, "parse", catch):
            importlib.import_module(name).parse_args([])
    except Caught as caught:
        actions = caught.args[0]._actions
    return {
        flag: {"dest": a.dest, "nargs": a.nargs, "required": a.required, "choices": list(a.choices or ())}
        for a in actions
        for flag in a.option_strings
    }


def write_lines(path, mapping):
    lines = (f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in mapping.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def store_runs(runs, folder):
    expected = {}
    write_data()
    for name, command in runs.items():
        if not (folder / name).exists():
            run(command, "--epochs 1 --out", name)
            shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns("*.png", "*.lock"))
        shutil.copytree(folder / name, f"{name}-resumed")
        run(command, "--epochs 2 --resume --out", f"{name}-resumed")
        second_epoch = {key: value for key, value in log(f"{name}-resumed")[1].items() if "second" not in key}
        expected[name] = {"features": features(folder / name), "second_epoch": second_epoch}
    return expected


if __name__ == "__main__":
    sha256 = hashlib.sha256(Path(common.__file__).read_bytes()).hexdigest()
    assert sha256[:12] == COMMON_SHA256.get(common.FORMAT), __doc__
    torch.set_num_threads(1)
    folder, scripts = STORED[common.FORMAT], SCRIPTS[common.FORMAT]
    folder.mkdir(exist_ok=True)
    names = {f"{m}.{name}": value for m in ("common", *scripts) for name, value in public_names(m).items()}
    write_lines(folder / "names.json", names)
    write_lines(folder / "flags.json", {f"{s} {flag}": value for s in scripts for flag, value in flags(s).items()})
    write_lines(folder / "resnets.json", {name: resnet_layout(name) for name in RESNETS})
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_lines(folder / "runs.json", store_runs(RUNS[common.FORMAT], folder))

"""What holds for every script: layout, help and bad flags."""

import ast
import io
import math
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, finish, refused, run, start

import disentangled_io

SCRIPTS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem != "common")


OURS = {*SCRIPTS, "common", "disentangled_io", "benchmarks", "examples"}


def imports(path):
    """The modules of this project that a file imports, anywhere in it."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {"." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "disentangled_io":
            imported = imported - {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return {module for module in imported if module.split(".")[0] in {*OURS, ""}}


def test_imports_run_one_way():
    assert all(imports(ROOT / f"{name}.py") == {"common"} for name in SCRIPTS)
    assert {module.split(".")[0] for module in imports(ROOT / "common.py")} == {"disentangled_io"}
    order = re.findall(r"^  (\w+)  ", disentangled_io.__doc__, re.MULTILINE)
    assert {*order, "__init__"} == {path.stem for path in ROOT.glob("disentangled_io/*.py")}
    for place, name in enumerate(order):
        assert imports(ROOT / f"disentangled_io/{name}.py") <= {f"disentangled_io.{above}" for above in order[:place]}


def private_imports(source):
    """The names with a leading underscore that it takes from our other modules, by `from` or through a dot."""
    nodes, modules, found = list(ast.walk(ast.parse(source))), set(OURS), []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.asname for alias in node.names if alias.name.split(".")[0] in OURS}
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] in OURS):
            found += [alias.name for alias in node.names]
            if node.module in (None, "disentangled_io", "benchmarks", "examples"):
                modules |= {alias.asname or alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).removeprefix("disentangled_io.") in modules:
            found.append(node.attr)
    return [name for name in found if name.startswith("_") and not name.endswith("__")]


def test_no_module_takes_a_private_name_from_another():
    planted = "from common import _a, b\nfrom disentangled_io import runs as r\nr._c, common._d, self._e"
    assert private_imports(planted) == ["_a", "_c", "_d"]
    paths = [
        path for folder in (".", "disentangled_io", "examples", "benchmarks") for path in ROOT.glob(f"{folder}/*.py")
    ]
    found = {path.name: names for path in paths if (names := private_imports(path.read_text(encoding="utf-8")))}
    assert found == {}


def test_scripts_import_beside_a_common_py_of_the_user_s():
    Path("common.py").write_text("MINE = 1")
    code = f"""
import common, torch, {", ".join(SCRIPTS)}
from functools import partial
from simclr_ipirm import ipirm_loss, subset_risks
z = torch.eye(2)
print(common.MINE, f"{{ipirm_loss(z, z, torch.zeros(2, 0), partial(subset_risks, temperature=1), 0.2)[0]:.4f}}")
"""
    Path("mine.py").write_text(code)
    assert finish(start("mine.py")).split() == ["1", f"{math.log(1 + 2 / math.e):.4f}"]


def test_every_script_is_packaged():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert sorted(project["tool"]["setuptools"]["py-modules"]) == sorted([*SCRIPTS, "common"])
    assert sorted(project["project"]["scripts"].values()) == [f"{name}:main" for name in SCRIPTS]


def test_a_script_runs_beside_common_and_its_folder_and_fails_without_a_traceback(tiny):
    for name in ("common.py", "supervised.py"):
        shutil.copy(ROOT / name, name)
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    # An editable install would supply the folder, so this process goes without site-packages' path hooks.
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    (line,) = start("-S supervised.py", env=env | {"PYTHONPATH": libraries}).communicate()[0].splitlines()
    assert line.startswith("error: common.py needs the folder disentangled_io/")

    shutil.copytree(ROOT / "disentangled_io", "disentangled_io")
    assert "linear_top1" in finish(start("supervised.py --arch mlp --epochs 1 --out run --dataset", tiny, env=env))
    process = start("supervised.py --dataset cifar-10", env=env)
    (line,) = process.communicate()[0].splitlines()
    assert process.returncode == 1 and "Did you mean cifar10?" in line and "shapes3d" in line


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_has_defaults_and_examples(name, capsys):
    with pytest.raises(SystemExit) as stop:
        run(name, "--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "(default: 0)" in " ".join(text.split()) and f"python {name}.py" in text


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_survives_a_windows_pipe(name, monkeypatch):
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit) as stop:
        run(name, "--help")
    assert stop.value.code == 0 and b"--seed" in pipe.buffer.getvalue()


@pytest.mark.parametrize(
    "command, cause",
    [
        ("simclr_ipirm --epochs 0", "--epochs"),
        ("simclr_ipirm --batch-size 1", "--batch-size"),
        ("simclr_ipirm --temperature 0", "--temperature"),
        ("simclr_ipirm --lr nan", "--lr"),
        ("simclr_ipirm --weight-decay 1e39", "--weight-decay"),
        ("simclr_ipirm --batch-size 99999999999999999999", "--batch-size"),
        ("simclr_ipirm --device abacus", "cannot use --device abacus"),
        ("simclr_ipirm --image-size 5000", "to 1024"),
        ("simclr_ipirm --arch vgg16", "at least 32"),
        ("simclr_ipirm --mixup 1 --loss hcl", "--mixup"),
        ("simclr_ipirm --device cuda:99", "no device cuda:99"),
        ("simclr_ipirm --dataset cifar10 --colour-bias 0.9", "only to cdigits and cmnist"),
        ("moco_ipirm --queue-size 0", "--queue-size"),
        ("vaes --beta 2", "applies only to"),
        ("mix --image-size 48", "multiple of 32"),
        ("eval_disentangle", "--checkpoint or --codes"),
        ("eval_transfer --checkpoint absent --dataset cdigits", "no checkpoint at absent"),
    ],
)
def test_impossible_flags(command, cause):
    assert cause in refused(command)
    assert not Path("runs").exists()

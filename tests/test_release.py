"""The two promises: programs written against release 0f58e88 keep working, and its runs open whole."""

import importlib
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import release
import torch
from helpers import checkpoint, log, run
from release import RESNETS, RUNS, SCRIPTS, STORED


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text(encoding="utf-8"))


def breaks(old, new):
    """How a call that fitted the `old` signature could fail, or mean something else, with the `new` one."""
    found, by_name = [], {name: (i, kind, default) for i, (name, kind, default) in enumerate(new)}
    for i, (name, kind, default) in enumerate(old):
        if name not in by_name:
            found.append(f"{name} is gone")
            continue
        place, new_kind, new_default = by_name.pop(name)
        if kind != "KEYWORD_ONLY" and (new_kind != kind or (place != i and kind != "VAR_KEYWORD")):
            found.append(f"{name} has moved")
        if default is not None and new_default != default:
            found.append(f"{name} has another default")
    required = [name for name, (_, kind, default) in by_name.items() if default is None and "VAR" not in kind]
    return found + [f"{name} is new and required" for name in required]


def test_additions_pass_and_removals_fail():
    old = release.signature(lambda a, b=1: None)
    assert not breaks(old, release.signature(lambda a=0, b=1, c=2, *, d=3: None))
    assert breaks(old, release.signature(lambda a: None)) == ["b is gone"]
    assert breaks(old, release.signature(lambda a, c=2, b=1: None)) == ["b has moved"]
    assert breaks(old, release.signature(lambda a, b=2: None)) == ["b has another default"]
    assert breaks(old, release.signature(lambda a, b=1, *, c: None)) == ["c is new and required"]


def test_every_public_name_and_signature_stands():
    problems = {}
    for path, old in stored("names").items():
        module, *names = path.split(".")
        value = reduce(getattr, names, importlib.import_module(module))
        if old is not None and (found := breaks(old, release.signature(value))):
            problems[path] = found
    assert not problems


def test_every_flag_stands():
    today = {f"{script} {flag}": value for script in SCRIPTS for flag, value in release.flags(script).items()}
    for flag, old in stored("flags").items():
        new = today[flag]
        assert (new["dest"], new["nargs"]) == (old["dest"], old["nargs"]), flag
        assert new["required"] <= old["required"] and set(old["choices"]) <= set(new["choices"]), flag


@pytest.mark.parametrize("name", RESNETS)
def test_resnet_checkpoints_keep_their_layout(name):
    assert release.resnet_layout(name) == stored("resnets")[name]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_scores_and_resumes_as_it_did(name, no_pictures, capsys):
    expected, before = stored("runs")[name], checkpoint(STORED / name)
    torch.testing.assert_close(release.features(STORED / name), expected["features"], atol=1e-4, rtol=1e-4)

    release.write_data()
    shutil.copytree(STORED / name, "run")
    results = json.loads(Path("run/results.json").read_text())
    again = run(RUNS[name], "--out run --resume --epochs 1")
    if name == "simclr":  # the others have so few test images that a tie, which rounding breaks, moves their score
        assert again["knn_top1"] == pytest.approx(results["knn_top1"], abs=0.01)
    assert again.get("partitions") == results.get("partitions")

    run(RUNS[name], "--out run --resume --epochs 2")
    first, second = log("run")
    assert first == before["log"][0]
    decoded_anew = name == "discont"  # format 1 read its 12-bit scans as nearly black
    assert ("now decode differently" in capsys.readouterr().out) == decoded_anew
    for key, value in {} if decoded_anew else expected["second_epoch"].items():
        assert second[key] == pytest.approx(value, rel=2e-3, abs=1e-5), key
    if "sides" in before["state"]:
        assert torch.equal(checkpoint("run")["state"]["sides"], before["state"]["sides"])

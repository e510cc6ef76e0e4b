"""The two promises: programs written against a release keep working, and its runs open whole."""

import importlib
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import release
import torch
from helpers import checkpoint, log, refused, run
from release import RESNETS, RUNS, SCRIPTS, STORED

import common
import eval_transfer

RELEASES = pytest.mark.parametrize("number", STORED)
STORED_RUNS = pytest.mark.parametrize("number, name", [(number, name) for number in RUNS for name in RUNS[number]])


def stored(number, name):
    return json.loads((STORED[number] / f"{name}.json").read_text(encoding="utf-8"))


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


@RELEASES
def test_every_public_name_and_signature_stands(number):
    problems = {}
    for path, old in stored(number, "names").items():
        module, *names = path.split(".")
        value = reduce(getattr, names, importlib.import_module(module))
        if old is not None and (found := breaks(old, release.signature(value))):
            problems[path] = found
    assert not problems


@RELEASES
def test_every_flag_stands(number):
    today = {f"{script} {flag}": value for script in SCRIPTS[number] for flag, value in release.flags(script).items()}
    for flag, old in stored(number, "flags").items():
        new = today[flag]
        several = flag in ("eval_transfer --checkpoint", "eval_transfer --label")  # the next test has a single one
        nargs = "+" if several else old["nargs"]
        if flag.endswith("--arch") and not new["choices"]:  # it is open, and must still take each name
            parse = importlib.import_module(flag.split()[0]).parse_args
            new["choices"] = [parse(["--device", "cpu", "--arch", name]).arch for name in old["choices"]]
        assert (new["dest"], new["nargs"]) == (old["dest"], nargs), flag
        assert new["required"] <= old["required"] and set(old["choices"]) <= set(new["choices"]), flag


@pytest.mark.parametrize("words", ["--checkpoint run --dataset a b", "--dataset a b --checkpoint=run"])
def test_a_single_checkpoint_or_label_is_still_a_string(words):
    args = eval_transfer.parse_args(words.split())
    assert (args.checkpoint, args.dataset, args.label) == ("run", ["a", "b"], None)
    assert eval_transfer.parse_args([*words.split(), "--label", "site"]).label == "site"


@pytest.mark.parametrize("name", RESNETS)
def test_resnet_checkpoints_keep_their_layout(name):
    assert release.resnet_layout(name) == stored(1, "resnets")[name] == stored(2, "resnets")[name]


@STORED_RUNS
def test_a_stored_run_opens_scores_and_resumes_as_it_did(number, name, no_pictures, capsys):
    folder, command = STORED[number] / name, RUNS[number][name]
    expected, before = stored(number, "runs")[name], checkpoint(folder)
    torch.testing.assert_close(release.features(folder), expected["features"], atol=1e-4, rtol=1e-4)

    release.write_data()
    shutil.copytree(folder, "run")
    results = json.loads(Path("run/results.json").read_text())
    again = run(command, "--out run --resume --epochs 1")
    if (number, name) == (1, "simclr"):  # the others have so few test images that a tie moves their score
        assert again["knn_top1"] == pytest.approx(results["knn_top1"], abs=0.01)
    assert again.get("partitions") == results.get("partitions")

    run(command, "--out run --resume --epochs 2")
    first, second = log("run")
    assert first == before["log"][0]
    decoded_anew = (number, name) == (1, "discont")  # format 1 read its 12-bit scans as nearly black
    assert ("now decode differently" in capsys.readouterr().out) == decoded_anew
    for key, value in {} if decoded_anew else expected["second_epoch"].items():
        assert second[key] == pytest.approx(value, rel=2e-3, abs=1e-5), key
    for key in {"sides", "firmness", "subsets", "cosines"} & set(before["state"]):
        assert torch.equal(checkpoint("run")["state"][key], before["state"][key])


def test_a_run_of_format_1_keeps_its_settings_through_every_resume(no_pictures):
    release.write_data()
    shutil.copytree(STORED[1] / "moco", "run")
    assert "--penalty-temperature was None" in refused(RUNS[1]["moco"], "--out run --resume --penalty-temperature 0.5")
    for epochs in (2, 3):
        run(RUNS[1]["moco"], "--out run --resume --epochs", epochs)
    saved = checkpoint("run")
    assert saved["format"] == common.FORMAT and saved["settings"]["penalty_temperature"] is None
    assert not saved["settings"]["whole_crops"] and Path("run/partitions.csv").read_text().startswith(
        "file,partition_1,"
    )


@RELEASES
def test_a_stored_run_does_not_resume_on_other_files(number):
    release.write_data()
    shutil.copytree(STORED[number] / "discont", "run")
    for path in Path("scans/ant").iterdir():
        shutil.copy("scans/bee/1.png", path)
    assert "other images" in refused(RUNS[number]["discont"], "--out run --resume")


@STORED_RUNS
def test_a_program_may_train_with_the_args_of_the_release(number, name, no_pictures):
    """They lack every flag that has come since."""
    release.write_data()
    before = checkpoint(STORED[number] / name)
    args = common.Args(**before["settings"] | {"out": "run"})
    importlib.import_module(args.script).train(args, common.load_data(args))
    first = log("run")[0]
    if (number, name) == (1, "mix"):  # its weights start differently, but its adversarial term still counts in full
        terms = 10 * first["cycle"] + 10 * first["reconstruction"] + first["adversarial"] + first["classifier"]
        assert first["loss"] == pytest.approx(terms, rel=1e-4)
    elif (number, name) != (1, "discont") and "partition" not in args:  # a search amplifies rounding
        assert first["loss"] == pytest.approx(before["log"][0]["loss"], rel=2e-3)
    assert checkpoint("run")["encoder"].keys() == before["encoder"].keys()


def test_a_loop_written_with_the_released_run_methods(tiny, no_pictures):
    parser = common.Parser("mine", None)
    parser.add_training_flags(epochs=2, batch_size=16, lr=0.01)
    parser.add_view_flags()
    parser.add_argument("--labels", type=int, default=3)  # its own flag, of a name that is now shared
    args = parser.parse(["--dataset", str(tiny), "--eval-every", "2"])
    data = common.load_data(args)
    model = torch.nn.ModuleDict({"encoder": common.Encoder.from_args(args)})
    mine = common.Run(args, data, model, torch.optim.SGD(model.parameters(), 0.01))
    for epoch in range(2):
        for index, images in mine.batches(epoch):
            mine.record(size=torch.tensor(len(images)), first=index[0])
        row = mine.end_epoch(epoch)
    mine.finish({"own": 0.5})
    assert row["size"] == pytest.approx((16 * 16 + 21 * 21) / 37) and "knn_top1" in row and log(args.out)[1] == row
    assert {"own", "linear_top1"} < set(json.loads(Path(args.out, "results.json").read_text()))
    assert common.write_config(common.Args(script="scores", out=None)) == Path("runs/scores-1")

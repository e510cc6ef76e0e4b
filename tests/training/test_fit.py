"""Training from Python: every trainer's `fit`, `load` and `train`."""

import copy
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, TRAINERS, assert_same_training, checkpoint, run, words
from torch.testing import assert_close

import common
import discont
import simclr_ipirm
import supervised

pytestmark = pytest.mark.usefixtures("no_pictures")

IPIRM = dict(arch="mlp", partition_start=0, partition_every=1)
KEYWORDS = {
    "simclr_ipirm": IPIRM,
    "moco_ipirm": dict(IPIRM, queue_size=50),
    "simsiam_ipirm": dict(IPIRM, projection_dim=16),
    "kway_ipirm": dict(IPIRM, subset_size=4, lambda_change=10),
    "supervised": dict(arch="cnn", mixup=0.5),
    "vaes": dict(arch="mlp", model="beta"),
    "discont": dict(width=2, image_size=32, chunk_dim=4),
    "mix": dict(width=2, num_chunks=2, chunk_dim=4),
}
EVERY_TRAINER = pytest.mark.parametrize("name", KEYWORDS)


@pytest.fixture(autouse=True)
def notebook(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel-1.json"])


def fit(name, **flags):
    return importlib.import_module(name).fit(**KEYWORDS[name] | flags)


def settings(script, **flags):
    """The `args` that `fit` would train with."""
    with mock.patch.object(script, "train") as train, mock.patch("common.load_data"):
        script.fit(**flags)
    return train.call_args.args[0]


def test_every_trainer_is_tested_here():
    trainers = {path.stem for path in ROOT.glob("*.py") if "\ndef train(" in path.read_text(encoding="utf-8")}
    assert trainers == set(KEYWORDS)


@EVERY_TRAINER
def test_fit_returns_what_the_run_folder_holds(name, tiny):
    trained = fit(name, dataset=tiny, epochs=2)
    assert trained.out == Path(f"runs/{name}-tiny-1")
    assert trained.results == json.loads((trained.out / "results.json").read_text())
    assert (len(trained.data.train), len(trained.data.test)) == (37, 12)

    before = torch.get_rng_state()
    loaded = importlib.import_module(name).load(trained.out)
    assert torch.equal(torch.get_rng_state(), before)
    assert type(loaded) is type(trained.model) and loaded.encoder.spec == trained.model.encoder.spec
    assert not any(module.training for model in (loaded, trained.model) for module in model.modules())
    assert any(not key.startswith("encoder.") for key in loaded.state_dict())  # its heads
    assert_close(loaded.state_dict(), trained.model.state_dict(), rtol=0, atol=0)

    if name.endswith("_ipirm"):
        saved = checkpoint(trained.out)["state"]["subsets" if name == "kway_ipirm" else "sides"]
        assert trained.sides.shape == (37, 2) and torch.equal(trained.sides, saved)
        assert trained.sides.dtype == saved.dtype and (saved.dtype == torch.bool) == (name != "kway_ipirm")
    else:
        assert trained.sides is None


@EVERY_TRAINER
def test_a_second_call_and_the_command_train_the_same_weights(name, tiny):
    first, second = (fit(name, dataset=tiny, epochs=1, limit=12) for _ in range(2))
    flags = [f"--{keyword.replace('_', '-')} {value}" for keyword, value in KEYWORDS[name].items()]
    assert run(name, *flags, "--epochs 1 --limit 12 --out command --dataset", tiny) == first.results == second.results
    assert first.out != second.out
    assert_same_training(first.out, second.out)
    assert_same_training(first.out, "command")
    assert checkpoint("command")["settings"] == checkpoint(first.out)["settings"] | {"out": "command"}


@EVERY_TRAINER
def test_an_interrupted_fit_resumes_while_its_traceback_is_held(name, tiny):
    """A notebook keeps the last traceback, and with it the stopped run."""
    flags, save = dict(dataset=tiny, epochs=2, limit=12), common.Run.save_checkpoint

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    with mock.patch.object(common.Run, "save_checkpoint", save_and_stop), pytest.raises(KeyboardInterrupt) as held:
        fit(name, **flags, out="broken")
    assert checkpoint("broken")["epoch"] == 1
    resumed, whole = fit(name, **flags, out="broken", resume=True), fit(name, **flags, out="whole")
    assert any("run" in entry.locals for entry in held.traceback) and resumed.results == whole.results
    assert_same_training("whole", "broken")
    assert_close(resumed.sides, whole.sides)


@EVERY_TRAINER
@pytest.mark.parametrize(
    "mistake, cause",
    [
        (dict(epoch=3), "no keyword epoch. Did you mean --epochs?"),
        (dict(help=True), "no keyword help"),
        (dict(epochs=0), "--epochs"),
        (dict(epochs=2.5), "--epochs"),
        (dict(epochs=True), "--epochs"),
        (dict(epochs=[1, 2]), "epochs takes text or a number, and not a list"),
        (dict(lr=-1), "--lr"),
        (dict(precision="half"), "--precision"),
        (dict(resume="no"), "--resume"),
        (dict(dataset="nowhere/"), "nowhere"),
        (dict(dataset=".", labels="missing.csv"), "missing.csv"),
        (dict(init="missing.pt"), "missing.pt"),
    ],
)
def test_a_mistake_raises_user_error(name, mistake, cause):
    Path("empty.png").touch()
    with pytest.raises(common.UserError) as error:
        fit(name, **mistake)
    assert cause in str(error.value) and not Path("runs").exists()


def test_a_refused_fit_leaves_the_folder_free(tiny):
    flags = dict(dataset=tiny, arch="mlp", epochs=1, out=Path("my run"))
    first = supervised.fit(**flags)
    with pytest.raises(common.UserError, match="already holds a run"):
        supervised.fit(**flags)
    with pytest.raises(common.UserError, match="--lr was") as held:
        supervised.fit(**flags, resume=True, lr=0.5)
    assert held.tb and supervised.fit(**flags, resume=True).results == first.results


@EVERY_TRAINER
def test_keywords_get_the_presets_of_the_flags(name):
    script = importlib.import_module(name)
    for dataset in ("cdigits", "sprites", "stl10"):
        assert settings(script, dataset=dataset, epochs=3) == script.parse_args(words("--epochs 3 --dataset", dataset))
    own = settings(script, dataset="photos", preset="sprites")
    assert own == common.with_flags(settings(script, dataset="sprites"), dataset="photos", preset="sprites")
    assert settings(script) == script.parse_args([])


def test_true_false_none_and_lists():
    preset = settings(simclr_ipirm, dataset="stl10", temperature=None, resume=False)
    assert (preset.arch, preset.drop_last, preset.resume, preset.temperature) == ("resnet50", True, False, 0.5)
    changed = settings(simclr_ipirm, dataset="stl10", drop_last=False, resume=True, sync_batchnorm=True, flip=0)
    assert (changed.drop_last, changed.resume, changed.sync_batchnorm, changed.flip) == (False, True, True, 0)
    assert settings(discont, chunks=["grey", "flip+rotate"]).chunks == ["grey", "flip+rotate"]
    assert settings(discont, factors=("a b", "c")).factors == ["a b", "c"]
    assert settings(discont, factors="a b").factors == ["a b"]


@pytest.mark.parametrize("method", TRAINERS)
def test_train_leaves_args_as_they_were(method, tiny):
    name, *argv = words(TRAINERS[method], "--epochs 1 --limit 12 --dataset", tiny)
    script = importlib.import_module(name)
    args = script.parse_args(argv)
    data = common.load_data(args)
    before, train = copy.deepcopy(args), data.train
    assert script.train(args, data).out.is_dir()
    assert args == before and args.out is None and data.train is train

"""A copy of a script, under another name and perhaps edited."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, TRAINERS, checkpoint, patterned, refused, run, save_images, words

import common

pytestmark = pytest.mark.usefixtures("no_pictures")
HALVE_THE_LOSS = "loss, penalty = step_loss(", "loss, penalty = (lambda *given: [x / 2 for x in step_loss(*given)])("


def copy(script, name, edit=("", "")):
    source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    assert edit[0] in source
    Path(f"{name}.py").write_text(source.replace(*edit), encoding="utf-8")
    return SimpleNamespace(**runpy.run_path(f"{name}.py"))


def methods(*folders, dataset):
    results = run("eval_transfer --protocol knn --checkpoint", *folders, "--dataset", dataset, "--out table")
    shutil.rmtree("table")
    return {name: row["runs"] for name, row in results["methods"].items()}


def test_a_copy_and_each_edit_get_a_row_of_their_own(tiny):
    def train(script, out, flags=""):
        script.main(words("--arch mlp --epochs 1 --dataset", tiny, flags, "--out", out))

    original, mine = copy("simclr_ipirm", "simclr_ipirm"), copy("simclr_ipirm", "my_ipirm")
    for seed in range(2):
        train(original, f"ours{seed}", f"--seed {seed}")
        train(mine, f"mine{seed}", f"--seed {seed}")
    assert methods("ours0 ours1 mine0 mine1", dataset=tiny) == {"simclr_ipirm": 2, "my_ipirm": 2}
    torch.testing.assert_close(mine.load("mine0").encoder.net.state_dict(), checkpoint("mine0")["encoder"])
    with pytest.raises(common.UserError, match="my_ipirm"):
        original.load("mine0")

    train(mine, "resumed", "--seed 2")
    mine = copy("simclr_ipirm", "my_ipirm", HALVE_THE_LOSS)
    train(mine, "edited")
    old, new = (checkpoint(name)["origin"]["code"] for name in ("mine0", "edited"))
    assert methods("mine0 mine1 edited", dataset=tiny) == {f"my_ipirm code={old}": 2, f"my_ipirm code={new}": 1}
    train(mine, "resumed", "--seed 2 --epochs 2 --resume")
    assert checkpoint("resumed")["origin"]["code"] == f"{old}+{new}"

    older = checkpoint("mine1")
    del older["origin"], older["settings"]["code"]
    torch.save(older | {"format": 3, "dataset": None}, "older.pt")
    assert methods("mine0 older.pt", dataset=tiny) == {"my_ipirm": 2}


def test_a_grown_folder_is_other_data_and_a_moved_one_is_not():
    for part, seed in (("train", 0), ("test", 2)):
        for label in range(2):
            save_images(f"photos/{part}/{label}", patterned([label] * 6, seed=seed + label))
    train = "supervised --arch mlp --epochs 1 --dataset"
    run(train, "photos --out first")
    shutil.copytree("photos", "moved")
    run(train, "moved --seed 1 --out second")
    save_images("photos/train/0", patterned([0], seed=9), ".bmp")
    run(train, "photos --seed 2 --out grown")
    found = methods("first second grown", dataset="photos")
    assert list(found.values()) == [2, 1] and all(name.startswith("supervised data=") for name in found)


def test_changed_layers_are_asked_for_and_never_replaced(tiny):
    """The weights have the same names and shapes, so the original's layers would load them without a murmur."""
    flags = words(TRAINERS["discont"], "--epochs 1 --dataset", tiny)[1:]
    copy("discont", "same").main([*flags, "--out", "same"])
    assert common.load_encoder("same").own is None

    mine = copy("discont", "my_discont", ("nn.ELU(inplace=True)", "nn.Tanh()"))
    mine.main([*flags, "--out", "mine"])
    embed = "embed --checkpoint mine --dataset", tiny
    assert "--arch FILE.py:NAME" in refused(*embed)
    assert "other layers" in refused(*embed, "--arch same.py:encoder_layers")
    x = torch.rand(4, 3, 32, 32)
    given = common.load_encoder("mine", arch="my_discont.py:encoder_layers")
    torch.testing.assert_close(given(x), mine.load("mine").encoder(x))

"""Whole models from their run folders, and examples/swap.py."""

import importlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import release
import torch
from helpers import TRAINERS, checkpoint, patterned, refused, run, save_encoder
from PIL import Image
from torch.testing import assert_close

import common
import discont
import vaes

STORED = release.STORED[1]
SCRIPTS = {"vae": "vaes", "discont": "discont", "mix": "mix"}  # by the name of their stored run


def load(name, folder=None):
    return importlib.import_module(SCRIPTS[name]).load(folder or STORED / name)


@pytest.mark.parametrize(
    "command, grey",
    [
        (TRAINERS["discont"], False),
        (TRAINERS["mix"], False),
        (TRAINERS["factor"], False),
        ("vaes --arch mlp", True),
        ("vaes --arch cnn", False),
        ("vaes --arch cnn", True),
    ],
)
def test_the_loaded_model_is_the_trained_one(command, grey, no_pictures):
    images = patterned(range(12), size=12)  # the CNN rounds this size up
    np.savez("data.npz", images=images[..., 0] if grey else images)
    with mock.patch("common.distribute", wraps=common.distribute) as distribute:
        run(command, "--dataset data.npz --epochs 1 --batch-size 6 --out run")
    trained = distribute.call_args.args[0]

    before = torch.get_rng_state()
    model = importlib.import_module(command.split()[0]).load("run")
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(module.training for module in model.modules())
    assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)

    x = torch.rand(3, 3, *[model.encoder.spec.image_size] * 2)
    decoded = model.decode(model.encode(x))
    assert decoded.shape == x.shape and 0 <= decoded.min() and decoded.max() <= 1
    assert_close(decoded, trained.decode(trained.encode(x)), atol=1e-4, rtol=0)
    assert torch.equal(decoded[:, 0], decoded[:, 1]) == grey


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_format_1_run_opens_whole(name):
    model, saved = load(name), checkpoint(STORED / name)
    assert_close(model.encoder.net.state_dict(), saved["encoder"], rtol=0, atol=0)
    assert_close({key: model.state_dict()[key] for key in saved["model"]}, saved["model"], rtol=0, atol=0)
    x = torch.rand(2, 3, *[model.encoder.spec.image_size] * 2)
    assert model.decode(model.encode(x)).shape == x.shape


def test_a_vae_encodes_to_its_means_and_decodes_to_pixels():
    model, x = vaes.load(STORED / "vae"), torch.rand(2, 3, 4, 4)
    logits, codes = model(x, torch.zeros(2, 10))
    assert model.channels == 1
    assert_close(model.encode(x), codes[:, 0])
    assert_close(model.decode(codes[:, 0]), logits.sigmoid().repeat(1, 3, 1, 1))


@pytest.mark.parametrize("name", SCRIPTS)
def test_other_and_damaged_folders_are_refused(name):
    def message(folder):
        with pytest.raises(common.UserError) as error:
            load(name, folder)
        return str(error.value)

    assert "simclr_ipirm.py" in message(STORED / "simclr")
    assert "no checkpoint" in message("nowhere")
    assert "encoder.pt" in message(save_encoder("encoder.pt"))

    shutil.copytree(STORED / name, "run")
    saved, path = checkpoint("run"), Path("run/checkpoint.pt")
    saved["model"] = {key: value for key, value in saved["model"].items() if not key.startswith("decoder.")}
    torch.save(saved, path)
    assert 'Missing key(s) in state_dict: "decoder.' in message("run")
    path.write_bytes(path.read_bytes()[:1000])
    assert "checkpoint.pt" in message("run")


def two_files(size):
    """A square and a wide image. Returns their centre squares as 2×3×S×S floats."""
    squares = patterned([0, 1], size)
    Image.fromarray(squares[0]).save("a.png")
    Image.fromarray(np.pad(squares[1], ((0, 0), (2, 2), (0, 0)))).save("b.png")
    return torch.tensor(squares).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("name, chunks", [("factor", 10), ("discont", 3), ("mix", 2)])
def test_the_example_swaps_a_chunk(name, chunks, tiny, no_pictures):
    run(TRAINERS[name], "--dataset", tiny, "--epochs 2 --lr 3e-3 --batch-size 8 --out run")
    model = importlib.import_module(TRAINERS[name].split()[0]).load("run")
    x = two_files(model.encoder.spec.image_size)
    with mock.patch("common.show_images", wraps=common.show_images) as show:
        for flags in (["--chunk", "1"], ["--out", "new/all.png"]):
            importlib.import_module("examples.swap").main(["run", "a.png", "b.png", *flags])
    one, every = (call.args[1] for call in show.call_args_list)

    a, b = codes = model.encode(x).chunks if isinstance(model, discont.DisCont) else model.encode(x)
    swapped = torch.stack([torch.cat([a[:1], b[1:2], a[2:]]), torch.cat([b[:1], a[1:2], b[2:]])])
    assert_close(one, torch.cat([x, model.decode(codes), model.decode(swapped)]), atol=1e-6, rtol=0)
    assert (one[2:4] - one[4:]).abs().max() > 1e-5
    assert len(every) == 2 * (2 + chunks) and torch.equal(every[6:8], one[4:])
    assert Image.open("swap.png").height < Image.open("new/all.png").height


def test_the_example_refuses_bad_input_and_overwrites_nothing():
    two_files(8)
    Path("text.png").write_text("no image")
    start, before = ("examples.swap", STORED / "mix", "a.png"), Path("b.png").read_bytes()
    assert "0 to 1" in refused(*start, "b.png --chunk 2")
    assert "0 to 1" in refused(*start, "b.png --chunk -1")
    assert "missing.png" in refused(*start, "missing.png")
    assert "text.png" in refused(*start, "text.png")
    assert ".png file" in refused(*start, "b.png --out swap.jpg")
    assert "already exists" in refused(*start, "b.png --out b.png")
    assert "no decoder" in refused("examples.swap", STORED / "simclr", "a.png b.png")
    assert Path("b.png").read_bytes() == before and not Path("swap.png").exists()


@pytest.mark.parametrize("name", ["vae", "discont", "mix"])
def test_an_autoencoder_starts_from_an_encoder_of_its_own_network(name, no_pictures):
    release.write_data()
    command = release.RUNS[1][name], "--epochs 1 --lr 1e-12 --seed 5 --init"
    run(*command, STORED / name, "--out run")
    started, stored = (dict(common.load_encoder(folder).named_parameters()) for folder in ("run", STORED / name))
    torch.testing.assert_close(started, stored)
    assert "--init holds a mlp encoder" in refused(*command, STORED / "simclr")

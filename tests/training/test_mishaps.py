"""What goes wrong around a run, on a laptop and on a cluster."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    TRAINERS,
    checkpoint,
    data_args,
    load,
    patterned,
    refused,
    run,
    save_encoder,
    save_images,
    write_stl10,
)
from PIL import Image, JpegImagePlugin

import common
import embed
import simclr_ipirm
from disentangled_io.images import open_image

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("method", ["simclr", "moco", "simsiam", "kway"])
def test_a_search_on_an_infinite_projection_stops_the_run(method, tiny, monkeypatch):
    command, extract = (TRAINERS[method], "--partition-start 1 --out run --dataset", tiny), common.extract

    def spoiled(function, *rest):
        rows = extract(function, *rest)
        return rows if function.__name__ == "encode" else rows.index_fill(0, torch.tensor(3), torch.inf)

    with monkeypatch.context() as patch:
        patch.setattr(common, "extract", spoiled)
        assert "The checkpoint of epoch 1 is kept" in refused(*command, "--epochs 2")
    assert len(run(*command, "--epochs 2 --resume")["partitions"]) == 1


def test_resume_passes_over_a_folder_that_is_only_a_number(tiny):
    run("vaes --epochs 1 --dataset", tiny)
    Path("runs/42").mkdir()
    run("vaes --epochs 2 --resume --dataset", tiny)
    assert sorted(os.listdir("runs")) == ["42", "vaes-tiny-1"] and checkpoint("runs/vaes-tiny-1")["epoch"] == 2


@pytest.mark.parametrize("flag, white", [("--white-point 16383", 16383), ("", 4095)])
def test_an_encoder_keeps_its_white_point(flag, white):
    save_images("bright", np.random.default_rng(0).integers(0, 4000, (4, 8, 8), np.uint16))
    save_images("dark", np.full((2, 8, 8), 1000, np.uint16))
    run("simclr_ipirm --arch pixels --partition none --epochs 1 --dataset bright --out run", flag)
    run("embed --checkpoint run --dataset dark --out out")
    assert np.load("out/embeddings.npz")["features"].mean() == pytest.approx(1000 / white, abs=0.003)


def test_output_in_a_class_folder_hides_no_image():
    for name in "abc":
        save_images(f"p/{name}", patterned(range(5)))
    run("embed --dataset p/c --out p/c --checkpoint", save_encoder("e.pt"))
    shutil.copy("p/c/000.png", "p/c/curves.png")
    data = load("p")
    assert data.classes == ["a", "b", "c"] and len(data.train) + len(data.test) == 15


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    "script, step",
    [("embed", "numpy.savez"), ("eval_transfer --protocol knn", "disentangled_io.reports.write_json")],
)
def test_a_failed_evaluation_can_be_run_again(script, step, error, tiny):
    command = script, "--out out --dataset", tiny, "--checkpoint", save_encoder("e.pt")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with mock.patch(step, side_effect=error):
        assert "--resume" not in refused(*command)
    assert os.listdir("out") == ["notes.txt"] and run(*command)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Linux only")
def test_workers_follow_the_job_s_cores():
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert data_args("cdigits").workers == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_a_photo_whose_xmp_breaks_getexif_is_read_upright(monkeypatch):
    exif, getexif = Image.Exif(), Image.Image.getexif
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("a.jpg", exif=exif)
    opened = Image.open

    def with_xmp(path):
        file = opened(path)
        file.info["xmp"] = (b"",)
        return file

    monkeypatch.setattr(Image, "open", with_xmp)
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "getexif", lambda self: 1 / 0 if "xmp" in self.info else getexif(self)
    )
    assert open_image("a.jpg").size == (4, 8)


def test_a_resnet_on_the_cpu_is_announced_unless_that_was_asked_for(capsys):
    args = simclr_ipirm.parse_args(["--dataset", "stl10"])
    assert "resnet50 will train on the CPU" in capsys.readouterr().out and args.drop_last
    for words in ("--dataset stl10 --device cpu", "--dataset cmnist"):
        args = simclr_ipirm.parse_args(words.split())
    assert not capsys.readouterr().out and not args.drop_last


def test_the_authors_presets_drop_the_last_batch_in_training_alone(tiny):
    with mock.patch.object(simclr_ipirm, "step_loss", wraps=simclr_ipirm.step_loss) as step:
        run(TRAINERS["simclr"], "--preset cifar10 --batch-size 14 --epochs 1 --out run --dataset", tiny)
    assert [len(call.args[1]) for call in step.call_args_list] == [14, 14]
    assert checkpoint("run")["state"]["sides"].shape == (37, 1)


def test_published_files_that_are_staged_elsewhere_share_their_cache():
    write_stl10("data")
    shutil.make_archive("first/stl10_binary", "gztar", "data")
    shutil.copytree("first", "second")
    for folder in ("data", "first", "second"):
        assert len(load("stl10", "--data-dir", folder).train) == 21
    assert len(list(Path("cache").glob("*/*.uint8"))) == 2 and len(list(Path("cache").glob("*/stl10_binary"))) == 1


def test_only_rank_0_keeps_the_features(tiny):
    split, encoder = load(tiny).train, common.load_encoder(save_encoder("e.pt"))
    with mock.patch("common.rank", lambda: 1), mock.patch("common.shard", lambda batch: batch):
        assert len(common.features(encoder, split, data_args(tiny), main_only=True)) == 0
    many = common.extract(lambda images, _: images.float(), split, data_args(tiny), 1)  # more batches than wait at once
    assert torch.equal(many, split.images().float())
    assert embed.parse_args("--checkpoint a --dataset b".split()).precision == "fp32"

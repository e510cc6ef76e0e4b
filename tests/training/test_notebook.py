"""What a notebook needs: data in memory, its own random state, scores as values, and an encoder to take away."""

import csv
import importlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_training, checkpoint, patterned, save_encoder, save_images
from torch.testing import assert_close

import common
import eval_disentangle
import eval_transfer
import nico_ood
import simclr_ipirm
import supervised
import vaes

pytestmark = pytest.mark.usefixtures("no_pictures")

LABELS = np.arange(40) % 2
QUICK = dict(arch="mlp", epochs=1)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.asfortranarray, lambda images: torch.tensor(images).permute(0, 3, 1, 2)],
    ids=["array", "column-major", "tensor"],
)
def test_arrays_in_memory_train_as_their_file_does(convert):
    images = patterned(LABELS)
    np.savez("file.npz", images=images, labels=LABELS)
    supervised.fit(dataset="file.npz", out="file", **QUICK)
    supervised.fit(dataset={"images": convert(images), "labels": LABELS.tolist()}, out="memory", **QUICK)
    assert_same_training("file", "memory")


def test_a_run_on_a_bare_tensor_resumes_on_that_tensor_and_on_no_other():
    images = torch.tensor(patterned(LABELS)).permute(0, 3, 1, 2).div(255).requires_grad_()
    trained = simclr_ipirm.fit(dataset=images, out="run", **QUICK)
    assert_close(trained.data.train.images() / 255, images.detach())
    with pytest.raises(common.UserError, match="dataset|images"):
        simclr_ipirm.fit(dataset=1 - images, out="run", resume=True, arch="mlp", epochs=2)
    simclr_ipirm.fit(dataset=images.clone(), out="run", resume=True, arch="mlp", epochs=2)
    assert checkpoint("run")["epoch"] == 2


@pytest.mark.parametrize(
    "dataset, cause",
    [
        ({"images": [np.zeros((8, 8)), np.zeros((9, 9))]}, "'images' is no array"),
        ({"images": patterned(LABELS), "labels": LABELS[:7]}, "7"),
        (np.zeros(5), "images"),
    ],
)
def test_anything_else_is_refused(dataset, cause):
    with pytest.raises(common.UserError, match=cause):
        simclr_ipirm.fit(dataset=dataset)
    assert not Path("runs").exists()


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def reseed():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(7)


@pytest.mark.parametrize("name", ["simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "kway_ipirm", "supervised", "vaes"])
def test_fit_and_score_leave_the_random_state_as_it_was(name, tiny):
    reseed()
    expected = draws()
    reseed()
    trained = importlib.import_module(name).fit(dataset=tiny, **QUICK)
    eval_transfer.score(checkpoint=trained.out, dataset=tiny, protocol="knn")
    assert draws() == expected


def test_score_returns_what_results_json_holds(tiny):
    for label in range(2):
        for c, context in enumerate(("day", "night", "fog")):
            save_images(f"tree/{label}/{context}", patterned([label] * 6, seed=c))
    for script, flags in (
        (eval_transfer, dict(dataset=tiny)),
        (eval_disentangle, dict(dataset=tiny, fast=True)),
        (nico_ood, dict(dataset="tree", epochs=1, test_seen=2, test_unseen=3)),
    ):
        results = script.score(checkpoint=save_encoder("encoder.pt"), out=script.__name__, **flags)
        assert results and results == json.loads(Path(script.__name__, "results.json").read_text())
    with pytest.raises(common.UserError, match="no keyword protocols"):
        eval_transfer.score(checkpoint="encoder.pt", protocols="knn")


def test_transfer_writes_its_table_as_csv(tiny):
    results = eval_transfer.score(checkpoint=save_encoder("encoder.pt"), dataset=tiny, protocol="knn", out="out")
    (row,) = csv.DictReader(Path("out/runs.csv").read_text(encoding="utf-8-sig").splitlines())
    assert row["source"] == "encoder.pt" and float(row[str(tiny)]) == results["accuracy"] > 0.9


def test_a_vae_of_grey_images_takes_one_channel_and_gives_its_traversals():
    grey = torch.tensor(patterned(LABELS)[:, None, :, :, 0]) / 255
    model = vaes.fit(dataset=grey, **QUICK).model
    code = model.encode(grey[:1])
    assert torch.equal(code, model.encode(grey[:1].expand(-1, 3, -1, -1)))
    traversals = model.traversals(grey[0], steps=5)
    code[0, 3] = 1  # the fourth of −2, −1, 0, 1 and 2
    assert traversals.shape == (10, 5, 3, 16, 16)
    assert_close(traversals[3, 3], model.decode(code)[0])


@pytest.mark.parametrize("arch, width", [("quicknet", 512), ("convnet", 256), ("resnet18", 512), ("mlp", 10)])
def test_the_stored_width_is_the_features(arch, width, tiny):
    trained = supervised.fit(dataset=tiny, arch=arch, epochs=1, limit=8)
    assert checkpoint(trained.out)["encoder_spec"]["dim"] == width
    assert trained.model.encoder(torch.rand(2, 3, 16, 16)).shape == (2, width)

"""The default recipe for a user's own photos: whitening, Muon, precision, and the allocator."""

import copy
import importlib
import platform
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_training, checkpoint, finish, log, on_ranks, patterned, run, start
from sklearn.decomposition import PCA

import common
import simclr_ipirm
from disentangled_io import commands

SCRIPTS = "simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "kway_ipirm", "supervised"


def settings(script, flags):
    return importlib.import_module(script).parse_args(flags.split())


@pytest.mark.parametrize("script", SCRIPTS)
def test_only_own_data_gets_the_new_recipe(script):
    own, old, named = (settings(script, f"--dataset {rest}") for rest in ("photos", "photos --arch convnet", "cifar10"))
    assert (own.arch, own.optimizer, own.view_scale) == ("quicknet", "muon", 0.75)
    assert (old.optimizer, old.view_scale, old.lr) == ("adam", 1, 1e-3)
    assert named.arch.startswith("resnet") and named.optimizer != "muon" and named.view_scale == 1
    if script == "simclr_ipirm":
        assert (own.temperature, old.temperature, named.temperature) == (0.2, 0.5, 0.5)


def test_whitening_is_the_scaled_pca_of_patches():
    x = F.avg_pool2d(torch.randn(200, 3, 13, 13), 2, stride=1) * 4 + 1
    patches = np.array(
        [im[:, i : i + 4, j : j + 4].flatten() for im in x.numpy() for i in (0, 4, 8) for j in (0, 4, 8)]
    )
    pca = PCA(24).fit(patches.astype(np.float64))
    expected = pca.transform(patches) / np.sqrt(pca.explained_variance_ + 0.1)
    layer = common.Whiten()
    layer.fit(x)
    found = layer(x)[:, :, 1::4, 1::4].permute(0, 2, 3, 1).flatten(0, 2).numpy()  # the same patches, past the padding
    np.testing.assert_allclose(np.abs(found[:, 23::-1]), np.abs(expected), atol=5e-3)
    np.testing.assert_allclose(found[:, 24:], -found[:, :24], atol=1e-6)
    assert not list(layer.parameters())


@pytest.mark.parametrize("arch", common.QUICKNETS)
@pytest.mark.parametrize("side, kind", [(8, "grey"), (9, "binary"), (31, "nearly constant"), (224, "black")])
def test_whitening_copes_with_poor_images(arch, side, kind):
    noise = np.random.default_rng(0).integers(0, 256, (4, side, side, 1), np.uint8).repeat(3, 3)
    images = {"grey": noise, "binary": 255 * (noise // 128), "nearly constant": 100 + noise // 255, "black": 0 * noise}
    data = common.Data(common.Split.of(images[kind], {}))
    encoder = common.Encoder.from_args(settings("simclr_ipirm", f"--dataset x --arch {arch} --image-size {side}"))
    common.fit_whitening(encoder, data)
    features = encoder(data.train.images() / 255)
    features.square().sum().backward()
    assert encoder.net[0].weight.abs().max() < 4 and features.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())


def test_whitening_comes_from_training_images_alone_and_is_stored(no_pictures):
    labels = np.arange(30) % 3
    for name, test in (("a", patterned(labels, seed=1)), ("b", 255 - patterned(labels, seed=2))):
        np.savez(name, x_train=patterned(labels), y_train=labels, x_test=test, y_test=labels)
    np.savez("other", images=255 - patterned(labels))
    run("supervised --dataset a.npz --epochs 1 --out a")
    run("supervised --dataset b.npz --epochs 2 --seed 1 --out b")
    run("simclr_ipirm --dataset other.npz --partition none --epochs 1 --init a --out init")
    fitted = common.load_encoder("a").net[0].weight
    assert all(torch.equal(fitted, checkpoint(name)["encoder"]["0.weight"]) for name in ("b", "init"))

    with mock.patch.object(common.Whiten, "fit", autospec=True, side_effect=common.Whiten.fit) as fit:
        run("eval_transfer --protocol knn --checkpoint a --dataset a.npz --baselines untrained")
    torch.testing.assert_close(fit.call_args.args[0].weight, fitted)


def test_two_ranks_whiten_and_train_as_one_model(tiny, monkeypatch):
    Path("worker.py").write_text(
        "import sys, torch, common, simclr_ipirm, helpers\n"
        "with helpers.without_pictures():\n"
        "    trained = simclr_ipirm.fit(dataset=sys.argv[1], epochs=1, partition='none', batch_size=16)\n"
        "torch.save(trained.model.encoder.state_dict(), f'{common.rank()}.pt')\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    on_ranks("worker", tiny)
    first, second = (torch.load(f"{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_muon_matches_its_formula_and_torchs_adam():
    kernels = [torch.randn(shape, dtype=torch.float64) for shape in ((6, 2, 3, 3), (9, 4, 1, 1))]  # wide, and tall
    weights = [torch.nn.Parameter(each.clone()) for each in (*kernels, torch.randn(5, 3, dtype=torch.float64))]
    matrix = copy.deepcopy(weights[-1])
    ours, adam = common.Muon(weights, 0.01, 0.1), torch.optim.Adam([matrix], 0.01, weight_decay=0.1)
    momenta = [0, 0]
    for _ in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        matrix.grad = weights[-1].grad.clone()
        for i, kernel in enumerate(kernels):
            gradient = weights[i].grad.flatten(1)
            momenta[i] = 0.9 * momenta[i] + gradient
            u, s, v = torch.linalg.svd(gradient + 0.9 * momenta[i], full_matrices=False)
            s = s / s.norm()
            for _ in range(3):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            update = 0.2 * max(gradient.shape) ** 0.5 * u @ s.diag() @ v
            kernel -= 20 * 0.01 * (update.view_as(kernel) + 0.05 * kernel)
        ours.step()
        adam.step()
    torch.testing.assert_close(weights, [*kernels, matrix], atol=1e-5, rtol=0)


def test_the_schedule_rises_stays_and_falls():
    shares = [common.muon_schedule(progress) for progress in (0, 0.015, 0.03, 0.3, 0.65, 1)]
    assert shares == pytest.approx([0, 0.5, 1, 1, 0.5, 0])


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_stopped_run_resumes_exactly(script, tiny, no_pictures):
    command = script, "--dataset", tiny, "--epochs 2 --batch-size 20 --image-size 8 --eval-every 0"
    command += ("--partition none",) if script != "supervised" else ()
    run(*command, "--out whole")
    save = common.Run.save_checkpoint

    def stop(self):
        save(self)
        raise KeyboardInterrupt

    with mock.patch.object(common.Run, "save_checkpoint", stop), pytest.raises(SystemExit):
        run(*command, "--out stopped")
    run(*command, "--out stopped --resume")
    assert_same_training("whole", "stopped")
    last_batch = 1 - 17 / 2 / (2 * 37)
    assert log("whole")[-1]["lr"] == pytest.approx(1e-3 * common.muon_schedule(last_batch))


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)


def test_auto_is_bf16_only_where_it_is_fast(native_bf16, monkeypatch):
    flags = "--dataset photos", "--dataset cifar10", "--dataset cdigits", "--dataset photos --precision fp32"
    assert [settings("simclr_ipirm", each).precision for each in flags] == ["bf16", "bf16", "fp32", "fp32"]
    assert settings("eval_transfer", "--checkpoint x --dataset photos").precision == "fp32"
    assert [settings(script, flags[0]).precision for script in ("discont", "mix")] == ["bf16", "fp32"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    assert settings("simclr_ipirm", flags[0]).precision == "fp32"


def test_a_run_keeps_its_precision_unless_told(tiny, native_bf16, no_pictures):
    for epochs, flags, expected in ((1, "--precision fp32", "fp32"), (2, "", "fp32"), (3, "--precision bf16", "bf16")):
        results = run("supervised --image-size 8 --out run --resume --dataset", tiny, "--epochs", epochs, flags)
        assert checkpoint("run")["settings"]["precision"] == expected
    scored = run("eval_transfer --protocol knn --checkpoint run --out scored --dataset", tiny)
    assert scored["knn_top1"] == results["knn_top1"]


def test_only_a_command_changes_the_allocator(monkeypatch):
    monkeypatch.setattr(commands, "keep_freed_memory", keep := mock.Mock())
    monkeypatch.setattr(sys, "argv", ["simclr_ipirm.py", "--epochs", "none"])
    for argv, calls in ((sys.argv[1:], 0), (None, 1)):
        with pytest.raises(SystemExit):
            simclr_ipirm.main(argv)
        assert keep.call_count == calls


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_kept_once_that_is_asked_for():
    Path("pages.py").write_text(
        "import simclr_ipirm\n"
        "from disentangled_io.commands import keep_freed_memory\n"
        "def resident(): return int(open('/proc/self/statm').read().split()[1]) * 4096\n"
        "for _ in range(2):\n"
        "    before = resident()\n"
        "    b'x' * (100_000_000 + before % 2)\n"
        "    print(resident() - before > 50e6)\n"
        "    keep_freed_memory()\n"
    )
    assert finish(start("pages.py")).split() == ["False", "True"]

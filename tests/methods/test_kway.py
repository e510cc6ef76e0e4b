"""kway_ipirm.py: its loss against a literal one, its batches, its search and a run."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_training, checkpoint, load, log, pasted, patterned, refused, run, without_pictures
from PIL import Image
from torch.testing import assert_close

import common
import kway_ipirm
import simclr_ipirm

SMALL = "kway_ipirm --arch mlp --batch-size 15 --subset-size 4 --partition-start 0 --partition-every 1"


def literal_risk(z1, z2, tau):
    """Eq. 1 in one group, a view at a time, and the square of its derivative in θ as the docs give it."""
    views = [(i, z[i] / z[i].norm()) for z in (z1, z2) for i in range(len(z))]
    losses, slopes = [], []
    for i, anchor in views:
        positive = next(anchor @ view / tau for j, view in views if j == i and view is not anchor)
        negatives = sum((anchor @ view / tau).exp() for j, view in views if j != i)
        p = positive.exp() / (positive.exp() + negatives)
        losses.append(-p.log())
        slopes.append((p - 1) * positive)
    return torch.stack(losses).mean(), torch.stack(slopes).mean() ** 2


def planted(clusters, each, noise=0.02):
    """Two views of points in tight clusters, shuffled, and each one's cluster."""
    cluster = torch.randperm(clusters * each) % clusters
    z = F.normalize(torch.randn(clusters, 16))[cluster]
    return z + noise * torch.randn_like(z), z + noise * torch.randn_like(z), cluster


def share_of_pairs(subset, value):
    together = (subset[:, None] == subset).fill_diagonal_(False)
    return (value[:, None] == value)[together].double().mean().item()


@pytest.mark.parametrize("tau", [0.5, 0.01])
@pytest.mark.parametrize(
    "images, groups", [(6, [(0, 3), (3, 6)]), (8, [(0, 3), (3, 6)]), (2, [(0, 2)])], ids=["whole", "filled", "short"]
)
def test_the_loss_and_its_gradient_are_the_literal_ones(tau, images, groups):
    z = torch.randn(2, images, 5, requires_grad=True)
    z1, z2 = z.double()
    losses = torch.stack([literal_risk(z1[a:b], z2[a:b], tau)[0] for a, b in groups])
    penalties = torch.stack([literal_risk(z1[a:b], z2[a:b], 0.4)[1] for a, b in groups])
    expected = literal_risk(z1, z2, tau)[0] + (losses + 0.7 * penalties).mean()

    loss, penalty = kway_ipirm.kway_loss(*z, 3, tau, 0.7, penalty_temperature=0.4)
    assert_close(loss, expected.float(), rtol=1e-4, atol=1e-4)
    assert_close(penalty, penalties.mean().float())
    assert_close(*(torch.autograd.grad(value, z)[0] for value in (loss, expected)), rtol=1e-3, atol=1e-3)


def test_groups_score_as_subsets_do_in_simclr_ipirm():
    z1, z2 = torch.randn(2, 12, 5)
    expected = simclr_ipirm.subset_risks(z1, z2, F.one_hot(torch.arange(12) // 4), 0.2)
    assert_close(tuple(kway_ipirm.group_risks(z1.view(3, 4, 5), z2.view(3, 4, 5), 0.2, 0.2)), tuple(expected))
    plain = simclr_ipirm.subset_risks(z1, z2, torch.ones(12, 1), 0.2).loss[0]
    assert_close(kway_ipirm.kway_loss(z1, z2, None, 0.2, 1.0), (plain, torch.tensor(0.0)))


@pytest.mark.parametrize("images, batch_size, size", [(120, 20, 5), (103, 22, 5), (3, 8, 4)])
def test_an_epoch_has_every_image_once_and_in_groups(images, batch_size, size):
    subset = torch.randperm(images) % 4
    order = kway_ipirm.grouped_order(subset, batch_size, size)
    assert sorted(order.tolist()) == list(range(images))
    groups = [group for batch in subset[order].split(batch_size) for group in batch.split(size) if len(group) == size]
    assert sum(len(group.unique()) > 1 for group in groups) <= 3  # one where each subset but the last runs out


def test_groups_and_their_order_change_every_epoch():
    subset = torch.arange(200) // 20
    first, second = (kway_ipirm.grouped_order(subset, 20, 5).view(-1, 5) for _ in range(2))
    assert len({frozenset(group) for group in torch.cat([first, second]).tolist()}) > 70
    assert not torch.equal(subset[first[:, 0]], subset[second[:, 0]])


@pytest.mark.parametrize("branch_size", [8192, 300])
def test_the_search_finds_planted_clusters(branch_size):
    z1, z2, cluster = planted(40, 30)
    subset, cosine = kway_ipirm.find_subsets(kway_ipirm.mean_view(z1, z2), 10, branch_size=branch_size)
    assert share_of_pairs(subset, cluster) > 0.95
    assert 100 < len(subset.unique()) == subset.max() + 1 <= 120
    z = F.normalize(F.normalize(z1) + F.normalize(z2))
    assert_close(
        cosine, torch.stack([F.cosine_similarity(z[i], z[subset == k].mean(0), 0) for i, k in enumerate(subset)])
    )


def test_k_means_tightens_the_leaves_and_stays_within_branches():
    z1, z2, _ = planted(40, 30)
    leaves = kway_ipirm.find_subsets(kway_ipirm.mean_view(z1, z2), 10, steps=0)
    assert leaves.subset.bincount().tolist() == [10] * 120
    with mock.patch.object(kway_ipirm, "_k_means", wraps=kway_ipirm._k_means) as k_means:
        refined = kway_ipirm.find_subsets(kway_ipirm.mean_view(z1, z2), 10, branch_size=500)
    assert [len(call.args[0]) for call in k_means.call_args_list] == [400] * 3
    assert 1 - refined.cosine.mean() < (1 - leaves.cosine.mean()) / 4


@pytest.mark.parametrize("z", [torch.randn(2, 4), torch.randn(7, 4), torch.ones(50, 4), torch.zeros(50, 4)])
def test_a_few_images_or_a_collapsed_encoder_can_be_searched(z):
    subset, cosine = kway_ipirm.find_subsets(F.normalize(z), 5)
    assert len(subset) == len(z) and len(subset.unique()) == subset.max() + 1 and cosine.isfinite().all()


@pytest.mark.parametrize(
    "dtype, context",
    [
        (torch.bfloat16, nullcontext),
        (torch.float16, partial(torch.autocast, "cpu", torch.float16)),
        (torch.float32, partial(torch.autocast, "cpu", torch.bfloat16)),
        (torch.float32, torch.no_grad),
        (torch.float32, torch.inference_mode),
    ],
)
def test_the_pasted_block_gives_the_same_in_every_mode(dtype, context):
    block, z = pasted("kway_ipirm"), torch.stack(planted(6, 10)[:2]).to(dtype)
    loss = kway_ipirm.kway_loss(*z.float(), 5, 0.05, 0.5)
    partition = kway_ipirm.find_subsets(kway_ipirm.mean_view(*z.float()), 5)
    with context():
        assert_close(block.kway_loss(*z.clone(), 5, 0.05, 0.5), loss)
        assert_close(tuple(block.find_subsets(block.mean_view(*z), 5)), tuple(partition))


def test_a_run_keeps_and_draws_its_partitions_and_takes_its_batches_from_them():
    labels = np.arange(75) % 3
    np.savez("data.npz", images=patterned(labels), labels=labels)
    flags = "--dataset data.npz --jitter 0 --grey 0 --epochs 6 --partition-start 1 --partition-every 3"
    with (
        mock.patch.object(common, "batches", wraps=common.batches) as batches,
        mock.patch("disentangled_io.pictures.plot_curves"),
    ):
        results = run(SMALL, flags, "--batch-size 12 --out run")
    state = checkpoint("run")["state"]
    assert state["subsets"].shape == state["cosines"].shape == (60, 2)
    assert [report["epoch"] for report in results["partitions"]] == [1, 4]
    assert [row["penalty"] > 0 for row in log("run")] == [False] + [True] * 5
    table = np.loadtxt("run/partitions.csv", delimiter=",", skiprows=1)
    assert np.allclose(table[:, 1:], torch.cat([state["subsets"], state["cosines"]], 1), atol=1e-3)
    assert Image.open("run/partition_02.png").width > 500

    label = torch.from_numpy(load("data.npz").train.factors["class"])
    for report, subset in zip(results["partitions"], state["subsets"].T, strict=True):
        assert report["shared"]["class"] == pytest.approx(share_of_pairs(subset, label)) and report["subsets"] <= 15
    assert results["partitions"][0]["shared"]["class"] > 0.8

    def follows(order, subset):
        groups = sorted(subset[order].view(-1, 4).tolist())
        return sum(groups, []) == sorted(subset.tolist())

    orders = [call.kwargs["order"] for call in batches.call_args_list if call.kwargs.get("order") is not None]
    followed = [any(follows(order, subset) for subset in state["subsets"].T) for order in orders]
    assert followed == [False] + [True] * 5


def test_the_controls(tiny):
    with without_pictures():
        learned, random, none = (
            run(SMALL, "--dataset", tiny, f"--epochs 1 --partition {kind} --out {kind}")["partitions"]
            for kind in ("learned", "random", "none")
        )
        plain = "simclr_ipirm --arch mlp --batch-size 15 --partition none --temperature 0.1"
        run(plain, "--dataset", tiny, "--epochs 1 --out plain")
    assert random[0]["tightness"] < learned[0]["tightness"] and none == []
    assert checkpoint("random")["state"]["subsets"][:, 0].bincount().tolist() == [5] + [4] * 8
    assert log("none")[0]["loss"] == pytest.approx(log("plain")[0]["loss"], rel=1e-3)


def test_a_resumed_run_is_exact(tiny):
    with without_pictures():
        run(SMALL, "--dataset", tiny, "--epochs 4 --out whole")
        run(SMALL, "--dataset", tiny, "--epochs 2 --out broken")
        run(SMALL, "--dataset", tiny, "--epochs 4 --out broken --resume")
    assert_same_training("whole", "broken")


def test_a_group_must_fit_in_a_batch():
    assert "--group-size 20 is over --batch-size" in refused("kway_ipirm --group-size 20 --batch-size 8")
    assert kway_ipirm.parse_args(["--batch-size", "8"]).group_size == 8


def test_the_pasted_block_trains_a_model_of_your_own():
    block, model = pasted("kway_ipirm"), torch.nn.Linear(16, 8)
    x1, x2, _ = planted(4, 10, noise=0.05)
    x2 = x1 + 0.01 * torch.randn_like(x1)
    subset = block.find_subsets(block.mean_view(model(x1), model(x2)), subset_size=10).subset
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(40):
        index = block.grouped_order(subset, batch_size=40, group_size=5)
        with torch.autocast("cpu", torch.bfloat16):
            loss, _ = block.kway_loss(model(x1[index]), model(x2[index]), 5, temperature=0.1, lambda1=0.5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]

"""The partition search, which stands in three scripts."""

import ast
import inspect
import re

import numpy as np
import pytest
import torch
from helpers import TRAINERS, checkpoint, run

import moco_ipirm
import simclr_ipirm
import simsiam_ipirm
from benchmarks import literal


def agreement(found, planted):
    share = (found == planted).double().mean().item()
    return max(share, 1 - share)


def planted(n, share=0.5):
    side = (torch.rand(n) < share).long()
    z = torch.randn(n, 16)
    z[:, 0] = 3 * (2 * side - 1)
    return z + 0.3 * torch.randn(n, 16), z + 0.3 * torch.randn(n, 16), side


def steps(function):
    """Its statements, without the docstring."""
    (definition,) = ast.parse(inspect.getsource(function)).body
    return tuple(ast.unparse(node) for node in definition.body[bool(ast.get_docstring(definition)) :])


SHARED = "subsets search_objective find_partition score_partitions search_is_due next_partition"


@pytest.mark.parametrize("name", [*SHARED.split(), "measure_firmness"])
def test_the_three_copies_are_identical(name):
    (only,) = {steps(getattr(script, name)) for script in (simclr_ipirm, moco_ipirm, simsiam_ipirm)}
    assert only


@pytest.mark.parametrize("script", [simclr_ipirm, moco_ipirm, simsiam_ipirm])
def test_the_recipe_for_pasting_searches_as_its_script_does(script, tiny, no_pictures, monkeypatch):
    """Both make one evaluation of the objective, on the same images and sides."""
    objectives, objective = [], script.search_objective
    z = torch.rand(2, 20) if script is simsiam_ipirm else torch.randn(2, 20, 4)
    sides = torch.rand(20, 1)

    def first(_1, _2, _sides, *settings):
        objectives.append(objective(*z, sides, *settings))
        raise StopIteration

    monkeypatch.setattr(script, "search_objective", first)
    (recipe,) = re.findall(r"# +side = (find_partition.*)", inspect.getsource(script))
    names = dict(all_z1=z[0], all_z2=z[1], all_queries=z[0], all_keys=z[1], all_errors=z.movedim(0, 1))
    with pytest.raises(StopIteration):
        eval(recipe, vars(script), names)
    with pytest.raises(StopIteration):
        run(script.__name__, "--arch mlp --partition-start 0 --dataset", tiny)
    assert torch.equal(*objectives)


def test_simsiam_s_best_partition_is_a_threshold_on_the_errors(capsys):
    error = torch.rand(10).double()
    every = torch.cartesian_prod(*[torch.tensor([0, 1])] * 10).T
    best = every[:, simsiam_ipirm.score_partitions(error, error, every, simsiam_ipirm.search_risks, 0.5).argmax()]
    assert best[error.argsort()].diff().abs().sum() == 1
    simsiam_ipirm.parse_args(["--lambda2", "0"])
    assert "by chance" in capsys.readouterr().out


def test_simsiam_s_risks_match_the_literal_form():
    p, z = torch.nn.functional.normalize(torch.randn(2, 12, 5), dim=2)
    inside = torch.arange(12) < 7
    error = simsiam_ipirm.errors(p, p, z, z)[:, 0]
    at_once = simsiam_ipirm.subset_risks(error, error, inside[:, None].float())
    theta = torch.ones((), requires_grad=True)
    loss = (theta * p[inside] - z[inside]).square().sum(1).mean()
    (gradient,) = torch.autograd.grad(loss, theta)
    torch.testing.assert_close(torch.cat(at_once), torch.stack([loss, gradient**2]))


@pytest.mark.parametrize("script", [simclr_ipirm, moco_ipirm])
@pytest.mark.parametrize("share", [0.5, 0.38])
def test_a_planted_partition_is_recovered(script, share):
    z1, z2, side = planted(601, share)
    found = script.find_partition(z1, z2)
    assert found.shape == (601,) and set(found.tolist()) == {0, 1}
    assert agreement(found, side) > 0.98


def test_simsiam_splits_easy_images_from_hard_ones():
    side = torch.arange(300) % 2
    error1, error2 = 0.2 + side + 0.1 * torch.rand(2, 300)
    assert agreement(simsiam_ipirm.find_partition(error1, error2), side) > 0.98


def test_sizes_stay_near_two_to_one():
    z1, z2, _ = planted(600, share=0.03)
    assert 0.25 < simclr_ipirm.find_partition(z1, z2).double().mean() < 0.75


@pytest.mark.parametrize("n", [4, 6, 7, 9])
def test_a_few_images_are_split_into_their_two_clusters(n):
    side = torch.arange(n) % 2
    z = torch.eye(4)[side] + 0.05 * torch.randn(2, n, 4)
    assert agreement(simclr_ipirm.find_partition(*z), side) == 1


@pytest.mark.parametrize("n", [2, 3])
def test_too_few_images_for_two_subsets_keep_the_search_finite(n):
    (z1, z2), logits = torch.randn(2, n, 4), (10 * torch.randn(n, 200)).requires_grad_()
    objective = simclr_ipirm.search_objective(z1, z2, logits.sigmoid(), simclr_ipirm.search_risks, 0.5)
    assert objective.isfinite().all() and torch.autograd.grad(objective.sum(), logits)[0].isfinite().all()
    assert simclr_ipirm.find_partition(z1, z2).shape == (n,)


def test_the_objective_is_at_least_the_authors():
    z1, z2, _ = planted(300, share=0.45)
    risk = simclr_ipirm.search_risks
    sides = torch.stack([simclr_ipirm.find_partition(z1, z2), literal.authors_search(z1, z2, risk=risk)], 1)
    ours, theirs = simclr_ipirm.score_partitions(z1, z2, sides, risk, 0.5)
    assert ours >= theirs - 1e-5


def test_labels_reach_neither_training_nor_the_search(tiny, no_pictures):
    arrays = dict(np.load(tiny))
    np.savez("relabelled.npz", **arrays | {"y_train": np.random.default_rng(0).permutation(arrays["y_train"])})
    for out, dataset in (("a", tiny), ("b", "relabelled.npz")):
        run(TRAINERS["simclr"], "--epochs 2 --dataset", dataset, "--out", out)
    torch.testing.assert_close(checkpoint("a")["encoder"], checkpoint("b")["encoder"], rtol=0, atol=0)
    assert torch.equal(checkpoint("a")["state"]["sides"], checkpoint("b")["state"]["sides"])


@pytest.mark.parametrize("method", ["simclr", "moco", "simsiam"])
def test_random_partitions_the_newest_few_and_none(method, tiny, no_pictures):
    start = TRAINERS[method], "--dataset", tiny, "--epochs 3 --partition-every 1"
    results = run(*start, "--partition random --max-partitions 2 --out random")
    assert [(p["epoch"], round(p["share"], 1)) for p in results["partitions"]] == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert checkpoint("random")["state"]["sides"].shape == (37, 2)
    assert run(*start, "--partition none --out none")["partitions"] == []
    assert [row["penalty"] for row in checkpoint("none")["log"]] == [0, 0, 0]


@pytest.mark.parametrize("script", [simclr_ipirm, moco_ipirm, simsiam_ipirm])
def test_the_search_takes_a_risk_of_your_own(script):
    """The points differ most along their first axis, and this risk sees only the second."""
    first, second = torch.arange(80) % 2, torch.arange(80) // 2 % 2
    z = torch.stack([6.0 * first - 3, second - 0.5], 1) + 0.05 * torch.randn(2, 80, 2)

    def sameness(z1, z2, membership, axis=1):
        mean = z1[:, axis] @ membership / membership.sum(0).clamp_min(1e-6)
        return mean.square(), 0 * mean

    assert agreement(script.find_partition(*z, risk=sameness), second) == 1
    assert agreement(script.find_partition(*z, risk=sameness, axis=0), first) == 1

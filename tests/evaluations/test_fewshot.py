"""eval_transfer.py: few-shot episodes and IFSL."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import pasted, patterned, run, save_encoder
from torch import nn
from torch.testing import assert_close

import common
import eval_transfer as transfer
from benchmarks import literal


def episodes(*shape):
    labels = torch.arange(3).repeat_interleave(2)
    batches = [rows for _ in range(5) for rows in torch.randperm(6).split(4)]
    return torch.randn(4, 6, *shape).double(), labels, torch.randn(4, 9, *shape).double(), batches, 0.05, 0.1


def draw_episodes(labels, names, args, copies=1):
    """E×ways×(shots+queries) row numbers. Each run of `copies` rows is one unit."""
    units = np.arange(len(labels)) // copies
    data = SimpleNamespace(classes=names, notes=common.Notes())
    return torch.stack(list(transfer._episodes(transfer._class_pools(labels, units, data, args), args)))


def test_batched_episodes_equal_a_loop():
    problem = episodes(7)
    assert_close(pasted("eval_transfer").linear_heads(*problem), literal.linear_heads(*problem))


def test_batched_ifsl_equals_a_loop():
    support, labels, query, batches, lr, decay = problem = episodes(2, 7)
    expected = []
    for x, x_query in zip(support, query, strict=True):
        heads = nn.ModuleList(nn.Linear(7, 3).double() for _ in range(2))
        for weight in heads.parameters():
            nn.init.zeros_(weight)

        def score(x, heads=heads):
            return sum(head(x[:, i]).log_softmax(1) for i, head in enumerate(heads)) / 2

        optimizer = torch.optim.Adam(heads.parameters(), lr, weight_decay=decay)
        for rows in batches:
            optimizer.zero_grad()
            F.nll_loss(score(x[rows]), labels[rows]).backward()
            optimizer.step()
        expected.append(score(x_query))
    assert_close(pasted("eval_transfer").ifsl_heads(*problem), torch.stack(expected))


def test_ifsl_inputs_match_their_formula():
    groups = torch.arange(40) % 2
    x = torch.rand(40, 8) + 3 * torch.eye(8)[groups]
    u = F.normalize(x)
    means = torch.stack([u[groups == g].mean(0) for g in (0, 1)])
    d = (F.cosine_similarity(u[:, None], means, 2) / 0.1).softmax(1) @ means
    centred = F.normalize(u - means.mean(0))
    blocks = [torch.cat([F.normalize(a), b], 1) for a, b in zip(centred.chunk(4, 1), d.chunk(4, 1), strict=True)]
    assert_close(pasted("eval_transfer").ifsl_inputs(x, 4, 2, 0), torch.stack(blocks, 1))


def test_episodes_are_disjoint_and_small_classes_are_named(capsys):
    labels, names = np.repeat([0, 1, 2, 3], [9, 9, 9, 2]), ["a", "b", "c", "rare"]
    args = transfer.parse_args("--checkpoint x --dataset x --ways 3 --shots 2 --queries 4 --episodes 50".split())
    rows = draw_episodes(labels, names, args).numpy()
    assert rows.shape == (50, 3, 6) and all(len(set(episode.ravel())) == 18 for episode in rows)
    assert not np.ptp(labels[rows], 2).any() and "rare has 2" in capsys.readouterr().out
    args.ways = 4
    with pytest.raises(common.UserError, match="needs that many classes of 6 images, and there are 3: rare has 2"):
        draw_episodes(labels, names, args)


def test_no_episode_has_two_images_of_one_unit():
    args = transfer.parse_args("--checkpoint x --dataset x --ways 2 --shots 2 --queries 2 --episodes 50".split())
    rows = draw_episodes(np.arange(30) // 15, ["a", "b"], args, copies=3).numpy()
    assert all(len(set(episode.ravel() // 3)) == 8 for episode in rows) and len(np.unique(rows)) == 30


def test_the_accuracy_and_its_interval_are_those_of_a_loop():
    flags = "--protocol fewshot --ways 3 --shots 2 --queries 4 --episodes 12 --epochs 3 --batch-size 6 --lr 0.1"
    args = transfer.parse_args(f"--checkpoint x --dataset x {flags}".split())
    labels = np.arange(60) % 4
    x = torch.randn(60, 4) + torch.eye(4)[labels]
    rows = draw_episodes(labels, list("abcd"), args)
    support, query = x[rows[:, :, :2].flatten(1)], x[rows[:, :, 2:].flatten(1)]
    scores = literal.linear_heads(support, torch.arange(6) // 2, query, [torch.arange(6)] * 3, 0.1, 1e-3)
    each = (scores.argmax(2) == torch.arange(12) // 4).numpy().mean(1)
    expected = {"accuracy": each.mean(), "ci95": 1.96 * each.std(ddof=1) / 12**0.5}
    assert 0.35 < each.mean() < 0.9 and transfer.few_shot(x, rows, args) == pytest.approx(expected)
    assert transfer.few_shot(x, rows[:1], args) == {"accuracy": pytest.approx(each[0]), "ci95": None}


def test_memory_does_not_grow_with_the_episodes(monkeypatch):
    """The most episodes that are fitted at once, and the most row numbers that are kept, at 20 ways and 20 shots."""
    labels = np.arange(500) % 20
    np.savez("set.npz", images=patterned(labels, 8), labels=labels)
    flags = "--protocol fewshot --ways 20 --shots 20 --queries 5 --epochs 1 --dataset set.npz --checkpoint"
    groups, kept = [], []

    def heads(support, labels, query, *_):
        groups.append(len(support))
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        kept.append(sum(trace.size for trace in arrays.traces))
        return query.new_zeros(*query.shape[:2], 20)

    def peaks(episodes):
        groups.clear()
        kept.clear()
        tracemalloc.start()
        try:
            run("eval_transfer", flags, save_encoder("encoder.pt", size=8), "--episodes", episodes)
        finally:
            tracemalloc.stop()
        assert sum(groups) == episodes
        return max(groups), max(kept)

    monkeypatch.setattr(transfer, "linear_heads", heads)
    (few_group, few_kept), (many_group, many_kept) = peaks(200), peaks(600)
    assert many_group == few_group and many_group * 400 * 400 * 4 < 150e6  # bytes of their S×S products
    assert many_kept < 1.2 * few_kept


def test_the_plain_head_is_what_all_episodes_at_once_give():
    support, query, labels = torch.randn(2, 6, 5), torch.randn(2, 4, 5), torch.arange(6) % 3
    batches = [batch for _ in range(5) for batch in torch.randperm(6).split(4)]
    plain = [transfer.linear_head(s, labels, q, batches, 0.1, 0.01) for s, q in zip(support, query, strict=True)]
    torch.testing.assert_close(transfer.linear_heads(support, labels, query, batches, 0.1, 0.01), torch.stack(plain))

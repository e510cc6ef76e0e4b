"""kNN, the linear probe, and the picture of a partition."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import data_args, load, patterned
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import common


def blobs(n):
    labels = torch.arange(n) % 4
    return torch.randn(n, 6) + torch.eye(6)[labels], labels


@pytest.mark.parametrize("k", [5, 200])
def test_knn_matches_scikit_learn_even_with_k_above_the_training_set(k):
    (train, labels), (test, _) = blobs(60), blobs(30)
    theirs = KNeighborsClassifier(min(k, 60), metric="cosine", weights=lambda d: np.exp(-d / 0.1)).fit(train, labels)
    ours = common.knn_scores(train, labels, test, 4, k)
    np.testing.assert_allclose(ours / ours.sum(1, keepdim=True), theirs.predict_proba(test), atol=1e-4)


def test_the_linear_probe_matches_scikit_learn():
    (train, labels), (test, _) = blobs(200), blobs(30)
    train[:, 5] = 7
    scaler = StandardScaler().fit(train)
    theirs = LogisticRegression(tol=1e-8).fit(scaler.transform(train), labels).predict_proba(scaler.transform(test))
    np.testing.assert_allclose(common.linear_scores(train, labels, test, 4).softmax(1), theirs, atol=5e-3)


def test_top_k():
    scores = torch.arange(7.0).expand(4, -1)
    assert common.top_k(scores, torch.tensor([6, 5, 2, 1]), "x") == {"x_top1": 0.25, "x_top5": 0.75}


def test_features_are_taken_in_eval_mode(tiny):
    encoder, split = common.Encoder(common.EncoderSpec("cnn", 16)), load(tiny).train
    before = {key: value.clone() for key, value in encoder.state_dict().items()}
    features = common.features(encoder, split, data_args(tiny))
    assert encoder.training
    torch.testing.assert_close(encoder.state_dict(), before)
    torch.testing.assert_close(features[:1], encoder.eval()(split.images([0]) / 255))


@pytest.mark.parametrize("n, sizes", [(40, [16, 16, 8]), (33, [16, 17]), (5, [5])])
def test_a_short_last_batch_is_kept(n, sizes):
    split = common.Split.of(patterned(range(n)))
    found = list(common.batches(split, 16, data_args("cdigits"), shuffle=True))
    assert [len(index) for index, _ in found] == sizes
    assert sorted(torch.cat([index for index, _ in found]).tolist()) == list(range(n))
    assert all(torch.equal(images, split.images(index.numpy())) for index, images in found)


def test_agreement_and_names_that_look_like_mathematics():
    factors = {"two": [0, 0, 0, 0, 0, 1], r"$\bad{$": [0, 0, 1, 1, 2, 2]}
    data = common.Data(common.Split.of(patterned(range(6)), factors))
    data.values = {"two": ["a", "b"], r"$\bad{$": [r"$\frac$", "_x", "猫"]}
    report = common.report_sides(Path("sides.png"), data, torch.tensor([1, 1, 1, 0, 0, 0]), torch.ones(6), "title")
    assert report["agreement"] == pytest.approx({"two": 4 / 6, r"$\bad{$": 5 / 6})
    assert Path("sides.png").read_bytes().startswith(b"\x89PNG")


def test_a_class_with_no_vote_is_no_hit():
    votes = common.knn_scores(torch.randn(200, 4), torch.full((200,), 9), torch.randn(9, 4), 10)
    assert common.top_k(votes, torch.arange(9), "knn") == {"knn_top1": 0, "knn_top5": 0}


@pytest.mark.parametrize("n, sizes", [(40, [16, 16]), (32, [16, 16]), (5, [5])])
def test_a_last_batch_may_be_dropped_unless_it_is_the_only_one(n, sizes):
    found = common.batches(common.Split.of(patterned(range(n))), 16, data_args("cdigits"), shuffle=True, drop_last=True)
    assert [len(index) for index, _ in found] == sizes


def test_a_trainer_s_probe_chooses_c_on_a_paper_s_data_set_and_leaves_its_validation_images_alone():
    """Among 192 noisy pixels, a lower C beats C = 1."""
    rng, labels = np.random.default_rng(0), np.arange(900) % 2
    images = (rng.normal(120, 30, (900, 8, 8, 3)) + 4 * labels[:, None, None, None]).clip(0, 255).astype(np.uint8)
    train, test = (common.Split.of(images[rows], {"class": labels[rows]}) for rows in (slice(200), slice(200, None)))
    data = common.Data(train, test, test, {"class": ["a", "b"]}, "class", labelled=train, published=True)
    args = common.Args(device="cpu", precision="fp32", knn_temperature=None)
    score = common.probe(common.Encoder(common.EncoderSpec("pixels", 8)), data, args)["linear_top1"]

    x = StandardScaler().fit(images[:200].reshape(200, -1)).transform(images.reshape(900, -1))
    theirs = {c: LogisticRegression(C=c).fit(x[:200], labels[:200]).score(x[200:], labels[200:]) for c in (0.02, 1)}
    assert score == pytest.approx(theirs[0.02], abs=0.005) and score > theirs[1] + 0.03


@pytest.mark.parametrize("counts", [[60, 30, 15, 8] + [1] * 40, [1] * 10])
def test_classes_that_a_fold_cannot_learn_do_not_choose_c(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = torch.randn(len(counts), 32)
    x, test = centres[labels] + 0.5 * torch.randn(len(labels), 32), centres[:4] + 0.5 * torch.randn(20, 4, 32)
    split = common.Split.of(patterned(labels, 8), {"class": labels})
    data = common.Data(split, values={"class": list(map(str, counts))}, label="class")
    scores, c = common.tuned_linear_scores(x, [split], test.flatten(0, 1), data)
    assert c >= 0.1 and (scores.argmax(1).view(20, 4) == torch.arange(4)).float().mean() > 0.95

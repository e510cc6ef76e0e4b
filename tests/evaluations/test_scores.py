"""Default scores are ones that can be published: sound classifiers, a headline per class, and honest intervals."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, load, patterned, refused, run, save_encoder, save_images

import common
import eval_disentangle

pytestmark = pytest.mark.usefixtures("no_pictures")
SUPERVISED = "supervised --arch pixels --epochs 1"
KNN = "eval_transfer --protocol knn"
EPISODES = "eval_transfer --protocol fewshot --ways 2 --shots 2 --queries 2 --episodes 40 --epochs 10"


def noise(count, height=8, width=8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def agresti_coull(hits, count):
    centre = (hits + 2) / (count + 4)
    return 1.96 * math.sqrt(centre * (1 - centre) / (count + 4))


def scored(predicted, truth, groups=None):
    return common.accuracies(torch.eye(3)[predicted], torch.tensor(truth), "knn", groups)


# ---- Headlines and intervals -----------------------------------------------------------------------------------------


@pytest.mark.parametrize("hits", [0, 13, 20])
def test_the_interval_is_agresti_and_coulls(hits):
    truth = np.arange(20) % 2
    scores = scored(np.where(np.arange(20) < hits, truth, 2), truth)
    assert scores["knn_top1"] == pytest.approx(hits / 20) == scores["knn_mean_per_class"]
    assert scores["knn_top1_ci95"] == pytest.approx(agresti_coull(hits, 20)) == scores["knn_mean_per_class_ci95"]


def test_a_small_class_widens_the_interval_and_a_group_is_one_draw():
    truth = np.repeat([0, 1], [90, 10])
    scores = scored(np.zeros(100, int), truth)
    assert (scores["knn_top1"], scores["knn_mean_per_class"]) == pytest.approx((0.9, 0.5))
    assert scores["knn_mean_per_class_ci95"] == pytest.approx(agresti_coull(18, 36))  # 36 = 2² / (1/90 + 1/10)
    assert scored(np.zeros(100, int), truth, np.arange(100) // 10)["knn_top1_ci95"] == pytest.approx(
        agresti_coull(9, 10)
    )


def test_guessing_the_largest_class_scores_chance(capsys):
    labels = np.repeat([0, 1], [95, 5])
    images = patterned(np.zeros(100, int), 8)
    images[95:, :4] = 0  # the small class stands apart in training, but not in the test
    np.savez("set.npz", x_train=images, y_train=labels, x_test=patterned([0] * 100, 8, seed=1), y_test=labels)
    results = run(SUPERVISED, "--dataset set.npz --out run")
    assert (results["knn_top1"], results["knn_mean_per_class"]) == pytest.approx((0.95, 0.5))
    assert results["accuracy"] == results["head_mean_per_class"] and "linear_mean_per_class" in results
    said = capsys.readouterr().out
    assert said.index("knn_mean_per_class") < said.rindex("knn_top1") and "0.500 ± " in said and "top5" not in said
    results = run(KNN, "--checkpoint run --dataset set.npz --out scores")
    assert (results["accuracy"], results["metric"]) == (0.5, "mean_per_class")
    assert "0.500 ± " in Path("scores/table.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("k", [19, 20])
def test_top_5_is_printed_for_six_classes_and_for_knn_takes_20_neighbours(k, capsys, monkeypatch):
    monkeypatch.setattr(common, "neighbours_for", lambda *_: k)
    np.savez("set.npz", images=noise(30), labels=np.arange(30) % 6)
    trained, said = run(SUPERVISED, "--dataset set.npz --out run"), capsys.readouterr().out
    assert "linear_top5" in said and ("knn_top5" in said) == (k == 20)
    scores = [trained[f"{start}knn_top5"] for start in ("", "untrained_", "pixels_")]
    scores.append(run(KNN, "--checkpoint run --dataset set.npz --out out")["knn_top5"])
    assert [score is None for score in scores] == [k < 20] * 4


# ---- kNN -------------------------------------------------------------------------------------------------------------


def test_k_follows_the_size_of_the_set():
    assert [common.neighbours_for(n) for n in (2, 499, 500, 2500, 50_000, 10**6)] == [1, 1, 2, 10, 200, 200]


def test_a_small_class_is_not_outvoted():
    labels = np.repeat([0, 1], [630, 10])
    images = 100 + noise(640, 5, 5) // 16
    images[labels == 1, 0, 0] += 60
    np.savez("set.npz", images=images, labels=labels)
    results = run(KNN, "--dataset set.npz --out scores --checkpoint", save_encoder("pixels.pt", "pixels", 5))
    assert (results["knn_k"], results["accuracy"]) == (2, 1)


def test_a_named_set_keeps_200_neighbours_top_1_and_all_its_test_images():
    for label, name in enumerate(("cat", "dog")):
        images = noise(110, 4, 4, seed=label)
        save_images(f"data/cifar10/train/{name}", images)
        save_images(f"data/cifar10/test/{name}", [*images[:2], *noise(2 + 6 * label, 4, 4, seed=9 + label)])
    trained = run(SUPERVISED, "--dataset cifar10 --image-size 4 --out run")
    assert (trained["knn_k"], trained["accuracy"]) == (200, trained["head_top1"])
    results = run(KNN, "--checkpoint run --dataset cifar10 --out scores")
    assert (results["knn_k"], results["metric"], results["accuracy"]) == (200, "top1", trained["knn_top1"])
    assert (results["test_images"], results["test_images_trained_on"]) == (14, 4)
    assert len(load("data/cifar10").test) == 10  # as a folder of the user's, it loses the copies


@pytest.mark.parametrize(
    "command, parts, shape",
    [
        ("supervised --arch mlp", [""], (30, 30)),
        ("supervised --arch mlp", ["train", "val", "test"], (20, 30)),
        ("simclr_ipirm --arch convnet --partition none --image-size 16 --eval-size 24", [""], (60, 40)),
        ("vaes --arch mlp", [""], (12, 40)),
    ],
)
def test_a_trainer_and_the_evaluation_give_one_knn_score(command, parts, shape, monkeypatch):
    for seed, folder in enumerate(Path("set", part, name) for part in parts for name in "abc"):
        save_images(folder, noise(40 // len(parts), *shape, seed))
    script, flags = command.split(maxsplit=1)
    votes, accuracies = [], common.accuracies

    def noting_votes(scores, labels, name, *rest, **named):
        votes.extend([scores.argmax(1).tolist()] if name == "knn" else [])
        return accuracies(scores, labels, name, *rest, **named)

    monkeypatch.setattr(common, "accuracies", noting_votes)
    trained = run(script, "--dataset set --image-size 8 --epochs 1 --out run", flags)
    results = run(KNN, "--checkpoint run --dataset set --out scores")
    trainers, _pixels, evaluations = votes[-3:]
    assert trainers == evaluations and len(set(trainers)) > 1
    for key in ("knn_k", "knn_top1", "knn_mean_per_class", "knn_mean_per_class_ci95"):
        assert results[key] == trained[key]


@pytest.mark.parametrize("dataset", ["set", "set.npz"])
def test_a_long_image_is_scored_whole(dataset):
    labels, images = np.arange(20) % 2, noise(20, 8, 40) // 8
    images[labels == 0, :, :8] += 200
    images[labels == 1, :, -8:] += 200
    np.savez("set.npz", images=images, labels=labels)
    for label in (0, 1):
        save_images(f"set/{label}", images[labels == label])
    assert run(SUPERVISED, "--out run --dataset", dataset)["knn_top1"] == 1
    assert run(KNN, "--checkpoint run --out scores --dataset", dataset)["accuracy"] == 1


def test_an_arch_other_than_the_runs_is_refused(tiny):
    net = "def {}():\n    return nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.{}())\n"
    Path("nets.py").write_text("from torch import nn\n" + net.format("one", "ReLU") + net.format("other", "Tanh"))
    run("supervised --arch nets.py:one --epochs 1 --out run --dataset", tiny)
    assert "another function than 'nets.py:one'" in refused(
        KNN, "--checkpoint run --arch nets.py:other --dataset", tiny
    )
    assert "no checkpoint was" in refused(
        KNN, "--arch nets.py:one --dataset", tiny, "--checkpoint", save_encoder("e.pt")
    )


# ---- Few-shot episodes -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize("protocol", ["fewshot", "ifsl"])
def test_a_few_shot_score_depends_on_neither_scale_nor_offset(protocol, monkeypatch):
    labels = np.arange(40) % 4
    np.savez("set.npz", images=noise(40, 5, 5) // 2 + patterned(labels, 5) // 8, labels=labels)
    command = EPISODES, "--dataset set.npz --checkpoint", save_encoder("e.pt", "pixels", 5), "--protocol", protocol
    plain, forward = run(*command, "--out plain")["accuracy"], common.Encoder.forward
    for scale, offset in ((1e-4, 0), (100, 0), (1, 50)):
        monkeypatch.setattr(common.Encoder, "forward", lambda *inputs, a=scale, b=offset: a * forward(*inputs) + b)
        assert run(*command, f"--out {scale}-{offset}")["accuracy"] == pytest.approx(plain, abs=0.01)
    assert 0.55 < plain < 0.99


def test_episodes_leave_out_what_was_learnt_with_labels():
    np.savez("set.npz", images=noise(30), labels=np.arange(30) % 2)
    run(SUPERVISED, "--dataset set.npz --out labelled")
    assert "there are 0: 0 has 3, 1 has 3" in refused(EPISODES, "--dataset set.npz --checkpoint labelled")
    run("simclr_ipirm --partition none --epochs 1 --dataset set.npz --init labelled --out later")
    assert "there are 0: 0 has 3, 1 has 3" in refused(EPISODES, "--dataset set.npz --checkpoint later")
    run("simclr_ipirm --arch pixels --partition none --epochs 1 --dataset set.npz --out unlabelled")
    run(EPISODES, "--dataset set.npz --checkpoint unlabelled")


@pytest.mark.parametrize("dataset", ["set", "set.npz"])
def test_held_out_classes_that_training_lacks_are_the_novel_ones(dataset):
    labels = np.arange(20) % 2
    base, novel = noise(20), patterned(labels, 8)
    np.savez("set.npz", x_train=base, y_train=labels, x_test=novel, y_test=labels + 2)
    for label in (0, 1):
        save_images(f"set/train/{label}", base[labels == label])
        save_images(f"set/test/{label + 2}", novel[labels == label])
    assert "knn_top1" in run(SUPERVISED, "--out run --dataset", dataset)
    assert len(checkpoint("run")["images"][0]["train"]) == 16
    assert run(EPISODES, "--checkpoint run --out scores --dataset", dataset)["accuracy"] == 1


# ---- Factors ---------------------------------------------------------------------------------------------------------


def prepared(*columns):
    """Each factor's count of training rows for each of its classes."""
    matrix = np.stack(columns, 1)
    factors = eval_disentangle.prepare_factors(matrix[::2], matrix[1::2], list("abcd")[: len(columns)])
    return [np.bincount(column) for column in factors.y.T]


def test_many_rare_whole_numbers_are_a_measurement_and_many_common_ones_are_classes():
    rng = np.random.default_rng(0)
    area, car = prepared(rng.integers(0, 5000, 10_000), rng.integers(0, 183, 10_000))
    assert (len(area), len(car)) == (20, 183)


def test_numbers_beside_text_stay_numbers_and_a_long_tail_gets_bins_of_equal_counts():
    mass = np.random.default_rng(0).lognormal(0, 3, 400)
    assert [each.tolist() for each in prepared(mass, np.array(["ant", "bee"])[np.arange(400) // 200])] == [
        [10] * 20,
        [100, 100],
    ]


@pytest.mark.parametrize("scale", [1, 0.04, 1e-6])
def test_a_perfect_code_gets_a_factor_vae_score_of_1_at_any_scale(scale):
    rng = np.random.default_rng(0)
    factors = rng.integers(0, 3, (600, 3))
    codes = scale * np.c_[factors, rng.normal(0, 1e-3, 600)]
    assert eval_disentangle.factor_vae_score(codes, factors, codes, factors, points=100) == 1

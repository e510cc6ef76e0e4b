"""eval_transfer.py: its metrics, its many-shot protocols and its cache."""

import itertools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import load, pasted, patterned, refused, run, save_encoder, save_images, write_stl10
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import common
import eval_transfer as transfer


def test_metrics_by_hand():
    transfer = pasted("eval_transfer")
    truth = torch.tensor([True, False, True, False, False, True])  # precision 1, 2/3 and 1/2 at recall 1/3, 2/3 and 1
    assert transfer.average_precision(-torch.arange(6.0), truth) == pytest.approx((4 + 3 * 2 / 3 + 4 / 2) / 11)
    assert transfer.average_precision(torch.zeros(6), truth) == 0.5


def test_knn_matches_its_formula():
    train, labels, test = torch.randn(300, 5), torch.arange(300) % 3, torch.randn(4, 5)
    expected = torch.zeros(4, 3)
    for i, row in enumerate(test):
        cosine = F.cosine_similarity(train, row[None])
        for j in cosine.argsort(descending=True)[:200]:
            expected[i, labels[j]] += (cosine[j] / 0.5).exp()
    scores = common.knn_scores(train, labels, test, 3, k=200, tau=0.5)
    assert_close(F.normalize(scores, p=1), F.normalize(expected, p=1))


def test_the_knn_temperature_decides_between_a_near_few_and_a_far_many(monkeypatch):
    labels = np.array([0] * 5 + [1] * 20)
    np.savez("set.npz", x_train=patterned(labels), y_train=labels, x_test=patterned([0, 0], seed=1), y_test=[0, 0])
    monkeypatch.setattr(common, "neighbours_for", lambda *_: 25)
    monkeypatch.setattr(common.Encoder, "forward", lambda _, x: torch.eye(3)[x.mean((2, 3)).argmax(1)])
    start = "eval_transfer --protocol knn --dataset set.npz --checkpoint", save_encoder("encoder.pt", dim=3)
    # 5·exp(1/τ) votes against 20: they are equal at τ = 0.72.
    flags = "", "--knn-temperature 0.7", "--knn-temperature 0.75"
    assert [run(*start, flag, f"--out run{i}")["accuracy"] for i, flag in enumerate(flags)] == [1, 1, 0]


def test_the_pasted_search_takes_any_solver():
    block, calls = pasted("eval_transfer"), []

    def fit(xs, ys, l2, start, steps):
        """Right only for w from 0.05 to 20."""
        rows = sum(map(len, xs))
        calls.append((rows, l2 * rows))
        return torch.eye(3, 2) * (1 if 0.05 < l2 * rows < 20 else -1)

    train, val = (block.Labelled(torch.eye(2).repeat(n, 1), torch.arange(2).repeat(n)) for n in (3, 1))
    _, w = block.select_and_refit(train, val, fit, lambda scores, y: (scores.argmax(1) == y).float().mean())
    assert w == pytest.approx(10**-1.25)
    np.testing.assert_allclose(calls, [*((6, w) for w in np.logspace(5, -6, 45)), (8, w)])


@pytest.mark.parametrize("name", ["adam", "sgd", "lars", "finetune"])
def test_a_pasted_recipe_matches_its_update_rule(name):
    x, labels, start = torch.randn(12, 4).double(), torch.arange(12) % 3, torch.randn(4, 3).double()
    lr, decay = 0.3, 0.02
    w, momentum, square = start.clone(), 0, 0
    for t in range(10):
        g = x.T @ ((x @ w).softmax(1) - F.one_hot(labels)) / 12
        cosine = (1 + np.cos(np.pi * t / 10)) / 2
        if name == "adam":
            g = g + decay * w
            momentum, square = 0.9 * momentum + 0.1 * g, 0.999 * square + 0.001 * g**2
            w = w - lr * momentum / (1 - 0.9 ** (t + 1)) / ((square / (1 - 0.999 ** (t + 1))).sqrt() + 1e-8)
        elif name == "sgd":
            momentum = 0.9 * momentum + g + decay * w
            w = w - lr * ([1] * 6 + [0.1] * 2 + [0.01] * 2)[t] * momentum
        elif name == "lars":
            momentum = 0.9 * momentum + (g + decay * w) * 0.001 * w.norm() / (g.norm() + decay * w.norm())
            w = w - lr * cosine * momentum
        else:
            g = g + decay / lr * w
            momentum = 0.9 * momentum + g
            w = w - lr * cosine * (g + 0.9 * momentum)

    block, ours = pasted("eval_transfer"), start.clone().requires_grad_()
    recipe = getattr(block, f"{name}_recipe")([ours], lr, decay)
    block.train_by_recipe(recipe, ((x @ ours, labels) for _ in range(10)), 10)
    assert_close(ours, w)


@pytest.mark.parametrize(
    "flags, recipe",
    [("--probe adam", "adam"), ("--probe sgd", "sgd"), ("--probe lars", "lars"), ("--protocol finetune", "finetune")],
)
def test_the_flags_choose_the_recipe_and_only_finetuning_moves_an_encoder(
    flags, recipe, tiny, monkeypatch, short_probes
):
    sizes = "--lr 0.1 --weight-decay 0.01 --epochs 2 --batch-size 10 --steps 3 --image-size 16"
    before = common.load_encoder(save_encoder("encoder.pt", "convnet")).state_dict()
    monkeypatch.setattr(transfer, "train_by_recipe", spy := mock.Mock(wraps=transfer.train_by_recipe))
    monkeypatch.setattr(common, "accuracies", measure := mock.Mock(wraps=common.accuracies))
    monkeypatch.setattr(transfer, "evaluate", evaluate := mock.Mock(wraps=transfer.evaluate))
    run("eval_transfer --checkpoint encoder.pt --augment crop --dataset", tiny, flags, sizes)
    assert measure.call_args.args[0].shape == (12, 3)
    assert_close(evaluate.call_args.args[0].encoder.state_dict(), before, atol=0, rtol=0)

    used, _, steps, *_ = spy.call_args.args
    parameters = used.optimizer.param_groups[0]["params"]
    expected = getattr(transfer, f"{recipe}_recipe")(parameters, 0.1, 0.01)
    assert used.optimizer.defaults == expected.optimizer.defaults
    assert used.schedule(0.7) == expected.schedule(0.7)
    assert (steps, len(parameters)) == ((3, 12 + 2) if recipe == "finetune" else (2 * 3, 2))


def logistic_probe(x, y):
    """Test scores and the chosen w, from the features and labels of the train, validation and test images."""
    parts = [transfer.Labelled(features.clone(), labels) for features, labels in zip(x, y, strict=True)]
    task = SimpleNamespace(
        train=0, val=1, test=2, encode=parts.__getitem__, measure=lambda scores, y: (scores.argmax(1) == y).sum()
    )
    task.data = SimpleNamespace(classes=list("abc"))
    return transfer._run_logistic(task)


def test_the_strength_is_chosen_on_validation_and_refitted_on_both():
    y = list((torch.arange(150) % 3).split(50))
    x = [torch.randn(50, 10) + torch.eye(10)[labels] + 2 for labels in y]
    scores, w = logistic_probe(x, y)
    theirs = LogisticRegression(C=1 / w, tol=1e-8, max_iter=1000).fit(torch.cat(x[:2]), torch.cat(y[:2]))
    np.testing.assert_allclose(scores.softmax(1), theirs.predict_proba(x[2]), atol=5e-3)
    each = [LogisticRegression(C=c, max_iter=1000).fit(x[0], y[0]).score(x[1], y[1]) for c in (1 / w, 1e-3, 1, 1e3)]
    assert each[0] >= max(each) - 0.021
    assert logistic_probe(x, [*y[:2], y[2].roll(1)])[1] == w


def test_the_logistic_probe_fits_on_the_very_features_that_were_extracted(monkeypatch):
    extracted, extract = [], common.features
    monkeypatch.setattr(common, "features", lambda *a, **k: extracted.append(extract(*a, **k)) or extracted[-1])
    monkeypatch.setattr(common, "fit_logistic", fit := mock.Mock(wraps=common.fit_logistic))
    monkeypatch.setattr(transfer, "_STRENGTHS", [1.0])
    write_stl10("data")
    start = "eval_transfer --dataset stl10", "--checkpoint", save_encoder("encoder.pt")
    first = run(*start, "--out first")
    train, val, _ = (x.data_ptr() for x in extracted)
    assert [[x.data_ptr() for x in call.args[0]] for call in fit.call_args_list] == [[train], [train, val]]

    # They are centred in place, which must not reach the cache.
    assert run(*start, "--out second") == first and len(extracted) == 3
    assert all(np.abs(np.load(path).mean(0)).max() > 0.01 for path in Path("cache").glob("*/features.npy"))


def test_the_probe_for_own_data_chooses_c_as_scikit_learn_does():
    y = torch.arange(90) % 3
    x, test = torch.randn(90, 20) + 1.5 * torch.eye(20)[y], torch.randn(9, 20)
    known = common.Split.of(patterned(y), {"class": y})
    known.groups = np.arange(90) // 6
    scores, c = common.tuned_linear_scores(x, [known], test, common.Data(known, None, None, {"class": "abc"}, "class"))

    held, scaler = common.validation_folds([known], "class"), StandardScaler().fit(x)
    assert (held.sum(1) == 1).all() and (held.reshape(15, 6, 5).std(1) == 0).all() and held.shape[1] == 5
    options = dict(cv=[(np.flatnonzero(~fold), np.flatnonzero(fold)) for fold in held.T], scoring="neg_log_loss")
    search = GridSearchCV(LogisticRegression(tol=1e-8), {"C": np.logspace(-4, 2, 7)}, **options)
    search.fit(scaler.transform(x), y)
    assert c == pytest.approx(search.best_params_["C"])
    np.testing.assert_allclose(scores.softmax(1), search.predict_proba(scaler.transform(test)), atol=5e-3)


@pytest.mark.parametrize("parts", [("train", "test"), ("train", "val", "test")])
def test_a_trainer_and_the_evaluation_give_one_linear_score_whatever_the_names(parts, no_pictures):
    for seed, home in enumerate(f"{part}/{name}" for part in parts for name in "ab"):
        save_images(f"set/{home}", np.random.default_rng(seed).integers(0, 250, (40, 16, 16), np.uint8) + seed % 2 * 5)
    trained = run("simclr_ipirm --arch mlp --partition none --epochs 1 --dataset set --out run")
    first = run("eval_transfer --checkpoint run --dataset set --out first")
    assert 0.3 < first["accuracy"] == trained["linear_mean_per_class"] < 1
    for path in list(Path("set").rglob("*.png")):
        path.rename(path.with_name(f"{path.stem[::-1]}.PNG"))
    assert run("eval_transfer --checkpoint run --dataset set --out second") == first


def test_a_recipe_with_too_few_steps_is_refused_and_the_epochs_that_it_names_fit(tiny):
    command = "eval_transfer --probe lars --checkpoint", save_encoder("e.pt", dim=32), "--dataset", tiny
    assert "90 steps on 37 images" in refused(*command) and "--epochs 500" in refused(*command, "--epochs 499")
    assert run(*command, "--epochs 500 --out run")["accuracy"] > 0.9


def test_lars_matches_its_formula():
    weight, bias = torch.tensor([3.0, 4.0], requires_grad=True), torch.zeros(1, requires_grad=True)
    weight.grad, bias.grad = torch.tensor([0.0, 2.0]), torch.ones(1)
    transfer.lars_scale([weight, bias], 0.1)
    assert_close(weight.grad, torch.tensor([0.3, 2.4]) * 0.001 * 5 / (2 + 0.5))
    assert bias.grad.item() == 1


@pytest.mark.parametrize(
    "flags",
    [
        "--protocol knn",
        "--protocol linear",
        "--probe adam --epochs 30 --lr 0.05",
        "--probe sgd --epochs 30 --lr 3",
        "--probe lars --epochs 60 --lr 30",
        "--protocol finetune --steps 20 --lr 0.1 --weight-decay 0 --augment crop",
        "--protocol fewshot --ways 3 --queries 5 --episodes 20 --lr 1",
        "--protocol ifsl --ways 3 --queries 5 --episodes 20",
    ],
)
def test_every_protocol_solves_an_easy_problem(flags, tiny, short_probes):
    results = run(
        "eval_transfer --checkpoint", save_encoder("encoder.pt", dim=32), "--dataset", tiny, flags, "--out run"
    )
    assert results["accuracy"] > 0.9 and results["ci95"] is not None


def test_finetuning_searches_the_papers_grid_and_refits_the_best(tiny, monkeypatch):
    calls, recipe = [], mock.Mock(wraps=transfer.finetune_recipe)
    views = mock.Mock(wraps=transfer._training_views)

    def scores(encoder, head, test, *_):
        """Only one setting gets the classes right."""
        (_, lr, decay), (_, train, crops, _) = recipe.call_args.args, views.call_args.args
        setting = lr, decay, "crop" if crops else "none"
        calls.append((*setting, len(train), len(test)))
        return torch.eye(3)[test.factors["class"]] * (1 if setting == (0.01, 1e-5, "none") else -1)

    monkeypatch.setattr(transfer, "finetune_recipe", recipe)
    monkeypatch.setattr(transfer, "_training_views", views)
    monkeypatch.setattr(transfer, "train_by_recipe", mock.Mock())
    monkeypatch.setattr(transfer, "_test_scores", scores)
    results = run(
        "eval_transfer --protocol finetune --checkpoint", save_encoder("e.pt"), "--dataset", tiny, "--out run"
    )
    grid = itertools.product([1e-4, 1e-3, 1e-2, 1e-1], [0, 1e-6, 1e-5, 1e-4, 1e-3], ["crop", "none"])
    assert calls == [*((*setting, 30, 7) for setting in grid), (0.01, 1e-5, "none", 37, 12)]
    assert [results[key] for key in ("lr", "weight_decay", "augment", "accuracy")] == [0.01, 1e-5, "none", 1]
    assert sorted(setting["validation"] for setting in results["grid"]) == [0] * 39 + [1]


@pytest.mark.parametrize("storage", ["", "--cache-gb 0 --workers 0"])
def test_the_cache_is_used_and_never_stale(storage, monkeypatch):
    for i in range(2):
        save_images(f"set/{i}", patterned([i] * 10))
    calls, extract = [], common.features
    monkeypatch.setattr(common, "features", lambda *a, **k: calls.append(1) or extract(*a, **k))

    def extracts(seed=0):
        calls.clear()
        run("eval_transfer --protocol knn --dataset set --checkpoint", save_encoder("encoder.pt", seed=seed), storage)
        return len(calls)

    assert (extracts(), extracts(), extracts(seed=1)) == (2, 0, 2)
    save_images("set/1", patterned([2]))
    assert extracts() == 1


def test_the_cache_follows_the_white_point_of_streamed_files():
    save_images("set", np.arange(0, 4096, 8, np.uint16).reshape(2, 16, 16))
    encoder = common.load_encoder(save_encoder("encoder.pt"))
    args = transfer.parse_args("--checkpoint x --dataset x --image-size 16 --workers 0".split())
    for white in (4095, 65535):
        split = load("set", "--cache-gb 0 --white-point", white).train
        assert_close(common.cached_features(encoder, split, args, 1.0), common.features(encoder, split, args))


def test_several_data_sets_give_one_table(tiny):
    results = run(
        "eval_transfer --protocol knn --checkpoint", save_encoder("e.pt"), "--dataset cdigits", tiny, "--out run"
    )
    each = [result["accuracy"] for result in results["datasets"].values()]
    assert each[0] != each[1] and results["accuracy"] == pytest.approx(np.mean(each))
    assert Path("run/table.txt").read_text().splitlines()[1].endswith(f"{np.mean(each):.3f}")


def test_several_labels_per_image_are_each_a_problem_of_two_classes():
    train, test, labels = torch.randn(300, 5), torch.randn(9, 5), torch.rand(300, 3) < 0.4
    votes = torch.stack([common.knn_scores(train, column.long(), test, 2, k=200) for column in labels.T], 1)
    assert_close(common.knn_scores(train, labels, test, 3, k=200), votes[:, :, 1] / votes.sum(2))
    weights = common.fit_logistic(train, labels, 3, 1 / 300, criterion=transfer.class_loss)
    theirs = [LogisticRegression(tol=1e-8).fit(train, column).coef_[0] for column in labels.T]
    np.testing.assert_allclose(weights[:-1].T, theirs, atol=2e-3)


@pytest.mark.parametrize("probe, moves", [("adam", True), ("sgd", False)])
def test_only_the_adam_probe_lets_batchnorm_move(probe, moves, tiny, short_probes):
    path = save_encoder("e.pt", "cnn")
    with mock.patch.object(transfer, "_test_scores", wraps=transfer._test_scores) as tested:
        run("eval_transfer --epochs 2 --precision bf16 --probe", probe, "--checkpoint", path, "--dataset", tiny)
    encoder, *_, args = tested.call_args.args
    assert_close(dict(encoder.named_parameters()), dict(common.load_encoder(path).named_parameters()), atol=0, rtol=0)
    assert (encoder.net[1].num_batches_tracked, args.precision) == (2 * moves, "bf16")


@pytest.mark.parametrize("flags, wanted", [("adam", "fp32"), ("adam --precision fp16", "fp16"), ("sgd", "bf16")])
def test_the_adam_probe_computes_in_fp32_unless_told_otherwise(flags, wanted, monkeypatch):
    on_a_gpu = lambda given, *_: given.replace("auto", "bf16")  # noqa: E731
    monkeypatch.setattr("disentangled_io.commands.choose_precision", on_a_gpu)
    assert transfer.parse_args(f"--checkpoint e.pt --dataset x --probe {flags}".split()).precision == wanted

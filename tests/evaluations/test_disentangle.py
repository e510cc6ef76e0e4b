"""The disentanglement metrics, against disentanglement_lib's values and on awkward input."""

import csv
import io
import json
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import REFERENCE, pasted, refused, run, save_encoder
from sklearn.metrics import mutual_info_score
from sklearn.svm import LinearSVC
from tqdm import tqdm

import common
import eval_disentangle as metrics

KEYS = ("train_codes", "train_factors", "test_codes", "test_factors")


def problem(n=120, noise=0.05):
    rng = np.random.default_rng(0)
    y = rng.integers(0, (2, 3), (n, 2))
    x = np.c_[y, np.zeros(n)] + noise * rng.normal(size=(n, 3))
    return [x[40:], y[40:], x[:40], y[:40]]


def evaluate(*arrays, fast=True, **options):
    scores = metrics.evaluate(*arrays, fast=fast, jobs=1, **options)
    json.dumps(scores, allow_nan=False)
    assert {name for name, value in scores.items() if value is None} == set(scores["undefined"])
    assert all(-1 <= value <= 1 + 1e-9 for value in scores.values() if isinstance(value, float))
    return scores


@pytest.mark.parametrize("name", ["aligned", "mixed"])
def test_scores_match_disentanglement_lib(name):
    ours = run("eval_disentangle --codes", REFERENCE / f"metrics_{name}.npz", "--out scores")
    for metric, value in json.loads((REFERENCE / f"metrics_{name}.json").read_text()).items():
        assert ours[metric] == pytest.approx(value, abs=0.02 if metric.startswith(("dci", "gbt")) else 0.005), metric
    columns = ("dci_informativeness", "irs", "modularity", "explicitness", "lr", "gbt")
    assert ours["average"] == pytest.approx(np.mean([ours[column] for column in columns]))
    assert Path("scores/maps.png").exists()


def test_the_pasted_metrics_by_hand():
    block = pasted("eval_disentangle")
    y = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    x = np.c_[y[:, 0], y[:, 1], y[:, 0] + 2 * y[:, 1]].astype(float)  # a code for each factor, and one for both
    np.testing.assert_allclose(block.mutual_information(x, y), np.log(2) * np.array([[1, 0], [0, 1], [1, 1]]))
    assert (block.mig(x[:, :2], y), block.mig(x, y), block.modularity(x, y)) == pytest.approx((1, 0, 2 / 3))
    assert block.irs(x, y) == pytest.approx((0.5 + 0.5 + 1.5 * (1 - 0.5 / 1.5)) / 2.5)
    importance = np.array([[0.5, 0], [0, 0.5], [0.5, 0.5]])
    assert block.dci_disentanglement(importance) == pytest.approx(0.5)
    assert block.dci_completeness(importance) == pytest.approx(1 - np.log(2) / np.log(3))

    perfect = x[:, :2], y, x[:, :2], y
    np.testing.assert_allclose(block.fit_trees(*perfect, jobs=1).importance, np.eye(2), atol=1e-6)
    assert block.explicitness(*perfect) == block.downstream_lr(*perfect) == 1
    assert block.beta_vae_score(*perfect, points=40) == block.factor_vae_score(*perfect, points=40) == 1
    centred = 2 * x[:, :2] - 1
    assert block.sap(centred, y, centred, y) == block.sap(centred, y, centred, y, fast=True) == 0.5


def test_mutual_information_matches_scikit_learn():
    x, y, _, _ = problem(noise=1.0)
    binned = [np.digitize(code, np.histogram(code, 20)[1][:-1]) for code in x.T]
    np.testing.assert_allclose(
        metrics.mutual_information(x, y), [[mutual_info_score(f, z) for f in y.T] for z in binned]
    )


@pytest.mark.parametrize("score", [metrics.beta_vae_score, metrics.factor_vae_score])
def test_group_scores_are_one_on_a_perfect_code_and_chance_on_noise(score):
    x, y, x_test, y_test = problem(2000)
    assert score(x, y, x_test, y_test, points=400) == 1
    noise = np.random.default_rng(1).normal(size=(2, len(x), 3))
    assert score(noise[0], y, noise[1], y, points=400) == pytest.approx(0.5, abs=0.2)


def test_groups_share_a_value_and_never_pair_a_sample_with_itself():
    factor = np.array([5, 9, 5, 7, 9, 9])
    groups = metrics.draw_groups(factor, 200, 4, np.random.default_rng(0))
    assert not np.ptp(factor[groups], 1).any() and (groups[:, 0] != groups[:, 1]).all()
    assert set(groups.ravel()) == {0, 1, 2, 4, 5}


def test_a_seed_repeats_whatever_the_number_of_jobs():
    arrays = problem(noise=0.5)
    assert metrics.evaluate(*arrays, fast=True, jobs=2) == evaluate(*arrays) != evaluate(*arrays, seed=1)
    np.testing.assert_equal(metrics.fit_trees(*arrays, jobs=2), metrics.fit_trees(*arrays, jobs=1))


def test_fast_sap_is_exact_while_every_margin_is_violated():
    x, y, x_test, y_test = problem(noise=0.5)
    assert metrics.sap(x, y, x_test, y_test, fast=True) == pytest.approx(metrics.sap(x, y, x_test, y_test), abs=0.013)


@pytest.mark.parametrize("classes", [2, 3])
def test_least_squares_matches_the_svm_code_by_code(classes):
    """Classes of unequal size, so that their weights matter."""
    rng = np.random.default_rng(0)
    factor = np.minimum(rng.integers(0, classes + 2, 300), classes - 1)
    x = 0.3 * (factor[:, None] * [1, -0.5, 0.1] + rng.normal(size=(300, 3)))
    model = LinearSVC(C=0.01, class_weight="balanced", tol=1e-10)
    expected = [model.fit(code[:100, None], factor[:100]).score(code[100:, None], factor[100:]) for code in x.T]
    assert metrics.least_squares_accuracy(x[:100], factor[:100], x[100:], factor[100:]) == pytest.approx(expected)


@pytest.mark.parametrize("fast", [False, True])
def test_constant_codes(fast):
    x, y, x_test, y_test = problem()
    scores = evaluate(0 * x + 3, y, 0 * x_test + 3, y_test, fast=fast)
    assert {scores[name] for name in ("dci_disentanglement", "irs", "modularity", "mig", "sap", "factor_vae")} == {0}
    assert scores["explicitness"] == 0.5


def test_a_constant_factor_leaves_one_and_then_none():
    x, y, x_test, y_test = problem()
    scores = evaluate(x, y * [0, 1], x_test, y_test * [0, 1])
    assert set(scores["undefined"]) == {"dci_disentanglement", "modularity", "beta_vae", "factor_vae", "average"}
    assert "factor_0 is constant" in scores["notes"][0] and scores["gbt"] == 1
    assert set(evaluate(x, 0 * y, x_test, 0 * y_test)["undefined"].values()) == {"no factor varies"}


def test_one_code_for_two_factors():
    x, y, x_test, y_test = problem()
    assert set(evaluate(x[:, :1], y, x_test[:, :1], y_test)["undefined"]) == {"dci_completeness", "mig", "sap"}


def test_classes_absent_from_one_split():
    x, y, x_test, y_test = problem()
    y[0, 1], y_test[0, 1] = 7, 8
    scores = evaluate(x, y, x_test, y_test, fast=False)
    assert scores["explicitness"] > 0.95 and scores["lr"] > 0.95 and "only one split" in scores["notes"][0]
    assert "no training class" in evaluate(x, y, x_test, y_test + 20)["undefined"]["explicitness"]


def test_continuous_factors_are_binned_and_it_says_so(capsys):
    x, _, x_test, _ = problem(400, noise=1.0)
    np.savez("codes.npz", **dict(zip(KEYS, (x, x[:, :2], x_test, x_test[:, :2]), strict=True)))
    assert run("eval_disentangle --codes codes.npz --fast --out scores")["mig"] > 0.5
    assert "factor_0 is continuous, and was cut into 20 bins of equal counts" in capsys.readouterr().out


@pytest.mark.parametrize(
    "key, change, message",
    [
        ("test_codes", lambda a: a * np.nan, "`test_codes` in codes.npz holds NaN"),
        ("train_factors", lambda a: a[1:], "`train_codes` has 80 rows and `train_factors` has 79"),
        ("test_codes", lambda a: a[:, :2], "3 columns"),
        ("train_codes", lambda a: a.astype(object), "pickled"),
        ("test_factors", None, "lacks test_factors"),
    ],
)
def test_bad_codes_are_refused(key, change, message):
    arrays = dict(zip(KEYS, problem(), strict=True))
    array = arrays.pop(key)
    np.savez("codes.npz", **arrays, **({key: change(array)} if change else {}))
    assert message in refused("eval_disentangle --codes codes.npz")
    assert not Path("runs").exists()


def test_codes_keep_their_factors_when_rows_and_columns_are_chosen():
    row = np.arange(30)
    factors = np.c_[row, row % 2, row % 3]
    arrays = dict(zip(KEYS, (row[:20], factors[:20], row[20:], factors[20:]), strict=True))
    np.savez("codes.npz", **arrays, factor_names=["a", "b", "c"])
    args = metrics.parse_args("--codes codes.npz --factors c a --train-size 8".split())
    (x, y, x_test, y_test), names, *_ = metrics.read_codes(Path("codes.npz"), args)
    assert names == ["a", "c"] and (y == x % [30, 3]).all() and (y_test == x_test % [30, 3]).all()
    assert len(set(x.ravel()) & set(range(20))) == 8 and x_test.ravel().tolist() == list(range(20, 30))
    assert "no factor 'd'" in refused("eval_disentangle --codes codes.npz --factors d")


def test_seeds_of_a_method_share_a_row(tiny, capsys, no_pictures):
    for out, flags in dict(a="--seed 0", b="--seed 1", c="--beta 2").items():
        run("vaes --model beta --arch mlp --epochs 1 --dataset", tiny, flags, "--out", out)
    save_encoder("=other.pt")
    assert "Give --dataset" in refused("eval_disentangle --checkpoint =other.pt")
    results = run("eval_disentangle --checkpoint a b c =other.pt --fast --out scores --dataset", tiny)
    with open("scores/table.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(r["method"], r["runs"]) for r in rows] == [
        ("vaes model=beta beta=4.0", "2"),
        ("vaes model=beta beta=2.0", "1"),
        ("./=other.pt", "1"),
    ]
    values = [each["irs"] for each in results["runs"][:2]]
    assert (float(rows[0]["irs"]), float(rows[0]["irs_std"])) == pytest.approx(
        (np.mean(values), np.std(values, ddof=1))
    )
    assert f"{np.mean(values):.3f} sd " in capsys.readouterr().out


def test_a_run_that_was_stopped_is_not_averaged_with_finished_ones(tiny, capsys, monkeypatch, no_pictures):
    train = "vaes --model beta --arch mlp --epochs 2 --dataset", tiny
    save = common.Run.save_checkpoint

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    run(*train, "--seed 0 --out finished")
    with mock.patch.object(common.Run, "save_checkpoint", save_and_stop):
        assert "interrupted" in refused(*train, "--seed 1 --out stopped")
    results = run("eval_disentangle --checkpoint finished stopped --fast --out early")
    counts = {name: row["runs"] for name, row in results["methods"].items()}
    assert counts == {"vaes model=beta": 1, "vaes model=beta (stopped after epoch 1 of 2)": 1} and "irs" not in results
    assert "Finish it with --resume" in capsys.readouterr().out

    run(*train, "--seed 1 --out stopped --resume")
    assert (
        run("eval_disentangle --checkpoint finished stopped --fast --out late")["methods"]["vaes model=beta"]["runs"]
        == 2
    )


def test_every_metric_bins_continuous_factors():
    u = np.random.default_rng(0).random((2000, 2))
    x, y, x_test, y_test = u[500:], u[500:], u[:500], u[:500]
    assert metrics.mig(u, u) > 0.8 and metrics.irs(u, u) > 0.9
    assert metrics.modularity(u, u) > 0.99
    trees = metrics.fit_trees(x, y, x_test, y_test, fast=True, jobs=1)
    assert trees.accuracy > 0.9 and metrics.dci_disentanglement(trees.importance) > 0.8
    assert metrics.explicitness(x, y, x_test, y_test) > 0.9
    for score in (metrics.beta_vae_score, metrics.factor_vae_score):
        assert score(x, y, x_test, y_test, points=200) > 0.95
    binned = np.digitize(u, np.quantile(u, np.arange(1, 20) / 20))
    for score in (partial(metrics.sap, fast=True), metrics.downstream_lr):
        assert score(x, y, x_test, y_test) == pytest.approx(score(x, binned[500:], x_test, binned[:500]), abs=0.05)


@pytest.mark.parametrize(
    "factor, continuous",
    [
        (np.arange(1000) % 150, True),
        (np.arange(3000) % 150, False),
        (np.arange(1000) % 100, False),
        (np.arange(1000) % 101 / 4, True),
        (np.arange(1000) % 50 / 4, False),
        (np.arange(30) % 16 / 4, True),
        (np.where(np.arange(400) < 60, np.arange(400) / 4, 0), True),
        (np.char.add("id", (np.arange(1000) % 150).astype(str)), False),
    ],
)
def test_a_single_metric_and_a_table_agree_on_what_is_continuous(factor, continuous):
    assert (common.read_column(factor, "", common.Reader("", common.Notes()))[1] is None) == continuous
    assert metrics.is_continuous(factor) == continuous


@pytest.mark.parametrize("as_text", [False, True])
def test_evaluate_gives_the_single_metrics_values_on_many_values(as_text):
    rng = np.random.default_rng(0)
    y = np.stack([np.arange(1000) % 150, rng.integers(3, size=1000)], 1)
    x = y + rng.normal(0, 0.1, y.shape)
    y = np.char.add("id", np.char.zfill(y.astype(str), 3)) if as_text else y
    scores = metrics.evaluate(x, y, x[:150], y[:150], fast=True)
    assert scores["mig"] == pytest.approx(metrics.mig(x, y), abs=0.005)
    assert scores["irs"] == pytest.approx(metrics.irs(x, y), abs=0.005)
    assert (scores["mig"] < 0.8) == as_text  # 20 bins of a code cannot tell 150 classes apart


def test_factor_names_may_be_bytes():
    codes, factors = np.random.default_rng(0).random((40, 2)), np.arange(80).reshape(40, 2) % 3
    parts = dict(train_codes=codes, train_factors=factors, test_codes=codes, test_factors=factors)
    np.savez("codes.npz", **parts, factor_names=["größe".encode(), b"x"])
    assert run("eval_disentangle --codes codes.npz --fast --out out")["factors"] == ["größe", "x"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_metrics_take_tensors_that_need_gradients(dtype):
    x, y, x_test, y_test = map(torch.tensor, problem())
    tensors = x.to(dtype).requires_grad_(), y, x_test.to(dtype), y_test
    arrays = [(each.float() if each.dtype == torch.bfloat16 else each).detach().numpy() for each in tensors]
    assert metrics.evaluate(*tensors, fast=True) == metrics.evaluate(*arrays, fast=True)
    for metric in (metrics.mig, metrics.irs, metrics.modularity):
        assert metric(tensors[0], factors=tensors[1]) == metric(*arrays[:2])
    assert metrics.explicitness(*tensors) == metrics.explicitness(*arrays)
    assert metrics.udr([tensors[0]] * 3) == metrics.udr([arrays[0]] * 3)


def test_codes_that_equal_their_long_tailed_factors_have_a_high_mig():
    factors = np.random.default_rng(0).lognormal(size=(2500, 2))
    x, x_test = factors[:2000], factors[2000:]
    bins = x.argsort(0).argsort(0) // 100
    expected = 1 - mutual_info_score(*bins.T) / np.log(20)
    assert evaluate(x, x, x_test, x_test)["mig"] == pytest.approx(expected) == pytest.approx(metrics.mig(x, x))
    assert expected > 0.95


@pytest.mark.parametrize("rows", [700, 1000, 2000])
def test_mig_and_evaluate_agree_on_a_factor_with_110_values(rows):
    rng = np.random.default_rng(0)
    y = rng.integers((110, 3), size=(rows + 500, 2))
    x = y + rng.normal(size=y.shape) * (3, 0.2)
    assert evaluate(x[:rows], y[:rows], x[rows:], y[rows:])["mig"] == metrics.mig(x[:rows], y[:rows])


def test_evaluate_checks_its_arrays_as_a_file_of_codes_is_checked():
    x, y, x_test, y_test = problem()
    assert evaluate(x, y[:, 1], x_test, y_test[:, 1])["mig"] == metrics.mig(x, y[:, 1:])
    for arrays, cause in (
        ((x[1:], y, x_test, y_test), "`x` has 79 rows and `y` has 80"),
        ((x, y, x_test[:, 1:], y_test), "`x` has 3 columns and `x_test` has 2"),
        ((x * np.nan, y, x_test, y_test), "`x` in the samples holds NaN"),
        ((x[..., None], y, x_test, y_test), "has shape"),
    ):
        with pytest.raises(common.UserError, match=cause):
            evaluate(*arrays)


def test_each_pasted_metric_refuses_arrays_that_do_not_fit():
    block, (x, y, *held_out) = pasted("eval_disentangle"), problem()
    for name in "mig irs modularity sap explicitness fit_trees downstream_lr beta_vae_score factor_vae_score".split():
        for arrays in ((x, y[:, 0]), (x[1:], y), (x * np.nan, y)):
            with pytest.raises(ValueError, match="N×K|NaN"):
                getattr(block, name)(*arrays, *([] if name in ("mig", "irs", "modularity") else held_out))


def test_runs_are_scored_at_once_as_each_is_alone_and_their_trees_are_counted():
    for name, noise in (("a", 0.3), ("b", 0.6)):
        np.savez(f"{name}.npz", **dict(zip(KEYS, problem(noise=noise), strict=True)))
    meeting, fit, bars = threading.Barrier(2, timeout=60), metrics.fit_trees, []

    def fit_together(*given, **named):
        meeting.wait()
        return fit(*given, **named)

    def bar(items, label, **options):
        bars.append(tqdm(items, label, file=io.StringIO(), **options))
        return bars[-1]

    with mock.patch.object(metrics, "fit_trees", fit_together), mock.patch.object(common, "bar", bar):
        together = metrics.score(codes=["a.npz", "b.npz"], jobs=2)["runs"]
    assert [(each.n, each.total) for each in bars if each.desc == "boosting"] == [(100 + 300, 400)] * 2
    assert together[1] == metrics.score(codes="b.npz", jobs=1) and together[0]["mig"] > together[1]["mig"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_measurement_that_is_mostly_one_value_keeps_the_others_apart(sign):
    column = sign * np.r_[np.zeros(4850), np.arange(1, 151) / 7]
    bins = metrics.in_equal_bins(column, like=column)
    assert len(set(bins[column == 0])) == 1 and set(bins[column == 0]).isdisjoint(bins[column != 0])

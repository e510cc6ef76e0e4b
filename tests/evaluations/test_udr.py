"""Choosing among seeds without labels, and the pictures of their dimensions."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import pasted, patterned, refused, run, save_images, without_pictures
from scipy.stats import spearmanr

import common
import eval_disentangle


def literal_udr(codes, kls):
    """disentanglement_lib's definition, with its Spearman matrix and a threshold of 0.01."""

    def relative_strength(matrix):
        with np.errstate(invalid="ignore"):
            down, across = (np.nan_to_num(matrix.max(axis) ** 2 / matrix.sum(axis)).mean() for axis in (0, 1))
        return (down + across) / 2

    def pair(i, j):
        matrix = np.array([[abs(spearmanr(a, b).statistic) for b in codes[j].T] for a in codes[i].T])
        return relative_strength(matrix[kls[i] > 0.01][:, kls[j] > 0.01])

    return [np.median([pair(i, j) for j in range(len(codes)) if j != i]) for i in range(len(codes))]


def test_udr_matches_the_librarys_definition():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(300, 3))
    mixes = [np.eye(3), -np.eye(3)[::-1], np.eye(3) + 0.1 * rng.normal(size=(3, 3)), rng.normal(size=(3, 3))]
    codes = [np.c_[(factors @ mix).round(1) ** 3, 0.01 * rng.normal(size=300)] for mix in mixes]  # ties; a dead one
    log_variance = np.tile([-3.0, -3, -3, 0], (300, 1))
    kls = [(0.5 * (each**2 + np.exp(log_variance) - log_variance - 1)).mean(0) for each in codes]
    block = pasted("eval_disentangle")
    scores = block.udr([each[:, block.alive_codes(each, log_variance)] for each in codes])
    assert scores == pytest.approx(literal_udr(codes, kls)) and np.argmin(scores) == 3
    assert block.udr([factors, factors.copy(), factors[:, :0]])[2] == 0


def test_without_a_kl_the_variance_says_what_is_alive():
    codes = np.random.default_rng(0).normal(size=(500, 4)) * [1, 0.2, 0.05, 0]
    assert eval_disentangle.alive_codes(codes).tolist() == [True, True, False, False]


@pytest.mark.parametrize("script, has_kl", [("vaes --lr 0.01", True), ("simclr_ipirm --partition none", False)])
def test_a_folder_with_no_factors(script, has_kl):
    save_images("photos", patterned(range(30), 8))
    for seed in range(3):
        with without_pictures():
            run(script, f"--dataset photos --arch mlp --epochs 2 --batch-size 10 --seed {seed} --out run{seed}")
    assert "three seeds" in refused("eval_disentangle --checkpoint run0 run1")
    runs = run("eval_disentangle --checkpoint run0 run1 run2 --out out")["runs"]

    x = common.load_data(common.read_run("run0", script.split()[0]).args).train.images() / 255
    codes = [common.load_encoder(each["source"])(x).detach().numpy()[:, each["alive"]] for each in runs]
    expected = literal_udr(codes, [np.ones(each.shape[1]) for each in codes])
    assert [each["udr"] for each in runs] == pytest.approx(expected, abs=1e-3) and min(expected) > 0
    table = Path("out/table.txt").read_text()
    assert f"is run{np.argmax([each['udr'] for each in runs])}, with" in table and ("has no KL" not in table) == has_kl
    assert "mig" not in table and len(list(Path("out").glob("dimensions_*.png"))) == 3


def test_the_table_leads_with_disentanglement_and_repeats_no_score():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, (400, 2))
    x = y + rng.normal(size=y.shape)
    np.savez("codes.npz", train_codes=x[:300], train_factors=y[:300], test_codes=x[300:], test_factors=y[300:])
    run("eval_disentangle --codes codes.npz --fast --out out")
    lines = [line for line in Path("out/table.txt").read_text().splitlines() if line]
    assert lines[2].startswith("Is the code disentangled") and lines[3].startswith("mig")
    assert not any(line.startswith("gbt") for line in lines)  # it is dci_informativeness


def test_the_pictures_name_their_run_and_pass_over_dead_dimensions():
    scores = [[0.1], [0.9], [0.5]]
    row = dict(method="vaes", source="runs/a", seed=7, factors=["shade"], alive=[True, False, True])
    row |= dict(importance=scores, mutual_information=scores)
    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
        eval_disentangle.draw_maps(Path("maps.png"), row)
    canvas = save.call_args.args[0]
    assert canvas.get_suptitle() == "vaes, runs/a, seed 7"
    assert [label.get_text() for label in canvas.axes[0].get_yticklabels()] == ["0", "1 (dead)", "2"]
    assert canvas.axes[0].images[0].get_array().mask[:, 0].tolist() == [False, True, False]

    shade = np.random.default_rng(0).permutation(200)
    images = common.Split.of(np.broadcast_to(shade[:, None, None, None], (200, 4, 4, 3)).astype(np.uint8), {})
    with mock.patch.object(common, "show_images") as show:
        eval_disentangle.draw_dimensions(Path("dimensions.png"), row, images, np.c_[-shade, shade, shade])
    _, shown, columns, _, names = show.call_args.args
    rising, falling = shown.mean((1, 2, 3)).view(2, columns).diff()
    assert names == ["code 2: shade", "code 0: shade"] and (rising > 0).all() and (falling < 0).all()

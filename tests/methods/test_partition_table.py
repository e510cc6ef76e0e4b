"""What a run says of its partitions: partitions.csv, firmness, chance, and --max-ratio."""

import csv

import numpy as np
import pytest
import torch
from helpers import TRAINERS, checkpoint, patterned, run, save_images

import common
import simclr_ipirm
from disentangled_io.partitions import chance_agreement, draw_sides


def table(folder):
    with open(f"{folder}/partitions.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_file_is_listed_on_its_side(no_pictures):
    save_images("set/=red", patterned([0] * 20))
    save_images("set/grün", patterned([1] * 20))
    results = run("simclr_ipirm --dataset set --arch mlp --jitter 0 --grey 0 --epochs 3 --out run")
    rows = table("run")
    assert list(rows[0]) == ["file", "partition_1", "firmness_1"] and len(rows) == 32
    sides = {(row["file"].rpartition("/")[0], row["partition_1"]) for row in rows}
    assert sides in ({("./=red", "0"), ("grün", "1")}, {("./=red", "1"), ("grün", "0")})
    assert all(float(row["firmness_1"]) > 0 for row in rows)
    assert (
        results["partitions"][0]["agreement"] == {"class": 1}
        and 0.5 < results["partitions"][0]["chance"]["class"] < 0.7
    )


@pytest.mark.parametrize("method", ["simclr", "moco", "simsiam"])
def test_arrays_are_listed_by_row_under_the_partitions_that_are_kept(method, no_pictures):
    np.savez("set.npz", images=patterned(range(30)), labels=np.arange(30) % 3)
    run(TRAINERS[method], "--dataset set.npz --epochs 3 --partition-every 1 --max-partitions 2 --out run")
    rows, state = table("run"), checkpoint("run")["state"]
    assert list(rows[0]) == ["index", "partition_2", "partition_3", "firmness_2", "firmness_3"]
    data = common.load_data(common.read_run("run", f"{method}_ipirm").args)
    assert [int(row["index"]) for row in rows] == data.train.rows.tolist()
    assert [[row["partition_2"] == "1", row["partition_3"] == "1"] for row in rows] == state["sides"].tolist()
    assert [float(row["firmness_3"]) for row in rows] == pytest.approx(state["firmness"][:, 1].tolist(), rel=1e-3)


def test_firmness_follows_the_gain_from_moving_each_image():
    z = torch.randn(120, 6, dtype=torch.float64)
    z[:, 0] = torch.linspace(-4, 4, 120)
    side, risk = (z[:, 0] > 0).long(), simclr_ipirm.search_risks
    side[0] = 1  # on the wrong side
    firmness = simclr_ipirm.measure_firmness(z, z, side, risk)
    moved = (side[:, None] != torch.eye(120)).double()  # column i has image i on the other side
    fall = simclr_ipirm.search_objective(z, z, side[:, None].double(), risk, 0.5) - simclr_ipirm.search_objective(
        z, z, moved, risk, 0.5
    )
    assert torch.corrcoef(torch.stack([firmness, fall]))[0, 1] > 0.99 and firmness.argmin() == 0 > firmness[0]


def test_pictures_show_the_firmest_images_first(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(
        "disentangled_io.partitions.show_images",
        lambda axes, images, *_: shown.append((255 * images[:, 0, 0, 0]).round()),
    )
    data = common.Data(common.Split.of(np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1)))
    draw_sides(tmp_path / "a.png", data, torch.arange(6) % 2, "", torch.tensor([1.0, 9, 3, 7, 2, 8]), {}, {})
    assert [images.tolist() for images in shown] == [[2, 4, 0], [1, 5, 3]]


def test_chance_is_what_a_random_split_scores():
    data = common.Data(common.Split.of(patterned(range(400), 4), {"pair": np.arange(400) // 2}))
    data.values = {"pair": [str(i) for i in range(200)]}
    # Half of the pairs fall on one side, and the rest score a half.
    assert chance_agreement(data, torch.arange(400) < 200)["pair"] == pytest.approx(0.75, abs=0.02)


def test_a_planted_tenth_is_found_once_the_ratio_allows(no_pictures):
    """Every tenth image is tinted. Brightness varies evenly over all, and offers a split into halves."""
    rng, tinted = np.random.default_rng(0), np.arange(300) % 10 == 0
    images = 128 + rng.normal(0, 25, (300, 1, 1, 1)) + rng.normal(0, 20, (300, 8, 8, 3))
    images[tinted] += [45, 0, -45]
    np.savez("set.npz", images=images.clip(0, 255).astype(np.uint8), labels=tinted)
    start = "simclr_ipirm --dataset set.npz --arch mlp --jitter 0.8 --grey 0 --epochs 3 --batch-size 32"
    (found,) = run(start, "--max-ratio 10 --out run")["partitions"]
    assert found["agreement"]["class"] > 0.98 and min(found["share"], 1 - found["share"]) == pytest.approx(
        0.1, abs=0.02
    )


def test_the_ratio_decides_whether_a_tenth_can_stand_alone():
    minority, z = torch.arange(600) % 10 == 0, torch.randn(600, 16)
    z[:, 0] = 2.5 - 5 * minority
    views = z + 0.3 * torch.randn(2, 600, 16)
    free, limited = (simclr_ipirm.find_partition(*views, max_ratio=ratio).bool() for ratio in (10, 2))
    assert max((free == minority).float().mean(), (free != minority).float().mean()) > 0.98
    assert 0.25 < limited.float().mean() < 0.75


@pytest.mark.parametrize("method", ["simclr", "kway"])
def test_a_new_partition_says_how_far_it_repeats_an_earlier_one(method, tiny, no_pictures, capsys):
    results = run(TRAINERS[method], "--partition-every 1 --epochs 3 --out run --dataset", tiny)
    *earlier, last = checkpoint("run")["state"]["sides" if method == "simclr" else "subsets"].T
    if method == "simclr":
        shares = [max((old == last).double().mean(), (old != last).double().mean()) for old in earlier]
    else:  # of the pairs that the new one puts together
        pairs = [(i, j) for i in range(37) for j in range(i) if last[i] == last[j]]
        shares = [np.mean([old[i] == old[j] for i, j in pairs]) for old in earlier]
    first, _, third = results["partitions"]
    assert "repeats" not in first and third["repeats"] == 1 + np.argmax(shares)
    assert third["repeated_share"] == pytest.approx(float(max(shares)))
    assert f"it repeats partition {third['repeats']} on {max(shares):.0%}" in capsys.readouterr().out

"""examples/find_splits.py, on planted splits."""

import csv
import itertools
import os
from pathlib import Path

import numpy as np
import torch
from helpers import ROOT, finish, refused, run, save_encoder, save_images, start

from examples.find_splits import find_splits


def match(side, truth):
    same = (np.asarray(side) == np.asarray(truth)).mean()
    return max(same, 1 - same)


def test_each_search_finds_the_next_strongest_split():
    factors = torch.tensor(list(itertools.product((0, 1), repeat=3))).repeat(12, 1)  # 96×3
    features = 5 + 0.1 * torch.randn(96, 16)
    features[:, :3] += factors * torch.tensor([4.0, 2.0, 1.0])
    found = list(find_splits(features, 3))
    assert [match(side, factor) for (side, _), factor in zip(found, factors.T, strict=True)] == [1, 1, 1]


def test_max_ratio_lets_a_tenth_be_found():
    rare = torch.arange(100) < 10
    features = torch.randn(100, 64) + 2 * rare[:, None]
    [(balanced, _)], [(free, _)] = find_splits(features, 1), find_splits(features, 1, max_ratio=10)
    assert match(free, rare) > 0.97 and match(balanced, rare) < 0.9


def test_it_says_which_file_is_where_in_every_split():
    """The tint is on every second image, whatever its class. The test images have no class."""
    for seed, home in enumerate(("train/a", "train/b", "test")):
        images = np.random.default_rng(seed).integers(0, 100, (12, 16, 16, 3), np.uint8)
        images[::2, :, :, 0] += 150
        save_images(f"photos/{home}", images)
    save_encoder("encoder.pt", dim=32)
    results = run("examples.find_splits photos --checkpoint encoder.pt --partitions 2 --out out")

    with open("out/partitions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(Path("photos", row["file"]) for row in rows) == sorted(Path("photos").rglob("*.png"))
    tinted = [int(Path(row["file"]).stem) % 2 for row in rows]
    first, second = ([int(row[f"partition_{number}"]) for row in rows] for number in (1, 2))
    assert match(first, tinted) == 1 and match(second, first) < 0.75
    assert all(float(row["firmness_1"]) > 0 for row in rows)
    assert results["partitions"][0]["agreement"] == {"class": 0.5} and results["partitions"][0]["chance"]["class"] > 0.5
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["partition_01.png", "partition_02.png"]
    assert "already holds" in refused("examples.find_splits photos --checkpoint encoder.pt --out out")


def test_it_runs_as_a_file_from_another_folder(tiny):
    save_encoder("encoder.pt")
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    flags = "--checkpoint encoder.pt --partitions 1 --max-ratio 3"
    assert "(chance 0." in finish(start(ROOT / "examples" / "find_splits.py", tiny, flags, env=env))
    assert len(Path("runs/find_splits-1/partitions.csv").read_text().splitlines()) == 1 + 49


def test_groups_find_a_factor_of_three_values(tiny):
    results = run("examples.find_splits", tiny, "--groups 3 --out out --checkpoint", save_encoder("encoder.pt"))
    (found,) = results["partitions"]
    assert found["adjusted_rand"] == {"class": 1} and sorted(found["sizes"]) == [16, 16, 17]
    with open("out/partitions.csv", newline="") as file:
        assert {row["partition_1"] for row in csv.DictReader(file)} == {"0", "1", "2"}
    assert "more than the 49" in refused("examples.find_splits", tiny, "--groups 50 --checkpoint encoder.pt")


def test_a_limit_takes_from_each_split_in_proportion():
    for home, count in (("train/a", 40), ("train/b", 40), ("test/a", 10), ("test/b", 10)):
        save_images(f"photos/{home}", np.random.default_rng(0).integers(0, 256, (count, 16, 16), np.uint8))
    run("examples.find_splits photos --limit 20 --partitions 1 --out out --checkpoint", save_encoder("encoder.pt"))
    assert Path("out/partitions.csv").read_text().count("test/") < 8

"""--subgroups: the accuracy for each value of a column, and the worst pair of a class and a value."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, refused, run

import eval_transfer
import supervised

pytestmark = pytest.mark.usefixtures("no_pictures")
PAIRS = {  # (class, site): its test images, and how many of them look like the other class
    (0, "north"): (8, 0),
    (1, "north"): (4, 1),
    (0, "south"): (5, 3),
    (1, "south"): (2, 0),
    (1, ""): (3, 3),
}


@pytest.fixture(autouse=True)
def trained(isolated, no_pictures):
    rows = [(i % 2, i % 2, "north", "train") for i in range(40)]
    for (label, site), (count, wrong) in PAIRS.items():
        rows += [(label, label ^ (i < wrong), site, "test") for i in range(count)]
    labels, looks, site, split = map(np.array, zip(*rows, strict=True))
    columns = dict(site=site, split=split, mass=np.arange(len(rows)) / 4, none=np.where(split == "test", "", "a"))
    np.savez("set.npz", images=patterned(looks, 8), labels=labels, class_names=["cat", "dog"], **columns)
    return supervised.fit(dataset="set.npz", arch="pixels", epochs=1, out="run")


@pytest.mark.parametrize(
    "protocol",
    [
        "knn",
        "linear",
        "linear --probe sgd --lr 0.1 --epochs 5",
        "finetune --steps 9 --lr 0.01 --weight-decay 0 --augment none",
    ],
)
def test_every_protocol_that_classifies_the_test_set(protocol, short_probes, capsys):
    command = "eval_transfer --checkpoint run --dataset set.npz --protocol", protocol
    found = run(*command, "--subgroups site --out with")
    assert found["subgroup_accuracy"] == pytest.approx({"north": (1 + 3 / 4) / 2, "south": (2 / 5 + 1) / 2})
    assert found["worst_group_accuracy"] == found["datasets"]["set.npz"]["worst_group_accuracy"] == 2 / 5
    assert found["worst_group"] == {"class": "cat", "value": "south", "images": 5}
    printed = capsys.readouterr().out
    assert (
        "class cat with site = south, at 0.400 on 5 image(s)" in printed and "3 test image(s) have no site" in printed
    )

    plain = run(*command, "--out without")
    assert (plain["accuracy"], plain["test_images"]) == (found["accuracy"], 22) and "worst_group" not in plain


def test_the_tables_that_compare_runs_take_what_fit_returned(trained):
    other = supervised.fit(dataset="set.npz", arch="pixels", epochs=1, seed=1)
    flags = dict(dataset="set.npz", protocol="knn", subgroups="site")
    assert eval_transfer.score(checkpoint=trained, **flags)["source"] == "run"
    (method,) = eval_transfer.score(checkpoint=[trained, other], out="out", **flags)["methods"].values()
    for found in (method, method["datasets"]["set.npz"]):
        assert (found["worst_group_accuracy"], found["worst_group"]["value"]) == (0.4, "south")
        assert found["subgroup_accuracy"]["south"] == pytest.approx(0.7)
    for name in ("table", "runs"):
        with open(f"out/{name}.csv") as file:
            assert {row["worst_group_accuracy"] for row in csv.DictReader(file)} == {"0.4"}
    assert Path("out/table.txt").read_text().count("The worst group is") == 2


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("site --protocol fewshot", "draws episodes"),
        ("site --protocol ifsl", "draws episodes"),
        ("mass", "mass is continuous, and --subgroups needs"),
        ("none", "no test image of set.npz has a value"),
    ],
)
def test_what_has_no_subgroups_is_refused(flags, cause):
    assert cause in refused("eval_transfer --checkpoint run --dataset set.npz --subgroups", flags)


def test_each_pair_has_its_accuracy_and_those_that_the_user_s_split_lacks_are_named(capsys):
    found = eval_transfer.score(checkpoint="run", dataset="set.npz", protocol="knn", subgroups="site")
    for (label, site), (count, wrong) in list(PAIRS.items())[:4]:
        assert found["group_accuracy"][("cat", "dog")[label]][site] == {"accuracy": 1 - wrong / count, "images": count}
    assert found["untested_groups"] == [] and "no test image" not in capsys.readouterr().out

    arrays = dict(np.load("set.npz"))
    np.savez("set.npz", **arrays | {"site": np.where(np.arange(len(arrays["site"])) == 1, "east", arrays["site"])})
    found = eval_transfer.score(checkpoint="run", dataset="set.npz", protocol="knn", subgroups="site")
    assert found["untested_groups"] == [{"class": "dog", "value": "east"}] and found["worst_group_accuracy"] == 0.4
    assert "have no test image: dog with site = east" in capsys.readouterr().out


def test_the_worst_group_is_unknown_if_our_own_split_leaves_a_pair_untested():
    labels = np.arange(40) % 2
    np.savez("birds.npz", images=patterned(labels, 8, seed=1), labels=labels)
    rare = load("birds.npz").train.rows[0]
    place = labels ^ (np.arange(40) == rare)
    np.savez("birds.npz", images=patterned(place, 8, seed=1), labels=labels, place=place)
    other = supervised.fit(dataset="set.npz", arch="pixels", epochs=1, seed=1)
    found = eval_transfer.score(checkpoint=["run", other], dataset="birds.npz", protocol="knn", subgroups="place")
    for result in (*found["runs"], *found["methods"].values()):
        assert result["worst_group_accuracy"] is None
    assert found["runs"][0]["untested_groups"] == [{"class": str(labels[rare]), "value": str(place[rare])}]

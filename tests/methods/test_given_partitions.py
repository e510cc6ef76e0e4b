"""--partition-by: the subsets are the values of a column, and there is no search."""

import csv
import importlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import release
import torch
from helpers import assert_same_training, checkpoint, log, on_ranks, patterned, refused, run, save_images

import simclr_ipirm

SCRIPTS = "simclr_ipirm", "moco_ipirm", "simsiam_ipirm", "kway_ipirm"
SMALL = "--arch mlp --image-size 8 --batch-size 12 --epochs 1"
ROWS = np.arange(36)
COLUMNS = dict(site=np.array(["north", "east", "south"])[ROWS // 12], night=ROWS // 2 % 2, many=ROWS % 17)
COLUMNS |= dict(mass=ROWS / 4, same=0 * ROWS, gappy=np.where(ROWS == 7, "", "a"), copy=1 - ROWS % 2)


@pytest.fixture(autouse=True)
def data(isolated):
    """Rows 30 to 35 are the test set."""
    split = np.where(ROWS < 30, "train", "test")
    np.savez("set.npz", images=patterned(ROWS % 2, 8), labels=ROWS % 2, split=split, **COLUMNS)


def train(script, *flags, out="run"):
    return run(script, SMALL, "--dataset set.npz --out", out, *flags)


def table(out="run"):
    with open(f"{out}/partitions.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("script", SCRIPTS[:3])
def test_each_value_is_a_partition_from_the_first_step_and_none_is_dropped(script, no_pictures):
    module = importlib.import_module(script)
    with mock.patch.object(module, "find_partition") as search:
        flags = "--partition-by site --max-partitions 1 --partition-start 0 --partition-every 1 --epochs 2"
        found = train(script, flags)["partitions"]
    expected = COLUMNS["site"][:30, None] == np.array(["east", "north", "south"])
    assert not search.called and (checkpoint("run")["state"]["sides"].numpy() == expected).all()
    assert [(each["value"], each["share"]) for each in found] == [("east", 0.4), ("north", 0.4), ("south", 0.2)]
    assert "objective" not in found[0] and log("run")[0]["penalty"] > 0
    assert [(row["partition_3"], row["firmness_3"]) for row in table()] == [("0", "")] * 24 + [("1", "")] * 6


def test_two_values_give_one_partition_whose_sides_reach_the_loss():
    with mock.patch.object(simclr_ipirm, "gradients", wraps=simclr_ipirm.gradients) as step:
        train("simclr_ipirm", "--partition-by night")
    images = torch.tensor(patterned(ROWS % 2, 8)).permute(0, 3, 1, 2)
    for *_, batch, sides in (call.args for call in step.call_args_list):
        rows = (batch[:, None] == images).flatten(2).all(2).int().argmax(1)
        assert sides.tolist() == COLUMNS["night"][rows, None].tolist()
    assert [path.name for path in Path("run").glob("partition_*")] == ["partition_01.png"]


def test_in_kway_each_value_is_a_subset():
    (found,) = train("kway_ipirm --partition-by many --group-size 2")["partitions"]
    assert found["subsets"] == 17 and [int(row["partition_1"]) for row in table()] == list(ROWS[:30] % 17)
    assert log("run")[0]["penalty"] > 0 and Path("run/partition_01.png").exists()


def test_named_data_tables_and_folders(no_pictures):
    digits = simclr_ipirm.fit(partition_by="colour", limit=40, epochs=1)
    assert digits.sides[:, 0].tolist() == digits.data.train.factors["colour"].tolist()

    for label, site in np.ndindex(2, 2):
        save_images(f"set/{label}/site{site}", patterned([label] * 5, 8, seed=2 * label + site))
    rows = [f"{path.relative_to('set')},{path.parts[1]},{path.stem < '002'}" for path in Path("set").rglob("*.png")]
    Path("t.csv").write_text("\n".join(["file,label,Early", *rows]))
    flags = dict(dataset="set", arch="mlp", epochs=1)
    folders = simclr_ipirm.fit(partition_by="folder", **flags)
    assert folders.sides[:, 0].tolist() == ["site1" in name for name in folders.data.train.names()]
    listed = simclr_ipirm.fit(partition_by="Early", labels="t.csv", factors="label", **flags)
    assert listed.sides[:, 0].tolist() == [Path(name).stem < "002" for name in listed.data.train.names()]


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        ("simclr_ipirm", "many", "up to 16 values here, and this column has 17. Use kway_ipirm.py"),
        ("moco_ipirm", "mass", "mass is continuous, and --partition-by needs"),
        ("kway_ipirm", "same", "needs two values, and every training image has 0"),
        ("simsiam_ipirm", "gappy", "1 have none: 7"),
        ("simclr_ipirm", "absent", "no factor 'absent'"),
        *((script, "site --partition learned", "cannot be combined with --partition") for script in SCRIPTS),
    ],
)
def test_a_column_that_gives_no_subsets_is_refused_before_anything_is_written(script, flags, cause):
    assert cause in refused(script, "--dataset set.npz --out run --partition-by", flags)
    assert not Path("run").exists()


@pytest.mark.parametrize("column, supervised", [("class", True), ("copy", True), ("night", False)])
def test_a_run_with_the_class_for_subsets_was_trained_with_labels(column, supervised, no_pictures):
    train("simclr_ipirm", "--partition-by", column)
    assert checkpoint("run")["images"][-1]["supervised"] == supervised


@pytest.mark.parametrize("script", ["simclr_ipirm", "kway_ipirm"])
def test_it_resumes_exactly_and_only_with_the_same_column(script, no_pictures):
    train(script, "--partition-by site --epochs 2", out="whole")
    train(script, "--partition-by site")
    assert "--partition-by was site" in refused(
        script, SMALL, "--dataset set.npz --out run --resume --partition-by night"
    )
    assert len(train(script, "--partition-by site --epochs 2 --resume")["partitions"]) == (1 if "kway" in script else 3)
    assert_same_training("whole", "run")


def test_an_older_run_cannot_take_it_up_midway():
    release.write_data()
    shutil.copytree(release.STORED[5] / "simclr", "run")
    assert "--partition-by was None" in refused(release.RUNS[5]["simclr"], "--out run --resume --partition-by class")


def test_two_ranks_take_the_same_subsets(no_pictures):
    flags = "--partition-by site --arch pixels"
    train("simclr_ipirm", flags, out="one")
    on_ranks("simclr_ipirm", SMALL, "--dataset set.npz --out two", flags)
    assert table("one") == table("two") and len(list(Path("two").glob("partition_*.png"))) == 3


def test_kway_s_picture_has_one_named_row_for_each_value():
    with mock.patch("disentangled_io.partitions.show_images") as show:
        train("kway_ipirm --partition-by site")
    images = torch.tensor(patterned(ROWS % 2, 8)).permute(0, 3, 1, 2) / 255
    assert [call.kwargs["rows"] for call in show.call_args_list] == [["east"], ["north"], ["south"]]
    for call in show.call_args_list:
        rows = (call.args[1][:, None] == images).flatten(2).all(2).int().argmax(1)
        assert set(COLUMNS["site"][rows]) == set(call.kwargs["rows"])

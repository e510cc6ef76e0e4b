"""What holds for every evaluation: it replaces no file in its --out, and reads each checkpoint once."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import patterned, refused, run, save_encoder, save_images

TABLES = "table.txt", "table.csv", "runs.csv"


@pytest.fixture(autouse=True)
def tree(isolated, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # an empty file will do
    for label in range(2):
        for c, context in enumerate(("day", "fog")):
            save_images(f"tree/{label}/{context}", patterned([label] * 4, seed=c))


@pytest.mark.parametrize(
    "command, outputs",
    [
        ("eval_disentangle --fast", {*TABLES, "maps.png", "dimensions.png"}),
        (
            "eval_disentangle --fast --checkpoint f.pt",
            {*TABLES, "maps_01.png", "maps_02.png", "dimensions_01.png", "dimensions_02.png"},
        ),
        ("eval_transfer --protocol knn", {"table.txt", "table.csv", "runs.csv", "split.csv"}),
        ("nico_ood --epochs 1 --test-seen 1", {"split.json", "contexts.png"}),
        ("visualize_filters --layers 0 --examples 1 --clusters 1", {"filters.png"}),
    ],
)
def test_every_output_is_refused_if_the_user_has_a_file_of_its_name(command, outputs):
    save_encoder("f.pt", "cnn")
    start = command, "--dataset tree --checkpoint", save_encoder("e.pt", "cnn")
    Path("shared").mkdir()
    Path("shared/notes.txt").write_text("mine")
    run(*start, "--out shared")
    written = {path.name for path in Path("shared").iterdir()} - {"notes.txt"}
    assert written == outputs | {"config.json", "results.json"} and Path("shared/notes.txt").read_text() == "mine"

    for name in written:
        mine = Path(f"holds-{name}", name)
        mine.parent.mkdir()
        mine.write_text("mine")
        assert "already holds" in refused(*start, "--out", mine.parent)
        assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"


@pytest.mark.parametrize(
    "command, others",
    [
        ("eval_disentangle --fast --jobs 1 --baselines untrained --dataset tree", ["e.pt"]),
        ("eval_disentangle --fast --jobs 1 --checkpoint run/checkpoint.pt", []),
        ("eval_transfer --protocol knn --baselines --dataset tree copy", ["e.pt"]),
        ("eval_transfer --probe adam --epochs 500 --dataset tree", []),
        ("nico_ood --epochs 1 --test-seen 1 --dataset tree", []),
        ("visualize_filters --layers 0 --examples 1 --clusters 1 --dataset tree", []),
        ("embed --dataset tree", []),
        ("examples.find_splits tree --partitions 1", []),
    ],
)
def test_each_checkpoint_is_read_once(command, others, no_pictures):
    run("supervised --arch cnn --epochs 1 --dataset tree --out run")
    save_encoder("e.pt", "cnn")
    shutil.copytree("tree", "copy")
    with mock.patch("torch.load", wraps=torch.load) as load:
        run(command, "--out out --checkpoint run", *others)
    assert [Path(call.args[0]).as_posix() for call in load.call_args_list] == ["run/checkpoint.pt", *others]

"""nico_ood.py: the split, the loss and a whole run."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import pasted, patterned, refused, run, save_encoder, save_images

import common
import nico_ood as nico


def test_the_split_of_table_c5():
    tree = {
        name: {context: [f"{name}/{context}/{i}" for i in range(250)] for context in [*row.split(", "), "unused"]}
        for name, row in nico.TABLE_C5.items()
    }
    rows = nico.build_split(tree, 0.02, 50, 100, common.Notes())
    counts = Counter((row["class"], row["context"], row["part"]) for row in rows)
    cat = ["on snow", "at home", "in street", "walking", "in river", "in cage", "eating"]
    assert [counts["cat", context, "train"] for context in cat] == [200, 104, 54, 28, 14, 7, 4]
    assert {counts["cat", context, "seen"] for context in cat} == {50}
    assert [c for n, c, part in counts if (n, part) == ("cat", "zero_shot")] == ["in water", "on grass", "on tree"]
    assert Counter(row["part"] for row in rows) == {"train": 4110, "seen": 3500, "zero_shot": 3000}
    assert len({row["file"] for row in rows}) == len(rows)
    del tree["bear"]["eating grass"]
    with pytest.raises(common.UserError, match="bear/eating grass"):
        nico.build_split(tree, 0.02, 50, 100, common.Notes())


def test_the_pasted_block_keeps_the_share_of_eq_c1():
    files = [str(i) for i in range(105)]
    parts = [pasted("nico_ood").split_seen_context(files, w, 3, 0.04, 5) for w in range(3)]
    assert parts == [{"seen": files[:5], "train": files[5 : 5 + kept]} for kept in (100, 20, 4)]


def test_other_spellings_of_the_nico_folder():
    for folder in ("Dog/on_grass", "cat/In Water"):
        save_images(f"NICO/animals/{folder}", patterned([0]))
    assert {name: list(each) for name, each in nico.read_tree(Path("NICO"), common.Notes()).items()} == {
        "cat": ["in water"],
        "dog": ["on grass"],
    }


def test_the_supervised_contrastive_loss_matches_its_formula():
    z, labels = torch.randn(10, 4), torch.tensor([0, 0, 0, 1, 2] * 2)
    total = 0
    for i in range(10):
        each = {j: math.exp(F.cosine_similarity(z[i], z[j], 0) / 0.1) for j in range(10) if j != i}
        positives = [j for j in each if labels[j] == labels[i]]
        total -= sum(math.log(each[j] / sum(each.values())) for j in positives) / len(positives)
    loss = pasted("nico_ood").supervised_contrastive_loss(z, labels, 0.1)
    assert loss.item() == pytest.approx(total / 10, rel=1e-5)


def test_the_schedule_and_the_augmentation():
    args = nico.parse_args("--checkpoint x --dataset x".split())
    rates = [nico.scheduled_rate(t, args.lr, args.epochs) for t in (1, 2, 80, 80.1, 121)]
    assert rates == pytest.approx([0.1, 0.2, 0.2, 0.04, 0.008])
    x = torch.rand(2, 3, 14, 14)
    moved = nico.augment(x, torch.tensor([[0.5, 0, 0.5, 0.5], [0.5, 1, 1, 0.5]]))  # a flip; a shift of 16/224
    torch.testing.assert_close(moved, torch.stack([x[0].flip(2), F.pad(x[1, :, :, 1:], (0, 1))]))
    ramp = torch.linspace(-1, 1, 15).expand(1, 1, 15, 15)  # each pixel holds its own x
    turned = nico.augment(ramp, torch.tensor([[1, 1, 0.5, 0.5]]))[0, 0]
    slopes = 7 * (turned[7, 8] - turned[7, 7]), 7 * (turned[7, 7] - turned[8, 7])
    assert slopes == pytest.approx((math.cos(math.radians(15)), math.sin(math.radians(15))), abs=1e-5)


def test_the_headline_is_the_last_epoch():
    test = [{"part": "seen", "context": "a"}, {"part": "zero_shot", "context": "b"}]
    scores = nico.summarise(torch.tensor([[1, 1], [1, 0]]).numpy(), test)
    assert [scores[key] for key in ("accuracy", "seen_accuracy", "zero_shot_accuracy")] == [0.5, 1, 0]
    assert (scores["best_test_epoch"], scores["best_test_epoch_accuracy"]) == (1, 1)


def test_any_tree():
    for label in range(3):
        for c, context in enumerate(("day", "$night$", "fog")):
            save_images(f"tree/{label}/{context}", patterned([label] * 8, seed=c))
    shutil.copy("tree/0/day/000.png", "tree/0/fog/copy.png")
    Path("tree/0/day/broken.jpg").touch()
    start = "nico_ood --dataset tree --epochs 30 --checkpoint", save_encoder("encoder.pt", dim=32), "--skip-bad-images"
    assert "Lower --test-seen" in refused(*start)
    results = run(*start, "--test-seen 2 --test-unseen 9 --out run")
    assert results["zero_shot_accuracy"] == 1 and results["linear"]["accuracy"] > 0.9
    rows = json.loads(Path("run/split.json").read_text())
    assert Counter(row["part"] for row in rows) == {"train": 3 * (6 + 1), "seen": 12, "zero_shot": 24}
    assert len({Path("tree", row["file"]).read_bytes() for row in rows}) == len(rows)
    assert Path("run/contexts.png").exists()


def test_the_views_do_not_depend_on_the_precision(monkeypatch):
    for label in range(2):
        for c, context in enumerate(("day", "fog")):
            save_images(f"tree/{label}/{context}", patterned([label] * 3, seed=c))
    views, augment = [], nico.augment
    monkeypatch.setattr(nico, "augment", lambda *given: views.append(augment(*given)) or views[-1])
    monkeypatch.setattr(nico, "plot_contexts", lambda *_: None)
    start = "nico_ood --dataset tree --epochs 1 --views 2 --test-seen 1 --checkpoint", save_encoder("encoder.pt")
    for precision in ("fp32", "bf16"):
        run(*start, "--precision", precision)
    torch.testing.assert_close(views[2:], views[:2], atol=0, rtol=0)


def test_nicos_images_are_squashed_whole(monkeypatch):
    """As CaaM's are. Only the ends of each image are bright, so its centre square would be dark."""
    monkeypatch.setattr(nico, "TABLE_C5", {name: nico.TABLE_C5[name] for name in ("cat", "dog")})
    folders = [f"NICO/{name}/{context}" for name, row in nico.TABLE_C5.items() for context in row.split(", ")]
    for seed, folder in enumerate(folders):
        images = patterned([0] * 3, 24, seed)[:, :16] // 8
        images[:, :, :4] = images[:, :, -4:] = 255
        save_images(folder, images)
    args = nico.parse_args("--checkpoint x --dataset NICO --test-seen 1 --test-unseen 1 --image-size 12".split())
    found = nico.load_split(args, common.EncoderSpec("cnn", 12), common.Notes())
    view = common.plain_view(found.images.images(), 12)
    assert view[..., [0, -1]].min() > 0.9 and view[..., 4:8].max() < 0.2

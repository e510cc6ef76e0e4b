"""eval_transfer.py: its classifiers, metrics, cache and data sets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import patterned, pixels, refused, run, save_encoder, save_images
from PIL import Image
from scipy.io import savemat
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

import common
import eval_transfer as transfer
from benchmarks import literal


def episodes(*shape):
    labels = torch.arange(3).repeat_interleave(2)
    batches = [rows for _ in range(5) for rows in torch.randperm(6).split(4)]
    return torch.randn(4, 6, *shape).double(), labels, torch.randn(4, 9, *shape).double(), batches, 0.05, 0.1


def test_batched_episodes_equal_a_loop():
    problem = episodes(7)
    assert_close(transfer.linear_heads(*problem), literal.linear_heads(*problem))


def test_batched_ifsl_equals_a_loop():
    support, labels, query, batches, lr, decay = problem = episodes(2, 7)
    expected = []
    for x, x_query in zip(support, query, strict=True):
        heads = nn.ModuleList(nn.Linear(7, 3).double() for _ in range(2))
        for weight in heads.parameters():
            nn.init.zeros_(weight)

        def score(x, heads=heads):
            return sum(head(x[:, i]).log_softmax(1) for i, head in enumerate(heads)) / 2

        optimizer = torch.optim.Adam(heads.parameters(), lr, weight_decay=decay)
        for rows in batches:
            optimizer.zero_grad()
            F.nll_loss(score(x[rows]), labels[rows]).backward()
            optimizer.step()
        expected.append(score(x_query))
    assert_close(transfer.ifsl_heads(*problem), torch.stack(expected))


def test_ifsl_inputs_match_their_formula():
    groups = torch.arange(40) % 2
    x = torch.rand(40, 8) + 3 * torch.eye(8)[groups]
    u = F.normalize(x)
    means = torch.stack([u[groups == g].mean(0) for g in (0, 1)])
    d = (F.cosine_similarity(u[:, None], means, 2) / 0.1).softmax(1) @ means
    centred = F.normalize(u - means.mean(0))
    blocks = [torch.cat([F.normalize(a), b], 1) for a, b in zip(centred.chunk(4, 1), d.chunk(4, 1), strict=True)]
    assert_close(transfer.ifsl_inputs(x, 4, 2, 0), torch.stack(blocks, 1))


def test_episodes_are_disjoint_and_small_classes_are_named(capsys):
    labels, names = np.repeat([0, 1, 2, 3], [9, 9, 9, 2]), ["a", "b", "c", "rare"]
    args = transfer.parse_args("--checkpoint x --dataset x --ways 3 --shots 2 --queries 4 --episodes 50".split())
    rows = transfer.draw_episodes(labels, names, args).numpy()
    assert rows.shape == (50, 3, 6) and all(len(set(episode.ravel())) == 18 for episode in rows)
    assert not np.ptp(labels[rows], 2).any() and "rare has 2" in capsys.readouterr().out
    args.ways = 4
    with pytest.raises(common.UserError, match="needs that many classes of 6 images, and there are 3: rare has 2"):
        transfer.draw_episodes(labels, names, args)


def test_metrics_by_hand():
    scores, labels = torch.eye(2)[[0, 0, 0, 0]], torch.tensor([0, 0, 0, 1])
    assert (transfer.measure(scores, labels, "top1"), transfer.measure(scores, labels, "mean_per_class")) == (0.75, 0.5)
    truth = torch.tensor([True, False, True, False, False, True])  # precision 1, 2/3 and 1/2 at recall 1/3, 2/3 and 1
    assert transfer.average_precision(-torch.arange(6.0), truth) == pytest.approx((4 + 3 * 2 / 3 + 4 / 2) / 11)
    assert transfer.average_precision(torch.zeros(6), truth) == 0.5


def test_the_strength_is_chosen_on_validation_and_refitted_on_both():
    y = list((torch.arange(150) % 3).split(50))
    x = [torch.randn(50, 10) + torch.eye(10)[labels] + 2 for labels in y]
    scores, w = transfer.logistic_probe(x, y, 3, "top1")
    theirs = LogisticRegression(C=1 / w, tol=1e-8, max_iter=1000).fit(torch.cat(x[:2]), torch.cat(y[:2]))
    np.testing.assert_allclose(scores.softmax(1), theirs.predict_proba(x[2]), atol=5e-3)
    each = [LogisticRegression(C=c, max_iter=1000).fit(x[0], y[0]).score(x[1], y[1]) for c in (1 / w, 1e-3, 1, 1e3)]
    assert each[0] >= max(each) - 0.021
    assert transfer.logistic_probe(x, [*y[:2], y[2].roll(1)], 3, "top1")[1] == w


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
def test_every_protocol_solves_an_easy_problem(flags, tiny):
    results = run(
        "eval_transfer --checkpoint", save_encoder("encoder.pt", dim=32), "--dataset", tiny, flags, "--out run"
    )
    assert results["accuracy"] > 0.9 and ("ci95" in results) == ("episodes" in flags)


def test_finetuning_searches_the_papers_grid(tiny):
    results = run(
        "eval_transfer --protocol finetune --steps 1 --checkpoint", save_encoder("e.pt"), "--dataset", tiny, "--out run"
    )
    assert len({(s["lr"], s["weight_decay"], s["augment"]) for s in results["grid"]}) == 4 * 5 * 2
    best = max(results["grid"], key=lambda setting: setting["validation"])
    assert all(results[flag] == best[flag] for flag in ("lr", "weight_decay", "augment"))


@pytest.mark.parametrize("storage", ["", "--cache-gb 0 --workers 0"])
def test_the_cache_is_used_and_never_stale(storage, monkeypatch):
    for i in range(2):
        save_images(f"set/{i}", patterned([i] * 10))
    calls, extract = [], common.features
    monkeypatch.setattr(common, "features", lambda *arguments: calls.append(1) or extract(*arguments))

    def extracts(seed=0):
        calls.clear()
        run("eval_transfer --protocol knn --dataset set --checkpoint", save_encoder("encoder.pt", seed=seed), storage)
        return len(calls)

    assert (extracts(), extracts(), extracts(seed=1)) == (3, 0, 3)
    save_images("set/1", patterned([2]))
    assert extracts() == 1


def test_several_data_sets_give_one_table(tiny):
    results = run(
        "eval_transfer --protocol knn --checkpoint", save_encoder("e.pt"), "--dataset cdigits", tiny, "--out run"
    )
    each = [result["accuracy"] for result in results["datasets"].values()]
    assert each[0] != each[1] and results["accuracy"] == pytest.approx(np.mean(each))
    assert Path("run/table.txt").read_text().splitlines()[-1].split() == ["average", f"{np.mean(each):.4f}"]


def publish(name, monkeypatch):
    """Write a two-class data set in its published layout. Class 0 is red and class 1 green."""

    def put(path, content):
        (path := Path("data", path)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            Image.fromarray(patterned([content])[0]).save(path)
        else:
            savemat(path, content) if isinstance(content, dict) else path.write_text("\n".join(content) + "\n")

    def each(image, lists, line, parts=("train", "val", "test")):
        for p, part in enumerate(parts):
            rows = [(10 * p + i + 1, i % 2, "ab"[i % 2]) for i in range(10)]
            for i, label, c in rows:
                put(image.format(i=i, c=c), label)
            put(lists.format(part), [line.format(i=i, c=c, n=label + 1) for i, label, c in rows])

    if name == "aircraft":
        each("fgvc-aircraft-2013b/data/images/{i}.jpg", "fgvc-aircraft-2013b/data/images_variant_{}.txt", "{i} {c}")
        put("fgvc-aircraft-2013b/data/variants.txt", "ab")
    elif name == "caltech101":
        for label, folder in enumerate(("BACKGROUND_Google", "ant")):
            save_images(f"data/caltech101/101_ObjectCategories/{folder}", patterned([label] * 35), ".jpg")
    elif name == "cars":
        for part, path in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
            each(f"stanford_cars/cars_{part}/{{i}}.jpg", "unused", "", [part])
            rows = np.array([(f"{i + 1}.jpg", i % 2 + 1) for i in range(10)], [("fname", "U9"), ("class", "u1")])
            put(f"stanford_cars/{path}", {"annotations": rows})
        put("stanford_cars/devkit/cars_meta.mat", {"class_names": np.array(["a", "b"], object)})
    elif name == "dtd":
        each("dtd/dtd/images/{c}/{i}.jpg", "dtd/dtd/labels/{}1.txt", "{c}/{i}.jpg")
    elif name == "flowers102":
        monkeypatch.setattr(torchvision.datasets.Flowers102, "_check_integrity", lambda self: True)
        each("flowers-102/jpg/image_{i:05d}.jpg", "unused", "")
        put("flowers-102/imagelabels.mat", {"labels": np.arange(30) % 2 + 1})
        put(
            "flowers-102/setid.mat",
            dict(zip(("trnid", "valid", "tstid"), np.arange(1, 31).reshape(3, 10), strict=True)),
        )
    elif name == "food101":
        each("food-101/images/{c}/{i}.jpg", "unused", "")
        for part, first in (("train", 1), ("test", 11)):
            lists = {c: [f"{c}/{i}" for i in range(first + label, first + 10, 2)] for label, c in enumerate("ab")}
            put(f"food-101/meta/{part}.json", [json.dumps(lists)])
    elif name == "pets":
        each(
            "oxford-iiit-pet/images/{c}_{i}.jpg",
            "oxford-iiit-pet/annotations/{}.txt",
            "{c}_{i} {n} 1 1",
            ("trainval", "test"),
        )
    elif name == "sun397":
        each("SUN397/{c}/{c}/in/sun_{i}.jpg", "SUN397/{}_01.txt", "/{c}/{c}/in/sun_{i}.jpg", ("Training", "Testing"))
        put("SUN397/ClassName.txt", ["/a/a/in", "/b/b/in"])
    else:
        each("VOCdevkit/VOC2007/JPEGImages/{i}.jpg", "VOCdevkit/VOC2007/ImageSets/Main/{}.txt", "{i}")
        for i in range(30):  # the other class is there too, but marked difficult
            objects = [f"<object><name>{'ab'[(i + d) % 2]}</name><difficult>{d}</difficult></object>" for d in (0, 1)]
            put(f"VOCdevkit/VOC2007/Annotations/{i + 1}.xml", ["<annotation>", *objects, "</annotation>"])


@pytest.mark.parametrize(
    "name, sizes, metric",
    [
        ("aircraft", [10, 10, 10], "mean_per_class"),
        ("caltech101", [48, 12, 10], "mean_per_class"),
        ("cars", [8, 2, 10], "top1"),
        ("dtd", [10, 10, 10], "top1"),
        ("flowers102", [10, 10, 10], "mean_per_class"),
        ("food101", [8, 2, 10], "top1"),
        ("pets", [8, 2, 10], "mean_per_class"),
        ("sun397", [8, 2, 10], "top1"),
        ("voc2007", [10, 10, 10], "map"),
    ],
)
def test_the_published_data_sets(name, sizes, metric, monkeypatch):
    flags = f"--checkpoint {save_encoder('encoder.pt', dim=32)} --dataset {name}"
    assert f"Unpack it as data/{transfer.FOLDERS[name]}" in refused("eval_transfer", flags)
    publish(name, monkeypatch)
    _, *splits = transfer.load_labelled(name, transfer.parse_args(f"{flags} --image-size 16".split()))
    assert [len(split) for split in splits] == sizes and len({row for s in splits for row in s.rows}) == sum(sizes)
    for split in splits:
        colour = pixels(split).mean((1, 2)).argmax(1)
        assert (split.factors["class"] == (np.eye(2)[colour] if metric == "map" else colour)).all()
    tuned = ["finetune --steps 20 --lr 0.1 --weight-decay 0 --augment none", "linear"] if metric == "map" else []
    for i, protocol in enumerate(["knn", *tuned]):
        results = run("eval_transfer", flags, "--protocol", protocol, f"--out run{i}")
        assert (results["metric"], results["accuracy"]) == (metric, 1)


def test_several_labels_per_image_are_each_a_problem_of_two_classes():
    train, test, labels = torch.randn(300, 5), torch.randn(9, 5), torch.rand(300, 3) < 0.4
    votes = torch.stack([common.knn_scores(train, column.long(), test, 2) for column in labels.T], 1)
    assert_close(transfer.knn_probe(train, labels, test, 3), votes[:, :, 1] / votes.sum(2))
    weights = common.fit_logistic(train, labels, 3, 1 / 300, criterion=transfer.class_loss)
    theirs = [LogisticRegression(tol=1e-8).fit(train, column).coef_[0] for column in labels.T]
    np.testing.assert_allclose(weights[:-1].T, theirs, atol=2e-3)

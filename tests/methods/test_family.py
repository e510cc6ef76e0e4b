"""MoCo, SimSiam and the supervised baseline."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TRAINERS, build, log, run
from torch.testing import assert_close

import moco_ipirm as moco
import simsiam_ipirm as simsiam
import supervised


@pytest.mark.parametrize("tau", [0.01, 0.2])
def test_moco_step_matches_its_formula(tau):
    """The queue is longer than the data set, so it holds older keys of the batch's own images."""
    args, model = build("moco_ipirm", f"--image-size 16 --queue-size 40 --temperature {tau}")
    model.eval().double()
    model.enqueue(torch.randn(30, 32).double(), torch.arange(30) % 12)  # the other ten are still random keys
    x1, x2 = torch.rand(2, 8, 3, 16, 16).double()
    index, sides = torch.randperm(12)[:8], torch.stack([torch.arange(12) % 2, torch.arange(12) == 0], 1).double()
    ours, _, _ = moco.step_loss(model, model, x1, x2, index, sides, args)

    q, k = F.normalize(model(x1)), F.normalize(model.key_net(x2))

    def risk(member, tau):
        theta, losses = torch.ones((), dtype=torch.float64, requires_grad=True), []
        for i in (i for i in range(8) if member(index[i])):
            keys = [key for key, j in zip(model.queue, model.queue_index, strict=True) if j != index[i] and member(j)]
            logits = torch.stack([theta * q[i] @ k[i], *(q[i] @ key for key in keys)]) / tau
            losses.append(-logits.log_softmax(0)[0])
        if len(losses) < 2:
            return None
        loss = torch.stack(losses).mean()
        return loss, torch.autograd.grad(loss, theta, create_graph=True)[0] ** 2

    members = [lambda j, p=p, s=s: j >= 0 and sides[j, p] == s for p in (0, 1) for s in (0, 1)]
    each = [risk(member, tau)[0] + 0.2 * risk(member, 0.5)[1] for member in members if risk(member, tau)]
    theirs = risk(lambda j: True, tau)[0] + torch.stack(each).mean()
    assert_close(ours, theirs)
    weights = list(model.encoder.parameters())
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights))


def test_no_gradient_reaches_the_key_encoder_and_it_follows_slowly():
    args, model = build("moco_ipirm", "--image-size 16")
    x1, x2 = torch.rand(2, 8, 3, 16, 16)
    moco.step_loss(model, model, x1, x2.requires_grad_(), torch.arange(8), torch.zeros(8, 0), args)[0].backward()
    assert x2.grad is None and all(p.grad is None for p in model.key_net.parameters())
    query, key = next(model.encoder.parameters()), next(model.key_net.parameters())
    before = key.clone()
    query.data += 1
    model.update_key_net(0.9)
    assert_close(key, before + 0.1)


@pytest.mark.parametrize("size, batch", [(7, 3), (6, 3), (3, 7), (1, 2), (50, 4)])
def test_the_queue_holds_the_newest_keys(size, batch):
    _, model = build("moco_ipirm", f"--image-size 16 --queue-size {size}")
    keys = F.normalize(torch.randn(5 * batch, 32))
    for index in torch.arange(5 * batch).split(batch):
        model.enqueue(keys[index], index)
    filled = model.queue_index >= 0
    assert sorted(model.queue_index[filled].tolist()) == list(range(5 * batch))[-size:]
    assert_close(model.queue[filled], keys[model.queue_index[filled]])


def test_keys_meet_other_neighbours_in_batchnorm_and_come_back_in_order():
    _, model = build("moco_ipirm", "--image-size 16 --arch cnn --bn-groups 4")
    x = torch.rand(32, 3, 16, 16)
    assert_close(model.eval().keys(x, 32), model(x))
    queries = model.train()(x)
    assert_close(queries[:8], model.head(model.encoder(x[:8])))
    torch.manual_seed(1)
    keys = model.keys(x, 32)
    torch.manual_seed(1)
    part = torch.randperm(32)[:8]
    assert_close(keys[part], model.key_net(x[part]))
    assert not torch.allclose(keys, queries, atol=1e-2)


def test_simsiam_step_matches_its_formula():
    args, model = build("simsiam_ipirm", "--image-size 16 --projection-dim 16")
    model.double()
    x1, x2 = torch.rand(2, 10, 3, 16, 16).double()
    side = (torch.arange(10) < 3).double()
    ours, _, _ = simsiam.step_loss(model, x1, x2, side[:, None], args)
    p1, p2, z1, z2 = map(F.normalize, model(x1, x2))

    def risk(rows):
        theta = torch.ones((), dtype=torch.float64, requires_grad=True)
        loss = sum(((theta * p[rows] - z[rows].detach()) ** 2).sum(1).mean() for p, z in ((p1, z2), (p2, z1))) / 2
        return loss, torch.autograd.grad(loss, theta, create_graph=True)[0] ** 2

    subsets = [loss + 0.2 * penalty for loss, penalty in (risk(side == 0), risk(side == 1))]
    theirs = (risk(side >= 0)[0] + sum(subsets) / 2) / 2
    assert_close(ours, theirs)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights))


def test_no_gradient_reaches_the_stopped_branch():
    p1, p2, z1, z2 = (torch.randn(5, 4, requires_grad=True) for _ in range(4))
    simsiam.errors(p1, p2, z1, z2).sum().backward()
    assert z1.grad is None and z2.grad is None and p1.grad.any() and p2.grad.any()


def test_the_predictor_keeps_its_rate_and_collapse_is_reported(tiny, monkeypatch, capsys, no_pictures):
    assert simsiam.spread(torch.randn(1000, 64)) == pytest.approx(1, abs=0.02)
    assert simsiam.spread(1 + 1e-3 * torch.randn(1000, 64)) < 0.01
    monkeypatch.setattr(simsiam, "spread", lambda z: torch.tensor(0.01))
    run(TRAINERS["simsiam"], "--dataset", tiny, "--epochs 2 --lr 0.1 --partition none --out run")
    assert "collapse" in capsys.readouterr().out
    groups = torch.load("run/checkpoint.pt", weights_only=True)["optimizer"]["param_groups"]
    assert [group["lr"] for group in groups] == pytest.approx([0.05, 0.1])


def test_imagenet_presets_are_as_published():
    published = dict(optimizer="sgd", weight_decay=1e-4, arch="resnet50", image_size=224, crop_area=0.2, blur=0.5)
    theirs = dict(lr=0.03, batch_size=256, epochs=200, queue_size=65536, key_momentum=0.999, temperature=0.2)
    assert (published | theirs).items() <= vars(moco.parse_args(["--dataset", "imagenet"])).items()
    theirs = dict(lr=0.1, predictor_lr=0.1, batch_size=512, epochs=100, projection_dim=2048)
    assert (published | theirs).items() <= vars(simsiam.parse_args(["--dataset", "imagenet"])).items()


def test_mixup_blends_images_and_labels_alike():
    labels, seen = torch.arange(6), []

    def net(x):
        seen.append(x.flatten(1))
        return logits

    logits = torch.randn(6, 6)
    loss = supervised.step_loss(net, torch.eye(6).view(6, 6, 1, 1), labels, supervised.parse_args(["--mixup", "1"]))
    assert not torch.equal(seen[0], torch.eye(6))
    assert_close(loss, F.cross_entropy(logits, seen[0]))  # each image is its own one-hot label


def test_the_supervised_baseline_learns_and_steps_its_rate(tiny, no_pictures):
    assert run("supervised --arch mlp --epochs 10 --batch-size 8 --dataset", tiny, "--out run")["accuracy"] == 1
    assert [row["lr"] for row in log("run")] == pytest.approx([1e-3] * 6 + [1e-4] * 2 + [1e-5] * 2)

"""Several ranks, on gloo."""

import json
import os
from pathlib import Path

import pytest
import rank_worker
import torch
from helpers import (
    ROOT,
    TRAINERS,
    assert_same_training,
    checkpoint,
    finish,
    free_port,
    log,
    on_ranks,
    run,
    save_encoder,
    start,
    write_stl10,
)


def torchrun(*parts):
    return start(f"-m torch.distributed.run --master_addr=127.0.0.1 --master_port={free_port()}", *parts)


def test_ranks_give_the_answer_of_one_process(tiny, monkeypatch):
    """Two nodes of two ranks. Neither 37 images nor batches of 15 divide by 4. The ranks fail on a warning."""
    save_encoder("encoder.pt")
    Path("own.py").write_text(rank_worker.OWN)
    outputs = on_ranks("rank_worker", tiny, nodes=2, each=2)
    assert "Results are in" in outputs[0] and "Results are in" not in "".join(outputs[1:])
    monkeypatch.setenv("IPIRM_CACHE", "another-cache")
    rank_worker.first_steps(tiny, "single")

    single = torch.load("single/gradients0.pt", weights_only=True)
    assert set(single) == {*TRAINERS, "own", "finetune"}
    for rank in range(4):
        for name, gradient in torch.load(f"ranks/gradients{rank}.pt", weights_only=True).items():
            assert (gradient - single[name]).norm() < 2e-3 * gradient.norm(), name
        assert torch.equal(torch.load(f"sides{rank}.pt", weights_only=True), checkpoint("whole")["state"]["sides"])
    for name in TRAINERS:
        assert log(f"ranks/{name}")[0]["loss"] == pytest.approx(log(f"single/{name}")[0]["loss"], rel=1e-4), name
    for name, key in (("tc", "test_elbo"), ("factor", "test_kl")):
        scores = [json.loads(Path(side, name, "results.json").read_text())[key] for side in ("ranks", "single")]
        assert scores[0] == pytest.approx(scores[1], rel=1e-3)
    for name, key in (("knn", "accuracy"), ("labels", "accuracy"), ("finetune", "accuracy"), ("codes", "irs")):
        scores = [json.loads(Path(side, name, "results.json").read_text())[key] for side in ("ranks", "single")]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)

    assert_same_training("whole", "broken")
    run(TRAINERS["moco"], "--dataset", tiny, "--epochs 3 --batch-size 15 --out fewer-ranks --resume")
    assert log("fewer-ranks")[0]["loss"] == log("whole")[0]["loss"] and len(log("fewer-ranks")) == 3


def test_the_headline_command_on_a_small_stl10():
    """Under torchrun itself. A smaller ResNet, smaller test images and two ranks keep it short."""
    write_stl10("data")
    flags = "--dataset stl10 --epochs 1 --partition-start 0 --arch resnet18 --eval-size 24"
    output = finish(torchrun("--nproc_per_node=2", ROOT / "simclr_ipirm.py", flags))
    assert output.count("21 training and 6 held-out images, on 2 rank(s)") == 1
    assert output.count("Warning") == output.count("Warning: resnet18 will train on the CPU") == 1
    (out,) = Path("runs").iterdir()
    assert checkpoint(out)["state"]["sides"].shape == (21, 1)
    assert json.loads((out / "results.json").read_text())["linear_top1"] > 0.5


def test_a_failure_on_one_rank_ends_all(tiny):
    Path("failing.py").write_text(
        "import os, supervised\n"
        "if os.environ['RANK'] == '1':\n"
        "    supervised.step_loss = lambda *_: os._exit(7)\n"
        "supervised.main()\n"
    )
    process = torchrun("--nproc_per_node=2 failing.py --arch mlp --dataset", tiny, "--out run")
    output, _ = process.communicate(timeout=300)
    assert process.returncode and "exitcode  : 7" in output and not os.path.exists("run/checkpoint.pt")

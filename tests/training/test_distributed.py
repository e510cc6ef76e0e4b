"""torchrun on gloo."""

import json
import os
import socket
from pathlib import Path

import pytest
import rank_worker
import torch
from helpers import ROOT, TRAINERS, assert_same_training, checkpoint, finish, log, run, save_encoder, start, write_stl10


def torchrun(*parts, port=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = port or free.getsockname()[1]
    return start(f"-m torch.distributed.run --master_addr=127.0.0.1 --master_port={port}", *parts)


@pytest.mark.parametrize("nodes, each", [(2, 1), (1, 4)])
def test_ranks_give_the_answer_of_one_process(nodes, each, tiny, monkeypatch):
    """37 images in batches of 15 divide by neither 2 nor 4. The workers turn warnings into errors."""
    save_encoder("encoder.pt")
    Path("own.py").write_text(rank_worker.OWN)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--nnodes={nodes} --nproc_per_node={each}"
    launched = [torchrun(flags, f"--node_rank={node} -m rank_worker", tiny, port=port) for node in range(nodes)]
    outputs = [finish(process) for process in launched]
    assert "Results are in" in outputs[0] and "Results are in" not in "".join(outputs[1:])
    monkeypatch.setenv("IPIRM_CACHE", "another-cache")
    rank_worker.first_steps(tiny, "single")

    single = torch.load("single/gradients0.pt", weights_only=True)
    assert set(single) == {*TRAINERS, "own", "finetune"}
    for rank in range(nodes * each):
        for name, gradient in torch.load(f"ranks/gradients{rank}.pt", weights_only=True).items():
            assert (gradient - single[name]).norm() < 2e-3 * gradient.norm(), name
        assert torch.equal(torch.load(f"sides{rank}.pt", weights_only=True), checkpoint("whole")["state"]["sides"])
    for name in TRAINERS:
        assert log(f"ranks/{name}")[0]["loss"] == pytest.approx(log(f"single/{name}")[0]["loss"], rel=1e-4), name
    for name, key in (("knn", "accuracy"), ("labels", "accuracy"), ("finetune", "accuracy"), ("codes", "irs")):
        scores = [json.loads(Path(side, name, "results.json").read_text())[key] for side in ("ranks", "single")]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)

    assert_same_training("whole", "broken")
    run(TRAINERS["moco"], "--dataset", tiny, "--epochs 3 --batch-size 15 --out fewer-ranks --resume")
    assert log("fewer-ranks")[0]["loss"] == log("whole")[0]["loss"] and len(log("fewer-ranks")) == 3


def test_the_headline_command_on_a_small_stl10():
    """ResNet-18 stands in for the preset's ResNet-50, to keep the test short."""
    write_stl10("data")
    flags = "--dataset stl10 --epochs 1 --partition-start 0 --arch resnet18"
    output = finish(torchrun("--nproc_per_node=4", ROOT / "simclr_ipirm.py", flags))
    assert output.count("21 training and 6 held-out images, on 4 rank(s)") == 1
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

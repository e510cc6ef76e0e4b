"""benchmarks/gpu.py, in its small form on the CPU."""

import os
import re
import time
from functools import partial

import pytest
import torch
from helpers import ROOT, TRAINERS
from pretend_graph import Graph, pretend_graphs

import common
import simclr_ipirm
from benchmarks import gpu

SMALL = ["--device", "cpu", "--small"]


@pytest.fixture
def in_this_process(monkeypatch, no_pictures):
    """With no worker to start, no pictures, short probes and no generated code."""
    monkeypatch.setattr(gpu, "in_workers", lambda checks, _: ((name, gpu.attempt(checks[name])) for name in checks))
    fit = common.fit_logistic
    monkeypatch.setattr(common, "fit_logistic", lambda *args, **options: fit(*args, **options | {"steps": 2}))
    with torch.compiler.set_stance(force_backend="eager"):
        yield


def test_the_small_form_runs_every_script(in_this_process, capsys, monkeypatch):
    scripts, run = set(), gpu.run
    monkeypatch.setattr(gpu, "run", lambda command, *rest: scripts.add(command.split()[0]) or run(command, *rest))
    gpu.main(SMALL)
    report = capsys.readouterr().out
    assert scripts == {path.stem for path in ROOT.glob("*.py")} - {"common"}
    assert report.startswith("```text\n") and report.endswith("```\n") and torch.__version__ in report
    assert re.search(r"^(\d+) of \1 checks passed", report, re.MULTILINE)
    assert set(os.listdir()) <= {"cache"}

    def number(pattern):
        return float(re.search(pattern.replace("#", r"([\d,.]+)"), report)[1].replace(",", ""))

    ours, bare = number("training: # images/s"), max(number("# images/s in one pass"), number("# in the preset's"))
    assert number("share of the faster: #%") == pytest.approx(100 * ours / bare, rel=0.1)
    assert number("400 epochs: # hours") == pytest.approx(400 * 105_000 / ours / 3600, rel=0.1)


@pytest.mark.parametrize("fault", [lambda loss: 1.1 * loss, lambda loss: 2 * loss.detach() - loss])
def test_a_wrong_loss_or_gradient_fails_and_later_checks_run(fault, in_this_process, capsys, monkeypatch):
    step_loss = simclr_ipirm.step_loss

    def wrong_in_fp16(*inputs):
        loss, penalty = step_loss(*inputs)
        return fault(loss) if inputs[-1].precision == "fp16" else loss, penalty

    monkeypatch.setattr(simclr_ipirm, "step_loss", wrong_in_fp16)
    with pytest.raises(SystemExit) as stop:
        gpu.main([*SMALL, "step"])
    report = capsys.readouterr().out
    assert stop.value.code == 1 and "2 of 3 checks passed" in report
    assert re.search("FAILED +step in fp16.*Allowed.*\nok +step in bf16", report)
    assert "Traceback" in report and "<project>" in report and str(ROOT) not in report


def test_a_crash_hides_no_later_check():
    outcomes = dict(gpu.in_workers({"crash": partial(os._exit, 7), "later": partial(str, "fine")}, timeout=300))
    assert outcomes == {"crash": (False, "its process died with status 7"), "later": (True, "fine")}


def test_a_check_that_hangs_is_ended():
    outcomes = dict(gpu.in_workers(dict.fromkeys("ab", partial(time.sleep, 600)), timeout=0.05))
    assert outcomes == dict.fromkeys("ab", (False, "no answer in 0.05 s"))


def test_mistakes_end_in_one_line():
    with pytest.raises(SystemExit, match="no check's name holds 'sped'"):
        gpu.main([*SMALL, "sped"])
    with pytest.raises(SystemExit, match="there is no device cuda:99"):
        gpu.main(["--device", "cuda:99"])


def test_the_replay_check_compares_weights_and_reports_speeds(in_this_process, monkeypatch):
    args = gpu.parse_args(SMALL)
    assert {command.split()[0] for command, *_ in gpu.REPLAYS.values()} == {c.split()[0] for c in TRAINERS.values()}
    monkeypatch.setitem(gpu.REPLAYS, "tiny", (f"simclr_ipirm {gpu.EIGHT}", 4, 16))
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(gpu, "train_with_lightly", lambda *_, **__: (None, [9.0, 0.7]))  # of 35 steps
    with pretend_graphs():
        found = gpu.replay("tiny", args)
    assert re.fullmatch(r"equal weights, after 14 unchecked.*\nplain.*\(1.00×\)\nreplayed.*\nlightly: 20.0 ms.*", found)


def test_the_replay_check_fails_on_other_weights_and_if_nothing_is_replayed(in_this_process, monkeypatch):
    args = gpu.parse_args(SMALL)
    monkeypatch.setitem(gpu.REPLAYS, "tiny", ("vaes", 4, 8))
    with pytest.raises(AssertionError, match="took no unchecked replay"):
        gpu.replay("tiny", args)
    monkeypatch.setattr(common.Replay, "_turn_off_if", lambda *_: None)
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    with pretend_graphs(), pytest.raises(AssertionError, match="the weights differ by .* two plain runs' by 0"):
        gpu.replay("tiny", args)


def test_the_replay_check_fails_if_the_replay_is_turned_off_late(in_this_process, monkeypatch):
    """Its first epoch has unchecked replays, and the weights stay equal."""
    args, check = gpu.parse_args(SMALL), common.Replay._check
    monkeypatch.setitem(gpu.REPLAYS, "tiny", ("vaes", 4, 8))

    def failing_later(replay, *step):
        logged = check(replay, *step)
        replay._turn_off_if(replay.unchecked > 0, "a late fault")
        return logged

    monkeypatch.setattr(common.Replay, "_check", failing_later)
    with pretend_graphs(), pytest.raises(AssertionError, match="turned off in epoch 2"):
        gpu.replay("tiny", args)


def test_a_resumed_run_is_timed_after_its_first_epoch(in_this_process, capsys):
    command = gpu.on_random_images("vaes --resume", 4, 8, gpu.parse_args(SMALL))
    with pretend_graphs() as replays:
        assert gpu.timed_run(command).unchecked == 2
    assert len(replays) == 2 and "Resuming after epoch 1" in capsys.readouterr().out

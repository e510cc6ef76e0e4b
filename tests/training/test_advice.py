"""The table that closes a run, and its warnings."""

import importlib
import shlex

import numpy as np
import pytest
from helpers import patterned, run, save_images

import common
from disentangled_io import reports


def test_the_table_has_both_baselines_for_both_probes(capsys, no_pictures):
    labels = np.arange(150) % 3
    images = np.random.default_rng(0).integers(0, 200, (150, 8, 8, 3), np.uint8)
    images[np.arange(150), :, :, labels] += 9  # faint, so that the scores differ
    np.savez("set.npz", images=images, labels=labels)
    results = run("simclr_ipirm --dataset set.npz --partition none --epochs 1 --out run")
    printed = capsys.readouterr().out
    lines = printed[printed.rindex("trained  ") :].splitlines()
    assert "untrained" in printed and "raw pixels" in lines[0]
    pixels = run("simclr_ipirm --dataset set.npz --partition none --epochs 1 --arch pixels --out pixels")
    for key in ("knn_mean_per_class", "linear_mean_per_class"):
        cells = [f"{results[start + key]:.3f}" for start in ("", "untrained_", "pixels_")]
        assert any([word for word in line.split() if word[0].isdigit()][::2] == cells for line in lines)
        assert results[f"pixels_{key}"] == pytest.approx(pixels[key])


def closing(script, flags, before=0.8, after=0.5):
    args = importlib.import_module(script).parse_args(shlex.split(flags))
    results = {}
    for name in ("knn_top1", "knn_mean_per_class"):
        results |= {name: after, f"untrained_{name}": before, f"{name}_ci95": 0.05, f"untrained_{name}_ci95": 0.05}
    return reports.closing_table(results, common.load_data(args), args)


@pytest.fixture
def faces():
    for label in range(2):
        save_images(f"my faces/{label}", patterned([label] * 10, seed=label))
    return "--dataset 'my faces' --limit 15"


def test_a_run_is_worse_only_beyond_the_interval_and_after_some_steps(faces):
    assert "worse" in closing("simclr_ipirm", faces, after=0.72)
    assert "worse" not in closing("simclr_ipirm", faces, after=0.74)
    assert "worse" not in closing("simclr_ipirm", f"{faces} --epochs 4")


@pytest.mark.parametrize("epochs, warned", [(1, False), (25, True)])
def test_no_collapse_is_announced_after_four_steps(epochs, warned, capsys, no_pictures):
    np.savez("flat.npz", images=np.full((32, 8, 8, 3), 7, np.uint8))
    run("simclr_ipirm --dataset flat.npz --arch mlp --partition none --batch-size 8 --eval-every 0 --epochs", epochs)
    assert ("nearly constant" in capsys.readouterr().out) == warned


def test_the_log_gives_the_time_remaining(tiny, capsys, no_pictures, monkeypatch):
    clock, save = [0.0], common.Run.save_checkpoint

    def now():
        clock[0] += 1e-6
        return clock[0]

    def slow_save(self):
        clock[0] += 120
        save(self)

    monkeypatch.setattr("time.perf_counter", now)
    monkeypatch.setattr(common.Run, "save_checkpoint", slow_save)
    run("supervised --arch mlp --epochs 4 --dataset", tiny)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert lines[1].endswith("remaining 02:00")  # two epochs have taken 120 s, and two are left
    assert "remaining" not in lines[3]


def test_help_shows_a_presets_own_defaults(capsys):
    with pytest.raises(SystemExit):
        run("simclr_ipirm --dataset stl10 --help")
    text = " ".join(capsys.readouterr().out.split())
    for flag, value in (("--eval-size", 96), ("--image-size", 32), ("--arch", "resnet50")):
        assert (
            text[text.index(f"{flag} {flag[2:].upper().replace('-', '_')}") :]
            .split("(default: ")[1]
            .startswith(f"{value})")
        )

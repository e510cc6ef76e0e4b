"""The study of coloured MNIST: its measure of slant, and its record."""

import json

import pytest
import torch

from benchmarks import cmnist


def test_slant_is_the_shear_of_a_stroke():
    ink, rows = torch.zeros(3, 8, 24), torch.arange(8)
    for image, shear in zip(ink, (0, 1, -2), strict=True):
        image[rows, 8 - shear * rows] = 255  # row 0 is the top
    assert cmnist.slant(ink).tolist() == pytest.approx([0, 1, -2], abs=1e-5)


def test_a_partition_by_digit_does_not_count_as_one_by_slant():
    digits, leans = torch.arange(200) // 20, torch.arange(200) % 2 == 1
    slants = digits + 0.5 * leans  # higher digits lean more
    assert cmnist.slant_agreement(slants, digits, digits >= 5) == 0.5
    assert cmnist.slant_agreement(slants, digits, leans) == cmnist.slant_agreement(slants, digits, ~leans) == 1


def test_a_recorded_run_is_not_repeated_on_another_machine(monkeypatch, capsys):
    monkeypatch.setattr(cmnist, "trials", lambda: [cmnist.Trial("even", "IP-IRM", 0)])
    monkeypatch.setitem(cmnist.COLOURS, "even", "--dataset cdigits --limit 100 --epochs 1 --partition-start 0")
    scores = dict.fromkeys([*cmnist.COLUMNS.values(), *cmnist.MOVED_BY_FAST], 0.25)
    run = cmnist.Lab.run
    scored = {"score": [scores, scores]}  # the metrics have tests of their own
    monkeypatch.setattr(cmnist.Lab, "run", lambda lab, arms: scored if "score" in arms else run(lab, arms))

    cmnist.main("--out here --record record.jsonl".split())
    first = capsys.readouterr().out
    with open("record.jsonl", encoding="utf-8") as record:
        (line,) = map(json.loads, record)
    assert line["commit"] == cmnist.labs.commit() and 0.5 <= line["partitions"][0]["slant"] <= 1

    cmnist.main("--out elsewhere --record record.jsonl".split())
    second = capsys.readouterr().out
    assert "running" not in second and "| IP-IRM (1) | 0.250 |" in second and first.endswith(second)

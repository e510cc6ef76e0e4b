"""The study of pretrained encoders, with a small encoder of ours in their place."""

from argparse import Namespace

from helpers import save_encoder

from benchmarks import flowers
from benchmarks.lab import PROBES, Lab


def test_a_frozen_encoder_gets_both_probes(tiny, tmp_path):
    source = save_encoder(tmp_path / "encoder")
    scores = flowers.probe_frozen(Lab(Namespace(folder=str(tiny))), str(source), 16)
    assert [scores[key] for key in PROBES.values()] == [1, 1]  # each class has a colour of its own

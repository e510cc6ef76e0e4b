"""The studies of IP-IRM on CIFAR, with made-up scores or images."""

from unittest import mock

import pytest
from helpers import patterned, save_images

import simclr_ipirm
from benchmarks import cifar, cifar100, photos, searches


def test_each_method_is_tuned_on_validation_images_and_simclr_gets_the_time_of_ipirm(capsys):
    ran = []

    def run(arms, dataset, out, seeds=range(3)):
        results = {}
        for arm, command in arms.items():
            args = simclr_ipirm.parse_args([*command.split()[1:], "--dataset", "cdigits"])
            ran.extend((args.validation, seed) for seed in seeds)
            best = 0.3 if args.partition == "none" else 0.1
            score = 1 - abs(args.temperature - best) if args.validation else args.temperature
            seconds = args.epochs * (1.55 if args.partition == "learned" else 1)
            scores = dict.fromkeys(cifar.PROBES.values(), score)
            results[arm] = [scores | {"seconds": seconds, "out": arm} for _ in seeds]
        return results

    with mock.patch.object(cifar, "run", run), mock.patch.object(cifar, "draw_ends") as draw:
        cifar.main(["controls"])

    table = capsys.readouterr().out.partition("test images")[2]
    assert "| SimCLR, tuned to τ = 0.3 | 0.300" in table and "| IP-IRM, tuned to τ = 0.1 | 0.100" in table
    assert "| random partitions, τ = 0.1 | 0.100" in table
    assert "| SimCLR, tuned, for 16 epochs | 0.300 ± 0.000 | 0.300 ± 0.000 | 16.000" in table
    assert {seed for validation, seed in ran if validation}.isdisjoint(range(3))
    assert {str(row[2]) for row in draw.call_args.args[1]} == {"IP-IRM, tuned to τ = 0.1"}


@pytest.mark.parametrize("study, flags", [(cifar, []), (photos, []), (cifar, ["--cifar10", "cifar10"])])
def test_cifar10_is_a_folder_and_not_the_named_data_set(study, flags):
    assert simclr_ipirm.parse_args(["--dataset", study.parse_args(flags).cifar10]).arch == "quicknet"


def test_the_controls_on_cifar100_run_at_a_tiny_size(no_pictures, monkeypatch, capsys):
    for part, label in [(part, label) for part in ("train", "test") for label in range(2)]:
        save_images(f"data/cifar100/{part}/{label}", patterned([label] * 4, 16, seed=label + len(part)))
    monkeypatch.setitem(searches.SEARCHES, "authors", mock.Mock(wraps=searches.authors))
    with mock.patch.object(simclr_ipirm, "train", wraps=simclr_ipirm.train) as train:
        cifar100.main("controls --small --precision fp32".split())
    ran = [(args.partition, args.lambda1, args.temperature) for (args, _), _ in train.call_args_list]
    assert len(ran) == 7 and {("random", 0.2, 0.5), ("learned", 0, 0.5), ("none", 0.2, 0.2)} < set(ran)
    assert searches.SEARCHES["authors"].call_count == 1
    assert capsys.readouterr().out.count("\n| ") == 2 + 7 + 1

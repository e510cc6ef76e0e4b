"""The study of IP-IRM on CIFAR-10, with made-up scores in place of its runs."""

from unittest import mock

import simclr_ipirm
from benchmarks import cifar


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

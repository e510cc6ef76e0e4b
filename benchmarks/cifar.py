"""Does IP-IRM help on photos? Ten epochs of the default recipe on all of CIFAR-10, with four searches.

  python -m benchmarks.cifar --cifar10 cifar10/            both studies
  python -m benchmarks.cifar --cifar10 cifar10/ controls   SimCLR and IP-IRM, and what else could explain a gain

The runs are made and timed as in benchmarks/photos.py. Finished runs are kept, and several copies may share the work.
"""

import argparse
import math
from pathlib import Path

import common
from benchmarks import lab as labs
from benchmarks.flowers import draw_ends
from benchmarks.lab import PROBES, show
from benchmarks.photos import TIMED, mean, run

EPOCHS = 10
PLAIN, IPIRM, RANDOM = "--partition none", "--partition-every 2", "--partition-every 2 --partition random"
TEMPERATURES = 0.1, 0.2, 0.3


def simclr(partition: str, temperature: float, epochs: int = EPOCHS) -> str:
    return f"simclr_ipirm --epochs {epochs} {partition} --temperature {temperature}"


def tune(partition: str, args: argparse.Namespace) -> float:
    """The τ with the best linear accuracy on validation images, for a seed that no test run has."""
    arms = {str(tau): f"{simclr(partition, tau)} --validation" for tau in TEMPERATURES}
    results = run(arms, args.cifar10, args.out, seeds=[100])
    show(f"Validation: {partition}, for each τ", results, PROBES)
    return max(TEMPERATURES, key=lambda tau: mean(results[str(tau)]))


def controls(args: argparse.Namespace) -> None:
    plain_tau, ipirm_tau = tune(PLAIN, args), tune(IPIRM, args)
    arms = {
        "SimCLR, τ = 0.5": simclr(PLAIN, 0.5),
        "IP-IRM, τ = 0.5": simclr(IPIRM, 0.5),
        f"SimCLR, tuned to τ = {plain_tau}": simclr(PLAIN, plain_tau),
        f"IP-IRM, tuned to τ = {ipirm_tau}": simclr(IPIRM, ipirm_tau),
        f"random partitions, τ = {ipirm_tau}": simclr(RANDOM, ipirm_tau),
    }
    results = run(arms, args.cifar10, args.out)

    _, _, plain, ipirm, _ = results.values()
    epochs = math.ceil(EPOCHS * mean(ipirm, "seconds") / mean(plain, "seconds"))
    longer = {f"SimCLR, tuned, for {epochs} epochs": simclr(PLAIN, plain_tau, epochs)}
    show("CIFAR-10, test images", results | run(longer, args.cifar10, args.out), TIMED)

    rows = [(f"partition {number}", Path(args.cifar10), Path(ipirm[0]["out"]), number) for number in (1, 2, 3, 4)]
    draw_ends(Path(args.out, "cifar_partitions.png"), rows, count=8)


def family(args: argparse.Namespace) -> None:
    """Each with its script's defaults."""
    methods = {"DCL": "simclr_ipirm --loss dcl", "HCL": "simclr_ipirm --loss hcl"}
    methods |= {"MoCo": "moco_ipirm", "SimSiam": "simsiam_ipirm"}
    arms: dict[str, str] = {}
    for name, command in methods.items():
        arms[name] = f"{command} --epochs {EPOCHS} {PLAIN}"
        arms[f"{name} + IP-IRM"] = f"{command} --epochs {EPOCHS} {IPIRM}"
    show("CIFAR-10, test images", run(arms, args.cifar10, args.out, seeds=range(2)), TIMED)


STUDIES = {"controls": controls, "family": family}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = labs.make_parser(__doc__, STUDIES, "runs/photos")
    parser.add_argument("--cifar10", type=labs.as_folder, default="cifar10", help="has train/CLASS/ and test/CLASS/")
    return labs.parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    args = parse_args(argv)
    for name in args.studies:
        STUDIES[name](args)


if __name__ == "__main__":
    main()

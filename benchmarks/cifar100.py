"""Does IP-IRM help a ResNet-18 on CIFAR-100? A study of docs/results.md, which needs a GPU.

  python -m benchmarks.cifar100              all runs; stop it at any time, and it resumes
  python -m benchmarks.cifar100 controls     seven runs of 60 epochs
  python -m benchmarks.cifar100 --small      a tiny network on 64 images, to try it on a CPU; its scores mean nothing

The recipe is the authors', but with ResNet-18, one pass for both views, and a search every 25 epochs.
"""

import argparse

import common
from benchmarks import lab as labs
from benchmarks.lab import Lab

BASE = "simclr_ipirm --dataset cifar100 --bn-groups 1 --no-separate-views"
AUTHORS = "--arch resnet18 --compile --partition-every 25 --eval-every 20"
COOLER = "--temperature 0.2 --knn-temperature 0.5"
PHOTO_VIEWS = "--crop-area 0.2 --blur 0 --partition-every 30 --temperature 0.2 --knn-temperature 0.1"
SMALL = "--arch cnn --limit 64 --batch-size 32 --epochs 3"
PROBES = {"kNN": "knn_top1", "linear": "linear_top1"}


def compare(lab: Lab, title: str, arms: dict[str, str]) -> None:
    commands = {}
    for name, flags in arms.items():
        if lab.args.small:
            flags = f"{flags.replace(' --compile', '')} {SMALL}"
        commands[name] = [f"{BASE} {flags}".strip()]
    results = lab.run(commands)
    first, *_ = results.values()
    results["the first row's encoder, untrained"] = [{key: first[0][f"untrained_{key}"] for key in PROBES.values()}]
    labs.show(f"Test: {title}", results, PROBES)


def controls(lab: Lab) -> None:
    """What else could explain a gain?"""
    arms = {
        "SimCLR": "--partition none",
        "IP-IRM": "",
        "IP-IRM with our rewrite of the authors' search": "--partition-start 0 --search authors",
        "IP-IRM with random partitions": "--partition random",
        "IP-IRM without the penalty": "--lambda1 0",
        "SimCLR at τ = 0.2": f"--partition none {COOLER}",
        "IP-IRM at τ = 0.2": COOLER,
    }
    compare(lab, "60 epochs, seed 1", {name: f"{AUTHORS} --epochs 60 --seed 1 {own}" for name, own in arms.items()})


def longer(lab: Lab) -> None:
    flags = f"{AUTHORS} --epochs 200"
    compare(lab, "200 epochs, seed 0", {"SimCLR": f"{flags} --partition none", "IP-IRM": flags})


def recipe(lab: Lab) -> None:
    """IP-IRM with Muon, and with the views and τ of our recipe for photos."""
    arms = {
        "ResNet-18, 60 epochs": f"--arch resnet18 --compile {PHOTO_VIEWS} --optimizer muon --epochs 60 --eval-every 20 "
        "--seed 1",
        "quicknet_large, 40 epochs": f"--arch quicknet_large {PHOTO_VIEWS} --epochs 40",
    }
    compare(lab, "the recipe for photos", arms)


STUDIES = {study.__name__: study for study in (controls, longer, recipe)}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = labs.make_parser(__doc__, STUDIES, out="runs/cifar100")
    parser.add_argument("--small", action="store_true", help="a tiny network, on few images, for three epochs")
    parser.set_defaults(precision="bf16")
    return labs.parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    labs.run_studies(STUDIES, parse_args(argv))


if __name__ == "__main__":
    main()

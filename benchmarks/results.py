"""The studies of docs/results.md. Stop it at any time: finished runs are kept, and others resume.

  python -m benchmarks.results                      all studies
  python -m benchmarks.results family discont       some of them

Several copies may run at once and share the work. Each study prints its tables as Markdown.
"""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import common
import simclr_ipirm
from benchmarks.lab import PROBES, Lab, make_parser, run_studies, seeded, show

DIGITS = "--dataset cmnist --image-size 14 --limit 10000 --epochs 20 --batch-size 256"
_ONE_STILL_EPOCH = "simclr_ipirm --partition none --epochs 1 --lr 1e-12"  # it sets BatchNorm's statistics alone
_FLOORS = {"untrained encoder": _ONE_STILL_EPOCH, "raw pixels": f"{_ONE_STILL_EPOCH} --arch pixels"}


def against_controls(lab: Lab, base: str, few_shot: str, options: Sequence[str], tuning: int, fresh: int) -> None:
    """Choose each method's flags among `options` by linear accuracy on validation images, then test on fresh seeds."""
    methods = {"SimCLR": "simclr_ipirm --partition none", "IP-IRM": "simclr_ipirm --partition-every 5"}
    arms = {f"{name}, τ = 0.5": f"{command} --temperature 0.5" for name, command in methods.items()}
    for name, command in methods.items():
        candidates = {flags: f"{command} {flags}" for flags in options}
        tried = lab.run(seeded(candidates, f"{base} --validation", range(tuning)))
        show(f"Validation: {name}; {base}; {tuning} seed(s)", tried, PROBES)
        best = max(options, key=lambda flags: np.mean([run["linear_top1"] for run in tried[flags]]))
        arms[f"{name}, tuned: {best}"] = candidates[best]
    arms["the same with random partitions"] = f"{candidates[best]} --partition random"

    commands = seeded(arms | _FLOORS, base, range(100, 100 + fresh))
    results = lab.run(commands)
    for arm, runs in results.items():
        scored = [f"eval_transfer {lab.checkpoint(c)} {few_shot} --protocol fewshot" for c in commands[arm]]
        for run, episodes in zip(runs, lab.run({arm: scored})[arm], strict=True):
            run["fewshot"] = episodes["accuracy"]
    show(f"Test: {base}; {fresh} fresh seeds", results, PROBES | {"5-shot": "fewshot"})


OPTIONS = tuple(f"--temperature {temperature}" for temperature in (0.1, 0.2, 0.3, 0.5))


def digits(lab: Lab) -> None:
    against_controls(lab, DIGITS, "--dataset cmnist --limit 1000", OPTIONS, tuning=1, fresh=3)


def biased_digits(lab: Lab) -> None:
    base = f"{DIGITS} --grey 0.2 --colour-bias 0.9 --test-colour-bias 0.1"
    against_controls(lab, base, "--dataset cmnist --limit 1000", OPTIONS, tuning=1, fresh=3)


def cifar(lab: Lab) -> None:
    base = f"{lab.dataset('cifar10')} --arch convnet --image-size 16 --limit 10000 --epochs 12 --precision bf16"
    against_controls(lab, base, f"{lab.dataset('cifar10')} --limit 1000", OPTIONS[:2], tuning=1, fresh=3)


def searches(lab: Lab) -> None:
    """What does each of our departures from the authors' search change? One search, after two epochs."""
    flags = {"ours": "", "one θ on all logits": "--search scalar", "plain mean of the subsets": "--search plain"}
    flags |= {"the authors' settings": "--search authors", "random": "--partition random"}
    arms = {name: f"simclr_ipirm --partition-every 20 {own}" for name, own in flags.items()}
    results = lab.run(seeded(arms, f"{DIGITS} --validation", range(3)))
    for run in (run for runs in results.values() for run in runs):
        (found,) = run["partitions"]
        run |= {"colour": found["agreement"]["colour"], "larger": max(found["share"], 1 - found["share"])}
    show(f"Validation: {DIGITS}; 3 seeds", results, {"colour agreement": "colour", "larger subset": "larger"})


def family(lab: Lab) -> None:
    methods = {"MoCo": "moco_ipirm", "SimSiam": "simsiam_ipirm", "DCL": "simclr_ipirm --loss dcl"}
    methods |= {"HCL": "simclr_ipirm --loss hcl", "i-Mix": "simclr_ipirm --mixup 1"}
    arms: dict[str, str] = {}
    for name, command in methods.items():
        arms |= {name: f"{command} --partition none", f"{name} + IP-IRM": f"{command} --partition-every 5"}
    show(
        f"Test: {DIGITS}; 4 seeds",
        lab.run(seeded(arms | {"supervised": "supervised"} | _FLOORS, DIGITS, range(4))),
        PROBES,
    )


def show_swaps(lab: Lab, base: str, commands: dict[str, list[str]]) -> None:
    results = lab.run(commands)
    for arm, run in ((arm, run) for arm, runs in results.items() for run in runs):
        moves = [*run["transfer"].values()]  # MIX has no colour chunk, so it gets the one that moves colour most
        run |= max(moves, key=lambda scores: scores["colour_moved"]) if arm == "MIX" else moves[0]
        run["mean"] = np.mean([value for chunk, value in run["informativeness"].items() if chunk != "unspecified"])
        run["error"] = 100 * run["reconstruction_error"]
    columns = {"colour moved": "colour_moved", "outline kept": "outline_kept", "informativeness": "mean"}
    show(f"Test: {base}", results, columns | {"100 × reconstruction error": "error"})


def discont(lab: Lab) -> None:
    """The paper's recipe at its full length and half its width, at which a run takes a core under three hours."""
    base = f"{lab.dataset('sprites')} --preset sprites --width 32"
    show_swaps(lab, base, seeded({"DisCont": "discont", "DisCont + swap": "discont --lambda-swap 1"}, base, [0]))


def short_swaps(lab: Lab) -> None:
    base = f"{lab.dataset('sprites')} --preset sprites --width 16"
    short = "discont --lr 2e-3 --epochs 20"
    arms = {"DisCont": short, "DisCont + hue + swap": f"{short} --chunks grey+hue flip+rotate+crop --lambda-swap 1"}
    mix = "mix --lr 3e-4 --batch-size 16 --epochs 5 --precision fp32"  # on a CPU, its GroupNorm is slower in bf16
    show_swaps(lab, base, seeded(arms, base, [0]) | seeded({"MIX": mix}, base, range(3)))


def _encoders(lab: Lab, dataset: str, size: int) -> dict[str, str]:
    """The flags for pretrained ResNet-18, an untrained one, and raw pixels."""
    start = f"{_ONE_STILL_EPOCH} {dataset} --limit 256 --batch-size 16"
    floors = {
        "untrained ResNet-18": f"{start} --arch resnet18 --image-size 96",
        "raw pixels": f"{start} --arch pixels --image-size 16",
    }
    lab.run({name: [command] for name, command in floors.items()})
    return {
        "ResNet-18": f"--checkpoint hf:timm/resnet18.a1_in1k --image-size {size}",
        "untrained ResNet-18": f"{lab.checkpoint(floors['untrained ResNet-18'])} --image-size {size}",
        "raw pixels": lab.checkpoint(floors["raw pixels"]),
    }


def transfer(lab: Lab) -> None:
    rows, photos = {}, lab.dataset("photos")
    encoders = {"ResNet-50": "--checkpoint hf:timm/resnet50.a1_in1k --image-size 160", **_encoders(lab, photos, 160)}
    for name, flags in encoders.items():
        start = f"eval_transfer {flags} {photos} --protocol"
        found = lab.run({protocol: [f"{start} {protocol}"] for protocol in ("knn", "linear", "fewshot", "ifsl")})
        rows[name] = [{protocol: run["accuracy"] for protocol, (run,) in found.items()}]
    show(photos, rows, {protocol: protocol for protocol in found})


def contexts(lab: Lab) -> None:
    """nico_ood.py on CIFAR-10's photos, in ten made contexts: each maps the colours in its own way."""
    tree, rng = Path(lab.args.out) / "cifar10-contexts", np.random.default_rng(0)
    data = common.load_data(simclr_ipirm.parse_args(["--dataset", lab.args.cifar10, "--data-dir", lab.args.data_dir]))
    for context in range(10):
        matrix, offset = np.eye(3)[rng.permutation(3)] * rng.uniform(0.3, 1, 3), rng.uniform(0, 100, 3)
        for label, name in enumerate(data.classes):
            (folder := tree / name / f"context {context}").mkdir(parents=True, exist_ok=True)
            for row in data.train.rows[data.train.factors["class"] == label][60 * context :][:60]:
                pixels = (data.train.store[row] @ matrix + offset).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / f"{row}.png")
    start = f"nico_ood --dataset {shlex.quote(str(tree))} --test-seen 10 --test-unseen 20"
    results = lab.run(
        {name: [f"{start} {flags}"] for name, flags in _encoders(lab, lab.dataset("cifar10"), 64).items()}
    )
    for (run,) in results.values():
        run["linear_accuracy"] = run["linear"]["accuracy"]
    columns = {"overall": "accuracy", "seen": "seen_accuracy", "zero-shot": "zero_shot_accuracy"}
    show(start, results, columns | {"linear classifier": "linear_accuracy"})


COMPARISONS = digits, biased_digits, cifar, searches, family
STUDIES: dict[str, Callable[[Lab], None]] = {
    study.__name__: study for study in (*COMPARISONS, discont, short_swaps, transfer, contexts)
}


def main() -> None:
    parser = make_parser(__doc__, STUDIES, out="runs/results")
    for name in ("cifar10", "sprites"):
        parser.add_argument(f"--{name}", default=name, help="a folder or .npz to use in its place")
    parser.add_argument("--photos", default="flowers102", help="the photos of the transfer study")
    run_studies(parser, STUDIES)


if __name__ == "__main__":
    main()

"""The studies of docs/results.md. Stop it at any time: finished runs are kept, and others resume.

  python -m benchmarks.results                      all studies
  python -m benchmarks.results family discont       some of them

Several copies may run at once and share the work. Each study prints its tables as Markdown.
"""

import argparse
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import common
import simclr_ipirm
from benchmarks.lab import Lab, seeded, show

PROBES = {"kNN": "knn_top1", "linear": "linear_top1"}
DIGITS = "--dataset cmnist --image-size 14 --limit 10000 --epochs 20 --batch-size 256"


def disentanglement(lab: Lab, base: str, metrics: str) -> dict[str, list[str]]:
    """Train the paper's seven methods on four seeds, and show their scores. Returns the commands that scored them."""
    vaes = dict(vae="VAE", beta="β-VAE", anneal="AnnealVAE", tc="β-TCVAE", factor="FactorVAE")
    arms = {name: f"vaes --model {model}" for model, name in vaes.items()}
    arms["AnnealVAE"] += " --gamma 3"  # at 100, it hardly learns in a run this short
    arms |= {"SimCLR": "simclr_ipirm --partition none", "IP-IRM": "simclr_ipirm --partition-every 3"}
    commands = seeded(arms, base, range(4))
    lab.run(commands)
    scored = {arm: [f"eval_disentangle {lab.checkpoint(c)} {metrics}" for c in commands[arm]] for arm in arms}
    columns = dict(DCI="dci_informativeness", IRS="irs", MOD="modularity", EXP="explicitness", LR="lr", GBT="gbt")
    columns |= {"Average": "average", "DCI dis.": "dci_disentanglement", "MIG": "mig"}
    show(f"{base}; eval_disentangle {metrics}; seeds 0-3", lab.run(scored), columns)
    return scored


def digit_factors(lab: Lab) -> None:
    scored = disentanglement(lab, "--dataset cmnist --epochs 20 --batch-size 256", "--jobs 1")
    pairs = lab.run({arm: [first, f"{first} --fast"] for arm, (first, *_) in scored.items()})
    keys = ("dci_disentanglement", "dci_completeness", "gbt", "lr", "sap", "beta_vae", "factor_vae", "average")
    moves = [{key: fast[key] - exact[key] for key in keys} for exact, fast in pairs.values()]
    show("What --fast adds, over the seven methods at seed 0", {"change": moves}, {key: key for key in keys})


def sprite_factors(lab: Lab) -> None:
    base = f"{lab.dataset('dsprites')} --preset dsprites --image-size 32 --epochs 8 --batch-size 64"
    disentanglement(lab, base, "--train-size 1000 --test-size 2500 --jobs 1")  # the paper's sizes for Shapes3D


def against_controls(lab: Lab, base: str, few_shot: str, options: Sequence[str], tuning: int, fresh: int) -> None:
    """Choose SimCLR's τ and IP-IRM's settings by linear accuracy on validation images, then test on fresh seeds."""
    plain = {f"SimCLR, τ={t}": f"simclr_ipirm --partition none --temperature {t}" for t in (0.1, 0.2, 0.3, 0.5, 1.0)}
    ours = {f"IP-IRM {flags}".strip(): f"simclr_ipirm --partition-every 5 {flags}".strip() for flags in ("", *options)}
    tried = lab.run(seeded(plain | ours, f"{base} --validation", range(tuning)))
    show(f"Validation: {base}; {tuning} seed(s)", tried, PROBES)
    tuned, best = (max(arms, key=lambda arm: np.mean([r["linear_top1"] for r in tried[arm]])) for arms in (plain, ours))
    arms = {"SimCLR, τ=0.5": plain["SimCLR, τ=0.5"], "IP-IRM": ours["IP-IRM"], f"Tuned: {tuned}": plain[tuned]}
    arms |= {f"Tuned: {best}": ours[best], "The same with random partitions": f"{ours[best]} --partition random"}
    commands = seeded(arms, base, range(100, 100 + fresh))
    results = lab.run(commands)
    for protocol in ("fewshot", "ifsl"):
        for arm, runs in results.items():
            scored = [f"eval_transfer {lab.checkpoint(c)} {few_shot} --protocol {protocol}" for c in commands[arm]]
            for run, episodes in zip(runs, lab.run({arm: scored})[arm], strict=True):
                run[protocol] = episodes["accuracy"]
    show(f"Test: {base}; {fresh} fresh seeds", results, PROBES | {"5-shot": "fewshot", "5-shot IFSL": "ifsl"})


OPTIONS = ("--lambda1 0", "--lambda1 1", "--temperature 0.2", "--temperature 1.0", "--partition-every 20")


def digits(lab: Lab) -> None:
    options = (*OPTIONS, "--partition-start 10 --partition-every 2")
    against_controls(lab, DIGITS, "--dataset cmnist --limit 1000", options, tuning=2, fresh=4)


def biased_digits(lab: Lab) -> None:
    base = f"{DIGITS} --grey 0.2 --colour-bias 0.9 --test-colour-bias 0.1"
    against_controls(lab, base, "--dataset cmnist --limit 1000", OPTIONS, tuning=2, fresh=4)


def cifar(lab: Lab) -> None:
    base = f"{lab.dataset('cifar10')} --preset cifar10 --arch convnet --image-size 16 --crop-area 0.2 --blur 0"
    few_shot, options = f"{lab.dataset('cifar10')} --limit 1000", ("--lambda1 0", "--temperature 0.2")
    against_controls(lab, f"{base} --limit 10000 --epochs 12", few_shot, options, tuning=1, fresh=3)


def levers(lab: Lab) -> None:
    """Does the gap to SimCLR open under other conditions?"""
    conditions = {"as above": ("", 5), "60 epochs": ("--epochs 60", 15), "batch 2,048": ("--batch-size 2048", 5)}
    conditions["CNN of Table C.4"] = ("--arch cnn --image-size 16", 5)
    arms = {}
    for name, (flags, every) in conditions.items():
        arms[f"{name}: SimCLR"] = f"simclr_ipirm {flags} --partition none"
        arms[f"{name}: IP-IRM"] = f"simclr_ipirm {flags} --partition-every {every}"
        arms[f"{name}: SimCLR, τ=0.3"] = f"simclr_ipirm {flags} --partition none --temperature 0.3"
    show(f"Validation: {DIGITS}; 3 seeds", lab.run(seeded(arms, f"{DIGITS} --validation", range(3))), PROBES)


def searches(lab: Lab) -> None:
    """What does each of our departures from the authors' search change? One search, after two epochs."""
    flags = {"ours": "", "one θ on all logits": "--search scalar", "plain mean of the subsets": "--search plain"}
    flags |= {"the authors' settings": "--search authors", "random": "--partition random"}
    arms = {name: f"simclr_ipirm --partition-every 20 {own}" for name, own in flags.items()}
    results = lab.run(seeded(arms, f"{DIGITS} --validation", range(3)))
    for run in (run for runs in results.values() for run in runs):
        (found,) = run["partitions"]
        run |= {"colour": found["agreement"]["colour"], "larger": max(found["share"], 1 - found["share"])}
    show(f"Validation: {DIGITS}; 3 seeds", results, {"colour agreement": "colour", "larger subset": "larger"} | PROBES)


def large_batch(lab: Lab) -> None:
    options = ("--lambda1 0", "--lambda1 1", "--temperature 0.1", "--temperature 0.2", "--temperature 0.3")
    against_controls(lab, f"{DIGITS} --batch-size 2048", "--dataset cmnist --limit 1000", options, tuning=2, fresh=4)


def family(lab: Lab) -> None:
    methods = {"MoCo": "moco_ipirm", "SimSiam": "simsiam_ipirm", "DCL": "simclr_ipirm --loss dcl"}
    methods |= {"HCL": "simclr_ipirm --loss hcl", "i-Mix": "simclr_ipirm --mixup 1"}
    arms: dict[str, str] = {}
    for name, command in methods.items():
        arms |= {name: f"{command} --partition none", f"{name} + IP-IRM": f"{command} --partition-every 5"}
    show(f"Test: {DIGITS}; 4 seeds", lab.run(seeded(arms | {"supervised": "supervised"}, DIGITS, range(4))), PROBES)


def discont(lab: Lab) -> None:
    hue = "--chunks grey+hue flip+rotate+crop"
    for name, epochs in (("sprites", 20), ("cars3d", 12)):
        arms = {"DisCont + swap": f"discont {hue} --lambda-swap 1 --lr 2e-3", "DisCont": "discont --lr 2e-3"}
        arms |= {"DisCont + hue": f"discont {hue} --lr 2e-3"} if name == "sprites" else {}
        base = f"{lab.dataset(name)} --preset {name} --width 16 --epochs {epochs}"
        arms["MIX"] = "mix --lr 3e-4 --precision fp32"  # on a CPU, its GroupNorm is slower in bf16
        if name == "sprites":  # there, the wider discriminator wins outright
            arms["MIX, small"] = f"{arms['MIX']} --width 8 --epochs 10"
        results = lab.run(seeded(arms, base, [0]))
        for arm, (run,) in results.items():  # MIX has no colour chunk, so it gets the one that moves colour most
            moves = [*run["transfer"].values()]
            run |= max(moves, key=lambda scores: scores["colour_moved"]) if "MIX" in arm else moves[0]
            run["mean"] = np.mean([value for chunk, value in run["informativeness"].items() if chunk != "unspecified"])
            run["error"] = 100 * run["reconstruction_error"]
        columns = {"colour moved": "colour_moved", "outline kept": "outline_kept", "informativeness": "mean"}
        show(f"Test: {base}; seed 0", results, columns | {"100 × reconstruction error": "error"})


def transfer(lab: Lab) -> None:
    photos, small = (
        f"{lab.dataset('photos')} --image-size 160",
        f"{lab.dataset('cifar10')} --image-size 64 --limit 2000",
    )
    for name, data in (("photos", photos), ("CIFAR-10", small)):
        rows = {}
        for model in ("resnet18", "resnet50"):
            start = f"eval_transfer --checkpoint hf:timm/{model}.a1_in1k {data} --protocol"
            found = lab.run({protocol: [f"{start} {protocol}"] for protocol in ("knn", "linear", "fewshot", "ifsl")})
            rows[model] = [{protocol: run["accuracy"] for protocol, (run,) in found.items()}]
        show(f"{name}: {data}", rows, {protocol: protocol for protocol in found})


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
    flags = "--checkpoint hf:timm/resnet18.a1_in1k --image-size 64 --test-seen 10 --test-unseen 20"
    (run,) = lab.run({"": [f"nico_ood --dataset {shlex.quote(str(tree))} {flags}"]})[""]
    columns = {"overall": "accuracy", "seen": "seen_accuracy", "zero-shot": "zero_shot_accuracy"}
    show(flags, {"mapping + 10-NN": [run], "linear classifier": [run["linear"]]}, columns)


COMPARISONS = digits, biased_digits, cifar, levers, large_batch, searches, family
STUDIES: dict[str, Callable[[Lab], None]] = {
    study.__name__: study for study in (*COMPARISONS, digit_factors, sprite_factors, discont, transfer, contexts)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=common.Parser.Formatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--out", default="runs/results", help="where the runs are kept")
    parser.add_argument("--data-dir", default=common.default_data_dir(), help="where named data sets are kept")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help="of the trainers")
    for name in ("cifar10", "dsprites", "sprites", "cars3d"):
        parser.add_argument(f"--{name}", default=name, help="a folder or .npz to use in its place")
    parser.add_argument("--photos", default="flowers102", help="the photos of the transfer study")
    args = parser.parse_args()
    if unknown := [name for name in args.studies if name not in STUDIES]:
        parser.error(f"there is no study {unknown[0]!r}; choose from {', '.join(STUDIES)}")
    for name in args.studies or STUDIES:
        STUDIES[name](Lab(args))


if __name__ == "__main__":
    main()

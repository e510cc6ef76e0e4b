"""The studies of docs/results.md. Stop it at any time: finished runs are kept, and others resume.

  python -m benchmarks.results                      all studies
  python -m benchmarks.results dsprites cars        some of them

Several copies may run at once and share the work. Each study prints its tables as Markdown.
"""

import argparse
from collections.abc import Callable

import numpy as np
from scipy.stats import spearmanr

import common
from benchmarks.lab import PROBES, Lab, baselines, make_parser, parse, run_studies, seeded, show

# ---- IP-IRM on digits ------------------------------------------------------------------------------------------------

DIGITS = "--dataset cmnist --image-size 14 --limit 10000 --epochs 20 --batch-size 256"


def defaults(lab: Lab) -> None:
    """The two demos, with and without their subsets."""
    for name in ("simclr_ipirm", "kway_ipirm"):
        results = lab.run(seeded({"as it is": name, "no subsets": f"{name} --partition none"}, "", range(3)))
        show(f"Test: {name}", results | baselines(results["as it is"]), PROBES)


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


# ---- The VAEs, and UDR -----------------------------------------------------------------------------------------------

METRICS = {"MIG": "mig", "DCI": "dci_disentanglement", "informativeness": "dci_informativeness", "UDR": "udr"}


def dsprites(lab: Lab) -> None:
    """Do the VAEs disentangle, and does UDR, which sees no factors, rank their seeds as the metrics do?"""
    base = f"{lab.dataset('dsprites')} --preset dsprites"
    vae = "vaes --epochs 15 --batch-size 64 --lr 1e-3"
    arms = seeded({"β-VAE": f"{vae} --model beta", "β-TCVAE": f"{vae} --model tc"}, base, range(5))
    arms |= seeded({"IP-IRM": "simclr_ipirm --epochs 8 --batch-size 256 --partition-every 2"}, base, range(3))
    lab.run(arms)

    evaluations = {}
    for name, commands in arms.items():
        checkpoints = " ".join(lab.checkpoint(command).removeprefix("--checkpoint ") for command in commands)
        evaluations[name] = [f"eval_disentangle --checkpoint {checkpoints} --train-size 4000 --test-size 2000"]
    evaluations["IP-IRM"][0] += " --baselines untrained"
    results = {name: found["runs"] for name, (found,) in lab.run(evaluations).items()}
    results["IP-IRM"], results["its encoder, untrained"] = results["IP-IRM"][:3], results["IP-IRM"][3:]

    show(f"Test: {base}", results, METRICS)
    for name in ("β-VAE", "β-TCVAE"):
        show(name, {f"seed {run['seed']}": [run] for run in results[name]}, METRICS)
        for metric in ("MIG", "DCI"):
            pairs = [(run["udr"], run[METRICS[metric]]) for run in results[name]]
            print(f"Spearman's correlation of UDR with {metric}: {spearmanr(pairs).statistic:.2f}")


# ---- DisCont and MIX -------------------------------------------------------------------------------------------------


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


def cars(lab: Lab) -> None:
    """The paper's recipe at a quarter of its width, and for 100 of its 250 epochs."""
    base = f"{lab.dataset('cars3d')} --preset cars3d --width 16 --epochs 100"
    show_swaps(lab, base, seeded({"DisCont": "discont", "DisCont + swap": "discont --lambda-swap 1"}, base, [0]))


STUDIES: dict[str, Callable[[Lab], None]] = {
    study.__name__: study for study in (defaults, searches, dsprites, discont, short_swaps, cars)
}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = make_parser(__doc__, STUDIES, out="runs/results")
    for name in ("dsprites", "sprites", "cars3d"):
        parser.add_argument(f"--{name}", default=name, help="a folder or .npz to use in its place")
    return parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    run_studies(STUDIES, parse_args(argv))


if __name__ == "__main__":
    main()

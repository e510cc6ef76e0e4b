"""The studies of docs/results.md. Stop it at any time: finished runs are kept, and others resume.

  python -m benchmarks.results                             all studies
  python -m benchmarks.results dsprites cars               some of them
  python -m benchmarks.results dsprites --steps 300000     disentanglement_lib's length, for a GPU

Several copies may run at once and share the work. Each study prints its tables as Markdown.
"""

import argparse
import shlex
from collections.abc import Callable

import numpy as np

import common
import vaes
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


# ---- The VAEs, beside published figures ------------------------------------------------------------------------------

METRICS = {"MIG": "mig", "DCI": "dci_disentanglement", "FactorVAE score": "factor_vae", "UDR": "udr"}
NATS = {"reconstruction": "test_reconstruction", "KL": "test_kl", "ELBO": "test_elbo"}


def compare_vaes(lab: Lab, name: str, arms: dict[str, str], steps: int) -> None:
    """Three seeds of each arm, at batch 64, for the whole epochs that come nearest to `steps`, or to --steps."""
    base = f"{lab.dataset(name)} --preset {name} --batch-size 64"
    data = vaes.load_data(vaes.parse_args([*shlex.split(base), "--data-dir", lab.args.data_dir]))
    epochs = max(1, round((lab.args.steps or steps) * 64 / len(data.train)))
    commands = seeded(arms, f"{base} --epochs {epochs}", range(3))
    show(f"Test, in nats per image: {base} --epochs {epochs}", lab.run(commands), NATS)

    evaluations = {}
    for arm, own in commands.items():
        evaluations[arm] = [f"eval_disentangle {' '.join(map(lab.checkpoint, own))}"]
    evaluations[arm][0] += " --baselines untrained"
    results = {arm: found["runs"] for arm, (found,) in lab.run(evaluations).items()}
    results[arm], results["the encoder, untrained"] = results[arm][:3], results[arm][3:]
    show(f"Test: {base} --epochs {epochs}", results, METRICS)
    for arm in arms:
        show(arm, {f"seed {run['seed']}": [run] for run in results[arm]}, METRICS)


def cars_vaes(lab: Lab) -> None:
    """The script's own β, γ and learning rates. Nothing was tuned."""
    compare_vaes(lab, "cars3d", {"β-TCVAE": "vaes --model tc", "FactorVAE": "vaes --model factor"}, 15_000)


def dsprites(lab: Lab) -> None:
    """On validation images, β = 10 had the best MIG, and β = 4 the best of those that use over three dimensions.

    That search tried β from 3 to 10 and five settings of AnnealVAE, in a loop of its own that this does not repeat.
    """
    arms = {f"β-TCVAE, β = {beta}": f"vaes --model tc --beta {beta} --lr 1e-3" for beta in (10, 4)}
    compare_vaes(lab, "dsprites", arms, 45_000)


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


SHORT = {  # each takes about 1,250 steps on Sprites. On a CPU, MIX's GroupNorm is slower in bf16.
    "DisCont": "discont --lr 2e-3 --epochs 20",
    "MIX": "mix --lr 3e-4 --batch-size 16 --epochs 5 --precision fp32",
}


def figure_2(lab: Lab) -> None:
    """The informativeness of DisCont and MIX, both at a quarter of the paper's width and for equally many steps."""
    for name in ("sprites", "cars3d"):
        base = f"{lab.dataset(name)} --preset {name} --width 16"
        show_swaps(lab, base, seeded(SHORT, base, range(3)))


def short_swaps(lab: Lab) -> None:
    base = f"{lab.dataset('sprites')} --preset sprites --width 16"
    hue = f"{SHORT['DisCont']} --chunks grey+hue flip+rotate+crop --lambda-swap 1"
    show_swaps(lab, base, seeded({"DisCont + hue + swap": hue}, base, [0]))


def cars(lab: Lab) -> None:
    """The paper's recipe at a quarter of its width, and for 100 of its 250 epochs."""
    base = f"{lab.dataset('cars3d')} --preset cars3d --width 16 --epochs 100"
    show_swaps(lab, base, seeded({"DisCont": "discont", "DisCont + swap": "discont --lambda-swap 1"}, base, [0]))


STUDIES: dict[str, Callable[[Lab], None]] = {
    study.__name__: study for study in (defaults, searches, cars_vaes, dsprites, discont, short_swaps, cars, figure_2)
}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    parser = make_parser(__doc__, STUDIES, out="runs/results")
    for name in ("dsprites", "sprites", "cars3d"):
        parser.add_argument(f"--{name}", default=name, help="a folder or .npz to use in its place")
    parser.add_argument("--steps", type=common.COUNT, help="of each VAE in cars_vaes and dsprites (default: their own)")
    return parse(parser, STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    run_studies(STUDIES, parse_args(argv))


if __name__ == "__main__":
    main()

"""Do subsets help when colour gives the digit away in training, and not in the test? A study of docs/shortcuts.md.

  python -m benchmarks.spurious        stop it at any time, and it resumes

Every encoder gets two linear probes: that of eval_transfer.py, and one in which each pair of a digit and a colour has
the same weight. No setting was tuned.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import common
from benchmarks import lab as labs
from benchmarks.lab import Lab, Result

DATA = "--dataset cmnist --colour-bias 0.95 --test-colour-bias 0.5 --limit 10000"
TRAINING = "--epochs 40 --batch-size 256 --partition-every 10"
SEEDS = range(3)
ARMS = {
    "SimCLR": "simclr_ipirm --partition none",
    "IP-IRM": "simclr_ipirm",
    "random partitions": "simclr_ipirm --partition random",
    "the true colours": "simclr_ipirm --partition-by colour",
    "untrained encoder": "simclr_ipirm --partition none --epochs 1 --lr 1e-12",
}
COLUMNS = {"mean": "accuracy", "worst group": "worst_group_accuracy"}
COLUMNS |= {"weighted: mean": "weighted", "weighted: worst group": "weighted_worst"}


def weighted_probe(embeddings: Path) -> Result:
    with np.load(embeddings) as saved:
        x, y, splits = saved["features"], saved["labels"], saved["splits"]
        pairs = np.array([f"{label} {colour}" for label, colour in zip(y, saved["factor_colour"], strict=True)])
    train, test = splits == "train", splits == "test"
    weights = compute_sample_weight("balanced", pairs[train])
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(x[train], y[train], logisticregression__sample_weight=weights)
    right = probe.predict(x[test]) == y[test]
    return {"weighted": right.mean(), "weighted_worst": min(right[pairs[test] == p].mean() for p in set(pairs[test]))}


def colours(lab: Lab) -> None:
    arms = labs.seeded(ARMS, f"{DATA} {TRAINING}", SEEDS)
    lab.run(arms)
    results: dict[str, list[Result]] = {name: [] for name in arms}
    for name, commands in arms.items():
        for seed, command in zip(SEEDS, commands, strict=True):
            flags = f"{lab.checkpoint(command)} {DATA} --seed {seed}"  # the seed gives --limit the run's own images
            scores, _ = lab.run({name: [f"eval_transfer {flags} --subgroups colour", f"embed {flags}"]})[name]
            results[name].append(scores | weighted_probe(lab.folder(f"embed {flags}") / "embeddings.npz"))
    labs.show(f"Test: {DATA} {TRAINING}", results, COLUMNS)


STUDIES = {"colours": colours}


def parse_args(argv: common.Argv = None) -> argparse.Namespace:
    return labs.parse(labs.make_parser(__doc__, STUDIES, out="runs/spurious"), STUDIES, argv)


def main(argv: common.Argv = None) -> None:
    labs.run_studies(STUDIES, parse_args(argv))


if __name__ == "__main__":
    main()

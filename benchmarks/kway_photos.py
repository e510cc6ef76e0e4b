"""K-way IP-IRM against a tuned SimCLR on CIFAR-10, as it is and with a planted shortcut.

The shortcut is that of benchmarks.randbits, whose small version this is with photos for digits: 12,000 training images,
SimCLR's colour augmentation, and views of 15 px. SimCLR's τ is chosen on validation images, for each column.

  python -m benchmarks.kway_photos
"""

from dataclasses import replace
from pathlib import Path

import torch

import common
from benchmarks import randbits
from benchmarks.randbits import Images, Setting
from common import Args

SIDE = 15
COLUMNS = {"as it is": 0, "with 8 random bits": 8}
TEMPERATURES = {  # by method and bits; k-way IP-IRM keeps the script's default and RandBits' choice
    ("simclr", 0): (0.1, 0.2, 0.5),
    ("simclr", 8): (0.02, 0.05),
    ("kway", 0): (0.1,),
    ("kway", 8): (0.05,),
}


def load_photos(setting: Setting, validation: bool, args: Args) -> tuple[Images, Images]:
    """uint8 training images, and the images to score on as the encoder takes them."""
    parser = common.Parser("kway_photos", None)
    parser.add_data_flags()
    flags = ["--dataset", args.dataset, "--data-dir", args.data_dir, "--limit", "12000"]
    data = common.load_data(parser.parse([*flags, "--validation"] if validation else flags))
    assert data.test and data.label
    generator = torch.Generator().manual_seed(setting.seed)

    def with_bits(split: common.Split, label: str) -> Images:
        bits = torch.randint(2, (len(split), setting.bits), generator=generator).float()
        return Images(split.images(), bits, torch.tensor(split.factors[label]))

    train, test = with_bits(data.train, data.label), with_bits(data.test, data.label)
    return train, test._replace(images=common.plain_view(test.images, SIDE))


def results(setting: Setting, validation: bool, args: Args) -> randbits.Runs:
    def run() -> randbits.Result:
        view = common.Augment(SIDE, crop_area=0.2)
        return randbits.train_and_score(setting, *load_photos(setting, validation, args), view, args)

    folder = Path(args.out) / f"{Path(args.dataset).name}-{args.precision}-{'validation' if validation else 'test'}"
    return randbits.kept(setting, folder, run, args)


def tuned(setting: Setting, args: Args) -> Setting:
    """`setting` with the τ that does best on validation images."""
    taus = TEMPERATURES[setting.method, setting.bits]
    if len(taus) == 1:
        return replace(setting, temperature=taus[0])
    scores = {tau: randbits.mean(results(replace(setting, temperature=tau), True, args), "fitted") for tau in taus}
    found = ", ".join(f"{score:.3f} at τ = {tau}" for tau, score in scores.items())
    print(f"validation, {setting.method} with {setting.bits} bits: {found}", flush=True)
    return replace(setting, temperature=max(scores, key=scores.__getitem__))


@common.command
def main(argv: common.Argv = None) -> None:
    parser = randbits.make_parser(__doc__, "runs/kway_photos", seeds=3)
    parser.add_argument("--dataset", default="cifar10", help="or a folder of ten classes")
    args = parser.parse_args(argv)
    rows = {
        "raw pixels": Setting("pixels"),
        "untrained encoder": Setting("untrained"),
        "SimCLR, tuned": Setting("simclr"),
        "k-way IP-IRM": randbits.KWAY,
    }
    lines = []
    for name, method in rows.items():
        line = [name]
        for bits in COLUMNS.values():
            setting = replace(method, bits=bits, small=True)
            setting = setting if setting.method in ("pixels", "untrained") else tuned(setting, args)
            runs = [run for seed in range(args.seeds) for run in results(replace(setting, seed=seed), False, args)]
            line += [randbits.summary(runs), randbits.summary(runs, "fitted")]
        lines.append(line)
    randbits.show([title for column in COLUMNS for title in (column, "fitted probe")], lines)


if __name__ == "__main__":
    main()

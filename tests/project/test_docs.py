"""The manual works: its commands parse, its code runs, and its names and links lead somewhere."""

import importlib
import re
import shlex
import subprocess
import sys
import warnings
from functools import partial, reduce
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import ROOT, TRAINERS, patterned, run, save_encoder, save_images
from PIL import Image, ImageOps
from sklearn.base import clone
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import common
import kway_ipirm
import simclr_ipirm
from benchmarks import spurious, timing

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def test_the_commands_parse(monkeypatch):
    monkeypatch.setattr("disentangled_io.runs.inherited_defaults", lambda _: {})  # it would open each --init
    text = "\n".join(re.sub(r"\\+\n *", "", read(page)) for page in [*PAGES, *ROOT.glob("*.py")])
    commands = re.findall(r"(?:python|torchrun[^\n`|]*?) (\w+)\.py((?: [^\s`|#]+)*)", text)
    commands += re.findall(r"\| `(\w+)\.py( [^`]+)` \|", read(ROOT / "docs/papers.md"))
    assert len(commands) > 30
    for name, flags in commands:
        assert importlib.import_module(name).parse_args(shlex.split(flags.removesuffix(" --help"))).script == name


def test_the_benchmarks_commands_parse():
    text = "\n".join(re.sub(r"\\+\n *", "", read(page)) for page in [*PAGES, *ROOT.glob("benchmarks/*.py")])
    commands = set(re.findall(r"-m benchmarks\.([a-z]\w+)((?: [^\s`|#]+)*)", text))
    assert {name for name, _ in commands} > {"gpu", "peer", "speed", "cifar100", "spurious", "flowers"}
    for name, flags in commands:
        module, flags = importlib.import_module(f"benchmarks.{name}"), shlex.split(flags.removesuffix('"""'))
        if name == "gpu":
            args = module.parse_args([*flags, "--device", "cpu"])
            assert module.choose_checks(common.with_flags(args, device="cuda"))
        elif name in ("speed", "memory", "reading"):
            assert timing.choose(None, module.BENCHMARKS, flags)
        elif name == "peer":
            assert simclr_ipirm.parse_args(flags).arch == "resnet18"
        else:
            assert module.parse_args(flags) if hasattr(module, "parse_args") else not flags


# ---- Code blocks -----------------------------------------------------------------------------------------------------
# Each function makes what a block takes for granted, runs it, and checks what it left. A new block needs a new one.


def training(execute, tiny):
    for label, name in enumerate(("red", "green")):
        save_images(f"photos/{name}", patterned([label] * 10, 8, seed=label))
    plt.switch_backend("agg")
    names = execute()
    assert [len(axes.images) for axes in names["axes"]] == [1, 1]
    plt.close(names["figure"])
    trained = names["trained"]
    assert names["images"].shape == (16, 3, 8, 8) and 0 < names["side"].sum() < 16
    assert names["scores"]["accuracy"] == trained.results["knn_mean_per_class"]
    assert names["projections"].shape == (16, 128)
    assert_close(names["features"], trained.model.encoder(names["images"] / 255), atol=1e-4, rtol=1e-4)


def first_fit(execute, tiny):
    for label in range(2):
        save_images(f"photos/{label}", patterned([label] * 5, 8))
    names = execute(images=torch.rand(2, 3, 8, 8))
    assert names["features"].shape == (2, 512) and names["trained"].sides.shape[1] > 0
    assert names["scores"]["accuracy"] == names["trained"].results["linear_mean_per_class"]


def vicreg(execute, tiny):
    """The answer runs after two epochs of its own loss on coloured digits, and equals a literal VICReg."""
    digits = torch.tensor(load_digits().data[:500], dtype=torch.float32) / 16
    red = torch.rand(500) < 0.5
    data = torch.cat([digits * red[:, None], digits * ~red[:, None]], 1)
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32))

    def answer(count):
        z1, z2 = model(data[:count]), model(data[:count])
        return execute(all_z1=z1, all_z2=z2, z1=z1, z2=z2, sides=torch.zeros(count, 0), index=torch.arange(count))

    risks, optimizer = answer(10)["vicreg_risks"], torch.optim.Adam(model.parameters())
    for index in torch.cat([torch.randperm(500), torch.randperm(500)]).split(100):
        optimizer.zero_grad()
        simclr_ipirm.ipirm_loss(model(data[index]), model(data[index]), torch.zeros(100, 0), risks, 0.2)[0].backward()
        optimizer.step()
    names = answer(500)
    assert len((names["side"] == red).unique()) == 1 and names["loss"].requires_grad

    z1, z2, theta = names["z1"].detach(), names["z2"].detach(), torch.ones((), requires_grad=True)
    literal = 25 * nn.functional.mse_loss(theta * z1[red], z2[red])
    for z in (z1[red], z2[red]):
        literal += 25 / 2 * (1 - (z.var(0, correction=0) + 1e-4).sqrt()).relu().mean()
        literal += torch.cov(z.T, correction=0).fill_diagonal_(0).square().sum() / 32
    loss, penalty = risks(z1, z2, red[:, None].float())
    assert_close(loss[0], literal / 25)
    assert_close(penalty[0], torch.autograd.grad(literal / 25, theta)[0].square())


def own_loop(execute, tiny):
    cluster, index = torch.arange(40) % 2, torch.arange(10)
    all_z = torch.eye(4)[cluster] + 0.1 * torch.randn(2, 40, 4)
    z1, z2 = all_z[:, index].requires_grad_()
    names = execute(torch=torch, all_z1=all_z[0], all_z2=all_z[1], sides=torch.zeros(40, 0), z1=z1, z2=z2, index=index)
    assert names["sides"].shape == (40, 1) and len((names["sides"][:, 0] == cluster).unique()) == 1
    assert names["loss"].requires_grad and names["loss"] > names["penalty"] > 0


def own_codes(execute, tiny):
    factors = np.stack([np.arange(200) % 3, np.arange(200) % 2], 1)
    images = torch.tensor(patterned(factors[:, 0])).permute(0, 3, 1, 2) / 255
    names = execute(images=images, factors=factors)
    assert names["codes"].shape == (200, 10) and names["scores"]["dci_informativeness"] > 0.6


def export(execute, tiny):
    run("simclr_ipirm --epochs 1 --out runs/mine --dataset", tiny)
    with warnings.catch_warnings(record=True, action="always") as caught:
        encoder = execute(torch=torch, common=common)["encoder"]
    assert not [each for each in caught if each.category is UserWarning]
    photo = Image.fromarray(patterned([0], 6)[0]).resize((90, 60), Image.Resampling.BICUBIC)
    photo.save("photo.png")
    (resize,) = re.findall(r"`(ImageOps.*?)`", read(ROOT / "docs/api.md"))
    resized = np.asarray(eval(resize, dict(ImageOps=ImageOps, photo=photo, size=16)), float)
    assert np.abs(resized - common.read_image("photo.png", 16)).max() <= 2
    assert encoder.spec.arch == "quicknet"
    torch.save([(x, encoder(x)) for x in torch.rand(6, 3, 16, 16).split([1, 5])], "expected.pt")
    (line,) = re.findall(r"`(torch.export.load.*?)`", read(ROOT / "docs/api.md"))
    program = f"""import sys, torch
sys.modules.update(common=None, disentangled_io=None)
for images, features in torch.load("expected.pt", weights_only=True):
    torch.testing.assert_close({line}, features)"""
    subprocess.run([sys.executable, "-I", "-c", program], check=True)


def swapping(execute, tiny):
    run(TRAINERS["discont"], "--epochs 1 --out runs/sprites --dataset", tiny)
    run("vaes --arch mlp --image-size 32 --epochs 1 --out runs/tc --dataset", tiny)
    names = execute(x=torch.rand(2, 3, 32, 32))
    assert names["grid"].shape == (10, 9, 3, 32, 32)
    assert names["images"].shape == (2, 3, 32, 32) and torch.equal(names["chunks"][0, 0], names["chunks"][1, 0])


def weighted_probe(execute, tiny):
    """Red gives the class away in training, and a faint stripe always does."""
    labels, train = np.arange(600) % 2, np.arange(600) < 400
    colour = np.where(train & (np.arange(600) % 20 > 1), labels, np.where(train, 1 - labels, np.arange(600) // 2 % 2))
    images = patterned(colour, 8)
    images[labels == 1, :2, :, 2] += 30
    np.savez("set.npz", images=images, labels=labels, colour=colour, split=np.where(train, "train", "test"))
    run("embed --out runs/features --dataset set.npz --checkpoint", save_encoder("encoder.pt", "pixels", 8))
    names = execute()
    names["saved"].close()
    accuracy = names["probe"].score(names["x"][400:], labels[400:])
    plain = clone(names["probe"]).fit(names["x"][:400], labels[:400]).score(names["x"][400:], labels[400:])
    assert plain < accuracy == spurious.weighted_probe(Path("runs/features/embeddings.npz"))["weighted"]


def kway_loop(execute, tiny):
    model, views = nn.Linear(8, 8), torch.randn(500, 8) + 0.1 * torch.randn(2, 500, 8)
    z1, z2 = model(views)
    given = dict(all_z1=z1, all_z2=z2, model=model, dataset=TensorDataset(*views), DataLoader=DataLoader)
    names = execute(**vars(kway_ipirm) | given)
    assert names["subset"].shape == (500,) and names["x1"].shape == (250, 8)
    assert torch.autograd.grad(names["loss"], model.weight)[0].any()


CHECKS = {  # for each page, in the order of its blocks
    "README.md": [first_fit],
    "api.md": [training, own_codes, own_loop, export],
    "autoencoders.md": [swapping],
    "walkthrough.md": [vicreg],
    "shortcuts.md": [weighted_probe, kway_loop],
}
BLOCKS = {page.name: re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE) for page in MANUAL}


def execute(code, /, **names):
    exec(compile(code, "a block of the manual", "exec"), names)
    return names


def test_every_python_block_has_a_check():
    counts = {page: len(blocks) for page, blocks in BLOCKS.items() if blocks}
    assert counts == {page: len(checks) for page, checks in CHECKS.items()}


@pytest.mark.parametrize("page, number", [(page, number) for page in CHECKS for number in range(len(CHECKS[page]))])
def test_a_python_block_runs(page, number, tiny, no_pictures):
    CHECKS[page][number](partial(execute, BLOCKS[page][number]), tiny)


def test_the_example_of_a_network_and_an_augmentation():
    for label in range(2):
        save_images(f"photos/{label}", patterned([label] * 6, 24)[:, :16])
    arch, views = (f"{ROOT}/examples/my_network.py:{name}" for name in ("mobilenet", "views"))
    flags = "--image-size 64 --epochs 1 --arch", Path(arch), "--augment", Path(views)
    assert "untrained_knn_top1" in run("simclr_ipirm --dataset photos --out runs/mine", *flags)
    assert common.load_encoder("runs/mine", arch=arch)(torch.rand(2, 3, 64, 64)).shape == (2, 576)


# ---- Names -----------------------------------------------------------------------------------------------------------


def columns(page):
    """(heading, cell) for every cell of the page's tables."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        headings, _, *rows = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
        )
        for row in rows:
            yield from zip(headings, row, strict=True)


def names_in(cell):
    return re.findall(r"`([A-Za-z_][\w.]*)(?:\([^`]*\))?`", cell)


def exists(module, name):
    return reduce(lambda value, part: getattr(value, part, None), name.split("."), importlib.import_module(module))


def test_the_functions_in_a_column_that_is_headed_by_a_script_exist():
    cells = [(heading[:-3], cell) for page in MANUAL for heading, cell in columns(page) if heading.endswith(".py")]
    named = [(script, name) for script, cell in cells for name in names_in(cell)]
    assert len(named) > 60 and [pair for pair in named if not exists(*pair)] == []


def test_the_api_page_has_the_fields_of_what_fit_returns():
    assert set(re.findall(r"`trained\.(\w+)", read(ROOT / "docs/api.md"))) == set(common.Trained.__dataclass_fields__)


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("*.py"), *ROOT.glob("[bde]*/*.py"), *ROOT.glob("examples/*.sbatch")]
    pages = {page for file in files for page in re.findall(r"docs/\w+\.\w+", read(file))}
    assert len(pages) > 5 and [page for page in pages if not (ROOT / page).exists()] == []


def test_a_name_that_is_written_with_its_module_exists():
    modules = "|".join(path.stem for path in ROOT.glob("*.py"))
    upgrade_steps = [cell for heading, cell in columns(ROOT / "CHANGELOG.md") if heading == "Upgrade step"]
    text = "\n".join([*map(read, MANUAL), *upgrade_steps])
    named = set(re.findall(rf"(?<![\w/.-])({modules})\.(?!(?:py|md|jsonl?|png|jpg|pt)\b)(\w+)", text))
    assert ("common", "load_encoder") in named and [pair for pair in named if not exists(*pair)] == []


# ---- Links -----------------------------------------------------------------------------------------------------------


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_and_their_anchors_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 50 and broken == []

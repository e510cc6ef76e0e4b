"""--labels: tables as people really save them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, pixels, refused, run, save_encoder, save_images

SITES = ["Zürich", "Malmö", "Oslo"]
HEADER = ["file", "label", "site", "age"]
ROWS = [[f"{i:03d}.png", ("dark", "light")[i % 2], SITES[i % 3], f"{20.5 + 1.7 * i:.1f}"] for i in range(12)]


@pytest.fixture(autouse=True)
def images(isolated):
    save_images("set", patterned(np.arange(12) % 2, 4))


def text(rows=ROWS, header=HEADER, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in [header, *rows])


def column(c, change):
    return [[change(cell) if i == c else cell for i, cell in enumerate(row)] for row in ROWS]


def read(content, *flags):
    """Each file's class, site and age, as names."""
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    data, found = load("set", "--labels labels.csv", *flags), {}
    for split in data.splits.values():
        for i, name in enumerate(split.names()):
            cells = {factor: values[i] for factor, values in split.factors.items()}
            found[name] = [(data.values[f][v] if v >= 0 else None) if f in data.values else v for f, v in cells.items()]
    return data, found


CLEAN = {file: [label, site, float(age)] for file, label, site, age in ROWS}
VARIANTS = {
    "clean": text(),
    "tabs": text(delimiter="\t"),
    "semicolons and decimal commas": text(column(3, lambda cell: cell.replace(".", ",")), delimiter=";"),
    "quoted decimal commas": text(column(3, lambda cell: f'"{cell.replace(".", ",")}"')),
    "byte-order mark and Windows line ends": "\ufeff" + text(end="\r\n"),
    "old Mac line ends": text(end="\r"),
    "spaces": text(delimiter=" , "),
    "empty rows and columns": "\n,,,\n" + text(end=",,\n\n"),
    "a title": "Labels, second version\n\n" + text(),
    "a padded title": "Labels;;;\n" + text(delimiter=";"),
    "capital header": text(header=[name.upper() for name in HEADER]),
    "no name for the first column": text(header=["", *HEADER[1:]]),
    "capital file names": text(column(0, str.upper)),
    "no suffix": text(column(0, lambda cell: cell[:3])),
    "a Windows folder": text(column(0, lambda cell: f"C:\\study\\set\\{cell}")),
    "the files last": text([[*row[1:], row[0]] for row in ROWS], [*HEADER[1:], "file"]),
    "decomposed accents": text().replace("ü", "u\u0308", 1),
    "another order": text(ROWS[::-1]),
    "pandas' index": text([[str(7 * i), *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "pandas' index twice": text([["1", str(i), *row] for i, row in enumerate(ROWS)], ["", "Unnamed: 0", *HEADER]),
    "the class last": text([[row[0], *row[2:], row[1]] for row in ROWS], ["file", "site", "age", "Class"]),
    "a fence round pandas' index": "```\n" + text([["0", *row] for row in ROWS], ["", *HEADER]) + "```",
    "Excel's hint": "sep=;\n" + text(delimiter=";"),
    "a row twice": text(ROWS + ROWS[:1]),
    "a first row with no file": text([["gone", "dark", "Bergen", "1"], *ROWS]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_gives_the_clean_result(variant):
    data, found = read(VARIANTS[variant])
    assert found == CLEAN and list(data.train.factors) == ["class", "site", "age"] and "age" not in data.values
    assert (pixels(data.test).mean((1, 2)).argmax(1) == data.test.factors["class"]).all() and len(data.test) == 2


@pytest.mark.parametrize(
    "content, cause",
    [
        (text().encode("cp1252"), "Save it as CSV UTF-8"),
        (text().encode("utf-16"), "Save it as CSV UTF-8"),
        ("", "no row of labels.csv has the name of an image"),
        (text(delimiter="|"), "commas, semicolons or tabs"),
        (text(ROWS[1:], ROWS[0]), "no header above line 1"),
        ("a,b,c,d\n" + text(), "lines 1 and 2 of labels.csv both look like its header"),
        (text(header=["file", "label", "age", "Age"]), "two columns one name"),
        (text(column(3, lambda cell: cell.replace(".", ","))), "line 2 of labels.csv has a cell under no heading"),
        (text(column(3, lambda cell: cell.replace(".", ",") + "00"), delimiter=";"), "decimals or thousands"),
        (text().replace("22.2", "old"), "holds numbers, but also 'old'"),
        (text().replace("dark", "DARK", 1), "'DARK' and 'dark' may be one label or two"),
        (text().replace("dark", "dark.", 1), "'dark' and 'dark.' may be one label or two"),
        (text().replace("dark", "ｄａｒｋ", 1), "'dark' and 'ｄａｒｋ' may be one label or two"),
        (text().replace("Oslo", "?", 1), "'?' may be a value or may mean unknown"),
        (text([*ROWS, ["000", "light", "Oslo", "1"]]), "lines 2 and 14 of labels.csv disagree about 000.png"),
        (text().replace("Oslo", '"Oslo', 1), "Close its quotes"),
        (text([[row[0], row[3]] for row in ROWS], ["file", "label"]), "continuous"),
        (text([[row[0], f"m{row[0]}"] for row in ROWS], ["file", "mask"]), "holds file names"),
        (text(column(3, lambda cell: cell + "00"), delimiter=";"), "decimals or thousands"),
        (text(column(1, lambda cell: "7.123E+17")), "has been rounded"),
        (text([[*row, "fold 1"] for row in ROWS], [*HEADER, "split"]), "'split' of labels.csv has the split 'fold 1'"),
    ],
)
def test_an_unclear_table_is_refused_by_its_cause(content, cause):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in refused("eval_disentangle --dataset set --labels labels.csv --checkpoint", save_encoder("e.pt"))


def test_what_is_left_over_is_counted_and_named(capsys):
    _, found = read(text([*ROWS[2:], ROWS[2], ["gone.png", "dark", "", ""]]))
    said = capsys.readouterr().out
    assert "1 row(s) of labels.csv name no file, and are left out: gone.png" in said
    assert "1 row(s) of labels.csv are duplicates, and count once: 002.png" in said
    assert "2 file(s) have no row in labels.csv: 000.png, 001.png" in said
    assert found["000.png"][:2] == [None, None] and np.isnan(found["000.png"][2])


def test_an_empty_cell_is_unknown_and_a_split_column_gives_the_split():
    splits = ["Train"] * 8 + ["valid", "test", "TEST", "test"]
    rows = [[row[0], split, *row[1:]] for row, split in zip(ROWS, splits, strict=True)]
    rows[0][2] = rows[1][3] = rows[2][4] = rows[11][2] = ""
    data, found = read(text(rows, ["file", "Split", *HEADER[1:]]))
    assert (len(data.train), len(data.labelled), len(data.labelled.complete(["class", "site", "age"]))) == (8, 7, 5)
    assert data.val.names() == ["008.png"] and data.test.names() == ["009.png", "010.png"]
    assert found["000.png"] == [None, "Zürich", 20.5] and found["001.png"] == ["light", None, 22.2]
    assert run("simclr_ipirm --dataset set --labels labels.csv --label Site --arch mlp --epochs 3 --out run")[
        "partitions"
    ][0]["agreement"].keys() == {"class", "site", "age"}


def test_the_table_replaces_class_folders_and_keeps_split_folders():
    for seed, folder in enumerate(("train/x", "train/y", "val")):
        save_images(f"tree/{folder}", patterned([0, 1], 4, seed))
    names = [f"{folder}/00{i}" for folder in ("x", "train/y", "val") for i in (0, 1)]
    Path("labels.csv").write_text(text([[name, "ab"[int(name[-1])]] for name in names], ["file", "label"]))
    data = load("tree", "--labels labels.csv")
    assert data.classes == ["a", "b"] and data.train.factors["class"].tolist() == [0, 1, 0, 1]
    assert data.test.names() == ["val/000.png", "val/001.png"]
    Path("labels.csv").write_text("file,label\n000.png,a\n")
    assert "could be any of val/000.png, train/x/000.png" in refused("supervised --dataset tree --labels labels.csv")
    assert "needs a folder" in refused("supervised --labels labels.csv")


def four(header, cells, *flags):
    """The labels that images 0 to 3 get, from a table in which image i has cells[i % 4]."""
    save_images("kinds", patterned(range(24), 4))
    for path in list(Path("kinds").glob("0??.png")):
        path.rename(f"kinds/{int(path.stem)}.png")
    order = np.random.default_rng(0).permutation(24)
    lines = [
        cells[i % 4].format(i=i, row=row) if "{i}" in cells[0] else f"{i}.png,{cells[i % 4]}"
        for row, i in enumerate(order)
    ]
    Path("t.csv").write_text("\n".join([header, *lines]))
    data = load("kinds", "--labels t.csv", *flags)
    splits = data.splits.values()
    label = {
        name: code for split in splits for name, code in zip(split.names(), split.factors[data.label], strict=True)
    }
    kinds = [{[*data.classes, None][label.get(f"{i}.png", -1)] for i in range(kind, 24, 4)} for kind in range(4)]
    assert all(len(kind) == 1 for kind in kinds)
    return [kind.pop() for kind in kinds], data


INSECTS = ["ant", "bee", "fly", "moth"]
LONG = [f"71230000000000000{i}" for i in range(4)]
ONE_HOT = ["1,0,0,0", "0,1,0,0", "0,0,1,0", "0,0,0,1"]


@pytest.mark.parametrize(
    "header, cells, flags, labels, said",
    [
        (",id,label", [f"{{row}},{{i}},{name}" for name in INSECTS], "", INSECTS, ""),
        (",label,id", [f"{{row}},{name},{{i}}" for name in INSECTS], "", INSECTS, ""),
        (",label", [f"{{i}},{kind}" for kind in range(4)], "", list("0123"), ""),
        ("file,product", LONG, "", LONG, ""),
        ("file,letter", list("AaBb"), "--exact-labels --label class", list("AaBb"), ""),
        ("file,size", ["1", "1.0", "01", "2"], "--exact-labels", ["1", "1.0", "01", "2"], ""),
        ("file,mood", ["-1", "0", "1", "2"], "", [None, "0", "1", "2"], "-1 means unlabelled"),
        ("file,mood", ["-1", "0", "1", "2"], "--exact-labels", ["-1", "0", "1", "2"], ""),
        ("file,ant,bee,fly,moth", ONE_HOT, "", INSECTS, ""),
        ("file,ant,bee,fly,moth,blurred", [f"{row},1" for row in ONE_HOT], "", INSECTS, ""),
        ("file,ant,bee,fly,moth", ONE_HOT, "--label bee --group none", list("0100"), ""),
        ("file,wings,sting", ["0,0", "1,1", "1,0", "1,0"], "--label wings", list("0111"), ""),
        ("file,wasp", ["other", "wasp"] * 2, "", ["other", "wasp"] * 2, ""),
        ("file,label,note", [f'{name},"blurred,\nand dark"' for name in INSECTS], "", INSECTS, ""),
        ("file,garden,class", [f"north,{name}" for name in INSECTS], "", INSECTS, ""),
        ("image,patient,view", [f"{i},x" for i in range(4)], "--label patient", list("0123"), ""),
        ("file,angle", ["E+20", "E-20", "E+45", "E-45"], "", ["E+20", "E-20", "E+45", "E-45"], ""),
        (
            "file,label,split",
            ["ant,train", "bee,train", "bee,test", "moth,test"],
            "",
            ["ant", "bee", "bee", None],
            "The training set has no class moth",
        ),
    ],
)
def test_labels_are_read_as_written_and_any_change_is_named(header, cells, flags, labels, said, capsys):
    found, data = four(header, cells, flags)
    assert found == labels
    notices = capsys.readouterr().out.partition("kinds: ")[0]
    assert said in notices if said else not notices
    assert "fly" not in data.train.factors

"""Labels are what was written, in tables and in arrays, and a split is never taken for anything else."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, save_images

import common

COUNT = 40
IMAGES = patterned(range(COUNT), 5)


def table(header, row, *flags):
    """The data of a table whose line for image i is `row(i)`, with the file's name in place of @."""
    if not Path("set").exists():
        save_images("set", IMAGES)
    lines = [row(i).replace("@", f"{i:03d}.png") for i in range(COUNT)]
    Path("t.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    return load("set", "--labels t.csv", *flags)


def arrays(*flags, **columns):
    np.savez("set.npz", images=IMAGES, **columns)
    return load("set.npz", *flags)


@pytest.fixture(params=["table", "array"])
def read(request):
    """read(cells, flags) is the label that each of those cells becomes."""

    def labels(cells, *flags):
        if request.param == "table":
            data = table("file,label", lambda i: f'@,"{cells[i % len(cells)]}"', *flags)
        else:
            data = arrays(*flags, labels=np.resize(cells, COUNT))
        whole = common.join_splits(list(data.splits.values()))
        return [[*data.classes, None][code] for code in whole.factors["class"][whole.rows.argsort()][: len(cells)]]

    return labels


@pytest.mark.parametrize("pair", [("A", "a"), ("2.1", "2.10"), ("01", "1"), ("T shirt", "T-shirt"), ("1000", "1e3")])
def test_spellings_that_may_be_one_label_are_refused_by_name_or_kept_apart(pair, read):
    with pytest.raises(common.UserError, match=f"'{pair[0]}' and '{pair[1]}' may be one label or two.*--exact-labels"):
        read([*pair, "7"])
    assert read([*pair, "7"], "--exact-labels") == [*pair, "7"]


@pytest.mark.parametrize(
    "cells",
    [
        ["+000E+20", "+000E-20", "-000E+45", "+000E+00"],
        ["None", "mild", "severe"],
        ["tench, Tinca tinca", "crane", "crane, bird"],
        ["hot dog", "dog", "cat"],
        ["C", "C#", "C++"],
        ["*", "**", "***"],
        ["-1", "1"],
        ["Aves;Corvus", "Aves;Pica"],
    ],
)
def test_labels_that_only_look_odd_are_classes(cells, read):
    assert read(cells) == cells


def test_yale_b_has_its_64_lightings(real):
    lines = real("faces/yale_b_labels.csv").read_text().splitlines()[1:]
    cells = np.array([line.split(",")[2] for line in lines])
    assert len(common.read_column(cells, "", common.Reader("", common.Notes()))[1]) == 64


@pytest.mark.parametrize("unknown", ["NA", "NaN", "n/a", "#N/A", "#DIV/0!", "#NAME?", "#¡VALOR!"])
def test_what_programs_write_for_unknown_is_no_class(unknown, read):
    assert read(["a", "b", unknown]) == ["a", "b", None]
    assert read(["a", "b", unknown], "--exact-labels") == ["a", "b", unknown]


@pytest.mark.parametrize("kind", [int, float])
def test_minus_1_beside_0_and_1_needs_a_flag(kind, read):
    cells = [kind(-1), kind(0), kind(1)]
    with pytest.raises(common.UserError, match="--exact-labels.*--minus-one-unlabelled"):
        read(cells)
    assert list(map(float, read(cells, "--exact-labels"))) == cells
    assert [label and float(label) for label in read(cells, "--minus-one-unlabelled")] == [None, 0, 1]


@pytest.mark.parametrize(
    "cells",
    [["a", "b", "a|b"], ["a", "b", "b, a"], ["1", "2", "1 2"], ["['a']", "['b']", "['a', 'b']"], ["a;b", "b;c", "a;c"]],
)
def test_lists_of_labels_are_refused(cells, read):
    with pytest.raises(common.UserError, match="is multi-label"):
        read(cells)


@pytest.mark.parametrize(
    "header, row",
    [
        ("file,site,Label", "@,{site},{kind}"),
        ("site,labels,file", "{site},{kind},@"),
        ("kind,file", "{kind},@"),
        ("id,file,kind", "{i}0,@,{kind}"),
        ("file,ID,kind", "@,{i}0,{kind}"),
        ("url,image_id,dx,age", "u{i},@,{kind},{i}.5"),
        ("patient,image,finding", "P{site},@,{kind}"),
    ],
)
def test_the_class_and_the_files_are_found_wherever_they_stand(header, row):
    data = table(header, lambda i: row.format(i=i + 10, site=i % 5, kind="ab"[i % 2]))
    assert data.classes == ["a", "b"] and (data.train.factors["class"] == data.train.rows % 2).all()


def test_a_class_that_may_stand_on_either_side_of_the_files_is_not_guessed():
    with pytest.raises(common.UserError, match="any of age, finding"):
        table("age,file,finding", lambda i: f"{i % 5},@,{i % 2}")
    assert table("age,file,finding", lambda i: f"{i % 5},@,{i % 2}", "--label finding").classes == ["0", "1"]


@pytest.mark.parametrize("heading, held_out", [("set", "test"), ("Usage", "Validation"), ("fold", "dev"), ("x", "tst")])
def test_a_column_of_splits_is_the_split_under_any_heading(heading, held_out):
    parts = np.where(np.arange(COUNT) < 25, "Train", held_out)
    from_table = table(f"file,{heading},kind", lambda i: f"@,{parts[i]},{i % 2}")
    for data in (from_table, arrays(labels=np.arange(COUNT) % 2, **{heading: parts})):
        assert data.test.rows.tolist() == list(range(25, COUNT)) and list(data.train.factors) == ["class"]


def test_a_split_column_with_another_word_is_refused_and_never_trained_on():
    with pytest.raises(common.UserError, match="'set' .*test, trainval. may be a split"):
        table("file,label,set", lambda i: f"@,{i % 2},{'trainval' if i < 30 else 'test'}")
    with pytest.raises(common.UserError, match="'stage' .* may be a split"):
        table("file,label,stage", lambda i: f"@,{i % 2},{'fit' if i < 30 else 'test'}")


@pytest.mark.parametrize(
    "sibling, classes, outcome",
    [("eval", "ab", 4), ("Hold-out", "ab", 4), ("dev", "cd", 2), ("extra", "ab", None), ("external", "AB", None)],
)
def test_a_sibling_of_train_is_a_split_or_is_refused(sibling, classes, outcome):
    for i, name in enumerate(classes):
        save_images(f"set/train/{'ab'[i]}", IMAGES[i:10:2])
        save_images(f"set/{sibling}/{name}", IMAGES[10 + i : 14 : 2])
    if outcome:
        data = load("set")
        assert (data.classes, len(data.test)) == (["a", "b"], outcome)
    else:
        with pytest.raises(common.UserError, match=f"{sibling} has the class folders of train"):
            load("set")


def test_medmnist_s_keys():
    labels, parts = np.arange(COUNT, dtype=np.uint8)[:, None] % 2, {}
    for part, rows in (("train", slice(20)), ("val", slice(20, 26)), ("test", slice(26, None))):
        parts |= {f"{part}_images": IMAGES[rows], f"{part}_labels": labels[rows]}
    np.savez("set.npz", **parts)
    assert {part: len(split) for part, split in load("set.npz").splits.items()} == dict(train=20, val=6, test=14)


# ---- Patients and other groups ---------------------------------------------------------------------------------------


def on_both_sides(data):
    """The patients that are, where each has four images in a row."""
    return set(data.train.rows // 4) & set(data.test.rows // 4)


@pytest.mark.parametrize("heading", ["patient", "Patient ID", "SubjectID", "subject_id", "patient_no"])
def test_the_images_of_one_patient_stay_on_one_side(heading):
    patients = np.arange(COUNT) // 4
    for flags in ("", "--validation", "--factors class", "--group none"):
        from_table = table(f"file,label,{heading}", lambda i: f"@,{i // 4 % 2},P{i // 4}", flags)
        for data in (from_table, arrays(flags, labels=patients % 2, **{heading: patients})):
            assert bool(on_both_sides(data)) == (flags == "--group none") and set(data.test.factors["class"]) == {0, 1}


def test_group_names_any_other_column():
    slides = "file,label,Slide", lambda i: f"@,{i % 2},{i // 4}"
    assert on_both_sides(table(*slides)) and not on_both_sides(table(*slides, "--group Slide"))
    assert not on_both_sides(arrays("--group slide", labels=np.arange(COUNT) % 2, slide=np.arange(COUNT) // 4))


def test_subjects_are_a_group_unless_they_are_what_is_predicted():
    faces = "file,subject,light", lambda i: f"@,S{i // 4},{i % 4}"
    assert len(on_both_sides(table(*faces, "--label subject"))) == 10
    by_light = table(*faces, "--label light")
    assert len(by_light.test) == 8 and not on_both_sides(by_light)


def test_a_given_split_that_cuts_through_a_group_is_refused():
    cut = "file,label,patient,set", lambda i: f"@,{i % 2},P{i // 4},{'train' if i < 30 else 'test'}"
    with pytest.raises(common.UserError, match="P7 has images in both train and test.*--group none"):
        table(*cut)
    assert len(table(*cut, "--group none").test) == 10

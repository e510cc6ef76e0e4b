"""A split that the user gave is theirs, and the splits that we draw keep each group on one side."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, refused, run, save_images

import common
from disentangled_io.own import OwnData

pytestmark = pytest.mark.usefixtures("no_pictures")
LEARN = "supervised --arch pixels --epochs 1"


def shots(look, count, seed=0):
    """Near-copies of the random picture with the number `look`."""
    picture = np.random.default_rng(look).integers(10, 246, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    return (picture + np.random.default_rng([look, seed]).integers(-2, 3, (count, 16, 16, 3))).astype(np.uint8)


def folders(split):
    return {name.rpartition("/")[0] for name in split.names()}


def clips(split):
    return {name.partition("_")[0] for name in split.names()}


def save_clips(folder, count, frames):
    for clip in range(count):
        save_images("clip", shots(clip, frames))
        Path(folder, "ab"[clip % 2]).mkdir(parents=True, exist_ok=True)
        for path in list(Path("clip").iterdir()):
            path.rename(f"{folder}/{'ab'[clip % 2]}/{clip}_{path.name}")


def test_near_copies_across_the_user_s_split_are_scored_and_counted_once(capsys):
    for label in range(2):
        looks = range(label, 40, 2)
        save_images(f"set/train/{label}", [shot for look in looks for shot in shots(look, 2)])
        near, exact, new = (
            [shots(look, 1, seed=1)[0] for look in looks[:5]],
            shots(looks[6], 2)[0],
            shots(50 + label, 1),
        )
        save_images(f"set/test/{label}", [*near, exact, *new])
    assert run(LEARN, "--dataset set --out run")["test_near_copies"] == 10
    shutil.copytree("run", "again")
    capsys.readouterr()
    for result in run("eval_transfer --protocol knn --checkpoint run again --dataset set --out out")["runs"]:
        assert (result["test_images"], result["test_near_copies"], result["test_images_trained_on"]) == (12, 10, 2)
    assert capsys.readouterr().out.count("10 of 12 test image(s) look much like a training image") == 1


def test_faces_that_the_user_split_by_person_all_stay(real):
    shutil.unpack_archive(real("faces/yale_b_48px.tar.xz"), filter="data")
    _, *rows = real("faces/yale_b_labels.csv").read_text().splitlines()
    parts = ["test" if row.split(",")[1] > "yaleB31" else "train" for row in rows]
    Path("t.csv").write_text("\n".join(["file,subject,label,split", *map(",".join, zip(rows, parts, strict=True))]))
    data = load("yale_b", "--labels t.csv --image-size 8")
    assert len(data.test) == parts.count("test") == 512 and data.near_copies > 0


@pytest.mark.parametrize("count, frames", [(4, 20), (12, 12), (40, 3)])
def test_the_frames_of_a_clip_stay_on_one_side_however_few_the_clips(count, frames):
    save_clips("set", count, frames)
    data = load("set")
    assert len(data.test) >= 2 * frames and clips(data.test).isdisjoint(clips(data.train))


def test_validation_keeps_clips_apart_under_the_user_s_split():
    save_clips("set/train", 12, 6)
    save_images("set/test/a", shots(0, 2, seed=1))
    data = load("set", "--validation")
    assert len(data.test) == 12 and clips(data.test).isdisjoint(clips(data.train))


@pytest.mark.parametrize("looks", [(0, 0), (0, 1)], ids=["all alike", "each class alike"])
def test_look_alikes_that_fill_a_class_are_no_group_and_are_counted(looks):
    for label, look in enumerate(looks):
        save_images(f"set/{label}", shots(look, 20, seed=label))
    data = load("set")
    assert len(data.test) == data.near_copies == 8


def test_a_class_with_no_test_image_is_named():
    for label in range(30):
        save_images(
            f"set/{label:02}", shots(label, 5) if label < 2 else [shots(99 * label + i, 1)[0] for i in range(5)]
        )
    assert "2 class(es) have no test image, so no score covers them: 00, 01." in load("set").notes.notices


def test_copies_join_images_without_a_group_but_never_two_groups():
    """Patients 0 to 9 share a blank and a look-alike. The other pairs of copies name no patient."""
    slices = [[np.zeros((16, 16, 3), np.uint8), shots(99, 1, patient)[0], *shots(patient, 1)] for patient in range(10)]
    save_images("set", [*np.concatenate(slices), *(shot for look in range(20, 40) for shot in shots(look, 2))])
    rows = [f"{i:03},{i // 3 % 2},P{i // 3}" for i in range(30)] + [f"{i:03},{i // 2 % 2}," for i in range(30, 70)]
    Path("t.csv").write_text("\n".join(["file,label,patient", *rows]))
    groups = load("set", "--labels t.csv").manifest.groups
    assert (groups[:, None] == groups).sum(1).tolist() == [3] * 30 + [2] * 40


def test_few_shot_episodes_join_copies_across_the_split():
    for part in ("train", "test"):
        for label in range(2):
            save_images(f"set/{part}/{label}", [shots(look, 1, len(part))[0] for look in range(label, 40, 2)])
    for few_shot, groups in ((False, None), (True, 40)):
        found = OwnData(common.Reader("set", common.Notes(), few_shot=few_shot)).read().manifest.groups
        assert (found if found is None else len(set(found))) == groups


def test_a_column_whose_values_mostly_have_one_image_may_still_be_a_group():
    lesions = np.repeat(np.arange(50), [1, 1, 1, 4, 4] * 10)
    save_images("set", [shots(i, 1)[0] for i in range(len(lesions))])
    Path("t.csv").write_text("file,label,lesion\n" + "".join(f"{i:03},{n % 4},L{n}\n" for i, n in enumerate(lesions)))
    assert "--group lesion" in refused(LEARN, "--dataset set --labels t.csv")


@pytest.mark.parametrize("between, label", [("", "folder"), ("scan/", "folder2")])
def test_folders_above_the_classes_may_be_patients_or_domains(between, label):
    for person, finding in np.ndindex(5, 2):
        save_images(f"set/p{person}/{between}{finding}", [shots(20 * person + 5 * finding + i, 1)[0] for i in range(3)])
    message = refused(LEARN, "--dataset set --label", label)
    assert "--group top_folder" in message and "--split top_folder=VALUE" in message
    for flags in ("--group top_folder", "--split top_folder=p1"):
        data = load("set", "--label", label, flags)
        assert len({name[:2] for name in folders(data.test)} - {name[:2] for name in folders(data.train)}) == 1


@pytest.mark.parametrize("part", ["train", "val"])
def test_the_accuracy_without_near_copies_stands_beside_the_whole_one(part, capsys):
    """Of each class's test images, three are near-copies in that class, and one is new and looks like the other."""
    for label in range(2):
        for name in ("train", "val"):
            save_images(f"set/{name}/{label}", patterned([label] * 6, seed=len(name)))
        copies = patterned([label] * 6, seed=len(part))[:3] + 1
        save_images(f"set/test/{label}", [*copies, *patterned([1 - label], seed=9)])
    trained = run(LEARN, "--dataset set --out run")
    assert trained["test_near_copies"] == 6 and "knn_mean_per_class_without_near_copies" in capsys.readouterr().out
    for name in ("knn_top1", "linear_mean_per_class", "pixels_knn_top1", "untrained_linear_top1"):
        assert (trained[name], trained[f"{name}_without_near_copies"]) == (0.75, 0)
    scored = run("eval_transfer --checkpoint run --dataset set --out out")
    assert (scored["accuracy"], scored["accuracy_without_near_copies"]) == (0.75, 0)
    assert "accuracy_without_near_copies" in Path("out/table.txt").read_text()

"""A team's ordinary weeks: no label is lost, and what was decided stays decided."""

import json
import os
import shutil
from pathlib import Path

import pytest

import cocoshard
from cocoshard import CocoshardError
from support.readers import parquet_rows, run
from support.sources import edit_json, snapshot, write_files
from support.weeks import Shot, column, png, seen_in, seen_of, write_week

DS = Path("ds")
CAT, DOG, BAG = ("cat", 1), ("dog", 11), ("bag", 21)
NO_CHANGES = {"added": 0, "removed": 0, "changed": 0, "moved": 0}
JSON = "_annotations.coco.json"


pytestmark = pytest.mark.usefixtures("in_a_folder")


def week(name, labels, declared=(), split=None, cells=None, **members):
    """An export with these objects for each shade. Every object also gets the `members`."""
    shots = [Shot(shade, objects, split, cells) for shade, objects in labels.items()]
    folder = write_week(Path(name), shots)

    def complete(data):
        known = {category["name"] for category in data["categories"]}
        more = enumerate((label for label in declared if label not in known), 100)
        data["categories"] += [{"id": number, "name": label} for number, label in more]
        for annotation in data["annotations"]:
            annotation.update(members)

    edit_json(next(folder.rglob(JSON)), complete)
    return folder


def cats(*shades):
    return dict.fromkeys(shades, (CAT,))


def add(*sources, **options):
    return cocoshard.add(DS, list(sources), workers=1, **options)


def labels():
    return {shade: sorted(row.objects) for shade, row in seen_in(DS).items()}


def splits():
    return {shade: row.split for shade, row in seen_in(DS).items()}


def rules():
    return {rule["number"]: rule["text"] for rule in cocoshard.info(DS).rules}


def touch(folder):
    for file in Path(folder).rglob("*"):
        os.utime(file, (0, file.stat().st_mtime + 5))
    return folder


def refused(call, *words):
    """The run stops with all these words, and leaves every file as it was."""
    before = snapshot(DS)
    with pytest.raises(CocoshardError) as raised:
        call()
    assert [word for word in words if word not in str(raised.value)] == [], raised.value
    assert snapshot(DS) == before


def test_weekly_archives_of_one_name_do_not_replace_one_another():
    def archive(folder, shades):
        return shutil.make_archive(f"{folder}/export", "zip", week("files", cats(*shades)))

    add(archive("W41", (1, 2, 3)))
    second = archive("W42", (4, 5, 6))
    refused(lambda: add(second), "lose 3 of its 3 images", "IMG_0001.png", "--name export-2")
    add(second, name="export-2")
    assert sorted(labels()) == [1, 2, 3, 4, 5, 6]
    add(archive("W43", (7,)), allow_loss=True)
    assert sorted(labels()) == [4, 5, 6, 7]


def test_an_export_that_has_lost_most_of_its_objects_stops():
    add(week("w1", dict.fromkeys((1, 2), (CAT, DOG, BAG))))
    refused(lambda: add(week("w1", cats(1, 2))), "2 objects in place of 6", "--allow-loss")
    add(week("w1", dict.fromkeys((1, 2), (CAT, DOG, BAG))), classes=["cat"])
    assert labels() == {1: [CAT], 2: [CAT]}


@pytest.mark.parametrize(
    ("on_overlap", "expected"),
    [("merge", {1: [BAG, CAT, DOG], 2: [CAT]}), ("replace", {1: [BAG], 2: []})],
)
def test_a_second_annotator_with_one_class(on_overlap, expected):
    add(week("first", {1: [CAT, DOG], 2: [CAT]}))
    bags = week("bags", {1: [BAG], 2: []})
    refused(lambda: add(bags), "2 objects of first (cat, dog)", "--on-overlap merge")
    result = add(bags, on_overlap=on_overlap)
    assert labels() == expected
    assert (result.objects_added, result.objects_removed) == (1, 3 * (on_overlap == "replace"))
    assert add(touch(bags)).version == result.version  # The choice is remembered.
    cocoshard.remove(DS, source="bags")
    assert labels() == {1: [CAT, DOG], 2: [CAT]}


def test_frames_that_are_not_labelled_yet_take_no_label_away():
    add(week("first", cats(1, 2)))
    project = week("project", {1: [("cat", 9)], 2: [], 3: []})
    refused(lambda: add(project), "no objects on 1 image", "IMG_0002.png", "--on-overlap")
    add(project, on_overlap="merge")
    assert labels() == {1: [("cat", 9)], 2: [CAT], 3: []}


def test_boxes_alone_keep_the_masks_of_those_that_did_not_move():
    outline = [[1, 2, 5, 2, 5, 7]]
    add(week("masks", cats(1, 2), segmentation=outline))
    boxes = week("boxes", {1: [CAT], 2: [("cat", 30)]})
    refused(lambda: add(boxes), "no masks", "--on-overlap")
    add(boxes, on_overlap="merge")
    assert [own["segmentation"] for own in column(DS, "objects").values()] == [[outline], [[]]]


@pytest.mark.parametrize("name", ["first", "review"])
def test_corrected_boxes_without_the_table_keep_the_cells(name):
    add(week("first", cats(1, 2), cells={"site": "pier"}))
    add(week(name, {1: [("cat", 9)], 2: [CAT]}))
    assert labels() == {1: [("cat", 9)], 2: [CAT]}
    assert column(DS, "site") == {1: "pier", 2: "pier"}


def test_a_correction_of_an_early_export_outweighs_a_review():
    add(week("project", cats(1, 2), ["dog", "bag"]))
    add(week("review", {1: [DOG], 2: [DOG]}, ["cat", "bag"]))
    assert add(touch("project")).changes == NO_CHANGES
    add(week("project", {1: [BAG], 2: [CAT]}, ["dog"]))
    assert labels() == {1: [BAG], 2: [DOG]}
    assert column(DS, "source_name") == {1: "project", 2: "review"}


def test_options_stay_with_their_source_until_they_are_reset():
    add(week("w1", {1: [CAT, DOG]}), classes=["lion"], rename={"cat": "lion"})
    add(week("w1", {1: [CAT, DOG], 2: [CAT]}), week("w2", {3: [DOG]}))
    assert labels() == {1: [("lion", 1)], 2: [("lion", 1)], 3: [DOG]}
    add("w1", classes=["lion", "dog"])
    assert labels()[1] == [DOG, ("lion", 1)]
    add("w1", reset=True)
    assert labels()[1] == [CAT, DOG]


@pytest.mark.parametrize("again", [add, lambda source: cocoshard.build(source, DS)])
def test_a_rename_and_a_removal_outlast_the_next_export(again):
    again(week("w1", cats(1, 2)))
    cocoshard.curate(DS, rename={"cat": "lion"})
    cocoshard.remove(DS, image="IMG_0002.png")
    assert rules() == {1: "--rename cat=lion", 2: "1 picture removed"}
    assert again(touch("w1")).changes == NO_CHANGES
    # The removed picture comes first now, and so has another name.
    result = again(week("w1", {2: [CAT], 1: [CAT], 3: [CAT]}))
    assert labels() == {1: [("lion", 1)], 3: [("lion", 1)]}
    assert "the rules left out 1 image" in result.summary
    cocoshard.remove(DS, rule=2)
    assert sorted(labels()) == [1, 3]
    again("w1")
    assert sorted(labels()) == [1, 2, 3]


def test_classes_that_were_dropped_stay_out_and_a_new_one_arrives():
    add(week("w1", {1: [CAT, DOG]}))
    cocoshard.curate(DS, classes=["cat"])
    add(week("w2", {2: [CAT, DOG, BAG]}))
    assert labels() == {1: [CAT], 2: [BAG, CAT]}


def test_a_restore_brings_back_rows_and_rules_together():
    add(week("w1", cats(1)))
    cocoshard.curate(DS, rename={"cat": "lion"})
    cocoshard.restore(DS)
    add(week("w2", cats(2)))
    assert (rules(), labels()) == ({}, {1: [CAT], 2: [CAT]})


def test_a_bad_batch_goes_with_all_that_it_said():
    add(week("w1", cats(1, 2), ["dog"]))
    add(week("vendor", {1: [("dog", 27)], 3: [DOG]}, ["cat"], cells={"grade": "poor"}))
    cocoshard.remove(DS, source="vendor")
    assert labels() == {1: [CAT], 2: [CAT]}
    assert not any(word in repr(parquet_rows(DS)) for word in ("vendor", "poor", "27.0"))
    add(week("w1", cats(2, 4)))  # Nothing is left that could keep the first picture.
    assert sorted(labels()) == [2, 4]
    add("vendor")
    assert labels()[1] == [("dog", 27)]


def test_what_an_earlier_source_said_is_in_no_row():
    add(week("w1", {1: [("cat", 27)]}), week("review", cats(1)))
    assert labels() == {1: [CAT]}
    assert "27.0" not in repr(parquet_rows(DS))


def test_an_id_that_every_split_has_is_not_enough_to_remove_an_image():
    week("src/train", cats(1, 2)), week("src/test", cats(3, 4))
    cocoshard.build("src", DS)
    refused(lambda: cocoshard.curate(DS, where="image_id!=1"), "--image 1 --split test")
    refused(lambda: cocoshard.remove(DS, image=1), "fits 2 images", "--split")
    cocoshard.remove(DS, image=1, split="test")
    assert sorted(column(DS, "image_id").items()) == [(1, 1), (2, 2), (4, 2)]


def test_a_moved_picture_stays_where_it_was_put():
    add(week("w1", cats(1, 2), split="train"))
    assert cocoshard.move(DS, to="test", image="IMG_0002.png").changes["moved"] == 1
    add(week("w1", cats(1, 2, 3), split="valid"))
    assert splits() == {1: "validation", 2: "test", 3: "validation"}


def test_a_frozen_split_takes_a_rename_and_nothing_else():
    add(week("w1", cats(*range(8))), split_ratios="train=0.5,test=0.5")
    held = sorted(shade for shade, split in splits().items() if split == "test")
    name = f"IMG_{held[0] + 1:04d}.png"
    cocoshard.curate(DS, freeze="test")
    add(week("w2", cats(*range(10, 20))))
    review = week("review", {held[0]: [CAT, DOG]})
    for call in (
        lambda: add(review),
        lambda: add(week("w3", cats(30), split="test")),
        lambda: cocoshard.remove(DS, image=name, source="w1"),
        lambda: cocoshard.move(DS, to="train", split="test"),
        lambda: cocoshard.curate(DS, max_side=20),
    ):
        refused(call, "--unfreeze test")
    cocoshard.curate(DS, rename={"cat": "lion"})
    assert sorted(shade for shade, split in splits().items() if split == "test") == held
    cocoshard.curate(DS, unfreeze="test")
    add(review)
    assert labels()[held[0]] == [DOG, ("lion", 1)]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["add", DS, "w3"], "1 image added, none changed, none removed; 2 objects added"),
        (
            ["curate", DS, "--classes", "cat"],
            "1 changed, none removed; no objects added, 1 removed",
        ),
        (["remove", DS, "--source", "w2"], "none changed, 1 removed"),
        (["move", DS, "--to", "test", "--source", "w2"], "1 moved to another split"),
    ],
)
def test_a_dry_run_says_what_the_run_then_does(words, said):
    add(week("w1", {1: [CAT, DOG]}), week("w2", cats(2)))
    week("w3", {3: [CAT, DOG]})
    before = snapshot(DS)
    dry = json.loads(run(*words, "--dry-run", "--json").stdout)
    assert snapshot(DS) == before
    real = json.loads(run(*words, "--json").stdout)
    assert said in real["summary"]
    assert [dry[key] for key in ("summary", "rows")] == [real[key] for key in ("summary", "rows")]


def test_ratios_that_would_leave_train_empty_stop():
    for split, shades in (("train", (1, 2, 3, 4)), ("test", (5, 6))):
        week(f"src/{split}", cats(*shades), cells={"site": "pier"})
    with pytest.raises(CocoshardError, match="No image would be left in train"):
        cocoshard.build("src", DS, split_ratios="train=0.5,validation=0.5", group_by="site")
    assert not list(DS.rglob("*.parquet"))


@pytest.mark.parametrize("name", ["path", "bytes", "split_name"])
def test_an_edited_cell_is_a_change_whatever_its_column_is_called(name):
    for value in ("north", "south"):
        cocoshard.build(week("w1", cats(1), cells={name: value}), DS)
    (image,) = cocoshard.diff(DS).images
    assert image["change"] == "changed"
    assert "south" in image["details"][0]


def test_a_problem_goes_with_the_box_that_was_mended_and_comes_back_with_it():
    def listed():
        return Path(add("w1").problems_file).read_text().count("doubtful-box")

    assert add(week("w1", {1: [("cat", 90)]})).problems == {"doubtful-box": 1}
    add(week("mended", cats(1)), strict=True)
    assert listed() == 0
    cocoshard.remove(DS, source="mended")
    assert listed() == 1


def test_a_picture_that_was_replaced_under_its_name_is_another_picture():
    add(week("w1", cats(1, 2, 3)))
    cocoshard.remove(DS, image="IMG_0001.png")
    add(write_files(Path("w1"), {"IMG_0001.png": png(9)}))
    assert sorted(labels()) == [2, 3, 9]


def a_quarter(api, dataset, read, **options):
    """Each kind of week in turn. `read` gives what a reader of the dataset then sees."""

    def held():
        return {n: (row.split, row.source, sorted(row.objects)) for n, row in read().items()}

    def folder(*arguments, **more):
        return week(*arguments, **more).resolve()

    api.add(dataset, folder("w1", cats(1, 2, 3), cells={"site": "pier"}), **options)
    bags = folder("bags", {1: [BAG], 4: [BAG]})
    with pytest.raises(CocoshardError, match="--on-overlap"):
        api.add(dataset, bags, **options)
    api.add(dataset, bags, on_overlap="merge", **options)
    api.curate(dataset, rename={"cat": "lion"}, **options)
    api.remove(dataset, image="IMG_0003.png", **options)
    api.move(dataset, to="test", image="IMG_0002.png", source="w1", **options)
    api.curate(dataset, freeze="test", **options)
    lion = ("lion", 1)
    before = {1: ("train", "bags", [BAG, lion]), 2: ("test", "w1", [lion])}
    assert held() == before | {4: ("train", "bags", [BAG])}
    later = folder("w1", cats(1, 2, 3, 5), cells={"site": "pier"})
    assert api.add(dataset, later, dry_run=True, **options).changes == NO_CHANGES | {"added": 1}
    assert 5 not in held()
    api.add(dataset, later, **options)
    with pytest.raises(CocoshardError, match="--unfreeze"):
        api.add(dataset, folder("review", {2: [CAT, DOG]}), **options)
    api.remove(dataset, source="bags", **options)
    assert held() == before | dict.fromkeys((1, 5), ("train", "w1", [lion]))
    api.restore(dataset, **options)
    assert held()[1] == before[1]


def test_a_quarter_on_a_disk():
    a_quarter(cocoshard, DS, lambda: seen_in(DS))


def test_a_quarter_in_a_bucket(bucket):
    def read():
        shutil.rmtree(DS, ignore_errors=True)
        return seen_in(bucket.download("ds", DS))

    a_quarter(cocoshard, bucket.url("ds"), read, storage_options=bucket.options)


def test_a_quarter_on_the_hub(client, repo_id):
    url = f"hf://datasets/{repo_id}"
    a_quarter(
        client, url, lambda: seen_of(client.stock_rows(repo_id), list(client.info(url).classes))
    )


def test_a_split_that_is_given_for_an_unchanged_export_holds_for_its_later_images():
    add(week("w1", cats(1, 2)))
    add("w1", to_split="test")
    add(week("w1", cats(1, 2, 3)))
    assert splits() == {1: "train", 2: "train", 3: "test"}


def test_a_table_whose_columns_change_places_leaves_every_shard_with_one_schema():
    add(week("w1", cats(1), cells={"site": "pier", "depth": 2}), format="both")
    add(week("w2", cats(2)))
    add(week("w1", cats(1), cells={"depth": 2, "site": "hill"}))
    assert len({tuple(row) for row in parquet_rows(DS)}) == 1
    cocoshard.curate(DS, rename={"cat": "lion"})
    cocoshard.restore(DS)
    assert column(DS, "site") == {1: "hill", 2: None}

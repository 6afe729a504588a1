"""`remove --erase`: a picture, its name, labels and cells are in no file of any version."""

import io
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import cocoshard
from cocoshard import CocoshardError
from cocoshard.base.errors import StorageError
from cocoshard.storage.local import LocalStore
from support.history import DS, JSON, add, export, holding, keys_in, numbers, photo, version_rows
from support.sources import edit_json, snapshot, write_files
from support.versions import by_split

pytestmark = pytest.mark.usefixtures("in_a_folder")


def erase(**options):
    return cocoshard.remove(DS, erase=True, workers=1, **{"image": "private.png"} | options)


def assert_gone(folder=DS):
    """Also from each version as it is put together, since a kept file may be a difference."""
    for needle in (b"private", photo("private")):
        assert holding(folder, needle) == []
    assert cocoshard.verify(folder).differences == ()
    for number in numbers(folder):
        shutil.rmtree("restored", ignore_errors=True)
        cocoshard.restore(copy := shutil.copytree(folder, "restored"), version=number)
        assert holding(copy, b"private") == []
        assert cocoshard.verify(copy).differences == ()


def without_it(splits):
    rest = {s: [r for r in rows if "private" not in r["file_name"]] for s, rows in splits.items()}
    return {split: rows for split, rows in rest.items() if rows}


def grow():
    """The picture has a problem, a cell, a group, two sources and a smaller self."""
    first = export("w1", ["a", "private", "b", "c"], cells=lambda key: f"{key}-home")
    edit_json(first / JSON, lambda data: data["annotations"][1].update(bbox=[30, 2, 90, 5]))
    yield add(first, format="both", split_ratios="train=0.5,test=0.5", group_by="site")
    yield add(export("w2", ["private", "d"], x=9))
    yield cocoshard.curate(DS, rename={"cat": "lion"})
    yield cocoshard.move(DS, image="private.png", to="extra")
    yield cocoshard.curate(DS, max_side=20)


@pytest.mark.parametrize("was_removed", [False, True])
def test_it_goes_from_every_version_and_nothing_else_does(was_removed):
    seen = {result.version: by_split(DS) for result in grow()}
    cocoshard.tag(DS, "paper", version=2)
    cocoshard.curate(DS, freeze="train")
    if was_removed:
        cocoshard.remove(DS, image="private.png")
    before = snapshot(DS)
    erase(dry_run=True)
    assert snapshot(DS) == before
    result = erase()
    assert result.changes["removed"] == (not was_removed)
    assert [note for note in result.notes if "undo" in note] == []
    assert "a bucket's own versions" in " ".join(result.notes)
    assert_gone()
    assert {n: version_rows(DS, n) for n in seen} == {n: without_it(seen[n]) for n in seen}
    assert version_rows(DS, "paper") == without_it(seen[2])
    described = cocoshard.info(DS)
    assert (described.keep, described.rules[-1]["text"]) == (None, "1 picture erased")
    before = snapshot(DS)
    erase()
    assert snapshot(DS) == before


def test_it_stays_out_of_a_restored_version():
    add(export("w1", ["a", "private"]))
    add(export("w2", "b"))
    erase()
    assert cocoshard.restore(DS).changes["removed"] == 0
    cocoshard.restore(DS, version=1)
    add(export("w3", ["private", "c"]))
    assert keys_in(DS) == ["a", "c"]
    assert_gone()


def test_a_frozen_split_lets_it_go():
    add(export("w1", ["a", "private"]))
    cocoshard.curate(DS, freeze="train")
    erase()
    assert keys_in(DS) == ["a"]


def test_the_contact_sheets_lose_it():
    source = export("w1", ["private", "a"])
    PIL.Image.new("RGB", (40, 30), "red").save(source / "private.png")

    def red_sheets():
        found = 0
        for number in numbers(DS):
            shutil.rmtree("restored", ignore_errors=True)
            cocoshard.restore(copy := shutil.copytree(DS, Path("restored")), version=number)
            (sheet,) = copy.glob(".cocoshard/contact-sheet*")
            pixels = np.asarray(PIL.Image.open(io.BytesIO(sheet.read_bytes())), int)
            found += (abs(pixels - (255, 0, 0)).max(2) < 20).mean() > 0.1
        return found

    add(source)
    cocoshard.curate(DS, rename={"cat": "lion"})
    assert red_sheets() == 2
    erase()
    assert red_sheets() == 0


def test_the_split_lists_of_every_version_lose_it():
    def xml(key):
        return f"<annotation><filename>{key}.png</filename></annotation>"

    files = {f"JPEGImages/{key}.png": photo(key) for key in ("a", "private")}
    files |= {f"Annotations/{key}.xml": xml(key) for key in ("a", "private")}
    source = write_files(Path("voc"), files | {"ImageSets/Main/train.txt": "a\nprivate\n"})
    cocoshard.build(source, DS)
    assert holding(DS, b"a\\nprivate")
    erase()
    assert_gone()
    cocoshard.build(source, DS)
    assert_gone()


def test_the_erasure_travels_to_a_copy_and_its_history():
    add(export("w1", ["a", "private"]))
    cocoshard.build(DS, "copy")
    add(export("w2", "b"))
    cocoshard.build(DS, "copy")
    erase()
    cocoshard.build(DS, "copy")
    assert_gone(Path("copy"))
    assert [len(version_rows("copy", n)["train"]) for n in numbers("copy")] == [2, 2, 1]


def test_a_source_is_erased_but_for_what_another_has():
    add(export("w1", "ab"))
    add(export("w2", ["b", "private"], x=9))
    erase(image=None, source="w2")
    assert keys_in(DS) == ["a", "b"]
    assert_gone()


def test_a_version_of_nothing_else_goes():
    add(export("w1", ["private"]))
    cocoshard.tag(DS, "first")
    add(export("w2", "a"))
    assert "Version 1 had no other picture" in " ".join(erase().notes)
    assert numbers(DS) == [4, 3]
    assert_gone()


def test_a_name_that_fits_none_or_several_erases_nothing():
    for week in ("w1", "w2"):
        source = export(week, [week, "private"])
        (source / "private.png").write_bytes(photo(f"other {week}"))
        add(source)
    before = snapshot(DS)
    with pytest.raises(CocoshardError, match="fits several pictures"):
        erase()
    with pytest.raises(CocoshardError, match=r"No image of any version.*private\.png"):
        erase(image="privat.png")
    assert snapshot(DS) == before
    erase(source="w2")
    assert (holding(DS, photo("other w2")), len(holding(DS, photo("other w1")))) == ([], 1)


def test_one_that_is_stopped_is_reported_until_it_is_run_again(monkeypatch):
    list(grow())
    delete = LocalStore.delete

    def failing(store, path):
        if "kept-" in path:
            raise StorageError("the disk is gone")
        delete(store, path)

    with monkeypatch.context() as patch, pytest.raises(CocoshardError):
        patch.setattr(LocalStore, "delete", failing)
        erase()
    assert any(
        "(erase" in own and "did not finish" in own for own in cocoshard.verify(DS).differences
    )
    erase()
    assert_gone()


def test_a_damaged_history_stops_it_unless_it_may_go():
    list(grow())
    for file in DS.glob(".cocoshard/kept-shard-*"):
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CocoshardError, match="cocoshard verify"):
        erase()
    erase(allow_loss=True)
    assert_gone()


def test_it_reaches_the_versions_that_an_earlier_release_kept():
    shutil.copytree(Path(__file__).parents[1] / "format_v2_more/versions", DS)
    seen = {number: version_rows(DS, number)["train"] for number in numbers(DS)}
    (gone,) = (row for row in seen[1] if row["file_name"] != seen[3][0]["file_name"])
    erase(image=gone["file_name"])
    assert holding(DS, gone["image"]["bytes"]) == holding(DS, gone["file_name"].encode()) == []
    for number, rows in seen.items():
        left = [row for row in rows if row["file_name"] != gone["file_name"]]
        assert version_rows(DS, number) == {"train": left}
    assert cocoshard.verify(DS).differences == ()

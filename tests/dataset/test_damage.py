"""A dataset that holds the only copy, after a lost file, a flipped bit or a power cut."""

import os
import random
import shutil
from pathlib import Path

import pytest

import cocoshard
from cocoshard import CocoshardError
from cocoshard.storage.local import LocalStore
from support.history import (
    DS,
    add,
    export,
    holding,
    keys_in,
    numbers,
    photo,
    power_cuts,
    timeless,
    version_rows,
)
from support.sources import snapshot, write_files
from support.versions import by_split

pytestmark = pytest.mark.usefixtures("in_a_folder")


def grow(**options):
    add(export("w1", "abc"), **options)
    add(export("w2", "cdef", x=9), to_split="test")
    cocoshard.remove(DS, image="a.png")
    add(export("w2", "cdefg", x=9))


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def shard_with(key):
    (shard,) = (f for f in DS.glob("data/*") if photo(key) in f.read_bytes())
    return shard


def flip_picture(key):
    flip(shard := shard_with(key), shard.read_bytes().index(photo(key)) + 700)
    return shard


def labels(splits):
    rows = ((split, row) for split, own in splits.items() for row in own)
    return {r["image_id"]: (split, r["image"], r["objects"]["bbox"]) for split, r in rows}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "both"])
@pytest.mark.parametrize("damage", ["deleted", "flipped"])
def test_each_file_in_turn_is_reported_and_the_advice_mends_it(damage, form):
    grow(format=form)
    whole, rng = shutil.copytree(DS, Path("whole")), random.Random(0)
    versions = {number: version_rows(DS, number) for number in numbers(DS)}
    for path, data in snapshot(whole).items():
        # The stub of an earlier manifest holds nothing, and a card's text is anyone's to change.
        if b'"superseded"' in data or (damage == "flipped" and path == "README.md"):
            continue
        if not data and damage == "flipped":
            continue
        if form == "both" and "kept-" in path:  # The history is the same as for Parquet alone.
            continue
        shutil.rmtree(DS)
        shutil.copytree(whole, DS)
        if damage == "deleted":
            (DS / path).unlink()
        else:
            flip(DS / path, rng.choice([n for n, byte in enumerate(data) if n > 20 and byte != 32]))
        (fault,) = cocoshard.verify(DS).differences
        assert fault.startswith(path)
        if "No row is lost" in fault:
            cocoshard.curate(DS)
        elif "Only earlier versions need it" in fault:
            cocoshard.curate(DS, allow_loss=True)
        else:
            names = fault.partition("or add ")[2].partition(" again")[0].split(", ")
            add(*names, allow_loss=True)
        assert cocoshard.verify(DS).differences == (), path
        assert labels(by_split(DS)) == labels(versions[4]), path
        if "No row is lost" in fault:
            assert {number: version_rows(DS, number) for number in versions} == versions, path


def test_a_lost_shard_comes_back_from_its_source_with_its_ids():
    add(export("w1", "abcd"), split_ratios="train=0.5,test=0.5")
    add(export("w2", "ef"), to_split="extra")
    before = labels(by_split(DS))
    next(DS.glob("data/test-*")).unlink()
    files = snapshot(DS)
    with pytest.raises(CocoshardError, match=r"lost 2 rows of w1.*--allow-loss"):
        add(export("w3", "g"))
    assert snapshot(DS) == files
    add("w1")
    assert (labels(by_split(DS)), cocoshard.verify(DS).differences) == (before, ())


def test_only_the_row_of_a_flipped_picture_is_lost():
    grow()
    shutil.rmtree("w2")
    flip_picture("e")
    for act in (lambda: cocoshard.export(DS, "out"), lambda: cocoshard.build(DS, "copy")):
        with pytest.raises(CocoshardError, match=r"Leave it as it is: cocoshard verify"):
            act()
    with pytest.raises(CocoshardError, match=r"lost 1 row of w2, such as 'e\.png'"):
        cocoshard.curate(DS)
    before = snapshot(DS)
    cocoshard.build(DS, "saved", allow_loss=True)
    assert (keys_in("saved"), snapshot(DS)) == (list("bcdfg"), before)
    assert cocoshard.curate(DS, allow_loss=True).changes["removed"] == 1
    assert (keys_in(DS), cocoshard.verify(DS).differences) == (list("bcdfg"), ())
    with pytest.raises(CocoshardError, match=r"cannot be restored whole.*--allow-loss"):
        cocoshard.restore(DS, version=2)
    cocoshard.restore(DS, version=2, allow_loss=True)
    assert keys_in(DS) == list("abcdf")


def test_rows_whose_labels_are_damaged_come_back_from_an_earlier_version():
    add(export("w1", "abc"))
    add(export("w2", "c", x=9))
    (shard,) = DS.glob("data/*")
    shard.write_bytes(shard.read_bytes()[:-40])
    cocoshard.curate(DS, allow_loss=True)
    assert keys_in(DS) == ["a", "b"]
    cocoshard.restore(DS, version=1)
    assert keys_in(DS) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "lost", ["data/test-*", "manifests/*2.json", "rows-*", "tables-*", "problems-*"]
)
def test_an_earlier_version_is_restored_whatever_the_latest_has_lost(lost):
    add(export("w1", "ab"))
    first = by_split(DS)
    add(export("w2", "c"), to_split="test")
    (file,) = DS.rglob(lost)
    file.write_bytes(b"")
    cocoshard.restore(DS)
    assert (by_split(DS), cocoshard.verify(DS).differences) == (first, ())


@pytest.mark.parametrize("lost", ["problems-*", "tables-*", "pictures-*", "rows-*"])
def test_a_lost_attachment_blocks_nothing(lost):
    grow()
    next(DS.glob(f".cocoshard/{lost}")).unlink()
    assert cocoshard.export(DS, "out").rows == cocoshard.build(DS, "copy").rows
    add(export("w3", "ah"))
    assert (keys_in(DS), cocoshard.verify(DS).differences) == (list("bcdefgh"), ())


def test_a_lost_file_of_the_history_is_given_up_only_when_that_is_asked():
    grow()
    (pack,) = DS.glob(".cocoshard/kept-pack-*")
    pack.rename("backup")
    add(export("w3", "h"))
    assert not cocoshard.verify(DS).ok
    Path("backup").rename(pack)
    cocoshard.restore(DS, version=1)
    assert keys_in(DS) == list("abc")


def test_an_export_that_is_overtaken_says_so(monkeypatch):
    grow()
    real = LocalStore.open

    def overtaken(store, path):
        monkeypatch.undo()
        monkeypatch.chdir(Path(store.url).parent)
        cocoshard.curate(DS, rename={"cat": "lion"})
        return real(store, path)

    monkeypatch.setattr(LocalStore, "open", overtaken)
    with pytest.raises(CocoshardError, match="changed while it was being read"):
        cocoshard.export(DS, "out", workers=1)


def test_a_swap_that_was_stopped_after_its_commit_is_not_swapped_back(monkeypatch):
    add(export("w1", "a"), export("w2", "b", label="dog"))
    swap = {"cat": "dog", "dog": "cat"}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalStore, "move", interrupt)
        cocoshard.curate(DS, rename=swap)
    assert cocoshard.curate(DS, rename=swap).version == 2
    names, (first, _) = list(cocoshard.info(DS).classes), by_split(DS)["train"]
    assert names[first["objects"]["category"][0]] == "dog"
    assert cocoshard.curate(DS, rename=swap).version == 3


@pytest.mark.slow
@pytest.mark.parametrize("change", ["add", "rename", "expire", "erase", "restore"])
def test_a_power_cut_loses_no_committed_version(change):
    add(export("w1", ["a", "b", "private"]))
    cocoshard.remove(DS, image="a.png")
    source = export("w2", "bc", x=9)
    act = {
        "add": lambda place: cocoshard.add(place, source, workers=1),
        "rename": lambda place: cocoshard.curate(place, rename={"cat": "lion"}, workers=1),
        "expire": lambda place: cocoshard.remove(place, image="b.png", keep=1, workers=1),
        "erase": lambda place: cocoshard.remove(place, image="private.png", erase=True, workers=1),
        "restore": lambda place: cocoshard.restore(place, version=1),
    }[change]
    before = {number: version_rows(DS, number) for number in numbers(DS)}
    with power_cuts(DS.resolve()) as outcomes:
        act(DS)
    after = {number: version_rows(DS, number) for number in numbers(DS)}
    assert len(outcomes) > 20
    assert all(".cocoshard/manifests/00000003.json" in own for own in outcomes[-2:])
    judged = set()
    for number, files in enumerate(outcomes):
        place = write_files(Path(f"cut{number}"), files)
        if numbers(place)[0] == 2:
            assert {n: version_rows(place, n) for n in before} == before
        act(place)
        if (state := timeless(place)) in judged:
            continue
        judged.add(state)
        assert {n: version_rows(place, n) for n in numbers(place)} == after
        assert cocoshard.verify(place).differences == ()
        assert change != "erase" or holding(place, b"private") == []


def test_a_first_build_is_flushed_before_anything_depends_on_it(monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    cocoshard.build(export("w1", "ab"), DS)
    assert not flushed
    cocoshard.tag(DS, "first")
    assert {path.stat().st_ino for path in (DS, DS / "data", *DS.glob("data/*"))} <= flushed


def test_verify_names_the_versions_that_a_lost_shard_has_left_incomplete():
    add(export("w1", "abc"))
    add(export("w2", "de"), to_split="test")
    add(export("w3", "f"))
    assert cocoshard.verify(DS).notes == ()
    shard_with("d").unlink()
    cocoshard.curate(DS, allow_loss=True)
    result = cocoshard.verify(DS)
    assert result.ok and "2 earlier versions incomplete: 2, 3." in result.notes[0]
    cocoshard.restore(DS, version=2, allow_loss=True)
    assert keys_in(DS) == list("abc")


def test_verify_names_a_version_whose_pictures_were_in_a_lost_shard():
    add(export("w1", "abc"))
    add(export("w2", "de"), to_split="test")
    cocoshard.curate(DS, rename={cocoshard.info(DS).classes.popitem()[0]: "other"})
    shard_with("d").unlink()
    cocoshard.curate(DS, allow_loss=True)
    assert "2 earlier versions incomplete: 2, 3." in cocoshard.verify(DS).notes[0]


@pytest.mark.parametrize("damage", ["deleted", "flipped"])
def test_a_tagged_version_is_whole_again_once_its_lost_rows_are_back(damage):
    for name, keys in (("w1", "abc"), ("w2", "de"), ("w3", "f")):
        add(export(name, keys))
    cocoshard.tag(DS, "paper")
    before = labels(by_split(DS))
    cocoshard.remove(DS, image="a.png")
    shard_with("d").unlink() if damage == "deleted" else flip_picture("d")
    add("w2", allow_loss=True)
    result = cocoshard.verify(DS)
    assert (result.differences, result.notes) == ((), ())
    cocoshard.restore(DS, version="paper")
    assert (labels(by_split(DS)), cocoshard.verify(DS).differences) == (before, ())


def test_a_restore_names_the_rules_that_it_lifts_and_brings_back():
    add(export("w1", "abc"))
    cocoshard.curate(DS, freeze="train")
    assert cocoshard.restore(DS, version=1).summary.endswith("1 rule lifted: --freeze train")
    assert cocoshard.restore(DS, version=2).summary.endswith("1 rule back: --freeze train")

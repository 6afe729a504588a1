"""Every version is kept, with each picture once; tags; expiry; and small shards that join."""

import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import cocoshard
from cocoshard import CocoshardError
from support.history import (
    DS,
    JSON,
    add,
    copies,
    export,
    keys_in,
    numbers,
    photo,
    room,
    version_rows,
)
from support.readers import run
from support.sources import edit_json, snapshot
from support.versions import by_split

pytestmark = pytest.mark.usefixtures("in_a_folder")


def shards(folder=DS):
    return sorted(file.read_bytes() for file in folder.glob("data/*"))


def weeks(place, **options):
    """Change a dataset in every way, and yield after each."""
    options["workers"] = 1
    yield cocoshard.add(place, export("w1", "abc"), **options)
    yield cocoshard.add(place, export("w2", "cde", x=9), **options)
    options.pop("format", None)
    yield cocoshard.curate(place, rename={"cat": "lion"}, **options)
    yield cocoshard.remove(place, image="a.png", **options)
    yield cocoshard.move(place, image="d.png", to="test", **options)
    yield cocoshard.remove(place, source="w2", **options)
    yield cocoshard.curate(place, max_side=20, **options)


@pytest.mark.parametrize("form", ["parquet", "both"])
def test_every_version_comes_back_byte_for_byte(form):
    seen = {result.version: (by_split(DS), shards()) for result in weeks(DS, format=form)}
    assert numbers(DS) == [7, 6, 5, 4, 3, 2, 1]
    assert [copies(DS, photo(key)) for key in "abcde"] == [1] * 5
    assert cocoshard.diff("ds@1", "ds@4").changes == {
        "added": 2,
        "removed": 1,
        "changed": 2,
        "moved": 0,
    }
    assert cocoshard.diff("ds@4").changes["removed"] == 1
    for number, (rows, _) in seen.items():
        assert version_rows(DS, number) == rows
        assert cocoshard.verify(f"ds@{number}").ok
    for number in (2, 6, 1, 7, 4):
        cocoshard.restore(DS, version=number)
        assert (by_split(DS), shards()) == seen[number]
        assert cocoshard.verify(DS).differences == ()
        current = keys_in(DS) if number != 7 else []
        wanted = [1 + (form == "both" and key in current) for key in "abcde"]
        assert [copies(DS, photo(key)) for key in "abcde"] == wanted


def test_the_versions_of_a_dataset_that_had_only_arrow():
    add(export("w1", "ab"), format="arrow")
    cocoshard.remove(DS, image="a.png")
    add(export("w2", "c"), format="both")
    cocoshard.curate(DS, rename={"cat": "lion"})
    for number, keys in ((1, "ab"), (2, "b"), (3, "bc")):
        cocoshard.build(f"ds@{number}", f"copy{number}")
        assert keys_in(f"copy{number}") == list(keys)
    assert copies(DS, photo("a")) == 1


@pytest.mark.s3
def test_every_version_in_a_bucket(bucket):
    url, storage = bucket.url("ds"), {"storage_options": bucket.options}
    expected = [by_split(DS) for _ in weeks(DS)]
    assert [result.version for result in weeks(url, **storage)] == [1, 2, 3, 4, 5, 6, 7]
    assert [version_rows(url, number, **storage) for number in range(1, 8)] == expected
    cocoshard.tag(url, "early", version=2, **storage)
    cocoshard.curate(url, keep=0, **storage)
    assert cocoshard.restore(f"{url}@early", **storage).restored == 2
    assert by_split(bucket.download("ds", Path("back"))) == expected[1]
    assert cocoshard.verify(url, **storage).differences == ()


def test_a_large_shard_is_kept_without_its_pictures():
    """It has several row groups, with several pages each."""
    source = export("w1", keys := [f"k{n}" for n in range(70)])
    for key in keys:
        with open(source / f"{key}.png", "ab") as file:
            file.write(photo(key) * 80)
    add(source)
    first, before = shards(), room(DS)
    cocoshard.curate(DS, rename={"cat": "lion"})
    assert room(DS) < 1.01 * before
    cocoshard.restore(DS)
    assert shards() == first


def test_info_gives_times_and_tags():
    add(export("w1", "a"))
    assert run("tag", DS, "v1.0").stdout.splitlines()[1:] == ["  v1.0: version 1"]
    described = cocoshard.info(DS)
    assert [(v["version"], v["tags"]) for v in described.versions] == [(2, []), (1, ["v1.0"])]
    made = datetime.strptime(described.versions[1]["time"], "%Y-%m-%dT%H:%M:%S%z")
    assert timedelta(0) <= datetime.now(timezone.utc) - made < timedelta(hours=1)
    assert (described.keep, "  1 @v1.0: 20" in run("info", DS).stdout) == (None, True)


def test_keep_frees_the_room_but_leaves_what_a_tag_needs():
    add(export("w1", "ab"))
    cocoshard.tag(DS, "paper")
    add(export("w2", "cd"))
    add(export("w3", "e"))
    cocoshard.remove(DS, source="w2")
    cocoshard.remove(DS, image="a.png")
    cocoshard.curate(DS, rename={"cat": "lion"}, keep=1)
    assert numbers(DS) == [7, 6, 1]
    assert [copies(DS, photo(key)) for key in "abcde"] == [1, 1, 0, 0, 1]
    cocoshard.remove(DS, image="b.png", keep=0)
    assert numbers(DS) == [8, 1]
    cocoshard.build("ds@paper", "pinned")
    assert keys_in("pinned") == ["a", "b"]
    assert len(version_rows(DS, "paper")["train"]) == 2
    assert cocoshard.tag(DS, "paper", delete=True).tags == {}
    assert (numbers(DS), cocoshard.info(DS).kept_size, copies(DS, photo("a"))) == ([9], 0, 0)
    add(export("w4", "f"), keep="all")
    add(export("w5", "g"))
    assert (numbers(DS), cocoshard.verify(DS).differences) == ([11, 10, 9], ())


def test_a_tag_stays_where_it_is():
    add(export("w1", "a"))
    cocoshard.tag(DS, "paper")
    before = snapshot(DS)
    assert cocoshard.tag(DS, "paper").tags == {"paper": 1}
    assert snapshot(DS) == before
    add(export("w2", "b"))
    with pytest.raises(CocoshardError, match=r"is version 1 already.*--delete"):
        cocoshard.tag(DS, "paper")
    assert cocoshard.tag("ds@3", "later").tags == {"paper": 1, "later": 3}
    assert cocoshard.restore(DS, version="paper").restored == 1
    assert (keys_in(DS), numbers(DS)[0]) == (["a"], 5)
    assert cocoshard.info("ds@later").rows == {"train": 2}


@pytest.mark.parametrize(
    "name", ["7", "1.5", "1e5", "a/b", "..", "a..b", "", "a b", "a@b", "-a", "main", "x.zip", 7]
)
def test_a_tag_cannot_be_taken_for_a_number_or_a_path(name):
    with pytest.raises(CocoshardError, match="cannot be a tag"):
        cocoshard.tag(DS, name)


@pytest.mark.parametrize(
    "act",
    [
        lambda: cocoshard.info("ds@papre"),
        lambda: cocoshard.info("ds@9"),
        lambda: cocoshard.build("ds@papre", "copy"),
        lambda: cocoshard.restore(DS, version="papre"),
        lambda: cocoshard.load_dataset("ds", revision="papre"),
        lambda: cocoshard.tag(DS, "other", version=9),
    ],
)
def test_an_unknown_tag_or_version_lists_those_that_there_are(act):
    add(export("w1", "a"))
    cocoshard.tag(DS, "paper")
    with pytest.raises(CocoshardError, match=r"it has: 2, 1\. Its tags: paper\."):
        act()


def test_restore_undoes_the_last_change_and_not_a_tag_or_a_format():
    add(export("w1", "a"))
    add(export("w2", "b"))
    cocoshard.tag(DS, "paper")
    cocoshard.restore(DS)
    assert keys_in(DS) == ["a"]
    cocoshard.write_state(DS)
    cocoshard.restore(DS)
    assert keys_in(DS) == ["a", "b"]
    cocoshard.curate(DS, freeze="train")
    cocoshard.restore(DS)
    assert (keys_in(DS), cocoshard.info(DS).rules) == (["a", "b"], ())


def test_small_shards_join_and_keep_their_rows_ids_and_problems():
    for week in range(14):
        source = export(f"w{week}", [f"k{week}", f"l{week}"])
        edit_json(source / JSON, lambda data: data["annotations"][0].update(bbox=[30, 2, 90, 5]))
        before = by_split(DS).get("train", []) if week else []
        add(source)
        assert by_split(DS)["train"][:-2] == before
        assert len(shards()) <= 5
    assert len(cocoshard.check(DS).details) == 14
    assert add(*(f"w{week}" for week in range(14))).version == 14
    assert add(export("w3", ["k3", "l3"])).changes["changed"] == 1
    assert len(cocoshard.check(DS).details) == 13
    assert cocoshard.remove(DS, source="w5").changes["removed"] == 2
    assert cocoshard.verify(DS, against="w6").differences == ()
    assert [len(version_rows(DS, n)["train"]) for n in (1, 6, 11)] == [2, 12, 22]


@pytest.mark.slow
def test_the_history_of_many_small_adds_grows_linearly():
    sizes = {}
    for week in range(1, 121):
        add(export(f"w{week}", [f"k{week}"]))
        shutil.rmtree(f"w{week}")
        sizes[week] = room(DS)
    assert sizes[120] - sizes[80] < 1.25 * (sizes[80] - sizes[40])
    assert [len(version_rows(DS, n)["train"]) for n in (1, 77, 119)] == [1, 77, 119]
    # A version that is kept as a difference from one that expires stays whole.
    cocoshard.tag(DS, "paper", version=77)
    cocoshard.curate(DS, keep=3)
    assert numbers(DS)[-4:] == [119, 118, 117, 77]
    for number in (117, 77):
        cocoshard.restore(copy := shutil.copytree(DS, f"copy{number}"), version=number)
        assert cocoshard.export(copy, f"out{number}").rows == {"train": number}

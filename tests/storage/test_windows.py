"""What Windows and macOS do to files, simulated."""

import csv
import errno
import json
import os

import pytest

import cocoshard
from support.readers import parquet_rows
from support.sources import coco, image, picture, snapshot, write_source
from support.versions import assert_finished, by_split, views, write_version

NAMES = ["a.jpg", "A.jpg", 'q?*"<>|:.jpg', "con.jpg", "Sub./NUL.b.jpg", "sub./x.jpg", "a~2.jpg"]


@pytest.fixture
def windows_disk(monkeypatch):
    """As far as asking the disk shows."""
    mkdir, exists = os.mkdir, os.path.exists

    def strict_mkdir(path, *more, **options):
        if "?" in str(path):
            raise OSError(errno.EINVAL, "Invalid argument")
        mkdir(path, *more, **options)

    monkeypatch.setattr(os, "mkdir", strict_mkdir)
    monkeypatch.setattr(os.path, "exists", lambda path: exists(path) or exists(str(path).lower()))


@pytest.fixture(params=["", "images/"], ids=["by name", "by path"])
def odd_names(request, tmp_path, out):
    data = coco([image(n, name) for n, name in enumerate(NAMES)])
    write_source(tmp_path / "s", data)
    with open(tmp_path / "s/metadata.csv", "w", newline="") as table:
        rows = [(request.param * (n > 1) + name, n) for n, name in enumerate(NAMES)]
        csv.writer(table).writerows([("file_name", "n"), *rows])
    cocoshard.build(tmp_path / "s", out)
    return data


def test_an_export_gets_safe_names_that_its_records_follow(odd_names, windows_disk, tmp_path, out):
    back = tmp_path / "back"
    for _ in range(2):
        (note,) = cocoshard.export(out, back).notes
        assert "6 files" in note and "'images/A.jpg' is 'images/A~2.jpg'" in note
        names = [r["file_name"] for r in json.loads((back / "coco.json").read_bytes())["images"]]
        assert names == [
            *("a.jpg", "A~2.jpg", "q%3F%2A%22%3C%3E%7C%3A.jpg", "%63on.jpg"),
            *("Sub%2E/%4EUL.b.jpg", "Sub%2E/x.jpg", "a~2~2.jpg"),
        ]
        assert snapshot(back / "images") == {name: picture(n) for n, name in enumerate(names)}
    assert cocoshard.build(back, tmp_path / "again").problems == {}
    rows = [(row["image"]["bytes"], row["n"]) for row in parquet_rows(tmp_path / "again")]
    assert rows == [(picture(n), n) for n in range(len(NAMES))]


def test_a_disk_that_takes_any_name_gets_the_sources(odd_names, tmp_path, out):
    assert cocoshard.export(out, tmp_path / "back").notes == ()
    assert json.loads((tmp_path / "back/coco.json").read_bytes()) == odd_names
    assert snapshot(tmp_path / "back/images") == snapshot(tmp_path / "s/images")


def test_the_sources_of_a_dataset_get_safe_names_too(tmp_path, out, windows_disk):
    source = write_source(tmp_path / "w1", coco([image(1, "a.jpg"), image(2, "A.jpg")]))
    cocoshard.add(out, source)
    cocoshard.export(out, tmp_path / "back")
    records = json.loads((tmp_path / "back/w1/coco.json").read_bytes())["images"]
    found = [(tmp_path / "back/w1/images" / r["file_name"]).read_bytes() for r in records]
    assert (records[1]["file_name"], found) == ("A~2.jpg", [picture(0), picture(1)])


@pytest.fixture
def versions(tmp_path):
    sources = [write_version(tmp_path / f"v{version}", version) for version in (0, 1)]
    for version, source in enumerate(sources):
        cocoshard.build(source, tmp_path / f"clean{version}")
    return sources, [by_split(tmp_path / f"clean{version}") for version in (0, 1)]


def hold(patch, file, operations):
    def refusing(real):
        def operation(path, *more, **options):
            if str(path) == str(file):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return real(path, *more, **options)

        return operation

    for name in operations:
        patch.setattr(os, name, refusing(getattr(os, name)))


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("pattern", ["data/train-*", "train/*.arrow"])
def test_publishing_finishes_around_a_file_that_is_held(versions, out, monkeypatch, pattern, keep):
    sources, rows = versions
    cocoshard.build(sources[0], out, format="both", keep=keep)
    (file,) = out.glob(pattern)
    with monkeypatch.context() as patch:
        hold(patch, file, ["remove", "replace"])
        for _ in range(2):
            notes = cocoshard.build(sources[1], out).notes
            assert sum(f"holds the old {file.parent.name}/{file.name}" in n for n in notes) == 1
        seen = views(out)
        assert seen["load_dataset"] == seen["load_from_disk"] == rows[1]
        assert not list(out.rglob("*unfinished*")) and not cocoshard.verify(out)
    assert not any("holds" in note for note in cocoshard.build(sources[1], out).notes)
    assert_finished(out, rows[1])
    if keep:
        cocoshard.restore(out)
        assert_finished(out, rows[0])


def test_a_version_whose_file_is_held_can_be_restored(versions, out, monkeypatch):
    sources, rows = versions
    cocoshard.build(sources[0], out, format="both")
    hold(monkeypatch, next(out.glob("train/*.arrow")), ["remove", "replace"])
    cocoshard.build(sources[1], out)
    cocoshard.restore(out)
    assert_finished(out, rows[0])


def test_a_held_file_that_can_be_renamed_gets_out_of_the_way(versions, out, monkeypatch):
    sources, rows = versions
    cocoshard.build(sources[0], out, format="both", keep=0)
    hold(monkeypatch, next(out.glob("data/train-*")), ["remove"])
    assert not any("holds" in note for note in cocoshard.build(sources[1], out).notes)
    assert_finished(out, rows[1])


def test_the_files_that_macos_leaves_on_exfat_are_ignored(versions, out):
    def litter():
        for path in list(out.rglob("[!.]*")):
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")

    sources, rows = versions
    cocoshard.build(sources[0], out)
    (out / "data/._train-0-unfinished-1.parquet").write_bytes(b"")
    litter()
    assert cocoshard.build(sources[0], out).shards_written == 0
    cocoshard.build(sources[1], out)
    litter()
    cocoshard.write_state(out)
    assert cocoshard.verify(out, against=sources[1])
    seen = views(out)
    assert seen["load_dataset"] == seen["load_from_disk"] == rows[1]
    cocoshard.restore(out, version=1)
    assert views(out)["load_dataset"] == rows[0]

"""What Windows and macOS do to files, simulated."""

import csv
import errno
import json
import os

import pytest

import cocoshard
from support.readers import parquet_rows
from support.sources import coco, image, picture, snapshot, write_source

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

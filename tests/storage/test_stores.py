"""What every kind of store must do, and the commands on each."""

import json
import os
import random
import shutil

import datasets
import pytest

import cocoshard
from cocoshard.base.errors import MissingFileError
from cocoshard.storage.locations import open_store
from support.readers import parquet_rows, raw_rows
from support.sources import coco, image, picture, snapshot, write_files, write_source
from support.stores import PASSWORD


def pictures(rows):
    return [(row["image_id"], row["image"]["bytes"], row["objects"]["bbox"]) for row in rows]


def expected(*shades):
    return [(n, picture(shade), [[1, 2, 10, 12.5]]) for n, shade in enumerate(shades, 1)]


def stored(remote, path, tmp_path):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    return pictures(parquet_rows(write_files(tmp_path / "copy", remote.files(path))))


def test_the_operations(remote, tmp_path):
    store, odd = open_store(remote.url("top"), remote.options), "a/b c+é%20.txt"
    assert (list(store.walk()), store.stat("x"), store.read_if_present("x")) == ([], None, None)
    remote.write("top2/beside", b"no")
    store.write(odd, b"old")
    store.write(odd, b"0123456789")
    store.write("a/deep/empty", b"")
    assert store.sizes("a") == {odd: 10}
    assert (store.subfolders(""), store.subfolders("a")) == ({"a"}, {"a/deep"})
    listed = dict(store.walk())
    assert listed.keys() == {odd, "a/deep/empty"}
    assert (store.stat(odd), store.stat("a")) == (listed[odd], None)
    assert store.read_unchanged(odd, *listed[odd]) == b"0123456789"
    spans = [(0, 2), (3, 5), (8, 99), (7, None), (4, 4)]
    assert [store.read(odd, *span) for span in spans] == [b"01", b"34", b"89", b"789", b""]
    assert store.read("a/deep/empty") == b""
    created = [store.create("once", data) for data in (b"first", b"second", b"first")]
    assert created == [True, False, True]

    large = random.Random(0).randbytes(300_000)
    with store.workspace("") as folder:
        store.put(str(write_files(tmp_path / folder, {"large": large}) / "large"), "b/large")
    assert store.read("b/large", 10, 20) == large[10:20]
    with store.open("b/large") as file:
        assert (file.seek(-5, os.SEEK_END), file.read()) == (299_995, large[-5:])
    store.copy("b/large", "c/copy")
    store.move(odd, "b/large")
    for absent in (store.read, store.open):
        with pytest.raises(MissingFileError):
            absent(odd)
    for absent in (store.move, store.copy):
        with pytest.raises(MissingFileError):
            absent(odd, "c/never")
    store.delete(odd)
    store.delete_folder("a")
    assert remote.files("top") == {"once": b"first", "b/large": b"0123456789", "c/copy": large}


@pytest.mark.parametrize("has_links", [True, False])
def test_a_copy_on_a_disk_outlives_its_original(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    store = open_store(write_files(tmp_path, {"a": b"1", "kept/b": b"in the way"}))
    store.copy("a", "kept/b")
    assert (tmp_path / "a").samefile(tmp_path / "kept/b") == has_links
    store.write("a", b"2")
    assert snapshot(tmp_path) == {"a": b"2", "kept/b": b"1"}


def test_a_dataset_lives_in_the_store(remote, tmp_path):
    data = coco([image(1), image(2), image(3)])
    source = remote.upload(write_source(tmp_path / "s", data), "my source")
    url, options = remote.url("out"), {"max_shard_size": 1, "workers": 2, **remote.storage}
    result = cocoshard.build(source, url, **options)
    assert (result.shards_written, result.problems, result.notes) == (3, {}, ())
    assert stored(remote, "out", tmp_path) == expected(0, 1, 2)
    before = remote.files("out")
    assert cocoshard.build(source, url, **options).shards_written == 0
    assert remote.files("out") == before

    remote.write("my source/images/2.jpg", picture(99, format="PNG"))
    assert cocoshard.build(source, url, **options).shards_written == 1
    rows = expected(0, 1, 2)
    rows[1] = (2, picture(99, format="PNG"), rows[1][2])
    assert stored(remote, "out", tmp_path) == rows
    assert cocoshard.verify(url, against=source, **remote.storage)

    cocoshard.write_state(url, **remote.storage)
    if not remote.folder:
        loaded = datasets.load_from_disk(url, storage_options=dict(remote.options))
        assert pictures(raw_rows(loaded["train"])) == rows
    loaded = cocoshard.load_dataset(url, split="train", **remote.storage)
    assert pictures(raw_rows(loaded)) == rows
    cocoshard.export(url, remote.url("back"), **remote.storage)
    back = remote.files("back")
    assert (json.loads(back["coco.json"]), back["images/2.jpg"]) == (data, rows[1][1])

    week = write_source(tmp_path / "w", coco([image(1)]), {"images/1.jpg": picture(50)})
    cocoshard.add(url, remote.upload(week, "week"), **remote.storage)
    added = stored(remote, "out", tmp_path)
    assert (added[:3], [row[1] for row in added[3:]]) == (rows, [picture(50)])
    cocoshard.restore(url, **remote.storage)
    assert stored(remote, "out", tmp_path) == rows
    files = remote.files("out")
    assert not [path for path in files if "staging" in path or "partial" in path]
    secrets = [b"s3cr", b"AccountKey"]
    assert not [path for path, data in files.items() if any(s in data for s in secrets)]
    assert "s3cr" not in repr(result)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_in_the_store(remote, tmp_path, out, kind):
    archive = shutil.make_archive(tmp_path / "s", kind, write_source(tmp_path / "s"))
    remote.write(f"s.{kind}", (tmp_path / archive).read_bytes())
    cocoshard.build(remote.url(f"s.{kind}"), out, **remote.storage)
    assert pictures(parquet_rows(out)) == expected(0, 1)


def test_an_image_that_is_replaced_by_one_of_its_size_is_noticed(cloud):
    store = open_store(cloud.root, cloud.options)
    cloud.write("a.jpg", b"one")
    listed = store.stat("a.jpg")
    cloud.write("a.jpg", b"two")
    assert store.read_unchanged("a.jpg", *listed) is None


def test_a_file_system_that_gives_short_reads_gives_whole_images(tmp_path, monkeypatch):
    store, read = open_store(tmp_path), os.read
    (tmp_path / "a.jpg").write_bytes(b"0123456789")
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", lambda descriptor, _: read(descriptor, 4))
        assert store.read_unchanged("a.jpg", *store.stat("a.jpg")) == b"0123456789"


def test_a_missing_bucket_is_named_and_not_created(cloud, tmp_path, out):
    absent = f"{cloud.root}-absent"
    for source, output in ((write_source(tmp_path / "s"), f"{absent}/x"), (f"{absent}/x", out)):
        with pytest.raises(cocoshard.CocoshardError, match="(bucket|container) does not exist"):
            cocoshard.build(source, output, **cloud.storage)
    assert not cloud.fs.exists(absent)


def test_names_with_marks_that_urls_use(cloud, tmp_path, out):
    names = ["what?.jpg", "no#1.jpg", "50%25 a+b.jpg"]
    source = write_source(tmp_path / "s", coco([image(n, name) for n, name in enumerate(names, 1)]))
    store = open_store(cloud.url("s"), cloud.options)
    for path, data in snapshot(source).items():
        store.write(path, data)
    assert cocoshard.build(cloud.url("s"), out, **cloud.storage).problems == {}
    assert pictures(parquet_rows(out)) == expected(0, 1, 2)


def test_an_azure_source_into_s3(azure, s3, tmp_path):
    source = azure.upload(write_source(tmp_path / "s"), "s")
    apart = {"source_storage_options": azure.options, **s3.storage}
    together = {"storage_options": azure.options | s3.options}
    for name, options in (("apart", apart), ("together", together)):
        cocoshard.build(source, s3.url(name), **options)
        assert stored(s3, name, tmp_path) == expected(0, 1)
        assert cocoshard.verify(s3.url(name), against=source, **options)
        assert not any(b"AccountKey" in data for data in s3.files(name).values())


@pytest.mark.parametrize("server", ["ftp", "sftp"])
def test_a_password_is_used_as_pasted_and_never_shown(request, server, tmp_path, out, capfd):
    remote = request.getfixturevalue(server)
    remote.upload(write_source(tmp_path / "s"), "s")
    host = remote.root.rpartition("@")[2]
    cocoshard.build(f"{server}://ann:{PASSWORD}@{host}/s", out, **remote.storage)
    assert pictures(parquet_rows(out)) == expected(0, 1)
    remote.write("other/notes.txt", b"")
    for url, message in (
        (f"{server}://ann:s3cr-wrong@{host}/s", "credentials were not accepted"),
        (remote.url("nothing"), f"{server}://ann@{host}/nothing does not exist"),
        (remote.url("other"), "No COCO JSON"),
        (f"{server}://ann:{PASSWORD}@127.0.0.1:9/s", "unreachable"),
    ):
        with pytest.raises(cocoshard.CocoshardError, match=message) as error:
            cocoshard.check(url, **remote.storage)
        assert "s3cr" not in str(error.value)
    assert "s3cr" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("server", ["ftp", "sftp"])
def test_a_connection_that_was_closed_is_opened_again(request, server, short_waits):
    remote = request.getfixturevalue(server)
    remote.write("a", b"1")
    store = open_store(remote.root, remote.options)
    assert store.read("a") == b"1"
    store.fs.client.close() if server == "sftp" else store.fs.ftp.sock.shutdown(2)
    assert store.read("a") == b"1"


def test_an_ftp_folder_that_may_not_be_listed_is_not_taken_for_empty(ftp):
    ftp.write("s/val/a.json", b"{}")
    ftp.authorizer.override_perm("ann", str(ftp.folder / "s/val"), "e", recursive=True)
    with pytest.raises(cocoshard.CocoshardError, match="Cannot list .*/s/val: 550"):
        cocoshard.check(ftp.url("s"))


def test_links_on_an_sftp_server_are_followed(sftp, tmp_path, out):
    sftp.upload(write_source(tmp_path / "s"), "s")
    (sftp.folder / "s/images").rename(sftp.folder / "elsewhere")
    (sftp.folder / "s/images").symlink_to("../elsewhere")
    (sftp.folder / "s/loop").symlink_to(".")
    assert cocoshard.build(sftp.url("s"), out, **sftp.storage).problems == {}
    assert pictures(parquet_rows(out)) == expected(0, 1)

"""A public repo gets no GPS coordinates and no home folder, unless that is asked for."""

import pytest

import cocoshard
from cocoshard import CocoshardError
from support.private import gps_exif, holding, photo, voc
from support.sources import annotation, coco, image, write_files


@pytest.fixture
def source(tmp_path):
    files = {f"{n}.jpg": photo(n, exif=gps_exif()) if n < 3 else photo(n) for n in (1, 2, 3)}
    files |= {"1.xml": voc(["cat"]), "2.xml": voc(["cat"])}
    files["3.xml"] = voc(["cat"], r"C:\Users\someone\3.jpg")
    write_files(tmp_path / "voc", files)
    return tmp_path / "voc"


def test_a_push_stops_before_it_makes_a_public_repo(hub, client, repo_id, source, out):
    cocoshard.build(source, out)
    with pytest.raises(CocoshardError) as error:
        client.push(out, repo_id, public=True)
    for words in (
        "coordinates in 2 images",
        "in 1 place",
        "someone",
        "3.jpg",
        "--scrub",
        "--as-is",
    ):
        assert words in str(error.value)
    assert not hub.repos and not hub.uploads
    cocoshard.curate(out, scrub=True)
    assert not client.push(out, repo_id, public=True).private
    write_files(out.parent / "repo", hub.repos[repo_id].files)
    assert holding(out.parent / "repo", b"someone") == []


def test_only_what_would_be_uploaded_counts(hub, client, repo_id, source, out, tmp_path):
    cocoshard.add(out, source, max_shard_size=1)
    repo = hub.add_repo(repo_id)
    with pytest.raises(CocoshardError, match="GPS"):
        client.push(out, repo_id)
    assert len(repo.commits) == 1 and not hub.uploads
    client.push(out, repo_id, as_is=True)
    write_files(tmp_path / "more", {"4.jpg": photo(4), "4.xml": voc(["cat"])})
    cocoshard.add(out, tmp_path / "more", to_split="test")
    assert client.push(out, repo_id).rows == {"train": 3, "test": 1}


def test_a_private_repo_takes_anything(client, repo_id, source, out):
    cocoshard.build(source, out)
    assert client.push(out, repo_id).private
    assert client.add(f"hf://datasets/{repo_id}", source, name="again").rows == {"train": 3}


@pytest.mark.parametrize("command", ["build", "add"])
def test_writing_straight_to_a_public_repo_stops_too(hub, client, repo_id, source, command):
    repo, url = hub.add_repo(repo_id), f"hf://datasets/{repo_id}"
    arguments = (source, url) if command == "build" else (url, source)
    with pytest.raises(CocoshardError, match="GPS"):
        getattr(client, command)(*arguments)
    assert len(repo.commits) == 1 and not hub.uploads
    assert getattr(client, command)(*arguments, scrub=True).rows == {"train": 3}


@pytest.mark.parametrize("holder", ["label file", "problem"])
def test_overridden_annotations_are_looked_at_too(hub, client, repo_id, tmp_path, holder):
    repo, url, path = hub.add_repo(repo_id), f"hf://datasets/{repo_id}", r"C:\Users\someone\1.jpg"
    objects = [annotation(1, 1), annotation(2, 1, bbox=path)]
    labels = {
        "label file": {"1.xml": voc(["cat"], path)},
        "problem": {"coco.json": coco([image(1, width=200, height=100)], objects)},
    }
    sources = [
        write_files(tmp_path / "first", {"1.jpg": photo(1), **labels[holder]}),
        write_files(tmp_path / "second", {"1.jpg": photo(1), "1.xml": voc(["cat", "owl"])}),
    ]
    with pytest.raises(CocoshardError, match="home folder's path.*someone"):
        client.add(url, sources)
    assert len(repo.commits) == 1 and not hub.uploads
    client.add(url, sources, scrub=True)
    assert holding(write_files(tmp_path / "repo", repo.files), b"someone") == []


def test_a_shared_file_is_looked_at_and_a_camera_without_a_fix_passes(
    client, repo_id, tmp_path, out
):
    files = {"images/1.jpg": photo(1, exif=gps_exif((0.0, 0.0, 0.0), (0.0, 0.0, 0.0)))}
    files |= {
        "labels/1.txt": b"0 .5 .5 .2 .2",
        "data.yaml": b"# /home/someone/x\nnames: [cat]\ntrain: images",
    }
    write_files(tmp_path / "yolo", files)
    cocoshard.build(tmp_path / "yolo", out)
    with pytest.raises(CocoshardError, match="publish a home folder's path in 1 place"):
        client.push(out, repo_id, public=True)


def test_a_push_names_no_source_that_was_removed(hub, client, repo_id, source, out, tmp_path):
    write_files(tmp_path / "bad-batch", {"4.jpg": photo(4), "4.xml": voc(["cat"])})
    cocoshard.add(out, [source, tmp_path / "bad-batch"])
    cocoshard.remove(out, source="bad-batch")
    client.push(out, repo_id)
    write_files(tmp_path / "repo", hub.repos[repo_id].files)
    assert holding(tmp_path / "repo", b"bad-batch") == []

"""`write_state`, on cocoshard's outputs and on those of stock builders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from datasets import ClassLabel, Features, Image, Sequence, Value

import cocoshard
from cocoshard import CocoshardError
from support.readers import parquet_rows, raw_rows, run
from support.sources import picture, snapshot, write_files
from support.stopping import stopping_points

both_formats = pytest.mark.parametrize("form", ["arrow", "parquet"])


def prepare(out, splits, features=None, form="arrow", name="words", **options):
    """The stock `download_and_prepare` of a builder that yields these rows."""

    class Stock(datasets.GeneratorBasedBuilder):
        DEFAULT_WRITER_BATCH_SIZE = 2

        def _info(self):
            return datasets.DatasetInfo(features=features, description="Made to order")

        def _split_generators(self, _):
            return [datasets.SplitGenerator(split, {"split": split}) for split in splits]

        def _generate_examples(self, split):
            yield from enumerate(splits[split])

    builder = Stock(dataset_name=name, storage_options=options.get("storage_options"))
    builder.download_and_prepare(
        str(out), file_format=form, download_mode="force_redownload", **options
    )
    return out


def words(count, word="old"):
    return [{"text": f"{word} {n}"} for n in range(count)]


def loaded(path, **options):
    found = datasets.load_from_disk(str(path), **options)
    return {split: raw_rows(dataset) for split, dataset in found.items()}


def overlay(out, *arguments, **options):
    """Another run over the same files, which like a run on S3 deletes nothing."""
    other = prepare(out.parent / "other", *arguments, **options)
    shutil.copytree(other, out, dirs_exist_ok=True)
    shutil.rmtree(other)


def test_our_parquet_gets_an_arrow_copy_once(sample, out):
    cocoshard.build(sample, out)
    assert cocoshard.write_state(out).bytes_written > 0
    assert loaded(out)["train"] == parquet_rows(out, "train")
    before = snapshot(out)
    assert cocoshard.write_state(out).bytes_written == 0
    assert snapshot(out) == before


def test_our_parquet_on_s3_opens_without_the_source(sample, bucket):
    url, options = bucket.url("coco"), {"storage_options": bucket.options}
    first = min((sample).rglob("*.jpg")).read_bytes()
    builder = cocoshard.load_dataset_builder(sample)
    builder.download_and_prepare(url, file_format="parquet", **options)
    shutil.rmtree(sample)
    rows = cocoshard.write_state(url, **options).rows
    found = datasets.load_from_disk(url, **options)
    assert found.num_rows == rows
    assert found["train"][0]["image"].size == tuple(
        found["train"][0][k] for k in ("width", "height")
    )
    assert first in [row["image"]["bytes"] for split in found.values() for row in raw_rows(split)]


@both_formats
def test_the_stock_text_builder_on_s3(tmp_path, bucket, form):
    source = write_files(tmp_path / "text", {"a.txt": "one\ntwo\n", "b.txt": "three\n"})
    files = {"train": str(source / "a.txt"), "test": str(source / "b.txt")}
    url, options = bucket.url("text"), {"storage_options": bucket.options}
    builder = datasets.load_dataset_builder("text", data_files=files)
    builder.download_and_prepare(url, file_format=form, **options)
    shutil.rmtree(source)
    done = run("write-state", url, "--json", *bucket.flags)
    assert json.loads(done.stdout)["rows"] == {"train": 2, "test": 1}
    assert loaded(url, **options) == {
        "train": [{"text": "one"}, {"text": "two"}],
        "test": [{"text": "three"}],
    }
    assert cocoshard.write_state(url, **options).bytes_written == 0


@both_formats
@pytest.mark.parametrize("name", ["words", "my-train [v1.2] é+"])
def test_splits_shards_and_odd_names(out, form, name):
    splits = {"train": words(9), "train.clean": words(1, "a"), "données_2": words(3), "data": []}
    prepare(out, splits, Features(text=Value("string")), form, name, max_shard_size=20)
    theirs = snapshot(out)
    assert any("-of-" in path for path in theirs)
    assert cocoshard.write_state(out).rows == {split: len(rows) for split, rows in splits.items()}
    assert loaded(out) == splits
    assert datasets.load_from_disk(out / "train").info.description == "Made to order"
    after = snapshot(out)
    assert after.items() >= theirs.items()
    times = [path.stat().st_mtime_ns for path in sorted(out.rglob("*"))]
    assert cocoshard.write_state(out).bytes_written == 0
    assert [path.stat().st_mtime_ns for path in sorted(out.rglob("*"))] == times


@both_formats
def test_features_are_kept_and_spelled_for_every_version(out, form):
    features = Features(
        label=ClassLabel(names=["no", "yes"]),
        box=Sequence(Value("float32"), length=2),
        spans=[{"at": Value("int8"), "tags": Sequence(ClassLabel(names=["x", "y"]))}],
        pages=[[{"n": Value("int8")}]],
        answers=Sequence({"text": Value("string")}),
        grid=datasets.Array2D((1, 2), "int32"),
        when=Value("timestamp[s]"),
        pair=datasets.Translation(["de", "en"]),
    )
    row = {
        "label": 1,
        "box": [1.0, 2.5],
        "spans": [{"at": 3, "tags": [1, 0]}],
        "when": 86400,
        "pages": [[{"n": 1}]],
        "answers": {"text": ["a"]},
        "grid": [[1, 2]],
        "pair": {"de": "ja", "en": "yes"},
    }
    cocoshard.write_state(prepare(out, {"train": [row]}, features, form))
    found = datasets.load_from_disk(out)["train"]
    assert found.features == features
    assert found[0] == datasets.Dataset.from_dict({k: [v] for k, v in row.items()}, features)[0]
    for content in snapshot(out / "train").values():
        assert b'"List"' not in content
        assert b"shard_lengths" not in content


def test_an_output_of_datasets_5_is_respelled(out):
    prepare(out, {"train": [{"tags": [{"n": 1}]}]})
    info = json.loads((out / "dataset_info.json").read_text())
    item = {"n": {"names": ["a", "b"], "_type": "ClassLabel"}}
    info["features"] = {"tags": {"feature": item, "_type": "List"}}
    info["splits"]["train"]["original_shard_lengths"] = [1]
    write_files(out, {"dataset_info.json": info})
    cocoshard.write_state(out)
    assert datasets.load_from_disk(out)["train"].features == Features(
        tags=[{"n": ClassLabel(names=["a", "b"])}]
    )


@pytest.mark.parametrize("count", [1, 5])
def test_a_rerun_follows_the_output_and_ignores_stale_shards(out, count):
    prepare(out, {"train": words(9), "test": words(1)}, max_shard_size=20)
    cocoshard.write_state(out)
    datasets.load_from_disk(out)["train"].map(lambda row: row)
    theirs = write_files(out, {"test/notes.txt": "mine"}) and set(out.glob("*/cache-*"))
    overlay(out, {"train": words(count, "new")}, max_shard_size=20)
    cocoshard.write_state(out)
    assert loaded(out) == {"train": words(count, "new")}
    assert datasets.load_from_disk(out)["train"].map(lambda row: row)[0] == {"text": "new 0"}
    assert list(snapshot(out / "test")) == ["notes.txt"]
    assert theirs and all(path.exists() for path in theirs)


def test_of_two_formats_the_later_run_counts(out):
    prepare(out, {"train": words(2)})
    os.utime(out / "words-train.arrow", (0, 0))
    overlay(out, {"train": words(2, "new")}, form="parquet")
    cocoshard.write_state(out)
    assert loaded(out) == {"train": words(2, "new")}
    os.utime(out / "words-train.parquet", (0, 0))
    with pytest.raises(CocoshardError, match="which is current"):
        cocoshard.write_state(out)


@pytest.fixture
def linked(tmp_path, out):
    """An Arrow output that holds the paths of `photos`, and no bytes."""
    photos = write_files(tmp_path / "photos", {f"{n}.jpg": picture(n) for n in range(3)})
    a, b, c = (str(photos / f"{n}.jpg") for n in range(3))
    features = Features(image=Image(), views=[{"crops": Sequence(Image())}])
    rows = [
        {"image": a, "views": [{"crops": [b, {"bytes": picture(9), "path": None}]}]},
        {"image": None, "views": None},
        {"image": c, "views": []},
    ]
    prepare(out, {"train": rows[1:2], "test": rows}, features)
    return photos


def test_image_paths_are_embedded_at_any_depth(linked, out):
    assert cocoshard.write_state(out).images_embedded == 3
    shutil.rmtree(linked)
    assert cocoshard.write_state(out).bytes_written == 0
    first, empty, last = loaded(out)["test"]
    assert first["image"] == {"bytes": picture(0), "path": "0.jpg"}
    assert [crop["bytes"] for crop in first["views"][0]["crops"]] == [picture(1), picture(9)]
    assert (empty, last["image"]["bytes"]) == ({"image": None, "views": None}, picture(2))
    assert datasets.load_from_disk(out)["test"][0]["views"][0]["crops"][0].size == (40, 30)


def test_an_edited_image_is_embedded_again(linked, out):
    cocoshard.write_state(out)
    (linked / "0.jpg").write_bytes(picture(7, (80, 60)))
    cocoshard.write_state(out)
    assert loaded(out)["test"][0]["image"]["bytes"] == picture(7, (80, 60))


@pytest.mark.parametrize(
    ("harm", "message"),
    [(Path.unlink, "is gone"), (lambda path: path.write_text("private"), "not an image")],
)
def test_a_lost_image_is_named_and_nothing_is_left(linked, out, harm, message):
    harm(linked / "1.jpg")
    before = snapshot(out)
    with pytest.raises(CocoshardError, match=f"test.arrow.*1.jpg.*views.crops.*{message}"):
        cocoshard.write_state(out)
    assert snapshot(out) == before


def test_images_in_archives_and_buckets_are_embedded(tmp_path, out, bucket):
    photos = write_files(tmp_path / "photos", {"a.jpg": picture(1)})
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    paths = [f"zip://a.jpg::{archive}", bucket.upload(photos, "photos") + "/a.jpg"]
    prepare(out, {"train": [{"image": path} for path in paths]}, Features(image=Image()))
    cocoshard.write_state(out, storage_options=bucket.options)
    assert [row["image"]["bytes"] for row in loaded(out)["train"]] == [picture(1)] * 2


@pytest.mark.slow
def test_embedding_takes_bounded_memory(tmp_path, out):
    large = write_files(tmp_path, {"large.jpg": picture() + bytes(4 << 20)}) / "large.jpg"
    prepare(out, {"train": [{"image": str(large)}]}, Features(image=Image()))
    shard = out / "words-train.arrow"
    table = pa.ipc.open_stream(shard.read_bytes()).read_all().take([0] * 40)
    with pa.ipc.new_stream(shard, table.schema) as writer:
        writer.write_table(table)
    info = json.loads((out / "dataset_info.json").read_text())
    info["splits"]["train"]["num_examples"] = 40
    write_files(out, {"dataset_info.json": info})
    script = (
        "import sys, cocoshard, pyarrow; print(cocoshard.write_state(sys.argv[1]).bytes_written,"
        "pyarrow.default_memory_pool().max_memory())"
    )
    written, peak = map(int, subprocess.check_output([sys.executable, "-c", script, out]).split())
    assert peak < written / 4


def test_a_kill_leaves_old_rows_new_rows_or_an_error(out):
    old = {"train": words(4), "test": words(2), "extra": words(1)}
    new = {"train": words(4, "new"), "test": words(2, "new")}
    cocoshard.write_state(prepare(out, old, max_shard_size=20))
    overlay(out, new, max_shard_size=20)
    with stopping_points(out) as stopped:
        cocoshard.write_state(out)
    seen = []
    for folder in map(Path, stopped):
        try:
            seen.append([old, new].index(loaded(folder)))
        except FileNotFoundError:
            seen.append("error")
        alone = [
            raw_rows(datasets.load_from_disk(p.parent))
            for p in folder.glob("*/state.json")
            if p.with_name("dataset_info.json").exists()
        ]
        assert any(all(rows in run.values() for rows in alone) for run in (old, new))
        cocoshard.write_state(folder)
        assert loaded(folder) == new
        assert snapshot(folder).keys() == snapshot(out).keys()
    assert set(seen) == {0, 1, "error"}


def _cut(out):
    path = next(out.glob("*-00001-*"))
    path.write_bytes(path.read_bytes()[:-40])


@both_formats
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: next(out.glob("*-00001-*")).unlink(), "00001.* is missing"),
        (_cut, "00001"),
        (lambda out: shutil.copy(max(out.glob("*-of-*")), min(out.glob("*-of-*"))), "cut off"),
        (lambda out: write_files(out, {"dataset_info.json": "[1"}), "cannot be read"),
        (lambda out: (out / "dataset_info.json").unlink(), "holds no dataset"),
        (lambda out: write_files(out, {"train/state.json": {}}), "not written by cocoshard"),
        (lambda out: write_files(out, {"dataset_dict.json": {}}), "not written by cocoshard"),
    ],
)
def test_bad_outputs_are_refused_and_left_alone(out, form, harm, message):
    harm(prepare(out, {"train": words(5)}, form=form, max_shard_size=20))
    before = snapshot(out)
    with pytest.raises(CocoshardError, match=message):
        cocoshard.write_state(out)
    assert snapshot(out) == before


def test_wrong_folders_get_directions(tmp_path, out):
    prepare(out / "words" / "default", {"train": words(1)})
    with pytest.raises(CocoshardError, match="Did you mean .*words/default"):
        cocoshard.write_state(out)
    datasets.Dataset.from_list(words(1)).save_to_disk(tmp_path / "saved")
    with pytest.raises(CocoshardError, match="save_to_disk"):
        cocoshard.write_state(tmp_path / "saved")


@both_formats
def test_load_dataset_gives_the_same_rows_afterwards(out, form):
    splits = {"train": words(3), "test": words(1)}
    cocoshard.write_state(prepare(out, splits, form=form))
    found = datasets.load_dataset(str(out), cache_dir=str(out.parent / "cache"))
    assert {split: raw_rows(rows) for split, rows in found.items()} == splits

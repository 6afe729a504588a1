"""Reading rows where they lie: from each kind of store, of any version, and during commits."""

import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import cocoshard
from cocoshard import CocoshardError, DetectionDataset
from support.history import export, photo
from support.proxy import scripted_proxy
from support.readers import parquet_rows
from support.sources import CORPUS, coco, damaged, image, needs_corpus, picture, write_source

TESTS = Path(__file__).parents[1]
KEYS = list("abcdef")
REAL = [pytest.param(name, marks=needs_corpus) for name in ("coco2017-tiny", "coco-panoptic")]


def assert_as_stock(folder, place=None, **options):
    """Pillow's images are equal only with the same type, mode, metadata and pixels."""
    for split, stock in datasets.load_dataset(str(folder)).items():
        rows = list(DetectionDataset(place or folder, split, **options))
        assert rows == list(stock)
        assert list(rows[0]) == stock.column_names


def seen(rows):
    """Each row's key and class, and whether it has the key's own picture."""
    return [
        (
            key := row["file_name"][:-4],
            rows.class_names[row["objects"]["category"][0]],
            row["image"].tobytes() == Image.open(io.BytesIO(photo(key))).tobytes(),
        )
        for row in rows.__getitems__(range(len(rows)))
    ]


def cats(keys=KEYS, label="cat"):
    return [(key, label, True) for key in keys]


@pytest.fixture
def six(tmp_path, out):
    cocoshard.add(out, export(tmp_path / "first", KEYS), max_shard_size="9kB")
    assert len(list(out.glob("data/*"))) > 1
    return out


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_rows_are_those_of_stock_datasets(shared_sample, out, form):
    cocoshard.build(shared_sample, out, format=form, max_shard_size="100kB")
    assert_as_stock(out)


@pytest.mark.parametrize("name", REAL)
def test_real_rows_are_stock_s_from_a_disk_a_bucket_and_the_hub(name, out, bucket, client, repo_id):
    cocoshard.build(CORPUS / name, out, max_shard_size="4MB")
    assert_as_stock(out)
    assert_as_stock(out, bucket.upload(out, "out"), storage_options=bucket.options)
    client.push(out, repo_id)
    stock = "datasets.load_dataset(out).items()"
    same = f"{{list(cocoshard.DetectionDataset(repo, s)) == list(d) for s, d in {stock}}}"
    assert client.eval(same, repo=repo_id, out=str(out)) == {True}


@pytest.mark.parametrize(
    "name",
    ["format_v1", "format_v2"]
    + [f"format_v2_more/{own}" for own in ("shrunk", "subclass", "three_deep", "versions", "yolo")],
)
def test_earlier_formats_open(name):
    assert_as_stock(TESTS / name)


def test_a_kept_version_of_format_2_is_read_across_the_upgrade(out):
    shutil.copytree(TESTS / "format_v2_more/versions", out)
    rows = DetectionDataset(out, "train", revision=1)
    assert [row["image"].size for row in rows] == [(40, 30), (16, 12)]
    cocoshard.curate(out, rename={"lion": "puma"}, keep="all")
    assert [row["image"].size for row in rows] == [(40, 30), (16, 12)]
    assert (rows.version, rows.class_names) == (1, ["cat", "dog"])


class WithCrops(cocoshard.CocoBuilder):
    def _info(self):
        info = super()._info()
        del info.features["width"]
        info.features["crops"] = datasets.Sequence(datasets.Image(mode="L"))
        info.features["raw"] = datasets.Image(decode=False)
        return info

    def _generate_examples(self, pieces):
        for key, row in super()._generate_examples(pieces):
            del row["width"]
            file = {"bytes": picture(9), "path": None}
            yield key, {**row, "crops": [file], "raw": file if row["image_id"] == 1 else None}


def test_a_subclass_s_images_are_decoded_as_its_features_say(tmp_path, out):
    builder = WithCrops(data_dir=write_source(tmp_path / "source"))
    builder.download_and_prepare(str(out), file_format="parquet")
    assert_as_stock(out)
    assert DetectionDataset(out, "train", "detr")[0][1]["annotations"][0]["bbox"] == [
        1,
        2,
        10,
        12.5,
    ]


def test_pictures_are_turned_as_datasets_does_and_are_rgb_in_a_target(tmp_path, out):
    deep = io.BytesIO()
    Image.fromarray(np.tile(np.repeat(np.uint16([300, 4000]), 20), (30, 1))).save(deep, "PNG")
    files = {
        "turned.jpg": picture(1, (30, 40), orientation=6),
        "grey.jpg": picture(2, mode="L"),
        "print.jpg": picture(3, mode="CMYK"),
        "palette.png": picture(4, format="PNG", mode="P"),
        "clear.png": picture(5, format="PNG", mode="RGBA"),
        "deep.png": deep.getvalue(),
    }
    data = coco([image(n, name) for n, name in enumerate(files, 1)])
    cocoshard.build(
        write_source(tmp_path / "s", data, {f"images/{n}": files[n] for n in files}), out
    )
    assert_as_stock(out)
    *usual, last = (own for own, _ in DetectionDataset(out, "train", "detr"))
    stock = [row["image"] for row in datasets.load_dataset(str(out), split="train")]
    assert [own.tobytes() for own in usual] == [own.convert("RGB").tobytes() for own in stock[:-1]]
    assert {(own.mode, own.size) for own in [*usual, last]} == {("RGB", (40, 30))}
    assert (last.getpixel((0, 0)), last.getpixel((39, 0))) == ((0, 0, 0), (255, 255, 255))


def test_the_detr_target_transform_and_collate(shared_dataset):
    stored = parquet_rows(shared_dataset, "validation")
    rows = DetectionDataset(shared_dataset, "val", "detr", lambda own, target: (own.size, target))
    assert (rows.class_names, rows.num_classes) == (["circle", "square", "triangle", "star"], 4)
    assert rows.collate(list(rows)) == (
        [(row["width"], row["height"]) for row in stored],
        list(map(cocoshard.to_annotations, stored)),
    )
    rows = DetectionDataset(shared_dataset, "val", transform=lambda row: row["image_id"])
    assert rows.collate(list(rows)) == [row["image_id"] for row in stored]


def test_indices(six):
    rows = DetectionDataset(six, "train", transform=lambda row: row["file_name"][0])
    assert (len(rows), rows[-1], rows[-6], rows[np.uint8(2)]) == (6, "f", "a", "c")
    assert rows.__getitems__(np.array([5, 0, 5, -2])) == list("fafe")
    assert rows.__getitems__([]) == []
    for index in (6, -7, 2**70):
        with pytest.raises(IndexError, match=f"no row {index}: the split has 6 rows"):
            rows[index]
    with pytest.raises(TypeError):
        rows[1.0]


def test_a_subclass_s_items_are_those_of_a_batch(six):
    class Names(DetectionDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["file_name"]

    assert Names(six, "train").__getitems__([1, 0]) == ["b.png", "a.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "tset"}, "no split 'tset'. It has train, validation, test"),
        ({"target": "yolo"}, "one of torchvision, detr; got 'yolo'"),
        ({"transform": [abs]}, "transform must be a function"),
        ({"revision": "v9"}, "has no tag 'v9'"),
    ],
)
def test_wrong_arguments_get_an_error(shared_dataset, options, message):
    with pytest.raises(CocoshardError, match=message):
        DetectionDataset(shared_dataset, **{"split": "train", **options})


def test_a_damaged_picture_is_named_and_the_others_are_read(six):
    (shard,) = (path for path in six.glob("data/*") if photo("b") in path.read_bytes())
    whole = shard.read_bytes()
    shard.write_bytes(whole.replace(photo("b"), photo("b")[:-1] + b"!"))
    rows = DetectionDataset(six, "train")
    with pytest.raises(CocoshardError, match=r"'b.png' .* is damaged .* cocoshard verify"):
        rows[1]
    assert [rows[n]["file_name"] for n in (0, 2)] == ["a.png", "c.png"]
    shard.write_bytes(whole)
    assert seen(rows) == cats()


def test_a_picture_that_does_not_decode_is_named(tmp_path, out):
    source = write_source(tmp_path / "s", coco([image(1, "x.png")]), {"images/x.png": damaged()})
    cocoshard.build(source, out)
    with pytest.raises(CocoshardError, match=r"'x.png' .* does not decode .* --image x.png"):
        DetectionDataset(out, "train")[0]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_version_is_read_before_during_and_after_other_commits(tmp_path, out, form):
    cocoshard.add(out, export(tmp_path / "first", KEYS), format=form)
    cocoshard.tag(out, "v1")
    readers = [DetectionDataset(out, "train")]
    for change in (
        lambda: cocoshard.curate(out, rename={"cat": "lion"}),
        lambda: cocoshard.remove(out, image="b.png"),
        lambda: cocoshard.add(out, export(tmp_path / "second", "xy", "dog")),
        lambda: cocoshard.move(out, image="c.png", to="test"),
    ):
        change()
        readers += (
            DetectionDataset(f"{out}@v1", "train"),
            DetectionDataset(out, "train", revision=1),
        )
        assert [seen(rows) for rows in readers] == [cats()] * len(readers)
    assert seen(DetectionDataset(out, "test")) == cats("c", "lion")


def test_a_commit_that_was_never_published_is_read(six, monkeypatch):
    rows = DetectionDataset(six, "train")
    cocoshard.curate(six, rename={"cat": "lion"})
    published = set(six.glob("data/*"))
    with monkeypatch.context() as patch:
        patch.setattr("cocoshard.dataset.publish._reconcile", stop_at(3))
        with pytest.raises(KeyboardInterrupt):
            cocoshard.curate(six, rename={"lion": "puma"})
    assert set(six.glob("data/*")) == published
    assert (seen(rows), seen(DetectionDataset(six, "train"))) == (cats(), cats(label="puma"))


def stop_at(generation):
    def reconcile(_store, manifest):
        if manifest.generation == generation:
            raise KeyboardInterrupt

    return reconcile


@pytest.mark.parametrize("how", [{"erase": True}, {"keep": 0}])
def test_a_picture_that_no_version_has_any_more_is_an_error(six, how):
    rows = DetectionDataset(six, "train")
    cocoshard.remove(six, image="b.png", **how)
    with pytest.raises(CocoshardError, match=r"no version has the picture 'b.png' now"):
        rows[1]
    assert [rows[n]["file_name"] for n in (0, 2)] == ["a.png", "c.png"]


def test_threads_read_while_commits_are_made(six):
    rows, is_done = DetectionDataset(six, "train"), threading.Event()

    def read():
        while not is_done.wait(0.002):
            assert seen(rows) == cats()

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for old, new in ("cat", "a"), ("a", "b"), ("b", "c"):
                cocoshard.curate(six, rename={old: new}, keep=0)
        finally:
            is_done.set()
    assert [reader.result() for reader in readers] == [None, None]


def test_a_bucket_is_read_after_a_fork_and_a_pickle(six, bucket):
    rows = DetectionDataset(bucket.upload(six, "out"), "train", storage_options=bucket.options)
    assert seen(rows) == cats()
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(seen(rows) != cats()), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert seen(rows) == seen(pickle.loads(pickle.dumps(rows))) == cats()


def test_a_batch_s_pictures_are_asked_for_together(six, bucket):
    shards, waiting = len(list(six.glob("data/*"))), []

    def answer(_request):
        for barrier in waiting:
            barrier.wait(60)

    with scripted_proxy(bucket.endpoint, answer) as (endpoint, requests):
        url = bucket.upload(six, "out")
        rows = DetectionDataset(url, "train", storage_options={"endpoint_url": endpoint})
        requests.clear()
        waiting.append(threading.Barrier(shards))
        assert seen(rows) == cats()
    assert len(requests) == shards


def test_versions_and_tags_on_the_hub(six, client, repo_id):
    url = f"hf://datasets/{repo_id}"
    client.push(six, repo_id)
    client.tag(url, "v1")
    client.curate(url, rename={"cat": "lion"})
    # Each is pickled, as for a spawned worker.
    opened = "loads(dumps(cocoshard.DetectionDataset(p, 'train', revision=v)))"
    code = f"[(rows.class_names, rows[1]['image'].tobytes()) for rows in [{opened}]]"
    pixels = Image.open(io.BytesIO(photo("b"))).tobytes()
    for place, revision, name in (
        (repo_id, None, "lion"),
        (repo_id, "v1", "cat"),
        (url, 1, "cat"),
        (f"{url}@v1", None, "cat"),
    ):
        found = client.eval(code, p=place, v=revision, loads=pickle.loads, dumps=pickle.dumps)
        assert found == [([name], pixels)]


def test_nothing_is_written_and_nothing_heavy_is_imported(shared_dataset, tmp_path):
    code = (
        "import sys, cocoshard; rows = cocoshard.DetectionDataset(sys.argv[1], 'train', 'detr'); "
        "rows.collate(list(rows)); list(cocoshard.DetectionDataset(sys.argv[1], 'test')); "
        "print(*sys.modules)"
    )
    homes = ("HOME", "HF_HOME", "XDG_CACHE_HOME", "COCOSHARD_CACHE", "TMPDIR")
    environment = os.environ | dict.fromkeys(homes, str(tmp_path))
    before = set(shared_dataset.rglob("*"))
    printed = subprocess.check_output(
        [sys.executable, "-c", code, shared_dataset], cwd=tmp_path, env=environment, text=True
    )
    assert not {"torch", "datasets"}.intersection(printed.split())
    assert (list(tmp_path.iterdir()), set(shared_dataset.rglob("*"))) == ([], before)

"""`repair` and `arrow_schema`, on what real writers leave."""

import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import dask
import dask.dataframe as dd
import datasets
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Image, Sequence, Value

import cocoshard
from cocoshard import CocoshardError
from support.readers import parquet_rows, raw_rows, rows_below, run
from support.sources import CORPUS, needs_corpus, picture, snapshot, write_files
from support.stopping import stopping_points

A, B = picture(1), picture(2, format="PNG")
LOST = [{"bytes": A, "path": "a.jpg"}, None, {"bytes": B, "path": None}]
LABELS = ClassLabel(names=["cat", "dog"])


def load(folder):
    """As stock `datasets` does, from the files' own metadata."""
    files = sorted(map(str, Path(folder).rglob("*.parquet")))
    cache = f"{datasets.config.HF_DATASETS_CACHE}/{uuid.uuid4().hex}"
    return datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=cache)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def like(tmp_path, **features):
    info = {"features": Features(features).to_dict()}
    return write_files(tmp_path / "like", {"dataset_infos.json": {"default": info}})


def by_dask(files, out, **options):
    frame = dd.read_parquet(files, dtype_backend="pyarrow")
    frame[frame.image_id // 2 * 2 == frame.image_id].repartition(npartitions=2).to_parquet(
        out, **options
    )


def by_pandas(files, out):
    frame = pd.read_parquet(files)
    frame[frame.image_id // 2 * 2 == frame.image_id].to_parquet(out / "a.parquet", index=True)


def by_polars(files, out):
    pl.read_parquet(files).filter(pl.col("image_id") % 2 == 0).write_parquet(out / "a.parquet")


def by_duckdb(files, out):
    duckdb.read_parquet(files).filter("image_id % 2 = 0").write_parquet(str(out / "a.parquet"))


def train_files(dataset):
    return sorted(map(str, dataset.glob("data/train-*.parquet")))


def check_round_trip(dataset, out, writer):
    out.mkdir()
    writer(train_files(dataset), out)
    original = load(dataset / "data").features
    wanted = [row for row in parquet_rows(dataset, "train") if row["image_id"] % 2 == 0]
    assert load(out).features["image"] != Image()
    values = rows_below(out)

    assert "image" in cocoshard.repair(out).image_columns
    assert load(out)[0]["image"].size == (wanted[0]["width"], wanted[0]["height"])
    assert rows_below(out) == values
    assert cocoshard.repair(out).files_written == 0

    result = cocoshard.repair(out, like=dataset)
    assert ("objects.category" in result.label_columns, result.warnings) == (True, ())
    found = load(out).select_columns(list(original))
    assert found.features == original
    assert raw_rows(found) == wanted
    before = snapshot(out)
    assert cocoshard.repair(out, like=dataset).files_written == 0
    assert cocoshard.repair(out).files_written == 0
    assert snapshot(out) == before


every_writer = pytest.mark.parametrize("writer", [by_dask, by_pandas, by_polars, by_duckdb])


@every_writer
def test_each_writers_loss_is_repaired(shared_dataset, out, writer):
    check_round_trip(shared_dataset, out, writer)


@pytest.fixture(scope="module")
def real_dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "dataset"
    cocoshard.build(CORPUS / "coco2017-tiny", folder)
    return folder


@needs_corpus
@every_writer
def test_each_writers_loss_is_repaired_in_real_coco(real_dataset, out, writer):
    check_round_trip(real_dataset, out, writer)


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "pyarrow"}])
def test_dask_loses_nothing_with_arrow_schema(shared_dataset, out, options):
    frame = dd.read_parquet(train_files(shared_dataset), **options)
    frame[frame.image_id // 2 * 2 == frame.image_id].to_parquet(
        out, schema=cocoshard.arrow_schema(shared_dataset)
    )
    original = load(shared_dataset / "data").features
    found = load(out).select_columns(list(original))
    assert found.features == original
    assert raw_rows(found) == [
        row for row in parquet_rows(shared_dataset, "train") if row["image_id"] % 2 == 0
    ]


def test_arrow_schema_of_other_datasets(tmp_path):
    features = Features(image=Image(), tags=Sequence(LABELS))
    dataset = datasets.Dataset.from_dict({"image": LOST[:1], "tags": [[1]]}, features)
    dataset.to_parquet(tmp_path / "one.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    for place in (tmp_path / "one.parquet", tmp_path / "saved", like(tmp_path, **features)):
        assert Features.from_arrow_schema(cocoshard.arrow_schema(place)) == features
    with pytest.raises(CocoshardError, match="does not say what its features are"):
        cocoshard.arrow_schema(write(tmp_path / "lost.parquet", image=LOST))


def test_our_intact_dataset_is_not_touched(shared_dataset, out, tmp_path):
    before = snapshot(shutil.copytree(shared_dataset, out))
    for place in (out, out / "data", train_files(out)[0]):
        assert cocoshard.repair(place).files_written == 0
    assert cocoshard.repair(out, like=shared_dataset).files_written == 0
    with pytest.raises(CocoshardError, match="intact shard.*--output"):
        cocoshard.repair(out / "data", like=like(tmp_path, width=Value("int64")))
    assert snapshot(out) == before


def struct(**members):
    return pa.StructArray.from_arrays(list(members.values()), list(members))


@pytest.mark.parametrize(
    "column",
    [
        struct(bytes=pa.array([A]), path=pa.nulls(1)),
        struct(bytes=pa.array([A]), path=pa.nulls(1, pa.int32())),
        struct(bytes=pa.array([A], pa.large_binary()), path=pa.nulls(1, pa.large_string())),
        struct(bytes=pa.array([A], pa.binary_view()), path=pa.nulls(1, pa.string_view())),
        struct(path=pa.nulls(1, pa.string()), bytes=pa.array([A])),
        struct(bytes=pa.array([A])),
    ],
    ids=lambda column: str(column.type),
)
def test_physical_types(out, column):
    path = write(out / "a.parquet", photo=column, note=pa.array(["x"], pa.string_view()))
    path.chmod(0o640)
    assert cocoshard.repair(path).image_columns == ("photo",)
    assert load(out).features["photo"] == Image()
    assert rows_below(out) == [{"photo": {"bytes": A, "path": None}, "note": "x"}]
    assert path.stat().st_mode & 0o777 == 0o640


def test_nested_images_are_found_and_other_files_are_not(out):
    sound = [{"bytes": b"RIFF....WAVE", "path": "a.wav"}] * 2
    wider = [{"bytes": A, "path": "a.jpg", "score": 1}] * 2
    write(out / "a.parquet", views=[[{"crops": LOST}], None], sound=sound, wider=wider)
    values = rows_below(out)
    assert cocoshard.repair(out).image_columns == ("views.crops",)
    assert load(out)[0]["views"][0]["crops"][2].format == "PNG"
    assert rows_below(out) == values


def test_files_of_nulls_end_up_like_the_others(out):
    write(out / "a.parquet", image=[None], note=[None], tags=[[]])
    write(out / "b.parquet", image=LOST, note=["x", None, "y"], tags=[[1], [], None])
    write(out / "c.parquet", image=pa.nulls(0), note=pa.nulls(0), tags=pa.nulls(0))
    cocoshard.repair(out)
    schemas = [Features.from_arrow_schema(pq.read_schema(path)) for path in out.iterdir()]
    assert (
        schemas
        == [Features(image=Image(), note=Value("string"), tags=Sequence(Value("int64")))] * 3
    )
    assert [row["image"] for row in rows_below(out)] == [None, *LOST]


def test_bare_bytes_need_naming(out):
    write(out / "a.parquet", jpeg=[A, None], blob=[b"x", b"y"], n=[1, 2])
    result = cocoshard.repair(out)
    assert (result.files_written, "--image-column" in result.warnings[0]) == (0, True)
    for name, message in [("blob", "not hold image"), ("n", "cannot be an image"), ("z", "no col")]:
        with pytest.raises(CocoshardError, match=message):
            cocoshard.repair(out, image_column=name)
    assert json.loads(run("repair", out, "--image-column", "jpeg", "--json").stdout)[
        "files_written"
    ]
    assert [row["jpeg"] for row in rows_below(out)] == [{"bytes": A, "path": None}, None]
    assert load(out)[0]["jpeg"].size == (40, 30)
    assert cocoshard.repair(out, image_column="jpeg").files_written == 0


def test_like_restores_what_pandas_widened(tmp_path, out):
    features = {
        "label": LABELS,
        "ids": Sequence(Value("int32")),
        "box": Sequence(Value("float32"), length=2),
        "when": Value("timestamp[s]"),
        "dropped": Image(),
    }
    frame = pd.DataFrame(
        {
            "label": [1.0, None],
            "ids": [[1.0, float("nan")], []],
            "box": [[0.5, 1.0], [2.0, 3.0]],
            "when": pd.to_datetime(["2020-01-01", None]),
            "added": pd.Categorical(["x", "y"]),
        },
        index=pd.Index([7, 9], name="row"),
    )
    out.mkdir()
    frame.to_parquet(out / "a.parquet")
    model = like(tmp_path, **features)
    assert cocoshard.repair(out, like=model).warnings == ()
    del features["dropped"]
    features["when"] = Value("timestamp[ms]")  # Parquet has no seconds.
    found = load(out)
    assert found.features == Features(
        **features, added=Value(found.features["added"].dtype), row=Value("int64")
    )
    assert [(r["label"], r["ids"]) for r in raw_rows(found)] == [(1, [1, None]), (None, [])]
    assert list(pd.read_parquet(out / "a.parquet").index) == [7, 9]
    assert cocoshard.repair(out, like=model).files_written == 0


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (Value("int32"), [1.0, 2.5]),
        (Value("int32"), [1, 2**40]),
        (Value("int32"), ["1", "007"]),
        (Value("float32"), [0.5, 0.1]),
        (LABELS, [0, 2]),
        (LABELS, ["cat", "dog"]),
        (Sequence(Value("int64"), length=2), [[1, 2], [3]]),
        (Sequence(Value("int64")), [1, 2]),
        (Image(), [b"not", b"images"]),
    ],
)
def test_values_that_no_longer_fit_stay_as_they_are(tmp_path, out, feature, values):
    write(out / "a.parquet", image=LOST[:2], edited=[{"label": 1, "part": v} for v in values])
    before, model = rows_below(out), like(tmp_path, edited={"label": LABELS, "part": feature})
    result = cocoshard.repair(out, like=model)
    assert "'edited.part' stays" in result.warnings[0]
    assert (result.image_columns, result.label_columns) == (("image",), ("edited.label",))
    assert repr(raw_rows(load(out))) == repr(before)
    assert cocoshard.repair(out, like=model).files_written == 0


@pytest.mark.parametrize("kept", ["README.md", "dataset_infos.json"])
@pytest.mark.parametrize("named", ["", "data", "data/a.parquet"])
def test_features_come_from_beside_the_files(shared_dataset, out, kept, named):
    (out / "data").mkdir(parents=True)
    by_polars(train_files(shared_dataset), out / "data")
    shutil.copy(shared_dataset / kept, out)
    cocoshard.repair(out / named)
    assert load(out).features == load(shared_dataset / "data").features


def test_a_card_with_several_configurations(out):
    entry = """
- config_name: {0}
  features:
  - {{name: box, list: float32, length: 2}}
  - {{name: label, dtype: {{class_label: {{names: {{'0': {0}}}}}}}}}"""
    card = f"---\ndataset_info:{entry.format('cats')}{entry.format('dogs')}\n---\n"
    write_files(out, {"README.md": card})
    for name in ("cats", "dogs", "other"):
        write(out / name / "a.parquet", label=[0], box=[[1.0, 2.0]])
    (warning,) = cocoshard.repair(out).warnings
    assert "other/a.parquet belongs" in warning
    for name in ("cats", "dogs"):
        assert load(out / name).features == Features(
            label=ClassLabel(names=[name]), box=Sequence(Value("float32"), length=2)
        )


def test_a_card_that_describes_the_loss_is_pointed_out(out):
    features = [{"name": "image", "struct": [{"name": "bytes", "dtype": "binary"}]}]
    card = f"---\ndataset_info: {json.dumps({'features': features})}\n---\n"
    write(write_files(out, {"README.md": card}) / "a.parquet", image=LOST, index=[1, 2, 3])
    result = cocoshard.repair(out)
    assert result.image_columns == ("image",)
    assert "README.md differs from the files in 'image', 'index'" in result.warnings[0]


def test_a_broken_card_is_reported_and_images_are_still_found(out):
    write(write_files(out, {"README.md": "---\na: [\n---\n"}) / "a.parquet", image=LOST)
    result = cocoshard.repair(out)
    assert (result.image_columns, "README.md" in result.warnings[0]) == (("image",), True)


def test_partitions_and_metadata_files_stay_usable_after_any_kill(shared_dataset, out):
    frame = dd.read_parquet(train_files(shared_dataset), dtype_backend="pyarrow")
    frame = frame[["image_id", "image"]].assign(part=frame.image_id - frame.image_id // 2 * 2)
    frame.to_parquet(out, partition_on=["part"], write_metadata_file=True, write_index=False)
    names, values = snapshot(out).keys(), rows_below(out)
    with stopping_points(out) as stopped:
        assert cocoshard.repair(out).warnings == ()
    assert len(stopped) >= 6
    for folder in [*map(Path, stopped), out]:
        assert rows_below(folder) == values
        cocoshard.repair(folder)
        assert snapshot(folder).keys() == names
        summarised = pa.dataset.parquet_dataset(folder / "_metadata").to_table()
        assert summarised.to_pylist() == values
        assert Features.from_arrow_schema(summarised.schema)["image"] == Image()
    assert len(dd.read_parquet(out).compute()) == len(values)
    assert load(out).features["image"] == Image()


def test_output_leaves_the_input_and_follows_it(tmp_path):
    source, out = tmp_path / "in", tmp_path / "in" / "fixed"
    for name in ("a", "k=1/b"):
        write(source / f"{name}.parquet", image=LOST)
    before = snapshot(source)
    assert cocoshard.repair(source, output=out).files_written == 2
    assert snapshot(source).items() >= before.items()
    assert load(out).features["image"] == Image()
    assert cocoshard.repair(source, output=out).files_written == 0
    write(source / "a.parquet", image=LOST[:1])
    (source / "k=1/b.parquet").unlink()
    theirs = write(out / "theirs.parquet", n=[1])
    cocoshard.repair(source, output=out)
    assert rows_below(out) == [{"image": LOST[0]}, {"n": 1}]
    shutil.copy(theirs, source)
    with pytest.raises(CocoshardError, match="theirs.parquet exists"):
        cocoshard.repair(source, output=out)
    with pytest.raises(CocoshardError, match="in place"):
        cocoshard.repair(source, output=source)


def test_on_s3(shared_dataset, tmp_path, out, bucket):
    by_dask(train_files(shared_dataset), out, write_metadata_file=True)
    url, options = bucket.upload(out, "lost"), {"storage_options": bucket.options}
    model = bucket.upload(shared_dataset, "model")
    one = cocoshard.repair(f"{url}/part.0.parquet", output=tmp_path / "one", **options)
    assert (one.files_written, load(tmp_path / "one").features["image"]) == (1, Image())
    assert cocoshard.repair(url, like=model, **options).files_written == 2
    assert cocoshard.repair(bucket.url(""), **options).files_written == 0
    back = bucket.download("lost", tmp_path / "back")
    assert snapshot(back).keys() == snapshot(out).keys()
    assert load(back).features["objects"] == load(shared_dataset / "data").features["objects"]


def test_repr_text_from_dask_is_an_error(out):
    with dask.config.set({"dataframe.convert-string": True}):
        dd.from_pandas(pd.DataFrame({"image": LOST}), npartitions=1).to_parquet(out)
    before = snapshot(out)
    done = run("repair", out)
    assert (done.returncode, "'image' holds the repr text" in done.stderr) == (1, True)
    assert snapshot(out) == before


@pytest.mark.parametrize(
    "value", [str(A), str(B).encode(), str(LOST), {"bytes": str(A), "path": "a.jpg"}], ids=type
)
def test_other_repr_text_is_an_error(out, value):
    with pytest.raises(CocoshardError, match="repr text"):
        cocoshard.repair(write(out / "a.parquet", image=[None, value]))


def test_bad_input_changes_nothing(tmp_path, out):
    with pytest.raises(CocoshardError, match="does not exist"):
        cocoshard.repair(out)
    before = snapshot(write(out / "a.parquet", image=LOST).parent)
    with pytest.raises(CocoshardError, match="none of the columns"):
        cocoshard.repair(out, like=like(tmp_path, label=LABELS))
    with pytest.raises(CocoshardError, match="Delta table"):
        cocoshard.repair(write_files(out, {"_delta_log/0.json": {}}))
    with pytest.raises(CocoshardError, match="b.parquet is damaged"):
        cocoshard.repair(write_files(out, {"b.parquet": "PAR1"}))
    assert snapshot(out).items() >= before.items()


@pytest.mark.slow
def test_memory_is_bounded_even_if_one_image_repeats(out):
    size = 1 << 20
    column = pa.DictionaryArray.from_arrays([0] * 400, pa.array([A + bytes(size)]))
    out.mkdir()
    pq.write_table(pa.table({"image": struct(bytes=column)}), out / "a.parquet", store_schema=False)
    script = (
        "import sys, cocoshard, pyarrow; assert cocoshard.repair(sys.argv[1]).files_written;"
        "print(pyarrow.default_memory_pool().max_memory())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, out])) < 400 * size / 2

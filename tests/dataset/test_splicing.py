"""A change of labels copies a shard's pictures as they lie, into Parquet that all can read."""

from pathlib import Path

import duckdb
import polars
import pyarrow.parquet as pq
import pytest

import cocoshard
from cocoshard.dataset import shards, splicing
from support.history import copies, export, keys_in, photo
from support.sources import snapshot, write_files
from support.versions import by_split

DS = Path("ds")
KEYS = [f"k{n:02d}" for n in range(40)]


@pytest.fixture
def spliced(tmp_path, monkeypatch):
    """A dataset whose test shard has many row groups. The list gains each file that is spliced."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("cocoshard.sources.rows._BATCH_BYTES", 18_000)
    cocoshard.add(DS, export("w1", "ab"), workers=1)
    cocoshard.add(DS, export("w2", KEYS), to_split="test", workers=1)
    assert pq.read_metadata(shard()).num_row_groups > 15
    calls, real = [], splicing.OldPictures.splice_into
    monkeypatch.setattr(
        splicing.OldPictures, "splice_into", lambda *given: calls.append(1) or real(*given)
    )
    return calls


def shard():
    (file,) = DS.glob("data/test-*")
    return file


CHANGES = {
    "rename": lambda: cocoshard.curate(DS, rename={"cat": "lion"}, workers=1),
    "class": lambda: cocoshard.add(DS, export("w3", "c", "dog"), workers=1),
    "table": lambda: cocoshard.add(
        DS,
        write_files(
            Path("t"), {"t.csv": "filename,site\n" + "".join(f"{k}.png,{k}\n" for k in KEYS)}
        )
        / "t.csv",
        workers=1,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_reader_finds_each_picture_beside_its_own_labels(spliced, change):
    before = shard().read_bytes()
    CHANGES[change]()
    assert len(spliced) == 1 and shard().read_bytes() != before
    wanted = [(f"{key}.png", photo(key)) for key in KEYS]
    rows = by_split(DS)["test"]
    assert [(row["file_name"], row["image"]["bytes"]) for row in rows] == wanted
    assert [row["objects"]["bbox"] for row in rows] == [[[1, 2, 4, 5]]] * 40
    assert [row.get("site") for row in rows] == (KEYS if change == "table" else [None] * 40)
    assert duckdb.sql(f"select file_name, image.bytes from '{shard()}'").fetchall() == wanted
    pictures = polars.col("image").struct.field("bytes")
    assert (
        polars.scan_parquet(shard()).select("file_name", pictures)[7:30].collect().rows()
        == wanted[7:30]
    )
    assert cocoshard.verify(DS).ok

    # The history finds the pictures by the new file's page index, and so stores none twice.
    after = shard().read_bytes()
    cocoshard.curate(DS, rename={"lion" if change == "rename" else "cat": "tiger"}, workers=1)
    assert [copies(DS, photo(key)) for key in KEYS] == [1] * 40
    for version, content in ((3, after), (2, before)):
        cocoshard.restore(DS, version=version)
        assert shard().read_bytes() == content


def test_the_footer_has_the_true_places_and_sizes(spliced):
    CHANGES["rename"]()
    footer, end = pq.read_metadata(shard()), 4
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunks = list(map(group.column, range(group.num_columns)))
        assert group.total_byte_size == sum(chunk.total_uncompressed_size for chunk in chunks)
        for chunk in chunks:
            assert (chunk.dictionary_page_offset or chunk.data_page_offset) == end
            assert chunk.has_offset_index
            end += chunk.total_compressed_size


def test_the_rows_are_known_as_those_that_their_source_would_give(spliced):
    CHANGES["rename"]()
    files = snapshot(DS / "data")
    Path("w2/k00.png").touch()
    assert cocoshard.add(DS, "w2", workers=1).shards_written == 0
    assert snapshot(DS / "data") == files


@pytest.mark.parametrize("where", ["picture", "labels", "footer"])
def test_damage_is_not_copied_under_a_new_checksum(spliced, where):
    data, group = bytearray(shard().read_bytes()), pq.read_metadata(shard()).row_group(9)
    chunks = {c.path_in_schema: c for c in map(group.column, range(group.num_columns))}
    places = {
        "picture": data.index(photo("k30")) + 700,
        "labels": chunks["image.path"].data_page_offset + 30,
        "footer": len(data) - 30,
    }
    data[places[where]] ^= 4
    shard().write_bytes(data)
    with pytest.raises(cocoshard.CocoshardError, match="has changed since it was written"):
        CHANGES["rename"]()
    assert cocoshard.info(DS).version == 2 and shard().read_bytes() == data


@pytest.mark.parametrize("options", [{"max_side": 20}, {"format": "both", "min_box": 1}])
def test_pictures_that_are_needed_are_read(spliced, options):
    cocoshard.build(DS, DS, workers=1, **options)
    assert not spliced and cocoshard.verify(DS).ok
    if "max_side" in options:
        assert {row["width"] for row in by_split(DS)["test"]} == {20}
    else:
        assert keys_in(DS) == sorted(["a", "b", *KEYS])

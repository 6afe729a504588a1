"""One contract that every reader passes, and how a format is chosen."""

import itertools
import json
import os
import pickle
import re
import shutil
from types import SimpleNamespace
from typing import get_args

import fsspec
import pytest

import cocoshard
from cocoshard.base import limits
from cocoshard.base.options import SourceFormat
from cocoshard.dataset.opening import open_dataset
from cocoshard.sources import label_reader, label_records
from cocoshard.sources.files import tree
from cocoshard.sources.labels import source_format
from cocoshard.sources.registry import READERS
from support.labels import box_xml, build_files, build_labelled, labelme_json, near, shape, voc_xml
from support.readers import parquet_rows
from support.sources import (
    RECEIPT,
    annotation,
    coco,
    image,
    picture,
    snapshot,
    without,
    write_files,
)

CLASSES = ["cat", "dog"]
# By split and image: each object's class and box.
TRUTH = {
    "train": {1: [(0, [10, 3, 20, 12]), (1, [0, 15, 5, 7.5])], 2: []},
    "validation": {3: [(1, [20, 6, 10, 15])]},
}


def as_coco(split, images):
    records = [
        annotation(10 * n + place, n, category_id=label, bbox=box)
        for n, objects in images.items()
        for place, (label, box) in enumerate(objects)
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(CLASSES)]
    return {f"{split}/all.json": coco(list(map(image, images)), records, categories=categories)}


def as_yolo(split, images):
    def row(label, box):
        x, y, w, h = box
        return f"{label} {(x + w / 2) / 40} {(y + h / 2) / 30} {w / 40} {h / 30}\n"

    files = {f"{split}/{n}.txt": "".join(row(*o) for o in objects) for n, objects in images.items()}
    return files | {"classes.txt": "\n".join(CLASSES)}


def as_voc(split, images):
    return {
        f"{split}/{n}.xml": voc_xml(
            *(box_xml(CLASSES[label], (x, y, x + w, y + h)) for label, (x, y, w, h) in objects)
        )
        for n, objects in images.items()
    }


def as_labelme(split, images):
    return {
        f"{split}/{n}.json": labelme_json(
            *(shape([[x, y], [x + w, y + h]], label=CLASSES[c]) for c, (x, y, w, h) in objects),
            path=f"{n}.jpg",
        )
        for n, objects in images.items()
    }


WRITE = {"coco": as_coco, "yolo": as_yolo, "voc": as_voc, "labelme": as_labelme}
OTHERS = list(READERS)
FORMATS = ["coco", *OTHERS]
every_reader = pytest.mark.parametrize("form", FORMATS)


def test_each_reader_can_be_chosen_by_its_name():
    assert [reader.name for reader in READERS.values()] == OTHERS
    assert {*FORMATS, "dataset"} == set(get_args(SourceFormat))


def files_of(form, truth=TRUTH):
    files = {}
    for split, images in truth.items():
        files |= WRITE[form](split, images) | {f"{split}/{n}.jpg": picture(n) for n in images}
    return files


def assert_true(rows_by_split):
    for split, images in TRUTH.items():
        rows = {row["file_name"]: row for row in rows_by_split(split)}
        assert rows.keys() == {f"{n}.jpg" for n in images}
        for n, objects in images.items():
            row = rows[f"{n}.jpg"]
            assert (row["width"], row["height"]) == (40, 30)
            assert row["objects"]["category"] == [label for label, _ in objects]
            assert row["objects"]["bbox"] == near([box for _, box in objects])


@every_reader
def test_rows_ids_the_table_and_the_way_back(tmp_path, form):
    table = {"metadata.csv": "file_name,site\n1.jpg,a\n2.jpg,b\n3.jpg,c\n"}
    built = build_files(tmp_path, files_of(form) | table, strict=True)
    assert_true(lambda split: parquet_rows(built.folder, split))
    assert (built.names, built.result.notes) == (CLASSES, ())
    facts = {row["file_name"]: (row["site"], row["image"]["bytes"]) for row in built.rows}
    assert facts == {f"{n}.jpg": (site, picture(n)) for n, site in enumerate("abc", 1)}
    assert (
        list(built.features) == "image_id file_name image width height objects site extra".split()
    )
    for ids in (built.column("image_id"), [n for o in built.column("objects") for n in o["id"]]):
        assert len(set(ids)) == 3 and min(ids) > 0 and max(ids) < 2**53
    assert source_format(open_dataset(built.folder, None).tables()) == form
    assert cocoshard.verify(built.folder, against=built.source).counts["annotations"] == {
        "source": 3,
        "present": 3,
        "excused": 0,
    }
    before = snapshot(built.source)
    shutil.rmtree(built.source)
    exported = snapshot(built.export())
    assert exported.keys() - before.keys() == {RECEIPT}
    for path, data in before.items():
        if path.endswith("all.json"):
            assert json.loads(exported[path]) == json.loads(data)
        elif path != "metadata.csv":
            assert exported[path] == data


@every_reader
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_in_an_archive(tmp_path, form, kind):
    write_files(tmp_path / "source/wrapped", files_of(form))
    packed = shutil.make_archive(tmp_path / "packed", kind, tmp_path / "source")
    cocoshard.build(packed, tmp_path / "out", strict=True)
    assert_true(lambda split: parquet_rows(tmp_path / "out", split))


@every_reader
def test_in_a_store(tmp_path, form, bucket):
    source = write_files(tmp_path / "source", files_of(form))
    bucket.fs.put(str(source), f"{bucket.name}/source", recursive=True)
    options = {"endpoint_url": bucket.endpoint}
    url = f"s3://{bucket.name}/source"
    cocoshard.build(url, tmp_path / "out", strict=True, storage_options=options)
    assert_true(lambda split: parquet_rows(tmp_path / "out", split))


@every_reader
def test_check_preview_and_the_builder(tmp_path, form):
    source = write_files(tmp_path / "source", files_of(form))
    assert cocoshard.check(source).problems == {}
    cocoshard.preview(source, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "3.jpg" in page and "cocoshard:" not in page
    streamed = pickle.loads(pickle.dumps(cocoshard.load_dataset(source, streaming=True)))
    assert_true(lambda split: list(streamed[split]))


@every_reader
def test_inserting_an_image_moves_no_id_and_rewrites_at_most_two_shards(tmp_path, form):
    count = 100 if form == "yolo" else 10
    images = {2 * n: [(n % 2, [1, 2, 3, 4])] for n in range(1, count + 1)}

    def ids(built):
        return {r["file_name"]: (r["image_id"], r["objects"]["id"]) for r in built.rows}

    before = ids(first := build_files(tmp_path, files_of(form, {"x": images}), max_shard_size=2000))
    assert first.result.shards_written == count
    new = files_of(form, {"x": images | {7: [(1, [5, 6, 7, 8])]}})
    new = {path: data for path, data in new.items() if "/7." in path or "all" in path}
    second = build_files(tmp_path, new, max_shard_size=2000)
    assert 1 <= second.result.shards_written <= 2
    assert {name: found for name, found in ids(second).items() if name != "7.jpg"} == before


@pytest.mark.parametrize("form", OTHERS)
def test_verify_notices_any_edit_of_a_label_file(tmp_path, form):
    built = build_files(tmp_path, files_of(form))
    (label,) = (path for path in built.source.glob("train/1.*") if path.suffix != ".jpg")
    label.write_bytes(label.read_bytes() + b" ")
    assert not cocoshard.verify(built.folder, against=built.source)


@pytest.mark.parametrize("form", OTHERS)
def test_the_count_notices_a_reader_that_drops_an_object(tmp_path, form, monkeypatch):
    class Forgetful(READERS[form]):
        def images(self):
            for found in super().images():
                first = b"".join(found.labels.objects.splitlines(keepends=True)[:1])
                labels = found.labels._replace(objects=first, classes=found.labels.classes[:1])
                yield found._replace(labels=labels)

    monkeypatch.setitem(READERS, form, Forgetful)
    built = build_files(tmp_path, files_of(form))
    (difference,) = cocoshard.verify(built.folder, against=built.source).differences
    assert "has 2 records, and its row 1" in difference


@pytest.fixture
def shared_lots(monkeypatch):
    """Makes each label file a lot, which is pickled both ways as for a helper. Lists the lots."""
    seen = []

    def spread(function, lots):
        for lot in lots:
            seen.append(lot)
            call, own = pickle.loads(pickle.dumps((function, lot)))
            yield pickle.loads(pickle.dumps(call(own)))

    monkeypatch.setattr(label_reader, "spread", spread)
    monkeypatch.setattr(label_reader, "MANY_FILES", 1)
    monkeypatch.setattr(label_reader, "_LOT_BYTES", 1)
    monkeypatch.setattr(label_records, "_LOT_BYTES", 1)
    return seen


@pytest.mark.parametrize("form", OTHERS)
def test_label_files_are_shared_out_in_lots(tmp_path, form, shared_lots):
    built = build_files(tmp_path, files_of(form), strict=True).gives_back()
    assert_true(lambda split: parquet_rows(built.folder, split))
    assert len(shared_lots) >= 3


@pytest.mark.parametrize("form", OTHERS)
def test_remote_label_files_are_not_shared_out(tmp_path, form, shared_lots):
    root = f"memory://{tmp_path.name}"
    for path, data in snapshot(write_files(tmp_path / "source", files_of(form))).items():
        fsspec.filesystem("memory").pipe(f"{root}/{path}", data)
    cocoshard.build(root, tmp_path / "out", strict=True)
    assert_true(lambda split: parquet_rows(tmp_path / "out", split))
    assert not shared_lots


def test_yolo_is_read_by_the_evidence_of_all_its_lots(tmp_path, shared_lots):
    # By itself, the first file's last number would be a score.
    files = {f"{n}.txt": f"0 0.5 0.3 0.5 0.4 {n}\n" for n in (1, 2, 3)}
    built = build_files(tmp_path, files | {f"{n}.jpg": picture(n) for n in (1, 2, 3)})
    tracks = {name: objects["track_id"] for name, objects in built.by_name.items()}
    assert tracks == {"1.jpg": [1], "2.jpg": [2], "3.jpg": [3]}


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_yolo_box_has_the_very_same_numbers_however_it_is_spaced(tmp_path, gap):
    x, y, width, height = numbers = 0.123457, 0.7000000000000001, 0.1, 0.333333
    files = {"labels/a.txt": gap.join(map(str, (0, *numbers))), "images/a.jpg": picture(0)}
    objects = build_files(tmp_path, files).by_name["a.jpg"]
    box = [(x - width / 2) * 40, (y - height / 2) * 30, width * 40, height * 30]
    assert (objects["bbox"], objects["area"]) == ([box], [box[2] * box[3]])


def test_images_whose_paths_give_one_id_get_the_next_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(label_reader, "derived_id", lambda _: 200)
    built = build_files(tmp_path, files_of("voc"))
    ids = {row["file_name"]: row["image_id"] for row in built.rows}
    assert ids == {"1.jpg": 100, "2.jpg": 101, "3.jpg": 102}
    assert_true(lambda split: parquet_rows(built.folder, split))


@pytest.mark.parametrize("form", OTHERS)
def test_a_row_that_is_left_out_is_excused(tmp_path, form):
    built = build_files(tmp_path, files_of(form) | {"train/1.jpg": b"not an image"})
    assert [code for code, _ in built.codes] == ["unreadable-image"]
    assert cocoshard.verify(built.folder, against=built.source).differences == ()


@pytest.mark.parametrize("form", OTHERS)
def test_the_kept_files_stay_out_of_other_layouts_and_the_card(tmp_path, form):
    built = build_files(tmp_path, files_of(form))
    texts = [(built.folder / "README.md").read_bytes()]
    for layout in ("coco", "roboflow"):
        texts += [data for p, data in snapshot(built.export(layout=layout)).items() if "json" in p]
    assert not any(re.search(b"cocoshard:(kept|label)|bndbox", text) for text in texts)
    with pytest.raises(cocoshard.CocoshardError, match="may be the source"):
        cocoshard.export(built.folder, built.source, layout="coco")


@pytest.mark.parametrize("form", OTHERS)
def test_label_files_are_exported_without_images(tmp_path, form):
    built = build_files(tmp_path, files_of(form))
    exported = snapshot(built.export(no_images=True, split="train"))
    expected = {p for p in files_of(form) if not p.endswith(".jpg") and "validation" not in p}
    assert exported.keys() == {*expected, RECEIPT}


@pytest.mark.parametrize("form", OTHERS)
def test_curated_records_are_written_as_coco(tmp_path, form):
    built = build_files(tmp_path, files_of(form), min_box=1)
    notes = cocoshard.export(built.folder, tmp_path / "back").notes
    files = without(snapshot(tmp_path / "back"), RECEIPT)
    assert "COCO" in notes[0] and not any(b"cocoshard:" in data for data in files.values())
    again = build_files(tmp_path / "again", files, strict=True)
    assert_true(
        lambda split: [
            row | {"file_name": row["file_name"].split("/")[-1]}
            for row in parquet_rows(again.folder, split)
        ]
    )


@pytest.mark.parametrize("form", OTHERS)
def test_a_label_file_past_the_limit_is_refused(tmp_path, form):
    source = write_files(tmp_path / "source", files_of(form))
    (label,) = (path for path in source.glob("train/1.*") if path.suffix != ".jpg")
    with open(label, "ab") as file:
        file.truncate(1 + (limits.LABELME_BYTES if form == "labelme" else limits.LABEL_BYTES))
    with pytest.raises(cocoshard.CocoshardError, match=f"{label.name} holds .* past the limit"):
        cocoshard.build(source, tmp_path / "out")


def test_sources_of_each_format_are_added_and_given_back(tmp_path):
    out, sources = tmp_path / "out", {}
    for n, form in enumerate(FORMATS):
        # The last source takes over the first image of each of the others.
        truth = {"train": {1: [(n % 2, [1, 2, 3, 4])], 10 + n: [(1, [n, 2, 3, 4])]}}
        sources[form] = write_files(tmp_path / form, files_of(form, truth))
        cocoshard.add(out, sources[form])
    assert all(cocoshard.verify(out, against=source).ok for source in sources.values())
    cocoshard.export(out, tmp_path / "back", no_images=True)
    for form, ending in (("yolo", "11.txt"), ("voc", "12.xml"), ("labelme", "13.json")):
        back = (tmp_path / "back" / form / "train" / ending).read_bytes()
        assert back == (sources[form] / "train" / ending).read_bytes()
    cocoshard.export(out, tmp_path / "merged", layout="yolo")
    merged = build_labelled(tmp_path / "merged", tmp_path / "again").by_name
    assert [merged[f"{10 + n}.jpg"]["bbox"][0][0] for n in range(4)] == pytest.approx(
        range(4), abs=1e-3
    )


def test_coco_wins_and_other_formats_must_be_chosen(tmp_path):
    def truth(label):
        return {"train": {1: [(label, [1, 2, 3, 4])]}}

    files = files_of("yolo", truth(0)) | files_of("voc", truth(1))
    with pytest.raises(cocoshard.CocoshardError, match=r"yolo, voc\..*--source-format yolo"):
        build_files(tmp_path, files)
    source = write_files(tmp_path / "source", files_of("coco", {"train": {1: []}}))
    for form, labels in ((None, []), ("yolo", ["cat"]), ("voc", ["dog"])):
        built = build_labelled(source, tmp_path / f"out-{form}", source_format=form)
        assert built.labels() == labels
        assert cocoshard.verify(built.folder, against=source).ok
    with pytest.raises(cocoshard.CocoshardError, match="no labelme label files"):
        build_labelled(source, tmp_path / "out", source_format="labelme")
    with pytest.raises(cocoshard.CocoshardError, match="--bbox-format does not apply"):
        build_labelled(source, tmp_path / "out", source_format="voc", bbox_format="xyxy")


@pytest.mark.parametrize("layout", ["coco", "yolo", "source"])
def test_an_export_inside_a_source_is_not_taken_for_it(tmp_path, layout):
    built = build_files(tmp_path, files_of("voc"))
    cocoshard.export(built.folder, built.source / "copy", layout=layout)
    assert build_labelled(built.source, tmp_path / "again").rows == built.rows


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only Linux is asked")
@pytest.mark.parametrize("step", [0, 8])
def test_files_are_asked_for_ahead_only_while_they_come_from_a_disk(tmp_path, monkeypatch, step):
    blocks, asked = itertools.count(step, step), set()
    monkeypatch.setattr(tree, "_blocks_read", 0)
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_inblock=next(blocks)))
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: asked.add(os.fstat(file).st_ino))
    built = build_files(tmp_path, files_of("voc"), strict=True)
    assert_true(lambda split: parquet_rows(built.folder, split))
    files = {path.stat().st_ino for path in built.source.rglob("*.[xj][mp][lg]")}
    assert files & asked == (files if step else set())

"""Real exports. These run only where the corpus lies beside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from pycocotools.coco import COCO

import cocoshard
from support.readers import parquet_rows
from support.roundtrip import build_folder
from support.sources import CORPUS, needs_corpus, snapshot, write_files
from support.versions import by_split
from support.weeks import class_names

pytestmark = [needs_corpus, pytest.mark.slow]
TOOLS = CORPUS.parent / "tools"
SURFNET_TABLE = {"metadata": "images_for_labelling_202201241120.csv"}

# A case, the options that it needs, and whether it needs stand-in pictures.
CASES = [
    ("coco2017-tiny", {}, False),
    ("coco-panoptic", {}, False),
    ("datumaro-alltasks", {}, False),
    ("lvis-val100", {}, True),
    ("taco", {}, True),
    ("mixed-id-types", {}, True),
    ("surfnet-csv", SURFNET_TABLE, True),
    ("sahi-terrain", {"annotations": "combined_coco.json"}, False),
    ("sahi-terrain", {"annotations": "terrain_all_coco.json"}, True),
    ("mmpose-wholebody", {"annotations": "test_coco.json"}, False),
    ("mmpose-wholebody", {"annotations": "test_coco_wholebody.json"}, False),
    *(
        (f"mmpose-{name}", {}, False)
        for name in ("crowdpose", "ochuman", "interhand", "animalkingdom", "humanart")
    ),
]


def tool(name, *arguments):
    return subprocess.run(
        [sys.executable, TOOLS / name, *arguments], capture_output=True, text=True
    )


def copy_case(name, folder, stand_ins):
    shutil.copytree(CORPUS / name, folder, copy_function=shutil.copyfile)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    for path in list(folder.glob("*.json")) if stand_ins else ():
        assert tool("stand_in_images.py", path, folder).returncode == 0
    return folder


@pytest.mark.parametrize(("name", "options", "stand_ins"), CASES)
def test_a_case_exports_as_it_was(tmp_path, name, options, stand_ins):
    built = build_folder(copy_case(name, tmp_path / "source", stand_ins), **options)
    assert cocoshard.verify(built.folder, against=built.source).differences == ()
    moved = built.source.rename(tmp_path / "moved")
    dest = built.export()
    for path in moved.rglob(options.get("annotations", "*.json")):
        judged = tool("same_coco.py", path, dest / path.relative_to(moved))
        assert judged.stdout.strip() == "0 differences"
    for path in [*dest.rglob("*.jpg"), *dest.rglob("*.png")]:
        assert path.read_bytes() == (moved / path.relative_to(dest)).read_bytes()
    if name == "surfnet-csv":
        assert {"metadata-repeated-key", "metadata-unmatched-row"} <= built.result.problems.keys()
        assert {"river", "nature"} <= set(built.column("context"))


def test_coco_2017_equals_what_pycocotools_reads(out):
    source = CORPUS / "coco2017-tiny"
    assert cocoshard.build(source, out).problems == {}
    features = json.loads((out / "dataset_infos.json").read_text())["default"]["features"]
    names = features["objects"]["feature"]["category"]["names"]
    for split, folder, objects in (("train", "train2017", 470), ("validation", "val2017", 382)):
        truth, rows = (
            COCO(source / f"annotations/instances_{folder}.json"),
            parquet_rows(out, split),
        )
        assert len(rows) == 50
        assert sum(len(row["objects"]["id"]) for row in rows) == objects
        assert sum(len(row["captions"]) for row in rows) == 250
        for row in rows:
            records = truth.imgToAnns[row["image_id"]]
            assert row["objects"]["bbox"] == [record["bbox"] for record in records]
            labels = [names[index] for index in row["objects"]["category"]]
            assert labels == [truth.cats[record["category_id"]]["name"] for record in records]
            assert row["image"]["bytes"] == (source / folder / row["file_name"]).read_bytes()


def test_results_get_their_own_error(out):
    for source in [CORPUS / "coco-results", *(CORPUS / "coco-results").iterdir()]:
        with pytest.raises(cocoshard.CocoshardError, match="results list"):
            cocoshard.build(source, out)


def cut_export(folder, start, end, relabel=()):
    """Some of the training images, numbered and named from 1, with category ids of their own."""
    source = CORPUS / "coco2017-tiny"
    data = json.loads((source / "annotations/instances_train2017.json").read_text())
    images, wanted, files = data["images"][start:end], {}, {}
    names = {category["id"]: category["name"] for category in data["categories"]}
    ids = {old: 1 + (place + start) % 80 for place, old in enumerate(names)}
    annotations = []
    for number, record in enumerate(images, 1):
        own = [a for a in data["annotations"] if a["image_id"] == record["id"]]
        own = [a | {"category_id": 90} for a in own] if number in relabel else own
        content = (source / "train2017" / record["file_name"]).read_bytes()
        wanted[content] = [(names[a["category_id"]], a["bbox"], a["area"]) for a in own]
        for a in own:
            fresh = {"id": len(annotations) + 1, "image_id": number}
            annotations.append(a | fresh | {"category_id": ids[a["category_id"]]})
        record.update(id=number, file_name=f"IMG_{number:04d}.jpg")
        files[f"images/{record['file_name']}"] = content
    categories = [category | {"id": ids[category["id"]]} for category in data["categories"]]
    data.update(images=images, annotations=annotations, categories=categories)
    return write_files(folder, files | {"annotations.json": data}), wanted


def test_three_exports_of_coco_2017_and_a_correction(tmp_path, out):
    wanted, places = {}, {}

    def assert_right():
        names = class_names(out)
        rows = {r["image"]["bytes"]: (s, r) for s, own in by_split(out).items() for r in own}
        assert len(rows) == len(wanted) == len({row["image_id"] for _, row in rows.values()})
        for content, (split, row) in rows.items():
            own = row["objects"]
            labels = [names[index] for index in own["category"]]
            assert list(zip(labels, own["bbox"], own["area"], strict=True)) == wanted[content]
            place = (split, row["image_id"], own["id"])
            assert places.setdefault(content, place) == place

    cuts = {"w1": (0, 17), "w2": (17, 34), "w3": (34, 50)}
    for name, cut in cuts.items():
        source, objects = cut_export(tmp_path / name, *cut)
        cocoshard.add(out, source, split_ratios="train=0.8,test=0.2")
        shutil.rmtree(source)
        wanted |= objects
        assert_right()
    cocoshard.export(out, tmp_path / "export")
    for name, cut in cuts.items():
        source, _ = cut_export(tmp_path / name, *cut)
        paths = (folder / "annotations.json" for folder in (source, tmp_path / "export" / name))
        assert tool("same_coco.py", *paths).stdout.strip() == "0 differences"
        assert snapshot(source / "images") == snapshot(tmp_path / "export" / name / "images")

    source, objects = cut_export(tmp_path / "w4", 15, 20, relabel=(2, 3))
    assert cocoshard.add(out, source).changes == {
        "added": 0,
        "removed": 0,
        "changed": 2,
        "moved": 0,
    }
    wanted |= objects
    assert_right()
    named = cocoshard.diff(out).images
    assert sorted(image["file_name"] for image in named) == ["IMG_0002.jpg", "IMG_0003.jpg"]
    assert all("to toothbrush" in image["details"][0] for image in named)
    before = snapshot(out)
    cocoshard.add(out, source)
    assert snapshot(out) == before

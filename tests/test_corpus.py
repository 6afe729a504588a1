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
from support.sources import CORPUS, needs_corpus

pytestmark = needs_corpus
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

"""Whatever the records hold, the export equals the source and the fast path equals the general."""

import json
import threading

import datasets
import pytest
from hypothesis import given, settings, strategies as st

import cocoshard
from cocoshard.rows import fast_paths
from cocoshard.rows.columns import SourceFile
from cocoshard.rows.records import RecordReader, parse_record
from support.readers import raw_rows
from support.roundtrip import build_folder, round_trip
from support.sources import annotation, coco, image, picture, write_files

text = st.text(st.characters(), max_size=5) | st.sampled_from(
    ["\ud800", '"', "\\", "1", "a.b", "---\n"]
)
numbers = st.integers(-5, 50) | st.floats() | st.integers(-(2**70), 2**70)
keys = (
    st.sampled_from(["x", "y", "attributes", "category", "extra", "_type", "feature", "bytes"])
    | text
)
anything = st.recursive(
    st.none() | st.booleans() | numbers | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
extras = st.dictionaries(keys, anything, max_size=2)
small = st.integers(0, 30) | st.floats(0, 30)
rles = st.fixed_dictionaries(
    {"counts": st.lists(st.integers(0, 2**32), max_size=5) | text, "size": st.just([30, 40])}
)


def mostly(usual):
    return st.one_of(usual, usual, usual, anything)


def records(required, optional):
    own = st.fixed_dictionaries(required, optional={key: mostly(v) for key, v in optional.items()})
    return st.builds(lambda more, record: more | record, extras, own)


BOXED = {
    "id": st.integers(0, 3),
    "category_id": st.integers(0, 3),
    "bbox": st.lists(small, min_size=4, max_size=4),
    "area": small,
    "iscrowd": st.integers(0, 1),
}
SHAPED = {
    "segmentation": st.lists(st.lists(small, max_size=6), max_size=2) | rles,
    "keypoints": st.lists(small, max_size=6),
    "num_keypoints": st.integers(0, 2),
}


@st.composite
def sources(draw):
    ids = draw(
        st.lists(
            st.integers(0, 9) | st.sampled_from(["a", "3", 2**64]),
            min_size=1,
            max_size=3,
            unique_by=str,
        )
    )
    files = {f"train/{id}.jpg": picture() for id in ids}
    files["annotations/panoptic_train/m.png"] = picture(format="PNG")
    tasks = st.sets(st.sampled_from(["instances", "stuff", "labels"]), min_size=1, max_size=2)
    for task in sorted(draw(tasks)):
        listed = ids[: draw(st.integers(1, len(ids)))]
        owner = {"image_id": st.sampled_from([*listed, *map(str, listed)])}
        plain = st.fixed_dictionaries(owner | BOXED, optional=SHAPED)
        kinds = [
            plain,
            records(owner, BOXED | SHAPED),
            records(owner | {"caption": text}, {"id": small}),
        ]
        segments = st.lists(records({}, BOXED), max_size=2)
        kinds.append(records(owner | {"segments_info": segments}, {"file_name": st.just("m.png")}))
        size = {"width": st.just(40), "height": st.just(30)}
        files[f"annotations/{task}_train.json"] = draw(extras) | {
            "images": [
                draw(records({"id": st.just(id), "file_name": st.just(f"{id}.jpg")}, size))
                for id in listed
            ],
            "annotations": draw(st.lists(st.one_of(kinds), max_size=5)),
            "categories": draw(
                mostly(st.lists(records({}, {"id": st.integers(0, 3), "name": text}), max_size=3))
            ),
        }
    return files


# Drawn boxes and sizes settle nothing.
DECIDED = {"bbox_format": "xywh", "boxes_in": "record"}


def build_drawn(factory, files):
    source = write_files(factory.mktemp("drawn") / "source", files)
    annotations = [name for name in files if name.endswith(".json")]
    return build_folder(source, annotations=annotations, format="both", **DECIDED)


@pytest.mark.slow
@settings(max_examples=150)
@given(files=sources())
def test_export_equals_source(tmp_path_factory, files):
    build_drawn(tmp_path_factory, files).assert_lossless()


@settings(max_examples=30)
@given(files=sources())
def test_stock_datasets_loads_the_result(tmp_path_factory, files):
    built = build_drawn(tmp_path_factory, files)
    annotations = [name for name in files if name.endswith(".json")]
    for dataset in (
        datasets.load_dataset(str(built.folder), split="train"),
        datasets.load_from_disk(str(built.folder))["train"],
        cocoshard.load_dataset(built.source, split="train", annotations=annotations, **DECIDED),
    ):
        assert repr(raw_rows(dataset)) == repr(built.rows)
        assert dataset[0]["image"].size == (40, 30)
        assert dataset.features == datasets.Features.from_dict(built.features)


@st.composite
def tidy_sources(draw):
    """As most exports are: one file, whose objects have all of COCO's keys."""
    masks = draw(st.sampled_from([None, st.just([]), mostly(SHAPED["segmentation"])]))
    keys = (
        BOXED
        | {"image_id": st.integers(1, 2)}
        | ({"segmentation": masks} if masks is not None else {})
    )
    keys["bbox"] = st.lists(small | st.floats(-5, 50).map(round), min_size=4, max_size=4)
    attributes = st.fixed_dictionaries({}, optional={"seen": st.booleans(), "tags": st.just(["a"])})
    record = st.fixed_dictionaries(keys, optional={"score": small, "attributes": attributes})
    data = coco([image(1), image(2)], draw(st.lists(record, min_size=1, max_size=6)))
    return {"coco.json": data, "1.jpg": picture(1), "2.jpg": picture(2)}


@pytest.mark.slow
@settings(max_examples=100)
@given(files=sources() | tidy_sources())
def test_the_fast_path_equals_the_general_one(tmp_path_factory, files):
    fast = build_drawn(tmp_path_factory, files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            RecordReader,
            "read",
            lambda self, texts, name: [self.convert(parse_record(t, name)) for t in texts],
        )
        patch.setattr(SourceFile, "has_plain_boxes", False)
        general = build_drawn(tmp_path_factory, files)
    assert repr(fast.rows) == repr(general.rows)
    assert fast.result.details == general.result.details


RUNS = {"counts": [62, 5, 1133], "size": [30, 40]}
POSE = {"keypoints": [1, 2, 2], "num_keypoints": 1}


@pytest.mark.parametrize(
    "changes",
    [
        [
            {"segmentation": RUNS, "iscrowd": 1},
            {"segmentation": [[1, 2.5, 3, 4, 5, 6]], "area": 1.5},
        ],
        [{"attributes": {"occluded": False, "rotation": 0.0}}, {"attributes": {"occluded": True}}],
        [{"segmentation": []}, {"segmentation": []}],
    ],
)
@pytest.mark.parametrize("indent", [None, 4])
def test_real_files_take_the_fast_path(tmp_path, changes, indent):
    called = set()
    records = [annotation(n, 1, **change) for n, change in enumerate(changes)]
    files = {
        "coco.json": coco([image(1)], records),
        "keypoints.json": coco([image(1)], [records[1] | POSE]),
        "captions.json": coco([image(1)], [{"id": 1, "image_id": 1, "caption": "a"}]),
    }
    texts = {name: json.dumps(data, indent=indent) for name, data in files.items()}
    threading.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        assert round_trip(tmp_path, files["coco.json"], texts).objects["num_keypoints"] == [0, 1]
    finally:
        threading.setprofile(None)
    assert RecordReader.read.__code__ in called
    assert (fast_paths._numbers.__code__ in called) == any(c.get("segmentation") for c in changes)
    assert RecordReader.convert.__code__ not in called


def test_only_a_crowds_mask_in_a_tidy_file_becomes_python_values(tmp_path, monkeypatch):
    made, read = [], RecordReader.read

    def watched(*given):
        records = read(*given)
        masks = (record.get("segmentation") for record in records)
        made.extend(mask for mask in masks if isinstance(mask, list | dict))
        return records

    monkeypatch.setattr(RecordReader, "read", watched)
    masks = [[[1, 2, 9, 2, 9, 7.25]], RUNS, [], [[0, 0, 1, 0, 1, 1], [2, 2, 3, 2, 3, 3]]]
    records = [annotation(n, 1, segmentation=mask, area=n + 0.5) for n, mask in enumerate(masks)]
    found = round_trip(tmp_path, coco([image(1)], records)).objects
    assert made == [RUNS]
    assert found["segmentation"] == [masks[0], [], [], masks[3]]
    assert found["bbox"] == [[1, 2, 10, 12.5]] * 4
    assert found["area"] == [0.5, 1.5, 2.5, 3.5]
    assert [counts is not None for counts in found["rle"]] == [False, True, False, False]

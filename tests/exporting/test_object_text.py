"""The text that is made from the columns says what the general path does, however it is spelled."""

import json
import math

import pytest
from hypothesis import given, settings, strategies as st

import cocoshard
from cocoshard.checks import comparison
from cocoshard.dataset.opening import open_dataset
from cocoshard.rows import restore
from cocoshard.rows.arrays import rows_of
from cocoshard.rows.fast_paths import Spelling
from support.roundtrip import build_coco
from support.sources import annotation, coco, edit_json, image, snapshot, without

numbers = (
    st.integers(0, 30)
    | st.floats(0, 30).map(lambda number: round(number, 2))
    | st.sampled_from([-0.0, 1e-7, 1e16, 1e300, 5e-324, 0.1 + 0.2, 2**53, math.nan, math.inf])
)
words = st.sampled_from(["", "a b", "null", 'é"\\\n', "\u2028\x7f", "1.0,"])
runs = st.just({"counts": [62, 5, 1133], "size": [30, 40]})
objects = st.fixed_dictionaries(
    {"image_id": st.integers(1, 3), "bbox": st.lists(numbers, min_size=4, max_size=4)},
    optional={
        "area": numbers,
        "segmentation": st.lists(st.lists(numbers, max_size=4), max_size=2) | runs,
        "keypoints": st.lists(numbers, max_size=3),
        "score": numbers | st.none(),
        'na"me': words,
        "seen": st.booleans(),
        "tags": st.lists(words | st.none(), max_size=2),
        "attributes": st.fixed_dictionaries({}, optional={"a": st.booleans(), "b": numbers}),
    },
)
KEYS = ["id", "image_id", "bbox", "area", "segmentation", "keypoints", "score", "tags", "other"]
spellings = st.builds(
    Spelling,
    st.lists(st.sampled_from(KEYS), unique=True).map(tuple),
    st.frozensets(st.sampled_from(KEYS)),
)


@st.composite
def sources(draw):
    """A file, and another that has some of its objects again."""
    as_id = draw(st.sampled_from([int, 'i"{}'.format]))
    usual = draw(
        st.sampled_from([{}, {"segmentation": []}, {"segmentation": [[1, 2, 3, 4, 5, 6]]}])
    )
    records = [
        annotation(as_id(n), 0, **usual) | own | {"image_id": as_id(own["image_id"])}
        for n, own in enumerate(draw(st.lists(objects, min_size=1, max_size=8)))
    ]
    for record in (record for record in records if record.get("keypoints")):
        record |= draw(st.sampled_from([{"num_keypoints": 1}, {"num_keypoints": 1}, {}]))
    images = [image(as_id(n), f"{n}.jpg") for n in (1, 2, 3)]
    more = [*records[::3], {"id": as_id(99), "image_id": as_id(1), "caption": "a"}]
    files = draw(st.sampled_from([{}, {"other.json": coco(images, more)}]))
    return coco(images, records), files


def build_drawn(factory, data, files):
    options = {"annotations": ["coco.json", *files], "bbox_format": "xywh", "boxes_in": "file"}
    return build_coco(factory.mktemp("drawn"), data, files, **options)


def exactly(value):
    """Tells true from 1, 0.0 from -0.0, and one order of keys from another."""
    return json.dumps(json.loads(value) if type(value) is bytes else value)


def loosely(value):
    text = value if type(value) is bytes else json.dumps(value)
    value = json.loads(text, parse_int=float, parse_float=lambda number: float(number) + 0.0)
    return json.dumps(value, sort_keys=True)


@pytest.mark.slow
@settings(max_examples=50)
@given(source=sources(), spelling=spellings, start=st.integers(0, 2))
def test_the_text_equals_the_general_paths_records(tmp_path_factory, source, spelling, start):
    built = build_drawn(tmp_path_factory, *source)
    dataset = open_dataset(built.folder, None)
    restorer = dataset.restorer()
    batch = next(dataset.batches(dataset.manifest.shards[0])).slice(start)

    def records(images, form):
        return [{path: list(map(form, own)) for path, own in i.annotations.items()} for i in images]

    general = [restorer.restore(row, "train") for row in rows_of(batch)]
    assert records(restorer.restore_batch(batch, "train"), exactly) == records(general, exactly)
    spelled = restorer.restore_batch(batch, "train", spelling)
    assert records(spelled, loosely) == records(general, loosely)
    built.assert_lossless()


@pytest.mark.slow
@settings(max_examples=30)
@given(source=sources(), other=objects, place=st.integers(0, 7))
def test_verify_finds_what_the_general_path_does(tmp_path_factory, source, other, place):
    built = build_drawn(tmp_path_factory, *source)

    def change(data):
        records = data["annotations"]
        records[place % len(records)] |= without(other, "image_id")

    def places():
        result = cocoshard.verify(built.folder, against=built.source)
        return result.difference_count, [d.partition(": the")[0] for d in result.differences]

    edit_json(built.source / "coco.json", change)
    fast = places()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restore, "object_texts", lambda *_: None)
        assert fast == places()


def test_an_exports_bytes_are_the_general_paths(shared_dataset, tmp_path, monkeypatch):
    cocoshard.export(shared_dataset, tmp_path / "fast")
    monkeypatch.setattr(restore, "object_texts", lambda *_: None)
    cocoshard.export(shared_dataset, tmp_path / "general")
    assert snapshot(tmp_path / "fast") == snapshot(tmp_path / "general")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("whole", [int, float])
def test_a_source_in_a_usual_spelling_is_not_parsed(tmp_path, monkeypatch, indent, whole):
    shape = {"segmentation": [[whole(1), 2.5, 3.25, whole(4), 5.5, 6.5]], "area": whole(125)}
    records = [
        dict(reversed(annotation(n, 1, bbox=[whole(1), 2.5, whole(n), 3.5], **shape).items()))
        for n in range(1, 31)
    ]
    data = coco([image(1)], records)
    built = build_coco(tmp_path, data, {"coco.json": json.dumps(data, indent=indent)})
    parsed, parse = [], comparison.parse_record
    monkeypatch.setattr(
        comparison, "parse_record", lambda *given: parsed.append(1) or parse(*given)
    )
    assert cocoshard.verify(built.folder, against=built.source).ok
    # The image's record, and those that show the spelling.
    assert len(parsed) == 1 + 8


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ("a b", "ab", "the source has 'ab', the dataset 'a b'"),
        ("ab", "a b", "the source has 'a b', the dataset 'ab'"),
        (1, True, "the source has True, the dataset 1"),
        (0.3, 0.1 + 0.2, "the source has 0.30000000000000004, the dataset 0.3"),
    ],
)
def test_no_spelling_hides_a_difference(tmp_path, ours, theirs, message):
    built = build_coco(tmp_path, coco([image(1)], [annotation(1, 1, v=ours)]))
    edit_json(built.source / "coco.json", lambda data: data["annotations"][0].update(v=theirs))
    assert cocoshard.verify(built.folder, against=built.source).differences == (
        f"coco.json: image 1: annotations[0].v: {message}",
    )


def test_lists_that_do_not_line_up_are_not_taken_for_objects(tmp_path):
    """All members have two values, and the second row's box has slipped into the first."""
    dataset = open_dataset(build_coco(tmp_path).folder, None)
    batch = next(dataset.batches(dataset.manifest.shards[0]))
    rows = batch.to_pylist()
    rows[0]["objects"]["bbox"].append(rows[1]["objects"]["bbox"].pop())
    with pytest.raises(ValueError, match="zip"):
        list(dataset.restorer().restore_batch(batch.from_pylist(rows, batch.schema), "train"))

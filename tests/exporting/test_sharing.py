"""`export` and `verify --against` give on several cores what they give on one, and grow evenly."""

import json
import shutil
import sys
import threading
from collections import Counter
from functools import partial

import psutil
import pytest

import cocoshard
from cocoshard.base.workers import _Helper, current_pool, map_ahead
from cocoshard.checks import count as source_count
from cocoshard.exporting import destination, sharing
from cocoshard.exporting.destination import Limits
from cocoshard.sources.coco import json_text
from cocoshard.storage.local import LocalStore
from support.roundtrip import build_folder
from support.sources import (
    RECEIPT,
    annotation,
    coco,
    edit_json,
    image,
    picture,
    snapshot,
    without,
    write_files,
    write_source,
)


@pytest.fixture(scope="module")
def helper():
    """One for all of these tests, since it takes a second to start."""
    process = _Helper("cocoshard.exporting.export")
    process.wait_until_ready()
    yield process
    process.stop()


@pytest.fixture
def sent(monkeypatch, helper):
    """With two workers, every three rows are a task, and each task goes to the helper."""
    calls, turn = [], threading.Lock()

    def in_helper(function, item):
        with turn:
            calls.append(function.__name__)
            return helper.call(partial(function, item), None)

    def spread(function, items, is_heavy):
        assert is_heavy and current_pool().count == 2
        return map_ahead(partial(in_helper, function), items, 2)

    monkeypatch.setattr(sharing, "_WORTH_A_HELPER", 0)
    monkeypatch.setattr(sharing, "_MOST_ROWS", 3)
    monkeypatch.setattr(sharing, "spread", spread)
    monkeypatch.setattr(source_count, "spread", spread)
    return calls


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """Two sources whose names, image ids, object ids and captions all need numbering."""
    folder = tmp_path_factory.mktemp("untidy")
    for number, name in enumerate(("one", "two")):
        images = [image(f"i{n}", f"{n}/same.jpg") for n in range(7)]
        objects = [annotation(0, f"i{n}") for n in range(7) for _ in range(n % 3)]
        captions = [{"id": n, "image_id": f"i{n // 2}", "caption": f"c{n}"} for n in range(11)]
        files = {f"images/{n}/same.jpg": picture(7 * number + n) for n in range(7)}
        files["captions.json"] = coco(images, captions)
        files["metadata.csv"] = "image_id,v\n" + "".join(f"i{n},{n % 2}\n" for n in range(7))
        cocoshard.add(folder / "out", write_source(folder / name, coco(images, objects), files))
    return folder / "out"


@pytest.mark.parametrize("layout", ["source", "coco", "roboflow", "yolo"])
def test_an_export_does_not_depend_on_its_tasks(shared_dataset, untidy, tmp_path, request, layout):
    cases = [(shared_dataset, None), (untidy, None), (untidy, "v=1")]

    def exports(workers):
        for number, (dataset, where) in enumerate(cases):
            dest = tmp_path / f"{workers}-{number}"
            result = cocoshard.export(dataset, dest, layout=layout, where=where, workers=workers)
            yield snapshot(dest), result.rows, result.files, result.notes, result.counts

    alone = list(exports(1))
    calls = request.getfixturevalue("sent")
    assert list(exports(2)) == alone
    assert len(calls) > 15


def test_numbers_and_names_run_on_from_task_to_task(untidy, out, sent):
    cocoshard.export(untidy, out, layout="coco", workers=2)
    instances, captions = (
        json.loads((out / f"annotations/{task}_train.json").read_text())
        for task in ("instances", "captions")
    )
    names = ["same.jpg", *(f"same-{n}.jpg" for n in range(2, 15))]
    assert [(i["id"], i["file_name"]) for i in instances["images"]] == list(enumerate(names, 1))
    assert len({a["id"] for a in instances["annotations"]}) == 12
    assert [c["id"] for c in captions["annotations"]] == list(range(1, 23))


def test_records_follow_a_file_that_the_disk_renames(tmp_path, monkeypatch, sent):
    names = ["a.jpg", "b?.jpg", "c.jpg", "d.jpg", "A.jpg"]
    images = [image(n, name) for n, name in enumerate(names)]
    built = build_folder(write_source(tmp_path / "s", coco(images)))
    monkeypatch.setattr(destination, "limits_of", lambda _: Limits(True, True))
    dest = built.export(workers=2)
    found = [
        record["file_name"] for record in json.loads((dest / "coco.json").read_text())["images"]
    ]
    assert found == ["a.jpg", "b%3F.jpg", "c.jpg", "d.jpg", "A~2.jpg"]
    assert [(dest / "images" / name).read_bytes() for name in found] == list(map(picture, range(5)))


def test_twins_keep_their_names_when_exported_again(tmp_path, out, monkeypatch):
    names = ["x/a.jpg", "x/A.jpg", "X/b.jpg", "x/b.jpg"]
    source = write_source(tmp_path / "s", coco([image(n, name) for n, name in enumerate(names)]))
    cocoshard.build(source, tmp_path / "built")
    monkeypatch.setattr(destination, "limits_of", lambda _: Limits(ignores_case=True))
    given = ["x/a.jpg", "x/A~2.jpg", "x/b.jpg", "x/b~2.jpg"]
    for _ in range(2):
        cocoshard.export(tmp_path / "built", out)
        assert snapshot(out / "images") == {name: picture(n) for n, name in enumerate(given)}


@pytest.mark.parametrize("options", [{}, {"min_box": 2}])
def test_verify_does_not_depend_on_its_tasks(sample, out, request, options):
    cocoshard.build(sample, out, **options)

    def change(data):
        data["annotations"][3]["bbox"][0] += 1
        data["images"][20]["id"] = 999

    equal = cocoshard.verify(out, against=sample, workers=1)
    changed = shutil.copytree(sample, out.with_name("changed"))
    edit_json(changed / "annotations/instances_train.json", change)
    (changed / "val/0025.jpg").write_bytes(picture(1))
    different = cocoshard.verify(out, against=changed, workers=1)
    assert equal.ok and different.difference_count > 2
    calls = request.getfixturevalue("sent")
    assert cocoshard.verify(out, against=sample, workers=2) == equal
    again = cocoshard.verify(out, against=changed, workers=2)
    assert sorted(again.differences) == sorted(different.differences)
    assert len(calls) > 20


def test_a_helper_needs_no_way_to_a_store(sample, sent, monkeypatch):
    """This store is in one process's memory. Its JSON is copied to a file, as a large one is."""
    import fsspec

    monkeypatch.setattr(json_text, "IN_MEMORY_BYTES", 0)
    root = f"memory://{sample.parent.name}"
    fsspec.filesystem("memory").pipe(
        {f"{root}/s/{p}": data for p, data in snapshot(sample).items()}
    )
    cocoshard.build(f"{root}/s", f"{root}/out", workers=1)
    assert cocoshard.export(f"{root}/out", f"{root}/back", workers=2).files == 50
    for source in ("s", "back"):
        assert cocoshard.verify(f"{root}/out", against=f"{root}/{source}", workers=2).ok
    assert set(sent) >= {"_encode", "compare_rows", "count_records"}


def test_an_error_in_a_helper_is_the_commands(sample, shared_dataset, sent, monkeypatch):
    def after_an_edit(store, *given):
        path = sample / "annotations/instances_val.json"
        path.write_bytes(path.read_bytes().replace(b"bbox", b"BBOX"))
        return read(store, *given)

    read = LocalStore.read_unchanged
    monkeypatch.setattr(
        LocalStore,
        "read_unchanged",
        lambda store, path, *more: (after_an_edit if path == "train/0001.jpg" else read)(
            store, path, *more
        ),
    )
    monkeypatch.setattr(sharing, "_MOST_ROWS", 1)
    with pytest.raises(cocoshard.CocoshardError, match=r"instances_val\.json changed"):
        cocoshard.verify(shared_dataset, against=sample, workers=2)


def test_an_interrupted_export_leaves_no_helper_and_goes_on(shared_dataset, tmp_path, monkeypatch):
    def interrupted(store, path, data):
        if path == "train/0009.jpg":
            running.update(psutil.Process().children())
            raise KeyboardInterrupt
        write(store, path, data)

    before, running, write = set(psutil.Process().children()), set(), LocalStore.write_new
    with monkeypatch.context() as patch:
        patch.setattr(sharing, "_WORTH_A_HELPER", 0)
        patch.setattr(LocalStore, "write_new", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cocoshard.export(shared_dataset, tmp_path / "dest", workers=2)
    assert len(running - before) == 1 and set(psutil.Process().children()) == before
    assert len(snapshot(tmp_path / "dest")) == 8 + 1
    for name in ("dest", "clean"):
        cocoshard.export(shared_dataset, tmp_path / name)
    dest, clean = (without(snapshot(tmp_path / name), RECEIPT) for name in ("dest", "clean"))
    assert dest == clean


def test_a_large_file_is_counted_as_its_pages_are_given_back(tmp_path, monkeypatch):
    monkeypatch.setattr(source_count, "_MAPPED_BYTES", 0)
    monkeypatch.setattr(source_count, "_AT_A_TIME", 2)
    records = [annotation(n, own) for n, own in enumerate([1, "1", 2.0, 1, True])]
    path = write_files(tmp_path, {"c.json": coco(annotations=records)}) / "c.json"
    found = source_count.count_records(json_text.JsonText("c", str(path), path.stat().st_size))
    assert (found.annotations.at(found.images.ids).tolist(), found.annotations.total()) == (
        [3, 1],
        5,
    )


def lines_run(function):
    """How many lines ran in each of the package's files."""
    counts = Counter()

    def count(frame, *_):
        counts[frame.f_code.co_filename.partition("/cocoshard/")[2]] += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if "/cocoshard/" in frame.f_code.co_filename else None)
    try:
        function()
    finally:
        sys.settrace(before)
    return counts


@pytest.mark.parametrize("place", ["p{0}/c.json", "annotations/part{0}_train.json"])
def test_ten_times_the_files_cost_verify_ten_times_the_work(tmp_path, place):
    def work(count):
        files = {}
        for n in range(count):
            images = [image(3 * n + k, f"p{n}/{k}.jpg") for k in range(3)]
            files[place.format(n)] = coco(images, [annotation(r["id"], r["id"]) for r in images])
            files |= {f"p{n}/{k}.jpg": picture(k) for k in range(2)}  # The third is missing.
        named = [path for path in files if path.startswith("annotations/")]
        built = build_folder(write_files(tmp_path / str(count), files), annotations=named or None)
        results = []
        counts = lines_run(
            lambda: results.append(cocoshard.verify(built.folder, against=built.source, workers=1))
        )
        assert results[0].ok
        assert results[0].counts["images"] == {
            "source": 3 * count,
            "present": 2 * count,
            "excused": count,
        }
        return counts

    few, many = work(6), work(60)
    own = [name for name in many if name.startswith(("checks/", "rows/restore", "commands/"))]
    assert {name: many[name] / few[name] for name in own if many[name] > 11 * few[name]} == {}
    assert many["checks/comparison.py"] > 5 * few["checks/comparison.py"]

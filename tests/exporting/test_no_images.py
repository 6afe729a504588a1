"""`export --no-images` writes the same annotations, and reads not a byte of any image."""

import base64
import io
import random
import shutil

import pytest

import cocoshard
from cocoshard.storage.local import LocalStore
from support.labels import ROW, build_files, labelme_json, shape
from support.sources import RECEIPT, coco, image, picture, snapshot, write_files, write_source

# Pillow ignores what follows an image's end, and no other column holds this.
MARK = random.Random(0).randbytes(12)


@pytest.fixture
def read(monkeypatch):
    """All that is read from any folder, by a range or through an open file."""
    pieces, by_range, by_file = [], LocalStore.read, LocalStore.open

    class Watched(io.BytesIO):
        def read(self, *size):
            pieces.append(super().read(*size))
            return pieces[-1]

    def watched_range(*given):
        pieces.append(by_range(*given))
        return pieces[-1]

    def watched_file(store, path):
        with by_file(store, path) as file:
            return Watched(file.read())

    monkeypatch.setattr(LocalStore, "read", watched_range)
    monkeypatch.setattr(LocalStore, "open", watched_file)
    return pieces


def has_image(pieces):
    assert pieces
    return any(MARK in piece or b"JFIF" in piece for piece in pieces)


def annotation_files(folder):
    files = snapshot(folder).items()
    return {path: data for path, data in files if not path.endswith((".jpg", ".png", RECEIPT))}


def marked_source(folder, first=1):
    ids = (first, first + 1)
    segment = {"id": 7, "category_id": 1, "bbox": [1, 2, 10, 12]}
    panoptic = {"image_id": first, "file_name": "m.png", "segments_info": [segment]}
    files = {f"images/{n}.jpg": picture(n) + MARK for n in ids} | {
        "panoptic.json": coco([image(first)], [panoptic]),
        "panoptic/m.png": picture(first, format="PNG") + MARK,
        "metadata.csv": f"image_id,v\n{first},a\n{first + 1},b\n",
    }
    return write_source(folder, coco(list(map(image, ids))), files)


@pytest.fixture(scope="module", params=["parquet", "arrow", "two sources"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    if request.param == "two sources":
        sources = [marked_source(folder / "one"), marked_source(folder / "two", 3)]
        cocoshard.add(folder / "out", sources)
    else:
        cocoshard.build(marked_source(folder / "one"), folder / "out", format=request.param)
    return folder / "out"


@pytest.mark.parametrize("where", [None, "v=a"])
@pytest.mark.parametrize("layout", ["source", "coco", "roboflow", "yolo"])
def test_no_image_is_read(dataset, tmp_path, read, layout, where):
    options = {"layout": layout, "where": where}
    cocoshard.export(dataset, tmp_path / "whole", **options)
    assert has_image(read)
    for _ in range(2):  # The second finds the first one's files.
        read.clear()
        cocoshard.export(dataset, tmp_path / "bare", no_images=True, **options)
        assert not has_image(read)
    bare = snapshot(tmp_path / "bare")
    assert bare.pop(RECEIPT) and bare == annotation_files(tmp_path / "whole")


@pytest.mark.parametrize(
    "labels", [{"a.txt": ROW, "classes.txt": "cat"}, {"a.json": labelme_json(shape())}]
)
def test_label_files_need_no_image(tmp_path, read, labels):
    built = build_files(tmp_path, labels | {"a.jpg": picture() + MARK})
    read.clear()
    assert annotation_files(built.export(no_images=True)) == annotation_files(built.source)
    assert not has_image(read)


def test_a_label_file_that_holds_its_image_comes_back_whole(tmp_path):
    label = labelme_json(shape(), imageData=base64.b64encode(picture()).decode())
    built = build_files(tmp_path, {"a.json": label, "a.jpg": picture()})
    assert snapshot(built.export(no_images=True)).keys() == {"a.json", RECEIPT}
    assert annotation_files(built.export(no_images=True)) == {"a.json": label.encode()}


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_shard_that_is_cut_off_is_refused(dataset, tmp_path, kept):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    path = min([*copy.glob("data/*.parquet"), *copy.glob("train/*.arrow")])
    write_files(path.parent, {path.name: path.read_bytes()[: int(path.stat().st_size * kept)]})
    with pytest.raises(cocoshard.CocoshardError, match=f"{path.name} is damaged"):
        cocoshard.export(copy, tmp_path / "bare", no_images=True)

"""After `--max-side`, every shape must lie on the pixels that it outlined."""

import io
import json
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image, ImageSequence
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import cocoshard
from support.readers import parquet_rows
from support.roundtrip import build_coco
from support.sources import (
    CORPUS,
    annotation,
    coco,
    damaged,
    image,
    needs_corpus,
    picture,
    write_files,
)

# A white patch on a black image of 1200 x 800, which is to become 300 x 200.
BOX, SMALL = [200, 120, 480, 240], [50, 30, 120, 60]
UNDO = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


def patch(size=(1200, 800), box=BOX):
    pixels = np.zeros(size[::-1], np.uint8)
    pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 1
    return pixels


def encoded(pixels, form="JPEG", mode="RGB", orientation=None, is_stored_upright=False):
    drawn, exif = Image.fromarray(pixels * 255).convert(mode), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
        drawn = drawn if is_stored_upright else drawn.transpose(Image.Transpose(UNDO[orientation]))
    drawn.save(file := io.BytesIO(), form, **({"exif": exif} if orientation else {}))
    return file.getvalue()


def source_of(folder, data, **more):
    x, y, width, height = BOX
    run = coco_masks.encode(np.asfortranarray(patch()))
    shared = {"bbox": BOX, "area": width * height}
    polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
    objects = [
        annotation(
            1,
            1,
            **shared,
            segmentation=[polygon],
            keypoints=[440, 240, 2, 0, 0, 0],
            num_keypoints=1,
        ),
        annotation(2, 1, **shared, segmentation=run | {"counts": run["counts"].decode()}),
        annotation(3, 2, segmentation=[]),
    ]
    records = [image(1, "big.img", width=1200, height=800), image(2)]
    files = {"coco.json": coco(records, objects, **more), "big.img": data, "2.jpg": picture()}
    return write_files(folder, files)


@pytest.mark.parametrize(
    "saving",
    [
        {},
        *({"orientation": number} for number in range(2, 9)),
        {"orientation": 6, "is_stored_upright": True},
        *({"form": form, "orientation": 8} for form in ("PNG", "WEBP", "TIFF")),
        *({"form": "PNG", "mode": mode} for mode in ("P", "1", "RGBA", "I;16")),
        {"mode": "CMYK"},
        {"form": "GIF", "mode": "P"},
    ],
    ids=str,
)
def test_shapes_lie_on_their_object(tmp_path, out, saving):
    source = source_of(tmp_path / "source", encoded(patch(), **saving))
    result = cocoshard.build(source, out, max_side=300)
    assert "--max-side shrank 1 image with 2 objects." in result.notes
    big, small = parquet_rows(out)
    assert (small["image"]["bytes"], small["objects"]["bbox"]) == (picture(), [[1, 2, 10, 12.5]])
    assert cocoshard.verify(out, against=source).differences == ()
    cocoshard.export(out, tmp_path / "export")
    truth, shown = COCO(tmp_path / "export/coco.json"), Image.open(tmp_path / "export/big.img")
    assert (shown.size, shown.getexif().get(0x0112, 1), shown.format) == (
        (300, 200),
        1,
        saving.get("form", "JPEG"),
    )
    assert (big["width"], big["height"], truth.imgs[1]["width"], truth.imgs[1]["height"]) == (
        300,
        200,
    ) * 2
    white = np.asarray(shown.convert("L")) > 127
    assert (white == patch((300, 200), SMALL)).all()
    for record in truth.imgToAnns[1]:
        assert (record["bbox"], record["area"]) == (SMALL, 120 * 60)
        assert (truth.annToMask(record) == white).all()
    assert truth.anns[1]["keypoints"] == [110, 60, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("form", "written", "exported"),
    [
        ("xyxy", [200, 120, 680, 360], [50, 30, 170, 90]),
        ("xywhn", [0.5, 0.25, 0.25, 0.5], [0.5, 0.25, 0.25, 0.5]),
        (
            "xywh",
            {"x": 200, "y": 120, "width": 480, "height": 240},
            {"x": 50, "y": 30, "width": 120, "height": 60},
        ),
    ],
)
def test_a_sources_own_kind_of_box_is_scaled_too(tmp_path, form, written, exported):
    data = coco(
        [image(1, width=1200, height=800)], [annotation(1, 1, bbox=written)], bbox_format=form
    )
    built = build_coco(tmp_path, data, {"images/1.jpg": encoded(patch())}, max_side=300)
    assert built.objects["bbox"] == [[150, 50, 75, 100] if form == "xywhn" else SMALL]
    assert (
        json.loads((built.export() / "coco.json").read_text())["annotations"][0]["bbox"] == exported
    )


def test_a_shrunk_image_is_still_known_by_its_original(tmp_path, out):
    source = source_of(tmp_path / "w1", encoded(patch()))
    cocoshard.add(out, source, max_side=600)
    assert cocoshard.build(out, out, max_side=300).changes == {
        "added": 0,
        "removed": 0,
        "changed": 1,
        "moved": 0,
    }
    assert cocoshard.verify(out, against=source).differences == ()
    result = cocoshard.add(out, source, name="again", max_side=300)
    assert (result.rows, parquet_rows(out)[0]["objects"]["bbox"][0]) == ({"train": 2}, SMALL)


def saved(*pages, form="TIFF", **how):
    more = {"save_all": True, "append_images": pages[1:]} if pages[1:] else {}
    pages[0].save(file := io.BytesIO(), form, **more, **how)
    return file.getvalue()


def flat(mode, colour, size=(1200, 800)):
    return Image.new(mode, size, colour)


def deep_png():
    """16 bits for each colour, which Pillow cannot write."""
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", 1200, 800, 16, 2),
        b"IDAT": zlib.compress(bytes(800 * (1 + 1200 * 6))),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(own)) + kind + own + struct.pack(">I", zlib.crc32(kind + own))
        for kind, own in chunks.items()
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: damaged((1200, 800)),
        deep_png,
        lambda: b"P6 1200 800 65535\n" + bytes(1200 * 800 * 6),
        lambda: saved(flat("RGBX", (1, 2, 3, 4))),
        lambda: saved(flat("L", 1), flat("L", 2, (60, 40))),
        lambda: saved(flat("L", 1), flat("L", 200), form="GIF"),
    ],
    ids=["damaged", "16-bit PNG", "16-bit PPM", "unread band", "uneven pages", "animation"],
)
def test_an_image_that_would_lose_something_stays_whole(tmp_path, out, make):
    data = make()
    (problem,) = cocoshard.build(source_of(tmp_path / "source", data), out, max_side=300).details
    assert (problem.code, problem.image_id) == ("unshrunk-image", "1")
    row = parquet_rows(out)[0]
    assert (row["image"]["bytes"], row["width"], row["objects"]["bbox"][0]) == (data, 1200, BOX)


@pytest.mark.parametrize(
    ("mode", "colours", "how"),
    [
        ("RGBA", [(100, 120, 140, 0)], {}),
        ("RGBA", [(100, 120, 140, 0)], {"form": "PNG"}),
        ("LA", [(100, 0)], {"form": "PNG"}),
        ("L", [10, 20, 30], {}),
        ("I;16", [1000, 60_000], {}),
        ("F", [0.5], {}),
        ("1", [255], {"compression": "group4"}),
    ],
    ids=str,
)
def test_every_band_and_page_is_kept(tmp_path, out, mode, colours, how):
    data = saved(*(flat(mode, colour) for colour in colours), **how)
    cocoshard.build(source_of(tmp_path / "source", data), out, max_side=300, strict=True)
    pages = ImageSequence.Iterator(Image.open(io.BytesIO(parquet_rows(out)[0]["image"]["bytes"])))
    assert [(page.size, page.getpixel((9, 9))) for page in pages] == [
        ((300, 200), c) for c in colours
    ]


def test_other_columns_of_pictures_are_scaled_without_blending(out):
    ids = np.tile(np.array([3, 200, 200], np.uint8), (800, 400))
    mask, half = saved(Image.fromarray(ids), form="PNG"), saved(flat("I;16", 999, (600, 400)))
    row = {"image": encoded(patch()), "mask": mask, "depth": [half], "logo": picture(size=(9, 30))}
    features = dict.fromkeys(row, datasets.Image()) | {"depth": [datasets.Image()]}
    features["bbox"] = [datasets.Value("float64")]
    source = datasets.Dataset.from_list([row | {"bbox": BOX}], datasets.Features(features))
    cocoshard.build(source, out, max_side=300, bbox_format="xywh", strict=True)
    (found,) = parquet_rows(out)
    ids, depth = (
        Image.open(io.BytesIO(cell["bytes"])) for cell in (found["mask"], *found["depth"])
    )
    assert (ids.size, set(np.unique(ids))) == ((300, 200), {3, 200})
    assert (depth.size, depth.getpixel((9, 9)), found["logo"]["bytes"]) == (
        (150, 100),
        999,
        row["logo"],
    )


def test_other_members_with_coordinates_are_scaled(tmp_path):
    members = {
        "points": ([200, 120.5, 680, 360], [50, 30.125, 170, 90]),
        "face_kpts": ([440, 240, 2], [110, 60, 2]),
        "vbox": (BOX, SMALL),
        "joint_keypoints": ([[440, 240, 1]], [[110, 60, 1]]),
        "share_box": ([0.5, 0.5, 0.25, 0.25],) * 2,
        "embedding": ([7, 8],) * 2,
    }
    record = annotation(1, 1, bbox=BOX, **{name: pair[0] for name, pair in members.items()})
    data = coco([image(1, width=1200, height=800)], [record, annotation(2, 1)])
    built = build_coco(tmp_path, data, {"images/1.jpg": encoded(patch())}, max_side=300)
    exported = json.loads((built.export() / "coco.json").read_text())["annotations"][0]
    for name, (_, small) in members.items():
        assert (built.objects[name], exported[name]) == ([small, None], small)
    assert any("leaves objects.embedding as" in note for note in built.result.notes)


def with_members(tmp_path, members, **options):
    record = annotation(1, 1, bbox=[400, 200, 400, 200], **members)
    data = coco([image(1, width=1200, height=800)], [record])
    return build_coco(tmp_path, data, {"images/1.jpg": encoded(patch())}, **options)


def test_coordinates_under_any_name_are_told_by_where_they_lie(tmp_path):
    members = {
        "rbox": ([600, 300, 400, 200, 30], [150, 75, 100, 50, 30]),
        "turned": ([600.0, 300.0, 200.0, 400.0, 1.5], [150, 75, 50, 100, 1.5]),
        "visible": ([440, 200, 320, 160], [110, 50, 80, 40]),
        "hull": ([[400, 200], [800, 240], [600, 400]], [[100, 50], [200, 60], [150, 100]]),
        "skeleton": ([400, 200, 2, 0, 0, 0, 800, 400, 1], [100, 50, 2, 0, 0, 0, 200, 100, 1]),
        "contact": ([[500.5, 300]], [[125.125, 75]]),
        "center": ([600, 300], [150, 75]),
        "head": ({"x": 440, "y": 200, "w": 40, "h": 80}, {"x": 110, "y": 50, "w": 10, "h": 20}),
        "attributes": ({"corners": [400, 200, 800, 400]}, {"corners": [100, 50, 200, 100]}),
        "mixed": ([[400, 200, 400, 200], "left"], [[100, 50, 100, 50], "left"]),
        "seen": (
            {"size": [800, 1200], "counts": [320_000, 320_000, 320_000]},
            {"size": [200, 300], "counts": [20_000, 20_000, 20_000]},
        ),
        "attribute_ids": ([400, 200, 800, 400],) * 2,
        "keypoints_3d": ([400, 200, 2],) * 2,
        "clip": ([-3.5, 2.5] * 16,) * 2,
        "odds": ([0.25, 0.5, 0.25],) * 2,
        "seen_at": ([1_700_000_000, 1_700_000_060],) * 2,
    }
    built = with_members(tmp_path, {k: pair[0] for k, pair in members.items()}, max_side=300)
    exported = json.loads((built.export() / "coco.json").read_text())["annotations"][0]
    for name, (_, small) in members.items():
        assert exported[name] == small, name
        assert name == "mixed" or built.objects[name] == [small], name


@pytest.mark.parametrize("value", [[7, 8], [600, 300, 50], [20, 20, 40, 40], {"x": 9, "y": 9}])
def test_numbers_that_may_be_coordinates_stop_a_shrinking(tmp_path, value):
    with pytest.raises(cocoshard.CocoshardError, match=r"1.jpg: .* object 1 .*'other'.*_values"):
        with_members(tmp_path, {"other": value}, max_side=300)
    assert not list(tmp_path.rglob("*.parquet"))
    built = with_members(tmp_path, {"other_values": value}, max_side=300)
    assert built.objects["other_values"] == [value]


def test_a_yolo_source_is_measured_in_its_own_pixels(tmp_path, out):
    lines = "0 0.5 0.5 0.25 0.5\n1 0.5 0.5 0.01 0.5\n"
    files = {
        "data.yaml": "train: images\nnames: [cat, dog]",
        "images/a.jpg": encoded(patch()),
        "labels/a.txt": lines,
    }
    source = write_files(tmp_path / "source", files)
    result = cocoshard.build(source, out, min_box=20, max_side=300)
    assert "--min-box removed 1 object on 1 image." in result.notes
    assert cocoshard.verify(out, against=source).differences == ()
    cocoshard.export(out, tmp_path / "export")
    (record,) = COCO(next(tmp_path.glob("export/annotations/*.json"))).anns.values()
    assert record["bbox"] == parquet_rows(out)[0]["objects"]["bbox"][0] == [112.5, 50, 75, 100]


@needs_corpus
def test_panoptic_masks_agree_with_their_segments(tmp_path, out):
    source = CORPUS / "coco-panoptic"
    cocoshard.build(source, out, max_side=320, min_box=40)
    assert cocoshard.verify(out, against=source).differences == ()
    for row in parquet_rows(out):
        ids = np.asarray(Image.open(io.BytesIO(row["panoptic_mask"]["bytes"]))) @ [1, 256, 65536]
        segments = row["segments"]
        assert (max(ids.shape), ids.shape) == (320, (row["height"], row["width"]))
        assert set(np.unique(ids)) - {0} == set(segments["id"])
        for own, box, area in zip(segments["id"], segments["bbox"], segments["area"], strict=True):
            ys, xs = np.nonzero(ids == own)
            assert len(xs) == area
            assert np.allclose(
                [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1],
                [*box[:2], box[0] + box[2], box[1] + box[3]],
                atol=3,
            )

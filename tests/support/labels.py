"""Small YOLO, VOC and LabelMe sources, made to order. Images are 40 x 30 unless a test says."""

import json
from pathlib import Path

import pytest

import cocoshard
from support.readers import parquet_rows
from support.roundtrip import Built
from support.sources import CORPUS, RECEIPT, picture, snapshot, write_files

FORMATS = CORPUS.with_name("formats")
needs_formats = pytest.mark.skipif(
    not FORMATS.is_dir(), reason="no real exports beside the checkout"
)
# Its box is [10, 3, 20, 12].
ROW = "0 0.5 0.3 0.5 0.4\n"


def pictures(*paths):
    return {path: picture(n) for n, path in enumerate(paths)}


def box_xml(name="cat", box=(10, 3, 30, 15), more=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>"
        for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def voc_xml(*objects, filename="", size=(40, 30)):
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation><filename>{filename}</filename>{sizes}{''.join(objects)}</annotation>\n"


def shape(points=((10, 3), (30, 15)), kind="rectangle", label="cat", **more):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind, **more}


def labelme_json(*shapes, path="a.jpg", **more):
    content = {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": path}
    return json.dumps({**content, "imageData": None, "imageHeight": 30, "imageWidth": 40, **more})


class Labelled(Built):
    @property
    def by_name(self):
        """Each row's objects, by its image's file name."""
        return {Path(row["file_name"]).name: row["objects"] for row in self.rows}

    @property
    def splits(self):
        names = {s: parquet_rows(self.folder, s) for s in self.result.rows}
        return {s: sorted(row["file_name"] for row in rows) for s, rows in names.items()}

    @property
    def problems(self):
        (path,) = self.folder.glob(".cocoshard/problems-*.jsonl")
        found = map(json.loads, path.read_text().splitlines())
        return sorted((p["code"], p["file"], p["message"]) for p in found)

    @property
    def codes(self):
        return [(code, file) for code, file, _ in self.problems]

    def gives_back(self, *but, **options):
        """Every file of the source but these, byte for byte, and `verify` agrees."""
        exported = snapshot(self.export())
        del exported[RECEIPT]
        assert exported == {p: data for p, data in snapshot(self.source).items() if p not in but}
        assert cocoshard.verify(self.folder, against=self.source, **options).differences == ()
        return self


def build_files(tmp_path, files, **options):
    return build_labelled(write_files(tmp_path / "source", files), tmp_path / "out", **options)


def build_labelled(source, out, **options):
    return Labelled(source, out, cocoshard.build(source, out, workers=1, **options))


def near(values):
    """For numbers, or a list of lists of them."""
    is_nested = bool(values) and isinstance(values[0], list | tuple)
    return [near(list(item)) for item in values] if is_nested else pytest.approx(values, abs=1e-9)

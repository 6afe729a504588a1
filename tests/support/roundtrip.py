"""Building a source, exporting it, and judging the export without cocoshard's own comparison."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cocoshard
from support.readers import parquet_rows
from support.sources import write_source


def _canonical(value):
    """Equal exactly when the JSON is: 4 is 4.0, NaN is NaN, and true is not 1."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, bool):
        return ("bool", value)
    return ("nan",) if value != value else value


def comparable(path):
    """A COCO file's content, free of the order of its images."""
    data = _canonical(json.loads(Path(path).read_bytes()))
    for table, key in (("images", "id"), ("annotations", "image_id")):
        if isinstance(data.get(table), list):
            groups = defaultdict(list)
            for record in data[table]:
                value = record.get(key, record.get("file_name"))
                groups[str(int(value) if isinstance(value, float) else value)].append(record)
            data[table] = dict(groups)
    return data


@dataclass
class Built:
    source: Path
    folder: Path
    result: cocoshard.BuildResult

    @property
    def rows(self):
        return parquet_rows(self.folder)

    @property
    def objects(self):
        return self.rows[0]["objects"]

    @property
    def features(self):
        return json.loads((self.folder / "dataset_infos.json").read_text())["default"]["features"]

    @property
    def names(self):
        return self.features["objects"]["feature"]["category"]["names"]

    def column(self, name):
        return [row[name] for row in self.rows]

    def labels(self, split="*"):
        rows = parquet_rows(self.folder, split)
        return [self.names[index] for row in rows for index in row["objects"]["category"]]

    def export(self, **options):
        dest = self.folder.with_name(f"{self.folder.name}-export")
        cocoshard.export(self.folder, dest, **options)
        return dest

    def assert_lossless(self):
        dest = self.export()
        files = [path for path in dest.rglob("[!.]*") if path.is_file()]
        assert any(path.suffix == ".json" for path in files)
        for path in files:
            original = self.source / path.relative_to(dest)
            if path.suffix == ".json":
                assert comparable(path) == comparable(original)
            elif path.name != "metadata.csv":
                assert path.read_bytes() == original.read_bytes()
        assert cocoshard.verify(self.folder, against=self.source).differences == ()
        return self


def build_folder(source, **options):
    folder = source.with_name(f"{source.name}-out")
    return Built(source, folder, cocoshard.build(source, folder, **options))


def build_coco(tmp_path, data=None, files=None, **options):
    return build_folder(write_source(tmp_path / "source", data, files), **options)


def round_trip(tmp_path, data=None, files=None, **options):
    return build_coco(tmp_path, data, files, **options).assert_lossless()

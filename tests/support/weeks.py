"""A series of exports, and what a dataset of them must hold, worked out without cocoshard."""

import json
import shutil
from typing import NamedTuple

from support.readers import parquet_rows
from support.sources import picture, write_files
from support.versions import by_split


class Shot(NamedTuple):
    """An image of an export. Equal `shade`s are equal files."""

    shade: int
    # Each object's class and the x of its box.
    objects: tuple = (("cat", 1),)
    split: str | None = None
    cells: dict | None = None


def write_week(folder, shots, first_id=1, **more):
    """As a tool exports: ids and names start again, and classes are numbered as they come."""
    shutil.rmtree(folder, ignore_errors=True)
    classes = list(dict.fromkeys(name for shot in shots for name, _ in shot.objects))
    categories = [{"id": n, "name": name} for n, name in enumerate(classes, first_id)]
    files, table, count = {}, [], first_id
    for number, shot in enumerate(shots, first_id):
        prefix, name = f"{shot.split}/" * bool(shot.split), f"IMG_{number:04d}.png"
        data = files.setdefault(
            f"{prefix}_annotations.coco.json",
            {"images": [], "annotations": [], "categories": categories, **more},
        )
        data["images"].append({"id": number, "file_name": name, "width": 40, "height": 30})
        for label, x in shot.objects:
            own = {"id": count, "image_id": number, "category_id": classes.index(label) + first_id}
            data["annotations"].append({**own, "bbox": [x, 2, 4, 5], "area": 20, "iscrowd": 0})
            count += 1
        files[prefix + name] = png(shot.shade)
        table += [{"file_name": name, **shot.cells}] if shot.cells else []
    if table:
        lines = [table[0], *(row.values() for row in table)]
        files["metadata.csv"] = "".join(",".join(map(str, line)) + "\n" for line in lines)
    return write_files(folder, files)


def png(shade):
    return picture(shade, format="PNG")


SHADES = {png(shade): shade for shade in range(100)}


def features_in(folder):
    return json.loads((folder / "dataset_infos.json").read_text())["default"]["features"]


def class_names(folder):
    return features_in(folder)["objects"]["feature"]["category"]["names"]


class Seen(NamedTuple):
    source: str
    objects: tuple
    split: str
    image_id: int
    object_ids: tuple


def seen_in(folder):
    return seen_of(by_split(folder), class_names(folder))


def seen_of(splits, names):
    """By shade. Fails if an image or an id is there twice."""
    seen = {}
    for split, rows in splits.items():
        for row in rows:
            own = row["objects"]
            objects = zip(own["category"], own["bbox"], strict=True)
            seen[SHADES[row["image"]["bytes"]]] = Seen(
                row.get("source_name"),
                tuple((names[label], box[0]) for label, box in objects),
                split,
                row["image_id"],
                tuple(own["id"]),
            )
    object_ids = [own for row in seen.values() for own in row.object_ids]
    assert len({row.image_id for row in seen.values()}) == sum(map(len, splits.values()))
    assert len(set(object_ids)) == len(object_ids)
    return seen


def column(folder, name):
    return {SHADES[row["image"]["bytes"]]: row[name] for row in parquet_rows(folder)}

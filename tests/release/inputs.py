"""Seeded sources in every format, each with some of the faults that real ones have."""

import io
import json
import random
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support.labels import box_xml, labelme_json, shape, voc_xml
from support.sources import picture
from support.weeks import Shot

NAMES = ["cat", "dog", "owl"]


def some_box(rng):
    """x, y, width and height inside 40 x 30."""
    return [rng.randrange(20), rng.randrange(15), rng.randrange(2, 20), rng.randrange(4, 30) / 2]


def outline(box):
    x, y, w, h = box
    return [x, y, x + w, y, x + w, y + h, x + w / 2, y + h]


def coco_object(rng, number, image_id):
    box = some_box(rng)
    record = {"id": number, "image_id": image_id, "category_id": rng.choice([1, 3, 7])}
    record |= {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": [outline(box)]}
    if record["category_id"] == 1 and rng.random() < 0.5:
        record |= {"keypoints": [5, 6, 2, 0, 0, 0], "num_keypoints": 1}
    oddities = [
        {"segmentation": {"size": [30, 40], "counts": [65, 9, 21, 9, 1096]}, "iscrowd": 1},
        {"segmentation": {"size": [30, 40], "counts": "55VU1"}},
        {"segmentation": []},
        {"segmentation": [[1, 2, 3, 4]]},
        {"attributes": {"occluded": True, "rotation": 30}},
        {"score": rng.choice([1, 0.5, "high", None])},
        {"bbox": [str(box[0]), *box[1:]]},
        {"bbox": [30, 20, 50, -4]},
        {"category_id": 99},
        {"id": 1},
        {"image_id": 9999},
    ]
    if rng.random() < 0.4:
        record |= rng.choice(oddities)
    if rng.random() < 0.1:
        del record[rng.choice(["id", "area", "iscrowd", "bbox", "segmentation"])]
    return record


def coco_files(seed):
    """COCO in one of three layouts, with captions and a table for some seeds."""
    rng, files, table = random.Random(seed), {}, ["file_name,zone,depth,checked"]
    categories = [{"id": id, "name": name} for id, name in zip((1, 3, 7), NAMES, strict=True)]
    categories[0] |= {"keypoints": ["head", "tail"], "skeleton": [[1, 2]]}
    layouts = [
        {"train": ("coco.json", "images/")},
        {s: (f"{s}/_annotations.coco.json", f"{s}/") for s in ("train", "valid", "test")},
        {s: (f"annotations/instances_{s}2017.json", f"{s}2017/") for s in ("train", "val")},
    ]
    for place, (path, folder) in enumerate(layouts[seed % 3].values()):
        images, objects = [], []
        for number in range(20 * place + 1, 20 * place + rng.randrange(6, 12)):
            name, id = f"{number}.jpg", f"id-{number}" if seed % 5 == 4 else number
            image = {"id": id, "file_name": name, "width": 40, "height": 30}
            if rng.random() < 0.3:
                image |= rng.choice([{"license": 1}, {"tags": ["a", 2]}, {"width": 50}])
            images.append(image)
            for _ in range(rng.randrange(4)):
                objects.append(coco_object(rng, 100 * place + len(objects) + 1, id))
            if objects and objects[-1]["image_id"] == id:
                # With boxes on a record of another size, a build would stop to ask for --boxes-in.
                image["width"] = 40
            others = [picture(number, orientation=n) for n in (3, 6)] + [picture(1), b"no picture"]
            if rng.random() < 0.95:
                files[folder + name] = (
                    picture(number) if rng.random() < 0.75 else rng.choice(others)
                )
            if rng.random() < 0.9:
                table.append(
                    f"{name},{number % 3:03d},{rng.choice([1, 2.5, ''])},{number % 2 == 0}"
                )
        rng.shuffle(objects)
        head = {"info": {"description": "Pets", "year": 2020}, "images": images}
        files[path] = head | {"annotations": objects, "categories": categories}
        if "instances" in path:
            said = [
                {"id": n, "image_id": i["id"], "caption": f"é {n}"} for n, i in enumerate(images)
            ]
            files[path.replace("instances", "captions")] = head | {"annotations": said}
    if seed % 2:
        files["metadata.csv"] = "\n".join([*table, "other.jpg,009,1,true"])
    return files


def yolo_files(seed):
    """Boxes, polygons, poses or rotated boxes, by the seed."""
    rng, task = random.Random(seed), ["detect", "segment", "pose", "obb"][seed % 4]
    config = f"train: images/train\nval: images/val\nnames: {NAMES}\n"
    files = {"data.yaml": config + "kpt_shape: [2, 3]\n" if task == "pose" else config}
    for number in range(10):
        split, rows = "val" if number % 3 == 2 else "train", []
        for _ in range(rng.randrange(4)):
            x, y, w, h = (n / size for n, size in zip(some_box(rng), (40, 30) * 2, strict=True))
            numbers = {
                "detect": [x + w / 2, y + h / 2, w, h],
                "segment": [*outline([x, y, w, h]), x, y + h / 2],
                "pose": [x + w / 2, y + h / 2, w, h, x, y, 2, 0, 0, 0],
                "obb": [x, y, x + w, y, x + w, y + h, x, y + h],
            }[task]
            rows.append(" ".join([str(rng.randrange(3)), *(f"{n:.6g}" for n in numbers)]))
        if rng.random() < 0.2:
            rows.append(rng.choice(["7 0.5 0.5 0.2 0.2", "cat 1 2", "0 0.9 0.9 0.5 0.5"]))
        files[f"images/{split}/{number}.jpg"] = picture(number, orientation=6 if number == 4 else 0)
        if rng.random() < 0.9:
            files[f"labels/{split}/{number}.txt"] = rng.choice(["\n", "\r\n"]).join(rows)
    return files | {"labels/train/alone.txt": "0 0.5 0.5 0.2 0.2\n"}


def voc_files(seed):
    rng, files = random.Random(seed), {}
    extras = ["", "", "<difficult>1</difficult>", "<pose>Left</pose><truncated>0</truncated>"]
    for number in range(8):
        boxes = [some_box(rng) for _ in range(rng.randrange(3))]
        objects = [
            box_xml(rng.choice(NAMES), (x, y, x + w, y + h), rng.choice(extras))
            for x, y, w, h in boxes
        ]
        size = rng.choice([(40, 30)] * 4 + [(0, 0), (80, 60), None])
        xml = voc_xml(*objects, filename=f"{number}.jpg", size=size)
        files[f"Annotations/{number}.xml"] = xml if rng.random() < 0.9 else xml[:-20]
        files[f"JPEGImages/{number}.jpg"] = picture(number)
    if seed % 2:
        files |= {"ImageSets/Main/train.txt": "0\n1\n2\n3\n4\n", "ImageSets/Main/val.txt": "5\n6\n"}
    return files | {"JPEGImages/unlabelled.jpg": picture(9)}


def labelme_files(seed):
    rng, files = random.Random(seed), {}
    for number in range(7):
        shapes = []
        for _ in range(rng.randrange(4)):
            x, y, w, h = some_box(rng)
            kind = rng.choice(["rectangle", "polygon", "polygon", "circle", "point", "line"])
            corners = [[x, y], [x + w, y + h], [x, y + h]]
            points = corners[: {"polygon": 3, "point": 1}.get(kind, 2)]
            more = rng.choice([{}, {"group_id": 1}, {"flags": {"hidden": True}}])
            shapes.append(shape(points, kind, rng.choice(NAMES), **more))
        files[f"{number}.json"] = labelme_json(*shapes, path=f"{number}.jpg")
        files[f"{number}.jpg"] = picture(number)
    return files


def foreign_rows(seed, first=0):
    """Another program's detection dataset, in a shape that depends on the seed."""
    import datasets
    from datasets import ClassLabel, Sequence, Value

    rng = random.Random(seed + first)
    label = [ClassLabel(names=NAMES), Value("int64"), Value("string")][seed % 3]
    members = {"bbox": Sequence(Value("float32"), 4), "category": label, "area": Value("float64")}
    members["blur"] = ClassLabel(names=["clear", "heavy"])
    rows = []
    for number in range(first, first + 6):
        objects = []
        for x, y, w, h in [[25, 18, 10, 8], *(some_box(rng) for _ in range(number % 3))]:
            category = rng.randrange(3)
            own = {"bbox": [x, y, x + w, y + h] if seed % 4 == 1 else [x, y, w, h], "area": w * h}
            own["category"] = NAMES[category] if seed % 3 == 2 else category
            objects.append(own | {"blur": rng.randrange(2)})
        row = {
            "image": {"bytes": picture(number), "path": f"{number % 11}.jpg"},
            "image_id": number,
        }
        row["objects"] = objects if seed % 2 else {m: [o[m] for o in objects] for m in members}
        row |= {"taken": datetime(2020, 1, number + 1), "light": number % 2, "weight": number / 7}
        rows.append(row | {"mask": {"bytes": picture(number, format="PNG"), "path": None}})
    features = {"image": datasets.Image(), "image_id": Value("int32")}
    features["objects"] = [members] if seed % 2 else Sequence(members)
    features |= {"taken": Value("timestamp[s]"), "light": ClassLabel(names=["day", "night"])}
    features |= {"weight": Value("float32"), "mask": datasets.Image()}
    return datasets.Dataset.from_list(rows, datasets.Features(features))


def bare_parquet():
    """A file with no features, and with its boxes and classes in columns of their own."""
    table = {"image": [picture(n) for n in range(4)], "classes": [["cat", "owl"]] * 4}
    table["bboxes"] = [[[0.6, 0.6, 0.3, 0.2], [0.1, 0.1, 0.1 * n, 0.5]] for n in range(1, 5)]
    file = io.BytesIO()
    pq.write_table(pa.table(table), file)
    return file.getvalue()


def imagefolder_files():
    files = {}
    for split, numbers in (("train", range(4)), ("test", range(4, 7))):
        objects = {"bbox": [[25, 18, 10, 8], [1, 2, 3, 4]], "categories": [0, 2]}
        rows = [{"file_name": f"{n}.jpg", "objects": objects, "note": f"n{n}"} for n in numbers]
        files[f"{split}/metadata.jsonl"] = "\n".join(map(json.dumps, rows))
        files |= {f"{split}/{n}.jpg": picture(n) for n in numbers if n != 2}
    return files


def some_shots(rng, before):
    """A week's export, which keeps most of the images that it had and shares some with others."""
    shots = [shot for shot in before if rng.random() < 0.8]
    splits = [shot.split for shot in shots] or rng.choice([[None], ["train", "test"]])
    free = sorted(set(range(12)) - {shot.shade for shot in shots})
    shots += [
        Shot(shade, None, rng.choice(splits)) for shade in rng.sample(free, min(3, len(free)))
    ]
    values = rng.choice([None, [1, 2], [2, 0.5], [1, "dry"]])
    for place, shot in enumerate(shots):
        if shot.objects is None or rng.random() < 0.3:
            labels = rng.choices([*NAMES, "Owl"], k=rng.randrange(3))
            objects = tuple((name, rng.randrange(4) + 10 * n) for n, name in enumerate(labels))
            shot = shot._replace(objects=objects)
        shots[place] = shot._replace(cells=values and {"v": values[shot.shade % 2]})
    rng.shuffle(shots)
    return shots


def stand_in(width, height):
    """A blank picture, for a case of the corpus that has only its JSON."""
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()

"""What people write today to turn a make_source.py folder into Parquet, and the least it can take.

baselines.py generator SRC OUT [NUM_PROC]   a textbook GeneratorBasedBuilder, typed columns
baselines.py script SRC OUT                 a one-off pyarrow script, with JSON strings
baselines.py copy SRC OUT                   read every source byte, and write it once
baselines.py floor SRC OUT                  only hash the pictures and write them as Parquet
baselines.py fetch s3://SRC                 get each image of a bucket in turn, and keep none
"""

import csv
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path


def joined(src: Path) -> tuple[list[tuple[dict, dict, list[dict]]], list[dict]]:
    import orjson

    coco = orjson.loads((src / "world_annotations.json").read_bytes())
    images = {image["file_name"]: image for image in coco["images"]}
    objects = defaultdict(list)
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    with open(src / "metadata.csv", newline="") as file:
        pairs = [(row, images[row["filename"]]) for row in csv.DictReader(file)]
    return [(row, image, objects[image["id"]]) for row, image in pairs], coco["categories"]


def generator(src: Path, out: Path, num_proc: str = "1") -> None:
    import datasets
    from datasets import ClassLabel, Features, Image, List, Value

    rows, categories = joined(src)
    label = {category["id"]: i for i, category in enumerate(categories)}

    class Textbook(datasets.GeneratorBasedBuilder):
        def _info(self):
            objects = {
                "id": List(Value("int64")),
                "category": List(ClassLabel(names=[c["name"] for c in categories])),
                "bbox": List(List(Value("float64"), length=4)),
                "area": List(Value("float64")),
                "iscrowd": List(Value("int64")),
                "polygons": List(List(List(Value("float64")))),
            }
            text = {name: Value("string") for name in rows[0][0]}
            sizes = {name: Value("int64") for name in ("image_id", "width", "height")}
            return datasets.DatasetInfo(
                features=Features(image=Image(), objects=objects, **text, **sizes)
            )

        def _split_generators(self, dl_manager):
            return [datasets.SplitGenerator("train", {"rows": rows})]

        def _generate_examples(self, rows):
            for row, image, objects in rows:
                yield (
                    image["id"],
                    {
                        **row,
                        "image": str(src / "world_images" / row["filename"]),
                        "image_id": image["id"],
                        "width": image["width"],
                        "height": image["height"],
                        "objects": {
                            **{
                                key: [o[key] for o in objects]
                                for key in ("id", "bbox", "area", "iscrowd")
                            },
                            "category": [label[o["category_id"]] for o in objects],
                            "polygons": [
                                [] if o["iscrowd"] else o["segmentation"] for o in objects
                            ],
                        },
                    },
                )

    with tempfile.TemporaryDirectory() as cache:
        Textbook(cache_dir=cache).download_and_prepare(
            str(out), file_format="parquet", num_proc=int(num_proc)
        )


def script(src: Path, out: Path) -> None:
    import orjson
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, categories = joined(src)
    out.mkdir(parents=True)
    for start in range(0, len(rows), 256):
        shard = [
            {
                **row,
                **{key: image[key] for key in ("id", "width", "height")},
                "bytes": (src / "world_images" / row["filename"]).read_bytes(),
                "annotations": orjson.dumps(objects).decode(),
                "categories": orjson.dumps(categories).decode(),
            }
            for row, image, objects in rows[start : start + 256]
        ]
        pq.write_table(
            pa.Table.from_pylist(shard), out / f"{start:07d}.parquet", compression="zstd"
        )


def copy(src: Path, out: Path) -> None:
    out.mkdir(parents=True)
    with open(out / "all.bin", "wb") as sink:
        for folder, _, names in os.walk(src):
            for name in names:
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    while block := file.read(1 << 20):
                        sink.write(block)


def floor(src: Path, out: Path) -> None:
    """No annotation is read, so no build in Python can be quicker."""
    from concurrent.futures import ThreadPoolExecutor

    from cocoshard.base.process import hide_pandas

    hide_pandas()  # Or pyarrow would import it, to look for its types.
    import pyarrow as pa
    import pyarrow.parquet as pq
    from xxhash import xxh3_128_digest

    paths, schema = sorted(src.glob("world_images/*")), pa.schema({"image": pa.binary()})
    bare = {"compression": None, "use_dictionary": False, "write_statistics": False}

    def shard(first: int) -> None:
        with pq.ParquetWriter(out / f"{first}.parquet", schema, **bare) as writer:
            for start in range(first, min(first + 480, len(paths)), 120):
                pictures = list(map(Path.read_bytes, paths[start : start + 120]))
                list(map(xxh3_128_digest, pictures))
                writer.write_table(pa.table([pictures], schema=schema))

    out.mkdir(parents=True)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(shard, range(0, len(paths), 480)))


def shrink(src: Path, out: Path) -> None:
    from PIL import Image

    out.mkdir(parents=True)
    for path in sorted(src.glob("world_images/*.jpg")):
        image = Image.open(path)
        size = [round(length * 1024 / max(image.size)) for length in image.size]
        image.resize(size).save(out / path.name, quality=90)


def fetch(url: str) -> None:
    import s3fs

    fs = s3fs.S3FileSystem()
    for name, info in fs.find(f"{url}/world_images", detail=True).items():
        fs.cat_file(name, start=0, end=info["size"])  # With a range, s3fs makes one request.


if __name__ == "__main__":
    ways = {way.__name__: way for way in (generator, script, copy, floor, shrink)}
    if sys.argv[1:2] == ["fetch"]:
        sys.exit(fetch(sys.argv[2]))
    if len(sys.argv) < 4 or sys.argv[1] not in ways:
        sys.exit(__doc__)
    ways[sys.argv[1]](Path(sys.argv[2]).resolve(), Path(sys.argv[3]), *sys.argv[4:])

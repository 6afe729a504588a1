"""Write a synthetic COCO source with the proportions of COCO 2017, for benchmarks.

COCO 2017 averages about 160 kB and 7.3 annotations an image, 1% of them crowd RLE, and
4 kB of JSON an image. 5,000 images stand for val2017 and 118,287 for train2017.
The layout is metadata.csv + world_annotations.json + world_images/.

    make_source.py OUT --images 5000            # 0.8 GB
    make_source.py OUT --images 118287 --tiny   # train2017's annotations, 2 kB images
    make_source.py OUT --images 118287 --tiny --rich   # and keypoints, captions and attributes
    make_source.py OUT --images 400 --megabytes 25     # very large image files

Needs numpy, orjson and Pillow. The same arguments give the same files.
"""

import argparse
import csv
import io
import struct
from pathlib import Path

import numpy as np
import orjson
from PIL import Image

POOL = 256  # more distinct pictures than any compression window holds
SIZES = [(640, 480), (640, 427), (480, 640), (500, 375)]
COUNTRIES = ["US", "IN", "BR", "KE", "DE", "JP", "AU", "MX"]


def picture(rng: np.random.Generator, size: tuple[int, int]) -> bytes:
    coarse = Image.fromarray(rng.integers(0, 256, (12, 16, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC), dtype=np.int16)
    noisy = (smooth + rng.integers(-22, 23, smooth.shape)).clip(0, 255).astype(np.uint8)
    out = io.BytesIO()
    Image.fromarray(noisy).save(out, "JPEG", quality=93)
    return out.getvalue()


def with_comment(jpeg: bytes, text: bytes) -> bytes:
    """Make a file unique, so that no writer can store it as a repeat."""
    return jpeg[:20] + b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text + jpeg[20:]


def annotation(rng: np.random.Generator, image_id: int, width: int, height: int) -> dict:
    x, y = rng.uniform(0, width * 0.7), rng.uniform(0, height * 0.7)
    w, h = rng.uniform(2, width - x), rng.uniform(2, height - y)
    crowd = rng.random() < 0.012
    if crowd:
        cuts = np.sort(rng.integers(0, width * height, 400))
        counts = np.diff(cuts, prepend=0, append=width * height).tolist()
        segmentation = {"counts": counts, "size": [height, width]}
    else:
        segmentation = [
            (rng.random((rng.integers(4, 44), 2)) * (w, h) + (x, y)).round(2).ravel().tolist()
            for _ in range(2 if rng.random() < 0.1 else 1)
        ]
    return {
        "segmentation": segmentation,
        "area": w * h * 0.6,
        "iscrowd": int(crowd),
        "image_id": image_id,
        "bbox": [round(v, 2) for v in (x, y, w, h)],
        "category_id": int(rng.integers(0, 80)) * 9 // 8 + 1,
    }


def padded(jpeg: bytes, megabytes: int, rng: np.random.Generator) -> bytes:
    """Decoders ignore what follows a JPEG's end, and no writer can compress it."""
    return jpeg + rng.bytes(max(0, megabytes * 10**6 - len(jpeg))) if megabytes else jpeg


def write_other_tasks(out: Path, rng: np.random.Generator, coco: dict) -> None:
    """As in COCO 2017: three objects in ten have 17 keypoints, and an image has five captions."""
    posed = []
    for record in coco["annotations"]:
        record["attributes"] = {"occluded": bool(rng.random() < 0.2), "rotation": 0.0}
        if rng.random() < 0.3:
            points = rng.integers(0, (48, 36, 3), (17, 3))
            count = int((points[:, 2] > 0).sum())
            posed.append({**record, "keypoints": points.ravel().tolist(), "num_keypoints": count})
    captions = [
        {"image_id": image["id"], "id": 5 * n + k, "caption": f"A view of scene {n} from side {k}."}
        for n, image in enumerate(coco["images"])
        for k in range(5)
    ]
    for name, records in (("keypoints", posed), ("captions", captions)):
        (out / f"world_{name}.json").write_bytes(orjson.dumps({**coco, "annotations": records}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--tiny", action="store_true", help="48x36 images: annotations dominate")
    parser.add_argument("--rich", action="store_true", help="add keypoints, captions, attributes")
    parser.add_argument("--megabytes", type=int, default=0, help="pad each image to this size")
    parser.add_argument("--large", action="store_true", help="12-megapixel photographs")
    parser.add_argument("--week", type=int, default=0, help="other pictures under the same names")
    parser.add_argument("--classes", type=int, default=80, help="how many are declared")
    args = parser.parse_args()

    rng = np.random.default_rng(args.week)
    sizes = [(48, 36)] if args.tiny else [(4000, 3000)] if args.large else SIZES
    pool = [picture(rng, sizes[i % len(sizes)]) for i in range(8 if args.large else POOL)]
    (args.out / "world_images").mkdir(parents=True)
    images, annotations = [], []
    with open(args.out / "metadata.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["filename", "country", "state", "zone", "region"])
        for i in range(args.images):
            image_id, (width, height) = i * 5 + 9, sizes[i % len(sizes)]
            name = f"{image_id:012d}.jpg"
            jpeg = padded(with_comment(pool[i % len(pool)], name.encode()), args.megabytes, rng)
            (args.out / "world_images" / name).write_bytes(jpeg)
            images.append(
                {
                    "license": i % 8 + 1,
                    "file_name": name,
                    "coco_url": f"http://example.org/images/{name}",
                    "height": height,
                    "width": width,
                    "date_captured": "2013-11-14 17:02:52",
                    "id": image_id,
                }
            )
            table.writerow(
                [name, COUNTRIES[i % 8], f"state {i % 53}", f"zone {i % 7}", f"region {i % 211}"]
            )
            annotations += [
                annotation(rng, image_id, width, height) for _ in range(rng.geometric(1 / 8.3) - 1)
            ]
    annotations = [
        {**annotations[j], "id": n + 1} for n, j in enumerate(rng.permutation(len(annotations)))
    ]
    coco = {
        "info": {"description": "synthetic benchmark source"},
        "licenses": [{"id": i + 1, "name": f"licence {i + 1}", "url": ""} for i in range(8)],
        "images": images,
        "annotations": annotations,
        "categories": [
            {"supercategory": f"group {i % 12}", "id": i * 9 // 8 + 1, "name": f"class {i}"}
            for i in range(args.classes)
        ],
    }
    if args.rich:
        write_other_tasks(args.out, rng, coco)
    (args.out / "world_annotations.json").write_bytes(orjson.dumps(coco))
    print(f"{len(images)} images, {len(annotations)} annotations in {args.out}")


if __name__ == "__main__":
    main()

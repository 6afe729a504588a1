"""The reading lane: `DetectionDataset` against loose files and a first `load_dataset`.

reading.py rows DATASET ROWS           read so many shuffled rows, in batches
reading.py singly DATASET ROWS         the same, one at a time
reading.py load_dataset DATASET ROWS   the same through `datasets`, with an empty cache
reading.py loose SOURCE ROWS           the same with pycocotools and Pillow
reading.py costs SOURCE DATASET        print a row's processor time for each target
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

BATCH = 16
EVERY_ROW = 10**9


def batches(count: int, most: int) -> list[list[int]]:
    order = random.Random(0).sample(range(count), min(count, most))
    return [order[start : start + BATCH] for start in range(0, len(order), BATCH)]


def loose_files(source: Path, masks: bool = False) -> tuple[int, Callable[[list[int]], Any]]:
    """What torchvision's `CocoDetection` does, and with `masks` what its wrapper adds."""
    import numpy as np
    from PIL import Image
    from pycocotools.coco import COCO

    with redirect_stdout(None):
        coco = COCO(source / "world_annotations.json")
    ids = sorted(coco.imgs)

    def row(index: int) -> Any:
        image = Image.open(f"{source}/world_images/{coco.loadImgs(ids[index])[0]['file_name']}")
        objects = coco.loadAnns(coco.getAnnIds(ids[index]))
        if masks:
            objects = np.array([coco.annToMask(own) for own in objects if not own["iscrowd"]])
        return image.convert("RGB"), objects

    return len(ids), lambda batch: list(map(row, batch))


def read(way: str, place: str, most: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as cache:
        if way == "loose":
            count, take = loose_files(Path(place))
        elif way == "load_dataset":
            import datasets

            rows = datasets.load_dataset(place, split="train", cache_dir=cache)
            count, take = len(rows), rows.__getitems__
        else:
            import cocoshard

            rows = cocoshard.DetectionDataset(place, "train")
            singly = lambda batch: [rows[index] for index in batch]  # noqa: E731
            count, take = len(rows), rows.__getitems__ if way == "rows" else singly
        for batch in batches(count, most):
            take(batch)


def costs(source: Path, dataset: str) -> None:
    """The two take turns at each batch, so that the machine's drift is the same for both."""
    import cocoshard

    print("\n| Target | ms a row | ms from loose files | Ratio |\n|---|--:|--:|--:|")
    for target in (None, "detr", *["torchvision"] * bool(find_spec("torch"))):
        rows = cocoshard.DetectionDataset(dataset, "train", target)
        count, loose = loose_files(source, masks=target == "torchvision")
        takers, seconds = (rows.__getitems__, loose), [0.0, 0.0]
        rows[0], loose([0])  # For their imports.
        for turn, batch in enumerate(batches(count, EVERY_ROW)):
            for side in (turn % 2, 1 - turn % 2):
                start = time.process_time()
                takers[side](batch)
                seconds[side] += time.process_time() - start
        ours, theirs = (1000 * own / count for own in seconds)
        print(f"| {target} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


def lane(bench: Any, ours: Any, rival: Any) -> None:
    """Run the lane with run.py's `Bench` and its two sides."""
    import s3fs
    from measure import warm
    from slow_s3 import slow_s3

    source, dataset = bench.source("photographs"), bench.folder(ours) / "out"
    script = (sys.executable, __file__)
    bench.run(ours, (sys.executable, "-m", "cocoshard", "build", "--quiet", source, dataset))
    ways = [("`DetectionDataset`", "rows", dataset, ours)]
    if bench.has_rivals:
        ways += [("a first `load_dataset`", "load_dataset", dataset, rival)]
        ways += [("pycocotools and Pillow", "loose", source, rival)]
    for heading, most in (("The first batch", BATCH), ("Every row", EVERY_ROW)):
        for _ in range(bench.repeats):
            for title, way, place, side in ways:
                bench.time(title, (*script, way, place, most), [place], sides=[side])
        bench.report(heading)
    warm(source)
    warm(dataset)
    environment = os.environ | {"PYTHONPATH": str(ours.root / "builder")}
    subprocess.run([*script, "costs", source, dataset], env=environment, check=True)

    if not (minio := os.environ.get("MINIO") or shutil.which("minio")):
        print("\nReading from S3 needs MinIO: put `minio` on PATH, or its path in MINIO.")
        return
    with slow_s3(minio, bench.work / "runs/buckets") as endpoint:
        fs = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        fs.mkdir("bench")
        fs.put(str(dataset), "bench/out", recursive=True, batch_size=16)
        for _ in range(bench.repeats):
            for title, way, most in (
                (f"the first batch of {BATCH}", "rows", BATCH),
                ("30 batches", "rows", 30 * BATCH),
                ("the same rows, one at a time", "singly", 30 * BATCH),
            ):
                bench.time(title, (*script, way, "s3://bench/out", most), sides=[ours])
    bench.report("`DetectionDataset` from S3, 20 ms a request")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    if sys.argv[1] == "costs":
        costs(Path(sys.argv[2]), sys.argv[3])
    else:
        read(sys.argv[1], sys.argv[2], int(sys.argv[3]))

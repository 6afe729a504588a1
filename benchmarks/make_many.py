"""Write a COCO source of very many small images, each with boxes that have a polygon.

    make_many.py OUT --images 1000000          # 1.3 GB of JSON, and 4 GB of files
    make_many.py OUT --images 1000000 --zip    # the same in OUT/source.zip
    make_many.py OUT --images 1700000 --objects 15 --corners 27   # Objects365's 11 GB of JSON

With `--wrong-sizes`, `wrong-sizes.txt` is the same JSON with another size for every image.
"""

import argparse
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from make_source import COUNTRIES, POOL, picture, with_comment


def name_of(number: int) -> str:
    return f"{number * 5 + 9:012d}.jpg"


def coco(images: int, objects: int, points: int, width: int) -> Iterator[str]:
    rng = np.random.default_rng(0)
    shapes = []
    for x, y, w, h in (rng.random((4099, 4)) * (24, 18, 20, 14) + (0, 0, 2, 2)).round(2).tolist():
        steps = np.linspace(x + w, x, points - 2).tolist()
        corners = [round(n, 2) for n in (x, y, x + w, y, *(n for s in steps for n in (s, y + h)))]
        shapes.append(f'"segmentation":[{corners}],"area":{w * h:.2f},"bbox":{[x, y, w, h]}')
    shapes = [shape.replace(" ", "") for shape in shapes]
    yield '{"images":['
    for n in range(images):
        record = f'{{"id":{n * 5 + 9},"file_name":"{name_of(n)}","width":{width},"height":36}}'
        yield "," * bool(n) + record
    yield '],"annotations":['
    for n, owner in enumerate(rng.permutation(images * objects) // objects * 5 + 9):
        ids = f'"id":{n + 1},"image_id":{owner},"category_id":{n % 80 + 1}'
        yield "," * bool(n) + f'{{{ids},"iscrowd":0,{shapes[n % len(shapes)]}}}'
    categories = ",".join(f'{{"id":{n + 1},"name":"class {n}"}}' for n in range(80))
    yield f'],"categories":[{categories}]}}'


def table(images: int) -> Iterator[str]:
    yield "filename,country,state,zone,region\n"
    for n in range(images):
        yield f"{name_of(n)},{COUNTRIES[n % 8]},state {n % 53},zone {n % 7},region {n % 211}\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, required=True)
    parser.add_argument("--objects", type=int, default=7, help="on each image")
    parser.add_argument("--corners", type=int, default=4, help="of each polygon")
    parser.add_argument("--week", type=int, default=0, help="other pictures under the same names")
    parser.add_argument("--wrong-sizes", action="store_true")
    parser.add_argument("--zip", action="store_true")
    args = parser.parse_args()
    out, rng = args.out, np.random.default_rng(args.week)
    pool = [picture(rng, (48, 36)) for _ in range(POOL)]
    (out / "world_images").mkdir(parents=True)

    def image(n: int) -> bytes:
        return with_comment(pool[n % POOL], name_of(n).encode())

    for n in () if args.zip else range(args.images):
        (out / "world_images" / name_of(n)).write_bytes(image(n))
    texts, shape = {"metadata.csv": table(args.images)}, (args.images, args.objects, args.corners)
    if args.wrong_sizes:
        texts["wrong-sizes.txt"] = coco(*shape, 49)
    texts["world_annotations.json"] = coco(*shape, 48)
    for name, lines in texts.items():
        with open(out / name, "w") as file:
            file.writelines(lines)
    if args.zip:
        with zipfile.ZipFile(out / "source.zip", "w") as archive:
            for name in texts:
                archive.write(out / name, name)
            for n in range(args.images):
                archive.writestr(f"world_images/{name_of(n)}", image(n))


if __name__ == "__main__":
    main()

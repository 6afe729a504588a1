"""Write the first images of a make_source.py folder as an annotation tool saves them.

make_labels.py voc SRC OUT 80000       # as LabelImg does, in VOC's own folders
make_labels.py labelme SRC OUT 40000   # as LabelMe does: beside the image, which it also holds
"""

import base64
import json
import shutil
import sys
from pathlib import Path

from baselines import joined

VOC_FILE = """<annotation>
\t<folder>JPEGImages</folder>
\t<filename>{file_name}</filename>
\t<path>/home/user/JPEGImages/{file_name}</path>
\t<source>
\t\t<database>Unknown</database>
\t</source>
\t<size>
\t\t<width>{width}</width>
\t\t<height>{height}</height>
\t\t<depth>3</depth>
\t</size>
\t<segmented>0</segmented>
{objects}</annotation>
"""
VOC_OBJECT = """\t<object>
\t\t<name>{}</name>
\t\t<pose>Unspecified</pose>
\t\t<truncated>0</truncated>
\t\t<difficult>0</difficult>
\t\t<bndbox>
\t\t\t<xmin>{:.0f}</xmin>
\t\t\t<ymin>{:.0f}</ymin>
\t\t\t<xmax>{:.0f}</xmax>
\t\t\t<ymax>{:.0f}</ymax>
\t\t</bndbox>
\t</object>
"""


def corners(found: dict) -> list[float]:
    x, y, width, height = found["bbox"]
    return [x, y, x + width, y + height]


def voc(out: Path, picture: Path, image: dict, objects: list[dict]) -> None:
    texts = "".join(VOC_OBJECT.format(found["name"], *corners(found)) for found in objects)
    (out / f"Annotations/{picture.stem}.xml").write_text(VOC_FILE.format(**image, objects=texts))
    shutil.copy(picture, out / "JPEGImages")


def labelme(out: Path, picture: Path, image: dict, objects: list[dict]) -> None:
    shapes = []
    for found in objects:
        parts = [corners(found)] if found["iscrowd"] else found["segmentation"]
        group = len(shapes) if parts[1:] else None
        for part in parts:
            # A click on a zoomed picture is no round number.
            points = [[n / 1.003 for n in part[at : at + 2]] for at in range(0, len(part), 2)]
            kind = "rectangle" if found["iscrowd"] else "polygon"
            shape = {"label": found["name"], "points": points, "group_id": group}
            shapes.append(
                shape | {"description": "", "shape_type": kind, "flags": {}, "mask": None}
            )
    content = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": picture.name}
    content["imageData"] = base64.b64encode(picture.read_bytes()).decode()
    content |= {"imageHeight": image["height"], "imageWidth": image["width"]}
    (out / f"{picture.stem}.json").write_text(json.dumps(content, indent=2))
    shutil.copy(picture, out)


def main(form: str, source: Path, out: Path, count: int) -> None:
    rows, categories = joined(source)
    names = {category["id"]: category["name"] for category in categories}
    for folder in ("Annotations", "JPEGImages") if form == "voc" else ("",):
        (out / folder).mkdir(parents=True)
    for _, image, objects in rows[:count]:
        named = [{**found, "name": names[found["category_id"]]} for found in objects]
        picture = source / "world_images" / image["file_name"]
        {"voc": voc, "labelme": labelme}[form](out, picture, image, named)
    if form == "voc":
        stems = [f"{Path(image['file_name']).stem}\n" for _, image, _ in rows[:count]]
        (lists := out / "ImageSets/Main").mkdir(parents=True)
        (lists / "train.txt").write_text("".join(stems[count // 5 :]))
        (lists / "val.txt").write_text("".join(stems[: count // 5]))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))

"""The part of a dataset card that cocoshard writes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cocoshard.base.text import counted, human_size
from cocoshard.base.values import Record
from cocoshard.output.features import features_yaml
from cocoshard.output.manifest import Manifest
from cocoshard.output.state import dataset_info

_MOST_CLASSES = 100
_MEANINGS = {
    "image_id": "The source's id",
    "file_name": "As the source wrote it",
    "image": "The source's file, never re-encoded",
    "width": "Of the decoded picture, in pixels",
    "height": "Of the decoded picture, in pixels",
    "objects.id": "The source's annotation id",
    "objects.category": "The class index, the same in every split",
    "objects.category_id": "The source's category id, which COCO evaluation needs",
    "objects.bbox": "x, y, width, height in pixels",
    "objects.area": "In square pixels",
    "objects.iscrowd": "1 for a region that holds many objects",
    "objects.segmentation": "Polygons, each x1, y1, x2, y2, ...",
    "objects.rle": "COCO's compressed run lengths, where the mask is not polygons",
    "objects.keypoints": "x, y, visibility for each keypoint",
    "objects.num_keypoints": "How many keypoints are labelled",
    "objects.extra": "JSON for what the other fields cannot say",
    "captions": "Descriptions of the image",
    "caption_ids": "The source's id of each caption",
    "panoptic_mask": "A PNG in which R + 256 G + 65536 B is a segment's id",
    "segments": "The mask's segments, with the fields of `objects`",
    "extra": "JSON for what the other columns cannot say",
}


def managed_yaml(manifest: Manifest) -> dict[str, Record]:
    """The default config's entry under each key that must follow the data."""
    data_files = [
        {"split": split, "path": [shard.files[manifest.main_format].path for shard in shards]}
        for split, shards in manifest.splits().items()
    ]
    info = dataset_info(manifest)
    info |= {"features": features_yaml(manifest.features), "splits": list(info["splits"].values())}
    return {"configs": {"config_name": "default", "data_files": data_files}, "dataset_info": info}


def suggested_yaml(manifest: Manifest) -> Record:
    """Written once, and the user's from then on. A licence is never suggested."""
    fields = manifest.features["objects"]["feature"]
    tasks = {
        "object-detection": any(shard.objects for shard in manifest.shards),
        "image-segmentation": "segmentation" in fields or "segments" in manifest.features,
        "keypoint-detection": "keypoints" in fields,
        "image-to-text": "captions" in manifest.features,
    }
    return {
        "task_categories": [t for t, has in tasks.items() if has],
        "tags": ["coco", "cocoshard"],
    }


def body(manifest: Manifest, location: str) -> str:
    origin, rows = manifest.origin, manifest.rows()
    objects = sum(shard.objects for shard in manifest.shards)
    sections = [
        f"# {escape(origin.info.get('description', '')[:100]) or 'COCO dataset'}",
        f"{counted(sum(rows.values()), 'image')} with {counted(objects, 'object')} of "
        f"{counted(len(manifest.class_names), 'class')}, converted from COCO JSON by cocoshard.",
    ]
    if sheet := manifest.attachments.get("contact-sheet"):
        sections.append(f"![Some of the images with their annotations]({sheet.path})")
    sections += ["## Loading", _loading(manifest, location), "## Splits", _splits(manifest)]
    sections += [
        "## Columns",
        "A row is one image. `objects` holds equally long lists, with an item for each object. "
        "Boxes are `[x, y, width, height]` in pixels, from the top left corner.",
        _table(["Column", "Type", "Meaning"], _columns(manifest)),
    ]
    if manifest.class_names:
        sections += ["## Classes", _classes(manifest)]
    if origin.info:
        facts = (f"- {escape(key)}: {escape(value)}" for key, value in origin.info.items())
        sections += ["## The source's `info`", "\n".join(facts)]
    licences = ["- " + " ".join(map(escape, filter(None, pair))) for pair in origin.licenses]
    named = "The source names these:\n\n" + "\n".join(licences)
    sections += ["## Licences", named if licences else "The source names no licence."]
    return "\n\n".join(sections)


def escape(text: str) -> str:
    """Users' text as Markdown that shows it, and means nothing."""
    plain = "".join(c if c.isprintable() else " " for c in text).strip()
    plain = plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|#!~$]|^[-+=])", r"\\\1", plain)


def _loading(manifest: Manifest, location: str) -> str:
    return (
        "```python\nfrom datasets import load_dataset\n\n"
        f'dataset = load_dataset("{location}")\n'
        f'row = dataset["{next(iter(manifest.splits()))}"][0]\n'
        'row["image"], row["objects"]["bbox"], row["objects"]["category"]\n```\n\n'
        "Loading needs only `datasets` 3.6 or later, with Pillow. "
        f"`cocoshard export {location} DEST` writes the COCO files again."
    )


def _splits(manifest: Manifest) -> str:
    lines = [
        [
            escape(split),
            f"{sum(shard.rows for shard in shards):,}",
            f"{sum(shard.objects for shard in shards):,}",
            human_size(sum(shard.files[manifest.main_format].size for shard in shards)),
        ]
        for split, shards in manifest.splits().items()
    ]
    return _table(["Split", "Images", "Objects", "Size"], lines)


def _columns(manifest: Manifest) -> Iterable[list[str]]:
    for name, feature in manifest.features.items():
        if name == "objects":
            for key, item in feature["feature"].items():
                meaning = _MEANINGS.get(f"objects.{key}", "From the annotation")
                yield [escape(f"objects.{key}"), _type_name(item), meaning]
        else:
            is_image_key = name in manifest.origin.image_keys
            where = "From the image's record" if is_image_key else "From the metadata table"
            yield [escape(name), _type_name(feature), _MEANINGS.get(name, where)]


def _type_name(feature: Any) -> str:
    if type(feature) is list:
        return "list of struct"
    if feature.get("_type") == "Sequence":
        return f"{feature.get('length', 'list of')} {_type_name(feature['feature'])}"
    return str(feature.get("dtype", feature["_type"])) if "_type" in feature else "struct"


def _classes(manifest: Manifest) -> str:
    counts, names = manifest.class_counts(), manifest.class_names
    totals = sum(map(Counter, counts.values()), Counter[str]())
    shown = set(sorted(names, key=lambda name: -totals[name])[:_MOST_CLASSES])
    lines = [
        [str(index), escape(name), *(f"{split.get(name, 0):,}" for split in counts.values())]
        for index, name in enumerate(names)
        if name in shown
    ]
    table = _table(["Index", "Class", *map(escape, counts)], lines)
    note = f"\n\nThese are the {len(shown)} commonest of {len(names):,}." * (
        len(shown) < len(names)
    )
    return table + note


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )

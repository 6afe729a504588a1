"""The part of a dataset card that cocoshard writes."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from cocoshard.base.text import counted, human_size, listed
from cocoshard.base.values import Record
from cocoshard.dataset.features import features_yaml
from cocoshard.dataset.manifest import Manifest, Origin
from cocoshard.dataset.state import dataset_info

LOCAL_LOCATION = "path/to/this/dataset"
# The Hub refuses a card of megabytes, so whatever grows with the data has a limit.
_MOST_ROWS = 100
_LONGEST_CELL = 200
_MOST_FEATURE_BYTES = 100_000
# Some copies of COCO have `\/` left in their URLs. Nothing that could end a link is part of one.
_URL = re.compile(r"(https?:(?:\\?/){2}(?:\\/|[\w/.,:;?#@!&=+%~-])*(?:\\/|[\w/=]))", re.ASCII)
_MEANINGS = {
    "image_id": "The source's id",
    "file_name": "As the source wrote it",
    "image": "The source's file, never re-encoded",
    "width": "Of the decoded image, in pixels",
    "height": "Of the decoded image, in pixels",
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
_MEANINGS_WITH_SOURCES = {
    "image_id": "Unique here, and never changes. An export gives the source's own back.",
    "objects.id": "The same, for an annotation",
    "source_name": "The source that the row's annotations are from",
}
# What is shown of each source's `info`, where there are several.
_FACTS = ("description", "url", "version", "year", "contributor", "date_created")


def managed_yaml(manifest: Manifest) -> dict[str, Record]:
    """The default config's entry under each key that must follow the data."""
    data_files = [
        {"split": split, "path": [shard.files[manifest.main_format].path for shard in shards]}
        for split, shards in manifest.splits().items()
    ]
    info = dataset_info(manifest)
    info["splits"] = list(info["splits"].values())
    # Left out, they are taken from the shards.
    if len(json.dumps(manifest.features)) > _MOST_FEATURE_BYTES:
        del info["features"]
    else:
        info["features"] = features_yaml(manifest.features)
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


def body(manifest: Manifest, location: str, with_title: bool) -> str:
    sections = [f"# {_title(manifest, location)}"] * with_title + [_summary(manifest)]
    if sheet := manifest.attachments.get("contact-sheet"):
        sections.append(f"![Some of the images with their annotations]({quote(sheet.path)})")
    sections += ["## Loading", _loading(manifest, location), _loading_less(manifest, location)]
    sections += ["## Splits", _splits(manifest)]
    sections += [
        "## Columns",
        "A row is one image. `objects` holds equally long lists, with an item for each object. "
        "Boxes are `[x, y, width, height]` in pixels, from the top left corner.",
        _table(["Column", "Type", "Meaning"], _columns(manifest), text_columns=3),
    ]
    if any(manifest.class_counts().values()):
        sections += ["## Classes", _classes(manifest)]
    if manifest.sources:
        sections += ["## Sources", _sources(manifest)]
    elif info := manifest.origin.info:
        facts = (f"- {escape(key)}: {_with_links(value)}" for key, value in info.items())
        sections += ["## Source", "What the source says of itself:", "\n".join(facts)]
    if not manifest.sources and (flags := _curation(manifest.origin)):
        sections += ["## Curation", f"The source's rows went through {escape(flags[:2000])}."]
    return "\n\n".join([*sections, "## Licences", _licences(manifest)])


def escape(text: str) -> str:
    """Users' text as Markdown that shows it, and means nothing."""
    plain = "".join(c if c.isprintable() else " " for c in text).strip()
    plain = plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Not doubled, because two backslashes and a bracket open a formula on the Hub.
    plain = plain.replace("\\", "\0")
    # An underscore inside a word means nothing, and escaping it would break a URL.
    plain = re.sub(r"([`*\[\]|#!~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=])", r"\\\1", plain)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", plain).replace("\0", "&#92;")


def with_plain_urls(text: str) -> str:
    return _URL.sub(lambda url: url[0].replace("\\/", "/"), text)


def _with_links(text: str) -> str:
    pieces = _URL.split(with_plain_urls(text))
    # `escape` strips, so a letter holds the place of each neighbouring URL.
    for number in range(0, len(pieces), 2):
        before, after = int(number > 0), int(number + 1 < len(pieces))
        escaped = escape("x" * before + pieces[number] + "x" * after)
        pieces[number] = escaped[before : len(escaped) - after]
    pieces[1::2] = [f"<{url}>" for url in pieces[1::2]]
    return "".join(pieces)


def _cell(text: str) -> str:
    return escape(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")


def _name(name: str) -> str:
    return f"`{name}`" if re.fullmatch(r"[\w.]{1,200}", name) else _cell(name)


def _title(manifest: Manifest, location: str) -> str:
    """A lone source's description is its name, unless it is a sentence or a tool's signature."""
    text = manifest.origin.info.get("description", "") if len(manifest.sources) < 2 else ""
    is_name = len(text) <= 60 and not re.search(r"\.$|^exported ", text, re.IGNORECASE)
    repo = "" if location == LOCAL_LOCATION else location.partition("/")[2]
    names = listed([source.name for source in manifest.sources] or [manifest.origin.name], 3)
    return escape(text * is_name) or escape(repo or names) or "Annotated images"


def _summary(manifest: Manifest) -> str:
    features, objects = manifest.features, sum(shard.objects for shard in manifest.shards)
    fields = features["objects"]["feature"]
    kinds = {
        "boxes": objects,
        "instance masks": "segmentation" in fields,
        "keypoints": "keypoints" in fields,
        "panoptic masks": "segments" in features,
        "captions": "captions" in features,
    }
    text = counted(sum(manifest.rows().values()), "image")
    if objects:
        text += f" with {counted(objects, 'object')}"
    if used := set().union(*manifest.class_counts().values()):
        text += f" in {counted(len(used), 'class')}"
    if present := [kind for kind, has in kinds.items() if has]:
        *most, last = present
        text += f", annotated with {', '.join(most)}{' and ' * bool(most)}{last}"
    text += ". Made with cocoshard"
    if (subclass := manifest.origin.subclass) and subclass.has_edits:
        text += f", and then changed by {_name(subclass.name)}: the meanings below are from before"
    return f"{text}."


def _loading(manifest: Manifest, location: str) -> str:
    lines = [
        "from datasets import load_dataset",
        "",
        f'dataset = load_dataset("{location}", split="{next(iter(manifest.splits()))}")',
        "row = dataset[0]",
        'image = row["image"]  # a PIL image',
    ]
    if any(shard.objects for shard in manifest.shards):
        lines += [
            "",
            'names = dataset.features.flatten()["objects.category"].feature.names',
            'for label, box in zip(row["objects"]["category"], row["objects"]["bbox"]):',
            "    print(names[label], box)",
        ]
    elif "captions" in manifest.features:
        lines.append('print(row["captions"])')
    subclass = manifest.origin.subclass
    export = f" `cocoshard export {location} DEST` writes the source's files again."
    return (
        "```python\n" + "\n".join(lines) + "\n```\n\n"
        "This needs only `datasets` 3.6 or later, with Pillow. Pass `streaming=True` to iterate "
        "over the rows without fetching them all first."
    ) + export * (not (subclass and subclass.has_edits))


def _loading_less(manifest: Manifest, location: str) -> str:
    start = f'"{location}", split="{next(iter(manifest.splits()))}"'
    tasks = [name for name in ("objects", "segments", "captions") if name in manifest.features]
    columns = json.dumps(["image_id", "file_name", *tasks])
    if manifest.main_format == "arrow":
        return (
            "Annotations alone, and only some rows:\n\n```python\n"
            f"annotations = dataset.select_columns({columns})\n"
            'wide = dataset.filter(lambda width: width >= 640, input_columns="width")\n```'
        )
    return (
        "Annotations alone, and only some rows:\n\n```python\n"
        f"columns = {columns}\n"
        f"annotations = load_dataset({start}, columns=columns, streaming=True)\n\n"
        'filters = [("width", ">=", 640)]\n'
        f"wide = load_dataset({start}, filters=filters, streaming=True)\n```\n\n"
        "Without `streaming=True`, whole files are fetched first, and `filters` also needs "
        '`verification_mode="no_checks"`, since fewer rows arrive than this card counts.'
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
    table = _table(["Split", "Images", "Objects", "Size"], lines, text_columns=1)
    how = manifest.splitting
    if how.column:
        return f"{table}\n\nThe column {_name(how.column)} chose each image's split."
    if not how.ratios:
        return table
    shares = ", ".join(f"{escape(split)} {share * 100:.3g}%" for split, share in how.ratios)
    groups = f" Images with the same {_name(how.group_by)} share a split." if how.group_by else ""
    return f"{table}\n\ncocoshard divided images by ratio ({shares}; seed {how.seed}).{groups}"


def _sources(manifest: Manifest) -> str:
    lines = []
    for source in manifest.sources[:_MOST_ROWS]:
        origin = source.origin
        splits = listed(dict.fromkeys(file.split for file in origin.files))
        facts = {"splits": splits, **{k: v for k, v in origin.info.items() if k in _FACTS}}
        facts["licences"] = listed(name or url for name, url in origin.licenses)
        facts["curated with"] = _curation(origin)
        lines.append(f"- {escape(source.name)}")
        lines += (f"  - {key}: {_with_links(text[:500])}" for key, text in facts.items() if text)
    if more := len(manifest.sources[_MOST_ROWS:]):
        lines.append(f"- and {more:,} more, which `cocoshard info` lists")
    return (
        "In the order in which they were first added. An image that several have is one row, with "
        "the annotations of the last, which its `source_name` names.\n\n" + "\n".join(lines)
    )


def _curation(origin: Origin) -> str:
    return ", then ".join(" ".join(text for _, text in step.flags()) for step in origin.curation)


def _licences(manifest: Manifest) -> str:
    origin = manifest.origin
    if not origin.licenses:
        return "No source names a licence."
    pairs = origin.licenses[:_MOST_ROWS]
    lines = ["- " + ": ".join(map(_with_links, filter(None, pair))) for pair in pairs]
    if more := len(origin.licenses) - len(pairs):
        lines.append(f"- and {more:,} more")
    each = " An image's `license` is the id of its own in its source." * (
        "license" in origin.image_keys
    )
    return f"The annotation files list these.{each}\n\n" + "\n".join(lines)


def _columns(manifest: Manifest) -> Iterable[list[str]]:
    meanings = _MEANINGS | (_MEANINGS_WITH_SOURCES if manifest.sources else {})
    if subclass := manifest.origin.subclass:
        meanings |= dict.fromkeys(subclass.added_columns, f"Added by {_name(subclass.name)}")
    for name, feature in manifest.features.items():
        if name == "objects":
            for key, item in feature["feature"].items():
                meaning = meanings.get(f"objects.{key}", "From the annotation")
                yield [_name(f"objects.{key}"), _type_name(item), meaning]
        else:
            is_image_key = name in manifest.origin.image_keys
            where = "From the image's record" if is_image_key else "From the metadata table"
            yield [_name(name), _type_name(feature), meanings.get(name, where)]


def _type_name(feature: Any) -> str:
    if type(feature) is list:
        return "list of struct"
    if feature.get("_type") == "Sequence":
        return f"{feature.get('length', 'list of')} {_type_name(feature['feature'])}"
    return str(feature.get("dtype", feature["_type"])) if "_type" in feature else "struct"


def _classes(manifest: Manifest) -> str:
    counts, names = manifest.class_counts(), manifest.class_names
    totals = sum(map(Counter, counts.values()), Counter[str]())
    shown = {name for name, _ in totals.most_common(_MOST_ROWS)}
    lines = [
        [str(index), _cell(name), *(f"{split.get(name, 0):,}" for split in counts.values())]
        for index, name in enumerate(names)
        if name in shown
    ]
    table = _table(["Index", "Class", *map(escape, counts)], lines, text_columns=2)
    counted_as = (
        "Objects, or else panoptic segments," if "segments" in manifest.features else "Objects"
    )
    is_cut = len(shown) < len(totals)
    which = f"the {len(shown)} commonest of {len(totals):,} classes" if is_cut else "each class"
    text = f"{counted_as} in each split, for {which}:\n\n{table}"
    if empty := len(names) - len(totals):
        text += f"\n\nThe label map also has {counted(empty, 'class')} with no object."
    return text


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---:" if number >= text_columns else "---" for number in range(len(header))]
    rows = list(lines)
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [[f"and {len(rows) - _MOST_ROWS:,} more", *[""] * len(header[1:])]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])

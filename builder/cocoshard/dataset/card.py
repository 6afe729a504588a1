"""The dataset card: cocoshard's text and YAML, kept apart from the user's so that both last."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

import msgspec
import xxhash
import yaml

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import Condition, Curation
from cocoshard.base.text import counted, human_size, listed
from cocoshard.base.values import Record
from cocoshard.dataset.features import features_yaml, type_name
from cocoshard.dataset.manifest import Manifest, Origin

_LOCAL_LOCATION = "path/to/this/dataset"
_BEGIN_COMMENT = (
    "<!-- cocoshard:begin (rewritten by each build; add your own text above or below) -->"
)
# Each lists the repo's configs. cocoshard writes the default one, but for `_USERS_FIELDS`.
CONFIG_KEYS = ("configs", "dataset_info")
_USERS_FIELDS = ("description", "citation", "homepage", "license", "version", "default")

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", re.DOTALL)
_BEGIN = re.compile(r"<!-- cocoshard:begin.*?-->")
_END = re.compile(r"<!-- cocoshard:end([ 0-9a-f]*)-->")
_TOP_KEY = re.compile(r"^(?=[^\s#-][^\n]*?:(?:\s|$))", re.MULTILINE)
_LAST_COMMENTS = re.compile(r"^#.*\n(?:#.*\n|[ \t]*\n)*\Z", re.MULTILINE)
_TITLE = re.compile(r"^# |<h1", re.MULTILINE)
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")
_NO_TEXT = f"{_BEGIN_COMMENT}\n<!-- cocoshard:end -->"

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


@dataclass(frozen=True)
class Card:
    """A `README.md` as its YAML, cocoshard's text, and the user's text above and below that."""

    # The YAML's text by top-level key, so that the user's spelling stays. A comment between keys
    # is its own key.
    blocks: dict[str, str] = field(default_factory=dict)
    above: str = ""
    ours: str = ""
    below: str = ""

    @classmethod
    def parse(cls, data: bytes | None, location: str) -> "Card":
        try:
            text = (data or b"").decode("utf-8-sig").replace("\r\n", "\n")
            front = _FRONT_MATTER.match(text)
            header, text = (front[1] or "", text[front.end() :]) if front else ("", text)
            blocks = _blocks(header)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise DatasetError(
                f"The YAML or text of {location} cannot be read ({reason}). Mend it."
            ) from None
        return cls(blocks, *_divided(text))

    @classmethod
    def suggested(cls, manifest: Manifest) -> "Card":
        """The user's part of a card that nobody has edited."""
        keys = _suggested_yaml(manifest)
        return cls({key: yaml_block(key, value) for key, value in keys.items()}, ours=_NO_TEXT)

    def describing(self, manifest: Manifest, location: str = _LOCAL_LOCATION) -> "Card":
        """The card of a commit. One that cocoshard has not written yet gets the suggested keys."""
        blocks = self.blocks if self.ours else Card.suggested(manifest).blocks | self.blocks
        return replace(self, blocks=blocks).rewritten(manifest, location)

    def rewritten(self, manifest: Manifest, location: str) -> "Card":
        """The card with cocoshard's text and its default config made anew from a manifest."""
        blocks = dict(self.blocks)
        for key, managed in _managed_yaml(manifest).items():
            others = self.configs(key)
            default = {"config_name": "default", **others.pop("default", {}), **managed}
            is_alone = key == "dataset_info" and not others
            blocks[key] = yaml_block(key, default if is_alone else [default, *others.values()])
        body = _body(manifest, location, with_title=not _TITLE.search(self.above))
        marks = " ".join(map(_mark, paragraphs(body)))
        ours = f"{_BEGIN_COMMENT}\n\n{body}\n\n<!-- cocoshard:end {marks} -->"
        return replace(self, blocks=blocks, ours=ours)

    def users_part(self) -> "Card":
        """The card without what cocoshard writes."""
        blocks = {key: block for key, block in self.blocks.items() if key not in CONFIG_KEYS}
        for key in CONFIG_KEYS:
            if configs := self.configs(key):
                blocks[key] = yaml_block(key, list(configs.values()))
        return replace(self, blocks=blocks, ours=_NO_TEXT)

    def value(self, key: str) -> Any:
        return next(iter((_load(self.blocks.get(key, "")) or {}).values()), None)

    def configs(self, key: str) -> dict[str, Record]:
        """What the user has under one of `CONFIG_KEYS`, by config name."""
        value = self.value(key)
        entries = [e for e in (value if type(value) is list else [value]) if type(e) is dict]
        configs = {str(entry.get("config_name", "default")): entry for entry in entries}
        own = {k: v for k, v in configs.pop("default", {}).items() if k in _USERS_FIELDS}
        return ({"default": {"config_name": "default", **own}} if own else {}) | configs

    def render(self) -> bytes:
        text = "\n\n".join(filter(None, (self.above, self.ours, self.below)))
        return f"---\n{''.join(self.blocks.values())}---\n\n{text}\n".encode()


def is_ours(data: bytes) -> bool:
    """Whether cocoshard wrote a part of a card."""
    return b"<!-- cocoshard:begin" in data


def yaml_block(key: Any, value: Any) -> str:
    # ASCII with escapes: PyYAML does not read back every character that it writes unescaped.
    return str(yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, width=1 << 20))


def paragraphs(text: str) -> list[str]:
    """Cut a text at its blank lines, but not inside fenced code."""
    found: list[list[str]] = [[]]
    fence = ""
    for line in text.split("\n"):
        if not (fence or line.strip()):
            found.append([])
            continue
        found[-1].append(line)
        if match := _FENCE.match(line):
            fence = "" if fence and match[1].startswith(fence) else fence or match[1]
    return ["\n".join(lines) for lines in found if lines]


def _divided(text: str) -> tuple[str, str, str]:
    """The text above cocoshard's, cocoshard's, and the text below.

    The closing comment has a mark for each paragraph that cocoshard wrote. Any other paragraph
    between the comments is the user's, and is moved out of the way of the next rewrite.
    """
    if not (begin := _BEGIN.search(text)):
        return text.strip("\n"), "", ""
    above = [text[: begin.start()].strip("\n")]
    if not (end := _END.search(text, begin.end())):
        return above[0], begin[0], text[begin.end() :].strip("\n")
    marks = set(end[1].split())
    own: list[str] = []
    below: list[str] = []
    for paragraph in paragraphs(text[begin.end() : end.start()]):
        if not marks or _mark(paragraph) in marks:
            own.append(paragraph)
        else:
            (below if own else above).append(paragraph)
    below.append(text[end.end() :].strip("\n"))
    ours = "\n\n".join([begin[0], *own, end[0]])
    return "\n\n".join(filter(None, above)), ours, "\n\n".join(filter(None, below))


def _mark(paragraph: str) -> str:
    """A short hash of a paragraph, without what an editor or a Markdown formatter changes."""
    return xxhash.xxh32_hexdigest(re.sub(r"[\s\\*_:-]", "", paragraph).encode())[:6]


def _blocks(header: str) -> dict[str, str]:
    """Cut a card's YAML into `Card.blocks`."""
    whole = _load(header) or {}
    if not isinstance(whole, dict):
        raise ValueError("it is not a mapping")
    blocks, values = {}, {}
    try:
        for piece in _TOP_KEY.split(header):
            comments = _LAST_COMMENTS.search(piece)
            block = piece[: comments.start()] if comments else piece
            ((key, value),) = (_load(block) or {"": None}).items()
            if key != "":
                blocks[str(key)], values[key] = block, value
            if comments:
                blocks[comments[0].strip()] = comments[0]
        if values == whole and not header.lstrip().startswith("{"):
            return blocks
    except (ValueError, AttributeError, yaml.YAMLError):
        pass
    # Flow style, or an alias of another key's value, cannot be cut, so only its meaning is kept.
    return {str(key): yaml_block(key, value) for key, value in whole.items()}


def _load(text: str) -> Any:
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes no anchors, whose names would clash when blocks are joined into one document."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def dataset_info(manifest: Manifest) -> Record:
    """The features, splits and sizes, as the card and `dataset_infos.json` give them."""
    splits = {
        split: {
            "name": split,
            "num_bytes": sum(shard.arrow_bytes for shard in shards),
            "num_examples": sum(shard.rows for shard in shards),
        }
        for split, shards in manifest.splits().items()
    }
    files = (shard.files.get(manifest.main_format) for shard in manifest.shards)
    return {
        "features": manifest.features,
        "splits": splits,
        "download_size": sum(file.size for file in files if file),
        "dataset_size": sum(split["num_bytes"] for split in splits.values()),
    }


def _managed_yaml(manifest: Manifest) -> dict[str, Record]:
    """The default config's entry under each key that must follow the data."""
    data_files = [
        {"split": split, "path": [shard.files[manifest.main_format].path for shard in shards]}
        for split, shards in manifest.splits().items()
    ]
    info = dataset_info(manifest)
    info["splits"] = list(info["splits"].values())
    # Where the card has no features, `datasets` takes them from the shards.
    if len(json.dumps(manifest.features)) > _MOST_FEATURE_BYTES:
        del info["features"]
    else:
        info["features"] = features_yaml(manifest.features)
    return {"configs": {"config_name": "default", "data_files": data_files}, "dataset_info": info}


def _suggested_yaml(manifest: Manifest) -> Record:
    """The keys that are written once, and are the user's from then on. No licence is suggested."""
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


def _body(manifest: Manifest, location: str, with_title: bool) -> str:
    sections = [f"# {_title(manifest, location)}"] if with_title else []
    sections.append(_summary(manifest))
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
    if not manifest.sources and (flags := _curation(manifest.origin, manifest.class_names)):
        sections += ["## Curation", f"The source's rows went through {escape(flags[:2000])}."]
    return "\n\n".join([*sections, "## Licences", _licences(manifest)])


def escape(text: str) -> str:
    """Escape a user's text, so that Markdown shows it as it is."""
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
    """Escape a text, and make its URLs links."""
    pieces = _URL.split(with_plain_urls(text))
    # `escape` strips, so a letter holds the place of each neighbouring URL.
    for number in range(0, len(pieces), 2):
        before = "x" if number > 0 else ""
        after = "x" if number + 1 < len(pieces) else ""
        escaped = escape(before + pieces[number] + after)
        pieces[number] = escaped.removeprefix(before).removesuffix(after)
    pieces[1::2] = [f"<{url}>" for url in pieces[1::2]]
    return "".join(pieces)


def _cell(text: str) -> str:
    return escape(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")


def _name(name: str) -> str:
    return f"`{name}`" if re.fullmatch(r"[\w.]{1,200}", name) else _cell(name)


def _title(manifest: Manifest, location: str) -> str:
    """A lone source's description, unless it is a sentence or a tool's signature; else a name."""
    text = manifest.origin.info.get("description", "") if len(manifest.sources) < 2 else ""
    is_name = len(text) <= 60 and not re.search(r"\.$|^exported ", text, re.IGNORECASE)
    repo = "" if location == _LOCAL_LOCATION else location.partition("/")[2]
    names = listed([source.name for source in manifest.sources] or [manifest.origin.name], 3)
    return escape(text if is_name else "") or escape(repo or names) or "Annotated images"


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
        joined = f"{', '.join(most)} and {last}" if most else last
        text += f", annotated with {joined}"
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
    text = (
        "```python\n" + "\n".join(lines) + "\n```\n\n"
        "This needs only `datasets` 3.6 or later, with Pillow. Pass `streaming=True` to iterate "
        "over the rows without fetching them all first."
    )
    if (subclass := manifest.origin.subclass) and subclass.has_edits:
        return text
    return f"{text} `cocoshard export {location} DEST` writes the source's files again."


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
    what = "the images of each class" if how.stratify else "images"
    return f"{table}\n\ncocoshard divided {what} by ratio ({shares}; seed {how.seed}).{groups}"


def _sources(manifest: Manifest) -> str:
    lines = []
    for source in manifest.sources[:_MOST_ROWS]:
        origin = source.origin
        splits = listed(dict.fromkeys(file.split for file in origin.files))
        facts = {"splits": splits, **{k: v for k, v in origin.info.items() if k in _FACTS}}
        if source.is_table:
            facts["a table of"] = listed(filter(None, origin.table_columns.values()), 20)
        facts["licences"] = listed(name or url for name, url in origin.licenses)
        facts["curated with"] = _curation(origin, manifest.class_names)
        lines.append(f"- {escape(source.name)}")
        lines += (f"  - {key}: {_with_links(text[:500])}" for key, text in facts.items() if text)
    if more := len(manifest.sources[_MOST_ROWS:]):
        lines.append(f"- and {more:,} more, which `cocoshard info` lists")
    return (
        "In the order in which they were first added. An image that several have is one row, with "
        "the annotations of the last, which its `source_name` names.\n\n" + "\n".join(lines)
    )


def _curation(origin: Origin, class_names: Sequence[str]) -> str:
    return ", then ".join(" ".join(_public_flags(step, class_names)) for step in origin.curation)


def _public_flags(step: Curation, class_names: Sequence[str]) -> Iterable[str]:
    """A curation's options, with a count in place of the names of what the rows no longer have."""

    def is_public(condition: Condition) -> bool:
        if condition.column == "category" and condition.operator == "=":
            return condition.value in class_names
        is_naming = condition.column in ("file_name", "image_id", "source_name")
        return not (is_naming or (condition.operator == "!=" and condition.value))

    public = msgspec.structs.replace(
        step,
        rename=tuple(pair for pair in step.rename if pair[1] in class_names),
        classes=tuple(name for name in step.classes if name in class_names),
        where=tuple(filter(is_public, step.where)),
        dropped=(),
    )
    yield from (text for _, text in public.flags())
    for option in ("rename", "classes"):
        if count := len(getattr(step, option)) - len(getattr(public, option)):
            yield f"--{option} with {counted(count, 'former class')}"
    if step.dropped:
        yield f"--classes without {counted(len(step.dropped), 'class')}"
    for column, count in Counter(c.column for c in step.where if not is_public(c)).items():
        yield f"--where on {counted(count, 'value')} of {column}"


def _licences(manifest: Manifest) -> str:
    origin = manifest.origin
    if not origin.licenses:
        return "No source names a licence."
    pairs = origin.licenses[:_MOST_ROWS]
    lines = ["- " + ": ".join(map(_with_links, filter(None, pair))) for pair in pairs]
    if more := len(origin.licenses) - len(pairs):
        lines.append(f"- and {more:,} more")
    text = "The annotation files list these."
    if "license" in origin.image_keys:
        text += " An image's `license` is the id of its own in its source."
    return f"{text}\n\n" + "\n".join(lines)


def _columns(manifest: Manifest) -> Iterable[list[str]]:
    meanings = _MEANINGS | (_MEANINGS_WITH_SOURCES if manifest.sources else {})
    if subclass := manifest.origin.subclass:
        meanings |= dict.fromkeys(subclass.added_columns, f"Added by {_name(subclass.name)}")
    for name, feature in manifest.features.items():
        if name == "objects":
            for key, item in feature["feature"].items():
                meaning = meanings.get(f"objects.{key}", "From the annotation")
                yield [_name(f"objects.{key}"), type_name(item, with_lengths=True), meaning]
        else:
            is_image_key = name in manifest.origin.image_keys
            where = "From the image's record" if is_image_key else "From the metadata table"
            yield [_name(name), type_name(feature, with_lengths=True), meanings.get(name, where)]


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

"""The preview page: its data as JSON, inside one file with the scripts that show it.

Users' text reaches the page only through that JSON, and the scripts only ever set it as text.
"""

import base64
import hashlib
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.resources import files
from itertools import chain
from string import Template
from typing import Any, NamedTuple

from PIL import Image

from cocoshard.base.options import worker_count
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, ImageKey, Problem, is_leak
from cocoshard.base.progress import progress
from cocoshard.base.text import as_unicode
from cocoshard.base.values import Record, id_text
from cocoshard.base.workers import map_ahead
from cocoshard.drawing import MASK_OPACITY, MOST_PIXELS, Limits, Mark, Scene, colour_of
from cocoshard.gallery.contents import SIZE_EDGES, Contents, Shown, undecodable
from cocoshard.rows.arrays import OBJECT_LISTS
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME
from cocoshard.rows.records import RowExtra
from cocoshard.rows.scrubbing import Scrubber

# Every page has this near its top, and a file that has it is safe to replace.
SIGNATURE = b'<meta name="generator" content="cocoshard">'

MOST_PICTURES = 2000

_STYLES = ("page", "pictures", "reports")
# These files become one script, in this order.
_SCRIPTS = "base state scene search advice grid stage viewer problems charts page".split()
_MOST_PROBLEMS = 100
# Images that were left out are listed for the search, which has no other way to explain them.
_MOST_LEFT_OUT = 5000
_LIMITS = Limits(width=800, height=640, pixels_decoded=MOST_PIXELS, marks=500)
# Someone who asks for a few images by name wants to look closely.
_CLOSE_UP = _LIMITS._replace(width=2000, height=2000)
_MOST_CLOSE_UPS = 10
_MOST_THREADS = 4
_LONGEST_TEXT = 1000
# `--where` takes these for a row's split and classes, unless a column has the name.
_OPTION_WORDS = {"split", "category"}
_OF_AN_OBJECT = (
    Code.DOUBTFUL_BOX,
    Code.DOUBTFUL_MASK,
    Code.DOUBTFUL_KEYPOINTS,
    Code.REPEATED_ANNOTATION_ID,
)


class Picture(NamedTuple):
    """A row as the page shows it."""

    key: ImageKey
    record: Record
    # The row's problems, each with the places of the marks that it is about.
    problems: dict[Problem, list[int]]


def render(
    contents: Contents, pictures: Sequence[Picture], is_dataset: bool, since: Record | None
) -> bytes:
    """Return the page as one HTML file. `since` is what it says of an earlier version."""
    script = '"use strict";\n' + _assets(_SCRIPTS, "js")
    whole = _data(contents, pictures) | {"isDataset": is_dataset, "since": since}
    data = json.dumps(whole, separators=(",", ":"), allow_nan=False)
    page = Template(_assets(["page"], "html")).substitute(
        style=_assets(_STYLES, "css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )
    return page.encode()


def _assets(names: Sequence[str], ending: str) -> str:
    folder = files("cocoshard.gallery.web")
    return "\n".join(folder.joinpath(f"{name}.{ending}").read_text("utf-8") for name in names)


def _data(contents: Contents, pictures: Sequence[Picture]) -> Record:
    names = contents.legend.names
    used = {label for counts in contents.classes.values() for label in counts}
    earlier = {mark["label"] for own in pictures for mark in own.record.get("earlier") or ()}

    def classes(labels: Iterable[int]) -> Record:
        return {str(n): {"name": _text(names[n]), "colour": _css(n)} for n in sorted(labels)}

    return {
        "title": _title(contents.location),
        "isAllChecked": contents.is_all_checked,
        "areAllCompared": contents.are_all_compared,
        "curation": _text(" ".join(flag for step in contents.curation for _, flag in step.flags())),
        **_elsewhere(contents, len(pictures)),
        "classes": classes(used),
        "earlierClasses": classes(earlier - used),
        "emptyClasses": [_text(name) for n, name in enumerate(names) if n not in used],
        "hasSegments": contents.has_segments,
        "splits": [
            {
                "name": split,
                "rows": rows,
                "scanned": contents.scanned[split],
                "classes": dict(sorted(contents.classes.get(split, {}).items())),
                "sizes": [[*key, count] for key, count in sorted(contents.sizes[split].items())],
            }
            for split, rows in contents.rows.items()
        ],
        "sizeEdges": SIZE_EDGES,
        "maskOpacity": round(MASK_OPACITY / 255, 2),
        "problems": _problems(contents, pictures),
        "pictures": [picture.record for picture in pictures],
    }


def _elsewhere(contents: Contents, shown: int) -> Record:
    """Return what it takes to count the images that are not on the page, and to ask for them."""
    steps, is_whole = contents.curation, shown == sum(contents.rows.values())
    clean = Scrubber().value if any(step.scrub for step in steps) else lambda value: value
    columns = dict(contents.census.values())
    # `--where` would add to these columns' values and not narrow them, or take another column.
    taken = {own.column for step in steps for own in step.where if own.operator == "="}
    if not contents.has_own_splits:
        taken.add("split")
    return {
        "mostPictures": MOST_PICTURES,
        "doubtful": len({*contents.doubtful, *chain(*map(contents.images_of, contents.problems))}),
        "census": [
            [split, None if source is None else _cell(source), change, label, count]
            for (split, source, change, label), count in contents.census.images.items()
        ],
        "values": [
            [_text(name), own and [(_cell(clean(value)), count) for value, count in own]]
            for name, own in columns.items()
            if not (is_whole or name in _OPTION_WORDS)
        ],
        "notToAsk": sorted(map(_text, taken | (columns.keys() & _OPTION_WORDS))),
    }


def _title(location: str) -> str:
    """Return a location's last name alone, since a page gets passed round and URLs hold secrets."""
    path = location.partition("?")[0] if "://" in location else os.path.abspath(location)
    name = os.path.basename(path.rstrip("/"))
    return name.rpartition("@")[2] if path.rstrip("/").endswith(f"://{name}") else name


def _problems(contents: Contents, pictures: Sequence[Picture]) -> list[Record]:
    links, by_code = defaultdict(list), defaultdict(list)
    for number, picture in enumerate(pictures):
        for problem, marks in picture.problems.items():
            links[problem].append([number, *marks[:1]])
    for problem in contents.problems:
        by_code[problem.code].append(problem)
    absent = contents.file_names.keys() - {picture.key for picture in pictures}

    def example(problem: Problem) -> Record:
        label, keys = contents.class_of(problem), contents.images_of(problem)
        return {
            "file": _text(f"{problem.source}/{problem.file}" if problem.source else problem.file),
            "message": _text(problem.message),
            # Each is a picture's place, and that of its object if the problem has one.
            "pictures": links.get(problem, []),
            # The names of its images, unless the page has them all.
            "images": [_text(contents.file_names[k]) for k in keys if not absent.isdisjoint(keys)],
            "class": None if label is None else _text(contents.legend.names[label]),
        }

    def group_of(code: str, problems: list[Problem]) -> Record:
        most = _MOST_LEFT_OUT if code in LEAVES_IMAGE_OUT else _MOST_PROBLEMS
        return {
            "code": code,
            "count": len(problems),
            "leavesImageOut": code in LEAVES_IMAGE_OUT,
            "examples": list(map(example, sorted(problems, key=lambda p: p not in links)[:most])),
        }

    return [group_of(*item) for item in sorted(by_code.items(), key=lambda item: -len(item[1]))]


def _css(label: int) -> str:
    return f"#{bytes(colour_of(label)).hex()}"


def draw(contents: Contents) -> list[Picture]:
    """Return the chosen rows as small JPEGs with their marks.

    The doubtful ones come first, a copy beside its original, and then those that have changed.
    The problems that come to light as the images are decoded join those of `contents`.
    """
    count = len(contents.chosen)
    is_close_up = count <= _MOST_CLOSE_UPS and any(step.where for step in contents.curation)
    one = partial(_picture, contents, _CLOSE_UP if is_close_up else _LIMITS)
    threads, pictures, known = min(worker_count(None), _MOST_THREADS), [], set(contents.problems)
    with progress("Drawing", count) as advance:
        rows = contents.shown()
        for picture in map_ahead(one, rows, threads, lambda own: len(own.row["image"]["bytes"])):
            pictures.append(picture)
            contents.problems += [problem for problem in picture.problems if problem not in known]
            advance(1)
    places = {picture.key: place for place, picture in enumerate(pictures)}

    def order(picture: Picture) -> tuple[bool, bool, int]:
        twins = (contents.twins.get(problem) for problem in picture.problems)
        first = min(places[key] for key in (picture.key, *twins) if key in places)
        return not picture.problems, "earlier" not in picture.record, first

    return sorted(pictures, key=order)


def _picture(contents: Contents, limits: Limits, shown: Shown) -> Picture:
    split, row = shown.split, _with_own_ids(shown.row)
    scene, key = Scene(row, contents.legend, limits), contents.key_of(split, row)
    has_ids = contents.has_own_ids(key)
    # A card names one problem, and a leak is often the cause of its picture's others.
    known = sorted(contents.doubtful.get(key, []), key=is_leak, reverse=True)
    is_known = any(problem.code == Code.UNDECODABLE_IMAGE for problem in known)
    found = [undecodable(key, path, why) for path, why in scene.damage.items() if not is_known]
    problems = {p: _marks_of(p, scene.marks, key, contents) for p in (*found, *known)}
    suspects = {place for places in problems.values() for place in places}
    # As `counted_objects` counts: a source with instances and panoptic data has each thing twice.
    labels = Counter(row["objects"]["category"])
    labels += Counter(c for c in row.get("segments", {}).get("category", ()) if c not in labels)
    record = {
        "split": split,
        "id": _text(row["image_id"]),
        "name": _text(row["file_name"]),
        "path": _text(row["image"]["path"] or ""),
        "sourceName": None if row.get(SOURCE_NAME) is None else _cell(row[SOURCE_NAME]),
        "pixels": [row["width"], row["height"]],
        "size": scene.size,
        "source": scene.picture and _uri(scene.picture, "JPEG", quality=80),
        "isDamaged": row["image"]["path"] in scene.damage,
        "marks": [_mark(mark, has_ids, n in suspects) for n, mark in enumerate(scene.marks)],
        "isCut": len(scene.marks) == limits.marks < labels.total(),
        "classes": labels,
        "captions": [_text(caption) for caption in row.get("captions") or () if caption],
        "metadata": [
            [_text(name), _cell(value)]
            for name, value in row.items()
            if name not in ROW_COLUMNS and value is not None
        ],
        "problems": [[p.code, _text(p.message)] for p in list(problems)[:_MOST_PROBLEMS]],
    }
    if shown.earlier:
        before = Scene(shown.earlier, contents.legend, limits, scene.size)
        record["earlier"] = [_mark(mark, False, False) for mark in before.marks]
        record["details"] = list(map(_text, shown.details))
    return Picture(key, record, problems)


def _with_own_ids(row: Record) -> Record:
    """Give objects their source's ids, which problems use, where `add` has renumbered them."""
    own = RowExtra.parse(row["extra"]).ids or {}
    return row | {name: row[name] | {"id": own[name]} for name in OBJECT_LISTS if name in own}


def _marks_of(
    problem: Problem, marks: Sequence[Mark], key: ImageKey, contents: Contents
) -> list[int]:
    if problem.code in _OF_AN_OBJECT:
        own_id = problem.id
        if problem.image_id is None and own_id.isdecimal() and key[1].isdecimal():
            # It is a place in a label file, whose readable objects have the ids after the image's.
            lost = (p.id for p in contents.doubtful[key] if p.code == Code.UNREADABLE_ANNOTATION)
            skipped = sum(place.isdecimal() and int(place) < int(own_id) for place in lost)
            own_id = str(int(key[1]) + int(own_id) - skipped)
        return [n for n, mark in enumerate(marks) if mark.id == own_id]
    label = contents.class_of(problem)
    return [n for n, mark in enumerate(marks) if mark.label == label]


def _mark(mark: Mark, has_id: bool, is_doubtful: bool) -> Record:
    parts = {
        "id": has_id and _text(mark.id),
        "extent": mark.box and " × ".join(f"{round(side, 0):g}" for side in mark.extent),
        "isCrowd": mark.is_crowd,
        "isDoubtful": is_doubtful,
        "box": _rounded(mark.box),
        "anchor": _rounded(mark.anchor),
        "polygons": _rounded(mark.polygons),
        "patch": mark.overlay and [*mark.corner, *mark.overlay.size, _uri(mark.overlay, "PNG")],
        "joints": _rounded(mark.joints),
        "bones": _rounded(mark.bones),
    }
    return {"label": mark.label, **{name: part for name, part in parts.items() if part}}


def _rounded(value: Sequence[Any] | float | None) -> Any:
    return list(map(_rounded, value)) if isinstance(value, Sequence) else value and round(value, 1)


def _text(value: Any) -> str:
    """Return a value as text that is short enough to show, and whole Unicode, which a URL needs."""
    whole = as_unicode(id_text(value))
    return whole if len(whole) <= _LONGEST_TEXT else f"{whole[:_LONGEST_TEXT]}…"


def _cell(value: Any) -> str:
    """Return a cell as text. A subclass of the builder can add values that JSON cannot hold."""
    if not isinstance(value, str | int | float):
        value = json.dumps(value, ensure_ascii=False, default=_not_json)
    return _text(value)


def _not_json(value: object) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)


def _uri(image: Image.Image, form: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"

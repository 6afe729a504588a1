"""The page: its data as JSON, inside one file with the script that shows it.

Users' text reaches the page only through that JSON, and the script only ever sets it as text.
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
from string import Template
from typing import Any

from PIL import Image

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.options import worker_count
from cocoshard.base.problems import Problem
from cocoshard.base.progress import progress
from cocoshard.base.values import Record, id_text
from cocoshard.drawing.scene import MASK_OPACITY, MOST_PIXELS, Limits, Mark, colour_of, scene_of
from cocoshard.gallery.sampling import SIZE_EDGES, Contents, ImageKey, Shown, problems_by_image
from cocoshard.schema.columns import ROW_COLUMNS

# Near the top of every page, by which one is known to be safe to replace.
SIGNATURE = b'<meta name="generator" content="cocoshard">'

_LIMITS = Limits(width=800, height=640, pixels_decoded=MOST_PIXELS, marks=500)
_MOST_THREADS = 4
_MOST_PROBLEMS = 100
_LONGEST_TEXT = 1000


def render(contents: Contents) -> bytes:
    assets = files("cocoshard.gallery")
    template, style, script = (
        assets.joinpath(f"page.{ending}").read_text("utf-8") for ending in ("html", "css", "js")
    )
    data = json.dumps(_data(contents), separators=(",", ":"), allow_nan=False)
    return (
        Template(template)
        .substitute(
            style=style,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=data.replace("<", "\\u003c"),
        )
        .encode()
    )


def _data(contents: Contents) -> Record:
    scan, names = contents.scan, contents.legend.names
    scanned = Counter(candidate.split for candidate in scan.candidates)
    pictures = _pictures(contents)
    used = {label for counts in contents.classes.values() for label in counts}
    return {
        "title": _title(contents.location),
        "isDataset": contents.is_dataset,
        "classes": {n: {"name": _text(names[n]), "colour": _css(n)} for n in sorted(used)},
        "hasSegments": scan.has_segments,
        "declaredClasses": len(names),
        "splits": [
            {
                "name": split,
                "rows": rows,
                "scanned": scanned[split],
                "classes": dict(sorted(contents.classes.get(split, {}).items())),
                "sizes": [[*key, count] for key, count in sorted(scan.sizes[split].items())],
            }
            for split, rows in contents.rows.items()
        ],
        "sizeEdges": SIZE_EDGES,
        "maskOpacity": round(MASK_OPACITY / 255, 2),
        "problems": _problems(contents.problems),
        "pictures": sorted(pictures, key=lambda picture: not picture["problems"]),
    }


def _title(location: str) -> str:
    """Only the last name: a page gets passed round, and a URL may hold a credential."""
    path = location.partition("?")[0] if "://" in location else os.path.abspath(location)
    name = os.path.basename(path.rstrip("/"))
    return name.rpartition("@")[2] if path.rstrip("/").endswith(f"://{name}") else name


def _pictures(contents: Contents) -> list[Record]:
    draw = partial(_picture, contents, problems_by_image(contents.problems))
    threads, pictures = min(worker_count(None), _MOST_THREADS), []
    with progress("Drawing", contents.count) as advance:
        for picture in map_ahead(draw, contents.shown, threads, _weight):
            pictures.append(picture)
            advance(1)
    return pictures


def _weight(shown: Shown) -> int:
    return len(shown.row["image"]["bytes"])


def _picture(contents: Contents, doubtful: dict[ImageKey, list[Problem]], shown: Shown) -> Record:
    split, row = shown
    scene = scene_of(row, contents.legend, _LIMITS)
    problems = doubtful.get(contents.scan.key_of(split, row), [])
    notes = [[problem.code, _text(problem.message)] for problem in problems[:_MOST_PROBLEMS]]
    if scene.picture is None:
        notes.append(["not-drawn", "the picture is damaged, or too large to decode here"])
    suspects = {problem.id for problem in problems if problem.code.startswith("doubtful-")}
    # As `counted_objects` counts: a source with instances and panoptic data has each thing twice.
    labels = Counter(row["objects"]["category"])
    labels += Counter(c for c in row.get("segments", {}).get("category", ()) if c not in labels)
    return {
        "split": split,
        "id": _text(row["image_id"]),
        "name": _text(row["file_name"]),
        "pixels": [row["width"], row["height"]],
        "size": scene.size,
        "source": scene.picture and _uri(scene.picture, "JPEG", quality=80),
        "marks": [_mark(mark, mark.id in suspects) for mark in scene.marks],
        "isCut": len(scene.marks) == _LIMITS.marks < labels.total(),
        "classes": labels,
        "captions": [_text(caption) for caption in row.get("captions") or () if caption],
        "metadata": [
            [_text(name), _cell(value)]
            for name, value in row.items()
            if name not in ROW_COLUMNS and value is not None
        ],
        "problems": notes,
    }


def _mark(mark: Mark, is_doubtful: bool) -> Record:
    overlay = mark.overlay
    parts = {
        "id": _text(mark.id),
        "isCrowd": mark.is_crowd,
        "isDoubtful": is_doubtful,
        "box": _rounded(mark.box),
        "anchor": _rounded(mark.anchor),
        "polygons": _rounded(mark.polygons),
        "patch": overlay
        and [overlay.left, overlay.top, *overlay.image.size, _uri(overlay.image, "PNG")],
        "joints": _rounded(mark.joints),
        "bones": _rounded(mark.bones),
    }
    return {"label": mark.label, **{name: part for name, part in parts.items() if part}}


def _problems(problems: Iterable[Problem]) -> list[Record]:
    by_code = defaultdict(list)
    for problem in problems:
        by_code[problem.code].append(problem)
    return [
        {
            "code": code,
            "count": len(group),
            "examples": [[_text(p.file), _text(p.message)] for p in group[:_MOST_PROBLEMS]],
        }
        for code, group in sorted(by_code.items(), key=lambda item: -len(item[1]))
    ]


def _rounded(value: Sequence[Any] | float | None) -> Any:
    return list(map(_rounded, value)) if isinstance(value, Sequence) else value and round(value, 1)


def _text(value: Any) -> str:
    text = id_text(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _cell(value: Any) -> str:
    """A subclass of the builder can add what JSON cannot say."""
    if not isinstance(value, str | int | float):
        value = json.dumps(value, ensure_ascii=False, default=_not_json)
    return _text(value)


def _not_json(value: object) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)


def _css(label: int) -> str:
    return f"#{bytes(colour_of(label)).hex()}"


def _uri(image: Image.Image, form: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"

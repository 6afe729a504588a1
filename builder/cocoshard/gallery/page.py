"""The page: its data as JSON, inside one file with the scripts that show it.

Users' text reaches the page only through that JSON, and the scripts only ever set it as text.
"""

import base64
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from cocoshard.base.problems import LEAVES_IMAGE_OUT, Problem, image_of
from cocoshard.base.values import Record
from cocoshard.drawing.scene import MASK_OPACITY, colour_of
from cocoshard.gallery.doubts import class_of
from cocoshard.gallery.pictures import MOST_PROBLEMS, Picture, text
from cocoshard.gallery.sampling import SIZE_EDGES, Contents

# Near the top of every page, by which one is known to be safe to replace.
SIGNATURE = b'<meta name="generator" content="cocoshard">'

_STYLES = ("page", "pictures", "reports")
# They become one script, in this order.
_SCRIPTS = ("base", "state", "scene", "grid", "stage", "viewer", "problems", "charts", "page")


def render(contents: Contents, pictures: Sequence[Picture], problems: Sequence[Problem]) -> bytes:
    script = '"use strict";\n' + _assets(_SCRIPTS, "js")
    data = json.dumps(_data(contents, pictures, problems), separators=(",", ":"), allow_nan=False)
    return (
        Template(_assets(["page"], "html"))
        .substitute(
            style=_assets(_STYLES, "css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=data.replace("<", "\\u003c"),
        )
        .encode()
    )


def _assets(names: Sequence[str], ending: str) -> str:
    folder = files("cocoshard.gallery.web")
    return "\n".join(folder.joinpath(f"{name}.{ending}").read_text("utf-8") for name in names)


def _data(contents: Contents, pictures: Sequence[Picture], problems: Sequence[Problem]) -> Record:
    scan, names = contents.scan, contents.legend.names
    scanned = Counter(candidate.split for candidate in scan.candidates)
    used = {label for counts in contents.classes.values() for label in counts}
    return {
        "title": _title(contents.location),
        "isDataset": contents.is_dataset,
        "isAllCounted": contents.is_all_counted,
        "curation": text(" ".join(flag for step in contents.curation for _, flag in step.flags())),
        "sources": list(map(text, contents.sources)),
        "classes": {n: {"name": text(names[n]), "colour": _css(n)} for n in sorted(used)},
        "emptyClasses": [text(name) for n, name in enumerate(names) if n not in used],
        "hasSegments": scan.has_segments,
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
        "problems": _problems(contents, pictures, problems),
        "pictures": [picture.record for picture in pictures],
    }


def _title(location: str) -> str:
    """Only the last name: a page gets passed round, and a URL may hold a credential."""
    path = location.partition("?")[0] if "://" in location else os.path.abspath(location)
    name = os.path.basename(path.rstrip("/"))
    return name.rpartition("@")[2] if path.rstrip("/").endswith(f"://{name}") else name


def _problems(
    contents: Contents, pictures: Sequence[Picture], problems: Sequence[Problem]
) -> list[Record]:
    links, by_code = defaultdict(list), defaultdict(list)
    for number, picture in enumerate(pictures):
        for problem, marks in picture.problems.items():
            links[problem].append([number, *marks[:1]])
    for problem in problems:
        by_code[problem.code].append(problem)

    def example(problem: Problem) -> Record:
        key, label = image_of(problem), class_of(problem, contents.legend.names)
        name = contents.file_names.get(key) if key else None
        return {
            "file": text(f"{problem.source}/{problem.file}" if problem.source else problem.file),
            "message": text(problem.message),
            # Each is a picture's place, and that of its object if the problem has one.
            "pictures": links.get(problem, []),
            "image": name and text(name),
            "class": None if label is None else text(contents.legend.names[label]),
        }

    return [
        {
            "code": code,
            "count": len(group),
            "leavesImageOut": code in LEAVES_IMAGE_OUT,
            "examples": [
                example(problem)
                for problem in sorted(group, key=lambda p: p not in links)[:MOST_PROBLEMS]
            ],
        }
        for code, group in sorted(by_code.items(), key=lambda item: -len(item[1]))
    ]


def _css(label: int) -> str:
    return f"#{bytes(colour_of(label)).hex()}"

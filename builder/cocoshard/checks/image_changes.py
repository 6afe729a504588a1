"""How each image differs between two datasets, in words. No picture is read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, same
from cocoshard.dataset.changes import Changes
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import NOT_COMPARED, cell_columns
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import OBJECT_LISTS, as_type, each_object, rows_of
from cocoshard.rows.pairing import Outline, pair_objects

_NAMING = ["split", "image_id", "file_name", "source_name"]
_MOST_NAMED = 4
# Changed rows are read so many at a time, since the old ones may lie in any order.
_RUN = 5000
# What a member's change is called, where its own name would say less.
_WORDS = {"bbox": "box", "segmentation": "mask", "rle": "mask"}


def changed_images(
    old: Dataset, new: Dataset, changes: Changes, most: int | None
) -> Iterator[dict[str, Any]]:
    """Describe the first `most` images that were changed, moved, removed and added, in turn."""
    changed, moved = changes.changed[:most], changes.moved[:most]
    for image, details in zip(_named(new, changed[:, 1]), _details(old, new, changed), strict=True):
        yield {"change": "changed", **image, "details": details}
    origins = old.row_index["split"].take(moved[:, 0]).to_pylist()
    for image, origin in zip(_named(new, moved[:, 1]), origins, strict=True):
        yield {"change": "moved", **image, "details": [f"from {origin} to {image['split']}"]}
    for change, dataset, rows in (("removed", old, changes.removed), ("added", new, changes.added)):
        for image in _named(dataset, rows[:most]):
            yield {"change": change, **image, "details": []}


def _named(dataset: Dataset, rows: Indices) -> list[Record]:
    images: list[Record] = dataset.row_index.select(_NAMING).take(rows).to_pylist()
    if dataset.manifest.features["image_id"]["dtype"] == "int64":
        return [image | {"image_id": int(image["image_id"])} for image in images]
    return images


def _details(old: Dataset, new: Dataset, pairs: Indices) -> Iterator[list[str]]:
    sides = list(zip((old, new), pairs.T, strict=True))
    is_other = pc.not_equal(*(own.row_index["image_hash"].take(rows) for own, rows in sides))
    keys = old.indexing().name_columns | new.indexing().name_columns
    with progress("Comparing", len(pairs)) as advance:
        for start in range(0, len(pairs), _RUN):
            run = slice(start, start + _RUN)
            rows = [_rows(dataset, positions[run]) for dataset, positions in sides]
            for before, after, other in zip(*rows, is_other[run].to_pylist(), strict=True):
                details = list(_row_details(before, after, keys))
                if other:
                    details.insert(0, "the picture is another")
                yield details or ["its panoptic mask, or the form of a value, changed"]
            advance(len(rows[0]))


def _rows(dataset: Dataset, positions: Indices) -> list[Record]:
    """Read rows without their images, and with class names in place of indices."""
    features, names = dataset.manifest.features, dataset.manifest.class_names
    columns = [name for name, feature in features.items() if feature != {"_type": "Image"}]
    order, rows = np.argsort(positions), list[Record]()
    for batch in StoredRows.of(dataset).take(positions[order]).batches(columns):
        rows += rows_of(batch.select(columns))
    for lists in (row[name] for row in rows for name in OBJECT_LISTS if name in row):
        lists["category"] = [names[label] for label in lists["category"]]
        # A box that has been through YOLO or a shrunk export has noise in its last digits.
        lists["bbox"] = [[round(number, 2) + 0.0 for number in box] for box in lists["bbox"]]
    return [rows[place] for place in np.argsort(order).tolist()]


def _row_details(old: Record, new: Record, keys: frozenset[str]) -> Iterator[str]:
    if (old["width"], old["height"]) != (new["width"], new["height"]):
        yield f"{old['width']} x {old['height']} became {new['width']} x {new['height']}"
    for column, noun in (("objects", "object"), ("segments", "segment")):
        before, after = (list(each_object(row.get(column, {}))) for row in (old, new))
        yield from _object_details(before, after, noun)
    was, now = (Counter(row.get("captions") or ()) for row in (old, new))
    for verb, captions in (("added", now - was), ("removed", was - now)):
        if captions:
            yield f"{counted(captions.total(), 'caption')} {verb}"
    for name in cell_columns({**old, **new}, keys):
        if not _is_alike(old.get(name), new.get(name)):
            yield f"{name}: {_cell(old.get(name))} became {_cell(new.get(name))}"


def _object_details(old: Sequence[Record], new: Sequence[Record], noun: str) -> Iterator[str]:
    pairs = pair_objects(
        *([Outline(o["category"], o["bbox"]) for o in side] for side in (old, new))
    )
    relabelled, edited = [], dict[str, list[str]]()
    for place, cell in enumerate(new):
        if place in pairs:
            former = old[pairs[place]]
            if former["category"] != cell["category"]:
                relabelled.append(f"{former['category']} to {cell['category']}")
            members = [m for m in {**former, **cell} if m not in (*NOT_COMPARED, "category")]
            changed = [m for m in members if not _is_alike(former.get(m), cell.get(m))]
            # An area follows from a box or a mask.
            changed = [m for m in changed if m != "area"] or changed
            for word in dict.fromkeys(_WORDS.get(member, member) for member in changed):
                edited.setdefault(word, []).append(cell["category"])
    kept = set(pairs.values())
    for phrase, classes in (
        ("added", [cell["category"] for place, cell in enumerate(new) if place not in pairs]),
        ("removed", [cell["category"] for place, cell in enumerate(old) if place not in kept]),
        ("relabelled", relabelled),
        *((f"with new {word}", classes) for word, classes in edited.items()),
    ):
        if classes:
            yield f"{counted(len(classes), noun)} {phrase} ({_tally(classes)})"


def _tally(names: Iterable[str]) -> str:
    counts = Counter(names).most_common()
    return listed((f"{name} x{n}" if n > 1 else name for name, n in counts), _MOST_NAMED)


def _is_alike(a: Any, b: Any) -> bool:
    """Tell whether two values agree, also where one's column has been widened or is absent."""
    if a in (None, []) or b in (None, []):
        return a in (None, []) and b in (None, [])
    if type(a) is not type(b) and str in (type(a), type(b)):
        return bool(as_type(a, pa.string()) == as_type(b, pa.string()))
    return same(a, b)


def _cell(value: Any) -> str:
    return "nothing" if value is None else shown(value, 40)

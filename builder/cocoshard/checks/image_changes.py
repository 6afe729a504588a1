"""How each image differs between two datasets, in words. No picture is read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Mask
from cocoshard.base.problems import questions_collected
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, same
from cocoshard.dataset.changes import Changes
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import NOT_COMPARED, cell_columns
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import OBJECT_LISTS, as_type, each_object, rows_of, with_columns
from cocoshard.rows.coordinates import Scale
from cocoshard.rows.image_header import has_same_shape
from cocoshard.rows.pairing import Outline, pair_objects
from cocoshard.rows.scaling import scaled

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


def paired_rows(
    old: Dataset, new: Dataset, pairs: Indices, columns: Sequence[str] | None = None
) -> Iterator[tuple[Record, Record, bool]]:
    """Yield both rows of each pair with class names, and whether one's picture is the other shrunk.

    The larger one's objects are then shrunk too, so that the two can be compared.
    """
    for start in range(0, len(pairs), _RUN):
        run = pairs[start : start + _RUN]
        batches = _batch(old, run[:, 0], columns), _batch(new, run[:, 1], columns)
        was, now = (np.array([batch["width"], batch["height"]], np.int64) for batch in batches)
        is_scaled = (
            _have_one_picture(old, new, run) & has_same_shape(was, now) & (was != now).any(0)
        )
        smaller = np.where(is_scaled, np.minimum(was, now), 0)
        sides = (_rows(b, own, smaller) for b, own in zip(batches, (old, new), strict=True))
        yield from zip(*sides, is_scaled.tolist(), strict=True)


def _have_one_picture(old: Dataset, new: Dataset, pairs: Indices) -> Mask:
    hashes = (own.row_index["image_hash"].take(pairs[:, n]) for n, own in enumerate((old, new)))
    return np.asarray(pc.equal(*hashes))


def _batch(dataset: Dataset, positions: Indices, columns: Sequence[str] | None) -> pa.RecordBatch:
    """Read those of these columns that the rows have, or else all but their pictures."""
    features, order = dataset.manifest.features, np.argsort(positions)
    present = [name for name, feature in features.items() if feature != {"_type": "Image"}]
    wanted = [name for name in columns if name.partition(".")[0] in present] if columns else present
    batches = StoredRows.of(dataset).take(positions[order]).batches(wanted)
    return pa.concat_batches(list(batches)).take(np.argsort(order))


def _rows(batch: pa.RecordBatch, dataset: Dataset, sizes: Indices) -> list[Record]:
    """Give rows with class names, and with their objects on pictures of `sizes` where not 0."""
    own, names = np.array([batch["width"], batch["height"]]), dataset.manifest.class_names
    scales = {
        row: Scale(tuple(own[:, row].tolist()), tuple(sizes[:, row].tolist()))
        for row in np.flatnonzero(sizes[0] * (sizes != own).any(0)).tolist()
    }
    columns = [name for name in OBJECT_LISTS if name in batch.schema.names]
    if scales:
        with questions_collected():  # Numbers that may be coordinates are compared as they are.
            lists = {n: scaled(batch[n], scales, [""] * len(batch)).column() for n in columns}
        batch = with_columns(batch, lists)
    rows = list(rows_of(batch))
    for members in (row[name] for row in rows for name in columns):
        members["category"] = [names[label] for label in members["category"]]
        members["bbox"] = _rounded(members["bbox"])
    return rows


def _rounded(value: Any) -> Any:
    """Round away the noise of scaling or of YOLO. The offset keeps 0.125 from going both ways."""
    if type(value) is list:
        return list(map(_rounded, value))
    return round(value + 1e-6, 2) + 0.0 if type(value) is float else value


def _details(old: Dataset, new: Dataset, pairs: Indices) -> Iterator[list[str]]:
    keys = old.indexing().name_columns | new.indexing().name_columns
    with progress("Comparing", len(pairs)) as advance:
        for is_same, rows in zip(
            _have_one_picture(old, new, pairs), paired_rows(old, new, pairs), strict=True
        ):
            details = [*([] if is_same else ["the picture is another"]), *_row_details(*rows, keys)]
            yield details or ["its panoptic mask, or the form of a value, changed"]
            advance(1)


def _row_details(old: Record, new: Record, is_scaled: bool, keys: frozenset[str]) -> Iterator[str]:
    if (old["width"], old["height"]) != (new["width"], new["height"]):
        yield f"{old['width']} x {old['height']} became {new['width']} x {new['height']}"
    for column, noun in (("objects", "object"), ("segments", "segment")):
        sides = [row.get(column, {}) for row in (old, new)]
        if is_scaled:  # A segment's area is counted anew from its shrunk mask.
            sides = [{k: _rounded(v) for k, v in own.items() if k != "area"} for own in sides]
        before, after = (list(each_object(own)) for own in sides)
        yield from _object_details(before, after, noun, is_scaled)
    was, now = (Counter(row.get("captions") or ()) for row in (old, new))
    for verb, captions in (("added", now - was), ("removed", was - now)):
        if captions:
            yield f"{counted(captions.total(), 'caption')} {verb}"
    for name in cell_columns({**old, **new}, keys):
        if not _is_alike(old.get(name), new.get(name)):
            yield f"{name}: {_cell(old.get(name))} became {_cell(new.get(name))}"


def _object_details(
    old: Sequence[Record], new: Sequence[Record], noun: str, is_scaled: bool
) -> Iterator[str]:
    pairs = pair_objects(
        *([Outline(o["category"], o["bbox"]) for o in side] for side in (old, new))
    )
    relabelled, edited = [], dict[str, list[str]]()
    for former, cell in ((old[pairs[place]], new[place]) for place in sorted(pairs)):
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
        ("rescaled", [new[place]["category"] for place in sorted(pairs) if is_scaled]),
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

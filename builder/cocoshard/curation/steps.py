"""A batch through its curations, and the problems that are then left."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.values import id_text
from cocoshard.curation.objects import Curator
from cocoshard.curation.shrinking import shrunk
from cocoshard.schema.arrays import to_values
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.widening import OBJECT_LISTS

_ABOUT_AN_OBJECT = (Code.DOUBTFUL_BOX, Code.DOUBTFUL_MASK, Code.DOUBTFUL_KEYPOINTS)


def curate(
    batch: pa.RecordBatch,
    homes: Sequence[tuple[str | None, str]],
    curators: Sequence[Curator],
    class_names: Sequence[str],
    report: Report,
) -> pa.RecordBatch:
    """The rows were chosen beforehand."""
    targets = [*(curator.class_names for curator in curators[1:]), class_names]
    for curator, names in zip(curators, targets, strict=True):
        batch = curator.edit(batch, homes, names)
        if side := curator.curation.max_side:
            batch = shrunk(batch, side, partial(_report_unshrunk, batch, homes, report))
    return batch


def _report_unshrunk(
    batch: pa.RecordBatch,
    homes: Sequence[tuple[str | None, str]],
    report: Report,
    row: int,
    why: str,
) -> None:
    path = batch["image"].field("path")[row].as_py()
    ids = RowExtra.parse(batch["extra"][row].as_py()).ids or {}
    image_id, (source, split) = (
        id_text(ids.get("image", batch["image_id"][row].as_py())),
        homes[row],
    )
    message = f"image {image_id} could not be shrunk, and is as it was: {why}"
    report(Problem(Code.UNDECODABLE_IMAGE, path, image_id, message, split, image_id, source))


def still_true(problems: Iterable[Problem], curated: pa.RecordBatch) -> Iterator[Problem]:
    """Of the batch's problems, all but those of objects that have been dropped."""
    left: set[tuple[str | None, str]] | None = None
    for problem in problems:
        if problem.code in _ABOUT_AN_OBJECT and left is None:
            left = set(_own_ids(curated))
        if problem.code not in _ABOUT_AN_OBJECT or (problem.image_id, problem.id) in (left or ()):
            yield problem


def _own_ids(batch: pa.RecordBatch) -> Iterator[tuple[str, str]]:
    """Of each object and its image, as their source has them."""
    lists = {n: to_values(batch[n].field("id")) for n in OBJECT_LISTS if n in batch.schema.names}
    images = zip(batch["image_id"].to_pylist(), batch["extra"].to_pylist(), strict=True)
    for row, (image_id, extra) in enumerate(images):
        own = RowExtra.parse(extra).ids or {}
        for name, ids in lists.items():
            for object_id in own.get(name, ids[row]):
                yield id_text(own.get("image", image_id)), id_text(object_id)

"""`cocoshard check`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import xxhash
from typing_extensions import Unpack

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.options import (
    PathLike,
    SourceKeywords,
    SourceOptions,
    StorageOptions,
    takes_options,
    worker_count,
)
from cocoshard.base.problems import Code, Problem, count_by_code, require_none
from cocoshard.base.progress import progress, silenced
from cocoshard.base.text import shown
from cocoshard.base.values import id_text
from cocoshard.files.listing import list_source
from cocoshard.join.source import no_rows_error
from cocoshard.pipeline.prepare import Prepared, prepare
from cocoshard.pipeline.shard_task import Counts
from cocoshard.schema.image_header import decoding_error


@dataclass(frozen=True)
class CheckResult:
    """What `check` found.

    Attributes:
        files: The COCO files and tables that were read.
        rows: The number of rows that each split would have.
        objects: The number of objects in all splits.
        classes: For each split, the number of objects and segments of each class.
        problems: The number of problems with each code.
        details: Every problem. Not in `--json`.

    Example:
        >>> cocoshard.check("my-coco").problems
        {}
    """

    files: tuple[str, ...]
    rows: dict[str, int]
    objects: int
    classes: dict[str, dict[str, int]]
    problems: dict[str, int]
    details: tuple[Problem, ...] = field(repr=False)


@takes_options
def check(
    source: PathLike,
    *,
    decode: bool = False,
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **keywords: Unpack[SourceKeywords],
) -> CheckResult:
    """Find the problems that a build would report, and identical images in two splits.

    Args:
        source: As for `build`.
        decode: Also decode every image, which finds cut-off and damaged ones.
        strict: Raise an error if there is any problem.

    Example:
        >>> for problem in cocoshard.check("my-coco", decode=True).details:
        ...     print(problem.code, problem)
    """
    options = SourceOptions.parse(keywords)
    with silenced(quiet):
        prepared = prepare(list_source(source, options, storage_options))
        joined, problems = prepared.source, list(prepared.problems)
        split_counts = _read_rows(prepared, decode, problems)
    if not split_counts:
        raise no_rows_error(joined.location, problems)
    if strict:
        require_none(problems)
    names = joined.class_names
    return CheckResult(
        files=tuple(entry.path for entry in joined.inputs),
        rows={split: counts.rows for split, counts in split_counts.items()},
        objects=sum(counts.objects for counts in split_counts.values()),
        classes={
            s: {names[i]: t.classes[i] for i in sorted(t.classes)} for s, t in split_counts.items()
        },
        problems=count_by_code(problems),
        details=tuple(problems),
    )


def _read_rows(prepared: Prepared, decode: bool, problems: list[Problem]) -> dict[str, Counts]:
    source = prepared.source
    split_counts: dict[str, Counts] = {}
    first_seen: dict[int, tuple[str, str]] = {}
    with progress("Checking", len(source.rows)) as advance:
        for split, positions in prepared.splits.items():
            file = next(file.path for file in source.files if file.split == split)
            for batch in prepared.batches(split, positions, problems.append, advance):
                split_counts.setdefault(split, Counts()).add(batch)
                for code, image_id, message in _image_faults(batch, split, decode, first_seen):
                    problems.append(Problem(code, file, image_id, message, split, image_id))
    return split_counts


def _image_faults(
    batch: pa.RecordBatch, split: str, decode: bool, first_seen: dict[int, tuple[str, str]]
) -> Iterator[tuple[Code, str, str]]:
    ids = list(map(id_text, batch.column("image_id").to_pylist()))
    image_files = batch.column("image").to_pylist()
    for image_id, image_file in zip(ids, image_files, strict=True):
        content = xxhash.xxh3_128_intdigest(image_file["bytes"])
        other_split, other = first_seen.setdefault(content, (split, image_file["path"]))
        if other_split != split:
            message = f"{shown(image_file['path'])} is identical to {shown(other)} of {other_split}"
            yield Code.IMAGE_IN_TWO_SPLITS, image_id, message
    if decode:
        masks = batch["panoptic_mask"].to_pylist() if "segments" in batch.schema.names else []
        pairs = (*zip(ids, image_files, strict=True), *zip(ids, masks, strict=False))
        files = [(image_id, file) for image_id, file in pairs if file]
        errors = map_ahead(lambda pair: decoding_error(pair[1]["bytes"]), files, worker_count(None))
        for (image_id, file), error in zip(files, errors, strict=True):
            if error:
                message = f"{shown(file['path'])} does not decode: {error}"
                yield Code.UNDECODABLE_IMAGE, image_id, message

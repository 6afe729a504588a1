"""`cocoshard check`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import xxhash

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.options import (
    Exif,
    PathLike,
    SourceOptions,
    SplitOptions,
    SplitPaths,
    StorageOptions,
    worker_count,
)
from cocoshard.base.problems import Code, Problem, count_by_code, require_none
from cocoshard.base.progress import progress, silenced
from cocoshard.base.text import shown
from cocoshard.base.values import id_text
from cocoshard.coco.picture import decoding_error
from cocoshard.join.batches import conversions, to_batches
from cocoshard.join.source import Source, no_rows_error, read_source
from cocoshard.join.splits import divide
from cocoshard.shards.tally import Tally
from cocoshard.source.listing import list_source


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


def check(
    source: PathLike,
    *,
    decode: bool = False,
    annotations: SplitPaths = None,
    images: SplitPaths = None,
    metadata: PathLike | None = None,
    metadata_key: str | None = None,
    only_listed: bool = False,
    exif: Exif = "auto",
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> CheckResult:
    """Find the problems that a build would report, and identical images in two splits.

    Args:
        source: As for `build`, like the options not named here.
        decode: Also decode every picture, which finds cut-off and damaged ones.
        strict: Raise an error if there is any problem.

    Example:
        >>> for problem in cocoshard.check("export.zip", decode=True).details:
        ...     print(problem.code, problem)
    """
    options = SourceOptions.parse(annotations, images, metadata, metadata_key, only_listed, exif)
    with silenced(quiet):
        joined = read_source(list_source(source, options, storage_options))
        problems = list(joined.problems)
        tallies = _read_rows(joined, exif, decode, problems)
    if not tallies:
        raise no_rows_error(joined.location, problems)
    if strict:
        require_none(problems)
    names = joined.class_names
    return CheckResult(
        files=tuple(entry.path for entry in joined.inputs),
        rows={split: tally.rows for split, tally in tallies.items()},
        objects=sum(tally.objects for tally in tallies.values()),
        classes={
            s: {names[i]: t.classes[i] for i in sorted(t.classes)} for s, t in tallies.items()
        },
        problems=count_by_code(problems),
        details=tuple(problems),
    )


def _read_rows(
    source: Source, exif: Exif, decode: bool, problems: list[Problem]
) -> dict[str, Tally]:
    splits = divide(source, SplitOptions(), {}, problems.append).rows
    how = conversions(source, splits, source.class_names, exif)
    tallies: dict[str, Tally] = {}
    first_seen: dict[int, tuple[str, str]] = {}
    with progress("Checking", len(source.rows)) as advance:
        for split, positions in splits.items():
            file = next(file.path for file in source.files if file.split == split)
            for batch in to_batches(
                source.rows.take(positions), how[split], problems.append, advance
            ):
                tallies.setdefault(split, Tally()).add(batch)
                for code, image_id, message in _picture_faults(batch, split, decode, first_seen):
                    problems.append(Problem(code, file, image_id, message, split, image_id))
    return tallies


def _picture_faults(
    batch: pa.RecordBatch, split: str, decode: bool, first_seen: dict[int, tuple[str, str]]
) -> Iterator[tuple[Code, str, str]]:
    ids = list(map(id_text, batch.column("image_id").to_pylist()))
    pictures = batch.column("image").to_pylist()
    for image_id, picture in zip(ids, pictures, strict=True):
        content = xxhash.xxh3_128_intdigest(picture["bytes"])
        other_split, other = first_seen.setdefault(content, (split, picture["path"]))
        if other_split != split:
            message = f"{shown(picture['path'])} is identical to {shown(other)} of {other_split}"
            yield Code.IMAGE_IN_TWO_SPLITS, image_id, message
    if decode:
        masks = (
            batch.column("panoptic_mask").to_pylist() if "segments" in batch.schema.names else []
        )
        files = [
            (i, f)
            for i, f in (*zip(ids, pictures, strict=True), *zip(ids, masks, strict=False))
            if f
        ]
        errors = map_ahead(lambda pair: decoding_error(pair[1]["bytes"]), files, worker_count(None))
        for (image_id, file), error in zip(files, errors, strict=True):
            if error:
                yield (
                    Code.UNDECODABLE_IMAGE,
                    image_id,
                    f"{shown(file['path'])} does not decode: {error}",
                )

"""`cocoshard info`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.joins import tally
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import silenced
from cocoshard.base.text import flag
from cocoshard.dataset import paths
from cocoshard.dataset.features import flat_features, type_name
from cocoshard.dataset.opening import Dataset, open_dataset
from cocoshard.dataset.sources import covered_rows
from cocoshard.rules.lasting import Rules
from cocoshard.sources.origin import UNNAMED
from cocoshard.storage.locations import is_hub_url


@dataclass(frozen=True)
class InfoResult:
    """What a dataset holds.

    Attributes:
        dataset: Where it is.
        version: The number of this version.
        rows: The number of rows in each split.
        objects: The number of objects in all splits.
        classes: For each class, in the order of their indices, its objects and segments by split.
        columns: Each column's type.
        sources: For each source, its `name` and `format`, the `rows` that it owns, its images that
            another has `covered`, its annotation `files` and its `options`. A table owns no row.
        rules: For each rule, its `number` and what it says, as `text`.
        versions: For this one and each that is kept, newest first: its `version`, its `rows`, the
            `summary` of what it did, its `time` in UTC, and its `tags`.
        size: Bytes in the data files, in every format.
        keep: How many earlier versions are kept, beside those with a tag; None for all.
        kept_size: Bytes in the files that only those have.

    Example:
        >>> cocoshard.info("out").rows
        {'train': 24, 'validation': 8, 'test': 8}
    """

    dataset: str
    version: int
    rows: dict[str, int]
    objects: int
    classes: dict[str, dict[str, int]]
    columns: dict[str, str]
    sources: tuple[dict[str, Any], ...]
    rules: tuple[dict[str, Any], ...]
    versions: tuple[dict[str, Any], ...]
    size: int
    keep: int | None
    kept_size: int


def info(
    dataset: PathLike, *, storage_options: StorageOptions = None, quiet: bool = False
) -> InfoResult:
    """Describe a dataset: its splits, classes, columns, sources and versions.

    Args:
        dataset: A folder, an fsspec URL or a dataset on the Hub, or one of them with `@N`.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> list(cocoshard.info("out").columns)[:3]
        ['image_id', 'file_name', 'image']
    """
    with silenced(quiet):
        opened = open_dataset(dataset, storage_options)
    if is_hub_url(opened.store.url):
        from cocoshard.hub_history import with_tags  # The Hub's client is slow to import.

        opened = with_tags(opened)
    manifest, store = opened.manifest, opened.store
    counts, kept = manifest.class_counts(), store.sizes(paths.PRIVATE)
    return InfoResult(
        dataset=store.url,
        version=manifest.generation,
        rows=manifest.rows(),
        objects=sum(shard.objects for shard in manifest.shards),
        classes={
            name: {split: own[name] for split, own in counts.items() if name in own}
            for name in manifest.class_names
        },
        columns={name: type_name(f) for name, f in flat_features(manifest.features).items()},
        sources=tuple(_sources(opened)),
        rules=tuple({"number": r.number, "text": str(r)} for r in Rules.of(opened).items),
        versions=tuple(_versions(opened)),
        size=manifest.data_size(),
        keep=manifest.keep,
        kept_size=sum(size for path, size in kept.items() if path.startswith(paths.KEPT)),
    )


def _sources(dataset: Dataset) -> Iterator[dict[str, Any]]:
    manifest = dataset.manifest
    owned = Counter[str | None]({None: sum(manifest.rows().values())})
    if manifest.sources:
        owned = tally(dataset.row_index["source_name"])
    covered = covered_rows(dataset)
    for name, origin in manifest.origins.items():
        stored = next((s.options for s in manifest.sources if s.name == name), None) or {}
        keys = (key for key in ("on_overlap", "to_split") if key in stored)
        own = (flag(f"--{key.replace('_', '-')}", stored[key]) for key in keys)
        labels_only = ["--labels-only"] if stored.get("labels_only") else []
        yield {
            "name": name or origin.name or UNNAMED,
            "format": origin.format,
            "rows": owned[name],
            "covered": covered[name or ""],
            "files": [file.path for file in origin.files],
            "options": [*(text for _, text in origin.flags()), *own, *labels_only],
        }


def _versions(dataset: Dataset) -> Iterator[dict[str, Any]]:
    manifest = dataset.manifest
    for version in (manifest.as_version(), *manifest.versions):
        with suppress(DatasetError, MissingFileError):  # Format 2 lists no more than the numbers.
            own = version if version.rows else dataset.at(version.number).manifest.as_version()
            tags = [name for name, number in manifest.tags.items() if number == own.number]
            about = {"rows": own.rows, "summary": own.summary, "time": own.time, "tags": tags}
            yield {"version": own.number, **about}

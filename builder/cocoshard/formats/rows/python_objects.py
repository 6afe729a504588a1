"""A `Dataset`, a `DatasetDict` or their iterable kin, as parts."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from cocoshard.base.errors import UsageError
from cocoshard.base.problems import Note
from cocoshard.formats.rows.finding import own_split
from cocoshard.formats.rows.parts import UNTYPED_ROWS, Part, rich_leaves, typed

_REMEDIES = {
    "DataFrame": " Make it one with `datasets.Dataset.from_pandas`, or write it as Parquet.",
    "Table": " Make it one with `datasets.Dataset(table)`.",
    "list": " Rows become one with `datasets.Dataset.from_list`, and `add` takes several sources.",
    "dict": " Columns become one with `datasets.Dataset.from_dict`.",
}


def by_split(source: object) -> dict[str | None, Any]:
    # Whoever has a dataset has imported the library.
    library = sys.modules.get("datasets")
    kinds = (library.Dataset, library.IterableDataset) if library else ()
    if isinstance(source, kinds):
        return {own_split(getattr(source, "split", None)): source}
    if (
        isinstance(source, Mapping)
        and source
        and all(isinstance(v, kinds) for v in source.values())
    ):
        return {str(split): dataset for split, dataset in source.items()}
    name = type(source).__name__
    what = "None" if source is None else f"of the type {name}"
    what = f"an empty {name}" if isinstance(source, Mapping) and not source else what
    raise UsageError(
        f"The source is {what}. Give a path or URL, or a Dataset, DatasetDict, IterableDataset or "
        f"IterableDatasetDict.{_REMEDIES.get(name, '')}"
    )


def parts_of(splits: Mapping[str | None, Any], note: Note) -> list[Part]:
    parts = []
    for split, dataset in splits.items():
        name = f"the {type(dataset).__name__}" + (f" {split!r}" if split else "")
        if getattr(dataset, "format", {}).get("type") == "custom":
            note("A dataset's transform is not applied. Use `map` for changes that are to be kept.")
        if dataset.features is None:
            note(
                f"An {type(dataset).__name__} forgets its features in `map`, class names "
                "included, unless that is given `features=`."
            )
            parts.append(Part(name, split, partial(_untyped_batches, dataset, name)))
        else:
            leaves = rich_leaves(dataset.features.to_dict())
            parts.append(Part(name, split, partial(_batches, dataset), leaves))
    return parts


def files_behind(splits: Mapping[str | None, Any]) -> list[str]:
    """Some that the rows were loaded from, as far as `datasets` remembers."""
    paths = []
    for dataset in splits.values():
        paths += list(dataset.info.download_checksums or ())[:1]
        paths += [file["filename"] for file in getattr(dataset, "cache_files", [])[:1]]
    return paths


def _batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    """As Arrow, so that no image is decoded, whatever format the dataset was given."""
    for table in dataset.with_format("arrow").iter(UNTYPED_ROWS):
        # The dataset's features are newer than any that its table carries.
        yield from table.replace_schema_metadata().combine_chunks().to_batches()


def _untyped_batches(dataset: Any, name: str) -> Iterator[pa.RecordBatch]:
    from PIL import Image

    encode = sys.modules["datasets"].Image().encode_example

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Image.Image):
            return encode(value)
        return value.tolist() if hasattr(value, "tolist") else value

    return typed(map(plain, dataset.with_format(None)), name)

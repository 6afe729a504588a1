"""`cocoshard repair`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import silenced
from cocoshard.commands.schema import describe
from cocoshard.foreign.diagnosis import Cure
from cocoshard.foreign.features import Struct, leaves, place_name
from cocoshard.foreign.parquet_files import ParquetFiles, find_parquet, no_parquet_error
from cocoshard.foreign.planning import outdated_descriptions, plan_cures, require_unmanaged
from cocoshard.foreign.rewriting import rewrite_in_place, rewrite_into
from cocoshard.storage.local import LocalStore
from cocoshard.storage.places import open_store
from cocoshard.storage.store import Store


@dataclass(frozen=True)
class RepairResult:
    """What `repair` did.

    Attributes:
        output: Where the repaired Parquet is.
        files_written: Files that this call wrote.
        files_unchanged: Files that were as they should be already.
        image_columns: The columns that now load as images; nested ones with dots.
        label_columns: The columns that now load with class names.
        warnings: What could not be restored, and why.

    Example:
        >>> cocoshard.repair("filtered").image_columns
        ('image',)
    """

    output: str
    files_written: int
    files_unchanged: int
    image_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    warnings: tuple[str, ...]


def repair(
    path: PathLike,
    *,
    output: PathLike | None = None,
    like: PathLike | None = None,
    image_column: str | Sequence[str] | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> RepairResult:
    """Give Parquet files back the images and class names that another writer dropped.

    The features come from `like`, else from a card or `dataset_infos.json` beside the files, else
    from recognising images by their bytes. No value changes, and a second call does nothing.

    Args:
        path: A Parquet file, or a folder with some at any depth; local or an fsspec URL.
        output: A folder for the repaired files. Without it, each file is replaced atomically.
        like: A dataset or a Parquet file that still has the features.
        image_column: One or more columns of bare bytes to load as images.
        storage_options: Passed to fsspec, for all three locations.
        quiet: Show no progress bars.

    Example:
        >>> cocoshard.repair("s3://bucket/filtered", like="s3://bucket/coco")
    """
    named = [image_column] if isinstance(image_column, str) else list(image_column or ())
    warnings: list[str] = []
    with silenced(quiet):
        files = find_parquet(path, storage_options)
        target = None if output is None else open_store(output, storage_options)
        files = _apart_from(files, target) if target else files
        if not files.data:
            raise no_parquet_error(files.location)
        given = [] if like is None else describe(like, storage_options)
        cures = plan_cures(files, given, named, storage_options, warnings.append)
        if target:
            written = rewrite_into(files, cures, target)
        else:
            require_unmanaged(files, cures, storage_options)
            written = rewrite_in_place(files, cures, warnings.append)
            warnings += outdated_descriptions(cures)
    return RepairResult(
        output=target.url if target else files.location,
        files_written=written,
        files_unchanged=len(cures) - written,
        image_columns=_columns(cures, "Image"),
        label_columns=_columns(cures, "ClassLabel"),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _apart_from(files: ParquetFiles, output: Store) -> ParquetFiles:
    """The input without the output folder, which may lie inside it."""
    inner, outer = (
        os.path.join(os.path.realpath(s.url) if isinstance(s, LocalStore) else s.url, "")
        for s in (output, files.store)
    )
    if inner == outer:
        raise UsageError("--output is the input's own folder. Leave it out to repair in place.")
    if not inner.startswith(outer):
        return files
    return replace(
        files, data={p: s for p, s in files.data.items() if not (outer + p).startswith(inner)}
    )


def _columns(cures: Sequence[Cure], kind: str) -> tuple[str, ...]:
    found = (item for cure in cures for item in leaves(Struct(cure.features)))
    return tuple(dict.fromkeys(place_name(place) for place, leaf in found if leaf.name == kind))

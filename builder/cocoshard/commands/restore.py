"""`cocoshard restore`."""

from dataclasses import dataclass

from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.dataset.opening import named_revision, writable_location
from cocoshard.writing.change import Change, apply
from cocoshard.writing.output import Settings


@dataclass(frozen=True)
class RestoreResult:
    """What `restore` did.

    Attributes:
        output: Where the dataset is.
        restored: The number of the version that came back.
        version: The number of the new version, which equals it.
        rows: The number of rows in each split.
        changes: With the names and the summary after it, as in `BuildResult`.
        notes: Advice, which fails nothing.

    Example:
        >>> built = cocoshard.build("my-coco", "undone")
        >>> shrunk = cocoshard.build("undone", "undone", max_side=64)
        >>> cocoshard.restore("undone").summary
        'no images added, 40 changed, none removed; 1 rule lifted: --max-side 64'
    """

    output: str
    restored: int
    version: int
    rows: dict[str, int]
    changes: dict[str, int]
    objects_added: int
    objects_removed: int
    classes_added: tuple[str, ...]
    classes_removed: tuple[str, ...]
    columns_added: tuple[str, ...]
    columns_removed: tuple[str, ...]
    summary: str
    notes: tuple[str, ...] = ()


def restore(
    dataset: PathLike,
    *,
    version: int | str | None = None,
    allow_loss: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> RestoreResult:
    """Make a new version of a dataset from an earlier one. This too can be undone.

    Args:
        dataset: A folder, an fsspec URL, or `hf://datasets/ORG/NAME`.
        version: A number or a tag that `info` lists. By default it is the one before the last
            change, which a tag or another format is not.
        allow_loss: Of a damaged version, bring back the rows that are whole.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> built = cocoshard.build("my-coco", "mended")
        >>> curated = cocoshard.build("mended", "mended", classes=["star"])
        >>> cocoshard.restore("mended", version=1).version
        3
    """
    place, revision = named_revision(dataset, version, storage_options)
    location = writable_location(place, storage_options)
    change = Change(restores=True, version=revision)
    outcome = apply(change, location, storage_options, Settings(allow_loss=allow_loss, quiet=quiet))
    manifest, fields = outcome.manifest, outcome.changes.fields()
    return RestoreResult(
        outcome.url,
        outcome.restored,
        manifest.generation,
        manifest.rows(),
        **fields,
        notes=outcome.notes,
    )

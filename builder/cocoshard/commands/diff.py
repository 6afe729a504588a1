"""`cocoshard diff`."""

from dataclasses import dataclass, field
from typing import Any

from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import silenced
from cocoshard.checks.image_changes import changed_images
from cocoshard.dataset.changes import differences
from cocoshard.dataset.opening import Dataset, open_dataset
from cocoshard.storage.locations import is_hub_url


@dataclass(frozen=True)
class DiffResult:
    """How two datasets, or two versions of one, differ.

    Attributes:
        old: The one compared from, with its version; `new` is alike.
        changes: With the names and the summary after it, as in `BuildResult`.
        images: For each image that differs: its `change`, `split`, `image_id`, `file_name` and
            `source_name`, and `details` in words. One that changed and moved is listed twice.

    Example:
        >>> cocoshard.diff("out", "out").changes
        {'added': 0, 'removed': 0, 'changed': 0, 'moved': 0}
    """

    old: str
    new: str
    changes: dict[str, int]
    objects_added: int
    objects_removed: int
    classes_added: tuple[str, ...]
    classes_removed: tuple[str, ...]
    columns_added: tuple[str, ...]
    columns_removed: tuple[str, ...]
    summary: str
    images: tuple[dict[str, Any], ...] = field(repr=False)


def diff(
    old: PathLike,
    new: PathLike | None = None,
    *,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> DiffResult:
    """Find the images that were added, removed, changed or moved. An image is known by its bytes.

    Args:
        old: A folder, an fsspec URL or a dataset on the Hub, or one of them with `@N`.
        new: Another. Without it, `old` is compared with the version before it.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> for image in cocoshard.diff("out", "out").images:
        ...     print(image["change"], image["file_name"], image["details"])
    """
    return abridged_diff(None, old, new, storage_options, quiet)


def abridged_diff(
    most: int | None,
    old: PathLike,
    new: PathLike | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> DiffResult:
    """`diff`, which describes only the first so many images with each kind of change."""
    with silenced(quiet):
        after = open_dataset(old if new is None else new, storage_options)
        before = after.at(None) if new is None else open_dataset(old, storage_options)
        changes = differences(before, after)
        images = tuple(changed_images(before, after, changes, most))
    return DiffResult(_name(before), _name(after), **changes.fields(), images=images)


def _name(dataset: Dataset) -> str:
    url = dataset.store.url
    return f"{url.partition('@')[0] if is_hub_url(url) else url}@{dataset.manifest.generation}"

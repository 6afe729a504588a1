"""`cocoshard preview`."""

import os
from dataclasses import dataclass, field, replace

from typing_extensions import Unpack

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import (
    AnySource,
    PathLike,
    ReadKeywords,
    SourceOptions,
    StorageOptions,
    takes_options,
)
from cocoshard.base.problems import Problem, count_by_code, questions_collected, require_none
from cocoshard.base.progress import silenced
from cocoshard.base.text import flag, listed, shown
from cocoshard.base.values import Record
from cocoshard.base.workers import workers
from cocoshard.checks.image_changes import changed_images
from cocoshard.checks.renames import with_new_names
from cocoshard.dataset.changes import Changes, differences
from cocoshard.dataset.opening import Dataset, revision_of
from cocoshard.gallery.contents import Contents, DatasetContents, SourceContents
from cocoshard.gallery.page import MOST_PICTURES, SIGNATURE, draw, render
from cocoshard.gallery.since import ChangedContents
from cocoshard.rules.prepare import prepare
from cocoshard.sources.opening import open_source
from cocoshard.sources.source import ListedSource
from cocoshard.storage.locations import is_hub_url, open_parent
from cocoshard.storage.store import Store


@dataclass(frozen=True)
class PreviewResult:
    """What `preview` wrote.

    Attributes:
        page: Where the page is.
        size: Its size in bytes.
        pictures: How many pictures it shows.
        rows: The number of rows in each split, shown or not. With `since`, of those that were
            added or changed.
        problems: The number of problems with each code.
        details: Every problem. Not in `--json`.
        notes: Advice, which fails nothing.
        changes: With `since`, how many images were `added`, `removed`, `changed` and `moved`.
        summary: With `since`, that in words.

    Example:
        >>> cocoshard.preview("my-coco", "preview.html").pictures
        40
    """

    page: str
    size: int
    pictures: int
    rows: dict[str, int]
    problems: dict[str, int]
    details: tuple[Problem, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    changes: dict[str, int] | None = None
    summary: str | None = None


@takes_options
def preview(
    path: AnySource,
    page: PathLike,
    *,
    limit: int = 120,
    since: int | str | None = None,
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **keywords: Unpack[ReadKeywords],
) -> PreviewResult:
    """Write one HTML page of annotated pictures, charts and problems, that needs no network.

    Args:
        path: A COCO source or a built dataset: local, an fsspec URL, or a name on the Hub.
        page: The `.html` file to write. Only an earlier preview is replaced.
        limit: The most pictures to show, up to 2,000.
        since: A version's number or tag. Only the images that were added or changed after it are
            shown, with their earlier boxes beside the new ones.
        strict: Check every row, and write no page if there is a problem.
        storage_options: Passed to fsspec, for the data and the page.
        quiet: Show no progress bars.

    Example:
        >>> result = cocoshard.preview("s3://bucket/coco", "preview.html")
    """
    if not 1 <= limit <= MOST_PICTURES:
        raise UsageError(f"limit must be from 1 to {MOST_PICTURES:,}; got {limit}.")
    options = SourceOptions.parse(keywords)
    store, name = _destination(page, storage_options)
    with silenced(quiet), workers(), questions_collected() as questions:
        listing = open_source(path, options, storage_options)
        dataset, notes, news = listing.dataset, tuple[str, ...](), None
        if dataset and (subclass := dataset.manifest.origin.subclass) and subclass.changed_columns:
            changed = listed(subclass.changed_columns)
            raise subclass.refusal(os.fspath(path), f"which changed {changed}. Preview its source.")
        contents: Contents
        if since is not None:
            contents, news = _since(listing, revision_of(since), limit)
        elif dataset and not options.curation:
            contents = DatasetContents(dataset, limit)
            notes = tuple(f"From its last build: {note}" for note in dataset.manifest.origin.notes)
        else:
            prepared = prepare(listing.read())
            notes = (*listing.notes, *prepared.notes)
            contents = SourceContents(prepared, limit, strict, questions)
        pictures = draw(contents)
    problems = tuple(contents.problems)
    if strict:
        require_none(problems)
    text = render(contents, pictures, bool(dataset), news)
    store.write(name, text)
    return PreviewResult(
        page=store.locate(name),
        size=len(text),
        pictures=len(pictures),
        rows=dict(contents.rows),
        problems=count_by_code(problems),
        details=problems,
        notes=notes,
        changes=news["changes"] if news else None,
        summary=news["summary"] if news else None,
    )


def _since(listing: ListedSource, since: int | str, limit: int) -> tuple[Contents, Record]:
    """Return the images that were added or changed after a version, and what the page says."""
    new, curation = listing.dataset, listing.options.curation
    if new is None:
        raise UsageError(
            f"--since is for a dataset, and {listing.location} is a source, which has no versions. "
            "`cocoshard add` it to a dataset, and preview that."
        )
    if any(step.edits_rows or step.scrub for step in curation):
        raise UsageError(
            "--since shows the rows as they are. Of the curation options, give it only --where "
            "and --drop-empty."
        )
    old, renames = with_new_names(_version(new, since), new)
    changes = differences(old, new)
    if renames:
        pairs = (f"{shown(name)} to {shown(heir)}" for name, heir in renames.items())
        remark = f"renamed {listed(pairs)}, which counts as no change"
        changes = replace(changes, rows_differ=False, remarks=(remark,))
    details = _details(old, new, changes)
    if curation:
        source = listing.read()
        keys, wanted = list(source.images.keys()), set(prepare(source).source.images.keys())
        details = {row: own for row, own in details.items() if keys[row] in wanted}
    number = old.manifest.generation
    name = f"version {number}" if since == number else f"{since} (version {number})"
    news = {
        "name": name,
        "option": flag("--since", str(since)),
        "changes": changes.counts(),
        "summary": f"Since {name}: {changes.summary()}",
    }
    return ChangedContents(old, new, changes, details, curation, limit), news


def _version(dataset: Dataset, revision: int | str) -> Dataset:
    if isinstance(revision, str) and is_hub_url(dataset.store.url):
        from cocoshard.hub_history import with_tags  # The Hub's client is slow to import.

        dataset = with_tags(dataset)
    return dataset.at(revision)


def _details(old: Dataset, new: Dataset, changes: Changes) -> dict[int, list[str]]:
    """Return the position of each added or changed row, with what `diff` says of it."""
    details: dict[int, list[str]] = {row: [] for row in changes.added.tolist()}
    rows = [*changes.changed[:, 1].tolist(), *changes.moved[:, 1].tolist()]
    # Those two kinds come first, and an image that has only moved has nothing to look at.
    for row, image in zip(rows, changed_images(old, new, changes, None), strict=False):
        if image["change"] == "changed" or row in details:
            details[row] = [*details.get(row, ()), *image["details"]]
    return details


def _destination(page: PathLike, storage_options: StorageOptions) -> tuple[Store, str]:
    if not os.fspath(page).lower().endswith((".html", ".htm")):
        raise UsageError(f"The page's name must end in .html, such as preview.html; got {page}.")
    store, name = open_parent(page, storage_options)
    stat = store.stat(name)
    if stat and stat.size and SIGNATURE not in store.read(name, 0, min(stat.size, 1000)):
        raise DatasetError(
            f"{store.locate(name)} exists and is not a preview. Choose another name, or delete it."
        )
    return store, name

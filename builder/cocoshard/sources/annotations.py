"""A source's annotation files as COCO records, whichever format they are in."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress

from cocoshard.base.errors import NoRowsError, SourceError, UsageError
from cocoshard.base.problems import Note, Report, ignore_problem
from cocoshard.base.progress import progress
from cocoshard.base.text import listed
from cocoshard.rows.columns import RowSchema
from cocoshard.sources.coco.layout import (
    AnnotationFile,
    NotCocoError,
    assign_files,
    find_coco_files,
    may_be_coco,
)
from cocoshard.sources.coco.survey import Document, RecordFile, Types
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.unread import explain_layout


def read_annotations(
    listing: Listing,
    note: Note,
    report: Report = ignore_problem,
    used: list[Collection[str]] | None = None,
) -> tuple[list[AnnotationFile], RowSchema]:
    """A source's annotation files, surveyed, and the schema that fits them all.

    `used` gains the paths of the files that a format other than COCO has read.
    """
    types, documents = Types(), []
    try:
        for file in _record_files(listing, report, note, [] if used is None else used):
            with progress(posixpath.basename(file.text.name), file.text.size, "B") as advance:
                documents.append(Document(file, types, advance))
    except (NotCocoError, NoRowsError) as error:
        if listing.annotations or not (layout := explain_layout(listing)):
            raise
        raise type(error)(layout if type(error) is NotCocoError else f"{layout} {error}") from None
    if repeated := [path for path, n in Counter(d.path for d in documents).items() if n > 1]:
        raise SourceError(f"--annotations names {listed(repeated)} twice. Name each file once.")
    return assign_files(listing, documents, note), types.schema()


def _record_files(
    listing: Listing, report: Report, note: Note, used: list[Collection[str]]
) -> Iterable[RecordFile]:
    name: str | None = listing.options.source_format
    if name in (None, "dataset"):
        # COCO files win over other formats, unless `export` wrote them inside the source.
        with suppress(NotCocoError):
            notes: list[str] = []
            found = list(find_coco_files(listing, notes.append)) if may_be_coco(listing) else []
            exports = () if listing.annotations else listing.tree.exports
            if not all(file.text.name.startswith(exports) for file in found):
                for text in notes:
                    note(text)
                return found
    # Only a source that is not COCO needs the other formats' readers.
    from cocoshard.sources.registry import READERS, label_format

    name = label_format(listing) if name in (None, "dataset") else name
    if name is None or name == "coco":  # If there is nothing, this says what it looked for.
        return find_coco_files(listing, note)
    if listing.options.bbox_format:
        raise UsageError(f"--bbox-format does not apply to {name}. Leave it out.")
    reader = READERS[name](listing, report, note)
    files = reader.read()
    used += reader.used
    return files

"""Which rows of the table become rows of the output."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cocoshard.base.collector import collector_paused
from cocoshard.base.errors import SourceChangedError, SourceError
from cocoshard.base.options import PathLike, SourceOptions, SplitPath, StorageOptions
from cocoshard.base.problems import Code, Problem
from cocoshard.base.text import as_unicode, listed, shown
from cocoshard.base.values import is_int_text
from cocoshard.coco.picture import read_header
from cocoshard.coco.survey import Document, Survey
from cocoshard.join.images import gather_images
from cocoshard.join.source import find_files
from cocoshard.join.table_rows import images_of_rows
from cocoshard.join.texts import Texts
from cocoshard.source.listing import Listing, list_source
from cocoshard.source.table import Table, read_table
from cocoshard.source.tree import Entry, read_entries

TABLE, ANNOTATIONS, PICTURES = "metadata.csv", "world_annotations.json", "world_images"
PLACE_COLUMNS = ("country", "state", "zone", "region")


class Row(NamedTuple):
    # Positions in the table, and in the JSON's `images`.
    record: int
    image: int
    picture: Entry


@dataclass
class Selection:
    table: Table
    # The table's `PLACE_COLUMNS`.
    places: dict[str, list[str | None]]
    document: Document
    inputs: tuple[Entry, ...]
    # Keeps the copy of a remote JSON file alive.
    texts: Texts
    strict: bool
    rows: list[Row] = field(default_factory=list)
    not_in_coco: list[Problem] = field(default_factory=list)
    missing_file: list[Problem] = field(default_factory=list)
    doubts: list[Problem] = field(default_factory=list)

    def skip(self, record: int, code: Code, fault: str) -> None:
        key = as_unicode(self.table.keys[record])
        problem = Problem(
            code, TABLE, key, f"line {self.table.lines[record]}: {shown(key)} {fault}"
        )
        if self.strict:
            raise SourceError(
                f"{problem}. Nothing was written. Mend it, or go on without --strict_filenames."
            )
        is_unlisted = code is Code.METADATA_UNMATCHED_ROW
        (self.not_in_coco if is_unlisted else self.missing_file).append(problem)

    def with_pictures(self) -> Iterator[tuple[Row, bytes]]:
        """Fails at its end if the source has changed, or has given no row."""
        kept = 0
        contents = read_entries([row.picture for row in self.rows])
        for row, data in zip(self.rows, contents, strict=True):
            if read_header(data):
                kept += 1
                yield row, data
            else:
                self.skip(row.record, Code.UNREADABLE_IMAGE, "is a file, but not an image")
        for entry in self.inputs:
            if not entry.volume.is_unchanged(entry):
                raise SourceChangedError.about(entry.location)
        if not kept:
            skipped = [*self.not_in_coco, *self.missing_file]
            reason = f"all were skipped, such as {skipped[0]}" if skipped else f"{TABLE} has none"
            raise SourceError(f"There are no rows to write: {reason}. Check the source.")


@collector_paused()
def select_rows(root: PathLike, strict: bool, storage_options: StorageOptions) -> Selection:
    listing, texts = _list(root, storage_options), Texts()
    inputs = listing.tree.files[TABLE], listing.tree.files[ANNOTATIONS]
    table = _read_table(inputs[0])
    places = {name: _place_column(table, name) for name in PLACE_COLUMNS}
    (file,) = find_files(listing, texts, Survey())
    problems: list[Problem] = []
    images = gather_images(listing, [file], problems.append)
    selection = Selection(table, places, file.document, inputs, texts, strict)
    selection.doubts = [p for p in problems if p.code == Code.REPEATED_FILE_NAME]
    causes = {problem.image_id: Code(problem.code) for problem in reversed(problems)}
    for record, fits in enumerate(images_of_rows(table, images, range(len(images.ids)))):
        if not fits:
            selection.skip(record, Code.METADATA_UNMATCHED_ROW, f"is not in {ANNOTATIONS}")
            continue
        image = fits[-1]  # As in the script, the last of several records with one name counts.
        if (picture := images.pictures[image]) is None:
            selection.skip(record, causes[images.ids[image]], f"has no usable file in {PICTURES}")
        elif is_int_text(images.ids[image]):
            selection.rows.append(Row(record, image, picture))
        else:
            raise SourceError(
                f"{ANNOTATIONS}: the image {shown(images.names[image])} has the id "
                f"{shown(images.ids[image])}, and this format needs a 64-bit integer. Renumber "
                "the images, or use cocoshard build, which takes any id."
            )
    return selection


def _list(root: PathLike, storage_options: StorageOptions) -> Listing:
    listing = list_source(root, SourceOptions(), storage_options)
    lacking = [name for name in (TABLE, ANNOTATIONS) if name not in listing.tree.files]
    lacking += [] if listing.tree.has_folder(PICTURES) else [f"file in {PICTURES}/"]
    if lacking:
        raise SourceError(
            f"{listing.location} has no {' and no '.join(lacking)}. Check --src_root, or use "
            "cocoshard build, which reads other layouts."
        )
    listing.annotations = [SplitPath(None, ANNOTATIONS)]
    listing.images = [SplitPath(None, PICTURES)]
    return listing


def _read_table(entry: Entry) -> Table:
    try:
        return read_table(b"".join(entry.volume.blocks(entry)), TABLE, "filename")
    except SourceError as error:
        # This command has no such option.
        remedy = str(error).replace("with --metadata-key", "'filename'")
        raise type(error)(remedy) from None


def _place_column(table: Table, name: str) -> list[str | None]:
    header = name if name in table.columns else {h.lower(): h for h in table.columns}.get(name)
    if header:
        return table.text(header)
    if name == "region":
        return [""] * len(table.keys)
    raise SourceError(
        f"{TABLE} has no column named {name!r}. Its columns are "
        f"{listed(map(shown, table.columns), 20)}. Add it; its cells may be blank."
    )

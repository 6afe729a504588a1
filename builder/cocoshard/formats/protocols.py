"""What a format's reader and writer must do. `registry.py` lists them."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from cocoshard.base.problems import Note, Report
from cocoshard.base.values import Record
from cocoshard.files.listing import Listing
from cocoshard.formats.coco.json_text import JsonText

Image_contra = TypeVar("Image_contra", contravariant=True)


class CocoText(NamedTuple):
    """One COCO document. A reader of another format makes its JSON in memory."""

    text: JsonText
    # Its split, where the format or an option says; otherwise its path decides.
    split: str | None = None
    # From a reader that had to outline the text, so that this is not done twice.
    outline: Record | None = None
    # From a reader that has found the images and the split itself: where the names start from.
    image_folder: str | None = None


class Reader(Protocol):
    """Ids that it makes must not shift when an image is inserted, or every later shard changes."""

    def detect(self, listing: Listing) -> bool:
        """Whether the source may be in this format, by its files' names and the start of a few."""

    def read(self, listing: Listing, report: Report, note: Note) -> Iterator[CocoText]: ...


class LabelFile(NamedTuple):
    """An image's own annotation file, which an export writes even without the images."""

    path: str
    data: bytes


class Request(NamedTuple):
    """What an export asks of its writer, and where the writer tells what it did."""

    task: str
    note: Note
    counts: Counter[str]


class Writer(Protocol[Image_contra]):
    """Takes `NormalisedImage`s or, to give back the source, `Restored` rows."""

    def paths(self) -> list[str]:
        """The annotation files that `finish` may give."""

    def add(self, image: Image_contra) -> Iterator[tuple[str, bytes]]:
        """Yield the files that can be written at once, such as the image's own."""

    def finish(self) -> dict[str, str]:
        """The other files: for each path in the export, a finished local file."""

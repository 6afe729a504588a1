"""The formats that cocoshard reads and the layouts that it writes."""

import posixpath
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Note
from cocoshard.base.progress import progress
from cocoshard.base.text import listed
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.files.listing import Listing
from cocoshard.formats.coco.layout import AnnotationFile, assign_files
from cocoshard.formats.coco.reader import CocoReader
from cocoshard.formats.coco.scanning import outline
from cocoshard.formats.coco.survey import Survey
from cocoshard.formats.coco.writers import CocoWriter, RoboflowWriter
from cocoshard.formats.normalise import NormalisedImage, Normaliser
from cocoshard.formats.protocols import Reader, Writer
from cocoshard.schema.columns import RowSchema


class Layout(NamedTuple):
    # It is given a local folder to finish its files in.
    writer: Callable[[Normaliser, str], Writer[NormalisedImage]]
    keeps_category_ids: bool


# The first that detects a source reads it.
READERS: tuple[Reader, ...] = (CocoReader(),)
# The layout "source" is not normalised. rfdetr takes a category's id for its class index.
WRITERS = {
    "coco": Layout(CocoWriter, keeps_category_ids=True),
    "roboflow": Layout(RoboflowWriter, keeps_category_ids=False),
}
LAYOUTS = ("source", *WRITERS)


def read_annotations(listing: Listing, note: Note) -> tuple[list[AnnotationFile], RowSchema]:
    """A source's annotations as surveyed COCO files, and the schema that fits them all."""
    # Failing all, the first one says what it looked for.
    reader = next((reader for reader in READERS if reader.detect(listing.tree)), READERS[0])
    survey, found = Survey(), []
    for text, split, members in reader.read(listing, note):
        with progress(posixpath.basename(text.name), text.size, "B") as advance:
            found.append((survey.add(text, members or outline(text), advance), split))
    if repeated := [p for p, n in Counter(d.text.name for d, _ in found).items() if n > 1]:
        raise SourceError(f"--annotations names {listed(repeated)} twice. Name each file once.")
    return assign_files(listing, found, note), survey.schema()


def normaliser_for(layout: str, dataset: Dataset, splits: dict[str, list[Shard]]) -> Normaliser:
    """An export and `to_results` take their ids from this, and so agree."""
    return Normaliser(dataset, splits, WRITERS[layout].keeps_category_ids)

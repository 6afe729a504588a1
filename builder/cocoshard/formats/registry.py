"""The formats that cocoshard reads and the layouts that it writes."""

import posixpath
from collections import Counter
from collections.abc import Callable

from cocoshard.base.errors import SourceError
from cocoshard.base.progress import progress
from cocoshard.base.text import listed
from cocoshard.files.listing import Listing
from cocoshard.formats.coco.layout import AnnotationFile, assign_files
from cocoshard.formats.coco.reader import CocoReader
from cocoshard.formats.coco.scanning import outline
from cocoshard.formats.coco.survey import Survey
from cocoshard.formats.coco.writers import CocoWriter, RoboflowWriter
from cocoshard.formats.normalise import NormalisedImage, Normaliser
from cocoshard.formats.protocols import Reader, Writer
from cocoshard.schema.columns import RowSchema

# The first that detects a source reads it.
READERS: tuple[Reader, ...] = (CocoReader(),)
# Each is made from a `Normaliser` and a local folder. The layout "source" is not normalised.
WRITERS: dict[str, Callable[[Normaliser, str], Writer[NormalisedImage]]] = {
    "coco": CocoWriter,
    "roboflow": RoboflowWriter,
}
LAYOUTS = ("source", *WRITERS)


def read_annotations(listing: Listing) -> tuple[list[AnnotationFile], RowSchema]:
    """A source's annotations as surveyed COCO files, and the schema that fits them all."""
    # Failing all, the first one says what it looked for.
    reader = next((reader for reader in READERS if reader.detect(listing.tree)), READERS[0])
    survey, found = Survey(), []
    for text, split, members in reader.read(listing):
        with progress(posixpath.basename(text.name), text.size, "B") as advance:
            found.append((survey.add(text, members or outline(text), advance), split))
    if repeated := [p for p, n in Counter(d.text.name for d, _ in found).items() if n > 1]:
        raise SourceError(f"--annotations names {listed(repeated)} twice. Name each file once.")
    named = [item.path in listing.tree.files for item in listing.annotations]
    return assign_files(found, chosen=bool(named) and all(named)), survey.schema()

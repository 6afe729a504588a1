"""The annotation formats that cocoshard reads, and which of them a source is in."""

from dataclasses import replace

from cocoshard.base.errors import SourceError
from cocoshard.base.text import listed
from cocoshard.sources.coco.layout import may_be_coco
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.label_reader import LabelReader
from cocoshard.sources.labelme import LabelMeReader
from cocoshard.sources.voc import VocReader
from cocoshard.sources.yolo import YoloReader

# The formats other than COCO, by their names in `SourceFormat`.
READERS: dict[str, type[LabelReader]] = {
    "yolo": YoloReader,
    "voc": VocReader,
    "labelme": LabelMeReader,
}


def label_format(listing: Listing) -> str | None:
    """The one format other than COCO that the source is in, if there is any."""
    if listing.tree.exports and not listing.annotations:
        if name := label_format(replace(listing, tree=listing.tree.without_exports())):
            return name
        if may_be_coco(listing):
            return None
    names = [name for name, reader in READERS.items() if reader.detect(listing)]
    if len(names) > 1:
        raise SourceError(
            f"{listing.location} has annotations in several formats: {listed(names)}. Choose one, "
            f"such as with --source-format {names[0]}."
        )
    return names[0] if names else None

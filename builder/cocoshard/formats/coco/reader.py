"""Finding the COCO files of a source."""

import codecs
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from cocoshard.base.errors import SourceError
from cocoshard.base.split_names import mentioned_split
from cocoshard.base.text import listed
from cocoshard.base.values import Record
from cocoshard.files.listing import Listing
from cocoshard.files.tree import Tree
from cocoshard.formats.coco.json_text import BrokenJsonError, JsonOpener, JsonText
from cocoshard.formats.coco.scanning import ArraySpan, outline, parse_span
from cocoshard.formats.protocols import CocoText
from cocoshard.schema.images import NAME_KEYS

# A folder with more JSON files than this has one for each image, as LabelMe writes.
_SIDECARS = 100
_COCO_NAME = re.compile(
    r"coco|annotation|instances|keypoints|captions|panoptic|^(labels|result|train|val|valid|test)\.",
    re.IGNORECASE,
)
_COCO_START = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')


class _NotCocoError(SourceError):
    """Sound JSON, or some other text, that can be passed over."""


class _ResultsError(_NotCocoError):
    pass


class CocoReader:
    def detect(self, tree: Tree) -> bool:
        return any(map(_is_json, tree.files))

    def read(self, listing: Listing) -> Iterator[CocoText]:
        opener, files = JsonOpener(), listing.tree.files
        for item in listing.annotations:
            if item.path in files:
                text = opener.open(files[item.path])
                yield CocoText(text, item.split, _coco_outline(text))
            else:
                paths = _for_split(listing.members[item.path], item.split)
                found = _search(listing, paths, item.path, opener)
                yield from (document._replace(split=item.split) for document in found)
        if not listing.annotations:
            yield from _search(listing, files, listing.location, opener)


def _is_json(path: str) -> bool:
    return path[-5:].lower() == ".json"


def _for_split(paths: list[str], split: str | None) -> list[str]:
    own = [p for p in paths if _is_json(p) and split and mentioned_split(p) == split]
    return own or paths


def _search(
    listing: Listing, paths: Iterable[str], where: str, opener: JsonOpener
) -> Iterator[CocoText]:
    candidates = sorted(path for path in paths if _is_json(path))
    crowded = Counter(map(posixpath.dirname, candidates))
    is_found, passed_over = False, []
    for path in candidates:
        if crowded[posixpath.dirname(path)] > _SIDECARS and not _is_named_like_coco(path):
            continue
        text = opener.open(listing.tree.files[path])
        try:
            members = _coco_outline(text)
        except _NotCocoError as error:
            passed_over.append(error)
        else:
            is_found = True
            yield CocoText(text, outline=members)
    if is_found:
        return
    results = [error for error in passed_over if isinstance(error, _ResultsError)]
    if results or len(passed_over) == 1:
        raise (results or passed_over)[0]
    others = f" ({listed(candidates, 4)} have no `images` list)" if candidates else ""
    raise SourceError(
        f"No COCO JSON was found in {where}{others}. Give the folder or zip that holds it, "
        "or name it with --annotations."
    )


def _is_named_like_coco(path: str) -> bool:
    return bool(_COCO_NAME.search(posixpath.basename(path)))


def _coco_outline(text: JsonText) -> Record:
    head = text.read(0, min(text.size, 1 << 16)).removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"version https://git-lfs"):
        raise SourceError(
            f"{text.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )
    if head.startswith(b"[") and b'"image_id"' in head and not _COCO_START.search(head):
        raise _ResultsError(
            f"{text.name} is a COCO results list (a model's predictions), not a dataset: it "
            "lists no images. Use the ground-truth file that it was scored against."
        )
    if head.startswith(b"["):
        raise _NotCocoError(
            f"{text.name} is not COCO: it is a JSON list, where an object with `images` should "
            "be. Export the data in COCO format."
        )
    # A broken file that was meant to be COCO must stop the build, or a split would go missing.
    is_meant = _is_named_like_coco(text.name) or _COCO_START.search(head) or b'"info"' in head[:40]
    try:
        if not head.startswith(b"{"):
            what = f"does not start like JSON ({head[:20]!r})" if head else "is empty"
            raise BrokenJsonError(f"{text.name} {what}. Download or export it again.")
        members = outline(text)
    except BrokenJsonError as error:
        raise (error if is_meant else _NotCocoError(str(error))) from None
    if _lists_images(text, members):
        return members
    annotations = members.get("annotations")
    has_annotations = type(annotations) is ArraySpan and "image_id" in _first(text, annotations)
    raise (SourceError if has_annotations else _NotCocoError)(
        f"{text.name} is not a COCO dataset: it has no `images` list of records. Add the "
        "list, or choose other files with --annotations."
    )


def _lists_images(text: JsonText, members: Record) -> bool:
    images = members.get("images")
    if type(images) is not ArraySpan:
        return False
    has_company = "annotations" in members or "categories" in members
    if not len(images.item_starts):
        return has_company and parse_span(text, images.start, images.end) == []
    first = _first(text, images)
    return (has_company and bool(first)) or any(key in first for key in NAME_KEYS[:2])


def _first(text: JsonText, span: ArraySpan) -> Record:
    if not len(span.item_starts):
        return {}
    record = parse_span(text, int(span.item_starts[0]), int(span.item_ends[0]))
    return record if type(record) is dict else {}

"""Problems, which are records that were left out or doubted; and notes, which are only advice."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias


class Code(str, Enum):
    MISSING_IMAGE = "missing-image"
    AMBIGUOUS_IMAGE = "ambiguous-image"
    UNREADABLE_IMAGE = "unreadable-image"
    UNLISTED_IMAGE = "unlisted-image"
    ORPHAN_ANNOTATION = "orphan-annotation"
    UNDECODABLE_IMAGE = "undecodable-image"
    OVERSIZED_IMAGE = "oversized-image"
    SIZE_MISMATCH = "size-mismatch"
    EXIF_UNCERTAIN = "exif-uncertain"
    REPEATED_FILE_NAME = "repeated-file-name"
    REPEATED_IMAGE_ID = "repeated-image-id"
    REPEATED_ANNOTATION_ID = "repeated-annotation-id"
    UNKNOWN_CATEGORY = "unknown-category"
    CONFLICTING_CATEGORY = "conflicting-category"
    DOUBTFUL_BOX = "doubtful-box"
    DOUBTFUL_MASK = "doubtful-mask"
    MISSING_MASK = "missing-mask"
    METADATA_REPEATED_KEY = "metadata-repeated-key"
    METADATA_UNMATCHED_ROW = "metadata-unmatched-row"
    METADATA_MISSING_ROW = "metadata-missing-row"
    NO_SPLIT_VALUE = "no-split-value"
    GROUP_IN_TWO_SPLITS = "group-in-two-splits"
    CLASS_MISSING_FROM_SPLIT = "class-missing-from-split"
    IMAGE_IN_TWO_SPLITS = "image-in-two-splits"
    UNREADABLE_PATH = "unreadable-path"
    CONFLICTING_ANNOTATION = "conflicting-annotation"
    DOUBTFUL_BOX_FORMAT = "doubtful-box-format"
    DOUBTFUL_KEYPOINTS = "doubtful-keypoints"
    UNREADABLE_ANNOTATION = "unreadable-annotation"
    UNLABELLED_IMAGE = "unlabelled-image"


LEAVES_IMAGE_OUT = frozenset(
    code.value
    for code in (
        Code.MISSING_IMAGE,
        Code.AMBIGUOUS_IMAGE,
        Code.UNREADABLE_IMAGE,
        Code.UNLISTED_IMAGE,
        Code.UNLABELLED_IMAGE,
    )
)


@dataclass(frozen=True)
class Problem:
    """One record that was left out or doubted.

    Attributes:
        code: A stable name for the kind of problem, such as `missing-image`.
        file: The source file that holds the record, relative to the source.
        id: The record's id or key, as text.
        message: What is wrong, and what was done about it.
        split: The split in the source, when the problem concerns one.
        image_id: The image's id as text, when the problem concerns one.
        source: The source's name, in a dataset of several. The ids are that source's own.

    Example:
        >>> [p.id for p in cocoshard.check("my-coco").details if p.code == "missing-image"]
        []
    """

    code: str
    file: str
    id: str
    message: str
    split: str | None = None
    image_id: str | None = None
    source: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", Code(self.code).value)

    def __str__(self) -> str:
        return f"{f'{self.source}/' if self.source else ''}{self.file}: {self.message}"


Report = Callable[[Problem], None]
# Takes a note: a sentence or two that fail nothing. It names files as the source does.
Note = Callable[[str], None]


def ignore_note(_note: str) -> None:
    """A `Note` for a second look at something, and for commands that have no notes."""


def ignore_problem(_problem: Problem) -> None:
    """A `Report` for rows whose problems are reported another time."""


# An image as problems name it: its split and its id in its source, and that source's name.
ImageKey: TypeAlias = tuple[str | None, str, str | None]


def image_of(problem: Problem) -> ImageKey | None:
    """None unless it gives the id of an image that has a row."""
    if problem.image_id is None or problem.code in LEAVES_IMAGE_OUT:
        return None
    return problem.split, problem.image_id, problem.source

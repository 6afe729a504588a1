"""Problems, which are records that were left out or doubted; and notes, which are only advice."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias, overload

from cocoshard.base.errors import SourceError
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import dumps, loads, without


class Code(str, Enum):
    """The kinds of problem, by the names that the docs give them."""

    MISSING_IMAGE = "missing-image"
    AMBIGUOUS_IMAGE = "ambiguous-image"
    UNREADABLE_IMAGE = "unreadable-image"
    UNLISTED_IMAGE = "unlisted-image"
    ORPHAN_ANNOTATION = "orphan-annotation"
    UNDECODABLE_IMAGE = "undecodable-image"
    UNSHRUNK_IMAGE = "unshrunk-image"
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
    UNREAD_FILE = "unread-file"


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
        path = f"{self.source}/{self.file}" if self.source else self.file
        return f"{path}: {self.message}" if path else self.message


# What the message about a file that two splits have says between their names.
IDENTICAL = " is identical to "


def is_leak(problem: Problem) -> bool:
    """Whether a problem is about a file that two splits have, which each commit looks for anew."""
    return problem.code == Code.IMAGE_IN_TWO_SPLITS and IDENTICAL in problem.message


Report = Callable[[Problem], None]
# Takes a note: a sentence or two that fail nothing. It names files as the source does.
Note = Callable[[str], None]


class UndoNote(str):
    """A note that tells how to undo a run, which the command's summary points to."""


def ignore_note(_note: str) -> None:
    """A `Note` for a second look at something, and for commands that have no notes."""


def ignore_problem(_problem: Problem) -> None:
    """A `Report` for rows whose problems are reported another time."""


_questions: ContextVar[list[Problem] | None] = ContextVar("questions", default=None)


def ask(question: Problem) -> None:
    """Stop where only an option can say how boxes are meant, unless `questions_collected`."""
    if (questions := _questions.get()) is None:
        raise SourceError(str(question))
    outcome = "A build stops here. The boxes are drawn as they are written."
    questions.append(replace(question, message=f"{question.message}\n{outcome}"))


@contextmanager
def questions_collected() -> Iterator[list[Problem]]:
    """Let `ask` add to a list and go on, for work that only shows rows."""
    token = _questions.set(questions := list[Problem]())
    try:
        yield questions
    finally:
        _questions.reset(token)


# An image as problems name it: its split and its id in its source, and that source's name.
ImageKey: TypeAlias = tuple[str | None, str, str | None]


def image_of(problem: Problem) -> ImageKey | None:
    """The image that a problem is about, if it names one that has a row."""
    if problem.image_id is None or problem.code in LEAVES_IMAGE_OUT:
        return None
    return problem.split, problem.image_id, problem.source


def image_called(image_id: object, name: str, with_name: bool = False) -> str:
    """How a message names an image. An id as long as those made from paths would tell nobody."""
    if len(text := str(image_id)) > _LONGEST_ID and text.isdecimal():
        return f"image {shown(name)}"
    return f"image {image_id} ({shown(name)})" if with_name else f"image {image_id}"


# A problem, with the key of the shard that found it if one did.
StoredProblem = tuple[Problem, str | None]

_BLOCK = 2000
_EXAMPLES = 3
_LONGEST_ID = 11


@dataclass
class Problems:
    """A run's problems. There may be millions, so they are kept as compressed JSON Lines."""

    counts: dict[str, int] = field(default_factory=dict)
    # The first few problems with each code, for `summarize`.
    examples: dict[str, list[Problem]] = field(default_factory=dict)
    # Each block is some compressed lines, with the key of the shard that found them.
    blocks: list[tuple[bytes, str | None]] = field(default_factory=list)
    # The latest problems, which are not in a block yet.
    pending: list[Problem] = field(default_factory=list)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "Problems":
        log = cls()
        log.extend(problems)
        return log

    @classmethod
    def of_stored(cls, stored: Iterable[StoredProblem]) -> "Problems":
        log = cls()
        for key, group in groupby(stored, lambda pair: pair[1]):
            log.extend(cls.of(problem for problem, _ in group), key)
        return log

    @classmethod
    def parse(cls, lines: Iterable[bytes]) -> "Problems":
        """Read what `file_blocks` wrote."""

        def stored(members: dict[str, Any]) -> StoredProblem:
            key = members.pop("shard", None)
            return Problem(**members), key

        return cls.of_stored(map(stored, map(loads, lines)))

    def append(self, problem: Problem) -> None:
        self._count(problem.code, 1, [problem])
        self.pending.append(problem)
        if len(self.pending) >= _BLOCK:
            self._compress()

    def extend(self, problems: Iterable[Problem], key: str | None = None) -> None:
        """Add problems. Those of another `Problems` stay compressed, and get the shard's `key`."""
        if isinstance(problems, ProblemSequence):
            problems = problems.log
        if not isinstance(problems, Problems):
            for problem in problems:
                self.append(problem)
        elif problems:
            self._compress()
            problems._compress()
            self.blocks += ((lines, key or own) for lines, own in problems.blocks)
            for code, count in problems.counts.items():
                self._count(code, count, problems.examples[code])

    def _count(self, code: str, count: int, examples: list[Problem]) -> None:
        self.counts[code] = self.counts.get(code, 0) + count
        known = self.examples.setdefault(code, [])
        known += examples
        if code != Code.CLASS_MISSING_FROM_SPLIT:  # A summary names all of those.
            del known[_EXAMPLES:]

    def _compress(self) -> None:
        # A line has a `source` only in a dataset of several.
        members = (vars(p) if p.source else without(vars(p), ["source"]) for p in self.pending)
        if text := "".join(f"{dumps(own)}\n" for own in members):
            self.blocks.append((zlib.compress(text.encode(), 1), None))
            self.pending = []

    def __len__(self) -> int:
        return sum(self.counts.values())

    def __iter__(self) -> Iterator[Problem]:
        return (problem for problem, _ in self.stored())

    def stored(self) -> Iterator[StoredProblem]:
        for lines, key in self.blocks:
            for line in zlib.decompress(lines).splitlines():
                yield Problem(**loads(line)), key
        yield from ((problem, None) for problem in self.pending)

    def having(self, codes: Collection[str]) -> Iterator[Problem]:
        """The problems with these codes. Nothing is decompressed if there are none."""
        if any(code in codes for code in self.counts):
            yield from (problem for problem in self if problem.code in codes)

    def found_by(self, key: str) -> "Problems":
        """The problems that the shard with this key found."""
        blocks = [block for block in self.blocks if block[1] == key]
        return Problems.of(iter(Problems(blocks=blocks)))

    def file_blocks(self) -> Iterator[bytes]:
        """The content of a dataset's list of problems, which is JSON Lines, in pieces."""
        self._compress()
        for lines, key in self.blocks:
            ending = f',"shard":{dumps(key)}}}\n' if key else "}\n"
            yield zlib.decompress(lines).replace(b"}\n", ending.encode())


class ProblemSequence(Sequence[Problem]):
    """A result's `details`, which become objects only when they are looked at."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.log = Problems.of(problems)

    @cached_property
    def _items(self) -> tuple[Problem, ...]:
        return tuple(self.log)

    def __len__(self) -> int:
        return len(self.log)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.log)

    @overload
    def __getitem__(self, at: int) -> Problem: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Problem]: ...
    def __getitem__(self, at: int | slice) -> Problem | Sequence[Problem]:
        return self._items[at]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == tuple(other)

    def __repr__(self) -> str:
        return repr(self._items)


def count_by_code(problems: Iterable[Problem]) -> dict[str, int]:
    return dict(Counter(Problems.of(problems).counts).most_common())


def require_none(problems: Problems | Sequence[Problem]) -> None:
    """Stop if there is any problem, as `--strict` asks."""
    if problems:
        raise SourceError(
            f"--strict: found {counted(len(problems), 'problem')}, so nothing was written. "
            f"Mend the source, or go on without --strict.\n{summarize(problems)}"
        )


def summarize(problems: Iterable[Problem]) -> str:
    """A few lines for each code, however many problems have it."""
    log, lines = Problems.of(problems), []
    for code, count in count_by_code(log).items():
        lines.append(f"{code}: {count:,}")
        if code == Code.CLASS_MISSING_FROM_SPLIT:
            lines += _line_for_each_split(log.examples[code])
            continue
        lines += [f"  {problem}" for problem in log.examples[code]]
        if count > _EXAMPLES:
            lines.append(f"  ... and {count - _EXAMPLES:,} more")
    return "\n".join(lines)


def _line_for_each_split(missing_classes: Iterable[Problem]) -> Iterator[str]:
    by_split: dict[str | None, list[Problem]] = {}
    for problem in missing_classes:
        by_split.setdefault(problem.split, []).append(problem)
    for first, *rest in by_split.values():
        names = listed((shown(problem.id) for problem in (first, *rest)), 4)
        yield f"  {first.message.replace(shown(first.id), names, 1)}"

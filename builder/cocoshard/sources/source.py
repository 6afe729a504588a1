"""What every kind of source is to the rest of the package.

A source is first *listed*, which is cheap and tells whether it has changed. Reading it gives a
`Source`: its schema, classes and problems, and its `Rows`, of which no picture has been opened.
`sources/opening.py` is the only place that tells the kinds apart.
"""

import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from typing_extensions import Self

from cocoshard.base.errors import NoRowsError, SourceError
from cocoshard.base.options import SourceOptions, SplitOptions
from cocoshard.base.packed import Indices, Integers, Mask, Texts
from cocoshard.base.problems import LEAVES_IMAGE_OUT, ImageKey, Note, Problem, Problems, Report
from cocoshard.base.split_names import STANDARD, folder_split, split_name, split_order
from cocoshard.base.text import as_unicode, counted, flag, listed
from cocoshard.base.values import Record, id_text
from cocoshard.dataset.groups import Groups
from cocoshard.dataset.manifest import AddedSource, Input, Manifest, NextIds, Origin
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.splicing import OldPictures
from cocoshard.rows.arrays import to_values
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.sources.files.tree import Entry, are_local
from cocoshard.sources.origin import default_name
from cocoshard.storage.store import Store

T = TypeVar("T")
# A batch of rows, and the position of each among the rows that were read.
PlacedBatch: TypeAlias = tuple[Indices, pa.RecordBatch]
_MOST_FOLDERS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Images:
    """What is known of each image before it is read. Every field has an item for each."""

    ids: Integers | Texts
    names: Texts
    # The path and size of the image's file as it first came, and a number that changes when the
    # file may have.
    paths: Texts
    sizes: Indices
    file_keys: pa.Array
    # The split that the annotation files gave it, and the one that it is in. The two differ only
    # where the source has been divided since.
    source_splits: list[str]
    splits: list[str]
    # About how many bytes its pictures and its annotations take.
    image_bytes: Indices
    annotation_bytes: Indices
    has_table_row: Mask
    # The columns that can group or split rows, beside cocoshard's own.
    cells: Mapping[str, pa.Array]
    # In a source that is made of several: the row index's `source_name`, `source_image_id` and
    # `covered`.
    claims: pa.Table | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def source_names(self) -> list[str | None]:
        """Each image's source, which is None unless there are several."""
        return [None] * len(self) if self.claims is None else self.claims[SOURCE_NAME].to_pylist()

    def keys(self) -> Iterator[ImageKey]:
        """Each image as problems name it, which is by the id that its own source gave it."""
        ids: Iterable[str] = map(id_text, self.ids)
        if self.claims is not None:
            own_ids = self.claims["source_image_id"].to_pylist()
            ids = (own or image_id for own, image_id in zip(own_ids, ids, strict=True))
        return zip(self.source_splits, ids, self.source_names(), strict=True)


class Rows(ABC):
    """Some or all of a source's rows, with all that it takes to read them."""

    # Whether they are a dataset's. Those are quick to read, and have their sizes without images.
    is_stored: ClassVar[bool] = False

    @property
    @abstractmethod
    def images(self) -> Images: ...

    def __len__(self) -> int:
        return len(self.images)

    @abstractmethod
    def take(self, positions: Indices) -> Self:
        """These rows in this order, holding nothing of the others."""

    @abstractmethod
    def read(self, report: Report, with_images: bool = True) -> Iterator[PlacedBatch]:
        """The rows in order, a few megabytes at a time, without those that cannot be used.

        They have the source's schema and class indices, and the `extra` that suits `images.splits`.
        Without images, the columns of pictures, and objects' masks and keypoints, may be absent.
        """

    @abstractmethod
    def key(self) -> str | None:
        """A digest of all that decides their values, made without reading an image.

        The order of the source's classes is no part of it. None means that nothing can tell.
        """

    @abstractmethod
    def image_hashes(self, positions: Indices) -> Iterator[bytes]:
        """The XXH3-128 of these images' files as they first came. This may read the files."""

    @abstractmethod
    def object_counts(self, with_segments: bool = False) -> Indices:
        """For each row, a number that its count of objects does not pass."""

    @abstractmethod
    def sample_files(self) -> list[Entry]:
        """One file from each folder or archive that whoever reads the rows must reach."""

    def values(self, column: str) -> list[Any]:
        """Each row's value in one of `images.cells` or of the origin's `image_keys`."""
        cells = self.images.cells
        return to_values(cells[column]) if column in cells else [None] * len(self)

    def apart(self) -> "tuple[Self, OldPictures] | None":
        """The same rows with blank pictures, and the real ones, if those can be copied unread."""
        return None

    def is_local(self) -> bool:
        """Whether a helper process may read them. A remote client is never pickled for one."""
        return are_local(self.sample_files())

    def portable(self, same_machine: bool) -> Self:
        """The same rows, holding whatever another process could not fetch for itself."""
        return self


class Cut(NamedTuple):
    """A shard's label, and the range of its split's rows that it holds."""

    label: str
    start: int
    end: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """A source, read as far as it can be without opening an image."""

    location: str
    options: SourceOptions
    schema: pa.Schema
    class_names: tuple[str, ...]
    # By split, then by id.
    rows: Rows
    # Its annotation files and its table's columns, as a manifest keeps them.
    origin: Origin
    # Each annotation file's `info`, `categories` and the like, by its path.
    tables: dict[str, Record]
    problems: Problems
    notes: tuple[str, ...] = ()
    # Whether a file's name or an option names any split.
    names_splits: bool
    # The splits that each metadata table is for, by its path.
    table_splits: Mapping[str, set[str]] = field(default_factory=dict)
    # The files that all of this was read from, which must not change before the commit.
    inputs: tuple[Entry, ...] = ()
    # A number for each object's id, sorted; None unless each has one that no other image has.
    object_ids: Indices | None = None
    # Whether some boxes are shares or are to be scaled, and so need their image's size.
    has_relative_boxes: bool = False

    # What earlier runs have settled for these rows, as a manifest has it. A copy inherits it.
    splitting: SplitOptions = SplitOptions()
    groups: Groups = field(default_factory=Groups)
    members: tuple[AddedSource, ...] = ()
    next_ids: NextIds | None = None
    text_columns: tuple[str, ...] = ()

    # How many `images` and `objects` the dataset's rules have left out of it.
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def images(self) -> Images:
        return self.rows.images

    @property
    def origins(self) -> dict[str | None, Origin]:
        """Each member's origin by its name, or the source's own under None."""
        return {member.name: member.origin for member in self.members} or {None: self.origin}

    def with_history(self) -> "Source":
        """The same source, whose rows bring what their other sources say. A copy leaves that."""
        return self

    def own_splits(self, note: Note) -> list[str]:
        """Each row's split, where no option divides them.

        Images are often sorted into `train/` and `val/` while their JSON is left whole.
        """
        if self.names_splits:
            _mention_exports(self, note)
            return self.images.splits
        folders, numbers = self.images.paths.split_paths()[0].distinct()
        meanings = [folder_split(folder[:-1].split("/")) for folder in folders]
        named = sorted(set(filter(None, meanings)), key=split_order)
        if len(named) < 2:
            return self.images.splits
        path = self.origin.files[0].path
        rest = ", and the others are in train" if None in meanings else ""
        note(
            f"{path} names no split, and its images lie in folders for {listed(named)}, so those "
            f"are the splits{rest}. {flag('--annotations', f'train={path}')} keeps them together."
        )
        return picked([meaning or "train" for meaning in meanings], numbers)

    def own_shards(self, positions: Indices, split: str, max_shard_size: int) -> list[Cut]:
        """The shards that a split's rows lie in already, if they can stay so."""
        return []

    def describe(self, splits: Mapping[str, Indices]) -> Origin:
        """The origin of a dataset that has these of its rows in each split."""
        cells = self.images.cells.items()
        return msgspec.structs.replace(
            self.origin,
            inputs=tuple(_input(self, split, positions) for split, positions in splits.items()),
            blank_columns=tuple(name for name, column in cells if column.null_count == len(column)),
        )


@dataclass(frozen=True, kw_only=True)
class ListedSource(ABC):
    """A source whose files have been found, and not yet read."""

    location: str
    # With paths as they stand inside the source, and no secret.
    options: SourceOptions
    # About this listing, and so not kept with a dataset.
    notes: Sequence[str] = ()
    # The folder that its files lie in, which no output may write to. Empty if it has none.
    root_url: str = ""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that differs whenever the files or the options do."""

    @abstractmethod
    def read(self, earlier: Origin | None = None) -> Source:
        """`earlier` is how a dataset last read it, which settles splits that are in doubt."""

    @property
    def dataset(self) -> Dataset | None:
        """The built dataset that it is, for commands that can then take its shards as they lie."""
        return None

    @property
    def history(self) -> Manifest | None:
        """The commit that its rows come from, if any, whose settings a new copy starts with."""
        return None

    def is_at(self, store: Store) -> bool:
        """Whether it is the dataset in this store."""
        return False

    def named(self, name: str | None) -> Mapping[str, "ListedSource"]:
        """What `add` makes of it: one source, or each that it is made of, by name."""
        return {name or default_name(self.location): self}


def picked(values: list[T], positions: Indices) -> list[T]:
    return list(map(values.__getitem__, np.ascontiguousarray(positions).data))


def no_rows_error(location: str, problems: Iterable[Problem]) -> SourceError:
    lost = Problems.of(problem for problem in problems if problem.code in LEAVES_IMAGE_OUT)
    if not lost:
        return NoRowsError(f"{location} lists no images, so it gives no rows.")
    return NoRowsError(
        f"{location} gives no rows: {counted(len(lost), 'image')} of it cannot be "
        f"used, such as in {next(iter(lost))}. If the images are elsewhere, name their folder "
        "with --images."
    )


def _mention_exports(source: Source, note: Note) -> None:
    """Weekly exports that lie side by side look like a source with a split for each."""
    files = source.origin.files
    folders = {file.path.partition("/")[0]: file.split for file in files if "/" in file.path}
    odd = [f for f, split in folders.items() if split == split_name(f) and split not in STANDARD]
    if len(odd) > 1:
        paths = shlex.join(f"{source.location.rstrip('/')}/{folder}" for folder in odd[:2])
        more = " ..." if len(odd) > 2 else ""
        note(
            f"The folders {listed(odd, 4)} each became a split. If they are exports of one "
            f"dataset, join them instead: cocoshard add DATASET {paths}{more}"
        )


def _input(source: Source, split: str, positions: Indices) -> Input:
    """What one split is made from."""
    images = source.images
    own = set(picked(images.source_splits, positions))
    folders = _folders(images.paths.take(positions), images.names.take(positions))
    return Input(
        split,
        annotations=tuple(file.path for file in source.origin.files if file.split in own),
        image_folders=tuple(as_unicode(name) for name, _ in folders.most_common(_MOST_FOLDERS)),
        tables=tuple(as_unicode(p) for p, splits in source.table_splits.items() if splits & own),
    )


def _folders(paths: Texts, names: Texts) -> Counter[str]:
    """How many names start from each folder. One that is no end of its path counts for its own."""
    lengths = (paths.lengths() - names.lengths()).clip(0)
    heads, tails = paths.cut(lengths)
    is_whole = tails.equal(names) & ((lengths == 0) | heads.ending_with("/"))
    if not is_whole.all():
        heads, _ = paths.cut(np.where(is_whole, lengths, paths.split_paths()[0].lengths()))
    folders, numbers = heads.distinct()
    counts = zip(folders, np.bincount(numbers).tolist(), strict=True)
    return Counter({folder or "./": count for folder, count in counts})

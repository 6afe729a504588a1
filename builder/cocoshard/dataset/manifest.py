"""The manifest: what one commit of a dataset holds. `docs/format.md` describes each field."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import msgspec
import xxhash

from cocoshard.base.errors import DamageError, DatasetError
from cocoshard.base.options import TABLE_FORMAT, Curation
from cocoshard.base.text import counted, flag
from cocoshard.base.values import digest
from cocoshard.dataset.features import MALFORMED, class_names_of

T = TypeVar("T")

FORMAT_VERSION = 3
# The attachment with the problems of annotations that are overridden.
COVERED_PROBLEMS = "covered-problems"
# The attachment with the hashes of the pictures that exports have shrunk, and how the kinds of
# those with thumbnails start. Both can be made again, and so may be lost.
COPIES, THUMBNAILS = "copies", "thumbnails-"
Format = Literal["parquet", "arrow"]
# By the word that a user gives.
FORMATS: dict[str, tuple[Format, ...]] = {
    "parquet": ("parquet",),
    "arrow": ("arrow",),
    "both": ("parquet", "arrow"),
}


class File(msgspec.Struct, frozen=True):
    path: str
    size: int
    # XXH3-128, in hex.
    checksum: str

    def __post_init__(self) -> None:
        _require_inside(self.path)


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    split: str
    # Orders the split's shards, and their files' names.
    label: str
    # Until a source is added, the shard holds the ids from this one up to the next shard's.
    first_id: int | str
    # Of all that went into the shard, known without reading an image.
    key: str
    # Of the rows that came out, whatever the files' format.
    digest: str
    rows: int
    arrow_bytes: int
    objects: int
    # Objects and segments by class index.
    classes: dict[int, int]
    # Empty if every row was left out.
    files: dict[Format, File]
    # In a dataset of several sources, a key of what each one gave the shard.
    source_keys: dict[str, str] = {}
    # What each source says of the images that several have. It is history, and is not pushed.
    claims: File | None = None
    # The part of `digest` that its pictures give, so that a change of labels need not read them.
    pictures: str = ""

    def all_files(self) -> list[File]:
        return [*self.files.values(), *filter(None, [self.claims])]


class StoredPath(msgspec.Struct, frozen=True):
    split: str | None
    path: str

    def __str__(self) -> str:
        return f"{self.split}={self.path}" if self.split else self.path


class StoredSourceOptions(msgspec.Struct, frozen=True):
    """Source options as a manifest has them, so that `SourceOptions` is free to change."""

    annotations: tuple[StoredPath, ...] = ()
    images: tuple[StoredPath, ...] = ()
    metadata: str | None = None
    metadata_key: str | None = None
    only_listed: bool = False
    exif: str = "auto"
    bbox_format: str | None = None
    metadata_encoding: str | None = None
    source_format: str | None = None
    boxes_in: str | None = None
    crowds: str | None = None

    def flags(self) -> Iterator[tuple[str, str]]:
        defaults = StoredSourceOptions()
        for name, value in msgspec.structs.asdict(self).items():
            if value != getattr(defaults, name):
                spelled = f"--{name.replace('_', '-')}"
                for item in value if type(value) is tuple else [value]:
                    yield name, spelled if item is True else flag(spelled, str(item))


class StoredSplitOptions(msgspec.Struct, frozen=True):
    ratios: tuple[tuple[str, float], ...] = ()
    group_by: str | None = None
    column: str | None = None
    seed: int = 0
    stratify: bool = False


def converted(options: object, kind: type[T]) -> T:
    """Options in their stored form, or back."""
    return msgspec.convert(msgspec.to_builtins(options), kind)


class CocoFile(msgspec.Struct, frozen=True):
    path: str
    split: str
    task: str
    role: str
    usual_for: tuple[int, ...]


class Input(msgspec.Struct, frozen=True):
    """What one split was made from."""

    split: str
    annotations: tuple[str, ...]
    image_folders: tuple[str, ...]
    tables: tuple[str, ...]


class Subclass(msgspec.Struct, frozen=True):
    """The subclass of `CocoBuilder` that the rows went through."""

    name: str
    added_columns: tuple[str, ...]
    # Of cocoshard's own: those that it dropped or gave another type, and whether any value differs.
    changed_columns: tuple[str, ...]
    has_edits: bool

    def refusal(self, url: str, why: str) -> DatasetError:
        return DatasetError(f"{url} was written by {self.name}, a subclass of CocoBuilder, {why}")

    def require_unedited(self, url: str) -> None:
        if self.has_edits:
            raise self.refusal(
                url,
                "which changed rows, so the source's records cannot be told from them. Use a "
                "dataset that was built without it, or give `datasets.load_dataset` of this one.",
            )


class Origin(msgspec.Struct, frozen=True):
    """What is needed, beside the rows and the tables, to write the source again."""

    files: tuple[CocoFile, ...]
    image_keys: tuple[str, ...]
    empty_masks: bool
    table_key: str | None
    table_columns: dict[str, str | None]
    options: StoredSourceOptions
    # For the card: the first `info`, as text, and each licence's name and URL.
    info: dict[str, str]
    licenses: tuple[tuple[str, str], ...]
    # So that a rebuild with nothing to do says what the last one did.
    inputs: tuple[Input, ...] = ()
    notes: tuple[str, ...] = ()
    # What the source is called if `add` is given no name for it.
    name: str = ""
    # The table's columns that have no value, and so no say in a type.
    blank_columns: tuple[str, ...] = ()
    subclass: Subclass | None = None
    format: str = "coco"
    # All that its rows have been through, in order.
    curation: tuple[Curation, ...] = ()
    # How many of those steps, at their end, are the dataset's rules and not the source's options.
    ruled: int = 0

    def flags(self) -> list[tuple[str, str]]:
        """The options that it was read with: each one's name, and it as it is typed."""
        own = self.curation[: len(self.curation) - self.ruled]
        return [*self.options.flags(), *(pair for step in own for pair in step.flags())]


class AddedSource(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # As a manifest's are, for this source alone. The features have no class names.
    fingerprint: str
    features: dict[str, Any]
    origin: Origin
    # The hashes of its images that a curation removed for what a later source said of them.
    overruled: tuple[str, ...] = ()
    # The keywords of `add` that it was given, with paths relative to it. None before format 3.
    options: dict[str, Any] | None = None
    # Its cells, captions and panoptic data stay where it no longer has them, and so do their types.
    former_features: dict[str, Any] = {}
    # How many objects it has before any curation. None before format 3.
    objects: int | None = None
    # False only if it shares images, and was seen to have no crowd.
    has_crowds: bool = True
    # False if it has only ever been a table, or labels without their pictures.
    brought_pictures: bool = True
    # Format 2 kept no claim to an image that a later source had in another size.
    may_lack_claims: bool = False

    @property
    def is_table(self) -> bool:
        return self.origin.format == TABLE_FORMAT

    @property
    def has_unlisted_rows(self) -> bool:
        """Whether it kept rows that its latest files, which had no pictures, do not list."""
        return "objects" in self.former_features


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """A decision that holds for whatever comes later: a curation, a move, a removal or a freeze."""

    number: int
    curation: Curation = Curation()
    # How many pictures it names. The attachment "pictures" has their hashes. They go to `split`,
    # or with no split stay out. With no pictures, `split` is frozen.
    pictures: int = 0
    split: str | None = None
    # Whether it came with the rows of the dataset that this one is a copy of.
    is_inherited: bool = False
    # Whether its pictures are out of every version too.
    erases: bool = False

    def __str__(self) -> str:
        if self.pictures:
            gone = "erased" if self.erases else "removed"
            fate = f"moved to {self.split}" if self.split else gone
            return f"{counted(self.pictures, 'picture')} {fate}"
        if self.split:
            return flag("--freeze", self.split)
        return " ".join(text for _, text in self.curation.flags())


class NextIds(msgspec.Struct, frozen=True):
    """Where new ids start. No image or object has had these, or the billions after them."""

    image: int = 1
    object: int = 1

    @classmethod
    def after(cls, counters: Iterable["NextIds | None"]) -> "NextIds | None":
        found = [ids for ids in counters if ids]
        return cls(max(i.image for i in found), max(i.object for i in found)) if found else None


class Version(msgspec.Struct, frozen=True, omit_defaults=True):
    """An earlier commit that can still be read."""

    number: int
    # Equal for two commits that have the same rows.
    content: str
    # On the Hub, the commit of the repo that has its files.
    commit: str | None = None
    # The rest is as its manifest says, so that a list of versions reads none. Format 2 lacks it.
    state: str = ""
    rows: int = 0
    summary: str = ""
    time: str | None = None
    main_format: Format = "parquet"

    def differs_from(self, other: "Version") -> bool:
        return self.content != other.content or self.state not in ("", other.state)


class Kept(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file that only earlier versions have."""

    # Its own name, and the file in which it is kept.
    path: str
    file: File
    # The name of the kept file from which it is stored as a difference.
    base: str = ""


class Pack(msgspec.Struct, frozen=True):
    """Some pictures that only earlier versions have."""

    file: File
    pictures: int


class History(msgspec.Struct, frozen=True, omit_defaults=True):
    kept: tuple[Kept, ...] = ()
    packs: tuple[Pack, ...] = ()
    # By kind, a second copy of each current attachment that nothing could make again.
    spares: dict[str, File] = {}

    def files(self) -> list[File]:
        stored: tuple[Kept | Pack, ...] = (*self.kept, *self.packs)
        return [*(own.file for own in stored), *self.spares.values()]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    generation: int
    # Of the source's listing and the options, to see at once that nothing changed.
    fingerprint: str
    formats: tuple[Format, ...]
    max_shard_size: int
    splitting: StoredSplitOptions
    features: dict[str, Any]
    # With several sources, it is all of them as one, each in the folder of its name.
    origin: Origin
    shards: tuple[Shard, ...]
    # "tables", "problems", "rows", and where there are any, "groups" and "contact-sheet".
    attachments: dict[str, File]
    # Files of earlier commits that publishing this one takes away.
    retired: tuple[str, ...] = ()
    # What the commit did, in words.
    summary: str = ""
    # The version that it brought back, if it did.
    restored: int | None = None
    # When it was made, in UTC, and a digest of the curation that it did in place.
    time: str | None = None
    request: str = ""
    # How many earlier versions are kept, beside those that have a tag. None is all of them.
    keep: int | None = None
    tags: dict[str, int] = {}
    # The newest first, and those of their files that this commit does not have. A repo on the Hub
    # has those in its own history, and format 2 has them whole, with their names in `kept`.
    versions: tuple[Version, ...] = ()
    history: History | None = None
    kept: tuple[str, ...] = ()
    # Only after `add`: in the order in which they were first added.
    sources: tuple[AddedSource, ...] = ()
    next_ids: NextIds | None = None
    # Columns whose whole numbers are too large to stand among fractions.
    text_columns: tuple[str, ...] = ()
    # None in a file of an earlier format. No number up to `rules_made` is given out again.
    rules: tuple[Rule, ...] | None = None
    rules_made: int = 0
    # Digests of the removals and moves that were done, so that one can be run again though it
    # finds nothing.
    requests: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for path in (*self.retired, *self.kept):
            _require_inside(path)

    @property
    def content(self) -> str:
        return digest([(shard.split, shard.digest) for shard in self.shards if shard.rows])

    @property
    def origins(self) -> dict[str | None, Origin]:
        """Each source's origin by its name, which is None until one is added."""
        return {source.name: source.origin for source in self.sources} or {None: self.origin}

    def says_the_same(self, other: "Manifest") -> bool:
        """Whether another is equal, apart from its place in the dataset's history."""
        own = "generation fingerprint retired summary restored time request versions history kept"
        return self == msgspec.structs.replace(other, **{n: getattr(self, n) for n in own.split()})

    def as_version(self, commit: str | None = None) -> Version:
        # A tag, a format or `keep` is no part of its state.
        lists = [self.attachments.get(kind) for kind in ("tables", "problems")]
        said = msgspec.json.encode([self.rules, self.sources, self.origin, self.splitting])
        state = [checksum(said), [file and file.checksum for file in lists]]
        about = sum(self.rows().values()), self.summary, self.time, self.main_format
        return Version(self.generation, self.content, commit, digest(state)[:12], *about)

    @property
    def class_names(self) -> list[str]:
        return class_names_of(self.features)

    def files(self) -> Iterator[File]:
        yield from (file for shard in self.shards for file in shard.all_files())
        yield from self.attachments.values()

    def all_files(self) -> list[File]:
        """Its own files, and those of the earlier versions."""
        return [*self.files(), *(self.history or History()).files()]

    def splits(self) -> dict[str, list[Shard]]:
        """The shards that have rows, by split."""
        splits: dict[str, list[Shard]] = {}
        for shard in self.shards:
            if shard.rows:
                splits.setdefault(shard.split, []).append(shard)
        return splits

    def rows(self) -> dict[str, int]:
        return {split: sum(s.rows for s in shards) for split, shards in self.splits().items()}

    def data_size(self) -> int:
        """Bytes in the shards, in every format."""
        return sum(file.size for shard in self.shards for file in shard.files.values())

    def class_counts(self) -> dict[str, dict[str, int]]:
        return class_counts(self.shards, self.class_names)

    @property
    def main_format(self) -> Format:
        """The format that the card lists."""
        return "parquet" if "parquet" in self.formats else "arrow"


def class_counts(shards: Iterable[Shard], names: Sequence[str]) -> dict[str, dict[str, int]]:
    """The number of objects and segments by split, then by class name."""
    totals: dict[str, Counter[int]] = {}
    for shard in shards:
        if shard.rows:
            totals.setdefault(shard.split, Counter()).update(shard.classes)
    return {split: {names[i]: total[i] for i in sorted(total)} for split, total in totals.items()}


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.to_builtins(manifest, str_keys=True)
    whole = {"format_version": FORMAT_VERSION, "checksum": _body_checksum(body), **body}
    return json.dumps(whole, separators=(",", ":")).encode()


def decode_manifest(data: bytes, location: str) -> Manifest:
    try:
        body = json.loads(data)
        version = body.pop("format_version")
        if version > FORMAT_VERSION:
            raise DatasetError(
                f"{location} is of format version {version}, and this cocoshard reads up to "
                f"{FORMAT_VERSION}. Upgrade cocoshard."
            )
        if body.pop("checksum") != _body_checksum(body):
            raise ValueError("its checksum does not match")
        return msgspec.convert(body, Manifest, str_keys=True)
    except (*MALFORMED, msgspec.MsgspecError) as error:
        raise DamageError(
            f"The manifest {location} is damaged ({error}); nothing was changed. Put back a copy "
            "of it, or take the rows in `data/` into a new dataset with `cocoshard add`."
        ) from None


def _body_checksum(body: Any) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())


def _require_inside(path: str) -> None:
    """Refuse a path that leaves the dataset. A manifest may come from anywhere."""
    folder, _, name = path.partition("/")
    if not (folder.strip(".") and name.strip(".")) or "/" in name or "\\" in path or ":" in path:
        raise ValueError(f"{path!r} is not a file of a dataset")

"""The manifest: what one commit of a dataset holds. `docs/format.md` describes each field."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import msgspec
import xxhash

from cocoshard.base.errors import DatasetError
from cocoshard.dataset.features import class_names_of

T = TypeVar("T")

FORMAT_VERSION = 1
Format = Literal["parquet", "arrow"]


class File(msgspec.Struct, frozen=True):
    path: str
    size: int
    # XXH3-128, in hex.
    checksum: str

    def __post_init__(self) -> None:
        _require_inside(self.path)


class Shard(msgspec.Struct, frozen=True):
    split: str
    # Orders the split's shards, and their files' names.
    label: str
    # The shard holds the ids from this one up to the next shard's.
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


class StoredPath(msgspec.Struct, frozen=True):
    split: str | None
    path: str


class StoredSourceOptions(msgspec.Struct, frozen=True):
    """With paths relative to the source. Apart from `SourceOptions`, which is free to change."""

    annotations: tuple[StoredPath, ...] = ()
    images: tuple[StoredPath, ...] = ()
    metadata: str | None = None
    metadata_key: str | None = None
    only_listed: bool = False
    exif: str = "auto"
    bbox_format: str | None = None
    metadata_encoding: str | None = None
    source_format: str | None = None


class StoredSplitOptions(msgspec.Struct, frozen=True):
    ratios: tuple[tuple[str, float], ...] = ()
    group_by: str | None = None
    column: str | None = None
    seed: int = 0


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


class Manifest(msgspec.Struct, frozen=True):
    generation: int
    # Of the source's listing and the options, to see at once that nothing changed.
    fingerprint: str
    formats: tuple[Format, ...]
    max_shard_size: int
    splitting: StoredSplitOptions
    features: dict[str, Any]
    origin: Origin
    shards: tuple[Shard, ...]
    # "tables", "problems", "rows", and where there are any, "groups" and "contact-sheet".
    attachments: dict[str, File]
    # Files of earlier commits that publishing this one deletes.
    retired: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for path in self.retired:
            _require_inside(path)

    @property
    def class_names(self) -> list[str]:
        return class_names_of(self.features)

    def files(self) -> Iterator[File]:
        yield from (file for shard in self.shards for file in shard.files.values())
        yield from self.attachments.values()

    def splits(self) -> dict[str, list[Shard]]:
        """The shards that have rows, by split."""
        splits: dict[str, list[Shard]] = {}
        for shard in self.shards:
            if shard.rows:
                splits.setdefault(shard.split, []).append(shard)
        return splits

    def rows(self) -> dict[str, int]:
        return {split: sum(s.rows for s in shards) for split, shards in self.splits().items()}

    def class_counts(self) -> dict[str, dict[str, int]]:
        return class_counts(self.shards, self.class_names)

    @property
    def main_format(self) -> Format:
        """The one that the card lists."""
        return "parquet" if "parquet" in self.formats else "arrow"


def class_counts(shards: Iterable[Shard], names: Sequence[str]) -> dict[str, dict[str, int]]:
    """By split, then by class name."""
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
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        msgspec.MsgspecError,
    ) as error:
        raise DatasetError(
            f"The manifest {location} is damaged ({error}); nothing was changed. "
            "Restore it from a copy, or build into a new folder."
        ) from None


def _body_checksum(body: Any) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())


def _require_inside(path: str) -> None:
    """A manifest may come from anywhere, and its paths are read and deleted."""
    folder, _, name = path.partition("/")
    if not (folder.strip(".") and name.strip(".")) or "/" in name or "\\" in path or ":" in path:
        raise ValueError(f"{path!r} is not a file of a dataset")

"""A source's records as values that fit the columns, and as patches that say how they differ.

The patches are stored as JSON in the `extra` columns, which `docs/format.md` describes. A patch has
`set` (keys with the source's values), `drop` (keys that the source did not have), `at` (the
record's place among its image's annotations), `times` (how often an image's record is listed), `on`
(the size that its values are on, if the picture was resized), and for RLE `counts` and `size`.
`Patches` has one for each file that holds the record, by its role.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import pyarrow as pa

from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Code, Problem
from cocoshard.base.text import is_unicode, shown
from cocoshard.base.values import (
    EXACT_FLOAT,
    INT64,
    Record,
    dumps,
    id_text,
    is_int64,
    levels,
    loads,
    same,
    without,
)
from cocoshard.rows.arrays import is_list
from cocoshard.rows.columns import LABEL_FILE, SourceFile
from cocoshard.rows.image_header import Edits

# The key of a decoded record's notes, chosen because JSON cannot spell it. Under "set" they have
# the source's value of each key that its column cannot hold, and under "at" the record's place.
NOTES = None

Int = Annotated[int, msgspec.Meta(ge=INT64.start, le=INT64.stop - 1)]
Float = Annotated[float, msgspec.Meta(gt=-EXACT_FLOAT, lt=EXACT_FLOAT)]


class Field(NamedTuple):
    """How the values of one key of a record are fitted to their column."""

    # The msgspec type of the values that `convert` would leave as they are.
    plain: Any
    # Returns the nearest value that the column can hold, or None.
    convert: Callable[[Any], Any]


def to_float(value: Any) -> float | None:
    try:
        return float(value) if type(value) in (int, float, str) else None
    except (ValueError, OverflowError):
        return None


def to_floats(value: Any) -> list[float] | None:
    if type(value) is not list:
        return None
    if {float}.issuperset(map(type, value)):
        return value.copy()
    floats: list[Any] = list(map(to_float, value))
    return None if None in floats else floats


def to_int(value: Any) -> int | None:
    if type(value) is str:
        value = {"true": 1, "false": 0}.get(value.lower(), to_float(value))
    return int(value) if type(value) is bool or is_int64(value) else None


def _to_text(value: Any) -> str | None:
    return None if value is None else id_text(value)


FLOAT = Field(Float, to_float)
INT = Field(Int, to_int)
TEXT = Field(str, _to_text)


def id_field(kind: pa.DataType) -> Field:
    return INT if kind == pa.int64() else TEXT


def extra_field(kind: pa.DataType) -> Field:
    """Return the field of a key whose type was inferred, so that only nulls and gaps differ."""
    if is_list(kind):
        item = extra_field(kind.value_type)
        return Field(
            list[item.plain | None],  # type: ignore[name-defined]
            lambda values: [None if value is None else item.convert(value) for value in values],
        )
    if pa.types.is_struct(kind):
        fields = {field.name: extra_field(field.type) for field in kind}
        return Field(_struct_type(fields), lambda value: _converted(value, fields))
    if kind == pa.bool_():
        return Field(bool, bool)
    return FLOAT if pa.types.is_floating(kind) else INT if pa.types.is_integer(kind) else TEXT


def is_struct_key(key: str) -> bool:
    """Whether msgspec can name a field so. It cannot with a character that JSON escapes."""
    return is_unicode(key) and key.isprintable() and '"' not in key and "\\" not in key


def _struct_type(fields: Mapping[str, Field]) -> Any:
    """Return a msgspec type for the JSON objects that need no conversion."""
    members = [
        (f"f{n}", field.plain, msgspec.field(default=msgspec.UNSET, name=key))
        for n, (key, field) in enumerate(fields.items())
        if is_struct_key(key)
    ]
    return msgspec.defstruct("Plain", members, forbid_unknown_fields=True, gc=False)


def _converted(source: Record, fields: Mapping[str, Field]) -> Record:
    present = ((k, v) for k, v in source.items() if k in fields and v is not None)
    converted = ((key, fields[key].convert(value)) for key, value in present)
    return {key: value for key, value in converted if value is not None}


def misfits(record: Record) -> Record:
    """Return the source's value of each key of a decoded record that its column cannot hold."""
    return dict(record.get(NOTES, {}).get("set", ()))


def note_misfit(record: Record, key: str, value: Any) -> None:
    """Keep the source's value of a key in a decoded record's notes, unless one is kept already."""
    record.setdefault(NOTES, {}).setdefault("set", {}).setdefault(key, value)


def replace_value(record: Record, key: str, value: Any) -> None:
    """Give a decoded record another value for its column, and keep the source's."""
    if key in record and not same(record[key], value):
        note_misfit(record, key, record[key])
    record[key] = value


class RecordReader:
    """Decodes JSON records into the values that their columns can hold, with notes of the rest.

    `convert` does that key by key. `read` gives the same result in far less time, because it first
    lets msgspec check, in C, that the records need no conversion.
    """

    def __init__(self, fields: Mapping[str, Field], aside: str | None = None) -> None:
        """`aside` is a key that has no column, and that every record of some sources has."""
        self._fields, self._aside = fields, aside
        known = {**fields, aside: Field(Any, dict)} if aside else fields
        self._decoder = msgspec.json.Decoder(list[_struct_type(known)])  # type: ignore[misc]

    def read(self, texts: Sequence[bytes], file_name: str) -> list[Record]:
        try:
            structs = self._decoder.decode(b"[%b]" % b",".join(texts))
        except (msgspec.DecodeError, UnicodeError):
            if len(texts) == 1:
                return [self.convert(parse_record(texts[0], file_name))]
            return [self.read([text], file_name)[0] for text in texts]
        return self._noted(msgspec.to_builtins(structs, builtin_types=[msgspec.Raw]))

    def convert_all(self, sources: list[Record]) -> list[Record]:
        """Do what `read` does, for records that are parsed already."""
        try:
            structs = msgspec.convert(sources, self._decoder.type)
        except msgspec.ValidationError:
            if len(sources) == 1:
                return [self.convert(sources[0])]
            return [self.convert_all([source])[0] for source in sources]
        return self._noted(msgspec.to_builtins(structs))

    def _noted(self, records: list[Record]) -> list[Record]:
        for record in records if self._aside else ():
            if self._aside in record:
                record[NOTES] = {"set": {self._aside: record.pop(self._aside)}}
        return records

    def convert(self, source: Record) -> Record:
        record = _converted(source, self._fields)
        misfits = {k: v for k, v in source.items() if k not in record or not same(record[k], v)}
        if misfits:
            record[NOTES] = {"set": misfits}
        return record


def parse_record(text: bytes, file_name: str) -> Record:
    try:
        return loads(text)  # type: ignore[no-any-return]
    except ValueError as error:
        raise SourceError(
            f"{file_name} has a record that is not valid UTF-8 JSON ({error}): {text[:60]!r}. "
            "Mend it, or export the file again."
        ) from None


Patch: TypeAlias = Record
Patches: TypeAlias = dict[str, Patch]


class RowExtra(msgspec.Struct, omit_defaults=True, gc=False):
    """A row's `extra`. `docs/format.md` describes each key."""

    image: Patches | None = None
    captions: dict[str, Patches] | None = None
    panoptic: list[Patches] | None = None
    exif: Edits | None = None
    source_split: str | None = None
    metadata_key: str | None = None
    ids: Record | None = None
    # Only format 2 has this; `dataset/upgrading.py` reads it.
    covered: list[Record] | None = None
    claims: list[list[str]] | None = None
    borrowed: list[str] | None = None
    original: tuple[int, str] | None = None
    unscrubbed: tuple[int, str] | None = None

    @classmethod
    def parse(cls, text: str | None) -> "RowExtra":
        found = loads(text) if text else {}
        return cls(*map(found.get, cls.__struct_fields__))

    def encode(self) -> str | None:
        if self == _NO_EXTRA:
            return None
        members = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        # msgspec is far quicker on a label file's long text, but spells floats otherwise.
        if all(_SPELLED_ALIKE.issuperset(map(type, level)) for level in levels(members)):
            with suppress(TypeError, UnicodeError, OverflowError):
                return _SORTED.encode(members).decode()
        return dumps(members, sort_keys=True)

    def split_in_source(self, split: str, source_splits: Sequence[str]) -> str:
        """Return the source's split that the row came from. The dataset has it in `split`."""
        return self.source_split or default_source_split(split, source_splits)

    def source_image_id(self, role: str) -> Any:
        """Return the image's id in one file if that is not the row's, or else None."""
        return (self.image or {}).get(role, {}).get("set", {}).get("id")


_NO_EXTRA = RowExtra()
_SPELLED_ALIKE = frozenset((dict, list, tuple, str, int, bool, type(None)))
_SORTED = msgspec.json.Encoder(order="sorted")


@dataclass(slots=True)
class PendingRow:
    """A row in the making. Each kind of annotation adds to `extra` what its columns cannot say."""

    id: Any
    name: str
    # The first file that lists the image.
    file: SourceFile
    width: int
    height: int
    # The image's decoded record, as the columns will have it.
    record: Record
    extra: RowExtra
    # What the record has under `LABEL_FILE`, in the formats with a file for each image.
    label_file: Record | None = None
    places: Sequence[int] = ()
    # The size in its record, if that is so far from the picture's that the boxes may be on either.
    other_size: tuple[int, int] | None = None

    def problem(
        self, code: Code, message: str, file: SourceFile | None = None, id: Any = None
    ) -> Problem:
        """Return a problem with this image, or with its annotation `id` in `file`."""
        image_id, where = id_text(self.id), file or self.file
        record_id = image_id if id is None else id_text(id)
        path = str((self.label_file or {}).get("path", where.path))
        return Problem(code, path, record_id, message, where.split, image_id)

    def object_called(self, position: int, id: Any, class_name: str) -> str:
        """Return how a message names one of its objects. In a label file, that has no id."""
        if not (path := (self.label_file or {}).get("path")):
            return f"annotation {id}"
        noun = {".txt": "line", ".xml": "object"}.get(str(path)[-4:].lower(), "shape")
        place = self.places[position] if position < len(self.places) else position + 1
        return f"{noun} {place} ({shown(class_name)})"


def default_source_split(split: str, source_splits: Collection[str]) -> str:
    """Return the source's split that a row is from, unless its `extra` names another."""
    return split if split in source_splits else next(iter(source_splits), split)


def encode_patches(patches: Patches, usual_roles: Sequence[str]) -> str | None:
    """Return an object's `extra`, which is null if its columns say everything."""
    unusual = unless_usual(patches, usual_roles)
    if unusual and all(patch.keys() <= {"drop"} for patch in unusual.values()):
        return _only_dropping(*((role, *patch.get("drop", ())) for role, patch in unusual.items()))
    return dumps(unusual, sort_keys=True) if unusual else None


@lru_cache(maxsize=256)
def _only_dropping(*patches: tuple[str, ...]) -> str:
    """Encode patches that only drop keys, which most objects that are in two files share."""
    return dumps({role: {"drop": keys} if keys else {} for role, *keys in patches}, sort_keys=True)


def parse_patches(text: str | None) -> Patches:
    return loads(text) if text else {}


def edit_patches(patches: Patches, edit: Callable[[Record], Record]) -> Patches:
    """Return patches whose source values went through `edit`, after a change of the columns."""
    edited = {}
    for role, patch in patches.items():
        values = edit(patch["set"]) if "set" in patch else {}
        edited[role] = without(patch, ["set"]) | ({"set": values} if values else {})
    return edited


def without_label_file(text: str | None) -> str | None:
    """Return a row's `extra` with only the path of its label file, and no copy."""

    def edit(values: Record) -> Record:
        kept = values.get(LABEL_FILE)
        is_copy = type(kept) is dict and "path" in kept
        return values | {LABEL_FILE: {"path": values[LABEL_FILE]["path"]}} if is_copy else values

    if not (text and LABEL_FILE in text):
        return text
    extra = RowExtra.parse(text)
    extra.image = extra.image and edit_patches(extra.image, edit)
    return extra.encode()


def edit_object_extra(text: str | None, edit: Callable[[Record], Record], *gone: str) -> str | None:
    """Apply `edit_patches` to an object's `extra`, and remove the patch keys in `gone`."""
    if text is None:
        return None
    patches = edit_patches(parse_patches(text), edit)
    return dumps({role: without(patch, gone) for role, patch in patches.items()}, sort_keys=True)


def make_patch(implied: Record, record: Record) -> Patch:
    """Return the patch that turns `implied` back into the source of the decoded `record`."""
    patch, changed = dict(record.get(NOTES, ())), {}
    if not record.items() <= implied.items():
        for key, value in record.items():
            if key is not NOTES and implied.get(key) is not value and implied.get(key) != value:
                changed[key] = value
    changed.update(patch.get("set", ()))
    if changed:
        patch["set"] = changed
    if dropped := sorted(implied.keys() - record.keys() - changed.keys()):
        patch["drop"] = dropped
    return patch


def make_raw_patch(implied: Record, record: Record) -> Patch:
    """Like `make_patch`, for a record that was parsed and not converted."""
    source = {key: value for key, value in record.items() if key is not NOTES}
    changed = {k: v for k, v in source.items() if k not in implied or not same(implied[k], v)}
    patch = {"set": changed, "drop": sorted(implied.keys() - source.keys())}
    return {key: value for key, value in patch.items() if value} | dict(record.get(NOTES, ()))


def apply_patch(implied: Record, patch: Patch) -> Record:
    if not patch:
        return implied
    dropped = patch.get("drop", ())
    return {k: v for k, v in implied.items() if k not in dropped} | dict(patch.get("set", ()))


def unless_usual(patches: Patches, usual_roles: Sequence[str]) -> Patches | None:
    """Return the patches, or None if the usual files hold the record as the columns imply."""
    return None if list(patches) == list(usual_roles) and not any(patches.values()) else patches


def or_usual(patches: Patches | None, usual_roles: Iterable[str]) -> Patches:
    """Undo `unless_usual`."""
    return {role: {} for role in usual_roles} if patches is None else patches


def merge_records(records: Iterable[Record]) -> Record:
    """Merge several files' records of one thing. Each key takes its first non-empty value."""
    result: Record = {}
    for record in records:
        if None in result.values() or [] in result.values():
            result.update((k, v) for k, v in record.items() if result.get(k) in (None, []))
        else:
            result = {**result, **record, **result}
    result.pop(NOTES, None)
    return result


def note_places(records: Iterable[Record]) -> None:
    """Note the order of one image's annotations, where the columns' order is another."""
    for place, record in enumerate(records):
        record.setdefault(NOTES, {}).setdefault("at", place)


def in_source_order(patched: list[tuple[Patch, Record]]) -> list[Record]:
    """Undo `note_places`. Records with no place of their own fill the gaps in turn."""
    records = [record for patch, record in patched if "at" not in patch]
    if len(records) < len(patched):
        noted = [(patch["at"], record) for patch, record in patched if "at" in patch]
        for place, record in sorted(noted, key=lambda pair: pair[0]):
            records.insert(place, record)
    return records

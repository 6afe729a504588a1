"""Options as users write them, checked and put into one form.

An option that several commands share is declared once, in one of the `Keywords` classes.
Signatures, docstrings and command-line flags are made from that.
"""

import functools
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import msgspec

from cocoshard.base.errors import UsageError
from cocoshard.base.process import available_workers
from cocoshard.base.split_names import split_name
from cocoshard.base.text import flag, shown
from cocoshard.base.values import digest

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None
SplitPaths: TypeAlias = (
    PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]] | None
)
# A path or URL, or a `datasets` dataset of any kind.
AnySource: TypeAlias = PathLike | Any
Exif: TypeAlias = Literal["auto", "stored", "displayed"]
BoxFormat: TypeAlias = Literal[
    "xywh", "xyxy", "yxyx", "cxcywh", "xywhn", "xyxyn", "yxyxn", "cxcywhn"
]
Frame: TypeAlias = Literal["record", "file"]
Crowds: TypeAlias = Literal["crowd", "object"]
SourceFormat: TypeAlias = Literal["coco", "yolo", "voc", "labelme", "dataset"]
Layout: TypeAlias = Literal["source", "coco", "roboflow", "yolo"]
YoloTask: TypeAlias = Literal["detect", "segment", "pose", "obb"]
# How many earlier versions a dataset keeps. None leaves that as it is.
Keep: TypeAlias = int | Literal["all"] | None
# The format of a source that is a table by itself.
TABLE_FORMAT = "table"
Ratios: TypeAlias = str | Mapping[str, float] | None
Where: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None
Renames: TypeAlias = str | Sequence[str] | Mapping[str, str] | None

_ORDER = ("rename", "classes", "dropped", "min_box", "where", "drop_empty", "max_side", "scrub")
# How a value starts that is a digest of a file's name.
_CONCEALED = "name-hash:"
_SEVERAL = (list, tuple, set, frozenset)
F = TypeVar("F", bound=Callable[..., Any])


class Condition(msgspec.Struct, frozen=True, array_like=True):
    """One `--where`, such as `country=KE`."""

    column: str
    operator: str
    # An empty value stands for null.
    value: str

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"

    def concealed(self) -> list["Condition"]:
        """Conditions that leave out the same pictures, and do not name them."""
        if (self.column, self.operator) != ("file_name", "!=") or is_concealed(self.value):
            return [self]
        names = dict.fromkeys([self.value.removeprefix("=").strip(), self.value])
        return [Condition(self.column, self.operator, concealed_name(name)) for name in names]


def concealed_name(name: str) -> str:
    return _CONCEALED + digest(name)[:16]


def is_concealed(value: object) -> bool:
    return type(value) is str and value.startswith(_CONCEALED)


class Curation(msgspec.Struct, frozen=True, omit_defaults=True):
    """The curation options of one run, in the order in which they apply. A manifest stores them."""

    rename: tuple[tuple[str, str], ...] = ()
    classes: tuple[str, ...] = ()
    min_box: float | None = None
    where: tuple[Condition, ...] = ()
    drop_empty: bool = False
    max_side: int | None = None
    # What a rule remembers of `classes`: those that it dropped.
    dropped: tuple[str, ...] = ()
    scrub: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Curation":
        min_box, max_side = given.get("min_box"), given.get("max_side")
        if min_box is not None and not (_is_number(min_box) and min_box >= 0):
            raise UsageError(f"--min-box must be a number of pixels; got {shown(min_box)}.")
        if max_side is not None and not (_is_number(max_side) and max_side == int(max_side) > 0):
            raise UsageError(f"--max-side must be a whole number from 1 up; got {shown(max_side)}.")
        return cls(
            _renames(given.get("rename")),
            _classes(given.get("classes")),
            float(min_box) if min_box else None,
            parse_conditions(given.get("where")),
            bool(given.get("drop_empty")),
            max_side and int(max_side),
            scrub=bool(given.get("scrub")),
        )

    def __bool__(self) -> bool:
        return self != Curation()

    @property
    def edits_rows(self) -> bool:
        """Whether it changes annotations, and does not only choose rows or scrub them."""
        return bool(self.rename or self.classes or self.dropped or self.min_box or self.max_side)

    def concealed(self) -> "Curation":
        """As a dataset keeps it, without the names of the pictures that it leaves out."""
        where = tuple(own for condition in self.where for own in condition.concealed())
        return msgspec.structs.replace(self, where=where)

    def singly(self) -> list["Curation"]:
        """Each of its options as a curation of its own, in the order in which they apply."""
        return [Curation(**{name: getattr(self, name)}) for name in _ORDER if getattr(self, name)]

    def then(self, later: "Curation") -> "Curation | None":
        """One curation that does this and then another, if their options' order allows that."""
        own, theirs = ([name for name in _ORDER if getattr(c, name)] for c in (self, later))
        if own and theirs and _ORDER.index(own[-1]) >= _ORDER.index(theirs[0]):
            return None
        return msgspec.structs.replace(self, **{name: getattr(later, name) for name in theirs})

    def flags(self) -> Iterator[tuple[str, str]]:
        """Each option's keyword, and the option as it is typed in a shell."""
        yield from (("rename", flag("--rename", "=".join(pair))) for pair in self.rename)
        if self.classes:
            yield "classes", flag("--classes", ",".join(self.classes))
        if self.dropped:
            yield "dropped", f"--classes without {', '.join(self.dropped)}"
        if self.min_box:
            yield "min_box", f"--min-box {self.min_box:g}"
        yield from (("where", flag("--where", str(condition))) for condition in self.where)
        if self.drop_empty:
            yield "drop_empty", "--drop-empty"
        if self.max_side:
            yield "max_side", f"--max-side {self.max_side}"
        if self.scrub:
            yield "scrub", "--scrub"


def parse_conditions(where: Where) -> tuple[Condition, ...]:
    if isinstance(where, Mapping):
        return tuple(
            Condition(str(column), "=", "" if value is None else str(value))
            for column, values in where.items()
            for value in (sorted(values, key=str) if isinstance(values, _SEVERAL) else [values])
        )
    conditions = []
    for text in _texts("--where", where):
        if not (found := re.fullmatch(r"(.+?)(<=|>=|!=|=|<|>)(.*)", text, re.DOTALL)):
            raise UsageError(
                f"--where {shown(text)}: write it as COLUMN=VALUE, such as country=KE, or with !=, "
                "<, <=, > or >=. In a shell, put quotes around one that has < or >."
            )
        conditions.append(Condition(found[1].strip(), found[2], found[3]))
    return tuple(conditions)


def _renames(given: Renames) -> tuple[tuple[str, str], ...]:
    if isinstance(given, Mapping):
        pairs = [(str(old), str(new or "")) for old, new in given.items()]
    else:
        pairs = list(map(_rename, _texts("--rename", given)))
    renames: dict[str, str] = {}
    for old, new in pairs:
        if not (old and new.strip()):
            raise UsageError(f"--rename {shown(old)}: write it as OLD=NEW, such as botle=bottle.")
        if renames.setdefault(old, new.strip()) != new.strip():
            raise UsageError(f"--rename gives {shown(old)} two new names. Keep one.")
    return tuple(sorted(renames.items()))


def _rename(text: str) -> tuple[str, str]:
    """Split `OLD=NEW`. A space after OLD is part of it, unless one stands after the sign too."""
    old, _, new = text.partition("=")
    if re.search(",.*=", new):
        raise UsageError(f"--rename {shown(text)}: give --rename once for each class.")
    return old.removesuffix(" ") if new.startswith(" ") else old, new


def _classes(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",") if name.strip()]
    if not (names := _texts("--classes", given)):
        raise UsageError("--classes names no class. Write it like person,dog,cat.")
    return tuple(dict.fromkeys(names))


def _texts(option: str, given: Any) -> list[str]:
    if given is None:
        return []
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, _SEVERAL) and all(isinstance(text, str) for text in texts)):
        raise UsageError(f"{option} takes text, or a list of it; got {shown(given)}.")
    return sorted(texts) if isinstance(texts, set | frozenset) else list(texts)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class Option(NamedTuple):
    """What the help and the signatures show of an option."""

    help: str
    metavar: str | None = None
    default: Any = None


class SourceKeywords(TypedDict, total=False):
    annotations: Annotated[
        SplitPaths,
        Option(
            "A COCO file, or an archive or URL of some, in place of those found.", "[SPLIT=]FILE"
        ),
    ]
    images: Annotated[
        SplitPaths, Option("A folder, archive or URL to look for the images in.", "[SPLIT=]DIR")
    ]
    metadata: Annotated[
        PathLike | None, Option("The per-image table, if it is not metadata.csv.", "FILE")
    ]
    metadata_key: Annotated[
        str | None, Option("The table's column that names the image.", "COLUMN")
    ]
    only_listed: Annotated[
        bool, Option("Leave out images that have no row in the table.", default=False)
    ]
    exif: Annotated[
        Exif,
        Option(
            "Which way up turned photographs were labelled. By default their sizes tell.",
            default="auto",
        ),
    ]
    bbox_format: Annotated[
        BoxFormat | None,
        Option(
            "How the source writes boxes; n is for shares of the image's size. By default their "
            "values tell."
        ),
    ]
    boxes_in: Annotated[
        Frame | None,
        Option("Whose size the boxes are on, where an image's record and its file differ."),
    ]
    crowds: Annotated[
        Crowds | None,
        Option("What `iscrowd` marks. By default crowds, except on CVAT's painted masks."),
    ]
    metadata_encoding: Annotated[
        str | None,
        Option("The encoding of tables, YAML, names files and lists that are not Unicode.", "NAME"),
    ]
    source_format: Annotated[
        SourceFormat | None, Option("The format to read, where the source has several.")
    ]
    source_storage_options: Annotated[
        StorageOptions,
        Option("For fsspec, for the source alone, in place of the storage options.", "KEY=VALUE"),
    ]


class SplitKeywords(TypedDict, total=False):
    split_ratios: Annotated[
        Ratios,
        Option(
            "Divide the train split, such as train=0.8,validation=0.1,test=0.1.", "NAME=SHARE,..."
        ),
    ]
    group_by: Annotated[
        str | None, Option("Keep each of this column's groups in one split.", "COLUMN")
    ]
    stratify: Annotated[
        bool, Option("Spread each class over the splits as the ratios ask.", default=False)
    ]
    split_column: Annotated[
        str | None, Option("Take each image's split from this column.", "COLUMN")
    ]
    seed: Annotated[int, Option("Chooses among the divisions that meet the ratios.", "N", 0)]


class CurationKeywords(TypedDict, total=False):
    rename: Annotated[Renames, Option("Rename a class, or merge it into another.", "OLD=NEW")]
    classes: Annotated[
        str | Sequence[str] | None,
        Option("Keep only these classes' objects, and number the classes so.", "A,B,C"),
    ]
    min_box: Annotated[
        float | None, Option("Drop objects with a shorter side than this.", "PIXELS")
    ]
    where: Annotated[
        Where,
        Option("Keep only such images: country=KE, 'depth>=3' or category=dog.", "CONDITION"),
    ]
    drop_empty: Annotated[bool, Option("Drop images with no annotation left.", default=False)]
    max_side: Annotated[
        int | None, Option("Shrink larger images to this, with their annotations.", "PIXELS")
    ]
    scrub: Annotated[
        bool, Option("Take GPS out of images, and home folders out of paths.", default=False)
    ]


class ReadKeywords(SourceKeywords, CurationKeywords, total=False):
    """All that decides a source's rows."""


class RowKeywords(ReadKeywords, SplitKeywords, total=False):
    """All that decides a dataset's rows."""


def declared_options(keywords: type) -> dict[str, tuple[Any, Option]]:
    """Each option's type and declaration, by its keyword."""
    hints = get_type_hints(keywords, include_extras=True).items()
    return {n: (h.__origin__, h.__metadata__[0]) for n, h in hints if hasattr(h, "__metadata__")}


def choices_of(kind: Any) -> tuple[str, ...]:
    """The words of a `Literal`, also of an optional one."""
    words = (word for part in (kind, *get_args(kind)) for word in get_args(part))
    return tuple(word for word in words if type(word) is str)


def takes_options(function: F) -> F:
    """Spell out a function's `**options: Unpack[...]` for `help()`, and refuse other keywords."""
    *own, rest = inspect.signature(function).parameters.values()
    (keywords,) = get_args(rest.annotation)
    declared = declared_options(keywords)
    own += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=option.default, annotation=kind)
        for name, (kind, option) in declared.items()
    ]
    # Keywords that are not options are another library's, which judges them itself.
    if len(declared) < len(keywords.__annotations__):
        own.append(rest.replace(annotation=Any))
    signature = inspect.signature(function).replace(parameters=own)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    lines = "".join(f"    {name}: {option.help}\n" for name, (_, option) in declared.items())
    before, example, after = (inspect.getdoc(function) or "").partition("\nExample:")
    checked.__doc__ = f"{before.rstrip()}\n\nOptions:\n{lines}{example}{after}"
    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(F, checked)


@dataclass(frozen=True)
class SplitPath:
    """A `[SPLIT=]PATH` argument."""

    split: str | None
    path: str


@dataclass(frozen=True)
class SourceOptions:
    """The options that say how a source is read."""

    annotations: tuple[SplitPath, ...] = ()
    images: tuple[SplitPath, ...] = ()
    metadata: str | None = None
    metadata_key: str | None = None
    only_listed: bool = False
    exif: Exif = "auto"
    bbox_format: BoxFormat | None = None
    boxes_in: Frame | None = None
    crowds: Crowds | None = None
    metadata_encoding: str | None = None
    source_format: SourceFormat | None = None
    # These may hold secrets, and they change no row.
    source_storage_options: StorageOptions = field(default=None, compare=False, repr=False)
    # A run gives one. `verify` replays all that a dataset's rows have been through.
    curation: tuple[Curation, ...] = ()

    @classmethod
    def parse(cls, keywords: SourceKeywords) -> "SourceOptions":
        given = _with_defaults(SourceKeywords, keywords)
        for name in ("annotations", "images"):
            given[name] = _split_paths(given[name])
        if given["metadata"] is not None:
            given["metadata"] = os.fspath(given["metadata"])
        try:
            b"text".decode(given["metadata_encoding"] or "utf-8", "ignore")
        except (LookupError, UnicodeError):
            raise UsageError(
                f"--metadata-encoding: {given['metadata_encoding']!r} is not an encoding. Give one "
                "such as gbk, shift_jis, cp949, cp1250 or cp1251."
            ) from None
        curation = Curation.parse(keywords)
        return cls(**given, curation=(curation,) if curation else ())

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults, so that adding an option changes nothing."""
        defaults = vars(SourceOptions())
        values = {name: value for name, value in vars(self).items() if value != defaults[name]}
        if self.curation:
            values["curation"] = msgspec.to_builtins([step.concealed() for step in self.curation])
        return values


@dataclass(frozen=True)
class SplitOptions:
    """The options that divide images among splits. They are false if they ask for nothing."""

    ratios: tuple[tuple[str, float], ...] = ()
    group_by: str | None = None
    column: str | None = None
    seed: int = 0
    stratify: bool = False
    # Without it, `seed` is only the default, and a dataset keeps its own.
    has_seed: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def parse(cls, keywords: SplitKeywords) -> "SplitOptions":
        ratios, group_by, stratify, column, seed = _with_defaults(SplitKeywords, keywords).values()
        if column is not None and (ratios or group_by):
            raise UsageError("Give either --split-column or --split-ratios, not both.")
        if (group_by is not None or stratify) and not ratios:
            option = "--stratify" if stratify else "--group-by"
            raise UsageError(f"{option} needs --split-ratios, such as train=0.8,test=0.2.")
        if column is not None:
            return cls(column=column)
        has_seed = keywords.get("seed") is not None
        shares = _shares(ratios) if ratios else ()
        return cls(shares, group_by, None, seed or 0, bool(stratify), has_seed)

    def __bool__(self) -> bool:
        return bool(self.ratios) or self.column is not None


def require_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


def parse_split(option: str, name: object) -> str:
    if not re.search(r"\w", str(name)):
        raise UsageError(f"{option}: {name!r} is not a name. Give one such as test.")
    return split_name(str(name))


def parse_size(size: int | str) -> int:
    """Bytes in `500MB` or `1GiB`, with the units that `datasets` uses."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match:
        number, unit, binary = match.groups()
        scale = (1024 if binary else 1000) ** ("kmgt".index(unit) + 1) if unit else 1
        if count := int(float(number) * scale):
            return count
    raise UsageError(f"{size!r} is not a size. Write it like 500MB or 1GiB.")


def worker_count(workers: int | None) -> int:
    if workers is None:
        return available_workers()
    if workers < 1:
        raise UsageError(f"workers must be at least 1; got {workers}.")
    return workers


def _with_defaults(keywords: type, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, (kind, option) in declared_options(keywords).items():
        values[name] = given.get(name, option.default)
        if (choices := choices_of(kind)) and values[name] != option.default:
            require_choice(name, values[name], choices)
    return values


def _split_paths(value: SplitPaths) -> tuple[SplitPath, ...]:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return tuple(
            SplitPath(str(split), os.fspath(path))
            for split, paths in value.items()
            for path in _as_sequence(paths)
        )
    return tuple(_split_path(os.fspath(item)) for item in _as_sequence(value))


def _as_sequence(value: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [value] if isinstance(value, str | os.PathLike) else value


def _split_path(text: str) -> SplitPath:
    match = re.fullmatch(r"([\w-]+)=(.+)", text)
    if match and not os.path.exists(text):
        return SplitPath(match[1], match[2])
    return SplitPath(None, text)


def _shares(ratios: str | Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    """Each split's share of `--split-ratios`, scaled to add up to 1."""
    refusal = UsageError(
        f"Cannot read the split ratios {ratios!r}. Write them like "
        "train=0.8,validation=0.1,test=0.1, adding up to 1 or to 100."
    )
    try:
        pairs: list[Any] = (
            [part.split("=") for part in ratios.split(",")]
            if isinstance(ratios, str)
            else list(ratios.items())
        )
        shares = {str(name).strip(): float(share) for name, share in pairs}
    except (TypeError, ValueError):
        raise refusal from None
    total = sum(shares.values())
    adds_up = any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100))
    if len(shares) < len(pairs) or "" in shares or min(shares.values()) < 0 or not adds_up:
        raise refusal
    return tuple(sorted((name, round(s / total, 9)) for name, s in shares.items() if s))

"""Finding a dataset's fragments, in a folder or a `datasets` object, and reading each in order."""

import codecs
import io
import os
import pickle
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from typing import Any, TypeAlias

import pyarrow as pa
import yaml

from cocoshard.base import limits
from cocoshard.base.errors import DatasetError, SourceError, UsageError
from cocoshard.base.packed import lots
from cocoshard.base.problems import Note
from cocoshard.base.process import TempFolder
from cocoshard.base.split_names import exact_meaning, folder_split, mentioned_split
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, as_list, loads
from cocoshard.dataset.features import MALFORMED, features_from_yaml, parse_features
from cocoshard.dataset.shards import ShardReader
from cocoshard.sources.arrow.columns import LeafFeatures, leaf_features, plain_type
from cocoshard.sources.files.image_names import as_prefix
from cocoshard.sources.files.tree import IMAGEFOLDER_TABLES, Entry, Folder, Tree, path_parts
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore

_CARD = "README.md"
# This is how `push_to_hub` names its files. The first group is the split.
_SHARD = re.compile(r"(?!(?:data|part|shard|chunk)-)(\w+)-\d{5}(-of-\d{5}|-\d+-[0-9a-f]{12})")
# Batches are this small where nothing tells how large the rows are.
_BATCH_ROWS = 16
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_REMEDIES = {
    "DataFrame": " Make it one with `datasets.Dataset.from_pandas`, or write it as Parquet.",
    "Table": " Make it one with `datasets.Dataset(table)`.",
    "list": " Rows become one with `datasets.Dataset.from_list`, and `add` takes several sources.",
    "dict": " Columns become one with `datasets.Dataset.from_dict`.",
}

# The split of each data file, by its path. It is None if nothing names one.
_Splits: TypeAlias = dict[str, str | None]


@dataclass(frozen=True)
class Fragment:
    """A data file or a Python dataset: rows of one split and one schema."""

    # What messages call it. For a file, this is its path in the source.
    name: str
    split: str | None
    batches: Callable[[], Iterator[pa.RecordBatch]]
    # What the card or the object says of the columns. A batch's own metadata overrides it.
    features: LeafFeatures
    # The folders of the source where its relative paths may start.
    folders: tuple[str, ...] = ()


def file_fragments(tree: Tree, paths: list[str], location: str, note: Note) -> list[Fragment]:
    """Those of the data files that belong to the dataset, each with its split."""
    card = _card(tree)
    config = _default_config(card, location, note)
    if folder := "/".join(path_parts(str(config.get("data_dir", "")))):
        paths = [path for path in paths if path.startswith(f"{folder}/")] or paths
    splits = (
        _saved_splits(tree, paths)
        or _declared_splits(config, tree, paths, location)
        or _named_splits(paths, note)
    )
    if unused := [path for path in paths if path not in splits and "data_files" in config]:
        note(f"Not read, since {_CARD} does not list them: {listed(unused, 3)}.")
    infos = [info for info in as_list(card.get("dataset_info")) if type(info) is dict]
    wanted = config.get("config_name", "default")
    own = (info for info in infos if info.get("config_name", wanted) == wanted or len(infos) == 1)
    features = _card_labels(next(own, {}))
    return [
        Fragment(path, split, partial(_file_batches, tree.files[path]), features, _folders(path))
        for path, split in splits.items()
    ]


def _folder(path: str) -> str:
    return as_prefix(posixpath.dirname(path))


def _folders(path: str) -> tuple[str, ...]:
    """An imagefolder's paths start beside its table. Those of other files may start at the top."""
    if posixpath.basename(path).lower() in IMAGEFOLDER_TABLES:
        return (_folder(path),)
    return _folder(path), ""


def _card(tree: Tree) -> Record:
    """The YAML at the top of the dataset's card, or nothing if that cannot be read."""
    entry = tree.files.get(_CARD)
    text = entry.read() if entry and entry.size <= limits.YAML_BYTES else b""
    if found := re.match(rb"(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", text, re.DOTALL):
        with suppress(yaml.YAMLError, RecursionError):
            # This loader keeps every value as text, as the class `no` must be.
            card = yaml.load(found[1], yaml.BaseLoader)
            return card if type(card) is dict else {}
    return {}


def _default_config(card: Record, location: str, note: Note) -> Record:
    configs = [config for config in as_list(card.get("configs")) if type(config) is dict]
    if len(configs) < 2:
        return configs[0] if configs else {}
    names = listed(shown(config.get("config_name")) for config in configs)
    for config in configs:
        if config.get("config_name") == "default" or str(config.get("default")).lower() == "true":
            note(f"Of the configurations {names}, the default one was read.")
            return config
    raise SourceError(
        f"{location} has the configurations {names}, and none is the default. Give the folder of "
        "one, or in Python what `datasets.load_dataset` returns for it."
    )


def _card_labels(info: Record) -> LeafFeatures:
    """Each `ClassLabel` in a card's `dataset_info`, for files that do not carry their features."""
    found: LeafFeatures = {}
    for column in as_list(info.get("features")):
        with suppress(*MALFORMED):
            found |= leaf_features(parse_features(features_from_yaml([column])))
    return {path: leaf for path, leaf in found.items() if leaf["_type"] == "ClassLabel"}


def _saved_splits(tree: Tree, paths: list[str]) -> _Splits:
    """The splits in `save_to_disk`'s state files, which leave out an earlier save's data files."""

    def read(path: str, key: str) -> Any:
        with suppress(KeyError, ValueError, TypeError):
            return loads(tree.files[path].read())[key]
        return None

    splits: _Splits = {}
    for folder in dict.fromkeys(map(_folder, paths)):
        above, name = posixpath.split(folder.rstrip("/"))
        members = read(f"{as_prefix(above)}dataset_dict.json", "splits") if name else None
        if members is not None and name not in members:
            continue
        state = f"{folder}state.json"
        own = folder_split(path_parts(folder)) or _own_split(read(state, "_split"))
        for file in as_list(read(state, "_data_files")):
            path = f"{folder}{file.get('filename') if type(file) is dict else file}"
            if path not in tree.files:
                raise SourceError(f"{state} lists {path}, which is gone. Save it again.")
            splits[path] = name if members else own
    return splits


def _own_split(split: object) -> str | None:
    """The split that a lone `Dataset` names. `train` is only what it is called by default."""
    found = re.fullmatch(r"(\w+)(\[[^+]*\])?", str(split or ""))
    return found[1] if found and found[1] not in ("train", "all") else None


def _declared_splits(config: Record, tree: Tree, paths: list[str], location: str) -> _Splits:
    """The splits that the card's `data_files` give."""
    from fsspec.utils import glob_translate  # It is slow to import, and has no other use here.

    splits: _Splits = {}
    lacking, start = [], path_parts(str(config.get("data_dir", "")))
    for item in as_list(config.get("data_files")):
        files = item if type(item) is dict else {"path": item}
        split = str(files["split"]) if files.get("split") else None
        for pattern in map(str, as_list(files.get("path"))):
            with suppress(ValueError, re.error):
                fits = re.compile(glob_translate("/".join(start + path_parts(pattern)))).match
                splits.update((path, split) for path in filter(fits, paths) if path not in splits)
                if not any(map(fits, chain(paths, tree.files))):
                    lacking.append(pattern)
    if splits and lacking:
        raise SourceError(
            f"The {_CARD} of {location} lists {listed(lacking, 3)}, and there is no such file. "
            "Fetch it, or name the files that are there."
        )
    return splits


def _named_splits(paths: list[str], note: Note) -> _Splits:
    """The splits that the names of the files and their folders give."""
    # Alone, `crash_test.parquet` names no split.
    split_in_name = mentioned_split if len(paths) > 1 else exact_meaning

    def split_of(path: str) -> str | None:
        *folders, name = (part.removeprefix("split=") for part in path.split("/"))
        if shard := _SHARD.match(name):
            return shard[1]
        return folder_split(folders) or split_in_name(posixpath.splitext(name)[0])

    splits = {path: split_of(path) for path in paths}
    unnamed = [path for path, split in splits.items() if split is None]
    if 0 < len(unnamed) < len(paths):
        note(f"Taken as train, since nothing names another split: {listed(unnamed, 3)}.")
    return splits


def _file_batches(entry: Entry) -> Iterator[pa.RecordBatch]:
    """The rows of a data file. A folder such as `site=north` gives a column, as in Dask."""
    partitions = [part.split("=", 1) for part in entry.path.split("/")[:-1] if "=" in part]
    is_text = entry.path.lower().endswith(".jsonl")
    for batch in _typed(_json_lines(entry), entry.location) if is_text else _arrow_batches(entry):
        for name, value in partitions:
            if name not in batch.schema.names:
                batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        yield batch


def _arrow_batches(entry: Entry) -> Iterator[pa.RecordBatch]:
    if isinstance(entry.volume, Folder):
        store, name = entry.volume.store, entry.volume.inner(entry)
    else:  # A zip's member cannot be read from its end, where Parquet has its index.
        with explained("write", "the temporary folder"):
            folder, name = TempFolder(), "rows"
            with open(os.path.join(folder.path, name), "wb") as copy:
                copy.writelines(entry.volume.blocks(entry))
        store = LocalStore(folder.path)
    head = store.read(name, 0, min(entry.size, 24)) if entry.size else b""
    if head.startswith(b"version https://git-lfs"):
        raise SourceError(
            f"{entry.location} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )
    try:
        if head.startswith(b"ARROW1"):
            with explained("read", entry.location), store.open(name) as file:
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            is_stream = head.startswith(b"\xff" * 4)
            yield from ShardReader(store, name, "arrow" if is_stream else "parquet").batches()
    except (DatasetError, pa.ArrowException) as error:
        raise SourceError(
            f"{entry.location} is damaged, or is neither Parquet nor Arrow. Download or write it "
            "again."
        ) from error


def _json_lines(entry: Entry) -> Iterator[Record]:
    rest, number = b"", 0
    for block in chain(entry.volume.blocks(entry), [b"\n"]):
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            number += 1
            row: Any = None
            with suppress(ValueError, RecursionError):
                row = loads(line.removeprefix(codecs.BOM_UTF8))
            if type(row) is dict:
                yield row
            elif line.strip():
                raise SourceError(
                    f"Line {number} of {entry.location} is not a JSON object in UTF-8. Mend it."
                )


def _typed(rows: Iterable[Record], name: str) -> Iterator[pa.RecordBatch]:
    """Rows without a schema as batches. They wait in a file until all their types are known."""
    kinds, count = dict[str, pa.Schema](), 0
    with tempfile.TemporaryFile() as spool:
        for lot in lots(rows, _BATCH_ROWS):
            for key in dict.fromkeys(key for row in lot for key in row):
                try:
                    own = pa.schema({key: pa.array([row.get(key) for row in lot]).type})
                    both = [kinds.get(key, own), own]
                    kinds[key] = pa.unify_schemas(both, promote_options="permissive")
                except (pa.ArrowException, OverflowError, UnicodeError) as error:
                    raise SourceError(
                        f"The column {key!r} of {name} has values that no one type holds, by row "
                        f"{count * _BATCH_ROWS + len(lot):,} ({str(error)[:200]}). Give them one."
                    ) from None
            with explained("write", "the temporary folder"):
                pickle.dump(lot, spool)
            count += 1
        spool.seek(0)
        schema = pa.schema([own.field(0) for own in kinds.values()])
        for _ in range(count):
            yield pa.RecordBatch.from_pylist(pickle.load(spool), schema)


def datasets_by_split(source: object) -> dict[str | None, Any]:
    """Each `Dataset` or `IterableDataset` of a Python object. Any other object is refused."""
    # Whoever has a dataset has imported the library.
    library = sys.modules.get("datasets")
    kinds = (library.Dataset, library.IterableDataset) if library else ()
    if isinstance(source, kinds):
        return {_own_split(getattr(source, "split", None)): source}
    name = type(source).__name__
    what = "None" if source is None else f"of the type {name}"
    if isinstance(source, Mapping):
        if not source:
            what = f"an empty {name}"
        elif all(isinstance(dataset, kinds) for dataset in source.values()):
            return {str(split): dataset for split, dataset in source.items()}
    raise UsageError(
        f"The source is {what}. Give a path or URL, or a Dataset, DatasetDict, IterableDataset or "
        f"IterableDatasetDict.{_REMEDIES.get(name, '')}"
    )


def object_fragment(split: str | None, dataset: Any, note: Note) -> Fragment:
    name = f"the {type(dataset).__name__}" + (f" {split!r}" if split else "")
    if isinstance(dataset, sys.modules["datasets"].Dataset):
        batches = partial(_dataset_batches, dataset, note)
    else:
        batches = partial(_streamed_batches, dataset, name, note)
    features = parse_features(dataset.features.to_dict()) if dataset.features else {}
    return Fragment(name, split, batches, leaf_features(features))


def loaded_from(dataset: Any) -> list[str]:
    """Some files that a Python dataset was loaded from, as far as `datasets` remembers."""
    cached = [file["filename"] for file in getattr(dataset, "cache_files", [])]
    return list(dataset.info.download_checksums or ())[:1] + cached[:1]


def _dataset_batches(dataset: Any, note: Note) -> Iterator[pa.RecordBatch]:
    """A `Dataset`'s rows as Arrow, whatever format it was given, so that no image is decoded."""
    if dataset.format["type"] == "custom":
        note("A dataset's transform is not applied. Use `map` for changes that are to be kept.")
    for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
        # The dataset's features are newer than any that its table carries.
        yield from table.replace_schema_metadata().combine_chunks().to_batches()


def _streamed_batches(dataset: Any, name: str, note: Note) -> Iterator[pa.RecordBatch]:
    """A stream is read row by row, since after `filter` or `map` its Arrow has no one schema."""
    rows = dataset.with_format(None)
    if not dataset.features:
        note(
            f"An {type(dataset).__name__} forgets its features in `map`, class names included, "
            "unless that is given `features=`."
        )
        yield from _typed((_plain_value(row, note) for row in rows), name)
        return
    schema = pa.schema((f.name, plain_type(f.type)) for f in dataset.features.arrow_schema)
    uneven = [name for name, feature in dataset.features.items() if "Json(" in repr(feature)]
    for lot in lots((_plain_value(row, note) for row in rows.decode(False)), _BATCH_ROWS):
        for row, key in product(lot, uneven):  # `filter` and `map` decode JSON in any case.
            (row[key],) = dataset.features.encode_column([row.get(key)], key)
        try:
            yield pa.RecordBatch.from_pylist(lot, schema)
        except (pa.ArrowException, OverflowError) as error:
            raise SourceError(
                f"The rows of {name} do not fit its features ({str(error)[:200]}). Give `map` the "
                "features of what it returns."
            ) from None


def _plain_value(value: Any, note: Note) -> Any:
    """A streamed value as Arrow takes it, with no tensor or decoded image in it."""
    if type(value) in (float, int, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {key: _plain_value(item, note) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(item, note) for item in value]
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return _encoded(value, note)
    return value.tolist() if hasattr(value, "tolist") else value


def _encoded(image: Any, note: Note) -> Record:
    if path := getattr(image, "filename", None):
        return {"bytes": None, "path": os.fspath(path)}
    note(
        "A stream's `filter` or `map` decoded the images, so they were encoded again. To keep "
        "their files, call `.decode(False)` before those."
    )
    file = io.BytesIO()
    if image.format == "JPEG":
        image.save(file, "JPEG", quality="keep")
    else:
        image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF")
    return {"bytes": file.getvalue(), "path": None}

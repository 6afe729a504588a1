"""Putting what `load_from_disk` reads beside another builder's output.

Each file shows that it is ours: a JSON file by a key that `datasets` ignores, and an Arrow file by
its name. That name holds its checksum, so a new copy never disturbs the one that is being read.
"""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from cocoshard.base.errors import CocoshardError, DatasetError, SourceChangedError
from cocoshard.base.options import StorageOptions
from cocoshard.base.progress import progress
from cocoshard.base.text import counted, shown
from cocoshard.base.values import Record
from cocoshard.dataset import paths
from cocoshard.dataset.shard_writer import measure
from cocoshard.dataset.state import json_file, split_state_files
from cocoshard.interop.write_state.arrow_copy import Copier
from cocoshard.interop.write_state.stock_output import RERUN, StockOutput, find_stock_output
from cocoshard.storage.local import clear_partial_files
from cocoshard.storage.store import Store

_MARK = "written_by_cocoshard"
_COPY = re.compile(r"[^/]+/cocoshard-\d{5,}-[0-9a-f]{16}\.arrow")
_SPLIT_FILES = (paths.STATE, paths.SPLIT_INFO)


class Added(NamedTuple):
    rows: dict[str, int]
    bytes_written: int
    files_embedded: int


def add_state(store: Store, storage_options: StorageOptions) -> Added:
    output = find_stock_output(store)
    copier = Copier(output, storage_options)
    rows = {split.name: split.rows for split in output.splits}
    present = {path: stat.size for path, stat in store.walk(enter=_may_be_split)}
    states = _own_states(output, present)
    for folder in ("", *rows):
        clear_partial_files(store, folder)
    record = json.loads(states.get(paths.DATASET_DICT, "{}")).get(_MARK)
    written = 0
    if type(record) is not dict or not _is_current(copier, record, present):
        record = _copy_all(copier, present)
        written = sum(record["files"].values())
    wanted = _state_files(copier, record)
    if states != wanted:
        _switch(store, states, wanted)
    for path in present.keys() - record["files"].keys():
        if _COPY.fullmatch(path):
            store.delete(path)
            store.prune(posixpath.dirname(path))
    return Added(rows, written, copier.embedder.count)


def _may_be_split(folder: str) -> bool:
    return "/" not in folder and not folder.startswith(".")


def _own_states(output: StockOutput, present: Mapping[str, int]) -> dict[str, bytes]:
    """The JSON files of earlier runs. Someone else's may not be in the way."""
    store, states = output.store, {}
    needed = {paths.DATASET_DICT, *(f"{s.name}/{n}" for s in output.splits for n in _SPLIT_FILES)}
    for path in sorted(present):
        if path in needed or path.partition("/")[2] in _SPLIT_FILES:
            data = store.read(path)
            if _is_marked(data):
                states[path] = data
            elif path in needed:
                raise DatasetError(
                    f"{store.locate(path)} was not written by cocoshard, and is in the way. "
                    "Move it, and run the command again."
                )
    return states


def _is_marked(data: bytes) -> bool:
    try:
        return bool(json.loads(data)[_MARK])
    except (ValueError, TypeError, KeyError):
        return False


def _is_current(copier: Copier, record: Record, present: Mapping[str, int]) -> bool:
    if record.get("source") != copier.output.stamp:
        return False
    if any(present.get(path) != size for path, size in record["files"].items()):
        return False
    # Once the linked files are gone, the copy is all that is left of them.
    return not record["linked"] or copier.linked_files_stamp() in (record["linked"], None)


def _copy_all(copier: Copier, present: Mapping[str, int]) -> Record:
    store, files = copier.store, dict[str, int]()
    try:
        _copy_splits(copier, files)
        if find_stock_output(store).stamp != copier.output.stamp:
            raise SourceChangedError.about(store.url)
    except BaseException:
        with suppress(CocoshardError):
            for path in files.keys() - present.keys():
                store.delete(path)
                store.prune(posixpath.dirname(path))
        raise
    linked = copier.linked_files_stamp() if copier.embedder.count else None
    return {"source": copier.output.stamp, "linked": linked, "files": files}


def _copy_splits(copier: Copier, files: dict[str, int]) -> None:
    store, splits = copier.store, copier.output.splits
    total = sum(split.rows for split in splits)
    with store.workspace("") as folder, progress("Writing Arrow", total, "row") as advance:
        local = os.path.join(folder, "copy")
        for split in splits:
            rows = 0
            # Unless Arrow files outnumber `state.json`, `load_dataset` on 3.6 takes that for the
            # data. So a split has at least two, if need be without rows.
            shards = [*(split.shards if split.rows else ()), None, None]
            for number, shard in enumerate(shards[: max(2, len(shards) - 2)]):
                rows += copier.copy(split, shard, local, advance)
                with open(local, "rb") as copy:
                    size, checksum = measure(copy)
                path = f"{split.name}/cocoshard-{number:05d}-{checksum[:16]}.arrow"
                files[path] = size
                store.put(local, path)
            if rows != split.rows:
                raise DatasetError(
                    f"The split {shown(split.name)} of {store.url} has {counted(rows, 'row')}, and "
                    f"{paths.SPLIT_INFO} says {split.rows:,}: a run was cut off. {RERUN}"
                )


def _state_files(copier: Copier, record: Record) -> dict[str, bytes]:
    """In the order in which to write them: a file comes after all that it leads a reader to."""
    info, files = {**copier.output.info, "features": copier.spelling}, {}
    splits = [split.name for split in copier.output.splits]
    for split in splits:
        names = [posixpath.basename(p) for p in record["files"] if posixpath.dirname(p) == split]
        for path, data in split_state_files(split, info, names, names).items():
            files[path] = json_file({**json.loads(data), _MARK: True})
    return files | {paths.DATASET_DICT: json_file({"splits": splits, _MARK: record})}


def _switch(store: Store, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> None:
    """Nothing old can be opened by the time that anything new can."""
    for path in sorted(old, key=lambda path: path != paths.DATASET_DICT):
        store.delete(path)
    for path, data in new.items():
        store.write(path, data)

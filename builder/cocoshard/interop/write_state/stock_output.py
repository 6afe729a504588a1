"""What a stock `download_and_prepare` left in a folder: its splits, and the shards of each."""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cocoshard.base.errors import DatasetError
from cocoshard.base.text import counted, shown
from cocoshard.base.values import Record, digest
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import Format
from cocoshard.interop.feature_tree import MALFORMED, Features, parse_features
from cocoshard.storage.faults import explained
from cocoshard.storage.remote import RemoteStore
from cocoshard.storage.store import Stat, Store

_FORMATS: tuple[Format, ...] = ("arrow", "parquet")
# What every version of `datasets` reads. Later ones add keys to `splits` that 3.6 refuses.
_KEPT_KEYS = "description citation homepage license supervised_keys".split()
_NAME_KEYS = "builder_name dataset_name config_name version download_size dataset_size".split()
RERUN = 'Run download_and_prepare again, with download_mode="force_redownload".'


@dataclass(frozen=True)
class StockSplit:
    name: str
    rows: int
    form: Format
    shards: tuple[str, ...]


@dataclass(frozen=True)
class StockOutput:
    store: Store
    # `dataset_info.json` without the features, in the part that every version reads.
    info: Record
    features: Features
    splits: tuple[StockSplit, ...]
    # Differs once a file has been written again with other content.
    stamp: str


def find_stock_output(store: Store) -> StockOutput:
    files = dict(store.walk(enter=lambda _: False))
    if paths.SPLIT_INFO not in files or paths.STATE in files:
        raise _not_an_output(store, files)
    try:
        info = json.loads(store.read(paths.SPLIT_INFO))
        features = parse_features(info.get("features") or {})
        declared = info.get("splits") or {}
        entries = list(declared.values() if type(declared) is dict else declared)
        splits = tuple(_split(store, files, info, entry) for entry in entries)
        if not splits:
            raise ValueError("it lists no splits")
    except MALFORMED as error:
        raise DatasetError(
            f"{store.locate(paths.SPLIT_INFO)} cannot be read ({error!r}). {RERUN}"
        ) from None
    kept = {key: info[key] for key in (*_KEPT_KEYS, *_NAME_KEYS) if key in info}
    kept["splits"] = {
        entry["name"]: {key: entry.get(key, 0) for key in ("name", "num_bytes", "num_examples")}
        for entry in entries
    }
    stamp = digest([info, [(path, files[path]) for split in splits for path in split.shards]])
    return StockOutput(store, kept, features, splits, stamp)


def _split(store: Store, files: Mapping[str, Stat], info: Record, entry: Record) -> StockSplit:
    """By the number of shards that the last run recorded, since earlier runs' shards stay."""
    name, count = entry["name"], len(entry.get("shard_lengths") or ())
    if not re.fullmatch(r"\w[^/\\]*", name):
        raise ValueError(f"{name!r} is not a split's name")
    endings = [f"-{number:05d}-of-{count:05d}" for number in range(count)] if count > 1 else [""]
    prefix = info.get("dataset_name") or entry.get("dataset_name") or info["builder_name"]
    runs = {form: [f"{prefix}-{name}{end}.{form}" for end in endings] for form in _FORMATS}
    found = [form for form in _FORMATS if any(path in files for path in runs[form])]
    rows = int(entry.get("num_examples") or 0)
    if not found and not rows:
        return StockSplit(name, 0, "arrow", ())
    if not found:
        raise DatasetError(
            f"{store.url} lists the split {shown(name)} with {counted(rows, 'row')}, but has no "
            f"{runs['arrow'][0]} or {runs['parquet'][0]}. {RERUN}"
        )
    form = found[0] if len(found) == 1 else _latest(store, files, runs)
    if lost := [path for path in runs[form] if path not in files]:
        raise DatasetError(f"{store.locate(lost[0])} is missing. {RERUN}")
    return StockSplit(name, rows, form, tuple(runs[form]))


def _latest(store: Store, files: Mapping[str, Stat], runs: Mapping[Format, list[str]]) -> Format:
    """Nothing but the files' times says which format the last run wrote."""
    firsts = {form: next(path for path in runs[form] if path in files) for form in runs}
    times = {form: _modified(store, path) for form, path in firsts.items()}
    if times["arrow"] == times["parquet"]:
        raise DatasetError(
            f"{store.url} holds both {' and '.join(firsts.values())}, and their times do not "
            "tell which is current. Delete the files of the other format."
        )
    return max(times, key=times.__getitem__)


def _modified(store: Store, path: str) -> Any:
    location = store.locate(path)
    with explained("read", location):
        if not isinstance(store, RemoteStore):
            return os.stat(location).st_mtime_ns
        try:
            return store.fs.modified(location)
        except NotImplementedError:
            return None


def _not_an_output(store: Store, files: Mapping[str, Stat]) -> DatasetError:
    if paths.STATE in files or paths.DATASET_DICT in files:
        name = paths.STATE if paths.STATE in files else paths.DATASET_DICT
        return DatasetError(
            f"{store.url} has a {name} already, as save_to_disk leaves. Open it with "
            "load_from_disk as it is; if that fails, remove that file and run this again."
        )
    below = store.walk(enter=lambda folder: folder.count("/") < 4 and "/." not in f"/{folder}")
    inner = next((p for p, _ in below if posixpath.basename(p) == paths.SPLIT_INFO), None)
    remedy = f"Did you mean {store.locate(posixpath.dirname(inner))}?" if inner else None
    return DatasetError(
        f"{store.url} holds no dataset: cocoshard did not build it, and it has no "
        f"{paths.SPLIT_INFO}, which download_and_prepare writes last. {remedy or 'Check the path.'}"
    )
